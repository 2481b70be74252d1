"""Logs each message, image and reply schema once, so a growing chat grows the log linearly."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from simledger.events.core import ImageStored, MessageAdded, SchemaDeclared
from simledger.events.deltas import MAX_LENGTH, MIN_LENGTH, DeltaEncoder
from simledger.events.encoding import encode, encode_sorted, plain
from simledger.events.writer import LogWriter

if TYPE_CHECKING:
    from pydantic import BaseModel

Prompt = str | Sequence[Mapping[str, Any]]

_MAX_REPEATED = 10_000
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


def digest_of(content: bytes) -> bytes:
    return sha256(content).digest()[:16]


class Prompts:
    def __init__(self, writer: LogWriter, *, with_deltas: bool) -> None:
        self._writer = writer
        self._deltas = DeltaEncoder() if with_deltas else None
        self._actor: str | None = None  # of the prompt that is being added
        self._first_seen: dict[bytes, int] = {}
        self._in_context: dict[int, int] = {}  # by the previous seq and the first seen, as one int
        self._repeated: dict[tuple[int, str, str], tuple[int, bytes]] = {}
        self._images: dict[bytes, int] = {}
        self._schemas: dict[bytes, int] = {}

    def add(self, prompt: Prompt, actor: str | None) -> tuple[list[dict[str, Any]], int, bytes]:
        """Log what is new. Gives a copy of the messages, the last one's seq and their identity."""
        messages, digests, seq, self._actor = [], [], 0, actor
        for given in [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
            if type(given) is dict and len(given) == 2 and type(given.get("content")) is str:
                message, (seq, digest) = self._add_text(seq, given.get("role"), given["content"])
            else:
                message = _checked(plain(given))
                seq, digest = self._add(seq, message)
            messages.append(message)
            digests.append(digest)
        if not messages:
            raise ValueError("run.chat needs at least one message.")
        return messages, seq, b"".join(digests)

    def _add_text(
        self, previous: int, role: Any, text: str
    ) -> tuple[dict[str, Any], tuple[int, bytes]]:
        """Most messages are plain text, and many come again: those need no second hashing."""
        message = {"role": role, "content": text}
        if type(role) is not str or not role.isascii() or not text.isascii():
            message = _checked(plain(message))
        if place := self._repeated.get((previous, role, text)):
            return message, place
        length, place = self._writer.length, self._add(previous, message)
        if self._writer.length == length:
            if len(self._repeated) >= _MAX_REPEATED:
                self._repeated.clear()
            self._repeated[previous, role, text] = place
        return message, place

    def _add(self, previous: int, message: dict[str, Any]) -> tuple[int, bytes]:
        digest = digest_of(encode_sorted(message))
        first = self._first_seen.get(digest)
        if first and (seq := self._in_context.get(previous << 64 | first)):
            return seq, digest
        event = MessageAdded(message["role"], same_as=first) if first else self._new(message)
        seq = self._writer.write(event, None, (previous,) if previous else ())
        self._in_context[previous << 64 | self._first_seen.setdefault(digest, seq)] = seq
        return seq, digest

    def add_schema(self, model: "type[BaseModel]") -> tuple[int, dict[str, Any], bytes]:
        schema = _normal_form(model)
        text = encode(schema)
        if text not in self._schemas:
            declared = SchemaDeclared("reply", model.__name__, schema)
            self._schemas[text] = self._writer.write(declared)
        return self._schemas[text], schema, text

    def note_image(self, base64: str, seq: int) -> None:
        """The event at `seq` has this as its `value`, so a message need only point there."""
        self._images.setdefault(digest_of(base64.encode()), seq)

    def _new(self, message: dict[str, Any]) -> MessageAdded:
        extra = dict(message)
        role, content = extra.pop("role"), extra.pop("content", None)
        if isinstance(content, list):
            content = [self._without_image(part) for part in content]
        elif self._deltas and type(content) is str and MIN_LENGTH <= len(content) <= MAX_LENGTH:
            self._writer.refuse_secrets(content.encode(), "A prompt")  # a delta could split a key
            if found := self._deltas.encode(self._writer.length, content, self._actor):
                return MessageAdded(role, None, extra, base=found[0], delta=found[1])
        return MessageAdded(role, content, extra)

    def _without_image(self, part: Any) -> Any:
        match part:
            case {"image_url": {"url": str(url), **options}} if url.startswith("data:"):
                media, comma, base64 = url.partition(",")
                image = {"url": media + comma, "stored_at": self._store(base64), **options}
                return part | {"image_url": image}
            case _ if not self._deltas:  # format 1 kept the other APIs' images in the message
                return part
            case {"image_url": str(url)} if url.startswith("data:"):  # OpenAI's Responses
                media, comma, base64 = url.partition(",")
                return part | {"image_url": media + comma, "stored_at": self._store(base64)}
            case {"type": "image", "source": {"data": str(base64), **source}}:  # Anthropic's
                return part | {"source": source, "stored_at": self._store(base64)}
        return part

    def _store(self, base64: str) -> int:
        digest = digest_of(base64.encode())
        if digest not in self._images:
            self._images[digest] = self._writer.write(ImageStored(base64))
        return self._images[digest]


def _checked(message: Any) -> dict[str, Any]:
    if type(message) is not dict or type(message.get("role")) is not str:
        raise TypeError('A message is a dict like {"role": "user", "content": "Hello"}.')
    return message


@lru_cache(maxsize=256)
def _normal_form(model: "type[BaseModel]") -> dict[str, Any]:
    """A reply's JSON schema in a form that pydantic's version cannot change.

    References are inlined, titles and defaults dropped, and keywords put in one order.
    """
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
