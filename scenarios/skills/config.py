"""The method's settings. The paper fixes only the number of agents; the other values are ours."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from simledger.scenarios.skills.game import Game
from simledger.scenarios.skills.markets import Market


class Sizes(NamedTuple):
    pairs: int
    pair_episodes: int
    margin: float


class Settings(BaseModel):
    """The method's settings, for any game."""

    method: Literal["oase", "reflexion"] = Field(
        default="oase", description="Test rival edits, or adopt one revision untested."
    )
    gate: Literal["holm", "normal", "margin", "none"] = Field(
        default="holm", description="The test that an edit must pass."
    )
    paired: bool = Field(default=True, description="Edit and incumbent meet the same draws.")
    generations: int = Field(default=20, ge=1, le=10_000, description="Rounds of editing.")
    agents: int = Field(default=4, ge=1, le=20, description="N, the players in the game.")
    episodes: int = Field(default=8, ge=1, le=1000, description="Played in each generation.")
    candidates: int = Field(default=3, ge=1, le=50, description="C, the edits in a proposal.")
    pairs: int | None = Field(
        default=None, ge=2, le=10_000, description="m, the trials of an edit. Unset: the game's."
    )
    pair_episodes: int | None = Field(
        default=None, ge=1, le=1000, description="E, the episodes in a trial. Unset: the game's."
    )
    margin: float | None = Field(
        default=None, ge=0, description="The gain to pass. Unset: the game's."
    )
    alpha: float = Field(default=0.05, ge=1e-12, le=0.5, description="The gate's error rate.")
    novelty_weight: float = Field(
        default=0.25, ge=0, description="Novelty's weight in the ranking."
    )
    window: int = Field(default=5, ge=1, description="W, the past populations that edits meet.")
    notes: int = Field(default=5, ge=0, description="H, the notes that an agent remembers.")
    max_skills: int = Field(default=6, ge=2, description="K, the skills in a library.")
    max_operations: int = Field(default=3, ge=1, description="The operations in one edit.")
    max_length: int = Field(
        default=240, ge=20, description="Characters in a condition or strategy."
    )
    type_bins: int = Field(
        default=20,
        ge=0,
        le=1000,
        description="In a market, the types at which the actor is asked. 0: every type drawn.",
    )
    measure_bins: int = Field(default=20, ge=2, le=1000, description="A market's measured types.")
    max_tokens: int | None = Field(default=None, ge=1, description="A cap on each reply.")

    def sizes_for(self, game: Game | type[Game]) -> Sizes:
        """The settings that are given, and the game's own for the rest."""
        is_market = issubclass(game if isinstance(game, type) else type(game), Market)
        # Without bins, every episode of a market costs calls, as in any other game.
        usual = Game if is_market and not self.type_bins else game
        sizes = Sizes(
            self.pairs or usual.pairs,
            self.pair_episodes or usual.pair_episodes,
            float(game.margin if self.margin is None else self.margin),
        )
        if sizes.pairs < 2 or sizes.pair_episodes < 1 or not sizes.margin >= 0:
            raise ValueError(
                f"The game sets {sizes}. Give it 2 or more pairs, 1 or more pair_episodes and a "
                "margin of 0 or more"
            )
        return sizes
