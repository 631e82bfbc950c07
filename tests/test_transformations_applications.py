"""Fits, estimators and applications under sharding, export, half precision and leak checking."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinfo as ji
from jaxinfo import align, bayes, coding, decision, estimate, explain
from tests.helpers import assert_close_in_norm, check_leaks, f32, map_over_shards

KEY = jax.random.key(0)
TABLES = f32(np.random.default_rng(0).gamma(3, size=(4, 64, 3)))
KERNEL = np.float32(np.random.default_rng(0).normal(size=(3, 4)))
LOSSES = np.float32(1 - np.eye(3))
PRIOR = [0.2, 0.3, 0.5]


def line(params, x):
    return ji.Normal(params[0] + params[1] * x, 1.0)


def classify(x):
    return jnp.tanh(x @ KERNEL).sum(0)


def to_posterior(x):
    return ji.Categorical(logits=x)


def to_scores(x):
    return jnp.tanh(x[:, :1] / 9) + jnp.eye(x.shape[0], dtype=x.dtype)


def to_counts(x):
    return jnp.floor(x[:, 0])


def to_image(x):
    return x[:, :1] * jnp.sin(jnp.arange(16.0, dtype=x.dtype))[None]


def fit_normal(x):
    return ji.fit(ji.Normal, x[:, 0])


# Each takes a table of positive numbers, of shape (rows, 3).
CALLS = {
    "fit": lambda x: ji.fit(ji.Gamma, x[:, 0]),
    "fit/descent": lambda x: ji.fit(ji.Logistic, x[:, 0], weights=x[:, 1]),
    "fit/mixture": lambda x: ji.fit(ji.Mixture.of(ji.DiagonalNormal, 2), x, key=KEY, restarts=1),
    "fit_model": lambda x: ji.fit_model(line, np.zeros(2), x[:, 0], x[:, 1]),
    "bootstrap": lambda x: ji.bootstrap(fit_normal(x), x[:, 0], key=KEY, replicates=4),
    "standard_errors": lambda x: ji.standard_errors(fit_normal(x), x[:, 0]),
    "delta_method": lambda x: ji.delta_method(lambda d: d.loc / d.scale, fit_normal(x), x[:, 0]),
    "fisher_information": lambda x: ji.fisher_information(ji.Normal(x[:, 0], x[:, 1])),
    "maximum_entropy": lambda x: ji.maximum_entropy(x[:, 0], 3.0),
    "minimize_kl": lambda x: ji.minimize_kl(
        lambda z: -jnp.square(x - z).mean(), ji.Normal(0.0, 1.0), key=KEY, num_samples=8
    ),
    "bayes.beta_binomial": lambda x: bayes.beta_binomial(ji.Beta(1, 1), to_counts(x), 50),
    "bayes.dirichlet_categorical": lambda x: bayes.dirichlet_categorical(
        ji.Dirichlet(PRIOR), to_counts(x) % 3
    ),
    "bayes.gamma_poisson": lambda x: bayes.gamma_poisson(ji.Gamma(2, 1), to_counts(x)),
    "bayes.gaussian_mean": lambda x: bayes.gaussian_mean(ji.IsotropicNormal(PRIOR, 1), x, 1.0),
    "bayes.laplace": lambda x: bayes.laplace(lambda z: -jnp.square(x - z).sum(), 0.0),
    "bayes.linear_regression": lambda x: bayes.linear_regression(
        ji.IsotropicNormal([0, 0], 1), x[:, :2], x[:, 2], 1.0
    ),
    "bayes.model_probabilities": lambda x: bayes.model_probabilities(x),
    "bayes.update": lambda x: bayes.update(PRIOR, log_likelihood=x),
    "explain.affinity_saliency": lambda x: explain.affinity_saliency(x, x.mean(0), 0),
    "explain.deletion_auc": lambda x: explain.deletion_auc(classify, x, x, from_logits=True),
    "explain.insertion_auc": lambda x: explain.insertion_auc(classify, x, x, from_logits=True),
    "explain.heatmap": lambda x: explain.heatmap(x, (64,), channel_axis=-1),
    "explain.kl_saliency": lambda x: explain.kl_saliency(classify, x, from_logits=True),
    "explain.layer_saliency": lambda x: explain.layer_saliency(
        [jnp.sin, classify], x, [0], from_logits=True
    ),
    "estimate.approximate_entropy": lambda x: estimate.approximate_entropy(x[:, 0]),
    "estimate.conditional_mutual_information": lambda x: estimate.conditional_mutual_information(
        *x.T
    ),
    "estimate.differential_entropy": lambda x: estimate.differential_entropy(x),
    "estimate.discrete_entropy": lambda x: estimate.discrete_entropy(to_counts(x)),
    "estimate.donsker_varadhan": lambda x: estimate.donsker_varadhan(to_scores(x)),
    "estimate.infonce": lambda x: estimate.infonce(to_scores(x)),
    "estimate.nwj": lambda x: estimate.nwj(to_scores(x)),
    "estimate.fuzzy_entropy": lambda x: estimate.fuzzy_entropy(x[:, 0]),
    "estimate.kl_divergence": lambda x: estimate.kl_divergence(x[:, 0], x[:, 1]),
    "estimate.multiscale_entropy": lambda x: estimate.multiscale_entropy(x[:, 0], scales=2),
    "estimate.mutual_information": lambda x: estimate.mutual_information(x[:, 0], x[:, 1]),
    "estimate.mutual_information_interval": lambda x: estimate.mutual_information_interval(
        x[:, 0], x[:, 1], key=KEY
    ),
    "estimate.mutual_information_matrix": lambda x: estimate.mutual_information_matrix(x),
    "estimate.mutual_information_scores": lambda x: estimate.mutual_information_scores(
        x[:, :2], x[:, 2]
    ),
    "estimate.permutation_entropy": lambda x: estimate.permutation_entropy(x[:, 0]),
    "estimate.permutation_test": lambda x: estimate.permutation_test(
        x[:, 0], x[:, 1], key=KEY, permutations=3
    ),
    "estimate.sample_entropy": lambda x: estimate.sample_entropy(x[:, 0]),
    "estimate.select_features": lambda x: estimate.select_features(x[:, :2], x[:, 2], 1),
    "estimate.soft_mutual_information": lambda x: estimate.soft_mutual_information(
        x[:, 0], x[:, 1], bins=8
    ),
    "estimate.total_correlation": lambda x: estimate.total_correlation(x),
    "estimate.transfer_entropy": lambda x: estimate.transfer_entropy(x[:, 0], x[:, 1]),
    "decision.bayes_decision": lambda x: decision.bayes_decision(to_posterior(x), LOSSES),
    "decision.change_prior": lambda x: decision.change_prior(
        to_posterior(x), old=PRIOR, new=PRIOR[::-1]
    ),
    "decision.combine": lambda x: decision.combine([to_posterior(x), to_posterior(-x)], PRIOR),
    "decision.expected_loss": lambda x: decision.expected_loss(to_posterior(x), LOSSES),
    "decision.expected_utility": lambda x: decision.expected_utility(to_posterior(x), LOSSES),
    "coding.channel_capacity": lambda x: coding.channel_capacity(jax.nn.softmax(x)),
    "coding.expected_length": lambda x: coding.expected_length([1, 2, 2], to_posterior(x)),
    "align.congeal": lambda x: align.congeal(
        jnp.stack([to_image(x), to_image(x**0.5)]), transform="translation"
    ),
    "align.register": lambda x: align.register(
        to_image(x), to_image(x**0.5), transform="translation"
    ),
}

# These need Python values, so they are eager only.
EAGER_ONLY = {
    "compare",
    "fit_stream",
    "select_mixture",
    "decision.fit_classifier",
    "coding.huffman_code",
}
# The others need a static row count, as docs/models.md says.
EXPORTS_SYMBOLIC_ROWS = {
    *("fisher_information", "minimize_kl", "coding.expected_length"),
    *("bayes.laplace", "bayes.model_probabilities", "bayes.update"),
    *("explain.affinity_saliency", "explain.kl_saliency", "explain.layer_saliency"),
    *("estimate.donsker_varadhan", "estimate.infonce", "estimate.nwj"),
    *(name for name in CALLS if name.startswith("decision.")),
}

# These run in a host callback, which jax.export refuses.
HOST_ESTIMATORS = {
    f"estimate.{name}"
    for name in (
        *("conditional_mutual_information", "differential_entropy", "discrete_entropy"),
        *("kl_divergence", "mutual_information", "mutual_information_interval"),
        *("mutual_information_matrix", "mutual_information_scores", "permutation_test"),
        *("select_features", "total_correlation", "transfer_entropy"),
    )
}


def make_mesh():
    return jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))


def get_shapes(tree):
    return [x.shape for x in jax.tree.leaves(tree)]


def export(function, shape):
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    return jax.export.export(jax.jit(function))(argument)


def test_every_public_function_is_listed():
    names = {
        name for name in ji.__all__ if ".fitting." in getattr(getattr(ji, name), "__module__", "")
    }
    for module in align, bayes, coding, decision, estimate, explain:
        names |= {f"{module.__name__.removeprefix('jaxinfo.')}.{name}" for name in module.__all__}
    assert {x for x in names if x.islower()} == {x.partition("/")[0] for x in CALLS} | EAGER_ONLY


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_each_transformation_traces(name):
    """Compiling every cell would take minutes, so this checks types, and the next tests values."""
    call, mesh = CALLS[name], make_mesh()

    def trace_sharded(function, shape, dtype):
        argument = jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P("data")))
        with jax.set_mesh(mesh):
            return jax.jit(function).trace(argument).out_info

    with check_leaks():
        shapes = get_shapes(trace_sharded(call, (64, 3), jnp.bfloat16))
    batch = trace_sharded(jax.vmap(call), (4, 64, 3), jnp.float32)
    assert get_shapes(batch) == [(4, *shape) for shape in shapes]
    if name in HOST_ESTIMATORS:
        with pytest.raises(NotImplementedError, match="host_callbacks"):
            export(call, "64, 3")
        return
    exported = export(jax.vmap(call), "batch, 64, 3")
    assert [x.shape[1:] for x in exported.out_avals] == shapes
    if name in EXPORTS_SYMBOLIC_ROWS:
        assert len(export(call, "rows, 3").out_avals) == len(shapes)
    else:
        with pytest.raises(TypeError, match="needs static shapes"):
            export(call, "rows, 3")


def trace_on_shards(name):
    return jax.eval_shape(map_over_shards(CALLS[name]), TABLES.reshape(-1, 3))


@pytest.mark.parametrize(
    "name",
    ["fit_model", "maximum_entropy", "minimize_kl", "bayes.laplace", "coding.channel_capacity"],
)
def test_optimization_of_each_shard_names_the_remedy(name):
    with pytest.raises(ValueError, match="check_vma=False"):
        trace_on_shards(name)


def test_neighbor_search_traces_inside_shard_map():
    assert trace_on_shards("estimate.sample_entropy").shape == (4,)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ji.fit_stream(ji.Normal, [x]),
        lambda x: decision.fit_classifier(ji.Normal, x, np.arange(20) % 2),
    ],
)
def test_host_functions_refuse_tracers(call):
    with pytest.raises((TypeError, ValueError), match="runs on the host"):
        jax.eval_shape(call, np.zeros(20, np.float32))


def run_sharded(function, *args, specs):
    mesh = make_mesh()
    args = [
        jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        return jax.jit(function)(*args)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("fit", "loss"),
        ("fit_model", "params"),
        ("bayes.laplace", "log_evidence"),
        ("estimate.infonce", "real"),
    ],
)
@pytest.mark.slow
def test_sharded_calls_give_the_values_of_one_device(name, field):
    def call(x):
        return getattr(CALLS[name](x), field)

    expected = np.array([call(jnp.asarray(x)) for x in TABLES])
    assert_close_in_norm(run_sharded(jax.vmap(call), TABLES, specs=[P("data")]), expected, 1e-4)
    assert_close_in_norm(run_sharded(call, TABLES[0], specs=[P("data")]), expected[0], 1e-4)


@pytest.mark.slow
def test_a_sharded_batch_is_explained_with_weights_on_the_mesh():
    def explain_batch(images, kernel):
        def model(image):
            features = jax.lax.conv(image[None, None], kernel, (1, 1), "SAME")
            return 2.5 * jax.nn.relu(features).mean((0, 2, 3))

        return jax.vmap(lambda x: explain.kl_saliency(model, x, from_logits=True).attribution)(
            images
        )

    kernel = KERNEL.reshape(3, 1, 2, 2)
    result = run_sharded(explain_batch, TABLES, kernel, specs=[P("data"), P()])
    assert result.sharding.spec[0] == "data"
    assert_close_in_norm(result, jax.jit(explain_batch)(TABLES, kernel), 1e-4)
