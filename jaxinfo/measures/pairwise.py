"""KL between all pairs from two batches, through one matrix product.

For any reference r, KL(p‖q) = KL(p‖r) + KL(r‖q) + (E_p − E_r)[log r − log q]. The last term is a
product, and with r at the center of the batches all three terms scale with their dispersion. Pairs
whose KL is still much smaller than those terms suffer cancellation, and are recomputed directly.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float

from jaxinfo._core.arrays import Numbers, Shape, compute_dtype, matmul
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.sharding import with_batch_sharding
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.backends import dispatch_by_platform
from jaxinfo._kernels.categorical import CategoricalParams, normalize_rows
from jaxinfo._kernels.categorical.kl import center_log_ratio, compare_rows, subtract_probs
from jaxinfo._kernels.gaussian.triangular import cholesky, identity_like
from jaxinfo._kernels.loops.items import any_over_batch, map_items, max_over_batch
from jaxinfo.distributions._shared.registry import ClosedForm
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.gaussian import Gaussian, are_both_diagonal
from jaxinfo.distributions.linear_categorical import LinearCategorical
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.normal import DiagonalNormal
from jaxinfo.measures.closed_forms import check_formula_found, find_kl
from jaxinfo.measures.operands import Operand, as_operand, as_pair

PairwiseMatrix = Float[Array, "first second"]

_MAX_CANCELLATION = 16
_CLOSE_KL = 1e-3  # below this KL, a difference of probabilities suffers cancellation


class _Decomposition(NamedTuple):
    """KL(pᵢ‖qⱼ) = to_reference[i] + from_reference[j] + left[i]·right[j], where finite."""

    to_reference: Float[Array, " first"]
    from_reference: Float[Array, " second"]
    left: Float[Array, "first features"]
    right: Float[Array, "second features"]


@defer_checks
def pairwise_kl(p: Operand, q: Operand, *, base: Numbers | None = None) -> PairwiseMatrix:
    """The matrix of KL(p[i]‖q[j]).

    Categorical and Gaussian batches use a matrix product. Close, identical and differently masked
    pairs are recomputed directly, with their gradients, so the time grows with their number.

    Args:
        p: a distribution of batch shape `(N,)`, or probabilities of shape `(N, classes)`.
        q: another, of batch shape `(M,)`.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `(N, M)`.

    Raises:
        ValueError: if `p` or `q` does not have exactly one batch axis, or their events differ.
        NotImplementedError: if the pair has no closed form.

    Example:
        >>> print(ji.pairwise_kl(ji.Normal([0, 1], 1), ji.Normal([0, 1, 2], 1)))
        [[0.  0.5 2. ]
         [0.5 0.  0.5]]
    """
    check_labels({"p": p, "q": q}, -1)
    p, q = as_operand(p, "p"), as_operand(q, "q")
    if len(p.batch_shape) != 1 or len(q.batch_shape) != 1:
        raise ValueError(
            f"`p` and `q` must each have one batch axis, not {p.batch_shape} and {q.batch_shape}. "
            "Use jax.vmap for more."
        )
    p, q = (
        Categorical(logits=d.log_probs) if isinstance(d, LinearCategorical) else d for d in (p, q)
    )
    if 0 in p.batch_shape + q.batch_shape:
        return jnp.zeros(p.batch_shape + q.batch_shape, compute_dtype(p, q))
    jax.eval_shape(_check_elements, p, q)
    return convert_log_base(_pairwise_kl(check_formula_found(find_kl(p, q), p, q), p, q), base)


def _check_elements(p: Distribution, q: Distribution) -> None:
    as_pair(p.map_batch(lambda x: x.max(0)), q.map_batch(lambda x: x.max(0)))


def _take_elements(d: Distribution, index: Array) -> Distribution:
    return d.map_batch(lambda x: x[index])


@compiled("closed_form")
def _pairwise_kl(closed_form: ClosedForm, p: Distribution, q: Distribution) -> PairwiseMatrix:
    def compute(column: Distribution, q: Distribution) -> PairwiseMatrix:
        return _compute_matrix(closed_form, column[:, 0], q)

    return with_batch_sharding(compute, (p[:, None], (*p.batch_shape, 1)), (q, q.batch_shape))


def _compute_matrix(closed_form: ClosedForm, p: Distribution, q: Distribution) -> PairwiseMatrix:
    p, q = (d.cast(compute_dtype(p, q)) for d in (p, q))
    is_valid = jnp.reshape(p.is_valid(), (-1, 1)) & q.is_valid()
    is_static = not any(map(jax.export.is_symbolic_dim, p.batch_shape + q.batch_shape))
    if is_static and isinstance(p, Classes) and isinstance(q, Classes):
        table = _pairwise_categorical_kl(closed_form, p, q)
    elif is_static and isinstance(p, Gaussian) and isinstance(q, Gaussian):
        table = _pairwise_gaussian_kl(closed_form, p, q, is_valid)
    else:
        table = map_items(
            lambda i: closed_form(_take_elements(p, i), q), jnp.arange(p.batch_shape[0]), on_cpu=8
        )
    return mask_invalid(table, is_valid)


def _evaluate_decomposition(decomposition: _Decomposition) -> tuple[PairwiseMatrix, PairwiseMatrix]:
    """Return the KL matrix, and the magnitude of the terms that cancel in it."""
    magnitude = decomposition.to_reference[:, None] + decomposition.from_reference
    return magnitude + matmul(decomposition.left, decomposition.right.T), magnitude


def _recompute_pairs(
    table: PairwiseMatrix,
    is_inaccurate: Bool[Array, "first second"],
    closed_form: ClosedForm,
    p: Distribution,
    q: Distribution,
) -> PairwiseMatrix:
    element_size = max(leaf.size // len(leaf) for leaf in jax.tree.leaves((p, q)) if leaf.ndim)

    def recompute(chunk_size: int) -> PairwiseMatrix:
        row_offsets = jnp.cumsum(is_inaccurate.sum(1))
        cumulative_counts = jnp.cumsum(is_inaccurate, 1, jnp.int32)

        def step(index: Array, table: PairwiseMatrix) -> PairwiseMatrix:
            pair = jnp.minimum(index * chunk_size + jnp.arange(chunk_size), row_offsets[-1] - 1)
            i = jnp.searchsorted(row_offsets, pair, side="right")
            index_in_row, j = pair - row_offsets[i] + cumulative_counts[i, -1], jnp.zeros_like(i)
            for bit in reversed(range((table.shape[1] - 1).bit_length())):  # bisect row i
                candidate = jnp.minimum(j + (1 << bit), table.shape[1] - 1)
                j = jnp.where(cumulative_counts[i, candidate - 1] <= index_in_row, candidate, j)
            return table.at[i, j].set(
                closed_form(_take_elements(p, i), _take_elements(q, j)).astype(table.dtype)
            )

        return lax.fori_loop(0, -(-row_offsets[-1] // chunk_size), step, table)

    return dispatch_by_platform(
        lambda platform: min(table.size, max(64, platform.block_elements // element_size)),
        lambda chunk_size: lax.cond(
            any_over_batch(is_inaccurate), lambda: recompute(chunk_size), lambda: table
        ),
    )


def _attach_exact_gradients(
    table: PairwiseMatrix,
    surrogate: PairwiseMatrix,
    is_close: Array,
    closed_form: ClosedForm,
    p: Distribution,
    q: Distribution,
) -> PairwiseMatrix:
    """Return `table` with the derivatives of `surrogate`, or where `is_close` of `closed_form`.

    Round t evaluates the t-th close pair of every row. Reverse mode needs a static number of
    rounds, so the unused ones are skipped, in groups.
    """
    row_count, column_count = table.shape
    group_size = math.isqrt(column_count - 1) + 1
    round_count = max_over_batch(is_close.sum(1, jnp.int32).max())

    def skip_unused(compute: Callable[[Array], Array], shape: Shape) -> Callable[[Array], Array]:
        def make_zeros(_: Array) -> Array:
            return jnp.zeros_like(table, shape=shape)

        return jax.checkpoint(lambda t: lax.cond(t < round_count, compute, make_zeros, t))

    def evaluate_close_pairs(_: Array) -> PairwiseMatrix:
        cumulative_counts = jnp.cumsum(is_close, 1, jnp.int32)

        def evaluate_round(t: Array) -> Array:
            j = jax.vmap(jnp.searchsorted, (0, None))(cumulative_counts, t + 1)
            q_elements = _take_elements(q, jnp.minimum(j, column_count - 1))
            return closed_form(p, q_elements).astype(table.dtype)

        def evaluate_group(start: Array) -> Array:
            return lax.map(skip_unused(evaluate_round, (row_count,)), start + offsets)

        offsets = jnp.arange(group_size)
        groups = lax.map(skip_unused(evaluate_group, (group_size, row_count)), group_size * offsets)
        rounds = groups.reshape(-1, row_count)
        return jnp.take_along_axis(rounds.T, jnp.maximum(cumulative_counts - 1, 0), 1)

    exact = skip_unused(evaluate_close_pairs, table.shape)(jnp.int32(0))
    return with_tangent_of(table, jnp.where(is_close, exact, surrogate))


def _pairwise_categorical_kl(closed_form: ClosedForm, p: Classes, q: Classes) -> PairwiseMatrix:
    first, second = normalize_rows(p.rows), normalize_rows(q.rows)
    differentiable_pair = p, q
    p, q, logs = lax.stop_gradient((p, q, jnp.concatenate([first.log_probs, second.log_probs])))
    p_rows, q_rows = p.rows.upcast(), q.rows.upcast()
    reference = CategoricalParams(
        logsumexp(jnp.where(jnp.isnan(logs), -jnp.inf, logs), 0, keepdims=True)
    )
    to_reference, from_reference = compare_rows(p_rows, reference), compare_rows(reference, q_rows)
    left = subtract_probs(p_rows, reference, to_reference)
    right = center_log_ratio(reference, q_rows, from_reference)
    table, magnitude = _evaluate_decomposition(
        _Decomposition(to_reference.kl[:, 0], from_reference.kl[:, 0], left, right)
    )

    is_infinite = lax.cond(
        any_over_batch(reference.support & ~q_rows.support),
        lambda: matmul(p_rows.support * 1.0, (~q_rows.support * 1.0).T) > 0,
        lambda: jnp.zeros_like(table, bool),
    )
    is_padding = ~p_rows.support.any(-1, keepdims=True)
    is_inaccurate = ~(_MAX_CANCELLATION * table > magnitude) | jnp.isinf(magnitude)
    is_exact = is_infinite | is_padding | jnp.isnan(magnitude)
    table = jnp.where(is_infinite, jnp.inf, jnp.where(is_padding, 0, table))
    table = _recompute_pairs(
        jnp.where(jnp.isnan(magnitude), jnp.nan, table),
        is_inaccurate & ~is_exact,
        closed_form,
        p,
        q,
    )

    log_p, log_q = (jnp.where(x.log_probs == -jnp.inf, 0, x.log_probs) for x in (first, second))
    surrogate = (first.probs * log_p).sum(-1, keepdims=True) - matmul(first.probs, log_q.T)
    is_close = (table < _CLOSE_KL) & ~is_padding
    return _attach_exact_gradients(
        table, jnp.where(is_infinite, 0, surrogate), is_close, closed_form, *differentiable_pair
    )


def _pairwise_gaussian_kl(
    closed_form: ClosedForm, p: Gaussian, q: Gaussian, is_valid: Array
) -> PairwiseMatrix:
    is_diagonal = are_both_diagonal(p, q)
    table, magnitude = _evaluate_decomposition(
        (_decompose_diagonal if is_diagonal else _decompose_full)(p, q)
    )
    # Whitened covariances are near the identity only to absolute accuracy.
    magnitude += 0 if is_diagonal else jnp.sqrt(lax.stop_gradient(magnitude))
    is_inaccurate = ~(_MAX_CANCELLATION * table > magnitude) | jnp.isinf(table)
    detached, *pair = lax.stop_gradient((table, p, q))
    recomputed = _recompute_pairs(detached, is_inaccurate & is_valid, closed_form, *pair)
    return _attach_exact_gradients(recomputed, table, is_inaccurate & is_valid, closed_form, p, q)


def _compute_finite_mean(*parts: Array) -> Array:
    """Return the mean of the finite values in both batches."""
    values = lax.stop_gradient(jnp.concatenate(parts))
    return jnp.nanmean(jnp.where(jnp.isfinite(values), values, jnp.nan), 0)


def _make_decomposition(
    reference: Gaussian, p: Gaussian, q: Gaussian, left: list[Array], right: list[Array]
) -> _Decomposition:
    closed_form = check_formula_found(find_kl(reference, reference), p, q)
    flat = ([x.reshape(len(x), -1) for x in arrays] for arrays in (left, right))
    return _Decomposition(
        closed_form(p, reference), closed_form(reference, q), *(jnp.concatenate(x, 1) for x in flat)
    )


def _decompose_diagonal(p: Gaussian, q: Gaussian) -> _Decomposition:
    locs = [d.as_vectors(d.loc) for d in (p, q)]
    s, t = (jnp.broadcast_to(d.scales(), loc.shape) for d, loc in zip((p, q), locs, strict=True))
    center = _compute_finite_mean(*locs)
    unit = jnp.exp(_compute_finite_mean(jnp.log(s), jnp.log(t)))
    a, b = ((loc - center) / unit for loc in locs)
    moment_difference = (s - unit) / unit * ((s + unit) / unit) + a * a
    precision_difference = (unit - t) / t * ((unit + t) / t)
    p, q = (DiagonalNormal.unchecked(loc=loc, scale=x) for loc, x in zip(locs, (s, t), strict=True))
    reference = DiagonalNormal.unchecked(loc=center, scale=unit)
    return _make_decomposition(
        reference,
        p,
        q,
        [moment_difference, a],
        [precision_difference / 2, -jnp.square(unit / t) * b],
    )


def _decompose_full(p: Gaussian, q: Gaussian) -> _Decomposition:
    center = _compute_finite_mean(p.loc, q.loc)
    covs = (jnp.broadcast_to(d.covariance(), (*d.loc.shape, d.dim)) for d in (p, q))
    reference = MultivariateNormal.unchecked(
        loc=center, scale_tril=cholesky(_compute_finite_mean(*covs))
    )
    factor = reference.factor()
    a, b = (matmul(d.loc - center, factor.inverse.T) for d in (p, q))
    root, inverse = matmul(factor.inverse, p.factor().tril), matmul(q.factor().inverse, factor.tril)
    identity, precision = identity_like(factor.tril), matmul(inverse.mT, inverse)
    moment_difference = matmul(root, root.mT) - identity + a[:, :, None] * a[:, None]
    precision_difference = jnp.broadcast_to(precision - identity, (*b.shape, q.dim))
    return _make_decomposition(
        reference,
        p,
        q,
        [moment_difference, a],
        [precision_difference / 2, -(precision * b[:, None]).sum(-1)],
    )
