"""Runs a routing program inside pydantic-monty, which gives it no files and no network."""

from fractions import Fraction
from typing import Any

import msgspec

from simledger.scenarios.economy.domains.lowering import lowered
from simledger.scenarios.economy.domains.network import Broadcast, BrokenPlan, Prices, cost_of

TIME_LIMIT_S, MEMORY_LIMIT_BYTES = 10.0, 128 * 2**20
VERSION = 2  # raise it when an outcome could change, so that a fork does not reuse the old ones
_MAX_ERROR_LENGTH = 300


class Outcome(msgspec.Struct):
    """The dollars for each broadcast and in all, or why there are none."""

    costs: list[float] = []
    total: float | None = None
    error: str | None = None


def run_program(program: str, prices: Prices, broadcasts: list[Broadcast]) -> Outcome:
    """The program gets copies and returns only paths, which are priced outside the sandbox."""
    from pydantic_monty import Monty, MontyCrashedError, MontyError

    program, costs = lowered(program), []
    try:
        with Monty(max_processes=1, request_timeout=3 * TIME_LIMIT_S) as pool:
            for broadcast in broadcasts:
                try:
                    plan = _plan(pool, program, prices, broadcast)
                except MontyCrashedError:
                    # Ctrl-C kills the worker too, and the program is not to blame.
                    plan = _plan(pool, program, prices, broadcast)
                costs.append(cost_of(plan, broadcast, prices))
    except (MontyError, BrokenPlan) as error:
        return Outcome(error=str(error)[:_MAX_ERROR_LENGTH])
    return Outcome(list(map(float, costs)), float(sum(costs, Fraction())))


def _plan(pool: Any, program: str, prices: Prices, broadcast: Broadcast) -> Any:
    from pydantic_monty import CollectString

    limits = {
        "max_feed_duration_secs": TIME_LIMIT_S,
        "max_memory": MEMORY_LIMIT_BYTES,
        "max_total_sleep_secs": 0,
    }
    with pool.checkout(limits=limits) as session:
        return session.feed_run(
            f"{program}\n\nroute(_prices, _broadcast)",
            inputs={"_prices": prices, "_broadcast": msgspec.to_builtins(broadcast)},
            print_callback=CollectString(2**20),
        )
