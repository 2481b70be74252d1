"""Numbers, chains and writes a run's events, and folds them into the live projections."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from simledger.engine.tape import Mismatch, Tape
from simledger.events.chain import Unhashed, make_line
from simledger.events.core import CORE_TYPES, SchemaDeclared
from simledger.events.encoding import Codec, codec_of
from simledger.events.event import Causes, Event, Record
from simledger.events.log import decoder_of
from simledger.events.shapes import shape_of
from simledger.projections.projection import Projection, project

E = TypeVar("E", bound=Event)
P = TypeVar("P", bound=Projection)


class Sealed(BaseException):
    """Unwinds a stopped run. It is no `Exception`, so a scenario cannot take it for its own."""


class Ledger:
    def __init__(self, tape: Tape) -> None:
        self.length = 0
        self.seal: BaseException | None = None  # once set, nothing more is written
        self._tape = tape
        self._hash = b""
        self._codecs: dict[type[Event], Codec[Any]] = {}
        self._shapes: dict[str, dict[str, Any]] = {}
        self._views: dict[type[Projection], Projection] = {}
        self._folds: dict[str, list[tuple[Callable[[bytes], Any], Callable[[Any], None]]]] = {}

    def emit(self, event: E, actor: str | None, causes: tuple[int, ...]) -> Record[E]:
        """Log a scenario's event, and return it as a later reader will see it."""
        codec = self._codecs.get(type(event)) or self.declare(type(event))
        data, copy = codec.round_trip(event)
        return self._append(copy, data, actor, causes)

    def write(self, event: E, actor: str | None = None, causes: tuple[int, ...] = ()) -> Record[E]:
        """Log one of the engine's own events, whose values are plain already."""
        return self._append(event, event, actor, causes)

    def seqs_of(self, causes: Causes) -> tuple[int, ...]:
        if not causes:
            return ()
        try:
            seqs = sorted({each if isinstance(each, int) else each.seq for each in causes})
        except (TypeError, AttributeError):
            raise TypeError(
                "`causes` takes a list of records or replies: causes=[reply]."
            ) from None
        if seqs and not 0 <= seqs[0] <= seqs[-1] < self.length:
            raise ValueError("`causes` takes records and replies of this run, or their seqs.")
        return tuple(seqs)

    def declare(self, kind: type[E]) -> Codec[E]:
        """Log the shape of an event type, unless that is done."""
        if codec := self._codecs.get(kind):
            return codec
        if not issubclass(kind, Event) or not hasattr(kind, "tag"):
            raise TypeError(f'Define it as `class {kind.__name__}(Event, tag="thing.done")`.')
        if kind.tag in CORE_TYPES:
            raise TypeError(f"Only the engine logs {kind.tag}. Give {kind.__name__} another tag.")
        shape = shape_of(kind)
        if kind.tag not in self._shapes:
            self._shapes[kind.tag] = shape
            self.write(SchemaDeclared("event", kind.tag, shape))
        elif shape != self._shapes[kind.tag]:
            raise TypeError(f"This run already logs {kind.tag} with other fields. Use one class.")
        return self._codecs.setdefault(kind, codec_of(kind))

    def view(self, kind: type[P]) -> P:
        if isinstance(view := self._views.get(kind), kind):
            return view
        try:
            view = project(kind, self._tape.rewind())
        except OSError as error:
            self._halt(error)
        self._views[kind] = view
        for tag, (event_type, _) in view.handlers.items():
            self._folds.setdefault(tag, []).append((decoder_of(event_type).decode, view.apply))
        return view

    def _append(
        self, event: E, data: object, actor: str | None, causes: tuple[int, ...]
    ) -> Record[E]:
        if self.seal:
            raise Sealed
        seq, tag = self.length, event.tag
        line, digest = make_line(self._hash, Unhashed(seq, tag, actor, causes, data))
        try:
            self._tape.put(seq, tag, line)
        except (Mismatch, OSError) as error:
            self._halt(error)
        self.length, self._hash = seq + 1, digest
        for read, fold in self._folds.get(tag, ()):
            fold(read(line))  # its own copy, from the line: the very path that a rebuild takes
        return Record(seq, tag, actor, causes, event, digest.decode())

    def _halt(self, error: Exception) -> NoReturn:
        self.seal = error
        raise Sealed from error
