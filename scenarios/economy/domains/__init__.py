"""The five built-in domains."""

from simledger.scenarios.economy.domain import Domain
from simledger.scenarios.economy.domains.maths import Maths

DOMAINS: dict[str, type[Domain]] = {domain.name: domain for domain in (Maths,)}
