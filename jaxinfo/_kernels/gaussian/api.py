"""Log-densities and EM statistics of many rows, on whichever back end takes them."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfo._core.arrays import RowWeights, Scalar
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.tracing.sharding import count_devices
from jaxinfo._kernels import backends
from jaxinfo._kernels.gaussian import dense, derivatives, diagonal, unrolled, xla
from jaxinfo._kernels.gaussian.missing_values import IncompleteRows, condition_on_observed
from jaxinfo._kernels.gaussian.whitening import (
    WhiteningTransform,
    compute_squared_distance,
    flatten_batch,
)
from jaxinfo._kernels.loops.blocks import map_rows, sum_rows
from jaxinfo._kernels.special.mixing import MixingWeights, compute_log_mixture

Table = Float[Array, "components rows"]


class EMStatistics(NamedTuple):
    """Sums over rows, weighted by responsibility. `z` is a row as its component whitens it."""

    log_likelihood: Scalar
    totals: Float[Array, " components"]
    first: Float[Array, "components dim"]  # of z
    second: Float[Array, "components *matrix"]  # of z·zᵀ, or of z² for diagonal covariances


def _dispatch[Result](
    run_xla: Callable[[], Result],
    run_fused: Callable[[ModuleType, int], Result],
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
) -> Result:
    """`run_fused(kernels, row width)` for large inputs on an accelerator."""
    row_count, dim = rows.shape
    if row_count < backends.GAUSSIAN_MIN_FUSED_ROWS or count_devices((transform, rows)) > 1:
        return run_xla()
    width = math.ceil(len(transform.loc) / backends.GAUSSIAN_TABLE_BLOCKS)

    def run_on_accelerator(kernels: ModuleType, width: int) -> Result:
        return backends.dispatch_by_platform(
            lambda platform: platform.is_accelerator,
            lambda is_accelerator: run_fused(kernels, width) if is_accelerator else run_xla(),
        )

    if dim <= backends.GAUSSIAN_MAX_UNROLLED_DIM:
        return run_on_accelerator(unrolled, width)
    fallback = partial(run_on_accelerator, diagonal, width)
    if transform.whitener is not None:
        # Each of the unrolled blocks whitens the rows for `width` components.
        ratio = backends.ACCELERATOR.block_elements / backends.GAUSSIAN_DENSE_BLOCK_ELEMENTS
        fallback = partial(run_on_accelerator, dense, math.ceil(width * dim * ratio))

    def run_mosaic_gpu() -> Result:
        from jaxinfo._kernels.gaussian import mosaic_gpu  # imports Pallas

        return run_fused(mosaic_gpu, width)

    is_supported = (
        rows.dtype == transform.loc.dtype == jnp.float32
        and dim <= backends.GAUSSIAN_MAX_MOSAIC_DIM
        # The kernels need Hopper. Without a GPU, a program can still be exported for one.
        and backends.get_compute_capability() in ("9.0", None)
    )
    return backends.run_on_backend(fallback, run_mosaic_gpu) if is_supported else fallback()


def _convert_to_log_densities(transform: WhiteningTransform, distances: Table) -> Table:
    return transform.log_peak[:, None] - 0.5 * distances


def map_log_densities[Result](
    function: Callable[[Table], Result],
    transform: WhiteningTransform,
    rows: Float[Array, "rows dim"],
) -> Result:
    """`function` of the log-densities under every component, in blocks of rows.

    `transform` has one batch axis. The results of `function` have a leading axis of rows.
    """

    def run(compute_distances: Callable[..., Table], width: int) -> Result:
        def run_block(rows: Array) -> Result:
            distances = compute_distances(transform, rows)
            return function(_convert_to_log_densities(transform, distances))

        return map_rows(run_block, rows, width)

    return _dispatch(
        lambda: run(xla.compute_distances, xla.get_row_width(transform)),
        lambda kernels, width: run(partial(derivatives.compute_distances, kernels), width),
        transform,
        rows,
    )


def compute_log_density(
    transform: WhiteningTransform, x: Float[Array, "*#points dim"]
) -> Float[Array, "*#points"]:
    """The log-density, with `x` broadcast against the batch."""
    *batch, dim = transform.loc.shape
    outer = x.shape[: max(x.ndim - 1 - len(batch), 0)]
    is_outer_product = outer and math.prod(outer) == math.prod(x.shape[:-1])
    is_table = is_outer_product and transform.loc.size and x.size
    if not is_table or (dim == 1 and transform.whitener is None):
        return transform.log_peak - compute_squared_distance(transform, x) / 2
    table = map_log_densities(jnp.transpose, flatten_batch(transform), x.reshape(-1, dim))
    return table.reshape(*outer, *batch)


def compute_em_statistics(
    transform: WhiteningTransform,
    mixing: MixingWeights,
    data: Float[Array, "rows dim"] | IncompleteRows,
    row_weights: RowWeights,
) -> EMStatistics:
    """The expectation step of a mixture whose components are the one batch axis of `transform`."""
    mixing = MixingWeights(mixing.factor[:, None], mixing.offset[:, None])
    sum_moments = partial(xla.sum_moments, is_diagonal=transform.whitener is None)

    def summarize(
        log_densities: Table, weights: RowWeights, moments: Callable[[Table], tuple[Array, Array]]
    ) -> EMStatistics:
        log_probs, responsibilities = compute_log_mixture(mixing, log_densities, 0)
        responsibilities *= weights[None]
        totals = responsibilities.sum(-1)
        return EMStatistics(weighted_sum(log_probs, weights), totals, *moments(responsibilities))

    def summarize_incomplete(rows: IncompleteRows, weights: RowWeights) -> EMStatistics:
        log_densities, z, free_directions = condition_on_observed(transform, rows)

        def sum_expected_moments(weights: Table) -> tuple[Array, Array]:
            first, second = sum_moments(z, weights)
            return first, second + sum_moments(free_directions, weights)[1].sum(0)

        return summarize(log_densities, weights, sum_expected_moments)

    def summarize_xla(rows: Array, weights: RowWeights) -> EMStatistics:
        # Without the barrier, XLA repeats the product for each of its uses.
        z = lax.optimization_barrier(xla.whiten_columns(transform, rows))
        log_densities = _convert_to_log_densities(transform, jnp.square(z).sum(1))
        return summarize(log_densities, weights, partial(sum_moments, z))

    def summarize_fused(kernels: ModuleType, rows: Array, weights: RowWeights) -> EMStatistics:
        distances = derivatives.compute_distances(kernels, transform, rows)
        moments = partial(derivatives.compute_moments, kernels, transform, rows)
        return summarize(_convert_to_log_densities(transform, distances), weights, moments)

    if isinstance(data, IncompleteRows):
        width = transform.loc.size * (1 + data.missing_columns.shape[1])
        return sum_rows(summarize_incomplete, data, row_weights, width)
    return _dispatch(
        lambda: sum_rows(summarize_xla, data, row_weights, transform.loc.size),
        lambda kernels, width: sum_rows(
            partial(summarize_fused, kernels), data, row_weights, width
        ),
        transform,
        data,
    )
