"""Keeping keys out of every file and message."""

import os
import re
from base64 import b64encode
from collections.abc import Iterable
from urllib.parse import quote

from simledger.events.encoding import clean_text, encode
from simledger.events.errors import BadInput

REDACTED = "[redacted]"

_PLACEHOLDER = re.compile(r".{0,7}|[A-Za-z-]{0,19}", re.DOTALL)
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_SURE_LENGTH = 20
_LIKE_A_KEY = re.compile(r"sk-[\w-]{17,}")  # as OpenAI's, Anthropic's and many others' are


class Secrets:
    """The run's own keys, and any other variable that is named or shaped like a key."""

    def __init__(self, own: Iterable[str] = ()) -> None:
        values = {name: value.strip() for name, value in os.environ.items()}
        named = {n: v for n, v in values.items() if _SECRET_NAME.search(n) or _LIKE_A_KEY.match(v)}
        # SORT_KEY or EOS_TOKEN can hold an ordinary word, which a prompt or a reply may contain.
        sure = [v for n, v in named.items() if n.endswith("API_KEY") or len(v) >= _SURE_LENGTH]
        keys = [*own, *sure]
        self._in_data = _spellings(keys)
        self._in_messages = _spellings([*keys, *named.values()])
        self.encoded = [secret.encode(errors="replace") for secret in self._in_data]

    def redact(self, text: str) -> str:
        """For what a scenario will see: a reply, or an effect's result."""
        for secret in self._in_data:
            text = text.replace(secret, REDACTED)
        return text

    def redact_bytes(self, content: bytes) -> bytes:
        for secret in self.encoded:
            content = content.replace(secret, REDACTED.encode())
        return content

    def redact_message(self, text: str) -> str:
        """For an error, where hiding too much does no harm."""
        for secret in self._in_messages:
            text = text.replace(secret, REDACTED)
        return text

    def refuse_in(self, value: object, what: str) -> None:
        content = encode(value) if self.encoded else b""
        if any(secret in content for secret in self.encoded):
            raise BadInput(f"{what} holds a key. Take it out, and read the key inside an effect.")

    def describe(self, error: BaseException) -> str:
        return self.redact_message(clean_text(f"{type(error).__name__}: {error}"))


def is_placeholder(value: str) -> bool:
    """Local servers need no key, and people give them a word such as "none" or "lm-studio"."""
    return bool(_PLACEHOLDER.fullmatch(value))


def _spellings(values: Iterable[str]) -> list[str]:
    """Each secret as it is, in a URL, in JSON and in base64. Longest first, as they may nest."""
    found = set()
    for value in values:
        if not is_placeholder(value):
            in_json = encode(clean_text(value))[1:-1].decode()
            found |= {value, quote(value, "", errors="replace"), in_json}
            found.add(in_json.replace("/", r"\/"))
            found.update(_in_base64(value.encode(errors="replace")))
    return sorted(found, key=lambda secret: (-len(secret), secret))


def _in_base64(secret: bytes) -> Iterable[str]:
    """Base64 encodes three bytes at a time, so a secret has three forms, by where it starts."""
    for skipped in range(3) if len(secret) >= _SURE_LENGTH else ():
        rest = secret[skipped:]
        yield b64encode(rest[: len(rest) // 3 * 3]).decode()
