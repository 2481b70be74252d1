"""A stored run: its log, and what lies beside it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from simledger.engine.access import Meter
from simledger.engine.journal import Journal, Receipt, read_receipts
from simledger.engine.models.roster import (
    FUNCTION,
    is_served,
    models_text,
    served_among,
)
from simledger.events.core import LlmCalled
from simledger.events.errors import BadInput
from simledger.events.event import Event, Record
from simledger.events.log import Log
from simledger.projections import BUILT_IN
from simledger.projections.projection import Projection, project
from simledger.replay import locks
from simledger.replay.notes import Notes

EVENTS = "events.jsonl"

E = TypeVar("E", bound=Event)
P = TypeVar("P", bound=Projection)
Status = Literal["finished", "failed", "running", "stopped"]


class Recording(Log):
    meter: Meter | None = None  # set on the run that `record`, `resume` or `fork` returns

    def __init__(self, path: Path, name: str, folder: Path | None) -> None:
        """A pack or a lone log has no folder."""
        super().__init__(path, name, cached=folder is not None)
        self.folder = folder
        # Whose histories `sql` offers. The layer that can load a scenario adds that one's own.
        self.projections: Callable[[], Iterable[type[Projection]]] = lambda: BUILT_IN

    def __repr__(self) -> str:
        return (
            f"<Recording {self.name}: {self.started.scenario}, {len(self)} events, {self.status}>"
        )

    def view(self, projection: type[P], at: int | None = None) -> P:
        """A projection just after event `at`, or at the end."""
        if at is not None and not 0 <= at < len(self):
            raise BadInput(f"{self.name} has no event {at}. It has 0 to {len(self) - 1}.")
        return project(projection, self, at)

    def walk(self, *kinds: type[E], along: Iterable[Projection]) -> Iterator[Record[E]]:
        """The events of these types. At each, the projections stand as they did just before it."""
        views, wanted = list(along), {kind.tag: kind for kind in kinds}
        folded = {tag: kind for view in views for tag, (kind, _) in view.handlers.items()}
        records: Iterator[Record[Any]] = self.events(*(wanted | folded).values())
        for record in records:
            if kind := wanted.get(record.type):
                yield record if isinstance(record.data, kind) else self.get(record.seq, kind)
            for view in views:
                if record.type in view.handlers:
                    view.apply(record)

    def sql(self, query: str, *parameters: Any) -> list[dict[str, Any]]:
        """Query this run alone. Use `?` for each parameter."""
        from simledger.replay.tables import database_of

        with database_of([self], lambda run: run.projections()) as database:
            return list(database.query(query, parameters))

    @cached_property
    def notes(self) -> Notes | None:
        return Notes.read(self.folder) if self.folder else None

    def receipts(self) -> list[Receipt]:
        return read_receipts(self.folder) if self.folder else []

    @property
    def charged(self) -> tuple[int, float]:
        """The calls and dollars that count against its limits. A lost call counts at its most."""
        calls, usd = Journal(self.folder).charged() if self.folder else (0, 0.0)
        if not all(map(is_served, self.started.models.values())):
            calls += sum(not is_served(call.data.model) for call in self.events(LlmCalled))
        return calls, usd

    @property
    def uses_a_server(self) -> bool:
        return bool(served_among(self.started.models, self.started.embedder))

    @property
    def cost(self) -> float | None:
        """Dollars paid for this run's own calls, or None if that is not known."""
        has_function = any(name.startswith(FUNCTION) for name in self.started.models.values())
        if has_function or (self.notes is None and self.uses_a_server):
            return None
        amounts = [receipt.usd for receipt in self.receipts()]
        return None if None in amounts else math.fsum(filter(None, amounts))

    @property
    def models(self) -> str:
        return models_text(self.started.models)

    @property
    def status(self) -> Status:
        if self.ending:
            return self.ending
        return "running" if self.folder and locks.is_held(self.folder) else "stopped"

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Hold the one writer's lock, and give the run's folder."""
        if self.folder is None:
            raise BadInput(
                f"{self.name} is not a run's folder. Use `simledger fork` to go on from it."
            )
        with locks.holding(self.folder, f"writing {self.name}"):
            yield self.folder

    def summary(self) -> dict[str, Any]:
        """The run's row of the `runs` view."""
        started = self.started
        return {
            "run": self.name,
            "scenario": started.scenario,
            "version": started.version,
            "seed": started.seed,
            "status": self.status,
            "model": self.models,
            "embedder": started.embedder,
            "events": len(self),
            "calls": len(self.seqs(LlmCalled.tag)),
            "cost": self.cost,
            "head": self.head,
            "parent": started.parent and started.parent.head,
            "config": started.config,
            "results": self.results,
        }

    def reread(self, *, cached: bool = True) -> "Recording":
        """The same run as it stands now."""
        fresh = copy(self)
        for remembered in ("index", "opening", "notes"):
            vars(fresh).pop(remembered, None)
        fresh._cached = cached and self.folder is not None
        return fresh
