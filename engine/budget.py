"""Hard limits on calls and dollars. A call in flight counts at the most that it can cost."""

import threading
from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING

from simledger.events.errors import OverBudget

if TYPE_CHECKING:
    from simledger.engine.journal import Entry


class Budget:
    def __init__(self, max_calls: int | None = None, max_usd: float | None = None) -> None:
        self._max_calls = max_calls
        self._max_usd = max_usd
        self._in_flight: dict[tuple[str, int], Decimal] = {}
        self.lock = threading.Lock()  # function models and servers are counted on two threads
        self.calls = 0
        self.usd = Decimal(0)

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def restore(self, entries: Iterable["Entry"]) -> None:
        """Count earlier sittings. A call that never ended may have been billed, so it stays."""
        for entry in entries:
            self.count(entry)
        self._in_flight.clear()

    def count(self, entry: "Entry") -> None:
        call, usd = (entry.request, entry.sample), Decimal(repr(entry.usd))
        if entry.step == "sent":
            self._in_flight[call] = usd
            self.calls += 1
            self.usd += usd
        elif call in self._in_flight:
            self.usd += usd - self._in_flight.pop(call)
            if entry.step == "failed":
                self.calls -= 1

    def refusal(self, ceiling_usd: float = 0.0) -> OverBudget | None:
        """Why one more call may not go out now, if it may not."""
        if self._max_calls is not None and self.calls >= self._max_calls:
            return OverBudget(
                f"It has used its {self._max_calls} calls. Raise --max-calls to go on."
            )
        if self._max_usd is None or not ceiling_usd:
            return None
        if self.usd + Decimal(repr(ceiling_usd)) > Decimal(repr(self._max_usd)):
            return OverBudget(
                f"It has used ${self.usd:.4f} of its ${self._max_usd:g}, and the next call could "
                f"cost ${ceiling_usd:.4f}. Raise --budget to go on."
            )
        return None
