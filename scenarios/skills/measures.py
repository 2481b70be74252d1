"""How near the agents come to the equilibrium, and how much a best response would still gain."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any

from simledger import Stream, portable
from simledger.scenarios.skills.events import PolicyMeasured
from simledger.scenarios.skills.markets import Market
from simledger.scenarios.skills.players import Table
from simledger.scenarios.skills.state import Progress

# The probe's fixed budget, for each agent and type.
PROBE_ACTIONS, SEARCH_EPISODES, SCORING_EPISODES = 21, 300, 1000

Episodes = list[tuple[list[float], float]]  # every seat's action, and the market's luck


async def measure(table: Table, agent: str, generation: int) -> None:
    player, types = table.player(agent), table.market.midpoints(table.settings.measure_bins)
    moves = await table.moves(player, types)
    actions = tuple(moves[private].action for private in types)
    equilibrium = tuple(map(table.market.equilibrium, types))
    distance = portable.mean(abs(a - e) for a, e in zip(actions, equilibrium, strict=True))
    measured = PolicyMeasured(generation, tuple(types), actions, equilibrium, distance)
    calls = (moves[private].seq for private in types)
    table.run.emit(measured, actor=agent, causes=[*player.causes, *calls])


def results(table: Table) -> dict[str, Any]:
    progress = table.run.view(Progress)
    policies = [progress.policies[agent] for agent in table.agents]
    fits = [_fit(policy.types, policy.actions) for policy in policies]
    ideal_slope, _ = _fit(policies[0].types, policies[0].equilibrium)
    slope, intercept = map(portable.mean, zip(*fits, strict=True))
    stream = table.run.random("probe")
    gains = [_probe(table.market, policies, seat, stream) for seat in range(len(policies))]
    return {
        "first_distance": progress.distances[0],
        "final_distance": progress.distances[-1],
        "slope_ratio": slope / ideal_slope + 0.0 if ideal_slope else None,
        "intercept": intercept,
        "probe_gain": portable.mean(gains),
        "adoptions": progress.adoptions,
        "adoptions_per_generation": progress.adoptions / table.settings.generations,
        "paired_variance_ratio": progress.variance_ratio,
        "abstentions": progress.abstentions,
    }


def _fit(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float]:
    """The slope and intercept of least squares."""
    x_mean, y_mean = portable.mean(xs), portable.mean(ys)
    x_offsets = [x - x_mean for x in xs]
    slope = portable.dot(x_offsets, [y - y_mean for y in ys]) / portable.dot(x_offsets, x_offsets)
    return slope, y_mean - slope * x_mean


def _probe(market: Market, policies: Sequence[PolicyMeasured], seat: int, stream: Stream) -> float:
    """Search for a better action at each type, then score it on draws that the search never saw."""
    search = _episodes(market, policies, stream, SEARCH_EPISODES)
    scoring = _episodes(market, policies, stream, SCORING_EPISODES)

    def earnings(private: float, action: float, episodes: Episodes) -> float:
        total = 0.0
        for actions, luck in episodes:
            actions[seat] = action
            total += market.payoff(seat, private, actions, luck)
        return total / len(episodes)

    gains = []
    for private, own in zip(policies[seat].types, policies[seat].actions, strict=True):
        low, high = market.feasible(private)
        grid = (low + (high - low) * n / (PROBE_ACTIONS - 1) for n in range(PROBE_ACTIONS))
        found = {action: earnings(private, action, search) for action in (own, *grid)}
        best = max(found, key=found.__getitem__)
        gains.append(earnings(private, best, scoring) - earnings(private, own, scoring))
    return portable.mean(gains)


def _episodes(
    market: Market, policies: Sequence[PolicyMeasured], stream: Stream, count: int
) -> Episodes:
    """Rivals' types are continuous here, or the probe would only learn to step over their bins."""

    def act(policy: PolicyMeasured) -> float:
        private, xs, ys = stream.uniform(*market.type_range), policy.types, policy.actions
        n = min(max(bisect(xs, private), 1), len(xs) - 1)
        action = ys[n - 1] + (ys[n] - ys[n - 1]) * (private - xs[n - 1]) / (xs[n] - xs[n - 1])
        low, high = market.feasible(private)
        return min(max(action, low), high)

    return [([act(policy) for policy in policies], stream.random()) for _ in range(count)]
