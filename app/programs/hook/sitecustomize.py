"""Python runs this as it starts inside a recorded program. It needs only the standard library.

It gives each thread, task and child process a name and its own random streams, and sends that name
with each request. A name comes from the parent's and from what the task runs, never from timing.
"""

from __future__ import annotations

import contextvars
import functools
import importlib.machinery
import importlib.util
import itertools
import os
import re
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any
from urllib.parse import quote

_NAME_VARIABLE = "SIMLEDGER_TASK"
_CALLERS = 3  # functions on the stack that tell one place of drawing from another
_HEAD_START_CPU_S, _BUSY_HEAD_START_CPU_S, _HEAD_START_S = 0.05, 0.002, 1.0
_SHORT_SLEEP_S, _ENDLESS_SLEEP_S = 0.5, 3000
_MAX_THREADS = 128
_WORD = re.compile(r"[A-Za-z_][A-Za-z_ ]{0,39}")  # unlike an id, a path or a time


def _load(name: str, path: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class NamedTask:
    def __init__(self, name: str, seed: Callable[[], int]) -> None:
        self.name, self._find_seed = name, seed
        self._seed: int | None = None
        self.streams = _random.Streams(self.seed)
        self._children: Counter[str] = Counter()

    def seed(self) -> int:
        """Found on demand and only once, since the process's own is asked of the endpoint."""
        with _seeding:
            if self._seed is None:
                self._seed = self._find_seed()
            return self._seed

    def child(self, *work: Any) -> NamedTask:
        """Children are numbered by what they run, so a library's tasks cannot rename the user's."""
        kind = "/".join(_words(work, 0))
        self._children[kind] += 1
        place = f"{kind}/{self._children[kind]}"
        name = f"{_random.derive_seed(0, f'{self.name}/{place}') % 2**40:010x}"
        return NamedTask(name, lambda: _random.derive_seed(self.seed(), place))

    def enter(self) -> None:
        _task.set(self)
        _random.current.set(self.streams)

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        before = _task.get(self)
        self.enter()
        try:
            return function(*arguments, **keywords)
        finally:
            before.enter()

    def __reduce__(self) -> Any:
        return _task_elsewhere, (self.name, self.seed())


def _task_elsewhere(name: str, seed: int) -> NamedTask:
    return NamedTask(name, lambda: seed)


def _words(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield from _WORD.findall(value) if _WORD.fullmatch(value) else ()
    elif isinstance(value, (tuple, list)) and depth < 4:
        for item in value[:8]:
            yield from _words(item, depth + 1)
    elif isinstance(value, functools.partial):
        yield from _words((value.func, *value.args), depth + 1)
    elif callable(value) or hasattr(value, "cr_code"):
        yield type(getattr(value, "__self__", None)).__name__
        yield str(getattr(value, "__qualname__", type(value).__name__))


def current() -> NamedTask:
    return _task.get(_process)


def headers() -> dict[str, str]:
    return {"x-simledger-task": current().name, "x-simledger-actor": quote(actor.get() or "")}


def _post(path: str, task: str, body: str = "") -> bytes:
    request = f"POST /simledger/{path} HTTP/1.0\r\nx-api-key: {_TOKEN}\r\nx-simledger-task: {task}"
    with socket.create_connection(("127.0.0.1", _PORT)) as connection:
        connection.sendall(f"{request}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        return connection.makefile("rb").read().rpartition(b"\n")[2]


def _seed_of_process(name: str) -> int:
    """A shell can start many interpreters under one name, so the endpoint numbers them."""
    seed: int = _random.derive_seed(_SEED, f"{name}/{int(_post('process', name))}")
    return seed


class ReportedSleep:
    """A sleeping task looks like a blocked one, so a replay is told how long to wait for it.

    This is no function, so that it stays unbound as a class's attribute, as `time.sleep` does.
    """

    def __init__(self, sleep: Callable[..., Any]) -> None:
        functools.update_wrapper(self, sleep)
        self._sleep = sleep

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        seconds = arguments[0] if arguments else keywords.get("delay")
        is_long = isinstance(seconds, (int, float)) and _SHORT_SLEEP_S < seconds < _ENDLESS_SLEEP_S
        if is_long and not threading.current_thread().daemon:  # a daemon may poll for ever
            _post("sleep", current().name, str(seconds))
        return self._sleep(*arguments, **keywords)

    def __reduce__(self) -> str:
        return "sleep"


def _report_sleep(module: Any) -> None:
    module.sleep = ReportedSleep(module.sleep)


def _replace(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the place of a method, and gets the original first."""

    def install(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            return function(original, *arguments, **keywords)

        setattr(owner, name, replacement)

    return install


def _count_draws_by_caller() -> None:
    """A task may also do work that falls to whichever task needs it first, as in Concordia.

    The generators that such work makes must not shift the seeds of the task's own, even when one
    constructor makes them all.
    """

    @_replace(_random.Streams, "entropy")
    def entropy(original: Any, streams: Any, frame: Any) -> Any:
        names: list[str] = []
        while frame and len(names) < _CALLERS:
            if frame.f_globals.get("__name__") not in ("random", _random.__name__, __name__):
                names.append(frame.f_code.co_name)
            frame = frame.f_back
        streams._counts[place := "/".join(names)] += 1
        return _random.derive_seed(streams._seed(), f"(entropy)/{place}/{streams._counts[place]}")


class HeadStart:
    """Lets a new thread run until it first waits, before the thread that started it goes on.

    Threads then queue for a lock in the order of their starts, however busy the machine is. This
    needs Linux's /proc, and elsewhere does nothing.
    """

    def __init__(self) -> None:
        self._waiting: set[str] = set()  # the threads that are giving one now
        self._times_busy = 0

    def give(self) -> None:
        def others_cpu_s() -> float:
            return time.process_time() - time.thread_time()

        # A program that always computes must not be held up at every start.
        cpu_allowed_s = _HEAD_START_CPU_S if self._times_busy < 8 else _BUSY_HEAD_START_CPU_S
        cpu_limit_s, deadline = others_cpu_s() + cpu_allowed_s, time.monotonic() + _HEAD_START_S
        self._waiting.add(own := str(threading.get_native_id()))
        try:
            # Twice, since one thread can wake another between the readings of the two.
            while self._is_any_running() or self._is_any_running():
                if others_cpu_s() > cpu_limit_s or time.monotonic() > deadline:
                    self._times_busy += 1
                    return
                time.sleep(0.0005)
            self._times_busy = 0
        finally:
            self._waiting.discard(own)

    def _is_any_running(self) -> bool:
        threads: list[str] = []
        with suppress(OSError):
            threads = os.listdir("/proc/self/task")  # noqa: PTH208 (pathlib is slow to import)
        for thread in set(threads) - self._waiting if len(threads) <= _MAX_THREADS else ():
            with suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb", 0) as file:  # noqa: PTH123
                if file.read(512).rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return True
        return False


def _name_threads() -> None:
    head_start = HeadStart()

    @_replace(threading.Thread, "start")
    def start(original: Any, thread: Any) -> None:
        task = current().child(getattr(thread, "_target", None) or type(thread))
        thread.run = functools.partial(_as, actor.get(), task.run, thread.run)
        original(thread)
        head_start.give()


def _as(name: str | None, run: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    token = actor.set(name)
    try:
        return run(*arguments, **keywords)
    finally:
        actor.reset(token)


def _for_a_pool(function: Any, arguments: Any) -> Any:
    """Any worker may take the task, so its name travels with it."""
    task = current().child(function, *arguments)
    if isinstance(function, functools.partial) and _is_context_run(function.func):
        # Each context would bring back the parent's name, so the task goes inside them all.
        # asyncio.to_thread has one such context, and LangGraph two.
        parts: Any = [function.func, *function.args]
        depth = len(list(itertools.takewhile(_is_context_run, parts)))
        return functools.partial(*parts[:depth], task.run, *parts[depth:], **function.keywords)
    return functools.partial(_as, actor.get(), task.run, function)


def _is_context_run(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), contextvars.Context)


def _name_pool_tasks(executor: Any) -> None:
    @_replace(executor, "submit")
    def submit(original: Any, pool: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if _is_context_run(function):
            function, arguments = functools.partial(function, *arguments), ()
        return original(pool, _for_a_pool(function, arguments), *arguments, **keywords)


def _name_asyncio_tasks(module: Any) -> None:
    @_replace(module.BaseEventLoop, "create_task")
    def create_task(original: Any, loop: Any, coroutine: Any, **keywords: Any) -> Any:
        parent, given = current(), keywords.get("context")
        task = parent.child(coroutine)
        task.streams.share_seeded(parent.streams)  # as they would on one thread without us
        if given is None:
            context = contextvars.copy_context()
            context.run(task.enter)
            return context.run(original, loop, coroutine, **keywords)
        if _task not in given or given[_task] is parent:
            try:
                given.run(task.enter)
            except RuntimeError:  # it is the running context, which the caller means to share
                return original(loop, coroutine, **keywords)
        return original(loop, coroutine, **keywords)


def _name_processes() -> None:
    def before_fork() -> None:
        _forking.task = current().child("fork")
        _forking.task.seed()

    def in_child() -> None:
        global _process, _seeding
        _process, _seeding = _forking.task, threading.RLock()
        _process.enter()

    def name_subprocesses(module: Any) -> None:
        @_replace(module.Popen, "__init__")
        def popen(original: Any, *arguments: Any, **keywords: Any) -> None:
            environment = os.environ if keywords.get("env") is None else keywords["env"]
            if _NAME_VARIABLE in environment and len(arguments) < 11:
                name = current().child("subprocess").name
                keywords["env"] = {**environment, _NAME_VARIABLE: name}
            original(*arguments, **keywords)

    def name_multiprocessing(module: Any) -> None:
        @_replace(module.BaseProcess, "start")
        def start(original: Any, process: Any) -> None:
            if getattr(process, "_target", None):
                process._target = _for_a_pool(process._target, process._args)
            original(process)

    def name_pool(module: Any) -> None:
        @_replace(module.Pool, "apply_async")
        def apply_async(original: Any, pool: Any, func: Any, *rest: Any, **keywords: Any) -> Any:
            return original(pool, _for_a_pool(func, ()), *rest, **keywords)

        @_replace(module.Pool, "_guarded_task_generation")
        def tasks(original: Any, *arguments: Any) -> Any:
            parent = current().child("map")  # now, since another thread reads the generator
            return (
                (job, number, functools.partial(parent.child().run, function), *rest)
                for job, number, function, *rest in original(*arguments)
            )

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before_fork, after_in_child=in_child)
    _random.when_imported("subprocess", name_subprocesses)
    _random.when_imported("multiprocessing.process", name_multiprocessing)
    _random.when_imported("multiprocessing.pool", name_pool)


def _label_httpx(module: Any) -> None:
    @_replace(module.Request, "__init__")
    def build(original: Any, request: Any, *arguments: Any, **keywords: Any) -> None:
        original(request, *arguments, **keywords)
        if request.url.port == _PORT:
            request.headers.update(headers())


def _label_http_client(module: Any) -> None:
    @_replace(module.HTTPConnection, "endheaders")
    def end_headers(original: Any, connection: Any, *arguments: Any, **keywords: Any) -> None:
        for name, value in headers().items() if connection.port == _PORT else ():
            connection.putheader(name, value)
        original(connection, *arguments, **keywords)


def _label_aiohttp(module: Any) -> None:
    @_replace(module.ClientSession, "_request")
    def request(original: Any, session: Any, method: str, url: Any, **keywords: Any) -> Any:
        if f"127.0.0.1:{_PORT}/" in str(url):
            keywords["headers"] = {**dict(keywords.get("headers") or {}), **headers()}
        return original(session, method, url, **keywords)


def _seed_numpy(module: Any) -> None:
    """scipy and pandas reach numpy's global generator directly."""
    module.mtrand._rand.seed(_random.derive_seed(_process.seed(), "(numpy's own)") % 2**32)


def _run_the_users_own() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
    others = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.origin:
        _load("sitecustomize", spec.origin)


actor: contextvars.ContextVar[str | None] = contextvars.ContextVar("actor", default=None)

if __name__ == "sitecustomize" and "SIMLEDGER_PORT" in os.environ:
    # Under a name of its own, by which a pickled task finds it and `simledger.actor` does too.
    _load("_simledger_hook", __file__)
    _run_the_users_own()
elif __name__ == "_simledger_hook":
    _PORT, _SEED = int(os.environ["SIMLEDGER_PORT"]), int(os.environ["SIMLEDGER_SEED"])
    _TOKEN = os.environ["SIMLEDGER_TOKEN"]
    _random: Any = _load("_simledger_random", os.environ["SIMLEDGER_RANDOM_FILE"])
    _task: contextvars.ContextVar[NamedTask] = contextvars.ContextVar("task")
    _forking, _seeding = threading.local(), threading.RLock()
    _name = os.environ[_NAME_VARIABLE]
    _process: NamedTask = NamedTask(_name, lambda: _seed_of_process(_name))
    _process.enter()
    _random.wrap()
    _count_draws_by_caller()
    _name_threads()
    _name_processes()
    _random.when_imported(
        "concurrent.futures.thread", lambda m: _name_pool_tasks(m.ThreadPoolExecutor)
    )
    _random.when_imported(
        "concurrent.futures.process", lambda m: _name_pool_tasks(m.ProcessPoolExecutor)
    )
    _random.when_imported("asyncio.base_events", _name_asyncio_tasks)
    _random.when_imported("httpx", _label_httpx)
    _random.when_imported("httpx2", _label_httpx)
    _random.when_imported("http.client", _label_http_client)
    _random.when_imported("aiohttp.client", _label_aiohttp)
    _random.when_imported("numpy.random", _seed_numpy)
    if "SIMLEDGER_REPORTS_SLEEP" in os.environ:
        _report_sleep(time)
        _random.when_imported("asyncio", _report_sleep)
