"""The saliency method of Babiker and Goebel (2017, arXiv:1711.06431)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import Numbers, Scalar, as_float, upcast_half
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.constraints import positive
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import safe_sqrt, xlogy
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import read_scalar_option
from jaxinfo._kernels.categorical import CategoricalParams, kl_divergence
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.explain.inputs import read_floats
from jaxinfo.explain.prediction import read_target


class AffinitySaliency(NamedTuple):
    """The map, the standardized gradient α of shape `(classes,)`, and the KL in nats."""

    map: Float[Array, "*pixels"]
    alpha: Float[Array, " classes"]
    kl: Scalar


@with_automatic_axes
@defer_checks
def affinity_saliency(
    feature_maps: Numbers, logits: Numbers, label: Numbers, *, perplexity: Numbers = 30.0
) -> AffinitySaliency:
    """Compute Babiker and Goebel's map Σᵢ Σⱼ xᵢ·|αⱼ|, for reproducing their results.

    **Once normalized, this map is the same for every class.** The sum factorizes into the scalar
    Σⱼ |αⱼ| times the sum of the feature maps xᵢ. For a map of one class, use `kl_saliency`.

    As in t-SNE, each pair of classes gets an affinity p ∝ 1/(1 + (kᵢ − kⱼ)²) from the logits k,
    and a Gaussian affinity q from the one-hot label. α is the gradient of KL(q‖p) in k,
    standardized to mean 0 and variance 1.

    Args:
        feature_maps: of shape `(*pixels, channels)`.
        logits: the raw scores of at least 3 classes, of shape `(classes,)`.
        label: a class index.
        perplexity: sets the width of the Gaussian, as in t-SNE. A one-hot label allows only
            values from classes − 2 to classes − 1, so it is clipped to that range.

    Returns:
        An `AffinitySaliency`.

    Raises:
        ValueError: If a shape is not as above, or `label` is not a valid class index.

    Example:
        >>> ji.explain.affinity_saliency(np.ones((7, 7, 16)), [2.0, 0.0, -1.0], 0).map.shape
        (7, 7)
    """
    maps = read_floats(feature_maps, "feature_maps")
    scores = read_floats(logits, "logits")
    if maps.ndim < 2 or scores.ndim != 1 or len(scores) < 3 or jnp.ndim(as_float(label, "label")):
        raise ValueError(
            "`feature_maps` must have shape (*pixels, channels) and `logits` (classes,), with at "
            f"least 3 classes and one `label`, got {maps.shape} and {scores.shape}. Use jax.vmap "
            "for a batch."
        )
    target = read_target(label, Categorical(logits=scores))
    return _affinity_saliency(
        maps, scores, target, read_scalar_option(perplexity, "perplexity", positive, scores)
    )


def _compute_label_affinities(is_label: Any, perplexity: Scalar) -> Float[Array, "classes classes"]:
    """Return the one-hot label's affinities: other classes are at distance 1 from it, 0 apart."""
    peer_count = len(is_label) - 2

    def bisect(_: Array, bounds: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        weight = (bounds[0] + bounds[1]) / 2  # of the label, relative to any other class
        total = peer_count + weight
        is_low = jnp.log(total) - xlogy(weight, weight) / total < jnp.log(perplexity)
        return jnp.where(is_low, weight, bounds[0]), jnp.where(is_low, bounds[1], weight)

    bounds = jnp.zeros_like(perplexity), jnp.ones_like(perplexity)
    weight = lax.fori_loop(0, 60, bisect, bounds)[0]
    rows = jnp.where(jnp.eye(len(is_label), dtype=bool), 0, jnp.where(is_label, weight, 1))
    rows /= rows.sum(1, keepdims=True)
    return rows + rows.T


@compiled()
def _affinity_saliency(
    maps: Array, scores: Array, label: Any, perplexity: Scalar
) -> AffinitySaliency:
    scores, is_label = upcast_half(scores), jnp.arange(len(scores)) == label
    expected = CategoricalParams(
        _compute_label_affinities(is_label, perplexity).ravel(), are_probs=True
    )

    def compute_kl(k: Array) -> Scalar:
        affinities = jnp.where(jnp.eye(len(k), dtype=bool), 0, 1 / (1 + jnp.square(k[:, None] - k)))
        return kl_divergence(expected, CategoricalParams(affinities.ravel(), are_probs=True))

    kl, z = jax.value_and_grad(compute_kl)(scores)
    std = safe_sqrt(z.var())
    alpha = (z - z.mean()) / jnp.where(std == 0, 1, std)
    result = AffinitySaliency(upcast_half(maps).sum(-1) * jnp.abs(alpha).sum(), alpha, kl)
    return jax.tree.map(lambda x: mask_invalid(x, is_label.any() & (perplexity > 0)), result)
