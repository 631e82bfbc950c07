"""Probabilities and top-k values that were rounded to half precision, and then cast back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.helpers import assert_close, f32

LOGITS = f32(3 * np.random.default_rng(0).normal(size=(2, 64, 50)))
STUDENT = ji.Categorical(logits=LOGITS[1])
LOG_Q = special.log_softmax(np.float64(LOGITS[1]), -1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounded_probabilities_are_normalized(dtype):
    def compute_loss(logits):
        probs = jax.nn.softmax(logits.astype(dtype)).astype(jnp.float32)
        return ji.cross_entropy(probs, STUDENT), probs

    for loss, probs in (compute_loss(LOGITS[0]), jax.jit(compute_loss)(LOGITS[0])):
        assert_close(loss, np.average(-LOG_Q, -1, np.float64(probs)))
    concentration, point = np.full(50, 0.9), np.float64(probs[0] + 1e-6)
    expected = stats.dirichlet(concentration).logpdf(point / point.sum())
    assert_close(ji.Dirichlet(concentration).log_prob(point), expected, 1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_upcast_top_k_matches_half_precision_top_k(dtype):
    log_probs, indices = jax.lax.top_k(jax.nn.log_softmax(jnp.asarray(4 * LOGITS[0], dtype)), 8)
    p = np.exp(np.float64(log_probs))
    q = np.exp(np.take_along_axis(LOG_Q, np.asarray(indices), -1))
    p, q = (np.c_[x, np.maximum(1 - x.sum(-1), 0)] for x in (p, q))
    divergence = jax.jit(lambda x: ji.kl_divergence(ji.TopK(indices, x), STUDENT))
    for values in (log_probs, log_probs.astype(jnp.float32)):
        assert_close(divergence(values), stats.entropy(p, q, axis=-1))


@pytest.mark.parametrize("probs", [[0.5, 0.49], [0.33, 0.33, 0.33], [0.5, 0.46875], [0.5, 0.6]])
def test_sum_error_above_rounding_is_rejected(probs):
    with pytest.raises(ValueError, match="sum to 1"):
        ji.entropy(probs)
    assert np.isnan(jax.jit(ji.entropy)(f32(probs)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 2e-2)])
def test_kl_to_own_top_k_is_near_zero(dtype, tolerance):
    scales = np.geomspace(0.3, 30, 64)[:, None]
    full = ji.Categorical(logits=f32([[0, -3, -20, *[-np.inf] * 47], *(scales * LOGITS[0])]))
    log_probs, indices = jax.lax.top_k(full.log_probs, 2)
    top_k = ji.TopK(indices, log_probs.astype(dtype).astype(jnp.float32))
    divergences = ji.kl_divergence(full, top_k), ji.kl_divergence(top_k, full)
    assert_close(divergences, np.zeros((2, 65)), atol=tolerance)


def test_invalid_top_k_raises():
    with pytest.raises(ValueError, match=r"probabilities sum to 1\.5"):
        ji.TopK([0, 1], np.log([0.75, 0.75]))
    with pytest.raises(ValueError, match="below 2"):
        ji.TopK(np.array([2**32 + 3]), [-1.0])
    with pytest.raises(ValueError, match="different classes"):
        ji.TopK(np.array([3 - 2**32]), [-1.0])


def test_sampled_kl_has_a_gradient_where_it_overflows():
    differentiate = jax.grad(lambda x, weight: jnp.where(weight, ji.sampled_kl(x, -1.0), 0))
    assert -np.inf < differentiate(-101.0, True) < -1e38
    assert differentiate(-101.0, False) == 0
    assert jax.grad(ji.sampled_kl, 1)(-1.0, -np.inf) == -1
