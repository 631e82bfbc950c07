import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxinfo as ji
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, f32

RNG, CLASSES = np.random.default_rng(0), 2100
HIDDEN, KERNEL = f32(RNG.normal(size=(2, 3, 101, 8))), f32(RNG.normal(size=(2, 8, CLASSES)) / 2)
BIAS, LABELS = f32(RNG.normal(size=CLASSES)), RNG.integers(2000, size=(3, 101))


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def make_dense(hidden, kernel, bias=0, **options):
    logits = jnp.matmul(hidden.astype("float32"), kernel.astype("float32"), precision="highest")
    return ji.Categorical(logits=logits + jnp.reshape(bias, (1, 1, -1)), **options)


def test_values_against_scipy():
    p, q = (special.softmax(np.float64(h) @ k, -1) for h, k in zip(HIDDEN, KERNEL, strict=True))
    actual, expected = map(ji.LinearCategorical, HIDDEN, KERNEL)
    assert_close(ji.kl_divergence(actual, expected), special.rel_entr(p, q).sum(-1))
    assert_close(ji.cross_entropy(f32(p), expected), -special.xlogy(p, q).sum(-1))
    assert_close(jax.vmap(ji.LinearCategorical)(HIDDEN, KERNEL).probs, [p, q])
    assert (ji.kl_divergence(actual, actual) == 0).all()


@pytest.mark.parametrize(
    ("dtype", "where", "rtol"),
    [
        ("float32", (RNG.random((3, 1, CLASSES)) < 0.9) | (np.arange(CLASSES) < 2000), 1e-5),
        ("bfloat16", RNG.random((3, 101, 1)) < 0.8, 2**-7),
    ],
)
@pytest.mark.slow
def test_values_and_gradients_match_dense_categorical(dtype, where, rtol):
    def loss(make, hidden, kernel, bias, temperature):
        p = make(hidden[0], kernel[0], where=where, temperature=temperature)
        q = make(hidden[1], kernel[1], bias=bias, where=where)
        likelihood = jnp.where(where.any(-1), q.log_prob(LABELS), 0)
        values = jnp.stack(
            [ji.kl_divergence(p, q), ji.js_divergence(q, p), ji.entropy(p), likelihood]
        )
        return values.sum(), values

    args = jnp.asarray(HIDDEN, dtype), jnp.asarray(KERNEL, dtype), BIAS, f32(2)
    step = jax.jit(jax.grad(loss, (1, 2, 3, 4), has_aux=True), static_argnums=0)
    (gradients, values), (dense_gradients, dense_values) = (
        step(m, *args) for m in (ji.LinearCategorical, make_dense)
    )
    assert_close(values, dense_values)
    for gradient, dense, arg in zip(gradients, dense_gradients, args, strict=True):
        assert gradient.dtype == arg.dtype
        assert_close_in_norm(gradient, dense.astype("float32"), rtol)


def test_padding_values_are_ignored_and_forward_mode_works():
    is_real = np.arange(101)[None, :, None] < 90

    def total(hidden, kernel):
        return ji.entropy(ji.LinearCategorical(hidden, kernel, where=is_real)).sum()

    hidden = np.where(is_real, HIDDEN[0], np.nan)
    gradients = jax.grad(total, (0, 1))(hidden, KERNEL[0])
    assert_all_finite(gradients)
    tangent_out = jax.jvp(lambda kernel: total(hidden, kernel), (KERNEL[0],), (KERNEL[0],))[1]
    assert_close(tangent_out, (gradients[1] * KERNEL[0]).sum(), 1e-4)


def measure_scratch_bytes(tokens, features, classes):
    def loss(student, teacher):
        return ji.kl_divergence(
            ji.LinearCategorical(*teacher), ji.LinearCategorical(*student)
        ).mean()

    layer = [jax.ShapeDtypeStruct(s, "float32") for s in [(tokens, features), (features, classes)]]
    program = jax.jit(jax.value_and_grad(loss)).lower(layer, layer).compile()
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="`benchmarks h100` has a GPU's scratch")
def test_scratch_does_not_grow_with_tokens_times_classes():
    assert measure_scratch_bytes(4096, 256, 32768) < 0.4 * 4096 * 32768 * 4
    small_bytes, large_bytes = (
        measure_scratch_bytes(tokens, 4096, 128256) for tokens in (8192, 16384)
    )
    assert small_bytes < 1.25 * 4096 * 128256 * 4  # one block's term of the kernel's gradient
    assert large_bytes - small_bytes < 0.05 * 8192 * 128256 * 4


def test_transposed_kernel_raises():
    with pytest.raises(ValueError, match="Transpose"):
        ji.LinearCategorical(HIDDEN[0], KERNEL[0].T)
