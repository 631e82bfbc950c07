"""Weibull, von Mises, extreme-value and negative binomial distributions at extreme parameters."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import integrate, stats

import jaxinfo as ji
from jaxinfo.distributions._base.core import evaluate_formula
from tests.families import VON_MISES
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, exact, f32

KEY = jax.random.key(0)
pytestmark = pytest.mark.slow


def make_grid(*axes):
    return f32(list(itertools.product(*axes))).T


def map_reference(reference, *columns):
    """`reference` of each row, with its results on the first axis."""
    return np.array([reference(*row) for row in exact(np.stack(columns, 1))], float).T


def compute_moments(d):
    return d.mean(), d.variance(), d.skewness(), d.kurtosis()


def convert_raw_moments(one, two, three, four):
    variance = two - one**2
    third = three - 3 * one * two + 2 * one**3
    fourth = four - 4 * one * three + 6 * one**2 * two - 3 * one**4
    return one, variance, third / variance**1.5, fourth / variance**2 - 3


def compute_log_probs(d, x):
    return d.log_prob(x), d.log_cdf(x), d.log_survival(x)


def assert_log_probs_close(actual, expected):
    assert_close(actual[0], expected[0], atol=2e-6)
    assert_close(actual[1:], expected[1:], 1e-4, 1e-37)


def log_complement(log_p):
    return mp.log1p(-mp.exp(log_p)) if log_p < -1 else mp.log(-mp.expm1(log_p))


def test_weibull_log_probs_and_quantiles():
    k, scale, hazard = make_grid([0.05, 0.5, 1, 3, 100, 1e4], [1e-6, 3, 1e9], [0.1, 0.9, 20])
    x = f32(scale * np.float64(hazard) ** (1 / np.float64(k)))

    def reference(k, scale, x):
        hazard = (x / scale) ** k
        return mp.log(k * hazard / x) - hazard, log_complement(-hazard), -hazard

    d = ji.Weibull(k, scale)
    assert_log_probs_close(compute_log_probs(d, x), map_reference(reference, k, scale, x))
    assert_close(d.quantile(-np.expm1(-np.float64(hazard))), x, 1e-4)
    assert_close(ji.Weibull([0.5, 1, 2], 4).log_prob(0), [np.inf, -np.log(4), -np.inf])


def test_weibull_moments():
    k = f32([0.1, 0.3, 0.6, 1, 2, 3, 5, 10, 100, 1e4])
    expected = map_reference(
        lambda k: convert_raw_moments(*(mp.gamma(1 + n / k) for n in (1, 2, 3, 4))), k
    )
    assert_close(jax.jit(compute_moments)(ji.Weibull(k, 1)), expected, 2e-5)


def test_weibull_kl_for_close_and_distant_pairs():
    a, ratio, shift = make_grid([0.05, 1, 1e4], [1e-3, 0.6, 1, 1.0001, 1.4, 5], [0, 1e-3, -0.5])
    b, scale = a * ratio, f32(3 * np.exp(shift / a))

    def reference(a, b, scale):
        moment = (3 / scale) ** b * mp.gamma(1 + b / a)
        return mp.log(a / b) - b * mp.log(3 / scale) + (b / a - 1) * mp.euler + moment - 1

    result = ji.kl_divergence(ji.Weibull(a, 3), ji.Weibull(b, scale))
    assert_close(result, map_reference(reference, a, b, scale), atol=1e-37)


def test_weibull_log_prob_of_underflowing_samples():
    samples = ji.Weibull(0.05, 1e-6).sample_and_log_prob(KEY, 20_000)[1]
    assert (
        abs(samples.mean() + ji.entropy(ji.Weibull(0.05, 1e-6))) < 4 * samples.std() / 20_000**0.5
    )
    assert_all_finite(samples)


def compute_level(x, loc, scale, tail):
    z = (x - loc) / scale
    return -mp.log1p(tail * z) / tail if tail else -z


def extreme_value_log_probs(x, loc, scale, tail):
    y = compute_level(x, loc, scale, tail)
    return (1 + tail) * y - mp.exp(y) - mp.log(scale), -mp.exp(y), log_complement(-mp.exp(y))


def pareto_log_probs(x, scale, tail):
    y = compute_level(x, 0, scale, tail)
    return (1 + tail) * y - mp.log(scale), log_complement(y), y


def test_extreme_value_log_probs_for_any_tail():
    tails = [-1.5, -0.7, -0.1, -1e-6, 0, 1e-20, 1e-3, 0.4, 3]
    tail, scale, p = make_grid(tails, [1e-6, 3e9], [1e-4, 0.3, 0.9, 1 - 1e-4])
    wide = np.float64(tail), np.float64(scale)
    x = f32(stats.genextreme(-wide[0], wide[1], wide[1]).ppf(np.float64(p)))
    d = ji.GeneralizedExtremeValue(scale, scale, tail)
    assert_log_probs_close(
        compute_log_probs(d, x), map_reference(extreme_value_log_probs, x, scale, scale, tail)
    )
    assert_close(d.quantile(p), x)
    x, d = (
        f32(stats.genpareto(wide[0], 0, wide[1]).ppf(np.float64(p))),
        ji.GeneralizedPareto(scale, tail),
    )
    assert_log_probs_close(compute_log_probs(d, x), map_reference(pareto_log_probs, x, scale, tail))
    assert_close(d.quantile(p), x)


def test_derivatives_are_smooth_through_a_tail_of_zero():
    tail = f32([-0.3, -1e-4, 0, 1e-9, 1e-2, 0.3])

    def actual(tail):
        d = ji.GeneralizedExtremeValue(0.5, 2.0, tail)
        pareto = ji.GeneralizedPareto(2.0, tail).log_prob(2.0)
        return jnp.stack(
            [*compute_log_probs(d, 4.0), pareto, d.quantile(0.99), d.mean(), d.variance()]
        )

    def expected(t):
        one, two, y = mp.gamma(1 - t), mp.gamma(1 - 2 * t), mp.log(-mp.log(mp.mpf(0.99)))
        others = 0.5 + 2 * mp.expm1(-t * y) / t, 0.5 + 2 * (one - 1) / t, 4 * (two - one**2) / t**2
        return mp.matrix(
            [*extreme_value_log_probs(4, 0.5, 2, t), pareto_log_probs(2, 2, t)[0], *others]
        )

    def differences(t):
        h = mp.mpf(10) ** -10
        forward, backward, far_forward, far_backward = (expected(t + n * h) for n in (1, -1, 3, -3))
        second = (far_forward + far_backward - forward - backward) / (8 * h * h)
        return [*(forward - backward) / (2 * h), *second]

    both = jax.jit(jax.vmap(lambda t: jnp.r_[jax.jacrev(actual)(t), jax.hessian(actual)(t)]))
    assert_close(both(tail).T, map_reference(differences, tail), 1e-4)


def test_extreme_value_moments():
    tail = f32([-3, -1.5, -0.5, -0.1, -1e-3, 1e-7, 0.1, 0.24])

    def reference(t):
        mean, variance, skewness, kurtosis = convert_raw_moments(
            *(mp.gamma(1 - n * t) for n in (1, 2, 3, 4))
        )
        return (mean - 1) / t, variance / t**2, mp.sign(t) * skewness, kurtosis

    result = jax.jit(compute_moments)(ji.GeneralizedExtremeValue(0, 1, tail))
    assert_close(result, map_reference(reference, tail), 2e-5, 1e-6)
    heavy = f32([0.25, 0.4, 0.5, 0.75, 1, 1.5, 2, 9])
    for d in ji.GeneralizedExtremeValue(0, 1, heavy), ji.GeneralizedPareto(1, heavy):
        result = np.array(jax.jit(compute_moments)(d))
        assert np.array_equal(np.isfinite(result), heavy * np.c_[[1, 2, 3, 4]] < 1)
        assert np.array_equal(np.isnan(result), (heavy >= 0.5) & np.c_[[False, False, True, True]])


def test_fisher_information_of_extreme_values():
    def reference(t):  # Prescott and Walden (1980)
        g = mp.gamma(2 + t)
        p, q = (1 + t) ** 2 * mp.gamma(1 + 2 * t), g * (mp.digamma(1 + t) + (1 + t) / t)
        c = 1 - mp.euler
        shared = -(c + (1 - g) / t - q + p / t) / t**2 / 2
        tail_information = (mp.pi**2 / 6 + (c + 1 / t) ** 2 - 2 * q / t + p / t**2) / t**2
        first = [p / 4, -(p - g) / t / 4, -(q - p / t) / t / 2]
        return [
            first,
            [first[1], (1 - 2 * g + p) / t**2 / 4, shared],
            [first[2], shared, tail_information],
        ]

    tail = f32([-0.49, -0.3, 1e-8, 0.2, 2, -0.5])
    result = ji.fisher_information(ji.GeneralizedExtremeValue(1, 2, tail))
    assert_close(result[:-1], [reference(t) for t in exact(tail[:-1])], 1e-4)
    assert np.isinf(result[-1]).all()


def test_von_mises_log_prob_in_any_period():
    kappa, periods, z = make_grid([1e-6, 0.5, 19, 300, 1e6], [0, 1, -1000], [-2, 0.1, 1.5])
    x = f32(3 + 2 * np.pi * np.float64(periods) + z / np.sqrt(1 + kappa))

    def reference(kappa, x):
        return kappa * mp.cos(x - 3) - mp.log(2 * mp.pi * mp.besseli(0, kappa))

    d = ji.VonMises(3.0, kappa)
    assert_close(d.log_prob(x), map_reference(reference, kappa, x), atol=2e-6)


def test_von_mises_tails():
    kappa, x = make_grid([1e-6, 0.5, 19, 300, 1e6], [1e-4, 0.01, 0.3, 1.5, 3, 3.1415])

    def reference(kappa, x):
        height = kappa * mp.cos(x) - mp.log(2 * mp.pi * mp.besseli(0, kappa))
        kappa, x = float(kappa), float(x)
        breakpoints = np.minimum(np.geomspace(1e-8, 4, 12), np.pi - x)
        area = integrate.quad(
            lambda u: np.exp(-2 * kappa * np.sin(u / 2) * np.sin(x + u / 2)),
            0,
            breakpoints[-1],
            points=breakpoints,
        )[0]
        return log_complement(height + mp.log(area)), height + mp.log(area)

    d, expected = ji.VonMises(0.0, kappa), map_reference(reference, kappa, x)
    assert_close([d.log_cdf(x), d.log_survival(x)], expected, 1e-4, 1e-37)
    assert_close([d.log_survival(-x), d.log_cdf(-x)], expected, 1e-4, 1e-37)


def test_von_mises_arc_mass_in_any_period():
    low, high = f32([[0, 2, 5, -9, 0], [1, 4, 6, -7, 2 * np.pi]])
    result = evaluate_formula(
        ji.VonMises(-1, 2), ji.VonMises.unchecked_log_mass, 0, jnp.array(low), jnp.array(high)
    )
    peer = stats.vonmises(2, -1)
    assert_close(np.exp(result), peer.cdf(high) - peer.cdf(low))


def test_von_mises_across_the_branch_cut():
    d, x = ji.VonMises(3.1 - 4 * np.pi, 900.0), f32([-3.14, -3.1, -3, 2.9, 3.1, 3.14])
    peer = stats.vonmises(900, float(d.loc) + 4 * np.pi)
    bounds = np.r_[-np.pi, x]
    areas = [integrate.quad(peer.pdf, a, b, epsabs=0)[0] for a, b in itertools.pairwise(bounds)]
    assert_close(d.cdf(x), np.cumsum(areas), 1e-4)
    assert_close(d.mean(), 3.1)
    samples = np.asarray(d.sample(KEY, 20_000))
    assert np.abs(samples).max() <= f32(np.pi)
    assert_close(np.mean(samples[:, None] <= x, 0), np.cumsum(areas), 0, 0.01)
    q = ji.VonMises(-3.0, 2.0)
    assert_close(ji.quadrature_kl(d, q).value, ji.kl_divergence(d, q))


def test_von_mises_measures():
    a, ratio, rotation = make_grid(
        [1e-6, 0.1, 3, 19, 40, 1e6], [1e-3, 0.51, 1, 1.0001, 1.49, 30], [0, 1e-3, 3]
    )
    b = a * ratio

    def reference(a, b, rotation):
        cosine, log_i0 = mp.besseli(1, a) / mp.besseli(0, a), mp.log(mp.besseli(0, a))
        kl = mp.log(mp.besseli(0, b)) - log_i0 + cosine * (a - b * mp.cos(rotation))
        return kl, mp.log(2 * mp.pi) + log_i0 - a * cosine, 1 - cosine

    p = ji.VonMises(0.0, a)
    result = ji.kl_divergence(p, ji.VonMises(rotation, b)), ji.entropy(p), p.circular_variance()
    assert_close(result, map_reference(reference, a, b, rotation), atol=1e-37)


def test_von_mises_samples_and_their_gradients():
    kappa = f32([1e-6, 0.5, 8, 1e6])

    def sample(kappa):
        return ji.VonMises(0.0, kappa).sample(KEY, 5000)

    samples, gradients = np.float64(jax.jit(lambda k: jax.jvp(sample, (k,), (k,)))(kappa))
    for k, x, gradient in zip(np.float64(kappa), samples.T, gradients.T, strict=True):
        assert stats.kstest(x, stats.vonmises(k).cdf).pvalue > 1e-3
        step = 1e-3 if k > 0.1 else 0.5
        drift = stats.vonmises.cdf(x[:20], k * (1 + step)) - stats.vonmises.cdf(
            x[:20], k * (1 - step)
        )
        assert_close_in_norm(
            gradient[:20], -drift / (2 * step) / stats.vonmises.pdf(x[:20], k), 1e-4
        )


def negative_binomial_log_prob(a, b, x):
    choices = mp.loggamma(a + x) - mp.loggamma(a) - mp.loggamma(x + 1)
    return choices - a * mp.log1p(1 / b) - x * mp.log1p(b)


def test_negative_binomial_log_prob_up_to_the_poisson_limit():
    a, mean, z = make_grid([1e-6, 0.3, 5, 1e4, 1e12], [1e-3, 4, 1e6], [-3, 0, 1, 30])
    b, x = a / mean, np.floor(np.maximum(mean + z * np.sqrt(mean + mean**2 / a), 0))
    result = ji.NegativeBinomial(a, b).log_prob(x)
    assert_close(result, map_reference(negative_binomial_log_prob, a, b, x))


def test_negative_binomial_tails():
    a, mean, z = np.float64(make_grid([1e-3, 0.3, 5, 1e4, 1e8], [1e-2, 4, 1e6], [-3, 0, 1, 20]))
    b, x = (
        np.float64(f32(a / mean)),
        np.floor(np.maximum(mean + z * np.sqrt(mean + mean**2 / a), 0)),
    )
    d = ji.NegativeBinomial(f32(a), f32(b))
    peer = stats.beta(np.float64(f32(x)) + 1, a)
    assert_close(
        [d.cdf(f32(x)), d.survival(f32(x))],
        [peer.sf(1 / (1 + b)), peer.cdf(1 / (1 + b))],
        1e-4,
        1e-37,
    )


def test_negative_binomial_measures():
    a, mean = make_grid([1e-5, 0.3, 5, 1e4, 1e8], [1e-4, 0.2, 30])
    a, mean = (
        np.r_[a[a / mean > 0.009], f32([3e3, 1e8])],
        np.r_[mean[a / mean > 0.009], f32([500, 900])],
    )
    deltas = [
        (1, 1.0001),
        (1.0001, 1),
        (1.001, 1.001),
        (1.9, 1.9),
        (1e3, 1e3),
        (0.01, 0.01),
        (3, 0.5),
    ]
    growth = f32(deltas).T[..., None]
    b = a / mean

    def log_probs(a, b):
        logs = [-a * mp.log1p(1 / b)]
        while len(logs) < a / b + 20 or logs[-1] > -50:
            logs.append(logs[-1] + mp.log((a + len(logs) - 1) / len(logs) / (1 + b)))
        return logs

    def reference(a, b, *others):
        p_log_probs = log_probs(a, b)
        probs = [mp.exp(x) for x in p_log_probs]
        values = [-mp.fdot(probs, p_log_probs)]
        for c, d in zip(others[: len(deltas)], others[len(deltas) :], strict=True):
            steps = (
                mp.log((a + k) / (c + k) * (1 + d) / (1 + b)) for k in range(len(p_log_probs) - 1)
            )
            values.append(
                mp.fdot(
                    probs, itertools.accumulate(steps, initial=p_log_probs[0] + c * mp.log1p(1 / d))
                )
            )
        return values

    p, q = ji.NegativeBinomial(a, b), ji.NegativeBinomial(a * growth[0], b * growth[1])
    result = np.r_[ji.entropy(p)[None], ji.kl_divergence(p, q)]
    assert_close(
        result, map_reference(reference, a, b, *(a * growth[0]), *(b * growth[1])), 2e-5, 1e-19
    )


def test_negative_binomial_with_large_mean_approaches_gamma():
    p, q = ([0.9, 3, 200], 1e-9), ([2, 3.001, 50], 2e-9)
    wide = ji.NegativeBinomial(*p)
    assert_close(ji.entropy(wide), stats.gamma(p[0], scale=1e9).entropy())
    assert_close(
        ji.kl_divergence(wide, ji.NegativeBinomial(*q)),
        ji.kl_divergence(ji.Gamma(*p), ji.Gamma(*q)),
    )
    assert_close(ji.entropy(ji.NegativeBinomial(1e15, 1e9)), np.log(2 * np.pi * np.e * 1e6) / 2)


def test_closed_forms_to_other_families():
    pairs = [
        (
            ji.Weibull(2.5, 2),
            stats.weibull_min(2.5, scale=2),
            ji.Gamma(3, 2),
            stats.gamma(3, scale=0.5),
        ),
        (ji.Weibull(2.5, 2), stats.weibull_min(2.5, scale=2), ji.Normal(1, 2), stats.norm(1, 2)),
        (ji.Logistic(0, 3), stats.logistic(0, 3), ji.Normal(1, 2), stats.norm(1, 2)),
        (ji.VonMises(-2.5, 3), VON_MISES(-2.5, 3), ji.Normal(1, 2), stats.norm(1, 2)),
        (ji.GeneralizedPareto(1, -0.5), stats.genpareto(-0.5), ji.Normal(1, 2), stats.norm(1, 2)),
    ]
    for p, p_peer, q, q_peer in pairs:
        assert_close(ji.kl_divergence(p, q), -p_peer.expect(q_peer.logpdf) - p_peer.entropy())
    # Their supports depend on the parameters, so the other closed forms do not apply.
    for p in ji.GeneralizedPareto(0.25, -0.5), ji.GeneralizedExtremeValue(9, 1, 0.25):
        for q in ji.Gamma(3, 2), ji.Beta(2, 2):
            with pytest.raises(NotImplementedError):
                ji.kl_divergence(p, q)


def test_renyi_entropies_of_a_von_mises():
    def log_integral(kappa):
        return mp.log(2 * mp.pi * mp.besseli(0, kappa))

    for alpha in 0, 2:
        expected = (log_integral(3 * alpha) - alpha * log_integral(3)) / (1 - alpha)
        assert_close(ji.renyi_entropy(ji.VonMises(1, 3), alpha), expected)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("distrax", ["Gumbel", "Logistic", "VonMises"]),
        ("numpyro.distributions", ["Gumbel", "Logistic", "VonMises"]),
        ("flowjax.distributions", ["Gumbel", "Logistic"]),
    ],
)
def test_location_families_convert_from_other_libraries(module, names):
    for name in names:
        foreign = getattr(pytest.importorskip(module), name)(0.5, 2.0)
        assert_close(ji.as_distribution(foreign).log_prob(3), foreign.log_prob(jnp.array(3.0)))


def test_weibull_and_count_families_convert_from_numpyro():
    foreign_distributions = [
        numpyro.Weibull(scale=2.0, concentration=3.0),
        numpyro.GammaPoisson(2.0, 3.0),
        numpyro.NegativeBinomial2(2.0, 3.0),
        *(numpyro.NegativeBinomial(2.0, **{name: 0.25}) for name in ("probs", "logits")),
        *(numpyro.Geometric(**{name: 0.25}) for name in ("probs", "logits")),
    ]
    for foreign_distribution in foreign_distributions:
        assert_close(
            ji.as_distribution(foreign_distribution).log_prob(3),
            foreign_distribution.log_prob(jnp.array(3.0)),
        )
    assert ji.bayes.NegativeBinomial is ji.NegativeBinomial
