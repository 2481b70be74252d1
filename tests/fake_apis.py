"""The four APIs that a program may speak, as the OpenAI and Anthropic SDKs' types describe them.

Replies, ids and latency are random, so nothing replays by luck.
"""

import json
import random
import re
import struct
import time
from base64 import b64encode
from uuid import uuid4

from fake_server import Response, Stream

WORDS = ["fish", "boats", "harbour", "bread", "café", "market", "rope", "salt", "tide", "coins"]


def any_api(request, most_latency_s=0.03):
    time.sleep(random.uniform(0, most_latency_s))
    text = for_concordia(json.dumps(request)) or " ".join(random.choices(WORDS, k=4))
    answer = {"completions": chat, "responses": responses, "messages": messages}
    name = request.path.rpartition("/")[2]
    return embeddings(request) if name == "embeddings" else answer[name](request, text)


def for_concordia(asked):
    """An answer to the questions of Concordia's that must be answered in a set form."""
    if listed := re.search(r'following strings:\\n(.*?)\."', asked):
        # Never yes, or half of its games would end when it first asks whether they are finished.
        no = re.findall(r"\((\w)\) No\b", asked[-600:])
        return no[-1] if no else random.choice(listed[1].split("\\n"))
    if "Example formatted action specs" in asked:
        question = f"What does {{name}} do about the {random.choice(WORDS)}?"
        return json.dumps({"call_to_action": question, "output_type": "free", "options": []})
    return None


def sse(events, named=False):
    return [
        f"event: {event.get('type')}\n" * named
        + f"data: {json.dumps(event, ensure_ascii=False)}\n\n"
        for event in events
    ]


def pieces(text):
    return re.findall(r"\S+ ?", text)


def arguments_for(schema):
    return {name: random.choice(WORDS) for name in schema.get("properties", ())}


def chat(request, text):
    about = {
        "id": f"chatcmpl-{uuid4().hex}",
        "created": int(time.time()),
        "model": request["model"],
    }
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    message, finish = {"role": "assistant", "content": text}, "stop"
    if request.get("tools") and request["messages"][-1]["role"] != "tool":
        tool = request["tools"][0]["function"]
        function = {
            "name": tool["name"],
            "arguments": json.dumps(arguments_for(tool["parameters"])),
        }
        call = {"id": f"call_{uuid4().hex}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    if not request.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return Response(about | {"object": "chat.completion", "choices": [choice], "usage": usage})
    deltas = [{"role": "assistant"}, *({"content": p} for p in pieces(message["content"] or ""))]
    deltas += [{"tool_calls": [{"index": 0} | call]} for call in message.get("tool_calls", ())]
    about["object"] = "chat.completion.chunk"
    chunks = [
        about
        | {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else finish}]}
        for delta in [*deltas, {}]
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append(about | {"choices": [], "usage": usage})
    return Stream([*sse(chunks), "data: [DONE]\n\n"])


def responses(request, text):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "id": f"msg_{uuid4().hex}", "role": "assistant"}
    item |= {"status": "completed", "content": [part]}
    if request.get("tools") and "function_call_output" not in json.dumps(request["input"]):
        tool = request["tools"][0]
        item = {
            "type": "function_call",
            "id": f"fc_{uuid4().hex}",
            "call_id": f"call_{uuid4().hex}",
        }
        item |= {"name": tool["name"], "arguments": json.dumps(arguments_for(tool["parameters"]))}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 4}
    whole = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": int(time.time())}
    whole |= {"model": request["model"], "status": "completed", "output": [item], "usage": usage}
    whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
    if not request.get("stream"):
        return Response(whole)
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": whole | {"status": "in_progress", "output": []}},
        *({"type": "response.output_text.delta", "delta": p, **place} for p in pieces(text)),
        {"type": "response.completed", "response": whole},
    ]
    return Stream(sse([e | {"sequence_number": n} for n, e in enumerate(events)], named=True))


def messages(request, text):
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 10}
    about = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant"}
    about |= {"model": request["model"], "stop_sequence": None}
    thought = {"type": "thinking", "thinking": "Let me see.", "signature": uuid4().hex}
    if not request.get("stream"):
        content = [thought, {"type": "text", "text": text}]
        return Response(about | {"content": content, "stop_reason": "end_turn", "usage": usage})
    begun = about | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    start, delta = {"type": "content_block_start"}, {"type": "content_block_delta"}
    events = [
        {"type": "message_start", "message": begun},
        start | {"index": 0, "content_block": thought | {"thinking": ""}},
        delta | {"index": 0, "delta": {"type": "thinking_delta", "thinking": "Let me see."}},
        {"type": "content_block_stop", "index": 0},
        start | {"index": 1, "content_block": {"type": "text", "text": ""}},
        *(delta | {"index": 1, "delta": {"type": "text_delta", "text": p}} for p in pieces(text)),
        {"type": "content_block_stop", "index": 1},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 10},
        },
        {"type": "message_stop"},
    ]
    return Stream(sse(events, named=True))


def embeddings(request):
    texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
    vectors = [[float(len(text)), random.randint(0, 99) / 4] for text in texts]
    if request.get("encoding_format") == "base64":
        vectors = [b64encode(struct.pack("<2f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    usage = {"prompt_tokens": 7, "total_tokens": 7}
    return Response({"object": "list", "data": data, "model": request["model"], "usage": usage})
