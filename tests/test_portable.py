"""The portable arithmetic and draws agree with numpy and scipy."""

import math

import numpy
import pytest
from scipy import stats

from simledger import Stream, portable


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda stream: stream.gauss(3, 2), stats.norm(3, 2)),
        (lambda stream: stream.normalvariate(), stats.norm()),
        (lambda stream: stream.lognormvariate(0, 0.5), stats.lognorm(0.5)),
        (lambda stream: stream.expovariate(4), stats.expon(scale=0.25)),
    ],
)
def test_draws_have_their_distributions(draw, distribution):
    stream = Stream(1)
    assert stats.kstest([draw(stream) for _ in range(5000)], distribution.cdf).pvalue > 0.01


def test_the_arithmetic():
    a, b = [0.1, -2.0, 3.5], [4.0, 0.25, -1.0]
    assert portable.variance(a) == pytest.approx(numpy.var(a, ddof=1))
    assert portable.variance([0.1] * 3) == 0
    assert portable.cosine(a, b) == pytest.approx(numpy.dot(a, b) / math.hypot(*a) / math.hypot(*b))
    assert (portable.cosine(a, [0, 0, 0]), portable.normalised([0, 0])) == (0, (0, 0))
    assert (portable.exp(1), portable.log(8, 2)) == (math.e, 3)
    assert (portable.mean_or_none([1, None, 2]), portable.mean_or_none([None])) == (1.5, None)
