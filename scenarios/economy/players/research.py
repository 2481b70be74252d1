"""Evaluates the definitions that a problem spells out, as many a turn as its strategy says."""

import re
from contextlib import suppress

from simledger.scenarios.economy.calculator import calculate, spelt
from simledger.scenarios.economy.players.parsing import Scene

_FINDING = re.compile(r"The (\w+) is (-?[\d.]*\d)\.")


def plays(scene: Scene) -> bool:
    return scene.role in ("literature", "deriver") or any(
        words in scene.role_prompt for words in ("problem", "latest working", "whole answer")
    )


def wakes(scene: Scene) -> bool:
    if scene.role == "deriver":
        return bool(_derive(scene)) or "deriver" not in scene.roles
    if scene.role == "verifier":
        return scene.roles[-1:] == ["deriver"]
    return scene.role == "answer" and not _derive(scene)


def act(scene: Scene) -> str:
    if scene.role == "deriver":
        return " ".join(_derive(scene)[: scene.number]) or "I can derive nothing more."
    if scene.role == "generalist":
        return " ".join(_derive(scene)) or "I have no result."
    if scene.role == "answer":
        return " ".join(each[0] for each in _FINDING.finditer(scene.transcript)) or "No result."
    return "Go on with the definitions, in order."


def _derive(scene: Scene) -> list[str]:
    """The findings that follow from the problem, and that the transcript lacks."""
    values, findings = dict(_FINDING.findall(scene.transcript)), []
    for name, formula in re.findall(r"^(\w+) = (.+)$", scene.task, re.MULTILINE):
        if name not in values:
            with suppress(ValueError):
                values[name] = spelt(calculate(" ".join(values.get(w, w) for w in formula.split())))
                findings += [f"The {name} is {values[name]}."] * (formula != values[name])
    return findings
