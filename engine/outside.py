"""Finds the answer to each question: in the journal, or by really asking."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from simledger.engine.access import Access, Meter
from simledger.engine.budget import Budget
from simledger.engine.journal import Entry, Journal
from simledger.engine.models.roster import Roster
from simledger.engine.questions import Question, Request
from simledger.events.core import Answer, LlmCalled

if TYPE_CHECKING:
    from simledger.engine.courier import Courier

TICK_S = 0.1


class Outside:
    def __init__(self, roster: Roster, journal: Journal, access: Access) -> None:
        self.meter = Meter()
        self._roster = roster
        self._journal = journal
        self._access = access
        self._budget = Budget(access.max_calls, access.budget)
        self._kept: dict[tuple[str, int], Entry] = {}
        # One for each question sent. None: a function in this process answers it at its turn.
        self._pending: deque[Answer | Future[Answer] | None] = deque()
        self._courier: Courier | None = None
        self._next_tick = 0.0
        self._restore(list(journal.entries()))

    def collect(
        self, question: Question, unsent: deque[Question], flush: Callable[[], None]
    ) -> Answer:
        """Send out every question asked so far, then wait for this one, which is the oldest."""
        while unsent:
            self._pending.append(self._send(unsent.popleft()))
        pending = self._pending.popleft()
        self._tick(flush)
        if pending is None:
            answer = self._answer_here(question)
        elif isinstance(pending, Future):
            while not pending.done() and not wait([pending], TICK_S).done:
                self._tick(flush)
            answer = pending.result()
        else:
            answer = pending
        self._count(answer)
        return answer

    def note_recorded(self, question: Question, answer: Answer) -> None:
        """Count an answer that an earlier sitting logged."""
        if self._take_kept(question) is None and isinstance(question, Request):
            self._budget.calls += 1  # a function answered it, which the journal does not count
        self._count(answer)

    def close(self, *, hurry: bool) -> None:
        """Let the calls in flight arrive, since they are paid for."""
        try:
            if self._courier:
                self._courier.close(hurry=hurry)
        finally:
            self._journal.close()

    def _send(self, question: Question) -> Answer | Future[Answer] | None:
        if self._kept and (entry := self._take_kept(question)):
            return entry.answer()
        if self._roster.answers_here(question):
            return None
        if self._courier is None:
            from simledger.engine.courier import Courier

            self._courier = Courier(self._journal, self._budget, self._access, self.meter)
        return self._courier.send(question, self._roster)

    def _take_kept(self, question: Question) -> Entry | None:
        entry = self._kept.pop((question.key, question.sample), None)
        if entry and entry.step == "inherited" and entry.type == LlmCalled.tag:
            self.meter.reused += 1
        return entry

    def _answer_here(self, question: Question) -> Answer:
        if isinstance(question, Request) and self._access.max_calls is not None:
            with self._budget.lock:
                if refusal := self._budget.refusal():
                    raise refusal
                self._budget.calls += 1
        return self._roster.answer(question)

    def _count(self, answer: Answer) -> None:
        if type(answer) is LlmCalled:
            self.meter.calls += 1
            self.meter.tokens += (answer.input_tokens or 0) + (answer.output_tokens or 0)

    def _tick(self, flush: Callable[[], None]) -> None:
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_S
            flush()
            if self._access.progress:
                self._access.progress(self.meter)

    def _restore(self, entries: list[Entry]) -> None:
        self._budget.restore(entries)
        for entry in {(entry.request, entry.sample): entry for entry in entries}.values():
            self.meter.lost += entry.step == "sent"
            if entry.step in ("arrived", "inherited"):
                self._kept[entry.request, entry.sample] = entry
            if entry.receipt:
                self.meter.add_cost(entry.receipt.usd)
