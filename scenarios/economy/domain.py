"""What a domain gives the market: roles, tasks, actions and a score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from simledger import Run, Stream, option
from simledger.scenarios.economy.episode import Episode
from simledger.scenarios.economy.state import Agent
from simledger.tasks import (
    FINAL_LINE,
    Row,
    Score,
    Task,
    TaskSettings,
    choose_scorer,
    read_tasks,
    score,
)


@dataclass(frozen=True)
class Role:
    """A job in the team. It starts with one agent, a founder, for each of `strategies`.

    A turn by a role that `answers` ends the episode.
    """

    name: str
    prompt: str
    strategies: Sequence[str] = ("Be brief and exact.",)
    wake_up: str = "Act when your role would move the task forward."
    answers: bool = False

    def __post_init__(self) -> None:
        # A string is a sequence too, and would give the role a founder for each character.
        if isinstance(self.strategies, str) or not self.strategies:
            raise ValueError(
                f"The role {self.name} has strategies={self.strategies!r:.60}. Give a list with "
                'one text for each founder, such as ["Be brief."]'
            )


@dataclass(frozen=True)
class Action:
    """A turn's text for the transcript, the events behind it, and any reward that it earns."""

    text: str
    causes: Sequence[int] = ()
    final: bool = False
    reward: float = 0.0


class Domain:
    """Subclass it with a `name` and `roles`. The default methods suit questions with answers."""

    name: ClassVar[str]
    roles: ClassVar[Sequence[Role]]
    solo: ClassVar[Role] = Role("generalist", f"Solve the task alone. {FINAL_LINE}", answers=True)
    terms: ClassVar[Mapping[str, Any]] = {}  # its own defaults for the market's terms
    reference_terms: ClassVar[Mapping[str, Any]] = {}  # further defaults for `preset=reference`
    holds_out: ClassVar[bool] = True  # False if the aim is the best solution to the tasks at hand
    columns: ClassVar[Sequence[str]] = ()  # the extra columns of a task file that `adapt` reads
    needs: ClassVar[str | None] = None  # a module from the package extra of this domain's name

    def __init__(self, settings: TaskSettings) -> None:
        self.settings = settings

    def read(self, text: str) -> list[Task]:
        """The tasks in a file. Raise ValueError, naming the row, to refuse it."""
        is_frozen = getattr(self.settings, "population", None) is not None
        return read_tasks(
            text,
            self.settings,
            needs_answers=not is_frozen,
            adapt=self.adapt,
            own_columns=self.columns,
        )

    def adapt(self, task: Task, row: Row) -> Task:
        """Finish a task that `read` found in this row, by choosing its scorer."""
        return choose_scorer(task, self.settings.scorer, row)

    def generate(self, stream: Stream) -> list[Task]:
        """The tasks to use when no file is given."""
        raise ValueError(
            f"{self.name} has no tasks of its own. Give some with "
            + option("config", key="tasks", blank="PATH")
        )

    def episodes(self, training_tasks: int) -> int:
        """The number of training episodes when `episodes` is not set."""
        return 2 * min(training_tasks, 40)

    async def begin(self, episode: Episode) -> None:
        """Prepare an episode, before any agent is asked whether it wakes."""

    def wakes(self, role: str, episode: Episode) -> bool | None:
        """Whether a role wakes by rule. With None, the model is asked for each agent."""
        return None

    async def act(self, agent: Agent, episode: Episode) -> Action:
        said = await episode.ask(agent)
        return Action(said.value, [said.seq], final=self.answers(agent.role))

    async def score(self, episode: Episode) -> Score:
        last = episode.turns[-1:]
        return await score(
            episode.run,
            episode.task,
            episode.answer,
            role="actor",
            actor=last[0].actor if last else None,
            truncated=episode.was_cut_off,
            causes=[turn.seq for turn in last],
            params=episode.params,
        )

    def results(self, run: Run) -> dict[str, Any]:
        """Measures to add to the run's results."""
        return {}

    def answers(self, role: str) -> bool:
        return any(each.answers for each in (*self.roles, self.solo) if each.name == role)
