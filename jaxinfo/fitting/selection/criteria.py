"""Model selection by information criterion, including the component count of a mixture."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxinfo._core.arrays import Numbers, is_traced
from jaxinfo._core.checks import ConvergenceWarning, check_choice
from jaxinfo._solver.problem import Status
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.fitting.data.model import ModelLike
from jaxinfo.fitting.mle.fit import fit
from jaxinfo.fitting.result import FitResult, warn_unless_converged

Criterion = Literal["aic", "bic"]
CRITERIA = "aic", "bic"

_STATUSES_WITH_LIKELIHOOD = (
    Status.CONVERGED,
    Status.MAX_STEPS,
    Status.STALLED,
    Status.FLOORED,
    Status.SEPARATED,
    Status.UNIDENTIFIED,
)


def fit_candidate(model: ModelLike, data: Numbers, options: dict[str, Any]) -> FitResult:
    """Fit `model` with convergence warnings suppressed, since only the selected fit should warn."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = fit(model, data, **options)
    if is_traced(result) or np.ndim(result.status):
        raise TypeError(
            "Models are ranked on the host, one data set at a time. Under a trace or for groups, "
            "compare the `aic` or `bic` of several fits."
        )
    return result


def has_likelihood(result: FitResult) -> bool:
    """Return False if the likelihood is meaningless, as the unbounded one of a collapsed fit is."""
    return math.isfinite(result.loss) and int(result.status) in _STATUSES_WITH_LIKELIHOOD


class Selection(NamedTuple):
    """The best component count, its fit, and the criterion's value for every count."""

    components: int
    result: FitResult
    scores: dict[int, float]


def select_mixture(
    family: type[Distribution] | Distribution,
    data: Numbers,
    counts: Iterable[int] = range(1, 7),
    *,
    criterion: Criterion = "bic",
    **options: Any,
) -> Selection:
    """Fit `Mixture.of(family, count)` for each count, and select the lowest BIC or AIC.

    The shape of the result depends on the data, so this runs on the host.

    Args:
        family: the family of the components, as for `Mixture.of`.
        data: as for `fit`.
        counts: the component counts to try.
        criterion: "bic" or "aic".
        **options: for every call of `fit`.

    Returns:
        A named tuple of the best count `components`, its `result`, and `scores` by count. A
        collapsed fit scores inf.

    Raises:
        ValueError: If `counts` is empty.
        TypeError: If the call is traced, or `options` has `groups`.

    Example:
        >>> data = np.random.default_rng(0).normal(size=200) + 8 * (np.arange(200) % 2)
        >>> ji.select_mixture(ji.Normal, data, [1, 2]).components
        2
    """
    check_choice(criterion, "criterion", CRITERIA)
    results = {count: fit_candidate(Mixture.of(family, count), data, options) for count in counts}
    if not results:
        raise ValueError("`counts` is empty.")
    # A constant column is floored for every count, so floored fits can still be ranked.
    scores = {
        count: float(getattr(result, criterion)) if has_likelihood(result) else np.inf
        for count, result in results.items()
    }
    best = min(scores, key=scores.__getitem__)
    return Selection(best, warn_unless_converged(results[best]), scores)
