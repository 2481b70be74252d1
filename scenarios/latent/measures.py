"""A run's results: the measures for study tables, and the data of the paper's figures."""

from array import array
from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import median
from typing import Any, NamedTuple

from simledger import AdviceAdopted, AgentReflected, Latents, Record, on, portable
from simledger.scenarios.latent.advisers import ADVISERS
from simledger.scenarios.latent.events import AdviceGiven, DirectionChosen, EpisodeEnded
from simledger.scenarios.latent.pca import principal_plane

SPIKE = 0.6  # the paper's threshold for a "structured shift" of z


class Update(NamedTuple):
    episode: int
    cosine: float
    l2: float | None
    z: Sequence[float]


class Measures(Latents, name="measures"):
    columns = {}

    def __init__(self) -> None:
        super().__init__()
        self.trails: dict[str, list[Update]] = {adviser: [] for adviser in ADVISERS}
        self.adoptions = dict.fromkeys(ADVISERS, 0)
        self.episodes: list[EpisodeEnded] = []
        self.choices: list[DirectionChosen] = []
        self.abstentions = 0
        self.claims_upheld: list[bool] = []
        self._proposed: dict[str | None, str | None] = {}

    @on(AdviceGiven)
    def advised(self, record: Record[AdviceGiven]) -> None:
        self._proposed[record.actor] = record.data.direction
        self.abstentions += record.data.direction is None

    @on(DirectionChosen)
    def chosen(self, record: Record[DirectionChosen]) -> None:
        self.choices.append(choice := record.data)
        if choice.followed:
            self.claims_upheld.append(self._proposed[choice.followed] == choice.direction)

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
        self.trails[record.data.agent].append(update)

    def results(self) -> dict[str, Any]:
        return self._of_play() | self._of_latents() | self.series()

    def _of_play(self) -> dict[str, Any]:
        emotion = self.adoptions["emotion"]
        others = [count for adviser, count in self.adoptions.items() if adviser != "emotion"]
        return {
            "goal_rate": portable.mean_or_none(
                episode.outcome == "goal" for episode in self.episodes
            ),
            "trap_rate": portable.mean_or_none(
                episode.outcome == "trap" for episode in self.episodes
            ),
            "steps": len(self.choices),
            "emotion_adoptions": emotion,
            "others_adoptions": portable.mean_or_none(others),
            "emotion_rank": 1 + [count > emotion for count in others].count(True),
            "followed_as_said": portable.mean_or_none(self.claims_upheld),
            "abstentions": self.abstentions,
            "stalls": [choice.direction for choice in self.choices].count(None),
        }

    def _of_latents(self) -> dict[str, Any]:
        trails = [trail for trail in self.trails.values() if trail]
        changes = [
            (update.l2 or 0.0, update.episode != before.episode)
            for trail in trails
            for before, update in pairwise(trail)
        ]
        ends = combinations((trail[-1].z for trail in trails), 2)
        return {
            "cosine_plateau": portable.mean_or_none(
                u.cosine for trail in trails for u in trail[len(trail) // 2 :]
            ),
            "l2_median": median(l2 for l2, _ in changes) if changes else None,
            "l2_within_episodes": portable.mean_or_none(l2 for l2, across in changes if not across),
            "l2_across_episodes": portable.mean_or_none(l2 for l2, across in changes if across),
            "spikes": len([l2 for l2, _ in changes if l2 > SPIKE]),
            "separation": portable.mean_or_none(1 - portable.cosine(*pair) for pair in ends),
        }

    def series(self) -> dict[str, Any]:
        """Each adviser's lists have one item for each update of its z."""
        plane, shares = principal_plane([u.z for trail in self.trails.values() for u in trail])
        first, second = map(iter, plane)
        latents = {
            adviser: {
                "episode": [update.episode for update in trail],
                "cosine": [round(update.cosine, 6) for update in trail],
                "l2": [update.l2 and round(update.l2, 6) for update in trail],
                "pc1": [round(next(first), 6) for _ in trail],
                "pc2": [round(next(second), 6) for _ in trail],
            }
            for adviser, trail in self.trails.items()
        }
        return {
            "adoptions": self.adoptions,
            "outcomes": [episode.outcome for episode in self.episodes],
            "pca_variance": [round(share, 6) for share in shares],
            "latents": latents,
        }
