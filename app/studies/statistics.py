"""The statistics of a results table. A seed is the unit: each gives one value."""

import math
from collections.abc import Sequence
from itertools import product
from statistics import fmean, stdev
from typing import Any, NamedTuple

from simledger.engine.statistics import student_critical

CONFIDENCE = 0.95
RESAMPLES = 9999
MAX_EXACT_PAIRS = 13  # 2**13 sign patterns are fewer than RESAMPLES
_BATCH = 1000  # draws at once, which bounds the memory
_ROUNDING_ULPS = 64


class Summary(NamedTuple):
    """With one value there is only a mean, and with none there is not even that."""

    n: int
    mean: float | None = None
    sd: float | None = None
    low: float | None = None
    high: float | None = None


def summarise(values: Sequence[float]) -> Summary:
    """The mean, the sample deviation and Student's interval for the mean."""
    n = len(values)
    if n < 2:
        return Summary(n, values[0] if values else None)
    mean, sd = fmean(values), stdev(values)
    margin = student_critical((1 - CONFIDENCE) / 2, n - 1) * sd / math.sqrt(n)
    return Summary(n, mean, sd, mean - margin, mean + margin)


def difference(a: float, b: float) -> float:
    """Zero if within rounding error, since the test would count even the tiniest difference."""
    return 0.0 if abs(a - b) <= _ROUNDING_ULPS * math.ulp(max(abs(a), abs(b))) else a - b


def sign_flip_p(differences: Sequence[float]) -> float | None:
    """Two-sided: how often the mean lies as far from 0 when each sign is a coin's toss."""
    if len(differences) < 2:
        return None
    if not any(differences):
        return 1.0
    import numpy

    scaled = numpy.array(differences) / max(map(abs, differences))
    observed = abs(scaled.sum()).round(9)  # or rounding errors would break ties

    def count_as_far(signs: Any) -> int:
        return int((numpy.abs((scaled * signs).sum(axis=1)).round(9) >= observed).sum())

    if len(scaled) <= MAX_EXACT_PAIRS:
        patterns = list(product((-1, 1), repeat=len(scaled)))
        return count_as_far(patterns) / len(patterns)
    generator = numpy.random.default_rng(0)
    sizes = (min(_BATCH, RESAMPLES - done) for done in range(0, RESAMPLES, _BATCH))
    drawn = sum(count_as_far(generator.choice((-1, 1), (size, len(scaled)))) for size in sizes)
    return (drawn + 1) / (RESAMPLES + 1)  # the observed signs count as one more draw
