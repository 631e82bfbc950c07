import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import interpolate, special, stats

from jaxinfo import estimate
from jaxinfo._core.tracing.jit import compiled
from jaxinfo.estimate import soft
from tests.helpers import assert_all_finite, assert_close

RNG = np.random.default_rng(0)
A = RNG.normal(size=(20, 30))
B = np.cos(A) + 0.2 * RNG.normal(size=A.shape)


def test_soft_information_matches_spline_histogram():
    spline = interpolate.BSpline.basis_element(np.arange(-2, 3), extrapolate=False)
    positions = (1 + 13 * (x.ravel() - x.min()) / np.ptp(x) for x in (A, B))
    first, second = (np.nan_to_num(spline(x - np.arange(16)[:, None])) for x in positions)
    table = first @ second.T
    expected = (
        stats.entropy(table.sum(0)) + stats.entropy(table.sum(1)) - stats.entropy(table.ravel())
    )
    for a, b in [(A, B), (1e9 + A, -1e-12 * B), (A.tolist(), 1e30 * B)]:
        assert_close(estimate.soft_mutual_information(a, b, bins=16), expected)
    padded = [np.r_[x, x[:1] + 1e6] for x in (A, B)]
    mask = np.r_[np.ones_like(A), np.zeros((1, 30))]
    assert_close(estimate.soft_mutual_information(*padded, bins=16, weights=mask), expected, 1e-4)


@pytest.mark.parametrize("histogram", [soft._scatter_histogram, soft._contract_histogram])
def test_soft_histogram_and_its_transpose_match_scipy_splines(histogram):
    (a, b, weights), table = np.float32(RNG.random((3, 40))), np.float32(RNG.random((6, 6)))
    a[:2] = b[1:3] = 0, 1
    first, second = (
        interpolate.BSpline.design_matrix(x, np.arange(-3, 7) / 3, 3).toarray() for x in (a, b)
    )
    assert_close(compiled("bins")(histogram)(6, (a, b), weights), first.T * weights @ second)
    assert_close(jax.jit(soft.interpolate_table)(table, a, b), (first @ table * second).sum(1))


@pytest.mark.slow
def test_soft_information_gradients_are_correct_and_finite(float64):
    check_grads(estimate.soft_mutual_information, (A, B), 1, eps=1e-6, atol=1e-6, rtol=1e-5)
    value, gradient = jax.value_and_grad(estimate.soft_mutual_information)(np.ones_like(A), B)
    assert value == 0
    assert_all_finite(gradient)


def test_variational_bounds_match_formulas_at_any_scale():
    scores = RNG.normal(size=(2, 9, 9)) + 2 * np.eye(9)
    matched, others = np.einsum("bii->b", scores) / 9, scores[:, ~np.eye(9, dtype=bool)]
    assert_close(estimate.infonce(scores), matched - special.logsumexp(scores, -1, 1 / 9).mean(-1))
    assert_close(estimate.nwj(scores), matched - np.exp(others - 1).mean(-1))
    assert_close(estimate.donsker_varadhan(scores), matched - np.log(np.exp(others).mean(-1)))
    for bound in (estimate.infonce, estimate.donsker_varadhan):
        assert_all_finite(jax.value_and_grad(bound)(np.float32(1e4 * scores[0])))
    with pytest.raises(ValueError, match=r"\(n, n\)"):
        estimate.infonce(np.ones((3, 4)))


def test_soft_information_clips_outliers():
    a = np.random.default_rng(0).uniform(size=1000)
    with_outlier = estimate.soft_mutual_information(np.r_[a[1:], 1e6], np.r_[a[1:], 0])
    # The outlier is clipped where it triples the range, and therefore the bin width.
    assert 0 < estimate.soft_mutual_information(a, a) - with_outlier < np.log(3)
