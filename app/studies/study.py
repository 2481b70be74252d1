"""A stored study, as it stands. Reading one runs none of its scenario's code."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from statistics import fmean
from typing import Any

from simledger.events.errors import unknown
from simledger.replay.recording import Recording, Status
from simledger.replay.store import Store, StorePath
from simledger.studies.cells import CellResult, CellStatus, result_of
from simledger.studies.manifest import Condition, Plot, StudyFolder, label_of, study_names, text_of
from simledger.studies.results import Results, Row
from simledger.studies.spec import dotted


class Study:
    def __init__(self, folder: StudyFolder, opened: Mapping[str, Recording] | None = None) -> None:
        """`opened` has runs that are already being read, so that none is checked twice."""
        self.folder = folder
        self.manifest = folder.manifest()
        self.name = folder.name
        self.about = self.manifest.about
        self.scenario = self.manifest.scenario
        self.conditions = self.manifest.conditions
        self.paper = self.manifest.paper
        self._opened = opened or {}

    def __repr__(self) -> str:
        return f"<Study {self.name}: {self.scenario}, {len(self.cells)} cells, {self.status}>"

    def run(self, name: str) -> Recording | None:
        """A cell's run, if it has started. A name is never taken for a path."""
        store = self.folder.store
        return store.open(self._opened.get(name, name)) if name in store else None

    @cached_property
    def cells(self) -> list[CellResult]:
        problems = self.folder.account().problems
        return [
            result_of(cell, self.run(cell.run), problems.get(cell.run))
            for cell in self.manifest.cells
        ]

    @property
    def progress(self) -> dict[CellStatus, int]:
        return dict(Counter(cell.status for cell in self.cells))

    @property
    def status(self) -> Status:
        statuses = self.progress.keys()
        if statuses <= {"finished"}:
            return "finished"
        if self.folder.is_running():
            return "running"
        return "stopped" if statuses & {"waiting", "stopped", "running"} else "failed"

    @property
    def models(self) -> str:
        return "; ".join(dict.fromkeys(condition.model for condition in self.conditions))

    @property
    def head(self) -> str:
        """Stands for every log of the study: the SHA-256 of their heads, sorted, one a line."""
        heads = sorted(cell.head or "" for cell in self.cells)
        return sha256("".join(f"{head}\n" for head in heads).encode()).hexdigest()

    @property
    def cost(self) -> float | None:
        """Dollars paid, for runs that are no longer cells too. None if some are not known."""
        retired = (self.run(name) for name in self.manifest.retired)
        costs = [each.cost for each in (*self.cells, *retired) if each is not None]
        return None if None in costs else math.fsum(filter(None, costs))

    @cached_property
    def measured(self) -> list[str]:
        """Every measure that some run gave."""
        return list(dict.fromkeys(name for cell in self.cells for name in cell.measures))

    @property
    def measures(self) -> list[str]:
        return self.manifest.measures or self.measured

    def rows(
        self, measures: Sequence[str] | None = None, baseline: Mapping[str, Any] | None = None
    ) -> list[Row]:
        """The results table. Both choices default to the study file's."""
        for measure in measures or ():
            if measure not in self.measured:
                raise unknown("measure", measure, self.measured)
        chosen = baseline or self.manifest.baseline
        return list(self._results.rows(measures or self.measures, chosen))

    def summaries(self) -> list[Row]:
        """The rows without their comparisons."""
        return [self._results.row(each, name) for name in self.measures for each in self.conditions]

    @property
    def plots(self) -> list[Plot]:
        return self.manifest.plots or [Plot("condition", measure) for measure in self.measures]

    @cached_property
    def axes(self) -> set[str]:
        """All that a plot's `x` can be."""
        return {*self.measured, *(name for each in self.conditions for name in _about(each))}

    def points(self, plot: Plot) -> list[dict[str, Any]]:
        """A plot's means and intervals, one for each condition that has a value."""
        if plot.x not in self.axes:
            return []
        rows = [(each, self._results.row(each, plot.y)) for each in self.conditions]
        placed = [(each, self._place(each, plot.x), row) for each, row in rows if row.n]
        if not all(type(x) in (int, float) for _, x, _ in placed):
            placed = [(each, text_of(x), row) for each, x, row in placed]
        # A series takes in as many factors as keep two points from sharing a place.
        apart = [plot.colour] if plot.colour else []
        for factor in dict.fromkeys(name for each in self.conditions for name in each.factors):
            places = {(x, _series(each, apart)) for each, x, _ in placed}
            if len(places) < len(placed) and factor not in (plot.x, *apart):
                apart.append(factor)
        return [
            {"x": x, "series": _series(each, apart), "condition": each.name, "n": row.n}
            | {"mean": row.mean, "low": row.ci_low, "high": row.ci_high, "published": row.published}
            for each, x, row in placed
        ]

    @cached_property
    def _results(self) -> Results:
        return Results(self.name, self.conditions, self.cells, self.paper)

    def _place(self, condition: Condition, x: str) -> Any:
        known = _about(condition)
        if x in known:
            return known[x]
        values = self._results.values(condition.name, x).values()
        return fmean(values) if values else condition.name


def load_study(name: str, *, store: StorePath = None) -> Study:
    """Open a study that `sweep` has run, or is running, in the store."""
    folder = StudyFolder(Store(store), name)
    if not folder.exists():
        raise unknown("study", name, study_names(store))
    return Study(folder)


def _about(condition: Condition) -> dict[str, Any]:
    settings = condition.config | dict(dotted(condition.config))
    return {"condition": condition.name, "model": condition.model} | settings | condition.factors


def _series(condition: Condition, factors: Sequence[str]) -> str:
    values = {name: condition.factors[name] for name in factors if name in condition.factors}
    return text_of(*values.values()) if len(values) == 1 else label_of(values)
