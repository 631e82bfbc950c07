"""Symmetric divergences and distances between two distributions."""

from collections.abc import Callable
from functools import cache

import jax.numpy as jnp
from jaxtyping import Array

from jaxinfo._core.arrays import Numbers, compute_dtype
from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.numerics.special import safe_sqrt
from jaxinfo._core.units import convert_log_base, read_scalar_option
from jaxinfo._kernels import categorical
from jaxinfo.distributions._shared.registry import ClosedForm, js_rules
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.classes import Classes, apply_row_kernel, compute_classes_kl
from jaxinfo.distributions.empirical import Atoms, align_atoms
from jaxinfo.distributions.top_k import TopK
from jaxinfo.measures.closed_forms import find_kl, require_formula
from jaxinfo.measures.operands import Operand, as_pair, evaluate_measure
from jaxinfo.measures.renyi import require_renyi_formula

CategoricalKernel = Callable[..., PerBatch]  # of two `CategoricalParams`, and options

_weight_constraint = Constraint("between 0 and 1", lambda x: (x < 0) | (x > 1))


@defer_checks
def jeffreys_divergence(p: Operand, q: Operand, *, base: Numbers | None = None) -> PerBatch:
    """KL(p‖q) + KL(q‖p).

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        NotImplementedError: if either KL has no closed form.

    Example:
        >>> print(f"{ji.jeffreys_divergence(ji.Normal(0, 1), ji.Normal(1, 1)):.1f}")
        1.0
    """
    p, q = as_pair(p, q)
    formula = _symmetrize(require_formula(find_kl, p, q), require_formula(find_kl, q, p))
    return convert_log_base(evaluate_measure(formula, (p, q)), base)


@defer_checks
def js_divergence(
    p: Operand, q: Operand, *, weight: Numbers = 0.5, base: Numbers | None = None
) -> PerBatch:
    """w·KL(p‖m) + (1 − w)·KL(q‖m) with m = w·p + (1 − w)·q.

    It is at most the entropy of w. Divided by w it tends to KL(p‖q) as w → 0, and divided by 1 − w
    to KL(q‖p) as w → 1. At w = ½ its square root is the Jensen–Shannon distance.

    Args:
        p: a distribution on finitely many outcomes, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.
        weight: w, a scalar in [0, 1].
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        NotImplementedError: unless both are over classes, or both over sets of points.

    Example:
        >>> print(f"{ji.js_divergence([1, 0], [0, 1], base=2):.1f}")
        1.0
        >>> print(f"{ji.js_divergence([1, 0], [0, 1], weight=0.1, base=2):.3f}")
        0.469
    """
    p, q = as_pair(p, q)
    if isinstance(weight, float) and weight == 0.5:
        closed_form = js_rules.find(p, q) or _require_categorical_formula(
            categorical.js_divergence, p, q
        )
        return convert_log_base(evaluate_measure(closed_form, (p, q)), base)
    closed_form = js_rules.find(p, q) or _require_categorical_formula(
        categorical.weighted_js_divergence, p, q
    )
    weight_array = read_scalar_option(weight, "weight", _weight_constraint, (p, q))
    return convert_log_base(
        evaluate_measure(_make_weighted_formula(closed_form), (p, q), weight_array), base
    )


@defer_checks
def hellinger_distance(p: Operand, q: Operand) -> PerBatch:
    """√(1 − Σ √(p·q)), in [0, 1], for every pair with a `renyi_divergence`.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        NotImplementedError: if the pair has no closed-form Rényi divergence.

    Example:
        >>> print(f"{ji.hellinger_distance(ji.Normal(0, 1), ji.Normal(2, 1)):.4f}")
        0.6273
    """
    p, q = as_pair(p, q)
    if _have_finite_supports(p, q):
        return evaluate_measure(_make_categorical_formula(categorical.hellinger_distance), (p, q))
    return evaluate_measure(_make_hellinger_formula(require_renyi_formula(p, q)), (p, q))


@defer_checks
def total_variation(p: Operand, q: Operand) -> PerBatch:
    """½·Σ |p − q|, in [0, 1], for distributions on finitely many outcomes.

    Args:
        p: a distribution, or probabilities of shape `(*batch, classes)`.
        q: another, with the same events.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        NotImplementedError: unless both are over classes, or both over sets of points.

    Example:
        >>> print(f"{ji.total_variation([0.5, 0.5], [0.2, 0.8]):.1f}")
        0.3
    """
    p, q = as_pair(p, q)
    return evaluate_measure(_require_categorical_formula(categorical.total_variation, p, q), (p, q))


def _have_finite_supports(p: Distribution, q: Distribution) -> bool:
    return any(isinstance(p, kind) and isinstance(q, kind) for kind in (Classes | TopK, Atoms))


def _require_categorical_formula(
    kernel: CategoricalKernel, p: Distribution, q: Distribution
) -> ClosedForm:
    if not _have_finite_supports(p, q):
        raise NotImplementedError(
            f"This measure has no closed form from {type(p).__name__} to {type(q).__name__}: it "
            "compares two tables of classes, or two sets of points. For densities, "
            "`hellinger_distance` and `jeffreys_divergence` are also symmetric."
        )
    return _make_categorical_formula(kernel)


@cache
def _make_categorical_formula(kernel: CategoricalKernel) -> ClosedForm:
    def formula(p: Distribution, q: Distribution, *options: Array) -> PerBatch:
        if isinstance(p, Atoms) and isinstance(q, Atoms):
            return kernel(*align_atoms(p, q), *options)
        return apply_row_kernel(lambda *rows: kernel(*rows, *options), p, q)

    return formula


@cache
def _make_weighted_formula(closed_form: ClosedForm) -> ClosedForm:
    return lambda p, q, w: mask_invalid(
        closed_form(p, q, w.astype(compute_dtype(p, q))), _weight_constraint.is_satisfied(w)
    )


@cache
def _symmetrize(forward: ClosedForm, backward: ClosedForm) -> ClosedForm:
    def formula(p: Distribution, q: Distribution) -> PerBatch:
        is_dense = isinstance(p, Classes) and isinstance(q, Classes)
        if is_dense and forward is backward is compute_classes_kl:
            total = apply_row_kernel(categorical.jeffreys_divergence, p, q)
        else:
            total = forward(p, q) + backward(q, p)
        # Where p is padding, KL(q‖p) is infinite, and is masked to 0.
        if not isinstance(p, Classes | TopK):
            return total
        return jnp.where(apply_row_kernel(lambda rows: rows.support.any(-1), p), total, 0)

    return formula


@cache
def _make_hellinger_formula(closed_form: ClosedForm) -> ClosedForm:
    return lambda p, q: safe_sqrt(
        -jnp.expm1(-closed_form(p, q, jnp.asarray(0.5, p.float_type)) / 2)
    )
