"""Attribution to the activations of a model's intermediate layers."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import is_traced, logical_and_all
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import TracedFunction, check_callable
from jaxinfo._core.tracing.jit import is_eager_call
from jaxinfo.explain.inputs import get_array_leaves, is_scalar_baseline, read_baseline, read_input
from jaxinfo.explain.prediction import evaluate
from jaxinfo.explain.saliency import Saliency, kl_saliency

Tap = Callable[[Hashable, PyTree], PyTree]
TappedModel = Callable[[Any, Tap], Any]


def _apply_stages(stages: Sequence[Callable[[Any], Any]], x: PyTree, tap: Tap) -> Any:
    for index, stage in enumerate(stages):
        x = tap(index, stage(x))
    return x


def _collect_features(model: TappedModel, layers: tuple[Hashable, ...], x: PyTree) -> list[PyTree]:
    recorded: list[tuple[Hashable, PyTree]] = []

    def record(name: Hashable, value: PyTree) -> PyTree:
        recorded.append((name, value))
        return value

    model(x, record)
    names = [name for name, _ in recorded]
    if invalid := [layer for layer in layers if names.count(layer) != 1]:
        raise ValueError(f"`model` must tap each of {invalid} exactly once, but it taps {names}.")
    return [dict(recorded)[layer] for layer in layers]


def _apply_head(model: TappedModel, layer: Hashable, x: PyTree, features: PyTree) -> Any:
    """Evaluate `model` with `features` substituted at `layer`. XLA eliminates earlier layers."""
    return model(x, lambda name, value: features if name == layer else value)


def _check_masks(
    head: Callable[[PyTree, PyTree], Any], x: PyTree, baseline: PyTree, features: PyTree
) -> Bool[Array, ""]:
    """Check that `head`, which runs with the masks of `x`, would not differ with `baseline`'s."""

    def select_mask(baseline_leaf: Array, leaf: Array) -> Array:
        is_binary = [((v == 0) | (v == 1)).all() for v in (baseline_leaf, leaf)]
        return (
            leaf
            if baseline_leaf is leaf
            else jnp.where(logical_and_all(*is_binary), baseline_leaf, leaf)
        )

    def predict(x: PyTree, features: PyTree) -> list[Array]:
        return get_array_leaves(head(x, features))

    masked = jax.tree.map(select_mask, baseline, x)
    if not is_traced((masked, x)) and _are_equal(masked, x):
        return jnp.array(True)
    function = TracedFunction.from_callable(predict, x, features, with_rules=not is_eager_call())
    is_valid = _are_equal(evaluate(function, masked, features), evaluate(function, x, features))
    if not is_traced(is_valid) and not is_valid:
        raise ValueError(
            "`baseline` has a mask that differs from the one in `x`, and `model` reads it after "
            "the tapped layer. A mask cannot be interpolated: pass None for it in `baseline`."
        )
    return is_valid


def _are_equal(first: PyTree, second: PyTree) -> Bool[Array, ""]:
    are_equal = jax.tree.map(partial(jnp.array_equal, equal_nan=True), first, second)
    return logical_and_all(*jax.tree.leaves(are_equal))


@with_automatic_axes
@defer_checks
def layer_saliency(
    model: TappedModel | Sequence[Callable[[Any], Any]],
    x: PyTree,
    layers: Iterable[Hashable],
    *,
    baseline: PyTree = None,
    **options: Any,
) -> dict[Any, Saliency]:
    """Attribute a prediction to the features of inner layers: a `Saliency` for each named layer.

    Each is `kl_saliency` of the rest of the model, from the layer's features at `baseline` to its
    features at `x`.

    Args:
        model: either `model(x, tap)`, which passes each layer through `h = tap(name, h)`; or a
            list of stages to apply in order, whose outputs are named 0, 1, ...
        x: one example. For token ids, tap their embedding, and sum the result's last axis.
        layers: the names to explain. A skip connection around a layer keeps its value at `x`.
        baseline: an input with no information, by default 0. For token ids, give one id or one
            for each token. If `x` is a pytree, a single number does not replace its masks. A
            mask that `model` reads after a layer must be None here, or equal to the one in `x`.
        options: `from_logits`, `target`, `score`, `steps` and `max_steps`, as for `kl_saliency`.

    Returns:
        A dict from each name in `layers` to its `Saliency`.

    Raises:
        ValueError: If a name is not tapped exactly once, or a mask of `baseline` would be ignored.

    Example:
        >>> stages = [jnp.tanh, lambda h: jnp.stack([h.sum(), 0.0])]
        >>> layers = ji.explain.layer_saliency(stages, [1.0, 0.0], [0], from_logits=True)
        >>> layers[0].attribution.shape
        (2,)
        >>> table = jnp.array([[0.0, 0], [1, 0], [0, 2]])
        >>> model = lambda ids, tap: tap("words", table[ids]).sum(0)
        >>> layers = ji.explain.layer_saliency(model, [1, 2], ["words"], from_logits=True, target=0)
        >>> print(layers["words"].attribution.sum(-1))
        [ 0.6201 -1.2402]
    """
    tapped = partial(_apply_stages, model) if isinstance(model, Sequence) else model
    names = (layers,) if isinstance(layers, str | int) else tuple(layers)
    check_callable(tapped, "model")
    source, x = x, read_input(x, partial(_collect_features, tapped, names))
    is_per_leaf = len(jax.tree.leaves(x)) > 1 and not is_scalar_baseline(baseline)
    baseline = read_baseline(baseline, x, source)
    start = jax.tree.map(lambda b, leaf: b.astype(leaf.dtype), baseline, x)
    feature_fn = TracedFunction.from_callable(
        partial(_collect_features, tapped, names), x, with_rules=not is_eager_call()
    )
    endpoints = zip(names, evaluate(feature_fn, start), evaluate(feature_fn, x), strict=True)
    saliencies = {}
    for name, origin, features in endpoints:
        head = partial(_apply_head, tapped, name)
        is_valid = _check_masks(head, x, start, origin) if is_per_leaf else None
        saliencies[name] = kl_saliency(partial(head, x), features, baseline=origin, **options)
        if is_valid is not None and is_traced(is_valid):
            saliencies[name] = jax.tree.map(partial(mask_invalid, valid=is_valid), saliencies[name])
    return saliencies
