"""Google's own API for Gemini, also on Vertex AI. Only a recorded program asks it."""

import json
import re
from collections.abc import Iterable, Set
from typing import Any

from msgspec import convert

from simledger.engine.gateway.apis import codec
from simledger.engine.gateway.apis.codec import BY_HAND, Bill, Body, Codec, Tokens, dig
from simledger.engine.gateway.apis.embeddings import Embeddings
from simledger.engine.requests import ModelRequest, ProgramRequest, Request, Response

_MODEL = r"models/(?P<model>[^/:]+):"
_SYSTEM = ("systemInstruction", "system_instruction")


class Gemini(Codec):
    path = "generateContent"
    route = re.compile(_MODEL + r"(?:generateContent|(?P<stream>streamGenerateContent))$")
    prompt_fields = (*_SYSTEM, "contents")
    hidden_input = ("cachedContent",)
    stream_end = ""

    def messages_in(self, body: Body) -> tuple[list[Body], Body]:
        system = [_message(body[name], "system") for name in _SYSTEM if body.get(name)]
        given = body.get("contents") or []
        turns = [_message(turn, None) for turn in ([given] if isinstance(given, dict) else given)]
        return system + turns, {k: v for k, v in body.items() if k not in self.prompt_fields}

    def read(self, body: Body, request: Request, tokens: Tokens) -> Response:
        about = {"model": body.get("modelVersion")}
        if reason := not body.get("candidates") and dig(body, "promptFeedback", "blockReason"):
            return codec.response_of(about, tokens, "", reason, f"The prompt is blocked: {reason}.")

        def read_candidate(candidate: Body) -> Response:
            parts = dig(candidate, "content", "parts") or []
            text, thoughts = (
                "".join(p.get("text", "") for p in parts if bool(p.get("thought")) == is_thought)
                for is_thought in (False, True)
            )
            calls = (
                {"function": {"name": call["name"], "arguments": call.get("args")}}
                for part in parts
                if (call := part.get("functionCall"))
            )
            return codec.response_of(
                *(about, tokens, text, candidate.get("finishReason"), None),
                reasoning=thoughts or None,
                tool_calls=codec.tool_calls_of(calls, request),
            )

        return codec.with_choices(list(map(read_candidate, body["candidates"])))

    def bill(self, body: Body, params: Body) -> Bill:
        usage = body.get("usageMetadata")

        def total(*names: str) -> int | None:
            return sum(usage.get(name, 0) for name in names) if usage else None  # 0 is left out

        tokens = Tokens.of(
            input_tokens=total("promptTokenCount", "toolUsePromptTokenCount"),
            output_tokens=total("candidatesTokenCount", "thoughtsTokenCount"),
            output_reasoning_tokens=dig(usage, "thoughtsTokenCount"),
            cache_read_tokens=dig(usage, "cachedContentTokenCount"),
        )
        candidates = body.get("candidates") or ()
        searches = sum(
            len(dig(c, "groundingMetadata", "webSearchQueries") or ()) for c in candidates
        )
        return Bill(tokens, fees={"web_searches": searches} if searches else {})

    def join(self, events: list[Body]) -> Body | None:
        body, candidates = dict[str, Any](), dict[int, Body]()
        for event in events:
            body |= event
            for piece in event.get("candidates") or ():
                whole = candidates.setdefault(piece.get("index") or 0, {})
                parts = [p for each in (whole, piece) for p in dig(each, "content", "parts") or ()]
                whole |= piece | {"content": {"parts": parts}}
        is_blocked = dig(body, "promptFeedback", "blockReason")
        is_whole = candidates and all(each.get("finishReason") for each in candidates.values())
        joined = body | {"candidates": [candidates[index] for index in sorted(candidates)]}
        return joined if is_whole or is_blocked else None

    def is_last(self, event: Body) -> bool:
        candidates = event.get("candidates")
        return not candidates or any(each.get("finishReason") for each in candidates)

    def additions(
        self, request: ProgramRequest, adaptations: Set[str], cap: int | None, needs_usage: bool
    ) -> Body:
        name = "generation_config" if "generation_config" in request.params else "generationConfig"
        return {name: (request.params.get(name) or {}) | {"maxOutputTokens": cap}} if cap else {}

    def is_open_ended(self, request: ModelRequest) -> bool:
        tools = request.params.get("tools") or ()
        kinds = {kind for tool in tools if isinstance(tool, dict) for kind in tool}
        has_file = "fileData" in json.dumps(getattr(request, "messages", ()))
        is_own = kinds <= {"functionDeclarations", "function_declarations"}
        return has_file or not is_own or "cachedContent" in request.params

    def by_hand(self, text: str) -> tuple[Body, list[Body]]:
        content = {"role": "model", "parts": [{"text": text}]}
        whole = {
            "candidates": [{"content": content, "finishReason": "STOP", "index": 0}],
            "usageMetadata": {
                "promptTokenCount": 0,
                "candidatesTokenCount": 0,
                "totalTokenCount": 0,
            },
            "modelVersion": BY_HAND,
        }
        return whole, [whole]


class GeminiEmbeddings(Embeddings):
    path = "embedContent"
    route = re.compile(_MODEL + r"(?:embedContent|batchEmbedContents)$")
    prompt_fields = ("content", "requests")

    def bill(self, body: Body, params: Body) -> Bill:
        return Bill(
            Tokens.of(input_tokens=dig(body, "usageMetadata", "promptTokenCount"), output_tokens=0)
        )

    def items_in(self, body: Body) -> list[Body]:
        return [
            {"embedding": each["values"]} for each in body.get("embeddings") or [body["embedding"]]
        ]

    def _as_messages(self, given: Any) -> Iterable[Body]:
        for content in [given] if isinstance(given, dict) else (each["content"] for each in given):
            yield {"role": "user", "content": "".join(p.get("text", "") for p in content["parts"])}


def _message(content: Any, role: str | None) -> Body:
    turn = (
        convert(content, Body) if not isinstance(content, str) else {"parts": [{"text": content}]}
    )
    parts: Any = [turn["parts"]] if isinstance(turn.get("parts"), dict) else turn.get("parts") or []
    typed = [{"type": "text" if "text" in part else next(iter(part), "")} | part for part in parts]
    given = turn.get("role") or "user"
    return {"role": role or ("assistant" if given == "model" else given), "content": typed}
