"""KL and entropy by quadrature, against closed forms in high precision."""

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.distributions.test_tails import Gumbel
from tests.families import dirichlet_entropy
from tests.helpers import assert_close, exact, f32, floats

inf = np.inf


def assert_within_error_estimate(integral, expected):
    """Assert accuracy to 1e-5, and an error estimate that bounds the error and is small."""
    (value, error), expected = np.float64(integral), floats(expected)
    assert_close(value, expected, 1e-5, 1e-5)
    is_finite = np.isfinite(expected)
    assert (np.abs(value[is_finite] - expected[is_finite]) <= error[is_finite]).all()
    assert (error[is_finite] < 1e-4 * (1 + np.abs(expected[is_finite]))).all()


@pytest.mark.slow
def test_cauchy_kl_at_extreme_scales_and_for_close_pairs():
    a, s, b, t = f32(
        [(0, 1, 2, 1), (1e6, 1e-3, 1e6 + 1, 3), (0, 1e-9, 0, 1e9), (0, 1, 2e-3, 1), (3, 2, 3, 2)]
    ).T
    result = ji.quadrature_kl(ji.StudentT(1, a, s), ji.StudentT(1, b, t))
    a, s, b, t = np.float64([a, s, b, t])
    expected = np.log1p(((s - t) ** 2 + (a - b) ** 2) / (4 * s * t))  # Chyzak and Nielsen 2019
    assert_within_error_estimate(result, expected)
    assert_close(result.value, expected, 1e-4)


@pytest.mark.slow
def test_divergent_and_nearly_divergent_tails():
    df = f32([0.5, 1, 2, 2.25, 30])
    finite_df = np.float64(df[3:])
    finite = (np.log(2 * np.pi) + finite_df / (finite_df - 2)) / 2 - stats.t(finite_df).entropy()
    assert_within_error_estimate(
        ji.quadrature_kl(ji.StudentT(df, 0, 1), ji.Normal(0, 1)), [inf] * 3 + [*finite]
    )
    assert (ji.quadrature_kl(ji.StudentT([3, 1e4], 0, 1), Gumbel(0, 1)).value == inf).all()


@pytest.mark.slow
def test_singular_endpoints():
    rows = f32([(0.5, 0.05), (0.01, 3), (1e6, 3e6)])
    assert_within_error_estimate(
        ji.quadrature_entropy(ji.Beta(*rows.T)), [dirichlet_entropy(*row) for row in exact(rows)]
    )


@pytest.mark.slow
def test_far_and_narrow_components():
    locs, scales = f32([0, 1e4]), f32([1, 1e-4])
    result = ji.quadrature_entropy(ji.Mixture([0.75, 0.25], ji.Normal(locs, scales)), base=2)
    expected = (
        stats.norm(0, np.float64(scales)).entropy() @ [0.75, 0.25]
        + special.entr([0.75, 0.25]).sum()
    )
    assert_within_error_estimate(result, expected / np.log(2))


@pytest.mark.slow
def test_disconnected_support():
    q = ji.Mixture([0.5, 0.5], ji.Uniform([0, 1.001], [1, 3]))
    assert_within_error_estimate(
        ji.quadrature_kl(ji.Uniform([0, 0, -1e-3], [1, 3, 1]), q), [np.log(2), inf, inf]
    )


@pytest.mark.slow
def test_derivatives_in_a_bound_and_a_kink():
    def compute_kl(v):
        return ji.quadrature_kl(ji.Uniform(-1.0, v[0]), ji.Laplace(v[1], 2.0)).value

    def compute_reference_kl(high, loc):
        return ((high - loc) ** 2 + (loc + 1) ** 2) / (4 * (high + 1)) + mp.log(4 / (high + 1))

    v = f32([3, 0.5])
    gradient, hessian_column = jax.jit(
        lambda v: jax.jvp(jax.grad(compute_kl), (v,), (f32([0, 1]),))
    )(v)
    expected = [
        mp.diff(compute_reference_kl, exact(v), order) for order in [(1, 0), (0, 1), (1, 1), (0, 2)]
    ]
    assert_close([*gradient, *hessian_column], expected, 1e-5, 1e-6)


def test_quadrature_requires_scalar_density():
    with pytest.raises(ValueError, match="`q`, a Poisson, is discrete"):
        ji.quadrature_kl(ji.Normal(0, 1), ji.Poisson(1))
    with pytest.raises(ValueError, match=r"has events of shape \(2,\)"):
        ji.quadrature_entropy(ji.DiagonalNormal([0, 1], 1))
    with pytest.raises(NotImplementedError, match="`quadrature_kl`"):
        ji.kl_divergence(ji.StudentT(3, 0, 1), ji.StudentT(4, 0, 1))


@pytest.mark.slow
def test_entropy_of_angle_mixture_across_periods():
    angles = np.linspace(-np.pi, np.pi, 1000, endpoint=False)
    density = stats.vonmises([50, 2], [3, -8.5]).pdf(angles[:, None]) @ [0.25, 0.75]
    p = ji.Mixture([0.25, 0.75], ji.VonMises([3, -8.5], [50, 2]))
    assert_within_error_estimate(ji.quadrature_entropy(p), 2 * np.pi * special.entr(density).mean())
