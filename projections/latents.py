"""Each agent's latent strategy: a moving average of its embedded reflections."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import sub
from typing import Any

from simledger.events.core import TextEmbedded
from simledger.events.errors import DamagedLog
from simledger.events.event import Record
from simledger.events.learning import AgentReflected, LatentsCleared, LearningStarted, RewardsPaid
from simledger.events.shared import AdviceAdopted
from simledger.projections import portable
from simledger.projections.projection import Projection, on


@dataclass(frozen=True)
class Latent:
    """The vector `z` just after an update. The first update is number 1, and has no `l2_change`."""

    updates: int
    rate: float
    l2_change: float | None
    cosine_to_first: float
    z: tuple[float, ...]


class Latents(Projection, name="latents"):
    """z has length 1, and moves faster after a step in which its agent was adopted or rewarded."""

    columns = {
        "agent": "str",
        "updates": "int",
        "rate": "float",
        "l2_change": "float",
        "cosine_to_first": "float",
        "z": ["float"],
    }

    def __init__(self) -> None:
        self.current: dict[str, Latent] = {}
        self._rates = LearningStarted()
        self._first: dict[str, tuple[float, ...]] = {}
        self._last: dict[str, Latent] = {}  # outlives a clearing, so that the jump is measured
        self._embeddings: dict[int, TextEmbedded] = {}
        self._adoptions: dict[int, tuple[str, ...]] = {}
        self._boosts: dict[int, dict[str, float]] = {}

    @on(LearningStarted)
    def started(self, record: Record[LearningStarted]) -> None:
        self._rates = record.data

    @on(TextEmbedded)
    def embedded(self, record: Record[TextEmbedded]) -> None:
        self._embeddings[record.seq] = record.data

    @on(AdviceAdopted)
    def adopted(self, record: Record[AdviceAdopted]) -> None:
        self._adoptions[record.seq] = record.data.advisers

    @on(RewardsPaid)
    def paid(self, record: Record[RewardsPaid]) -> None:
        adopted = {agent for seq in record.causes for agent in self._adoptions.get(seq, ())}
        self._boosts[record.seq] = {
            reward.agent: self._rates.latent_rate_for_adoption * (reward.agent in adopted)
            + self._rates.latent_rate_for_reward * max(0.0, reward.private)
            for reward in record.data.rewards
        }

    @on(LatentsCleared)
    def cleared(self, record: Record[LatentsCleared]) -> None:
        self.current = {}

    @on(AgentReflected)
    def reflected(self, record: Record[AgentReflected]) -> None:
        agent, seq = record.data.agent, record.data.embedding
        if seq not in self._embeddings:
            raise DamagedLog(f"Event {record.seq} names event {seq}, which is no text.embedded.")
        embedding = self._embeddings[seq].vector
        if agent not in self.current:
            rate, z = 1.0, portable.normalised(embedding)
        else:
            rate, z = self._rate(agent, record.causes), self.current[agent].z
            if rate:  # normalising again could move the last bit
                pairs = zip(z, embedding, strict=True)
                z = portable.normalised([(1 - rate) * old + rate * new for old, new in pairs])
        last, first = self._last.get(agent), self._first.setdefault(agent, z)
        change = portable.norm(list(map(sub, z, last.z))) if last else None
        latent = Latent(last.updates + 1 if last else 1, rate, change, portable.cosine(z, first), z)
        self.current[agent] = self._last[agent] = latent

    def _rate(self, agent: str, causes: tuple[int, ...]) -> float:
        boost = portable.total(self._boosts.get(seq, {}).get(agent, 0.0) for seq in causes)
        lowest, highest = self._rates.latent_rate_limits
        return min(highest, max(lowest, self._rates.latent_rate + boost))

    def state(self) -> Any:
        return self.current

    def history(self, record: Record[Any]) -> Iterable[tuple[Any, ...]]:
        if not isinstance(record.data, AgentReflected):
            return ()
        return [(record.data.agent, *vars(self.current[record.data.agent]).values())]
