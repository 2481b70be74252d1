"""The tests that gates and studies share, at a precision where every machine rounds alike."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

K = TypeVar("K")


@cache
def _precise() -> Any:
    import mpmath

    context = mpmath.MPContext()
    context.dps = 30
    return context


def _student_tail(t: Any, degrees: int) -> Any:
    mp = _precise()
    tail = (
        mp.betainc(mp.mpf(degrees) / 2, 0.5, 0, degrees / (degrees + t * t), regularized=True) / 2
    )
    return tail if t > 0 else 1 - tail


def student_tail(t: float, degrees: int) -> float:
    """The chance that Student's t is above `t`."""
    return float(_student_tail(_precise().mpf(t), degrees))


@cache
def student_critical(tail: float, degrees: int) -> float:
    """The t with a chance of `tail`, at most a half, of being exceeded."""
    low, high = 0.0, 1.0
    while student_tail(high, degrees) > tail:
        low, high = high, high * 2
    while low < (middle := (low + high) / 2) < high and high - low > 1e-13:
        low, high = (middle, high) if student_tail(middle, degrees) > tail else (low, middle)
    return high


@cache
def normal_critical(tail: float) -> float:
    mp = _precise()
    return float(mp.sqrt(2) * mp.erfinv(1 - 2 * mp.mpf(tail)))


def holm(p_values: Mapping[K, float]) -> dict[K, float]:
    """Each p adjusted for being one of several, from the smallest up."""
    adjusted, floor = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[name] = floor = min(1.0, max(floor, (len(p_values) - rank) * p_values[name]))
    return adjusted
