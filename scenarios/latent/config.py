"""The scenario's settings."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from simledger import InputFile
from simledger.scenarios.latent.grid import read_map


class Config(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    episodes: int = Field(default=6, ge=1, le=200, description="Walks from the start.")
    steps: int = Field(default=15, ge=1, le=200, description="The most steps in an episode.")
    map: InputFile | None = Field(default=None, description="A text file with a map of your own.")
    map_view: Literal["image", "text"] = Field(
        default="image", description="How advisers see the map. Use text without vision."
    )
    latent_update: Literal["ema", "frozen", "reset", "shuffled"] = Field(
        default="ema", description="The paper's update of z, or one of three controls."
    )
    decoder: Literal["softmax", "nearest"] = Field(
        default="softmax",
        description="How z becomes style words: the paper's softmax, or the words nearest to z.",
    )
    mood_drives_stamina: bool = Field(
        default=True, description="If false, the body walks as if its mood stayed at 1."
    )
    recall: int = Field(default=3, ge=0, description="Past episodes that the controller recalls.")
    history: int = Field(
        default=15, ge=0, le=200, description="Past steps that the controller sees, with speeds."
    )
    q_rate: float = Field(default=0.1, ge=0, le=1, description="α, Q-learning's rate.")
    discount: float = Field(default=0.9, ge=0, le=1, description="γ, Q-learning's discount.")
    private_weight: float = Field(
        default=1, ge=0, le=100, description="The private reward's weight in Q."
    )
    shared_weight: float = Field(
        default=1, ge=0, le=100, description="The shared reward's weight in Q."
    )
    style_rate: float = Field(
        default=0.05, ge=0, le=10, description="The softmax decoder's learning rate."
    )
    max_tokens: int | None = Field(default=None, ge=1, description="A cap on each reply.")

    @field_validator("map")
    @classmethod
    def _is_a_map(cls, file: InputFile | None) -> InputFile | None:
        if file is not None:
            read_map(file.text)
        return file
