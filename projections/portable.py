"""Arithmetic that gives the same bits on every machine and Python version.

`sum`, `x**2`, `math.exp`, `math.log` and numpy's `dot`, `norm` and `sum` do not, so a number
that reaches the log must avoid them. `+ - * /` and `math.sqrt` are safe as they are.
"""

import math
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal
from operator import mul

_DECIMAL = Context(prec=34)

total = math.fsum


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return total(listed) / len(listed)


def mean_or_none(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return mean(known) if known else None


def variance(values: Sequence[float], *, sample: bool = True) -> float:
    """Divides by n - 1, or by n when `values` is the whole population. Exactly 0 if all equal."""
    if min(values) == max(values):
        return 0.0
    centre = mean(values)
    deviations = [value - centre for value in values]
    return dot(deviations, deviations) / (len(values) - sample)


def standard_error(values: Sequence[float]) -> float:
    """Of the mean of two or more values."""
    return math.sqrt(variance(values) / len(values))


def dot(left: Sequence[float], right: Sequence[float]) -> float:
    if len(left) != len(right):
        raise ValueError(f"The vectors have {len(left)} and {len(right)} dimensions.")
    return total(map(mul, left, right))


def norm(vector: Sequence[float]) -> float:
    return math.sqrt(dot(vector, vector))


def normalised(vector: Sequence[float]) -> tuple[float, ...]:
    """The vector at length 1. A zero vector stays zero."""
    length = norm(vector) or 1.0
    return tuple(value / length for value in vector)


def cosine(left: Sequence[float], right: Sequence[float]) -> float:
    """The cosine of the angle between two vectors, or 0 if either is zero."""
    lengths = math.sqrt(dot(left, left) * dot(right, right))
    return dot(left, right) / lengths if lengths else 0.0


def exp(value: float) -> float:
    return float(_DECIMAL.exp(Decimal(value)))


def log(value: float, base: float | None = None) -> float:
    if value <= 0:
        raise ValueError(f"{value} has no logarithm.")
    natural = _DECIMAL.ln(Decimal(value))
    return float(natural if base is None else _DECIMAL.divide(natural, _DECIMAL.ln(Decimal(base))))
