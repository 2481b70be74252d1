"""Two principal components that have the same bits on every machine, as logged results must."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from simledger import Stream, portable

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_ITERATIONS = 500  # reached only if two axes have nearly equal variance, when either will do
_TOLERANCE = 1e-7
_NO_VARIANCE = 1e-18


def principal_plane(
    vectors: Sequence[Sequence[float]],
) -> tuple[list[list[float]], list[float]]:
    """For each of the two axes, every vector's coordinate, and its share of the variance."""
    import numpy

    if not vectors:
        return [[], []], [0.0, 0.0]
    residual = numpy.array(vectors)
    residual = residual - _sum_rows(residual) / len(residual)
    variance = portable.total(_sum_rows(residual * residual).tolist())
    scores, stream = [], Stream(0)
    for _ in range(2):
        axis = _principal_axis(residual, stream)
        along = _sum_rows(residual.T * axis[:, None])
        residual = residual - along[:, None] * axis
        scores.append(along.tolist())
    shares = [portable.dot(s, s) / variance if variance > _NO_VARIANCE else 0.0 for s in scores]
    return scores, shares


def _principal_axis(points: "NDArray[Any]", stream: Stream) -> "NDArray[Any]":
    """Uses power iteration. LAPACK is quicker, but its last bits depend on the processor."""
    import numpy

    columns = numpy.ascontiguousarray(points.T)
    axis = numpy.array([stream.uniform(-1, 1) for _ in columns])
    for _ in range(_MAX_ITERATIONS):
        along = _sum_rows(columns * axis[:, None])
        product = _sum_rows(points * along[:, None]).tolist()
        before, axis = axis, numpy.array(portable.normalised(product))
        if abs(axis - before).max() < _TOLERANCE:
            break
    return axis


def _sum_rows(matrix: "NDArray[Any]") -> "NDArray[Any]":
    """Pairwise summation in a fixed order. The order of `numpy.sum` varies by machine."""
    while (count := len(matrix)) > 1:
        half = count // 2
        folded = matrix[:half] + matrix[half : 2 * half]
        if count % 2:
            folded[0] += matrix[-1]
        matrix = folded
    row: NDArray[Any] = matrix[0]
    return row
