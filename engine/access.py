"""How one sitting reaches its models and what it may spend. None of this enters the log."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from simledger.events.errors import BadInput

MAX_CONCURRENCY = 1000  # the size of the openai SDK's connection pool


@dataclass
class Meter:
    """Running totals for a run, over all its sittings."""

    calls: int = 0  # chat replies handed to the scenario
    reused: int = 0  # those of them that a fork took from its parent
    tokens: int = 0
    usd: float = 0.0
    unpriced: int = 0  # calls to a server that have no known price
    lost: int = 0  # calls in flight when an earlier sitting ended, and so asked again

    def add_cost(self, usd: float | None) -> None:
        self.usd += usd or 0.0
        self.unpriced += usd is None


def dollars(usd: float | None) -> str:
    if usd is None:
        return "unpriced"
    return (
        f"${usd:.2f}" if usd == 0 or usd >= 1 else f"${usd:.4f}" if usd >= 1e-3 else f"${usd:.6f}"
    )


class AccessOptions(TypedDict, total=False):
    """The keywords that `record`, `resume` and `fork` share. See `Access`."""

    base_url: str | None
    api_key_env: str | None
    concurrency: int
    max_calls: int | None
    budget: float | None
    prices: Mapping[str, tuple[float, float]]
    timeout_s: float
    retries: int
    progress: Callable[[Meter], None] | None


@dataclass(frozen=True)
class Access:
    base_url: str | None = None
    api_key_env: str | None = None
    concurrency: int = 8
    max_calls: int | None = None
    budget: float | None = None  # US dollars
    prices: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # a million in, out
    timeout_s: float = 600.0
    retries: int = 10
    progress: Callable[[Meter], None] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise BadInput(f"concurrency is {self.concurrency}. Give 1 to {MAX_CONCURRENCY}.")
        amounts = {"max-calls": self.max_calls, "budget": self.budget, "retries": self.retries}
        for model, (usd_in, usd_out) in self.prices.items():
            amounts |= {f"The input price of {model}": usd_in}
            amounts |= {f"The output price of {model}": usd_out}
        for name, amount in amounts.items():
            if amount is not None and not 0 <= amount < math.inf:
                raise BadInput(f"{name} is {amount}. Give a number from 0 up.")
        if not self.timeout_s > 0:
            raise BadInput(f"timeout is {self.timeout_s}. Give a number of seconds above 0.")
