"""Runs a scenario's branches on one thread, in an order that only the responses can affect."""

from collections import deque
from collections.abc import Awaitable, Coroutine, Generator
from contextlib import suppress
from types import CoroutineType, coroutine
from typing import Any, Generic, Protocol, TypeVar

from simledger.engine.gateway.requests import AnyRequest
from simledger.engine.isolation import FOREIGN_AWAIT, ForeignAwait, Isolation

T = TypeVar("T")


class Promise(Generic[T]):
    """A result that tasks can wait for.

    `earliest_s` is when it could have been ready if no response had waited for its turn. It is
    only reported, and never decides anything.
    """

    __slots__ = ("done", "earliest_s", "error", "value", "waiting")
    value: T

    def __init__(self, earliest_s: float = 0.0) -> None:
        self.done = False
        self.earliest_s = earliest_s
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

    def __init__(self, body: Coroutine[Any, Any, T], earliest_s: float) -> None:
        Promise.__init__(self, earliest_s)
        self.coroutine = body


class Responses(Protocol):
    def add(self, request: AnyRequest, promise: Promise[Any]) -> None: ...

    def next(self) -> Promise[Any] | None:
        """Wait for the next response, and give its promise with the value set."""


class Scheduler:
    def __init__(self, responses: Responses, isolation: Isolation) -> None:
        self._responses = responses
        self._isolation = isolation
        self._ready: deque[Task[Any]] = deque()
        self._alive: set[Task[Any]] = set()
        self._running: Promise[Any] = Promise()

    def ask(self, request: AnyRequest) -> Promise[Any]:
        promise: Promise[Any] = Promise(self._running.earliest_s)
        self._responses.add(request, promise)
        return promise

    def spawn(self, *branches: Awaitable[T]) -> list[Task[T]]:
        """Start branches next, in order, so that events follow the order of the source."""
        now_s = self._running.earliest_s
        tasks = [Task(b if type(b) is CoroutineType else _wait(b), now_s) for b in branches]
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
            self._running.earliest_s = max(self._running.earliest_s, task.earliest_s)
        return [task.value for task in tasks]

    def drive(self, main: Awaitable[T]) -> Task[T]:
        """Run `main` to its end. Its own error is in the task; any other is raised."""
        [task], isolation = self.spawn(main), self._isolation
        while True:
            with isolation:
                while self._ready and not isolation.foreign_await:
                    self._step(self._ready.popleft())
            if mistake := isolation.foreign_await:
                task.error = RuntimeError(FOREIGN_AWAIT).with_traceback(mistake.__traceback__)
                return task
            # No response is due only when the run has halted and its branches are parked.
            if task.done or (promise := self._responses.next()) is None:
                return task
            self._settle(promise)

    def abandon(self) -> None:
        """Close the unfinished tasks. The writer must be halted, as their `finally` blocks run."""
        with self._isolation:
            for task in list(self._alive):
                with suppress(BaseException):
                    task.coroutine.close()

    def _step(self, task: Task[Any]) -> None:
        self._running = task
        try:
            awaited = task.coroutine.send(None)
            if not isinstance(awaited, Promise):
                self._isolation.foreign_await = mistake = ForeignAwait()
                task.coroutine.throw(mistake)  # only to learn the line
                return
        except StopIteration as end:
            task.value = end.value
        except ForeignAwait:
            return
        except SystemExit:
            task.error = RuntimeError("A scenario cannot exit the process. Return, or raise.")
        except Exception as error:
            task.error = error
        except BaseException as error:
            from asyncio import CancelledError  # not at the top, as it slows every command's start

            if not isinstance(error, CancelledError):
                raise
            task.error = RuntimeError(f"CancelledError: {error}")
            task.error.__traceback__ = error.__traceback__
        else:
            awaited.waiting.append(task)
            return
        self._alive.remove(task)
        self._settle(task)

    def _settle(self, promise: Promise[Any]) -> None:
        promise.done = True
        while promise.waiting:
            task = promise.waiting.pop()
            if promise.earliest_s > task.earliest_s:
                task.earliest_s = promise.earliest_s
            self._ready.appendleft(task)


@coroutine
def _parked(promise: Promise[Any]) -> Generator[Any, None, None]:
    yield promise


async def _wait(awaitable: Awaitable[T]) -> T:
    if not isinstance(awaitable, Awaitable):
        raise TypeError("run.gather takes each branch as an argument: run.gather(*branches).")
    return await awaitable
