"""One attempt at a call to a served model: send it, adapt it if the server objects, read it."""

from collections.abc import Iterable
from typing import Any

from msgspec import ValidationError, convert

from simledger.engine.gateway import wire
from simledger.engine.gateway.adaptations import (
    NO_BUDGET_CAP,
    SCHEMA_IN_PROMPT,
    adaptation_for,
    body_of,
    refuses_cap,
    shape_of,
    unsupported_in,
)
from simledger.engine.gateway.failures import (
    ProviderError,
    TransientFailure,
    UnknownFailure,
    Warnings,
    outcome_of,
    unfinished,
)
from simledger.engine.gateway.journal import Receipt
from simledger.engine.gateway.models import Model
from simledger.engine.gateway.prices import Price
from simledger.engine.gateway.providers import PROVIDERS
from simledger.engine.gateway.requests import (
    EmbeddingRequest,
    EmbeddingResponse,
    ModelRequest,
    Request,
    Response,
    flat_params,
)
from simledger.engine.gateway.transport import Transport
from simledger.events.core import LlmCalled
from simledger.events.encoding import encode
from simledger.events.errors import Stopped

_SMALLEST_CONTEXT = 1000  # tokens. No server shortens a prompt to less.


class Client:
    def __init__(
        self,
        model: Model,
        provider: str | None,
        price: Price | None,
        transport: Transport,
        *,
        has_budget: bool,
        key_variable: str | None = None,
    ) -> None:
        self.has_budget = has_budget
        self.tier: str | None = None  # the dearer service tier that the server has used, if any
        self.markup = 1.0  # the most that a cost stated by the server has been, over our price
        self._key_variable = key_variable
        self.longest_reply: int | None = None  # known once the server has refused a larger cap
        self._model, self._price, self._transport = model, price, transport
        self._presets = frozenset(PROVIDERS[provider].adaptations if provider else ())
        # The adaptations that the server has demanded, by the shape of the request.
        self._learnt: dict[bytes, frozenset[str]] = {}
        self._warnings = Warnings()

    @property
    def rates(self) -> tuple[str | None, float]:
        """What bills have shown of the server's prices so far."""
        return self.tier, self.markup

    async def ask(
        self, request: ModelRequest, cap: int | None
    ) -> tuple[Response | EmbeddingResponse, Receipt]:
        """`cap` is the budget's limit on the reply's tokens."""
        if isinstance(request, EmbeddingRequest):
            return await self._embed(request)
        shape = shape_of(request, cap is not None)
        adaptations = set(self._learnt.get(shape, self._presets))
        if request.after_invalid:  # the server may have ignored response_format
            adaptations.add(SCHEMA_IN_PROMPT)
        if cap and self.longest_reply and cap >= self.longest_reply:
            adaptations.add(NO_BUDGET_CAP)
        while True:
            sent = body_of(request, self._model.served_name, adaptations, cap)
            try:
                body = await self._post("/chat/completions", sent)
                break
            except ProviderError as error:
                change = adaptation_for(error, sent)
                if not change and cap and refuses_cap(error, cap):
                    change = NO_BUDGET_CAP
                response = error.as_response()
                if not change or change in adaptations or (response and response.finish_reason):
                    return self._outcome_of(
                        error, request, self._changes(request, adaptations, cap)
                    )
                adaptations.add(change)
                if change != NO_BUDGET_CAP:
                    self._learnt[shape] = self._learnt.get(shape, self._presets) | {change}
                    warning = f"Asking {self._model.name} again with {change}: {error.message}"
                    self._warnings.once(change, warning)
        if cap and NO_BUDGET_CAP in adaptations:
            self._note_limit(cap, request)
        receipt, usage = self._receipt(request, body)
        receipt.adaptations = self._changes(request, adaptations, cap)
        return self._read(body, request, usage, receipt), receipt

    def _note_limit(self, refused_cap: int, request: Request) -> None:
        bound = refused_cap + request.most_tokens  # the limit may be on both together
        self.longest_reply = min(bound, self.longest_reply or bound)

    def _changes(self, request: Request, adaptations: set[str], cap: int | None) -> tuple[str, ...]:
        """The adaptations that made a difference to this request."""

        def body(applied: set[str]) -> dict[str, Any]:
            return body_of(request, "", applied, cap)

        return tuple(n for n in sorted(adaptations) if body(adaptations - {n}) != body(adaptations))

    def _read(self, body: Any, request: Request, usage: wire.Usage, receipt: Receipt) -> Response:
        address = self._transport.address
        try:
            response = wire.read_completion(body, request, usage)
        except ValidationError:
            raise self._no_reply(body) from None
        if outcome_of(response.finish_reason) is None:
            raise unfinished(response.finish_reason, address, receipt)
        billed = usage.prompt_tokens or 0
        if billed >= _SMALLEST_CONTEXT and billed < _fewest_tokens(request):
            cause = f"The server read only {billed:,} tokens of a longer prompt."
            raise UnknownFailure(
                f"{address} counted {billed:,} tokens in a prompt of {len(request.prompt):,} "
                "characters, so it has dropped part of it. Raise its context length (in Ollama, "
                "OLLAMA_CONTEXT_LENGTH).",
                cause,
                receipt,
            )
        return response

    def _outcome_of(
        self, error: ProviderError, request: Request, adaptations: tuple[str, ...]
    ) -> tuple[Response, Receipt]:
        name = self._model.served_name
        if response := error.as_response():
            warning = f"A call to {name} is logged as {response.outcome}: {error.message}"
            self._warnings.once(response.outcome, warning)
            usd = None if response.finish_reason else 0.0  # a failed generation may be billed
            return response, Receipt(*request.id, usd, adaptations=adaptations)
        failure = error.as_failure(self._transport.address, name, self._key_variable)
        param = unsupported_in(error, flat_params(request.params))
        if param and isinstance(failure, UnknownFailure):
            raise Stopped(
                f"{name} takes no parameter {param!r}: {error.message}\n"
                "Take it out of the scenario or the model, and use `simledger fork`."
            )
        raise failure

    async def _embed(self, request: EmbeddingRequest) -> tuple[EmbeddingResponse, Receipt]:
        name = self._model.served_name
        sent = {"model": name, "input": request.text, **flat_params(self._model.params)}
        try:
            body = await self._post("/embeddings", sent)
            vector = convert(body, wire.Embeddings).data[0].embedding
        except ValidationError:
            raise self._no_reply(body) from None
        except ProviderError as error:
            failure = error.as_failure(self._transport.address, name, self._key_variable)
            if isinstance(failure, UnknownFailure):
                raise Stopped(f"{name} would not embed a text: {error.message}") from None
            raise failure from None
        receipt, usage = self._receipt(request, body)
        return EmbeddingResponse.of(self._model.name, vector, usage.prompt_tokens), receipt

    async def _post(self, path: str, sent: dict[str, Any]) -> Any:
        status, body, headers = await self._transport.post(path, encode(sent))
        if not 200 <= status < 300 or (isinstance(body, dict) and body.get("error")):
            raise ProviderError.read(status, body, headers)
        return body

    def _receipt(self, request: ModelRequest, body: Any) -> tuple[Receipt, wire.Usage]:
        fields = body if isinstance(body, dict) else {}
        usage = wire.Usage.of(fields.get("usage"))
        details = {k: v for k, v in fields.items() if k not in ("id", "choices", "data", "object")}
        tier = fields.get("service_tier") or getattr(request, "params", {}).get("service_tier")
        self._note_rates(tier, usage)
        tokens_in = usage.prompt_tokens
        tokens_out = usage.output_tokens if request.logged_as == LlmCalled.tag else 0
        usd = usage.stated_usd
        if usd is None and self._price and tokens_in is not None and tokens_out is not None:
            cache = (usage.cache_read or 0, usage.cache_write)
            usd = self._price.usd(tokens_in, tokens_out, *cache, tier and str(tier))
        provider_id = str(fields.get("id") or "") or None
        receipt = Receipt(*request.id, usd, provider_id=provider_id, details=details)
        receipt.cached_tokens = usage.cache_read
        return receipt, usage

    def recall_rates(self, receipts: Iterable[Receipt]) -> None:
        """Learn the server's real rates from earlier bills, or a resume could pass its budget."""
        name = self._model.served_name
        for details in (receipt.details for receipt in receipts):
            if str(details.get("model", name)).startswith(name):
                self._note_rates(details.get("service_tier"), wire.Usage.of(details.get("usage")))

    def _note_rates(self, tier: Any, usage: wire.Usage) -> None:
        """A bill may show that the server charges more than the price that we reserve by."""
        if tier not in (None, "auto", "default", "flex"):
            self.tier = str(tier)
        if self._price and usage.stated_usd and (tokens_in := usage.prompt_tokens):
            usd_in, usd_out = self._price.highest_rates(tokens_in, self.tier)
            if expected := tokens_in * usd_in + (usage.output_tokens or 0) * usd_out:
                self.markup = max(self.markup, usage.stated_usd / expected)

    def _no_reply(self, body: Any) -> TransientFailure:
        start = " ".join(str(body).split())[:120]
        problem = f"{self._transport.address} answered 200, but with no reply in it: {start}"
        return TransientFailure(problem, maybe_billed=True)


def _fewest_tokens(request: Request) -> float:
    """Fewer than any tokenizer needs. Prose takes over a token a word, and 4 characters a token."""
    words = request.prompt.split()
    return max(0.7 * len(words), sum(map(len, words)) / 14)
