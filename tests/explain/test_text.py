"""Token ids, masks and other inputs that cannot be interpolated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxinfo import explain, plot
from tests.helpers import assert_close, f32

TABLE = f32([[0, 0], [1, 0], [0, 2], [-1, 0.5]])
OPTIONS = {"from_logits": True, "target": 0}


def bag_of_words(ids, tap=lambda name, features: features):
    return tap("e", jnp.asarray(TABLE)[ids]).sum(0)


def expected_attribution(ids, baseline):
    """The logits are a sum, so attributions are proportional to each token's logit change."""
    start, end = (
        np.float64(TABLE[x] @ [1, -1]) for x in (np.broadcast_to(baseline, len(ids)), ids)
    )
    total = special.log_expit(end.sum()) - special.log_expit(start.sum())
    return total * (end - start) / (end - start).sum()


@pytest.mark.parametrize("read", [list, np.array, jnp.array, np.uint8])
@pytest.mark.parametrize("baseline", [None, 3, [1, 3]])
def test_ids_are_explained_at_their_embedding(read, baseline):
    result = explain.layer_saliency(bag_of_words, read([1, 2]), ["e"], baseline=baseline, **OPTIONS)
    assert_close(result["e"].attribution.sum(-1), expected_attribution([1, 2], baseline or 0))


def test_batch_of_texts_under_jit():
    def explain_text(ids, baseline):
        return explain.layer_saliency(bag_of_words, ids, ["e"], baseline=baseline, **OPTIONS)[
            "e"
        ].attribution

    texts = np.array([[1, 2], [2, 2]])
    result = jax.jit(jax.vmap(explain_text, (0, None)))(texts, 3)
    assert_close(result.sum(-1), [expected_attribution(ids, 3) for ids in texts])


@pytest.mark.parametrize("kind", [bool, np.int32])
def test_scalar_baseline_does_not_replace_mask(kind):
    def model(x, tap):
        return tap("e", jnp.asarray(TABLE)[x["ids"]] * x["mask"][:, None].astype(float)).sum(0)

    x = {"ids": np.array([1, 2, 2]), "mask": np.array([1, 1, 0], kind)}
    for baseline in (3, {"ids": 3, "mask": None}):
        result = explain.layer_saliency(model, x, ["e"], baseline=baseline, **OPTIONS)
        assert_close(result["e"].attribution.sum(-1), [*expected_attribution([1, 2], 3), 0])


def test_ignored_baseline_mask_raises():
    def explain_with(baseline_mask, is_read_after_tap=True):
        def model(x, tap):
            words, mask = jnp.asarray(TABLE)[x["ids"]], x["mask"][:, None]
            return (tap("e", words) * mask if is_read_after_tap else tap("e", words * mask)).sum(0)

        x = {"ids": np.array([1, 2, 2]), "mask": np.array([1, 1, 0])}
        baseline = {"ids": 3, "mask": baseline_mask}
        return explain.layer_saliency(model, x, ["e"], baseline=baseline, **OPTIONS)["e"].total

    masks = np.array([[1, 1, 0], [1, 0, 0]])
    with pytest.raises(ValueError, match="mask that differs"):
        explain_with(masks[1])
    same, different = jax.vmap(explain_with)(masks)
    assert_close(same, expected_attribution([1, 2], 3).sum())
    assert np.isnan(different)
    expected = special.log_expit(-1) - special.log_expit(-1.5)
    assert_close(explain_with(masks[1], is_read_after_tap=False), expected)


@pytest.mark.parametrize("mask", [[1, 1, 0], np.array([1, 1, 0]), np.array([True, True, False])])
def test_integer_leaves_stay_fixed(mask):
    def model(x):
        assert x["mask"].dtype.kind in "ib"
        return (x["words"] * x["mask"][:, None].astype(float)).sum(0)

    x = {"words": TABLE[[1, 2, 3]], "mask": mask}
    result = explain.kl_saliency(model, x, **OPTIONS).attribution
    assert_close(result["words"].sum(-1), [*expected_attribution([1, 2], 0), 0])
    assert_close(result["mask"], np.zeros(3))


@pytest.mark.parametrize(
    "ids", [[1, 2], np.array([1, 2]), np.uint8([1, 2]), {"ids": np.array([True])}]
)
def test_integer_input_error_suggests_layer_saliency(ids):
    for model in (bag_of_words, lambda ids: bag_of_words(ids.astype(int))):
        with pytest.raises(ValueError, match="layer_saliency"):
            explain.kl_saliency(model, ids, **OPTIONS)


@pytest.mark.parametrize("baseline", [0.5, -1, 256])
def test_baseline_outside_id_dtype_raises(baseline):
    with pytest.raises(ValueError, match="`baseline` must be too"):
        explain.layer_saliency(bag_of_words, np.uint8([1, 2]), ["e"], baseline=baseline, **OPTIONS)


def test_tokens_are_deleted_and_inserted_in_order():
    def area(*texts):
        return np.trapezoid([special.softmax(TABLE[ids].sum(0))[0] for ids in texts]) / 3

    ids, scores = np.array([2, 1, 1]), [-1, 5, 2]
    deleted = explain.deletion_auc(bag_of_words, ids, scores, baseline=3, **OPTIONS)
    assert_close(deleted, area([2, 1, 1], [2, 3, 1], [2, 3, 3], [3, 3, 3]))
    inserted = explain.insertion_auc(bag_of_words, ids.tolist(), scores, baseline=3, **OPTIONS)
    assert_close(inserted, area([3, 3, 3], [3, 1, 3], [3, 1, 1], [2, 1, 1]))


@pytest.mark.parametrize(
    "call",
    [
        lambda n: explain.kl_saliency(jnp.tanh, [1.0, 2.0], steps=n),
        lambda n: explain.kl_saliency(jnp.tanh, [1.0, 2.0], max_steps=n),
        lambda n: explain.deletion_auc(jnp.tanh, [1.0, 2.0], [1, 2], steps=n),
        lambda n: explain.heatmap(np.ones((2, 2)), (n, n)),
    ],
)
def test_sizes_above_limit_raise(call):
    with pytest.raises(ValueError, match="at most"):
        call(10**8)


def test_each_token_is_drawn_inside_its_box():
    tokens = ["$", "x$", " word", "\n", " é"] * 60
    values = np.random.default_rng(0).normal(size=(300, 2))
    ax = plot.token_saliency(tokens, values)
    ax.figure.canvas.draw()
    assert_close(ax.collections[-1].get_array(), values.sum(-1), atol=1e-6)
    assert ax.collections[-1].norm(0) == 0.5
    for text, path in zip(ax.texts, ax.collections[-1].get_paths(), strict=True):
        box, letters = path.get_extents(ax.transData), text.get_window_extent()
        assert box.x0 <= letters.x0 <= letters.x1 <= box.x1 <= ax.bbox.x1
        assert box.y0 >= ax.bbox.y0


def test_token_count_must_match_attribution():
    layers = explain.layer_saliency(bag_of_words, [1, 2], ["e"], **OPTIONS)
    assert_close(
        plot.token_saliency(["a", "b"], layers).collections[-1].get_array(),
        expected_attribution([1, 2], 0),
    )
    with pytest.raises(ValueError, match="3 tokens"):
        plot.token_saliency(["a", "b", "c"], layers)
    with pytest.raises(ValueError, match="strings"):
        plot.token_saliency([1, 2], layers)
