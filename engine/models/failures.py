"""What a server's failure means: try again, drop this one request, or stop the run."""

import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from simledger.events.errors import Stopped

_SPENT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_not_active|spend_limit_exceeded"
    r"|credit balance is too low"
)
_BAD_KEY = re.compile(
    r"invalid_api_key|(invalid|incorrect) api.key|api.key.{0,12}(not valid|invalid)"
)
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|not a valid model"
    r"|model\b.{0,100}\b(not found|not exist)"
)
_NO_IMAGES = re.compile(r"image input")  # a 500 from llama.cpp and Ollama, a 404 from OpenRouter
_REQUEST_ID = re.compile(r"\breq[_-]\w{6,}|\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b")
_TOO_LONG = re.compile(r"context_length_exceeded|exceed_context_size|maximum context length")


@dataclass
class PassingFailure(Exception):
    """Worth another try. `maybe_billed` if the server may have done the work all the same."""

    message: str
    retry_after_s: float | None = None
    maybe_billed: bool = False
    max_retries: int = sys.maxsize

    def __str__(self) -> str:
        return self.message


@dataclass
class Rejection(Exception):
    """The server will not take this one request."""

    message: str
    param: str = ""


def failure_of(
    status: int, body: Any, headers: Mapping[str, str], address: str, model: str
) -> Exception:
    """`body` is the error's JSON or text, with its secrets gone."""
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    message = " ".join(str(fields.get("message") or error or "no reason given").split())[:500]
    message = _REQUEST_ID.sub("[id]", message)  # a rejection is logged, and equal runs must agree
    clues = f"{fields.get('type')} {fields.get('code')} {message}".lower()
    said = f"{address} answered {status}: {message}"
    if status < 300 and isinstance(fields.get("code"), int):  # a gateway's error inside a 200
        status = fields["code"]
    if status == 402 or _SPENT.search(clues):
        return Stopped(f"The account's quota is spent. {said}\nAdd credit to go on.")
    if status in (401, 403) or _BAD_KEY.search(clues):
        return Stopped(f"The key was refused. {said}\nCheck it, and --api-key-env.")
    if _NO_IMAGES.search(clues):
        return Rejection(message)
    if status in (404, 405, 501) or (status < 500 and _NO_MODEL.search(clues)):
        return Stopped(
            f"The model {model!r} was not found. {said}\n"
            "Check its name, and the base URL, which usually ends in /v1."
        )
    if status in (400, 413, 415, 422) or _TOO_LONG.search(clues):
        return Rejection(message, str(fields.get("param") or ""))
    if status < 300 or status in (408, 409, 429) or status >= 500:
        return PassingFailure(said, _retry_after_s(headers), maybe_billed=status == 504)
    return Stopped(said)


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def warn(event: str, **details: object) -> None:
    """A diagnostic on stderr. Values are printed by `repr`, so a server's text stays text."""
    import structlog

    renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
    structlog.wrap_logger(structlog.PrintLogger(sys.stderr), [renderer]).warning(event, **details)
