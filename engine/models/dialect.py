"""Fits a request to what one model's server accepts. The log keeps the request as it was asked."""

import json
import re
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from simledger.engine.models.failures import Rejection
from simledger.engine.questions import OUTPUT_CAPS, Request

_DROPPABLE = ("seed", "temperature")
_UNSUPPORTED = re.compile(
    r"unsupported|not support|not allowed|not permitted|unrecogni[sz]ed|unknown|unexpected|extra"
    r"|only the default|unavailable|deprecated"
)


class Dialect:
    """Starts as OpenAI's own, and gives way a step at a time when the server objects."""

    def __init__(self) -> None:
        self.adaptations: set[str] = set()

    def body(self, request: Request, model: str, output_cap: int | None) -> dict[str, Any]:
        params = dict(request.params)
        params |= params.pop("extra_body", None) or {}
        body = {"model": model, "messages": request.messages, "seed": request.seed} | params
        if output_cap and not any(body.get(name) for name in OUTPUT_CAPS):
            body["max_tokens"] = output_cap  # the spelling that no server ignores
        if request.schema:
            body |= self._asking_for(request.schema, request.messages)
        for name in _DROPPABLE:
            if f"no {name}" in self.adaptations:
                body.pop(name, None)
        for old, new in OUTPUT_CAPS, OUTPUT_CAPS[::-1]:
            if f"no {old}" in self.adaptations and old in body:
                body[new] = body.pop(old)
        return body

    def adaptation_for(self, rejection: Rejection, body: dict[str, Any]) -> str | None:
        """What to give up so that the server may take `body`, if the fault is one of dialect."""
        words = f"{rejection.param} {rejection.message}".lower()
        form = body.get("response_format", {}).get("type")
        if form and re.search(r"response_format|json_schema|json_object", words):
            return f"no {form}"
        name = unsupported_in(rejection, [n for n in (*_DROPPABLE, *OUTPUT_CAPS) if n in body])
        return name and f"no {name}"

    def _asking_for(self, schema: dict[str, Any], messages: list[dict[str, Any]]) -> dict[str, Any]:
        if "no json_schema" not in self.adaptations:
            strict = schema.get("type") == "object" and _has_strict_form(schema)
            sent = _close(deepcopy(schema)) if strict else schema
            described = {"name": "reply", "schema": sent, "strict": strict}
            return {"response_format": {"type": "json_schema", "json_schema": described}}
        wish = f"\n\nReply with JSON alone, fitting this schema: {json.dumps(schema)}"
        *earlier, last = messages
        content = last.get("content") or ""
        content = (
            [*content, {"type": "text", "text": wish}] if type(content) is list else content + wish
        )
        asking: dict[str, Any] = {"messages": [*earlier, last | {"content": content}]}
        if "no json_object" not in self.adaptations:
            asking["response_format"] = {"type": "json_object"}
        return asking


def unsupported_in(rejection: Rejection, params: Iterable[str]) -> str | None:
    """The parameter that the server says it does not know. One out of range is another matter."""
    words = f"{rejection.param} {rejection.message}".lower()
    named = (name for name in params if re.search(rf"\b{re.escape(name)}\b", words))
    return next(named, None) if _UNSUPPORTED.search(words) else None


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
