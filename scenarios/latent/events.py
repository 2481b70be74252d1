"""What the scenario logs, besides calls and the shared learning events."""

from typing import Literal

from simledger import AdviceAdopted, Event
from simledger.scenarios.latent.grid import Cell, Direction

Outcome = Literal["goal", "trap", "timeout"]


class WorldLaid(Event, tag="world.laid"):
    rows: tuple[str, ...]
    start: Cell


class DecodersSeeded(Event, tag="decoders.seeded"):
    seed: int
    rate: float


class EpisodeStarted(Event, tag="episode.started"):
    episode: int


class Recollection(Event):
    episode: int
    similarity: float
    route: str
    outcome: Outcome


class EpisodesRecalled(Event, tag="episodes.recalled"):
    recalled: tuple[Recollection, ...]


class StyleDrawn(Event, tag="style.drawn"):
    """One word for each trait, and the chance of each of that trait's three words."""

    words: tuple[str, ...]
    chances: tuple[tuple[float, ...], ...]


class AdviceGiven(Event, tag="advice.given"):
    """`hints` are the directions that the Q-table suggested. No `direction`: it abstains."""

    hints: tuple[Direction, ...]
    direction: Direction | None
    argument: str


class DirectionChosen(Event, tag="direction.chosen"):
    """What the controller said. No `direction`: its reply was unusable, and the body stays put."""

    direction: Direction | None
    reason: str
    followed: str | None


class Adoption(AdviceAdopted):
    """`advisers` proposed the direction taken. There are none if the controller went alone."""

    episode: int
    step: int


class BodyMoved(Event, tag="body.moved"):
    """`path` runs from the cell left to the cell reached."""

    episode: int
    step: int
    direction: Direction | None
    stamina: int
    path: tuple[Cell, ...]


class StepRemembered(Event, tag="step.remembered"):
    """The parts of a step vector: the trust scores, and the seqs of two embeddings."""

    trust: tuple[float, ...]
    map: int
    reflection: int | None


class EpisodeEnded(Event, tag="episode.ended"):
    episode: int
    steps: int
    route: str
    outcome: Outcome
