"""What the scenario logs, besides calls, transfers and the gate's own events."""

from simledger import AgentBorn, BidPlaced, EditProposed, Event, PairEvaluated


class Skill(Event):
    condition: str
    strategy: str


class EvolutionStarted(Event, tag="evolution.started"):
    """The game's class, and the sizes in force, whether the settings or the game chose them."""

    game: str
    pairs: int
    pair_episodes: int
    margin: float


class Founded(AgentBorn):
    skills: tuple[Skill, ...] = ()


class Bid(BidPlaced):
    """`asked` is the model's number before clipping. With no number, the agent abstains."""

    generation: int
    private: float
    asked: float | None
    action: float
    abstained: bool


class EpisodePlayed(Event, tag="episode.played"):
    generation: int
    payoffs: tuple[float, ...]


class NoteWritten(Event, tag="note.written"):
    generation: int
    note: str


class StepSkipped(Event, tag="step.skipped"):
    """A role gave no usable reply. In a market, `Bid.abstained` records this for the actor."""

    generation: int
    role: str


class SkillEdit(EditProposed):
    generation: int = 0
    skills: tuple[Skill, ...] = ()


class Pair(PairEvaluated):
    """A snapshot is a past population, numbered by the generation after which it was archived."""

    generation: int = 0
    snapshot: int = 0
    seed: int = 0
    incumbent_snapshot: int = 0
    incumbent_seed: int = 0


class PopulationArchived(Event, tag="population.archived"):
    generation: int


class PolicyMeasured(Event, tag="policy.measured"):
    generation: int
    types: tuple[float, ...]
    actions: tuple[float, ...]
    equilibrium: tuple[float, ...]  # empty if the market has none
    distance: float | None


class PayoffMeasured(Event, tag="payoff.measured"):
    """An agent's mean payoff on draws that no trial uses, or a prompt's held-out score."""

    generation: int
    payoff: float


class HeldOutScored(Event, tag="held_out.scored"):
    """One held-out task, under the prompt that was adopted in `generation`."""

    generation: int
    task: str
    score: float | None  # None if the task is unscored
