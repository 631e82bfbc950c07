"""Log-densities and their derivative rules against mpmath, near the mean and far from it."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import jaxinfo as ji
from jaxinfo._core.numerics.compensated import log_cross_ratio
from jaxinfo._core.numerics.special import expand_log_ratio, log_ratio
from tests.families import log_beta
from tests.helpers import assert_all_finite, assert_close, exact, f32, floats

pytestmark = pytest.mark.rounding

SHAPES = [0.01, 1, 2.9, 3.1, 40, 1e4, 1e8]
DEVIATIONS = [-4, -0.3, 0.7, 5]
FACTORS = [1e-20, 0.3, 0.49, 0.51, 1.99, 2.01, 30]


def get_points(mean, std, high=np.inf):
    points = [mean + z * std for z in DEVIATIONS] + [mean * factor for factor in FACTORS]
    return [x for x in f32(points) if 1e-30 < x < high]


def gamma_log_density(a, rate, x):
    return a * mp.log(rate) + (a - 1) * mp.log(x) - rate * x - mp.loggamma(a)


def beta_log_density(a, b, x):
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b)


def dirichlet_log_density(a, b, c, *x):
    logs = (mp.log(coordinate / mp.fsum(x)) for coordinate in x)
    return mp.fdot([a - 1, b - 1, c - 1], logs) - log_beta(a, b, c)


def binomial_log_prob(p, n, k):
    return mp.log(mp.binomial(n, k)) + k * mp.log(p) + (n - k) * mp.log1p(-p)


def logit_log_prob(logit, n, k):
    return (
        mp.log(mp.binomial(n, k)) - k * mp.log1p(mp.exp(-logit)) - (n - k) * mp.log1p(mp.exp(logit))
    )


def gamma_kl(a, b, r, s):
    shapes = (a - b) * mp.digamma(a) - mp.loggamma(a) + mp.loggamma(b)
    return shapes + b * mp.log(r / s) + a * (s - r) / r


def get_binomial_rows(parameters, to_prob):
    for parameter, n in itertools.product(parameters, [1, 6, 1000, 1e8]):
        p = to_prob(float(f32(parameter)))
        points = np.round(get_points(n * p, max((n * p * (1 - p)) ** 0.5, 1), n))
        yield from ((parameter, n, k) for k in {0, 1, n, *points})


def get_dirichlet_rows():
    for a in itertools.product([0.2, 3, 1e7], [1, 50], [2, 1e7]):
        for x in np.random.default_rng(0).dirichlet(a, 2):
            yield *a, *x
        yield *a, 0.2, 0.35, 0.45
    for a in (0.2, 1, 2), (3, 50, 2), (1e7, 3e7, 2e7):  # points that must be normalized first
        yield *a, *(1.0009 * np.random.default_rng(0).dirichlet(a))


# For each case: the jaxinfo function, its reference, the arguments, and how many of them are
# differentiated.
CASES = {
    "Gamma": (
        lambda a, rate, x: ji.Gamma(a, rate).log_prob(x),
        gamma_log_density,
        [(a, r, x) for a in SHAPES for r in (1e-9, 7) for x in get_points(a / r, a**0.5 / r)],
        3,
    ),
    "Beta": (
        lambda a, b, x: ji.Beta(a, b).log_prob(x),
        beta_log_density,
        [
            (a, b, x)
            for a, b in itertools.product(SHAPES, SHAPES)
            for x in [*get_points(a / (a + b), (a * b / (a + b + 1)) ** 0.5 / (a + b), 1), 0.9999]
        ],
        3,
    ),
    "Dirichlet": (
        lambda *v: ji.Dirichlet(jnp.stack(v[:3], -1)).log_prob(jnp.stack(v[3:], -1)),
        dirichlet_log_density,
        list(get_dirichlet_rows()),
        6,
    ),
    "Binomial": (
        lambda p, n, k: ji.Binomial(n, probs=p).log_prob(k),
        binomial_log_prob,
        list(get_binomial_rows([1e-25, 1e-7, 0.3, 0.5, 0.9, 1 - 1e-7], lambda p: p)),
        1,
    ),
    "Binomial of logits": (
        lambda logit, n, k: ji.Binomial(n, logits=logit).log_prob(k),
        logit_log_prob,
        list(
            get_binomial_rows([-200, -83, -15, -0.4, 0, 3, 17, 90], lambda z: 1 / (1 + np.exp(-z)))
        ),
        1,
    ),
    "VonMises": (
        lambda kappa, loc, x: ji.VonMises(loc, kappa).log_prob(x),
        lambda kappa, loc, x: kappa * mp.cos(x - loc) - mp.log(2 * mp.pi * mp.besseli(0, kappa)),
        [
            (kappa, loc, loc + z / kappa**0.5 + 2 * np.pi * periods)
            for kappa in (1e-3, 2, 9, 1e6)
            for loc, z, periods in itertools.product((0.3, -3.1), (-2, 0.5), (0, 1, -1000, 1e9))
        ],
        3,
    ),
    "KL of Gammas": (
        lambda a, b, r, s: ji.kl_divergence(ji.Gamma(a, r), ji.Gamma(b, s)),
        gamma_kl,
        [(a, a * c, a, a * c * 1.5) for a in SHAPES for c in (1e-3, 0.49, 0.51, 1.0001, 1.99, 50)],
        2,
    ),
}


def differentiate(reference, row, index, order=1):
    def evaluate_at(value):
        return reference(*row[:index], value, *row[index + 1 :])

    return mp.diff(evaluate_at, row[index], order, h=(abs(row[index]) or 1) * mp.mpf("1e-15"))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_mpmath(name):
    function, reference, rows, count = CASES[name]
    rows = f32(rows)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(function, range(count))))(*rows.T)
    assert_close(values, [reference(*row) for row in exact(rows)], 3e-6, atol=1e-5)
    for index, actual in enumerate(gradients):
        expected, curvature = (
            floats([differentiate(reference, row, index, order) for row in exact(rows)])
            for order in (1, 2)
        )
        # A score crosses zero, so its error is also compared with its standard deviation.
        tolerance = 2e-5 * (np.abs(expected) + np.sqrt(np.abs(curvature))) + 1e-30
        is_accurate = np.abs(np.float64(actual) - expected) <= tolerance
        assert is_accurate.all(), (index, rows[~is_accurate])


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("Gamma", (0.7, 2, 0.4)),
        ("Gamma", (1e4, 2, 5100)),
        ("Beta", (30, 70, 0.33)),
        ("Dirichlet", (30, 50, 2, 0.5, 0.375, 0.125)),
        ("Binomial", (0.3, 50, 17)),
        ("Binomial of logits", (0, 50, 17)),
        ("VonMises", (2, 0.3, 1)),
        ("KL of Gammas", (3, 4, 2, 5)),
    ],
)
@pytest.mark.slow
def test_float64_values_and_second_derivatives_through_a_scan(name, row, float64):
    function, reference, *_ = CASES[name]

    def square(first):
        def step(total, _):
            return total + function(first, *map(np.float64, row[1:])) ** 2, None

        return jax.lax.scan(step, 0.0, length=1)[0]

    actual = jax.jit(lambda x: (square(x), jax.hessian(square)(x)))(np.float64(row[0]))
    curvature = differentiate(lambda *v: reference(*v) ** 2, exact(row), 0, 2)
    assert_close(actual, [reference(*exact(row)) ** 2, curvature], 1e-11)


def test_log_ratios_are_accurate_over_the_float32_range():
    rng = np.random.default_rng(0)
    b = f32(np.exp(rng.uniform(-86, 87, 3000)))
    log_ratios = rng.choice([-1, 1], 3000) * np.exp(rng.uniform(-16, 5, 3000))
    a = f32(np.clip(b * np.exp(log_ratios), 1.2e-38, 3.4e38))
    a, b = (x[np.abs(np.float64(a) - b) > 1.2e-38] for x in (a, b))
    pairs = list(zip(exact(a), exact(b), strict=True))
    assert_close(jax.jit(log_ratio)(a, b), [mp.log(x / y) for x, y in pairs], 3e-7)
    is_moderate = (b > 1e-20) & (b < 1e30)
    deviances = floats([x - y - y * mp.log(x / y) for x, y in pairs])
    actual = jax.jit(expand_log_ratio)(a, b, a - b).compute_deviance(a - b, b)
    assert_close(actual[is_moderate], deviances[is_moderate], 1e-6)
    expected = [mp.log(x * 3 / (y * 3)) for x, y in pairs]
    assert_close(jax.jit(log_cross_ratio)(a, f32(3), f32(3), b), expected, 4e-7)


def test_log_ratio_has_the_limits_of_a_logarithm():
    a, b = f32([[0, 1, np.inf, 1, 0, -1, np.nan, 1], [1, 0, 1, np.inf, 0, 1, 1, np.nan]])
    np.testing.assert_array_equal(
        log_ratio(a, b), [-np.inf, np.inf, np.inf, -np.inf] + [np.nan] * 4
    )


def test_dirichlet_faces_and_points_off_the_simplex():
    a = f32([[0.5, 2, 9], [0.5, 2, 9], [1, 2, 9], [1, 1, 1], *[[1, 2, 9]] * 4])
    faces = [[0, 0.5, 0.5], [0, 0, 1]]
    x = f32([*faces, *faces, [-0.25, 0.75, 0.5], [0.5] * 3, [np.inf, 0, 0], [np.nan, 0.5, 0.5]])
    expected = [np.inf, -np.inf, np.log(990 / 512), np.log(2), -np.inf, -np.inf, -np.inf, np.nan]
    np.testing.assert_allclose(ji.Dirichlet(a).log_prob(x), expected, 1e-5)
    assert_all_finite(
        jax.grad(lambda *v: ji.Dirichlet(v[0]).log_prob(v[1]).sum(), (0, 1))(a[:7], x[:7])
    )


def test_binomial_gradients_at_certain_outcomes():
    def log_prob(name, value, k):
        return ji.Binomial(4, **{name: value}).log_prob(k).sum()

    k = f32([0, 4, 2, 2])
    assert_close(jax.grad(log_prob, 1)("probs", f32([0, 1, 0, 1]), k), [-4, 4, 0, 0])
    logits = f32([-np.inf, np.inf, -np.inf, np.inf])
    assert_close(ji.Binomial(4, logits=logits).log_prob(k), [0, 0, -np.inf, -np.inf])
    assert_close(jax.grad(log_prob, 1)("logits", logits, k), [0, 0, 2, -2])


def test_large_batch_of_gamma_divergences_matches_mpmath():
    function, reference, rows, _ = CASES["KL of Gammas"]
    expected = [reference(*row) for row in exact(f32(rows))]
    assert_close(function(*np.tile(f32(rows).T, 100))[: len(rows)], expected, 3e-6)


def test_kl_gradient_in_shared_scale():
    def compute_kl(scale):
        p, q = ji.IsotropicNormal(np.arange(3.0), scale), ji.IsotropicNormal(np.zeros(3), 1.0)
        return ji.kl_divergence(p, q)

    assert_close(jax.grad(compute_kl)(2.0), 3 * (2 - 1 / 2))


def test_traced_kl_is_nan_for_invalid_scale():
    def compute_kl(scale):
        p = ji.DiagonalNormal(jnp.zeros(2), scale)
        return ji.kl_divergence(p, ji.DiagonalNormal(jnp.zeros(2), 1.0))

    values, gradients = jax.vmap(jax.value_and_grad(compute_kl))(f32([[1, 1], [1, -1]]))
    np.testing.assert_array_equal(values, [0, np.nan])
    np.testing.assert_array_equal(gradients, [[0, 0], [0, np.nan]])
