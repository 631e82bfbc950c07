"""The log-ratio of two categorical rows, up to a constant.

Subtracting two log-softmaxes leaves an error of 1e-7 in a log-ratio that may itself be 1e-6. Here
it comes from the exact difference of the logits, minus that of a reference pair of values, so it
keeps its relative accuracy.
"""

import jax.numpy as jnp
from jax import lax

from jaxinfo._core.numerics.compensated import log_cross_ratio, two_difference, two_log
from jaxinfo._core.numerics.special import expm1mx_series
from jaxinfo._kernels.categorical.rows import CategoricalParams, Entries, apply_temperature

# Replaces the log-ratio where p is impossible. It is finite, and outside the radius of any series.
_UNSUPPORTED_LOG_RATIO = 1e4
_SERIES_RADIUS = 0.5


def _subtract_logits(
    p: CategoricalParams, q: CategoricalParams, a: Entries, b: Entries
) -> tuple[Entries, Entries | None]:
    """The logit of q's value `b` minus that of p's value `a`, and its rounding error, if any."""
    if p.are_probs:
        a, a_lo = two_log(a)
        hi, lo = two_difference(b, a)
        return hi, lo - a_lo
    if q.are_probs:
        b, b_lo = two_log(b)
        hi, lo = two_difference(b, a)
        return hi, lo + b_lo
    return (b - a, None) if p.was_half_precision and q.was_half_precision else two_difference(b, a)


def _is_linear(p: CategoricalParams, q: CategoricalParams) -> bool:
    """Whether the log-ratio is linear in every input, so that −inf needs no placeholder."""
    return not any(rows.are_probs or rows.temperature is not None for rows in (p, q))


def compute_log_ratio(
    p: CategoricalParams, q: CategoricalParams, p_reference: Entries, q_reference: Entries
) -> Entries:
    """log q − log p, minus that of a class with the reference values, on the shared support."""
    a, b = (
        rows.values if _is_linear(p, q) else rows.fill_impossible(rows.values) for rows in (p, q)
    )
    p_reference, q_reference = p.fill_impossible(p_reference), q.fill_impossible(q_reference)
    if p.are_probs and q.are_probs:
        log_ratio = log_cross_ratio(b, p_reference, q_reference, a)
    else:
        hi, lo = _subtract_logits(p, q, a, b)
        reference_hi, reference_lo = _subtract_logits(p, q, p_reference, q_reference)
        log_ratio = hi - reference_hi
        if lo is not None and reference_lo is not None:
            log_ratio += lo - reference_lo
    if p.log_lo is not None:
        log_ratio -= p.log_lo
    if q.log_lo is not None:
        log_ratio += q.log_lo
    if p.temperature is None and q.temperature is None:
        return log_ratio
    p_temperature, q_temperature = (1.0 if x.temperature is None else x.temperature for x in (p, q))
    # Any common temperature gives the same sum. With this one, equal temperatures add nothing.
    common = lax.stop_gradient(jnp.maximum(p_temperature, q_temperature))

    def compute_correction(
        rows: CategoricalParams, values: Entries, reference: Entries, t: Entries | float
    ) -> Entries:
        log_odds = rows.log_odds(reference) if rows.are_probs else values - reference
        return log_odds * ((common - t) / t)

    log_ratio += compute_correction(q, b, q_reference, q_temperature)
    return apply_temperature(
        log_ratio - compute_correction(p, a, p_reference, p_temperature), common
    )


def compute_shared_log_ratio(
    p: CategoricalParams, q: CategoricalParams, p_reference: Entries, q_reference: Entries
) -> Entries:
    """`compute_log_ratio`, and 0 where either is impossible."""
    return jnp.where(p.support & q.support, compute_log_ratio(p, q, p_reference, q_reference), 0)


def compute_log_ratio_under_p(
    p: CategoricalParams, q: CategoricalParams, p_max: Entries, q_max: Entries
) -> Entries:
    """`compute_log_ratio`; large where p is impossible, and not finite where only q is."""
    log_ratio = compute_log_ratio(p, q, p_max, q_max)
    if not _is_linear(p, q):
        log_ratio = jnp.where(q.support, log_ratio, -jnp.inf)
    return jnp.where(p.support, log_ratio, _UNSUPPORTED_LOG_RATIO)


def subtract_masses(a: Entries, b: Entries, log_ratio: Entries) -> Entries:
    """b − a without cancellation, given log(b / a), which may be anything large or not finite."""
    is_small = jnp.abs(log_ratio) < _SERIES_RADIUS
    x = jnp.where(is_small, log_ratio, 0)
    return jnp.where(is_small, a * (x + expm1mx_series(x, _SERIES_RADIUS)), b - a)
