"""The APIs that a recorded program may speak, and what the log takes from each one's bodies.

Each is put in the terms of Chat Completions, so that one reader serves them all. The program itself
gets the provider's body as it came.
"""

import json
import re
import struct
from base64 import b64decode
from collections.abc import Callable
from typing import Any, NamedTuple

from simledger.engine.gateway.requests import OUTPUT_CAPS

CHAT, RESPONSES, MESSAGES, EMBEDDINGS = "chat/completions", "responses", "messages", "embeddings"
EVENT_STREAM = "text/event-stream"
END_OF_EVENT = re.compile(r"\r?\n\r?\n")

Body = dict[str, Any]


class Api(NamedTuple):
    prompt_fields: tuple[str, ...]  # the request's fields that become messages
    caps: tuple[str, ...]  # its names for the limit on output, with the one to send first
    as_completion: Callable[[Body], Body]
    from_stream: Callable[[list[Body]], Body | None]  # the whole body. None if the stream is cut.
    is_last: Callable[[Body], bool]  # whether a program may take this event for the stream's end
    with_text: Callable[[str], tuple[Body, list[Body]]]  # a reply given by hand, whole and streamed


def messages_in(api: str, body: Body) -> tuple[list[Body], Body]:
    """A request's messages, and the rest of it."""
    messages: list[Body] = []
    for field in APIS[api].prompt_fields:
        given = body.get(field)
        if field in ("system", "instructions"):
            messages += [{"role": "system", "content": given}] if given else []
        elif isinstance(given, list) and api != EMBEDDINGS:
            messages += map(_as_message, given)
        elif given is not None:
            is_one = isinstance(given, str) or all(type(token) is int for token in given)
            messages += [
                {"role": "user", "content": text} for text in ([given] if is_one else given)
            ]
    return messages, {k: v for k, v in body.items() if k not in APIS[api].prompt_fields}


def events_in(text: str) -> list[Body]:
    """The JSON of each server-sent event."""
    events = []
    for block in END_OF_EVENT.split(text):
        lines = [line[5:].strip() for line in block.split("\n") if line.startswith("data:")]
        if lines and lines[0].startswith("{"):
            events.append(json.loads("\n".join(lines)))
    return events


def split_stream(api: str, text: str) -> tuple[str, str]:
    """What a program may have at once, and the end, which waits for the stream's turn."""
    start = 0
    for end in END_OF_EVENT.finditer(text):
        if is_end(api, text[start : end.end()]):
            break
        start = end.end()
    return text[:start], text[start:]


def is_end(api: str, block: str) -> bool:
    try:
        return any(APIS[api].is_last(e) or error_in(e) for e in events_in(block))
    except (ValueError, AttributeError, TypeError):
        return True


def error_in(event: Body) -> Any:
    failed = event.get("type") == "response.failed"
    return (
        (event.get("response") or {}).get("error")
        if failed
        else event.get("error") or (event.get("type") == "error" and event)
    )


def reply_by_hand(api: str, text: str, *, is_streamed: bool) -> str:
    whole, events = APIS[api].with_text(text)
    if not is_streamed:
        return json.dumps(whole)
    blocks = [
        f"event: {event.get('type')}\n" * (api != CHAT) + f"data: {json.dumps(event)}\n\n"
        for event in events
    ]
    return "".join(blocks) + "data: [DONE]\n\n" * (api == CHAT)


def vectors_in(body: Body) -> list[list[float]]:
    """In the order of the texts, which a server gives by `index`."""
    items = sorted(body["data"], key=lambda item: item.get("index") or 0)
    return [_numbers(item["embedding"]) for item in items]


def _numbers(vector: str | list[float]) -> list[float]:
    if isinstance(vector, str):
        packed = b64decode(vector)
        return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))
    return vector


def _as_message(item: Any) -> Body:
    """An item of the Responses API may have a type in place of a role, as a tool's output does."""
    if not isinstance(item, dict):
        return {"role": "user", "content": item}
    if isinstance(item.get("role"), str):
        return item
    content = item.get("output", item.get("arguments"))
    rest = {k: v for k, v in item.items() if k not in ("output", "arguments")}
    return {"content": content, **rest, "role": str(item.get("type"))}


def _completion(body: Body, message: Body, finish: Any, usage: Body) -> Body:
    choice = {"message": message, "finish_reason": finish}
    known: Body = {name: body[name] for name in ("id", "model", "service_tier") if name in body}
    return {**known, "choices": [choice], "usage": usage}


def _chat_from_stream(chunks: list[Body]) -> Body | None:
    message: Body = {}
    calls: dict[Any, Body] = {}
    logprobs: list[Any] = []
    finish = usage = None
    for chunk in chunks:
        usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage") or usage
        for choice in (each for each in chunk.get("choices") or () if not each.get("index")):
            delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
            logprobs += (choice.get("logprobs") or {}).get("content") or []
            for field in ("content", "refusal", "reasoning", "reasoning_content"):
                if isinstance(delta.get(field), str):
                    message.setdefault(field, []).append(delta[field])
            for part in delta.get("tool_calls") or ():
                call = calls.setdefault(
                    part.get("index", len(calls)), {"name": "", "arguments": ""}
                )
                for field in call:
                    call[field] += (part.get("function") or {}).get(field) or ""
    if finish is None:
        return None
    message = {field: "".join(parts) for field, parts in message.items()}
    message["tool_calls"] = [{"function": call} for call in calls.values()]
    body = _completion(chunks[-1], message, finish, usage or {})
    body["choices"][0]["logprobs"] = {"content": logprobs}
    return body


def _chat_with_text(text: str) -> tuple[Body, list[Body]]:
    message = {"role": "assistant", "content": text}
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    about = {"id": "override", "created": 0, "model": "override"}

    def chunk(delta: Body, finish: str | None) -> Body:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return about | {"object": "chat.completion.chunk", "choices": [choice]}

    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    whole = about | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, [chunk(message, None), chunk({}, "stop")]


def _response_as_completion(body: Body) -> Body:
    items, usage = body["output"], body.get("usage") or {}
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    thoughts = [
        part.get("text", "")
        for item in items
        if item["type"] == "reasoning"
        for part in item.get("content") or item.get("summary") or ()
    ]
    message = {
        "content": "".join(part.get("text", "") for part in parts),
        "refusal": "".join(part.get("refusal", "") for part in parts),
        "reasoning": "\n".join(thoughts),
        "tool_calls": [{"function": item} for item in items if item["type"] == "function_call"],
    }
    finish = (body.get("incomplete_details") or {}).get("reason") or body.get("status")
    tokens = {
        "prompt_tokens": usage.get("input_tokens"),
        "completion_tokens": usage.get("output_tokens"),
        "prompt_tokens_details": usage.get("input_tokens_details"),
        "completion_tokens_details": usage.get("output_tokens_details"),
    }
    return _completion(body, message, "error" if finish == "failed" else finish, usage | tokens)


def _response_ends(event: Body) -> bool:
    return event.get("type") in ("response.completed", "response.incomplete")


def _response_with_text(text: str) -> tuple[Body, list[Body]]:
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "id": "msg_override", "role": "assistant", "status": "completed"}
    whole = {"id": "resp_override", "object": "response", "created_at": 0, "model": "override"}
    whole |= {"parallel_tool_calls": False, "tool_choice": "auto", "tools": []}
    done = whole | {"status": "completed", "output": [item | {"content": [part]}]}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events: list[Body] = [
        {"type": "response.created", "response": whole | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.content_part.added", **place, "part": part | {"text": ""}},
        {"type": "response.output_text.delta", **place, "delta": text, "logprobs": []},
        {
            "type": "response.output_item.done",
            "output_index": 0,
            "item": item | {"content": [part]},
        },
        {"type": "response.completed", "response": done},
    ]
    return done, [event | {"sequence_number": n} for n, event in enumerate(events)]


def _message_as_completion(body: Body) -> Body:
    blocks, usage = body["content"], body.get("usage") or {}
    message = {
        "content": "".join(block["text"] for block in blocks if block["type"] == "text"),
        "reasoning": "\n".join(b["thinking"] for b in blocks if b["type"] == "thinking"),
        "tool_calls": [
            {"function": {"name": block["name"], "arguments": block["input"] or {}}}
            for block in blocks
            if block["type"] == "tool_use"
        ],
    }
    # Anthropic counts cached tokens beside the input, and OpenAI as a part of it.
    read, written = (usage.get(f"cache_{each}_input_tokens") or 0 for each in ("read", "creation"))
    fresh = usage.get("input_tokens")
    tokens = {
        "prompt_tokens": None if fresh is None else fresh + read + written,
        "completion_tokens": usage.get("output_tokens"),
        "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
    }
    finish = body.get("stop_reason")
    return _completion(body, message, "stop" if finish == "pause_turn" else finish, usage | tokens)


def _message_from_stream(events: list[Body]) -> Body | None:
    message, blocks = dict[str, Any](), dict[int, Body]()
    for event in events:
        match event:
            case {"type": "message_start", "message": start}:
                message = dict(start)
            case {"type": "content_block_start", "index": index, "content_block": block}:
                blocks[index] = dict(block) | ({"input": ""} if "input" in block else {})
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                for field, into in (
                    ("text", "text"),
                    ("thinking", "thinking"),
                    ("partial_json", "input"),
                ):
                    if field in delta:
                        blocks[index][into] = blocks[index].get(into, "") + delta[field]
            case {"type": "message_delta", "delta": delta}:
                counts = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                message |= {**delta, "usage": (message.get("usage") or {}) | counts}
    return message | {"content": list(blocks.values())} if message.get("stop_reason") else None


def _message_with_text(text: str) -> tuple[Body, list[Body]]:
    usage = {"input_tokens": 0, "output_tokens": 0}
    about = {"id": "msg_override", "type": "message", "role": "assistant", "model": "override"}
    end = {"stop_reason": "end_turn", "stop_sequence": None}
    events: list[Body] = [
        {"type": "message_start", "message": about | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": usage},
        {"type": "message_stop"},
    ]
    return about | end | {"content": [{"type": "text", "text": text}], "usage": usage}, events


APIS = {
    CHAT: Api(
        ("messages",),
        OUTPUT_CAPS[::-1],
        lambda body: body,
        _chat_from_stream,
        lambda chunk: any(choice.get("finish_reason") for choice in chunk.get("choices") or ()),
        _chat_with_text,
    ),
    RESPONSES: Api(
        ("instructions", "input"),
        ("max_output_tokens",),
        _response_as_completion,
        lambda events: next((e["response"] for e in events if _response_ends(e)), None),
        _response_ends,
        _response_with_text,
    ),
    MESSAGES: Api(
        ("system", "messages"),
        ("max_tokens",),
        _message_as_completion,
        _message_from_stream,
        lambda event: event.get("type") in ("message_delta", "message_stop"),
        _message_with_text,
    ),
    EMBEDDINGS: Api(("input",), (), lambda b: b, lambda _: None, bool, _chat_with_text),
}
