"""Evaluates the definitions that a problem spells out, as many in a turn as a strategy says."""

import re
from contextlib import suppress

from simledger.scenarios.economy.calculator import calculate, format_number
from simledger.scenarios.economy.players.parsing import ParsedPrompt

_FINDING = re.compile(r"The (\w+) is (-?[\d.]*\d)\.")


def plays(prompt: ParsedPrompt) -> bool:
    return prompt.role in ("literature", "deriver") or any(
        words in prompt.role_prompt for words in ("problem", "latest working", "whole answer")
    )


def wakes(prompt: ParsedPrompt) -> bool:
    if prompt.role == "deriver":
        return bool(_derive(prompt)) or "deriver" not in prompt.roles
    if prompt.role == "verifier":
        return prompt.roles[-1:] == ["deriver"]
    return prompt.role == "answer" and not _derive(prompt)


def act(prompt: ParsedPrompt) -> str:
    if prompt.role == "deriver":
        return " ".join(_derive(prompt)[: prompt.number]) or "I can derive nothing more."
    if prompt.role == "generalist":
        return " ".join(_derive(prompt)) or "I have no result."
    if prompt.role == "answer":
        return " ".join(each[0] for each in _FINDING.finditer(prompt.transcript)) or "No result."
    return "Go on with the definitions, in order."


def _derive(prompt: ParsedPrompt) -> list[str]:
    """The findings that follow from the problem, and that the transcript lacks."""
    values, findings = dict(_FINDING.findall(prompt.transcript)), []
    for name, formula in re.findall(r"^(\w+) = (.+)$", prompt.task, re.MULTILINE):
        if name not in values:
            with suppress(ValueError):
                values[name] = format_number(
                    calculate(" ".join(values.get(w, w) for w in formula.split()))
                )
                findings += [f"The {name} is {values[name]}."] * (formula != values[name])
    return findings
