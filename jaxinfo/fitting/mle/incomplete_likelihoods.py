"""Likelihoods of censored rows and of rows with missing cells, with their diagnoses."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._solver.problem import Index, Solution, Status, select_status
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.fitting.data.model import get_components
from jaxinfo.fitting.likelihood import Diagnosis
from jaxinfo.fitting.mle.family import FamilyLikelihood
from jaxinfo.fitting.regression.layout import Names

_MAX_DEGENERATE_LOSS = 1e-8  # below this loss, every interval has a probability of about 1


class CensoredLikelihood(FamilyLikelihood):
    @property
    def is_measured(self) -> bool:
        """True for coarse intervals, whose information is far below what scaled steps assume."""
        has_scaled_steps = self.sample.rows.is_resolved and self.model.count is None
        return super().is_measured or not has_scaled_steps

    @property
    def _exact_weight(self) -> Scalar:
        return self.sample.weights.sum(where=self.sample.rows.is_exact)

    @property
    def kink_weight(self) -> Scalar | None:
        return None if self._is_smooth else self._exact_weight

    def compute_floor_penalty(self, params: Distribution) -> Scalar:
        """Only exact rows gain from a collapse, so the floor has their weight and no more."""
        weight = jnp.where(self._exact_weight > 0, self._exact_weight, self.loss_unit)
        return weight * super().compute_floor_penalty(params)

    def diagnose(self, solution: Solution) -> tuple[Index, Diagnosis]:
        """If one value lies in every interval, the fit only tends to a point mass there."""
        status, diagnosis = super().diagnose(solution)
        if self.log_prior is not None or diagnosis.undetermined is None:
            return status, diagnosis
        rows, is_active = self.sample.rows, self.sample.weights > 0
        has_exact_rows = (rows.is_exact & is_active).any()
        loss = solution.loss - self.compute_floor_penalty(solution.params)
        is_degenerate = ~has_exact_rows & (loss < _MAX_DEGENERATE_LOSS)
        has_width = fit_hooks.widths(get_components(solution.params)) is not None
        if has_width and not (self.fixed or self.template.has_atom_at_zero):
            # The density at that value has no bound, and a run may end before the variance floor.
            max_low = rows.low.max(where=is_active, initial=-jnp.inf)
            has_common_value = ((max_low <= rows.high) | ~is_active).all()
            is_unbounded = has_exact_rows & has_common_value & (status <= Status.STALLED.value)
            status = select_status(is_unbounded, Status.UNBOUNDED, status)
        status = select_status(is_degenerate, Status.SEPARATED, status)
        return status, diagnosis._replace(undetermined=diagnosis.undetermined | is_degenerate)


class MissingDataLikelihood(FamilyLikelihood):
    def _find_unobserved_covariances(self) -> Bool[Array, "dim dim"]:
        """Return the mask of fitted covariances between columns that no row observes together."""
        observed = (self.sample.rows.is_observed & (self.sample.weights > 0)[:, None]).astype(
            jnp.float32
        )
        unobserved = jnp.tril(matmul(observed.T, observed) == 0)
        is_full = isinstance(self.template, MultivariateNormal) and "scale_tril" not in self.fixed
        return unobserved & (is_full | jnp.eye(len(unobserved), dtype=bool))

    def has_standard_errors(self, coordinates: Any) -> Array:
        return ~self._find_unobserved_covariances().any()

    def get_parameter_names(self, params: Distribution) -> Names:
        return (("cov", self.model.row_shape * 2),)

    def diagnose(self, solution: Solution) -> tuple[Index, Diagnosis]:
        status, diagnosis = super().diagnose(solution)
        unobserved = self._find_unobserved_covariances().ravel() & (
            status == Status.CONVERGED.value
        )
        status = select_status(unobserved.any(), Status.UNIDENTIFIED, status)
        return status, diagnosis._replace(undetermined=unobserved)
