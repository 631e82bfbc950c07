"""Distributions built from others: support, atoms, periods, far truncation and extreme scales."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxinfo as ji
from jaxinfo.bijectors import Affine, Exp, Tanh
from tests.helpers import assert_close, exact, f32

pytestmark = pytest.mark.slow
inf = np.inf
KEY = jax.random.key(0)
SAMPLE_COUNT = 4096
LEVELS = np.array([1e-4, 0.05, 0.3, 0.6, 0.9, 1 - 1e-4])
FIXED_POINT = 0.7  # every leaf has mass around it, and every layer preserves that

# Each takes a scale, and a parameter near 1.
LEAVES = {
    "Normal": lambda scale, a: ji.Normal(a * scale, scale),
    "Laplace": lambda scale, a: ji.Laplace(a * scale, scale / 2),
    "StudentT": lambda scale, a: ji.StudentT(9.0, a * scale, scale / 2),
    "Uniform": lambda scale, a: ji.Uniform(-a * scale, 2 * a * scale),
    "Exponential": lambda scale, a: ji.Exponential(2 * a / scale),
    "Weibull": lambda scale, a: ji.Weibull(2.0, a * scale),
    "VonMises": lambda scale, a: ji.Transformed(ji.VonMises(3 * a, 1.0), Affine(0.0, scale)),
    "Poisson": lambda scale, a: ji.Poisson(3 * a),
}


def add_layer(build, layer, rng):
    """Wrap `build(scale, a)` in one more distribution with random parameters."""
    u, v = rng.uniform(size=2).tolist()
    gradient = float(rng.choice([-1, 1])) * (1 + u)

    def squash(scale, a):
        shift = FIXED_POINT - 2 * float(np.tanh(FIXED_POINT / 4))
        narrow = ji.Transformed(build(1.0, a), Affine(0.0, 0.25))
        return ji.Transformed(ji.Transformed(narrow, Tanh()), Affine(shift * scale, 2 * scale))

    return {
        "Truncated": lambda s, a: ji.Truncated(build(s, a), (u - 0.6) * s, (2 + 2.5 * v) * s),
        "ZeroInflated": lambda s, a: ji.ZeroInflated(build(s, a), 0.1 + 0.4 * u),
        "Mixture": lambda s, a: ji.Mixture([u, 1 - u], build(s, jnp.stack([a, 0.6 * a], -1))),
        "Affine": lambda s, a: ji.Transformed(
            build(s, a), Affine(FIXED_POINT * (1 - gradient) * s, gradient)
        ),
        "Tanh": squash,
    }[layer]


def make_composition(seed):
    rng = np.random.default_rng(seed)
    names = [list(LEAVES)[seed % len(LEAVES)]]
    build = LEAVES[names[0]]
    for _ in range(rng.choice([2, 3], p=[0.3, 0.7])):
        layers = ["ZeroInflated", "Mixture"]
        if names[0] == "Poisson":
            layers += ["Truncated"]
        elif "ZeroInflated" not in names:
            layers += ["Truncated", "Truncated", "Affine", "Tanh"]
        names.append(str(rng.choice(layers)))
        build = add_layer(build, names[-1], rng)
    return pytest.param(build, id="-".join(names))


def summarize(build, scale):
    """Statistics of one composition, each in units of `scale`."""
    d, other = (build(scale, jnp.asarray(a)) for a in (1.0, 0.9))
    quantiles = d.quantile(LEVELS)
    if d.is_discrete:
        grid, spacing = jnp.arange(-2.0, 62.0), 1.0
    else:
        margin = jnp.ptp(quantiles) / 2
        low, high = quantiles[0] - margin, quantiles[-1] + margin
        if d.period is not None:
            low, high = d.support_bounds()
        spacing = (high - low) / 8192
        grid = low + spacing * (jnp.arange(8192) + 0.5**0.5)
    log_probs = d.log_prob(jnp.append(grid, 0))
    mass = jnp.exp(log_probs[:-1] + jnp.log(spacing)).sum()
    try:
        mean = d.mean() / scale
    except NotImplementedError:  # as documented for a nonlinear bijector
        mean = None
    return {
        "mass": mass + (jnp.exp(log_probs[-1]) if d.has_atom_at_zero else 0),
        "quantiles": quantiles / scale,
        "cdf": d.cdf(jnp.stack([quantiles - 1e-4 * scale, quantiles])),
        "samples": d.sample(KEY, SAMPLE_COUNT) / scale,
        "mean": mean,
        "period": None if d.period is None else d.period / scale,
        "kl": ji.monte_carlo_kl(other, d, key=KEY),
    }


@pytest.mark.parametrize("build", [make_composition(seed) for seed in range(8)])
def test_random_compositions_are_consistent_at_any_scale(build):
    function = jax.jit(lambda scale: summarize(build, scale))
    result = jax.tree.map(np.float64, function(1.0))
    samples, (before, after) = result["samples"], result["cdf"]
    assert_close(result["mass"], 1, 3e-3)
    assert (before <= LEVELS + 1e-5).all()
    assert (after >= LEVELS - 1e-5).all()
    observed = (samples[:, None] <= result["quantiles"]).mean(0)
    assert_close(observed, after, 0, 2 / SAMPLE_COUNT**0.5)
    if result["mean"] is not None:
        residuals = samples - result["mean"]
        if result["period"] is not None:
            angles = 2 * np.pi * residuals / result["period"]
            assert np.cos(angles).mean() > 0
            residuals = np.sin(angles)
        assert abs(residuals.mean()) < 4 * stats.sem(residuals)
    assert result["kl"].value > -4 * result["kl"].standard_error
    if jax.eval_shape(build, 1.0, jnp.ones(())).is_discrete:
        return
    for scale in (1e-20, 1e20):
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-3, 1e-4), function(scale), result)


def compute_truncated_normal(loc, scale, low, high):
    """The log-density, the CDF, and the mean, variance and entropy, in mpmath."""
    a, b = (low - loc) / scale, (high - loc) / scale

    def mass(a, b):
        return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)

    total = mass(a, b)
    mean = (mp.npdf(a) - mp.npdf(b)) / total
    first, last = (z * mp.npdf(z) / total if mp.isfinite(z) else 0 for z in (a, b))
    entropy = mp.log(mp.sqrt(2 * mp.pi * mp.e) * scale * total) + (first - last) / 2
    return (
        lambda x: mp.log(mp.npdf(x, loc, scale) / total),
        lambda x: mass(a, (x - loc) / scale) / total,
        [loc + scale * mean, scale**2 * (1 + first - last - mean**2), entropy],
    )


FAR_NORMALS = f32(
    [
        (1.5, 1e-5, 0, 1),
        (2, 1e-3, 0, 1),
        (-3000, 1, 0, inf),
        (1e9, 2, -inf, 0),
        (-1e4, 1, 0, 1e-4),
        (-4, 1, 0, 0.3),
        (0, 1, 0, inf),
        (1, 1, 0, 9),
        (0.5, 1e6, 0, 1),
    ]
)


def test_a_truncated_normal_matches_mpmath_at_any_distance():
    loc, scale, low, high = FAR_NORMALS.T
    d, levels = ji.Truncated(ji.Normal(loc, scale), low, high), np.array([1e-5, 0.3, 0.999])
    x = d.quantile(levels[:, None])
    log_probs, cdfs = d.log_prob(x), d.cdf(x)
    statistics = np.transpose([d.mean(), d.variance(), ji.entropy(d)])
    for i, arguments in enumerate(exact(FAR_NORMALS)):
        log_density, cdf, expected = compute_truncated_normal(*arguments)
        assert_close(log_probs[:, i], [log_density(v) for v in exact(x[:, i])], 2e-6, 5e-6)
        assert_close(cdfs[:, i], [cdf(v) for v in exact(x[:, i])], 1e-5)
        assert_close(statistics[i, :2], expected[:2], 1e-5)
        assert_close(statistics[i, 2], expected[2], 1e-5, 5e-6)
        for v, level in zip(exact(x[:, i]), levels, strict=True):
            assert cdf(v - 3e-5 * abs(v)) < level < cdf(v + 3e-5 * abs(v))
    samples, log_probs = d.sample_and_log_prob(KEY, SAMPLE_COUNT)
    assert_close(samples, d.sample(KEY, SAMPLE_COUNT), 1e-6)
    assert ((samples >= low[None]) & (samples <= high[None])).all()
    assert_close(np.float64(samples).mean(0), statistics[:, 0], 0.07)
    assert_close(samples[:, 0], np.ones(SAMPLE_COUNT), 0)
    assert_close(-log_probs.mean(0), statistics[:, 2], 0, 0.07)


def test_gradients_of_a_truncated_normal_match_mpmath_at_any_distance():
    def evaluate(arguments, x):
        d = ji.Truncated(ji.Normal(*arguments[:2]), *arguments[2:])
        return jnp.stack([d.log_prob(x), d.cdf(x), d.mean(), ji.entropy(d), d.quantile(0.3)])

    function = jax.jit(jax.jacrev(evaluate))
    for arguments in FAR_NORMALS[[2, 4, 5, 6, 7]]:
        x = ji.Truncated(ji.Normal(*arguments[:2]), *arguments[2:]).quantile(0.3)

        def compute_expected(values, x=x):
            log_density, cdf, (mean, _, entropy) = compute_truncated_normal(*values)
            return np.array([log_density(exact(x)), cdf(exact(x)), mean, entropy])

        center, step = np.array(exact(arguments)), mp.mpf("1e-20")
        deltas = [compute_expected(center + step * row) for row in np.eye(4)]
        expected = np.transpose((deltas - compute_expected(center)) / step)
        expected = np.vstack([expected, -expected[1] / mp.exp(compute_expected(center)[0])])
        assert_close(function(arguments, x), expected, 1e-3, 1e-12)


def test_far_truncation_is_exact_for_exponential_tails_and_raises_otherwise():
    for base, low in [
        (ji.Exponential(2), 2**20),
        (ji.Laplace(-1e9, 0.5), 0),
        (ji.Logistic(-1e9, 0.5), 0),
    ]:
        d = ji.Truncated(base, low)
        assert_close([d.log_prob(low + 1), d.cdf(low + 1)], [np.log(2) - 2, -np.expm1(-2)])
        assert_close(jax.grad(d.log_prob)(float(low)), -2)
        assert_close(d.quantile(0.5), low + np.log(2) / 2, 1e-4 if low == 0 else 1e-7)
    with pytest.raises(ValueError, match="rounding error"):
        ji.Truncated(ji.Weibull(2, 1), 1000)


def test_truncation_to_a_zero_mass_interval_raises():
    def truncate(low):
        return ji.Truncated(ji.Mixture([0.5, 0.5], ji.Uniform([0, 2], [1, 3])), low, 1.75)

    with pytest.raises(ValueError, match="no probability"):
        truncate(1.25)
    assert np.isnan(jax.jit(lambda low: truncate(low).sample(KEY))(1.25))


def test_bound_between_components_is_clipped_to_the_support():
    d = ji.Truncated(ji.Mixture([0.5, 0.5], ji.Uniform([0, 2], [1, 3])), 1.5)
    assert_close(d.quantile([0, 0.5]), [2, 2.5])
    assert_close(ji.kl_divergence(d, ji.Uniform(2, 4)), np.log(2))
    assert_close(ji.ZeroInflated(ji.Uniform(2, 3), [0, 1]).quantile([[0], [1]]), [[2, 0], [3, 0]])


def test_mixture_modes_and_entropy_bounds_do_not_depend_on_the_scale():
    @jax.jit
    def evaluate(scale):
        d = ji.Mixture([0.25, 0.75], ji.Normal(jnp.array([0, 1]) * scale, scale))
        return jnp.append(jnp.stack(ji.entropy_bounds(d)) - jnp.log(scale), d.mode() / scale)

    for scale in (1e-20, 1e20):
        assert_close(evaluate(scale), evaluate(1.0))


def test_an_angle_can_be_truncated_to_an_arc_in_any_period():
    d, peer = ji.Truncated(ji.VonMises(np.pi, 2), 2, 4), stats.vonmises(2, np.pi)
    total = peer.cdf(4) - peer.cdf(2)
    assert_close(jnp.exp(d.log_prob([3, 3.5, 4.5])), [*peer.pdf([3, 3.5]) / total, 0])
    assert_close(ji.kl_divergence(d, d.base), -np.log(total))
    assert_close(d.mode(), np.pi)
    with pytest.raises(ValueError, match="one period"):
        ji.Truncated(d.base, 0, 7)


def test_only_an_affine_bijector_preserves_a_period():
    angle, peer = ji.VonMises(1, 2), stats.vonmises(2, 1)
    assert_close(ji.Transformed(angle, Exp()).log_prob(np.exp([2, 4])), [peer.logpdf(2) - 2, -inf])
    hours = ji.Transformed(angle, Affine(12, -12 / np.pi))
    mass = peer.cdf(-np.pi * 10 / 12) - peer.cdf(-np.pi * 14 / 12)
    assert_close([hours.period, hours.log_prob(ji.Interval(22, 26))], [24, np.log(mass)])
    with pytest.raises(ValueError, match="equal `support_bounds`"):
        ji.Mixture([0.5, 0.5], ji.Transformed(angle, Affine(0, [1, 2])))


def test_moments_of_mixed_angles_are_about_the_mean_direction():
    assert_close(abs(ji.Mixture([0.5, 0.5], ji.VonMises([3.1, -3.1], 50)).mean()), np.pi)
    d = ji.ZeroInflated(ji.Mixture([0.3, 0.7], ji.VonMises([1.5, -3], [1, 4])), 0.125)

    def expect(function, center):
        def integrand(x):
            return function(x - center) * (stats.vonmises([1, 4], [1.5, -3]).pdf(x) @ [0.3, 0.7])

        return (
            0.125 * function(-center)
            + 0.875 * integrate.quad(integrand, center - np.pi, center + np.pi)[0]
        )

    mean = np.arctan2(expect(np.sin, 0), expect(np.cos, 0))
    second, third, fourth = (expect(lambda a, k=k: a**k, mean) for k in (2, 3, 4))
    expected = [mean, second, third / second**1.5, fourth / second**2 - 3]
    assert_close([d.mean(), d.variance(), d.skewness(), d.kurtosis()], expected, 3e-5)
    torus = ji.Mixture([0.5, 0.5], ji.Independent(ji.VonMises([[3, 1], [-2.8, 2]], 9), 1))
    assert_close(torus.mean(), [0.1 - np.pi, 1.5])


def test_a_periodic_model_is_not_ranked_on_data_that_it_wraps():
    rng = np.random.default_rng(0)
    comparison = ji.compare([ji.Normal, ji.VonMises], rng.normal(0, 30, 400))
    assert comparison.names == ["Normal"]
    assert "period" in comparison.excluded["VonMises"]
    comparison = ji.compare([ji.Normal, ji.VonMises], rng.vonmises(0, 2, 400) % (2 * np.pi))
    assert comparison.names == ["VonMises", "Normal"]
    assert comparison["VonMises"].ks < 0.05


def test_the_kl_to_a_periodic_density_counts_one_period():
    p, q = ji.Uniform(2, [4, 40]), ji.VonMises(3, 2)
    expected = [-np.log(2) - 2 * np.sin(1) + np.log(2 * np.pi * np.i0(2)), inf]
    assert_close(ji.quadrature_kl(p, q).value, expected)
    assert_close(ji.monte_carlo_kl(p, q, key=KEY).value, expected, 0, 0.04)


def test_a_mixed_count_of_variance_zero_has_a_gradient():
    assert_close(jax.grad(lambda x: ji.ZeroInflated(ji.Poisson(x), 0.25).variance())(0.0), 0.75)


def test_atoms_at_zero_add_up():
    inner = ji.ZeroInflated(ji.Exponential(1), 0.5)
    mixed = ji.Mixture([0.5, 0.5], ji.ZeroInflated(ji.Exponential(1), [0.25, 0.75]))
    for base in (inner, mixed):
        assert_close(ji.ZeroInflated(base, 0.5).log_prob([0, 1]), [np.log(0.75), np.log(0.25) - 1])
    nested = ji.ZeroInflated(inner, 0.5)
    assert_close(ji.entropy(nested), stats.entropy([0.75, 0.25]) + 0.25)
    assert_close(ji.kl_divergence(nested, inner), stats.entropy([0.75, 0.25], [0.5, 0.5]))
    assert_close(ji.kl_divergence(ji.Dirac([0.0, 1.0]), inner), [np.log(2), inf])
    assert_close(ji.kl_divergence(ji.Bernoulli(probs=[0, 1e-9]), inner), [np.log(2), inf])
    certain = ji.ZeroInflated(ji.Exponential(1), [1, 0.5])
    assert_close(ji.kl_divergence(certain, ji.Poisson(2)), [2, inf])


SCALE_FAMILIES = {
    **{name: LEAVES[name] for name in list(LEAVES)[:6]},
    "Logistic": lambda scale, a: ji.Logistic(a * scale, scale),
    "Gamma": lambda scale, a: ji.Gamma(3 * a, 1 / scale),
    "LogNormal": lambda scale, a: ji.LogNormal(jnp.log(scale), a / 2),
    "GeneralizedPareto": lambda scale, a: ji.GeneralizedPareto(scale, a / 8),
    "GeneralizedExtremeValue": lambda scale, a: ji.GeneralizedExtremeValue(0, scale, a / 8),
}


@pytest.mark.parametrize("build", SCALE_FAMILIES.values(), ids=list(SCALE_FAMILIES))
def test_scale_invariant_results_are_accurate_when_the_variance_overflows(build):
    @jax.jit
    def evaluate(scale):
        mixture = ji.Mixture([0.25, 0.75], build(scale, jnp.array([0.5, 1.0])))
        p, q = build(scale, 1.0), ji.Normal(0.0, scale)
        inflated = ji.ZeroInflated(mixture, 0.25)
        cross_entropy = ji.cross_entropy(mixture, q) - jnp.log(scale)
        return jnp.stack([ji.kl_divergence(p, q), cross_entropy, inflated.kurtosis()])

    for scale in (1e-20, 3e-19, 1e20):
        assert_close(evaluate(scale), evaluate(1.0), 5e-5)


def test_heavy_tails_are_accurate_where_the_standard_score_overflows():
    d, expected = ji.StudentT(3, 0, 1e-6), -1e-6 * (2 * 3**0.5 / np.pi / 1e-130) ** (1 / 3)
    assert_close(d.quantile(1e-130), expected, 3e-5)
    assert_close(d.log_cdf(expected), np.log(1e-130))
    assert_close(d.log_prob(expected), np.log(3e-130 / -expected))
    assert_close(ji.GeneralizedPareto(1e-30, 4).quantile(1 - 2**-40), 1e-30 * 2.0**160 / 4, 3e-5)
