"""How far each adviser is trusted."""

from collections.abc import Iterable
from typing import Any

from simledger.events.event import Record
from simledger.events.learning import LearningStarted, RewardsPaid
from simledger.events.shared import AdviceAdopted
from simledger.projections import portable
from simledger.projections.projection import Projection, on


class Trust(Projection, name="trust"):
    """Scores in [0, 1]. Each step moves them toward the agents who did better than the mean."""

    columns = {"agent": "str", "trust": "float"}

    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self._rates = LearningStarted()
        self._adoptions: dict[int, tuple[str, ...]] = {}

    def __getitem__(self, agent: str) -> float:
        return self.scores.get(agent, self._rates.initial_trust)

    @on(LearningStarted)
    def started(self, record: Record[LearningStarted]) -> None:
        self._rates = record.data
        self.scores |= {agent: self[agent] for agent in record.data.agents}

    @on(AdviceAdopted)
    def adopted(self, record: Record[AdviceAdopted]) -> None:
        self._adoptions[record.seq] = record.data.advisers

    @on(RewardsPaid)
    def paid(self, record: Record[RewardsPaid]) -> None:
        rates = self._rates
        adopted = {agent for seq in record.causes for agent in self._adoptions.get(seq, ())}
        merits = {
            reward.agent: rates.trust_rate * (reward.shared + max(0.0, reward.standing))
            + rates.trust_for_adoption * (reward.agent in adopted)
            for reward in record.data.rewards
        }
        mean = portable.mean(merits.values()) if merits else 0.0
        for agent, merit in merits.items():
            self.scores[agent] = min(1.0, max(0.0, self[agent] + merit - mean))

    def state(self) -> dict[str, float]:
        return self.scores

    def history(self, record: Record[Any]) -> Iterable[tuple[Any, ...]]:
        return () if record.type == AdviceAdopted.tag else list(self.scores.items())
