"""Every limit on calls: the budget, and each endpoint's concurrency and rate.

A call in flight counts at the most that it can cost, so a budget is hard. A study has one limiter,
which all its cells reach by messages.
"""

import asyncio
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

from simledger.engine.gateway.journal import Spent
from simledger.events.errors import OverBudget

# A reply with no cap of its own waits for room for this many tokens, unless no more will come.
MIN_OUTPUT_TOKENS = 4096


class EndpointLimits(NamedTuple):
    name: str
    concurrency: int
    interval_s: float = 0.0


class Claim(NamedTuple):
    """What a call asks to reserve.

    `usd` covers the prompt, and the reply if that has a cap. If it has none, `rate` is the price of
    each token of the reply.
    """

    endpoint: EndpointLimits | None
    usd: float = 0.0
    rate: float = 0.0
    max_tokens: int = 0  # the most that it asks room for. 0: all that is left, and to run alone


class Limits(Protocol):
    """A ticket stands for one call through all its attempts."""

    async def acquire(self, ticket: Hashable, claim: Claim) -> tuple[float, bool]:
        """Wait for room. Gives the dollars reserved, and whether they are all that was left."""

    def settle(self, ticket: Hashable, usd: float | None) -> None:
        """The attempt has ended at this cost. None: it was turned away, and counts for nothing."""

    def release(self, ticket: Hashable) -> None:
        """The call has ended. An attempt that was not settled keeps its reservation."""


class Limiter:
    """All its methods run on one event loop."""

    def __init__(self, max_calls: int | None, max_usd: float | None, spent: Spent) -> None:
        self.spent = spent  # with the reservations of the calls in flight
        self._max_calls, self._max_usd = max_calls, max_usd
        self._slots: dict[str, asyncio.Semaphore] = {}
        self._all_slots = 0
        self._rate_queues: dict[str, asyncio.Lock] = {}
        self._last_sent: dict[str, float] = {}
        self._held: dict[Hashable, asyncio.Semaphore] = {}
        self._reserved: dict[Hashable, float] = {}
        self._budget_queue = asyncio.Lock()  # fair, so a cheap call cannot starve a costly one
        self._settled = asyncio.Event()

    async def acquire(self, ticket: Hashable, claim: Claim) -> tuple[float, bool]:
        endpoint = claim.endpoint
        if endpoint and ticket not in self._held:  # kept between attempts, which eases a rate limit
            if endpoint.name not in self._slots:
                self._slots[endpoint.name] = asyncio.Semaphore(endpoint.concurrency)
                self._all_slots += endpoint.concurrency
            await self._slots[endpoint.name].acquire()
            self._held[ticket] = self._slots[endpoint.name]
        if not endpoint or not endpoint.interval_s:
            return await self._reserve(ticket, claim)
        async with self._rate_queues.setdefault(endpoint.name, asyncio.Lock()):
            if last := self._last_sent.get(endpoint.name):
                await asyncio.sleep(last + endpoint.interval_s - time.monotonic())
            grant = await self._reserve(ticket, claim)
            self._last_sent[endpoint.name] = time.monotonic()
            return grant

    def settle(self, ticket: Hashable, usd: float | None) -> None:
        if (reserved := self._reserved.pop(ticket, None)) is not None:
            self.spent = self.spent.plus(-(usd is None), -reserved).plus(0, usd or 0)
            self._settled.set()

    def release(self, ticket: Hashable) -> None:
        self.settle(ticket, self._reserved.get(ticket))
        if slots := self._held.pop(ticket, None):
            slots.release()

    async def _reserve(self, ticket: Hashable, claim: Claim) -> tuple[float, bool]:
        async with self._budget_queue:
            while (grant := self._grant(claim)) is None:
                if not self._reserved:
                    raise self._refusal(claim)
                self._settled.clear()  # calls in flight may cost less than they reserved
                await self._settled.wait()
            self._reserved[ticket] = grant[0]
            self.spent = self.spent.plus(1, grant[0])
            return grant

    def _grant(self, claim: Claim) -> tuple[float, bool] | None:
        if self._max_calls is not None and self.spent.calls >= self._max_calls:
            return None
        least = claim.usd + claim.rate * MIN_OUTPUT_TOKENS
        if self._max_usd is None or not least:
            return least, False
        left = float(Decimal(str(self._max_usd)) - self.spent.usd)
        if least <= left and not claim.rate:
            return least, False
        if least <= left and claim.max_tokens:
            # Half of an even share, so that calls lost in a crash cannot use up the budget.
            share = left / (2 * max(1, self._all_slots))
            return min(max(share, least), claim.usd + claim.rate * claim.max_tokens), False
        is_enough = claim.rate and claim.usd + claim.rate <= left
        return (left, True) if is_enough and not self._reserved else None

    def _refusal(self, claim: Claim) -> OverBudget:
        if self._max_calls is not None and self.spent.calls >= self._max_calls:
            return OverBudget(
                f"It has used {self.spent.calls:,} of its {self._max_calls:,} calls. "
                "Raise --max-calls to go on."
            )
        return OverBudget(
            f"It has used ${self.spent.usd:.4f} of its ${self._max_usd:g}, and the next call could "
            f"cost ${claim.usd + claim.rate:.4f} or more. Raise --budget to go on."
        )


Message = tuple[Any, ...]


class RemoteLimiter:
    """A cell's end of a study's limiter. The caller passes each answer to `receive`."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._waiting: dict[Hashable, asyncio.Future[Any]] = {}

    async def acquire(self, ticket: Hashable, claim: Claim) -> tuple[float, bool]:
        self._waiting[ticket] = answer = asyncio.get_running_loop().create_future()
        try:
            self._send(("acquire", ticket, claim))
            grant: tuple[float, bool] | Exception = await answer
        except asyncio.CancelledError:
            self.settle(ticket, None)  # the grant may be on its way
            raise
        finally:
            del self._waiting[ticket]
        if isinstance(grant, Exception):
            raise grant
        return grant

    def settle(self, ticket: Hashable, usd: float | None) -> None:
        self._send(("settle", ticket, usd))

    def release(self, ticket: Hashable) -> None:
        self._send(("release", ticket))

    def receive(self, message: Message) -> None:
        """May be called on any thread."""
        ticket, grant = message
        if answer := self._waiting.get(ticket):

            def deliver() -> None:
                if not answer.done():
                    answer.set_result(grant)

            with suppress(RuntimeError):  # the cell has just ended, and its loop is closed
                answer.get_loop().call_soon_threadsafe(deliver)


class LimiterSession:
    """The study's end, for one cell. Its methods run on the limiter's event loop."""

    def __init__(self, limiter: Limiter, answer: Callable[[Message], None]) -> None:
        self.spent = Spent()  # by this cell, in this session
        self._limiter = limiter
        self._answer = answer
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._reserved: dict[Hashable, float] = {}

    def handle(self, message: Message) -> None:
        match message:
            case "acquire", ticket, claim:
                self._tasks[ticket] = asyncio.create_task(self._acquire(ticket, claim))
            case "settle", ticket, usd if ticket in self._reserved:
                reserved = self._reserved.pop(ticket)
                self.spent = self.spent.plus(-(usd is None), -reserved).plus(0, usd or 0)
                self._limiter.settle((self, ticket), usd)
            case "settle", ticket, _:
                self._tasks[ticket].cancel()
            case "release", ticket if ticket in self._tasks:
                task = self._tasks.pop(ticket)
                task.cancel()
                task.add_done_callback(lambda _: self._limiter.release((self, ticket)))
                self._reserved.pop(ticket, None)

    def close(self) -> None:
        """If the cell died, its calls in flight stay counted at their most."""
        for ticket in list(self._tasks):
            self.handle(("release", ticket))

    async def _acquire(self, ticket: Hashable, claim: Claim) -> None:
        try:
            grant = await self._limiter.acquire((self, ticket), claim)
        except OverBudget as refusal:
            self._answer((ticket, refusal))
            return
        self._reserved[ticket] = grant[0]
        self.spent = self.spent.plus(1, grant[0])
        self._answer((ticket, grant))
