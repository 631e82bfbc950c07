"""Layer saliency, heatmaps, deletion and insertion curves, and Babiker and Goebel's method."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import jaxinfo as ji
from jaxinfo import explain
from tests.helpers import assert_close, assert_close_in_norm, f32

RNG = np.random.default_rng(0)
FIRST, SECOND, THIRD = (f32(RNG.normal(size=shape)) for shape in [(8, 5), (6, 8), (3, 6)])
STAGES = [lambda x: jnp.tanh(FIRST @ x), lambda h: jax.nn.softplus(SECOND @ h), lambda h: THIRD @ h]
X, KEY = f32(RNG.normal(size=5)), jax.random.key(0)


def assert_completeness(saliency, logits_of, label):
    start, end = (special.log_softmax(np.float64(logits_of(x)))[label] for x in (0 * X, X))
    assert_close(saliency.total, end - start, 1e-4)
    assert_close(saliency.attribution.sum(), end - start, 0.01)


def test_layer_saliency_matches_manually_split_model():
    def tapped(x, tap):
        return STAGES[2](tap("second", STAGES[1](tap("first", STAGES[0](x)))))

    options = {"from_logits": True, "target": 1}
    expected = explain.kl_saliency(
        lambda h: STAGES[2](STAGES[1](h)), STAGES[0](X), baseline=STAGES[0](X * 0 + 1), **options
    )
    named = explain.layer_saliency(tapped, X, ["first", "second"], baseline=1, **options)
    numbered = explain.layer_saliency(STAGES, X, [0], baseline=1, **options)
    for result in (named["first"], numbered[0]):
        assert_close_in_norm(result.attribution, expected.attribution)
    assert_close(named["second"].total, expected.total)
    with pytest.raises(ValueError, match=r"third.*first.*second"):
        explain.layer_saliency(tapped, X, ["third"], **options)


@jax.numpy_rank_promotion("allow")
def test_equinox_model():
    model = eqx.nn.MLP(5, 3, 16, 2, key=KEY)
    assert_completeness(explain.kl_saliency(model, X, from_logits=True, target=2), model, 2)
    chain = eqx.nn.Sequential([model, eqx.nn.Lambda(jnp.tanh), eqx.nn.Linear(3, 4, key=KEY)])
    assert_completeness(
        explain.layer_saliency(chain.layers, X, [1], from_logits=True, target=2)[1], chain, 2
    )


@jax.numpy_rank_promotion("allow")
@pytest.mark.slow
def test_flax_model_with_intercepted_layers():
    module = linen.Sequential([linen.Dense(16), linen.gelu, linen.Dense(3)])
    variables = module.init(KEY, X)
    model = jax.tree_util.Partial(module.apply, variables)
    assert_completeness(explain.kl_saliency(model, X, from_logits=True, target=0), model, 0)

    def tapped(x, tap):
        def intercept(call, args, kwargs, context):
            return tap(context.module.name, call(*args, **kwargs))

        with linen.intercept_methods(intercept):
            return model(x)

    result = explain.layer_saliency(tapped, X, ["layers_0"], from_logits=True, target=0)
    assert_completeness(result["layers_0"], model, 0)


@pytest.mark.slow
def test_informative_columns_rank_first():
    table = f32(RNG.normal(size=(600, 20)))
    labels = table[:, [3, 11, 17]] @ [2, -2, 2] + RNG.logistic(size=600) > 0

    def classifier(weights, x):
        return ji.Bernoulli(logits=x @ weights)

    model = jax.tree_util.Partial(
        classifier, ji.fit_model(classifier, np.zeros(20), table, labels).params
    )
    nats = jax.vmap(lambda x: explain.kl_saliency(model, x).attribution)(table)
    assert set(np.argsort(-nats.mean(0))[:3].tolist()) == {3, 11, 17}


@pytest.mark.parametrize(
    ("feature_shape", "shape"),
    [((4, 4, 5), (8, 8)), ((7, 7, 64), (30, 40)), ((6, 8, 3), (6, 8)), ((5, 3), (5,))],
)
def test_heatmap_infers_channel_axis(feature_shape, shape):
    attribution = RNG.normal(size=feature_shape)
    expected = explain.heatmap(attribution.sum(-1), shape)
    for layout in attribution, np.moveaxis(attribution, -1, 0):
        assert_close_in_norm(explain.heatmap(layout, shape), expected)


@pytest.mark.parametrize(
    ("feature_shape", "shape"), [((8, 8, 8), (16, 16)), ((7, 7, 8), (30, 40)), ((5, 4), (20,))]
)
def test_ambiguous_channel_axis_raises(feature_shape, shape):
    with pytest.raises(ValueError, match="channel_axis"):
        explain.heatmap(np.ones(feature_shape), shape)


def test_heatmap_preserves_total_and_position():
    attribution = np.zeros((4, 6, 3))
    attribution[0, 5], attribution[2, 1, 0] = 1, -0.5
    for shape in [(30, 50), (2, 3)]:
        heatmap = explain.heatmap(attribution, shape)
        assert_close(heatmap.sum(), 2.5)
        assert heatmap[0, -1] == heatmap.max()
    assert_close(
        explain.heatmap(attribution.transpose(2, 0, 1), (4, 6), channel_axis=0), attribution.sum(-1)
    )
    assert_close(
        explain.heatmap({"a": np.ones((2, 2)), "b": np.ones((1, 1, 8))}, (2, 2)),
        np.full((2, 2), 1.5),
    )
    ax = Figure().subplots()
    assert ji.plot.saliency_overlay(np.zeros((4, 6, 3), np.uint8), attribution, ax=ax) is ax
    assert_close(ax.images[-1].get_array(), attribution.sum(-1))


def test_deletion_and_insertion_auc_follow_score_order():
    image, weights = np.ones((2, 2, 3)), f32([[3, 0], [1, -1]])

    def model(x):
        return ji.Bernoulli(logits=(x.mean(-1) * weights).sum())

    deleted, inserted = special.expit([[3, 0, -1, -1, 0], [0, 3, 4, 4, 3]])
    assert_close(explain.deletion_auc(model, image, weights), np.trapezoid(deleted) / 4)
    assert_close(explain.insertion_auc(model, image, weights), np.trapezoid(inserted) / 4)
    assert_close(
        explain.deletion_auc(model, image, weights, target=0), 1 - np.trapezoid(deleted) / 4
    )
    with pytest.raises(ValueError, match="heatmap"):
        explain.deletion_auc(model, image, np.ones((7, 7)))


def t_sne_loss_and_gradient(points, embedding, perplexity):
    """Equations 1, 4 and 5 of van der Maaten and Hinton (2008), for points on a line."""
    is_other = ~np.eye(len(points), dtype=bool)

    def compute_conditional(i):
        def compute_probs(precision):
            logits = -precision * (points - points[i]) ** 2
            return special.softmax(np.where(is_other[i], logits, -np.inf))

        def excess(precision):
            return stats.entropy(compute_probs(precision)) - np.log(perplexity)

        is_reached = excess(0) > 0 > excess(50)
        return compute_probs(optimize.brentq(excess, 0, 50) if is_reached else 50 * (excess(0) > 0))

    conditional = np.array([compute_conditional(i) for i in range(len(points))])
    p, differences = (
        (conditional + conditional.T) / (2 * len(points)),
        embedding[:, None] - embedding,
    )
    kernel = is_other / (1 + differences**2)
    q = kernel / kernel.sum()
    return special.rel_entr(p, q).sum(), 4 * ((p - q) * differences * kernel).sum(1)


@pytest.mark.parametrize("perplexity", [2, 4.5, 30])
def test_affinity_saliency_matches_t_sne_gradient(perplexity):
    maps, scores = f32(RNG.random((4, 4, 7))), f32(RNG.normal(size=6))
    kl, z = t_sne_loss_and_gradient(np.eye(6)[2], np.float64(scores), perplexity)
    alpha = (z - z.mean()) / z.std()
    result = explain.affinity_saliency(maps, scores, 2, perplexity=perplexity)
    assert_close(result.kl, kl, 1e-4)
    assert_close_in_norm(result.alpha, alpha, 1e-4)
    assert_close(result.map, np.einsum("hwi,j->hw", maps, np.abs(alpha)), 1e-4)


def test_normalized_affinity_map_is_class_independent():
    maps, scores = f32(RNG.random((4, 4, 7))), f32(RNG.normal(size=50))
    result = jax.vmap(lambda label: explain.affinity_saliency(maps, scores, label))(jnp.arange(50))
    assert np.ptp(result.alpha, axis=0).min() > 0
    normalized = result.map / result.map.max((1, 2), keepdims=True)
    assert_close(normalized, np.broadcast_to(maps.sum(-1) / maps.sum(-1).max(), (50, 4, 4)))
