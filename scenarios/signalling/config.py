"""The scenario's settings. The defaults are those of the paper's first study."""

from string import ascii_uppercase
from typing import Literal

from pydantic import BaseModel, Field, field_validator

MAX_LENGTH = 16


class Settings(BaseModel):
    """The game's settings, for any memory."""

    vocabulary: int = Field(default=3, description="V, the letters in the channel: 1 to 26.")
    length: int = Field(default=3, description=f"L, the letters in a message: 1 to {MAX_LENGTH}.")
    window: int = Field(default=20, ge=0, le=1000, description="Past rounds that an agent sees.")
    rounds: int = Field(default=200, ge=1, le=5000, description="Rounds to play.")
    temperature: float = Field(default=1.0, ge=0, le=2, description="Both agents' temperature.")
    permutations: int = Field(
        default=200, ge=0, le=100_000, description="Shuffles in the baseline of TopSim and MI."
    )
    max_tokens: int | None = Field(default=None, ge=1, description="A cap on each reply.")

    @field_validator("vocabulary")
    @classmethod
    def _check_vocabulary(cls, vocabulary: int) -> int:
        if vocabulary < 1:
            raise ValueError("a message needs a letter. Set it to 1 to 26")
        if vocabulary > len(ascii_uppercase):
            raise ValueError(
                "tokens are the letters A to Z. Set it to 1 to 26, and raise length for more "
                "capacity"
            )
        return vocabulary

    @field_validator("length")
    @classmethod
    def _check_length(cls, length: int) -> int:
        if not 1 <= length <= MAX_LENGTH:
            raise ValueError(f"a message cannot have {length} letters. Set it to 1 to {MAX_LENGTH}")
        return length

    @property
    def letters(self) -> str:
        return ascii_uppercase[: self.vocabulary]


class Config(Settings):
    memory: Literal["memory_only", "env_board", "scratchpad", "codebook", "codebook_meta"] = Field(
        default="scratchpad", description="What the agents keep besides their window."
    )
    warm_up: int = Field(default=10, ge=0, description="Rounds before codebook_meta gets its note.")
