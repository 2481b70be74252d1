"""The implementer knows one edit: discount the edges that are in use, by a random factor."""

import re

from simledger.scenarios.economy.players.parsing import Scene

_ROUTE = """\
def route(prices, broadcast):
    plan, targets = {{}}, broadcast["dest_nodes"]
    for target in targets[{first}:] + targets[:{first}]:
        path = shortest_path(prices, broadcast["source_node"], target)
        plan[target] = [path] * broadcast["num_partitions"]
        for here, there in zip(path, path[1:]):
            prices[here][there] *= {discount:.1f}
    return plan"""
_FOLLOWS = {
    "implementer": ("planner", "reader"),
    "builder": ("implementer",),
    "evaluator": ("builder",),
    "finalizer": ("evaluator",),
}


def plays(scene: Scene) -> bool:
    return scene.task.startswith("Improve a Python function route(")


def wakes(scene: Scene) -> bool:
    return scene.roles[-1] in _FOLLOWS.get(scene.role, ())


def act(scene: Scene) -> str:
    if scene.role in ("planner", "reader"):
        return "Try another order and another discount."
    program = re.findall(r"```python\n(.*?)```", scene.transcript, re.DOTALL)[-1]
    route = _ROUTE.format(first=scene.stream.randrange(5), discount=scene.stream.random())
    return f"```python\n{program.partition('def route')[0]}{route}\n```"
