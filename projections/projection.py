"""A projection folds events into state: the same code during a run and years after it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeVar

from simledger.events.event import Event, Record
from simledger.events.log import Log

Handler = TypeVar("Handler", bound=Callable[[Any, Any], None])


def on(kind: type[Event]) -> Callable[[Handler], Handler]:
    """Mark a projection's method as the one that folds in events of this type."""

    def mark(handler: Handler) -> Handler:
        handler.__dict__.setdefault("folds", []).append(kind)
        return handler

    return mark


class Projection:
    """Subclass it with a name, set up state in `__init__`, and mark methods with `@on`.

    With `columns` and `history`, it is also the SQL view `NAME_history`.
    """

    name: ClassVar[str]
    columns: ClassVar[dict[str, Any]] = {}  # a shape for each column, such as "int" or ["float"]
    handlers: ClassVar[dict[str, tuple[type[Event], str]]] = {}

    def __init_subclass__(cls, name: str | None = None) -> None:
        cls.name = name or cls.__name__.lower()
        own = [
            (kind, method)
            for method, member in vars(cls).items()
            for kind in getattr(member, "folds", ())
        ]
        by_tag = {kind.tag: (kind, method) for kind, method in own}
        if len(by_tag) < len(own):
            raise TypeError(f"{cls.__name__} has two methods for one event type. Join them.")
        if not all(isinstance(shape, str | list | dict) for shape in cls.columns.values()):
            raise TypeError(
                f'{cls.__name__}.columns takes "int", "float", "str", "bool" or "json".'
            )
        cls.handlers = cls.handlers | by_tag

    def apply(self, record: Record[Any]) -> None:
        getattr(self, self.handlers[record.type][1])(record)

    def state(self) -> Any:
        """What `simledger state` prints. By default, every public attribute."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def history(self, record: Record[Any]) -> Iterable[tuple[Any, ...]]:
        """The rows, in the order of `columns`, that the event just applied adds to the history."""
        return ()


P = TypeVar("P", bound=Projection)


def folding(
    projection: Projection, log: Log, at: int | None = None, start: int = 0
) -> Iterator[Record[Event]]:
    """Apply each event that the projection handles, and yield it afterwards."""
    handled = (kind for kind, _ in projection.handlers.values())
    for record in log.events(*handled, start=start, at=at):
        projection.apply(record)
        yield record


def project(kind: type[P], log: Log, at: int | None = None) -> P:
    """The projection as it stood just after event `at`, or at the end."""
    projection = kind()
    for _ in folding(projection, log, at):
        pass
    return projection
