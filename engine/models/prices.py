"""What calls cost. A model with no known price is unpriced, never free."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from genai_prices import Usage, calc_price

from simledger.events.errors import BadInput


class Prices:
    def __init__(self, address: str, own: Mapping[str, tuple[float, float]]) -> None:
        """`own` has the user's dollars for a million tokens, in and out."""
        self._address = address
        self._own = own
        self._providers: dict[str, str | None] = {}

    def usd(self, model: str, tokens_in: int, tokens_out: int, cached: int = 0) -> float | None:
        if model in self._own:
            usd_in, usd_out = self._own[model]
            return (tokens_in * usd_in + tokens_out * usd_out) / 1_000_000
        if model not in self._providers:
            self._providers[model] = self._provider_of(model)
        if (provider := self._providers[model]) is None:
            return None
        cached = min(cached, tokens_in)
        usage = Usage(input_tokens=tokens_in, cache_read_tokens=cached, output_tokens=tokens_out)
        return float(calc_price(usage, model, provider_id=provider).total_price)

    def require(self, models: Iterable[str]) -> None:
        """Refuse a dollar budget that could not hold."""
        for model in models:
            if self.usd(model, 1, 1) is None:
                raise BadInput(
                    f"{model} has no known price, so a dollar budget cannot hold. Give it one with "
                    f"--price {model}=IN,OUT (dollars for a million tokens), or use --max-calls."
                )

    def _provider_of(self, model: str) -> str | None:
        usage = Usage(input_tokens=1)
        with suppress(LookupError):
            return calc_price(usage, model, provider_api_url=self._address).provider.id
        with suppress(LookupError):  # one of OpenAI's models behind a proxy
            return calc_price(usage, model, provider_id="openai").provider.id
        return None
