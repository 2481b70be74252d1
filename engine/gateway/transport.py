"""HTTP to one endpoint.

The openai SDK gives the headers, and sets up proxies, certificates and the connection pool. Each
request then goes straight to its aiohttp transport, as the layers above cost 1 ms of CPU a call.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlencode

import aiohttp
import msgspec
import openai

from simledger.engine.gateway.failures import TransientFailure
from simledger.engine.gateway.keys import Secrets
from simledger.engine.gateway.providers import Endpoint
from simledger.events.chain import MAX_LINE_BYTES
from simledger.events.encoding import plain
from simledger.events.errors import Stopped

_CONNECT_S = 10
_RETRIES_BEFORE_CONTACT = 2  # if the server has never answered, the address is probably wrong
_MAX_BODY_BYTES = MAX_LINE_BYTES // 2


class Transport:
    """Made and used on one event loop."""

    def __init__(self, endpoint: Endpoint, timeout_s: float, secrets: Secrets) -> None:
        self.address = endpoint.address
        self._url = endpoint.bare_url
        self._query = f"?{urlencode(endpoint.query)}" if endpoint.query else ""
        self._timeout_s, self._secrets = timeout_s, secrets
        self._has_answered = False
        key, http = endpoint.key() or "none", openai.DefaultAioHttpClient()
        sdk = openai.AsyncOpenAI(base_url=self._url, api_key=key, http_client=http)
        headers = {name: v for name, v in sdk.default_headers.items() if isinstance(v, str)}
        if not endpoint.is_sdk_default:
            headers = _without_openai_headers(headers)
        headers.setdefault("Authorization", f"Bearer {key}")
        if credentials := endpoint.basic_credentials:
            headers["Authorization"] = f"Basic {credentials}"
        self.headers, self.key = headers, key
        transport: Any = http._transport_for_url(sdk.base_url)
        self._session: aiohttp.ClientSession = transport.get_client()
        self._settings: dict[str, Any] = {
            "timeout": aiohttp.ClientTimeout(sock_connect=min(timeout_s, _CONNECT_S)),
            "ssl": transport.ssl_context,
        }
        if proxy := transport.proxy:
            login = proxy.auth and aiohttp.BasicAuth(*proxy.auth)
            self._settings |= {"proxy": str(proxy.url), "proxy_auth": login}
        _allow_many_connections()

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def opening(
        self, path: str, content: bytes, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST, and give the response to read. A failure of the connection is transient."""
        url = self._url + path + self._query
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                self._session.post(url, data=content, headers=headers, **self._settings) as reply,
            ):
                self._has_answered = True
                yield reply
            return
        except (aiohttp.ClientError, TimeoutError) as error:
            kind = type(error)
        # Raised out here, with no context, since aiohttp's error can hold the URL's secrets.
        if issubclass(kind, aiohttp.ClientConnectorCertificateError):
            raise Stopped(
                f"The certificate of {self.address} is not trusted, so nothing was sent. If your "
                "organisation signs its own, name its authority's file in SSL_CERT_FILE."
            )
        if issubclass(kind, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            failure = TransientFailure(
                f"{self.address} cannot be reached ({kind.__name__}). Is the server running?"
            )
            if not self._has_answered:
                failure.max_retries = _RETRIES_BEFORE_CONTACT
            raise failure
        problem = f"The call to {self.address} broke off ({kind.__name__})."
        raise TransientFailure(problem, maybe_billed=True)

    async def post(self, path: str, content: bytes) -> tuple[int, Any, Mapping[str, str]]:
        """The status, the body as JSON or else as text, and the headers."""
        async with self.opening(path, content, self.headers) as reply:
            body = b"".join([chunk async for chunk in self.chunks(reply)])
        return reply.status, parsed(self.redacted(body)), reply.headers

    async def chunks(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        size = 0
        while chunk := await reply.content.readany():
            if (size := size + len(chunk)) > _MAX_BODY_BYTES:
                limit = f"{_MAX_BODY_BYTES >> 20} MiB"
                raise Stopped(f"{self.address} sent a reply over the limit of {limit}. Cap it.")
            yield chunk

    def redacted(self, body: bytes) -> str:
        """A server may echo the key."""
        return self._secrets.redact(body.decode(errors="replace"))


def parsed(text: str) -> Any:
    """JSON if it is that, and else the text."""
    with suppress(msgspec.DecodeError):
        if text.count("[") + text.count("{") < 90:  # too few to be nested past the log's limit
            return msgspec.json.decode(text)
    try:
        return plain(json.loads(text, parse_constant=str))  # takes lone surrogates and -Infinity
    except (ValueError, RecursionError):
        return text


def _without_openai_headers(headers: dict[str, str]) -> dict[str, str]:
    """The SDK reads these from the environment. They are meant for OpenAI, not any server."""
    custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = {line.partition(":")[0].strip().lower() for line in custom if ":" in line}
    names |= {"openai-organization", "openai-project", "authorization"}
    return {name: value for name, value in headers.items() if name.lower() not in names}


def _allow_many_connections() -> None:
    """The usual limit on open files is below the most calls that may be in flight."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 8192:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(hard, 8192) if hard > 0 else 8192, hard)
            )
