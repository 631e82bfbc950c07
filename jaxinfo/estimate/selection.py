"""Greedy selection of columns that are informative and not redundant."""

from typing import Any, Literal

import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Int

from jaxinfo._core.checks import check_choice, check_count
from jaxinfo._core.host import Array
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo.estimate._data.callback import run_estimator
from jaxinfo.estimate._data.columns import Codes, encode_rows
from jaxinfo.estimate._data.reading import AnyColumns, Missing, Samples
from jaxinfo.estimate.discrete import Association
from jaxinfo.estimate.features import (
    Features,
    as_features,
    compute_feature_associations,
    read_table_and_target,
    select_usable_rows,
)

_MAX_BINS = 8
_MIN_NEW_FRACTION = 0.1  # of a column's information; below it, the column is redundant
_TIE_TOLERANCE = 1e-6  # nats, so that rounding error does not choose between duplicates
_MAX_DETERMINED_ENTROPY = 1e-7  # of a column, given one that determines it


@with_automatic_axes
def select_features(
    table: Samples,
    y: Samples,
    count: int,
    *,
    criterion: Literal["jmi", "mrmr"] = "jmi",
    discrete: Any = None,
    missing: Missing = "raise",
) -> Int[Array, " count"]:
    """Greedily select `count` columns of `table` that are jointly most informative about `y`.

    Each step selects the column X with the best mean, over the selected columns S, of I(X; y | S)
    for "jmi" (Yang and Moody 1999), or of I(X; y) − I(X; S) for "mrmr" (Peng, Long and Ding 2005).
    A column that any one S makes nearly redundant is ranked last.
    Measurements are cut into up to 8 bins of equal count, and each term is corrected for chance.

    Args:
        table: shape `(rows, columns)`. A SciPy sparse matrix is never made dense.
        y: labels or measurements, of shape `(rows,)` or `(rows, targets)`.
        count: the number of columns to select.
        criterion: "jmi" also finds columns that are informative only together with another.
        discrete: as for `mutual_information_scores`.
        missing: "drop" counts a row that lacks a value as uninformative for that column, so each
            term is scaled by the fraction of rows that the column has.

    Returns:
        The column indices in the order of selection, of shape `(count,)`.

    Raises:
        ValueError: a value is missing, the row counts differ, or `count` exceeds the column count.

    Example:
        >>> y = np.arange(400) % 4
        >>> print(ji.estimate.select_features(np.c_[y > 1, y > 1, y == 0], y, 2))
        [0 2]
    """
    check_choice(criterion, "criterion", ("jmi", "mrmr"))
    features, target = read_table_and_target(table, y, discrete, missing)
    if check_count(count, "count") > features.width:
        raise ValueError(f"`count` is {count}, but `table` has only {features.width} columns.")
    result_type = ShapeDtypeStruct((count,), np.int32)
    return run_estimator(_select_greedily, result_type, features, target, count, criterion)


def _assign_bins(counts: Any, row_count: int) -> Any:
    """Return each level's bin by midrank. A mode that exceeds one bin gets a bin of its own."""
    bin_count = min(_MAX_BINS, max(2, round(row_count ** (1 / 3) / 2)))
    midranks = (counts.cumsum() - counts / 2) / row_count
    mode = counts.argmax()
    mode_offset = (midranks > midranks[mode]) * 1 + (midranks >= midranks[mode])
    bins = (midranks * bin_count).astype(int).clip(0, bin_count - 1)
    return bins + mode_offset * (counts[mode] * bin_count > row_count)


def _discretize(features: Features) -> tuple[Features, np.ndarray]:
    """Return a copy of `features` with binned measurements, and each column's level count."""
    level_counts, is_label, _ = features.classify_columns()
    features = features._replace(codes=features.codes.copy(), background=features.background.copy())
    for index, counts in enumerate(features.iter_value_counts()):
        if not is_label[index]:
            bins = np.unique(_assign_bins(counts, max(counts.sum(), 1)), return_inverse=True)[1]
            features.recode(index, bins)
            level_counts[index] = bins.max() + 1
    return features, level_counts


def _select_greedily(
    table: Features | AnyColumns, target: AnyColumns, count: int, criterion: str
) -> np.ndarray:
    features, target = select_usable_rows(table, target)
    features, level_counts = _discretize(features)
    y = encode_rows(_discretize(as_features(target))[0].codes.reshape(target.codes.shape))

    def associate_all(y: Codes, z: Codes) -> Association:
        return compute_feature_associations(features, np.arange(features.width), level_counts, y, z)

    marginal = associate_all(y, 0 * y)
    relevance, is_determined = marginal.corrected, marginal.x_entropy == 0
    total_gain, min_gain = 0 * relevance, relevance
    selected: list[int] = []
    while True:
        is_relevant = relevance > 2 * marginal.null_mean
        is_redundant = is_relevant & (min_gain < _MIN_NEW_FRACTION * relevance)
        tier = np.where(is_determined, 2, is_redundant)
        tier[selected] = 3
        score = np.where(tier == tier.min(), total_gain if selected else relevance, -np.inf)
        selected.append(int(np.argmax(score >= score.max() - _TIE_TOLERANCE)))
        if len(selected) == count:
            return np.array(selected)
        codes = features.get_column(selected[-1]).codes[0]
        # The rows that the selected column lacks form one stratum.
        conditional = associate_all(y, np.where(codes < 0, codes.max() + 1, codes))
        gain = conditional.corrected
        if criterion == "mrmr":
            gain = relevance - associate_all(np.maximum(codes, 0), np.minimum(codes, 0)).corrected
        total_gain, min_gain = total_gain + gain, np.minimum(min_gain, conditional.corrected)
        is_determined |= conditional.x_entropy < _MAX_DETERMINED_ENTROPY
