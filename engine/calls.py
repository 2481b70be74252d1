"""Turns a scenario's calls into questions, and their answers into events."""

from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any, get_type_hints

import msgspec

from simledger.engine.ledger import Ledger
from simledger.engine.prompts import Prompt, Prompts, digest_of
from simledger.engine.questions import EffectToRun, Request, TextToEmbed
from simledger.engine.replies import (
    EffectFailed,
    Embedding,
    Reply,
    Result,
    UnusableReply,
    read_reply,
)
from simledger.engine.scheduler import Scheduler, Task
from simledger.events.core import EffectRan, LlmCalled, TextEmbedded
from simledger.events.encoding import encode, encode_sorted, plain, read_custom

if TYPE_CHECKING:
    from pydantic import BaseModel

MAX_LOGGED_ARGUMENT_BYTES = 2000
_NOT_PARAMS = {
    "model": "Choose among the run's models with role=.",
    "messages": "Pass the messages as the first argument.",
    "stream": "A reply is logged whole.",
    "n": "Ask again for another sample.",
    "api_key": "A parameter is logged. Name the key's variable with --api-key-env.",
    "extra_headers": "A parameter is logged, and a header may hold a key.",
}


class Chat(msgspec.Struct, frozen=True):
    """The arguments of `Run.chat`."""

    prompt: Prompt
    role: str
    schema: "type[BaseModel] | None"
    parse: Callable[[Any], Any] | None
    params: dict[str, Any]
    attempts: int
    partial: bool
    share: bool


class Calls:
    def __init__(self, seed: int, ledger: Ledger, scheduler: Scheduler) -> None:
        self._seed = seed
        self._ledger = ledger
        self._scheduler = scheduler
        self._prompts = Prompts(ledger)
        self._samples: dict[bytes, int] = {}
        self._shared: dict[Hashable, Task[Any]] = {}

    def chat(self, chat: Chat, actor: str | None, causes: tuple[int, ...]) -> Awaitable[Reply[Any]]:
        params = _checked(chat.params) if chat.params else {}
        messages, prompt, identity = self._prompts.add(chat.prompt)
        schema_seq, schema, schema_text = (
            self._prompts.add_schema(chat.schema) if chat.schema else (None, None, b"")
        )
        key = digest_of(b"chat" + encode_sorted((chat.role, params)) + schema_text + identity)

        async def until_usable() -> Reply[Any]:
            cited = tuple(sorted({*causes, prompt})) if causes else (prompt,)
            name, role, attempt = key.hex(), chat.role, 0
            while True:
                sample, attempt = self._next_sample(key), attempt + 1
                request = Request(name, sample, messages, role, schema, params, self._seed)
                got: LlmCalled = await self._scheduler.ask(request)
                outcome = got.outcome
                try:
                    outcome, value, usable = read_reply(got, chat.schema, chat.parse, chat.partial)
                finally:  # a bug in `parse` must not lose a reply that was paid for
                    call = LlmCalled(
                        name,
                        sample,
                        got.model,
                        got.text,
                        outcome,
                        prompt,
                        role,
                        schema_seq,
                        params,
                        got.tool_calls,
                        got.input_tokens,
                        got.output_tokens,
                    )
                    seq = self._ledger.write(call, actor, cited).seq
                reply = Reply(seq, value, got.text, outcome, got.tool_calls)
                if usable:
                    return reply
                if outcome == "rejected" or attempt >= chat.attempts:
                    raise UnusableReply(reply, attempt)
                cited = (*cited, seq)

        if not chat.share:
            return until_usable()
        # Sharers get one value, so they must read it one way.
        reading = (key, chat.schema, getattr(chat.parse, "__code__", chat.parse), chat.partial)
        return self._once(reading, until_usable)

    async def embed(self, text: str, actor: str | None, causes: tuple[int, ...]) -> Embedding:
        if not text.strip():
            raise ValueError("run.embed needs some text, and this is blank.")
        key = digest_of(b"embed" + text.encode())

        async def embed_once() -> tuple[int, TextEmbedded]:
            answer = await self._scheduler.ask(TextToEmbed(key.hex(), 0, text))
            event = msgspec.structs.replace(answer, request=key.hex(), sample=0, text=text)
            return self._ledger.write(event, actor, causes).seq, event

        seq, embedded = await self._once(key, embed_once)
        return Embedding(seq, embedded.vector)

    async def effect(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        actor: str | None,
        causes: tuple[int, ...],
        share: bool,
    ) -> Result[Any]:
        name = getattr(function, "__qualname__", f"{type(function).__name__}.__call__")
        logged = encode(plain(arguments))
        key = digest_of(b"effect" + name.encode() + logged)
        shown = msgspec.json.decode(logged) if len(logged) <= MAX_LOGGED_ARGUMENT_BYTES else None
        returns = _return_type(function)

        async def run_once() -> Result[Any]:
            sample = self._next_sample(key)
            question = EffectToRun(key.hex(), sample, name, function, arguments)
            answer: EffectRan = await self._scheduler.ask(question)
            event = EffectRan(key.hex(), sample, name, shown, answer.value, answer.error)
            seq = self._ledger.write(event, actor, causes).seq
            if answer.error is not None:
                raise EffectFailed(f"{name} raised {answer.error}", seq)
            value = msgspec.json.decode(encode(answer.value), type=returns, dec_hook=read_custom)
            if isinstance(answer.value, str):
                self._prompts.note_image(answer.value, seq)
            return Result(seq, value)

        result: Result[Any] = await (self._once(key, run_once) if share else run_once())
        return result

    def _next_sample(self, key: bytes) -> int:
        sample = self._samples.get(key, 0)
        self._samples[key] = sample + 1
        return sample

    def _once(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, Any]]) -> Task[Any]:
        if key not in self._shared:
            [self._shared[key]] = self._scheduler.spawn(start())
        return self._shared[key]


def _checked(params: dict[str, Any]) -> dict[str, Any]:
    for name in params.keys() & _NOT_PARAMS.keys():
        raise TypeError(f"run.chat takes no {name}=. {_NOT_PARAMS[name]}")
    copy: dict[str, Any] = plain(params)
    return copy


def _return_type(function: Callable[..., Any]) -> Any:
    try:
        return get_type_hints(function).get("return", Any)
    except (NameError, TypeError):  # a local type, or a callable with no annotations
        return Any
