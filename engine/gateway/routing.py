"""Which model answers for each role, and which endpoint it may be asked at."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from simledger.engine.gateway.embedders import LEXICAL, LOCAL_EMBEDDERS, MINILM
from simledger.engine.gateway.keys import Secrets
from simledger.engine.gateway.models import (
    AS_ASKED,
    RULES,
    Embedder,
    GivenModel,
    Model,
    models_in,
    read_catalog,
    resolve,
)
from simledger.engine.gateway.options import Options, SavedOptions
from simledger.engine.gateway.prices import Price
from simledger.engine.gateway.providers import Endpoint
from simledger.engine.gateway.requests import DEFAULT_ROLE, EMBEDDER
from simledger.events.core import Order, RunStarted
from simledger.events.errors import BadInput

R = TypeVar("R", bound=SavedOptions)


class Router:
    def __init__(self, models: Mapping[str, Model], options: Options) -> None:
        """`models` is by role, and includes the default role and the embedder."""
        self.models = dict(models)
        self.options = options
        self.served = {role: model for role, model in models.items() if model.is_served}
        self._refusals: dict[str, BadInput] = {}

    @classmethod
    def of(
        cls, given: Mapping[str, GivenModel], embedder: Embedder | None, options: Options
    ) -> "Router":
        """For a new run."""
        catalog = read_catalog(options.models)
        chosen = {DEFAULT_ROLE: RULES, **given}
        models = {role: resolve(model, catalog, options.base_url) for role, model in chosen.items()}
        usual = MINILM if any(model.is_served for model in models.values()) else LEXICAL
        models[EMBEDDER] = resolve(embedder or usual, catalog, options.base_url)
        return cls(models, options)

    @classmethod
    def continuing(
        cls,
        started: RunStarted,
        saved: SavedOptions,
        given: Mapping[str, GivenModel | Embedder],
        options: Options,
    ) -> "Router":
        """For a stored run: its own models, but for those given. A models file completes them."""
        catalog, models = read_catalog(options.models), models_in(started)
        for role, logged in models.items():
            same = [model for model in catalog.values() if model.identity == logged.identity]
            if len(same) > 1:
                address = saved.endpoints.get(role)
                same = [model for model in same if endpoint_of(model, options).address == address]
            models[role] = same[0] if same else logged
        for role, model in given.items():
            is_same_name = isinstance(model, str) and role in models and model == models[role].name
            # In a format 1 log, or one made with a base URL, `mistral:7b` names no provider.
            if not is_same_name or model in catalog:
                models[role] = resolve(model, catalog, options.base_url)
        return cls(models, options)

    def as_asked(self, role: str, name: str, api: str) -> "Router":
        """With the model that a recorded program names, unless the user has chosen another."""
        if self.models[role].name != AS_ASKED:
            return self
        model = Model(name)
        model.provider = None  # the name is the server's own, whatever it looks like
        if api == "messages" and not self.options.base_url:  # where Anthropic's SDK would ask
            own = os.environ.get("ANTHROPIC_BASE_URL")
            url = own and f"{own.rstrip('/')}/v1"
            model = Model(name, provider="anthropic", base_url=url, api_key_env="ANTHROPIC_API_KEY")
        router = Router({**self.models, role: model}, self.options)
        router._refusals = self._refusals
        return router

    def key_variables(self) -> set[str]:
        endpoints = (endpoint_of(model, self.options) for model in self.served.values())
        return {endpoint.key_variable for endpoint in endpoints if endpoint.key_variable}

    def role_serving(self, role: str) -> str:
        return role if role in self.models else DEFAULT_ROLE

    def model(self, role: str) -> Model:
        return self.models.get(role) or self.models[DEFAULT_ROLE]

    def endpoint(self, role: str) -> Endpoint:
        if refusal := self._refusals.get(self.role_serving(role)):
            raise refusal
        return endpoint_of(self.model(role), self.options)

    def address(self, role: str) -> str:
        return endpoint_of(self.model(role), self.options).address

    def limits(self, role: str) -> tuple[str, int, float]:
        """A name for the role's endpoint, its concurrency, and the seconds between its requests.

        Models at one address share its limits, and the strictest that any of them gives holds.
        """

        def name_of(role: str) -> str:
            return self.address(role) if role in self.served else self.models[role].name

        name = name_of(role)
        sharing = [model for other, model in self.models.items() if name_of(other) == name]
        slots = min((m.concurrency for m in sharing if m.concurrency), default=None)
        rate = min((m.requests_per_minute for m in sharing if m.requests_per_minute), default=None)
        return name, slots or self.options.concurrency, 60 / rate if rate else 0.0

    def least_time_s(self, latency_s: float) -> float:
        """A floor on the time that calls of this total latency need. Unknown under a rate."""
        endpoints = {
            self.limits(role) for role, model in self.models.items() if not model.is_inline
        }
        if any(interval_s for _, _, interval_s in endpoints):
            return math.inf
        return latency_s / min(
            (slots for _, slots, _ in endpoints), default=self.options.concurrency
        )

    def price(self, role: str) -> Price | None:
        model, own = self.model(role), self.options.prices
        if rates := model.price or own.get(model.name) or own.get(model.served_name):
            return Price(rates)
        if not model.is_served:
            return None
        endpoint = endpoint_of(model, self.options)
        return Price.listed(model.served_name, endpoint.provider, endpoint.address)

    def logged_in(self, started: RunStarted, order: Order) -> RunStarted:
        """The first event, with these models and this order of replies."""
        models = dict(sorted(self.models.items()))
        return replace(
            started,
            order=order,
            models={role: model.name for role, model in models.items() if role != EMBEDDER},
            embedder=models[EMBEDDER].name,
            providers={role: model.provider for role, model in models.items() if model.provider},
            params={role: model.params for role, model in models.items() if model.params},
        )

    def pin(self, saved: R, name: str, *, is_new: bool = False, by_model: bool = False) -> R:
        """Note each served model's address. One that differs from the noted one is refused.

        The refusal is raised when that model is needed, since a fork may need none. `name` is
        that of the run or the study. A new one has no addresses to keep to. In a study one
        role has many models, so `by_model` notes them apart.
        """
        options, shared, own = self.options, saved.endpoint, dict(saved.endpoints)
        for role, model in self.served.items():
            key = f"{role}={model.name}" if by_model else role
            address, before = self.address(role), saved.endpoints.get(key)
            if before is None and not model.provider and not (is_new and model.base_url):
                before = saved.endpoint
            is_stated = model.base_url or (options.base_url and not model.provider)
            if before is None and (is_new or is_stated):
                before = address
            if before != address and not options.switch_endpoint:
                self._refusals[role] = _moved(name, model, before, address, key in own)
            elif model.has_own_endpoint or key in own:
                own[key] = address
            else:
                shared = address
        return replace(saved, endpoint=shared, endpoints=own)

    def saved_in(self, saved: R) -> R:
        """With this run's limits and prices, since a resume may come with no models file."""
        prices = {model.name: model.price for model in self.models.values() if model.price}
        kept = saved.keeping(self.options)
        return replace(kept, prices=prices | kept.prices)

    def check(self, *, keys: bool = True) -> None:
        """Find a wrong endpoint, a missing key or a missing price before anything is spent."""
        for role in self.served:
            endpoint = self.endpoint(role)
            if keys and self.models[role].name != AS_ASKED:  # a program may never ask there
                endpoint.key()
        self.check_prices()

    def check_prices(self, roles: Iterable[str] | None = None) -> None:
        if self.options.budget is None:
            return
        for role in roles or self.models:
            if (model := self.models[role]).name == AS_ASKED:
                continue
            if model.is_plain_function and model.is_inline and role != EMBEDDER:
                raise BadInput(
                    "A function has no price, so a dollar budget cannot hold. Use max_calls, or "
                    "give it one with Model(function, name=..., price=(IN, OUT))."
                )
            if not model.is_inline and role not in self._refusals and not self.price(role):
                raise BadInput(
                    f"{model.name} has no known price, so a dollar budget cannot hold. Give it "
                    f"one with --price {model.name}=IN,OUT (dollars for a million tokens), or "
                    "use --max-calls."
                )

    def secrets(self) -> Secrets:
        own: list[str] = []
        shared = Model("any")  # --api-key-env names a key even if no model needs it
        for model in (*self.served.values(), shared):
            with suppress(BadInput):
                own += endpoint_of(model, self.options).secrets()
        return Secrets(own)


def check_shared_options(routers: Iterable[Router], options: Options) -> None:
    """An option that applies to no model is a mistake, and ignoring it could misdirect a call."""
    models = [model for router in routers for model in router.models.values()]
    served = [model for model in models if model.is_served]
    if options.models and all(model.name in (RULES, *LOCAL_EMBEDDERS) for model in models):
        raise BadInput("A models file is given, but none is chosen. Name one with --model.")
    if not all(model.has_own_endpoint for model in served):
        return
    if options.base_url:
        raise BadInput("A base URL is given, but no model to ask there. Name one with --model.")
    if options.api_key_env and served:
        raise BadInput(
            f"--api-key-env is for --base-url, and {served[0].name} has an endpoint of its own. "
            "Set its provider's usual variable, or give it api_key_env in a --models file."
        )


def endpoint_of(model: Model, options: Options) -> Endpoint:
    """--base-url and --api-key-env are for the models that bring no endpoint of their own."""
    if model.has_own_endpoint:
        return Endpoint.of(model.base_url, model.api_key_env, model.provider)
    return Endpoint.of(options.base_url, model.api_key_env or options.api_key_env, None)


def _moved(name: str, model: Model, before: str | None, now: str, was_own: bool) -> BadInput:
    way_back = "its --models file" if was_own else f"--base-url {before or 'URL'}"
    used = before or "a server that is not noted beside its log"
    return BadInput(
        f"{name} used {used} for {model.name}, and this would ask {now}. "
        f"Pass {way_back}, or --switch-endpoint if you mean to change."
    )
