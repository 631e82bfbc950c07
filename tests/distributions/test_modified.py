"""`Truncated`, `ZeroInflated` and `Interval`, beyond what the table of families checks."""

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import jaxinfo as ji
from jaxinfo.distributions import truncated
from tests.families import Gumbel
from tests.helpers import assert_close, f32

inf = np.inf
KEY = jax.random.key(0)
slow = pytest.mark.slow


def test_truncation_computes_tails_only_if_the_density_is_inconclusive(monkeypatch):
    checked = []
    monkeypatch.setattr(truncated, "find_invalid", lambda _, d: checked.append(float(d.low)))
    for low in (0, 3, 1e4, 1e5):  # the log-density is about −low
        ji.Truncated(ji.Gamma(2, 1), low)
    assert checked == [1e4, 1e5]


def test_truncation_is_refused_by_its_mass_and_not_its_density():
    # The limit on the log-mass is about −16,800, and the log-mass above `low` is −low.
    assert ji.Truncated(ji.Weibull(1, 1), 1e4).low == 1e4
    with pytest.raises(ValueError, match="no probability"):
        ji.Truncated(ji.Weibull(1, 1), 2e4)


@slow
def test_truncated_mixture_has_a_mean():
    d = ji.Truncated(ji.Mixture([0.5, 0.5], ji.Uniform([0, 2], [1, 3])), 0.5)
    assert_close(d.mean(), (0.75 + 2 * 2.5) / 3)


@slow
def test_truncated_normals_in_far_tails_and_narrow_windows():
    low, high = f32([0, 12, -inf, 0.5, -1e-4]), f32([inf, inf, -7, 0.5 + 2**-10, 3e-4])
    d, p = ji.Truncated(ji.Normal(0, 1), low, high), np.array([[1e-6], [0.3], [0.999]])
    peer = stats.truncnorm(np.float64(low), np.float64(high))
    x = f32(peer.ppf(p))
    result = jax.jit(lambda d: (d.quantile(p), d.log_prob(x), d.cdf(x[1]), d.mean(), d.variance()))(
        d
    )
    assert_close(result[0], x, 1e-4)
    assert_close(result[1], peer.logpdf(np.float64(x)), atol=3e-5)
    assert_close(result[2], peer.cdf(np.float64(x[1])), 1e-4)

    def moments(a, b):
        total = mp.ncdf(b) - mp.ncdf(a)
        mean = (mp.npdf(a) - mp.npdf(b)) / total
        edge = [x * mp.npdf(x) if mp.isfinite(x) else 0 for x in (a, b)]
        return mean, 1 + (edge[0] - edge[1]) / total - mean**2

    expected = [moments(mp.mpf(float(a)), mp.mpf(float(b))) for a, b in zip(low, high, strict=True)]
    assert_close(np.transpose(result[3:]), expected, 3e-5)


@slow
def test_moments_of_heavy_tails_diverge_only_on_an_open_side():
    d = ji.Truncated(ji.StudentT([1, 1, 1, 3, 2], 0, 1), [0, -inf, 0, 0, 0], [inf, 0, 1, inf, inf])
    half_t_mean = 2 * np.sqrt(3) / np.pi
    assert_close(d.mean(), [inf, -inf, 2 * np.log(2) / np.pi, half_t_mean, np.sqrt(2)])
    bounded = 4 / np.pi - 1 - (2 * np.log(2) / np.pi) ** 2
    assert_close(d.variance(), [inf, inf, bounded, 3 - half_t_mean**2, inf], 2e-5)


@slow
def test_truncated_entropy_with_a_singularity_at_a_bound():
    a = mp.mpf(1) / 32
    total = mp.gammainc(a, 0, 2)
    mean_log = mp.diff(lambda a: mp.gammainc(a, 0, 2), a) / total
    expected = mp.log(total) - (a - 1) * mean_log + mp.gammainc(a + 1, 0, 2) / total
    assert_close(ji.entropy(ji.Truncated(ji.Gamma(1 / 32, 1), high=2)), expected, 5e-5)


@slow
def test_truncated_counts_include_both_bounds():
    rates, k = np.array([0.01, 3, 400]), np.arange(1.0, 411)[:, None]
    p, q = (ji.Truncated(ji.Poisson(f32(rates * r)), 1, 410) for r in (1, 1 + 2**-10))
    actual, expected = (stats.poisson.logpmf(k, np.float64(d.base.rate)) for d in (p, q))
    actual, expected = (x - np.log(np.exp(x).sum(0)) for x in (actual, expected))
    result = jax.jit(
        lambda p, q: (p.mean(), ji.entropy(p), ji.kl_divergence(p, q), p.quantile(0.4))
    )(p, q)
    probs = np.exp(actual)
    assert_close(result[:2], [(probs * k).sum(0), -(probs * actual).sum(0)], 3e-5)
    assert_close(result[2], (probs * (actual - expected)).sum(0), 5e-3)
    assert_close(result[3], 1 + (probs.cumsum(0) < 0.4).sum(0), 0)
    assert_close(p.log_prob([[0], [411]]), np.full((2, 3), -inf))


@slow
def test_a_zero_inflated_density():
    d, q = ji.ZeroInflated(ji.Normal(1, 2), 0.25), ji.ZeroInflated(ji.Normal(0, 3), 0.5)
    peer, x = stats.norm(1, 2), np.array([-1.0, 0, 2])
    assert_close(d.log_prob(x), np.where(x == 0, np.log(0.25), np.log(0.75) + peer.logpdf(x)))
    assert_close(d.cdf(x), 0.75 * peer.cdf(x) + 0.25 * (x >= 0))
    assert_close(d.quantile([0.1, 0.3, 0.9]), [peer.ppf(0.1 / 0.75), 0, peer.isf(0.1 / 0.75)])
    assert_close(d.log_prob(ji.Interval(0, 2)), np.log(0.25 + 0.75 * (peer.cdf(2) - peer.cdf(0))))
    coins = stats.entropy([0.25, 0.75], [0.5, 0.5])
    expected = coins + 0.75 * (np.log(1.5) + 5 / 18 - 0.5)
    assert_close(ji.kl_divergence(d, q), expected)
    assert_close(ji.monte_carlo_kl(d, q, key=KEY, num_samples=20_000).value, expected, 0.03)
    assert_close([ji.kl_divergence(d, d.base), ji.kl_divergence(d.base, d)], [inf, -np.log(0.75)])
    with pytest.raises(ValueError, match="cannot be compared"):
        ji.monte_carlo_kl(d, d.base, key=KEY)


def test_gradients_at_zero_prob_of_zero_and_one():
    def log_prob(zero_prob, x):
        return ji.ZeroInflated(ji.Poisson(2.0), zero_prob).log_prob(x)

    result = jax.jit(jax.vmap(jax.value_and_grad(log_prob)))(f32([0, 0, 1]), f32([0, 1, 0]))
    assert_close(result, [[-2, np.log(2) - 2, 0], [np.expm1(2), -1, -np.expm1(-2)]])


@slow
def test_a_family_with_only_a_density_can_be_truncated():
    d, peer = ji.Truncated(Gumbel(100.0, 1.0), 99.5, 103), stats.gumbel_r(100)
    assert_close(d.log_prob(101), peer.logpdf(101) - np.log(peer.cdf(103) - peer.cdf(99.5)))


@slow
def test_arc_may_lie_in_any_period():
    low, high = np.array([3, 4, -10, 0, 1]), np.array([4, 6, -9, 7, 1])
    peer = stats.vonmises(2, 3)
    mass = np.minimum(peer.cdf(high) - peer.cdf(low), 1)
    expected = np.log(np.where(low == high, peer.pdf(low), mass))
    assert_close(ji.VonMises(3, 2).log_prob(ji.Interval(low, high)), expected, 2e-5, 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ji.Truncated(ji.Exponential(1), high=-1), ValueError, "no probability"),
        (lambda: ji.Truncated(ji.Poisson(1), 2.2, 2.8), ValueError, "no probability"),
        (
            lambda: ji.Transformed(ji.ZeroInflated(ji.Exponential(1), 0.5), ji.bijectors.Exp()),
            TypeError,
            "Transform `base` first",
        ),
        (lambda: ji.Truncated(ji.Normal, 0), TypeError, r"Truncated\.of"),
        (lambda: ji.ZeroInflated(ji.Dirichlet([1, 1]), 0.1), TypeError, "scalars"),
        (lambda: ji.Truncated.of(ji.Normal, 2, 1), ValueError, "`low` must be below"),
        (lambda: ji.Truncated.of(ji.Normal, [0, 1]), ValueError, "fit_model"),
        (lambda: ji.ZeroInflated.of(ji.Mixture.of(ji.Poisson, 2)), TypeError, "goes outside"),
        (lambda: ji.fit(ji.ZeroInflated, [1, 2]), TypeError, r"ZeroInflated\.of"),
        (lambda: ji.Normal(0, 1).log_prob(ji.Interval(2, 1)), ValueError, "`low` must be at most"),
        (lambda: ji.Normal(0, 1).cdf(ji.Interval(1, 2)), ValueError, "needs exact values"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
