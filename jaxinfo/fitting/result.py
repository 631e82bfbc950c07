"""`FitResult`, the return type of every fit, and the message for each `Status`."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinfo._core.arrays import is_traced
from jaxinfo._core.checks import warn_unconverged
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.closures import Partitioned
from jaxinfo._solver.preconditioning import Preconditioner
from jaxinfo._solver.problem import Status
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.fitting.regression.layout import Names
from jaxinfo.fitting.uncertainty.parameter_table import ParameterTable

_SUCCESS_STATUSES = Status.CONVERGED, Status.STOPPED_EARLY
_MAX_LISTED_PARAMETERS = 12
_MESSAGES = {
    Status.CONVERGED: "Converged.",
    Status.MAX_STEPS: (
        "Reached `max_steps` before convergence. Increase it, or pass this result's distribution "
        "or parameters as the next start."
    ),
    Status.STALLED: (
        "The loss stopped decreasing, but its gradient is not 0. If you passed an `optimizer`, "
        "change its learning rate or omit it; with `batch_size`, decay the rate, or pass "
        "`validation`. Otherwise the loss has a kink there, needs float64, or has a plateau at "
        "the start: try another start."
    ),
    Status.NOT_FINITE: (
        "The loss or its gradient was not finite; the result is the best finite iterate, or the "
        "start. Check that the data is not constant and that the start is inside the support of "
        "the data, prior or target, and lower the learning rate of any `optimizer`."
    ),
    Status.INVALID_INPUT: (
        "The input contains NaN, an infinity, a value outside the support or invalid weights. "
        "Make the same call outside jit and vmap to get the index."
    ),
    Status.FLOORED: (
        "The data has no spread{columns}, to the precision of its dtype: its fully observed rows "
        "are constant, or linearly dependent on other columns. Or so many rows are tied that a "
        "heavy-tailed family shrinks onto them. The likelihood has no maximum above the variance "
        "floor, which clamped the scale. Drop such columns, pass rounded values as an `Interval`, "
        "or use a family with fewer parameters."
    ),
    Status.COLLAPSED: (
        "In every start, a component became empty, or collapsed{columns} onto duplicate, isolated "
        "or linearly dependent points. Use fewer or simpler components, more `restarts` or a "
        "`log_prior` on the scale."
    ),
    Status.INFEASIBLE: "No distribution on these outcomes has these moments.",
    Status.SEPARATED: (
        "No finite maximum-likelihood estimate: the loss keeps decreasing as{parameters} diverge, "
        "as under separation, where some inputs predict an outcome perfectly. Add a `log_prior`, "
        "or drop or merge those inputs."
    ),
    Status.UNIDENTIFIED: (
        "Some parameters are not identified:{parameters} can change without changing the fit, so "
        "they were moved as little as possible. Drop a collinear input or a redundant parameter, "
        "or add a `log_prior`. If the inputs are only nearly collinear, center them."
    ),
    Status.UNBOUNDED: (
        "The likelihood has no maximum. Either the model fits the targets exactly, so a scale "
        "shrinks to 0: make it a constant. Or a bound of the support converges to the extreme "
        "rows, which end too abruptly or have many ties: use another family, or pass `tail` in "
        "`fixed`."
    ),
    Status.IMPRECISE: (
        "The summary of the stream is too small for this model, so the loss may be much higher "
        "than that of a fit to all rows. Read the stream again with a larger `capacity`."
    ),
    Status.STOPPED_EARLY: (
        "Stopped early: the validation loss stopped decreasing. The parameters are those with the "
        "lowest validation loss, and not an optimum of the training loss."
    ),
}
_AT_LIMIT_MESSAGES = (
    "Converged, with{parameters} at a limit of the family.",
    "Converged, some with{parameters} at a limit of the family.",
)
_REDUNDANT_COMPONENTS_MESSAGE = (
    "The mixture is not identified: no start reached a proper maximum above the likelihood of "
    "fewer components, so the result has duplicate or redundant ones. Use fewer components."
)


class Specification(Record):
    """The problem that was solved, from which information criteria and uncertainty are computed."""

    total_weight: Float[Array, "*batch"]
    prior_value: Float[Array, "*batch"]
    num_parameters: int = static()
    fixed: tuple[str, ...] = static(default=())
    missing: Literal["raise", "marginalize"] = static(default="raise")
    coordinates: Preconditioner | None = None  # the last preconditioner, without its center
    log_prior: Partitioned | None = None
    model_fn: Partitioned | None = None


class FitResult(Record):
    """The outcome of a fit, as a pytree. Under `vmap` every array gains the batch axes.

    Attributes:
        params: the fitted distribution, or the parameters of `fit_model`.
        loss: the mean negative log-likelihood, without any prior; or the KL or negative ELBO.
        steps: the number of iterations.
        history: the objective at each iteration, padded to `max_steps` with its best value.
        status: a `Status` code.
        floored: which columns have their variance at the floor.
        problem: the problem that was solved, for information criteria and uncertainty.
        undetermined: for each trainable scalar in order, whether it diverges, is not identified
            or is at a limit of the family.
        validation_history: the validation loss at each iteration, padded like `history`.
    """

    params: PyTree
    loss: Float[Array, "*batch"]
    steps: Int[Array, "*batch"]
    history: Float[Array, "*batch max_steps"]
    status: Int[Array, "*batch"]
    floored: Bool[Array, "*batch columns"] | None = None
    problem: Specification | None = None
    column_names: tuple[Any, ...] | None = static(default=None)
    undetermined: Bool[Array, "*batch size"] | None = None
    names: Names = static(default=())
    validation_history: Float[Array, "*batch max_steps"] | None = None

    @property
    def distribution(self) -> Any:
        """The fitted distribution, or for `minimize_kl` a pytree of them."""
        parts = jax.tree.leaves(self.params, is_leaf=lambda x: isinstance(x, Distribution))
        if not all(isinstance(x, Distribution) for x in parts):
            raise AttributeError(
                "This fit has `params`. Pass them to the model for a distribution."
            )
        return self.params

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether the fit reached a proper optimum."""
        return self.status == Status.CONVERGED.value

    @property
    def validation_loss(self) -> Float[Array, "*batch"]:
        """The mean negative log-likelihood of the validation data."""
        if self.validation_history is None:
            raise AttributeError("This fit had no `validation` data.")
        return jnp.nanmin(self.validation_history, -1)

    @property
    def message(self) -> str:
        """The status and a suggested fix, with counts for a batch. Runs on the host."""
        if np.ndim(self.status) == 0:
            return self._describe_status(Status(int(self.status)))
        counts = Counter(np.ravel(self.status).tolist())
        return "\n".join(
            f"{counts[code]} of {counts.total()}: {self._describe_status(Status(code))}"
            for code in sorted(counts)
        )

    @property
    def log_likelihood(self) -> Float[Array, "*batch"]:
        """The total log-likelihood Σᵢ weights[i]·log p(data[i]), without any prior."""
        if self.problem is None:
            raise AttributeError(
                "Only a result of `fit`, `fit_model` or `fit_stream` has a likelihood."
            )
        return -self.problem.total_weight * self.loss

    @property
    def aic(self) -> Float[Array, "*batch"]:
        """Akaike's criterion 2k − 2 log L, for k free parameters. Lower is better."""
        return self._compute_criterion(lambda _: 2)

    @property
    def bic(self) -> Float[Array, "*batch"]:
        """Schwarz's criterion k log n − 2 log L, where n is the total weight. Lower is better."""
        return self._compute_criterion(jnp.log)

    @with_automatic_axes
    def summary(self, data: Any, *, level: float = 0.95, **options: Any) -> ParameterTable:
        """Estimates, standard errors and confidence intervals by name, which print as a table.

        An interval is symmetric in the logarithm of a positive parameter and in the log-odds of a
        probability, so it stays in range. For a batch of fits, every array has the batch axes.

        Args:
            data: as for `standard_errors`.
            level: the confidence level of the intervals.
            **options: for `standard_errors`, such as `weights` or `method`.

        Returns:
            A `ParameterTable`.

        Raises:
            ValueError: If `level` is not between 0 and 1, or `data` is not that of the fit.

        Example:
            >>> data = [1.0, 3.0, 1.0, 3.0]
            >>> ji.fit(ji.Normal, data).summary(data, method="fisher")
                   estimate  std. error    2.5%  97.5%
            loc       2.000       0.500   1.020  2.980
            scale     1.000       0.354  0.5001  2.000
            4 rows, AIC 15.4, BIC 14.1. Converged.
        """
        return build_table(self, data, level, options)

    def _compute_criterion(self, penalty: Callable[[Array], Any]) -> Float[Array, "*batch"]:
        if self.problem is None:
            raise AttributeError("Information criteria need a result of `fit` or `fit_model`.")
        total_penalty = penalty(self.problem.total_weight) * self.problem.num_parameters
        return total_penalty - 2 * self.log_likelihood

    def _describe_status(self, status: Status) -> str:
        template = _MESSAGES[status]
        parameters = self._describe_undetermined(self._merge_flags(self.undetermined, status))
        if status == Status.CONVERGED and parameters:
            template = _AT_LIMIT_MESSAGES[np.ndim(self.status) > 0]
        elif status == Status.UNIDENTIFIED and isinstance(self.params, Mixture) and not parameters:
            template = _REDUNDANT_COMPONENTS_MESSAGE
        columns = np.flatnonzero(self._merge_flags(self.floored, status)).tolist()
        columns = [self.column_names[i] for i in columns] if self.column_names else columns
        return template.format(
            columns=f" in columns {columns}" if columns else "", parameters=parameters
        )

    def _merge_flags(self, flags: Array | None, status: Status) -> np.ndarray:
        """Return the flags that are set in any fit of the batch that has this `status`."""
        if flags is None:
            return np.zeros(0, bool)
        return np.asarray(flags)[np.asarray(self.status) == status].any(0)

    def _describe_undetermined(self, flags: np.ndarray) -> str:
        if not flags.any():
            return ""
        labels: list[str] = []
        for name, shape in self.names:
            leaf, flags = np.split(flags, [math.prod(shape)])
            indices = np.argwhere(leaf.reshape(shape)).tolist()
            is_summarized = leaf.size > 8 and leaf.all()
            labels += [name] if is_summarized else [f"{name}{i or ''}" for i in indices]
        excess = len(labels) - _MAX_LISTED_PARAMETERS
        listed = ", ".join(labels[:_MAX_LISTED_PARAMETERS])
        return f" {listed} and {excess} more" if excess > 0 else f" {listed}"

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.status, Array | np.ndarray):
            return super().__repr__()
        with np.printoptions(precision=6, threshold=24, edgeitems=2):
            summary = f"loss={np.asarray(self.loss)}, steps={np.asarray(self.steps)}"
            return f"FitResult({summary})\n{self.message}\n{self.params}"


@singledispatch
def build_table(result: Any, data: Any, level: float, options: dict[str, Any]) -> ParameterTable:
    """Compute `result.summary`. `uncertainty/intervals.py` registers the implementation.

    That needs the likelihoods of `fit` and `fit_model`, whose modules import this one.
    """
    raise NotImplementedError(f"No summary is registered for {type(result).__name__}.")


def update_specification[Result: FitResult](result: Result, **specification: Any) -> Result:
    """Set fields of `result.problem`. Call it outside `jit`, to keep callables out of the key."""
    assert result.problem is not None
    return replace(result, problem=replace(result.problem, **specification))


def with_column_names[Result: FitResult](result: Result, names: tuple[Any, ...] | None) -> Result:
    return replace(result, params=result.params.with_columns(names), column_names=names)


def warn_unless_converged[Result: FitResult](result: Result) -> Result:
    """Issue a `ConvergenceWarning` if a concrete `result` has a status that indicates failure."""
    if not is_traced(result) and not np.isin(result.status, _SUCCESS_STATUSES).all():
        warn_unconverged(result.message)
    return result
