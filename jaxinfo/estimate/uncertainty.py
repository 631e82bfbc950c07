"""A confidence interval for mutual information, and a permutation test of independence."""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Float, Int, PRNGKeyArray

from jaxinfo._core.arrays import Numbers, is_traced
from jaxinfo._core.checks import as_key, check_count
from jaxinfo._core.deferred_imports import scipy_special
from jaxinfo._core.host import Array, Scalar
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.padding import get_padded_size
from jaxinfo._core.units import convert_log_base
from jaxinfo.estimate._conditioning.residuals import has_strata
from jaxinfo.estimate._data.callback import run_estimator
from jaxinfo.estimate._data.columns import (
    Codes,
    concatenate_columns,
    count_below_and_above,
    encode_distinct,
    encode_rows,
    select_rows,
)
from jaxinfo.estimate._data.reading import (
    AnyColumns,
    Missing,
    Samples,
    get_result_type,
    require_complete_rows,
)
from jaxinfo.estimate._data.variables import InformationProblem, as_variable
from jaxinfo.estimate._mi.auto import (
    METHODS,
    Method,
    build_problem,
    choose_estimate,
    read_variables,
)
from jaxinfo.estimate._neighbors.knn import DEFAULT_NEIGHBOR_COUNT

_MAX_PERMUTATIONS = 100_000
_SPLIT_COUNT = 12
_MIN_INTERVAL_ROWS = 16
_PERMUTATION_BLOCK_SIZE = 6  # rows that are shuffled among themselves


class InformationInterval(NamedTuple):
    """An estimate, the bounds of its interval, and the method that was chosen."""

    value: Scalar
    low: Scalar
    high: Scalar
    method_index: Int[Array, ""]

    @property
    def method(self) -> Any:
        """The method's name, or after `vmap` an array of names. It cannot be read under a trace."""
        names = np.array(METHODS)[np.asarray(self.method_index)]
        return names if names.ndim else str(names)

    def __repr__(self) -> str:
        method = self.method_index if is_traced(self) else self.method
        fields = f"value={self.value}, low={self.low}, high={self.high}"
        return f"InformationInterval({fields}, method={method!r})"


@with_automatic_axes
def mutual_information_interval(
    x: Samples,
    y: Samples,
    *,
    key: PRNGKeyArray,
    level: float = 0.95,
    discrete: Any = None,
    missing: Missing = "raise",
    method: Method = "auto",
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> InformationInterval:
    """Return `mutual_information` with a confidence interval.

    The rows are split in half at random 12 times. The difference between two halves estimates the
    variance, and that between the halves and the full sample estimates the bias. In many columns
    every method may underestimate, and then only `.low` is reliable. Rows must be independent,
    apart from duplicates.

    Args:
        key: a PRNG key, for the splits.
        level: the coverage. Other arguments are as for `mutual_information`.

    Returns:
        A named tuple with `.value`, `.low`, `.high` and `.method`.

    Raises:
        ValueError: as for `mutual_information`, or there are fewer than 16 rows.

    Example:
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> result = ji.estimate.mutual_information_interval(x, x + noise, key=jax.random.key(0))
        >>> print(result.method, result.low < np.log(2) / 2 < result.high)
        gaussian True
    """
    if not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ValueError(f"`level` must be a number between 0 and 1, such as 0.95, not {level!r}.")
    first, second = read_variables(method, neighbours, discrete, missing, x=x, y=y)
    if first.row_count < _MIN_INTERVAL_ROWS:
        raise ValueError(
            f"`x` and `y` need {_MIN_INTERVAL_ROWS} rows for an interval, not {first.row_count}."
        )
    scalar = get_result_type(first, second)
    types = InformationInterval(scalar, scalar, scalar, ShapeDtypeStruct((), np.int32))
    seeds, options = _make_seeds(key, _SPLIT_COUNT), (float(level), method, neighbours)
    *nats, index = run_estimator(_estimate_interval, types, [first, second], seeds, *options)
    value, low, high = (convert_log_base(part, base) for part in nats)
    return InformationInterval(value, low, high, index)


def _make_seeds(key: PRNGKeyArray, count: int) -> Array:
    seeds = jax.random.bits(as_key(key), (count, 2), np.uint32)
    return seeds if is_traced(seeds) else np.asarray(seeds)


@compiled("size")
def _sample_bits(key_data: Array, size: int) -> Array:
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return jax.random.bits(key, (size,), np.uint32)


def _sample_sort_keys(seed: Array, row_count: int) -> Array:
    return np.asarray(_sample_bits(seed, get_padded_size(row_count)))[:row_count]


def _sort_rows(problem: InformationProblem) -> Codes:
    """Return a canonical row order, so that a key gives the same result for any input order."""
    codes = encode_rows(concatenate_columns(*(v.columns for v in problem.variables)).codes)
    return np.lexsort((~problem.is_original, codes))


def _estimate_interval(
    variables: list[AnyColumns], seeds: Array, level: float, method: str, neighbor_count: int
) -> InformationInterval:
    first, second = require_complete_rows(variables, _MIN_INTERVAL_ROWS)
    problem = build_problem(first, second, None, method)
    choice = choose_estimate(problem, method, neighbor_count)
    order, half_size = _sort_rows(problem), problem.row_count // 2

    def estimate_subset(row_indices: Codes) -> Scalar:
        x, y = (
            as_variable(select_rows(v.columns, row_indices), v.is_label) for v in problem.variables
        )
        part = problem._replace(x=x, y=y, is_original=problem.is_original[row_indices])
        skip_network = choice.method != "network"
        return choose_estimate(part, method, neighbor_count, skip_network).estimate.value

    def estimate_halves(seed: Array) -> Array:
        shuffled = order[np.argsort(_sample_sort_keys(seed, problem.row_count), stable=True)]
        return [estimate_subset(half) for half in shuffled[: 2 * half_size].reshape(2, -1)]

    halves, raw_value = np.array([estimate_halves(seed) for seed in seeds]), choice.estimate.value
    # Half the difference between two halves has the variance of the full-sample estimate.
    differences = np.diff(halves)
    variance = np.square(differences).mean() / 4 * problem.multiplicity
    null_error = np.nan_to_num(choice.estimate.standard_error, posinf=0)
    quantile = float(scipy_special.stdtrit(_SPLIT_COUNT, (1 + level) / 2))
    margin = quantile * np.maximum(np.sqrt(variance), null_error)
    # A bias that falls as 1/√rows leaves 1/(√2 − 1) times what the last doubling removed.
    bias = (halves.mean() - raw_value) / (np.sqrt(2) - 1)
    # Near 0 the variance is 2·MI/rows, so it is larger at the upper bound than at the estimate.
    upper_correction = quantile**2 * problem.multiplicity / problem.row_count
    low = np.clip(raw_value - margin - np.clip(bias, 0, margin), 0, choice.value)
    upper_value = np.maximum(raw_value - np.minimum(bias, 0), choice.upper_bound)
    high = np.maximum(upper_value, 0) + margin + upper_correction
    high = np.maximum(np.minimum(high, choice.entropy + margin), choice.value)
    return InformationInterval(choice.value, low, high, METHODS.index(choice.method))


class PermutationTest(NamedTuple):
    """The estimate, its p-value under independence, and the estimates with `y` shuffled."""

    value: Scalar
    p_value: Scalar
    shuffled: Float[Array, " permutations"]


@with_automatic_axes
def permutation_test(
    x: Samples,
    y: Samples,
    *,
    key: PRNGKeyArray,
    given: Samples | None = None,
    permutations: int = 199,
    discrete: Any = None,
    missing: Missing = "raise",
    method: Method | None = None,
    neighbours: int = DEFAULT_NEIGHBOR_COUNT,
    base: Numbers | None = None,
) -> PermutationTest:
    """Test whether `x` and `y` are independent, by estimating their MI with `y` shuffled.

    The p-value is (1 + shuffles at or above the estimate) / (1 + permutations). Rows must be
    exchangeable, which those of a time series are not. Arguments are as for `mutual_information`.

    Args:
        given: test for independence given these columns. The residual of `y` on them is then
            shuffled only among rows with the same labels and nearly the same prediction of `y`.
        method: by default "knn", or with `given`, "auto".

    Returns:
        A named tuple with `.value`, `.p_value`, and `.shuffled` of shape `(permutations,)`.

    Raises:
        ValueError: as for `mutual_information` or `conditional_mutual_information`.

    Example:
        >>> x = np.arange(60) % 3
        >>> test = ji.estimate.permutation_test(x, x, key=jax.random.key(0), method="discrete")
        >>> print(f"{test.p_value:.3f}")
        0.005
    """
    method = method or ("knn" if given is None else "auto")
    seeds = _make_seeds(key, check_count(permutations, "permutations", maximum=_MAX_PERMUTATIONS))
    samples = {"x": x, "y": y} | ({} if given is None else {"given": given})
    variables = read_variables(method, neighbours, discrete, missing, **samples)
    scalar = get_result_type(*variables)
    types = PermutationTest(scalar, scalar, get_result_type(*variables, shape=(permutations,)))
    value, p_value, shuffled = run_estimator(
        _run_permutation_test, types, variables, seeds, method, neighbours
    )
    return PermutationTest(convert_log_base(value, base), p_value, convert_log_base(shuffled, base))


def _assign_blocks(problem: InformationProblem) -> Codes:
    """Return the groups of rows within which y is exchangeable under the null hypothesis."""
    z, residuals = problem.z, problem.residuals
    blocks = encode_distinct(problem.is_original.astype(np.int32))
    if not z:
        return blocks
    is_exact = has_strata(z) or not any(v.has_measurements for v in problem.variables)
    blocks = encode_distinct(blocks, np.where(is_exact, z.classes, 0))
    sort_codes = z.columns.codes
    if residuals and z.columns.width > 1:
        sort_codes = residuals.summary.columns.codes[2:]  # the predictions of y
    is_partitioned = (sort_codes.max(1) > 0) & (z.has_measurements or not is_exact)
    for index, codes in enumerate(sort_codes):  # partition each block along each column in turn
        below, above = count_below_and_above(blocks)
        size = problem.row_count - below - above
        exponent = 1 / np.maximum(is_partitioned[index:].sum(), 1)
        partition_count = np.floor(np.maximum(size / _PERMUTATION_BLOCK_SIZE, 1) ** exponent)
        rank = count_below_and_above(encode_distinct(blocks, codes))[0] - below
        partitions = (rank / size * partition_count).astype(np.int32)
        blocks = encode_distinct(blocks, is_partitioned[index] * partitions)
    return blocks


def _run_permutation_test(
    variables: list[AnyColumns], seeds: Array, method: str, neighbor_count: int
) -> PermutationTest:
    x, y, *given = require_complete_rows(variables)
    problem = build_problem(x, y, given[0] if given else None, method)
    order = _sort_rows(problem)
    blocks = _assign_blocks(problem)[order]
    target_indices = order[np.argsort(blocks, stable=True)]

    def estimate_shuffled(seed: Array) -> Scalar:
        row_indices, residuals = np.empty_like(order), problem.residuals
        sort_keys = _sample_sort_keys(seed, problem.row_count)
        row_indices[target_indices] = order[np.lexsort((sort_keys, blocks))]
        residuals = residuals and residuals._replace(y=residuals.y[:, row_indices])
        shuffled = problem._replace(y=problem.y.take_rows(row_indices), residuals=residuals)
        return choose_estimate(shuffled, method, neighbor_count).value

    value = choose_estimate(problem, method, neighbor_count).value
    shuffled = np.array([estimate_shuffled(seed) for seed in seeds])
    # The tolerance counts ties, which may be rounded either way.
    exceedance_count = (shuffled >= value * (1 - 1e-5) - 1e-7).sum()
    return PermutationTest(value, (1 + exceedance_count) / (1 + len(seeds)), shuffled)
