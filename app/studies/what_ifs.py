"""What a decision or a reply caused: the run is continued many times, with it and without it.

The samples are a study of two arms. An `original` cell is a fork of the run that draws anew after
the event, and its `changed` cell is a fork of that one. So the two share every draw and reply that
they can.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import msgspec

from simledger.definition import Scenario
from simledger.engine.global_random import derive_seed
from simledger.engine.models import Embedder, GivenModel, models_text
from simledger.engine.options import Options
from simledger.events.core import LlmCalled
from simledger.events.errors import BadInput, command, joined, option, unknown
from simledger.replay.decisions import adoptions, decision_behind, reversal_of
from simledger.replay.forks import Changes, Fork
from simledger.replay.recording import Recording
from simledger.replay.why import seq_of
from simledger.studies import measures as defined
from simledger.studies.cell_task import Setup
from simledger.studies.cells import measures_in
from simledger.studies.manifest import Cell, Condition, Intervention, Manifest, digest_of
from simledger.studies.planning import Parent, Plan, address_of, checked_name, slug
from simledger.studies.presentation import caveats_of
from simledger.studies.spec import MAX_CELLS
from simledger.studies.statistics import CONFIDENCE, RESAMPLES
from simledger.studies.study import Study

ORIGINAL, CHANGED = "original", "changed"


class Effect(msgspec.Struct, frozen=True):
    """The changed arm less the original, with its 95% interval. `n` counts the pairs."""

    seq: int
    change: str
    measure: str
    n: int
    difference: float | None
    low: float | None
    high: float | None
    p: float | None
    p_holm: float | None
    is_model_labelled: bool = False


class Effects(msgspec.Struct, frozen=True):
    """`effects` is by measure, for one change. `ranking` has all of them, the largest first."""

    study: str
    run: str
    effects: dict[str, Effect]
    ranking: list[Effect]
    caveats: list[str] = []  # such as samples that failed, and so are left out

    @classmethod
    def of(cls, study: Study) -> "Effects":
        changes = {each.seq: each for each in study.manifest.interventions}
        found, rows = [], study.rows()
        for row in rows:
            if row.factors["arm"] == CHANGED:
                change = changes[row.factors.get("event", min(changes))]
                test = (row.difference, row.difference_low, row.difference_high, row.p, row.p_holm)
                about = (change.seq, change.words, row.measure, row.pairs or 0)
                found.append(Effect(*about, *test, row.is_model_labelled))
        is_one = len(changes) == 1
        ranking = found if is_one else sorted(found, key=lambda each: -abs(each.difference or 0))
        effects = {each.measure: each for each in found if is_one}
        caveats = list(caveats_of(study, rows))
        return cls(study.name, changes[min(changes)].run, effects, ranking, caveats)

    @property
    def title(self) -> str:
        if not self.ranking:
            return f"No sample of {self.run} gave a result"
        if self.effects:
            return f"What if: {self.ranking[0].change}"
        return f"What if each adoption in {self.run} had not gone ahead: {self.ranking[0].measure}"

    @property
    def note(self) -> str:
        reading = (
            "A difference is the changed run's value less the original's, over paired samples. "
            + command("load_study", self.study)
            + " has both arms."
        )
        return joined("\n", [*self.caveats, reading])

    def table(self) -> list[dict[str, Any]]:
        return [
            ({"measure": e.measure} if self.effects else {"what if": e.change.rstrip(".")})
            | {"n": e.n, "difference": e.difference, "95% low": e.low, "95% high": e.high, "p": e.p}
            | ({} if self.effects else {"Holm p": e.p_holm})
            for e in self.ranking
        ]


def plan_what_if(
    parent: Recording,
    scenario: Scenario,
    subject: int | str | None,
    reply: str | None,
    samples: int,
    measures: defined.Measures | None,
    models: Mapping[str, GivenModel | Embedder],
    name: str | None,
    options: Options,
    *,
    is_dry_run: bool,
) -> Plan:
    """With no subject, every adoption is reversed, each in its own pair of arms."""
    changes = _changes_of(parent, subject, reply)
    wanted = _checked_measures(parent, measures, is_ranking=subject is None)
    _check_samples(samples, len(changes))
    stem = slug(f"{parent.name}-what-if-{'all' if subject is None else min(changes)}")
    if reply is not None:
        stem = slug(f"{stem}-{derive_seed(0, reply) % 2**24:06x}")
    name = checked_name(name or stem)
    conditions, setups, cells, parents = [], {}, [], {}
    for seq, change in changes.items():
        event = {"event": seq} if subject is None else {}
        resampled = Changes(models=models, reseed=(seq, 0))
        for arm, arm_changes in (ORIGINAL, resampled), (CHANGED, _both(resampled, change)):
            fork = Fork(parent, scenario.source, arm_changes, options)
            job, label = fork.job(scenario), f"event={seq}, " * bool(event) + f"arm={arm}"
            setup = Setup(
                address_of(scenario), scenario.source, job.started, job.files, fork.router.models
            )
            setups[label] = setup = replace(setup, sample_of=parent.head)
            model = models_text(job.started.models)
            conditions.append(Condition(label, event | {"arm": arm}, model, job.started.config))
            for sample in range(1, samples + 1):
                started = setup.with_seed(sample).started
                run = _run_name(name, event, arm, sample)
                cells.append(Cell(run, label, sample, digest_of(started)))
                parents[run] = (
                    Parent(parent, Changes(reseed=started.reseeds[-1]))
                    if arm == ORIGINAL
                    else Parent(_run_name(name, event, ORIGINAL, sample), change)
                )
    is_limited = is_dry_run or options.budget is not None or options.max_calls is not None
    if subject is None and fork.router.served and not is_limited:
        raise BadInput(
            f"Ranking {len(changes)} adoptions continues the run {len(cells):,} times. "
            "Give it a limit with "
            + option("budget")
            + " or "
            + option("max_calls")
            + ", and see "
            + option("dry_run", True)
            + " first."
        )
    for role in () if is_dry_run else fork.router.served:
        fork.router.endpoint(role)  # the parent's, unless the user has stated another
    about = [
        Intervention(parent.name, parent.head, seq, _in_words(parent, seq, change))
        for seq, change in changes.items()
    ]
    manifest = Manifest(
        scenario.name,
        conditions,
        cells,
        f"What if, in {parent.name}, "
        + (about[0].words if subject is not None else "each adoption had not gone ahead."),
        measures=defined.texts_of(wanted),
        baseline={"arm": ORIGINAL},
        interventions=about,
    )
    return Plan(name, scenario, manifest, setups, parents, wanted)


def _run_name(study: str, event: dict[str, int], arm: str, sample: int) -> str:
    factors = event | {"arm": arm, "sample": sample}
    return ",".join([study, *(f"{name}={value}" for name, value in factors.items())])


def _both(resampled: Changes, change: Changes) -> Changes:
    return replace(resampled, reply=change.reply, flip=change.flip)


def _changes_of(
    parent: Recording, subject: int | str | None, reply: str | None
) -> dict[int, Changes]:
    if subject is None:
        if reply is not None:
            raise BadInput(
                option("reply") + " replaces one call's reply. Give that call's seq as well."
            )
        found = {each.seq: Changes(flip=each.seq) for each in adoptions(parent)}
        if not found:
            raise BadInput(f"{parent.name} adopted nothing. Give a decision's or a call's seq.")
        return found
    seq = seq_of(parent, subject)
    if reply is not None:
        return {seq: Changes(reply=(seq, reply))}
    if parent.is_a(seq, LlmCalled):
        raise BadInput(
            f"Event {seq} is a call. Say what it should have said with "
            + option("reply", blank="TEXT")
            + "."
        )
    seq = decision_behind(parent, seq).seq
    return {seq: Changes(flip=seq)}


def _in_words(parent: Recording, seq: int, change: Changes) -> str:
    return reversal_of(parent, seq, change.reply[1] if change.reply else None)


def _checked_measures(
    parent: Recording, measures: defined.Measures | None, *, is_ranking: bool
) -> dict[str, Any]:
    """Each measure is tried on the parent first, so that a mistake costs nothing."""
    wanted, own = defined.parsed(measures), measures_in(parent.results)
    for name, definition in wanted.items():
        if definition is not None:
            defined.values_of(name, definition, [parent])
        elif name not in own:
            raise unknown("measure", name, own)
    if not wanted and not own:
        raise BadInput(
            f"{parent.name} has no numeric result. Give "
            + option("measure", "NAME=SELECT ...")
            + "."
        )
    if is_ranking and len(wanted or own) != 1:
        raise BadInput(
            "Name the one measure to rank by with " + option("measure") + f": {', '.join(own)}."
        )
    return wanted


def _check_samples(samples: int, comparisons: int) -> None:
    if not isinstance(samples, Integral):
        raise BadInput(option("samples") + f" takes a whole number, not {samples!r}.")
    level = (1 - CONFIDENCE) / comparisons
    if level <= 1 / (RESAMPLES + 1) or 2 * samples * comparisons > MAX_CELLS:
        raise BadInput(
            f"{comparisons:,} changes with {samples:,} samples are too many: the limits are 499 "
            f"changes and {MAX_CELLS:,} runs. Ask for fewer samples, or name one subject."
        )
    if samples < (fewest := 1 + math.ceil(math.log2(1 / level))):
        correction = f" after correcting for {comparisons} adoptions" * (comparisons > 1)
        raise BadInput(
            f"With {samples} samples, p cannot fall below 0.05{correction}, whatever the effect. "
            "Give " + option("samples", fewest) + " or more."
        )
