"""The maths players. The executor can do only the operations that its strategy names."""

import re
from contextlib import suppress

from simledger.scenarios.economy.calculator import calculate, format_number
from simledger.scenarios.economy.domains.maths import OPERATIONS
from simledger.scenarios.economy.players.parsing import ParsedPrompt

_STEP = re.compile(rf"\b({'|'.join(map(str.capitalize, OPERATIONS))})\b[^.\d]*(\d{{0,9}})")
_FORGET_CHANCE = 0.25  # the chance that a rewrite loses an operation


def plays(prompt: ParsedPrompt) -> bool:
    return True


def wakes(prompt: ParsedPrompt) -> bool:
    _, _, left = _progress(prompt)
    if prompt.role == "planner" or not prompt.roles:
        return prompt.role == "planner" and not prompt.roles
    if prompt.role == "executor":
        return bool(left) and left[0][0] in known(prompt.strategy)
    return not left


def act(prompt: ParsedPrompt) -> str:
    value, done, left = _progress(prompt)
    if prompt.role == "planner":
        return f"Plan: {', then '.join(name for name, _ in left) or 'work it out'}."
    lines = []
    while value is not None and left and left[0][0] in known(prompt.strategy):
        name, operand = left.pop(0)
        value, done = OPERATIONS[name][1](value, operand), done + 1
        lines.append(f"Step {done} gives {value}.")
    if prompt.role != "executor":
        lines.append(f"Final answer: {_sum_in(prompt.task) if value is None else value}")
    return "\n".join(lines) or "I cannot do the next step."


def known(strategy: str) -> list[str]:
    return [name for name in OPERATIONS if re.search(rf"\b{name}\b", strategy)]


def rewrite(prompt: ParsedPrompt) -> str:
    """Learn an operation: one from the failed task if it is shown, or else any. Maybe lose one."""
    names, stream = known(prompt.strategy), prompt.stream
    if len(names) > 1 and stream.random() < _FORGET_CHANCE:
        names.remove(stream.choice(names))
    missed = [name for name, _ in _steps(prompt.task) if name not in known(prompt.strategy)]
    learnt = stream.choice(missed or list(OPERATIONS))
    listed = " or ".join(name for name in OPERATIONS if name in (*names, learnt))
    return f"Go one step at a time. Take care when you {listed}."


def _steps(task: str) -> list[tuple[str, int]]:
    return [(name.lower(), int(operand or 0) or 1) for name, operand in _STEP.findall(task)]


def _progress(prompt: ParsedPrompt) -> tuple[int | None, int, list[tuple[str, int]]]:
    """The running value, the number of steps done, and the steps left."""
    start = re.match(r"Start with (\d{1,9})\.", prompt.task)
    if not start:
        return None, 0, []
    results = re.findall(r"Step (\d+) gives (-?\d+)", prompt.transcript)
    done, value = results[-1] if results else (0, start[1])
    return int(value), int(done), _steps(prompt.task)[int(done) :]


def _sum_in(question: str) -> str:
    """For any other question, all that it can do is a sum written out in symbols."""
    for expression in re.findall(r"[(\d][\d.,() ]*[-+*/×^][-+*/×^\d.,() ]*[\d)]", question[:2000]):
        with suppress(ValueError):
            return format_number(calculate(expression))
    return "unknown"
