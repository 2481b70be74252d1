"""Turns a scenario's calls into questions, and their answers into events."""

from collections.abc import Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any, get_type_hints

import msgspec

from simledger.engine.ledger import Ledger
from simledger.engine.prompts import Prompts, digest_of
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
    messages: list[dict[str, Any]]
    role: str
    schema: "type[BaseModel] | None"
    parse: Callable[[Any], Any] | None
    params: dict[str, Any]
    attempts: int
    partial: bool

    def __post_init__(self) -> None:
        for message in self.messages:
            if type(message) is not dict or type(message.get("role")) is not str:
                raise TypeError('A message is a dict like {"role": "user", "content": "Hello"}.')
        for name in self.params:
            if name in _NOT_PARAMS:
                raise TypeError(f"run.chat takes no {name}=. {_NOT_PARAMS[name]}")


class Calls:
    def __init__(self, seed: int, ledger: Ledger, scheduler: Scheduler) -> None:
        self._seed = seed
        self._ledger = ledger
        self._scheduler = scheduler
        self._prompts = Prompts(ledger)
        self._samples: dict[bytes, int] = {}
        self._shared: dict[Hashable, Task[Any]] = {}

    async def chat(
        self, chat: Chat, actor: str | None, causes: tuple[int, ...], share: bool
    ) -> Reply[Any]:
        prompt, identity = self._prompts.add(chat.messages)
        schema_seq, schema, schema_text = (
            self._prompts.add_schema(chat.schema) if chat.schema else (None, None, b"")
        )
        key = digest_of(b"chat" + encode_sorted((chat.role, chat.params)) + schema_text + identity)

        async def until_usable() -> Reply[Any]:
            cited, attempt = tuple(sorted({*causes, prompt})), 0
            while True:
                name, sample, attempt = key.hex(), self._next_sample(key), attempt + 1
                answer: LlmCalled = await self._scheduler.ask(
                    Request(name, sample, chat.messages, chat.role, schema, chat.params, self._seed)
                )
                outcome = answer.outcome
                call = LlmCalled(
                    *(name, sample, answer.model, answer.text, answer.outcome),
                    *(prompt, chat.role, schema_seq, chat.params),
                    *(answer.tool_calls, answer.input_tokens, answer.output_tokens),
                )
                try:
                    outcome, value, usable = read_reply(call, chat.schema, chat.parse, chat.partial)
                finally:  # a bug in `parse` must not lose a reply that was paid for
                    if outcome != call.outcome:
                        call = msgspec.structs.replace(call, outcome=outcome)
                    seq = self._ledger.write(call, actor, cited).seq
                reply = Reply(seq, value, call.text, call.outcome, call.tool_calls)
                if usable:
                    return reply
                if outcome == "rejected" or attempt >= chat.attempts:
                    raise UnusableReply(reply, attempt)
                cited = (*cited, seq)

        # Sharers get one value, so they must read it one way.
        reading = (key, chat.schema, getattr(chat.parse, "__code__", chat.parse), chat.partial)
        reply: Reply[Any] = await (self._once(reading, until_usable) if share else until_usable())
        return reply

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


def _return_type(function: Callable[..., Any]) -> Any:
    try:
        return get_type_hints(function).get("return", Any)
    except (NameError, TypeError):  # a local type, or a callable with no annotations
        return Any
