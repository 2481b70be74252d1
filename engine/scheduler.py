"""The one order of events.

Questions go out at once, but their answers are handed back in the order of asking, on one
thread. Latency and concurrency therefore cannot change what a scenario sees or logs.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from types import CoroutineType, coroutine
from typing import Any, Generic, TypeVar

from simledger.engine.questions import Question
from simledger.events.core import Answer

T = TypeVar("T")

FOREIGN_AWAIT = (
    "A scenario may await only its run's methods, or it could not be replayed. Use run.gather in "
    "place of asyncio.gather, and put outside work in a function for `await run.effect(function)`."
)


class Promise(Generic[T]):
    """A result that tasks can wait for."""

    __slots__ = ("done", "error", "value", "waiting")
    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: Exception | None = None
        self.waiting: list[Task[Any]] = []

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done:
            yield self
        if self.error:
            raise self.error
        return self.value


class Task(Promise[T]):
    __slots__ = ("coroutine",)

    def __init__(self, body: Coroutine[Any, Any, T]) -> None:
        Promise.__init__(self)
        self.coroutine = body


class Scheduler:
    def __init__(self, collect: Callable[[Question, deque[Question]], Answer]) -> None:
        """`collect` waits for one answer. It is also given the questions not yet sent out."""
        self._collect = collect
        self._ready: deque[Task[Any]] = deque()
        self._asked: deque[tuple[Question, Promise[Any]]] = deque()
        self._unsent: deque[Question] = deque()
        self._alive: set[Task[Any]] = set()

    def ask(self, question: Question) -> Promise[Any]:
        promise: Promise[Any] = Promise()
        self._asked.append((question, promise))
        self._unsent.append(question)
        return promise

    def spawn(self, *branches: Awaitable[T]) -> list[Task[T]]:
        """Start branches next, in order, so that events follow the order of the source."""
        tasks = [Task(each if type(each) is CoroutineType else _wait(each)) for each in branches]
        self._alive.update(tasks)
        self._ready.extendleft(reversed(tasks))
        return tasks

    async def gather(self, *branches: Awaitable[T]) -> list[T]:
        tasks = self.spawn(*branches)
        for task in tasks:
            if not task.done:
                await _parked(task)  # siblings finish first, whatever they raise
        for task in tasks:
            if task.error:
                raise task.error
        return [task.value for task in tasks]

    def drive(self, main: Awaitable[T]) -> Task[T]:
        """Run `main` to its end. Its own error is in the task; any other is raised."""
        [task] = self.spawn(main)
        while True:
            while self._ready:
                self._step(self._ready.popleft())
            if task.done or not self._asked:  # a sealed run's branches wait for nothing
                return task
            question, promise = self._asked.popleft()
            promise.value = self._collect(question, self._unsent)
            self._settle(promise)

    def abandon(self) -> None:
        """Close the unfinished tasks. The ledger must be sealed, as their `finally` blocks run."""
        for task in self._alive:
            with suppress(BaseException):
                task.coroutine.close()

    def _step(self, task: Task[Any]) -> None:
        try:
            awaited = task.coroutine.send(None)
            while not isinstance(awaited, Promise):
                awaited = task.coroutine.throw(RuntimeError(FOREIGN_AWAIT))
        except StopIteration as end:
            task.value = end.value
        except SystemExit:
            task.error = RuntimeError("A scenario cannot exit the process. Return, or raise.")
        except Exception as error:
            if isinstance(error, RuntimeError) and "event loop" in str(error):
                error.args = (FOREIGN_AWAIT,)  # asyncio failed before it could yield to us
            task.error = error
        else:
            awaited.waiting.append(task)
            return
        self._alive.remove(task)
        self._settle(task)

    def _settle(self, promise: Promise[Any]) -> None:
        promise.done = True
        while promise.waiting:
            self._ready.appendleft(promise.waiting.pop())


@coroutine
def _parked(promise: Promise[Any]) -> Generator[Any, None, None]:
    yield promise


async def _wait(awaitable: Awaitable[T]) -> T:
    if not isinstance(awaitable, Awaitable):
        raise TypeError("run.gather takes each branch as an argument: run.gather(*branches).")
    return await awaitable
