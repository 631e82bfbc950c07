"""A softmax whose classes are split over an axis of `shard_map`.

Each measure follows from the chain rule: its value for the choice of a shard, plus its mean
within the shards. Each shard communicates only one scalar per row.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Shape, broadcast_shapes, pad_rank
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.tracing.sharding import all_gather_invariant
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical.normalizer import normalizer_excess
from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    make_binary_params,
    normalize_rows,
)
from jaxinfo._kernels.special.tails import LogTails
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._shared.registry import cross_entropy_rules, js_rules, kl_rules
from jaxinfo.distributions._shared.rowwise import Rowwise, is_distribution
from jaxinfo.distributions.base import Discrete, PerBatch, Points
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.linear_categorical import LinearCategorical


def _map_blockwise[Function: Callable[..., Array]](function: Function) -> Function:
    """Decorate a function of distributions and per-row arrays to compute logits by block."""

    @wraps(function)
    def call(*args: Any) -> Array:
        if not any(x._layer_width for x in args if is_distribution(x)):
            return function(*args)
        shapes = (x.batch_shape if is_distribution(x) else x.shape for x in args)
        return Rowwise(args, broadcast_shapes(*shapes)).map(function)

    return cast(Function, call)


class ShardedCategorical(Discrete, builtin=True):
    """Inside `shard_map`, the `Categorical` whose logits are concatenated from all shards.

    It has `entropy`, `cross_entropy`, `kl_divergence`, `js_divergence`, `surprisal`, `log_prob`,
    `log_normalizer`, `mode` and `sample`, each the same on every shard, and `blockwise_sum` and
    `blockwise_map` take it. Outside `shard_map`, `Categorical` takes split logits as they are.

    Args:
        local: this shard's classes, with any mask and temperature: a `Categorical` that was given
            `logits`, or a `LinearCategorical` of this shard's columns of the kernel.
        axis_name: the mesh axis that the classes are split over.

    Raises:
        TypeError: if `local` is neither of those.

    Example:
        >>> def entropy(logits):
        ...     return ji.entropy(ji.ShardedCategorical(ji.Categorical(logits=logits), "v"), base=2)
        >>> print(jax.vmap(entropy, axis_name="v")(jnp.zeros((2, 4))))
        [3. 3.]
    """

    _log_density_checks_support = True

    local: Categorical | LinearCategorical
    axis_name: Any

    def __init__(self, local: Categorical | LinearCategorical, axis_name: Any):
        if not isinstance(local, Categorical | LinearCategorical) or "probs" in local.parameters:
            raise TypeError(
                "`local` must be Categorical(logits=...) or a LinearCategorical of this shard's "
                "classes."
            )
        self._store({"local": local}, axis_name=axis_name)

    @property
    def batch_shape(self) -> Shape:
        return self.local.batch_shape

    @property
    def num_classes(self) -> int:
        """The number of classes of all shards, masked ones included."""
        return self.local.num_classes * lax.axis_size(self.axis_name)

    def log_normalizer(self) -> PerBatch:
        """The logsumexp of the tempered logits of all shards, or 0 for padding."""
        return evaluate_formula(self, type(self)._log_normalizer, 0)

    @property
    def _layer_width(self) -> int:
        return self.local._layer_width

    def _split_rows(self) -> tuple[PyTree, Callable[[PyTree], Self]]:
        parts, build = self.local._split_rows()
        return parts, lambda rows: self._replace(local=build(rows))

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        return self._replace(local=self.local.broadcast_to(batch))

    def is_valid(self) -> Bool[Array, "*batch"]:
        return lax.pmin(self.local.is_valid() * 1, self.axis_name) == 1

    def _log_tails(self, x: Points) -> LogTails:
        raise self._make_not_implemented_error("tails")

    def _bounds(self) -> tuple[float, float]:
        return 0, self.num_classes - 1

    def _all_gather(self, value: PerBatch) -> Float[Array, "*batch shards"]:
        return jnp.moveaxis(all_gather_invariant(value, self.axis_name), 0, -1)

    def _get_shard_distribution(self) -> CategoricalParams:
        """The distribution of the shard that a sample belongs to."""
        rows = self.local.rows.upcast()
        row_max = rows.row_max()
        global_max = self._all_gather(row_max[..., 0]).max(-1, keepdims=True)
        # The largest logit's unnormalized probability is 1, but it has a nonzero derivative.
        excess = normalizer_excess(rows, row_max)[..., None]
        log_mass = jnp.log1p(excess) + rows.with_values(row_max).log_odds(global_max)
        return CategoricalParams(
            self._all_gather(jnp.where(row_max == -jnp.inf, -jnp.inf, log_mass)[..., 0])
        )

    def _average_over_shards(self, shards: CategoricalParams, value: PerBatch) -> PerBatch:
        per_shard = self._all_gather(value)
        is_infinite = shards.support & (per_shard == jnp.inf)
        total = (normalize_rows(shards).probs * jnp.where(jnp.isinf(per_shard), 0, per_shard)).sum(
            -1
        )
        return jnp.where(is_infinite.any(-1), jnp.inf, total)

    @_map_blockwise
    def _entropy(self) -> PerBatch:
        shards = self._get_shard_distribution()
        within = self._average_over_shards(shards, self.local._entropy())
        return categorical.entropy(shards) + within

    @_map_blockwise
    def _log_normalizer(self) -> PerBatch:
        temperature = self.local.temperature
        global_max = self._all_gather(self.local.rows.upcast().row_max()[..., 0]).max(-1)
        shift = jnp.where(global_max == -jnp.inf, 0, global_max) / temperature
        # Every shard has the same temperature, but its type may be device-varying.
        return (
            categorical.log_normalizer(self._get_shard_distribution())
            + self._all_gather(shift)[..., 0]
        )

    def _join_labels(self, shard: Int[Array, "*samples"], local: Int[Array, "*samples"]) -> Array:
        """Return the global label of class `local` of `shard`, or −1 if `shard` is negative."""
        is_chosen = shard == lax.axis_index(self.axis_name)
        label = jnp.where(is_chosen, shard * self.local.num_classes + local, 0)
        return mask_invalid(lax.psum(label, self.axis_name), shard >= 0)

    @_map_blockwise
    def _mode(self) -> Int[Array, "*batch"]:
        maxima = self._all_gather(self.local.rows.upcast().row_max()[..., 0])
        return self._join_labels(Categorical.unchecked(logits=maxima)._mode(), self.local._mode())

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Int[Array, "*shape"]:
        shard_key, class_key = jax.random.split(key)
        class_key = cast_varying_like(class_key, self.local)
        shards = Categorical.unchecked(
            logits=_map_blockwise(lambda d: d._get_shard_distribution().values)(self)
        )
        return self._join_labels(
            shards._sample(shard_key, shape), self.local._sample(class_key, shape)
        )

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        return _compute_log_prob(self, pad_rank(x, max(x.ndim, len(self.batch_shape))))

    def class_log_probs(self) -> Array:
        shard_log_probs = normalize_rows(self._get_shard_distribution()).log_probs
        is_local = jnp.arange(shard_log_probs.shape[-1]) == lax.axis_index(self.axis_name)
        return self.local.class_log_probs() + jnp.where(is_local, shard_log_probs, 0).sum(
            -1, keepdims=True
        )


@_map_blockwise
def _compute_log_prob(d: ShardedCategorical, x: Points) -> Float[Array, "*points"]:
    shard, label = jnp.divmod(jnp.where(jnp.isinf(x), -1, x), d.local.num_classes)
    shards = Categorical.unchecked(logits=d._get_shard_distribution().values)
    within = jnp.where(shard == lax.axis_index(d.axis_name), d.local.unchecked_log_prob(label), 0)
    return shards.unchecked_log_prob(shard) + lax.psum(within, d.axis_name)


def _make_chain_rule(
    kernel: Callable[[CategoricalParams, CategoricalParams], PerBatch],
) -> Callable[..., PerBatch]:
    @_map_blockwise
    def compute_divergence(p: ShardedCategorical, q: ShardedCategorical) -> PerBatch:
        if (p.axis_name, p.local.num_classes) != (q.axis_name, q.local.num_classes):
            raise ValueError(
                "`p` and `q` must split the same number of classes over the same axis."
            )
        shards = p._get_shard_distribution()
        within = p._average_over_shards(shards, kernel(p.local.rows, q.local.rows))
        return kernel(shards, q._get_shard_distribution()) + within

    return compute_divergence


_kl = _make_chain_rule(categorical.kl_divergence)
kl_rules.register(ShardedCategorical, ShardedCategorical)(_kl)
cross_entropy_rules.register(ShardedCategorical, ShardedCategorical)(
    _make_chain_rule(categorical.cross_entropy)
)


@js_rules.register(ShardedCategorical, ShardedCategorical)
def _js(p: ShardedCategorical, q: ShardedCategorical, weight: Array | float = 0.5) -> PerBatch:
    batch = broadcast_shapes(p.batch_shape, q.batch_shape, jnp.shape(weight))
    return _compute_js(p, q, pad_rank(jnp.asarray(weight), len(batch)))


@_map_blockwise
def _compute_js(p: ShardedCategorical, q: ShardedCategorical, weight: PerBatch) -> PerBatch:
    is_mixed = jnp.logical_and(weight > 0, weight < 1)
    w = jnp.where(is_mixed, weight, 0.5).astype(p.float_type)
    a = p.class_log_probs() + jnp.log(w)[..., None]
    b = q.class_log_probs() + jnp.log1p(-w)[..., None]
    is_impossible = (a == -jnp.inf) & (b == -jnp.inf)
    logits = jnp.logaddexp(*(jnp.where(is_impossible, 0, x) for x in (a, b)))
    mixture = p._replace(
        local=Categorical.unchecked(logits=jnp.where(is_impossible, -jnp.inf, logits))
    )
    is_padding, is_q_padding = (~d._get_shard_distribution().support.any(-1) for d in (p, q))
    max_value = categorical.entropy(make_binary_params(1.0, w))
    value = jnp.where(is_q_padding, max_value, w * _kl(p, mixture) + (1 - w) * _kl(q, mixture))
    return jnp.where(is_padding, 0, value) * is_mixed
