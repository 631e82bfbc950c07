"""Register a photo to a copy of another contrast, and congeal a stack of handwritten digits."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage
from sklearn import datasets

import jaxinfo as ji

fixed = datasets.load_sample_image("china.jpg")[:, :427].mean(-1) / 255
moving = np.roll(ndimage.rotate(np.cos(5 * fixed), 10, reshape=False, mode="nearest"), 10, axis=1)
moving += 0.1 * np.random.default_rng(0).normal(size=fixed.shape)
registration = ji.align.register(fixed, moving)
print(f"Turned by {np.degrees(np.arcsin(registration.matrix[1, 0])):.3f} degrees of the true 10.")

digits = datasets.load_digits()
threes = ndimage.zoom(digits.images[digits.target == 3][:60], (1, 3, 3)).clip(0, 16)
congealed = ji.align.congeal(threes)
print(f"Variance of a pixel: {threes.var(0).mean():.2f} to {congealed.aligned.var(0).mean():.2f}.")

is_black = (np.indices(fixed.shape) // 64).sum(0) % 2 == 0
images = {
    "Both photos, before": np.where(is_black, fixed, (1 - moving) / 2).clip(0, 1),
    "after": np.where(is_black, fixed, (1 - registration.aligned) / 2).clip(0, 1),
    "The mean three, before": threes.mean(0),
    "and after": congealed.aligned.mean(0),
}
figure, axes = plt.subplots(1, 4, figsize=(14, 3.8), layout="constrained")
for ax, (title, image) in zip(axes, images.items(), strict=True):
    ax.imshow(image, cmap="gray")
    ax.set(title=title, xticks=[], yticks=[])
figure.savefig("align_images.png", dpi=90)
