"""The state of Flax NNX modules in `fit_model`, such as batch statistics."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxinfo._core.pytrees.flax_state import is_graph_node, is_instance, is_variable, split_modules


def _get_state_variables(params: PyTree) -> dict[str, Any]:
    """By path, the variables that are not trained, random streams or recorded outputs."""
    leaves = jax.tree.leaves_with_path(split_modules(params)[0], is_leaf=is_variable)
    excluded = "Param", "RngState", "Intermediate"
    return {
        f"params{jax.tree_util.keystr(path)}": x
        for path, x in leaves
        if is_variable(x) and not any(is_instance(x, "flax.nnx", name) for name in excluded)
    }


def has_state(params: PyTree) -> bool:
    return bool(_get_state_variables(params))


def compute_state_updates(
    call: Callable[[PyTree], Any], params: PyTree
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Run `call(params)`, which mutates `params`.

    Returns:
        By path, the statistics of each `BatchNorm`, and whether each other variable changed.
    """
    variables, statistics = _get_state_variables(params), set()
    for _, node in sys.modules["flax.nnx"].iter_graph(jax.tree.leaves(params, is_graph_node)):
        if is_instance(node, "flax.nnx", "BatchNorm"):
            node.momentum = 0.0
            statistics |= {id(node.mean), id(node.var)}
    before = {path: x.get_raw_value() for path, x in variables.items()}
    call(params)
    # NNX's transformations write back every variable, so only the values show an update.
    written = {k: x for k, x in variables.items() if x.get_raw_value() is not before[k]}
    return (
        {k: x.get_raw_value() for k, x in written.items() if id(x) in statistics},
        {
            k: ~jnp.array_equal(x.get_raw_value(), before[k], equal_nan=True)
            for k, x in written.items()
            if id(x) not in statistics
        },
    )


def set_batch_statistics(params: PyTree, statistics: dict[str, Array]) -> None:
    variables = _get_state_variables(params)
    for path, value in statistics.items():
        variables[path].set_value(value)
