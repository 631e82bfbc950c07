"""Rényi's and Tsallis's families of measures, and perplexity."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.checks import mask_invalid, on_invalid
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import exprel
from jaxinfo._core.units import convert_log_base, read_scalar_option
from jaxinfo._kernels import categorical
from jaxinfo._kernels.categorical import CategoricalParams
from jaxinfo.distributions._shared.registry import ClosedForm, renyi_rules
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.binomial import Binomial
from jaxinfo.distributions.classes import Classes, apply_row_kernel
from jaxinfo.distributions.empirical import Atoms, align_atoms
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.top_k import TopK
from jaxinfo.measures.closed_forms import find_renyi, require_formula
from jaxinfo.measures.operands import Operand, as_operand, as_pair, evaluate_measure
from jaxinfo.measures.renyi_pairs import compute_registered_kl, replace_invalid

_order_constraint = Constraint("at least 0", lambda alpha: alpha < 0)


@defer_checks
def renyi_entropy(p: Operand, alpha: Numbers, *, base: Numbers | None = None) -> PerBatch:
    """log(Σ p^α) / (1 − α).

    It is the log of the support's size at 0, the entropy at 1 and −log max p at inf.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        alpha: the order α, a scalar from 0 to inf.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of shape `p.batch_shape`.

    Raises:
        NotImplementedError: if the family has no closed form.

    Example:
        >>> print(f"{ji.renyi_entropy([0.5, 0.25, 0.25], jnp.inf, base=2):.1f}")
        1.0
    """
    p = as_operand(p, "p")
    return convert_log_base(
        evaluate_measure(
            _renyi_entropy, (p,), read_scalar_option(alpha, "alpha", _order_constraint, p)
        ),
        base,
    )


@defer_checks
def tsallis_entropy(p: Operand, alpha: Numbers) -> PerBatch:
    """(1 − Σ p^α) / (α − 1), which is the entropy in nats at α = 1.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        alpha: the order α, a scalar from 0 to inf.

    Returns:
        An array of shape `p.batch_shape`.

    Raises:
        NotImplementedError: if the family has no closed form.

    Example:
        >>> print(f"{ji.tsallis_entropy([0.5, 0.5], 2):.2f}")
        0.50
    """
    p = as_operand(p, "p")
    return evaluate_measure(
        _tsallis_entropy, (p,), read_scalar_option(alpha, "alpha", _order_constraint, p)
    )


@defer_checks
def renyi_divergence(
    p: Operand, q: Operand, alpha: Numbers, *, base: Numbers | None = None
) -> PerBatch:
    """log(Σ p^α·q^(1−α)) / (α − 1).

    It is −log q(p's support) at 0, KL(p‖q) at 1 and log max p/q at inf.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.
        alpha: the order α, a scalar from 0 to inf.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        NotImplementedError: if the pair has no closed form.

    Example:
        >>> print(f"{ji.renyi_divergence(ji.Normal(0, 1), ji.Normal(1, 1), 3):.2f}")
        1.50
    """
    p, q = as_pair(p, q)
    formula = _mask_invalid_order(require_renyi_formula(p, q))
    return convert_log_base(
        evaluate_measure(
            formula, (p, q), read_scalar_option(alpha, "alpha", _order_constraint, (p, q))
        ),
        base,
    )


def perplexity(p: Operand) -> PerBatch:
    """exp(H(p)): the number of equally likely outcomes with p's entropy.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.

    Returns:
        An array of shape `p.batch_shape`.

    Example:
        >>> print(f"{ji.perplexity([0.25, 0.25, 0.25, 0.25]):.1f}")
        4.0
    """
    return evaluate_measure(_perplexity, (as_operand(p, "p"),))


def require_renyi_formula(p: Distribution, q: Distribution) -> ClosedForm:
    counts = [d.total_count for d in (p, q) if isinstance(d, Binomial)]
    if len(counts) == 2:

        @on_invalid(jnp.not_equal, *counts)
        def _(_: np.ndarray) -> None:
            raise NotImplementedError("This measure needs Binomials with the same `total_count`.")

    return require_formula(find_renyi, p, q)


@renyi_rules.register(Atoms, Atoms)
def _renyi_between_atoms(p: Atoms, q: Atoms, alpha: Array) -> PerBatch:
    return categorical.renyi_divergence(*align_atoms(p, q), alpha)


def _as_order(alpha: Array, dtype: np.dtype) -> Array:
    """Cast `alpha`. An order whose products could overflow becomes inf, with the same result."""
    return jnp.where(alpha > jnp.finfo(dtype).max ** 0.5, jnp.inf, alpha).astype(dtype)


@cache
def _mask_invalid_order(closed_form: ClosedForm) -> ClosedForm:
    def formula(p: Distribution, q: Distribution, alpha: Array) -> PerBatch:
        return mask_invalid(
            closed_form(p, q, _as_order(alpha, p.float_type)), _order_constraint.is_satisfied(alpha)
        )

    return formula


def _perplexity(p: Distribution) -> PerBatch:
    return jnp.exp(p.unchecked_entropy())


def _renyi_entropy(p: Distribution, alpha: Array) -> PerBatch:
    alpha = _as_order(alpha, p.float_type)
    if isinstance(p, Independent):
        return _renyi_entropy(p.base, alpha).sum(p.reinterpreted_axes)
    if isinstance(p, Classes | TopK | Atoms):

        def kernel(rows: CategoricalParams) -> PerBatch:
            return categorical.renyi_entropy(rows, alpha)

        value = kernel(p.merged_rows()) if isinstance(p, Atoms) else apply_row_kernel(kernel, p)
        return mask_invalid(value, _order_constraint.is_satisfied(alpha))
    return mask_invalid(_renyi_entropy_from_power(p, alpha), _order_constraint.is_satisfied(alpha))


def _renyi_entropy_from_power(p: Distribution, alpha: Array) -> PerBatch:
    """Return H(r) − α/(1 − α)·KL(r‖p), with r ∝ p^α."""
    order = jnp.where(jnp.isinf(alpha), 1, alpha)
    power = p.raise_to_power(order)
    r = replace_invalid(power, p.raise_to_power(jnp.ones_like(order)))
    coefficient = order / jnp.where(order == 1, 1, 1 - order)
    # At α = 1 the second term vanishes, but has half the first one's derivative in α.
    value = jnp.where(
        order == 1,
        (r.unchecked_entropy() + p.unchecked_entropy()) / 2,
        r.unchecked_entropy() - coefficient * compute_registered_kl(r, p),
    )
    value = jnp.where(power.is_valid(), value, jnp.where(order < 1, jnp.inf, -jnp.inf))
    return jnp.where(jnp.isinf(alpha), -p.unchecked_log_prob(p.mode()), value)


def _tsallis_entropy(p: Distribution, alpha: Array) -> PerBatch:
    renyi = _renyi_entropy(p, alpha)
    t = jnp.where(jnp.isinf(alpha), 0, 1 - alpha).astype(renyi.dtype)
    finite = jnp.where(jnp.isinf(renyi), 0, renyi)
    value = jnp.where(jnp.isinf(renyi), renyi, finite * exprel(t * finite))
    return jnp.where(jnp.isinf(alpha), jnp.where(renyi < 0, -jnp.inf, 0 * finite), value)
