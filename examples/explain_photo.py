"""Explain ResNet-18's predictions: python examples/explain_photo.py [photo] [--classes ...]"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook
from networks import resnet18
from PIL import Image
from sklearn import datasets

import jaxinfo as ji

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo", nargs="?", help="by default a portrait and a flower side by side")
parser.add_argument("--classes", type=int, nargs="+", help="ImageNet class numbers")
parser.add_argument("--layers", nargs="+", default=["stage3", "stage4"], help="of stage1 to 4")
arguments = parser.parse_args()

model = jax.tree_util.Partial(resnet18.logits, resnet18.load())
predict = jax.jit(lambda model, image: model(image))
if arguments.photo:
    image = resnet18.prepare(Image.open(arguments.photo))
    top_classes = np.argsort(-predict(model, image))[:2].tolist()
else:
    portrait = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    halves = [resnet18.prepare(x) for x in (portrait, datasets.load_sample_image("flower.jpg"))]
    image = np.concatenate(halves, axis=1)
    top_classes = [int(predict(model, half).argmax()) for half in halves]

classes = arguments.classes or top_classes
figure, axes = plt.subplots(
    1, len(classes), figsize=(6 * len(classes), 3.6), layout="constrained", squeeze=False
)
for label, ax in zip(classes, axes[0], strict=True):
    layers = ji.explain.layer_saliency(
        model, image, arguments.layers, from_logits=True, target=label
    )
    total = layers[arguments.layers[-1]].total
    print(f"Class {label}: {total:.2f} nats, in {[int(s.steps) for s in layers.values()]} steps")
    ji.plot.saliency_overlay(image, layers, ax=ax).set_title(
        f"ImageNet class {label}: {total:.1f} nats"
    )
figure.savefig("explain_photo.png", dpi=90)
