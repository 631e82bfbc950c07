"""Letting `jax.export` serialize functions that take or return our pytrees."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_definition_counts: Counter[str] = Counter()


def register_for_export(
    node_class: type, get_fields: Callable[[Any], Any], from_fields: Callable[[Any], Any]
) -> None:
    """`get_fields` converts the auxiliary data to builtin types, and `from_fields` inverts it."""
    is_builtin = node_class.__module__.partition(".")[0] == "jaxinfo"
    name = f"{'jaxinfo' if is_builtin else node_class.__module__}.{node_class.__qualname__}"
    _definition_counts[name] += 1  # a notebook may define a class again
    suffix = f"#{_definition_counts[name]}" if _definition_counts[name] > 1 else ""
    jax.export.register_pytree_node_serialization(
        node_class,
        serialized_name=name + suffix,
        serialize_auxdata=lambda data: json.dumps(_encode(get_fields(data), name)).encode(),
        deserialize_auxdata=lambda data: from_fields(_decode(json.loads(data))),
    )


def _encode(value: Any, class_name: str) -> Any:
    """Encode `value` for JSON, as lists that start with a type tag."""
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) in (tuple, list):
        return [type(value).__name__, *(_encode(x, class_name) for x in value)]
    if type(value) is dict:
        return ["dict", *(_encode(x, class_name) for x in value.items())]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return ["treedef", _encode(value.unflatten([0] * value.num_leaves), class_name)]
    raise TypeError(
        f"jax.export cannot serialize {class_name}, which contains a {type(value).__name__}. "
        "Build it inside the exported function, and return arrays."
    )


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, *items = value[0], *map(_decode, value[1:])
    if tag in ("dtype", "treedef"):
        return jnp.dtype(items[0]) if tag == "dtype" else jax.tree.structure(items[0])
    return {"tuple": tuple, "list": list, "dict": dict}[tag](items)
