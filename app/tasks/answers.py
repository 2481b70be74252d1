"""Finding the answer in a reply, and reading it as text, a number or a choice's letter."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice
from string import ascii_uppercase as LETTERS
from typing import NamedTuple

_MARK = re.compile(
    r"(?i:(?:\bfinal |^\W{0,9})answer[*_ ]*:|^[#* ]{0,9}final answer[* ]*$)|^####(?= *[-$\d])",
    re.MULTILINE,
)
# These count only if there is no mark above: "the answer is correct", or "A:" before a choice.
_WEAK_MARK = re.compile(r"(?i:\banswer(?: is\b:?|:))|^A:(?= *[-$.\d]\S*\s*\Z)", re.MULTILINE)
_LAST_LINE_MARK = re.compile(r"^A:(?=.*\s*\Z)", re.MULTILINE)
_REPEATED_MARK = re.compile(r"(?i)^(?:(?:the )?(?:final |correct )?answer(?: is\b:?| ?:)\s*)+")

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_DIGITS = r"(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})"
_NUMBER = re.compile(
    rf"(?<![\w.])(?P<sign>[-+]?)[$€£¥₹]?(?P<late_sign>-?)"
    rf"(?:(?P<whole>\d{{1,60}}) (?=\d{{1,9}}/[1-9]))?(?P<digits>{_DIGITS}(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?: ?/ ?(?P<below>[1-9]\d{{0,59}}))?(?!\d)(?: (?P<scale>(?i:{'|'.join(_SCALES)}))s?\b)?"
)
# Before or after a number, these make it part of a formula or a bound, or change its size.
_LEADS_IN = re.compile(
    r"(?:\\?(?:sqrt|log|ln|sin|cos|tan|frac|pm|[lg]eq?|neq?)|[√^<>≤≥≠±/]"
    r"|\b(?:not|than|least|most|over|under|root of)|n't)[ ({$]*$"
)
_GOES_ON = re.compile(
    r" ?(?:\\?sqrt|\\?pi\b|\\[dt]?frac|[√π²³^]|(?:squared|cubed|or (?:more|less|fewer))\b)"
    r"|[.:]\d|(?:[a-fijknxyzBKM]|bn)\b| ?[-+*/] ?[a-z]\b(?!-)"
)
_NUMBER_WORD = re.compile(
    r"(?i)\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|dozen|hundred|thousand|[mb]illion)\b"
)
_LETTER_FIRST = re.compile(r"(?s)[(\[]?([A-Za-z])(?:[)\]]|[.:](?=\s)|(?<=[A-Z]) [-(])[.:]?(.*)")
_HEDGE = re.compile(r"(?i)\b(?:or|maybe|perhaps|possibly)\b")
# Other ways to write the same thing, in the order in which they are undone.
_SPELLINGS = (
    (r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1"),
    (r"\\([$%])", r"\1"),
    (r"\\[()\[\]]", ""),
    (r"\{,\}|,\\!", ","),
    (r"[−–]", "-"),
    (r"[\u2018\u2019]", "'"),
    (r"[“”]", '"'),
    (r"^- (?=[$\d])", "-"),
    (r"(?<=\d)(?:\\,|[\xa0\u2009\u202f])(?=\d{3}\b)", ","),
)
_NUMBER_SPELLINGS = (
    (r"[¼-¾⅐-⅞]", lambda sign: " " + unicodedata.normalize("NFKC", sign[0]).replace("\u2044", "/")),
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"(?<=[-\s]) (?=\d+/)", ""),
    (r"(?i)(?:\bnegative|^minus|(?<=\bis )minus) (?=[$\d])", "-"),
    (r"\^\{?\\circ\}?|(?:(?<=\b[ckm]m)|(?<=\b[ms])|(?<=\bft)|(?<=\bin))\^\{?[23]\}?", ""),
)


class Unclear(Exception):
    """An answer holds several candidates, or one that no pattern should try to read."""


class Marked(NamedTuple):
    """`is_last` says that nothing follows the answer, so a cut may have shortened it."""

    text: str
    is_last: bool


def final_answer(text: str) -> str | None:
    """What the last box holds, or what follows the last mark such as `Final answer:`."""
    try:
        marked = marked_answer(text)
    except Unclear:
        return None
    return marked.text if marked else None


def marked_answer(text: str) -> Marked | None:
    marks, box_at = list(_MARK.finditer(text)), text.rfind("\\boxed{")
    if box_at >= (marks[-1].end() if marks else 0):
        box, before = last_box(text), text[:box_at].rpartition("\n")[2]
        rival = last_box(before)
        if box is None:
            raise Unclear
        has_rival = rival not in (None, box) and is_hedged(before[-20:])
        return Marked(f"{rival} or {box}" if has_rival else box, is_last=False)
    marks = marks or list(_WEAK_MARK.finditer(text)) or list(_LAST_LINE_MARK.finditer(text))
    if not marks:
        return None
    rest = re.sub(r"(?m)^ *```\w*$", "", text[marks[-1].end() :])
    rest = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", rest).strip()  # bold, but not 2**3
    lines = [line.strip() for line in _REPEATED_MARK.sub("", rest).splitlines() if line.strip()]
    while len(lines) > 1 and lines[0].endswith(":"):  # such as "The total is:"
        del lines[0]
    if not lines:
        return None
    if lines[0] in ("$$", "\\["):
        return Marked(" ".join(lines), is_last=True)
    if len(lines) > 1 and all(re.match(r"[-*•] ", line) for line in lines[:2]):
        raise Unclear
    return Marked(lines[0], is_last=len(lines) == 1)


def last_box(text: str) -> str | None:
    start, depth = text.rfind("\\boxed{"), 0
    for brace in re.finditer(r"\\.|[{}]", text[start:]) if start >= 0 else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if brace[0] == "}" and depth == 0:
            return text[start + len("\\boxed{") : start + brace.start()].strip()
    return None


def bare(text: str) -> str:
    """An answer less its letter case, spacing, wrapping and full stop."""
    plain = " ".join(unicodedata.normalize("NFC", _respelt(text)).casefold().split())
    plain = re.sub(r"(?<=\d) (?=[^\W\d]|[%°])|(?<=,) ", "", plain)
    unwrapped = re.sub(r"(?:\.|(?<=[^\W\d])!)$", "", plain).strip("*`\"' ").removesuffix(".")
    return re.sub(r"^\$(.+)\$$", r"\1", unwrapped) or plain


def as_latex(answer: str) -> str:
    """A marked answer less its Markdown and any aside, with its roots and powers in LaTeX."""
    text = re.sub(r"^([*`])(.+)\1\.?$", r"\2", answer).replace("–", "-").replace("**", "^")
    text = re.sub(r"(?<=\S) \([^()]{0,99}[A-Za-z]{3} [^()]{0,99}\)", "", text)
    text = re.sub(r"(?:(?<!\\)sqrt|√)\(([^()]*)\)", r"\\sqrt{\1}", text)
    return re.sub(r"√(\d+)", r"\\sqrt{\1}", text)


def is_hedged(answer: str) -> bool:
    return bool(_HEDGE.search(answer))


def as_letter(text: str) -> str | None:
    """The capital of a text that is one letter, such as `b` or `(B)`."""
    found = re.fullmatch(r"\(?([a-z])\)?", bare(text))
    return found[1].upper() if found else None


def letter_given(answer: str, choices: Sequence[str]) -> str | None:
    """The choice that an answer names, by its letter or its text."""
    text = re.sub(r"(?i)^(?:option|choice) ", "", re.sub(r"[*`$]", "", _respelt(answer)).strip())
    by_text: dict[str, str] = {}
    for letter, choice in zip(LETTERS, choices, strict=False):
        by_text.setdefault(bare(choice), letter)
    if alone := as_letter(text):
        return alone if not choices or alone in by_text.values() else by_text.get(bare(text), alone)
    if bare(answer) in by_text:
        return by_text[bare(answer)]
    if not (found := _LETTER_FIRST.match(text)):
        if re.search(r"\b(?!I )[A-Z]\b", text) or any(each in bare(answer) for each in by_text):
            raise Unclear
        return None
    letter, rest = found[1].upper(), found[2].strip()
    if bare(rest) in by_text:
        is_doubtful = by_text[bare(rest)] != letter
    else:
        is_doubtful = bool(re.search(r"\([A-Z]\)|\b[A-Z]\)|(?:\b(?:or|and)|,) [A-Z]\b", rest))
    if is_doubtful:
        raise Unclear
    return letter


def number_given(answer: str, question: str = "") -> Fraction | None:
    """The one number that an answer gives. Of `6 * 7 = 42`, that is 42."""
    text = re.sub(
        r"(?<=\S) \([^()]*\)",
        lambda aside: aside[0] if is_hedged(aside[0]) else "",
        _respelt_number(answer),
    )
    values = set()
    for clause in re.split(r"\b(?:or|and)\b(?! (?:more|less|fewer))|[;\n]|[,.] ", text):
        result = re.split(r"(?<![<>!])=", clause)[-1]
        rest = _NUMBER.sub(" ", result)
        numbers = list(islice(_NUMBER.finditer(result), 2))
        if len(numbers) > 1 or _NUMBER_WORD.search(rest) or re.search(r"(?<![^\W\d])\d", rest):
            raise Unclear
        for number in numbers:
            before = result[: number.start()][-20:].replace("=", "")
            if _LEADS_IN.search(before) or _GOES_ON.match(result, number.end()):
                raise Unclear
            values.add(_value(number, question))
    if len(values) > 1:
        raise Unclear
    return values.pop() if values else None


def as_number(text: str, question: str = "") -> Fraction | None:
    """The value of a text that is one number, with at most a currency or per cent sign."""
    found = _NUMBER.fullmatch(re.sub(r"\s?[%$€£]$", "", _respelt_number(text)))
    return _value(found, question) if found else None


def _respelt(text: str) -> str:
    for pattern, plain in _SPELLINGS:
        text = re.sub(pattern, plain, text)
    return text


def _respelt_number(text: str) -> str:
    text = _respelt(text.strip())
    for pattern, plain in _NUMBER_SPELLINGS:
        text = re.sub(pattern, plain, text)
    return text.strip()


def _value(found: re.Match[str], question: str) -> Fraction:
    size = Fraction(found["digits"].replace(",", "")) / int(found["below"] or 1)
    size += int(found["whole"] or 0)
    scale = (found["scale"] or "").lower()
    # If the question asks for the number "in millions", then "2.5 million" is 2.5.
    if scale and not re.search(rf"(?i)\b(?:in|many) (?:[$€£] ?)?{scale}", question):
        size *= 10 ** _SCALES[scale]
    return -size if "-" in (found["sign"], found["late_sign"]) else size
