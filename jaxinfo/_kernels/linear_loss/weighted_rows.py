"""A weighted sum over a block of rows, in which a row of weight 0 may contain NaN or inf.

0 times NaN is NaN, in a gradient too. So the sum is taken with a placeholder for each row of weight
0, and that row itself is evaluated only for per-row results and for derivatives in its weight.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import add_axes
from jaxinfo._core.tracing.sharding import take_rows

type PerRow = Float[Array, " rows"]


def choose_placeholder(rows: list[Array], weights: PerRow) -> list[Array]:
    """A row of nonzero weight, or else labels of 0 and floats of 1, which a temperature needs."""
    first = jnp.argmax(weights != 0)
    selected = (lax.stop_gradient(take_rows(x, first))[None] for x in rows)
    return [
        jnp.where((weights != 0).any(), x, jnp.full_like(x, jnp.issubdtype(x.dtype, jnp.floating)))
        for x in selected
    ]


def _select_rows(mask: Bool[Array, " rows"], tree: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(add_axes(mask, x.ndim - 1), x, y), tree, otherwise)


def sum_present_rows(
    build: Partial, evaluate: Partial, weights: PerRow, *block: Array, weight_order: int
) -> tuple[Float[Array, "1"], PyTree]:
    """The sum without user weights. A weight is then 0 only where two blocks overlap."""
    values, aux = evaluate(build(*block))
    return jnp.where(weights != 0, values, 0).sum(keepdims=True), aux


def sum_weighted_rows(
    placeholder: tuple[list[Array], PyTree],
    build: Partial,
    evaluate: Partial,
    weights: PerRow,
    is_bounded: Bool[Array, " rows"],
    *block: Array,
    weight_order: int,
    has_aux: bool,
) -> tuple[Float[Array, "1"], PyTree]:
    """Σ weights · values and aux, where `values, aux = evaluate(build(*block))`.

    Args:
        placeholder: one row, and what `build` makes of it.
        build: makes the arguments of `evaluate`, which takes a layer's matrix product.
        evaluate: the user's function.
        weights: one for each row.
        is_bounded: whether that product is finite for each row.
        block: the rows.
        weight_order: the order up to which derivatives in a zero weight are correct.
        has_aux: whether `aux` is used.
    """
    is_active, (placeholder_row, placeholder_args) = weights != 0, placeholder
    if not (weight_order or has_aux):
        values, aux = evaluate(build(*_select_rows(is_active, list(block), placeholder_row)))
        return (weights * jnp.where(is_active, values, 0)).sum(keepdims=True), aux
    # Rows are replaced after the product, so that both evaluations share it.
    is_built = is_active | is_bounded
    args = build(*_select_rows(is_built, list(block), placeholder_row))
    constants, aux = lax.stop_gradient(evaluate(lax.stop_gradient(args)))
    is_valid = is_built & jnp.isfinite(constants)
    is_active |= is_valid & (weight_order > 1)
    values, _ = evaluate(_select_rows(is_active, args, placeholder_args))
    values = jnp.where(is_active, values, jnp.where(is_valid, constants, 0))
    aux = _select_rows(is_built, aux, jax.tree.map(jnp.zeros_like, aux))
    return (weights * values).sum(keepdims=True), aux
