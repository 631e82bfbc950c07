"""The inputs and the result of the estimators of mutual information."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxinfo._core.host import Array
from jaxinfo.estimate._data.columns import (
    Codes,
    ColumnMask,
    Columns,
    Scores,
    assign_rank_bins,
    compute_normal_scores,
    compute_plugin_entropy,
    concatenate_columns,
    encode_distinct,
    encode_rows,
    make_pseudorandom_order,
    select_rows,
)

CONFIDENCE_Z = 2.5  # standard errors between an estimate and its lower bound
_MIN_ROWS_PER_LEVEL = 8  # for the plug-in entropy of a column to bound its information


class Variable(NamedTuple):
    """Columns, with one assignment of which are labels."""

    columns: Columns
    is_label: ColumnMask
    classes: Codes  # of the label columns together
    scores: Scores  # normal scores; 0 in a label column
    bins: Codes  # of the first column
    has_labels: bool
    has_measurements: bool
    entropy: float  # of labels, or of a column with many rows for each level; otherwise inf

    def take_rows(self, order: Codes) -> "Variable":
        columns = self.columns.take_rows(order)
        classes, scores = self.classes[order], self.scores[:, order]
        return self._replace(columns=columns, classes=classes, scores=scores, bins=self.bins[order])

    def mark_as_labels(self, is_added: ColumnMask) -> "Variable":
        return _make_variable(self.columns, self.is_label | is_added, self.scores, self.bins)


class InformationProblem(NamedTuple):
    """The variables of I(x; y | z), and their duplicated rows."""

    x: Variable
    y: Variable
    z: Variable | None
    is_original: Bool[Array, " rows"]  # False for a duplicate of another row
    multiplicity: float  # how many times an observation appears, which scales every variance
    multiplicity_error: float
    residuals: "Residuals | None" = None
    table_row_count: int | None = None  # of a table in which most rows lack x or y

    @property
    def variables(self) -> list[Variable]:
        return [v for v in (self.x, self.y, self.z) if v]

    @property
    def row_count(self) -> int:
        return len(self.is_original)

    @property
    def width(self) -> int:
        return len(self.x.scores) + len(self.y.scores) + (len(self.z.scores) if self.z else 0)

    @property
    def scores(self) -> Scores:
        return np.concatenate([v.scores for v in self.variables])


class Residuals(NamedTuple):
    """The residuals of x and y on z, and a low-dimensional summary of the predictions."""

    x: Scores
    y: Scores
    summary: Variable
    is_complete: bool  # whether the regression used all of z
    is_fine: bool  # whether x or y has so few ties that its residual does not leak z
    is_steep: bool  # whether x and y both still vary with z below the distance between neighbors


class InformationEstimate(NamedTuple):
    value: Array
    standard_error: Array  # approximate, for independent variables; inf if there is no estimate
    discretization_bias: float = 0  # what a finer resolution might add

    @property
    def lower_bound(self) -> float:
        """The lower confidence bound, clipped at 0, or −1 for an infinite standard error."""
        margin = CONFIDENCE_Z * self.standard_error
        return max(self.value - margin, 0) if margin < np.inf else -1


def as_variable(columns: Columns, is_label: ColumnMask) -> Variable:
    scores, bins = compute_normal_scores(columns), assign_rank_bins(columns.codes[0])
    return _make_variable(columns, is_label, scores, bins)


def _make_variable(columns: Columns, is_label: ColumnMask, scores: Scores, bins: Codes) -> Variable:
    scores = np.where(is_label[:, None], 0, scores)
    classes, has_measurements = encode_rows(columns.codes, is_label), (scores != 0).any()
    codes = columns.codes[0] if columns.width == 1 else classes
    is_coarse = columns.width == 1 and _MIN_ROWS_PER_LEVEL * codes.max() < columns.row_count
    is_bounded = not has_measurements or is_coarse
    entropy = compute_plugin_entropy(codes) if is_bounded else np.inf
    return Variable(
        columns, is_label, classes, scores, bins, classes.max() > 0, has_measurements, entropy
    )


def as_measurements(values: Scores) -> Variable:
    codes = np.array([encode_distinct(column) for column in values])
    columns = Columns(
        codes, np.zeros(len(codes), np.int8), np.full(len(codes), np.inf), values.dtype
    )
    return as_variable(columns, np.zeros(len(values), bool))


def subsample_problem(problem: InformationProblem, max_rows: int) -> InformationProblem:
    """Return up to `max_rows` rows of `problem` in pseudorandom order, with duplicates last."""
    is_label = np.concatenate([v.is_label for v in problem.variables])
    columns = concatenate_columns(*(v.columns for v in problem.variables))
    order = make_pseudorandom_order(columns, is_label)
    order = order[np.argsort(~problem.is_original[order], stable=True)][:max_rows]

    def take_subsample(v: Variable) -> Variable:
        if max_rows < problem.row_count:
            return as_variable(select_rows(v.columns, order), v.is_label)
        return v.take_rows(order)

    x, y = take_subsample(problem.x), take_subsample(problem.y)
    z = problem.z and take_subsample(problem.z)
    return InformationProblem(
        x, y, z, problem.is_original[order], problem.multiplicity, problem.multiplicity_error
    )


def select_best_estimate(*estimates: InformationEstimate) -> InformationEstimate:
    """Return the first of the estimates with the highest lower bound."""
    return max(estimates, key=lambda estimate: estimate.lower_bound)
