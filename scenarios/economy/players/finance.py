"""Finds the line of the accounts that shares most words with the question, and does one sum."""

import re

from simledger.scenarios.economy.players.parsing import Scene, words_in

_FIGURE = re.compile(r"(?<![\d.,])(?!(?:19|20)\d\d\b)\d[\d,]*(?:\.\d+)?")  # a year is no figure
_FORMULAS = {
    "percentage": "100 * ({0} - {1}) / {1}",
    "average": "({0} + {1}) / 2",
    "": "{0} - {1}",
}
_FILLER = {"the", "in", "and", "of", "was", "is", "to"}


def plays(scene: Scene) -> bool:
    return scene.role in ("searcher", "reader", "answerer") or "Calculate: " in scene.role_prompt


def wakes(scene: Scene) -> bool:
    return scene.role == _next_role(scene)


def act(scene: Scene) -> str:
    role = _next_role(scene) if scene.role == "generalist" else scene.role
    if role == "reader":
        return f"Table: {scene.task}"
    if role == "searcher":
        return f"Search: {' '.join(sorted(words_in(scene.task) - _FILLER))}"
    if role == "calculator":
        formula = next(each for word, each in _FORMULAS.items() if word in scene.task)
        return f"Calculate: {formula.format(*_figures(scene) or (0, 0))}"
    results = re.findall(r"^Result: (\S+)", scene.transcript, re.MULTILINE)
    return f"Final answer: {results[-1] if results else 'unknown'}"


def _next_role(scene: Scene) -> str:
    if "] Table:" not in scene.transcript:
        return "reader"
    if not _figures(scene):
        return "answerer" if "] Search:" in scene.transcript else "searcher"
    return "answerer" if "] Calculate:" in scene.transcript else "calculator"


def _figures(scene: Scene) -> list[str]:
    asked = {word for word in words_in(scene.task) - _FILLER if word.isalpha()}
    lines = [
        line
        for line in scene.transcript.splitlines()
        if not line.startswith("[") and len(_FIGURE.findall(line)) > 1 and asked & words_in(line)
    ]
    best = max(lines, key=lambda line: len(asked & words_in(line)), default="")
    return _FIGURE.findall(best)[:2]
