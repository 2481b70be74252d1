"""Turns a scenario's calls into requests, and their responses into events."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence, Set
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, get_type_hints

import msgspec
from msgspec.structs import replace

from simledger.engine.gateway.requests import (
    DEFAULT_ROLE,
    EffectRequest,
    EffectResponse,
    EmbeddingRequest,
    EmbeddingResponse,
    Request,
    Response,
    checked_params,
)
from simledger.engine.gateway.routing import Router
from simledger.engine.prompts import Prompts, digest_of
from simledger.engine.replies import (
    Chat,
    EffectFailed,
    Embedding,
    Reply,
    Result,
    UnusableReply,
    read_reply,
)
from simledger.engine.scheduler import Promise, Scheduler, Task
from simledger.events.core import EffectRan, LlmCalled, Outcome, RunStarted, TextEmbedded
from simledger.events.encoding import encode, encode_sorted, plain, read_custom
from simledger.events.errors import Stopped, unknown
from simledger.events.writer import LogWriter

MAX_LOGGED_ARGUMENT_BYTES = 2000
UNUSABLE_WINDOW = 20
_CHANGED_PARTIAL = (
    "An effect is a functools.partial, and a value that it binds changed during the call, so the "
    "run could not be replayed. Keep an effect's state in an object and pass its method, with "
    "rerun=True. Pass its inputs as arguments of run.effect."
)


class Effect(NamedTuple):
    """The arguments of `Run.effect`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    share: bool
    rerun: bool | None
    version: int | str | None


class MostlyUnusable(Stopped):
    """`first_rejection` is the seq of the first rejected call among those that caused the stop."""

    first_rejection: int | None = None


class UnusableMonitor:
    """Stops a run whose served model mostly fails, since its results would measure that."""

    def __init__(self, router: Router, served: Set[str], writer: LogWriter) -> None:
        self._router, self._served, self._writer = router, served, writer
        self._latest: defaultdict[str, deque[tuple[int, Outcome] | None]] = defaultdict(
            lambda: deque(maxlen=UNUSABLE_WINDOW)
        )

    @classmethod
    def of(cls, router: Router, writer: LogWriter) -> "UnusableMonitor | None":
        is_needed = router.served and not router.options.allow_unusable
        return cls(router, router.served.keys(), writer) if is_needed else None

    def note(self, role: str, fault: Outcome | None, text: str) -> None:
        """Count a chat's outcome. Called before its last reply is logged."""
        if self._router.role_serving(role) not in self._served:
            return
        self._latest[role].append(fault and (self._writer.length, fault))
        faults = [each for each in self._latest[role] if each] if fault else []
        if len(faults) <= UNUSABLE_WINDOW // 2 or self._writer.upcoming is not None:
            return
        kinds = " or ".join(sorted({outcome for _, outcome in faults}))
        rejection = next((seq for seq, kind in faults if kind == "rejected"), None)
        # Other outcomes are replies, which a resume or a fork would reuse.
        fix = "Fix the server and start a new run" if rejection is None else "Fix the server"
        stop = MostlyUnusable(
            f"{len(faults)} of the last {len(self._latest[role])} chats of the role {role!r} with "
            f"{self._router.model(role).name} ended with no usable reply ({kinds}). The last: "
            f"{text[:200]!r}\n{fix}, or fork with a higher output cap, another prompt or "
            "another model. If such replies are what you study, add --allow-unusable."
        )
        stop.first_rejection = rejection
        self._writer.halt(stop)


class Calls:
    def __init__(
        self,
        started: RunStarted,
        roles: Sequence[str],
        writer: LogWriter,
        scheduler: Scheduler,
        monitor: UnusableMonitor | None,
    ) -> None:
        # A what-if's sample sends requests only after its last reseed, so they use that seed.
        self._seed = started.reseeds[-1][1] if started.reseeds else started.seed
        self._is_format_1 = started.format == 1
        self._format_1_until = 2**63 if self._is_format_1 else started.format_1_until
        self._roles = {DEFAULT_ROLE, *roles} if roles and not self._is_format_1 else None
        self._writer, self._scheduler, self._monitor = writer, scheduler, monitor
        self._prompts = Prompts(writer, with_deltas=not self._is_format_1)
        self._samples: dict[str, int] = {}
        self._shared: dict[Hashable, Task[Any]] = {}

    def chat(self, chat: Chat, actor: str | None, causes: tuple[int, ...]) -> Awaitable[Reply[Any]]:
        if self._writer.halted_by:
            return _never()
        if self._roles and chat.role not in self._roles:
            raise ValueError(f"{unknown('role', chat.role, self._roles)} See @scenario(roles=).")
        params = checked_params(chat.params) if chat.params else {}
        messages, prompt, identity = self._prompts.add(chat.prompt, actor)
        schema_seq, schema, schema_text = (
            self._prompts.add_schema(chat.schema) if chat.schema else (None, None, b"")
        )
        asked = encode_sorted((chat.role, params))
        self._writer.refuse_secrets(asked, "A call's parameter")
        key = digest_of(b"chat" + asked + schema_text + identity)
        request = Request(key.hex(), 0, messages, chat.role, schema, params, self._seed)
        if not chat.share:
            return self._until_usable(chat, request, prompt, schema_seq, actor, causes, None)
        ask = partial(self._until_usable, chat, request, prompt, schema_seq, actor, causes)
        return self._share(chat, request.key, ask)

    async def _until_usable(
        self,
        chat: Chat,
        request: Request,
        prompt: int,
        schema: int | None,
        actor: str | None,
        causes: tuple[int, ...],
        logged: list[Reply[Any]] | None,
    ) -> Reply[Any]:
        """Each attempt is also added to `logged`, even one whose `parse` raised."""
        cited, attempt = tuple(sorted({*causes, prompt})) if causes else (prompt,), 0
        while True:
            if sample := self._next_sample(request.key):
                request = replace(request, sample=sample)
            response: Response = await self._scheduler.ask(request)
            if self._is_format_1:
                response = _as_format_1(response, request)
            outcome, value, attempt = response.outcome, None, attempt + 1
            try:
                reading = read_reply(response, chat, self._writer.length <= self._format_1_until)
                outcome, value, is_usable = reading
                is_last = is_usable or outcome == "rejected" or attempt >= chat.attempts
                if self._monitor and is_last:
                    self._monitor.note(chat.role, None if is_usable else outcome, response.text)
            finally:  # a bug in `parse` must not lose a reply that was paid for
                call = call_event(request, response, outcome, prompt, schema)
                reply = Reply.of(self._writer.write(call, actor, cited), value, call)
                if logged is not None:
                    logged.append(reply)
            if is_usable:
                return reply
            if is_last:
                raise UnusableReply(reply, attempt)
            cited = (*cited, reply.seq)
            if outcome == "invalid":
                request = replace(request, after_invalid=True)

    async def _share(
        self, chat: Chat, key: str, until_usable: Callable[..., Awaitable[Reply[Any]]]
    ) -> Reply[Any]:
        """The first caller asks. All get the same text, and each parses it for itself."""

        async def ask() -> tuple[Chat, Reply[Any], Exception | None]:
            logged: list[Reply[Any]] = []
            try:
                return chat, await until_usable(logged), None
            except Exception as error:
                if not logged or logged[-1].seq <= self._format_1_until:
                    raise
                return chat, logged[-1], error

        asker, reply, error = await self._once((key, chat.partial), ask)
        if error and asker is chat:
            raise error
        outcome, value, is_usable = read_reply(reply, chat, reply.seq <= self._format_1_until)
        if not is_usable:
            raise UnusableReply(replace(reply, outcome=outcome), 1)
        own: Reply[Any] = replace(reply, value=value, outcome=outcome)
        return own

    async def embed(self, text: str, actor: str | None, causes: tuple[int, ...]) -> Embedding:
        if self._writer.halted_by:
            await _never()
        if not text.strip():
            raise ValueError("run.embed needs some text, and this is blank.")
        self._writer.refuse_secrets(text.encode(), "A text to embed")
        key = digest_of(b"embed" + text.encode()).hex()

        async def embed_once() -> tuple[int, TextEmbedded]:
            got: EmbeddingResponse = await self._scheduler.ask(EmbeddingRequest(key, 0, text))
            event = TextEmbedded(key, 0, got.model, text, got.packed, got.input_tokens)
            return self._writer.write(event, actor, causes), event

        seq, embedded = await self._once(key, embed_once)
        return Embedding(seq, embedded.vector)

    async def effect(
        self, effect: Effect, actor: str | None, causes: tuple[int, ...]
    ) -> Result[Any]:
        if self._writer.halted_by:
            await _never()
        function, version = effect.function, effect.version
        arguments = deepcopy(effect.arguments)  # it runs later, on another thread
        name = getattr(function, "__qualname__", f"{type(function).__name__}.__call__")
        logged = encode(plain(arguments))
        bound = _bound_by(function) if self._writer.length > self._format_1_until else b""
        self._writer.refuse_secrets(logged + bound, f"An argument of {name}")
        identity = (b"" if version is None else encode(version)) + bound
        key = digest_of(b"effect" + name.encode() + logged + identity).hex()
        shown = msgspec.json.decode(logged) if len(logged) <= MAX_LOGGED_ARGUMENT_BYTES else None
        returns = _return_type(function)

        async def run_once() -> Result[Any]:
            sample = self._next_sample(key)
            request = EffectRequest(key, sample, name, function, arguments, effect.rerun)
            got: EffectResponse = await self._scheduler.ask(request)
            if bound and bound != _bound_by(function):
                self._writer.halt(Stopped(_CHANGED_PARTIAL))
            event = EffectRan(key, sample, name, shown, got.value, got.error, version)
            seq = self._writer.write(event, actor, causes)
            if got.error is not None:
                raise EffectFailed(f"{name} raised {got.error}", seq)
            value = msgspec.json.decode(encode(got.value), type=returns, dec_hook=read_custom)
            if isinstance(got.value, str):
                self._prompts.note_image(got.value, seq)
            return Result(seq, value)

        running = self._once((key, function), run_once) if effect.share else run_once()
        result: Result[Any] = await running
        return result

    def _next_sample(self, key: str) -> int:
        sample = self._samples.get(key, 0)
        self._samples[key] = sample + 1
        return sample

    def _once(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, Any]]) -> Task[Any]:
        if key not in self._shared:
            [self._shared[key]] = self._scheduler.spawn(start())
        return self._shared[key]


def call_event(
    request: Request, response: Response, outcome: Outcome, prompt: int | None, schema: int | None
) -> LlmCalled:
    return LlmCalled(
        request.key,
        request.sample,
        response.model,
        response.text,
        outcome,
        prompt,
        request.role,
        schema,
        request.params,
        response.tool_calls,
        response.input_tokens,
        response.output_tokens,
        response.reasoning,
        response.reasoning_tokens,
        response.logprobs,
        response.finish_reason,
        response.served_model,
        response.send_back,
        response.extra,
        response.http,
    )


def _as_format_1(response: Response, request: Request) -> Response:
    """What a format 1 log holds of a reply, so that a resumed one ends as an unbroken one would."""
    calls = (
        {"id": f"call_{request.key[:12]}_{request.sample}_{number}", "type": "function"}
        | {"function": call["function"]}
        for number, call in enumerate(response.tool_calls)
        if "function" in call
    )
    return Response(
        response.text,
        tool_calls=tuple(calls),
        input_tokens=response.input_tokens,
        output_tokens=response.output_tokens,
        outcome=response.outcome,
        model=response.model,
    )


def _never() -> Promise[Any]:
    """Parks a branch of a stopped run. Raising would not stop one that catches every error."""
    return Promise()


def _bound_by(function: Callable[..., Any]) -> bytes:
    """All partials have one name, so what they bind must tell them apart."""
    if not isinstance(function, partial):
        return b""
    bound = [getattr(function.func, "__qualname__", "")]
    for name, value in (*enumerate(function.args), *sorted(function.keywords.items())):
        with suppress(TypeError, ValueError):  # such as a client, which is no input
            bound.append(f"{name}={encode(plain(value)).decode()}")
    return encode(bound)


def _return_type(function: Callable[..., Any]) -> Any:
    try:
        return get_type_hints(function).get("return", Any)
    except (NameError, TypeError):  # a local type, or a callable with no annotations
        return Any
