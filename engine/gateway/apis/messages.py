"""Anthropic's Messages API."""

import json
import re
from collections.abc import Set
from typing import Any

from simledger.engine.gateway.apis import chat, codec
from simledger.engine.gateway.apis.codec import BY_HAND, Bill, Body, Codec, Tokens, dig, given
from simledger.engine.requests import OUTPUT_CAPS, Request, Response, output_cap
from simledger.events.encoding import parsed

AT_MOST = "max_tokens at most "  # begins an adaptation that ends with the model's own limit
# Parameters of Chat Completions that Messages lacks. Anthropic's copy of that API ignores them too.
_LACKS = (
    *("seed", "response_format", "logprobs", "top_logprobs", "logit_bias", "presence_penalty"),
    *("frequency_penalty", "prediction", "store", "user", "modalities", "audio"),
)
_COUNTS = (
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "output_tokens",
)
_SCHEMA_LIMITS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems"),
)


class Messages(Codec):
    path = "messages"
    route = re.compile("messages$")
    prompt_fields = ("system", "messages")
    caps = ("max_tokens",)
    adaptations = ("temperature at most 1", *(f"no {name}" for name in _LACKS))
    longest_reply = 64_000  # a cap is required, and this is the largest that all its models take
    hidden_input = ("mcp_servers", "container", "context_management")

    def encode(self, request: Request, model: str, adaptations: Set[str], cap: int | None) -> Body:
        params, schema = codec.params_of(request, adaptations), request.schema
        form, messages = None, request.messages
        if schema and _can_enforce(schema) and "no json_schema" not in adaptations:
            form = {"type": "json_schema", "schema": codec.rewritten(schema, _enforceable)}
        if schema and (not form or codec.SCHEMA_IN_PROMPT in adaptations):
            messages = codec.with_schema_in_prompt(request)
        for name in OUTPUT_CAPS:
            params.pop(name, None)
        if "temperature at most 1" in adaptations and params.get("temperature", 0) > 1:
            params["temperature"] = 1
        limits = [int(each.removeprefix(AT_MOST)) for each in adaptations if AT_MOST in each]
        stop, effort = params.pop("stop", None), params.pop("reasoning_effort", None)
        system, turns = _turns_of(messages)
        choice = _tool_choice(params.get("tool_choice"), params.pop("parallel_tool_calls", True))
        params |= given(
            system=system,
            max_tokens=output_cap(request.params) or min([cap or self.longest_reply, *limits]),
            stop_sequences=[stop] if isinstance(stop, str) else stop,
            output_config=params.get("output_config", {}) | given(format=form, effort=effort),
            tools=list(map(_tool, params.get("tools", ()))),
            tool_choice=choice,
        )
        return {"model": model, "messages": turns} | params

    def read(self, body: Body, request: Request, tokens: Tokens) -> Response:
        def blocks(*kinds: str) -> list[Body]:
            return [block for block in body["content"] if block["type"] in kinds]

        uses = ({"name": b["name"], "arguments": b["input"]} for b in blocks("tool_use"))
        calls = codec.tool_calls_of(({"function": use} for use in uses), request)
        thoughts = blocks("thinking", "redacted_thinking")
        return codec.response_of(
            *(body, tokens, "".join(block["text"] for block in blocks("text"))),
            finish=body.get("stop_reason"),
            refusal=None,
            reasoning="\n".join(block["thinking"] for block in blocks("thinking")) or None,
            tool_calls=calls,
            send_back=given(thinking_blocks=thoughts if calls else None),
            extra=given(citations=[c for b in blocks("text") for c in b.get("citations") or ()]),
        )

    def bill(self, body: Body, params: Body) -> Bill:
        usage = body.get("usage") or {}
        steps = dig(usage, "iterations") or []
        # The totals leave out the work of compacting a conversation, and that of an advisor.
        apart = [step for step in steps if step["type"] in ("compaction", "advisor_message")]
        if any(step["type"] == "fallback_message" for step in steps):  # several models answered
            usage, apart = usage | dict.fromkeys(_COUNTS, 0) | {"cache_creation": None}, steps
        return Bill(
            _tokens_in(usage),
            given(speed=dig(usage, "speed") or params.get("speed")),
            given(web_searches=dig(usage, "server_tool_use", "web_search_requests") or None),
            [(step.get("model"), _tokens_in(step)) for step in apart],
            chat.stated_cost(usage),
        )

    def join(self, events: list[Body]) -> Body | None:
        message, blocks = dict[str, Any](), dict[int, Body]()
        for event in events:
            match event:
                case {"type": "message_start", "message": start}:
                    message = dict(start)
                case {"type": "content_block_start", "index": index, "content_block": block}:
                    blocks[index] = dict(block)
                case {"type": "content_block_delta", "index": index, "delta": delta}:
                    _add_delta(blocks[index], delta)
                case {"type": "message_delta", "delta": delta}:
                    counts = given(**event.get("usage") or {})
                    message |= {**delta, "usage": (message.get("usage") or {}) | counts}
        return message | {"content": list(blocks.values())} if message.get("stop_reason") else None

    def is_last(self, event: Body) -> bool:
        return event.get("type") in ("message_delta", "message_stop")

    def by_hand(self, text: str) -> tuple[Body, list[Body]]:
        usage = {"input_tokens": 0, "output_tokens": 0}
        about = {"id": f"msg_{BY_HAND}", "type": "message", "role": "assistant", "model": BY_HAND}
        end = {"stop_reason": "end_turn", "stop_sequence": None}
        events: dict[str, Body] = {
            "message_start": {"message": about | {"content": [], "usage": usage}},
            "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
            "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": text}},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": end, "usage": usage},
            "message_stop": {},
        }
        whole = about | end | {"content": codec.parts_in(text), "usage": usage}
        return whole, [{"type": kind, **event} for kind, event in events.items()]


def _tokens_in(usage: Any) -> Tokens:
    """Anthropic counts cached tokens beside the input, and genai-prices as a part of it."""
    fresh, read, written, output = (dig(usage, name) for name in _COUNTS)
    return Tokens.of(
        input_tokens=None if fresh is None else fresh + (read or 0) + (written or 0),
        output_tokens=output,
        output_reasoning_tokens=dig(usage, "output_tokens_details", "thinking_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=dig(usage, "cache_creation", "ephemeral_1h_input_tokens"),
    )


def _add_delta(block: Body, delta: Body) -> None:
    if "citation" in delta:
        block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
    for field in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
        into = "input" if field == "partial_json" else field
        block[into] = (block.get(into) or "") + delta[field]


def _can_enforce(schema: Body) -> bool:
    is_recursive = "$defs" in schema  # every other reference has been inlined
    return schema.get("type") == "object" and codec.has_strict_form(schema) and not is_recursive


def _enforceable(node: Body) -> Body:
    """Anthropic refuses a schema with bounds, so they go into the description."""
    if limits := {name: node.pop(name) for name in _SCHEMA_LIMITS if name in node}:
        node["description"] = f"{node.get('description', '')} {json.dumps(limits)}".strip()
    return codec.closed(node)


def _turns_of(messages: list[Body]) -> tuple[list[Body], list[Body]]:
    """The system prompt, and the turns. A tool's result is part of the user's turn."""
    system, turns = list[Body](), list[Body]()
    for message in messages:
        role = message["role"]
        blocks = [_block(p) for p in codec.parts_in(message.get("content")) if p.get("text") != ""]
        if role in ("system", "developer"):
            system += blocks
            continue
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            role, blocks = "user", [result | given(content=blocks)]
        uses = (
            {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
            | {"input": parsed(call["function"]["arguments"])}
            for call in message.get("tool_calls") or ()
        )
        blocks = [*message.get("thinking_blocks", ()), *blocks, *uses]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return system, turns


def _block(part: Body) -> Body:
    if url := dig(part, "image_url", "url") or dig(part, "file", "file_data"):
        kind, source = "image" if "image_url" in part else "document", {"type": "url", "url": url}
        if url.startswith("data:"):
            media, _, data = url.removeprefix("data:").partition(";base64,")
            source = {"type": "base64", "media_type": media, "data": data}
        return {"type": kind, "source": source}
    return part


def _tool(tool: Body) -> Body:
    if not (function := tool.get("function")):
        return tool
    schema = function.get("parameters") or {"type": "object"}
    return given(
        name=function["name"], description=function.get("description"), input_schema=schema
    )


def _tool_choice(choice: Any, is_parallel: bool) -> Any:
    if name := dig(choice, "function", "name"):
        choice = {"type": "tool", "name": name}
    elif isinstance(choice, str):
        choice = {"type": "any" if choice == "required" else choice}
    if is_parallel or dig(choice, "type") == "none":
        return choice
    return (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
