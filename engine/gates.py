"""Gates decide which of several rival edits, if any, the evidence supports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import msgspec

from simledger.engine.replies import Embedding
from simledger.engine.run import Run
from simledger.engine.statistics import holm, normal_critical, student_critical, student_tail
from simledger.events.event import Record
from simledger.events.shared import EditAdopted, EditProposed, GateDecided, GateRule, PairEvaluated
from simledger.projections import portable

ADOPTION = "adoption"


@dataclass(frozen=True)
class Candidate:
    """An edit with its trials. Its novelty is the mean cosine distance to `others`."""

    proposal: Record[EditProposed]
    pairs: Sequence[Record[PairEvaluated]] = ()
    embedding: Embedding | None = None
    others: Sequence[Embedding] = ()


@dataclass(frozen=True)
class Gate:
    """Passes an edit whose mean gain over its pairs is above 0 and reaches a threshold.

    `margin`: the threshold is the margin. `normal`: the margin plus z(1 - alpha) standard errors.
    `holm`: a one-sided t test of gain > margin, with Holm's correction over the rivals.
    `none`: every well-formed edit passes.
    """

    rule: GateRule = "holm"
    margin: float = 0.0
    alpha: float = 0.05
    novelty_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.rule not in get_args(GateRule):
            raise ValueError(f"A gate's rule is one of {get_args(GateRule)}, not {self.rule!r}.")
        if not 1e-12 <= self.alpha <= 0.5:
            raise ValueError(f"A gate's alpha is from 1e-12 to 0.5, not {self.alpha}.")

    def decide(
        self, run: Run, candidates: Sequence[Candidate], *, actor: str | None = None
    ) -> Record[EditAdopted] | None:
        """Log the result and the verdict for each rival, and adopt the best that passes."""
        evidence = [
            cited
            for each in candidates
            for cited in (each.proposal, *each.pairs, each.embedding, *each.others)
            if cited is not None
        ]
        results = [run.emit(each, actor=actor, causes=evidence) for each in self.weigh(candidates)]
        adopted = None
        # The winner goes last, so that it gives way if a fork forces one of its rivals through.
        for result in sorted(results, key=lambda record: record.data.rank == 1):
            edit, wins = result.data.edit, result.data.rank == 1 and adopted is None
            causes = [result.seq, *([adopted.seq] if adopted else [])]
            if verdict := run.decide(ADOPTION, edit, wins, actor=actor, causes=causes):
                cited = [result.data.proposal, verdict.seq]
                adopted = run.emit(EditAdopted(edit), actor=actor, causes=cited)
        return adopted

    def weigh(self, candidates: Sequence[Candidate]) -> list[GateDecided]:
        """The result for each rival. It logs nothing, so an audit can do it again."""
        results = [self._measure(candidate) for candidate in candidates]
        running = [n for n, each in enumerate(candidates) if each.proposal.data.problem is None]
        if self.rule == "holm":
            self._correct(results, running)
        gains = _z_scores([results[n].gain or 0.0 for n in running])
        novelties = _z_scores([results[n].novelty or 0.0 for n in running])
        scores = {
            n: gain + self.novelty_weight * novelty
            for n, gain, novelty in zip(running, gains, novelties, strict=True)
        }
        ranked = sorted((n for n in running if results[n].eligible), key=lambda n: -scores[n])
        ranks = {n: rank for rank, n in enumerate(ranked, 1)}
        return [
            msgspec.structs.replace(result, score=scores.get(n), rank=ranks.get(n))
            for n, result in enumerate(results)
        ]

    def _measure(self, candidate: Candidate) -> GateDecided:
        proposal = candidate.proposal.data
        differences = [pair.data.candidate - pair.data.incumbent for pair in candidate.pairs]
        needed = 0 if proposal.problem else {"none": 0, "margin": 1}.get(self.rule, 2)
        if len(differences) < needed:
            raise ValueError(f"The {self.rule} gate needs {needed} or more pairs for each edit.")
        if any(pair.data.edit != proposal.edit for pair in candidate.pairs):
            raise ValueError(f"The edit {proposal.edit} was given another edit's pairs.")
        if len({pair.seq for pair in candidate.pairs}) < len(differences):
            raise ValueError(f"The edit {proposal.edit} was given one pair more than once.")
        gain, error = _mean_and_error(differences)
        threshold = p_value = None
        if gain is not None and proposal.problem is None and self.rule != "none":
            threshold = self.margin
            if self.rule == "normal" and error:
                threshold += normal_critical(self.alpha) * error
            if self.rule == "holm" and error:
                p_value = student_tail((gain - self.margin) / error, len(differences) - 1)
            elif self.rule == "holm":
                p_value = 0.0 if gain > self.margin else 1.0
        passes = gain is not None and threshold is not None and gain > 0 and gain >= threshold
        return GateDecided(
            edit=proposal.edit,
            rule=self.rule,
            margin=self.margin,
            alpha=self.alpha,
            novelty_weight=self.novelty_weight,
            proposal=candidate.proposal.seq,
            pairs=tuple(pair.seq for pair in candidate.pairs),
            embedding=candidate.embedding.seq if candidate.embedding else None,
            others=tuple(other.seq for other in candidate.others),
            gain=gain,
            standard_error=error,
            p_value=p_value,
            threshold=threshold,
            novelty=_novelty(candidate),
            score=None,
            eligible=proposal.problem is None and (self.rule == "none" or passes),
            rank=None,
        )

    def _correct(self, results: list[GateDecided], running: list[int]) -> None:
        """Holm's method: test from the smallest p up at rising levels, until one fails."""
        adjusted = holm({n: results[n].p_value or 0.0 for n in running})
        for step, (n, p_value) in enumerate(adjusted.items()):
            result, level = results[n], self.alpha / (len(running) - step)
            critical = student_critical(level, len(result.pairs) - 1)
            results[n] = msgspec.structs.replace(
                result,
                threshold=self.margin + critical * (result.standard_error or 0.0),
                eligible=p_value <= self.alpha and (result.gain or 0.0) > 0,
            )


def _mean_and_error(differences: list[float]) -> tuple[float | None, float | None]:
    if len(differences) < 2:
        return (differences[0] if differences else None), None
    error = portable.standard_error(differences)
    return (portable.mean(differences) if error else differences[0]), error


def _novelty(candidate: Candidate) -> float | None:
    if candidate.embedding is None or not candidate.others:
        return None
    own = candidate.embedding.vector
    return portable.mean(1 - portable.cosine(own, other.vector) for other in candidate.others)


def _z_scores(values: list[float]) -> list[float]:
    deviation = math.sqrt(portable.variance(values, sample=False)) if values else 0.0
    if not deviation:
        return [0.0] * len(values)
    centre = portable.mean(values)
    return [(value - centre) / deviation for value in values]
