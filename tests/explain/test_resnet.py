"""A real network on real photos."""

import jax
import numpy as np
import pytest

from examples.networks import resnet18
from jaxinfo import explain

pytestmark = pytest.mark.download

CATS, ESPRESSO = range(281, 286), 967


def compute_last_stage_map(weights, image, label):
    model = jax.tree_util.Partial(resnet18.logits, weights)
    layers = explain.layer_saliency(model, image, ["stage4"], from_logits=True, target=label)
    return np.asarray(explain.heatmap(layers, image.shape[:2]))


@pytest.mark.slow
def test_heatmap_localizes_each_class_and_depends_on_head_weights():
    data = pytest.importorskip("skimage.data")
    weights = resnet18.load()
    halves = [resnet18.prepare(photo) for photo in (data.chelsea(), data.coffee())]
    cat, coffee = (int(jax.jit(resnet18.logits)(weights, half).argmax()) for half in halves)
    assert cat in CATS and coffee == ESPRESSO
    image = np.concatenate(halves, 1)
    for label, half in [(cat, np.s_[:, :224]), (coffee, np.s_[:, 224:])]:
        heatmap = compute_last_stage_map(weights, image, label)
        assert heatmap[half].clip(0).sum() > 0.8 * heatmap.clip(0).sum()

    kernel, bias = weights["fc"]
    rng = np.random.default_rng(0)
    shuffled = [
        weights | {"fc": (rng.permuted(np.asarray(kernel), axis=0), bias)} for _ in range(8)
    ]
    maps = [compute_last_stage_map(other, image, coffee).ravel() for other in shuffled]
    assert np.corrcoef(heatmap.ravel(), maps)[0, 1:].mean() < 0.5
