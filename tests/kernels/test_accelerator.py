"""An accelerator's branches and block sizes, run on whatever device there is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

import jaxinfo as ji
from jaxinfo._kernels import neighbors
from tests.helpers import assert_close, assert_close_in_norm, f32
from tests.kernels.test_neighbors import check_searches

pytestmark = [pytest.mark.usefixtures("accelerator"), pytest.mark.rounding]

RNG = np.random.default_rng(0)


def test_linear_layer_loss_matches_reference():
    hidden, kernel = f32(RNG.normal(size=(2051, 2))), f32(RNG.normal(size=(2, 8200)))
    labels, log_probs = (
        RNG.integers(8200, size=2051),
        special.log_softmax(np.float64(hidden) @ kernel, 1),
    )

    def loss(kernel):
        return ji.blockwise_sum(ji.surprisal, ji.LinearCategorical(hidden, kernel), labels)

    with jax.default_matmul_precision("highest"):
        value, gradient = jax.jit(jax.value_and_grad(loss))(kernel)
    errors = np.exp(log_probs)
    errors[np.arange(2051), labels] -= 1
    assert_close(value, -log_probs[np.arange(2051), labels].sum())
    assert_close_in_norm(gradient, hidden.T @ errors)


def test_mixture_log_prob_matches_reference():
    loc, x = f32(RNG.normal(size=(64, 4))), f32(RNG.normal(size=(70_001, 4)))
    mixture = ji.Mixture(np.full(64, 1 / 64), ji.DiagonalNormal(loc, 1.0))
    log_probs = -cdist(x, loc, "sqeuclidean") / 2 - 2 * np.log(2 * np.pi) - np.log(64)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: mixture.log_prob(x).mean()))(x)
    assert_close(value, special.logsumexp(log_probs, 1).mean())
    assert_close_in_norm(gradient, (special.softmax(log_probs, 1) @ loc - x) / len(x))


@pytest.mark.parametrize("max_dense_pairs", [1 << 35, 0], ids=["all pairs", "batched boxes"])
def test_neighbor_searches_match_all_pairs(max_dense_pairs, monkeypatch):
    monkeypatch.setattr(neighbors, "_MAX_DENSE_PAIRS", max_dense_pairs)
    check_searches(2, 4200, 60)


def test_sample_entropy_matches_all_pairs():
    def compute_reference(x):
        windows = np.lib.stride_tricks.sliding_window_view(x, 3)
        short, long = (
            (cdist(w, w, "chebyshev") <= 1).sum() - len(w) for w in (windows[:, :2], windows)
        )
        return np.log(short / long)

    series = RNG.integers(6, size=(3, 1200))
    assert_close(
        ji.estimate.sample_entropy(series, tolerance=1), [compute_reference(x) for x in series]
    )


def test_gamma_cdf_matches_scipy():
    x = f32([0.01, 2, 30])
    assert_close(ji.Gamma(3.0, 1.0).cdf(x), stats.gamma(3).cdf(x))


def test_kl_saliency_matches_closed_form():
    x, coefficients = f32([1, -2, 3]), f32([0.5, 1, 2])
    result = ji.explain.kl_saliency(
        lambda x: ji.Bernoulli(logits=(coefficients * x).sum()), x, baseline=0 * x, target=1
    )
    gain = special.log_expit(coefficients @ x) - np.log(0.5)
    assert_close(result.attribution, gain * coefficients * x / (coefficients @ x), 1e-4)


def test_callback_model_is_not_batched():
    def model(x):
        shape = jax.ShapeDtypeStruct((), jnp.float32)
        return ji.Bernoulli(probs=jax.pure_callback(np.mean, shape, x))

    area = ji.explain.deletion_auc(model, np.ones(4), np.arange(4), baseline=np.zeros(4), target=1)
    assert_close(area, 0.5)


def test_standard_errors_match_closed_form():
    x = f32(RNG.normal(size=50))
    errors = ji.standard_errors(ji.fit(ji.Normal, x), x, method="fisher")
    assert_close([errors.loc, errors.scale], x.std() / np.sqrt([50, 100]), 1e-4)
