"""Who was born to whom, and who has died."""

from dataclasses import dataclass

from simledger.events.event import Record
from simledger.events.shared import AgentBorn, AgentDied
from simledger.projections.projection import Projection, on


@dataclass
class Life:
    role: str
    parent: str | None
    generation: int
    born: int
    died: int | None = None


class Lineage(Projection, name="lineage"):
    def __init__(self) -> None:
        self.lives: dict[str, Life] = {}

    @on(AgentBorn)
    def born(self, record: Record[AgentBorn]) -> None:
        birth = record.data
        parent = self.lives.get(birth.parent or "")
        generation = parent.generation + 1 if parent else 0
        self.lives[birth.agent] = Life(birth.role, birth.parent, generation, record.seq)

    @on(AgentDied)
    def died(self, record: Record[AgentDied]) -> None:
        if life := self.lives.get(record.data.agent):
            life.died = record.seq

    def state(self) -> dict[str, Life]:
        return self.lives
