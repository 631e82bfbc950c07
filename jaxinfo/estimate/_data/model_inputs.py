"""Numeric encodings of a variable, as inputs to a network or a regression."""

import numpy as np
from jaxtyping import Float, Int

from jaxinfo._core.host import Array, mix_hash_bits
from jaxinfo.estimate._data.columns import compute_normal_scores
from jaxinfo.estimate._data.variables import Variable

MAX_INDICATORS = 128


def make_model_inputs(variable: Variable) -> Float[Array, "features rows"]:
    """Return normal scores, and an indicator for each of the most frequent labels.

    Their signs and order depend only on their values, so the result is invariant to the names and
    signs of the columns. Constant features are omitted, unless all are constant.
    """
    columns, row_count = variable.columns, variable.columns.row_count
    is_expanded = variable.is_label & (columns.codes.max(1) > 1)
    features = np.where(is_expanded[:, None], 0, compute_normal_scores(columns))
    if is_expanded.any():
        indicators = make_indicators(columns.codes[is_expanded])
        features = np.concatenate([features, indicators.astype(features.dtype)])
    probe = mix_hash_bits(np.arange(1, row_count + 1, dtype=np.uint32)) / 2**32 - 0.5
    projections = features @ probe.astype(features.dtype)
    order = np.argsort(-np.abs(projections), stable=True)[: max(1, np.count_nonzero(projections))]
    return (features * np.sign(projections)[:, None])[order]


def make_indicators(codes: Int[Array, "columns rows"]) -> Float[Array, "_indicators rows"]:
    """Return a centered indicator for each of the most frequent repeated levels of `codes`."""
    level_count = codes.max() + 1
    counts = np.concatenate([np.bincount(column, minlength=level_count) for column in codes])
    most_frequent = np.argsort(-counts, stable=True)[: min(MAX_INDICATORS, (counts > 1).sum())]
    column, level = np.divmod(most_frequent, level_count)
    is_level = codes[column] == level[:, None]
    return 2 * (is_level - is_level.mean(1, keepdims=True))
