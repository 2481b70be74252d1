"""The form of an answer to `why`. All of it is plain text, for a terminal, JSON or a page."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from simledger.events.event import Record
from simledger.replay.recording import Recording


class Section(msgspec.Struct, frozen=True):
    """`text` is our words and `quote` a model's. In `rows`, a column ending in "seq" is a link."""

    title: str
    text: str = ""
    quote: str = ""
    diff: str = ""
    rows: Sequence[dict[str, Any]] = ()
    seqs: Sequence[int] = ()


class Explanation(msgspec.Struct, frozen=True):
    """`disagreements` lists where working the verdict out again did not give what is logged."""

    seq: int
    verdict: str
    sections: Sequence[Section] = ()
    disagreements: Sequence[str] = ()


Explainer = Callable[[Recording, Record[Any]], Explanation]
