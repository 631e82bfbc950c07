"""The estimator of Kraskov, Stögbauer and Grassberger (2004), for labels and ties too.

It compares the row count in a small box with the count expected under independence. A box never
spans two labels. Where rows tie at its edge, the estimate is the mean over all tie-breaking
orders, so no jitter is needed.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
from jaxtyping import Float

from jaxinfo._core.checks import check_count
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array
from jaxinfo._kernels.neighbors import Counts
from jaxinfo.estimate._data.columns import Codes, concatenate_columns, encode_distinct, encode_rows
from jaxinfo.estimate._data.variables import InformationEstimate, InformationProblem, Variable
from jaxinfo.estimate._neighbors.search import count_within, find_nearest

PerRow = Float[Array, " rows"]

DEFAULT_NEIGHBOR_COUNT = 4
_MAX_NEIGHBORS = 1000
MAX_FAST_COLUMNS = 4
_MAX_WIDE_ROWS = 100_000  # with more than FEW_COLUMNS, where the search is nearly all pairs
_GRID_SCALE = 2.0**20
_LABEL_SPACING = 16  # wider than the range of any normal scores
_MIN_CLASS_ROWS_PER_NEIGHBOR = 6  # a smaller class uses fewer neighbors


def check_neighbor_count(neighbor_count: int) -> int:
    return check_count(neighbor_count, "neighbours", maximum=_MAX_NEIGHBORS)


def check_search_size(row_count: int, column_count: int, alternative: str) -> None:
    if column_count > MAX_FAST_COLUMNS and row_count > _MAX_WIDE_ROWS:
        raise ValueError(
            f"A neighbor search in {column_count} columns compares nearly all pairs, so it takes "
            f"at most {_MAX_WIDE_ROWS:,} rows, not {row_count:,}. Use {alternative}, "
            "or a subsample."
        )


def check_sample_size(row_count: int, dim: int, neighbor_count: int, name: str) -> None:
    """Check the sample size for an entropy or a divergence, which has no fallback method."""
    check_search_size(
        row_count, dim, "`fit` and a closed form or Monte Carlo on the fitted distribution"
    )
    if row_count <= max(neighbor_count, dim):
        raise ValueError(
            f"`{name}` needs more rows than columns, and than `neighbours` = {neighbor_count}, but "
            f"it has {row_count} rows and {dim} columns. Samples go on the first axis."
        )


def round_to_grid(scores: Array) -> Array:
    """Round `scores` so that their float32 sums and differences are exact, which preserves ties."""
    return (np.round(scores * _GRID_SCALE) / _GRID_SCALE).astype(np.float32)


def _make_coordinates(
    variables: Sequence[Variable], is_used: Array
) -> Float[Array, "columns rows"]:
    points = np.concatenate(
        [
            np.where(
                v.is_label[:, None],
                v.columns.codes.astype(np.float32) * _LABEL_SPACING,
                round_to_grid(v.scores),
            )
            for v in variables
        ]
    )
    return np.where(is_used, points, -2 * _LABEL_SPACING)


def _count_equal_codes(codes: Codes, is_used: Array) -> Codes:
    return np.bincount(codes[is_used], minlength=len(codes))[codes]


def _compute_class_sizes(variables: Sequence[Variable], is_used: Array) -> Codes:
    return _count_equal_codes(reduce(encode_distinct, (v.classes for v in variables)), is_used)


def _count_in_boxes(variables: Sequence[Variable], radii: PerRow, is_used: Array) -> Counts:
    if sum(len(v.scores) for v in variables) > 1:
        points = _make_coordinates(variables, is_used)
        return count_within(points, points, np.where(is_used, radii, -1))
    (codes,), positions = variables[0].columns.codes, round_to_grid(variables[0].scores[0])
    sizes = np.bincount(codes[is_used], minlength=codes.max() + 2)
    if variables[0].is_label[0]:
        return Counts(sizes[codes], sizes[codes])
    # One column needs only its ranks.
    sorted_positions = np.full(len(sizes), np.inf, np.float32)
    sorted_positions[codes] = positions
    edges = np.array([positions - radii, positions + radii])
    indices = np.searchsorted(sorted_positions, edges)
    below_counts = (np.cumsum(sizes) - sizes)[indices]
    cumulative_counts = below_counts + (sorted_positions[indices] == edges) * sizes[indices]
    inside = np.maximum(below_counts[1] - cumulative_counts[0], 0)
    return Counts(inside, cumulative_counts[1] - below_counts[0])


def interpolate_log_size(inner: PerRow, outer: PerRow, counts: Counts, rank: Array) -> PerRow:
    """Return the log size of the box that reaches neighbor `rank`, averaged over tie-breaks.

    The box has log size `inner` without the rows at its edge, and `outer` with them. The neighbor
    lies a Beta-distributed fraction of the way between. `counts` include the query row.
    """
    inner_count = np.maximum(counts.inside, 1)
    edge_rank = np.maximum(rank + 1 - inner_count, 1)
    edge_count = np.maximum(counts.within - inner_count, 1)
    inner_fraction = np.where(counts.inside > 0, np.exp(np.minimum(inner - outer, 0)), 0)
    # The fraction's geometric mean is exact for an empty inner box, its arithmetic for a full one.
    arithmetic = (edge_rank / (edge_count + 1)).astype(inner.dtype)
    digammas = _make_digamma_table(len(edge_count), inner.dtype)
    geometric = np.exp(digammas.take(edge_rank) - digammas.take(edge_count + 1))
    mean_size = inner_fraction + arithmetic * (1 - inner_fraction)
    fraction = geometric + (arithmetic - geometric) * inner_fraction / mean_size
    return outer + np.log(inner_fraction + fraction * (1 - inner_fraction))


def estimate_measurement_information(
    problem: InformationProblem, neighbor_count: int
) -> InformationEstimate:
    """Estimate I(x; y | z) minus the same between their label columns alone."""
    x, y, z, is_used, *_ = problem
    given, dtype, row_count = [z] if z else [], x.scores.dtype, is_used.sum()
    columns = concatenate_columns(*(v.columns for v in problem.variables))
    sizes = _compute_class_sizes(problem.variables, is_used)
    class_rank = np.clip(sizes // _MIN_CLASS_ROWS_PER_NEIGHBOR, 1, neighbor_count)
    rank = is_used * np.minimum(class_rank, sizes - 1)

    # A row with enough ties needs no search, which would visit them all.
    ties = _count_equal_codes(encode_rows(columns.codes), is_used)
    is_searched = is_used & (ties <= rank)
    points = _make_coordinates(problem.variables, is_used)
    if sum((~v.is_label).sum() for v in problem.variables) == 1:
        # One measurement and labels fit on one line, in float64.
        classes = reduce(encode_distinct, (v.classes for v in problem.variables))
        positions = classes * float(_LABEL_SPACING) + round_to_grid(problem.scores).sum(0)
        points = np.where(is_used, positions, -2 * _LABEL_SPACING)[None]
    search_ranks = np.where(is_searched, rank + 1, 0)
    radii, joint_counts = find_nearest(points, points, search_ranks, neighbor_count + 1)
    radii = np.where(is_searched, radii, 0).astype(np.float32)
    joint_counts = Counts(*np.where(is_searched, joint_counts, [0 * ties, ties]))

    def digamma(counts: Array) -> Array:
        return _make_digamma_table(problem.row_count, dtype).take(np.maximum(counts, 1))

    def compute_log_sizes(variables: Sequence[Variable]) -> Float[Array, "4 rows"]:
        """Return ψ(count) without and with the box's edge, at the neighbor, and for the class."""
        if not variables:
            return digamma(np.full((4, 1), row_count))
        counts = _count_in_boxes(variables, radii, is_used)
        # The neighbor itself is not counted, which makes this the usual formula without ties.
        outer = np.where(radii > 0, np.maximum(counts.within - 1, counts.inside), counts.within)
        class_total = digamma(_compute_class_sizes(variables, is_used))
        is_exact = is_one_sided and any(v.has_measurements for v in variables)
        exact = class_total
        if is_exact:
            exact = _compute_expected_digamma(counts, joint_counts, rank, dtype)
        return np.array([digamma(counts.inside), digamma(outer), exact, class_total])

    has_measurement_pair = x.has_measurements and y.has_measurements
    is_one_sided = not (has_measurement_pair or (z and z.has_measurements))
    inner, outer, edge, class_total = (
        compute_log_sizes([x, *given]) + compute_log_sizes([y, *given]) - compute_log_sizes(given)
    )
    if not is_one_sided:
        edge = interpolate_log_size(inner, outer, joint_counts, rank).astype(dtype)
    is_informative = (rank > 0) & (ties < sizes)
    terms = np.where(is_informative, digamma(rank) - edge - digamma(sizes) + class_total, 0)
    mean = terms.sum() / row_count
    max_variance = np.where(rank > 0, 1 / np.maximum(rank, 1), 0).sum() / row_count
    variance = np.clip(np.square(terms).sum() / row_count - mean**2, 0, max_variance)
    # Neighbors share their boxes, which about doubles the variance of the mean.
    return InformationEstimate(mean, np.sqrt(2 * variance / row_count))


def _compute_expected_digamma(
    counts: Counts, class_counts: Counts, rank: Array, dtype: np.dtype
) -> PerRow:
    """Return E[ψ(rows up to neighbor `rank`)]. `class_counts` are those in the query's class.

    It is exact if the edge contains no other class. `interpolate_log_size` is approximate, and its
    error summed over the frequent class would exceed the information of a rare label.
    """
    inner_count = np.maximum(class_counts.inside, 1)
    edge_rank = np.maximum(rank + 1 - inner_count, 1).astype(dtype)
    edge_count = np.maximum(class_counts.within - inner_count, 1).astype(dtype)
    inside = np.maximum(counts.inside, 1)
    edge = np.maximum((counts.within - inside).astype(dtype), edge_count)
    # The neighbor's rank among the rows at the edge is negative hypergeometric, so nearly Gamma.
    mean = (inside - 1).astype(dtype) + edge_rank * (edge + 1) / (edge_count + 1)
    variance_factor = (edge + 1) * (edge - edge_count) / np.square(edge_count + 1)
    variance_factor = variance_factor * (edge_count + 1 - edge_rank) / (edge_count + 2)
    shape = np.square(mean - 0.5) / (edge_rank * variance_factor + 1e-9)
    correction = -(1 + 1 / (6 * shape + 0.5)) / (2 * shape)  # ψ(shape) − log(shape)
    return (scipy_special.digamma(mean) + correction).astype(dtype)


@lru_cache(2)
def _make_digamma_table(max_count: int, dtype: np.dtype) -> np.ndarray:
    return scipy_special.digamma(np.arange(max_count + 2.0)).astype(dtype)
