"""Cells on a Dask cluster. A run's folder travels out with its task, and back with its outcome."""

import pickle
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from simledger.definition import Scenario
from simledger.engine.gateway.limiter import RemoteLimiter
from simledger.events.errors import BadInput, SimledgerError
from simledger.programs.command import Command
from simledger.studies.cell_task import CellTask, Outcome, perform
from simledger.studies.executors import INTERRUPTED, MAX_WORKERS, Executor, Link, interrupting
from simledger.studies.manifest import StudyFolder
from simledger.studies.transfer import Files, files_in, receive, unpack

try:
    import distributed
except ImportError:
    raise BadInput(
        '--cluster needs Dask. In a clone of simledger, run pip install ".[cluster]".'
    ) from None

dask: Any = distributed  # its interface has no types

_CONNECT_S, _POLL_S, _SHUTDOWN_S = 10, 0.5, 15
_HEARTBEAT_S, _SILENCE_S = 5, 120  # a cell that hears nothing for so long has lost its sweep
_STOP, _END = "stop", "end"
_LOST = Outcome("lost", "Its worker was lost.")


class Cluster(Executor):
    is_remote = True

    def __init__(
        self, address: Any, workers: int | None, scenario: Scenario, folder: StudyFolder
    ) -> None:
        """`address` is a scheduler's, or a Dask cluster object."""
        try:
            self._client = dask.Client(address, set_as_default=False, timeout=_CONNECT_S)
        except (OSError, ValueError) as error:
            raise BadInput(
                f"No Dask scheduler answers at {address}: {error}. "
                "Give an address like tcp://HOST:8786."
            ) from None
        super().__init__(workers or MAX_WORKERS)
        self._scenario = scenario
        self._folder = folder
        self._threads_at: dict[str, int] = {}  # by worker
        self._counted_at = 0.0

    def close(self) -> None:
        super().close()
        self._client.close()

    def size(self) -> int:
        """Workers come and go, as a batch system starts and ends their jobs."""
        if time.monotonic() > self._counted_at + _POLL_S:
            try:
                self._threads_at = self._client.nthreads()
            except Exception:  # the scheduler is gone, which the next task will report
                self._threads_at = {"": 1}
            self._counted_at = time.monotonic()
        return min(self._workers, sum(self._threads_at.values()))

    def _perform(self, task: CellTask, link: Link) -> Outcome:
        """Dask runs a lost task again without our knowing. So each task has one ticket on the
        scheduler, and only the attempt that takes it may run."""
        key = f"simledger-{secrets.token_hex(8)}"
        remote = _RemoteTask(task, _code_of(task), files_in(task.store / task.run), key)
        try:
            ticket = dask.Event(key, self._client)
            ticket.set()
            channel = _Channel(f"{key}-up", f"{key}-down", self._client, link.receive)
        except Exception as error:
            return _unsent(error)
        link.answer = channel.send
        try:
            outcome, files = self._result_of(self._client.submit(remote.run, key=key), channel)
        except Exception as error:
            return self._after_failure(ticket, error)
        finally:
            channel.close()
        try:
            if files:
                receive(files, task, self._scenario, self._folder)
        except (SimledgerError, OSError) as error:
            return Outcome("refused", f"What its worker sent back was refused. {error}")
        return outcome

    def _result_of(self, future: Any, channel: "_Channel") -> tuple[Outcome, Files]:
        while not future.done() and not self._stopping.is_set():
            with suppress(TimeoutError):
                future.exception(timeout=_POLL_S)
            # Dask would only queue it again, perhaps behind a cell that waits for its calls to end.
            if not future.done() and channel.peer and channel.peer not in self._client.nthreads():
                future.cancel()
                return _LOST, {}
        if not future.done():
            channel.send(_STOP)
        result: tuple[Outcome, Files] = future.result(timeout=_SHUTDOWN_S)
        if result[0] != _LOST:
            channel.has_ended.wait(_SHUTDOWN_S)  # for the bills that are still on their way
        return result

    def _after_failure(self, ticket: Any, error: Exception) -> Outcome:
        try:
            if not ticket.is_set():
                return _LOST
            ticket.clear()
        except Exception:
            return _LOST
        return INTERRUPTED if self._stopping.is_set() else _unsent(error)


class _Channel:
    """Messages both ways, through two queues on the scheduler. `send` never blocks."""

    def __init__(self, inbox: str, outbox: str, client: Any, deliver: Callable[[Any], None]):
        self.has_ended = threading.Event()  # the other end has closed, or told this one to stop
        self._inbox, self._outbox = dask.Queue(inbox, client), dask.Queue(outbox, client)
        self.peer: str | None = None  # the worker's address, once it has begun
        self._deliver = deliver
        self._unsent: SimpleQueue[Any] = SimpleQueue()
        self._heard_at = time.monotonic()
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)
        self._sender.start()
        threading.Thread(target=self._keep_receiving, daemon=True).start()

    def send(self, message: Any) -> None:
        self._unsent.put(message)

    def close(self) -> None:
        self.send(_END)
        self._sender.join(_SHUTDOWN_S)
        with suppress(Exception):
            self._inbox.put(pickle.dumps([_END]))  # wakes this end's own receiver

    def is_over(self) -> bool:
        return self.has_ended.is_set() or time.monotonic() > self._heard_at + _SILENCE_S

    def _keep_sending(self) -> None:
        batch: list[Any] = []
        with suppress(Exception):  # the scheduler is gone, which both ends notice
            while _END not in batch:
                batch = []
                with suppress(Empty):  # an empty batch is a heartbeat
                    batch.append(self._unsent.get(timeout=_HEARTBEAT_S))
                    while True:
                        batch.append(self._unsent.get_nowait())
                self._outbox.put(pickle.dumps(batch))

    def _keep_receiving(self) -> None:
        with suppress(Exception):
            while not self.has_ended.is_set():
                batch, self._heard_at = pickle.loads(self._inbox.get()), time.monotonic()
                for message in batch:
                    if message in (_STOP, _END):
                        self.has_ended.set()
                    elif isinstance(message, str):
                        self.peer = message
                    else:
                        self._deliver(message)
        self.has_ended.set()


@dataclass(repr=False)
class _RemoteTask:
    """What runs on a worker."""

    task: CellTask
    code: bytes | None
    files: Files
    key: str

    def run(self) -> tuple[Outcome, Files]:
        ticket = dask.Event(self.key)
        if not ticket.is_set():
            return _LOST, {}
        ticket.clear()
        limits = RemoteLimiter(lambda message: channel.send(message))
        channel = _Channel(f"{self.key}-down", f"{self.key}-up", dask.get_client(), limits.receive)
        channel.send(dask.get_worker().address)
        with TemporaryDirectory(prefix="simledger-") as scratch:
            task = replace(self.task, store=Path(scratch))
            if self.code is not None:
                task = replace(task, setup=replace(task.setup, scenario=self._kept_code()))
            if isinstance(command := task.setup.scenario, Command):  # run where the worker is
                task = replace(
                    task, setup=replace(task.setup, scenario=replace(command, folder=None))
                )
            if self.files:
                unpack(self.files, task.store / task.run)
            outcome = perform(task, limits, interrupting(channel.is_over, channel.send))
            channel.close()
            return outcome, files_in(task.store / task.run)

    def _kept_code(self) -> str:
        """The scenario's file, under one name for all its cells, so that it is loaded once."""
        setup = self.task.setup
        assert setup.source and self.code is not None
        path = Path(dask.get_worker().local_directory, setup.source.sha256, "scenario.py")
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(self.key)
        draft.write_bytes(self.code)
        draft.replace(path)
        return f"{path}:{setup.started.scenario}"


def _code_of(task: CellTask) -> bytes | None:
    file, colon, _ = str(task.setup.scenario).rpartition(".py:")
    return Path(f"{file}.py").read_bytes() if colon and task.setup.source else None


def _unsent(error: Exception) -> Outcome:
    return Outcome(
        "unsent",
        f"The cluster took no cell ({type(error).__name__}: {error}). Check that the scheduler is "
        "up, and that it and its workers have this version of simledger.",
    )
