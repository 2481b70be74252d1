"""The SQL views of a store's studies. Nothing is read until a query names one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, cast

from msgspec.structs import astuple

from simledger.events.shapes import shape_of
from simledger.projections.database import Table
from simledger.replay.recording import Recording
from simledger.replay.store import Store
from simledger.studies.cells import CellResult
from simledger.studies.manifest import StudyFolder, study_names
from simledger.studies.results import Row
from simledger.studies.study import Study

_CELL = {
    **{"study": "str", "condition": "str", "factors": "json", "model": "str", "seed": "int"},
    **{"run": "str", "head": "str"},
}
_CELLS = {**_CELL, "status": "str", "calls": "int", "unusable": "int", "cost": "float"}
_MEASURES = {**_CELL, "measure": "str", "value": "float"}


def study_tables(store: Store, runs: Sequence[Recording]) -> dict[str, Table]:
    """The whole of each study that has one of `runs` among its cells."""

    @cache
    def studies() -> list[Study]:
        opened = {run.name: run for run in runs if run.folder == store.path / run.name}
        every = (Study(StudyFolder(store, name), opened) for name in study_names(store.path))
        return [each for each in every if any(cell.run in opened for cell in each.manifest.cells)]

    def cells() -> Iterator[tuple[tuple[Any, ...], CellResult]]:
        for study in studies():
            about = {each.name: (each.factors, each.model) for each in study.conditions}
            for cell in study.cells:
                condition = (cell.condition, *about.get(cell.condition, (None, None)))
                yield (study.name, *condition, cell.seed, cell.run, cell.head), cell

    return {
        "study_cells": Table(
            _CELLS, lambda: ((*key, c.status, c.calls, c.unusable, c.cost) for key, c in cells())
        ),
        "study_measures": Table(
            _MEASURES, lambda: ((*key, *pair) for key, c in cells() for pair in c.measures.items())
        ),
        "study_results": results_table(lambda: (row for each in studies() for row in each.rows())),
    }


def results_table(rows: Callable[[], Iterable[Row]]) -> Table:
    return Table(shape_of(cast(Any, Row)), lambda: map(astuple, rows()))
