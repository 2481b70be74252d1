"""What calls cost. A model with no known price is unpriced, never free."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

# OpenAI lists these, but anyone can host them, each at a price of their own.
_OPEN_WEIGHTS = "gpt-oss"


@dataclass(frozen=True)
class Price:
    """The user's own dollars for a million tokens in and out, or an entry of genai-prices."""

    rates: tuple[float, float] | None = None
    provider: str = ""
    model: str = ""

    @classmethod
    def listed(cls, model: str, provider: str | None, address: str) -> "Price | None":
        from genai_prices import Usage, calc_price

        usage = Usage(input_tokens=1)
        with suppress(LookupError):
            if provider:
                return cls(None, calc_price(usage, model, provider_id=provider).provider.id, model)
            return cls(None, calc_price(usage, model, provider_api_url=address).provider.id, model)
        with suppress(LookupError):  # only OpenAI can serve its closed models, even by a proxy
            if not provider and _OPEN_WEIGHTS not in model.lower():
                return cls(None, calc_price(usage, model, provider_id="openai").provider.id, model)
        return None

    def usd(
        self,
        tokens_in: int,
        tokens_out: int,
        cache_read: int = 0,
        cache_write: int = 0,
        tier: str | None = None,
    ) -> float:
        if self.rates:
            return (tokens_in * self.rates[0] + tokens_out * self.rates[1]) / 1_000_000
        from genai_prices import Usage, calc_price

        cache_read = min(cache_read, tokens_in)
        usage = Usage(
            input_tokens=tokens_in,
            cache_read_tokens=cache_read,
            cache_write_tokens=min(cache_write, tokens_in - cache_read),
            output_tokens=tokens_out,
        )
        context = {"service_tier": tier} if tier else None
        found = calc_price(usage, self.model, provider_id=self.provider, price_context=context)
        return float(found.total_price)

    def highest_rates(self, tokens_in: int, tier: str | None) -> tuple[float, float]:
        """The most that one token in, and one out, can cost with a prompt of up to this size."""
        return _highest_rates(self, 1 << tokens_in.bit_length(), tier)


@lru_cache(maxsize=1024)
def _highest_rates(price: Price, size: int, tier: str | None) -> tuple[float, float]:
    """Rates can rise with a prompt's length, and writing to the cache costs extra."""
    if price.rates:
        return price.rates[0] / 1_000_000, price.rates[1] / 1_000_000
    rates = []
    for each in (None, tier):  # a cheaper tier that was asked for may not be granted
        prompt = price.usd(size, 0, tier=each)
        usd_in = max(prompt, price.usd(size, 0, cache_write=size, tier=each)) / size
        rates.append((usd_in, (price.usd(size, 10**6, tier=each) - prompt) / 10**6))
    return max(rate[0] for rate in rates), max(rate[1] for rate in rates)
