"""`softcap`, and what a `LinearCategorical` does in blocks besides its divergences."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special, stats

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, categorical_kl, exact, f32, floats

KEY, SAMPLE_RNG = jax.random.key(0), np.random.default_rng(0)
# More rows than a block holds.
HIDDEN, KERNEL = f32(SAMPLE_RNG.normal(size=(2, 150, 4))), f32(SAMPLE_RNG.normal(size=(4, 1100)))
BIAS = f32(np.where(np.arange(1100) == 5, -np.inf, SAMPLE_RNG.normal(size=1100)))
LOGITS = np.float64(HIDDEN) @ KERNEL + BIAS


def make_layer(kernel=KERNEL, **options):
    return ji.LinearCategorical(HIDDEN, kernel, bias=BIAS, **options)


def backpropagate_to_kernel(gradients):
    return np.einsum("btf,btc->fc", HIDDEN, gradients)


def test_softcap_and_z_loss():
    def loss(kernel):
        d = make_layer(kernel, softcap=3.0, temperature=0.5)
        return ji.blockwise_sum(lambda d: d.log_normalizer() ** 2, d), d.log_normalizer()

    squashed = np.tanh(LOGITS / 3)
    capped = np.where(np.isinf(BIAS), -np.inf, 6 * squashed)
    totals = special.logsumexp(capped, -1)
    (value, each), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(KERNEL)
    assert_close(each, totals)
    assert_close(value, np.square(totals).sum())
    gradients = 4 * totals[..., None] * special.softmax(capped, -1) * (1 - squashed**2)
    assert_close_in_norm(gradient, backpropagate_to_kernel(gradients))


@pytest.mark.rounding
@pytest.mark.parametrize("perturbation", [1, 1e-2, 1e-5])
def test_softcap_kl_is_accurate_for_a_close_pair(perturbation):
    z = f32(20 + 3 * np.random.default_rng(1).normal(size=40))
    near = f32(z + perturbation * np.random.default_rng(2).normal(size=40))
    z[0] = near[0] = -np.inf

    def kl(*biases):
        return ji.kl_divergence(
            *(ji.LinearCategorical([0.0], np.zeros((1, 40)), bias=b, softcap=30) for b in biases)
        )

    squashed = [[mp.tanh(x / 30) for x in exact(row[1:])] for row in (z, near)]
    unnormalized_probs = [[mp.exp(30 * x) for x in row] for row in squashed]
    value, *gradients = categorical_kl(
        *([x / mp.fsum(row) for x in row] for row in unnormalized_probs)
    )
    result, actual_gradients = jax.jit(jax.value_and_grad(kl, (0, 1)))(z, near)
    assert_close(result, value, 2e-5)
    for actual, expected, row in zip(actual_gradients, gradients, squashed, strict=True):
        assert_close_in_norm(actual, np.r_[0, floats(expected) * (1 - floats(row) ** 2)], 2e-5)


def test_softcap_is_validated_and_does_not_mask_invalid_inputs():
    with pytest.raises(ValueError, match="`softcap`"):
        make_layer(softcap=0)

    @jax.jit
    def entropy(cap, bias):
        return ji.entropy(ji.LinearCategorical([1.0], [[1.0, 2.0]], bias=bias, softcap=cap))

    assert np.isnan([entropy(-1.0, f32([0, 0])), entropy(1.0, f32([np.inf, 0]))]).all()


def test_several_labels_per_row():
    labels = SAMPLE_RNG.integers(6, 1100, size=(2, 150, 3))
    expected = np.take_along_axis(special.log_softmax(LOGITS, -1), labels, -1)
    assert_close(make_layer().log_prob(np.moveaxis(labels, -1, 0)), np.moveaxis(expected, -1, 0))
    value, gradient = jax.value_and_grad(
        lambda k: ji.surprisal(make_layer(k)[..., None], labels).sum()
    )(KERNEL)
    assert_close(value, -expected.sum())
    chosen = (labels[..., None] == np.arange(1100)).sum(-2)
    assert_close_in_norm(
        gradient, backpropagate_to_kernel(3 * special.softmax(LOGITS, -1) - chosen)
    )
    result = make_layer()[0, 0].log_prob([5, -1, 1100, np.nan])
    np.testing.assert_array_equal(result, [-np.inf] * 3 + [np.nan])


def test_mode_and_samples():
    is_real = np.arange(150)[None, :, None] < 140
    d = make_layer(where=is_real)
    np.testing.assert_array_equal(d.mode(), np.where(is_real[..., 0], LOGITS.argmax(-1), -1))
    samples = d.sample(KEY, 4)
    assert (samples[..., 140:] == -1).all()
    # The randomized probability integral transform of a sample is uniform.
    probs = np.broadcast_to(special.softmax(LOGITS, -1), (4, *LOGITS.shape))[:, :, :140]
    sample_probs, upper = (
        np.take_along_axis(x, samples[..., :140, None], -1) for x in (probs, probs.cumsum(-1))
    )
    assert (
        stats.kstest(
            (upper - sample_probs * SAMPLE_RNG.random(sample_probs.shape)).ravel(), "uniform"
        ).pvalue
        > 1e-3
    )


def test_samples_of_equal_rows_are_independent():
    d = ji.LinearCategorical(np.ones((2, 1)), [[0.0, 1.0]])
    first, second = d.sample(jax.random.PRNGKey(0), 4000).T
    cells = np.bincount(2 * first + second)
    probs = special.softmax([0, 1])
    assert stats.chisquare(cells, 4000 * np.outer(probs, probs).ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    "operation",
    [
        lambda d, ids: d.log_prob(ids.T).sum(),
        lambda d, ids: d.log_normalizer().sum(),
        lambda d, ids: ji.kl_divergence(d, ji.TopK(ids, jnp.full(ids.shape, -9.0))).sum(),
        lambda d, ids: d.sample_and_log_prob(KEY, 2)[1].sum() + d.mode().sum(),
        lambda d, ids: ji.entropy(d[:-1]).sum(),
    ],
)
@pytest.mark.slow
def test_logits_are_not_materialized(operation):
    tokens, classes = 16384, 8192

    def loss(hidden, kernel, ids):
        return operation(ji.LinearCategorical(hidden, kernel, softcap=30.0), ids)

    shapes = [jax.ShapeDtypeStruct(x, "float32") for x in ((tokens, 8), (8, classes))]
    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    program = step.lower(*shapes, jax.ShapeDtypeStruct((tokens, 4), "int32")).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * tokens * classes / 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("split", ["rows", "classes"])
def test_a_top_k_teacher_gathers_no_logits(kind, split):
    def kl(z, indices, logs):
        return ji.kl_divergence(ji.TopK(indices, logs), ji.Categorical(logits=z)).sum()

    z, indices = f32(LOGITS[0, :8, 100:]), np.arange(24).reshape(8, 3) * 40
    args, mesh = (z, indices, np.full((8, 3), -2, "f")), jax.make_mesh((4,), ("x",), (kind,))
    specs = [P("x")] * 3 if split == "rows" else [P(None, "x"), P(), P()]
    sharded = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs))
    step = jax.jit(jax.value_and_grad(kl))
    with jax.set_mesh(mesh):
        program = step.lower(*sharded).compile()
    assert "all-gather" not in program.as_text()
    for actual, dense in zip(program(*sharded), step(*args), strict=True):
        assert_close_in_norm(actual, dense)
