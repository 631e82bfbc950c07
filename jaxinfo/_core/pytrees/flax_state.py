"""Flax's serialization and NNX graphs, used without importing Flax."""

import sys
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from jaxinfo._core.arrays import to_device

# Classes whose `parameters` are their state, and that are not yet registered with Flax.
pending_classes: list[type] = []


def register_pending_classes() -> None:
    """Register `pending_classes` if the program has imported Flax, and otherwise do nothing."""
    flax = sys.modules.get("flax.serialization")
    if flax is None or not hasattr(flax, "register_serialization_state"):
        return

    def get_state(node: Any) -> dict[str, Any]:
        return flax.to_state_dict(node.parameters)

    def restore_state(target: Any, state: dict[str, Any]) -> Any:
        if set(state) != set(target.parameters):
            raise ValueError(
                f"`state` has the keys {list(state)}, but this {type(target).__name__} has "
                f"the leaves {list(target.parameters)}."
            )
        leaves = flax.from_state_dict(target.parameters, state)
        return target._replace(**jax.tree.map(to_device, leaves))

    while pending_classes:
        if not flax.is_serializable(node_class := pending_classes.pop()):
            flax.register_serialization_state(node_class, get_state, restore_state)


def is_instance(node: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, which this does not import."""
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def is_variable(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


def is_graph_node(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Module") or is_variable(node)


class ModuleGraph(NamedTuple):
    """The inverse of `split_modules`."""

    graphdef: Any
    structure: Any  # of the parameters, with each module or variable as one leaf
    node_indices: tuple[int, ...]  # of those leaves

    def merge(self, tree: PyTree) -> PyTree:
        nnx, leaves = sys.modules["flax.nnx"], self.structure.flatten_up_to(tree)
        states = {i: leaves[i] for i in self.node_indices if leaves[i] is not None}
        nodes = nnx.merge(self.graphdef, nnx.State(states))
        return self.structure.unflatten(nodes.get(i, x) for i, x in enumerate(leaves))


def split_modules(params: PyTree) -> tuple[PyTree, ModuleGraph | None]:
    """Replace each module by its `nnx.State`, in which a shared variable occurs only once."""
    leaves, structure = jax.tree.flatten(params, is_leaf=is_graph_node)
    nodes = {i: x for i, x in enumerate(leaves) if is_graph_node(x)}
    if not nodes:
        return params, None
    # One split for all modules preserves the variables that they share with one another.
    graphdef, states = sys.modules["flax.nnx"].split(nodes)
    new_leaves = [states.get(i) if i in nodes else x for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, new_leaves), ModuleGraph(graphdef, structure, tuple(nodes))
