"""Any loss through an output layer, a block of rows at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import (
    Numbers,
    Shape,
    compute_dtype,
    is_nested_list,
    pad_rank,
    read_numbers,
    upcast_half,
)
from jaxinfo._core.checks import broadcast_batches
from jaxinfo._core.constraints import real
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tables.labels import check_labels
from jaxinfo._core.tracing.jit import is_eager_call
from jaxinfo._core.tracing.sharding import flatten_leading
from jaxinfo._kernels.backends import Platform, dispatch_by_platform
from jaxinfo._kernels.linear_loss.block_losses import is_expanding, sum_loss, trace_block_function
from jaxinfo._kernels.linear_loss.weighted_rows import (
    PerRow,
    choose_placeholder,
    sum_present_rows,
    sum_weighted_rows,
)
from jaxinfo._kernels.loops.blocks import Blocks
from jaxinfo.distributions._shared.rowwise import Rowwise, is_distribution
from jaxinfo.distributions.categorical import Categorical


@defer_checks
def blockwise_map(function: Callable[..., PyTree], *args: Any) -> PyTree:
    """`function(*args)`, computed a block of rows at a time, so that no logits are stored.

    The gradient recomputes each block's logits. `blockwise_sum` avoids that for a total.

    Args:
        function: receives a block of each argument, with one batch axis, and a `LinearCategorical`
            as a `Categorical`. All its measures thus share one matrix product. It must treat the
            rows independently, and return a pytree of arrays with one entry per row.
        args: distributions, whose batch shapes broadcast, and arrays that start with those batch
            axes. With arrays alone, the first axis is the batch.

    Returns:
        The result of `function`, with the batch axes first.

    Raises:
        TypeError: if `function` is not callable.
        ValueError: if the batch shapes do not broadcast, or `function` reduces over the rows.

    Example:
        >>> d = ji.LinearCategorical(jnp.zeros((3, 2)), jnp.ones((2, 8)))
        >>> def scores(d, labels):
        ...     return ji.entropy(d, base=2), jnp.exp(d.log_prob(labels))
        >>> print(np.stack(ji.blockwise_map(scores, d, [0, 5, 7])))
        [[3.    3.    3.   ]
         [0.125 0.125 0.125]]
    """
    return _read_arguments(function, args).map(
        lambda *block: _check_row_axis(function(*block), block)
    )


@defer_checks
def blockwise_sum(
    function: Callable[..., Any], *args: Any, weights: Numbers | None = None, has_aux: bool = False
) -> Any:
    """Σ weights · `function(*args)`, a block of rows at a time, with its gradient in the same pass.

    It is differentiable in the arguments, the weights and the arrays that `function` closes over.

    Args:
        function: as for `blockwise_map`, but it returns one number per row.
        args: as for `blockwise_map`.
        weights: broadcast against the batch. A row of weight 0 adds nothing to the sum or to its
            gradients, whatever its values. `mask / mask.sum()` gives a mean.
        has_aux: whether `function` returns a pair: those numbers, and a pytree of per-row values.

    Returns:
        The sum; with `has_aux`, also the per-row values, which carry no gradient. They are 0 for a
        row of weight 0 whose `hidden` is not finite, or is above 1e19 in float32.

    Raises:
        TypeError: if `function` is not callable, or returns no pair with `has_aux`.
        ValueError: if the batch shapes do not broadcast, or the loss is not one number per row.

    Example:
        >>> def loss(kernel):
        ...     d = ji.LinearCategorical(jnp.ones((3, 2)), kernel)
        ...     return ji.blockwise_sum(ji.surprisal, d, [0, 1, -100], weights=[0.5, 0.5, 0])
        >>> value, grad = jax.value_and_grad(loss)(jnp.zeros((2, 4)))
        >>> print(f"{value:.4f}", grad[0])
        1.3863 [-0.25 -0.25  0.25  0.25]
    """
    rowwise = _read_arguments(function, args, weights)

    def evaluate(arguments: PyTree) -> tuple[PerRow, PyTree]:
        result = _check_row_axis(function(*arguments), arguments)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With `has_aux`, `function` must return a pair, (loss, aux).")
        values, aux = result if has_aux else (result, None)
        if not isinstance(values, jax.Array) or values.ndim != 1:
            raise ValueError(
                "`function` must return one number per row, got shapes "
                f"{jax.tree.map(jnp.shape, values)}. To return more, pass `has_aux=True` or use "
                "`blockwise_map`."
            )
        return values.astype(compute_dtype(values)), lax.stop_gradient(aux)

    is_weighted = weights is not None and rowwise.count != 0
    if not is_weighted:
        row_weights = jnp.ones(rowwise.count, "float32")
        rows, sum_rows = rowwise.rows, Partial(sum_present_rows)
    else:
        row_weights = _read_weights(weights, rowwise.batch, compute_dtype(args))
        placeholder = choose_placeholder(rowwise.rows, row_weights)
        rows = [rowwise.find_bounded_rows(), *rowwise.rows]
        sum_rows = Partial(
            partial(sum_weighted_rows, has_aux=has_aux),
            (placeholder, lax.stop_gradient(rowwise.arguments(*placeholder))),
        )

    def convert(*block: Any) -> Partial:
        build, arguments = trace_block_function(rowwise.arguments, *block[-len(rowwise.rows) :])
        converted, _ = trace_block_function(evaluate, arguments)
        return Partial(sum_rows.func, *sum_rows.args, build, converted)

    def run(blocks: Blocks) -> tuple[Array, PyTree]:
        if blocks.count > 1 or (is_weighted and not is_eager_call()):
            return sum_loss(blocks, convert, row_weights, rows)
        total, aux = sum_rows(rowwise.arguments, evaluate, row_weights, *rows, weight_order=0)
        return total[0], aux

    total, aux = dispatch_by_platform(partial(_choose_blocks, rowwise, args, evaluate), run)
    return (total, rowwise.with_batch_axes(aux)) if has_aux else total


def _choose_blocks(
    rowwise: Rowwise, args: PyTree, evaluate: Callable[..., PyTree], platform: Platform
) -> Blocks:
    """On an accelerator, blocks of stored logits would be copies that save little memory."""
    blocks = rowwise.blocks(platform)
    parts = jax.tree.leaves(args, is_leaf=is_distribution)
    is_stored = any(isinstance(x, Categorical) for x in parts)
    if not (platform.is_accelerator and is_stored and blocks.count > 1):
        return blocks
    if is_expanding(lambda *rows: evaluate(rowwise.arguments(*rows)), rowwise.rows):
        return blocks
    return Blocks.from_tree(rowwise.rows, rowwise.count)


def _read_arguments(
    function: Any, args: tuple[Any, ...], weights: Numbers | None = None
) -> Rowwise:
    if not callable(function):
        raise TypeError(f"`function` must be callable, not {type(function).__name__}.")
    check_labels({f"args[{i}]": x for i, x in enumerate(args)} | {"weights": weights}, 0)
    named, shapes = {}, {}
    parts, structure = jax.tree.flatten_with_path(
        args,
        is_leaf=lambda node: is_distribution(node) or (node is not args and is_nested_list(node)),
    )
    for path, part in parts:
        name = f"args{jax.tree_util.keystr(path)}"
        named[name] = part if is_distribution(part) else jnp.asarray(read_numbers(part, name))
        if is_distribution(part):
            shapes[name] = part.batch_shape
    if not named:
        raise ValueError(
            "`args` is empty: pass the distributions and arrays that `function` takes."
        )
    batch = broadcast_batches(**shapes) if shapes else next(iter(named.values())).shape[:1]
    for name, x in named.items():
        if name in shapes:
            continue
        named[name] = x = x if x.ndim else pad_rank(x, len(batch))
        if x.ndim < len(batch) or any(
            n not in (1, m) for n, m in zip(x.shape, batch, strict=False)
        ):
            raise ValueError(
                f"`{name}` must start with the batch shape {batch}, but it has shape {x.shape}. "
                "Let `function` close over an array that all rows share."
            )
    return Rowwise(jax.tree.unflatten(structure, named.values()), batch)


def _read_weights(weights: Numbers, batch: Shape, dtype: np.dtype) -> PerRow:
    array = upcast_half(real.read(weights, "weights", dtype))
    if broadcast_batches(weights=array.shape, args=batch) != batch:
        raise ValueError(f"`weights` has shape {array.shape}, but the batch shape is {batch}.")
    return flatten_leading(jnp.broadcast_to(array, batch), len(batch))


def _check_row_axis(result: PyTree, block: PyTree) -> PyTree:
    rows = jax.tree.leaves(block)[0].shape[0]
    for leaf in jax.tree.leaves(result):
        if jnp.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"`function` must preserve the row axis, but for {rows} rows it returned shape "
                f"{jnp.shape(leaf)}. Leave any sum or mean over rows to the caller."
            )
    return result
