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

_MAX_REPEATED = 10_000


def digest_of(content: bytes) -> bytes:
    return sha256(content).digest()[:16]


class Prompts:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._first_seen: dict[bytes, int] = {}
        self._in_context: dict[int, int] = {}  # by the previous seq and the first seen, as one int
        self._repeated: dict[tuple[int, str, str], tuple[int, bytes]] = {}
        self._images: dict[bytes, int] = {}
        self._schemas: dict[bytes, int] = {}

    def add(self, prompt: Prompt) -> tuple[list[dict[str, Any]], int, bytes]:
        """Log what is new. Gives a copy of the messages, the last one's seq and their identity."""
        messages, digests, seq = [], [], 0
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
        length, place = self._ledger.length, self._add(previous, message)
        if self._ledger.length == length:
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
        seq = self._ledger.write(event, None, (previous,) if previous else ()).seq
        self._in_context[previous << 64 | self._first_seen.setdefault(digest, seq)] = seq
        return seq, digest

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


def _checked(message: Any) -> dict[str, Any]:
    if type(message) is not dict or type(message.get("role")) is not str:
        raise TypeError('A message is a dict like {"role": "user", "content": "Hello"}.')
    return message
