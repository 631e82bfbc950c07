"""A categorical distribution of which only the k most probable classes are stored."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, as_float, read_numbers, to_device, upcast_half
from jaxinfo._core.checks import describe_index, find_first_index, mask_invalid, on_invalid
from jaxinfo._core.tables.labels import check_broadcast_labels
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical import CategoricalParams
from jaxinfo._kernels.categorical.top_k import (
    Indices,
    PerListed,
    build_top_k_params,
    merge_unlisted_classes,
)
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions.base import Discrete, PerBatch, Points


def _exceeds_unit_mass(log_probs: PerListed) -> Bool[Array, "*batch"]:
    return jnp.exp(upcast_half(log_probs)).sum(-1) > 1 + constraints.find_sum_tolerance(
        log_probs, 4
    )


def _is_padding(log_probs: PerListed) -> Bool[Array, "*batch"]:
    return (log_probs == -jnp.inf).all(-1)


def _has_invalid_indices(indices: Indices, log_probs: PerListed) -> Bool[Array, "*batch"]:
    ordered = jnp.sort(indices, -1)
    repeats = ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any(-1)
    return (repeats | ((indices < 0) & (log_probs > -jnp.inf)).any(-1)) & ~_is_padding(log_probs)


class TopK(Discrete, builtin=True):
    """The log-probabilities of k classes. All the other classes are one outcome.

    In a divergence, on either side, the other distribution's unlisted classes are merged too. The
    result is exact for those k + 1 outcomes, and a lower bound on the divergence over all classes.

    Args:
        indices: integers of shape `(*batch, k)`, with no class twice in a row. A slot that is not
            used has the index −1 and a log-probability of −inf.
        log_probs: of the same shape, normalized over the full vocabulary and not over the k.
            A row of −inf is padding.

    Raises:
        TypeError: if `indices` are not integers.
        ValueError: if the shapes differ, a row has a duplicate index, or its probabilities sum to
            more than 1.

    Example:
        >>> teacher = ji.TopK([3], np.log([0.5]))
        >>> print(f"{ji.kl_divergence(teacher, [0.25, 0.25, 0.25, 0.25]):.4f}")
        0.1438
    """

    _constraints = {
        "indices": constraints.real.vector().non_trainable(),
        "log_probs": constraints.Constraint(
            "logarithms of probabilities that sum to at most 1",
            _exceeds_unit_mass,
            to_free=None,
            event_ndim=1,
            advice="Take the top of `Categorical(logits=z).log_probs`, not of z.",
            describe_sum=lambda row: f", and its probabilities sum to {np.exp(row).sum():.6g}",
        ),
    }
    _log_density_checks_support = True

    indices: Indices
    log_probs: PerListed

    def __init__(self, indices: Numbers, log_probs: Numbers):
        check_broadcast_labels({"indices": indices, "log_probs": log_probs})
        classes, logs = read_numbers(indices, "indices"), as_float(log_probs, "log_probs")
        if classes.dtype.kind not in "iu":
            raise TypeError(
                f"`indices` must be integers, not {classes.dtype}. `jax.lax.top_k` returns them "
                "second."
            )
        if classes.shape != logs.shape:
            raise ValueError(f"`indices` has shape {classes.shape}, but `log_probs` {logs.shape}.")
        self._constraints["log_probs"].check(logs, "log_probs", log_probs)
        if classes.dtype.itemsize > 4 or classes.dtype.kind == "u":
            # The cast would wrap. The largest int32 is beyond the classes of any distribution.
            limit = min(np.iinfo(np.int32).max, np.iinfo(classes.dtype).max)
            if isinstance(classes, np.ndarray) and (classes > limit).any():
                raise ValueError(f"`indices` must be below 2**31, but one is {classes.max()}.")
            classes = classes.clip(-1 if classes.dtype.kind == "i" else 0, limit)
        classes = to_device(classes.astype(np.int32))

        @on_invalid(_has_invalid_indices, classes, logs)
        def _(invalid: np.ndarray) -> None:
            location = describe_index(find_first_index(invalid))
            raise ValueError(
                f"`indices` must be different classes from 0, but{location} they are not. A slot "
                "that is not used has the index −1 and a log-probability of −inf."
            )

        self._store({"indices": classes, "log_probs": logs})

    def cast(self, dtype: DTypeLike) -> Self:
        # The stored dtype determines how much of the residual mass may be rounding error.
        is_wide = np.dtype(dtype).itemsize > 4
        return self._replace(log_probs=self.log_probs.astype(dtype)) if is_wide else self

    def is_valid(self) -> Bool[Array, "*batch"]:
        has_valid_indices = ~_has_invalid_indices(self.indices, self.log_probs)
        return has_valid_indices & self._constraints["log_probs"].is_satisfied(self.log_probs)

    def _split_rows(self) -> tuple[PyTree, Callable[[PyTree], Any]]:
        def build(rows: tuple[Self, Array]) -> Self:
            # `blockwise_sum` may replace a row with constants and False, which makes it padding.
            top_k, is_active = rows
            return top_k._replace(log_probs=jnp.where(is_active, top_k.log_probs, -jnp.inf))

        return (self, jnp.ones((*self.batch_shape, 1), bool)), build

    @property
    def rows(self) -> CategoricalParams:
        """The k + 1 outcomes, as the softmax kernels take them."""
        return build_top_k_params(self.log_probs)

    def has_index_out_of_range(self, classes: int | Array) -> Bool[Array, "*batch"]:
        """Return whether each row has an index of at least `classes`."""
        return (self.indices >= classes).any(-1) & ~_is_padding(self.log_probs)

    def align_with_dense(
        self, other: CategoricalParams, *, is_reference: bool = False
    ) -> tuple[CategoricalParams, CategoricalParams]:
        """Return this and `other`, a distribution over all classes, on the same k + 1 outcomes.

        `is_reference` is true if this is the second argument of the divergence.
        """
        other_rows = merge_unlisted_classes(other, self.indices)
        log_probs = mask_invalid(self.log_probs, ~self.has_index_out_of_range(other.class_count), 1)
        return build_top_k_params(log_probs, other_rows, is_reference=is_reference), other_rows

    def differs_from(self, other: "TopK") -> Bool[Array, "*batch"]:
        """Whether two rows list different classes."""
        sorted_indices, other_rows = (jnp.sort(d.indices, -1) for d in (self, other))
        is_padding = _is_padding(self.log_probs) | _is_padding(other.log_probs)
        return (sorted_indices != other_rows).any(-1) & ~is_padding

    def align_with_top_k(self, other: "TopK") -> CategoricalParams:
        """Return `rows` sorted by class, or NaN where `other` lists different classes."""
        log_probs = jnp.take_along_axis(self.log_probs, jnp.argsort(self.indices, -1), -1)
        return build_top_k_params(mask_invalid(log_probs, ~self.differs_from(other), 1))

    def read_points(self, x: Numbers, name: str = "x") -> Points:
        points = super().read_points(x, name)

        @on_invalid(TopK._is_unknown, self, points)
        def _(_: np.ndarray) -> None:
            raise ValueError(f"`{name}` must be among `indices`: no other class has a probability.")

        return points

    def _is_unknown(self, x: Points) -> Bool[Array, "*points"]:
        is_listed = (self.indices == x[..., None]).any(-1)
        return self.in_support(x) & ~is_listed & self.rows.support[..., -1]

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        raise TypeError("A TopK has nothing to fit. Fit a `Categorical`.")

    def _log_tails(self, x: Points) -> LogTails:
        raise self._make_not_implemented_error("tails, since it lists only some classes")

    def _bounds(self) -> tuple[float, float]:
        return 0, np.inf

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        is_match = self.indices == x[..., None]
        value = jnp.where(is_match, upcast_half(self.log_probs), -jnp.inf).max(-1)
        value = jnp.where(self.in_support(x), value, -jnp.inf)
        value = mask_invalid(value, ~self._is_unknown(x) & ~jnp.isnan(x))
        return jnp.where(_is_padding(self.log_probs), 0, value)

    def _entropy(self) -> PerBatch:
        return categorical.entropy(self.rows)

    def _mode(self) -> Int[Array, "*batch"]:
        first = jnp.take_along_axis(self.indices, self.log_probs.argmax(-1, keepdims=True), -1)
        return mask_invalid(first[..., 0], ~_is_padding(self.log_probs))
