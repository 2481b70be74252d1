"""Cells on a Dask cluster. A run's folder travels out with its order, and back with its outcome."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from simledger.definition import Scenario
from simledger.events.errors import BadInput, SimledgerError
from simledger.studies.arrivals import Files, files_in, receive, unpack
from simledger.studies.manifest import StudyFolder
from simledger.studies.orders import Order, Outcome, Report, perform
from simledger.studies.pools import INTERRUPTED, MAX_WORKERS, Pool, interrupting

try:
    import distributed
except ImportError:
    raise BadInput(
        '--cluster needs Dask. In a clone of simledger, run pip install ".[cluster]".'
    ) from None

dask: Any = distributed  # its interface has no types

_CONNECT_S, _POLL_S, _LAST_WORDS_S = 10, 0.5, 15
_LOST = Outcome("lost", "Its worker was lost.")


class Cluster(Pool):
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
        self._stop_signal = f"simledger-stop-{secrets.token_hex(8)}"
        self._threads_there = _at_most_every(_POLL_S, self._count_threads)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._client.close()

    def size(self) -> int:
        """Workers come and go, as a batch system starts and ends their jobs."""
        return min(self._workers, self._threads_there())

    def _count_threads(self) -> int:
        try:
            return sum(self._client.nthreads().values())
        except Exception:  # the scheduler is gone, which the next order will report
            return 1

    def _perform(self, order: Order, report: Report) -> Outcome:
        """Dask runs a lost task again, which would spend its allowance twice. So each order has
        one ticket on the scheduler, and only the attempt that takes it may run."""
        key = f"simledger-{secrets.token_hex(8)}"
        parcel = (order, _code_of(order), files_in(order.store / order.run))
        try:
            ticket = dask.Event(key, self._client)
            ticket.set()
        except Exception as error:
            return _unsent(error)
        try:
            task = self._client.submit(_Errand(*parcel, key, self._stop_signal).run, key=key)
            outcome, files = self._result_of(task)
        except Exception as error:
            return self._after_failure(ticket, error)
        try:
            if files:
                receive(files, order, self._scenario, self._folder)
        except (SimledgerError, OSError) as error:
            return Outcome("refused", f"What its worker sent back was refused. {error}")
        return outcome

    def _result_of(self, task: Any) -> tuple[Outcome, Files]:
        while not task.done() and not self._stopping.is_set():
            try:
                task.exception(timeout=_POLL_S)
            except TimeoutError:
                continue
        if not task.done():
            dask.Event(self._stop_signal, self._client).set()
        result: tuple[Outcome, Files] = task.result(timeout=_LAST_WORDS_S)
        return result

    def _after_failure(self, ticket: Any, error: Exception) -> Outcome:
        try:
            if not ticket.is_set():
                return _LOST
            ticket.clear()
        except Exception:
            return _LOST
        return INTERRUPTED if self._stopping.is_set() else _unsent(error)


class _Errand:
    """What runs on a worker."""

    def __init__(
        self, order: Order, code: bytes | None, files: Files, ticket: str, stop_signal: str
    ) -> None:
        self._order, self._code, self._files = order, code, files
        self._ticket, self._stop_signal = ticket, stop_signal

    def run(self) -> tuple[Outcome, Files]:
        ticket = dask.Event(self._ticket)
        if not ticket.is_set():
            return _LOST, {}
        ticket.clear()
        is_stopped = _at_most_every(_POLL_S, dask.Event(self._stop_signal).is_set)
        with TemporaryDirectory(prefix="simledger-") as scratch:
            order = replace(self._order, store=Path(scratch))
            if self._code is not None:
                order = replace(order, setup=replace(order.setup, scenario=self._kept_code()))
            if self._files:
                unpack(self._files, order.store / order.run)
            return perform(order, interrupting(is_stopped)), files_in(order.store / order.run)

    def _kept_code(self) -> str:
        """The scenario's file, under one name for all its cells, so that it is loaded once."""
        setup = self._order.setup
        assert setup.source and self._code is not None
        path = Path(dask.get_worker().local_directory, setup.source.sha256, "scenario.py")
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(self._ticket)
        draft.write_bytes(self._code)
        draft.replace(path)
        return f"{path}:{setup.started.scenario}"


def _code_of(order: Order) -> bytes | None:
    file, colon, _ = str(order.setup.scenario).rpartition(".py:")
    return Path(f"{file}.py").read_bytes() if colon and order.setup.source else None


def _unsent(error: Exception) -> Outcome:
    return Outcome(
        "unsent",
        f"The cluster took no cell ({type(error).__name__}: {error}). Check that the scheduler is "
        "up, and that it and its workers have this version of simledger.",
    )


def _at_most_every(seconds: float, ask: Callable[[], Any]) -> Callable[[], Any]:
    answer, due = None, 0.0

    def latest() -> Any:
        nonlocal answer, due
        if time.monotonic() >= due:
            answer, due = ask(), time.monotonic() + seconds
        return answer

    return latest
