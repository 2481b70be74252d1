"""CloudCast's one program: how it starts, and every version of it that has run."""

from collections.abc import Iterator
from typing import Any

from simledger import Event, Projection, Record, Recording, on

FIRST_PROGRAM = """\
def shortest_path(prices, source, target):
    cost, path, done = {source: 0.0}, {source: [source]}, set()
    while target not in done:
        here = min([region for region in cost if region not in done], key=lambda r: cost[r])
        done.add(here)
        for there, price in prices[here].items():
            if there not in cost or cost[here] + price < cost[there]:
                cost[there], path[there] = cost[here] + price, path[here] + [there]
    return path[target]


def route(prices, broadcast):
    plan = {}
    for target in broadcast["dest_nodes"]:
        path = shortest_path(prices, broadcast["source_node"], target)
        plan[target] = [path] * broadcast["num_partitions"]
    return plan"""


class ProgramWritten(Event, tag="program.written"):
    program: str


class ProgramEvaluated(Event, tag="program.evaluated"):
    """A program with an `error` has no cost, and gives way to the last one that ran."""

    episode: str
    cost: float | None
    error: str | None
    optimum: float


class Routing(Projection, name="routing"):
    """The program, which persists from episode to episode."""

    def __init__(self) -> None:
        self.draft: Record[ProgramWritten] | None = None  # written, and not yet evaluated
        self.working: list[tuple[str, Record[ProgramEvaluated]]] = []

    @on(ProgramWritten)
    def written(self, record: Record[ProgramWritten]) -> None:
        self.draft = record

    @on(ProgramEvaluated)
    def evaluated(self, record: Record[ProgramEvaluated]) -> None:
        if self.draft and record.data.error is None:
            self.working.append((self.draft.data.program, record))
        self.draft = None

    @property
    def costs(self) -> list[float]:
        return [evaluated.data.cost or 0.0 for _, evaluated in self.working]

    @property
    def latest(self) -> tuple[str, int]:
        """The program as it stands, and the event to cite for it."""
        if self.draft:
            return self.draft.data.program, self.draft.seq
        return self.working[-1][0], self.working[-1][1].seq

    def score(self, version: int = -1) -> float:
        """The share of the first program's cost that a working version saves."""
        costs = self.costs
        return max(0.0, 1 - costs[version] / costs[0]) if costs[0] else 0.0

    def state(self) -> dict[str, Any]:
        if not self.working:
            return {}
        costs = self.costs
        best = costs.index(min(costs))
        return {
            name: {"cost": costs[version], "program": self.working[version][0]}
            for name, version in (("best", best), ("current", -1))
        }


def costs(run: Recording) -> Iterator[str]:
    """No routing program costs less than the exact optimum."""
    for record in run.events(ProgramEvaluated):
        if (cost := record.data.cost) is not None and cost < record.data.optimum:
            yield f"event {record.seq}: ${cost} is below the optimum, ${record.data.optimum}"
