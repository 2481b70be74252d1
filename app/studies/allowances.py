"""One budget for many workers, with no state shared among them.

A run's own limits are hard. So each cell is lent a part of what is left as its limit, and gives
back what it did not use. Spent and lent together never pass the study's limit.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from simledger.studies.manifest import Account

_NANO = 10**9  # dollars are counted in whole billionths, so that sums are exact


class Amount(NamedTuple):
    calls: int = 0
    nanos: int = 0

    @classmethod
    def of(cls, calls: int, usd: float) -> "Amount":
        return cls(calls, math.ceil(Fraction(repr(usd)) * _NANO))

    @property
    def usd(self) -> float:
        return self.nanos / _NANO

    def plus(self, other: "Amount", times: int = 1) -> "Amount":
        return Amount(self.calls + times * other.calls, self.nanos + times * other.nanos)


class Purse:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._charges: dict[str, Amount] = {}
        self._lent = Amount()
        self.spent = Amount()
        self.forfeited = Amount.of(account.away_calls, account.away_usd)

    def charge(self, run: str, charged: tuple[int, float]) -> None:
        """Note all that a run has used so far."""
        before, self._charges[run] = self.charged(run), Amount.of(*charged)
        self.spent = self.spent.plus(self._charges[run]).plus(before, -1)

    def charged(self, run: str) -> Amount:
        return self._charges.get(run, Amount())

    def lend(self, share: Fraction) -> Amount:
        max_calls, budget = self._account.max_calls or 0, self._account.budget or 0
        limit = Amount(max_calls, math.floor(Fraction(repr(budget)) * _NANO))
        free = limit.plus(self.spent, -1).plus(self.forfeited, -1).plus(self._lent, -1)
        loan = Amount(*(math.floor(max(part, 0) * share) for part in free))
        self._lent = self._lent.plus(loan)
        return loan

    def limits(self, run: str, loan: Amount) -> tuple[int | None, float | None]:
        """A run's limits count from its start, so they take in what it has already used."""
        total, account = self.charged(run).plus(loan), self._account
        return (
            None if account.max_calls is None else total.calls,
            None if account.budget is None else total.usd,
        )

    def take_back(self, loan: Amount, *, may_be_spent: bool) -> None:
        self._lent = self._lent.plus(loan, -1)
        if may_be_spent:
            self.forfeited = self.forfeited.plus(loan)

    @property
    def away(self) -> Amount:
        """What the store cannot account for, if the loans are with a cluster."""
        return self.forfeited.plus(self._lent)

    def why_empty(self) -> str:
        account, used = self._account, self.spent.plus(self.forfeited)
        parts, flags = [], []
        if account.max_calls is not None:
            parts.append(f"{used.calls:,} of its {account.max_calls:,} calls")
            flags.append("--max-calls")
        if account.budget is not None:
            parts.append(f"${used.usd:.4f} of its ${account.budget:g}")
            flags.append("--budget")
        lost = ", counting what lost workers may have spent" if any(self.forfeited) else ""
        return (
            f"It has used {' and '.join(parts)}{lost}, and the next call could pass that. "
            f"Raise {' or '.join(flags)}."
        )
