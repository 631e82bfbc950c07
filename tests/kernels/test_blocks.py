"""Inputs large enough to be processed in blocks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxinfo as ji
from jaxinfo._kernels import backends
from jaxinfo._kernels.loops.items import call_with_blocked_vmap
from tests.helpers import assert_close, assert_close_in_norm, f32

requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="blocks are for the CPU")


def compute_kl(a, b):
    return ji.kl_divergence(ji.Categorical(logits=a), ji.Categorical(logits=b))


def make_logits(seed, *shape):
    return f32(np.random.default_rng(seed).normal(size=shape))


def compute_probs(z):
    return special.softmax(np.float64(z), -1)


@pytest.mark.parametrize(
    ("p_shape", "q_shape"),
    [
        ((101, 5000), (101, 5000)),
        ((40_001, 16), (40_001, 16)),
        ((13, 1, 3000), (11, 3000)),
        ((3, 300_000), (300_000,)),
    ],
)
def test_ragged_and_broadcast_batches(p_shape, q_shape):
    a, b = make_logits(0, *p_shape), make_logits(1, *q_shape)
    p, q = np.broadcast_arrays(compute_probs(a), compute_probs(b))
    assert_close(compute_kl(a, b), special.rel_entr(p, q).sum(-1))
    assert_close(ji.entropy(ji.Categorical(logits=a)), stats.entropy(compute_probs(a), axis=-1))
    grad = jax.grad(lambda b: compute_kl(a, b).sum())(b)
    assert_close_in_norm(grad, (q - p).reshape(-1, *q_shape).sum(0))


def test_nested_vmap_matches_reference():
    a, b = make_logits(0, 3000, 13), make_logits(1, 11, 3000)
    table = jax.vmap(jax.vmap(compute_kl, (None, 0)), (1, None))(a, b)
    assert_close(table, special.rel_entr(compute_probs(a.T)[:, None], compute_probs(b)).sum(-1))


def test_second_derivatives_pass_through_blocks():
    a, b, v = (make_logits(seed, 101, 5000) for seed in range(3))
    product = jax.grad(lambda b: (jax.grad(lambda b: compute_kl(a, b).sum())(b) * v).sum())(b)
    q = compute_probs(b)
    assert_close_in_norm(product, q * (v - (q * v).sum(-1, keepdims=True)))


@requires_cpu
@pytest.mark.parametrize("function", [compute_kl, jax.vmap(compute_kl)], ids=["batched", "vmapped"])
@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
def test_gradient_stores_no_softmax(function, argnums):
    z = jax.ShapeDtypeStruct((1023, 32768), jnp.float32)
    step = jax.jit(jax.value_and_grad(lambda a, b: function(a, b).mean(), argnums))
    scratch = step.lower(z, z).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 0.1 * z.size * 4


def make_gaussians(count, dim):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(count, dim, 3 * dim))
    return f32(rng.normal(size=(count, dim))), f32(roots @ roots.mT / dim)


def test_gaussian_tables_and_mixtures():
    (loc, cov), x = make_gaussians(5, 7), make_logits(2, 20_001, 7)
    weights = np.arange(1, 6) / 15
    table = np.stack(
        [stats.multivariate_normal(m, c).logpdf(x) for m, c in zip(loc, cov, strict=True)], 1
    )
    components = ji.MultivariateNormal(loc, cov)
    assert_close(components.log_prob(x[:, None]), table)
    assert_close(ji.Mixture(weights, components).log_prob(x), special.logsumexp(table, 1, weights))

    grad = jax.grad(lambda d: d.log_prob(x).mean())(ji.Mixture(weights, components))
    responsibilities = special.softmax(table + np.log(weights), 1)
    weighted_offsets = np.einsum("nk,nkd->kd", responsibilities, x[:, None] - loc) / len(x)
    assert_close_in_norm(
        grad.components.loc, np.linalg.solve(cov, weighted_offsets[..., None])[..., 0]
    )


def mixture_loss(loc, cov, x):
    return ji.Mixture(np.full(5, 0.2), ji.MultivariateNormal(loc, cov)).log_prob(x).sum()


def gaussian_kl(loc, cov, x):
    p, q = ji.MultivariateNormal(loc, cov), ji.MultivariateNormal(x[0], precision=cov)
    return (ji.kl_divergence(p, q) + ji.cross_entropy(p, q) + ji.entropy(q)).sum()


def categorical_loss(loc, cov, x):
    p, q = ji.Categorical(logits=x), ji.Categorical(logits=x[::-1], temperature=2.0)
    return (ji.kl_divergence(p, q) + ji.cross_entropy(p, q) + ji.entropy(q)).sum()


def fit_loss(loc, cov, x):
    return ji.fit(ji.Mixture.of(ji.MultivariateNormal, 2), x, restarts=1).loss


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("loss", [mixture_loss, gaussian_kl, categorical_loss, fit_loss])
@pytest.mark.slow
def test_accelerator_lowering_has_no_loop_and_full_precision(platform, loss):
    function = loss if loss is fit_loss else jax.value_and_grad(loss, (0, 1, 2))
    arguments = *make_gaussians(5, 7), jax.ShapeDtypeStruct((100_000, 7), jnp.float32)
    text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or loss is categorical_loss
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert "stablehlo.while" not in text or loss is fit_loss


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_pass_through_a_scan(outer):
    def loss(logits):
        def step(row):
            return ji.kl_divergence([0.2, 0.3, 0.5], ji.Categorical(logits=row))

        return jax.lax.map(step, logits[None]).sum()

    probs = np.array([0.5, 0.25, 0.25])
    expected = np.diag(probs) - np.outer(probs, probs)
    assert_close(outer(jax.grad(loss))(np.log(probs)), expected, 1e-5)


def test_hessian_through_vmap_over_one_operand():
    x = np.float32([0.2, 0.3, 0.4])
    result = jax.hessian(lambda x: jax.vmap(ji.Beta(2, 3).log_prob)(x).sum())(x)
    assert_close(result, np.diag(-1 / x**2 - 2 / (1 - x) ** 2))


@pytest.mark.parametrize("axis_name", [None, "batch"])
def test_blocked_vmap_runs_loops_and_collectives(axis_name):
    def count_halvings(x, limit):
        limit = limit if axis_name is None else jax.lax.pmin(x[0], axis_name)
        initial = x[0], 0
        return jax.lax.while_loop(lambda s: s[0] > limit, lambda s: (s[0] / 2, s[1] + 1), initial)[
            1
        ]

    exponents = np.arange(11)
    rows = np.float32(2.0 ** exponents[:, None] * np.ones(backends.CPU.block_elements // 16))
    count = jax.vmap(lambda x: call_with_blocked_vmap(count_halvings, x, 1.0), axis_name=axis_name)
    np.testing.assert_array_equal(jax.jit(count)(rows), exponents)


@pytest.mark.slow
def test_fits_in_several_blocks_have_the_closed_form_and_its_gradient():
    def fit_rate(x):
        return ji.fit(ji.Gamma, x, fixed={"concentration": 2.0}).distribution.rate

    data = np.float32(np.random.default_rng(0).gamma(2.0, size=(301, 1000)))
    rates, pull_back = jax.vjp(jax.jit(jax.vmap(fit_rate)), data)
    expected = 2 / np.float64(data).mean(1)
    assert_close(rates, expected, 1e-4)
    assert_close(pull_back(np.ones(301, np.float32))[0][:, 0], -(expected**2) / 2000, 1e-3)
