"""The loopback server that a recorded program takes for its provider.

It only reads requests and writes replies. What is answered, and when, is decided on another thread.
"""

import asyncio
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web

from simledger.engine.gateway import apis
from simledger.engine.gateway.dispatcher import EventLoopThread
from simledger.engine.gateway.failures import Warnings
from simledger.engine.gateway.transport import parsed
from simledger.events.chain import MAX_LINE_BYTES
from simledger.events.core import Exchange
from simledger.events.event import TAG
from simledger.programs.expected import RESERVED_TAGS

_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta", "x-title", "http-referer")
_BACKLOG = 4096
_TURNS_TO_ANSWER = 16  # of the event loop, ample to accept, read and answer


class Emitted(msgspec.Struct, frozen=True):
    tag: str
    shape: dict[str, Any]
    data: msgspec.Raw
    actor: str | None


@dataclass
class Results:
    values: dict[str, Any]


class Incoming:
    """A request that waits for its reply. Its methods may be called on any thread."""

    def __init__(self, request: web.BaseRequest, api: str, content: bytes, body: dict[str, Any]):
        self.api, self.content = api, content
        self.messages, self.params = apis.messages_in(api, body)
        self.body = body
        self.task = request.headers.get("x-simledger-task", "")[:40]
        self.actor = unquote(request.headers.get("x-simledger-actor", "")) or None
        self.headers = {n: request.headers[n] for n in _PASSED_HEADERS if n in request.headers}
        self.has_begun = False
        self.is_written = threading.Event()
        self._request, self._loop = request, asyncio.get_running_loop()
        self._parts: asyncio.Queue[str | Exchange] = asyncio.Queue()
        self._sent = 0

    @property
    def is_abandoned(self) -> bool:
        """Whether the program has hung up."""
        return self._request.transport is None or self._request.transport.is_closing()

    def hang_up(self) -> None:
        if transport := self._request.transport:
            self._loop.call_soon_threadsafe(transport.abort)

    def send(self, text: str) -> None:
        """The next part of a stream."""
        self.has_begun, self._sent = True, self._sent + len(text)
        self._loop.call_soon_threadsafe(self._parts.put_nowait, text)

    def finish(self, exchange: Exchange) -> None:
        rest = exchange.body[self._sent :]
        if exchange.hides_usage:  # a budget asked for it, and the program did not
            blocks = apis.END_OF_EVENT.split(rest)
            kept = (b for b in blocks if all(event.get("choices") for event in apis.events_in(b)))
            rest = "\n\n".join(kept)
        last = msgspec.structs.replace(exchange, body=rest)
        self._loop.call_soon_threadsafe(self._parts.put_nowait, last)

    async def respond(self) -> web.StreamResponse:
        response: web.StreamResponse
        try:
            part = await self._parts.get()
            if isinstance(part, Exchange):
                headers = _headers(part.content_type)
                response = web.Response(
                    status=part.status, body=part.body.encode(), headers=headers
                )
                await response.prepare(self._request)
                await response.write_eof()
                return response
            response = web.StreamResponse(headers=_headers(apis.EVENT_STREAM))
            await response.prepare(self._request)
            while isinstance(part, str):
                await response.write(part.encode())
                part = await self._parts.get()
            await response.write_eof(part.body.encode())
            return response
        except ConnectionError:
            return web.Response()
        finally:
            self.is_written.set()


class Endpoint:
    def __init__(self, deliver: Callable[[Incoming | Emitted | Results], None]) -> None:
        self.token = f"simledger-{secrets.token_hex(16)}"
        self._deliver = deliver
        self._has_answered = False
        self._processes: Counter[str] = Counter()
        self._warnings = Warnings()  # since the program may swallow the error that it is sent
        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.port: int = listener.getsockname()[1]
        self._thread = EventLoopThread()
        self._thread.run(self._listen(listener))

    def close(self) -> None:
        self._thread.run(self._runner.cleanup())
        self._thread.close()

    def drain(self) -> None:
        """Let it read whatever the program has already sent."""

        async def turn() -> None:
            await asyncio.sleep(0.01)

        self._thread.run(turn())

    def has_woken_the_program(self) -> bool:
        """Whether it has answered an event, a result or the like since this was last asked.

        A program that waits for such an answer looks idle, so any that is due goes out first.
        """

        async def answer_what_is_due() -> bool:
            for _ in range(_TURNS_TO_ANSWER):
                await asyncio.sleep(0)
            has_answered, self._has_answered = self._has_answered, False
            return has_answered

        return self._thread.run(answer_what_is_due())

    async def _listen(self, listener: socket.socket) -> None:
        server = web.Server(self._handle, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.001)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=_BACKLOG).start()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        given = request.headers.get("x-api-key") or request.headers.get("authorization", "")
        token = given.removeprefix("Bearer ").encode(errors="replace")
        if not secrets.compare_digest(token, self.token.encode()):
            self._warnings.once("key", "The program sent another key. Have it read OPENAI_API_KEY.")
            return _error(401, "This endpoint takes only the key that simledger gave the program.")
        try:
            content = await request.clone(client_max_size=MAX_LINE_BYTES // 2).read()
        except ConnectionError:
            return web.Response()
        path = request.path.strip("/").removeprefix("v1/")
        try:
            if path in apis.APIS and request.method == "POST":
                incoming = Incoming(request, path, content, _checked(parsed(content.decode())))
                self._deliver(incoming)
                return await incoming.respond()
            self._has_answered = True
            return self._own(path, content, request)
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            return _error(400, f"simledger cannot record this request: {error}.")

    def _own(self, path: str, content: bytes, request: web.BaseRequest) -> web.Response:
        if path == "simledger/process":
            self._processes[name := request.headers.get("x-simledger-task", "")] += 1
            return web.Response(text=str(self._processes[name]))
        if path == "simledger/result":
            self._deliver(Results(msgspec.json.decode(content, type=dict[str, Any])))
        elif path == "simledger/event":
            event = msgspec.json.decode(content, type=Emitted)
            if not TAG.fullmatch(event.tag) or event.tag in RESERVED_TAGS or b"\n" in content:
                raise ValueError(f"{event.tag!r} cannot be the tag of a program's event")
            self._deliver(event)
        else:
            self._warnings.once(path, f"{request.path} cannot be recorded, so it got a 404.")
            return _error(404, f"simledger records only POST to {', '.join(apis.APIS)}.")
        return web.Response()


def _checked(body: Any) -> dict[str, Any]:
    if (
        not isinstance(body, dict)
        or not isinstance(body.get("model"), str)
        or not body["model"].strip()
    ):
        raise ValueError("its body must be a JSON object that names a model")
    if body.get("background"):
        raise ValueError("a background response has no reply to record")
    return body


def _headers(content_type: str) -> dict[str, str]:
    """Some clients read text as Latin-1 unless they are told otherwise."""
    return {"Content-Type": content_type + "; charset=utf-8" * content_type.startswith("text/")}


def _error(status: int, message: str) -> web.Response:
    error = {"type": "invalid_request_error", "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)
