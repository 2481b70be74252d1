"""Logs each message, image and reply schema once, so a growing chat grows the log linearly."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from simledger.engine.ledger import Ledger
from simledger.engine.reply_schemas import normal_form
from simledger.events.core import ImageStored, MessageAdded, SchemaDeclared
from simledger.events.encoding import encode, encode_sorted, plain

if TYPE_CHECKING:
    from pydantic import BaseModel

Prompt = str | Sequence[Mapping[str, Any]]


def digest_of(content: bytes) -> bytes:
    return sha256(content).digest()[:16]


def _copy_of(message: Any) -> dict[str, Any]:
    if type(message) is dict and len(message) == 2:  # nearly all are this simple
        role, content = message.get("role"), message.get("content")
        if type(role) is str and type(content) is str and role.isascii() and content.isascii():
            return message.copy()
    copy = plain(message)
    if type(copy) is not dict or type(copy.get("role")) is not str:
        raise TypeError('A message is a dict like {"role": "user", "content": "Hello"}.')
    return copy


class Prompts:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._first_seen: dict[bytes, int] = {}
        self._in_context: dict[tuple[int | None, int], int] = {}  # (previous, first seen) to seq
        self._images: dict[bytes, int] = {}
        self._schemas: dict[bytes, int] = {}

    def add(self, prompt: Prompt) -> tuple[list[dict[str, Any]], int, bytes]:
        """Log what is new. Gives a copy of the messages, the last one's seq and their identity."""
        seq: int | None = None
        messages, digests = [], []
        for given in [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
            message = _copy_of(given)
            digest = digest_of(encode_sorted(message))
            first, previous = self._first_seen.get(digest), seq
            seq = None if first is None else self._in_context.get((previous, first))
            if seq is None:
                event = (
                    MessageAdded(message["role"], same_as=first) if first else self._new(message)
                )
                seq = self._ledger.write(event, None, (previous,) if previous else ()).seq
                self._in_context[previous, self._first_seen.setdefault(digest, seq)] = seq
            messages.append(message)
            digests.append(digest)
        if seq is None:
            raise ValueError("run.chat needs at least one message.")
        return messages, seq, b"".join(digests)

    def add_schema(self, model: "type[BaseModel]") -> tuple[int, dict[str, Any], bytes]:
        schema = normal_form(model)
        text = encode(schema)
        if text not in self._schemas:
            declared = SchemaDeclared("reply", model.__name__, schema)
            self._schemas[text] = self._ledger.write(declared).seq
        return self._schemas[text], schema, text

    def note_image(self, base64: str, seq: int) -> None:
        """The event at `seq` has this as its `value`, so a message need only point there."""
        self._images.setdefault(digest_of(base64.encode()), seq)

    def _new(self, message: dict[str, Any]) -> MessageAdded:
        extra = dict(message)
        role, content = extra.pop("role"), extra.pop("content", None)
        if isinstance(content, list):
            content = [self._without_image(part) for part in content]
        return MessageAdded(role, content, extra)

    def _without_image(self, part: Any) -> Any:
        match part:
            case {"image_url": {"url": str(url), **options}} if url.startswith("data:"):
                media, comma, base64 = url.partition(",")
                digest = digest_of(base64.encode())
                if digest not in self._images:
                    self._images[digest] = self._ledger.write(ImageStored(base64)).seq
                image = {"url": media + comma, "stored_at": self._images[digest], **options}
                return part | {"image_url": image}
        return part
