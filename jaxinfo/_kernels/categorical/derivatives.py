"""Making a differentiable measure from its row statistics and its gradients in closed form.

The JVP rule saves a few numbers for each row and recomputes all else, so a gradient stores no
softmax. The rule is itself differentiable, which gives Hessians.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import pad_rank, upcast_half
from jaxinfo._core.tracing.jit import has_tangent, standard_promotion
from jaxinfo._kernels.categorical.rows import CategoricalParams, PerBatch, PerClass, PerRow, row_sum
from jaxinfo._kernels.loops.blocks import mark_saveable
from jaxinfo._kernels.tiles import compute_row_statistics, xla

# (*arguments, statistics) -> the gradient in one argument's probabilities or tempered logits
type Gradient = Callable[..., PerClass]
type Perturbed = tuple[bool, ...]  # for each argument, whether its gradient is needed
type ScoreSums = tuple[PerRow, ...]  # see `sum_scores`

_DOMINANT_PROBABILITY = 0.75


def define_measure(
    compute_statistics: Callable[..., Any],
    gradients: Sequence[Gradient | None],
    *,
    is_shift_invariant: bool = True,
) -> Callable[..., PerBatch]:
    """The measure whose value is the first field of its statistics.

    Args:
        compute_statistics: takes `(reduce_tiles, *arguments, perturbed)`.
        gradients: one for each argument. An argument with None, such as an order, is
            differentiated through `compute_statistics`.
        is_shift_invariant: whether adding a constant to a row's logits leaves the value unchanged.
    """

    def get_statistics(args: tuple[PyTree, ...], perturbed: Perturbed | None = None) -> Any:
        perturbed = perturbed or (False,) * len(args)
        return compute_row_statistics(partial(compute_statistics, perturbed=perturbed), *args)

    def evaluate_with(args: tuple[PyTree, ...], index: int, argument: Array) -> PerRow:
        return get_statistics((*args[:index], argument, *args[index + 1 :]))[0]

    @jax.custom_jvp
    def measure(*args: PyTree) -> PerBatch:
        return get_statistics(args)[0][..., 0]

    @partial(measure.defjvp, symbolic_zeros=True)
    @standard_promotion()
    def _(args: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[PerBatch, PerBatch]:
        perturbed = tuple(
            isinstance(x, CategoricalParams)
            and (has_tangent(x.values) or has_tangent(x.temperature))
            for x in tangents
        )
        statistics = jax.tree.map(mark_saveable, get_statistics(args, perturbed))
        value = statistics[0]
        upcast = [_upcast(x) for x in xla.reload(args, value)]
        tangent_out = jnp.zeros_like(value)
        for i, (tangent, gradient) in enumerate(zip(tangents, gradients, strict=True)):
            if gradient and perturbed[i]:
                tangent_out += apply_gradient(
                    upcast[i], tangent, gradient(*upcast, statistics), is_shift_invariant
                )
            elif not gradient and has_tangent(tangent):
                tangent_out += jax.jvp(partial(evaluate_with, args, i), (args[i],), (tangent,))[1]
        return value[..., 0], tangent_out[..., 0]

    def broadcast_and_measure(*args: PyTree) -> PerBatch:
        ndim = max(leaf.ndim for leaf in jax.tree.leaves(args))
        return measure(*jax.tree.map(lambda x: pad_rank(x, ndim), args))

    return broadcast_and_measure


def _upcast(argument: Any) -> Any:
    return argument.upcast() if isinstance(argument, CategoricalParams) else upcast_half(argument)


def apply_gradient(
    rows: CategoricalParams,
    tangent: CategoricalParams,
    gradient: PerClass,
    is_shift_invariant: bool = True,
) -> PerRow:
    """The derivative along `tangent`, from a gradient in the probabilities or tempered logits."""
    tangent_out = jnp.zeros((), gradient.dtype)
    if rows.temperature is not None:
        gradient *= 1 / rows.temperature
        if tangent.temperature is not None and has_tangent(tangent.temperature):
            reference = rows.row_max() if is_shift_invariant else jnp.zeros_like(rows.temperature)
            tangent_out -= row_sum(gradient * rows.log_odds(reference)) * upcast_half(
                tangent.temperature
            )
    if has_tangent(tangent.values):
        step = upcast_half(tangent.values)
        # The tangent of a −inf logit is often inf or NaN.
        step = step if rows.are_probs else jnp.where(rows.support, step, 0)
        tangent_out += row_sum(gradient * step)
    return tangent_out


def sum_scores(probs: PerClass, score: PerClass) -> ScoreSums:
    """The mean score; the same sum without any dominant class; and the mass in that sum."""
    minor = jnp.where(probs > _DOMINANT_PROBABILITY, 0, probs)
    return row_sum(probs * score), row_sum(minor * score), row_sum(minor)


def center_score(
    p: CategoricalParams, row_max: PerRow, max_prob: PerRow, score: PerClass, sums: ScoreSums
) -> PerClass:
    """The score minus its mean under p."""
    mean, minor_sum, minor_mass = sums
    # A dominant class's score is nearly the mean, so the difference comes from the other classes.
    is_dominant = (p.values == row_max) & (max_prob > _DOMINANT_PROBABILITY)
    return jnp.where(is_dominant, score * minor_mass - minor_sum, score - mean)


def differentiate_expectation(
    p: CategoricalParams, row_max: PerRow, max_prob: PerRow, score: PerClass
) -> PerClass:
    """The gradient of E_p[score] in p's values, for a score whose mean is 0."""
    return (1 / p.fill_impossible(row_max) if p.are_probs else p.masses(row_max)) * max_prob * score


def make_row_factor(value: PerRow, has_gradient: Array) -> PerRow:
    """1 for a row that has a gradient, 0 for one that has none, and NaN for a NaN row."""
    return jnp.where(jnp.isnan(value), jnp.nan, has_gradient.astype(value.dtype))
