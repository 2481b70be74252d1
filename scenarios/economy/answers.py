"""Finding the answer in a reply, and reading a number in it."""

import re
from fractions import Fraction

_MARK = re.compile(
    r"(?i:(?:\bfinal |^\W{0,9})answer[*_ ]*:|^[#* ]{0,9}final answer[* ]*$)|^A:|^####(?= *[-$\d])",
    re.MULTILINE,
)
_WEAK_MARK = re.compile(r"(?i)\banswer(?: is\b:?|:)")  # as also in "the answer is correct"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})"
_NUMBER = re.compile(
    rf"(?<![\w.])(?P<sign>[-−+]?)[$€£]?(?P<digits>{_DIGITS}(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?: ?/ ?(?P<below>[1-9]\d{{0,59}}))?(?!\d)"
)
# After a number, this makes it part of a formula or one of several guesses.
_GOES_ON = re.compile(r" ?(?:or|to|and|[-+*/^×,]|\\times|\\cdot) ?[-$({]?\d| ?(?:\\sqrt|\\pi|√|π)")


def final_answer(text: str) -> str | None:
    """What the last box holds, or what follows the last mark such as `Final answer:`."""
    marks, box = list(_MARK.finditer(text)), _last_box(text)
    if box is not None and (not marks or text.rfind("\\boxed") >= marks[-1].end()):
        return box
    if not (marks := marks or list(_WEAK_MARK.finditer(text))):
        return None
    lines = text[marks[-1].end() :].replace("**", "").strip().splitlines()
    if lines and lines[0].strip() in ("$$", "\\["):
        return " ".join(lines)
    return lines[0].strip() if lines else None


def bare(text: str) -> str:
    """An answer less its letter case, spacing, wrapping and full stop."""
    return " ".join(text.casefold().split()).removesuffix(".").strip("*`\"'“” ").removesuffix(".")


def number_given(answer: str, *, is_marked: bool) -> Fraction | None:
    """A marked answer's first number after any `=`, or an unmarked reply's last number."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", answer).replace("{,}", ",")
    if is_marked:
        text = re.sub(r"(?<=\S) \([^()]*\)", "", text).rpartition("=")[2]  # less any aside
    found = list(_NUMBER.finditer(text))
    if not found or (is_marked and _GOES_ON.match(text, found[0].end())):
        return None
    return _value(found[0 if is_marked else -1])


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one number, with at most a currency or per cent sign."""
    found = _NUMBER.fullmatch(text.strip().removesuffix("%").strip())
    return _value(found) if found else None


def _value(found: re.Match[str]) -> Fraction:
    size = Fraction(found["digits"].replace(",", "")) / int(found["below"] or 1)
    return -size if found["sign"] in ("-", "−") else size


def _last_box(text: str) -> str | None:
    start, depth = text.rfind("\\boxed{"), 0
    for brace in re.finditer(r"\\.|[{}]", text[start:]) if start >= 0 else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if brace[0] == "}" and depth == 0:
            return text[start + len("\\boxed{") : start + brace.start()].strip()
    return None
