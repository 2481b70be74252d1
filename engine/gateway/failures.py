"""What a provider's failure means: try again, an outcome of this one request, or stop the run.

A failure becomes an outcome only if it is known to concern that request. Statuses and error codes
decide first, and prose only where providers give nothing else.
"""

import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

from simledger.engine.gateway.journal import Receipt
from simledger.engine.gateway.requests import EmbeddingResponse, Response
from simledger.events.core import Outcome
from simledger.events.errors import Stopped

_SPENT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_not_active|spend_limit_exceeded"
    r"|budget_exceeded|credit balance is too low|reached your specified .{0,20}usage limits"
)
_DAILY_QUOTA = re.compile(r"per.?day|daily")
_BAD_KEY = re.compile(
    r"invalid_api_key|(invalid|incorrect|pass a valid) api.key|api.key.{0,12}(not valid|invalid)"
)
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|not a valid model"
    r"|model\b.{0,100}\b(not found|not exist)"
)
_FILTERED_CODES = re.compile(r"content_filter|content_policy_violation|invalid_prompt")
_FILTERED_PROSE = re.compile(r"content exists risk|blocked by content filtering")
_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|context_?window_?exceeded|request_too_large"
    r"|maximum (context|model) length|(prompt|input) is too long|string_above_max_length"
    r"|exceeds? (the )?(available )?context|input token count.{0,40}exceeds"
    r"|reduce the length of the messages|`inputs` tokens \+ `max_new_tokens`"
)
# A 500 from llama.cpp and Ollama, a 404 from OpenRouter, a 400 from OpenAI.
_NO_IMAGES = re.compile(r"image input|image_url is only")
_BAD_GENERATION = re.compile(r"json_validate_failed|tool_use_failed|output_parse_failed")
_BAD_TOOL_CALL = re.compile(r"error parsing tool call: raw='(.*)")  # a 500 from Ollama
_CUT = re.compile(r"model output limit was reached|max completion tokens reached")
_REQUEST_ID = re.compile(r"\breq[_-]\w{6,}|\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b")

_FINISHES: dict[Outcome, str] = {
    "ok": r"stop|tool_calls?|function_call|end_turn|stop_sequence|tool_use|eos(_token)?|completed?",
    "truncated": r"length|model_length|max_(output_)?tokens|model_context_window_exceeded",
    "refused": r"content_filter.*|refusal|safety|recitation|prohibited_content|blocklist|spii",
    "invalid": rf".*malformed_function_call|{_BAD_GENERATION.pattern}",
}
_TRANSIENT_FINISHES = ("error", "insufficient_system_resource", "abort")


@dataclass
class TransientFailure(Exception):
    """Worth another try. `maybe_billed` if the server may have done the work all the same."""

    message: str
    retry_after_s: float | None = None
    maybe_billed: bool = False
    max_retries: int = sys.maxsize
    receipt: Receipt | None = None
    cause: str | None = None  # the server's words, if this one request may be what it fails on

    def __str__(self) -> str:
        return self.message


@dataclass
class UnknownFailure(Exception):
    """We cannot tell whether it concerns this request alone, so the user must say."""

    message: str
    cause: str  # the provider's own words, to log if the user says so
    receipt: Receipt | None = None
    response: Response | EmbeddingResponse | None = None  # to log, if it is more than the cause


@dataclass
class ProviderError(Exception):
    """An error that a server sent, in whichever of the providers' shapes."""

    status: int
    message: str
    codes: str  # its type, code and status, in lower case
    fields: dict[str, Any]
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, status: int, body: Any, headers: Mapping[str, str]) -> "ProviderError":
        """`body` is the error's JSON or text, with its secrets gone."""
        if isinstance(body, list) and body:  # Google wraps it in a list
            body = body[0]
        error = body.get("error", body) if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {"message": error}
        message = str(fields.get("message") or error or "no reason given")
        if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
            message += f": {metadata['raw']}"  # OpenRouter passes on its host's error
        # A rejection is logged, and equal runs must log the same.
        message = _REQUEST_ID.sub("[id]", " ".join(message.split())[:800])
        if status < 300 and isinstance(fields.get("code"), int):  # an error inside a 200
            status = fields["code"]
        codes = " ".join(str(fields.get(name) or "") for name in ("type", "code", "status"))
        return cls(status, message, codes.lower(), fields, headers)

    @property
    def words(self) -> str:
        return f"{self.codes} {self.fields.get('param') or ''} {self.message}".lower()

    def as_response(self) -> Response | None:
        """The call's outcome, if the error is known to concern this request alone."""
        words, metadata = self.words, self.fields.get("metadata")
        if self.status in (401, 402, 429) or _SPENT.search(words) or "rate_limit" in self.codes:
            return None
        generated = str(self.fields.get("failed_generation") or "")
        if _CUT.search(f"{words} {generated}"):
            return Response(finish_reason="length", outcome="truncated")
        if found := _BAD_GENERATION.search(self.codes):
            return Response(generated, finish_reason=found[0], outcome="invalid")
        if found := _BAD_TOOL_CALL.search(str(self.fields.get("message"))):
            text = found[1].rpartition("', err=")[0] or found[1]
            return Response(text, finish_reason="tool_use_failed", outcome="invalid")
        is_moderated = self.status == 403 and isinstance(metadata, dict) and "reasons" in metadata
        if is_moderated or _FILTERED_CODES.search(self.codes) or _FILTERED_PROSE.search(words):
            return Response(self.message, outcome="refused")
        if self.status == 413 or _TOO_LONG.search(words) or _NO_IMAGES.search(words):
            return Response(self.message, outcome="rejected")
        return None

    def as_failure(self, address: str, model: str, key_variable: str | None = None) -> Exception:
        status, words, wait_s = self.status, self.words, _retry_after_s(self.headers)
        said = f"{address} answered {status}: {self.message}"
        if status == 402 and wait_s is not None:  # OpenRouter's limit on spending in flight
            return TransientFailure(said, wait_s)
        if status == 402 or _SPENT.search(words):
            return Stopped(f"The account's quota is spent. {said}\nAdd credit to go on.")
        if status == 429 and _DAILY_QUOTA.search(f"{words} {self.fields.get('details')}".lower()):
            return Stopped(f"The account's daily quota is spent. {said}\nWait, or raise it.")
        if status == 401 or _BAD_KEY.search(words):
            step = f"Check {key_variable}." if key_variable else "Check it, and --api-key-env."
            return Stopped(f"The key was refused. {said}\n{step}")
        if status in (404, 405, 501) or (status < 500 and _NO_MODEL.search(words)):
            return Stopped(
                f"The model {model!r} was not found. {said}\n"
                "Check its name, and the base URL, which usually ends in /v1."
            )
        if status < 300 or status in (408, 409, 429, 498) or status >= 500:
            cause = self.message if status == 500 else None
            return TransientFailure(said, wait_s, maybe_billed=status == 504, cause=cause)
        return UnknownFailure(said, self.message)


def outcome_of(finish_reason: str | None) -> Outcome | None:
    """None for a reason that we do not know. Some servers and most functions give none at all."""
    if not finish_reason or finish_reason == "stop":
        return "ok"
    reason = finish_reason.lower()
    return next((name for name, known in _FINISHES.items() if re.fullmatch(known, reason)), None)


def unfinished(finish_reason: str | None, source: str, receipt: Receipt | None) -> Exception:
    """The failure for a finish reason that has no outcome."""
    cause = f"The reply ended with the finish reason {finish_reason!r}."
    if str(finish_reason).lower() in _TRANSIENT_FINISHES:
        message = f"{source} broke off. {cause}"
        return TransientFailure(message, maybe_billed=True, receipt=receipt, cause=cause)
    return UnknownFailure(f"{source} gave a reply that may not be whole. {cause}", cause, receipt)


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def warn(message: str) -> None:
    """Print a line on stderr. It may quote a server, so control characters are escaped."""
    print("".join(c if c.isprintable() else repr(c)[1:-1] for c in message), file=sys.stderr)


class Warnings:
    """Gives each warning once, however many calls meet the same thing."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)
