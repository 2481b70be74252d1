"""A market that evolves a team of agents (Economy of Minds, arXiv 2606.02859)."""

from typing import Any

from simledger import Run, scenario
from simledger.scenarios.economy.config import Config
from simledger.scenarios.economy.players import rules
from simledger.scenarios.economy.state import Episodes, Team
from simledger.scenarios.economy.training import evolve


@scenario(rules=rules, roles=("waker", "actor", "editor", "judge"), projections=(Team, Episodes))
async def economy(run: Run, config: Config) -> dict[str, Any]:
    """Agents bid for turns and pay each other. The rich breed, and the bankrupt are replaced."""
    return await evolve(run, config)
