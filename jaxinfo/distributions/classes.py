"""The base class of `Categorical` and `Bernoulli`: outcomes 0, 1, ... with a probability table."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from jaxinfo._core.arrays import Shape, add_axes, broadcast_shapes, exceeds, pad_rank
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.tracing.sharding import is_sharded
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical import CategoricalParams, PerClass, normalize_rows
from jaxinfo._kernels.categorical.top_k import shift_log_errors
from jaxinfo._kernels.loops.blocks import map_rows
from jaxinfo._kernels.loops.items import map_items
from jaxinfo._kernels.special import tabulated_tails
from jaxinfo._kernels.special.tails import LogTails, safe_logsumexp
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._numerical.finite_moments import FiniteMoments
from jaxinfo.distributions._shared.registry import cross_entropy_rules, kl_rules, renyi_rules
from jaxinfo.distributions._shared.rowwise import Rowwise
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import Discrete, PerBatch, Points
from jaxinfo.distributions.exponential_family import ExponentialFamily
from jaxinfo.distributions.top_k import TopK

_MAX_UNGROUPED_CLASSES = 15  # up to this, two-stage sampling saves too little


class Classes(FiniteMoments, Discrete, ExponentialFamily):
    """A distribution over the outcomes 0, 1, ..., given by a table."""

    _log_density_checks_support = True

    @property
    @abstractmethod
    def num_classes(self) -> int:
        """The number of classes, masked ones included."""

    @property
    @abstractmethod
    def rows(self) -> CategoricalParams:
        """The parameters as the softmax kernels take them."""

    def get_rows_relative_to(self, other: "Classes") -> CategoricalParams:
        """Return `rows`, with any extra precision that is known in the difference from `other`."""
        return self.rows

    @property
    def log_probs(self) -> PerClass:
        """The log-probability of each class: normalized, masked and tempered."""
        return evaluate_formula(self, type(self).class_log_probs, 1)

    def _get_or_compute(
        self, name: str, formula: Callable[..., Array], trailing_ndim: int
    ) -> Array:
        """Return a stored leaf unchanged, so that a gradient has the same attributes."""
        if name in self.parameters:
            return self.parameters[name]
        return evaluate_formula(self, formula, trailing_ndim)

    def class_probs(self) -> PerClass:
        """The probability of each class, with no checks."""
        return normalize_rows(self.rows).probs

    def class_log_probs(self) -> PerClass:
        """The log-probability of each class, with no checks."""
        return normalize_rows(self.rows).log_probs

    def _atoms(self) -> tuple[Float[Array, " classes"], PerClass]:
        return jnp.arange(self.num_classes, dtype=self.float_type), self.class_probs()

    def _bounds(self) -> tuple[float, float]:
        return 0, self.num_classes - 1

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        labels = jnp.where(self.in_support(x), x, -1).astype(jnp.int32)
        if broadcast_shapes(x.shape, self.batch_shape) == self.batch_shape:
            labels = pad_rank(labels, len(self.batch_shape))[..., None]
            value = apply_row_kernel(categorical.surprisal, self, labels)
        elif self._layer_width:
            labels, restore = _group_by_row(labels, self.batch_shape)
            value = restore(
                apply_row_kernel(partial(_look_up_surprisal, label_ndim=1), self, labels)
            )
        else:
            value = _look_up_surprisal(self.rows, labels)
        return 0 - jnp.where(jnp.isnan(x) & (value != 0), jnp.nan, value)

    def unchecked_log_tails(self, x: Points) -> LogTails:
        count_below = jnp.clip(jnp.floor(jnp.nan_to_num(x)) + 1, 0, self.num_classes)
        return tabulated_tails.log_tails(self.rows, count_below.astype(jnp.int32), x)

    def unchecked_log_mass(self, low: Points, high: Points) -> Points:
        return tabulated_tails.log_mass(self.rows, self._atoms()[0], low, high)

    def _quantile(self, log_below: Points, log_above: Points) -> Points:
        return tabulated_tails.find_quantile_index(self.rows, log_below, log_above).astype(
            log_below.dtype
        )

    def _mode(self) -> Int[Array, "*batch"]:
        return apply_row_kernel(lambda p: mask_invalid(p.values.argmax(-1), _can_sample(p)), self)

    def _entropy(self) -> PerBatch:
        return apply_row_kernel(categorical.entropy, self)

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Int[Array, "*shape"]:
        if not self._layer_width:
            return _sample_labels(self.rows, key, shape)
        # One key per sample, so that the samples do not depend on the block size.
        seeds = jax.random.key_data(jax.random.split(key, shape))
        seeds, restore = _group_by_row(seeds, self.batch_shape, trailing_ndim=1)
        keys = partial(jax.random.wrap_key_data, impl=jax.random.key_impl(key))
        return restore(
            apply_row_kernel(lambda p, seeds: _sample_per_key(p, keys(seeds)), self, seeds)
        )

    def _natural(self) -> tuple[Array, ...]:
        rows = self.rows.upcast()
        if rows.are_probs:
            return (self.class_log_probs(),)
        temperature = 1 if rows.temperature is None else rows.temperature
        return (jnp.where(rows.support, rows.fill_impossible(rows.values) / temperature, -jnp.inf),)

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return (jax.nn.one_hot(x.astype(int), self.num_classes, dtype=x.dtype),)

    def _log_normalizer(self) -> PerBatch:
        if "probs" in self.parameters:
            return jnp.zeros(self.batch_shape, self.float_type)
        return apply_row_kernel(categorical.log_normalizer, self)

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        if self.num_classes > count:
            return super().sample_weighted(key, count, matched)
        weights = jnp.moveaxis(self.class_probs(), -1, 0)[None]
        return WeightedSamples(lax.broadcasted_iota(weights.dtype, weights.shape, 1), weights)


def apply_row_kernel(kernel: Callable[..., Array], *args: Any) -> Array:
    """Apply `kernel` to each distribution's rows, and to any arrays with the same batch axes.

    The logits of a linear layer are computed one block at a time.
    """

    def on_block(*args: Any) -> Array:
        match args:
            case (TopK() as p, TopK() as q):
                return kernel(*shift_log_errors(p.align_with_top_k(q), q.align_with_top_k(p)))
            case (TopK() as p, Classes() as dense):
                return kernel(*shift_log_errors(*p.align_with_dense(dense.rows)))
            case (Classes() as dense, TopK() as q):
                return kernel(
                    *shift_log_errors(*q.align_with_dense(dense.rows, is_reference=True)[::-1])
                )
            case (Classes() as first, Classes() as second):
                return kernel(first.rows, second.get_rows_relative_to(first))
        return kernel(*(x.rows if isinstance(x, Classes | TopK) else x for x in args))

    ds = [x for x in args if isinstance(x, Classes | TopK)]
    if not any(d._layer_width for d in ds):
        return on_block(*args)
    return Rowwise(args, broadcast_shapes(*(d.batch_shape for d in ds))).map(on_block)


def _group_by_row(
    x: Array, batch: Shape, trailing_ndim: int = 0
) -> tuple[Array, Callable[[Array], Array]]:
    """Reshape `x`, which broadcasts against `batch`, to have one axis of all entries of each row.

    Also return the inverse, for an array with one value per entry.
    """
    leading_shape, trailing = x.shape[: x.ndim - trailing_ndim], x.shape[x.ndim - trailing_ndim :]
    shape = broadcast_shapes(leading_shape, batch)
    padded = (1,) * (len(shape) - len(batch)) + batch
    expanded_axes = [axis for axis, group_size in enumerate(shape) if group_size != padded[axis]]
    last = range(len(shape) - len(expanded_axes), len(shape))
    x = jnp.moveaxis(jnp.broadcast_to(x, shape + trailing), expanded_axes, last)
    moved_shape, count = x.shape[: len(shape)], math.prod(shape[axis] for axis in expanded_axes)
    return x.reshape(*batch, count, *trailing), lambda y: jnp.moveaxis(
        y.reshape(moved_shape), last, expanded_axes
    )


def _can_sample(p: CategoricalParams) -> Bool[Array, "*batch"]:
    row_max = p.row_max()[..., 0]
    return ~p.is_impossible(row_max) & (row_max < jnp.inf)


def _sample_labels(p: CategoricalParams, key: PRNGKeyArray, shape: Shape) -> Int[Array, "*shape"]:
    log_probs = normalize_rows(p).log_probs
    is_reused = math.prod(shape) != math.prod(log_probs.shape[:-1])
    in_groups = (
        is_reused and exceeds(p.class_count, _MAX_UNGROUPED_CLASSES) and not is_sharded(log_probs)
    )
    labels = (_sample_in_groups if in_groups else _sample_categorical)(key, log_probs, shape)
    return mask_invalid(labels, _can_sample(p))


def _sample_categorical(key: PRNGKeyArray, logits: Array, shape: Shape) -> Int[Array, "*shape"]:
    # The default mode never samples a class whose probability is under 1e-7.
    return jax.random.categorical(cast_varying_like(key, logits), logits, shape=shape, mode="high")


def _sample_in_groups(key: PRNGKeyArray, log_probs: Array, shape: Shape) -> Int[Array, "*shape"]:
    """Sample a group and then a class within it, which needs only 2·√classes random numbers."""
    *batch, class_count = log_probs.shape
    group_size = math.isqrt(class_count)
    count = -(-class_count // group_size)
    padding = [(0, 0)] * len(batch) + [(0, count * group_size - class_count)]
    table = jnp.pad(log_probs, padding, constant_values=-jnp.inf).reshape(*batch, count, group_size)
    group_key, class_key = jax.random.split(key)
    group = _sample_categorical(group_key, safe_logsumexp(table, -1), shape)
    group_logits = jnp.take_along_axis(pad_rank(table, len(shape) + 2), add_axes(group, 2), -2)
    return group * group_size + _sample_categorical(class_key, group_logits[..., 0, :], shape)


def _sample_per_key(
    p: CategoricalParams, keys: Key[Array, "rows samples"]
) -> Int[Array, "rows samples"]:
    """Compute one sample of a few rows at a time: its noise is several times its logits' size."""

    def sample_block(block: tuple[CategoricalParams, Array]) -> Array:
        rows, keys = block
        sample_rows = jax.vmap(partial(_sample_labels, shape=()))
        return map_items(partial(sample_rows, rows), keys.T).T

    return map_rows(sample_block, (p, keys), p.class_count)


def _look_up_surprisal(
    p: CategoricalParams, labels: Int[Array, "*#points"], label_ndim: int = 0
) -> Array:
    """`categorical.surprisal` for many labels per row, with `label_ndim` axes after the batch."""
    log_probs = normalize_rows(p).log_probs
    table = log_probs.reshape(*log_probs.shape[:-1], *(1,) * label_ndim, p.class_count)
    log_prob = tabulated_tails.take_last_axis(table, jnp.maximum(labels, 0))
    value = jnp.where((labels < 0) & ~jnp.isnan(log_prob), jnp.inf, 0 - log_prob)
    return jnp.where(add_axes(p.support.any(-1), label_ndim), value, 0)


def compute_classes_kl(p: Classes | TopK, q: Classes | TopK) -> PerBatch:
    return apply_row_kernel(categorical.kl_divergence, p, q)


def _cross_entropy(p: Classes | TopK, q: Classes | TopK) -> PerBatch:
    return apply_row_kernel(categorical.cross_entropy, p, q)


def _renyi(p: Classes | TopK, q: Classes | TopK, alpha: Array) -> PerBatch:
    return apply_row_kernel(lambda p, q: categorical.renyi_divergence(p, q, alpha), p, q)


for _pair in itertools.product((Classes, TopK), repeat=2):
    kl_rules.register(*_pair)(compute_classes_kl)
    cross_entropy_rules.register(*_pair)(_cross_entropy)
    renyi_rules.register(*_pair)(_renyi)
