"""The implementer knows one edit: discount the edges that are in use, by a random factor."""

import re

from simledger.scenarios.economy.players.parsing import ParsedPrompt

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


def plays(prompt: ParsedPrompt) -> bool:
    return prompt.task.startswith("Improve a Python function route(")


def wakes(prompt: ParsedPrompt) -> bool:
    return prompt.roles[-1] in _FOLLOWS.get(prompt.role, ())


def act(prompt: ParsedPrompt) -> str:
    if prompt.role in ("planner", "reader"):
        return "Try another order and another discount."
    program = re.findall(r"```python\n(.*?)```", prompt.transcript, re.DOTALL)[-1]
    route = _ROUTE.format(first=prompt.stream.randrange(5), discount=prompt.stream.random())
    return f"```python\n{program.partition('def route')[0]}{route}\n```"
