"""A mock of each known provider's Chat Completions API, from its docs, source and bug reports.

Each one checks the key, refuses what the provider refuses, and answers in the provider's shape.
Ids and clocks are random, so two logs are never equal by luck.
"""

import json
import re
import time
from uuid import uuid4

from fake_server import Response, error

THOUGHT = "Two and three make five."
SIGNATURE = "c2lnbmVk"
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}


class Service:
    """`failures` maps a prompt to the provider's answer to it, and what must come of that."""

    name = address = variable = model = ""
    rates = None  # dollars for a million tokens in and out, in genai-prices
    reasoning, reasoning_tokens = THOUGHT, None
    caps = ("max_tokens", "max_completion_tokens")  # the spellings that it obeys
    longest_reply = 32768
    obeys_schema = True
    failures = {}

    def __init__(self):
        self.key = f"{self.name}-key-0123456789abcdef"
        self.caps_obeyed = []

    def __call__(self, request):
        if self.variable and request.headers.get("authorization") != f"Bearer {self.key}":
            return self.bad_key
        if request["model"] != self.model:
            return self.no_model
        if objection := self.objection(request):
            return objection
        cap = next((request[name] for name in self.caps if name in request), None)
        if cap and cap > self.longest_reply:
            return self.cap_too_large
        self.caps_obeyed.append(cap)
        last = request["messages"][-1]
        if last["content"] in self.failures:
            return self.failures[last["content"]][0]
        message, finish = {"role": "assistant", "content": "5"}, "stop"
        form = request.get("response_format", {}).get("type")
        if last["role"] == "tool":
            [call] = request["messages"][-2]["tool_calls"]
            if call["id"] != last["tool_call_id"]:
                return error(400, "A tool message must answer a tool call.")
            message["content"] = f"It is {last['content']}."
        elif "tools" in request:
            function = {"name": "add", "arguments": '{"terms": [2, 3]}'}
            call = {"id": f"call_{uuid4().hex}", "type": "function", "function": function}
            message, finish = message | {"content": None, "tool_calls": [call]}, "tool_calls"
        elif "amount" in last["content"] or (self.obeys_schema and form == "json_schema"):
            message["content"] = '{"amount": 5}'
        choice = {"index": 0, "message": message, "finish_reason": finish}
        body = {"id": uuid4().hex, "object": "chat.completion", "created": time.time_ns()}
        body |= {"model": f"{self.model}-0613", "choices": [choice], "usage": dict(USAGE)}
        self.shape(body, choice, message, request)
        return Response(body)

    def objection(self, request):
        return None

    def shape(self, body, choice, message, request):
        """Add the provider's own fields to a reply."""


def ending(finish_reason, content="Half a", **choice):
    message = {} if content is None else {"message": {"role": "assistant", "content": content}}
    choices = [{"index": 0, "finish_reason": finish_reason, **message, **choice}]
    return Response({"choices": choices, "usage": USAGE})


def invalid(message, status=400, **fields):
    return error(status, message, **{"type": "invalid_request_error"} | fields)


def tool_turns(request):
    return [message for message in request["messages"] if message.get("tool_calls")]


class OpenAI(Service):
    """The openai SDK's types, and the guides to errors and to reasoning models."""

    name, address, variable = "openai", "https://api.openai.com/v1", "OPENAI_API_KEY"
    model, rates = "gpt-5", (1.25, 10)
    reasoning, reasoning_tokens = None, 64
    bad_key = invalid("Incorrect API key provided: sk-***.", 401, code="invalid_api_key")
    no_model = invalid("The model `x` does not exist.", 404, code="model_not_found")
    cap_too_large = invalid("max_tokens is too large. This model supports at most 32768.")
    failures = {
        "long": (invalid("Input exceeds the limit.", code="context_length_exceeded"), "rejected"),
        "flagged": (invalid("Your prompt was flagged.", code="invalid_prompt"), "refused"),
        "filtered": (ending("content_filter", ""), "refused"),
        "spent": (error(429, "You exceeded your quota.", code="insufficient_quota"), "stop"),
        "region": (invalid("Country not supported", 403, code="unsupported_country"), "stop"),
        "busy": (error(429, "Rate limit reached (RPM).", code="rate_limit_exceeded"), "retry"),
    }

    def objection(self, request):
        if "max_tokens" in request:
            words = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            return invalid(words, param="max_tokens", code="unsupported_parameter")
        if request.get("temperature", 1) != 1:
            words = "Unsupported value: 'temperature'. Only the default (1) value is supported."
            return invalid(words, param="temperature", code="unsupported_value")
        return None

    def shape(self, body, choice, message, request):
        message |= {"refusal": None, "annotations": []}
        body |= {"service_tier": "default", "system_fingerprint": uuid4().hex}
        body["usage"]["completion_tokens_details"] = {"reasoning_tokens": 64}


class AnthropicChat(Service):
    """Its page on the OpenAI SDK: response_format and seed are ignored, and thinking is hidden."""

    name, address, variable = "anthropic", "https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"
    model, rates = "claude-haiku-4-5", (1, 5)
    reasoning, obeys_schema = None, False
    bad_key = invalid("Invalid Anthropic API Key", 401, code="authentication_error")
    no_model = invalid("model: x", 404, code="not_found_error")
    cap_too_large = invalid("max_tokens: 131072 > 32768, which is the maximum allowed number")
    failures = {
        "long": (invalid("prompt is too long: 210000 tokens > 200000 maximum"), "rejected"),
        "filtered": (invalid("Output blocked by content filtering policy"), "refused"),
        "limit": (invalid("You have reached your specified API usage limits."), "stop"),
        "spent": (invalid("Your credit balance is too low to access the API."), "stop"),
        "busy": (error(529, "Overloaded", type="overloaded_error"), "retry"),
    }


def google_error(code, status, message, **more):
    return Response([{"error": {"code": code, "message": message, "status": status, **more}}], code)


def google_quota(name):
    details = [{"violations": [{"quotaId": f"GenerateRequests{name}PerProjectPerModel"}]}]
    return google_error(429, "RESOURCE_EXHAUSTED", "You exceeded your quota.", details=details)


class Google(Service):
    """Gemini's pages on OpenAI compatibility and thought signatures. Errors come in a list."""

    name, variable = "google", "GEMINI_API_KEY"
    address = "https://generativelanguage.googleapis.com/v1beta/openai"
    model, rates, reasoning_tokens = "gemini-2.5-flash", (0.3, 2.5), 60
    bad_key = google_error(400, "INVALID_ARGUMENT", "Please pass a valid API key")
    no_model = google_error(404, "NOT_FOUND", "models/x is not found for API version v1main")
    cap_too_large = google_error(400, "INVALID_ARGUMENT", "It has a maxOutputTokens value of 1e5")
    failures = {
        "long": (
            google_error(400, "INVALID_ARGUMENT", "The input token count (2845475) exceeds it."),
            "rejected",
        ),
        "filtered": (ending("content_filter: PROHIBITED_CONTENT", None), "refused"),
        "malformed": (ending("function_call_filter: MALFORMED_FUNCTION_CALL", None), "invalid"),
        "region": (google_error(400, "FAILED_PRECONDITION", "Location is not supported."), "stop"),
        "daily": (google_quota("PerDay"), "stop"),
        "busy": (google_quota("PerMinute"), "retry"),
    }

    def objection(self, request):
        if "seed" in request:
            words = 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'
            return google_error(400, "INVALID_ARGUMENT", words)
        if any(SIGNATURE not in json.dumps(turn["tool_calls"]) for turn in tool_turns(request)):
            words = "Function call is missing a thought_signature."
            return google_error(400, "INVALID_ARGUMENT", words)
        return None

    def shape(self, body, choice, message, request):
        """As with `include_thoughts`. Thinking counts only in the total."""
        body["usage"]["completion_tokens"] = 40
        message["content"] = f"<thought>{THOUGHT}</thought>{message['content'] or ''}"
        message["extra_content"] = {"google": {"thought": True}}
        for call in message.get("tool_calls", ()):
            call["extra_content"] = {"google": {"thought_signature": SIGNATURE}}


class DeepSeek(Service):
    """Its API reference, and its guide to thinking mode."""

    name, address, variable = "deepseek", "https://api.deepseek.com", "DEEPSEEK_API_KEY"
    model, rates, reasoning_tokens = "deepseek-chat", (0.14, 0.28), 64
    caps = ("max_tokens",)
    bad_key = error(401, "Authentication Fails, Your api key: **** is invalid")
    no_model = invalid("Model Not Exist")
    cap_too_large = invalid("Invalid max_tokens value, the valid range of max_tokens is [1, 32768]")
    failures = {
        "long": (invalid("This model's maximum context length is 131072 tokens."), "rejected"),
        "filtered": (invalid("Content Exists Risk"), "refused"),
        "spent": (error(402, "Insufficient Balance", type="unknown_error"), "stop"),
        "busy": (ending("insufficient_system_resource"), "retry"),
    }

    def objection(self, request):
        if request.get("response_format", {}).get("type") == "json_schema":
            return invalid("This response_format type is unavailable now")
        if any("reasoning_content" not in turn for turn in tool_turns(request)):
            return invalid("The `reasoning_content` in the thinking mode must be passed back.")
        return None

    def shape(self, body, choice, message, request):
        message["reasoning_content"] = "" if "tool_calls" in message else THOUGHT  # may be empty
        body["usage"] |= {"prompt_cache_hit_tokens": 0, "prompt_cache_miss_tokens": 1000}
        body["usage"]["completion_tokens_details"] = {"reasoning_tokens": 64}


class OpenRouter(Service):
    """Its pages on errors, reasoning tokens and usage. This host ignores response_format."""

    name, address, variable = "openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"
    model, rates, obeys_schema = "openai/gpt-oss-120b", (0.07, 0.3), False
    bad_key = error(401, "User not found.", code=401)
    no_model = error(400, "x is not a valid model ID", code=400)
    cap_too_large = error(402, "This request requires more credits, or fewer max_tokens.", code=402)
    failures = {
        "long": (error(400, "This endpoint's maximum context length is 8192 tokens."), "rejected"),
        "flagged": (error(403, "Flagged", code=403, metadata={"reasons": ["violence"]}), "refused"),
        "limit": (error(403, "Key limit exceeded", code=403), "stop"),
        "host": (error(400, "Provider returned error", metadata={"raw": "Suspended"}), "stop"),
        "daily": (error(429, "Rate limit exceeded: free-models-per-day", code=429), "stop"),
        "in flight": (error(402, "Too much in flight", {"Retry-After": "0"}, code=402), "retry"),
        "malformed": (
            ending("error", "", native_finish_reason="MALFORMED_FUNCTION_CALL"),
            "invalid",
        ),
        "broke off": (ending("error"), "retry"),
        "host down": (ending(None, error={"code": 502, "message": "Disconnected"}), "retry"),
    }

    def objection(self, request):
        """A Gemini signature is tied to its tool call by the call's id."""
        for turn in tool_turns(request):
            signed = [detail.get("id") for detail in turn.get("reasoning_details", ())]
            if turn["tool_calls"][0]["id"] not in signed:
                raw = "Function call is missing a thought_signature."
                return error(400, "Provider returned error", metadata={"raw": raw})
        return None

    def shape(self, body, choice, message, request):
        details = [{"type": "reasoning.text", "text": THOUGHT}]
        for call in message.get("tool_calls", ()):
            details.append({"type": "reasoning.encrypted", "data": SIGNATURE, "id": call["id"]})
        message |= {"reasoning": THOUGHT, "reasoning_details": details}
        choice["native_finish_reason"] = "STOP"
        body["usage"] |= {"cost": 0.0001, "is_byok": False}


def groq_failed(code, text):
    return invalid("Failed. See 'failed_generation'.", code=code, failed_generation=text)


class Groq(Service):
    """Its API reference and its pages on reasoning, errors and rate limits."""

    name, address, variable = "groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY"
    model, rates = "openai/gpt-oss-120b", (0.33, 0.71)
    bad_key = invalid("Invalid API Key", 401, code="invalid_api_key")
    no_model = invalid("The model `x` does not exist.", 404, code="model_not_found")
    cap_too_large = invalid("Please reduce the length of the messages or completion.")
    failures = {
        "long": (cap_too_large, "rejected"),
        "bad json": (groq_failed("json_validate_failed", '{"amount": }'), "invalid"),
        "bad tool": (groq_failed("tool_use_failed", "<function=add{"), "invalid"),
        "tier": (error(413, "Request too large (TPM)", code="rate_limit_exceeded"), "stop"),
        "daily": (error(429, "Rate limit reached on tokens per day (TPD)"), "stop"),
        "busy": (error(498, "Flex tier capacity exceeded", code="capacity_exceeded"), "retry"),
    }

    def objection(self, request):
        if any("reasoning_content" in message for message in request["messages"]):
            return invalid("'messages.1' : property 'reasoning_content' is unsupported")
        return None

    def shape(self, body, choice, message, request):
        message["reasoning"] = THOUGHT
        body |= {"service_tier": "on_demand", "x_groq": {"id": f"req_{uuid4().hex}"}}
        body["usage"]["queue_time"] = time.monotonic()


def mistral_error(status, message, kind="invalid_request_error"):
    return Response({"object": "error", "message": message, "type": kind, "code": None}, status)


class Mistral(Service):
    """Its OpenAPI file, which forbids every field that it does not list."""

    name, address, variable = "mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY"
    model, rates, caps = "mistral-small-latest", (0.15, 0.6), ("max_tokens",)
    bad_key = Response({"detail": "Unauthorized"}, 401)
    no_model = mistral_error(400, "Invalid model: x", "invalid_model")
    cap_too_large = mistral_error(400, "Too large for model with 32768 maximum context length")
    failures = {
        "long": (cap_too_large, "rejected"),
        "cut": (ending("model_length"), "truncated"),
        "order": (mistral_error(400, "Expected last role User or Tool"), "stop"),
        "busy": (mistral_error(429, "Service tier capacity exceeded for this model."), "retry"),
    }

    def objection(self, request):
        known = "model messages temperature max_tokens random_seed response_format tools"
        known += " role content tool_calls tool_call_id"
        for part in (request, *request["messages"]):
            for name in part.keys() - set(known.split()):
                fault = {"type": "extra_forbidden", "loc": ["body", name]}
                detail = [fault | {"msg": "Extra inputs are not permitted"}]
                return mistral_error(422, {"detail": detail})
        for turn in tool_turns(request):
            if not re.fullmatch(r"[a-zA-Z0-9]{9}", turn["tool_calls"][0]["id"]):
                return mistral_error(400, "Tool call id must be a-z, A-Z, 0-9, with a length of 9.")
        return None

    def shape(self, body, choice, message, request):
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]}
        message["content"] = [thinking, {"type": "text", "text": message["content"] or ""}]
        for call in message.get("tool_calls", ()):
            del call["type"]
            call["index"] = 0


class Together(Service):
    """Its API reference and error codes. DeepSeek-R1 there thinks in the text, between tags."""

    name, address, variable = "together", "https://api.together.xyz/v1", "TOGETHER_API_KEY"
    model, rates, caps = "openai/gpt-oss-120b", (0.15, 0.6), ("max_tokens",)
    bad_key = invalid("Invalid API key provided.", 401, code="invalid_api_key")
    no_model = invalid("Unable to access model x.", 404, code="model_not_available")
    cap_too_large = invalid("`inputs` tokens + `max_new_tokens` must be <= 32769.", 403)
    failures = {
        "long": (cap_too_large, "rejected"),
        "spent": (error(402, "Credit limit exceeded.", type="credit_limit"), "stop"),
        "busy": (error(503, "The server is overloaded or not ready yet."), "retry"),
    }

    def shape(self, body, choice, message, request):
        message["content"] = f"<think>\n{THOUGHT}\n</think>\n\n{message['content'] or ''}"
        choice |= {"seed": uuid4().int % 2**63}
        choice["finish_reason"] = choice["finish_reason"].replace("stop", "eos")


class Ollama(Service):
    """openai/openai.go in its source. It needs no key, and knows only `max_tokens`."""

    name, address, variable = "ollama", "http://localhost:11434/v1", None
    model, caps, longest_reply = "qwen3:8b", ("max_tokens",), 2**63
    no_model = error(404, 'model "x" not found, try pulling it first', type="not_found_error")
    failures = {
        "bad tool": (
            error(500, "error parsing tool call: raw='{\"a\":', err=unexpected end of JSON input"),
            "invalid",
        ),
        "cut": (ending("length"), "truncated"),
        "no tools": (invalid("library/gemma3 does not support tools"), "stop"),
        "busy": (error(503, "server busy, please try again.", type="api_error"), "retry"),
    }

    def shape(self, body, choice, message, request):
        message |= {"reasoning": THOUGHT, "content": message["content"] or ""}
        body["system_fingerprint"] = "fp_ollama"


SERVICES = [OpenAI, AnthropicChat, Google, DeepSeek, OpenRouter, Groq, Mistral, Together, Ollama]
