"""Argument validation of the measures, and their composition with JAX transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, f32

A, B = f32(np.random.default_rng(0).normal(size=(2, 8, 12)))
P, Q = special.softmax(np.float64(A), 1), special.softmax(np.float64(B), 1)


def compute_kl(a, b):
    return ji.kl_divergence(ji.Categorical(logits=a), ji.Categorical(logits=b))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_kl(self):
        assert_close(self.variant(compute_kl)(A, B), stats.entropy(P, Q, axis=1))

    @chex.variants(with_jit=True, without_jit=True)
    def test_distributions_as_arguments(self):
        p, q = ji.DiagonalNormal(A, 1), ji.MultivariateNormal(B, np.eye(12))
        assert_close(self.variant(ji.kl_divergence)(p, q), np.square(A - B).sum(1) / 2)


def test_scan_jvp_and_eval_shape():
    scanned = jax.lax.scan(lambda total, row: (total + compute_kl(*row), None), 0.0, (A, B))[0]
    assert_close(scanned, stats.entropy(P, Q, axis=1).sum())
    assert_close_in_norm(jax.jvp(lambda b: compute_kl(A, b), (B,), (A,))[1], ((Q - P) * A).sum(1))
    assert jax.eval_shape(compute_kl, A[:, None], B).shape == (8, 8)


def test_eager_call_traces_once():
    class Counted(ji.Normal):
        pass

    chex.clear_trace_counter()
    ji.register_kl(Counted, ji.Normal)(chex.assert_max_traces(lambda p, q: p.loc - q.loc, n=1))
    for loc in [1.0, 2, np.float32(3)]:
        assert ji.kl_divergence(Counted(loc, 1), ji.Normal(0, 1)) == loc


def test_register_kl_accepts_foreign_classes():
    class Coin:
        bias = 0.25

    ji.register_kl(Coin, Coin)(lambda p, q: p.bias + q.bias)
    assert_close(ji.kl_divergence(Coin(), Coin(), base=2), 0.5 / np.log(2))


def test_entropy_accepts_arrays_lists_and_dataframes():
    expected = stats.entropy(P, axis=1)
    for p in [P, P.tolist(), pd.DataFrame(P), P * 1.0009]:
        assert_close(ji.entropy(p), expected)
    assert ji.entropy([0, 1, 0]) == 0
    assert np.isnan(ji.entropy([np.nan, 0.5]))
    assert ji.entropy(np.zeros((0, 3))).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ji.entropy(np.arange(150) % 3),
            r"normalize.*Categorical\(logits=z\).*log_prob.*estimate",
        ),
        (lambda: ji.cross_entropy([0, 2, 1], A[:3, :3]), "`p`.*log_prob"),
        (lambda: ji.kl_divergence(P, B), "`q`.*at row 0"),
        (lambda: ji.entropy([]), "non-empty"),
        (lambda: ji.entropy(["a", "b"]), "text"),
        (lambda: ji.entropy(P, base=1), "base"),
        (lambda: ji.renyi_entropy(P, -1), "alpha"),
        (lambda: ji.kl_divergence([1], [0.5, 0.5]), "1 classes"),
        (lambda: ji.kl_divergence(P[:3], Q[:2]), "broadcast"),
        (lambda: ji.kl_divergence(ji.Normal(0, 1), ji.DiagonalNormal([0], 1)), "events"),
        (lambda: ji.kl_divergence(pd.Series(P[0]), pd.Series(Q[0])[::-1]), "labels"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_missing_closed_form_error_suggests_monte_carlo():
    mixture = ji.Mixture([0.5, 0.5], ji.Normal([0, 1], 1))
    with pytest.raises(NotImplementedError, match="monte_carlo_kl"):
        ji.kl_divergence(mixture, ji.Normal(0, 1))
    with pytest.raises(NotImplementedError, match="monte_carlo_entropy"):
        ji.entropy(mixture)


def test_traced_invalid_row_has_nan_value_and_gradient():
    rows = f32([[0.25, 0.75], [1, 2]])
    values, gradients = jax.vmap(jax.value_and_grad(ji.entropy))(rows)
    assert np.isnan(values).tolist() == np.isnan(gradients).all(1).tolist() == [False, True]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_rows_sharded_over_devices_are_not_gathered(axis_type):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,))
    a, b = np.tile(A, (4000, 1)), np.tile(B, (4000, 1))
    sharded = jax.device_put((a, b), jax.NamedSharding(mesh, jax.P("rows")))

    def loss(a, b):
        mixture = ji.Mixture([0.5, 0.5], ji.MultivariateNormal(jnp.zeros((2, 12)), np.eye(12)))
        return compute_kl(a, b).mean() - mixture.log_prob(b).mean()

    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(loss, 1)).lower(*sharded).compile()
        value, gradients = step(*sharded)
    assert "all-gather" not in step.as_text()
    assert_close(value, stats.entropy(P, Q, axis=1).mean() - stats.norm.logpdf(B).sum(1).mean())
    assert_close_in_norm(np.asarray(gradients)[:8] * len(a), Q - P + B)


def test_distribution_copies_input_buffer():
    buffer = np.zeros(1024 + 16, np.float32)
    aligned = buffer[-buffer.ctypes.data % 64 // 4 :][:1024]  # the CPU back end would not copy it
    d = ji.Categorical(logits=aligned)
    buffer += 1
    assert not d.parameters["logits"].any()
