"""The five advisers: what each one wants, and what a step pays it."""

from collections.abc import Collection

from simledger import Reward, RewardsPaid
from simledger.scenarios.latent.events import BodyMoved
from simledger.scenarios.latent.grid import DIRECTIONS, FOOD, GOAL, SOCIAL, TRAP, label
from simledger.scenarios.latent.world import World

CONTROLLER = "controller"
ADVISERS = {
    "emotion": "You care about mood. Food and being listened to lift it; traps and time lower it.",
    "rational": "You care about reaching the goal by the shortest safe way.",
    "habit": "You care about routine, and like to repeat the last direction.",
    "risk": "You care about safety, and keep the body out of traps above all.",
    "social": "You care about status, which grows on and next to social cells.",
}


def rewards_for(before: World, move: BodyMoved, adopted: Collection[str]) -> RewardsPaid:
    """What `move` earns each adviser, given the world as it was just before."""
    grid, start, end = before.grid, move.path[0], move.path[-1]
    goal, trap = grid[end] == GOAL, grid[end] == TRAP
    food = [grid[cell] for cell in move.path].count(FOOD)
    gained = grid.distance(start, GOAL) - grid.distance(end, GOAL)
    repeated = move.direction is not None and move.direction == before.last_direction
    at_risk = any(grid[grid.walk(start, way, move.stamina)[-1]] == TRAP for way in DIRECTIONS)
    in_company = grid.distance(end, SOCIAL) <= 1
    withdrew = grid.distance(end, SOCIAL) > grid.distance(start, SOCIAL)

    shared = float(goal - trap)
    mood = (-5 + 50 * food - 100 * trap + 30 * ("emotion" in adopted)) / 100
    career = (2 * in_company - 2 * trap + (gained > 0) + 10 * goal) / 10
    rewards = (
        Reward("emotion", mood),
        Reward("rational", 0.2 * gained + shared, shared),
        Reward("habit", 0.2 * repeated),
        Reward("risk", -2.0 if trap else float(at_risk), shared),
        Reward("social", float(in_company - withdrew), shared, career),
    )
    return RewardsPaid(rewards, label(start), move.direction, None if goal or trap else label(end))
