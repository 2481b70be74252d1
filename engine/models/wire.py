"""The parts of a server's reply that we read. The SDK does not check a 200, so these do."""

import json
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from simledger.events.core import Outcome
from simledger.events.log import text_of

Count = Annotated[int, Meta(ge=0, lt=2**40)]


class PromptDetails(Struct):
    cached_tokens: Count | None = None


class Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None

    @classmethod
    def of(cls, reported: Any) -> "Usage":
        """A reply is paid for even if its usage makes no sense, which then counts as missing."""
        try:
            return convert(reported, cls, strict=False)
        except ValidationError:
            return cls()

    @property
    def output_tokens(self) -> int | None:
        """Some servers count thinking only in the total."""
        if self.completion_tokens is None or self.prompt_tokens is None:
            return self.completion_tokens
        return max(self.completion_tokens, (self.total_tokens or 0) - self.prompt_tokens)

    @property
    def cached(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class Function(Struct):
    name: str
    arguments: Any = "{}"


class ToolCall(Struct):
    function: Function


class Message(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct):
    message: Message
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        content = self.message.content
        if isinstance(content, list):
            content = [part for part in content if part.get("type") == "text"]
        return self.message.refusal or text_of({"content": content})

    @property
    def outcome(self) -> Outcome:
        if self.message.refusal or self.finish_reason == "content_filter":
            return "refused"
        return "truncated" if self.finish_reason == "length" else "ok"

    def tool_calls(self, key: str, sample: int) -> tuple[dict[str, Any], ...]:
        """With ids of our own: a provider's are random, and would differ between equal runs."""
        calls = []
        for number, call in enumerate(self.message.tool_calls or ()):
            given = call.function.arguments
            arguments = given if isinstance(given, str) else json.dumps(given)
            function = {"name": call.function.name, "arguments": arguments}
            call_id = f"call_{key[:12]}_{sample}_{number}"
            calls.append({"id": call_id, "type": "function", "function": function})
        return tuple(calls)


class Completion(Struct):
    choices: Annotated[list[Choice], Meta(min_length=1)]
    usage: Any = None
    id: Any = None


class Vector(Struct):
    embedding: Annotated[list[float], Meta(min_length=1)]


class Embeddings(Struct):
    data: Annotated[list[Vector], Meta(min_length=1)]
    usage: Any = None


Body = TypeVar("Body", Completion, Embeddings)
