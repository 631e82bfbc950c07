"""Tails, quantiles and the probabilities of intervals, for every scalar family."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import jaxinfo as ji
from jaxinfo._core.tracing.jit import compiled
from jaxinfo.distributions.base import Discrete
from tests.families import FAMILIES, Gumbel, make_peer
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, exact, f32

inf = np.inf
SCALARS = [family for family in FAMILIES if not family.make(family.p).event_shape]
LEVELS = f32([1e-6, 1e-3, 0.1, 0.3, 0.55, 0.9, 0.999, 1 - 1e-5])


@compiled()
def compute_log_mass(d, low, high):
    return d.unchecked_log_mass(low, high)


@pytest.mark.parametrize("family", SCALARS, ids=lambda family: family.name)
@pytest.mark.slow
def test_against_scipy(family):
    d, peer = family.make(family.p), make_peer(family, family.p)
    x = f32(peer.ppf(np.float64(LEVELS)))
    edges = np.r_[-inf, x, inf].astype(np.float32)
    below, above = peer.cdf(np.float64(edges)), peer.sf(np.float64(edges))
    # The cdf at each point as a level too: for counts, those are the exact steps.
    levels = f32(np.r_[LEVELS, np.minimum(below[3:7], 0.95)])
    result = jax.jit(
        lambda d: (
            d.quantile(levels),
            d.log_cdf(edges),
            d.survival(edges),
            compute_log_mass(d, edges[:-1], edges[1:]),
        )
    )(d)
    steps = np.where(below[3:7] < 0.95, x[2:6], peer.ppf(0.95))
    assert_close(result[0], np.r_[x, steps], 2e-5)
    assert_close(np.exp(np.float64(result[1])), below, 2e-5)
    assert_close(result[1][above < 1e-3], np.log1p(-above[above < 1e-3]), 2e-5, 1e-15)
    assert_close(result[2], above, 2e-5, 1e-15)
    assert_close(np.exp(result[3]), np.diff(below), 2e-5, 1e-15)


def compute_gamma_tails(a, x):
    return mp.gammainc(a, 0, x, regularized=True), mp.gammainc(a, x, regularized=True)


def compute_beta_tails(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True), mp.betainc(b, a, 0, 1 - x, regularized=True)


def compute_student_t_tails(df, z):
    tail = mp.betainc(df / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2
    return (tail, 1 - tail) if z < 0 else (1 - tail, tail)


FAR_TAIL_CASES = {
    "Normal": (
        lambda: ji.Normal(0, 1),
        lambda z: (mp.ncdf(z), mp.ncdf(-z)),
        [[-1000], [-4.1], [3.9], [9], [40]],
    ),
    "Gamma": (
        lambda a: ji.Gamma(a, 1),
        compute_gamma_tails,
        [(1e-6, 1e-30), (1e-6, 2e-6), (1e-3, 0.9), (0.5, 1e4), (3, 1e-30), (1e4, 9e3), (1e4, 1e5)],
    ),
    "Beta": (
        ji.Beta,
        compute_beta_tails,
        [(1e-5, 1e-3, 0.3), (1e-4, 300, 1e-9), (2, 1e-5, 0.999), (300, 500, 0.01), (0.5, 900, 0.9)],
    ),
    "Poisson": (
        ji.Poisson,
        lambda rate, k: compute_gamma_tails(k + 1, rate)[::-1],
        [(1e-6, 0), (1e-6, 30), (3, 1000), (1e4, 0), (1e4, 10_500)],
    ),
    "StudentT": (
        lambda df: ji.StudentT(df, 0, 1),
        compute_student_t_tails,
        [(0.01, -1e37), (0.01, 0.1), (1, 1e30), (3, 1e-5), (3, 0.86), (50, -1e3), (1e4, 30)],
    ),
    "Exponential": (
        ji.Exponential,
        lambda r, x: compute_gamma_tails(1, r * x),
        [(1e-30, 1e-30), (2, 1e9)],
    ),
    "Bernoulli": (
        lambda z: ji.Bernoulli(logits=z),
        lambda z, x: (1 / (1 + mp.exp(z)), 1 / (1 + mp.exp(-z))),
        [(-200, 0), (20, 0.5)],
    ),
}


@pytest.mark.parametrize("name", FAR_TAIL_CASES)
@pytest.mark.slow
@pytest.mark.rounding
def test_far_tails_and_extreme_parameters(name):
    build, reference, rows = FAR_TAIL_CASES[name]
    *parameters, x = f32(rows).T
    result = jax.jit(lambda d: (d.log_cdf(x), d.log_survival(x)))(build(*parameters))
    expected = [[mp.log(tail) for tail in reference(*row)] for row in exact(f32(rows))]
    assert_close(np.transpose(result), expected, 2e-5, 1e-37)


def test_quantile_at_boundary_and_invalid_levels():
    d = ji.Uniform(-1.0, 3.0)
    assert d.quantile([0, 0.5, 1]).tolist() == [-1, 1, 3]
    with pytest.raises(ValueError, match=r"`p` must be between 0 and 1, but at index 1 it is 1.5"):
        d.quantile([0.5, 1.5])
    with pytest.raises(ValueError, match="between 0 and 1"):
        d.quantile(jnp.array([-0.1]))
    result = jax.jit(d.quantile)(f32([-0.1, 1.1, np.nan, 1]))
    np.testing.assert_array_equal(result, [np.nan, np.nan, np.nan, 3])
    with pytest.raises(ValueError, match="`quantile` needs scalar events"):
        ji.DiagonalNormal([0, 1], 1).quantile(0.5)


def test_quantile_at_levels_requiring_float64():
    levels = [0, 1e-300, 0.5, 1 - 1e-10, 1]
    assert_close(ji.Normal(0, 1).quantile(levels), stats.norm.ppf(levels))


@pytest.mark.slow
def test_quantile_at_cdf_steps_and_plateaus():
    counts, d = np.arange(18.0), ji.Poisson(4.5)
    assert d.quantile(d.cdf(counts)).tolist() == counts.tolist()
    assert d.quantile(stats.poisson(4.5).cdf(counts)).tolist() == counts.tolist()
    masked = ji.Categorical(probs=[0, 0.3, 0, 0.7, 0])
    assert masked.quantile([0, 0.3, 0.30001, 1]).tolist() == [1, 1, 3, 3]
    rows = np.random.default_rng(0).normal(size=10_000).astype(np.float32)
    assert (ji.Empirical(rows).quantile(np.arange(1, 10_001) / 1e4) == np.sort(rows)).all()
    disjoint = ji.Mixture([0.3, 0.7], ji.Uniform([0, 5], [1, 6]))
    assert_close(disjoint.quantile([0.15, 0.3, 0.65, 1]), [0.5, 1, 5.5, 6])


@pytest.mark.slow
def test_tails_under_decreasing_bijector():
    d = ji.Transformed(ji.Exponential(2.0), ji.bijectors.Affine(1.0, -3.0))
    assert_close(d.log_cdf([-inf, -599, 2]), [-inf, -400, 0])
    assert_close(d.quantile([0, np.exp(-4), 1]), [-inf, -5, 1])
    assert_close(jax.grad(lambda d: d.quantile(np.exp(-4)))(d).bijector.scale, 2)


@pytest.mark.slow
def test_derivatives_of_a_quantile():
    def compute_actual(v):
        return ji.Mixture([0.5, 0.5], ji.Normal(jnp.stack([v[0], 1.0]), v[1])).quantile(v[2])

    def compute_reference(loc, scale, p):
        return mp.findroot(lambda x: mp.ncdf(x, loc, scale) + mp.ncdf(x, 1, scale) - 2 * p, 2)

    def in_a_scan(v):
        return jax.lax.scan(lambda total, _: (total + compute_actual(v), None), 0.0, length=1)[0]

    v, orders = f32([-0.5, 1.5, 0.875]), np.eye(3, dtype=int)
    gradient, hessian = jax.jit(
        lambda v: (jax.jacfwd(compute_actual)(v), jax.hessian(in_a_scan)(v))
    )(v)
    assert_close(gradient, [mp.diff(compute_reference, exact(v), tuple(a)) for a in orders])
    expected = [
        [mp.diff(compute_reference, exact(v), tuple(a + b)) for a in orders] for b in orders
    ]
    assert_close_in_norm(hessian, expected)


BINS = f32(
    [
        (-inf, inf),
        (-inf, -40),
        (30, inf),
        (1, 1.00001),
        (-1e-4, 1e-4),
        (1000, 1000.0001),
        (2, 2),
        (3, 1),
    ]
)


@pytest.mark.parametrize(
    ("family", "log_above"),
    [(ji.Normal, lambda z: mp.log(mp.ncdf(-z))), (ji.Laplace, lambda z: -z - mp.log(2))],
)
@pytest.mark.slow
def test_masses_of_narrow_far_and_empty_intervals(family, log_above):
    def compute_reference(low, high, loc, scale):
        tails = [mp.exp(log_above(abs(x - loc) / scale)) for x in (low, high)]
        return mp.log(1 - sum(tails) if low < loc < high else abs(tails[0] - tails[1]))

    def compute_actual(v):
        return compute_log_mass(family(*v), *BINS.T)

    v = f32([0, 2])
    value, gradient, hessian = jax.jit(
        lambda v: (compute_actual(v), jax.jacrev(compute_actual)(v), jax.hessian(compute_actual)(v))
    )(v)
    rows = exact(BINS[:-2])
    assert_close(value, [compute_reference(*row, 0, 2) for row in rows] + [-inf, -inf], 1e-6)
    expected = [
        [mp.diff(compute_reference, (*row, 0, 2), (0, 0, k, 1 - k)) for k in (1, 0)] for row in rows
    ]
    assert_close(gradient, [*expected, [0, 0], [0, 0]], 1e-4, 1e-6)
    assert_all_finite(hessian)


@pytest.mark.slow
def test_narrow_interval_mass_at_large_counts():
    low, high = f32([(1e8, 1e8 + 8), (1e8, 1e8 + 200), (3.2, 3.7), (-5, 0)]).T
    probabilities = [
        mp.exp(k * mp.log(1e8) - 1e8 - mp.loggamma(k + 1)) for k in range(10**8 + 1, 10**8 + 201)
    ]
    expected = [mp.log(sum(probabilities[:8])), mp.log(sum(probabilities)), -inf, -1e8]
    assert_close(compute_log_mass(ji.Poisson(1e8), low, high), expected)


class Geometric(Discrete):
    _constraints = {"success_prob": ji.constraints.probability}

    def __init__(self, success_prob):
        self._set_parameters(success_prob=success_prob)

    def _bounds(self):
        return 1, inf

    def _log_density(self, x):
        return (x - 1) * jnp.log1p(-self.success_prob) + jnp.log(self.success_prob)


@pytest.mark.slow
def test_numerical_tails_at_extreme_scales():
    d, z = Gumbel(1e6, 2.0), f32([-8, -2, 0, 3, 14])
    value, gradient = jax.jit(
        lambda d: (d.log_cdf(1e6 + 2 * z), jax.jacrev(lambda d: d.log_cdf(1e6 + 2 * z[1:]))(d))
    )(d)
    assert_close(value, -np.exp(-z), 1e-4)
    assert_close(gradient.loc, -np.exp(-z[1:]) / 2, 1e-4)
    assert_close(Gumbel(1e-5, 1e-8).quantile(LEVELS), stats.gumbel_r(1e-5, 1e-8).ppf(LEVELS), 1e-6)


@pytest.mark.slow
def test_numerical_tails_of_discrete_family():
    success_prob, x = f32([0.5, 1e-6]), f32([[1], [7], [1e4], [1e8]])
    assert_close(Geometric(success_prob).log_survival(x), x * np.log1p(-np.float64(success_prob)))


class UnnormalizedGeometric(Geometric):
    def _log_density(self, x):
        return super()._log_density(x) - np.log(2)


@pytest.mark.slow
def test_quantile_of_unnormalized_family_is_nan():
    assert np.isnan(UnnormalizedGeometric(0.5).quantile(0.25))


@pytest.mark.slow
@pytest.mark.rounding
def test_newtons_quantiles_at_any_shape():
    p = np.array([1e-30, 1e-12, 1e-6, 0.01, 0.3, 0.6, 0.99, 1 - 1e-9])[:, None]
    shapes = np.float64(f32([1e-6, 1e-3, 0.05, 0.3, 1, 2.5, 30, 1e3, 1e6]))
    for d, peer in [
        (ji.Gamma(shapes, 4), stats.gamma(shapes, scale=0.25)),
        (ji.StudentT(shapes[1:], 0, 1), stats.t(shapes[1:])),
    ]:
        result, expected = np.float64(d.quantile(p)), peer.ppf(p)
        is_tiny, is_huge = np.abs(expected) < 1e-36, np.abs(expected) > 1e36
        assert (np.abs(result[is_tiny]) < 1e-35).all() and (np.abs(result[is_huge]) > 1e35).all()
        assert_close(result[~is_tiny & ~is_huge], expected[~is_tiny & ~is_huge], 1e-4)
