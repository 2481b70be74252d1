"""Turns a scenario's calls into questions, and their answers into events."""

from collections.abc import Awaitable, Callable, Coroutine, Hashable
from copy import deepcopy
from functools import partial
from typing import Any, get_type_hints

import msgspec
from msgspec.structs import replace

from simledger.engine.ledger import Ledger
from simledger.engine.prompts import Prompts, digest_of
from simledger.engine.questions import OUTPUT_CAPS, EffectToRun, Request, TextToEmbed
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
from simledger.events.core import EffectRan, LlmCalled, TextEmbedded
from simledger.events.encoding import encode, encode_sorted, plain, read_custom

MAX_LOGGED_ARGUMENT_BYTES = 2000
_NOT_PARAMS = {
    "model": "Choose among the run's models with role=.",
    "messages": "Pass the messages as the first argument.",
    "stream": "A reply is logged whole.",
    "n": "Ask again for another sample.",
    "api_key": "A parameter is logged. Name the key's variable with --api-key-env.",
    "extra_headers": "A parameter is logged, and a header may hold a key.",
}


class Calls:
    def __init__(self, seed: int, ledger: Ledger, scheduler: Scheduler) -> None:
        self._seed = seed
        self._ledger = ledger
        self._scheduler = scheduler
        self._prompts = Prompts(ledger)
        self._samples: dict[str, int] = {}
        self._shared: dict[Hashable, Task[Any]] = {}

    def chat(self, chat: Chat, actor: str | None, causes: tuple[int, ...]) -> Awaitable[Reply[Any]]:
        if self._ledger.seal:
            return _never()
        params = _checked(chat.params) if chat.params else {}
        messages, prompt, identity = self._prompts.add(chat.prompt)
        schema_seq, schema, schema_text = (
            self._prompts.add_schema(chat.schema) if chat.schema else (None, None, b"")
        )
        key = digest_of(b"chat" + encode_sorted((chat.role, params)) + schema_text + identity)
        request = Request(key.hex(), 0, messages, chat.role, schema, params, self._seed)
        asking = (chat, request, prompt, schema_seq, actor, causes)
        return self._share(*asking) if chat.share else self._until_usable(*asking)

    async def _until_usable(
        self,
        chat: Chat,
        request: Request,
        prompt: int,
        schema: int | None,
        actor: str | None,
        causes: tuple[int, ...],
    ) -> Reply[Any]:
        cited, attempt = tuple(sorted({*causes, prompt})) if causes else (prompt,), 0
        while True:
            if sample := self._next_sample(request.key):
                request = replace(request, sample=sample)
            got: LlmCalled = await self._scheduler.ask(request)
            outcome, attempt = got.outcome, attempt + 1
            try:
                outcome, value, usable = read_reply(got, chat)
            finally:  # a bug in `parse` must not lose a reply that was paid for
                call = replace(
                    got,
                    request=request.key,
                    sample=sample,
                    outcome=outcome,
                    prompt=prompt,
                    role=chat.role,
                    schema=schema,
                    params=request.params,
                )
                seq = self._ledger.write(call, actor, cited).seq
            reply = Reply(seq, value, got.text, outcome, got.tool_calls)
            if usable:
                return reply
            if outcome == "rejected" or attempt >= chat.attempts:
                raise UnusableReply(reply, attempt)
            cited = (*cited, seq)

    async def _share(self, chat: Chat, request: Request, *rest: Any) -> Reply[Any]:
        """Sharers have one text, and each reads it in its own way."""
        ask = partial(self._until_usable, chat, request, *rest)
        reply: Reply[Any] = await self._once((request.key, chat.partial), ask)
        outcome, value, usable = read_reply(reply, chat)
        if not usable:
            raise UnusableReply(replace(reply, outcome=outcome), 1)
        return replace(reply, value=value)

    async def embed(self, text: str, actor: str | None, causes: tuple[int, ...]) -> Embedding:
        if self._ledger.seal:
            await _never()
        if not text.strip():
            raise ValueError("run.embed needs some text, and this is blank.")
        key = digest_of(b"embed" + text.encode())

        async def embed_once() -> tuple[int, TextEmbedded]:
            answer = await self._scheduler.ask(TextToEmbed(key.hex(), 0, text))
            event = replace(answer, request=key.hex(), sample=0, text=text)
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
        if self._ledger.seal:
            await _never()
        arguments = deepcopy(arguments)  # it runs later, on another thread
        name = getattr(function, "__qualname__", f"{type(function).__name__}.__call__")
        logged = encode(plain(arguments))
        key = digest_of(b"effect" + name.encode() + logged)
        shown = msgspec.json.decode(logged) if len(logged) <= MAX_LOGGED_ARGUMENT_BYTES else None
        returns = _return_type(function)

        async def run_once() -> Result[Any]:
            sample = self._next_sample(key.hex())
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

        result: Result[Any] = await (self._once((key, function), run_once) if share else run_once())
        return result

    def _next_sample(self, key: str) -> int:
        sample = self._samples.get(key, 0)
        self._samples[key] = sample + 1
        return sample

    def _once(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, Any]]) -> Task[Any]:
        if key not in self._shared:
            [self._shared[key]] = self._scheduler.spawn(start())
        return self._shared[key]


def _never() -> Promise[Any]:
    """Where a stopped run's branch waits, even one that catches every error and tries again."""
    return Promise()


def _checked(params: dict[str, Any]) -> dict[str, Any]:
    """A copy to log. A parameter that is None counts as not given."""
    given: dict[str, Any] = plain({k: v for k, v in params.items() if v is not None})
    for name, value in (given | given.get("extra_body", {})).items():
        if name in _NOT_PARAMS:
            raise TypeError(f"run.chat takes no {name}=. {_NOT_PARAMS[name]}")
        if name in OUTPUT_CAPS and (type(value) is not int or value < 1):
            raise ValueError(f"{name} is {value!r}. Give a whole number from 1, or leave it out.")
    return given


def _return_type(function: Callable[..., Any]) -> Any:
    try:
        return get_type_hints(function).get("return", Any)
    except (NameError, TypeError):  # a local type, or a callable with no annotations
        return Any
