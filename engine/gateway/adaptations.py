"""Fitting a request to what its server accepts. The log keeps the request as it was asked.

Every request starts from its provider's known adaptations, and gains more only when the server
objects to it. So what is sent never depends on which other call came first.
"""

import json
import re
from collections.abc import Iterable, Set
from copy import deepcopy
from typing import Any

from simledger.engine.gateway.failures import ProviderError, UnknownFailure
from simledger.engine.gateway.requests import OUTPUT_CAPS, SENT_BACK, Request, flat_params
from simledger.events.encoding import encode_sorted

SCHEMA_IN_PROMPT = "schema in prompt"
NO_BUDGET_CAP = "no budget cap"

_SMALLEST_OUTPUT_LIMIT = 4096  # tokens. A cap up to this is not suspected without a reason.
_DROPPABLE = ("seed", "temperature")
_UNSUPPORTED = re.compile(
    r"unsupported|not support|not allowed|not permitted|unrecogni[sz]ed|unknown|unexpected|extra"
    r"|only the default|unavailable|deprecated"
    r"|(only|must be|exactly|set to) 1(\.0)?\b(?!\.\d| or)"
)
_ABOUT_THE_CAP = re.compile(
    r"max_?(new_|output_?|completion_)?tokens|context.(length|window|size|limit)"
    r"|maximum model length|request too large"
)


def shape_of(request: Request, has_cap: bool) -> bytes:
    """The request without its text. A server that objects to one of a shape objects to all."""
    kinds: set[str] = set()
    for message in request.messages:
        kinds |= {*message, str(message.get("role"))}
        if isinstance(content := message.get("content"), list):
            kinds |= {str(part.get("type")) for part in content if isinstance(part, dict)}
    last_role = [message.get("role") for message in request.messages[-1:]]
    return encode_sorted((request.params, request.schema, has_cap, sorted(kinds), last_role))


def body_of(
    request: Request, model: str, adaptations: Set[str], budget_cap: int | None
) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model, "messages": request.messages, "seed": request.seed}
    body |= flat_params(request.params)
    if budget_cap and NO_BUDGET_CAP not in adaptations:
        body["max_tokens"] = budget_cap  # the spelling that no server ignores
    if request.schema:
        body |= _asking_for(request.schema, request.messages, adaptations)
    if not adaptations:
        return body
    for name in _DROPPABLE:
        if f"no {name}" in adaptations:
            body.pop(name, None)
    if foreign := {name for name in SENT_BACK if f"no {name}" in adaptations}:
        body["messages"] = [
            {name: value for name, value in message.items() if name not in foreign}
            for message in body["messages"]
        ]
    if "random_seed" in adaptations and "seed" in body:
        body.setdefault("random_seed", body.pop("seed"))
    for old, new in OUTPUT_CAPS, OUTPUT_CAPS[::-1]:
        if f"no {old}" in adaptations and old in body:
            body[new] = body.pop(old)
    return body


def adaptation_for(error: ProviderError, body: dict[str, Any]) -> str | None:
    """The change that the server asks for, if it objects only to a parameter or a field."""
    if error.status not in (400, 415, 422):
        return None
    form = wanted.get("type") if isinstance(wanted := body.get("response_format"), dict) else None
    if form and re.search(r"response.format|response_?schema|json_schema|json_object", error.words):
        return f"no {form}"
    sent = [name for name in (*_DROPPABLE, *OUTPUT_CAPS) if name in body]
    # A chat may hold another provider's turns, with fields that only that provider takes.
    sent += [name for name in SENT_BACK if any(name in each for each in body.get("messages", ()))]
    name = unsupported_in(error, sent)
    return name and f"no {name}"


def refuses_cap(error: ProviderError, cap: int) -> bool:
    """Whether the budget's cap may be the cause, so that the request must be tried without it."""
    # An ordinary rate limit may mention the cap too, and will pass.
    if error.status == 429 or (error.status == 402 and "retry-after" in error.headers):
        return "request too large" in error.words
    if (response := error.as_response()) and response.outcome == "rejected":
        return True
    if error.status in (400, 402, 413, 422) and _ABOUT_THE_CAP.search(error.words):
        return True
    # Some servers say only "invalid request". Asking again without the cap tells if it was that.
    is_unexplained = response is None and isinstance(error.as_failure("", ""), UnknownFailure)
    return error.status in (400, 422) and is_unexplained and cap > _SMALLEST_OUTPUT_LIMIT


def unsupported_in(error: ProviderError, params: Iterable[str]) -> str | None:
    """The parameter that the server says it does not know. One out of range is another matter."""
    named = (name for name in params if re.search(rf"\b{re.escape(name)}\b", error.words))
    return next(named, None) if _UNSUPPORTED.search(error.words) else None


def _asking_for(
    schema: dict[str, Any], messages: list[dict[str, Any]], adaptations: Set[str]
) -> dict[str, Any]:
    asking: dict[str, Any] = {}
    if "no json_schema" not in adaptations:
        strict = schema.get("type") == "object" and _has_strict_form(schema)
        sent = _close(deepcopy(schema)) if strict else schema
        described = {"name": "reply", "schema": sent, "strict": strict}
        asking["response_format"] = {"type": "json_schema", "json_schema": described}
    elif "no json_object" not in adaptations and schema.get("type") == "object":
        asking["response_format"] = {"type": "json_object"}
    if adaptations & {"no json_schema", SCHEMA_IN_PROMPT}:
        wish = f"\n\nReply with JSON alone, fitting this schema: {json.dumps(schema)}"
        *earlier, last = messages
        content = last.get("content") or ""
        content = (
            [*content, {"type": "text", "text": wish}] if type(content) is list else content + wish
        )
        asking["messages"] = [*earlier, last | {"content": content}]
    return asking


def _parts_of(node: dict[str, Any]) -> list[dict[str, Any]]:
    named = (*node.get("properties", {}).values(), *node.get("$defs", {}).values())
    return [*named, *node.get("anyOf", ()), *([node["items"]] if "items" in node else ())]


def _has_strict_form(node: dict[str, Any]) -> bool:
    """OpenAI's strict mode takes no untyped value, no tuple and no dict with free keys."""
    has_free_keys = node.get("type") == "object" and "properties" not in node
    if not node or has_free_keys or "prefixItems" in node:
        return False
    return all(map(_has_strict_form, _parts_of(node)))


def _close(node: dict[str, Any]) -> dict[str, Any]:
    """Make every object refuse other fields and require all of its own, in place."""
    if "properties" in node:
        node |= {"required": list(node["properties"]), "additionalProperties": False}
    for part in _parts_of(node):
        _close(part)
    return node
