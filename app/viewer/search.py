"""A page of the events that match a filter, in bounded time however long the log is."""

import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from simledger.events.core import LlmCalled, MessageAdded
from simledger.events.encoding import encode
from simledger.events.event import Record
from simledger.events.log import Log, decoder_of

PAGE_EVENTS = 100
TIMEOUT_S = 0.7
BLOCK_BYTES = 2**18
# A call cites its prompt, and a message may cite an earlier one for its text.
_TEXT_ELSEWHERE = re.compile(rb'"(prompt|same_as|base)"\s*:\s*\d')

Event = Record[dict[str, Any]]


@dataclass(frozen=True)
class Filter:
    """`actor` and `text` match in any letter case, and `text` with any spacing."""

    type: str = ""
    actor: str = ""
    text: str = ""
    cites: int | None = None
    among: Collection[int] | None = None
    # By message: whether the text is in it, or in an earlier message of its conversation.
    _found_by: dict[int, bool] = field(default_factory=dict)

    @cached_property
    def phrase(self) -> str:
        return _normal(self.text)

    @cached_property
    def citing(self) -> re.Pattern[bytes]:
        return re.compile(rb'"causes"\s*+:\s*+\[(?:[\d\s]++,)*?\s*+%d\b' % (self.cites or 0))

    def may_be_in(self, lines: bytes) -> bool:
        """Looking for bytes is far quicker than decoding."""
        if self.cites is not None and not (
            b"%d" % self.cites in lines and self.citing.search(lines)
        ):
            return False
        words = [self.actor] if _TEXT_ELSEWHERE.search(lines) else [self.actor, *self.text.split()]
        folded = _folded(lines) if any(words) else b""
        return all(_folded(encode(word)[1:-1]) in folded for word in words)

    def admits(self, log: Log, event: Event) -> bool:
        return (
            (not self.actor or self.actor.casefold() == (event.actor or "").casefold())
            and (self.cites is None or self.cites in event.causes)
            and (self.among is None or event.seq in self.among)
            and (not self.phrase or self._has_phrase(log, event))
        )

    def _has_phrase(self, log: Log, event: Event) -> bool:
        if event.type == MessageAdded.tag:
            return self._is_in(log.message(log.get(event.seq, MessageAdded)))
        if self._is_in(event.data):
            return True
        return event.type == LlmCalled.tag and self._is_in_prompt(log, event.data.get("prompt"))

    def _is_in_prompt(self, log: Log, seq: int | None) -> bool:
        unread, is_found = [], False
        for record in log.messages_back_from(seq):
            if record.seq in self._found_by:
                is_found = self._found_by[record.seq]
                break
            unread.append(record)
        for record in reversed(unread):
            is_found = self._found_by[record.seq] = is_found or self._is_in(log.message(record))
        return is_found

    def _is_in(self, data: dict[str, Any]) -> bool:
        return any(self.phrase in _normal(f"{path} {leaf}") for path, leaf in _leaves(data))


@dataclass(frozen=True)
class Page:
    """Every match among the events `searched`. `cut_short` says that time ran out first."""

    events: list[Event]
    searched: range
    cut_short: bool = False


def page_of(log: Log, filter: Filter, edge: int, *, backward: bool = False) -> Page:
    """The first matches from `edge` on, or with `backward` the last ones before it."""
    edge, deadline = min(edge, len(log)), time.monotonic() + TIMEOUT_S
    found: list[Event] = []
    reached, cut_short = edge, False
    for block in _blocks(log, edge, backward):
        if cut_short := reached != edge and time.monotonic() > deadline:
            break
        reached = block.start if backward else block.stop
        for event in _matches(log, filter, block, backward):
            if len(found) == PAGE_EVENTS:
                return _page(found, edge, event.seq + backward, False)
            found.append(event)
    return _page(found, edge, reached, cut_short)


def _page(found: list[Event], edge: int, reached: int, cut_short: bool) -> Page:
    in_order = sorted(found, key=lambda event: event.seq)
    return Page(in_order, range(*sorted((edge, reached))), cut_short)


def _blocks(log: Log, edge: int, backward: bool) -> Iterator[range]:
    offsets = log.index.offsets
    while edge > 0 if backward else edge < len(log):
        if backward:
            block = range(min(bisect_left(offsets, offsets[edge] - BLOCK_BYTES), edge - 1), edge)
        else:
            block = range(edge, min(bisect_left(offsets, offsets[edge] + BLOCK_BYTES), len(log)))
        yield block
        edge = block.start if backward else block.stop


def _matches(log: Log, filter: Filter, block: range, backward: bool) -> Iterator[Event]:
    seqs: Sequence[int] = log.seqs(filter.type) if filter.type else range(len(log))
    seqs = seqs[bisect_left(seqs, block.start) : bisect_left(seqs, block.stop)]
    if not seqs:
        return
    offsets, decode = log.index.offsets, decoder_of(dict[str, Any]).decode
    first = offsets[seqs[0]]
    with log.path.open("rb") as file:
        file.seek(first)
        lines = file.read(offsets[seqs[-1] + 1] - first)
    if filter.may_be_in(lines):
        for seq in seqs[::-1] if backward else seqs:
            line = lines[offsets[seq] - first : offsets[seq + 1] - first]
            if filter.may_be_in(line) and filter.admits(log, event := decode(line)):
                yield event


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each value as a page shows it, with its key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, value if isinstance(value, str) else encode(value).decode()


def _normal(text: str) -> str:
    return " ".join(text.casefold().split())


def _folded(text: bytes) -> bytes:
    return text.lower() if text.isascii() else text.decode(errors="replace").casefold().encode()
