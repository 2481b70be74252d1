"""The journal holds each paid reply from its arrival until its turn in the log, and every bill.

A fork starts with its parent's answers there, so it can resume with the parent gone.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from simledger.engine.budget import Budget
from simledger.events.core import CORE_TYPES, Answer
from simledger.events.encoding import encode

JOURNAL = "journal.jsonl"
RECEIPTS = "receipts.jsonl"
CHARGED = "charged.json"

# A call that "failed" was refused. One that "broke off" may have been billed.
Step = Literal["sent", "failed", "broke off", "arrived", "inherited"]


class Receipt(msgspec.Struct, omit_defaults=True):
    """What a call to a server cost. `usd` is None when the price or the usage is unknown."""

    request: str
    sample: int
    usd: float | None = None
    latency_s: float = 0.0
    attempts: int = 1
    provider_id: str | None = None
    cached_tokens: int | None = None
    adaptations: tuple[str, ...] = ()


class Entry(msgspec.Struct, omit_defaults=True):
    """`usd` is what counts against a budget: for a call in flight, the most that it can cost."""

    request: str
    sample: int
    step: Step
    usd: float = 0.0
    receipt: Receipt | None = None
    type: str = ""
    data: msgspec.Raw = msgspec.Raw(b"null")

    @classmethod
    def holding(
        cls, answer: Answer, step: Step, usd: float = 0.0, receipt: Receipt | None = None
    ) -> "Entry":
        data = msgspec.Raw(encode(answer))
        return cls(answer.request, answer.sample, step, usd, receipt, answer.tag, data)

    def answer(self) -> Answer:
        answer = msgspec.json.decode(self.data, type=CORE_TYPES[self.type])
        assert isinstance(answer, Answer)
        return answer


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self._file: BinaryIO | None = None
        self._unwritten = b"\n"  # ends the line that a crash may have torn

    def entries(self) -> Iterator[Entry]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # blank or torn
                    yield msgspec.json.decode(line, type=Entry)

    def begin(self, inherited: Iterable[Entry]) -> None:
        with self._path.open("wb") as file:
            file.writelines(encode(entry) + b"\n" for entry in inherited)

    def add(self, entry: Entry) -> None:
        """Written at once, to outlive the process. What a full disk refuses is tried again."""
        self._unwritten += encode(entry) + b"\n"
        self._write()

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if len(self._unwritten) > 1:
            with suppress(OSError):
                self._write()
        if self._file:
            with suppress(OSError):
                self.sync()
            self._file.close()

    def charged(self) -> tuple[int, float]:
        """The calls to servers and the dollars that count against a budget, ended or not."""
        if not self._path.exists():
            with suppress(FileNotFoundError, msgspec.DecodeError):
                kept = self._path.with_name(CHARGED).read_bytes()
                return msgspec.json.decode(kept, type=tuple[int, float])
        budget = Budget()
        budget.restore(self.entries())
        return budget.calls, float(budget.usd)

    def retire(self, *, failed: bool) -> None:
        """Once the log has every reply, keep only the bills."""
        if failed and any(entry.step == "inherited" for entry in self.entries()):
            return  # a fork of this fork will need those that it never reached
        if any(entry.step == "sent" for entry in self.entries()):
            receipts = (encode(entry.receipt) + b"\n" for entry in self.entries() if entry.receipt)
            write_whole(self._path.with_name(RECEIPTS), receipts)
            write_whole(self._path.with_name(CHARGED), [encode(self.charged())])
        self._path.unlink(missing_ok=True)

    def _write(self) -> None:
        self._file = self._file or self._path.open("ab", buffering=0)
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]


def write_whole(path: Path, chunks: Iterable[bytes]) -> None:
    """After a crash the file is the old one or the new one, never a part."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_receipts(folder: Path) -> list[Receipt]:
    """The receipts of a run, whether it has ended or not."""
    if live := [entry.receipt for entry in Journal(folder).entries() if entry.receipt]:
        return live
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.Decoder(Receipt).decode_lines((folder / RECEIPTS).read_bytes())
    return []
