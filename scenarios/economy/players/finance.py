"""Finds the line of the accounts that shares most words with the question, and does one sum."""

import re

from simledger.scenarios.economy.players.parsing import ParsedPrompt, words_in

_FIGURE = re.compile(r"(?<![\d.,])(?!(?:19|20)\d\d\b)\d[\d,]*(?:\.\d+)?")  # skips years
_FORMULAS = {
    "percentage": "100 * ({0} - {1}) / {1}",
    "average": "({0} + {1}) / 2",
    "": "{0} - {1}",
}
_FILLER = {"the", "in", "and", "of", "was", "is", "to"}


def plays(prompt: ParsedPrompt) -> bool:
    return prompt.role in ("searcher", "reader", "answerer") or "Calculate: " in prompt.role_prompt


def wakes(prompt: ParsedPrompt) -> bool:
    return prompt.role == _next_role(prompt)


def act(prompt: ParsedPrompt) -> str:
    role = _next_role(prompt) if prompt.role == "generalist" else prompt.role
    if role == "reader":
        return f"Table: {prompt.task}"
    if role == "searcher":
        return f"Search: {' '.join(sorted(words_in(prompt.task) - _FILLER))}"
    if role == "calculator":
        formula = next(each for word, each in _FORMULAS.items() if word in prompt.task)
        return f"Calculate: {formula.format(*_figures(prompt) or (0, 0))}"
    results = re.findall(r"^Result: (\S+)", prompt.transcript, re.MULTILINE)
    return f"Final answer: {results[-1] if results else 'unknown'}"


def _next_role(prompt: ParsedPrompt) -> str:
    if "] Table:" not in prompt.transcript:
        return "reader"
    if not _figures(prompt):
        return "answerer" if "] Search:" in prompt.transcript else "searcher"
    return "answerer" if "] Calculate:" in prompt.transcript else "calculator"


def _figures(prompt: ParsedPrompt) -> list[str]:
    asked = {word for word in words_in(prompt.task) - _FILLER if word.isalpha()}
    lines = [
        line
        for line in prompt.transcript.splitlines()
        if not line.startswith("[") and len(_FIGURE.findall(line)) > 1 and asked & words_in(line)
    ]
    best = max(lines, key=lambda line: len(asked & words_in(line)), default="")
    return _FIGURE.findall(best)[:2]
