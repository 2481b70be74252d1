"""Keeping keys out of every file and message."""

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

from simledger.events.encoding import clean_text, encode
from simledger.events.errors import BadInput

REDACTED = "[redacted]"

_PLACEHOLDER = re.compile(r".{0,7}|[A-Za-z-]{0,19}", re.DOTALL)  # such as "none" or "anything"
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_SURE_LENGTH = 20


class Secrets:
    """The run's own keys, and whatever else the environment calls one."""

    def __init__(self, own: Iterable[str] = ()) -> None:
        named = {n: value.strip() for n, value in os.environ.items() if _SECRET_NAME.search(n)}
        # SORT_KEY or EOS_TOKEN can hold an ordinary word, which a prompt or a reply may contain.
        sure = [v for n, v in named.items() if n.endswith("API_KEY") or len(v) >= _SURE_LENGTH]
        self._in_data = _spellings([*own, *sure])
        self._in_messages = _spellings([*self._in_data, *named.values()])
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


def _spellings(values: Iterable[str]) -> list[str]:
    """Each secret as it is, in a URL and in JSON. Longest first, as one may contain another."""
    found = set()
    for value in values:
        if not _PLACEHOLDER.fullmatch(value):
            in_json = encode(clean_text(value))[1:-1].decode()
            found |= {value, quote(value, "", errors="replace"), in_json}
            found.add(in_json.replace("/", r"\/"))
    return sorted(found, key=lambda secret: (-len(secret), secret))
