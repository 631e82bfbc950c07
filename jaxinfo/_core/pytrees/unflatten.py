"""Conversion of flat vectors to a pytree of arrays, given its structure and leaf shapes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.arrays import Shape


def unflatten(
    vectors: Float[Array, "*batch size"], structure: Any, shapes: tuple[Shape, ...]
) -> PyTree:
    parts = jnp.split(vectors, np.cumsum([math.prod(shape) for shape in shapes])[:-1], -1)
    leaves = (x.reshape(x.shape[:-1] + shape) for x, shape in zip(parts, shapes, strict=True))
    return jax.tree.unflatten(structure, leaves)
