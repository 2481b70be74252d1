"""The runs and studies that the viewer may show. A run comes only once its chain is checked."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

from simledger.definition import Scenario
from simledger.engine.gateway.journal import Receipt
from simledger.events.chain import checked_lines
from simledger.events.errors import BadInput, SimledgerError, unknown
from simledger.events.event import Record
from simledger.events.index import stamp_of
from simledger.events.log import decoder_of
from simledger.projections import BUILT_IN
from simledger.projections.projection import Projection
from simledger.projections.usage import Usage
from simledger.registry import find
from simledger.replay.recording import Recording
from simledger.replay.store import Store, StorePath
from simledger.reporting.subjects import RunSubject
from simledger.studies import Study, load_study, study_names
from simledger.viewer.checkpoints import Checkpoints
from simledger.viewer.readings import Reading, Readings

_FRESHER_WITHIN_S = 0.2


class Snapshot:
    """A checked log, and what has been worked out from it."""

    def __init__(self, run: Recording, stamp: object, trusted: Scenario | None) -> None:
        self.run = run
        self._summary = run.summary()  # checks the chain
        self._stamp = stamp
        self._trusted = trusted if trusted and trusted.name == run.started.scenario else None
        self.states = Checkpoints(run)
        self.drawn: dict[str, str] = {}

    @property
    def summary(self) -> dict[str, Any]:
        status = self.run.status
        if status == "stopped" and stamp_of(self.run.path) != self._stamp:
            status = "running"  # it ended since this snapshot, and the next will say how
        return self._summary | {"status": status}

    @cached_property
    def subject(self) -> RunSubject:
        return RunSubject.of(self.run, self._trusted)

    @cached_property
    def projections(self) -> dict[str, type[Projection]]:
        """The scenario's own, then each built-in one whose first event type is in the log."""
        scenario = self.subject.scenario
        known = {kind.name: kind for kind in (scenario.projections if scenario else ())}
        for kind in BUILT_IN:
            if self.run.seqs(next(iter(kind.handlers))):
                known.setdefault(kind.name, kind)
        return known

    @cached_property
    def usage(self) -> Reading[dict[str, Any]]:
        """Totals over every call, which a page of a long run need not wait for."""
        return Reading(lambda: self.states.state(Usage, len(self.run) - 1))

    @cached_property
    def receipts(self) -> dict[tuple[str, int], Receipt]:
        return {(paid.request, paid.sample): paid for paid in self.run.receipts()}


class RunCache:
    def __init__(
        self, store: StorePath = None, runs: Sequence[str] = (), scenario: str | None = None
    ) -> None:
        """With `runs`, it holds only those. `scenario` is code that the user trusts."""
        self.store, self.scenario = Store(store), scenario
        opened = {source: self.store.open(source) for source in runs}
        self._given = {run.name: run for run in opened.values()}
        self._sources = {run.name: source for source, run in opened.items()}
        if len(self._given) < len(opened):
            raise BadInput("Two of those runs have one name. Rename one.")
        self._trusted = None if scenario is None else find(scenario)
        self._runs, self._studies = Readings[Snapshot](), Readings[Study]()

    def names(self) -> list[str]:
        return list(self._given) or self.store.names()

    def sources(self, name: str) -> list[str]:
        """How another process finds one run, or with no name all. Empty means the whole store."""
        return [self._sources.get(name, name)] if name else list(self._sources.values())

    def studies(self) -> list[str]:
        return [] if self._given else study_names(self.store.path)

    def open(self, name: str) -> Snapshot:
        return self.within(name, _FRESHER_WITHIN_S) or self._reading(name).future.result()

    def within(self, name: str, patience_s: float) -> Snapshot | None:
        """The run, unless its check takes longer. With no patience, no first check begins."""
        if not patience_s and name not in self._runs:
            return None
        reading = self._reading(name)
        if shot := reading.within(patience_s):
            return shot
        # A writer only appends, so what was checked before still stands.
        is_live = reading.earlier and reading.earlier.run.status == "running"
        return reading.earlier if is_live else None

    def study(self, name: str) -> Reading[Study]:
        if name not in self.studies():
            raise unknown("study", name, self.studies())
        unread = load_study(name, store=self.store.path)
        runs = [cell.run for cell in unread.manifest.cells if cell.run in self.store]
        logs = [stamp_of(self._unread(run).path) for run in runs]
        stamp = (unread.manifest, unread.folder.is_running(), logs)
        return self._studies.of(name, stamp, partial(self._read_study, unread, runs))

    def first_events(self, name: str, count: int) -> list[Record[dict[str, Any]]]:
        """The start of a chain can be checked by itself, however long the rest is."""
        with self._unread(name).path.open("rb") as file:
            lines = [line for line, _ in islice(checked_lines(file, name), count)]
        return list(map(decoder_of(dict[str, Any]).decode, lines))

    def _unread(self, name: str) -> Recording:
        """The name comes from a URL, so it is looked up and never taken for a path."""
        if name in self._given:
            return self._given[name].reread()
        if self._given or name not in self.store:
            raise unknown("run", name, self.names())
        return self.store.open(name)

    def _reading(self, name: str) -> Reading[Snapshot]:
        run = self._unread(name)
        stamp = stamp_of(run.path)
        return self._runs.of(name, stamp, partial(Snapshot, run, stamp, self._trusted))

    def _read_study(self, unread: Study, runs: list[str]) -> Study:
        checked = {}
        for name in runs:
            with suppress(SimledgerError):  # the study reports it
                checked[name] = self._reading(name).future.result().run
        study = Study(unread.folder, checked)
        len(study.cells)  # reads them all
        return study
