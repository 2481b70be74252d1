"""What holds while a scenario's own code runs, so that a slip shows at once and not at replay.

Global randomness comes from the run's seed. The network and asyncio's event loop are out of reach.
Effects and model functions run outside all of this.
"""

import socket
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NoReturn

from simledger.engine import global_random
from simledger.engine.global_random import Streams

FOREIGN_AWAIT = (
    "A scenario may await only its run's methods, or it could not be replayed. Use run.gather in "
    "place of asyncio.gather, and put outside work, time-outs and locks in a function for "
    "`await run.effect(function)`."
)

_on_network: ContextVar[Callable[[], NoReturn] | None] = ContextVar("on_network", default=None)


class ForeignAwait(BaseException):
    """It is no `Exception`, so a scenario cannot take it for a failed call and go on."""


class Isolation:
    def __init__(
        self,
        streams: Streams | None,
        namespace: dict[str, Any],
        on_network: Callable[[], NoReturn],
    ) -> None:
        """`namespace` is the scenario's globals. With no `streams`, randomness is left alone."""
        import asyncio

        self.foreign_await: ForeignAwait | None = None
        self._streams, self._on_network = streams, on_network
        self._get_loop, self._set_loop = asyncio._get_running_loop, asyncio._set_running_loop
        self._no_loop: Any = _NoLoop(self)
        global_random.install([namespace])
        _guard_sockets()

    def __enter__(self) -> None:
        self._before = (
            self._get_loop(),
            global_random.current.set(self._streams),
            _on_network.set(self._on_network),
        )
        self._set_loop(self._no_loop)

    def __exit__(self, *_: object) -> None:
        loop, streams, network = self._before
        self._set_loop(loop)
        global_random.current.reset(streams)
        _on_network.reset(network)


class _NoLoop:
    """Stands where asyncio looks for its running loop, and refuses whatever would wait on it."""

    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._isolation.foreign_await = ForeignAwait()
        raise self._isolation.foreign_await


@cache
def _guard_sockets() -> None:
    """Sending is guarded as well as connecting, since an SDK may hold an open connection."""
    import ssl

    def guard(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            refuse = _on_network.get()
            if refuse and (owner is socket or arguments[0].family in internet):
                refuse()
            return original(*arguments, **keywords)

        setattr(owner, name, guarded)

    internet = (socket.AF_INET, socket.AF_INET6)
    guard(socket, "getaddrinfo")
    guard(ssl.SSLSocket, "send")
    for method in ("connect", "connect_ex", "send", "sendall"):
        guard(socket.socket, method)
