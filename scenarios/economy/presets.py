"""The market's terms. Later layers win: common, the domain's, the preset's, the user's.

The numbers come from the authors' release, which has none for maths or finance. The common terms
are its research values, but for the paper's escalating bids and a smaller `eps`.
"""

from collections.abc import Mapping
from typing import Any

from simledger.scenarios.economy.domain import Domain
from simledger.scenarios.economy.events import Terms, millionths

_COMMON: dict[str, Any] = {
    "auction": True,
    "exploration": True,
    "exploitation": True,
    "max_steps": 10,
    "closing_steps": 1,
    "bids": "escalating",
    "endowment": 0.5,
    "base_bid": 0.1,
    "eps": 0.01,
    "random_eps": True,
    "reward_scale": 1.0,
    "centred": False,
    "answer_scale": 1.0,
    "path_scale": 0.0,
    "path_unique": False,
    "share_last": 1,
    "early_bankruptcy": False,
    "trials": 2,
    "rent": 0.2,
    "rent_every": 3,
    "role_guard": True,
    "p_good": 0.334,
    "p_bad": 0.334,
    "births": 2,
    "birth_every": 3,
    "p_periodic": 0.5,
    "min_agents": 2,
    "max_agents": 20,
}
_REFERENCE = {
    "random_eps": False,
    "centred": True,
    "answer_scale": 0.5,
    "path_scale": 1.0,
    "early_bankruptcy": True,
}
_MONEY = ("endowment", "base_bid", "eps", "rent")


def terms_of(domain: Domain, preset: str, *given: Mapping[str, Any]) -> Terms:
    terms = _COMMON | dict(domain.terms)
    if preset == "reference":
        terms |= _REFERENCE | dict(domain.reference_terms)
    for layer in given:
        terms |= {name: layer[name] for name in _COMMON if layer.get(name) is not None}
    terms |= {name: millionths(terms[name]) for name in _MONEY}
    return Terms(domain.name, **terms)


def check(terms: Terms, founders: int) -> None:
    if terms.closing_steps > terms.max_steps:
        raise ValueError(
            f"closing_steps is {terms.closing_steps}, and cannot pass max_steps, {terms.max_steps}"
        )
    if millionths(terms.p_good) + millionths(terms.p_bad) > millionths(1):
        raise ValueError(f"p_good ({terms.p_good}) and p_bad ({terms.p_bad}) add up to more than 1")
    if 0 < terms.max_agents < max(founders, terms.min_agents):
        raise ValueError(
            f"max_agents is {terms.max_agents}, but there are {founders} founders and min_agents "
            f"is {terms.min_agents}. Raise it, or set it to 0 for no cap"
        )
