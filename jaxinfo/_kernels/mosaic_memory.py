"""Moving arrays between registers and global memory in a Mosaic GPU kernel."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

type Ref = Any


def load_array(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store_array(ref: Ref, value: Array) -> None:
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:  # jax 0.11
        ref[...] = value
