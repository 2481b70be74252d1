"""A run's results: the measures for study tables, and the data of the paper's figures."""

from array import array
from collections.abc import Sequence
from itertools import combinations, pairwise
from operator import eq
from statistics import median
from typing import Any, NamedTuple

from simledger import AdviceAdopted, AgentReflected, Latents, Record, Run, on, portable
from simledger.scenarios.latent.advisers import ADVISERS
from simledger.scenarios.latent.events import AdviceGiven, DirectionChosen, EpisodeEnded, StyleDrawn
from simledger.scenarios.latent.pca import principal_plane
from simledger.scenarios.latent.styles import Styles, Vector

SPIKE = 0.6  # the paper's threshold for a "structured shift" of z


def results(run: Run) -> dict[str, Any]:
    measures = run.view(Measures)
    words = {
        "words_same_if_frozen": portable.mean(run.view(FrozenStyles).same),
        "words_same_if_swapped": portable.mean(run.view(SwappedStyles).same),
    }
    return measures.outcomes() | words | measures.latent_changes() | measures.series()


class CounterfactualStyles(Styles):
    """Decodes each style again from another z, with the run's own random draws and rewards."""

    def __init__(self) -> None:
        super().__init__()
        self.same: list[bool] = []  # for each style word of the run

    def drawn(self, record: Record[StyleDrawn]) -> None:
        super().drawn(record)
        adviser = str(record.actor)
        # The decoder learns from the words that it would have drawn, as it does in a real run.
        style = self._drawn[adviser] = self.decode(adviser, record.data.draws)
        self.same += map(eq, style.words, record.data.words)


class FrozenStyles(CounterfactualStyles):
    """Each decoder gets its adviser's first z throughout."""

    def __init__(self) -> None:
        super().__init__()
        self._frozen: dict[str, Vector] = {}

    def reflected(self, record: Record[AgentReflected]) -> None:
        super().reflected(record)
        self._frozen.setdefault(record.data.agent, self.current[record.data.agent].z)

    def z(self, adviser: str) -> Vector | None:
        return self._frozen.get(adviser)


class SwappedStyles(CounterfactualStyles):
    """Each decoder gets the z of the next adviser."""

    def z(self, adviser: str) -> Vector | None:
        names = list(ADVISERS)
        return super().z(names[(names.index(adviser) + 1) % len(names)])


class Update(NamedTuple):
    episode: int
    cosine: float
    l2: float | None
    z: Sequence[float]


class Measures(Latents, name="measures"):
    """Each update of each z, and the counts behind the run's results."""

    columns = {}

    def __init__(self) -> None:
        super().__init__()
        self.trajectories: dict[str, list[Update]] = {adviser: [] for adviser in ADVISERS}
        self.adoptions = dict.fromkeys(ADVISERS, 0)
        self.episodes: list[EpisodeEnded] = []
        self.choices: list[DirectionChosen] = []
        self.abstentions = 0
        self.followed_as_said: list[bool] = []
        self._proposed: dict[str | None, str | None] = {}

    @on(AdviceGiven)
    def advised(self, record: Record[AdviceGiven]) -> None:
        self._proposed[record.actor] = record.data.direction
        self.abstentions += record.data.direction is None

    @on(DirectionChosen)
    def chosen(self, record: Record[DirectionChosen]) -> None:
        self.choices.append(choice := record.data)
        if choice.followed:
            self.followed_as_said.append(self._proposed[choice.followed] == choice.direction)

    @on(EpisodeEnded)
    def ended(self, record: Record[EpisodeEnded]) -> None:
        self.episodes.append(record.data)

    def adopted(self, record: Record[AdviceAdopted]) -> None:
        super().adopted(record)
        for adviser in record.data.advisers:
            self.adoptions[adviser] += 1

    def reflected(self, record: Record[AgentReflected]) -> None:
        super().reflected(record)
        now, episode = self.current[record.data.agent], len(self.episodes) + 1
        update = Update(episode, now.cosine_to_first, now.l2_change, array("d", now.z))
        self.trajectories[record.data.agent].append(update)

    def outcomes(self) -> dict[str, Any]:
        emotion = self.adoptions["emotion"]
        others = [count for adviser, count in self.adoptions.items() if adviser != "emotion"]
        return {
            "goal_rate": portable.mean_or_none(each.outcome == "goal" for each in self.episodes),
            "trap_rate": portable.mean_or_none(each.outcome == "trap" for each in self.episodes),
            "steps": len(self.choices),
            "emotion_adoptions": emotion,
            "emotion_share": emotion / len(self.choices),
            "others_adoptions": portable.mean_or_none(others),
            "emotion_rank": 1 + [count > emotion for count in others].count(True),
            "followed_as_said": portable.mean_or_none(self.followed_as_said),
            "abstentions": self.abstentions,
            "stalls": [choice.direction for choice in self.choices].count(None),
        }

    def latent_changes(self) -> dict[str, Any]:
        trajectories = [trajectory for trajectory in self.trajectories.values() if trajectory]
        changes = [
            (update.l2 or 0.0, update.episode != before.episode)
            for trajectory in trajectories
            for before, update in pairwise(trajectory)
        ]
        ends = combinations((trajectory[-1].z for trajectory in trajectories), 2)
        return {
            "cosine_plateau": portable.mean_or_none(
                u.cosine for trajectory in trajectories for u in trajectory[len(trajectory) // 2 :]
            ),
            "l2_median": median(l2 for l2, _ in changes) if changes else None,
            "l2_within_episodes": portable.mean_or_none(l2 for l2, across in changes if not across),
            "l2_across_episodes": portable.mean_or_none(l2 for l2, across in changes if across),
            "spikes": len([l2 for l2, _ in changes if l2 > SPIKE]),
            "separation": portable.mean_or_none(1 - portable.cosine(*pair) for pair in ends),
        }

    def series(self) -> dict[str, Any]:
        """Each adviser's lists have one item for each update of its z."""
        plane, shares = principal_plane(
            [u.z for trajectory in self.trajectories.values() for u in trajectory]
        )
        first, second = map(iter, plane)
        latents = {
            adviser: {
                "episode": [update.episode for update in trajectory],
                "cosine": [round(update.cosine, 6) for update in trajectory],
                "l2": [update.l2 and round(update.l2, 6) for update in trajectory],
                "pc1": [round(next(first), 6) for _ in trajectory],
                "pc2": [round(next(second), 6) for _ in trajectory],
            }
            for adviser, trajectory in self.trajectories.items()
        }
        return {
            "adoptions": self.adoptions,
            "outcomes": [episode.outcome for episode in self.episodes],
            "pca_variance": [round(share, 6) for share in shares],
            "latents": latents,
        }
