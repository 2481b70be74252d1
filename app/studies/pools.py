"""Where cells run on this machine: in worker processes, or else on threads."""

import _thread
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, Self

from simledger.engine.access import Meter
from simledger.studies.orders import Order, Outcome, Report, perform

MAX_WORKERS = 512
_LEAVING_S = 5
INTERRUPTED = Outcome("stopped", "It was interrupted.")


class Pool:
    """Runs each order on a thread of this process. Other pools wait there for their workers."""

    is_remote = False

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._threads = ThreadPoolExecutor(workers, "simledger-cell")
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._threads.shutdown(cancel_futures=True)

    def size(self) -> int:
        """How many cells can run at once just now."""
        return self._workers

    def submit(self, order: Order, report: Report = lambda _: None) -> Future[Outcome]:
        return self._threads.submit(self._perform, order, report)

    def stop(self) -> None:
        """Interrupt the running cells. Each still gives its outcome."""
        self._stopping.set()

    def kill(self) -> None:
        """End the workers at once, where that can be done."""

    def _perform(self, order: Order, report: Report) -> Outcome:
        return perform(order, interrupting(self._stopping.is_set, report))


def interrupting(is_due: Callable[[], bool], report: Report = lambda _: None) -> Report:
    """No signal reaches a thread, but a run calls this ten times a second."""

    def check(meter: Meter) -> None:
        if is_due():
            raise KeyboardInterrupt
        report(meter)

    return check


class Processes(Pool):
    """Each thread keeps a fresh interpreter, and talks to it in pickles.

    The standard pool would run the user's script again in every worker, lose all its cells when
    one worker dies, and leave workers spending after the sweep is killed.
    """

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._processes: dict[int, Any] = {}  # by thread
        self._lock = threading.Lock()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for process in self._processes.values():
            _dismiss(process)

    def stop(self) -> None:
        with self._lock:
            super().stop()
            for process in self._processes.values():
                with suppress(OSError):
                    process.stdin.close()

    def kill(self) -> None:
        with self._lock:
            for process in self._processes.values():
                process.kill()

    def _perform(self, order: Order, report: Report) -> Outcome:
        thread = threading.get_ident()
        with self._lock:
            if self._stopping.is_set():
                return INTERRUPTED
            process = self._processes[thread] = self._processes.get(thread) or _spawn()
        with suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            _send(order, process.stdin)
            while isinstance(message := pickle.load(process.stdout), Meter):
                report(message)
            outcome: Outcome = message
            return outcome
        with self._lock:
            del self._processes[thread]
        code = _dismiss(process)
        died = Outcome("lost", f"Its worker process died, with exit code {code}.")
        return INTERRUPTED if self._stopping.is_set() else died


def serve() -> None:
    """A worker's whole life. The end of its input is its Ctrl-C, so it never outlasts its sweep."""
    inbox, outbox = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # a scenario may print
    signal.signal(signal.SIGINT, signal.default_int_handler)
    orders: SimpleQueue[Order | None] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                orders.put(pickle.load(inbox))
        _thread.interrupt_main()
        orders.put(None)

    def tell(message: Meter | Outcome) -> None:
        with suppress(OSError):
            _send(message, outbox)

    with suppress(KeyboardInterrupt):
        threading.Thread(target=listen, daemon=True).start()
        while order := orders.get():
            tell(perform(order, tell))


def _spawn() -> Any:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,  # or Ctrl-C would come twice: from the terminal and from the sweep
    )


def _dismiss(process: Any) -> int:
    for pipe in process.stdin, process.stdout:
        with suppress(OSError):
            pipe.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_LEAVING_S)
    process.kill()  # a tool that hangs would keep it
    code: int = process.wait()
    return code


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
