"""The built-in domains."""

from simledger.scenarios.economy.domain import Domain
from simledger.scenarios.economy.domains.accelerator import Accelerator
from simledger.scenarios.economy.domains.cloudcast import CloudCast
from simledger.scenarios.economy.domains.finance import Finance
from simledger.scenarios.economy.domains.general import General
from simledger.scenarios.economy.domains.maths import Maths
from simledger.scenarios.economy.domains.research import Research

DOMAINS: dict[str, type[Domain]] = {
    domain.name: domain for domain in (General, Maths, Finance, Research, Accelerator, CloudCast)
}
