"""Gated skill evolution against past opponents (OASE, arXiv 2608.02005). See `docs/skills.md`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from simledger import Demo, Run, Stream, scenario
from simledger.scenarios.skills import figures, invariants
from simledger.scenarios.skills.config import Settings
from simledger.scenarios.skills.dilemma import Dilemma
from simledger.scenarios.skills.evolution import evolve
from simledger.scenarios.skills.game import Game, Player
from simledger.scenarios.skills.markets import MARKETS, Market, Payment
from simledger.scenarios.skills.prompt_game import PromptGame
from simledger.scenarios.skills.rules import rules
from simledger.scenarios.skills.state import Libraries, Progress
from simledger.tasks import TaskSettings

__all__ = ["PARTS", "Game", "Market", "Payment", "Player", "Settings", "evolve", "skills"]

# What `@scenario(**PARTS)` needs to run the method on a game of one's own.
PARTS: dict[str, Any] = {
    "version": 2,
    "rules": rules,
    "roles": ("actor", "memory", "editor", "judge"),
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

_GAME_OF_SETTING = {"market": "market"} | dict.fromkeys(
    ("first_prompt", *TaskSettings.model_fields), "prompt"
)


class Config(TaskSettings, Settings):
    """The built-in scenario's settings. It knows its game, so it logs every size as a number."""

    game: Literal["market", "dilemma", "prompt"] = Field(
        default="market",
        description="A market, a repeated game (2 agents), or a prompt for `tasks` (1 agent).",
    )
    market: Literal["auction", "cournot"] = Field(default="auction", description="Which market.")
    first_prompt: str = Field(
        default="Solve the task.", pattern=r"\S", description="The prompt to improve."
    )

    @model_validator(mode="after")
    def _fit_to_the_game(self) -> Self:
        for name, game in _GAME_OF_SETTING.items():
            if self.game != game and getattr(self, name) != Config.model_fields[name].default:
                raise ValueError(f"{name} is a setting of game={game}. Set that, or drop {name}")
        if self.game != "market" and "agents" not in self.model_fields_set:
            self.agents = 1 if self.game == "prompt" else 2
        if (self.agents == 1) != (self.game == "prompt"):
            needed = "one player. Set agents=1" if self.game == "prompt" else "2 or more agents"
            raise ValueError(f"game={self.game} takes {needed}")
        if self.market == "cournot" and not 3 <= self.agents <= 15:
            raise ValueError(
                "Cournot's equilibrium lies within the allowed quantities only for 3 to 15 agents"
            )
        if self.game == "prompt" and not all(self.train_and_test(Stream(0))):
            raise ValueError(
                "game=prompt needs tasks both to train on and to hold out. Give more tasks, with "
                "both kinds in any `split` column, and a test_size above 0"
            )
        kinds: dict[str, type[Game]] = {"dilemma": Dilemma, "prompt": PromptGame, **MARKETS}
        sizes = self.sizes_for(kinds[self.market if self.game == "market" else self.game])
        self.pairs, self.pair_episodes, self.margin = sizes
        return self

    @model_serializer(mode="wrap")
    def _without_other_games(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A dilemma's log should not say that its market is the auction."""
        given: dict[str, Any] = dump(self)
        return {k: v for k, v in given.items() if _GAME_OF_SETTING.get(k, self.game) == self.game}


@scenario(demo=_DEMO, **PARTS)
async def skills(run: Run, config: Config) -> dict[str, Any]:
    """Agents rewrite their own strategies, and a gate adopts the edits that beat past rivals."""
    game: Game
    if config.game == "prompt":
        train, test = config.train_and_test(run.random("tasks"))
        game = PromptGame(run, config.first_prompt, train, test, config.max_tokens)
    elif config.game == "dilemma":
        game = Dilemma()
    else:
        game = MARKETS[config.market](config.agents)
    return await evolve(run, config, game)
