"""Which server a run talks to, and which key may go there."""

import os
import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from simledger.engine.access import Access
from simledger.events.encoding import clean_text
from simledger.events.errors import BadInput

OPENAI = "https://api.openai.com/v1"
# Shorter values are placeholders such as "none", and hiding them would garble replies.
MIN_SECRET_LENGTH = 8
_HARMLESS_QUERIES = ("api-version",)
_KEY_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_KEY_LIKE = re.compile(r"(?<=/)(?:sk-[\w-]{8,}|(?=[\w-]*\d)[\w-]{32,})(?=/|$)")


@dataclass(frozen=True, repr=False)
class Endpoint:
    url: str  # may hold a secret: show `address`
    key_env: str | None
    is_default: bool
    query: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, access: Access) -> "Endpoint":
        """OPENAI_API_KEY goes only where the openai SDK itself would send it."""
        is_default = access.base_url is None
        given = os.environ.get("OPENAI_BASE_URL") or OPENAI if is_default else access.base_url
        try:
            parts = urlsplit((given or "").strip())
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise BadInput("The base URL must look like http://localhost:11434/v1.") from None
        url = parts._replace(path=parts.path.rstrip("/"), query="", fragment="").geturl()
        key_env = access.api_key_env or ("OPENAI_API_KEY" if is_default else None)
        return cls(url, key_env, is_default, dict(parse_qsl(parts.query)))

    @property
    def address(self) -> str:
        """The URL with no secret in it, to show and to keep."""
        parts = urlsplit(self.url)
        return self.redact(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())

    def key(self) -> str | None:
        if self.key_env is None:
            return None
        if key := os.environ.get(self.key_env, "").strip():
            if not re.fullmatch(r"[!-~]+", key):
                raise BadInput(f"{self.key_env} holds a space or an odd character. Set it again.")
            return key
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_env):  # perhaps the key: do not echo it
            raise BadInput("--api-key-env takes the name of a variable that is set, not a key.")
        raise BadInput(
            f"{self.key_env} is not set, so {self.address} cannot be asked. Set it, "
            "or pass --base-url for a server that needs no key."
        )

    def secrets(self) -> list[str]:
        parts = urlsplit(self.url)
        found = [os.environ.get(self.key_env or "", "").strip(), *_KEY_LIKE.findall(parts.path)]
        found += [value for name, value in self.query.items() if name not in _HARMLESS_QUERIES]
        if parts.username is not None:
            user, password = unquote(parts.username), unquote(parts.password or "")
            found += [password or user, b64encode(f"{user}:{password}".encode()).decode()]
        spellings = {form for secret in found for form in (secret, quote(secret, safe=""))}
        return sorted((s for s in spellings if len(s) >= MIN_SECRET_LENGTH), key=len, reverse=True)

    def redact(self, text: str) -> str:
        for secret in self.secrets():
            text = text.replace(secret, "[redacted]")
        return text


def without_keys(text: str, access: Access) -> str:
    """User code can quote any key in an error, so hide whatever the environment calls one."""
    for name, value in os.environ.items():
        is_key = name == access.api_key_env or _KEY_NAME.search(name)
        if is_key and len(secret := value.strip()) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "[redacted]")
    with suppress(BadInput):
        text = Endpoint.of(access).redact(text)
    return text


def error_in_words(error: BaseException, access: Access) -> str:
    return without_keys(clean_text(f"{type(error).__name__}: {error}"), access)
