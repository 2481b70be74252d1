"""The games that agents play. Subclass `Market` to add one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from simledger import portable


class Payment(NamedTuple):
    payer: str
    payee: str
    amount: float


class Market(ABC):
    """Each agent learns a private number, and all choose one number at once.

    `luck` is a seeded draw from [0, 1) for whatever chance the market needs, such as a tie.
    """

    type_name: str
    type_range: tuple[float, float]
    action_name: str
    action_range: tuple[float, float]
    first_strategy: str
    margin = 0.005  # the gain that a gate asks for, unless the run sets one

    def __init__(self, agents: int) -> None:
        self.agents = agents

    @property
    @abstractmethod
    def rules(self) -> str:
        """The game, as the agents are told it."""

    @abstractmethod
    def payoff(self, seat: int, private: float, actions: Sequence[float], luck: float) -> float: ...

    @abstractmethod
    def equilibrium(self, private: float) -> float: ...

    def feasible(self, private: float) -> tuple[float, float]:
        return self.action_range

    def announcement(self, actions: Sequence[float]) -> str:
        """What every agent learns after an episode, besides its own payoff."""
        return ""

    def payments(
        self, names: Sequence[str], types: Sequence[float], actions: Sequence[float], luck: float
    ) -> Iterator[Payment]:
        return iter(())

    def midpoints(self, bins: int) -> list[float]:
        low, high = self.type_range
        return [round(low + (high - low) * (n + 0.5) / bins, 6) for n in range(bins)]


class Auction(Market):
    type_name, type_range = "value", (0.0, 1.0)
    action_name, action_range = "bid", (0.0, 1.0)
    first_strategy = "Bid 0.9 * value."

    @property
    def rules(self) -> str:
        return (
            f"You are one of {self.agents} bidders in a sealed-bid auction. Each has a private "
            "value, uniform from 0 to 1, and bids from 0 to that value. The highest bid wins and "
            "earns value minus bid. The others earn 0."
        )

    def feasible(self, private: float) -> tuple[float, float]:
        return 0.0, private

    def payoff(self, seat: int, private: float, actions: Sequence[float], luck: float) -> float:
        return private - actions[seat] if self._winner(actions, luck) == seat else 0.0

    def equilibrium(self, private: float) -> float:
        return (self.agents - 1) / self.agents * private

    def announcement(self, actions: Sequence[float]) -> str:
        return f"the winning bid was {max(actions):.3f}"

    def payments(
        self, names: Sequence[str], types: Sequence[float], actions: Sequence[float], luck: float
    ) -> Iterator[Payment]:
        winner = self._winner(actions, luck)
        yield Payment(names[winner], "house", actions[winner])

    @staticmethod
    def _winner(bids: Sequence[float], luck: float) -> int:
        best = max(bids)
        if bids.count(best) == 1:
            return bids.index(best)
        tied = [seat for seat, bid in enumerate(bids) if bid == best]
        return tied[int(luck * len(tied))]


class Cournot(Market):
    type_name, type_range = "cost", (1.0, 3.0)
    action_name, action_range = "quantity", (0.0, 2.5)
    first_strategy = "Produce 1.25."  # the middle of what is allowed
    margin = 0.01
    demand = 10.0  # the price when nothing is made; it falls by 1 for each unit

    @property
    def rules(self) -> str:
        return (
            f"You are one of {self.agents} firms. Each has a private cost per unit, uniform from 1 "
            "to 3, and chooses a quantity from 0 to 2.5. The price is 10 minus the total quantity, "
            "and never below 0. You earn (price minus cost) times your quantity."
        )

    def payoff(self, seat: int, private: float, actions: Sequence[float], luck: float) -> float:
        return (self._price(actions) - private) * actions[seat]

    def equilibrium(self, private: float) -> float:
        mean_cost = portable.mean(self.type_range)
        intercept = (2 * self.demand + (self.agents - 1) * mean_cost) / (2 * (self.agents + 1))
        return intercept - private / 2

    def announcement(self, actions: Sequence[float]) -> str:
        return f"the price was {self._price(actions):.3f}"

    def payments(
        self, names: Sequence[str], types: Sequence[float], actions: Sequence[float], luck: float
    ) -> Iterator[Payment]:
        for name, cost, quantity in zip(names, types, actions, strict=True):
            yield Payment("consumers", name, self._price(actions) * quantity)
            yield Payment(name, "suppliers", cost * quantity)

    def _price(self, quantities: Sequence[float]) -> float:
        return max(0.0, self.demand - portable.total(quantities))


MARKETS: dict[str, type[Market]] = {"auction": Auction, "cournot": Cournot}
