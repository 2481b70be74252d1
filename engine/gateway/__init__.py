"""A request in, a response out: reuse, routing, the providers' APIs, the budget and the journal.

It knows no scheduler and writes no log. Start at `gateway.py`. Code outside this folder uses only
the names that are listed here.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simledger.engine.gateway.apis import CODECS, EMBEDDINGS
from simledger.engine.gateway.apis.codec import (
    BY_HAND,
    EVENT_STREAM,
    blocks_of,
    events_in,
    outcome_of,
)
from simledger.engine.gateway.gateway import TICK_S, DryGateway, Gateway
from simledger.engine.gateway.journal import (
    CHARGED,
    JOURNAL,
    RECEIPTS,
    Costs,
    Entry,
    Journal,
    Receipt,
    Spent,
    bill_files,
    dollars,
)
from simledger.engine.gateway.reuse import content_of, inheritance
from simledger.engine.gateway.routing import Router, check_shared_options

if TYPE_CHECKING:
    from simledger.engine.gateway.budget import (
        Limiter,
        LimiterMessage,
        LimiterSession,
        Limits,
        RemoteLimiter,
    )

__all__ = [
    "BY_HAND",
    "CHARGED",
    "CODECS",
    "EMBEDDINGS",
    "EVENT_STREAM",
    "JOURNAL",
    "RECEIPTS",
    "TICK_S",
    "Costs",
    "DryGateway",
    "Entry",
    "Gateway",
    "Journal",
    "Limiter",
    "LimiterMessage",
    "LimiterSession",
    "Limits",
    "Receipt",
    "RemoteLimiter",
    "Router",
    "Spent",
    "bill_files",
    "blocks_of",
    "check_shared_options",
    "content_of",
    "dollars",
    "events_in",
    "inheritance",
    "outcome_of",
]


def __getattr__(name: str) -> Any:
    """The limiters need asyncio, which would slow the start of every command."""
    if "Limit" not in name:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.budget"), name)
