"""All of the scenario's state, as folds of its events."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any

from simledger import EditAdopted, GateDecided, Projection, Record, on, portable
from simledger.scenarios.skills.editing import spelt_out
from simledger.scenarios.skills.events import (
    Bid,
    Founded,
    NoteWritten,
    Pair,
    PayoffMeasured,
    PolicyMeasured,
    PopulationArchived,
    Skill,
    SkillEdit,
    StepSkipped,
)

Z_OF_80_PERCENT = 0.8416


@dataclass(frozen=True)
class Library:
    skills: tuple[Skill, ...]
    seq: int  # the event that made it


class Libraries(Projection, name="libraries"):
    """Each agent's skills and notes, and every past population."""

    columns = {"agent": "str", "library": "str"}

    def __init__(self) -> None:
        self.incumbents: dict[str, Library] = {}
        self.notes: defaultdict[str, list[Record[NoteWritten]]] = defaultdict(list)
        self.archive: list[dict[str, Library]] = []
        self._proposed: dict[str, tuple[Skill, ...]] = {}

    @on(Founded)
    def founded(self, record: Record[Founded]) -> None:
        self.incumbents[record.data.agent] = Library(record.data.skills, record.seq)

    @on(NoteWritten)
    def noted(self, record: Record[NoteWritten]) -> None:
        self.notes[str(record.actor)].append(record)

    @on(SkillEdit)
    def proposed(self, record: Record[SkillEdit]) -> None:
        self._proposed[record.data.edit] = record.data.skills

    @on(EditAdopted)
    def adopted(self, record: Record[EditAdopted]) -> None:
        self.incumbents[str(record.actor)] = Library(self._proposed[record.data.edit], record.seq)

    @on(PopulationArchived)
    def archived(self, record: Record[PopulationArchived]) -> None:
        self.archive.append(dict(self.incumbents))
        self._proposed.clear()

    def state(self) -> dict[str, Any]:
        return {
            agent: {
                "library": spelt_out(library.skills),
                "since": library.seq,
                "last_note": self.notes[agent][-1].data.note if self.notes[agent] else None,
            }
            for agent, library in self.incumbents.items()
        }

    def history(self, record: Record[Any]) -> Iterable[tuple[Any, ...]]:
        if record.type in (Founded.tag, EditAdopted.tag):
            yield record.actor, spelt_out(self.incumbents[str(record.actor)].skills)


class Progress(Projection, name="progress"):
    """The counts and measurements behind the run's results."""

    def __init__(self) -> None:
        self.policies: dict[str, PolicyMeasured] = {}
        self.adoptions = 0
        self.abstentions = 0
        self._distances: defaultdict[int, list[float]] = defaultdict(list)
        self._payoffs: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        self._paired_variance = self._unpaired_variance = 0.0
        self._measured_payoffs: defaultdict[int, list[float]] = defaultdict(list)
        self._margin: float | None = None
        self._errors: list[float] = []
        self._critical = 0.0  # the most standard errors that the gate has added to its margin

    @on(PolicyMeasured)
    def measured(self, record: Record[PolicyMeasured]) -> None:
        self.policies[str(record.actor)] = record.data
        if record.data.distance is not None:
            self._distances[record.data.generation].append(record.data.distance)

    @on(PayoffMeasured)
    def earned(self, record: Record[PayoffMeasured]) -> None:
        self._measured_payoffs[record.data.generation].append(record.data.payoff)

    @on(GateDecided)
    def tested(self, record: Record[GateDecided]) -> None:
        gate = record.data
        if gate.threshold is None:
            return
        self._margin = gate.margin
        if error := gate.standard_error:
            self._errors.append(error)
            self._critical = max(self._critical, (gate.threshold - gate.margin) / error)

    @on(StepSkipped)
    def skipped(self, record: Record[StepSkipped]) -> None:
        self.abstentions += record.data.role == "actor"

    @on(EditAdopted)
    def adopted(self, record: Record[EditAdopted]) -> None:
        self.adoptions += 1

    @on(Bid)
    def bid(self, record: Record[Bid]) -> None:
        self.abstentions += record.data.abstained

    @on(Pair)
    def evaluated(self, record: Record[Pair]) -> None:
        self._payoffs[record.data.edit].append((record.data.candidate, record.data.incumbent))

    @on(PopulationArchived)
    def archived(self, record: Record[PopulationArchived]) -> None:
        for pairs in self._payoffs.values():
            self._paired_variance += portable.variance([new - old for new, old in pairs])
            sides = zip(*pairs, strict=True)
            self._unpaired_variance += portable.total(map(portable.variance, sides))
        self._payoffs.clear()

    @property
    def distances(self) -> list[float]:
        """The mean distance from equilibrium at the start, and after each generation."""
        return [portable.mean(each) for each in self._distances.values()]

    @property
    def payoffs(self) -> list[float]:
        """The mean measured payoff at the start, and after each generation."""
        return [portable.mean(each) for each in self._measured_payoffs.values()]

    @property
    def has_tested(self) -> bool:
        return self._margin is not None

    @property
    def detectable_gain(self) -> float | None:
        """The true gain that passes about 80% of the time, at the median standard error."""
        if self._margin is None or not self._errors:
            return None
        return self._margin + (self._critical + Z_OF_80_PERCENT) * median(self._errors)

    @property
    def variance_ratio(self) -> float | None:
        """The variance of a pair's difference, over what it would be with independent sides."""
        return self._paired_variance / self._unpaired_variance if self._unpaired_variance else None

    def state(self) -> dict[str, Any]:
        counts = {"adoptions": self.adoptions, "abstentions": self.abstentions}
        curve = {"payoffs": self.payoffs} if self.payoffs else {"distances": self.distances}
        return {**curve, "variance_ratio": self.variance_ratio, **counts}
