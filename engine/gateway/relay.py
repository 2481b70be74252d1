"""One attempt at a recorded program's request: sent as it was written, and kept as it came."""

import codecs
from collections.abc import Mapping
from typing import Any

from msgspec import ValidationError
from msgspec.structs import replace

from simledger.engine.gateway import apis
from simledger.engine.gateway.adaptations import (
    NO_BUDGET_CAP,
    adaptation_for,
    refuses_cap,
    unsupported_in,
)
from simledger.engine.gateway.client import Client
from simledger.engine.gateway.failures import ProviderError, TransientFailure, UnknownFailure
from simledger.engine.gateway.journal import Receipt
from simledger.engine.gateway.requests import (
    EmbeddingResponse,
    ModelRequest,
    RelayedRequest,
    Response,
)
from simledger.engine.gateway.transport import parsed
from simledger.events.core import Exchange
from simledger.events.encoding import encode

Reply = Response | EmbeddingResponse


class Relay(Client):
    async def ask(self, request: ModelRequest, cap: int | None) -> tuple[Reply, Receipt]:
        assert isinstance(request, RelayedRequest)
        adaptations = set(self._presets & {"no max_tokens"})
        if cap and self.longest_reply and cap >= self.longest_reply:
            adaptations.add(NO_BUDGET_CAP)
        while True:
            additions = self._additions(request, None if NO_BUDGET_CAP in adaptations else cap)
            if "no max_tokens" in adaptations and "max_tokens" in additions:
                additions["max_completion_tokens"] = additions.pop("max_tokens")
            try:
                exchange, headers = await self._exchange(request, additions)
                response, receipt = self._understood(request, exchange, headers)
            except TransientFailure as failure:
                if request.stream.has_begun:  # the program has read part of it
                    failure.max_retries = 0
                raise
            except ProviderError as error:
                change = None
                if cap and not request.stream.has_begun:  # only what we added may be taken back
                    change = adaptation_for(error, additions) or (
                        refuses_cap(error, cap) and NO_BUDGET_CAP
                    )
                if not change or change in adaptations:
                    return self._refusal(request, error, exchange)
                adaptations.add(str(change))
                continue
            if cap and NO_BUDGET_CAP in adaptations:
                self._note_limit(cap, request)
                receipt.adaptations = (NO_BUDGET_CAP,)
            return response, receipt

    def _additions(self, request: RelayedRequest, cap: int | None) -> dict[str, Any]:
        """What a budget needs, and the model's name and params if the user has given another."""
        additions = {k: v for k, v in self._model.params.items() if k not in request.params}
        if self._model.served_name != request.params.get("model"):
            additions["model"] = self._model.served_name
        if cap:
            additions[apis.APIS[request.api].caps[0]] = cap
        options = request.params.get("stream_options") or {}
        is_chat_stream = request.api == apis.CHAT and request.params.get("stream")
        lacks_usage = isinstance(options, dict) and not options.get("include_usage")
        if self.has_budget and is_chat_stream and lacks_usage:
            additions["stream_options"] = options | {"include_usage": True}
        return additions

    async def _exchange(
        self, request: RelayedRequest, additions: dict[str, Any]
    ) -> tuple[Exchange, Mapping[str, str]]:
        transport = self._transport
        content = (
            encode(parsed(request.content.decode()) | additions) if additions else request.content
        )
        headers = transport.headers | request.headers
        if request.api == apis.MESSAGES:
            headers["x-api-key"] = transport.key
        async with transport.opening(f"/{request.api}", content, headers) as reply:
            is_stream = reply.status == 200 and reply.content_type == apis.EVENT_STREAM
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            blocks, rest, is_ending = [], "", not is_stream
            async for chunk in transport.chunks(reply):
                rest += decoder.decode(chunk)
                while not is_ending and (end := apis.END_OF_EVENT.search(rest)):
                    block = transport.redacted(rest[: end.end()].encode())
                    if is_ending := apis.is_end(request.api, block):
                        break
                    blocks.append(block)
                    rest = rest[end.end() :]
                    request.stream.send(block)
        body = "".join(blocks) + transport.redacted(rest.encode())
        exchange = Exchange(request.api, reply.status, reply.content_type, body, request.task)
        return replace(exchange, hides_usage="stream_options" in additions), reply.headers

    def _understood(
        self, request: RelayedRequest, exchange: Exchange, headers: Mapping[str, str]
    ) -> tuple[Reply, Receipt]:
        api, body = apis.APIS[request.api], parsed(exchange.body)
        try:
            if exchange.status == 200 and exchange.content_type == apis.EVENT_STREAM:
                events = apis.events_in(exchange.body)
                if error := next(filter(None, map(apis.error_in, events)), None):
                    raise ProviderError.read(200, {"error": error}, headers)
                body = api.from_stream(events)
            if not 200 <= exchange.status < 300 or (isinstance(body, dict) and body.get("error")):
                raise ProviderError.read(exchange.status, body, headers)
            completion = api.as_completion(body)
            receipt, usage = self._receipt(request, completion)
            if request.api == apis.EMBEDDINGS:
                first = apis.vectors_in(completion)[0]
                embedding = EmbeddingResponse.of(self._model.name, first, usage.prompt_tokens)
                return replace(embedding, http=exchange), receipt
            response = self._read(completion, request, usage, receipt)
        except UnknownFailure as failure:
            failure.response = self._failed(request, Response(failure.cause), exchange)
            raise
        except (ValueError, LookupError, TypeError, AttributeError, ValidationError):
            raise self._no_reply(exchange.body[-200:]) from None
        return replace(response, http=exchange, send_back={}), receipt

    def _refusal(
        self, request: RelayedRequest, error: ProviderError, exchange: Exchange
    ) -> tuple[Reply, Receipt]:
        """An error about the request reaches the program, which may have its own way round it."""
        failure = error.as_failure(self._transport.address, self._model.served_name)
        response = error.as_response()
        if isinstance(failure, UnknownFailure):
            failure.response = self._failed(request, Response(error.message), exchange)
            if unsupported_in(error, request.params):
                response = response or Response(error.message)
        if response is None:
            if isinstance(failure, TransientFailure) and request.stream.has_begun:
                failure.max_retries, failure.maybe_billed = 0, True
            raise failure
        usd = None if response.finish_reason or request.stream.has_begun else 0.0
        return self._failed(request, response, exchange), Receipt(*request.id, usd)

    def _failed(self, request: RelayedRequest, response: Response, exchange: Exchange) -> Reply:
        if request.api == apis.EMBEDDINGS:
            return EmbeddingResponse(self._model.name, b"", http=exchange)
        outcome = "rejected" if response.outcome == "ok" else response.outcome
        return replace(response, outcome=outcome, http=exchange)
