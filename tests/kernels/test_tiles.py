"""The categorical measures on an accelerator: XLA's passes, Mosaic GPU kernels and their merges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy import special

import jaxinfo as ji
from jaxinfo._kernels import backends
from jaxinfo._kernels.tiles import mosaic_gpu, mosaic_lowering
from tests.helpers import assert_close, assert_close_in_norm, categorical_kl, f32, softmax
from tests.kernels.test_categorical_accuracy import (
    KINDS,
    all_measures,
    check_pair,
    make_pair,
    on_logits,
)
from tests.measures.test_distances import (
    compute_distances,
    compute_reference_distances,
    compute_reference_renyi,
    generate_logit_pairs,
)
from tests.measures.test_losses import compute_mixture_information

pytestmark = pytest.mark.rounding

RNG, INF, LOWEST = np.random.default_rng(0), np.inf, np.finfo(np.float32).min


@pytest.fixture
def small_tiles(monkeypatch):
    """Evaluates tiles of 4 classes under XLA, which tests the merges far faster than a kernel."""

    def run_tiles(program, tile_size, arrays):
        def run_tile(index):
            tile = [
                jax.lax.dynamic_slice_in_dim(x, index * tile_size, tile_size, 1)
                if x.ndim > 1
                else x
                for x in arrays
            ]
            return mosaic_lowering.evaluate_tile(program, *tile)

        return jax.vmap(run_tile)(jnp.arange(max(x.shape[1:] for x in arrays)[0] // tile_size))

    monkeypatch.setattr(mosaic_gpu, "_run_kernel", run_tiles)
    monkeypatch.setattr(backends, "MOSAIC_TILE_SIZES", (4,))
    monkeypatch.setattr(backends, "MOSAIC_MIN_ELEMENTS", 0)
    monkeypatch.setattr(
        backends, "CUDA_PLATFORM", jax.local_devices()[0].platform.replace("gpu", "cuda")
    )
    with ji.kernel_backend("mosaic_gpu"):
        yield


def run_batch(function, row_pairs, dtype=np.float32):
    """`function` of each pair, computed in one batch."""
    a, b = (jnp.asarray(np.array(rows), dtype) for rows in zip(*row_pairs, strict=True))
    results = jax.device_get(jax.jit(jax.vmap(function))(a, b))
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(a))]


def check_sweep(class_count, distances, kinds=KINDS, dtype=np.float32, **tolerances):
    sweep = [
        tuple(np.asarray(z).astype(dtype) for z in make_pair(kind, class_count, distance, RNG))
        for kind in kinds
        for distance in distances
    ]
    for pair, result in zip(sweep, run_batch(all_measures, sweep, dtype), strict=True):
        check_pair(*pair, result=result, **tolerances)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_merged_tiles_pass_the_sweep(dtype):
    gradient_tolerance = max(1e-5, float(jnp.finfo(dtype).eps))
    check_sweep(42, 10.0 ** np.arange(-6, 2.1), dtype=dtype, grad_rtol=gradient_tolerance)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("temperature", [1, 0.5])
def test_merged_tiles_with_masks_and_invalid_logits(temperature):
    def compute_measures(a, b):
        measures = ji.kl_divergence, ji.cross_entropy
        return [
            jax.value_and_grad(lambda b, f=f: on_logits(f, a, b, temperature=temperature))(b)
            for f in measures
        ]

    finite = [
        ([LOWEST] * 4 + [0, 1, 2, 3, 4], [0, LOWEST, LOWEST, LOWEST, 1, 1, 2, 3, 4]),
        ([0, 1, 2, 3] + [LOWEST] * 5, [1e-4, 1, 2, 3] + [LOWEST] * 5),
        ([0, 1, 2, 3] + [-INF] * 5, [1e-4, 1, 2, 3] + [-INF] * 5),
        ([0, 1, 2, 3] + [-1e9] * 5, [1e-4, 1, 2, 3] + [-10] * 5),
        ([0, 1, 2, 3, -20, -20, -20, -20, -20], [1e-4, 1, 2, 3, -20, -200, -20, -20, -20]),
        ([-INF] * 8 + [0], [0] * 9),
    ]
    edge_cases = [
        ([0] * 4 + [-200] * 5, [0] * 4 + [-INF] * 5),
        ([0] * 8 + [-200], [0, -INF] + [0] * 7),
        ([-INF] * 9, [0] * 9),
        ([0] * 4 + [-INF] * 5, [0] * 5 + [np.nan] + [0] * 3),
        ([0] * 5 + [INF] + [0] * 3, [0] * 9),
    ]
    results = run_batch(compute_measures, finite + edge_cases)
    for (a, b), ((kl, kl_gradient), (_, gradient)) in zip(finite, results, strict=False):
        expected, _, expected_gradient = categorical_kl(
            *(softmax(f32(z), temperature) for z in (a, b))
        )
        assert_close(kl, expected)
        for result in kl_gradient, gradient:
            assert_close_in_norm(result * temperature, expected_gradient)
    values = [[value for value, _ in result] for result in results[len(finite) :]]
    np.testing.assert_array_equal(np.transpose(values), [[INF, INF, 0, np.nan, np.nan]] * 2)


@pytest.mark.usefixtures("small_tiles")
def test_merged_tiles_of_distances():
    for (a, b), result in zip(
        generate_logit_pairs(), run_batch(compute_distances, generate_logit_pairs()), strict=True
    ):
        assert_close(result, compute_reference_distances(softmax(a), softmax(b)), 1e-4)


@pytest.mark.usefixtures("small_tiles")
def test_merged_tiles_of_renyi_measures():
    def compute_measures(a, b):
        p, q = ji.Categorical(logits=a), ji.Categorical(logits=b)
        return ji.renyi_divergence(p, q, 0.5), ji.renyi_entropy(p, 0.5)

    for (a, b), result in zip(
        generate_logit_pairs(), run_batch(compute_measures, generate_logit_pairs()), strict=True
    ):
        expected = (
            compute_reference_renyi(softmax(a), softmax(b), 0.5),
            -compute_reference_renyi(softmax(a), [1] * len(a), 0.5),
        )
        assert_close(result, expected, 1e-4)


@pytest.mark.usefixtures("small_tiles")
def test_probabilities_and_second_derivatives_fall_back_to_xla():
    a, b, v = f32(RNG.normal(size=(3, 5, 9)))
    p, q = f32(special.softmax(a, 1)), special.softmax(np.float64(b), 1)

    def compute_gradient(p, b):
        return jax.grad(lambda b: ji.kl_divergence(p, ji.Categorical(logits=b)).sum())(b)

    assert_close_in_norm(jax.jit(compute_gradient)(p, b), q - p)
    product = jax.jit(jax.grad(lambda b: (compute_gradient(ji.Categorical(logits=a), b) * v).sum()))
    assert_close_in_norm(product(b), q * (v - (q * v).sum(1, keepdims=True)))


@pytest.mark.usefixtures("accelerator")
def test_accelerator_passes_match_reference():
    def compute_measures(a, b):
        from_probs = ji.kl_divergence(jax.nn.softmax(a), ji.Categorical(logits=b))
        return all_measures(a, b), compute_distances(a, b), from_probs

    sweep = [
        tuple(map(f32, make_pair(kind, 300, d, RNG))) for kind in KINDS for d in (1e-6, 0.3, 100)
    ]
    with ji.kernel_backend("xla"):
        results = run_batch(compute_measures, sweep * 50)  # a small batch would take no passes
    for (a, b), (measures, distance_values, from_probs) in zip(sweep, results, strict=False):
        check_pair(a, b, result=measures)
        assert_close(
            distance_values, compute_reference_distances(softmax(a), softmax(b)), 1e-4, atol=1e-30
        )
        assert_close(from_probs, measures[0][0], atol=1e-9)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.slow
def test_unrolled_tiles_pass_the_sweep(dtype, monkeypatch):
    monkeypatch.setattr(backends, "UNROLLED_MIN_ELEMENTS", 0)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(backends, "CUDA_PLATFORM", "cpu")
        monkeypatch.setattr(backends, "UNROLLED_TILE_SIZES", (4, 2))

    def compute_measures(a, b):
        from_probs = ji.kl_divergence(jax.nn.softmax(a.astype("float32")), ji.Categorical(logits=b))
        return all_measures(a, b), on_logits(ji.kl_divergence, a, b, temperature=2.0), from_probs

    sweep = [
        tuple(np.asarray(z).astype(dtype) for z in make_pair(kind, 301, distance, RNG))
        for kind in KINDS
        for distance in (1e-6, 0.3, 100)
    ]
    with ji.kernel_backend("xla"):
        results = run_batch(compute_measures, sweep * 50, dtype)
    for (a, b), (measures, tempered, from_probs) in zip(sweep, results, strict=False):
        check_pair(a, b, result=measures, grad_rtol=max(1e-5, float(jnp.finfo(dtype).eps)))
        assert_close(tempered, categorical_kl(softmax(a, 2), softmax(b, 2))[0], atol=1e-37)
        assert_close(from_probs, measures[0][0], atol=1e-9)


@pytest.mark.usefixtures("mosaic_interpreter")
@pytest.mark.slow
def test_kernels_pass_the_sweep():
    check_sweep(300, [1e-6, 0.3])


@pytest.mark.usefixtures("mosaic_interpreter")
@pytest.mark.slow
def test_kernels_support_ragged_half_precision_rows_with_masks_and_temperatures():
    a = 3 * RNG.normal(size=(5, 515))
    a, b = (jnp.asarray(z, jnp.bfloat16) for z in (a, a + 0.03 * RNG.normal(size=a.shape)))
    b = b.at[4, 300].set(np.nan)
    mask, temperatures, labels = RNG.random(a.shape) < 0.8, f32([1, 2, 0.5, 7, 1]), np.arange(5)
    mask[0, 256:], mask[:, :5], mask[4] = False, True, True

    def compute_measures(a, b):
        p, q = (ji.Categorical(logits=z, where=mask, temperature=temperatures) for z in (a, b))
        return ji.kl_divergence(p, q), ji.surprisal(q, labels), q.log_normalizer()

    results = np.array(jax.jit(compute_measures)(a, b))
    tempered = [np.where(mask, np.float64(z), -INF)[:4] / temperatures[:4, None] for z in (a, b)]
    p, q = (special.softmax(z, 1) for z in tempered)
    expected = (
        special.rel_entr(p, q).sum(1),
        -np.log(q.diagonal()),
        special.logsumexp(tempered[1], 1),
    )
    assert_close(results[:, :4], expected)
    assert np.isnan(results[:, 4]).all()


@pytest.mark.usefixtures("mosaic_interpreter")
@pytest.mark.parametrize("weight", [0.5, 0.125])
@pytest.mark.slow
def test_jensen_shannon_kernels(weight):
    sweep = [tuple(map(f32, make_pair("masked", 300, d, RNG))) for d in [1e-6, 1e-2, 0.7, 3]]
    step = jax.value_and_grad(
        lambda a, b: on_logits(lambda p, q: ji.js_divergence(p, q, weight=weight), a, b), (0, 1)
    )
    for pair, (value, gradients) in zip(sweep, run_batch(step, sweep), strict=True):
        expected, expected_gradients, _ = compute_mixture_information(
            [softmax(z) for z in pair], [weight, 1 - weight]
        )
        assert_close(value, expected)
        assert_close_in_norm(np.array(gradients), expected_gradients, 2e-5)


@pytest.mark.gpu
@pytest.mark.usefixtures("mosaic_interpreter")
@pytest.mark.parametrize("class_count", [4096, 20_001])
def test_kernels_pass_the_sweep_on_a_vocabulary(class_count):
    check_sweep(class_count, [1e-6, 0.3], ["max perturbed", "flat", "q alone masked with -1e9"])


def count_kernels(function, *args, backend="mosaic_gpu", platform="cuda"):
    with ji.kernel_backend(backend):
        lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
    return lowered.as_text().count("custom_call @mosaic_gpu")


def compute_kl(a, b):
    return on_logits(ji.kl_divergence, a, b)


@pytest.mark.parametrize(
    ("measure", "kernel_count", "class_count", "dtype"),
    [
        (ji.kl_divergence, 1, 50_257, "float32"),
        (lambda p, q: ji.blockwise_sum(ji.kl_divergence, p, q), 1, 32_000, "bfloat16"),
        (ji.cross_entropy, 1, 1000, "bfloat16"),
        (lambda p, q: ji.entropy(p) + ji.surprisal(q, 3), 2, 1000, "float16"),
        (lambda p, q: q.log_normalizer(), 1, 1000, "float32"),
        (ji.js_divergence, 2, 1000, "bfloat16"),
        (lambda p, q: ji.js_divergence(p, q, weight=0.1), 2, 1000, "bfloat16"),
        (lambda p, q: ji.renyi_divergence(p, q, 2.0), 6, 1000, "bfloat16"),
        (ji.total_variation, 3, 1000, "bfloat16"),
        (ji.hellinger_distance, 2, 1000, "bfloat16"),
        (ji.jeffreys_divergence, 1, 1000, "bfloat16"),
    ],
)
def test_kernels_lower_for_cuda(measure, kernel_count, class_count, dtype):
    logits = jax.ShapeDtypeStruct((4099, class_count), dtype)
    step = jax.value_and_grad(lambda a, b: on_logits(measure, a, b, temperature=2.0).sum(), (0, 1))
    assert count_kernels(step, logits, logits) == kernel_count


def test_jeffreys_divergence_merges_tiles(small_tiles):
    a, b = f32(RNG.normal(size=(2, 8, 18)))
    p, q = (special.softmax(np.float64(x), -1) for x in (a, b))
    actual = jax.jit(lambda a, b: on_logits(ji.jeffreys_divergence, a, b))(a, b)
    assert_close(actual, ((p - q) * np.log(p / q)).sum(-1))


def test_mosaic_is_used_only_where_it_is_selected_and_applies():
    large, small = (jax.ShapeDtypeStruct((count, 1024), "float32") for count in (1024, 8))
    assert count_kernels(jax.vmap(compute_kl), large, large) == 1
    assert count_kernels(compute_kl, small, small) == 0
    assert count_kernels(compute_kl, large, large, backend="xla") == 0
    assert count_kernels(compute_kl, large, large, platform="tpu") == 0
    is_verified = backends.get_compute_capability() in backends.VERIFIED_GPU_GENERATIONS
    assert count_kernels(compute_kl, large, large, backend="auto") == is_verified
    with pytest.raises(ValueError, match="`name`"):
        ji.kernel_backend("triton")


def test_mosaic_runs_on_each_shard_inside_shard_map():
    mesh = jax.sharding.AbstractMesh((4,), ("x",))
    logits = jax.ShapeDtypeStruct((4096, 1024), "float32", sharding=jax.NamedSharding(mesh, P("x")))
    step = jax.grad(lambda a, b: compute_kl(a, b).sum())
    assert (
        count_kernels(
            jax.shard_map(step, mesh=mesh, in_specs=P("x"), out_specs=P("x")), logits, logits
        )
        == 1
    )
    assert count_kernels(step, logits, logits) == 0
