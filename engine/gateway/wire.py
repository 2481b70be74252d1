"""Reading a Chat Completions or embeddings body. The SDK does not check a 200, so this does."""

import json
import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from simledger.engine.gateway.failures import outcome_of
from simledger.engine.gateway.requests import SENT_BACK, Request, Response
from simledger.events.log import text_of

Count = Annotated[int, Meta(ge=0, lt=2**40)]

_READ = ("role", "content", "refusal", "tool_calls", "reasoning", "reasoning_content")


class TokenDetails(Struct):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: Count | None = None  # DeepSeek
    cost: Any = None  # OpenRouter
    cost_details: Any = None
    is_byok: Any = None

    @classmethod
    def of(cls, reported: Any) -> "Usage":
        """A reply is paid for even if its usage makes no sense, which then counts as missing."""
        try:
            return convert(reported, cls, strict=False)
        except ValidationError:
            return cls()

    @property
    def output_tokens(self) -> int | None:
        """Gemini counts thinking only in the total."""
        if self.completion_tokens is None or self.prompt_tokens is None:
            return self.completion_tokens
        return max(self.completion_tokens, (self.total_tokens or 0) - self.prompt_tokens)

    @property
    def reasoning_tokens(self) -> int | None:
        stated = (self.completion_tokens_details or TokenDetails()).reasoning_tokens
        hidden = (self.output_tokens or 0) - (self.completion_tokens or 0)
        return (hidden or None) if stated is None else stated

    @property
    def cache_read(self) -> int | None:
        stated = (self.prompt_tokens_details or TokenDetails()).cached_tokens
        return self.prompt_cache_hit_tokens if stated is None else stated

    @property
    def cache_write(self) -> int:
        return (self.prompt_tokens_details or TokenDetails()).cache_write_tokens or 0

    @property
    def stated_usd(self) -> float | None:
        """With the user's own upstream key, OpenRouter's `cost` is only its fee."""
        amounts = [self.cost]
        if self.is_byok and isinstance(self.cost_details, dict):
            amounts.append(self.cost_details.get("upstream_inference_cost"))
        is_stated = all(type(usd) in (int, float) and 0 <= usd < 1e9 for usd in amounts)
        return float(sum(amounts)) if is_stated else None


class Message(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Choice(Struct):
    message: dict[str, Any] | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    # OpenRouter passes on its host's reason, and an error that came midway.
    native_finish_reason: Any = None
    error: Any = None

    @property
    def ending(self) -> str | None:
        native = self.native_finish_reason
        if not self.error and self.finish_reason != "error":
            return self.finish_reason
        is_known = isinstance(native, str) and outcome_of(native) in ("invalid", "refused")
        return native if is_known else "error"


class Completion(Struct):
    choices: Annotated[list[Choice], Meta(min_length=1)]
    model: Any = None
    citations: Any = None


class Vector(Struct):
    embedding: Annotated[list[float], Meta(min_length=1)]


class Embeddings(Struct):
    data: Annotated[list[Vector], Meta(min_length=1)]


def read_completion(body: Any, request: Request, usage: Usage) -> Response:
    """Raises `ValidationError` if the body holds no reply."""
    completion = convert(body, Completion)
    choice = completion.choices[0]
    outcome = outcome_of(choice.ending)
    if choice.message is None and outcome == "ok":
        raise ValidationError("no message")
    fields = _with_thoughts_apart(choice.message or {})
    message = convert(fields, Message)
    content, calls = message.content, tool_calls_of(message.tool_calls or (), request)
    if isinstance(content, list):
        content = [part for part in content if part.get("type") == "text"]
    is_in_a_loop = calls or "tools" in request.params
    send_back = _to_send_back(fields, calls) if is_in_a_loop else {}
    rest = {**fields, "citations": fields.get("citations") or completion.citations}
    return Response(
        message.refusal or text_of({"content": content}),
        reasoning=_reasoning_in(fields),
        tool_calls=calls,
        logprobs=_logprobs_in(choice.logprobs),
        finish_reason=choice.ending,
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.output_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        served_model=_without_folder(completion.model),
        send_back=send_back,
        extra={k: v for k, v in rest.items() if v and k not in _READ and k not in send_back},
        outcome="refused" if message.refusal else outcome or "invalid",
    )


def tool_calls_of(calls: Iterable[dict[str, Any]], request: Request) -> tuple[dict[str, Any], ...]:
    """The tool calls with ids of our own. A provider's are random, so equal runs would differ.

    They have nine letters and digits, as Mistral takes no others.
    """
    found = []
    for number, given in enumerate(calls):
        name = f"{request.key}/{request.sample}/{number}"
        call: dict[str, Any] = {"id": sha256(name.encode()).hexdigest()[:9], "type": "function"}
        call |= {k: v for k, v in given.items() if v is not None and k not in ("id", "index")}
        if call["type"] == "function":
            function = convert(call.get("function"), dict[str, Any])
            arguments = function.get("arguments") or "{}"
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            tool = convert(function.get("name"), str)
            call["function"] = {"name": tool, "arguments": text if text.strip() else "{}"}
        found.append(call)
    return tuple(found)


def _to_send_back(message: dict[str, Any], calls: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """DeepSeek needs even empty reasoning. OpenRouter ties a signature to a tool call's id."""
    kept = {name: message[name] for name in SENT_BACK if message.get(name) not in (None, [], {})}
    if isinstance(details := kept.get("reasoning_details"), list):
        pairs = zip(message.get("tool_calls") or (), calls, strict=True)
        ours = {str(given.get("id")): call["id"] for given, call in pairs if given.get("id")}
        kept["reasoning_details"] = [
            part | {"id": ours[str(part["id"])]}
            if isinstance(part, dict) and str(part.get("id")) in ours
            else part
            for part in details
        ]
    return kept


def _with_thoughts_apart(message: dict[str, Any]) -> dict[str, Any]:
    """Gemini puts its thoughts before the answer, between tags, and marks the message."""
    match message:
        case {"content": str(text), "extra_content": {"google": {"thought": True, **rest}}}:
            if text.startswith("<thought>"):
                thought, _, answer = text.removeprefix("<thought>").partition("</thought>")
                extra = {"google": rest} if rest else None
                return message | {"content": answer, "reasoning": thought, "extra_content": extra}
    return message


def _without_folder(model: Any) -> str | None:
    """llama.cpp and vLLM may name a model by its path, which a shared log should not hold."""
    if not isinstance(model, str):
        return None
    is_path = re.match(r"[/~.\\]|[A-Za-z]:[/\\]", model)
    return re.split(r"[/\\]", model.rstrip("/"))[-1] if is_path else model


def _reasoning_in(message: dict[str, Any]) -> str | None:
    for name in ("reasoning_content", "reasoning"):  # DeepSeek, llama.cpp; Groq, Ollama, vLLM
        if message.get(name) and isinstance(message[name], str):
            return str(message[name])
    parts = [message.get(name) for name in ("reasoning_details", "thinking_blocks", "content")]
    texts = []
    if isinstance(text := message.get("content"), str) and "</think>" in text:  # Together, Groq
        before = text.rpartition("</think>")[0].strip()
        texts += [] if before.startswith("{") else [before.removeprefix("<think>").strip()]
    for part in (part for each in parts if isinstance(each, list) for part in each):
        match part:
            case {"type": "thinking", "thinking": thinking}:  # Mistral, LiteLLM
                texts.append(text_of({"content": thinking}))
            case {"type": "reasoning.text", "text": str(text)}:  # OpenRouter
                texts.append(text)
            case {"type": "reasoning.summary", "summary": str(text)}:
                texts.append(text)
    return "\n".join(texts) or None


def _logprobs_in(reported: Any) -> list[Any] | None:
    """OpenAI's list of tokens, each with `token`, `logprob` and `top_logprobs`."""
    match reported:
        case {"content": [_, *_] as tokens} | {"refusal": [_, *_] as tokens}:
            return list(tokens)
        case {"tokens": list(tokens), "token_logprobs": list(logprobs)}:  # Together
            tops = reported.get("top_logprobs") or [{}] * len(tokens)
            return [
                {"token": token, "logprob": logprob, "top_logprobs": _alternatives(top)}
                for token, logprob, top in zip(tokens, logprobs, tops, strict=False)
            ]
    return None


def _alternatives(top: Any) -> list[dict[str, Any]]:
    pairs = top.items() if isinstance(top, dict) else ()
    return [{"token": token, "logprob": logprob} for token, logprob in pairs]
