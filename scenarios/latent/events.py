"""What the scenario logs, besides calls and the shared learning events."""

from typing import Literal

from simledger import AdviceAdopted, Event
from simledger.scenarios.latent.grid import Cell, Direction

Outcome = Literal["goal", "trap", "timeout"]


class WorldLaid(Event, tag="world.laid"):
    """The map, and the cell where the body starts."""

    rows: tuple[str, ...]
    start: Cell


class DecodersSeeded(Event, tag="decoders.seeded"):
    seed: int
    rate: float


class WordsEmbedded(Event, tag="words.embedded"):
    """Selects the `nearest` decoder. It holds the seq of each style word's embedding."""

    embeddings: tuple[int, ...]


class EpisodeStarted(Event, tag="episode.started"):
    episode: int


class Recollection(Event):
    """A recalled episode, with the controller's reflection that is nearest to its mean.

    Logs of the scenario's version 1 have no `reflection`.
    """

    episode: int
    similarity: float
    route: str
    outcome: Outcome
    reflection: str = ""


class EpisodesRecalled(Event, tag="episodes.recalled"):
    recalled: tuple[Recollection, ...]


class StyleDrawn(Event, tag="style.drawn"):
    """For each trait: the word, the chances of its three words, and the uniform draw used."""

    words: tuple[str, ...]
    chances: tuple[tuple[float, ...], ...]
    draws: tuple[float, ...] = ()  # absent from logs of the scenario's version 1


class AdviceGiven(Event, tag="advice.given"):
    """`hints` are the Q-table's best directions. `direction` is None if it abstained."""

    hints: tuple[Direction, ...]
    direction: Direction | None
    argument: str


class DirectionChosen(Event, tag="direction.chosen"):
    """What the controller said. After an unusable reply there is no `direction`."""

    direction: Direction | None
    reason: str
    followed: str | None


class Adoption(AdviceAdopted):
    """`advisers` proposed the direction taken. It is empty if no adviser did."""

    episode: int
    step: int


class BodyMoved(Event, tag="body.moved"):
    """`path` runs from the cell left to the cell reached."""

    episode: int
    step: int
    direction: Direction | None
    stamina: int
    path: tuple[Cell, ...]


class StepObserved(Event, tag="step.observed"):
    """What the controller is told of a step. There is no `next_speed` after the goal or a trap."""

    episode: int
    step: int
    direction: Direction | None
    advisers: tuple[str, ...]
    start: Cell
    end: Cell
    ending: Outcome | None
    speed: int
    next_speed: int | None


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
