"""Initial parameters for a family that defines no `_estimate`, at any scale of the data."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfo._core.arrays import Data, RowWeights
from jaxinfo._core.numerics.moments import compute_mean_and_std
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo.distributions._base.core import DistributionCore

_MAX_SEARCHED_PARAMETERS = 4


def make_default[Family: DistributionCore](family: type[Family], dtype: np.dtype) -> Family:
    """Return the distribution whose unconstrained parameters are 0."""
    constraints = family.parameter_constraints()
    if not constraints or any(c.event_ndim for c in constraints.values()):
        raise TypeError(f"Pass a {family.__name__} to start from as `model`, not the family.")
    zero = jnp.zeros((), dtype)
    return family.unchecked(**{k: c.from_free(zero, zero + 0.5) for k, c in constraints.items()})


def search_grid[Family: DistributionCore](d: Family, data: Data, weights: RowWeights) -> Family:
    """Maximize the likelihood over a grid of the parameters of `d` and statistics of `data`."""
    data, weights = lax.stop_gradient((data, weights))
    center, scale = compute_mean_and_std(data, weights)
    constraints = d.parameter_constraints()
    trainable = [k for k in d.parameters if k in constraints and constraints[k].to_free]
    names, candidates = trainable[:_MAX_SEARCHED_PARAMETERS], {}
    for name in names:
        leaf = d.parameters[name]
        statistics = [x if x.shape == leaf.shape else x.mean() for x in (center, scale, 1 / scale)]
        candidates[name] = jnp.stack(jnp.broadcast_arrays(leaf, *statistics))

    def build(indices: jax.Array) -> Family:
        pairs = zip(names, indices, strict=True)
        return d._replace(**{name: candidates[name][index] for name, index in pairs})

    def compute_log_likelihood(indices: jax.Array) -> jax.Array:
        value = weighted_sum(build(indices).unchecked_log_prob(data), weights)
        return jnp.where(build(indices).is_valid() & jnp.isfinite(value), value, -jnp.inf)

    grid = jnp.array(list(itertools.product(range(4), repeat=len(names))), int)
    return build(grid[lax.map(compute_log_likelihood, grid).argmax()])
