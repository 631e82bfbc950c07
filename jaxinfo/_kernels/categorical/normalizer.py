"""The softmax normalizer of categorical rows, and the log-probabilities that follow from it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxinfo._core.arrays import pad_rank, upcast_half
from jaxinfo._core.tracing.sharding import is_sharded
from jaxinfo._kernels.categorical.derivatives import Perturbed, define_measure, make_row_factor
from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    PerClass,
    PerRow,
    mask_invalid_rows,
    row_sum,
)
from jaxinfo._kernels.tiles import ReduceTiles

type Labels = Int[Array, "*#batch 1"]


class Normalizer(NamedTuple):
    """The sum of the unnormalized probabilities, in two parts so that no precision is lost."""

    row_max: PerRow
    fraction: PerRow  # the sum of those below 1
    tie_count: PerRow  # the count of those equal to 1

    @property
    def excess(self) -> PerRow:
        """The sum minus 1; 0 for a padding row."""
        excess = self.fraction + jnp.maximum(self.tie_count - 1, 0)
        return mask_invalid_rows(excess, self.row_max)


def _split_masses(p: CategoricalParams, row_max: PerRow) -> tuple[PerClass, PerClass]:
    """The fractional and integer parts of the unnormalized probabilities. Ties have a part of 1.

    The fractional part carries the derivative of every class.
    """
    masses = p.masses(row_max)
    integer = jnp.floor(masses)  # a CPU fuses `floor` into a sum, unlike `==`
    return masses - integer, integer


def summarize_normalizer(p: CategoricalParams) -> Normalizer:
    p = p.upcast()
    row_max = p.row_max()
    fraction = row_sum(_split_masses(p, row_max)[0])
    # Summing the ties themselves would make a CPU store them.
    return Normalizer(row_max, fraction, jnp.floor(row_sum(p.masses(row_max)) - fraction + 0.5))


def merge_normalizers(tiles: Normalizer, p: CategoricalParams) -> Normalizer:
    p = p.upcast().with_values(tiles.row_max)
    row_max = p.row_max()
    fractions, ties = (x * tiles.tie_count for x in _split_masses(p, row_max))
    fractions += p.masses(row_max) * tiles.fraction
    return Normalizer(row_max, row_sum(fractions), row_sum(ties))


class _Statistics(NamedTuple):
    value: PerRow
    row_max: PerRow
    excess: PerRow


def _compute_log_normalizer(
    reduce_tiles: ReduceTiles, p: CategoricalParams, perturbed: Perturbed
) -> _Statistics:
    normalizer = reduce_tiles(summarize_normalizer, merge_normalizers, p)
    shift = p.fill_impossible(normalizer.row_max)
    shift = shift if p.temperature is None else shift / upcast_half(p.temperature)
    return _Statistics(shift + jnp.log1p(normalizer.excess), normalizer.row_max, normalizer.excess)


def _differentiate_log_normalizer(p: CategoricalParams, statistics: _Statistics) -> PerClass:
    return p.masses(statistics.row_max) * (1 / (1 + statistics.excess))


def _compute_excess(
    reduce_tiles: ReduceTiles, p: CategoricalParams, row_max: PerRow, perturbed: Perturbed
) -> tuple[PerRow]:
    return (reduce_tiles(summarize_normalizer, merge_normalizers, p).excess,)


def _is_label(p: CategoricalParams, labels: Labels) -> Bool[Array, "*batch classes"]:
    return pad_rank(jnp.arange(p.class_count, dtype=labels.dtype), labels.ndim) == labels


def _select_label(p: CategoricalParams, labels: Labels) -> PerRow:
    if is_sharded((p, labels)):  # indexing would gather classes that are split over devices
        return row_sum(jnp.where(_is_label(p, labels), p.values, 0))
    return jnp.take_along_axis(p.values, labels, -1, mode="clip", wrap_negative_indices=False)


class _Surprisal(NamedTuple):
    value: PerRow
    row_max: PerRow
    total: PerRow
    complement: PerRow  # the unnormalized probability of all classes but the label


def _compute_surprisal(
    reduce_tiles: ReduceTiles, p: CategoricalParams, labels: Labels, perturbed: Perturbed
) -> _Surprisal:
    """A negative label represents any label outside the support."""
    normalizer = reduce_tiles(summarize_normalizer, merge_normalizers, p)
    row_max, excess = normalizer.row_max, normalizer.excess
    label = p.with_values(_select_label(p, labels)).upcast()
    log_odds = jnp.where(label.support & (labels >= 0), label.log_odds(row_max), -jnp.inf)
    value = jnp.where(row_max == p.impossible, 0, jnp.log1p(excess) - log_odds)
    return _Surprisal(value, row_max, 1 + excess, excess + (1 - label.masses(row_max)))


def _differentiate_surprisal(
    p: CategoricalParams, labels: Labels, statistics: _Surprisal
) -> PerClass:
    """p − one_hot(label), with 1 − p summed over the other classes, for accuracy near p = 1."""
    value, row_max, total, complement = statistics
    if p.are_probs:
        at_label, off_label = (
            complement / p.fill_impossible(p.values),
            1 / p.fill_impossible(row_max),
        )
    else:
        at_label, off_label = complement, p.masses(row_max)
    factor = make_row_factor(value, jnp.isfinite(value) & (row_max != p.impossible)) / total
    return jnp.where(_is_label(p, labels), -at_label, off_label) * factor


# The logsumexp of the tempered logits; 0 for a padding row.
log_normalizer = define_measure(
    _compute_log_normalizer, [_differentiate_log_normalizer], is_shift_invariant=False
)
# `Normalizer.excess`, given the largest logit, which is treated as a constant.
normalizer_excess = define_measure(_compute_excess, [lambda p, row_max, _: p.masses(row_max), None])
surprisal = define_measure(_compute_surprisal, [_differentiate_surprisal, None])
