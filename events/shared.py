"""Event types that scenarios share, so that one query or audit serves them all.

A scenario adds fields to one by subclassing it.
"""

from typing import Any, Literal

from simledger.events.event import Event

GateRule = Literal["margin", "normal", "holm", "none"]


class MoneyTransferred(Event, tag="money.transferred"):
    payer: str
    payee: str
    amount: int
    reason: str = ""


def payment(payer: str | None, payee: str, amount: int, reason: str) -> MoneyTransferred:
    if not payer or not payee:
        raise ValueError(f"A transfer needs two named accounts, not {payer!r} and {payee!r}.")
    if amount < 0:
        raise ValueError(f"Cannot transfer {amount}. Swap the accounts to pay the other way.")
    return MoneyTransferred(payer, payee, amount, reason)


class BidPlaced(Event, tag="bid.placed"):
    amount: int


class DecisionMade(Event, tag="decision.made"):
    """A decision that a fork may reverse. The run obeyed `verdict`."""

    kind: str
    subject: str
    computed: Any
    otherwise: Any
    overridden: bool

    @property
    def verdict(self) -> Any:
        return self.otherwise if self.overridden else self.computed


class EditProposed(Event, tag="edit.proposed"):
    """`problem` says why a malformed edit cannot go to evaluation."""

    edit: str
    before: str
    after: str
    problem: str | None = None


class PairEvaluated(Event, tag="pair.evaluated"):
    """One trial of an edit against the incumbent, with what each side met."""

    edit: str
    candidate: float
    incumbent: float
    candidate_met: str = ""
    incumbent_met: str = ""


class GateDecided(Event, tag="gate.decided"):
    """The gate's result for one edit. The `decision.made` that cites it has the verdict."""

    edit: str
    rule: GateRule
    margin: float
    alpha: float
    novelty_weight: float
    proposal: int
    pairs: tuple[int, ...]
    embedding: int | None
    others: tuple[int, ...]  # the embeddings that novelty is measured from
    gain: float | None
    standard_error: float | None
    p_value: float | None
    threshold: float | None
    novelty: float | None
    score: float | None
    eligible: bool
    rank: int | None  # among the eligible, from 1


class EditAdopted(Event, tag="edit.adopted"):
    edit: str


class AgentBorn(Event, tag="agent.born"):
    agent: str
    role: str = ""
    parent: str | None = None
    reason: str = ""


class AgentDied(Event, tag="agent.died"):
    agent: str
    reason: str = ""


class AdviceAdopted(Event, tag="advice.adopted"):
    advice: str
    advisers: tuple[str, ...]
