"""timm's ResNet-18 (Wightman, Touvron and Jégou 2021) in JAX, for one channels-last image."""

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load():
    """Return the weights, with each batch normalization folded into the preceding convolution."""
    tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {"fc": (tensors["fc.weight"].T, tensors["fc.bias"])}
    for key, kernel in tensors.items():
        if kernel.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
            weights[name] = kernel.transpose(2, 3, 1, 0) * scale, bias
    return jax.device_put(weights)


def prepare(photo):
    """Convert a PIL image or an array to the network's input: 224 × 224, with 0 for gray."""
    photo = (
        Image.fromarray(photo) if isinstance(photo, np.ndarray) else ImageOps.exif_transpose(photo)
    )
    pixels = np.float32(ImageOps.fit(photo.convert("RGB"), (224, 224))) / 255
    return (pixels - MEAN) / STD


def _convolve(layer, x, stride=1):
    kernel, bias = layer
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = "NHWC", "HWIO", "NHWC"
    y = jax.lax.conv_general_dilated(
        x[None], kernel, (stride,) * 2, padding, dimension_numbers=layout
    )
    return y[0] + bias[None, None]


def logits(weights, x, tap=lambda name, features: features):
    """Return 1,000 ImageNet logits. `tap` receives "stage1" to "stage4", for `layer_saliency`."""
    x = jax.nn.relu(_convolve(weights["conv1"], x, 2))
    x = jax.lax.reduce_window(
        x, -np.inf, jax.lax.max, (3, 3, 1), (2, 2, 1), [(1, 1), (1, 1), (0, 0)]
    )
    for stage in range(1, 5):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            shortcut = weights.get(f"{block}.downsample.0")
            y = jax.nn.relu(_convolve(weights[f"{block}.conv1"], x, 2 if shortcut else 1))
            y = _convolve(weights[f"{block}.conv2"], y)
            x = jax.nn.relu(y + (_convolve(shortcut, x, 2) if shortcut else x))
        x = tap(f"stage{stage}", x)
    return x.mean((0, 1)) @ weights["fc"][0] + weights["fc"][1]
