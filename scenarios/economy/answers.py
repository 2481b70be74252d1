"""Finding the answer in a reply, and reading a number in it."""

import re
from fractions import Fraction

_MARK = re.compile(
    r"(?i:(?:\bfinal |^\W{0,9})answer[*_ ]*:|^[#* ]{0,9}final answer[* ]*$)|^A:|^####(?= *[-$\d])",
    re.MULTILINE,
)
_WEAK_MARK = re.compile(r"(?i)\banswer(?: is\b:?|:)")  # as also in "the answer is correct"
_DIGITS = r"(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})"
_NUMBER = re.compile(
    rf"(?<![\w.])(?P<sign>[-+]?)[$€£]?(?P<digits>{_DIGITS}(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?: ?/ ?(?P<below>[1-9]\d{{0,59}}))?(?!\d)"
)
# Before or after a number, these make it part of a formula, a bound or one of several guesses.
_LEADS_IN = re.compile(r"(?:\\?(?:sqrt|log|ln|sin|cos|tan|frac)|[√^<>≤≥≠±]|\bnot)[ ({]*$")
_GOES_ON = re.compile(
    r"[%$]? ?(?:,? ?or(?: maybe| perhaps)?|to|and|[-+*/^×,]|\*\*|\\times|\\cdot) ?[-$({]?\d"
    r"| ?(?:\\?sqrt|\\?pi\b|\\[dt]?frac|[√π²³½¼¾])|[.: ]\d"
)
# Other ways to write the same thing, in the order in which they are undone.
_SPELLINGS = (
    (r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1"),
    (r"\\([$%])", r"\1"),
    (r"\{,\}|,\\!", ","),
    (r"[−–]", "-"),
    (r"^- (?=[$\d])", "-"),
    (r"(?<=\d)(?:\\,|[\xa0\u2009\u202f])(?=\d{3}\b)", ","),
)


def final_answer(text: str) -> str | None:
    """What the last box holds, or what follows the last mark such as `Final answer:`."""
    marks, box = list(_MARK.finditer(text)), last_box(text)
    if box is not None and (not marks or text.rfind("\\boxed") >= marks[-1].end()):
        return box
    if not (marks := marks or list(_WEAK_MARK.finditer(text))):
        return None
    rest = re.sub(r"(?m)^ *```\w*$", "", text[marks[-1].end() :])
    lines = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", rest).strip().splitlines()  # not 2**3
    if lines and lines[0].strip() in ("$$", "\\["):
        return " ".join(lines)
    return lines[0].strip() if lines else None


def bare(text: str) -> str:
    """An answer less its letter case, spacing, wrapping and full stop."""
    plain = " ".join(_respelt(text).casefold().split())
    unwrapped = plain.removesuffix(".").strip("*`\"'“” ").removesuffix(".")
    return re.sub(r"^\$(.+)\$$", r"\1", unwrapped) or plain


def as_latex(answer: str) -> str:
    """A marked answer less its Markdown and any aside, with its roots and powers in LaTeX."""
    text = re.sub(r"^([*`])(.+)\1\.?$", r"\2", answer).replace("–", "-").replace("**", "^")
    text = re.sub(r"(?<=\S) \([^()]{0,99}[A-Za-z]{3} [^()]{0,99}\)", "", text)
    text = re.sub(r"(?:(?<!\\)sqrt|√)\(([^()]*)\)", r"\\sqrt{\1}", text)
    return re.sub(r"√(\d+)", r"\\sqrt{\1}", text)


def number_given(answer: str, *, is_marked: bool) -> Fraction | None:
    """A marked answer's first number after any `=`, or an unmarked reply's last number."""
    text = re.sub(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", _respelt(answer))
    if is_marked:
        text = re.sub(r"(?<=\S) \([^()]*\)", "", text)  # less any aside
        text = re.split(r"(?<![<>!])=", text)[-1]
    found = list(_NUMBER.finditer(text))
    if not found:
        return None
    number = found[0 if is_marked else -1]
    before = text[: number.start()][-20:].replace("=", "")
    if is_marked and (_LEADS_IN.search(before) or _GOES_ON.match(text, number.end())):
        return None
    return _value(number)


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one number, with at most a currency or per cent sign."""
    found = _NUMBER.fullmatch(re.sub(r"\s?[%$€£]$", "", _respelt(text.strip())))
    return _value(found) if found else None


def _respelt(text: str) -> str:
    for pattern, plain in _SPELLINGS:
        text = re.sub(pattern, plain, text)
    return text


def _value(found: re.Match[str]) -> Fraction:
    size = Fraction(found["digits"].replace(",", "")) / int(found["below"] or 1)
    return -size if found["sign"] == "-" else size


def last_box(text: str) -> str | None:
    start, depth = text.rfind("\\boxed{"), 0
    for brace in re.finditer(r"\\.|[{}]", text[start:]) if start >= 0 else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if brace[0] == "}" and depth == 0:
            return text[start + len("\\boxed{") : start + brace.start()].strip()
    return None
