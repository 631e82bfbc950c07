"""Float32 against mpmath, for parameters from 1e-2 to 1e8 and pairs as close as 1e-5."""

import itertools

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.families import dirichlet_entropy, dirichlet_kl, log_beta
from tests.helpers import assert_close, exact, f32

pytestmark = pytest.mark.rounding

SIZES = [0.01, 0.3, 1, 2.7, 11, 317, 1.3e4, 1e6, 1e8]
PAIRS = list(itertools.product(SIZES, SIZES))
RELATIVE_STEPS = [1e-5, -1e-3, 0.2, -0.6, 30]
PROBS = [1e-8, 1e-3, 0.3, 0.5, 0.999]
COUNTS = [1, 7, 300, 1e4, 1e6, 1e8]


def assert_matches_reference(actual, reference, rows, crosses_zero=False):
    rows = f32(list(rows))
    expected = [reference(*exact(row)) for row in rows]
    assert_close(jax.jit(actual)(*rows.T), expected, 1e-4, atol=1e-4 if crosses_zero else 1e-37)


def make_points_around(mean, stddev, low=0, high=np.inf):
    return [x for x in f32([mean + z * stddev for z in (-3, -0.5, 0, 1, 6)]) if low < x < high]


def make_perturbed_pairs(parameters):
    """Each parameter changed alone, and all together."""
    directions = [*np.eye(len(parameters[0])), np.ones(len(parameters[0]))]
    return [
        (*p, *(p * (1 + c * m)))
        for p in np.array(parameters)
        for c in RELATIVE_STEPS
        for m in directions
    ]


def gamma_log_density(a, rate, x):
    return a * mp.log(rate * x) - rate * x - mp.loggamma(a) - mp.log(x)


GAMMA_POINTS = [(a, b, x) for a, b in PAIRS for x in make_points_around(a / b, a**0.5 / b)]
BETA_POINTS = [
    (a, b, x)
    for a, b in PAIRS
    for x in make_points_around(a / (a + b), stats.beta(a, b).std(), high=1)
]


def test_gamma():
    assert_matches_reference(
        lambda a, b, x: ji.Gamma(a, b).log_prob(x), gamma_log_density, GAMMA_POINTS, True
    )
    assert_matches_reference(
        lambda a, b: ji.entropy(ji.Gamma(a, b)),
        lambda a, b: a - mp.log(b) + mp.loggamma(a) + (1 - a) * mp.digamma(a),
        PAIRS,
        True,
    )
    assert_matches_reference(
        lambda a, r, b, s: ji.kl_divergence(ji.Gamma(a, r), ji.Gamma(b, s)),
        lambda a, r, b, s: (
            (a - b) * mp.digamma(a)
            - mp.loggamma(a)
            + mp.loggamma(b)
            + b * mp.log(r / s)
            + a * (s - r) / r
        ),
        make_perturbed_pairs(PAIRS),
    )


def test_gamma_gradients():
    def compute_gradient(function):
        return jax.vmap(jax.grad(function))

    assert_matches_reference(
        compute_gradient(lambda a: ji.entropy(ji.Gamma(a, 1))),
        lambda a: 1 + (1 - a) * mp.psi(1, a),
        np.c_[SIZES],
    )
    assert_matches_reference(
        compute_gradient(lambda b, a: ji.kl_divergence(ji.Gamma(a, a), ji.Gamma(b, a))),
        lambda b, a: mp.digamma(b) - mp.digamma(a),
        [(a * (1 + c), a) for a in SIZES for c in RELATIVE_STEPS],
    )


@pytest.mark.slow
def test_beta_and_dirichlet():
    assert_matches_reference(
        lambda a, b, x: ji.Beta(a, b).log_prob(x),
        lambda a, b, x: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
        BETA_POINTS,
        True,
    )
    assert_matches_reference(lambda a, b: ji.entropy(ji.Beta(a, b)), dirichlet_entropy, PAIRS, True)
    assert_matches_reference(
        lambda a, b, c, d: ji.kl_divergence(ji.Beta(a, b), ji.Beta(c, d)),
        lambda *v: dirichlet_kl(v[:2], v[2:]),
        make_perturbed_pairs(PAIRS),
    )
    triples = list(itertools.product(SIZES[::2], repeat=3))

    def dirichlet(*a):
        return ji.Dirichlet(jax.numpy.stack(a, -1))

    assert_matches_reference(lambda *a: ji.entropy(dirichlet(*a)), dirichlet_entropy, triples, True)
    assert_matches_reference(
        lambda *v: ji.kl_divergence(dirichlet(*v[:3]), dirichlet(*v[3:])),
        lambda *v: dirichlet_kl(v[:3], v[3:]),
        make_perturbed_pairs(triples),
    )


def test_student_t():
    def log_density(df, x):
        return -log_beta(df / 2, 0.5) - mp.log(df) / 2 - (df + 1) / 2 * mp.log1p(x * x / df)

    def entropy(df):
        return (df + 1) / 2 * (mp.digamma((df + 1) / 2) - mp.digamma(df / 2)) - log_density(df, 0)

    points = list(itertools.product(SIZES, [-1e25, -30, -1, 0, 1e-5, 3]))
    assert_matches_reference(
        lambda df, x: ji.StudentT(df, 0, 1).log_prob(x),
        log_density,
        points[:-6] + points[-5:],
        True,
    )
    assert_matches_reference(lambda df: ji.entropy(ji.StudentT(df, 0, 1)), entropy, np.c_[SIZES])


def poisson_log_prob(rate, k):
    return k * mp.log(rate) - rate - mp.loggamma(k + 1)


def binomial_log_prob(n, p, k):
    return mp.log(mp.binomial(n, k)) + k * mp.log(p) + (n - k) * mp.log1p(-p)


def make_counts_around(mean, variance, max_count=np.inf):
    return sorted({0.0, *np.round(make_points_around(mean, max(variance**0.5, 1), high=max_count))})


POISSON_POINTS = [(rate, k) for rate in SIZES for k in make_counts_around(rate, rate)]
BINOMIAL_POINTS = [
    (n, p, k) for n in COUNTS for p in PROBS for k in make_counts_around(n * p, n * p * (1 - p), n)
]


def sum_entropy(log_prob, mean, stddev, max_count=np.inf):
    step = max(1, int(stddev / 8))  # a smooth unimodal sum is insensitive to the step
    points = range(
        max(0, int(mean - 12 * stddev) - 30), int(min(max_count, mean + 12 * stddev + 30)) + 1, step
    )
    return -step * mp.fsum(mp.exp(log) * log for log in map(log_prob, points))


def test_poisson():
    assert_matches_reference(
        lambda rate, k: ji.Poisson(rate).log_prob(k), poisson_log_prob, POISSON_POINTS
    )
    assert_matches_reference(
        lambda rate: ji.entropy(ji.Poisson(rate)),
        lambda rate: sum_entropy(lambda k: poisson_log_prob(rate, k), rate, rate**0.5),
        np.c_[[*SIZES, 35, 37, 199, 201]],
    )
    assert_matches_reference(
        lambda a, b: ji.kl_divergence(ji.Poisson(a), ji.Poisson(b)),
        lambda a, b: a * mp.log(a / b) - a + b,
        make_perturbed_pairs(np.c_[SIZES]),
    )


def binomial_entropy(n, p):
    return sum_entropy(lambda k: binomial_log_prob(n, p, k), n * p, (n * p * (1 - p)) ** 0.5, n)


def test_binomial_and_multinomial():
    def pair(p):
        return jax.numpy.stack([1 - p, p], -1)

    assert_matches_reference(
        lambda n, p, k: ji.Binomial(n, probs=p).log_prob(k), binomial_log_prob, BINOMIAL_POINTS
    )
    assert_matches_reference(
        lambda n, z, k: ji.Binomial(n, logits=z).log_prob(k),
        lambda n, z, k: binomial_log_prob(n, 1 / (1 + mp.exp(-z)), k),
        [(n, special.logit(p), k) for n, p, k in BINOMIAL_POINTS],
    )
    grid = list(itertools.product(COUNTS, PROBS))
    assert_matches_reference(
        lambda n, p: ji.entropy(ji.Binomial(n, probs=p)), binomial_entropy, grid
    )
    assert_matches_reference(
        lambda n, p: ji.entropy(ji.Multinomial(n, probs=pair(p))), binomial_entropy, grid, True
    )
    assert_matches_reference(
        lambda p, q: ji.kl_divergence(ji.Binomial(1e6, probs=p), ji.Binomial(1e6, probs=q)),
        lambda p, q: 1e6 * (p * mp.log(p / q) + (1 - p) * mp.log((1 - p) / (1 - q))),
        [row for row in make_perturbed_pairs(np.c_[PROBS]) if row[1] < 1],
    )


def test_other_close_pairs():
    assert_matches_reference(
        lambda m, s, n, t: ji.kl_divergence(ji.Laplace(m, s), ji.Laplace(n, t)),
        lambda m, s, n, t: mp.log(t / s) - 1 + (s * mp.exp(-abs(m - n) / s) + abs(m - n)) / t,
        make_perturbed_pairs(PAIRS),
    )
    assert_matches_reference(
        lambda a, b: ji.kl_divergence(ji.Exponential(a), ji.Exponential(b)),
        lambda a, b: mp.log(a / b) + b / a - 1,
        make_perturbed_pairs(np.c_[SIZES]),
    )
    assert_matches_reference(
        lambda a, b: ji.kl_divergence(ji.Uniform(-1, a), ji.Uniform(-1, b)),
        lambda a, b: mp.log((b + 1) / (a + 1)) if b >= a else mp.inf,
        make_perturbed_pairs(np.c_[SIZES]),
    )
    assert_matches_reference(
        lambda m, s, x: ji.LogNormal(m, s).log_prob(x),
        lambda m, s, x: mp.log(mp.npdf(mp.log(x), m, s) / x),
        [
            (m, s, np.exp(m + z * s))
            for m in (-30, 0.01, 18)
            for s in (1e-4, 0.01, 9)
            for z in (-2, 1)
        ],
        True,
    )


@pytest.mark.parametrize(
    ("model", "peer", "rows"),
    [
        (ji.Gamma, lambda a, b: stats.gamma(a, scale=1 / b), GAMMA_POINTS),
        (ji.Beta, stats.beta, BETA_POINTS),
        (ji.Poisson, stats.poisson, POISSON_POINTS),
        (
            lambda n, p: ji.Binomial(n, probs=p),
            stats.binom,
            [r for r in BINOMIAL_POINTS if r[0] < 2**24],
        ),
        (
            lambda df: ji.StudentT(df, 0, 1),
            stats.t,
            list(itertools.product(SIZES, [-1e20, -7, -1, -1e-3, 0, 2])),
        ),
    ],
    ids=["Gamma", "Beta", "Poisson", "Binomial", "StudentT"],
)
@pytest.mark.slow
def test_cdfs(model, peer, rows):
    *parameters, x = f32(rows).T
    expected = peer(*np.float64(parameters)).cdf(np.float64(x))
    assert_close(model(*parameters).cdf(x), expected, 1e-4, atol=1e-36)


@pytest.mark.parametrize(
    ("model", "peer"),
    [
        (ji.Poisson([0.01, 40, 1e8]), stats.poisson([0.01, 40, 1e8])),
        (
            ji.Binomial([1e8, 1e7, 5], probs=[1e-6, 0.7, 0.99]),
            stats.binom([10**8, 10**7, 5], [1e-6, 0.7, 0.99]),
        ),
        (ji.Gamma([0.3, 1001, 1e8], 1), stats.gamma([0.3, 1001, 1e8])),
        (ji.Beta([0.5, 1e8, 2], [2, 3e8, 1e7]), stats.beta([0.5, 1e8, 2], [2, 3e8, 1e7])),
    ],
    ids=["Poisson", "Binomial", "Gamma", "Beta"],
)
@pytest.mark.slow
def test_samples_at_extreme_parameters(model, peer):
    samples = np.float64(model.sample(jax.random.key(0), 50_000))
    reference = np.float64(f32(peer.rvs((50_000, 3), random_state=0)))
    assert stats.ks_2samp(samples, reference, method="asymp").pvalue.min() > 1e-3


@pytest.mark.slow
def test_sample_frequencies_match_probabilities():
    k, count = np.arange(19)[:, None], 100_000
    rates, trials, probabilities = [0.1, 0.2, 1, 5], [1, 2, 7, 18], [0.5, 1 / 3, 0.9, 0.5]
    table = np.random.default_rng(0).random((19, 4)) * (k > [-1, 3, 17, -1]) * (k != 9)
    table /= table.sum(0)
    for d, probs in [
        (ji.Poisson(rates), stats.poisson(rates).pmf(k)),
        (ji.Binomial(trials, probs=probabilities), stats.binom(trials, probabilities).pmf(k)),
        (ji.Categorical(probs=table.T), table),
    ]:
        observed = (np.asarray(d.sample(jax.random.key(0), count))[:, None] == k).sum(0)
        low, high = stats.binom(count, probs).interval(1 - 1e-6)
        assert ((observed >= low) & (observed <= high)).all()


@pytest.mark.slow
def test_a_small_renyi_order_of_a_large_shape():
    a, alpha = exact(f32([1e8, 1e-6]))
    power = 1 + alpha * (a - 1)
    log_integral = mp.loggamma(power) - power * mp.log(alpha) - alpha * mp.loggamma(a)
    assert_close(ji.renyi_entropy(ji.Gamma(1e8, 1), 1e-6), log_integral / (1 - alpha))


def test_known_values():
    assert_close([ji.entropy(ji.Gamma(1e6, 1)), ji.entropy(ji.Poisson(1e6))], [8.32669] * 2)
    assert_close(ji.entropy(ji.Beta(1e6, 3e6)), -7.01895)
    assert_close(ji.Poisson(1e6).log_prob(1_000_700), -8.07199)
    assert_close(ji.kl_divergence(ji.Beta(1e6, 3e6), ji.Beta(1.001e6, 3e6)), 0.374844)
    assert_close(ji.StudentT(1e8, 0, 1).log_prob(1), -1.41894)
    assert ji.Gamma(1, 1).log_prob([0, -1]).tolist() == [0, -np.inf]


@pytest.mark.slow
def test_boundaries_of_support_and_parameters():
    inf = np.inf
    assert_close(ji.Gamma([0.5, 1, 9], 2).log_prob(0), [inf, np.log(2), -inf])
    assert_close(
        ji.Beta([0.5, 1, 1, 9], [2, 3, 1e4, 2]).log_prob(0), [inf, np.log(3), np.log(1e4), -inf]
    )
    assert_close(ji.Poisson(0).log_prob([0, 1]), [0, -inf])
    assert_close(ji.kl_divergence(ji.Poisson([0, 2]), ji.Poisson([2, 0])), [2, inf])
    certain = ji.Binomial([4, 4, 0], probs=[0, 1, 0.5])
    assert_close(certain.log_prob([0, 4, 0]), [0, 0, 0])
    assert_close(certain.cdf(2), [1, 0, 1])
    assert_close(ji.entropy(certain), [0, 0, 0])
    assert_close(certain.sample(jax.random.key(0)), [0, 4, 0])
    assert_close(ji.entropy(ji.Bernoulli(logits=[-inf, inf])), [0, 0])
    assert_close(jax.grad(lambda p: ji.Bernoulli(probs=p).log_prob(0))(0.0), -1)
    masked = ji.Multinomial(3, logits=[0, -inf, 0, -inf])
    assert_close(ji.entropy(masked), stats.binom(3, 0.5).entropy())
    assert (masked.sample(jax.random.key(0), 50) @ f32([1, 9, 1, 9]) == 3).all()


@pytest.mark.slow
def test_count_log_prob_does_not_depend_on_input_size():
    counts = np.arange(5000) % 20
    assert_close(ji.Poisson(2.5).log_prob(counts), stats.poisson.logpmf(counts, 2.5))
