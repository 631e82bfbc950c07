"""Look up the formula for a pair of families, or derive it from a related formula."""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfo._core.checks import describe_index, find_first_index, mask_invalid, on_invalid
from jaxinfo._core.numerics.derivatives import with_tangent_of
from jaxinfo._core.numerics.special import clip_to_nonnegative
from jaxinfo.distributions._interop.foreign_bijectors import Foreign
from jaxinfo.distributions._numerical.integrated import sum_discrete_kl
from jaxinfo.distributions._shared.registry import (
    ClosedForm,
    cross_entropy_rules,
    kl_rules,
    renyi_rules,
)
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.empirical import Atoms
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.transformed import Transformed
from jaxinfo.distributions.truncated import Truncated
from jaxinfo.distributions.von_mises import VonMises
from jaxinfo.distributions.zero_inflated import ZeroInflated
from jaxinfo.measures import cross_family, renyi_pairs  # noqa: F401  (these register rules)
from jaxinfo.measures.quadrature import integrate_kl_or_nan

Finder = Callable[[Distribution, Distribution], ClosedForm | None]


def find_kl(p: Distribution, q: Distribution) -> ClosedForm | None:
    if closed_form := _find_direct_kl(p, q) or _find_for_independent(find_kl, p, q):
        return closed_form
    if p.is_discrete != q.is_discrete or p.has_atom_at_zero > q.has_atom_at_zero:
        has_atom = p.has_atom_at_zero or q.has_atom_at_zero
        return cross_family.kl_at_atom if has_atom else cross_family.infinite_divergence
    closed_form = _find_direct_cross_entropy(p, q)
    return _subtract_entropy(closed_form) if closed_form and p.has_entropy else None


def find_cross_entropy(p: Distribution, q: Distribution) -> ClosedForm | None:
    if closed_form := _find_direct_cross_entropy(p, q) or _find_for_independent(
        find_cross_entropy, p, q
    ):
        return closed_form
    closed_form = _find_direct_kl(p, q)
    is_comparable = q.has_atom_at_zero or not p.has_atom_at_zero
    return _add_entropy(closed_form) if closed_form and p.has_entropy and is_comparable else None


def _find_direct_kl(p: Distribution, q: Distribution) -> ClosedForm | None:
    return (
        kl_rules.find(p, q)
        or _find_under_shared_bijector(find_kl, p, q)
        or _find_truncated_or_inflated_kl(p, q)
    )


def _find_direct_cross_entropy(p: Distribution, q: Distribution) -> ClosedForm | None:
    # The moments of an angle are circular moments, not moments on the real line.
    has_moments = p.period is None or isinstance(p, VonMises)
    return cross_entropy_rules.find(p, q) if has_moments else None


def _find_truncated_or_inflated_kl(p: Distribution, q: Distribution) -> ClosedForm | None:
    if p.is_discrete != q.is_discrete or isinstance(p, Atoms | Classes):
        return None
    if isinstance(p, ZeroInflated) or isinstance(q, ZeroInflated):
        p, q = (d.base if isinstance(d, ZeroInflated) else d for d in (p, q))
        may_lack_zeros = q.is_discrete and isinstance(q, Truncated) and not isinstance(p, Truncated)
        has_more_zeros = p.has_atom_at_zero or q.has_atom_at_zero
        closed_form = None if may_lack_zeros or has_more_zeros else find_kl(p, q)
        return _make_zero_inflated_kl(closed_form) if closed_form else None
    if p.has_atom_at_zero or q.has_atom_at_zero:
        return None
    if p.is_discrete:
        return sum_discrete_kl if isinstance(p, Truncated) else None
    return integrate_kl_or_nan if isinstance(p, Truncated) or isinstance(q, Truncated) else None


def find_renyi(p: Distribution, q: Distribution) -> ClosedForm | None:
    return (
        renyi_rules.find(p, q)
        or _find_for_independent(find_renyi, p, q)
        or _find_under_shared_bijector(find_renyi, p, q)
    )


def check_formula_found(
    closed_form: ClosedForm | None, p: Distribution, q: Distribution
) -> ClosedForm:
    if closed_form is None:
        are_scalar_densities = not (p.event_shape or p.is_discrete or q.is_discrete)
        integral = "`quadrature_kl` integrates a KL, " if are_scalar_densities else ""
        raise NotImplementedError(
            f"This measure has no closed form from {type(p).__name__} to {type(q).__name__}. "
            f"{integral}`monte_carlo_kl` estimates a KL, and `register_kl` adds a formula for one."
        )
    return closed_form


def require_formula(find: Finder, p: Distribution, q: Distribution) -> ClosedForm:
    """Return the formula of a public measure, which may require equal bijector parameters.

    `find` never does, because its other callers vary the parameters of p and q independently.
    """
    return check_formula_found(find(p, q) or _find_under_equal_bijectors(find, p, q), p, q)


def _find_under_equal_bijectors(
    find: Finder, p: Distribution, q: Distribution
) -> ClosedForm | None:
    if find is find_cross_entropy:
        closed_form = _find_under_equal_bijectors(find_kl, p, q) if p.has_entropy else None
        return _add_entropy(closed_form) if closed_form else None

    def find_for_bases(p: Distribution, q: Distribution) -> ClosedForm | None:
        return find(p, q) or _find_under_equal_bijectors(find, p, q)

    if not (isinstance(p, Transformed) and isinstance(q, Transformed)):
        return _find_for_independent(find_for_bases, p, q)
    if not p.matches_bijector_type(q) or not (closed_form := find_for_bases(p.base, q.base)):
        return None

    @on_invalid(Transformed.differs_in_bijector, p, q)
    def _(differs: np.ndarray) -> None:
        raise NotImplementedError(
            "This measure needs `p` and `q` to have equal bijectors, but their parameters differ"
            f"{describe_index(find_first_index(differs))}. `monte_carlo_kl` estimates a KL."
        )

    leaf_pairs = zip(jax.tree.leaves(p.bijector), jax.tree.leaves(q.bijector), strict=True)
    is_copy = isinstance(p.bijector, Foreign) and any(a is not b for a, b in leaf_pairs)
    return _apply_to_bases_if_equal(closed_form, is_copy)


def _find_for_independent(find: Finder, p: Distribution, q: Distribution) -> ClosedForm | None:
    if not (isinstance(p, Independent) and isinstance(q, Independent) and p.ndims == q.ndims):
        return None
    closed_form = find(p.base, q.base)
    return _sum_over_event_axes(closed_form) if closed_form else None


def _find_under_shared_bijector(
    find: Finder, p: Distribution, q: Distribution
) -> ClosedForm | None:
    """A divergence is invariant under a bijector applied to both distributions."""
    if not (isinstance(p, Transformed) and isinstance(q, Transformed) and p.shares_bijector(q)):
        return None
    closed_form = find(p.base, q.base)
    return _apply_to_bases(closed_form) if closed_form else None


# These are cached because a formula is a key of the compilation cache.
@cache
def _apply_to_bases(closed_form: ClosedForm) -> ClosedForm:
    return lambda p, q, *options: closed_form(p.base, q.base, *options)


@cache
def _apply_to_bases_if_equal(closed_form: ClosedForm, is_copy: bool) -> ClosedForm:
    def formula(p: Transformed, q: Transformed, *options: Array) -> PerBatch:
        value = mask_invalid(closed_form(p.base, q.base, *options), ~p.differs_in_bijector(q))
        if not is_copy:
            return value
        # The derivative in one of two copies of a flow's parameters has no closed form.
        total = sum(x.sum() for x in jax.tree.leaves((p.bijector, q.bijector)))
        return with_tangent_of(value, value + jnp.nan * total)

    return formula


@cache
def _make_zero_inflated_kl(closed_form: ClosedForm) -> ClosedForm:
    def as_zero_inflated(d: Distribution) -> ZeroInflated:
        zeros = jnp.zeros(d.batch_shape, d.float_type)
        return d if isinstance(d, ZeroInflated) else ZeroInflated.unchecked(base=d, zero_prob=zeros)

    def kl(p: Distribution, q: Distribution) -> PerBatch:
        p, q = as_zero_inflated(p), as_zero_inflated(q)
        return p.compute_kl_from_bases(q, closed_form(p.base, q.base))

    return kl


@cache
def _sum_over_event_axes(closed_form: ClosedForm) -> ClosedForm:
    def summed(p: Independent, q: Independent, *options: Array) -> PerBatch:
        return closed_form(p.base, q.base, *options).sum(p.reinterpreted_axes)

    return summed


@cache
def _subtract_entropy(closed_form: ClosedForm) -> ClosedForm:
    return lambda p, q: clip_to_nonnegative(closed_form(p, q) - p.unchecked_entropy())


@cache
def _add_entropy(closed_form: ClosedForm) -> ClosedForm:
    return lambda p, q: closed_form(p, q) + p.unchecked_entropy()
