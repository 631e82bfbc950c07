"""Faithfulness of a saliency map: the deletion and insertion curves of Petsiuk et al. (2018)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfo._core.arrays import Numbers, Scalar, add_axes
from jaxinfo._core.checks import check_count, mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import TracedFunction, check_callable
from jaxinfo._core.tracing.jit import compiled, is_eager_call
from jaxinfo._kernels.loops.items import map_items
from jaxinfo.explain.convolutions import with_channels_last
from jaxinfo.explain.inputs import read_baseline, read_floats, read_input
from jaxinfo.explain.path import MAX_STEPS
from jaxinfo.explain.prediction import (
    Model,
    Target,
    compute_divergence,
    predict_and_check,
    read_model,
    read_target,
)


@with_automatic_axes
@defer_checks
def deletion_auc(
    model: Model,
    x: Numbers,
    scores: Numbers,
    *,
    from_logits: bool = False,
    target: Any = None,
    baseline: Numbers = None,
    steps: int = 32,
) -> Scalar:
    """Return a class's mean probability as entries of `x` are deleted, highest `scores` first.

    A deleted entry takes its value from `baseline`. If the target is a distribution, or the model
    returns a density, this averages exp(−KL(target‖model)) instead.

    Args:
        model: as for `kl_saliency`, and so are `from_logits` and `baseline`.
        x: one array. Token ids are replaced by those of `baseline`.
        scores: shaped like the leading axes of `x`: a `heatmap` for `(height, width, 3)`, or one
            score per token.
        target: by default the class that the model predicts for `x`.
        steps: the number of equal parts in which the entries are replaced.

    Returns:
        The area under the curve, in [0, 1]. Lower means a more faithful map.

    Raises:
        ValueError: If the shape of `scores` is not a prefix of that of `x`, or `target` is an
            outcome of a continuous model.

    Example:
        >>> model = lambda x: jnp.stack([x[0], 1 - x[0]])
        >>> print(f"{ji.explain.deletion_auc(model, [1, 1], [9, 0], steps=2):.2f}")
        0.25
    """
    return _compute_auc(model, x, scores, from_logits, target, baseline, steps, inserts=False)


@with_automatic_axes
@defer_checks
def insertion_auc(
    model: Model,
    x: Numbers,
    scores: Numbers,
    *,
    from_logits: bool = False,
    target: Any = None,
    baseline: Numbers = None,
    steps: int = 32,
) -> Scalar:
    """Like `deletion_auc`, with the same arguments, but inserts entries of `x` into `baseline`.

    Returns:
        The area under the curve, in [0, 1]. Higher means a more faithful map.

    Example:
        >>> model = lambda x: jnp.stack([x[0], 1 - x[0]])
        >>> print(f"{ji.explain.insertion_auc(model, [1, 1], [9, 0], steps=2):.2f}")
        0.75
    """
    return _compute_auc(model, x, scores, from_logits, target, baseline, steps, inserts=True)


def _compute_auc(
    model: Model,
    x: Numbers,
    scores: Numbers,
    from_logits: bool,
    target: Any,
    baseline: Numbers,
    steps: int,
    inserts: bool,
) -> Scalar:
    check_labels({"x": x, "scores": scores}, 0)
    check_callable(model, "model")
    steps = check_count(steps, "steps", maximum=MAX_STEPS)
    source, x = x, read_input(x, model, is_array=True)
    baseline, scores = read_baseline(baseline, x, source), read_floats(scores, "scores")
    if not scores.ndim or scores.shape != x.shape[: scores.ndim]:
        raise ValueError(
            f"`scores` has shape {scores.shape}, which is not a prefix of the shape of `x`, "
            f"{x.shape}. Use `heatmap` to resize and to sum channels or a token's features, or "
            "broadcast over leading channels."
        )
    function = read_model(model, x, from_logits, with_rules=not is_eager_call())
    prediction = predict_and_check(function, x)
    if target is None and prediction.is_discrete:
        target = prediction.mode()
    outcome = read_target(target, prediction)
    if not prediction.is_discrete and isinstance(outcome, Array):
        raise ValueError("`model` returns a density, so `target` must be a distribution or None.")
    endpoints = baseline.astype(x.dtype), x
    first, last = endpoints if inserts else endpoints[::-1]
    return _integrate_curve(function, first, last, scores, outcome, steps)


@compiled("steps")
def _integrate_curve(
    model: TracedFunction,
    first: Array,
    last: Array,
    scores: Array,
    target: Target,
    steps: int,
) -> Scalar:
    ranks = jnp.argsort(jnp.argsort(-scores.ravel())).reshape(scores.shape)

    @with_channels_last
    def compute_probability(replaced_count: Array) -> Scalar:
        point = jnp.where(add_axes(ranks < replaced_count, first.ndim - ranks.ndim), last, first)
        return jnp.exp(-compute_divergence(target, model(point)))

    steps = min(steps, scores.size)
    counts = jnp.asarray(scores.size * np.arange(steps + 1) // steps)
    area = jnp.trapezoid(map_items(compute_probability, counts), counts / scores.size)
    return mask_invalid(area, jnp.isfinite(scores).all())
