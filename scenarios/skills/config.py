"""The scenario's settings. The paper fixes only the number of agents; the other values are ours."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator


class Settings(BaseModel):
    """The method's settings, for any market."""

    method: Literal["oase", "reflexion"] = Field(
        default="oase", description="Test rival edits, or adopt one revision untested."
    )
    gate: Literal["holm", "normal", "margin", "none"] = Field(
        default="holm", description="The test that an edit must pass."
    )
    paired: bool = Field(default=True, description="Edit and incumbent meet the same draws.")
    generations: int = Field(default=20, ge=1, le=10_000, description="Rounds of editing.")
    agents: int = Field(default=4, ge=2, le=20, description="N, the players in the market.")
    episodes: int = Field(default=8, ge=1, le=1000, description="Played in each generation.")
    candidates: int = Field(default=3, ge=1, le=50, description="C, the edits in a proposal.")
    pairs: int = Field(default=8, ge=2, le=10_000, description="m, the trials of each edit.")
    pair_episodes: int = Field(default=1, ge=1, le=1000, description="E, the episodes in a trial.")
    margin: float | None = Field(
        default=None, ge=0, description="The gain to pass. Unset: 0.005, or 0.01 in Cournot."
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
        default=20, ge=0, le=1000, description="Private types are midpoints of bins. 0: continuous."
    )
    measure_bins: int = Field(default=20, ge=2, le=1000, description="Types at which to measure.")
    max_tokens: int | None = Field(default=None, ge=1, description="A cap on each reply.")


class Config(Settings):
    market: Literal["auction", "cournot"] = Field(default="auction", description="The game played.")

    @model_validator(mode="after")
    def _equilibrium_is_feasible(self) -> Self:
        if self.market == "cournot" and not 3 <= self.agents <= 15:
            raise ValueError(
                "Cournot's equilibrium lies within the allowed quantities only for 3 to 15 agents"
            )
        return self
