"""What became of one cell, read from its run."""

from functools import partial
from typing import Any, Literal

import msgspec

from simledger.engine.gateway import Costs
from simledger.events.errors import SimledgerError, message_of
from simledger.projections.usage import Usage
from simledger.replay.recording import Recording, Status
from simledger.studies.manifest import Cell, digest_of

CellStatus = Status | Literal["waiting", "damaged", "changed"]
_LARGEST = 1e300  # JSON's integers have no limit, and sums of these still fit in a float


class CellResult(msgspec.Struct, frozen=True):
    run: str
    condition: str
    seed: int
    status: CellStatus
    head: str | None = None
    calls: int = 0
    unusable: int = 0  # replies whose outcome is not ok
    cost: float | None = 0.0
    measures: dict[str, float | None] = {}
    problem: str | None = None
    models: list[str] = []  # those that answered
    costs: Costs = Costs()


def result_of(cell: Cell, run: Recording | None, problem: str | None) -> CellResult:
    """`problem` is what the last sweep noted, if it left the cell unfinished."""
    result = partial(CellResult, cell.run, cell.condition, cell.seed)
    if run is None:
        return result("waiting", problem=problem)
    try:
        if digest_of(run.started) != cell.digest:
            return result("changed", problem="Its run has other settings than the study gave it.")
        usage = run.view(Usage)
        calls = usage.total("calls")
        return result(
            run.status,
            run.head,
            calls=calls,
            unusable=calls - usage.total("ok"),
            cost=(costs := run.costs).bought,
            costs=costs,
            models=sorted(usage.by_model),
            measures=measures_in(run.results),
            problem=None if run.ending == "finished" else problem,
        )
    except SimledgerError as error:
        return result("damaged", cost=None, costs=Costs(None), problem=message_of(error))


def measures_in(results: dict[str, Any]) -> dict[str, float | None]:
    """The top-level numbers. True counts as 1, so that its mean is a rate."""
    return {
        name: None if value is None or abs(value) > _LARGEST else float(value)
        for name, value in results.items()
        if value is None or isinstance(value, int | float)
    }
