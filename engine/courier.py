"""Carries questions to servers and tools on a thread of its own, within the budget.

The thread has its own event loop, so a run works the same inside Jupyter's.
"""

import asyncio
import random
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

import msgspec

from simledger.engine.access import Access, Meter
from simledger.engine.budget import Budget
from simledger.engine.journal import Entry, Journal
from simledger.engine.models.endpoint import error_in_words
from simledger.engine.models.failures import PassingFailure, warn
from simledger.engine.models.roster import Roster
from simledger.engine.questions import EffectToRun, Question
from simledger.events.core import Answer, EffectRan
from simledger.events.encoding import encode, plain
from simledger.events.errors import Stopped

if TYPE_CHECKING:
    from simledger.engine.models.server import Server

SYNC_WITHIN_S = 0.05
HURRIED_CLOSE_S = 3.0
FIRST_BACKOFF_S, MAX_BACKOFF_S, MAX_RETRY_AFTER_S = 0.5, 20.0, 300.0


class Courier:
    def __init__(self, journal: Journal, budget: Budget, access: Access, meter: Meter) -> None:
        self._journal = journal
        self._budget = budget
        self._access = access
        self._meter = meter
        self._slots = asyncio.Semaphore(access.concurrency)
        self._queue_for_budget = asyncio.Lock()  # fair, so the oldest question is never starved
        self._settled = asyncio.Event()
        self._stopping = asyncio.Event()
        self._failure: Exception = Stopped("It was stopped.")
        self._sync_due = False
        self._server: Server | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def send(self, question: Question, roster: Roster) -> Future[Answer]:
        return asyncio.run_coroutine_threadsafe(self._deliver(question, roster), self._loop)

    def close(self, *, hurry: bool) -> None:
        try:
            patience_s = HURRIED_CLOSE_S if hurry else None
            asyncio.run_coroutine_threadsafe(self._drain(patience_s), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _deliver(self, question: Question, roster: Roster) -> Answer:
        async with self._slots:
            try:
                self._check_going()
                if isinstance(question, EffectToRun):
                    return await self._run_effect(question)
                self._server = roster.server()
                return await self._ask_with_retries(
                    question, self._server, roster.name_for(question)
                )
            except Exception as failure:
                self._stop(failure)
                raise

    async def _run_effect(self, effect: EffectToRun) -> Answer:
        value = error = None
        try:
            result = await asyncio.wrap_future(_on_its_own_thread(effect))
            if isawaitable(result):
                result = await result
            value = msgspec.json.decode(encode(plain(result)))
        except ImportError as missing:  # a fact about this machine, not an answer to log
            raise Stopped(f"{effect.name} cannot run: {missing}. Install it.") from None
        except Exception as failure:
            error = error_in_words(failure, self._access)
        answer = EffectRan(effect.key, effect.sample, effect.name, value=value, error=error)
        self._note(Entry.holding(answer, "arrived"))
        return answer

    async def _ask_with_retries(self, question: Question, server: "Server", model: str) -> Answer:
        ceiling_usd = server.ceiling_usd(question, model)
        attempt = 0
        while True:
            attempt += 1
            await self._reserve(question, ceiling_usd)
            began = time.monotonic()
            try:
                answer, receipt = await server.ask(question, model)
            except Exception as failure:
                if isinstance(failure, PassingFailure) and failure.maybe_billed:
                    self._note(Entry(question.key, question.sample, "broke off", ceiling_usd))
                else:
                    self._note(Entry(question.key, question.sample, "failed"))
                if not isinstance(failure, PassingFailure):
                    raise
                await self._back_off(failure, attempt)
                continue
            receipt.latency_s, receipt.attempts = round(time.monotonic() - began, 4), attempt
            self._meter.add_cost(receipt.usd)
            counted_usd = ceiling_usd if receipt.usd is None else receipt.usd
            self._note(Entry.holding(answer, "arrived", counted_usd, receipt))
            return answer

    async def _reserve(self, question: Question, ceiling_usd: float) -> None:
        sent = Entry(question.key, question.sample, "sent", ceiling_usd)
        async with self._queue_for_budget:
            while True:
                self._check_going()
                with self._budget.lock:
                    if not (refusal := self._budget.refusal(ceiling_usd)):
                        self._budget.count(sent)
                        break
                if not self._budget.in_flight:
                    self._stop(refusal)  # at once, or a cheaper call could jump the queue
                    raise refusal
                self._settled.clear()  # calls in flight may cost less than their ceilings
                await self._settled.wait()
        self._write(sent)
        if self._stopping.is_set():  # a reply that cannot be kept must not be paid for
            self._note(Entry(question.key, question.sample, "failed"))
            raise self._failure

    async def _back_off(self, failure: PassingFailure, attempt: int) -> None:
        if attempt > min(self._access.retries, failure.max_retries):
            raise Stopped(f"{failure} It was tried {attempt} times.")
        backoff_s = min(FIRST_BACKOFF_S * 2 ** min(attempt - 1, 10), MAX_BACKOFF_S)
        delay_s = failure.retry_after_s
        if delay_s is None:
            delay_s = backoff_s * random.SystemRandom().uniform(0.75, 1)
        elif delay_s > MAX_RETRY_AFTER_S:
            raise Stopped(f"{failure} It asks for a wait of {delay_s:.0f} s.")
        warn("retrying", cause=str(failure), wait_s=round(delay_s, 1))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), delay_s)

    def _note(self, entry: Entry) -> None:
        with self._budget.lock:
            self._budget.count(entry)
        self._settled.set()
        self._write(entry)

    def _write(self, entry: Entry) -> None:
        try:
            self._journal.add(entry)
        except OSError as failure:
            self._stop(failure)
        if not self._sync_due:
            self._sync_due = True
            self._loop.call_later(SYNC_WITHIN_S, self._loop.run_in_executor, None, self._sync)

    def _sync(self) -> None:
        self._sync_due = False
        with suppress(OSError, ValueError):  # the next write reports a bad disk
            self._journal.sync()

    def _stop(self, failure: Exception) -> None:
        if not self._stopping.is_set():
            self._failure = failure
            self._stopping.set()

    def _check_going(self) -> None:
        if self._stopping.is_set():
            raise self._failure

    async def _drain(self, patience_s: float | None) -> None:
        self._stopping.set()
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            _, late = await asyncio.wait(tasks, timeout=patience_s)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
        if self._server:
            await self._server.close()


def _on_its_own_thread(effect: EffectToRun) -> Future[Any]:
    """A pool's threads are joined at exit, so a slow tool there would outlast Ctrl-C."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(effect.function(*effect.arguments))
        except (SystemExit, StopIteration) as error:  # an event loop cannot pass these on
            future.set_exception(RuntimeError(repr(error)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
