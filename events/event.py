"""An event is a frozen fact. A record is that fact at its place in a log."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, Protocol, TypeVar, dataclass_transform

import msgspec

TAG = re.compile(r"[a-z][a-z0-9_]*(\.[a-z0-9_]+)*")


class _Tagged(msgspec.StructMeta):
    # msgspec would write `tag` into the data. Ours is the line's "type", so keep it from msgspec.
    def __new__(
        cls, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **options: Any
    ) -> "_Tagged":
        if (tag := options.pop("tag", None)) is not None:
            if not TAG.fullmatch(tag):
                raise TypeError(f"{name} has the tag {tag!r}. Write it like 'offer.made'.")
            body["tag"] = tag
        return super().__new__(cls, name, bases, body, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Event(msgspec.Struct, metaclass=_Tagged, frozen=True):
    """Subclass it with a stored name: `class OfferMade(Event, tag="offer.made")`.

    A subclass of a tagged event keeps the tag, which is how a scenario adds fields to a shared
    type. A subclass with no tag at all can be a field of another event.
    """

    tag: ClassVar[str]


Data_co = TypeVar("Data_co", covariant=True)


class Record(msgspec.Struct, Generic[Data_co], frozen=True, gc=False):
    """One line of a log."""

    seq: int
    type: str
    actor: str | None
    causes: tuple[int, ...]
    data: Data_co
    hash: str


class Cited(Protocol):
    """Anything with a place in the log: a record, a reply, an embedding, a verdict."""

    @property
    def seq(self) -> int: ...


Causes = Iterable[Cited | int]
