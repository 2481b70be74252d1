"""The accelerator mappings that have been evaluated."""

import json
from typing import Any

from simledger import Event, Projection, Record, on


class MappingEvaluated(Event, tag="mapping.evaluated"):
    """A layer's first mapping is the naive one, which no agent proposed and no episode pays for."""

    episode: str | None
    layer: str
    mapping: str
    energy_pj: float
    cycles: float

    @property
    def edp(self) -> float:
        """In microjoules x cycles."""
        return self.energy_pj / 1e6 * self.cycles


class Mappings(Projection, name="mappings"):
    """Each layer's naive mapping and its record, which carries over from episode to episode."""

    def __init__(self) -> None:
        self.naive: dict[str, Record[MappingEvaluated]] = {}
        self.best: dict[str, Record[MappingEvaluated]] = {}
        self.spent: dict[str | None, int] = {}

    @on(MappingEvaluated)
    def evaluated(self, record: Record[MappingEvaluated]) -> None:
        tried = record.data
        self.naive.setdefault(tried.layer, record)
        self.spent[tried.episode] = self.spent.get(tried.episode, 0) + 1
        if tried.edp < self.best.setdefault(tried.layer, record).data.edp:
            self.best[tried.layer] = record

    def state(self) -> dict[str, Any]:
        return {
            layer: {"edp": best.data.edp, "mapping": json.loads(best.data.mapping)}
            for layer, best in self.best.items()
        }
