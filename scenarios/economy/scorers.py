"""Ways to compare an answer with its reference. One that fails leaves the task unscored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from simledger import EffectFailed
from simledger.scenarios.economy import judging
from simledger.scenarios.economy.answers import (
    as_latex,
    as_number,
    bare,
    final_answer,
    number_given,
)
from simledger.scenarios.economy.episode import Episode
from simledger.scenarios.economy.equivalence import equivalent
from simledger.scenarios.economy.tables import Row

_RELATIVE_TOLERANCE = Fraction(1, 10**6)
_MAX_WORDS_TO_MATCH = 15
_LATEX = re.compile(r"\\(?:[dt]?frac|sqrt|pi|left)|\w\^[\w{(]")
_INTEGER = re.compile(r"-?\d{1,60}")


@dataclass(frozen=True)
class Score:
    """`value` is from 0 to 1, or None for unscored. Rewards go by `gain` if it is given."""

    value: float | None
    answer: str | None = None
    scorer: str = ""
    causes: Sequence[int] = ()
    gain: float | None = None


def choose(setting: str, reference: str | None, row: Row) -> str:
    """The scorer for one reference. Raises ValueError if the reference does not suit it."""
    if reference is None or setting in ("exact", "maths", "judge"):
        return setting
    if doubt := _doubt_about(reference, setting, row.separator):
        raise ValueError(f"{row.place}: the answer {reference!r:.60} {doubt}")
    is_code = re.match(r"\+|0\d", reference)  # 007 is not seven
    if setting == "numeric" or (as_number(reference) is not None and not is_code):
        return "numeric"
    return "maths" if _LATEX.search(reference) else "exact"


def _doubt_about(reference: str, setting: str, separator: str) -> str | None:
    """Why comparing with this reference could mark right answers wrong, and what to do."""
    is_number, digits = as_number(reference) is not None, reference.strip("-−$€£% \xa0")
    if not is_number and re.fullmatch(r"[\d.\s]*\d,\d+", digits):
        return (
            "may have a decimal comma. "
            "Write it with a point, or compare it as text with --set scorer=exact"
        )
    if setting == "numeric":
        return None if is_number else "is not a number. Change it, or leave `scorer` unset"
    # Spreadsheets separate by semicolons in the countries that swap the comma and the point.
    if separator == ";" and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
        return (
            "can be read in two ways in a file with semicolons. "
            "If a point marks decimals and a comma thousands, say so with --set scorer=numeric"
        )
    if len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", reference)) > _MAX_WORDS_TO_MATCH:
        return (
            "is prose, which a reply will hardly match word for word. "
            "Have a model mark it with --set scorer=judge, or insist with --set scorer=exact"
        )
    return None


async def score(episode: Episode) -> Score:
    task, text = episode.task, episode.answer
    marked = text and final_answer(text)
    answer = text if task.scorer == "judge" else marked or text
    if task.reference is None:
        return Score(None, answer)
    if text is None or answer is None:
        return Score(0.0, None, task.scorer)
    if task.scorer == "judge":
        value, calls = await judging.judge(episode, text, judging.rubric_of(task))
        return Score(value, text, "judge", calls)
    if task.scorer == "maths":
        return await _by_maths(episode, task.reference, answer, is_marked=bool(marked))
    if task.scorer == "numeric":
        given = number_given(answer, is_marked=bool(marked))
        right = _is_near(task.reference, given, task.tolerance)
    else:
        right = bare(task.reference) in (bare(answer), bare(answer.splitlines()[-1]))
    return Score(float(right), answer, task.scorer)


def _is_near(reference: str, given: Fraction | None, tolerance: Fraction) -> bool:
    wanted = as_number(reference)
    if wanted is None or given is None:
        return False
    if "/" in reference:  # so that 0.3333333 passes for 1/3
        tolerance = max(tolerance, abs(wanted) * _RELATIVE_TOLERANCE)
    return abs(given - wanted) <= tolerance


async def _by_maths(episode: Episode, reference: str, answer: str, *, is_marked: bool) -> Score:
    if _INTEGER.fullmatch(reference) and _INTEGER.fullmatch(answer):  # no need to start sympy
        return Score(float(int(reference) == int(answer)), answer, "maths")
    if reference.startswith("\\text") and bare(reference) == bare(answer):  # a word is no formula
        return Score(1.0, answer, "maths")
    given = as_latex(answer) if is_marked else answer
    try:
        verdict = await episode.run.effect(
            equivalent, reference, given, is_marked, causes=episode.turns[-1:], rerun=False
        )
    except EffectFailed as failure:
        return Score(None, answer, "maths", [failure.seq])
    return Score(float(verdict.value), answer, "maths", [verdict.seq])
