"""A long message that mostly repeats an earlier one is stored as its difference from it.

A delta lists new text and `(start, stop)` slices of the earlier text. A replay must make the same
deltas, so every constant and choice in this file is part of log format 2.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from simledger.events.chain import MAX_LINE_BYTES
from simledger.events.errors import DamagedLog

Delta = tuple[str | tuple[int, int], ...]

MIN_LENGTH, MAX_LENGTH = 512, MAX_LINE_BYTES // 4
_PROBE = 32  # characters that must match for a slice to be worth its bytes
_SAMPLES = 8
_MAX_SEARCHES = 2000  # bounds the time that one message can take
_BASES_OF_AN_ACTOR, _BASES_OF_NO_ACTOR = 8, 64
_MIN_CHAIN = 256
_CACHE_CHARACTERS = 2**25


def apply_delta(base: str, delta: Sequence[str | tuple[int, int]]) -> str:
    size = sum(len(part) if isinstance(part, str) else abs(part[1] - part[0]) for part in delta)
    if size > MAX_LENGTH:
        raise DamagedLog(f"A message's delta passes the limit of {MAX_LENGTH:,} characters.")
    return "".join(part if isinstance(part, str) else base[part[0] : part[1]] for part in delta)


class _Base(NamedTuple):
    seq: int
    text: str
    depth: int  # the deltas that a reader must apply to get this text


class DeltaEncoder:
    """Remembers each sender's latest messages, which are what the next one tends to repeat."""

    def __init__(self) -> None:
        self._bases: defaultdict[Hashable, list[_Base]] = defaultdict(list)
        self._latest: list[_Base] = []

    def encode(self, seq: int, text: str, actor: str | None) -> tuple[int, Delta] | None:
        """The base and the delta for the message at `seq`, or None to store it whole."""
        bases = self._bases[actor]
        base, score = _most_alike(text, [*self._latest, *bases])
        delta = None
        # A whole copy now and then keeps reading quick, at 16 bytes or less for each message.
        if base and base.depth < max(_MIN_CHAIN, len(text) // 16):
            delta = _delta(base.text, text)
        if score >= _SAMPLES - 1:  # the new message supersedes its base
            bases[:] = [other for other in bases if other is not base]
        bases.append(_Base(seq, text, base.depth + 1 if base and delta else 0))
        del bases[: -(_BASES_OF_AN_ACTOR if actor else _BASES_OF_NO_ACTOR)]
        self._latest = bases[-1:]
        return (base.seq, delta) if base and delta else None


def _most_alike(text: str, bases: list[_Base]) -> tuple[_Base | None, int]:
    """The latest base among those that hold the most samples of the text, and how many."""
    stride = len(text) // _SAMPLES
    samples = [text[start : start + _PROBE] for start in range(0, stride * _SAMPLES, stride)]
    best, best_score = None, 2
    for base in reversed(bases):
        score = _SAMPLES
        for sample in samples:
            score -= sample not in base.text
            if score <= best_score:
                break
        else:
            best, best_score = base, score
    return best, best_score


def _delta(base: str, text: str) -> Delta | None:
    """Greedy: find the next probe in the base, and widen that match both ways."""
    parts: list[str | tuple[int, int]] = []
    done = place = expected = copied = 0
    for _ in range(_MAX_SEARCHES):
        if place + _PROBE > len(text):
            break
        probe = text[place : place + _PROBE]
        if (found := base.find(probe, expected)) < 0:
            found = base.find(probe, 0, expected + _PROBE)
        if found < 0:
            place += max(_PROBE // 2, (place - done) // 4)
            continue
        most = min(place - done, found)
        before = _common_length(text[place - most : place][::-1], base[found - most : found][::-1])
        after = _common_length(text, base, place, found)
        if place - before > done:
            parts.append(text[done : place - before])
        parts.append((found - before, found + after))
        done = place = place + after
        expected, copied = found + after, copied + before + after
    if done < len(text):
        parts.append(text[done:])
    return tuple(parts) if copied >= len(text) // 3 else None


def _common_length(a: str, b: str, a_start: int = 0, b_start: int = 0) -> int:
    """How far two texts agree from these places. Bisects, as comparing slices is done in C."""
    low, high = 0, min(len(a) - a_start, len(b) - b_start)
    while low < high:
        middle = (low + high + 1) // 2
        if a.startswith(b[b_start + low : b_start + middle], a_start + low):
            low = middle
        else:
            high = middle - 1
    return low


class TextCache:
    """The texts last rebuilt, so that reading a growing prompt in order applies each delta once."""

    def __init__(self) -> None:
        self._texts: OrderedDict[int, str] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()  # SQL and the viewer read on several threads

    def get(self, seq: int) -> str | None:
        return self._texts.get(seq)

    def put(self, seq: int, text: str) -> None:
        with self._lock:
            self._size += len(text) - len(self._texts.pop(seq, ""))
            self._texts[seq] = text
            while self._size > _CACHE_CHARACTERS:
                self._size -= len(self._texts.popitem(last=False)[1])
