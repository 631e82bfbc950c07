"""Jensen–Shannon, Hellinger, total variation, Rényi and Tsallis."""

from functools import partial

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate

import jaxinfo as ji
from tests.families import BY_NAME, COV, LOC, OTHER_COV, OTHER_LOC, make_peer, peer_log_prob
from tests.helpers import (
    assert_all_finite,
    assert_close,
    exact,
    f32,
    floats,
    softmax,
)

pytestmark = pytest.mark.rounding

INF = np.inf
ORDERS = [0, 1e-3, 0.5, 1 - 1e-6, 1, 1 + 1e-4, 2, 50, INF]


def compute_reference_kl(p, q):
    return mp.fsum(a * mp.log(a / b) if b else mp.inf for a, b in zip(p, q, strict=True) if a)


def compute_reference_distances(p, q):
    pairs = list(zip(p, q, strict=True))
    middle = [(a + b) / 2 for a, b in pairs]
    return [
        (compute_reference_kl(p, middle) + compute_reference_kl(q, middle)) / 2,
        mp.sqrt(mp.fsum((mp.sqrt(a) - mp.sqrt(b)) ** 2 for a, b in pairs) / 2),
        mp.fsum(abs(a - b) for a, b in pairs) / 2,
    ]


def compute_reference_renyi(p, q, alpha):
    pairs = [(a, b) for a, b in zip(p, q, strict=True) if a]
    if alpha >= 1 and not all(b for _, b in pairs):
        return mp.inf
    if alpha in (1, INF):
        return compute_reference_kl(p, q) if alpha == 1 else max(mp.log(a / b) for a, b in pairs)
    return mp.log(mp.fsum(a**alpha * b ** (1 - alpha) for a, b in pairs if b)) / (alpha - 1)


def compute_distances(a, b):
    p, q = ji.Categorical(logits=a), ji.Categorical(logits=b)
    return jax.numpy.stack(
        [ji.js_divergence(p, q), ji.hellinger_distance(p, q), ji.total_variation(p, q)]
    )


@jax.jit
def compute_order_measures(a, b, alpha):
    def evaluate(a, b, alpha):
        p, q = ji.Categorical(logits=a), ji.Categorical(logits=b)
        return jax.numpy.stack(
            [
                ji.renyi_divergence(p, q, alpha),
                ji.renyi_entropy(p, alpha),
                ji.tsallis_entropy(p, alpha),
            ]
        )

    return evaluate(a, b, alpha), jax.jacrev(evaluate, (0, 1, 2))(a, b, alpha)


def generate_logit_pairs():
    rng = np.random.default_rng(0)
    for shape in ([0] * 6, [15, 0, 0, 0, 0, 0], [0, -INF, 0, -200, 0, 0]):
        for distance in [1e-5, 1e-2, 1, 30]:
            a = rng.normal(size=6) + shape
            yield f32(a), f32(a + 3 + distance * rng.normal(size=6))
    yield f32([0, -INF, 1, 2, 0, 0]), f32([0, 1, 1, 2, 0, 0])
    yield f32([0, -25, 1, 2, 0, 0]), f32([1e-5, -INF, 1, 2, 0, 0])
    yield f32([0, 1, 1, 2, 0, 0]), f32([0, 1, 1, -INF, 0, 0])


def test_distances_and_their_gradients():
    evaluate = jax.jit(
        lambda a, b: (compute_distances(a, b), jax.jacrev(compute_distances, (0, 1))(a, b))
    )
    for a, b in generate_logit_pairs():
        p, q = softmax(a), softmax(b)
        values, gradients = evaluate(a, b)
        assert_close(values, compute_reference_distances(p, q), 1e-4)
        assert_all_finite(gradients)
        scores = [mp.log(2 * y / (x + y)) / 2 if y else 0 for x, y in zip(p, q, strict=True)]
        expected = [y * (s - mp.fdot(q, scores)) for y, s in zip(q, scores, strict=True)]
        # Where the gradient vanishes but the value does not, the value's rounding is the limit.
        tolerance = max(
            1e-4 * np.abs(floats(expected)).max(), np.spacing(np.float32(values[0])) * 2
        )
        assert_close(gradients[1][0], expected, 0, tolerance)


@pytest.mark.parametrize("alpha", f32(ORDERS))
def test_renyi_and_tsallis(alpha):
    for a, b in generate_logit_pairs():
        p, q, order = softmax(a), softmax(b), exact(alpha)
        entropy = -compute_reference_renyi(p, [1] * 6, order)
        tsallis = {1: entropy, INF: 0}.get(alpha)
        if tsallis is None:
            tsallis = (1 - mp.fsum(x**order for x in p if x)) / (order - 1)
        values, gradients = compute_order_measures(a, b, alpha)
        assert_close(
            values, [compute_reference_renyi(p, q, order), entropy, tsallis], 1e-4, atol=1e-37
        )
        assert_all_finite(gradients)


@pytest.mark.parametrize("alpha", f32(ORDERS))
def test_renyi_gradients(alpha):
    def differentiate(function, z):
        def evaluate_perturbed(k, step):
            unnormalized_probs = [x * mp.exp(step * (j == k)) for j, x in enumerate(softmax(z))]
            return function([x / mp.fsum(unnormalized_probs) for x in unnormalized_probs])

        step = mp.mpf(10) ** -20
        return floats(
            [
                (evaluate_perturbed(k, step) - evaluate_perturbed(k, -step)) / (2 * step)
                for k in range(len(z))
            ]
        )

    for a, b in generate_logit_pairs():
        p, q, order = softmax(a), softmax(b), exact(alpha)
        values, (p_gradients, q_gradients, _) = compute_order_measures(a, b, alpha)
        result = [
            (
                p_gradients[1],
                values[1],
                -differentiate(partial(compute_reference_renyi, q=[1] * 6, alpha=order), a),
            )
        ]
        is_kinked = alpha == INF and (a == b).any()  # several classes share the largest ratio
        if compute_reference_renyi(p, q, order) < INF and not is_kinked:
            result.append(
                (
                    p_gradients[0],
                    values[0],
                    differentiate(partial(compute_reference_renyi, q=q, alpha=order), a),
                )
            )
            result.append(
                (
                    q_gradients[0],
                    values[0],
                    differentiate(partial(compute_reference_renyi, p, alpha=order), b),
                )
            )
        for actual, value, expected in result:
            tolerance = max(1e-4 * np.abs(expected).max(), 2 * np.spacing(np.float32(value)), 1e-37)
            assert_close(actual, expected, 0, tolerance)


def test_renyi_gradients_at_a_probability_of_zero():
    p, q = f32([0.5, 0, 0.5]), f32([0.2, 0.3, 0.5])
    assert_close(jax.grad(ji.renyi_entropy)(p, 2), [0, 2, 0], atol=1e-6)
    overlap = (p * p / q).sum()
    assert_close(jax.grad(ji.renyi_divergence)(p, q, 2), 2 * p / q / overlap - 2)


def test_alpha_derivative_is_continuous_at_one():
    a, b = f32([0, 1, 2, 0, 1, -1]), f32([1, 0, 0, 2, 1, 0])
    p, q = floats(softmax(a)), floats(softmax(b))
    half_variances = [np.cov(x, aweights=p, bias=True) / 2 for x in (np.log(p / q), np.log(p))]
    for alpha in f32([1 - 1e-6, 1, 1 + 1e-6]):
        assert_close(
            compute_order_measures(a, b, alpha)[1][2][:2],
            [half_variances[0], -half_variances[1]],
            1e-4,
        )


@pytest.mark.slow
def test_known_and_extreme_distances():
    p = f32([0.1, 0.3, 0.6])
    assert_close(ji.js_divergence(p, p + f32(1e-5) * f32([1, -3, 2])) ** 0.5, 2.416e-5, 1e-3)
    assert_close(compute_distances(f32([0, -INF]), f32([-INF, 0])), [np.log(2), 1, 1])
    assert_close(compute_distances(f32([-INF, -INF]), f32([1, 0])), [0, 0, 0])
    assert_close(jax.jacrev(compute_distances)(p, p)[:2], np.zeros((2, 3)))
    assert np.isnan(compute_distances(f32([np.nan, 0]), f32([1, 0]))).all()
    assert ji.renyi_divergence([1, 0], [0, 1], 0.5) == INF
    assert_close(ji.total_variation(ji.Empirical([1, 1, 2, 3]), ji.Empirical([3, 1])), 0.25)
    assert_close(ji.jeffreys_divergence([0.2, 0.8], [0.5, 0.5]), 0.3 * np.log(4))
    assert_close(ji.perplexity([0.5, 0.25, 0.25]), 2**1.5)


@pytest.mark.parametrize(
    "name", ["Normal", "LogNormal", "Exponential", "Gamma", "Beta", "Poisson", "Binomial"]
)
def test_renyi_divergence_within_a_family(name):
    family = BY_NAME[name]
    p, q = family.make(family.p), family.make(family.q)
    first, second = make_peer(family, family.p), make_peer(family, family.q)
    low, high = first.support()
    grid = (
        np.arange(min(high, 200) + 1)
        if hasattr(first, "pmf")
        else np.linspace(max(low, -60) + 1e-9, min(high, 60) - 1e-9, 400_001)
    )
    log_p, log_q = peer_log_prob(first, grid), peer_log_prob(second, grid)

    def total(logs, factor=1):
        terms = np.exp(logs) * factor
        return terms.sum() if hasattr(first, "pmf") else integrate.simpson(terms, x=grid)

    for alpha in [0.25, 0.5, 1.5]:
        overlap = total(alpha * log_p + (1 - alpha) * log_q)
        assert_close(ji.renyi_divergence(p, q, alpha), np.log(overlap) / (alpha - 1), 1e-4)
    assert_close(ji.hellinger_distance(p, q), np.sqrt(1 - total(log_p / 2 + log_q / 2)), 1e-4)
    assert_close(ji.renyi_divergence(p, q, INF), np.max(log_p - log_q), 1e-4)
    assert_close(ji.renyi_divergence(p, q, 0), 0, atol=1e-7)
    for alpha in [1 - 1e-6, 1, 1 + 1e-6]:
        assert_close(ji.renyi_divergence(p, q, alpha), total(log_p, log_p - log_q), 1e-4)


@pytest.mark.parametrize(
    "name", ["Normal", "LogNormal", "Exponential", "Gamma", "Beta", "Laplace", "Uniform"]
)
def test_renyi_entropy_of_densities(name):
    family = BY_NAME[name]
    p, peer = family.make(family.p), make_peer(family, family.p)
    low, high = peer.support()
    for alpha in [0.5, 3]:
        mass = sum(
            integrate.quad(lambda x, a=alpha: peer.pdf(x) ** a, *bounds)[0]
            for bounds in [(low, peer.median()), (peer.median(), high)]
        )
        assert_close(ji.renyi_entropy(p, alpha), np.log(mass) / (1 - alpha), 1e-4)
    assert_close(ji.renyi_entropy(p, 1), peer.entropy(), atol=1e-6)
    assert_close(ji.renyi_entropy(p, 0), np.log(high - low), atol=1e-6)
    assert_close(ji.renyi_entropy(p, INF), -peer.logpdf(np.float64(p.mode())), atol=1e-6)


@pytest.mark.parametrize("distance", [1e-4, 1])
@pytest.mark.parametrize("alpha", [0.3, 0.999, 1.2])
def test_renyi_between_full_gaussians(distance, alpha):
    a, b = f32(COV), f32(np.add(COV, distance * np.array(OTHER_COV)))
    shifted = f32(np.add(LOC, distance * np.array(OTHER_LOC)))
    p, q, order = mp.matrix(exact(a)), mp.matrix(exact(b)), exact(f32(alpha))
    offset, interpolated_cov = (
        mp.matrix(exact(shifted)) - mp.matrix(LOC),
        order * q + (1 - order) * p,
    )
    log_det_ratio = mp.log(mp.det(interpolated_cov) / mp.det(p) ** (1 - order) / mp.det(q) ** order)
    expected = order * (offset.T * interpolated_cov**-1 * offset)[0] / 2 - log_det_ratio / (
        2 * (order - 1)
    )
    first, second = ji.MultivariateNormal(LOC, a), ji.MultivariateNormal(shifted, b)
    assert_close(ji.renyi_divergence(first, second, alpha), expected, 1e-4)
    max_log_ratio = ((offset.T * (q - p) ** -1 * offset)[0] + mp.log(mp.det(q) / mp.det(p))) / 2
    assert_close(ji.renyi_divergence(first, second, INF), max_log_ratio, 1e-4, atol=1e-6)
    assert ji.renyi_divergence(second, first, 1e6) == INF
