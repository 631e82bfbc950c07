"""Argument conversion, validation and NaN masking, shared by all measures."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import jax
import numpy as np

from jaxinfo._core.arrays import Numbers, as_float, compute_dtype, logical_and_all
from jaxinfo._core.checks import broadcast_batches, mask_invalid, on_invalid
from jaxinfo._core.constraints import simplex
from jaxinfo._core.resolution import read_exact_logs
from jaxinfo._core.tables.labels import check_broadcast_labels, check_same_columns
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.sharding import with_batch_sharding
from jaxinfo.distributions._shared.registry import self_checking_rules
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.empirical import Dirac
from jaxinfo.distributions.linear_categorical import LinearCategorical
from jaxinfo.distributions.top_k import TopK

# A distribution, or probabilities over the last axis of an array.
Operand = Distribution | Numbers


def as_operand(p: Operand, name: str) -> Distribution:
    if isinstance(p, Distribution):
        return p.simplify()
    if hasattr(p, "log_prob") or hasattr(p, "score_samples"):
        raise TypeError(
            f"`{name}` must be an instance of a jaxinfo distribution, or probabilities, not {p!r}. "
            "`as_distribution` converts those of other libraries."
        )
    probs = simplex.read(p, name, may_compile=True)
    if (log_probs := read_exact_logs(p, name)) is not None:
        return Categorical.unchecked(logits=as_float(log_probs, name))
    return Categorical.unchecked(probs=probs)


def _match_event_ndim(d: Distribution, other: Distribution) -> Distribution:
    """Reinterpret the batch axes of a point mass as event axes, to match `other`."""
    ndim = len(other.event_shape)
    if isinstance(d, Dirac) and d.event_ndim < ndim <= d.loc.ndim:
        return d.with_static(event_ndim=ndim)
    return d


def as_pair(
    p: Operand, q: Operand, names: tuple[str, str] = ("p", "q")
) -> tuple[Distribution, Distribution]:
    first, second = names
    check_broadcast_labels({first: p, second: q})
    p, q = as_operand(p, first), as_operand(q, second)
    p, q = _match_event_ndim(p, q), _match_event_ndim(q, p)
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"`{first}` has events of shape {p.event_shape}, but `{second}` of {q.event_shape}."
        )
    if p.event_shape:
        check_same_columns(q.fitted_columns, second, p.fitted_columns)
    if isinstance(p, Classes) and isinstance(q, Classes) and p.num_classes != q.num_classes:
        raise ValueError(
            f"`{first}` has {p.num_classes} classes, but `{second}` has {q.num_classes}."
        )
    broadcast_batches(**{first: p.batch_shape, second: q.batch_shape})
    for (d, name), (other, other_name) in permutations([(p, first), (q, second)]):
        if isinstance(d, TopK):
            _check_top_k_indices(d, name, other, other_name)
    return p, q


def _check_top_k_indices(d: TopK, name: str, other: Distribution, other_name: str) -> None:
    if isinstance(other, Classes):

        @on_invalid(TopK.has_index_out_of_range, d, other.num_classes)
        def _(_: np.ndarray) -> None:
            raise ValueError(
                f"`{name}.indices` must be less than the class count of `{other_name}`, "
                f"{other.num_classes}."
            )
    elif isinstance(other, TopK):
        message = (
            f"`{name}` and `{other_name}` must list the same classes, or one must have them all."
        )
        if d.indices.shape[-1] != other.indices.shape[-1]:
            raise ValueError(message)

        @on_invalid(TopK.differs_from, d, other)
        def _(_: np.ndarray) -> None:
            raise ValueError(message)


@compiled("formula")
def evaluate_measure(
    formula: Callable[..., Any], operands: tuple[Distribution, ...], *extras: Any
) -> Any:
    """Return `formula(*operands, *extras)` in the common dtype; NaN where an operand is invalid."""
    dtype = compute_dtype(operands)
    cast = [d.cast(dtype) for d in operands]
    if any(isinstance(d, LinearCategorical) for d in operands):  # its blocks follow explicit axes
        values = formula(*cast, *extras)
    else:
        pairs = [(d, d.batch_shape) for d in cast] + [(x, ()) for x in extras]
        values = with_batch_sharding(formula, *pairs)
    if formula in self_checking_rules:
        return values
    is_valid = logical_and_all(*(d.is_valid() for d in operands))
    return jax.tree.map(lambda value: mask_invalid(value, is_valid), values)
