"""The faithfulness of ResNet-18's heatmaps, compared with Grad-CAM and a random map."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import text_faithfulness
from jaxinfo import explain

STEP_COUNT = 16


@jax.jit
def predict_label(model, image):
    return model(image).argmax()


@jax.jit
def compute_last_features(model, image):
    activations = {}
    model(image, activations.setdefault)
    return activations["stage4"]


def apply_head(model, image, features):
    return model(image, lambda name, value: features if name == "stage4" else value)


@jax.jit
def compute_grad_cam(model, image, label):
    """Return the Grad-CAM map of the last stage (Selvaraju et al. 2017)."""
    features = compute_last_features(model, image)
    weights = jax.grad(lambda f: apply_head(model, image, f)[label])(features).mean(
        (0, 1), keepdims=True
    )
    return jax.image.resize(jax.nn.relu((weights * features).sum(-1)), image.shape[:2], "linear")


def compute_heatmaps(model, image, label, rng):
    shape = image.shape[:2]
    layers = explain.layer_saliency(
        model, image, ["stage3", "stage4"], from_logits=True, target=label
    )
    from_zero = explain.kl_saliency(
        jax.tree_util.Partial(apply_head, model, image),
        compute_last_features(model, image),
        from_logits=True,
        target=label,
    )
    return {
        "KL, last stage, from features of 0": explain.heatmap(from_zero, shape),
        "KL, last stage, from a grey image": explain.heatmap(layers["stage4"], shape),
        "KL, stages 3 and 4, from a grey image": explain.heatmap(layers, shape),
        "Grad-CAM": compute_grad_cam(model, image, label),
        # At the resolution of the others, since deleting scattered pixels is itself adversarial.
        "random": explain.heatmap(rng.random(layers["stage4"].attribution.shape[:2]), shape),
    }


def iter_mosaics(model, prepare):
    """Yield each ordered pair of three photos, the class of the right one, and its columns."""
    from skimage import data

    photos = [prepare(photo) for photo in (data.chelsea(), data.coffee(), data.camera())]
    for pair in itertools.permutations(photos, 2):
        yield np.concatenate(pair, 1), predict_label(model, pair[1]), np.s_[:, 224:]


def iter_photos(photo_directory, model, prepare):
    from PIL import Image

    paths = sorted(
        p
        for p in Path(photo_directory).iterdir()
        if p.suffix.lower() in Image.registered_extensions()
    )
    if not paths:
        raise SystemExit(f"There are no photos in {photo_directory}.")
    for path in paths:
        image = prepare(Image.open(path))
        yield image, predict_label(model, image), None


def print_report(photo_directory=None):
    from examples.networks import resnet18

    model = jax.tree_util.Partial(resnet18.logits, resnet18.load())
    trials = (
        iter_photos(photo_directory, model, resnet18.prepare)
        if photo_directory
        else iter_mosaics(model, resnet18.prepare)
    )
    rng, rows = np.random.default_rng(0), {}
    for image, label, target_region in trials:
        options = {"from_logits": True, "target": label, "steps": STEP_COUNT}
        for name, heatmap in compute_heatmaps(model, image, label, rng).items():
            areas = [
                compute_area(model, image, heatmap, **options)
                for compute_area in (explain.deletion_auc, explain.insertion_auc)
            ]
            positive = jnp.maximum(heatmap, 0)
            rows.setdefault(name, []).append(
                [
                    *areas,
                    positive[target_region].sum() / positive.sum() if target_region else np.nan,
                ]
            )

    print(f"### Faithfulness on {len(rows['random'])} images\n")
    print("| Map | Deletion ↓ | Insertion ↑ | Mean share | Least share |\n|---|--:|--:|--:|--:|")
    for name, result in rows.items():
        deletion, insertion, fractions = np.array(result).T
        fraction_cells = (
            "| |" if photo_directory else f"| {fractions.mean():.2f} | {fractions.min():.2f}"
        )
        print(f"| {name} | {deletion.mean():.3f} | {insertion.mean():.3f} {fraction_cells} |")
    if not photo_directory:
        text_faithfulness.print_report()
