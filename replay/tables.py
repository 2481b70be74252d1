"""The tables that SQL gets besides the events: runs, receipts and the projections' histories."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import astuple

from simledger.events.errors import BadInput
from simledger.projections.database import Database, Table
from simledger.projections.projection import Projection, folding
from simledger.replay.recording import Recording

_RUNS = {
    "run": "str",
    "scenario": "str",
    "version": "int",
    "seed": "int",
    "status": "str",
    "model": "str",
    "embedder": "str",
    "events": "int",
    "calls": "int",
    "cost": "float",
    "head": "str",
    "parent": "str",
    "config": "json",
    "results": "json",
}
_RECEIPTS = {
    "run": "str",
    "request": "str",
    "sample": "int",
    "cost": "float",
    "latency_s": "float",
    "attempts": "int",
    "provider_id": "str",
    "cached_tokens": "int",
    "adaptations": ["str"],
}


def database_of(
    runs: Sequence[Recording],
    projections_of: Callable[[Recording], Iterable[type[Projection]]],
    more: Mapping[str, Table] | None = None,
) -> Database:
    tables = {
        "runs": Table(_RUNS, lambda: (tuple(run.summary().values()) for run in runs)),
        "receipts": Table(_RECEIPTS, partial(_receipts, runs)),
        **(more or {}),
    }
    folds: dict[str, list[tuple[Recording, type[Projection]]]] = {}
    for run in runs:
        for kind in projections_of(run):
            if kind.columns:
                folds.setdefault(kind.name, []).append((run, kind))
    for name, each in folds.items():
        columns = {column: shape for _, kind in each for column, shape in kind.columns.items()}
        rows = partial(_history, each, list(columns))
        tables[f"{name.lower()}_history"] = Table({"run": "str", "seq": "int", **columns}, rows)
    return Database(runs, tables)


def _receipts(runs: Sequence[Recording]) -> Iterator[tuple[Any, ...]]:
    for run in runs:
        for paid in run.receipts():
            yield run.name, *astuple(paid)


def _history(
    folds: list[tuple[Recording, type[Projection]]], columns: list[str]
) -> Iterator[tuple[Any, ...]]:
    for run, kind in folds:
        projection = kind()
        for record in folding(projection, run):
            for row in projection.history(record):
                if len(row) != len(kind.columns):
                    raise BadInput(
                        f"{kind.__name__}.history gave {row!r}. Give one value a column."
                    )
                values = dict(zip(kind.columns, row, strict=True))
                yield run.name, record.seq, *map(values.get, columns)
