"""One pass of a scenario over a tape. Recording, replaying and resuming are all this."""

import signal
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from simledger.engine.ledger import Ledger, Sealed
from simledger.engine.outside import Outside
from simledger.engine.questions import Question
from simledger.engine.run import Run
from simledger.engine.scheduler import Scheduler
from simledger.engine.tape import Mismatch, Tape
from simledger.events.core import Answer, InputRead, RunFailed, RunFinished, RunStarted
from simledger.events.encoding import encode, plain
from simledger.events.log import decoder_of


@dataclass(frozen=True)
class Job:
    """What a run is a function of, apart from the answers that come from outside."""

    started: RunStarted
    files: tuple[InputRead, ...]
    function: Callable[..., Awaitable[Any]]
    arguments: tuple[Any, ...]  # what the function takes after the run

    def open(self, ledger: Ledger) -> None:
        for event in (self.started, *self.files):
            ledger.write(event)


def execute(job: Job, tape: Tape, outside: Outside | None = None) -> Exception | None:
    """Run the job to its last line, and return the scenario's own error if it had one.

    Raises `Mismatch` if it leaves the recorded lines, and whatever else stops it short.
    """

    def collect(question: Question, unsent: deque[Question]) -> Answer:
        if ledger.seal:
            raise Sealed
        if tape.upcoming is None and outside:
            return outside.collect(question, unsent, tape.flush)
        unsent.popleft()
        answer = _recorded_answer(question, tape.upcoming)
        if outside:
            outside.note_recorded(question, answer)
        return answer

    async def main() -> RunFinished:
        run = Run(job.started, ledger, scheduler)
        results = plain(await job.function(run, *job.arguments))
        if not isinstance(results, Mapping):
            results = {} if results is None else {"result": results}
        return RunFinished(msgspec.json.decode(encode(results)))

    ledger, scheduler = Ledger(tape), Scheduler(collect)
    error = None
    try:
        with _sealing_on_interrupt(ledger):
            job.open(ledger)
            task = scheduler.drive(main())
            if ledger.seal:
                raise Sealed
            error = task.error
            ledger.write(RunFailed(type(error).__name__) if error else task.value)
            return error
    except Sealed:
        if isinstance(ledger.seal, Mismatch):
            ledger.seal.error = error
        raise (ledger.seal or KeyboardInterrupt()) from None
    finally:
        ledger.seal = ledger.seal or Sealed()
        scheduler.abandon()


def _recorded_answer(question: Question, line: bytes | None) -> Answer:
    """Answers are logged in the order of asking, so the right one can only be the next line."""
    kind = question.answer_type
    try:
        record = decoder_of(kind).decode(line or b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        record = None
    if record is None or record.type != kind.tag:
        raise Mismatch(line, f"waits for a {kind.tag}")
    answer: Answer = record.data
    return answer


@contextmanager
def _sealing_on_interrupt(ledger: Ledger) -> Iterator[None]:
    """Ctrl-C can land in scenario code, whose `finally` blocks would log what no clean run does."""

    def interrupt(*_: object) -> None:
        ledger.seal = KeyboardInterrupt()
        raise Sealed

    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if ours:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
