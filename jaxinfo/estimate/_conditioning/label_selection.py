"""Selection of predictive label columns, for contingency tables that would otherwise be sparse."""

from itertools import combinations

import numpy as np
from jaxtyping import Int

from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo.estimate._data.columns import Codes, encode_distinct, encode_rows
from jaxinfo.estimate.discrete import compute_association

_SIGNIFICANCE_LEVEL = 0.01  # of each step, with Bonferroni correction
_MAX_PAIRS = 500


def select_label_columns(
    x: Int[np.ndarray, "_x rows"], y: Codes, z: Int[np.ndarray, "_z rows"]
) -> tuple[Codes, Codes]:
    """Return the classes of the columns of `x`, and of `z`, that G-tests find to predict `y`.

    Forward selection tries the columns of `z` first, so that their information is not attributed
    to `x`, and finally adds those that predict the selected `x`. All of `z` is selected if its
    remaining columns are jointly significant.
    """
    columns, is_given = np.concatenate([z, x]), np.arange(len(z) + len(x)) < len(z)
    is_selected = np.zeros(len(columns), bool)
    while indices := (
        _find_predictors(columns, y, is_selected, is_given)
        or _find_predictors(columns, y, is_selected, np.ones_like(is_given))
    ):
        is_selected[list(indices)] = True
    x_classes = encode_rows(columns, is_selected & ~is_given)
    while indices := _find_predictors(columns, x_classes, is_selected & is_given, is_given):
        is_selected[list(indices)] = True
    z_classes = encode_rows(columns, is_selected & is_given)
    if _test_association(all_given := encode_rows(z), y, z_classes)[0] < _SIGNIFICANCE_LEVEL:
        z_classes = all_given
    return x_classes, z_classes


def _find_predictors(
    columns: np.ndarray, y: Codes, is_selected: np.ndarray, is_eligible: np.ndarray
) -> tuple[int, ...]:
    """Return the best significant column, or else pair of columns, as for an exclusive or."""
    strata, eligible = encode_rows(columns, is_selected), np.flatnonzero(is_eligible & ~is_selected)
    for size in (1, 2):
        groups = list(combinations(eligible.tolist(), size))[: _MAX_PAIRS if size == 2 else None]
        tests = [
            (*_test_association(encode_distinct(*columns[list(group)]), y, strata), group)
            for group in groups
        ]
        if tests and (best := min(tests))[0] * len(tests) < _SIGNIFICANCE_LEVEL:
            return best[-1]
    return ()


def _test_association(x: Codes, y: Codes, z: Codes) -> tuple[float, float]:
    """Return the p-value of a G-test with the exact null mean, and the negated MI to break ties."""
    information, null_mean, *_ = compute_association(x, y, z)
    if null_mean < 1e-12:
        return 1, 0
    p_value = scipy_special.chdtrc(2 * len(y) * null_mean, 2 * len(y) * max(information, 0))
    return p_value, -information
