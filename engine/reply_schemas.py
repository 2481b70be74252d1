"""A reply's JSON schema in a normal form, so that pydantic's version cannot reach the log."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel

_KEYWORDS = (
    "type",
    "description",
    "enum",
    "format",
    "pattern",
    "minLength",
    "maxLength",
    "minimum",
    "exclusiveMinimum",
    "maximum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
    "required",
)


@lru_cache(maxsize=256)
def normal_form(model: "type[BaseModel]") -> dict[str, Any]:
    """References inlined, titles and defaults dropped, and keywords in one order."""
    if not hasattr(model, "model_json_schema"):
        raise TypeError(f"`schema` takes a subclass of pydantic.BaseModel, not {model!r}.")
    root = model.model_json_schema()
    recursive: dict[str, Any] = {}

    def normal(node: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        if reference := node.get("$ref"):
            name = reference.rpartition("/")[2]
            if name not in within:
                beside = {key: value for key, value in node.items() if key != "$ref"}
                return normal(root["$defs"][name] | beside, (*within, name))
            if name not in recursive:
                recursive[name] = None  # claimed, so that the next line ends
                recursive[name] = normal(root["$defs"][name], (name,))
            return {"$ref": reference}
        if "const" in node:
            node = node | {"enum": [node["const"]]}
        form = {keyword: node[keyword] for keyword in _KEYWORDS if keyword in node}
        if "properties" in node:
            form["properties"] = {n: normal(p, within) for n, p in node["properties"].items()}
        for keyword in ("items", "additionalProperties"):
            if keyword in node:
                form[keyword] = normal(node[keyword], within)
        for keyword in ("prefixItems", "anyOf", "oneOf"):
            if keyword in node:
                options = [normal(option, within) for option in node[keyword]]
                form["anyOf" if keyword == "oneOf" else keyword] = options
        return form

    schema: dict[str, Any] = normal(root, ())
    return schema | {"$defs": recursive} if recursive else schema
