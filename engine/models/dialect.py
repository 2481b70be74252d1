"""Fits a request to what one model's server accepts. The log keeps the request as it was asked."""

import json
import re
from typing import Any

from simledger.engine.models.failures import Rejection
from simledger.engine.questions import Request

OUTPUT_CAPS = ("max_completion_tokens", "max_tokens")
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
        if not _UNSUPPORTED.search(words):  # a value out of range is the request's own fault
            return None
        named = (
            n for n in (*_DROPPABLE, *OUTPUT_CAPS) if n in body and re.search(rf"\b{n}\b", words)
        )
        return next((f"no {name}" for name in named), None)

    def _asking_for(self, schema: dict[str, Any], messages: list[dict[str, Any]]) -> dict[str, Any]:
        if "no json_schema" not in self.adaptations:
            strict = _strict(schema)
            described = {"name": "reply", "schema": strict or schema, "strict": bool(strict)}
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


def _strict(schema: dict[str, Any]) -> dict[str, Any] | None:
    """OpenAI's strict form: closed objects with every field required. An open dict has none."""

    def closed(node: dict[str, Any]) -> dict[str, Any]:
        if (
            not node
            or "prefixItems" in node
            or (node.get("type") == "object") > ("properties" in node)
        ):
            raise LookupError
        form = dict(node)
        for keyword in node.keys() & {"properties", "$defs"}:
            form[keyword] = {name: closed(part) for name, part in node[keyword].items()}
        if "properties" in node:
            form |= {"required": list(node["properties"]), "additionalProperties": False}
        if "items" in node:
            form["items"] = closed(node["items"])
        if "anyOf" in node:
            form["anyOf"] = [closed(option) for option in node["anyOf"]]
        return form

    try:
        return closed(schema) if schema.get("type") == "object" else None
    except LookupError:
        return None
