"""Several projections, kept in step over one log."""

from collections.abc import Iterator
from typing import Any, TypeVar

from simledger import Event, Projection, Record, Recording

E = TypeVar("E", bound=Event)


def in_step(run: Recording, *views: Projection, before: type[E]) -> Iterator[Record[E]]:
    """Yield each event of the type `before`, with the views as they stood just before it."""
    kinds = {tag: kind for view in views for tag, (kind, _) in view.handlers.items()}
    records: Iterator[Record[Any]] = run.events(*(kinds | {before.tag: before}).values())
    for record in records:
        if record.type == before.tag:
            yield record
        for view in views:
            if record.type in view.handlers:
                view.apply(record)
