"""Sampling, and the weighted samples of Monte Carlo expectations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core.arrays import Shape
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.sharding import find_explicit_mesh, get_partition_specs
from jaxinfo.distributions._base.core import DistributionCore, Points
from jaxinfo.distributions._shared.weighted_samples import Preimage, WeightedSamples


class SamplingMixin(DistributionCore):
    """A family that can be sampled overrides `_sample` or `_sample_with_logs`."""

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Array:
        """Return samples of shape `shape + event_shape`. `shape` ends in the batch shape."""
        if type(self)._sample_with_logs is SamplingMixin._sample_with_logs:
            raise self._make_not_implemented_error("sampler")
        return self._sample_with_logs(key, shape)[0]

    def _sample_with_logs(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Any]:
        return self._sample(key, shape), None

    def _sample_and_log_prob(self, key: PRNGKeyArray, shape: Shape) -> tuple[Array, Array]:
        points, logs = self._sample_with_logs(key, shape)
        return points, self.log_prob_of_samples(points.astype(self.float_type), logs)

    @property
    def is_reparameterized(self) -> bool:
        """Whether the pathwise gradient of a sample mean is unbiased in every leaf."""
        return not self.is_discrete

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        """Sample for an expectation. If `matched`, exact moments may replace independence."""
        points, logs = self._sample_with_logs(key, (count, 1, *self.batch_shape))
        points = points.astype(self.float_type)
        if self.is_reparameterized:
            return WeightedSamples(
                points, jnp.ones((count, 1, *self.batch_shape), self.float_type), logs
            )
        # The score-function estimator: a weight of 1 whose derivative is the score.
        points, logs = jax.lax.stop_gradient((points, logs))
        log_prob = self.log_prob_of_samples(points, logs)
        return WeightedSamples(points, jnp.exp(log_prob - jax.lax.stop_gradient(log_prob)), logs)

    def log_prob_of_samples(self, x: Points, logs: Array | None) -> Float[Array, "*points"]:
        """`unchecked_log_prob`, given more precise logarithms of `x`: see `WeightedSamples`."""
        return self.unchecked_log_prob(x)

    @property
    def uses_preimages(self) -> bool:
        """Whether the `logs` of its `WeightedSamples` are a `Preimage`, and not logarithms."""
        return any(d.uses_preimages for d in self._inner_distributions())

    def log_prob_of_any_samples(self, x: Points, logs: Any) -> Float[Array, "*points"]:
        """`log_prob_of_samples` for samples of any family. It ignores `logs` of the other type."""
        is_compatible = isinstance(logs, Preimage) == self.uses_preimages
        return self.log_prob_of_samples(x, logs if is_compatible else None)


@compiled("sample_shape", "with_log_prob")
def sample_batch(
    d: SamplingMixin, key: PRNGKeyArray, sample_shape: Shape, with_log_prob: bool
) -> Any:
    """Return samples, or samples and log-probabilities, with NaN for invalid batch elements."""
    shape, event_ndim = sample_shape + d.batch_shape, len(d.event_shape)

    def sample(d: SamplingMixin, key: PRNGKeyArray) -> Any:
        upcast, is_valid = d.cast(d.float_type), d.is_valid()
        if not with_log_prob:
            return mask_invalid(upcast._sample(key, shape), is_valid, event_ndim)
        points, log_prob = upcast._sample_and_log_prob(key, shape)
        return mask_invalid(points, is_valid, event_ndim), mask_invalid(log_prob, is_valid)

    if (mesh := find_explicit_mesh(d)) is None:
        return sample(d, key)
    # Rejection loops and gathers have no explicit sharding rule, so XLA partitions them.
    axes = (None,) * len(sample_shape) + _get_mesh_axes(d)
    specs = PartitionSpec(*axes), PartitionSpec(*axes[: len(shape)])
    with jax.sharding.use_abstract_mesh(mesh):
        out_sharding = specs if with_log_prob else specs[0]
        return jax.sharding.auto_axes(sample, out_sharding=out_sharding)(d, key)


def _get_mesh_axes(d: DistributionCore) -> tuple[Any, ...]:
    """The explicit mesh axes of a sample's batch and event axes, from the first sharded leaf."""
    batch_ndim, full_shape = len(d.batch_shape), d.batch_shape + d.event_shape
    candidates = (
        get_partition_specs(x, x.ndim if x.shape == full_shape else batch_ndim)
        for x in jax.tree.leaves(d)
        if x.shape[:batch_ndim] == d.batch_shape
    )
    return next((axes for axes in candidates if any(axes)), ())
