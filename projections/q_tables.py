"""What each agent has learnt that an action is worth."""

from collections.abc import Iterable
from typing import Any

from simledger.events.event import Record
from simledger.events.learning import LearningStarted, RewardsPaid
from simledger.projections.projection import Projection, on


class QTables(Projection, name="q_tables"):
    """One-step Q-learning, with a table for each agent. An untried action is worth 0."""

    columns = {"agent": "str", "state": "str", "action": "str", "value": "float"}

    def __init__(self) -> None:
        self.tables: dict[str, dict[str, dict[str, float]]] = {}
        self._rates = LearningStarted()

    def values(self, agent: str, state: str) -> dict[str, float]:
        """The worth of each action that is declared or has been tried in `state`."""
        return dict.fromkeys(self._rates.actions, 0.0) | self.tables.get(agent, {}).get(state, {})

    @on(LearningStarted)
    def started(self, record: Record[LearningStarted]) -> None:
        self._rates = record.data
        for agent in record.data.agents:
            self.tables.setdefault(agent, {})

    @on(RewardsPaid)
    def paid(self, record: Record[RewardsPaid]) -> None:
        step, rates = record.data, self._rates
        if step.action is None:
            return
        for reward in step.rewards:
            earned = rates.private_weight * reward.private + rates.shared_weight * reward.shared
            target = earned + rates.discount * self._best(reward.agent, step.next_state)
            row = self.tables.setdefault(reward.agent, {}).setdefault(step.state, {})
            before = row.get(step.action, 0.0)
            row[step.action] = before + rates.q_rate * (target - before)

    def _best(self, agent: str, state: str | None) -> float:
        if state is None:
            return 0.0
        untried = [] if self._rates.actions else [0.0]
        return max([*self.values(agent, state).values(), *untried])

    def state(self) -> dict[str, dict[str, dict[str, float]]]:
        return self.tables

    def history(self, record: Record[Any]) -> Iterable[tuple[Any, ...]]:
        step = record.data
        if not isinstance(step, RewardsPaid) or step.action is None:
            return ()
        return [
            (each.agent, step.state, step.action, self.tables[each.agent][step.state][step.action])
            for each in step.rewards
        ]
