"""Mocks of the chat APIs, from the types and the guides of their providers' SDKs.

Each refuses what its provider refuses, and writes one scripted `Said` whole or as a stream.
"""

import json
from dataclasses import dataclass
from uuid import uuid4

from fake_apis import sse
from fake_server import Response, Stream
from providers.services import invalid
from pydantic import TypeAdapter

BEGUN = {"status": "in_progress", "output": [], "error": None, "usage": None}
SIGNED = "c2lnbmVkIHRob3VnaHQ="


@dataclass(frozen=True)
class Said:
    text: str = ""
    reasoning: str | None = None
    tools: tuple = ()  # names and arguments
    is_cut: bool = False


def thirds(text):
    step = max(1, len(text) // 3)
    return [text[start : start + step] for start in range(0, len(text), step)]


class Wire:
    """`script` maps a request to what the model says. Each reply reads 100 tokens and writes 30."""

    def __init__(self, script):
        self.script = script

    def __call__(self, request):
        assert request.path == f"/v1/{self.path}"
        if problem := self.objection(request):
            return invalid(problem)
        whole = self.whole(self.script(request), request["model"])
        return Stream(self.stream(whole)) if request.get("stream") else Response(whole)

    def objection(self, request):
        return None


class ChatWire(Wire):
    path, api = "chat/completions", "chat"
    body = {"messages": [{"role": "user", "content": "Go."}]}

    def whole(self, said, model):
        message = {"role": "assistant", "content": said.text or None}
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.tools:
            functions = ({"name": n, "arguments": json.dumps(a)} for n, a in said.tools)
            message["tool_calls"] = [
                {"id": f"call_{uuid4().hex}", "type": "function", "function": each}
                for each in functions
            ]
        finish = "length" if said.is_cut else "tool_calls" if said.tools else "stop"
        usage = {"prompt_tokens": 100, "completion_tokens": 30, "total_tokens": 130}
        about = {"id": uuid4().hex, "object": "chat.completion", "created": 1, "model": model}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return about | {"choices": [choice], "usage": usage}

    def stream(self, whole):
        [choice] = whole["choices"]
        message, deltas = choice["message"], [{"role": "assistant"}]
        for field in ("reasoning_content", "content"):
            deltas += [{field: piece} for piece in thirds(message.get(field) or "")]
        for index, call in enumerate(message.get("tool_calls", ())):
            first = call | {"function": call["function"] | {"arguments": ""}}
            pieces = ({"function": {"arguments": p}} for p in thirds(call["function"]["arguments"]))
            deltas += [{"tool_calls": [{"index": index} | part]} for part in (first, *pieces)]
        about = whole | {"object": "chat.completion.chunk", "usage": None}
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
        chunks = [about | {"choices": [each]} for each in choices]
        return [
            *sse([*chunks, about | {"choices": [], "usage": whole["usage"]}]),
            "data: [DONE]\n\n",
        ]


class ResponsesWire(Wire):
    path = api = "responses"
    body = {"input": "Go."}

    def objection(self, request):
        from openai.types import responses as sdk

        for name in (
            request.keys()
            - sdk.response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
        ):
            return f"Unknown parameter: '{name}'."
        if request.get("max_output_tokens", 16) < 16:
            return "Invalid 'max_output_tokens': integer below minimum value. Expected >= 16."
        items = [] if isinstance(request["input"], str) else request["input"]
        kinds = {
            "message": sdk.EasyInputMessage,
            "reasoning": sdk.ResponseReasoningItem,
            "function_call": sdk.ResponseFunctionToolCall,
            "function_call_output": sdk.response_input_item.FunctionCallOutput,
        }
        for item in items:
            kinds[item.get("type", "message")].model_validate(item)
        for tool in request.get("tools", ()):
            TypeAdapter(sdk.Tool).validate_python(tool)
        calls = [{i["call_id"] for i in items if i.get("type") == kind} for kind in list(kinds)[2:]]
        return "No tool output found for function call." if calls[0] != calls[1] else None

    def whole(self, said, model):
        items = []
        if said.reasoning:
            summary = [{"type": "summary_text", "text": said.reasoning}]
            items.append({"type": "reasoning", "summary": summary, "encrypted_content": SIGNED})
        if said.text:
            part = {"type": "output_text", "text": said.text, "annotations": []}
            items.append(
                {"type": "message", "role": "assistant", "status": "completed", "content": [part]}
            )
        for name, arguments in said.tools:
            call = {
                "call_id": f"call_{uuid4().hex}",
                "name": name,
                "arguments": json.dumps(arguments),
            }
            items.append({"type": "function_call"} | call)
        usage = {"input_tokens": 100, "output_tokens": 30, "total_tokens": 130}
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        return {
            **{"id": f"resp_{uuid4().hex}", "object": "response", "created_at": 1, "model": model},
            **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None},
            "status": "incomplete" if said.is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if said.is_cut else None,
            "output": [item | {"id": f"item_{uuid4().hex}"} for item in items],
            "usage": usage,
        }

    def stream(self, whole, last=None):
        events = [("created", {"response": whole | BEGUN})]
        for index, item in enumerate(whole["output"]):
            place = {"output_index": index, "item_id": item["id"], "content_index": 0}
            begun = item | {"content": []} if item["type"] == "message" else item
            events.append(("output_item.added", {"output_index": index, "item": begun}))
            for part in item.get("content", ()):
                events.append(("content_part.added", place | {"part": part | {"text": ""}}))
                deltas = ({"delta": piece, "logprobs": []} for piece in thirds(part["text"]))
                events += [("output_text.delta", place | delta) for delta in deltas]
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append((whole["status"], {"response": last or whole}))
        numbered = (
            {"type": f"response.{kind}", "sequence_number": number} | event
            for number, (kind, event) in enumerate(events)
        )
        return sse(numbered, named=True)


class MessagesWire(Wire):
    path = api = "messages"
    body = {"messages": [{"role": "user", "content": "Go."}], "max_tokens": 50}
    longest_reply = 64000

    def objection(self, request):
        from anthropic.types import message_create_params as sdk

        known = {*sdk.MessageCreateParamsStreaming.__annotations__, "temperature"}
        for name in request.keys() - known:
            return f"{name}: Extra inputs are not permitted"
        if "anthropic-version" not in request.headers or "max_tokens" not in request:
            return "anthropic-version and max_tokens are required"
        if request["max_tokens"] > self.longest_reply:
            most = f"{self.longest_reply}, which is the maximum allowed number of output tokens"
            return f"max_tokens: {request['max_tokens']} > {most}"
        if request.get("temperature", 0) > 1:
            return "temperature: range: 0..1"
        if any(
            word in json.dumps(request.get("output_config", ""))
            for word in ('"minimum":', '"maxLength":')
        ):
            return "output_config.format.schema: a bound is not supported"
        if any(
            "input_schema" not in tool and "type" not in tool for tool in request.get("tools", ())
        ):
            return "tools.0.input_schema: Field required"
        used = set()
        for turn in request["messages"]:
            if turn.keys() != {"role", "content"} or turn["role"] not in ("user", "assistant"):
                return "messages: Unexpected role or field"
            blocks = [] if isinstance(turn["content"], str) else turn["content"]
            kinds = {
                "text",
                "image",
                "document",
                "thinking",
                "tool_use",
                "tool_result",
                "compaction",
            }
            if any(b["type"] not in kinds or b.get("text") == "" for b in blocks):
                return "messages: a block is empty, or of an unknown type"
            if used != {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}:
                return "Each `tool_use` block must have a `tool_result` block in the next message."
            used = {block["id"] for block in blocks if block["type"] == "tool_use"}
            if used and "thinking" in request and blocks[0].get("signature") != SIGNED:
                return "When `thinking` is enabled, a tool use must start with its thinking block."
        return None

    def whole(self, said, model):
        blocks = []
        if said.reasoning:
            blocks.append({"type": "thinking", "thinking": said.reasoning, "signature": SIGNED})
        if said.text:
            blocks.append({"type": "text", "text": said.text})
        for name, arguments in said.tools:
            use = {"id": f"toolu_{uuid4().hex}", "name": name, "input": arguments}
            blocks.append({"type": "tool_use"} | use)
        finish = "max_tokens" if said.is_cut else "tool_use" if said.tools else "end_turn"
        about = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 30}
        return about | {
            "content": blocks,
            "stop_reason": finish,
            "stop_sequence": None,
            "usage": usage,
        }

    def stream(self, whole):
        usage = whole["usage"]
        begun = whole | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
        events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
        for index, block in enumerate(whole["content"]):
            if (kind := block["type"]) == "tool_use":
                start, pieces = block | {"input": {}}, thirds(json.dumps(block["input"]))
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            else:
                start = block | dict.fromkeys(block.keys() - {"type"}, "")
                deltas = [{"type": f"{kind}_delta", kind: piece} for piece in thirds(block[kind])]
                deltas += [{"type": "signature_delta", "signature": SIGNED}] * (kind == "thinking")
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events.append({"type": "content_block_stop", "index": index})
        end = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        events.append({"type": "message_delta", "delta": end, "usage": {"output_tokens": 30}})
        return sse([*events, {"type": "message_stop"}], named=True)


class CompletionsWire(Wire):
    path, body = "completions", {"prompt": "Go."}

    def whole(self, said, model):
        choice = {
            "index": 0,
            "text": said.text,
            "finish_reason": "length" if said.is_cut else "stop",
        }
        usage = {"prompt_tokens": 100, "completion_tokens": 30, "total_tokens": 130}
        about = {"id": uuid4().hex, "object": "text_completion", "created": 1, "model": model}
        return about | {"choices": [choice], "usage": usage}

    def stream(self, whole):
        [choice] = whole["choices"]
        parts = [choice | {"text": text, "finish_reason": None} for text in thirds(choice["text"])]
        chunks = [whole | {"choices": [part], "usage": None} for part in parts]
        return [*sse([*chunks, whole | {"choices": [choice | {"text": ""}]}]), "data: [DONE]\n\n"]


class GeminiWire(Wire):
    body = {"contents": [{"role": "user", "parts": [{"text": "Go."}]}]}

    def __call__(self, request):
        model, _, method = request.path.rpartition("/models/")[2].partition(":")
        for name in request.keys() & {"stream", "model"}:
            return invalid(f'Invalid JSON payload received. Unknown name "{name}".')
        said = self.script(request | {"model": model})
        parts = [{"text": piece, "thought": True} for piece in thirds(said.reasoning or "")]
        parts += [{"text": piece} for piece in thirds(said.text)]
        parts += [{"functionCall": {"name": name, "args": given}} for name, given in said.tools]
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 20, "thoughtsTokenCount": 10}

        def chunk(parts, **end):
            candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **end}
            return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}

        end = {"finishReason": "MAX_TOKENS" if said.is_cut else "STOP"}
        if method.startswith("generateContent"):
            return Response(chunk(parts, **end))
        chunks = [*(chunk([part]) for part in parts[:-1]), chunk(parts[-1:], **end)]
        if "alt=sse" not in method:
            return Response(chunks)
        return Stream([f"data: {json.dumps(each)}\r\n\r\n" for each in chunks])


class OllamaWire(Wire):
    body = ChatWire.body

    def __call__(self, request):
        said = self.script(request)

        def line(content="", thinking=None, calls=(), **end):
            fields = {"thinking": thinking} if thinking else {}
            if request.path.endswith("/api/generate"):
                fields["response"] = content
            else:
                tools = [{"function": {"name": n, "arguments": given}} for n, given in calls]
                message = {"role": "assistant", "content": content, **fields}
                fields = {"message": message | ({"tool_calls": tools} if tools else {})}
            about = {"model": request["model"], "created_at": "2026-01-01T00:00:00Z"}
            return about | fields | {"done": bool(end)} | end

        reason = "length" if said.is_cut else "stop"
        end = {"done_reason": reason, "prompt_eval_count": 100, "eval_count": 30}
        if request.get("stream") is False:
            return Response(line(said.text, said.reasoning, said.tools, **end))
        lines = [line(thinking=piece) for piece in thirds(said.reasoning or "")]
        lines += [*map(line, thirds(said.text)), line(calls=said.tools), line(**end)]
        return Stream([json.dumps(each) + "\n" for each in lines], "application/x-ndjson")


WIRES = [ChatWire, ResponsesWire, MessagesWire]  # those that a scenario can ask through
