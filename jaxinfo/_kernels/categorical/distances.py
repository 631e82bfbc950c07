"""Jensen–Shannon, Hellinger and total variation of categorical rows, with their gradients.

Each is a sum of non-negative terms in the log-ratio of the probabilities.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxinfo._core.arrays import select_tree
from jaxinfo._core.numerics.special import (
    clip_above,
    expm1,
    expm1mx,
    is_double,
    polynomial,
    safe_sqrt,
    weighted_expm1mx,
    xlogy,
)
from jaxinfo._kernels.categorical.derivatives import (
    Perturbed,
    ScoreSums,
    center_score,
    define_measure,
    differentiate_expectation,
    make_row_factor,
    sum_scores,
)
from jaxinfo._kernels.categorical.log_ratio import subtract_masses
from jaxinfo._kernels.categorical.offset import (
    MAX_LOG_RATIO,
    PairStatistics,
    compute_normalized_log_ratio,
    compute_pair_statistics,
)
from jaxinfo._kernels.categorical.rows import (
    CategoricalParams,
    PerBatch,
    PerClass,
    PerRow,
    mask_invalid_rows,
    row_sum,
)
from jaxinfo._kernels.tiles import ReduceTiles, sum_tiles

_LOG_TWO = math.log(2)


class _Distance(NamedTuple):
    """Σ f(p, q), in terms of d = log q − log p.

    f is symmetric, or else its formulas also take two weights: first that of the larger side for
    `term`, and that of q for `score`.
    """

    term: Callable[..., PerClass]  # f, given max(p, q), min(p, q) and |d|
    score: Callable[..., PerClass]  # ∂f/∂q, given d
    score_at_zero: float  # where q = 0 < p. An infinite one is taken as 0, as the entropy's is.
    get_maximum: Callable[..., PerRow | float]
    is_nonsmooth: bool = False  # not smooth at d = 0, so an error in d is of first order


class _Statistics(NamedTuple):
    value: PerRow
    pair: PairStatistics
    p_scores: ScoreSums | None
    q_scores: ScoreSums | None


def _clip_log_ratio(p: CategoricalParams, q: CategoricalParams, pair: PairStatistics) -> PerClass:
    log_ratio = jnp.where(q.support, compute_normalized_log_ratio(p, q, pair), -MAX_LOG_RATIO)
    return jnp.clip(jnp.where(p.support, log_ratio, MAX_LOG_RATIO), -MAX_LOG_RATIO, MAX_LOG_RATIO)


def _order_weights(weight: tuple[PerRow, ...]) -> tuple[tuple[PerRow, ...], tuple[PerRow, ...]]:
    """The weights with that of p first, and with that of q first."""
    p_first = (*weight, *(1 - w for w in weight))
    return p_first, p_first[::-1]


def _summarize_tile(
    distance: _Distance,
    perturbed: Perturbed,
    p: CategoricalParams,
    q: CategoricalParams,
    pair: PairStatistics,
    *weight: PerRow,
) -> tuple[PerRow, ScoreSums | None, ScoreSums | None]:
    p, q, (p_first, q_first) = p.upcast(), q.upcast(), _order_weights(weight)
    a, b = (p.masses(pair.p_max) * pair.p_max_prob, q.masses(pair.q_max) * pair.q_max_prob)
    d = _clip_log_ratio(p, q, pair)
    larger, smaller, *weights = select_tree(d > 0, (b, a, *q_first), (a, b, *p_first))
    return (
        row_sum(distance.term(larger, smaller, jnp.abs(d), *weights)),
        sum_scores(a, distance.score(-d, *p_first)) if perturbed[0] else None,
        sum_scores(b, distance.score(d, *q_first)) if perturbed[1] else None,
    )


def _compute_statistics(
    distance: _Distance,
    reduce_tiles: ReduceTiles,
    p: CategoricalParams,
    q: CategoricalParams,
    *weight: PerRow,
    perturbed: Perturbed,
) -> _Statistics:
    pair = compute_pair_statistics(reduce_tiles, p, q, is_compensated=distance.is_nonsmooth)
    summarize = partial(_summarize_tile, distance, perturbed)
    value, p_scores, q_scores = reduce_tiles(summarize, sum_tiles, p, q, pair, *weight)
    maximum = distance.get_maximum(*_order_weights(weight)[0])
    value = jnp.where(pair.q_max == q.impossible, maximum, clip_above(value, maximum))
    value = jnp.where(pair.p_max == p.impossible, 0, value)
    return _Statistics(mask_invalid_rows(value, pair.p_max, pair.q_max), pair, p_scores, q_scores)


def _compute_gradient(
    distance: _Distance, in_q: bool, p: CategoricalParams, q: CategoricalParams, *args: Any
) -> PerClass:
    *weight, (value, pair, p_scores, q_scores) = args
    d = _clip_log_ratio(p, q, pair)
    rows, d, sums, row_max, max_prob = (
        (q, d, q_scores, pair.q_max, pair.q_max_prob)
        if in_q
        else (p, -d, p_scores, pair.p_max, pair.p_max_prob)
    )
    score = distance.score(d, *_order_weights(tuple(weight))[in_q])
    if rows.are_probs:
        score = jnp.where(rows.support, score, distance.score_at_zero)
    score = center_score(rows, row_max, max_prob, score, sums)
    factor = make_row_factor(value, (pair.p_max != p.impossible) & (pair.q_max != q.impossible))
    return differentiate_expectation(rows, row_max, max_prob * factor, score)


def _define_distance(distance: _Distance, is_weighted: bool = False) -> Callable[..., PerBatch]:
    gradients = [partial(_compute_gradient, distance, in_q) for in_q in (False, True)]
    return define_measure(
        partial(_compute_statistics, distance), [*gradients, *[None] * is_weighted]
    )


@cache
def _get_log_cosh_coefficients(count: int) -> list[float]:
    """log cosh(d/2) = Σ coefficients[k]·d^(2k + 2), from tanh′ = 1 − tanh²."""
    tanh = [1.0]
    for k in range(1, count):
        tanh.append(-sum(a * b for a, b in zip(tanh, tanh[::-1], strict=True)) / (2 * k + 1))
    return [c / (2 * k + 2) / 4 ** (k + 1) for k, c in enumerate(tanh)]


def _expand_js(d: PerClass) -> tuple[Array, PerClass, list[float]]:
    """Where the series in d converge quickly, d there, and the series of log cosh(d/2)."""
    is_small = jnp.abs(d) < 1
    return (
        is_small,
        jnp.where(is_small, d, 0),
        _get_log_cosh_coefficients(17 if is_double(d) else 7),
    )


def _compute_log_max_over_mean(abs_d: PerClass) -> PerClass:
    """log(2·max(p, q) / (p + q)), with an absolute error of one rounding."""
    return _LOG_TWO - jnp.log(1 + jnp.exp(-abs_d))


def _compute_js_term(larger: PerClass, _: PerClass, abs_d: PerClass) -> PerClass:
    """With h = d/2, the term is (p + q)/2 · (h·tanh h − log cosh h)."""
    is_small, x, coefficients = _expand_js(abs_d)
    near = x * x * polynomial(x * x, [(2 * k + 1) * c for k, c in enumerate(coefficients)])
    ratio = jnp.exp(-abs_d)
    mean = 0.5 + 0.5 * ratio
    far = mean * _compute_log_max_over_mean(abs_d) - 0.5 * (ratio * abs_d)
    return larger * jnp.where(is_small, mean * near, far)


def _compute_js_score(d: PerClass) -> PerClass:
    """½·log(2q / (p + q)) = ½·(h − log cosh h)."""
    is_small, x, coefficients = _expand_js(d)
    near = 0.5 * x - x * x * polynomial(x * x, coefficients)
    far = _compute_log_max_over_mean(jnp.abs(d)) + jnp.minimum(d, 0)
    return 0.5 * jnp.where(is_small, near, far)


def _compute_log_mixture(x: PerClass, weight: PerClass, other_weight: PerClass) -> PerClass:
    """log(weight + other_weight·eˣ), for weights that sum to 1."""
    increment = other_weight * jnp.expm1(jnp.minimum(x, 60))
    is_near_one = (increment > -0.5) & ((x < 60) | (other_weight == 0))
    max_exponent = jnp.maximum(x, 0)
    total = jnp.where(x > 0, other_weight, weight) + jnp.where(
        x > 0, weight, other_weight
    ) * jnp.exp(-jnp.abs(x))
    direct = max_exponent + jnp.log(jnp.maximum(total, jnp.finfo(x.dtype).tiny))
    return jnp.where(is_near_one, jnp.log1p(jnp.where(is_near_one, increment, 0)), direct)


def _compute_weighted_js_term(
    larger: PerClass, _: PerClass, abs_d: PerClass, weight: PerClass, other_weight: PerClass
) -> PerClass:
    """Each side's KL to the mixture, in the terms that make it a sum with no cancellation."""
    ratio = jnp.exp(-abs_d)
    mixture = weight + other_weight * ratio
    first = expm1mx(_compute_log_mixture(-abs_d, weight, other_weight), mixture - 1)
    second = weighted_expm1mx(ratio, _compute_log_mixture(abs_d, other_weight, weight), mixture)
    return larger * (weight * first + other_weight * second)


def _compute_variation_term(larger: PerClass, smaller: PerClass, abs_d: PerClass) -> PerClass:
    return subtract_masses(smaller, larger, abs_d) / 2


def _compute_hellinger_term(larger: PerClass, smaller: PerClass, abs_d: PerClass) -> PerClass:
    return subtract_masses(safe_sqrt(smaller), safe_sqrt(larger), abs_d / 2) ** 2 / 2


# Equal weights take half the work.
js_divergence = _define_distance(
    _Distance(_compute_js_term, _compute_js_score, 0.0, lambda: _LOG_TWO)
)
weighted_js_divergence = _define_distance(
    _Distance(
        _compute_weighted_js_term,
        lambda d, weight, other_weight: -weight * _compute_log_mixture(-d, weight, other_weight),
        0.0,
        lambda w, args: -xlogy(w, w) - args * jnp.log1p(-jnp.where(args > 0, w, 0)),
    ),
    is_weighted=True,
)
total_variation = _define_distance(
    _Distance(_compute_variation_term, lambda d: jnp.sign(d) / 2, -0.5, lambda: 1.0, True)
)
_squared_hellinger = _define_distance(
    _Distance(_compute_hellinger_term, lambda d: -expm1(-d / 2) / 2, 0, lambda: 1.0)
)


def hellinger_distance(p: CategoricalParams, q: CategoricalParams) -> PerBatch:
    return safe_sqrt(_squared_hellinger(p, q))
