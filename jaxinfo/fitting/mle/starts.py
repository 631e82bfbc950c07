"""Initial parameters of a fit: k-means for mixtures, and perturbations for restarts."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxinfo._core.arrays import RowWeights, add_axes, matmul, select_tree
from jaxinfo._core.host import mix_hash_bits
from jaxinfo._core.numerics.moments import compute_mean_and_std
from jaxinfo._core.tracing.sharding import is_sharded, search_cumulative_weight, take_rows
from jaxinfo._kernels.loops.blocks import map_rows, sum_rows
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.fitting.data.model import build_mixture, get_mixing_probs
from jaxinfo.fitting.data.sample import Sample
from jaxinfo.fitting.mle.em import estimate_mixture, tabulate_components

Features = Float[Array, "rows dim"]
Centers = Float[Array, "clusters dim"]

_LLOYD_STEPS = 30
_CANDIDATE_COUNT = 4
_MIN_CORESET_ROWS = 8192
_ROWS_PER_COORDINATE = 16
_OVERSAMPLING_FACTOR = 3  # centers per component, before merging
_OVERSAMPLED_LLOYD_STEPS = 3
_HASH_INCREMENT = np.uint32(0x9E3779B9)  # since the hash maps 0 to 0
_UNUSED_CENTER = 1e15  # a coordinate so large that no row is nearest to it


def _draw_uniform(
    key: PRNGKeyArray, index: ArrayLike, count: int, dtype: DTypeLike
) -> Float[Array, " count"]:
    """Return values in (0, 1) for restart `index`. A hash compiles far faster than a generator."""
    bits = jnp.arange(count, dtype=jnp.uint32)
    for word in (*jax.random.key_data(key), jnp.asarray(index).astype(jnp.uint32), np.uint32(0)):
        bits = mix_hash_bits(bits + _HASH_INCREMENT) ^ word
    return ((bits >> 9).astype(dtype) + 0.5) / (1 << 23)


def _compute_squared_distances(centers: Centers, rows: Features) -> Float[Array, "clusters rows"]:
    return jnp.square(rows.T[None] - centers[:, :, None]).sum(1)


def _find_nearest_center(centers: Centers, rows: Features) -> Int[Array, " rows"]:
    return _compute_squared_distances(centers, rows).argmin(0)


def _compute_memberships(labels: Int[Array, " rows"], weights: RowWeights, count: int) -> Array:
    return jnp.where(labels == jnp.arange(count)[:, None], weights, 0)


def _sample_rows(
    levels: Float[Array, " candidates"], mass: RowWeights
) -> Int[Array, " candidates"]:
    """Invert the cumulative `mass`, so that a weight of 2 acts as a repeated row."""
    if is_sharded(mass):
        return search_cumulative_weight(jnp.arange(len(mass)), mass, levels * mass.sum())
    cumulative = jnp.cumsum(mass)
    return jnp.searchsorted(cumulative, levels * cumulative[-1], method="compare_all")


def _seed_centers(
    levels: Float[Array, " _"], rows: Features, weights: RowWeights, is_kmeans_plus_plus: Array
) -> Centers:
    """Return greedy k-means++ centers, or else distinct random rows, which are rarely outliers.

    Each center takes `_CANDIDATE_COUNT` of the uniform `levels`.
    """

    def add_center(nearest: RowWeights, levels: Array) -> tuple[RowWeights, Array]:
        is_greedy = is_kmeans_plus_plus & ~jnp.isinf(nearest.min())
        mass = weights * jnp.where(is_greedy, nearest, nearest > 0)
        candidates = take_rows(rows, _sample_rows(levels, jnp.where(mass.sum() > 0, mass, weights)))
        distances = jnp.minimum(nearest, _compute_squared_distances(candidates, rows))
        choice = jnp.where(is_greedy, (distances * weights).sum(1).argmin(), 0)
        return distances[choice], candidates[choice]

    levels = levels.reshape(-1, _CANDIDATE_COUNT)
    return lax.scan(add_center, jnp.full_like(weights, jnp.inf), levels)[1]


def _run_lloyd(
    centers: Centers, rows: Features, weights: RowWeights, steps: Int[Array, ""]
) -> Centers:
    def update_centers(state: tuple[Centers, Array]) -> tuple[Centers, Array]:
        centers, remaining_steps = state

        def sum_moments(rows: Features, weights: RowWeights) -> tuple[Array, Array]:
            sample_weights = _compute_memberships(
                _find_nearest_center(centers, rows), weights, len(centers)
            )
            return sample_weights.sum(1, keepdims=True), matmul(sample_weights, rows)

        mass, moment = sum_rows(sum_moments, rows, weights, centers.size)
        updated = jnp.where(mass > 0, moment / jnp.where(mass > 0, mass, 1), centers)
        return updated, jnp.where(jnp.abs(updated - centers).max() < 1e-2, 0, remaining_steps - 1)

    return lax.while_loop(lambda state: state[1] > 0, update_centers, (centers, steps))[0]


def _merge_clusters(
    centers: Centers, rows: Features, weights: RowWeights, count: int
) -> Float[Array, "_ dim"]:
    """Ward's method: repeatedly merge the two clusters that add least to the squared error."""
    index = jnp.arange(len(centers))

    def merge_pair(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        centers, mass, is_active = state
        pair_mass = jnp.maximum(mass + mass[:, None], jnp.finfo(mass.dtype).tiny)
        cost = mass * mass[:, None] / pair_mass * _compute_squared_distances(centers, centers)
        is_pair = is_active & is_active[:, None] & (index > index[:, None])
        i, j = jnp.divmod(jnp.where(is_pair, cost, jnp.inf).argmin(), len(centers))
        centers = centers.at[i].add((centers[j] - centers[i]) * (mass[j] / pair_mass[i, j]))
        return centers, mass.at[i].add(mass[j]), is_active.at[j].set(False)

    mass = _compute_memberships(_find_nearest_center(centers, rows), weights, len(centers)).sum(1)
    centers, _, is_active = lax.fori_loop(
        count, len(centers), merge_pair, (centers, mass, index >= 0)
    )
    return centers[jnp.nonzero(is_active, size=count)]


def _sample_coreset(
    levels: Float[Array, " size"], rows: Features, weights: RowWeights
) -> tuple[Int[Array, " size"], Float[Array, " size"]]:
    """Return the indices and weights of a lightweight coreset (Bachem, Lucic and Krause 2018).

    Half of the rows are sampled in proportion to their squared distance from the mean, 0, so that a
    small distant cluster is represented.
    """
    importance = 1 + jnp.square(rows).mean(1)
    cumulative = jnp.cumsum(weights * importance)
    positions = (jnp.arange(len(levels)) + 0.01 + 0.98 * levels) / len(levels)
    indices = jnp.searchsorted(cumulative, positions * cumulative[-1])
    sample_weights = jnp.where(weights[indices] > 0, 1 / importance[indices], 0)
    return indices, sample_weights / sample_weights.sum()


def make_kmeans_start(
    template: Distribution,
    sample: Sample,
    count: int,
    key: PRNGKeyArray,
    index: ArrayLike,
    cluster_count: ArrayLike | None = None,
) -> Mixture:
    """Return a mixture estimated from clusters of the standardized columns.

    Even restarts run k-means to convergence. That gives similar clusters each time, so odd restarts
    take one step from random rows. Components from `cluster_count` on are copies of the first.
    """
    sources = jnp.arange(count)
    is_cluster = sources < (count if cluster_count is None else cluster_count)
    sources = jnp.where(is_cluster, sources, 0)
    data, weights = sample.rows, sample.weights
    features = fit_hooks.cluster_features(template, data).reshape(len(data), -1)
    mean, std = compute_mean_and_std(features, weights)
    features = (features - mean) / jnp.where(std > 0, std, 1)
    is_full_kmeans = jnp.asarray(index) % 2 == 0
    size = max(_MIN_CORESET_ROWS, _ROWS_PER_COORDINATE * count * features.shape[1])
    steps = jnp.where(is_full_kmeans, _LLOYD_STEPS, 1)
    if len(data) <= 2 * size or is_sharded((data, weights)):
        levels = _draw_uniform(key, index, _CANDIDATE_COUNT * count, weights.dtype)
        centers = _seed_centers(levels, features, weights, is_full_kmeans)
        centers = _run_lloyd(
            jnp.where(is_cluster[:, None], centers, _UNUSED_CENTER), features, weights, steps
        )
    else:
        # From two centers in one cluster, EM takes hundreds of steps, which are costly on many
        # rows. So k-means runs on a coreset with extra centers, which cover every cluster.
        level_count = size + _CANDIDATE_COUNT * _OVERSAMPLING_FACTOR * count
        levels = _draw_uniform(key, index, level_count, weights.dtype)
        indices, sample_weights = _sample_coreset(levels[:size], features, weights)
        rows = features[indices]
        centers = _seed_centers(levels[size:], rows, sample_weights, is_full_kmeans)
        centers = _run_lloyd(
            centers, rows, sample_weights, jnp.minimum(steps, _OVERSAMPLED_LLOYD_STEPS)
        )
        centers = jnp.where(
            is_cluster[:, None],
            _merge_clusters(centers, rows, sample_weights, count),
            _UNUSED_CENTER,
        )
        centers = _run_lloyd(centers, rows, sample_weights, steps)
        if isinstance(template, Gaussian):  # other families could give unsampled rows density 0
            data, features, weights = data[indices], rows, sample_weights
    labels = map_rows(partial(_find_nearest_center, centers), features, centers.size)
    start = estimate_mixture(template, data, weights, lambda k: labels == k, sources)
    probs = divide_among_copies(get_mixing_probs(start), sources)
    return build_mixture(probs, fit_hooks.off_boundary(start.components))


def divide_among_copies(probs: Float[Array, " count"], sources: Int[Array, " count"]) -> Array:
    """Divide each weight by the number of components that have the same source."""
    return probs / (sources == sources[:, None]).sum(1).astype(probs.dtype)


def perturb_duplicate_components(d: Distribution) -> Distribution:
    """Perturb equal components, which would otherwise stay equal and converge to a saddle point."""
    if not isinstance(d, Mixture):
        return d
    table = tabulate_components(d.components)
    is_copy = jnp.tril((table[:, None] == table).all(-1), -1).any(1)
    perturbed = perturb_components(d.components, is_copy.astype(d.float_type), is_shared=False)
    return build_mixture(
        d.mixing.class_probs(), select_tree(is_copy.any(), perturbed, d.components)
    )


def perturb_components(
    components: Distribution, factors: Float[Array, " count"], is_shared: bool = True
) -> Distribution:
    """Move each by its factor times a fixed direction: the same one for all, if `is_shared`."""

    def make_step(x: Array) -> Array:
        shape = (1, *x.shape[1:]) if is_shared else x.shape
        direction = jnp.sin(2.4 * jnp.arange(1, math.prod(shape) + 1, dtype=x.dtype)) / 3
        return add_axes(factors, x.ndim - 1) * direction.reshape(shape)

    return fit_hooks.displaced(components, jax.tree.map(make_step, components.unconstrain()))


def add_jitter(d: Distribution, key: PRNGKeyArray) -> Distribution:
    """Return `d` after a random step of about its own width."""
    flat, unravel = ravel_pytree(d.unconstrain())
    return fit_hooks.displaced(d, unravel(jax.random.normal(key, flat.shape, flat.dtype)))
