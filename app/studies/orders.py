"""One sitting at one cell: what a worker is told, what it does, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from simledger.definition import Scenario
from simledger.engine.access import Access, Meter
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.roster import Embedder, Model, Roster, served_among
from simledger.events.core import InputRead, RunStarted
from simledger.events.errors import BadInput, OverBudget, ScenarioFailed, SimledgerError, Stopped
from simledger.registry import find
from simledger.replay import start
from simledger.replay.notes import Notes, Source
from simledger.replay.store import Store

Report = Callable[[Meter], None]


@dataclass(frozen=True)
class Setup:
    """All that a cell's log depends on. Input files travel in it as text."""

    scenario: str | Scenario
    source: Source | None
    started: RunStarted
    files: tuple[InputRead, ...]
    models: Mapping[str, Model]
    embedder: Embedder

    def with_seed(self, seed: int) -> Self:
        return replace(self, started=msgspec.structs.replace(self.started, seed=seed))

    @property
    def served(self) -> list[str]:
        return served_among(self.started.models, self.started.embedder)

    @property
    def can_travel(self) -> bool:
        """Whether it is all names. A notebook's functions and classes exist only in its process."""
        parts = (self.scenario, self.embedder, *self.models.values())
        return all(isinstance(part, str) for part in parts)


@dataclass(frozen=True)
class Order:
    setup: Setup
    store: Path
    run: str
    access: Access
    switch_endpoint: bool = False


class Outcome(NamedTuple):
    """`lost`: the worker died. `refused`: its log failed a check. `unsent`: none takes orders."""

    kind: Literal["finished", "failed", "over budget", "stopped", "lost", "refused", "unsent"]
    problem: str | None = None


def perform(order: Order, report: Report | None = None) -> Outcome:
    """Start the cell's run, or resume it. Whatever goes wrong is this one cell's outcome."""
    try:
        _advance(order, replace(order.access, progress=report))
    except ScenarioFailed as error:
        return Outcome("failed", f"It {_cause_of(error, order)} See error.txt beside its log.")
    except Stopped as error:
        cause = _cause_of(error, order).removeprefix("stopped. ")
        return Outcome("over budget" if isinstance(error, OverBudget) else "stopped", cause)
    except SimledgerError as error:
        return Outcome("stopped", str(error))
    except (Exception, SystemExit) as error:
        return Outcome("stopped", f"{type(error).__name__}: {error}")
    return Outcome("finished")


def _advance(order: Order, access: Access) -> None:
    setup, store = order.setup, Store(order.store)
    scenario = _find(setup.scenario, setup.source)
    code = (scenario.version, scenario.source and scenario.source.sha256)
    if code != (setup.started.version, setup.source and setup.source.sha256):
        raise BadInput(f"The worker has another version of {scenario.name} than the sweep.")
    if order.run in store:
        choices = (setup.models, setup.embedder, access, order.switch_endpoint)
        start.resume(store.open(order.run), scenario, setup.source, *choices)
        return
    endpoint = partial(Endpoint.of, access)
    roster = Roster(setup.models, setup.embedder, scenario.rules, access, endpoint)
    if roster.served:
        roster.server()
    notes = Notes(source=setup.source, endpoint=endpoint().address if roster.served else None)
    start.start(store, order.run, scenario.job(setup.started, setup.files), roster, access, notes)


@cache
def _find(scenario: str | Scenario, source: Source | None) -> Scenario:
    """A file is run once in each worker. `source` keys the cache."""
    return find(scenario)


def _cause_of(error: SimledgerError, order: Order) -> str:
    """The last line of the message is advice for a lone run, and a study gives its own."""
    lines = str(error).removeprefix(f"{order.run} ").split("\n")
    return " ".join(lines[:-1] or lines)[:1000].rstrip(".") + "."
