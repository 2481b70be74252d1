"""What each account holds."""

from collections.abc import Iterable
from typing import Any

from simledger.events.event import Record
from simledger.events.shared import MoneyTransferred
from simledger.projections.projection import Projection, on


class Wealth(Projection, name="wealth"):
    """Every account starts at 0, so the balances always sum to 0."""

    columns = {"account": "str", "balance": "int"}

    def __init__(self) -> None:
        self.balances: dict[str, int] = {}

    def __getitem__(self, account: str) -> int:
        return self.balances.get(account, 0)

    @on(MoneyTransferred)
    def transferred(self, record: Record[MoneyTransferred]) -> None:
        payment, balances = record.data, self.balances
        balances[payment.payer] = balances.get(payment.payer, 0) - payment.amount
        balances[payment.payee] = balances.get(payment.payee, 0) + payment.amount

    def state(self) -> dict[str, int]:
        return dict(sorted(self.balances.items()))

    def history(self, record: Record[MoneyTransferred]) -> Iterable[tuple[Any, ...]]:
        accounts = dict.fromkeys((record.data.payer, record.data.payee))
        return [(account, self[account]) for account in accounts]
