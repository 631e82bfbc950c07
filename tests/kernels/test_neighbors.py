import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxinfo._kernels.neighbors import count_within, find_nearest


@pytest.mark.parametrize(("dim", "rows", "levels"), [(1, 3, 9), (2, 700, 30), (40, 300, 5)])
def test_searches_agree_with_all_pairs_on_tied_points(dim, rows, levels):
    check_searches(dim, rows, levels)


def check_searches(dim, rows, levels):
    rng = np.random.default_rng(0)
    queries, points = (np.float32(rng.integers(levels, size=(n, dim))) for n in (rows + 5, rows))
    ranks = rng.integers(1, 4, len(queries))

    @jax.jit
    def search(queries, points):
        radii, counts = find_nearest(queries.T, points.T, jax.numpy.asarray(ranks), 3)
        return radii, counts, count_within(queries.T, points.T, radii)

    radii, *counts = search(queries, points)
    distances = cdist(queries, points, "chebyshev")
    expected = np.take_along_axis(np.sort(distances), ranks[:, None] - 1, 1)
    np.testing.assert_array_equal(radii, expected[:, 0])
    for result in counts:
        np.testing.assert_array_equal(result.inside, (distances < expected).sum(1))
        np.testing.assert_array_equal(result.within, (distances <= expected).sum(1))
