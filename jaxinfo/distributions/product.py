"""Independent distributions of any families as one over a vector: a mean-field approximation."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Shape, logical_and_all
from jaxinfo._core.pytrees.unflatten import unflatten
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.rowwise import is_distribution
from jaxinfo.distributions._shared.weighted_samples import WeightedSamples
from jaxinfo.distributions.base import Distribution, Points
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.gaussian import Gaussian, sample_moment_matched_normal
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.log_normal import LogNormal
from jaxinfo.distributions.normal import Normal
from jaxinfo.distributions.transformed import Transformed

_MAX_COMBINATIONS = 256


def _get_sample_shape(d: Distribution) -> Shape:
    return d.batch_shape + d.event_shape


def _unwrap_independent(d: Distribution) -> Distribution:
    """A flattened sample does not depend on which of its axes are batch axes."""
    return _unwrap_independent(d.base) if isinstance(d, Independent) else d


def _get_noise_size(d: Distribution) -> int:
    """The number of standard normal variates that determine one sample, or 0 if none do."""
    if isinstance(d, Transformed | Independent):
        return _get_noise_size(d.base)
    return math.prod(_get_sample_shape(d)) if isinstance(d, Gaussian | LogNormal) else 0


def _transform_noise(d: Any, noise: Float[Array, "count size"]) -> tuple[Points, Any]:
    """Return samples with one stratum, and their `logs`."""
    if isinstance(d, Independent):
        return _transform_noise(d.base, noise)
    if isinstance(d, Transformed):
        return d._push_forward(*_transform_noise(d.base, noise))
    if isinstance(d, LogNormal):
        logs = _transform_noise(Normal.unchecked(**d.parameters), noise)[0]
        return jnp.exp(logs), jnp.stack([logs, 0 * logs], -1)
    return d.unwhiten(noise.reshape(len(noise), 1, *d.batch_shape, d.dim)), None


class Product(Distribution, builtin=True):
    """For `minimize_kl`. Its event is the concatenation of its factors' flattened samples.

    It has no `log_prob`, since the density of a factor may need the `logs` of its samples.
    """

    structure: Any

    def __init__(self, tree: PyTree):
        named, structure = jax.tree.flatten_with_path(tree, is_leaf=is_distribution)
        components = {f"start{jax.tree_util.keystr(path)}": d for path, d in named}
        if not components:
            raise ValueError("`start` contains no distributions.")
        for name, d in components.items():
            if not is_distribution(d):
                raise TypeError(
                    f"`{name}` must be a distribution such as ji.Normal(0, 1), not {d!r:.80}."
                )
            if d.is_discrete and not isinstance(_unwrap_independent(d), Classes):
                raise ValueError(
                    f"`{name}` must have a density, or be a Bernoulli or Categorical, since the "
                    f"samples of {type(d).__name__} have no gradient."
                )
        self._store(components, structure=structure)

    @property
    def leaf_distributions(self) -> list[Distribution]:
        return list(self.parameters.values())

    @property
    def factors(self) -> list[Distribution]:
        """The distributions in the tree, with any `Independent` unwrapped."""
        return list(map(_unwrap_independent, self.leaf_distributions))

    def as_tree(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaf_distributions)

    def map(self, function: Callable[[Distribution], Distribution]) -> Self:
        return self._replace(**{name: function(d) for name, d in self.parameters.items()})

    def unflatten(self, point: Float[Array, " size"]) -> PyTree:
        """Split one event into a pytree of points. Class labels become integers, for indexing."""
        points = unflatten(
            point, self.structure, tuple(map(_get_sample_shape, self.leaf_distributions))
        )
        return jax.tree.map(
            lambda x, d: x.astype(int) if isinstance(_unwrap_independent(d), Categorical) else x,
            points,
            self.as_tree(),
        )

    @property
    def batch_shape(self) -> Shape:
        return ()

    @property
    def event_shape(self) -> Shape:
        return (sum(math.prod(_get_sample_shape(d)) for d in self.leaf_distributions),)

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        return self.map(lambda d: d.broadcast_to(d.batch_shape, keep_shared))

    def is_valid(self) -> Bool[Array, ""]:
        return logical_and_all(*(d.is_valid().all() for d in self.leaf_distributions))

    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        raise self._make_not_implemented_error("density")

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        updated = {name: fit_hooks.displaced(d, step[name]) for name, d in self.parameters.items()}
        return self._replace(**updated)

    def sample_weighted(self, key: PRNGKeyArray, count: int, matched: bool) -> WeightedSamples:
        """The strata are all combinations of the factors' strata. `logs` has each one's samples."""
        noise_key, *keys = jax.random.split(key, 1 + len(self.leaf_distributions))
        # One matched sample for all, so that their cross moments are exact too.
        sizes = [_get_noise_size(d) for d in self.factors]
        noise = sample_moment_matched_normal(noise_key, count, max(sum(sizes), 1), self.float_type)
        count, per_factor = len(noise), []
        for d, item, z in zip(
            self.factors, keys, jnp.split(noise, np.cumsum(sizes), 1), strict=False
        ):
            if z.size:
                points, logs = _transform_noise(d, z)
                per_factor.append(
                    WeightedSamples(points, jnp.ones((count, 1, *d.batch_shape), z.dtype), logs)
                )
            else:  # moment-matched samples would be equal across the batch
                per_factor.append(d.sample_weighted(item, count, False))
        points = self._combine_strata([x.points for x in per_factor], count)
        weights = self._combine_strata([x.weights for x in per_factor], count).prod(-1)
        return WeightedSamples(points, weights, per_factor)

    def log_prob_of_samples(self, x: Points, logs: Any) -> Float[Array, "*points"]:
        pairs = zip(self.factors, logs, strict=True)
        per_factor = [d.log_prob_of_samples(item.points, item.logs) for d, item in pairs]
        return self._combine_strata(per_factor, len(x)).sum(-1)

    def _combine_strata(self, arrays: list[Array], count: int) -> Float[Array, "count strata size"]:
        """Concatenate each factor's array of shape (count, its strata, *batch, ...)."""
        sizes = [math.prod(d.batch_shape) for d in self.factors]
        total = math.prod(x.shape[1] ** size for x, size in zip(arrays, sizes, strict=True))
        if total > _MAX_COMBINATIONS:
            raise ValueError(
                f"The mixtures and classes in `start` have over {_MAX_COMBINATIONS} combinations, "
                "each of which needs its own samples. Sum discrete unknowns out of `target`."
            )
        parts, stride = [], 1
        for x, size in zip(arrays, sizes, strict=True):
            strata = x.shape[1]
            x = x.reshape(len(x), strata, size, -1)
            if strata > 1:
                indices = np.arange(total)[:, None] // (stride * strata ** np.arange(size)) % strata
                x, stride = x[:, indices, np.arange(size)], stride * strata**size
            parts.append(
                jnp.broadcast_to(x, (count, total, *x.shape[2:])).reshape(count, total, -1)
            )
        return jnp.concatenate(parts, -1)
