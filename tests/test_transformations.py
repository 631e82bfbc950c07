"""Every loss, measure and family under each transformation that a training program applies."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chex import assert_trees_all_equal_shapes, assert_trees_all_equal_shapes_and_dtypes
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special, stats

import jaxinfo as ji
from tests.families import BY_NAME, FAMILIES
from tests.helpers import assert_close_in_norm, check_leaks, f32, map_over_shards

# Inputs that bfloat16 holds exactly. A case maps rows of them to results with the same batch axes.
INPUT = f32(np.random.default_rng(0).integers(-32, 32, size=(8, 8)) / 16)
HALF_INPUT = INPUT.astype(jnp.bfloat16)
KERNEL = f32(np.random.default_rng(1).integers(-8, 8, size=(8, 20)) / 8)
KEY = jax.random.key(0)


def make_probs(z):
    return jax.nn.softmax(z.astype("float32"))


def make_table(z, shape=(2, 4)):
    return make_probs(z).reshape(*z.shape[:-1], *shape)


def make_graph(z):
    return jnp.exp(z[..., :4].astype("float32")).reshape(*z.shape[:-1], 2, 2)


def make_labels(z):
    return jnp.where(z[..., 0] > -1, z.argmax(-1), -100)


def make_categorical(z):
    return ji.Categorical(logits=z)


def make_layer(z, **options):
    return ji.LinearCategorical(z, KERNEL, **options)


def make_normal(z):
    return ji.Normal(z[..., 0], 1 + abs(z[..., 1]))


def make_mixture(z):
    return ji.Mixture(make_categorical(z[..., :4]), ji.Normal(z[..., 4:], 1.0))


def make_top_k(z):
    log_probs, indices = jax.lax.top_k(make_categorical(z).log_probs, 3)
    return ji.TopK(indices, log_probs)


def make_policy(z):
    return ji.Transformed(ji.Normal(z[..., 0], 0.5), ji.bijectors.Tanh())


def apply_measures(p, q):
    pairs = ji.kl_divergence, ji.cross_entropy, ji.jeffreys_divergence, ji.hellinger_distance
    singles = ji.entropy(p), ji.perplexity(p), ji.renyi_entropy(p, 2.0), ji.tsallis_entropy(p, 2.0)
    return *(f(p, q) for f in pairs), *singles, ji.renyi_divergence(p, q, 0.5)


def apply_class_measures(p, q):
    return *apply_measures(p, q), ji.js_divergence(p, q), ji.total_variation(p, q)


def apply_class_methods(d, z):
    return d.log_prob(z.argmax(-1)), d.log_normalizer(), d.log_probs, d.sample(KEY), d.mode()


def sum_blockwise(z):
    labels = make_labels(z)
    total, aux = ji.blockwise_sum(
        lambda d, x: (ji.surprisal(d, x), ji.entropy(d)),
        make_layer(z, softcap=5.0),
        labels,
        weights=labels >= 0,
        has_aux=True,
    )
    return total + aux, ji.blockwise_sum(ji.entropy, make_layer(z)) + aux


def apply_table_measures(z):
    functions = (
        ji.joint_entropy,
        partial(ji.conditional_entropy, given="rows"),
        ji.mutual_information,
        ji.normalized_mutual_information,
        ji.pointwise_mutual_information,
        ji.symmetric_conditional_probability,
    )
    conditional = ji.conditional_mutual_information(make_table(z, (2, 2, 2)))
    return *(f(make_table(z)) for f in functions), conditional


def apply_graph_measures(z):
    graph = make_graph(z)
    chain, symmetric = ji.normalize(graph), graph + graph.mT
    spectral = ji.topological_entropy(graph), ji.von_neumann_entropy(symmetric)
    return ji.entropy_rate(chain), ji.stationary_distribution(chain), *spectral


# These are also differentiated.
LOSSES = {
    "logits": lambda z: apply_class_measures(make_categorical(z), make_categorical(abs(z))),
    "probs": lambda z: ji.kl_divergence(make_probs(z), make_categorical(-z)),
    "masked": lambda z: ji.entropy(ji.Categorical(logits=z, where=z > -1, temperature=2.0)),
    "class methods": lambda z: apply_class_methods(make_categorical(z), z),
    "layer": lambda z: ji.kl_divergence(make_layer(z), make_layer(-z, temperature=2.0)),
    "layer methods": lambda z: apply_class_methods(make_layer(z), z),
    "blockwise_sum": sum_blockwise,
    "indexed layer": lambda z: ji.entropy(
        make_layer(jnp.stack([z, -z], -2), where=(z[..., :2] > -1)[..., None])[..., :-1]
    ),
    "blockwise_map": lambda z: ji.blockwise_map(ji.entropy, make_layer(z)),
    "top k": lambda z: ji.kl_divergence(make_top_k(z), make_categorical(-z)),
    "sampled_kl": lambda z: ji.sampled_kl(z, -z),
    "bernoulli": lambda z: ji.cross_entropy(ji.Bernoulli(logits=z), ji.Bernoulli(logits=-z)),
    "vae": lambda z: ji.kl_divergence(ji.DiagonalNormal(z, 0.5), ji.DiagonalNormal(np.zeros(8), 1)),
    "policy": lambda z: make_policy(z).sample_and_log_prob(KEY),
    "ensemble": lambda z: ji.ensemble_information(make_categorical(jnp.stack([z, -z]))),
}
OTHER_MEASURES = {
    "normals": lambda z: apply_measures(make_normal(z), make_normal(-z)),
    "mixture": lambda z: (make_mixture(z).log_prob(z[..., 0]), make_mixture(z).sample(KEY)),
    "bounds": lambda z: (
        ji.entropy_bounds(make_mixture(z)),
        ji.kl_bounds(make_mixture(z), make_mixture(-z)),
    ),
    "monte_carlo": lambda z: (
        ji.monte_carlo_entropy(make_normal(z), key=KEY, num_samples=16),
        ji.monte_carlo_kl(make_mixture(z), make_normal(z), key=KEY, num_samples=16),
    ),
    "quadrature": lambda z: ji.quadrature_kl(make_normal(z), ji.Logistic(z[..., 2], 1.0)),
    "pairwise": lambda z: ji.pairwise_kl(
        make_categorical(z.reshape(-1, 8)), make_categorical(INPUT[:3])
    ),
    "empirical": lambda z: ji.Empirical(INPUT[0]).log_prob(z),
    "tails": lambda z: (make_mixture(z).cdf(0.5), ji.Gamma(1 + abs(z), 1.0).quantile(0.25)),
    "tables": apply_table_measures,
    "graphs": apply_graph_measures,
}


def with_gradient(function):
    def compute_total(z):
        results = jax.tree.leaves(function(z))
        return sum(x.sum() for x in results if x.dtype.kind == "f"), results

    return lambda z: jax.grad(compute_total, has_aux=True)(z)


def make_family_case(family):
    def build(arguments, z):
        zeros = 0 * z[..., 0]
        return family.build(
            **{
                name: jnp.add(*jnp.broadcast_arrays(np.asarray(value, z.dtype), expanded))
                for name, value in arguments.items()
                for expanded in [zeros.reshape(zeros.shape + (1,) * np.ndim(value))]
            }
        )

    def evaluate(z):
        d = build(family.p, z)
        samples = d.sample(KEY)
        return samples, d.log_prob(samples)

    return evaluate


CASES = (
    {name: with_gradient(function) for name, function in LOSSES.items()}
    | OTHER_MEASURES
    | {family.name: make_family_case(family) for family in FAMILIES if family.name != "Empirical"}
)


def run_on_explicit_mesh(function, z):
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        return function(jax.device_put(z, NamedSharding(mesh, P("data"))))


def export_any_batch(function):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), INPUT.dtype)
    return jax.export.export(jax.jit(function))(spec).call


def trace_checking_leaks(function):
    with check_leaks():
        return jax.jit(lambda z: function(z)).eval_shape(INPUT)


def assert_same_results(actual, expected):
    """Only a gradient is rounded to the type of the input, once for each use of that."""
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        rtol = 2**-6 if x.dtype == jnp.bfloat16 else 1e-5
        assert_close_in_norm(x, np.asarray(y, np.float64), rtol)


# Export and sharding fail while tracing, so only one family for each kind of sampler is compiled.
COMPILED_FAMILIES = "Normal", "Gamma", "Poisson", "Categorical", "MultivariateNormal", "Truncated"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_exported_and_sharded_results_agree(name):
    """One program has a symbolic batch and one device, the other a mesh and half precision."""
    function, batched = CASES[name], jax.vmap(CASES[name])
    with jax.default_matmul_precision("highest"):
        exported, expected_types = export_any_batch(function), trace_checking_leaks(function)
        sharded = run_on_explicit_mesh(jax.jit(function).lower, HALF_INPUT)
        assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(exported, INPUT), expected_types)
        assert_trees_all_equal_shapes(sharded.out_info, expected_types)
        if name not in BY_NAME or name in COMPILED_FAMILIES:
            actual = run_on_explicit_mesh(sharded.compile(), HALF_INPUT)
            assert_same_results(actual, exported(INPUT))
        # Each batch element has its own samples and sums, which the other tests of `vmap` check.
        shapes = run_on_explicit_mesh(jax.jit(batched).eval_shape, INPUT)
    assert all(x.sharding.spec[0] == "data" for x in jax.tree.leaves(shapes))
    assert all(
        len(x) == 4 for x in jax.tree.leaves(jax.eval_shape(map_over_shards(function), INPUT))
    )


LOOPS = {
    "Poisson": lambda z: (ji.Poisson(1 + abs(z)).sample(KEY), ji.Poisson(1 + abs(z)).quantile(0.3)),
    "Gamma": lambda z: (ji.Gamma(1 + abs(z), 1).sample(KEY), ji.Gamma(1 + abs(z), 1).quantile(0.3)),
    "Categorical": lambda z: (make_categorical(z).sample(KEY), make_categorical(z).quantile(0.3)),
    "Truncated": lambda z: ji.Truncated(ji.Poisson(3 + z[:, 0]), 1, 9).mean(),
    "quadrature": OTHER_MEASURES["quadrature"],
    "pairwise": OTHER_MEASURES["pairwise"],
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.slow
def test_loops_inside_shard_map_give_the_result_of_each_shard(name):
    results = map(jax.jit(LOOPS[name]), np.split(INPUT, 4))
    expected = jax.tree.map(lambda *parts: np.stack(parts), *results)
    assert_same_results(jax.jit(map_over_shards(LOOPS[name]))(INPUT), expected)


def test_fisher_information_of_a_sharded_batch():
    def compute_information(z):
        return ji.fisher_information(ji.Bernoulli(logits=z[:, 0]))[:, 0, 0]

    actual = run_on_explicit_mesh(jax.jit(compute_information), INPUT)
    assert_close_in_norm(actual, stats.logistic.pdf(INPUT[:, 0]))


def test_renyi_gradient_under_strict_promotion():
    def compute_divergence(z):
        return ji.renyi_divergence(ji.Categorical(logits=z), np.full(8, 0.125), 2.0)

    with jax.numpy_dtype_promotion("strict"):
        actual = jax.grad(compute_divergence)(INPUT[0])
    z = np.float64(INPUT[0])
    assert_close_in_norm(actual, 2 * (special.softmax(2 * z) - special.softmax(z)))
