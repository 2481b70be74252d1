"""A right answer never gets a 0, however it is written, and a different one never gets 1."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest
from tasks.scored import scores_of, task_for

from simledger.tasks import Task

SEEDS = range(3)
WIDE = str.maketrans("0123456789.-", "".join(map(chr, [*range(0xFF10, 0xFF1A), 0xFF0E, 0xFF0D])))
ARABIC = str.maketrans("0123456789", "".join(map(chr, range(0x660, 0x66A))))
RAISED = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
SCALES = {
    2: [" hundred", " cientos", "百"],
    3: [" thousand", "k", " Tausend", " mil", " тысяч", "千", " elfu"],
    4: ["万"],
    5: [" lakh"],
    6: [" million", " Millionen", " millones", "M", " Mio.", " juta", " mn"],
    9: [" billion", "bn", " milliards"],
}
UNITS = ["{}", "{}", "${}", "$ {}", "{} €", "{} km", "{} eggs", "{} Eier", "x = {}", "about {}"]
MARKUP = ["{}", "{}", "{}.", "**{}**", "`{}`", "${}$", r"\({}\)", '"{}"', "_{}_"]
FRAMES = [
    "Final answer: {}",
    "First 3, then 11.\n\n**Final Answer:** {}",
    "Final answer:\n{}",
    "Final answer:\n- {}",
    "Final answer:\n* {}",
    "Final answer:\n1. {}",
    "Final answer: – {}",
    "Final answer - {}",
    "Final answer:\r\n\r\n{}\r\nI checked it 2 times.",
    "### Final answer\n```\n{}\n```",
    "Final answer:\nHere it is.\n{}",
    "So the answer is {}",
    r"So we get \boxed{{{}}}.",
    "Antwort: {}",
    "{}",
    "- {}",
]


def plain(number):
    return f"{number.normalize():f}"


def spellings(number):
    grouped, ratio, power = f"{number.normalize():,f}", Fraction(number), number.adjusted()
    mantissa = plain(number.scaleb(-power))
    return [
        plain(number),
        grouped,
        *(grouped.replace(",", mark) for mark in (" ", "\u202f", "'", "{,}", r"\,")),
        grouped.translate(str.maketrans(",.", ".,")),
        plain(number).replace(".", ","),
        plain(number).replace("-", "−"),
        plain(number).replace("-", "negative "),
        f"({plain(-number)})" if number < 0 else f"+{plain(number)}",
        *(plain(number).translate(digits) for digits in (WIDE, ARABIC)),
        *(f"{number:.{places}f}" for places in (3, 4)),
        f"{ratio.numerator}/{ratio.denominator}",
        rf"\frac{{{ratio.numerator}}}{{{ratio.denominator}}}",
        f"{mantissa}e{power}",
        f"{mantissa} × 10^{power}",
        rf"{mantissa} \times 10^{{{power}}}",
        f"{mantissa}·10{str(power).translate(RAISED)}",
    ]


def a_number(draw):
    digits = draw.randint(1, 10 ** draw.randint(1, 5)) * draw.choice([1, 1, -1])
    return Decimal(digits).scaleb(draw.choice([-3, -2, -1, 0, 0, 0, 3, 6]))


def written(number, draw):
    if draw.random() < 0.25:
        power = draw.choice(list(SCALES))
        return plain(number.scaleb(-power)) + draw.choice(SCALES[power])
    return draw.choice(spellings(number))


def reply_with(answer, draw):
    return draw.choice(FRAMES).format(draw.choice(MARKUP).format(answer))


def scored(cases):
    """Each task and reply with its score. An agent that is asked again repeats its reply."""
    return list(zip(cases, scores_of(*zip(*cases, strict=True)), strict=True))


def zeros(results):
    return [(task.reference, reply) for (task, reply), got in results if got.value == 0]


def ones(results):
    return [(task.reference, reply) for (task, reply), got in results if got.value == 1]


def number_cases(seed, other):
    draw, cases = random.Random(seed), []
    for _ in range(700):
        number = a_number(draw)
        answer = draw.choice(UNITS).format(written(other(number, draw), draw))
        cases.append((task_for(plain(number), prompt="How many eggs?"), reply_with(answer, draw)))
    return scored(cases)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_right_number_never_gets_0(seed):
    results = number_cases(seed, lambda number, draw: number)
    assert zeros(results) == []
    assert {got.note for _, got in results if got.value is None} == {"unclear"}
    assert len(ones(results)) > len(results) / 4


@pytest.mark.parametrize("seed", SEEDS)
def test_a_different_number_never_gets_1(seed):
    def other(number, draw):
        scaled = [number.scaleb(power) for power in (-2, -1, 1, 2, 4, 5, 6, 9)]
        near = [number + step for step in (1, -1, Decimal("0.001")) if number + step]
        return draw.choice([-number, 2 * number, *scaled, *near])

    results = number_cases(seed, other)
    assert ones(results) == []
    assert len(zeros(results)) > len(results) / 10


@pytest.mark.parametrize("seed", SEEDS)
def test_the_right_digits_with_words_that_change_them_never_get_1(seed):
    draw = random.Random(seed)
    changes = ["not {}", "nicht {}", "más de {}", "under {}", "{} or 0", "{} and a half", "√{}"]
    changes += ["{} dozen", "{} Dutzend", "{} thirds", "{}π", "{}²", "twice {}", "{}:30", "{} + x"]
    changes += ["{}" + word for words in SCALES.values() for word in words]
    cases = []
    for change in changes * 5:
        number = str(draw.randint(2, 999))
        cases.append((task_for(number), reply_with(change.format(number), draw)))
    assert ones(scored(cases)) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_choice_gets_0_only_if_it_is_wrong_and_1_only_if_it_is_right(seed):
    draw, cases = random.Random(seed), {True: [], False: []}
    forms = ["{0}", "({0})", "{0})", "{0}. {1}", "Option {0}", "{1}", "{1} ({0})", "It is {1}"]
    for _ in range(300):
        texts = draw.sample(
            ["Paris", "A cat", "12", "-12", "unknown", "I am", "x + 1", "New York"], 4
        )
        right, given = draw.choice("ABCD"), draw.choice("ABCD")
        task = Task("t", "Which?", right, scorer="choice", choices=draw.choice([texts, ()]))
        answer = draw.choice(forms).format(given, texts["ABCD".index(given)])
        cases[right == given].append((task, reply_with(answer, draw)))
    right, wrong = scored(cases[True]), scored(cases[False])
    assert zeros(right) == ones(wrong) == []
    assert ones(right) and zeros(wrong)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_right_text_never_gets_a_silent_0(seed):
    draw = random.Random(seed)
    forms = {
        "São Paulo": ["sao paulo", "SÃO  PAULO", "the city of São Paulo", "São-Paulo"],
        "6-5i": ["6 - 5i", "6 − 5i", "-5i + 6"],
        "]]": ["] ]"],
        "1969-07-20": ["July 20, 1969", "20/07/1969", "20.07.1969", "20 July 1969"],
        "yes": ["Yes!", "True", "Correct", "Yes, it is"],
        "three": ["3", "Three"],
        "5 km": ["5km", "5 kilometres", "five km", "5", "5000 m"],
        "The Beatles": ["Beatles", "the beatles"],
    }
    cases = [
        (task_for(reference), reply_with(form, draw))
        for reference, others in forms.items()
        for form in [reference, *others] * 8
    ]
    results = scored(cases)
    assert zeros([(case, got) for case, got in results if not got.note]) == []
    assert len(ones(results)) > len(results) / 10
