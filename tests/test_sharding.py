"""Four devices give the same result as one, and gather no array of the size of the data."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import jaxinfo as ji
from jaxinfo._kernels import backends
from tests.helpers import assert_close, assert_close_in_norm, f32

RNG, ROW_COUNT = np.random.default_rng(0), 2048
POINTS = f32(RNG.normal(size=(ROW_COUNT, 3)) + 5 * RNG.integers(2, size=(ROW_COUNT, 1)))
LOGITS, LABELS = f32(RNG.normal(size=(2, ROW_COUNT, 64))), RNG.integers(40, size=ROW_COUNT)
LOGITS[:, :, 44:], LOGITS[0, 5] = -np.inf, -np.inf  # one shard is masked, and a row is padding
KERNEL = f32(RNG.normal(size=(3, 256)))


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduces `block_elements`, so that the logits of KERNEL span several blocks on each device."""
    monkeypatch.setattr(backends, "CPU", backends.CPU._replace(block_elements=1 << 14))


def make_mesh(mode):
    kind = AxisType.Auto if mode == "automatic" else AxisType.Explicit
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))


def check_sharded(
    function,
    args,
    spec,
    mode,
    per_shard=None,
    out_specs=P(),  # noqa: B008
    rtol=1e-5,
    max_gather_size=ROW_COUNT // 4,
):
    mesh, expected = make_mesh(mode), jax.jit(function)(*args)
    if mode == "manual":
        function = jax.shard_map(
            per_shard or function, mesh=mesh, in_specs=spec, out_specs=out_specs
        )
    args = jax.device_put(args, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*args).compile()
    for result, expected_leaf in zip(
        *map(jax.tree.leaves, (program(*args), expected)), strict=True
    ):
        assert_close_in_norm(result, expected_leaf, rtol)
    for line in re.findall(r"= (.*?) all-(?:gather|to-all)", program.as_text()):
        sizes = [
            math.prod(map(int, filter(None, s.split(",")))) for s in re.findall(r"\[(.*?)\]", line)
        ]
        assert max(sizes) < max_gather_size, line


def compute_softmax_measures(a, b, wrap=lambda d: d, labels=LABELS):
    def values(b):
        p, q = wrap(ji.Categorical(logits=a)), wrap(ji.Categorical(logits=b, temperature=2.0))
        pairs = ji.kl_divergence, ji.cross_entropy, ji.js_divergence
        return [*(f(p, q) for f in pairs), ji.entropy(q), q.log_prob(labels)]

    return values(b), jax.grad(lambda b: sum(values(b)).sum())(b)


def compute_row_measures(a, b, x):
    mixture = ji.Mixture([0.5, 0.5], ji.MultivariateNormal(np.eye(3)[:2], np.eye(3)))
    gaussians = ji.kl_divergence(ji.DiagonalNormal(x, 1.0), ji.DiagonalNormal(np.zeros(3), 2.0))
    kernel = np.tile(KERNEL, 4)  # two blocks of logits on each device
    fused = jax.grad(lambda x: ji.entropy(ji.LinearCategorical(x, kernel)).sum())(x)
    densities = mixture.log_prob(x), ji.StudentT(3, 0, 1).log_prob(x)
    return compute_softmax_measures(a, b, labels=3), densities, gaussians, fused


@pytest.mark.parametrize("mode", ["automatic", "explicit", "manual"])
@pytest.mark.slow
def test_measures_and_densities_by_rows(mode):
    check_sharded(compute_row_measures, (*LOGITS, POINTS), P("x"), mode, out_specs=P("x"))


@pytest.mark.parametrize("mode", ["automatic", "explicit", "manual"])
@pytest.mark.slow
def test_softmax_measures_by_vocabulary(mode):
    def per_shard(a, b):
        return compute_softmax_measures(a, b, lambda d: ji.ShardedCategorical(d, "x"))

    check_sharded(
        compute_softmax_measures, tuple(LOGITS), P(None, "x"), mode, per_shard, (P(), P(None, "x"))
    )


@pytest.mark.parametrize(
    ("model", "data", "mode"),
    [
        (ji.Mixture.of(ji.MultivariateNormal, 2), POINTS, "explicit"),
        (ji.Mixture.of(ji.MultivariateNormal, 2), POINTS, "manual"),
        (ji.StudentT, f32(RNG.standard_t(3, ROW_COUNT)), "automatic"),
        (ji.Categorical(logits=np.zeros(40)), f32(LABELS), "explicit"),
    ],
)
@pytest.mark.slow
def test_fits_by_rows(model, data, mode):
    def summarize_fit(x, weights, **options):
        result = ji.fit(model, x, weights=weights, restarts=1, **options)
        return result.loss, result.distribution.mean(), result.converged

    weights = f32(np.arange(ROW_COUNT) >= 600)  # the first shard is all padding
    check_sharded(
        summarize_fit,
        (data, weights),
        P("x"),
        mode,
        lambda *a: summarize_fit(*a, axis_name="x"),
        rtol=1e-4,
    )


def compute_blockwise_losses(x, labels, total=lambda x: x):
    def loss(kernel, gain, reduce):
        def compute_row_loss(d, labels):
            return gain * ji.surprisal(d, labels) - ji.entropy(d)

        layer = ji.LinearCategorical(x.astype("bfloat16"), kernel)
        return total(reduce(compute_row_loss, layer, labels))

    point, summed = (KERNEL.astype("bfloat16"), 2.0), partial(ji.blockwise_sum, weights=labels > 3)
    return (
        jax.value_and_grad(loss)(*point, summed),
        jax.grad(loss, (0, 1))(*point, summed),
        jax.grad(loss, (0, 1))(*point, lambda *args: ji.blockwise_map(*args).sum()),
    )


@pytest.mark.parametrize("mode", ["automatic", "explicit", "manual"])
@pytest.mark.slow
def test_blockwise_losses_by_rows(mode, small_blocks):
    def per_shard(x, labels):
        return compute_blockwise_losses(x, labels, lambda x: jax.lax.psum(x, "x"))

    # Each device has three blocks, which overlap. The kernel's gradient is rounded to bfloat16.
    args = np.resize(POINTS, (4 * 601, 3)), np.resize(LABELS, 4 * 601)
    check_sharded(compute_blockwise_losses, args, P("x"), mode, per_shard, rtol=2**-7)


@pytest.mark.parametrize("mode", ["automatic", "explicit", "manual"])
@pytest.mark.slow
def test_layer_sharded_by_vocabulary(mode, small_blocks):
    def function(kernel, wrap=lambda d: d):
        def loss(layer):
            return ji.blockwise_sum(lambda d: ji.entropy(wrap(d)), ji.LinearCategorical(*layer))

        return jax.value_and_grad(loss)((POINTS[:601], kernel))

    def per_shard(kernel):
        return function(kernel, lambda d: ji.ShardedCategorical(d, "x"))

    check_sharded(function, (KERNEL,), P(None, "x"), mode, per_shard, (P(), (P(), P(None, "x"))))


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.slow
def test_sharded_categorical_methods(is_layer, small_blocks):
    hidden, labels = POINTS[:601], np.where(np.arange(601) % 9, 6 * LABELS[:601], -100)
    options = {"where": (np.arange(601) % 18 > 0)[:, None], "temperature": 2.0}

    def build(kernel):
        if is_layer:
            return ji.LinearCategorical(hidden, kernel, **options)
        return ji.Categorical(logits=hidden @ kernel, **options)

    def function(kernel, wrap=lambda d: d):
        def compute_loss(kernel):
            p, q = wrap(build(0.5 * kernel)), wrap(build(kernel))
            log_probs = q.log_prob(labels).clip(-1e3)
            values = log_probs, q.log_normalizer(), ji.js_divergence(p, q, weight=0.25)
            total = ji.blockwise_sum(ji.kl_divergence, p, q)
            return total + sum(values).sum(), (values, ji.entropy(q), q.mode())

        return jax.value_and_grad(compute_loss, has_aux=True)(kernel)

    def per_shard(kernel):
        return function(kernel, lambda d: ji.ShardedCategorical(d, "x"))

    check_sharded(function, (KERNEL,), P(None, "x"), "manual", per_shard, (P(), P(None, "x")))


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.slow
def test_sharded_categorical_samples(is_layer):
    logits = f32([[0, 1, -np.inf, -np.inf, 2, 0, -1, 1]])

    def sample(logits):
        layer = ji.LinearCategorical(np.zeros((1, 1)), jnp.zeros_like(logits), bias=logits[0])
        local = layer if is_layer else ji.Categorical(logits=logits)
        return ji.ShardedCategorical(local, "x").sample(jax.random.key(0), 4000)

    mesh = make_mesh("automatic")
    samples = jax.jit(jax.shard_map(sample, mesh=mesh, in_specs=P(None, "x"), out_specs=P()))(
        logits
    )
    assert_close(np.bincount(np.ravel(samples)) / 4000, special.softmax(logits[0]), 0, atol=0.025)


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
@pytest.mark.slow
def test_layer_sharded_by_position(mode, small_blocks):
    def by_position(x):
        return jax.value_and_grad(lambda x: ji.entropy(ji.LinearCategorical(x, KERNEL)).sum())(x)

    # The hidden states move between devices, but no logits do.
    check_sharded(
        by_position,
        (POINTS.reshape(2, -1, 3),),
        P(None, "x"),
        mode,
        max_gather_size=POINTS.size + 1,
    )


@pytest.mark.parametrize("mode", ["automatic", "explicit", "manual"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["rows", "vocabulary"])
@pytest.mark.slow
def test_accelerator_passes(mode, spec, accelerator):
    def function(a, b, wrap=lambda d: d):
        def kl(b):
            return ji.kl_divergence(*(wrap(ji.Categorical(logits=z)) for z in (a, b)))

        return kl(b), jax.grad(lambda b: kl(b).sum())(b)

    def by_vocabulary(a, b):
        return function(a, b, lambda d: ji.ShardedCategorical(d, "x"))

    per_shard, out_specs = (function, spec) if spec == P("x") else (by_vocabulary, (P(), spec))
    # Only a few numbers a row may be gathered.
    check_sharded(
        function,
        tuple(np.tile(LOGITS, 17)),
        spec,
        mode,
        per_shard,
        out_specs,
        max_gather_size=5 * ROW_COUNT,
    )


def test_eager_fit_on_single_device_mesh():
    mesh = jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])
    x = jax.device_put(POINTS[:, 0] ** 2, NamedSharding(mesh, P("x")))
    assert_close(ji.fit(ji.Exponential, x).distribution.rate, 1 / np.mean(POINTS[:, 0] ** 2))


def test_eager_fits_and_missing_axis_name():
    mesh = make_mesh("explicit")
    x = jax.device_put(POINTS[:, 0] ** 2, NamedSharding(mesh, P("x")))
    assert_close(ji.fit(ji.Exponential, x).distribution.rate, 1 / np.mean(POINTS[:, 0] ** 2))
    with jax.set_mesh(mesh):
        regularized = ji.fit(
            ji.Exponential, x, log_prior=lambda d: -(jnp.full(2, 50) * d.rate).sum()
        )
    assert_close(regularized.distribution.rate, ROW_COUNT / (100 + np.sum(POINTS[:, 0] ** 2)), 1e-4)
    with pytest.raises(ValueError, match="axis_name"):
        jax.jit(
            jax.shard_map(
                lambda x: ji.fit(ji.Normal, x).loss, mesh=mesh, in_specs=P("x"), out_specs=P()
            )
        )(x)
