"""`blockwise_sum` and `blockwise_map` against the textbook formulas on stored logits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxinfo as ji
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, f32

# 601 rows are three blocks, the last of which overlaps the second.
RNG, ROW_COUNT, CLASS_COUNT = np.random.default_rng(0), 601, 1100
HIDDEN, KERNEL = (
    f32(RNG.normal(size=(2, ROW_COUNT, 4))),
    f32(RNG.normal(size=(2, 4, CLASS_COUNT)) / 2),
)
LABELS, WEIGHTS = (
    RNG.integers(CLASS_COUNT, size=ROW_COUNT),
    f32(RNG.random(ROW_COUNT) * (RNG.random(ROW_COUNT) < 0.8)),
)
LOG_P, LOG_Q = special.log_softmax(np.float64(HIDDEN) @ KERNEL, -1)
KL, NLL = (np.exp(LOG_P) * (LOG_P - LOG_Q)).sum(-1), -LOG_Q[np.arange(ROW_COUNT), LABELS]
TEACHER = ji.LinearCategorical(HIDDEN[0], KERNEL[0])
POINT = HIDDEN[1], KERNEL[1], f32(0.3)


@pytest.fixture(autouse=True)
def _use_highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


def compute_loss_by_sum(hidden, kernel, nll_weight, labels=LABELS, weights=WEIGHTS):
    def loss(p, q, labels):
        kl = ji.kl_divergence(p, q)
        return kl + nll_weight * ji.surprisal(q, labels), {"kl": kl}

    student = ji.LinearCategorical(hidden, kernel)
    return ji.blockwise_sum(loss, TEACHER, student, labels, weights=weights, has_aux=True)


def compute_loss_by_map(hidden, kernel, nll_weight):
    def loss(p, q, labels):
        kl = ji.kl_divergence(p, q)
        return kl + nll_weight * ji.surprisal(q, labels), {"kl": kl}

    values, aux = ji.blockwise_map(loss, TEACHER, ji.LinearCategorical(hidden, kernel), LABELS)
    return (values * WEIGHTS).sum(), aux


def compute_expected_gradients():
    q = np.exp(LOG_Q)
    logit_gradient = WEIGHTS[:, None] * (
        q - np.exp(LOG_P) + 0.3 * (q - np.eye(CLASS_COUNT)[LABELS])
    )
    return logit_gradient @ KERNEL[1].T, HIDDEN[1].T @ logit_gradient, WEIGHTS @ NLL


@pytest.mark.parametrize("loss", [compute_loss_by_sum, compute_loss_by_map])
def test_values_and_gradients_including_closed_over_arrays(loss):
    (value, aux), gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))(*POINT)
    assert_close(value, WEIGHTS @ (KL + 0.3 * NLL))
    assert_close(aux["kl"], KL)
    for gradient, expected in zip(gradients, compute_expected_gradients(), strict=True):
        assert_close_in_norm(gradient, expected)


@pytest.mark.parametrize("loss", [compute_loss_by_sum, compute_loss_by_map])
@pytest.mark.slow
def test_forward_mode_and_hessians_inside_a_scan(loss):
    def scaled(x):
        def step(x):
            return loss(HIDDEN[1], x[0] * KERNEL[1], x[1])[0]

        return jax.lax.map(step, x[None]).sum()

    x, q, z = f32([1, 0.3]), np.exp(LOG_Q), np.float64(HIDDEN[1]) @ KERNEL[1]
    mean = (q * z).sum(1)
    curvature = 1.3 * WEIGHTS @ (q * (z - mean[:, None]) ** 2).sum(1)
    mixed = WEIGHTS @ (mean - z[np.arange(ROW_COUNT), LABELS])
    _, kernel_gradient, nll_weight_gradient = compute_expected_gradients()
    assert_close(
        jax.jit(jax.jacfwd(scaled))(x), [(kernel_gradient * KERNEL[1]).sum(), nll_weight_gradient]
    )
    for outer in (jax.jacfwd, jax.jacrev):
        assert_close_in_norm(jax.jit(outer(jax.grad(scaled)))(x), [[curvature, mixed], [mixed, 0]])


def test_zero_weight_rows_are_ignored():
    invalid_values = RNG.choice([np.nan, np.inf, 1e30, 0.5], size=(ROW_COUNT, 1))
    hidden, labels = (
        f32(np.where(WEIGHTS[:, None], HIDDEN[1], invalid_values)),
        np.where(WEIGHTS, LABELS, -100),
    )
    step = jax.jit(jax.value_and_grad(compute_loss_by_sum, (0, 1, 2), has_aux=True))
    (value, aux), gradients = step(hidden, *POINT[1:], labels, WEIGHTS)
    assert_close(value, WEIGHTS @ (KL + 0.3 * NLL))
    assert_all_finite(aux)
    for gradient, expected in zip(gradients, compute_expected_gradients(), strict=True):
        assert_close_in_norm(gradient, expected)
    (value, _), gradients = step(np.nan * hidden, *POINT[1:], 0 * labels - 100, 0 * WEIGHTS)
    assert not any(np.any(x) for x in (value, *gradients))


def test_weight_gradient_equals_row_loss():
    gradients = jax.jit(jax.grad(lambda weights: compute_loss_by_sum(*POINT, weights=weights)[0]))(
        WEIGHTS
    )
    assert_close(gradients, KL + 0.3 * NLL)


@pytest.mark.parametrize("first_hidden", [1.0, 0.0])
def test_second_derivatives_in_weights_of_zero(first_hidden):
    hidden, labels = f32([[first_hidden], [1], [np.nan], [1]]), np.array([0, 1, 0, -100])

    def compute_loss(weights, kernel):
        model = ji.LinearCategorical(hidden, kernel)
        return ji.blockwise_sum(ji.surprisal, model, labels, weights=weights)

    point = f32([first_hidden == 0, 0, 0, 0]), f32([[1, 0]])
    probs = special.softmax(hidden[:2] * point[1], -1)
    losses, mixed = -np.log(probs.diagonal()), hidden[:2] * (probs - np.eye(2))
    assert_close(jax.jit(jax.grad(compute_loss))(*point), [*losses, 0, 0])
    weights_then_kernel = jax.jit(jax.jacfwd(jax.grad(compute_loss, 0), 1))(*point)[:, 0]
    kernel_then_weights = jax.jit(jax.jacrev(jax.grad(compute_loss, 1), 0))(*point)[0].T
    assert_close([weights_then_kernel, kernel_then_weights], [[*mixed, [0, 0], [0, 0]]] * 2)


def test_attributes_are_unchanged_inside_a_block():
    def get_attributes(d):
        return d.logits, d.temperature, d.log_probs, d.probs

    model = ji.LinearCategorical(HIDDEN[0, :5], KERNEL[0], temperature=0.5, softcap=4.0)
    logits = 4 * np.tanh(np.float64(HIDDEN[0, :5]) @ KERNEL[0] / 4)
    log_probs = special.log_softmax(2 * logits, -1)
    expected = logits, np.full(5, 0.5), log_probs, np.exp(log_probs)
    for attributes in (get_attributes(model), ji.blockwise_map(get_attributes, model)):
        for actual, reference in zip(attributes, expected, strict=True):
            assert_close_in_norm(actual, reference)


def test_dtype_sets_the_type_of_the_products():
    def compute_loss(hidden, kernel):
        model = ji.LinearCategorical(hidden, kernel, dtype=jnp.bfloat16)
        return ji.blockwise_sum(ji.entropy, model)

    shapes = make_layer_shapes("bfloat16")[0], make_layer_shapes("float32")[1]
    lines = find_dot_generals(jax.value_and_grad(compute_loss, (0, 1)), *shapes, platform="cuda")
    assert [bool(re.search(r": \(tensor<\w+xbf16>, tensor<\w+xbf16>", x)) for x in lines] == [
        True
    ] * 3
    assert jax.eval_shape(jax.grad(compute_loss, 1), *shapes).dtype == np.float32
    with pytest.raises(TypeError, match="floating"):
        ji.LinearCategorical(HIDDEN[0], KERNEL[0], dtype=int)


def test_eager_call_reads_changed_globals_without_recompiling(caplog):
    settings = {"factor": 1.0}

    def call():
        return ji.blockwise_sum(lambda d: settings["factor"] * ji.entropy(d), TEACHER)

    entropy = -(np.exp(LOG_P) * LOG_P).sum()
    assert_close(call(), entropy)
    settings["factor"] = 2.0
    with jax.log_compiles():
        assert_close(call(), 2 * entropy)
    assert "Compiling" not in caplog.text


def test_batch_axes_broadcast_across_families():
    hidden, loc = HIDDEN[1, :600].reshape(3, 200, 4), f32(RNG.normal(size=(3, 1)))
    stored = ji.Categorical(logits=f32(LOG_P[:200]))

    def function(p, q, others):
        return ji.kl_divergence(p, q), others["normal"].log_prob(others["x"][:, 1])

    def call(hidden):
        others = {"normal": ji.Normal(loc, 1.0), "x": hidden}
        return ji.blockwise_map(function, stored, ji.LinearCategorical(hidden, KERNEL[1]), others)

    kl, log_prob = jax.jit(call)(hidden)
    assert_close(
        kl, (np.exp(LOG_P[:200]) * (LOG_P[:200] - LOG_Q[:600].reshape(3, 200, -1))).sum(-1)
    )
    assert_close(log_prob, -((hidden[..., 1] - loc) ** 2 + np.log(2 * np.pi)) / 2)


def test_wrappers_do_not_split_layer_kernel():
    layer = ji.LinearCategorical(
        HIDDEN[1, :8].reshape(4, 2, 4), KERNEL[1]
    )  # as many rows as features
    pairs, log_probs = ji.Independent(layer, 1), LOG_Q[:8].reshape(4, 2, -1)
    assert_close(ji.blockwise_map(ji.entropy, pairs), -(np.exp(log_probs) * log_probs).sum((1, 2)))
    mixture = ji.Mixture([0.5, 0.5], layer)
    result = ji.blockwise_map(lambda d: d.log_prob(np.zeros(4)), mixture)
    assert_close(result, special.logsumexp(log_probs[..., 0], 1, 0.5))


def test_vmap_and_small_and_empty_batches():
    def total(hidden, kernel):
        return ji.blockwise_sum(ji.entropy, ji.LinearCategorical(hidden, kernel))

    entropies = -(np.exp([LOG_P, LOG_Q]) * [LOG_P, LOG_Q]).sum(-1)
    assert_close(jax.jit(jax.vmap(total))(HIDDEN, KERNEL), entropies.sum(1))
    assert_close(jax.jit(total)(HIDDEN[0, 0], KERNEL[0]), entropies[0, 0])
    assert jax.jit(total)(HIDDEN[0, :0], KERNEL[0]) == 0
    assert ji.blockwise_sum(jnp.square, pd.Series([1, 2, 3]), weights=[True, False, True]) == 10


def find_dot_generals(function, *args, platform="cpu"):
    text = jax.export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()
    return re.findall(r"stablehlo\.dot_general.*", text)


def make_layer_shapes(dtype):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in [(8192, 64), (64, 32000)]]


def compute_mixed_loss(student, teacher, reduce):
    def function(p, q):
        return ji.kl_divergence(p, q) + ji.js_divergence(p, q) - ji.entropy(q)

    return reduce(function, ji.LinearCategorical(*teacher), ji.LinearCategorical(*student)).sum()


@pytest.mark.parametrize(
    ("reduce", "count", "platform"),
    [(ji.blockwise_sum, 4, "cuda"), (ji.blockwise_sum, 4, "tpu"), (ji.blockwise_map, 6, "cuda")],
)
def test_bfloat16_products_stay_bfloat16_and_measures_share_them(reduce, count, platform):
    step = jax.value_and_grad(lambda *layers: compute_mixed_loss(*layers, reduce))
    result = find_dot_generals(step, *[make_layer_shapes("bfloat16")] * 2, platform=platform)
    assert len(result) == count
    assert all(re.search(r": \(tensor<\w+xbf16>, tensor<\w+xbf16>\)", line) for line in result)
    assert all(line.count("x32000xf32>") for line in result[:2])


def test_accelerator_splits_stored_logits_only_for_expanding_function():
    def count_loops(function):
        def compute_loss(logits, hidden, kernel):
            teacher = ji.Categorical(logits=logits)
            return ji.blockwise_sum(lambda p, x: function(p, x, kernel), teacher, hidden)

        shapes = jax.ShapeDtypeStruct((8192, 32000), "float32"), *make_layer_shapes("float32")
        lowered = jax.jit(compute_loss).trace(*shapes).lower(lowering_platforms=("cuda",))
        return lowered.as_text().count("stablehlo.while")

    assert count_loops(lambda p, x, kernel: ji.entropy(p)) == 0
    assert count_loops(lambda p, x, w: ji.kl_divergence(p, ji.Categorical(logits=x @ w))) == 1


@pytest.mark.parametrize("setting", ["default", "highest"])
def test_matmul_uses_default_precision_setting(setting):
    with jax.default_matmul_precision(setting):
        (line,) = find_dot_generals(
            lambda *x: ji.entropy(ji.LinearCategorical(*x)), *make_layer_shapes("float32")
        )
    assert ("HIGHEST" in line) == (setting == "highest")


@pytest.mark.parametrize("reduce", [ji.blockwise_sum, ji.blockwise_map])
def test_half_precision_gradients_are_summed_in_float32(reduce):
    """In bfloat16, a running total stops growing after 256 equal blocks."""
    rows = 1024 * 256

    def loss(kernel, bias, gain):
        d = ji.LinearCategorical(jnp.ones((rows, 1), "bfloat16"), kernel, bias=bias)
        # This argument is wide enough to keep the blocks at 256 rows.
        wide = np.zeros((1, 1024), np.float32)
        return reduce(lambda d, _: jnp.float32(gain) * ji.surprisal(d, 0), d, wide).sum()

    point = jnp.zeros((1, 2), "bfloat16"), jnp.zeros(2, "bfloat16"), jnp.ones((), "bfloat16")
    kernel, bias, gain = jax.jit(jax.grad(loss, (0, 1, 2)))(*point)
    assert_close([kernel[0], bias], [[-rows / 2, rows / 2]] * 2)
    assert_close(gain, rows * np.log(2), 2**-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ji.blockwise_sum(lambda d: ji.entropy(d).mean(), TEACHER),
            "preserve the row axis",
        ),
        (lambda: ji.blockwise_sum(lambda d: d.probs, TEACHER), "one number per row"),
        (lambda: ji.blockwise_sum(ji.entropy, TEACHER, has_aux=True), "a pair"),
        (lambda: ji.blockwise_sum(ji.entropy, TEACHER, weights=WEIGHTS[:, None]), "`weights`"),
        (lambda: ji.blockwise_map(ji.surprisal, TEACHER, LABELS[1:]), r"`args\[1\]`"),
        (lambda: ji.blockwise_map(TEACHER, TEACHER), "callable"),
        (lambda: ji.blockwise_map(ji.entropy), "empty"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
