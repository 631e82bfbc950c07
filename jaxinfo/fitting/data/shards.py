"""Fitting rows that are split over the manual mesh axes of a `shard_map`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.numerics.special import weighted_sum
from jaxinfo._core.pytrees.record import static
from jaxinfo._core.tracing.closures import TracedFunction
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.sharding import all_gather_invariant
from jaxinfo._core.tracing.varying_axes import get_varying_axes
from jaxinfo._solver.curvature import Vector
from jaxinfo._solver.problem import Index, Options, Solution
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.data.incomplete import Incomplete
from jaxinfo.fitting.data.model import Model
from jaxinfo.fitting.data.sample import RawSample, Sample
from jaxinfo.fitting.data.units import Units
from jaxinfo.fitting.likelihood import maximize_likelihood
from jaxinfo.fitting.mle.family import FamilyLikelihood
from jaxinfo.fitting.mle.preparation import (
    clean_sample,
    convert_to_standard_units,
    make_family_likelihood,
)
from jaxinfo.fitting.result import FitResult

_PILOT_ROWS = 8192
_PILOT_STEPS = 1000


def check_axis_name(axis_name: Any, data: PyTree) -> None:
    varying = get_varying_axes(data)
    if axis_name is None and varying:
        raise ValueError(
            f"`data` differs along the shard_map axes {sorted(varying)}. To fit all its rows, "
            "pass them as `axis_name`. To fit each shard alone, give shard_map check_vma=False."
        )
    if axis_name is not None and varying != set(jax.tree.leaves(axis_name)):
        raise ValueError(
            f"`axis_name` is {axis_name!r}, but `data` is split along {sorted(varying)}. It is "
            "for use inside shard_map, with check_vma left on."
        )


class _SummedLikelihood(FamilyLikelihood):
    """`sample` is a replicated pilot sample. Only the loss uses `shard`, which is in raw units."""

    is_summed_over_shards = True

    shard: Sample
    axis_name: Any = static()

    def _compute_mean_loss(self, d: Distribution, units: Units) -> Scalar:
        d = lax.pcast(d, self.axis_name, to="varying")
        log_probs = d.unchecked_log_prob(units.standardize(self.shard.rows))
        return -lax.psum(weighted_sum(log_probs, self.shard.weights), self.axis_name)

    def compute_data_loss(self, params: Distribution) -> Scalar:
        return self._compute_mean_loss(params, self.units)

    def evaluate_rows(self, center: Distribution, step: Vector) -> tuple[Scalar, Array, Array]:
        d = self.apply_displacement(center, step)
        return self.loss(d), self.log_probs(d), self.sample.weights

    def get_default_solver(self) -> None:
        return None

    def compute_reported_loss(self, solution: Solution) -> Scalar:
        return self._compute_mean_loss(
            self.to_user_params(solution.params), self.units._replace(shift=None)
        )

    def start(self, index: Index) -> Distribution:
        avoids_boundary = self.model.template.is_discrete and self.model.count is None
        start = super().start(index)
        zeros = jax.tree.map(jnp.zeros_like, start.unconstrain())
        return self.displace(fit_hooks.off_boundary(start), zeros) if avoids_boundary else start


def _read_local_shard(template: Distribution, raw: RawSample, axis: Any) -> Sample:
    """Return this shard's rows, with weights that sum to 1 over all shards."""
    ones = jnp.ones_like(raw.rows, shape=len(raw.rows))
    weights = ones if raw.weights is None else raw.weights.astype(ones.dtype)
    is_empty, total = (weights == 0).all(), lax.psum(weights.sum(), axis)
    local = clean_sample(template, replace(raw, weights=jnp.where(is_empty, 1, weights)))
    is_invalid = (lax.psum((local.is_invalid & ~is_empty) * 1, axis) > 0) | ~(total > 0)
    # A shard that is all padding may contain invalid values, so it copies another shard's row.
    source_shard = lax.pmin(jnp.where(is_empty, lax.axis_size(axis), lax.axis_index(axis)), axis)
    first_row = jnp.where(lax.axis_index(axis) == source_shard, lax.stop_gradient(local.rows[0]), 0)
    rows = jnp.where(is_empty, lax.psum(first_row, axis), local.rows)
    return Sample(rows, weights / total, total, is_invalid)


def _build_pilot_sample(sample: Sample, axis: Any) -> Sample:
    """Return a replicated subsample of all shards, drawn by weight, with each column's extremes."""
    data, weights = lax.stop_gradient((sample.rows, sample.weights))
    count = max(1, min(len(data), _PILOT_ROWS // lax.axis_size(axis)))
    cumulative = jnp.cumsum(weights)
    offsets = jax.random.uniform(jax.random.key(0), (count,), weights.dtype, 0.01, 0.99)
    index = jnp.searchsorted(cumulative, (jnp.arange(count) + offsets) / count * cumulative[-1])
    flat, is_active = data.reshape(len(data), -1), (weights > 0)[:, None]
    extremes = jnp.where(is_active, jnp.concatenate([flat, -flat], 1), -jnp.inf).argmax(0)
    pilot_weights = jnp.concatenate(
        [jnp.full(count, 1 / count), jnp.full(len(extremes), 1e-3 / len(data))]
    )
    pilot_rows, pilot_weights = (
        all_gather_invariant(x, axis).reshape(-1, *x.shape[1:])
        for x in (
            data[jnp.concatenate([index, extremes])],
            cumulative[-1] * pilot_weights.astype(data.dtype),
        )
    )
    return replace(sample, rows=pilot_rows, weights=pilot_weights / pilot_weights.sum())


@compiled("axis_name")
def fit_shards(
    model: Model,
    raw: RawSample,
    prior: TracedFunction | None,
    key: PRNGKeyArray | None,
    options: Options,
    axis_name: Any,
) -> FitResult:
    """Fit a small replicated pilot sample, then minimize the loss over all shards from there."""
    if fit_hooks.traits(model.template).smoothness != "smooth":
        raise ValueError(
            f"{type(model.template).__name__} has no smooth likelihood, which `axis_name` needs. "
            "Pass the sharded data to `fit` outside shard_map."
        )
    if isinstance(raw.rows, Incomplete):
        raise ValueError(
            "`axis_name` needs complete rows. Pass the sharded data to `fit` outside shard_map."
        )
    shard = _read_local_shard(model.template, raw, axis_name)
    standard = convert_to_standard_units(model.template, _build_pilot_sample(shard, axis_name))
    pilot = make_family_likelihood(model, standard, prior, False, key, options.restarts)
    start = maximize_likelihood(pilot, Options(_PILOT_STEPS, restarts=options.restarts)).params
    pilot = replace(pilot, model=replace(model, start=start), method="descent", has_restarts=False)
    full_likelihood = _SummedLikelihood(**vars(pilot), shard=shard, axis_name=axis_name)
    return maximize_likelihood(full_likelihood, replace(options, restarts=1))
