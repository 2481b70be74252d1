"""Reading labels. A labelling is a run of its own, stored beside the runs that it is about."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from simledger.events.errors import BadInput, command
from simledger.events.event import Event
from simledger.events.index import stamp_of
from simledger.events.log import Log

SCENARIO = "simledger.label"
MARK = ",label="  # in the name of every labelling

_reads = ContextVar[list[Log]]("reads")


class LabelAssigned(Event, tag="label.assigned"):
    """A model's label for the call at `call_seq`. None if it gave no usable one."""

    head: str  # of the labelled run
    call_seq: int
    value: str | None


class Labelling:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.settings = log.started.config
        self.name = str(self.settings.get("name"))
        self.model = log.started.models.get("default", "")

    def covers(self, run: Log) -> bool:
        """Runs are known by their heads, so renaming one loses nothing."""
        return run.head in self.settings.get("heads", ())

    def labels(self, run: Log) -> list[LabelAssigned]:
        if self.log.ending != "finished":
            raise BadInput(
                f"The labelling {self.log.name} has not finished, so some of its labels are "
                "missing. Run the same " + command("label") + " again."
            )
        return self._by_head.get(run.head, [])

    @cached_property
    def _by_head(self) -> dict[str, list[LabelAssigned]]:
        found: dict[str, list[LabelAssigned]] = {}
        for record in self.log.events(LabelAssigned):
            found.setdefault(record.data.head, []).append(record.data)
        return found


def labellings_of(run: Log) -> list[Labelling]:
    """Those in the run's store, whichever runs they are about."""
    logs = sorted(run.path.parent.parent.glob(f"*{MARK}*/{run.path.name}"))
    found = (_opened(path, stamp_of(path)) for path in logs)
    return [each for each in found if each.log.started.scenario == SCENARIO]


def label_rows(run: Log, *, skip_unfinished: bool = False) -> Iterator[tuple[Any, ...]]:
    """The run's rows of the `labels` view."""
    _reads.get([]).append(run)
    for labelling in labellings_of(run):
        if labelling.covers(run) and (labelling.log.ending == "finished" or not skip_unfinished):
            for label in labelling.labels(run):
                yield run.name, label.call_seq, labelling.name, label.value, labelling.model


@contextmanager
def noting_reads() -> Iterator[list[Log]]:
    """Gives a list, which gains each run whose labels are read within the block."""
    runs: list[Log] = []
    token = _reads.set(runs)
    try:
        yield runs
    finally:
        _reads.reset(token)


@lru_cache(maxsize=64)
def _opened(path: Path, stamp: object) -> Labelling:
    """Read once for all the cells of a study. `stamp` keys the cache."""
    return Labelling(Log(path, path.parent.name))
