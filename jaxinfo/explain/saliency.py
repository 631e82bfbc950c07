"""The KL saliency explainer."""

from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxinfo._core.arrays import Scalar, compute_dtype, is_traced, upcast_half
from jaxinfo._core.checks import check_choice, check_count, warn_unconverged
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import TracedFunction, check_callable
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo.distributions.base import Distribution
from jaxinfo.explain import path
from jaxinfo.explain.affine import split_affine_prefix
from jaxinfo.explain.convolutions import with_channels_last
from jaxinfo.explain.inputs import is_float, read_baseline, read_input
from jaxinfo.explain.prediction import (
    Model,
    Target,
    compute_score,
    predict_and_check,
    read_logit_target,
    read_model,
    read_target,
)
from jaxinfo.explain.rounding import estimate_sensitivity, get_half_precision_epsilon


class Saliency(NamedTuple):
    """An explanation, in nats, or in logits with `score="logit"`.

    Attributes:
        attribution: shaped like `x`. Positive where the input moves the model toward the target.
        total: what the attributions should sum to: KL(t‖model(baseline)) − KL(t‖model(x)), or
            the increase in the target's logit.
        residual: `total` minus their sum: the quadrature error.
        steps: the number of quadrature nodes.
    """

    attribution: PyTree
    total: Scalar
    residual: Scalar
    steps: Int[Array, ""]


@with_automatic_axes
@defer_checks
def kl_saliency(
    model: Model,
    x: PyTree,
    *,
    from_logits: bool = False,
    target: Any = None,
    baseline: PyTree = None,
    score: Literal["kl", "logit"] = "kl",
    steps: int | None = None,
    max_steps: int = 1024,
) -> Saliency:
    """Attribute to each entry of `x` how far it moves the prediction toward a target t, in nats.

    With F(u) = KL(t‖model(u)), entry i gets −(xᵢ − bᵢ)·∫₀¹ ∂ᵢF(b + s(x − b)) ds. These are
    integrated gradients (Sundararajan, Taly and Yan 2017) of the KL, and sum to F(b) − F(x).

    Args:
        model: maps one example to a distribution, to probabilities, or to logits. If it gives a
            batch of them, as for the tokens of a text, their KLs are summed.
        x: one example: an array or a pytree. `jax.vmap` explains a batch. Integer and boolean
            leaves stay fixed, and get 0. For token ids, use `layer_saliency`.
        from_logits: whether `model` returns logits.
        target: a class or other outcome, a distribution, or by default `model(x)`.
        baseline: b, an input with no information, which broadcasts to `x`. By default 0.
        score: "logit" attributes the target's logit instead of −F, as Captum does. Use it if the
            model already favors the target at `baseline`, where the KL saturates. `model` must
            give logits, and `target` is by default the class that it predicts for `x`.
        steps: a fixed number of points for the integral, at one gradient each. By default there
            are 32, and more are added where needed until `residual` is under 1% of `total`
            or within the model's own rounding error.
        max_steps: the most points that the default may use. Each added point costs about three
            gradients. An eager call that reaches this limit warns.

    Returns:
        A `Saliency`, whose `attribution` is shaped like `x`.

    Raises:
        ValueError: If `x` has no floating-point leaf, or the score is not finite along the path.

    Example:
        >>> model = lambda x: jnp.stack([3 * x[0], 0.0])
        >>> saliency = ji.explain.kl_saliency(model, [1.0, 5.0], from_logits=True, target=0)
        >>> print(saliency.attribution, f"{saliency.total:.4f}")
        [0.6446 0.    ] 0.6446
    """
    check_callable(model, "model")
    check_choice(score, "score", ("kl", "logit"))
    steps = None if steps is None else check_count(steps, "steps", maximum=path.MAX_STEPS)
    max_steps = check_count(
        max_steps, "max_steps", 2 * path.NODES_PER_PANEL, maximum=path.MAX_STEPS
    )
    source, x = x, read_input(x, model)
    if not any(map(is_float, jax.tree.leaves(x))):
        raise ValueError(
            "`x` must have a floating-point leaf, got dtypes "
            f"{[str(leaf.dtype) for leaf in jax.tree.leaves(x)]}. For token ids, use "
            "`layer_saliency` at their embedding. If `x` is continuous, cast it to float."
        )
    baseline = read_baseline(baseline, x, source)
    function = read_model(model, x, from_logits)
    read = read_target if score == "kl" else read_logit_target
    target = read(target, predict_and_check(function, x))
    saliency, tolerance = _compute_saliency(function, x, baseline, target, score, steps, max_steps)
    if not is_traced(saliency):
        _check_residual(saliency, np.inf if steps else float(tolerance))
    return saliency


def _check_residual(saliency: Saliency, tolerance: float) -> None:
    total, residual = float(saliency.total), float(saliency.residual)
    if not np.isfinite(residual):
        raise ValueError(
            "The score, or its gradient, is not finite between `baseline` and `x`. If "
            "the model's probabilities underflow to 0, return logits and pass from_logits=True; "
            "otherwise choose a `baseline` where the model is finite and allows the target."
        )
    if abs(residual) > tolerance:
        warn_unconverged(
            f"After {saliency.steps} steps the attributions miss {residual:.3g} of {total:.3g}. "
            "Increase `max_steps`, choose a `baseline` nearer the data, or explain a later layer. "
            "A model that is discontinuous, or uses `stop_gradient`, always leaves a residual."
        )


def _multiply_by_direction(grad: PyTree, direction: PyTree) -> PyTree:
    """An entry that equals its baseline gets 0, even if its gradient is infinite."""
    return jax.tree.map(lambda g, d: jnp.where(d == 0, d, g * d), grad, direction)


@compiled("score", "steps", "max_steps")
def _compute_saliency(
    model: TracedFunction,
    x: PyTree,
    baseline: PyTree,
    target: Target,
    score: str,
    steps: int | None,
    max_steps: int,
) -> tuple[Saliency, Scalar]:
    def upcast_leaf(point: Array, leaf: Array) -> Array:
        """Upcast a floating leaf. Replace any other with zeros, which the model never reads."""
        return (
            point.astype(upcast_half(leaf).dtype)
            if is_float(leaf)
            else jnp.zeros(leaf.shape, dtype)
        )

    dtype = compute_dtype(x)
    origin, end = (jax.tree.map(upcast_leaf, tree, x) for tree in (baseline, x))
    origin = jax.tree.map(cast_varying_like, origin, end)  # in shard_map, as `model` was traced
    direction = jax.tree.map(jnp.subtract, end, origin)

    def predict(point: PyTree) -> Distribution:
        return model(jax.tree.map(lambda u, v: u.astype(v.dtype) if is_float(v) else v, point, x))

    def interpolate(origin: PyTree, direction: PyTree, position: Scalar) -> PyTree:
        return jax.tree.map(lambda b, d: b + position.astype(d.dtype) * d, origin, direction)

    prefix, suffix = split_affine_prefix(lambda u: compute_score(score, target, predict(u)), end)
    inner_origin, inner_direction = jax.jvp(with_channels_last(prefix), (origin,), (direction,))
    find_inner_point = partial(interpolate, inner_origin, inner_direction)

    @with_channels_last
    def integrand(position: Scalar) -> tuple[PyTree, Scalar]:
        grad = jax.grad(suffix)(find_inner_point(position))
        return grad, path.sum_leaves(_multiply_by_direction(grad, inner_direction))

    @with_channels_last
    def compute_attribution(integral: PyTree) -> PyTree:
        return _multiply_by_direction(jax.vjp(prefix, origin)[1](integral)[0], direction)

    @with_channels_last
    def compute_sensitivity(position: Scalar) -> Scalar:
        prediction = lax.stop_gradient(predict(interpolate(origin, direction, position)))
        return estimate_sensitivity(partial(compute_score, score, target), prediction)

    inner_end = with_channels_last(prefix)(end)
    endpoint_inputs = jax.tree.map(lambda *xs: jnp.stack(xs), inner_origin, inner_end)
    first, last = lax.map(with_channels_last(suffix), endpoint_inputs)
    rounding = 16 * jnp.finfo(first.dtype).eps * (jnp.abs(first) + jnp.abs(last))
    if steps is None and (epsilon := get_half_precision_epsilon(model)):
        rounding += epsilon * lax.map(compute_sensitivity, jnp.linspace(0, 1, 3, dtype=dtype)).max()
    endpoints = path.Endpoints(first, last, rounding.astype(first.dtype))
    if steps is None:
        path_score = with_channels_last(lambda position: suffix(find_inner_point(position)))
        (integral, _), step_count = path.integrate_adaptive(
            path_score, jax.jit(integrand), endpoints, max_steps
        )
    else:
        integral, _ = path.integrate_fixed(integrand, steps, first.dtype)
        step_count = jnp.int32(steps)
    attribution, total = compute_attribution(integral), last - first
    saliency = Saliency(attribution, total, total - path.sum_leaves(attribution), step_count)
    return saliency, endpoints.allowed_residual
