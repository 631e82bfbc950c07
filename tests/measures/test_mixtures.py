"""Sampled estimates and bounds, against quadrature."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.helpers import assert_close, f32

GRID = np.linspace(-60, 60, 240_001)
KEYS = jax.random.split(jax.random.key(0), 400)
P = {"weights": [0.3, 0.7], "loc": [-1.0, 2.0], "scale": [0.5, 1.0]}
Q = {"weights": [0.6, 0.4], "loc": [0.0, 3.0], "scale": [1.5, 1.0]}


def make_mixture(weights, loc, scale):
    return ji.Mixture(weights, ji.Normal(loc, scale))


def compute_log_density(weights, loc, scale):
    component_log_densities = stats.norm(loc, scale).logpdf(GRID[:, None])
    return special.logsumexp(component_log_densities, 1, np.divide(weights, np.sum(weights)))


def integrate_reference(p, q=None):
    """KL(p‖q), or with no q the entropy."""
    log_p = compute_log_density(**p)
    return np.trapezoid(np.exp(log_p) * (log_p - compute_log_density(**q) if q else -log_p), GRID)


@pytest.mark.parametrize("q", [Q, None], ids=["kl", "entropy"])
def test_values_errors_and_gradients(q):
    def estimate(p, key):
        if q is None:
            return tuple(ji.monte_carlo_entropy(make_mixture(**p), key=key, num_samples=256))
        return tuple(
            ji.monte_carlo_kl(make_mixture(**p), make_mixture(**q), key=key, num_samples=256)
        )

    p = {name: f32(value) for name, value in P.items()}
    run = jax.jit(jax.vmap(jax.value_and_grad(estimate, has_aux=True), (None, 0)))
    (values, errors), gradients = run(p, KEYS)
    z_scores = (np.asarray(values) - integrate_reference(P, q)) / errors
    assert abs(z_scores.mean()) < 0.2 and 0.88 < z_scores.std() < 1.12
    for name in P:
        forward, backward = (
            integrate_reference(P | {name: np.add(P[name], [h, 0])}, q) for h in (1e-5, -1e-5)
        )
        result = np.asarray(gradients[name])[:, 0]
        assert (
            abs(result.mean() - (forward - backward) / 2e-5) < 4 * result.std() / len(KEYS) ** 0.5
        )


def test_counts_use_score_gradient_and_classes_use_exact_sum():
    def estimate(rate):
        return ji.monte_carlo_kl(
            ji.Poisson(rate), ji.Poisson(2.0), key=KEYS[0], num_samples=50_000
        ).value

    assert_close(jax.value_and_grad(estimate)(5.0), [5 * np.log(2.5) - 3, np.log(2.5)], 0.03)
    assert_close(ji.monte_carlo_kl([0.5, 0.5], [0.2, 0.8], key=KEYS[0]), [np.log(1.25), 0])


def test_batches_and_supports():
    p = ji.Mixture([0.5, 0.5], ji.Uniform([0, 1], [1, 2]))
    value, error = ji.monte_carlo_kl(p, ji.Uniform(0, [4, 1.5]), key=KEYS[0])
    assert_close([value, error], [[np.log(2), np.inf], [0, 0]], atol=1e-7)


@jax.jit
def compute_bounds(p, q):
    return ji.entropy_bounds(make_mixture(**p)), ji.kl_bounds(make_mixture(**p), make_mixture(**q))


@pytest.mark.slow
def test_bounds_enclose_quadrature():
    rng = np.random.default_rng(0)
    for loc_scale in [0.1, 1, 3, 8] * 6:
        p, q = (
            {
                "weights": rng.dirichlet([1, 1, 1]),
                "loc": loc_scale * rng.normal(size=3),
                "scale": rng.uniform(0.3, 2, 3),
            }
            for _ in range(2)
        )
        for (lower, upper), expected in zip(
            compute_bounds(p, q), [integrate_reference(p), integrate_reference(p, q)], strict=True
        ):
            assert lower - 1e-5 <= expected <= upper + 1e-5


def test_bounds_are_tight_for_separated_or_identical_components():
    far = {"weights": [0.3, 0.7, 0.0], "loc": [-20.0, 20.0, 0.0], "scale": [1.0, 2.0, 1.0]}
    other = {"weights": [0.5, 0.0, 0.5], "loc": [20.0, 0.0, -20.0], "scale": [2.0, 1.0, 1.0]}
    entropy, kl = compute_bounds(*({k: f32(v) for k, v in d.items()} for d in (far, other)))
    assert_close(
        [entropy, kl], [[integrate_reference(far)] * 2, [integrate_reference(far, other)] * 2]
    )
    assert_close(ji.kl_bounds(make_mixture(**P), make_mixture(**P)), [0, 0])
    assert_close(ji.kl_bounds(ji.Normal(0, 1), ji.Normal(2, 1)), [2, 2])


@pytest.mark.slow
def test_bounds_of_batched_vectors_enclose_an_estimate():
    locs = np.random.default_rng(0).normal(size=(4, 2, 3)) * 2
    p = ji.Mixture([0.4, 0.6], ji.MultivariateNormal(locs, np.eye(3) + 0.5))
    q = ji.IsotropicNormal(np.zeros(3), 2)
    (lower, upper), (value, error) = ji.kl_bounds(p, q), ji.monte_carlo_kl(p, q, key=KEYS[0])
    assert np.all((lower < value + 4 * error) & (value - 4 * error < upper) & (upper < lower + 0.7))


def test_a_mixture_of_categoricals_given_by_logits():
    d = ji.Mixture([0.5, 0.5], ji.Categorical(logits=[[0, 1], [1, 0]]))
    assert_close(d.log_prob(1), np.log(0.5))
