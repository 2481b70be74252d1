"""Gated skill evolution against past opponents (OASE, arXiv 2608.02005). See `docs/skills.md`."""

from pathlib import Path
from typing import Any

from simledger import Demo, Run, scenario
from simledger.scenarios.skills import figures, invariants
from simledger.scenarios.skills.config import Config, Settings
from simledger.scenarios.skills.evolution import evolve
from simledger.scenarios.skills.markets import MARKETS, Market, Payment
from simledger.scenarios.skills.rules import rules
from simledger.scenarios.skills.state import Libraries, Progress

__all__ = ["PARTS", "Market", "Payment", "Settings", "evolve", "skills"]

# What `@scenario(**PARTS)` needs to run the method on a market of one's own.
PARTS: dict[str, Any] = {
    "rules": rules,
    "rules_defaults": {"pairs": 32, "pair_episodes": 25, "margin": 0.002},
    "roles": ("actor", "memory", "editor"),
    "projections": (Libraries, Progress),
    "invariants": (invariants.edits, invariants.pairs, invariants.bids),
    "figures": figures.ALL,
}

_DEMO = Demo(
    config={"generations": 6},
    query="SELECT generation, avg(distance) AS distance FROM policy_measured GROUP BY 1 ORDER BY 1",
    subject="SELECT seq FROM gate_decided ORDER BY rank NULLS LAST, gain DESC NULLS LAST, seq",
    recording=Path(__file__).with_name("smollm2.jsonl.zst"),
)


@scenario(version=1, demo=_DEMO, **PARTS)
async def skills(run: Run, config: Config) -> dict[str, Any]:
    """Bidders rewrite their own strategies, and a gate adopts the edits that beat past rivals."""
    return await evolve(run, config, MARKETS[config.market](config.agents))
