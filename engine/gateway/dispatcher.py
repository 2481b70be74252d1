"""Carries out paid calls side by side, with retries, within the limits and into the journal.

It has a thread with its own event loop, so a run works the same inside Jupyter's.
"""

import asyncio
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from simledger.engine.gateway import functions
from simledger.engine.gateway.adaptations import NO_BUDGET_CAP
from simledger.engine.gateway.failures import TransientFailure, UnknownFailure, warn
from simledger.engine.gateway.journal import Entry, Journal, Receipt, Step
from simledger.engine.gateway.keys import Secrets
from simledger.engine.gateway.limiter import Claim, EndpointLimits, Limits
from simledger.engine.gateway.models import Model
from simledger.engine.gateway.options import Meter
from simledger.engine.gateway.prices import Price
from simledger.engine.gateway.providers import Endpoint
from simledger.engine.gateway.requests import (
    AnyRequest,
    AnyResponse,
    Call,
    EffectRequest,
    ModelRequest,
    RelayedRequest,
    Request,
    RequestId,
    Response,
    flat_params,
    output_cap,
)
from simledger.engine.gateway.routing import Router
from simledger.events.core import LlmCalled
from simledger.events.errors import BadInput, OverBudget, SimledgerError, Stopped

if TYPE_CHECKING:
    from simledger.engine.gateway.client import Client
    from simledger.engine.gateway.transport import Transport

SYNC_WITHIN_S = 0.05
HURRIED_CLOSE_S = 3.0
FIRST_BACKOFF_S, MAX_BACKOFF_S, MAX_RETRY_AFTER_S = 0.5, 20.0, 300.0
MAX_SHARED_CAP = 2**17  # tokens. More than this is given only to a reply that needs it.

T = TypeVar("T")


@dataclass
class Route:
    model: Model
    limits: EndpointLimits
    price: Price | None
    client: "Client | None"  # None for a function


class EventLoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def close(self) -> None:
        async def cancel_the_rest() -> None:
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=1)

        self.run(cancel_the_rest())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class Dispatcher:
    def __init__(
        self,
        router: Router,
        journal: Journal,
        limits: Limits,
        secrets: Secrets,
        meter: Meter,
        cut: set[RequestId],
    ) -> None:
        """`cut` has the requests whose reply the budget's cap has already cut once."""
        self._router, self._options = router, router.options
        self._journal, self._limits, self._secrets = journal, limits, secrets
        self._meter, self._cut = meter, cut
        self._routes: dict[Hashable, Route] = {}
        self._transports: dict[Endpoint, Transport] = {}
        self._effect_slots = asyncio.Semaphore(self._options.concurrency)
        self._submitted: deque[Call] = deque()
        self._is_woken = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting: set[asyncio.Task[Any]] = set()  # those that are not being paid for now
        # The calls in flight, by their client and the rates at which they were reserved.
        self._reserved_at: dict[tuple[Client, Hashable], set[RequestId]] = {}
        self._call_ended = asyncio.Event()
        self._failure: BaseException | None = None
        self._next_sync: asyncio.TimerHandle | None = None
        # HTTP gets a loop that no user's function can block. With no server to ask, sharing the
        # functions' loop saves a change of thread, which is half the cost of a quick call.
        is_nested = threading.current_thread().name == functions.LOOP_THREAD  # and so blocks it
        self._thread = EventLoopThread() if router.served or is_nested else None
        self._loop = self._thread.loop if self._thread else functions.shared_loop(os.getpid())

    def submit(self, call: Call) -> None:
        self._submitted.append(call)
        if not self._is_woken:  # one wake-up serves a whole batch
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._start_submitted)

    def count_inline(self, request: AnyRequest, tick: Callable[[], None]) -> None:
        """Count a call that runs elsewhere against the limit on calls."""

        async def count() -> None:
            try:
                await self._unless_stopped(self._limits.acquire(request.id, Claim(None)))
            finally:
                self._limits.release(request.id)

        counting = asyncio.run_coroutine_threadsafe(count(), self._loop)
        while not wait([counting], SYNC_WITHIN_S).done:
            tick()
        counting.result()

    def close(self, *, hurry: bool) -> None:
        """Let the calls in flight arrive, since they are paid for."""
        timeout_s = HURRIED_CLOSE_S if hurry else None
        draining = asyncio.run_coroutine_threadsafe(self._drain(timeout_s), self._loop)
        try:
            if wait([draining], timeout_s and timeout_s + 1).done:  # a function may block the loop
                draining.result()
        finally:
            if self._thread:
                self._thread.close()

    def _start_submitted(self) -> None:
        self._is_woken = False
        while self._submitted:
            task = self._loop.create_task(self._carry_out(self._submitted.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _carry_out(self, call: Call) -> None:
        request = call.request
        try:
            if self._failure:
                raise self._failure
            if isinstance(request, EffectRequest):
                call.response = await self._run_effect(request, call)
            else:
                assert isinstance(request, ModelRequest)
                call.response = await self._ask(request, call)
        except BaseException as error:
            self._stop(error)
            call.error = self._failure if isinstance(error, asyncio.CancelledError) else error
        assert call.on_done
        call.on_done(call)

    async def _run_effect(self, effect: EffectRequest, call: Call) -> AnyResponse:
        if effect.rerun:  # the gateway sends these one at a time, and none needs keeping
            return await functions.run_effect(effect, self._secrets)
        await self._unless_stopped(self._effect_slots.acquire())
        try:
            began = time.monotonic()
            response = await functions.run_effect(effect, self._secrets)
            call.latency_s = time.monotonic() - began
        finally:
            self._effect_slots.release()
        self._write(Entry(*effect.id, "arrived").holding(effect.logged_as, response))
        return response

    async def _ask(self, request: ModelRequest, call: Call) -> AnyResponse:
        route = self._route(request)
        if type(request) is Request:
            request = functions.with_params(request, route.model)
        attempt = 0
        try:
            while True:
                attempt += 1
                try:
                    if response := await self._attempt(request, route, attempt, call):
                        return response
                except TransientFailure as failure:
                    await self._back_off(request, failure, attempt)
        except Exception as error:
            self._stop(error)  # before freeing the slot, or the next call would be sent
            raise
        finally:
            self._limits.release(request.id)

    async def _attempt(
        self, request: ModelRequest, route: Route, attempt: int, call: Call
    ) -> AnyResponse | None:
        """None if the budget's cap cut the reply, which must then be asked again."""
        claim, reserved, is_all = await self._reserve(request, route)
        cap = None
        if claim.rate and self._options.budget is not None:
            cap = max(1, int((reserved - claim.usd) / claim.rate + 1e-6))
        self._write(Entry(*request.id, "sent", reserved))
        if self._failure:  # a reply that cannot be kept must not be paid for
            self._settle(request, "failed")
            raise self._failure
        began = time.monotonic()
        try:
            response, receipt = await self._send(request, route, cap)
        except UnknownFailure as failure:
            if request.label not in self._options.reject:
                self._settle_failure(request, reserved, failure.receipt, False)
                raise Stopped(failure.message + _how_to_reject(request)) from None
            response = failure.response or Response(failure.cause, outcome="rejected")
            receipt = failure.receipt or Receipt(*request.id, 0.0)
        except TransientFailure as failure:
            cause = failure.cause if type(request) is Request else None
            if cause is None or request.label not in self._options.reject:
                self._settle_failure(request, reserved, failure.receipt, failure.maybe_billed)
                raise
            response = Response(cause, outcome="rejected")
            receipt = failure.receipt or Receipt(*request.id, 0.0)
        except Exception:
            self._settle(request, "failed")
            raise
        call.latency_s = time.monotonic() - began
        receipt.latency_s, receipt.attempts = round(call.latency_s, 4), attempt
        if isinstance(response, Response):
            response = replace(response, model=route.model.name, role=request.role)
            if cap and _is_cut_by(cap, response, receipt):
                self._settle(request, "cut", reserved, receipt)
                self._cut.add(request.id)
                if isinstance(request, RelayedRequest) and request.stream.has_begun and not is_all:
                    raise Stopped(
                        "The budget's cap cut a stream that the program had begun to read. A "
                        "resume asks for it again, with all that is left."
                    )
                if is_all:
                    raise OverBudget(
                        f"What was left of its ${self._options.budget:g} paid for {cap:,} tokens, "
                        "and a reply needs more. Raise --budget to go on."
                    )
                return None
        self._settle(request, "arrived", reserved, receipt, response)
        return response

    async def _reserve(self, request: ModelRequest, route: Route) -> tuple[Claim, float, bool]:
        """A bill may show that the server charges more than was reserved.

        Then a call gives back its reservation, lets those sent at the old rate end, and asks again.
        """
        while True:
            claim, client = self._claim(request, route), route.client
            grant = await self._unless_stopped(self._limits.acquire(request.id, claim))
            if self._options.budget is None:
                return claim, *grant
            if self._claim(request, route).usd <= claim.usd and not self._is_underreserved():
                if client:
                    self._reserved_at.setdefault((client, client.rates), set()).add(request.id)
                return claim, *grant
            self._limits.settle(request.id, None)
            while self._is_underreserved():
                self._call_ended.clear()
                await self._unless_stopped(self._call_ended.wait())

    def _is_underreserved(self) -> bool:
        groups = self._reserved_at.items()
        return any(calls and client.rates != rates for (client, rates), calls in groups)

    async def _send(
        self, request: ModelRequest, route: Route, cap: int | None
    ) -> tuple[AnyResponse, Receipt]:
        if route.client:
            return await route.client.ask(request, cap)
        model, argument = route.model, getattr(request, "text", request)
        assert model.function
        if cap and isinstance(request, Request):
            argument = replace(request, params=request.params | {"max_tokens": cap})
        returned, error = await functions.call(model.function, argument)
        try:
            if error:
                raise error
            response = functions.response_from(returned, request, model, self._secrets)
        except (SimledgerError, TransientFailure, UnknownFailure):
            raise
        except BaseException as raised:
            raise Stopped(f"The model {model.name} raised an error") from raised
        receipt, tokens_out = Receipt(*request.id), getattr(response, "output_tokens", None)
        if route.price and response.input_tokens is not None and tokens_out is not None:
            receipt.usd = route.price.usd(response.input_tokens, tokens_out)
        return response, receipt

    def _claim(self, request: ModelRequest, route: Route) -> Claim:
        if route.price is None:
            return Claim(route.limits)
        params = {"max_tokens": 1}  # an embedding has no output
        if isinstance(request, Request) and request.logged_as == LlmCalled.tag:
            params = flat_params(request.params)
        tier = params.get("service_tier") or (route.client and route.client.tier)
        tokens_in = request.most_tokens
        usd_in, usd_out = route.price.highest_rates(tokens_in, str(tier) if tier else None)
        if route.client:
            usd_in, usd_out = usd_in * route.client.markup, usd_out * route.client.markup
        usd_out *= n if type(n := params.get("n")) is int and n > 1 else 1  # a program's choices
        if cap := output_cap(params):
            return Claim(route.limits, tokens_in * usd_in + cap * usd_out)
        most = (route.client and route.client.longest_reply) or MAX_SHARED_CAP
        return Claim(
            route.limits, tokens_in * usd_in, usd_out, 0 if request.id in self._cut else most
        )

    def _route(self, request: ModelRequest) -> Route:
        router, role = self._router, self._router.role_serving(request.role)
        asked = (
            (request.params["model"], request.api) if isinstance(request, RelayedRequest) else ()
        )
        if (role, asked) not in self._routes:
            client = None
            if asked:
                router = router.as_asked(role, *asked)
                router.check_prices([role])
            model, price = router.model(role), router.price(role)
            if model.is_served:
                from simledger.engine.gateway.client import Client
                from simledger.engine.gateway.relay import Relay

                endpoint, has_budget = router.endpoint(role), self._options.budget is not None
                parts = (model, endpoint.provider, price, self._transport(endpoint))
                client = (Relay if asked else Client)(
                    *parts, has_budget=has_budget, key_variable=endpoint.key_variable
                )
                if has_budget:
                    client.recall_rates(self._journal.receipts())
            elif asked:
                raise BadInput(f"A program needs a served model, and {model.name} is not one.")
            elif model.function is None:
                raise BadInput(f"The model {model.name} is a function. Pass it again, from Python.")
            self._routes[role, asked] = Route(
                model, EndpointLimits(*router.limits(role)), price, client
            )
        return self._routes[role, asked]

    def _transport(self, endpoint: Endpoint) -> "Transport":
        from simledger.engine.gateway.transport import Transport

        if endpoint not in self._transports:
            self._transports[endpoint] = Transport(endpoint, self._options.timeout_s, self._secrets)
        return self._transports[endpoint]

    async def _back_off(
        self, request: ModelRequest, failure: TransientFailure, attempt: int
    ) -> None:
        if attempt > min(self._options.retries, failure.max_retries):
            step = _how_to_reject(request) if failure.cause and type(request) is Request else ""
            raise Stopped(f"{failure} It was tried {attempt} times.{step}") from None
        backoff_s = min(FIRST_BACKOFF_S * 2 ** min(attempt - 1, 10), MAX_BACKOFF_S)
        delay_s = failure.retry_after_s
        if delay_s is None:
            delay_s = backoff_s * random.SystemRandom().uniform(0.75, 1)
        elif delay_s > MAX_RETRY_AFTER_S:
            raise Stopped(f"{failure} It asks for a wait of {delay_s:.0f} s.") from None
        warn(f"Retrying in {delay_s:.1f} s. {failure}")
        await self._unless_stopped(asyncio.sleep(delay_s))

    async def _unless_stopped(self, waiting: Coroutine[Any, Any, T]) -> T:
        """Wait for something that costs nothing, so that a stop may cancel the wait."""
        task = asyncio.current_task()
        assert task
        if self._failure:
            waiting.close()
            raise self._failure
        self._waiting.add(task)
        try:
            return await waiting
        finally:
            self._waiting.discard(task)

    def _settle_failure(
        self, request: AnyRequest, reserved: float, receipt: Receipt | None, maybe_billed: bool
    ) -> None:
        step: Step = "broke off" if receipt or maybe_billed else "failed"
        self._settle(request, step, reserved, receipt if receipt and receipt.usd else None)

    def _settle(
        self,
        request: AnyRequest,
        step: Step,
        reserved: float = 0.0,
        receipt: Receipt | None = None,
        response: AnyResponse | None = None,
    ) -> None:
        """A call of unknown cost counts at the most that it could have cost."""
        usd = reserved if receipt is None or receipt.usd is None else receipt.usd
        entry = Entry(*request.id, step, 0.0 if step == "failed" else usd, receipt)
        self._write(entry.holding(request.logged_as, response) if response else entry)
        self._limits.settle(request.id, None if step == "failed" else usd)
        for calls in self._reserved_at.values():
            calls.discard(request.id)
        self._call_ended.set()
        if receipt:
            self._meter.add_cost(receipt.usd)

    def _write(self, entry: Entry) -> None:
        try:
            self._journal.add(entry)
        except OSError as failure:
            self._stop(failure)
        if self._next_sync is None:
            loop = self._loop
            self._next_sync = loop.call_later(SYNC_WITHIN_S, loop.run_in_executor, None, self._sync)

    def _sync(self) -> None:
        self._next_sync = None
        with suppress(OSError, ValueError):  # the next write reports a bad disk
            self._journal.sync()

    def _stop(self, failure: BaseException) -> None:
        if self._failure is None:
            self._failure = failure
            for task in self._waiting:
                task.cancel()

    async def _drain(self, timeout_s: float | None) -> None:
        self._stop(Stopped("It was stopped."))
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=timeout_s)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
        if sync := self._next_sync:  # closing the journal syncs it
            sync.cancel()
        for transport in self._transports.values():
            await transport.close()


def _how_to_reject(request: ModelRequest) -> str:
    return (
        f"\nIf that concerns this one request only, add --reject {request.label} to log the call "
        "as rejected and go on."
    )


def _is_cut_by(cap: int, response: Response, receipt: Receipt) -> bool:
    """A reply that ends well short of our cap met some other limit, as it would with no budget."""
    if NO_BUDGET_CAP in receipt.adaptations:
        return False
    tokens, nearly_all = response.output_tokens, 0.9 * cap - 16
    if response.outcome == "truncated":
        return tokens is None or tokens >= nearly_all
    if response.outcome == "invalid":  # a cut tool call may come back as an error, with no usage
        return (len(response.text.encode()) if tokens is None else tokens) >= nearly_all
    # Some servers give no finish reason, or say `tool_calls` of a call that they cut.
    return tokens == cap and (not response.finish_reason or bool(response.tool_calls))
