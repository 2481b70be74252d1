"""A page of the events that match a filter, in bounded time however long the log is."""

import re
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from simledger.events.encoding import encode
from simledger.events.event import Record
from simledger.events.log import Log, decoder_of

PAGE_EVENTS = 100
PATIENCE_S = 0.7
BLOCK_BYTES = 2**18

Event = Record[dict[str, Any]]


@dataclass(frozen=True)
class Filter:
    type: str = ""
    actor: str = ""
    text: str = ""  # anywhere in the data, in any letter case
    cites: int | None = None

    @cached_property
    def needles(self) -> list[bytes]:
        """What the line of every match holds. Looking for bytes is far quicker than decoding."""
        return [_needle(word) for word in (self.actor, self.text) if word]

    @cached_property
    def citing(self) -> re.Pattern[bytes]:
        return re.compile(rb'"causes"\s*+:\s*+\[(?:[\d\s]++,)*?\s*+%d\b' % (self.cites or 0))

    def may_be_in(self, lines: bytes) -> bool:
        if self.cites is not None and not (
            b"%d" % self.cites in lines and self.citing.search(lines)
        ):
            return False
        folded = _folded(lines) if self.needles else b""
        return all(needle in folded for needle in self.needles)

    def admits(self, event: Event) -> bool:
        return (
            self.actor in ("", event.actor)
            and (self.cites is None or self.cites in event.causes)
            and (not self.text or _needle(self.text) in _folded(encode(event.data)))
        )


@dataclass(frozen=True)
class Page:
    """Every match among the events `searched`. `cut_short` says that time ran out first."""

    events: list[Event]
    searched: range
    cut_short: bool = False


def page_of(log: Log, filter: Filter, edge: int, *, backward: bool = False) -> Page:
    """The first matches from `edge` on, or with `backward` the last ones before it."""
    edge, deadline = min(edge, len(log)), time.monotonic() + PATIENCE_S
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
            if filter.may_be_in(line) and filter.admits(event := decode(line)):
                yield event


def _needle(word: str) -> bytes:
    return _folded(encode(word)[1:-1])


def _folded(text: bytes) -> bytes:
    return text.lower() if text.isascii() else text.decode(errors="replace").casefold().encode()
