"""Rows of logits or probabilities, and their normalization."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import logical_and_all, upcast_half
from jaxinfo._core.numerics.compensated import two_difference
from jaxinfo._core.numerics.derivatives import with_derivative
from jaxinfo._core.numerics.special import log_ratio

PerClass = Float[Array, "*#batch #classes"]
PerRow = Float[Array, "*#batch 1"]
PerBatch = Float[Array, "*batch"]
# Per class or per row.
Entries = Float[Array, "..."]

_MIN_LOG_ODDS = -800.0  # exp underflows to 0 above this, even in float64


def row_sum(x: PerClass) -> PerRow:
    return x.sum(-1, keepdims=True)


def compute_weighted_mean(values: PerClass, weights: PerClass, total: PerRow) -> PerRow:
    """The mean of `values` under `weights` of at most 1 that sum to `total`.

    The sum cannot overflow, even if `values` come from masks that are the most negative float.
    """
    scale = 1 << (weights.shape[-1] - 1).bit_length()
    return row_sum(weights * (values * (1 / scale))) * (scale / replace_zero_total(total))


def apply_temperature(x: Entries, temperature: Entries) -> Entries:
    """x / temperature, kept finite: many models mask with the most negative float."""
    limit = float(jnp.finfo(x.dtype).max) / 8
    return jnp.clip(x * (1 / temperature), -limit, limit)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CategoricalParams:
    """Categorical distributions in the user's parameterization, so that no precision is lost.

    Probabilities may have any positive total. `log_lo` is the rounding error of their logs.
    `was_half_precision` is set by `upcast`, for values that have at most 11 significant bits.
    """

    values: Entries
    temperature: Entries | None = None
    log_lo: Entries | None = None
    are_probs: bool = field(default=False, metadata={"static": True})
    was_half_precision: bool = field(default=False, metadata={"static": True})

    @property
    def class_count(self) -> int:
        return self.values.shape[-1]

    @property
    def impossible(self) -> float:
        """The value of a class that cannot occur."""
        return 0.0 if self.are_probs else -jnp.inf

    @property
    def support(self) -> Bool[Array, "..."]:
        # Tested on the values: exp(−104) is 0 in float32, but that class is in the support.
        return ~self.is_impossible(self.values) if self.are_probs else self.values != -jnp.inf

    def is_impossible(self, values: Array) -> Bool[Array, "..."]:
        if not self.are_probs:
            return values == -jnp.inf
        # A CPU flushes subnormal numbers to 0. A GPU keeps them, and dividing by one overflows.
        return values < jnp.finfo(upcast_half(values).dtype).tiny

    def upcast(self) -> "CategoricalParams":
        is_half = self.was_half_precision or self.values.dtype.itemsize < 4
        return replace(jax.tree.map(upcast_half, self), was_half_precision=is_half)

    def fill_impossible(self, values: Array) -> Array:
        """Replace impossible `values` by a finite placeholder, which a later select discards."""
        return jnp.where(self.is_impossible(values), float(self.are_probs), values)

    def row_max(self) -> PerRow:
        """The largest value of each row; a shift that no result depends on."""
        return lax.stop_gradient(self.values).max(-1, keepdims=True)

    def log_odds(self, reference: Entries) -> Entries:
        """log P(class) − log P(a class whose value is `reference`); 0 off the support."""
        reference = self.fill_impossible(reference)
        values = jnp.where(self.support, self.values, reference)
        log_odds = log_ratio(values, reference) if self.are_probs else values - reference
        return (
            log_odds if self.temperature is None else apply_temperature(log_odds, self.temperature)
        )

    def masses(self, row_max: Entries) -> Entries:
        """The unnormalized probabilities, P(class) / P(the most probable class)."""
        if self.are_probs:
            # Devices multiply by a reciprocal, so that a / a need not be 1.
            ratio = self.values / self.fill_impossible(row_max)
            return with_derivative(
                jnp.where((self.values == row_max) & self.support, 1, ratio), ratio
            )
        if self.temperature is None:
            return jnp.exp(self._subtract_max(row_max))
        return jnp.exp(self.clip_log_odds(row_max))

    def clip_log_odds(self, row_max: Entries) -> Entries:
        """log(`masses`) where finite, and elsewhere a finite value to multiply by 0."""
        if self.are_probs:
            return self.log_odds(row_max)
        if self.temperature is None:
            return jnp.maximum(self._subtract_max(row_max), _MIN_LOG_ODDS)
        floor = _MIN_LOG_ODDS * lax.stop_gradient(self.temperature)
        return jnp.maximum(self._subtract_max(row_max), floor) * (1 / self.temperature)

    def _subtract_max(self, row_max: Entries) -> Entries:
        if self.was_half_precision:
            return self.values - self.fill_impossible(row_max)
        # Without a minimum between them, XLA fuses a product that made the values with this
        # subtraction, unrounded, and the largest logit no longer gives exactly 0.
        clipped = jnp.minimum(self.values, float(jnp.finfo(self.values.dtype).max))
        return clipped - self.fill_impossible(row_max)

    def with_values(self, values: Entries) -> "CategoricalParams":
        return replace(self, values=values, log_lo=None)


def make_binary_params(total: Array | float, part: Array) -> CategoricalParams:
    """The odds (total − part) : part, exactly."""
    full, part = lax.optimization_barrier(
        jnp.broadcast_arrays(jnp.asarray(total, part.dtype), part)
    )
    complement, error = two_difference(full, part)
    # Only the larger class is rounded. The smaller takes the correction, so the maximum has none.
    lo = lax.stop_gradient(-error / jnp.where(complement == 0, 1, complement))
    log_lo = jnp.stack([jnp.zeros_like(lo), lo], -1)
    return CategoricalParams(jnp.stack([complement, part], -1), log_lo=log_lo, are_probs=True)


def replace_zero_total(total: Entries) -> Entries:
    """Replace the 0 total of a padding row by 1. Any other total includes its maximum, 1."""
    return jnp.where(total == 0, 1, total)


def mask_invalid_rows(value: PerRow, *row_maxima: PerRow) -> PerRow:
    """NaN for a row with a NaN or +inf logit, even in a class that a select has skipped."""
    return jnp.where(logical_and_all(*(x < jnp.inf for x in row_maxima)), value, jnp.nan)


class NormalizedRows(NamedTuple):
    probs: PerClass
    log_probs: PerClass


def normalize_rows(rows: CategoricalParams) -> NormalizedRows:
    """Softmax and log-softmax, whose derivatives stay accurate on a peaked row.

    The most probable class is the reference, differentiably, so its gradient is minus the sum of
    the others' and not 1 − (1 − tiny).
    """
    rows = rows.upcast()
    class_count = rows.values.shape[-1]
    index = lax.broadcasted_iota(jnp.int32, rows.values.shape, rows.values.ndim - 1)
    row_max = rows.row_max()
    argmax = jnp.where(rows.values == row_max, index, class_count).min(-1, keepdims=True)
    is_argmax, has_argmax = index == argmax, argmax < class_count  # there is no argmax for NaN
    reference = jnp.where(has_argmax, row_sum(jnp.where(is_argmax, rows.values, 0)), row_max)
    reference = jnp.where(row_max < jnp.inf, reference, jnp.nan)
    log_odds = jnp.where(is_argmax, 0, rows.log_odds(reference))
    other_masses = jnp.where(is_argmax, 0, rows.masses(reference))
    excess = row_sum(other_masses) - jnp.where(has_argmax, 0, 1)
    probs = jnp.where(is_argmax & rows.support, 1, other_masses) / (1 + excess)
    return NormalizedRows(probs, jnp.where(rows.support, log_odds, -jnp.inf) - jnp.log1p(excess))
