"""The KL divergence between the sources of two samples."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxinfo._core.arrays import Numbers, read_numbers
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array, Scalar
from jaxinfo._core.tables.labels import check_columns, get_column_labels
from jaxinfo._core.tables.reading import as_table
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.neighbors import Points
from jaxinfo.estimate._data.callback import InvalidDataError, run_estimator
from jaxinfo.estimate._data.columns import (
    Columns,
    Kind,
    compute_normal_scores,
    concatenate_columns,
    encode_distinct,
)
from jaxinfo.estimate._data.duplicates import find_duplicates
from jaxinfo.estimate._data.reading import (
    Samples,
    get_result_type,
    read_columns,
    read_concrete_columns,
    split_columns,
)
from jaxinfo.estimate._data.spacing import describe_spacing, find_grid
from jaxinfo.estimate._data.variables import InformationEstimate, as_variable, select_best_estimate
from jaxinfo.estimate._mi.gaussian import (
    cholesky_or_nan,
    compute_log_det_bias,
    compute_tie_variance,
)
from jaxinfo.estimate._neighbors.knn import (
    DEFAULT_NEIGHBOR_COUNT,
    check_neighbor_count,
    check_sample_size,
    round_to_grid,
)
from jaxinfo.estimate._neighbors.search import count_within, find_nearest

Values = Float[Array, "columns rows"]
RowMask = Bool[Array, " _rows"]

_MAX_OUT_OF_RANGE_FRACTION = 0.05  # of x, in one column
_MAX_ISOLATED_FRACTION = 0.25  # of x, in all columns together
_MIN_NORMALITY_TEST_ROWS = 100
_NORMALITY_LEVEL = 1e-5  # of each test of normality
_LOG_PREFERENCE = 8  # by how much a logarithm must lower the Jarque–Bera statistic
_FINER_GRID_RATIO, _MAX_STEP = 0.75, 1.5  # between two steps; of a step to its column's scale
_Y_TOLERANCE_ROWS, _X_TOLERANCE_ROWS = 10, 3  # uncovered rows that sampling error explains
_MIN_CLUSTER_ROWS = 20  # of an isolated cluster of x, scaled by 1 + the ratio of sample sizes
_MIN_GAUSSIAN_ROWS, _MIN_GAUSSIAN_ROWS_PER_COLUMN = 8, 2  # each sample must exceed their sum


@with_automatic_axes
def kl_divergence(
    x: Samples, y: Samples, *, neighbours: int = DEFAULT_NEIGHBOR_COUNT, base: Numbers | None = None
) -> Scalar:
    """Estimate KL(p‖q) from rows `x` of p and rows `y` of q.

    The estimate comes from Gaussians fitted to the ranks, unless counting nearest neighbors
    (Wang, Kulkarni and Verdú 2009) finds clearly more. If one sample was rounded, the other is
    rounded to the same grid. If much of `x` lies outside the range of `y`, the answer depends on
    q's tails: they are extrapolated if `y` is normal or lognormal, and otherwise this raises.

    Args:
        x: numbers, of shape `(rows,)` or `(rows, columns)`.
        y: the same columns, with any number of rows.
        neighbours: how many nearest neighbors to count. More give less noise and more bias.
        base: of the logarithm; 2 gives bits.

    Returns:
        A non-negative scalar, which is NaN in a traced call on values for which an eager call
        raises.

    Raises:
        ValueError: a value is missing, the columns differ, or the samples overlap too little.

    Example:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 4000))
        >>> print(f"{ji.estimate.kl_divergence(x + 1, y):.1f}")
        0.5
    """
    neighbours = check_neighbor_count(neighbours)
    first, second = read_columns(x, "x"), read_columns(y, "y")
    check_columns(y, "y", get_column_labels(x))
    if first.width != second.width:
        raise ValueError(
            f"`x` and `y` must have the same columns, not {first.width} and {second.width}. "
            "Samples go on the first axis."
        )
    for name, variable in (("x", first), ("y", second)):
        check_sample_size(variable.row_count, variable.width, neighbours, name)
    arguments = _split_numbers(x, "x"), _split_numbers(y, "y"), neighbours
    nats = run_estimator(_estimate_divergence, get_result_type(first, second), *arguments)
    return convert_log_base(nats, base)


def _split_numbers(value: Numbers, name: str) -> list[Array]:
    table = read_numbers(value, name)
    if as_table(value) is None:
        return [table]
    # Each column keeps its own dtype.
    return [read_numbers(column.values, name) for column in split_columns(value, name)]


def _pool_samples(x: list[Array], y: list[Array]) -> tuple[Columns, Values]:
    def list_columns(blocks: list[Array]) -> list[Array]:
        return [
            column for block in blocks for column in np.asarray(block).reshape(len(block), -1).T
        ]

    def concatenate_pair(*pair: Any) -> Any:
        # 0.1 in float32 must tie with 0.1 in float64, so both are rounded to the coarser type.
        floats = [part.dtype for part in pair if jnp.issubdtype(part.dtype, np.floating)]
        if len(floats) < 2 or floats[0] == floats[1]:
            return np.concatenate(pair)
        coarser = min(floats, key=lambda dtype: jnp.finfo(dtype).nmant)
        max_value = float(jnp.finfo(coarser).max)
        return np.concatenate([np.clip(x, -max_value, max_value).astype(coarser) for x in pair])

    parts = list(map(concatenate_pair, list_columns(x), list_columns(y)))
    ranked = concatenate_columns(
        *(read_concrete_columns(part, "x", None, "raise", False) for part in parts)
    )
    return ranked, np.array(parts, np.float64)


def _round_to_common_grid(pooled: Columns, values: Values, x_count: int) -> Columns:
    codes, dispersion = pooled.codes.copy(), pooled.dispersion.copy()
    for index, column in enumerate(values):
        parts = np.split(column, [x_count])
        (_, x_scale, x_step, _), (_, y_scale, y_step, _) = map(find_grid, parts)
        step, scale, origin = max((x_step, x_scale, parts[0][0]), (y_step, y_scale, parts[1][0]))
        if min(x_step, y_step) < _FINER_GRID_RATIO * step and step < _MAX_STEP * scale:
            steps = np.floor((column - origin) / step + 0.501)
            codes[index] = encode_distinct(steps)
            dispersion[index] = describe_spacing(np.sort(steps))[1]
    return pooled._replace(codes=codes, dispersion=dispersion)


def _find_originals(pooled: Columns, x_count: int) -> tuple[RowMask, RowMask]:
    """Return the masks of the rows of x, and of y, that are not duplicates."""
    codes = (np.arange(pooled.row_count) >= x_count)[None].astype(np.int32)
    source = Columns(codes, np.full(1, Kind.LABEL, np.int8), pooled.dispersion[:1], pooled.dtype)
    variables = [as_variable(c, np.full(c.width, c is source)) for c in (pooled, source)]
    is_original = find_duplicates(variables).is_original
    return is_original[:x_count], is_original[x_count:]


def _estimate_divergence(first: list[Array], second: list[Array], neighbor_count: int) -> Scalar:
    (pooled, values), x_count = _pool_samples(first, second), len(first[0])
    pooled = _round_to_common_grid(pooled, values, x_count)
    x_mask, y_mask = is_used = _find_originals(pooled, x_count)
    scores = compute_normal_scores(pooled)
    neighbor_estimate, isolated_fraction = _estimate_by_neighbors(
        round_to_grid(scores), is_used, neighbor_count
    )
    fitted, log_normalizer = _estimate_by_gaussians(scores, is_used, compute_tie_variance(scores))
    corrected = fitted._replace(value=fitted.value - log_normalizer)
    value = select_best_estimate(corrected, neighbor_estimate).value

    x, y = np.split(pooled.codes, [x_count], 1)
    is_out_of_range = (x < y.min(1, keepdims=True)) | (x > y.max(1, keepdims=True))
    out_of_range_fraction = is_out_of_range.mean(1).max()
    tolerance = _Y_TOLERANCE_ROWS / y_mask.sum() + _X_TOLERANCE_ROWS / x_mask.sum()
    max_isolated = _MAX_ISOLATED_FRACTION if pooled.width > 1 else _MAX_OUT_OF_RANGE_FRACTION
    is_disjoint = out_of_range_fraction > _MAX_OUT_OF_RANGE_FRACTION + tolerance
    is_disjoint |= isolated_fraction > max_isolated + tolerance
    if (uncovered_fraction := max(out_of_range_fraction, isolated_fraction)) > tolerance:
        transformed, is_normal = _transform_to_normal(values, x_count, y_mask)
        if is_normal:
            extrapolated = _estimate_by_gaussians(transformed, is_used, 0 * values[:, 0])[0]
            value = np.fmax(extrapolated.value, value)
        elif is_disjoint:
            raise InvalidDataError(
                f"`x` and `y` overlap too little: {uncovered_fraction:.0%} of `x` lies where `y` "
                "has no rows, so the divergence may be any size, or infinite. Sample more of `y`, "
                "or `fit` a family to each and take `ji.kl_divergence` of those."
            )
    return np.maximum(value, 0)


def _transform_to_normal(
    values: Values, x_count: int, is_used: RowMask
) -> tuple[Values, Bool[Array, ""]]:
    """Return each column or its logarithm, standardized by y, and whether y tests as normal."""
    row_count, weights = is_used.sum(), is_used / is_used.sum()

    def standardize(values: Values) -> tuple[Values, Array]:
        values = values - (weights * values[:, x_count:]).sum(1, keepdims=True)
        values /= np.sqrt((weights * values[:, x_count:] ** 2).sum(1, keepdims=True))
        skew, kurtosis = ((weights * values[:, x_count:] ** n).sum(1) for n in (3, 4))
        return values, np.nan_to_num(row_count * (skew**2 / 6 + (kurtosis - 3) ** 2 / 24), nan=1e9)

    (linear, statistic), (logs, log_statistic) = standardize(values), standardize(np.log(values))
    is_log = (log_statistic + _LOG_PREFERENCE < statistic) & (values > 0).all(1)
    values = np.where(is_log[:, None], logs, linear)
    statistic = np.where(is_log, log_statistic, statistic)
    # Jarque and Bera's test of each column, and Mardia's of their joint tails.
    dim, y = len(values), values[:, x_count:]
    radii = np.square(np.linalg.inv(cholesky_or_nan((y * weights) @ y.T)) @ y).sum(0)
    excess = (weights * radii**2).sum() / (dim * (dim + 2)) - (row_count - 1) / (row_count + 1)
    is_normal = scipy_special.chdtrc(2, statistic.max()) > _NORMALITY_LEVEL / dim
    mardia_statistic = excess**2 * row_count * dim * (dim + 2) / 8
    is_normal &= scipy_special.chdtrc(1, mardia_statistic) > _NORMALITY_LEVEL
    return values, is_normal & (row_count >= _MIN_NORMALITY_TEST_ROWS)


def _estimate_by_gaussians(
    pooled: Values, row_masks: tuple[RowMask, RowMask], floor: Array
) -> tuple[InformationEstimate, Scalar]:
    """Return the debiased estimate, and the log of the mean density ratio over y, clipped at 0.

    Their difference is Donsker and Varadhan's lower bound, even if the model is misspecified.
    """
    (x_mask, y_mask), (x, y), dim = row_masks, np.split(pooled, [len(row_masks[0])], 1), len(pooled)

    def fit_gaussian(points: Points, is_used: RowMask) -> tuple[Array, Array, Array]:
        row_count = is_used.sum()
        mean = (is_used * points).sum(1, keepdims=True) / row_count
        cov = np.matmul(is_used * (points - mean), (points - mean).T) / (row_count - 1)
        return mean, cholesky_or_nan(cov + np.diag(floor + 1e-6 * np.diag(cov))), row_count

    (x_mean, x_tril, n), (y_mean, y_tril, m) = fit_gaussian(x, x_mask), fit_gaussian(y, y_mask)
    whitener, shrinkage = np.linalg.inv(y_tril), (m - dim - 2) / (m - 1)
    trace, mean_term = (
        shrinkage * np.square(whitener @ v).sum() for v in (x_tril, x_mean - y_mean)
    )
    log_ratio = np.log(np.diag(y_tril) / np.diag(x_tril)).sum()
    bias = (compute_log_det_bias(m, dim) - compute_log_det_bias(n, dim) + trace / n + dim / m) / 2
    value = (trace + mean_term - dim) / 2 + log_ratio - bias
    min_rows = _MIN_GAUSSIAN_ROWS_PER_COLUMN * dim + _MIN_GAUSSIAN_ROWS
    is_valid = np.isfinite(value) & (np.minimum(n, m) > min_rows)
    standard_error = np.where(is_valid, math.sqrt(dim * (dim + 3) / 4) * (1 / n + 1 / m), np.inf)

    x_whitened, y_whitened = np.linalg.inv(x_tril) @ (y - x_mean), whitener @ (y - y_mean)
    logs = log_ratio + (np.square(y_whitened) - np.square(x_whitened)).sum(0) / 2
    logs = np.where(y_mask, logs, -np.inf)
    total = scipy_special.logsumexp(logs)
    error = np.sqrt(np.maximum(np.exp(2 * (logs - total)).sum() - 1 / m, 0))
    return InformationEstimate(value, standard_error), np.maximum(total - np.log(m) - error, 0)


def _estimate_by_neighbors(
    pooled: Values, row_masks: tuple[RowMask, RowMask], neighbor_count: int
) -> tuple[InformationEstimate, Scalar]:
    """Estimate from the smallest box around each row of x with `neighbor_count` of each sample.

    Also return the fraction of x that lies in clusters with no row of y.
    """
    (x_mask, y_mask), (x, y) = row_masks, np.split(pooled, [len(row_masks[0])], 1)
    x, y, n, m = np.where(x_mask, x, -64), np.where(y_mask, y, 64), x_mask.sum(), y_mask.sum()
    samples = (x, 1), (y, 0)  # a row of x is its own nearest neighbor

    def find_radii(points: Points, rank: int) -> Array:
        return find_nearest(x, points, x_mask * rank, rank)[0]

    sample_radii = [
        find_radii(points, neighbor_count + self_count) for points, self_count in samples
    ]
    radii = np.maximum(*sample_radii)
    shells = []
    for points, self_count in samples:
        inside, within = (count.astype(x.dtype) for count in count_within(x, points, radii))
        shells.append((np.maximum(inside - self_count, 0), within - np.maximum(inside, self_count)))
    inside, tied = np.stack(shells, 1)
    # The box includes only the required fraction of the rows tied at its edge, since many ties at
    # the next value would outweigh the rows inside. Ties with the query row all count.
    edge_fraction = np.where(radii > 0, ((neighbor_count - inside) / np.maximum(tied, 1)).max(0), 1)
    counts = inside + edge_fraction * tied
    # E[ψ(count + 1)] is the log of a Poisson mean, and a fraction of a count has less variance.
    variance_ratio = (inside + edge_fraction**2 * tied) / counts
    # The row that determines the radius is no evidence of density, unless many others tie with it.
    boundary_weight = np.where(np.stack(sample_radii) == radii, 1 / np.maximum(tied, 1), 0)
    logs = scipy_special.digamma(counts + (1 + variance_ratio) / 2 - boundary_weight)
    value = np.where(x_mask, logs[0] - logs[1], 0).sum() / n + np.log(m / (n - 1))
    error = np.sqrt(np.where(x_mask, 1 / counts.min(0), 0).sum() / n * (1 / n + 1 / m))

    min_cluster_size, isolated_fraction = _MIN_CLUSTER_ROWS * (1 + n / m), 0
    if inside[0].max() > min_cluster_size:
        cluster_sizes = count_within(x, x, find_radii(y, 1)).inside
        isolated_fraction = (cluster_sizes > min_cluster_size).sum() / n
    return InformationEstimate(value, error), isolated_fraction
