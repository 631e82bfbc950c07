"""One fit for each group of rows."""

from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxinfo._core.arrays import is_traced
from jaxinfo._core.checks import warn_unconverged
from jaxinfo._core.pytrees.record import static
from jaxinfo._core.tracing.closures import TracedFunction
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.problem import Options, Status
from jaxinfo.fitting.data.groups import Groups, map_groups
from jaxinfo.fitting.data.model import Model
from jaxinfo.fitting.data.sample import RawSample
from jaxinfo.fitting.mle.preparation import fit_sample
from jaxinfo.fitting.result import FitResult, update_specification

_MAX_NAMED_GROUPS = 8


class GroupedResult(FitResult):
    """A `FitResult` whose arrays have one entry for each of `groups` on their first axis.

    `history` keeps only its last entry.
    """

    labels: tuple[Any, ...] = static(default=())
    label_type: np.dtype = static(default=np.dtype(object))

    @property
    def groups(self) -> np.ndarray:
        """The labels, sorted."""
        return np.fromiter(self.labels, self.label_type, len(self.labels))

    def group(self, label: Any) -> FitResult:
        """Return the result of one group, as if its rows had been fitted alone.

        Args:
            label: one of `groups`.

        Returns:
            A `FitResult` without the group axis.

        Raises:
            KeyError: if `label` is not in `groups`.
        """
        if not len(indices := np.flatnonzero(self.groups == label)):
            raise KeyError(f"`label` must be one of `.groups`, got {label!r}.")
        assert self.problem is not None
        result = jax.tree.map(lambda x: x[indices[0]], self.as_batch())
        return update_specification(result, log_prior=self.problem.log_prior)

    def as_batch(self) -> FitResult:
        """Return the result without labels or prior, so that every leaf has a group axis."""
        batch = FitResult(**{field.name: getattr(self, field.name) for field in fields(FitResult)})
        return update_specification(batch, log_prior=None)


Settings = tuple[Model, TracedFunction | None, PRNGKeyArray | None, Options]


@compiled(fast_compile="always")
def _fit_block(settings: Settings, samples: RawSample, _: None) -> FitResult:
    model, prior, key, options = settings
    fits = jax.vmap(lambda raw: fit_sample(model, raw, prior, key, options))(samples)
    return replace(fits, history=fits.history[:, -1:])


def fit_groups(settings: Settings, raw: RawSample, groups: Groups) -> GroupedResult:
    fits = map_groups(_fit_block, settings, raw, groups)
    labels = tuple(groups.labels.tolist())
    return GroupedResult(**vars(fits), labels=labels, label_type=groups.labels.dtype)


def warn_about_groups(result: GroupedResult) -> None:
    if is_traced(result):
        return
    if failed := result.groups[np.asarray(result.status) != Status.CONVERGED].tolist():
        suffix = (
            f" and {len(failed) - _MAX_NAMED_GROUPS} more" if failed[_MAX_NAMED_GROUPS:] else ""
        )
        warn_unconverged(
            f"The groups {failed[:_MAX_NAMED_GROUPS]}{suffix} did not converge. Select the others "
            f"by `.converged`.\n{result.message}"
        )
