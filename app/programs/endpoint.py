"""The loopback server that a recorded program takes for its provider.

It only reads requests and writes replies. What is answered, and when, is decided on another thread.
"""

import asyncio
import re
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web

from simledger.engine.diagnostics import Diagnostics
from simledger.engine.gateway import CODECS, EVENT_STREAM, blocks_of, events_in
from simledger.engine.keys import without_credentials
from simledger.engine.threads import EventLoopThread
from simledger.events.chain import MAX_LINE_BYTES
from simledger.events.core import Exchange
from simledger.events.encoding import digest_of, encode_sorted, parsed
from simledger.events.event import TAG
from simledger.programs.expected import RESERVED_TAGS, key_of_event

# Every other header is passed on. These are about the connection to us, or are for us.
_OWN_HEADERS = re.compile(
    r"host|connection|keep-alive|te|upgrade|expect|.*-encoding|content-.*"
    r"|proxy-.*|x-simledger-.*|authorization|x-api-key"
)
_BACKLOG = 4096
_TURNS_TO_ANSWER = 16  # of the event loop, ample to accept, read and answer


class Emitted(msgspec.Struct, frozen=True):
    tag: str
    shape: dict[str, Any]
    data: msgspec.Raw
    actor: str | None

    @property
    def key(self) -> str:
        return key_of_event(self.tag, self.actor, bytes(self.data))


class Reported(msgspec.Struct):
    values: dict[str, Any]


class Asleep(msgspec.Struct):
    seconds: float


class Incoming:
    """A request that waits for its reply. Its methods may be called on any thread."""

    def __init__(self, request: web.BaseRequest, api: str, content: bytes, token: str, format: int):
        self.api, self.content = api, content
        body, self.credentials = _checked(parsed(content.decode())), list[str]()
        if format >= 3:
            body, self.credentials = without_credentials(body)
        self.messages, self.params = CODECS[api].messages_in(body)
        self.identity = api.encode() + encode_sorted(body)
        self.key = digest_of(self.identity).hex()
        self.task = request.headers.get("x-simledger-task", "")[:40]
        self.actor = unquote(request.headers.get("x-simledger-actor", "")) or None
        self.headers = {
            name.lower(): value
            for name, value in request.headers.items()
            if not _OWN_HEADERS.fullmatch(name.lower()) and token not in value
        }
        self.has_begun = False
        self.is_written = threading.Event()
        self._request, self._loop = request, asyncio.get_running_loop()
        self._parts: asyncio.Queue[str | Exchange] = asyncio.Queue()
        self._blocks_sent = 0

    @property
    def blocks_its_task(self) -> bool:
        return not self.has_begun and not self.is_abandoned

    @property
    def is_abandoned(self) -> bool:
        """Whether the program has hung up."""
        return self._request.transport is None or self._request.transport.is_closing()

    def hang_up(self) -> None:
        if transport := self._request.transport:
            self._loop.call_soon_threadsafe(transport.abort)

    def send(self, block: str) -> None:
        """The next event of a stream."""
        self.has_begun, self._blocks_sent = True, self._blocks_sent + 1
        self._loop.call_soon_threadsafe(self._parts.put_nowait, block)

    def begin(self, recorded: Exchange) -> None:
        """Send a recorded stream up to its end, which must wait for its turn."""
        if recorded.content_type == EVENT_STREAM and not self.has_begun:
            for block in blocks_of(recorded.body):
                if CODECS[recorded.api].is_end(block):
                    break
                self.send(block)

    def finish(self, exchange: Exchange) -> None:
        if self.has_begun or exchange.hides_usage:
            blocks = blocks_of(exchange.body)[self._blocks_sent :]
            if exchange.hides_usage:  # a budget asked for it, and the program did not
                blocks = [b for b in blocks if all(event.get("choices") for event in events_in(b))]
            exchange = msgspec.structs.replace(exchange, body="".join(blocks))
        self._loop.call_soon_threadsafe(self._parts.put_nowait, exchange)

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
            response = web.StreamResponse(headers=_headers(EVENT_STREAM))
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


Notice = Incoming | Emitted | Reported | Asleep


class Loopback:
    def __init__(self, deliver: Callable[[Notice], None], diagnostics: Diagnostics, format: int):
        self.token = f"simledger-{secrets.token_hex(16)}"
        self._deliver, self._format = deliver, format
        self._has_answered = False
        self._processes: Counter[str] = Counter()
        self._warn = (
            diagnostics.warn_once
        )  # since the program may swallow the error that it is sent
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
            self._warn("key", "", "The program sent another key. Have it read OPENAI_API_KEY.")
            return _error(401, "This endpoint takes only the key that simledger gave the program.")
        try:
            content = await request.clone(client_max_size=MAX_LINE_BYTES // 2).read()
        except ConnectionError:
            return web.Response()
        path = request.path.strip("/").removeprefix("v1/")
        try:
            if path in CODECS and request.method == "POST":
                incoming = Incoming(request, path, content, self.token, self._format)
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
            self._deliver(Reported(msgspec.json.decode(content, type=dict[str, Any])))
        elif path == "simledger/sleep":
            self._deliver(Asleep(float(content)))
        elif path == "simledger/event":
            event = msgspec.json.decode(content, type=Emitted)
            if not TAG.fullmatch(event.tag) or event.tag in RESERVED_TAGS or b"\n" in content:
                raise ValueError(f"{event.tag!r} cannot be the tag of a program's event")
            self._deliver(event)
        else:
            self._warn("path", path, f"{request.path} cannot be recorded, so it got a 404.")
            return _error(404, f"simledger records only POST to {', '.join(CODECS)}.")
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
