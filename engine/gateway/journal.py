"""The journal holds each paid reply from its arrival until its turn in the log, and every bill.

A fork starts with its parent's replies there, so it can resume with the parent gone.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

from simledger.engine.gateway.requests import RESPONSE_TYPES, AnyResponse, RequestId
from simledger.events.encoding import encode

JOURNAL = "journal.jsonl"
RECEIPTS = "receipts.jsonl"
CHARGED = "charged.json"

Step = Literal[
    "sent",
    "failed",  # turned away, and not billed
    "broke off",  # gave nothing to log, but was or may have been billed
    "cut",  # cut short by the budget's own cap: billed, and not logged
    "arrived",
    "history",  # the parent's, before the fork's branch point
    "inherited",  # the parent's, after it. With no data, it only gives the parent's order.
]


class Spent(NamedTuple):
    """Calls and dollars. Decimal, so that a sum never drifts past a budget."""

    calls: int = 0
    usd: Decimal = Decimal(0)

    def plus(self, calls: int, usd: float | Decimal) -> "Spent":
        return Spent(self.calls + calls, self.usd + Decimal(str(usd)))


class Receipt(msgspec.Struct, omit_defaults=True):
    """What a call cost. `usd` is None when the price or the usage is unknown."""

    request: str
    sample: int
    usd: float | None = None
    latency_s: float = 0.0
    attempts: int = 1
    provider_id: str | None = None
    cached_tokens: int | None = None
    adaptations: tuple[str, ...] = ()
    details: dict[str, Any] = {}  # the rest of the provider's body: usage, clocks, fingerprints


class Entry(msgspec.Struct, omit_defaults=True):
    """`usd` is what counts against a budget: for a call in flight, the most that it can cost."""

    request: str
    sample: int
    step: Step
    usd: float = 0.0
    receipt: Receipt | None = None
    type: str = ""  # the event type that logs its response, if it holds one
    data: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def id(self) -> RequestId:
        return self.request, self.sample

    @property
    def is_rejection(self) -> bool:
        may_be = b'"rejected"' in bytes(self.data)
        return may_be and getattr(self.response(), "outcome", None) == "rejected"

    def holding(self, tag: str, response: AnyResponse) -> "Entry":
        self.type, self.data = tag, msgspec.Raw(encode(response))
        return self

    def response(self) -> AnyResponse:
        return msgspec.json.decode(self.data, type=RESPONSE_TYPES[self.type])


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self._file: BinaryIO | None = None
        self._unwritten = b"\n"  # ends the line that a crash may have torn

    def entries(self) -> Iterator[Entry]:
        decode = msgspec.json.Decoder(Entry).decode
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                try:
                    yield decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError):  # blank or torn
                    continue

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

    def spent(self) -> Spent:
        """What counts against a budget, whether the run has ended or not."""
        if not self._path.exists():
            with suppress(FileNotFoundError, msgspec.DecodeError):
                kept = self._path.with_name(CHARGED).read_bytes()
                return Spent().plus(*msgspec.json.decode(kept, type=tuple[int, float]))
        return _spent_in(self.entries())

    def receipts(self) -> list[Receipt]:
        """One for each paid call, whether the run has ended or not."""
        if live := _receipts_in(self.entries()):
            return live
        with suppress(FileNotFoundError, msgspec.DecodeError):
            kept = self._path.with_name(RECEIPTS).read_bytes()
            return msgspec.json.Decoder(Receipt).decode_lines(kept)
        return []

    def is_compacted(self) -> bool:
        return self._path.with_name(CHARGED).exists()

    def compact(self) -> None:
        """Once the run has finished, and so its log has every reply, keep only the bills."""
        bills = [Entry(*each.id, each.step, each.usd, each.receipt) for each in self.entries()]
        if any(entry.step in ("sent", "arrived") for entry in bills):  # an effect only arrives
            receipts = (encode(receipt) + b"\n" for receipt in _receipts_in(bills))
            write_atomically(self._path.with_name(RECEIPTS), receipts)
            calls, usd = _spent_in(bills)
            write_atomically(self._path.with_name(CHARGED), [encode((calls, float(usd)))])
        self._path.unlink(missing_ok=True)

    def _write(self) -> None:
        self._file = self._file or self._path.open("ab", buffering=0)
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """After a crash the file is the old one or the new one, never a part."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _spent_in(entries: Iterable[Entry]) -> Spent:
    """A call that never ended may have been billed, so its reservation stays."""
    calls, amounts, in_flight = 0, list[float](), dict[RequestId, int]()
    for entry in entries:
        if entry.step == "sent":
            calls, in_flight[entry.id] = calls + 1, len(amounts)
            amounts.append(entry.usd)
        elif (place := in_flight.pop(entry.id, None)) is not None:
            calls, amounts[place] = calls - (entry.step == "failed"), entry.usd
    return Spent(calls, sum((Decimal(str(usd)) for usd in amounts if usd), Decimal(0)))


def _receipts_in(entries: Iterable[Entry]) -> list[Receipt]:
    """A call's receipt includes what its discarded attempts cost."""
    found: dict[RequestId, Receipt] = {}
    for entry in entries:
        if receipt := entry.receipt:
            if (earlier := found.get(entry.id)) and receipt.usd is not None:
                usd = None if earlier.usd is None else earlier.usd + receipt.usd
                receipt = msgspec.structs.replace(receipt, usd=usd)
            found[entry.id] = receipt
    return list(found.values())
