"""The controller's memory across episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from simledger import Projection, Record, TextEmbedded, on, portable
from simledger.scenarios.latent.events import EpisodeEnded, Recollection, StepRemembered


@dataclass(frozen=True)
class Episode:
    """The mean of an episode's step vectors, in its three parts."""

    ended: Record[EpisodeEnded]
    trust: tuple[float, ...]
    map: tuple[float, ...]
    reflection: tuple[float, ...]


class Memory(Projection, name="memory"):
    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._steps: list[StepRemembered] = []
        self._embeddings: dict[int, TextEmbedded] = {}

    @on(TextEmbedded)
    def embedded(self, record: Record[TextEmbedded]) -> None:
        self._embeddings[record.seq] = record.data

    @on(StepRemembered)
    def remembered(self, record: Record[StepRemembered]) -> None:
        self._steps.append(record.data)

    @on(EpisodeEnded)
    def ended(self, record: Record[EpisodeEnded]) -> None:
        steps, self._steps = self._steps, []
        trust = _mean([step.trust for step in steps])
        seen = _mean([self._embeddings[step.map].vector for step in steps])
        thought = _mean([self._embeddings[s.reflection].vector for s in steps if s.reflection])
        self.episodes.append(Episode(record, trust, seen, thought or (0.0,) * len(seen)))

    def recall(self, seen: Sequence[float], count: int) -> tuple[Recollection, ...]:
        """The episodes whose maps were most like this one. Of equals, the later comes first."""
        found = []
        for episode in reversed(self.episodes):
            end, similarity = episode.ended.data, portable.cosine(seen, episode.map)
            found.append(Recollection(end.episode, similarity, end.route, end.outcome))
        return tuple(sorted(found, key=lambda each: -each.similarity)[:count])

    def state(self) -> list[dict[str, Any]]:
        return [
            {
                "episode": each.ended.data.episode,
                "outcome": each.ended.data.outcome,
                "route": each.ended.data.route,
                "vector": each.trust + each.map + each.reflection,
            }
            for each in self.episodes
        ]


def _mean(vectors: list[tuple[float, ...]]) -> tuple[float, ...]:
    return tuple(map(portable.mean, zip(*vectors, strict=True)))
