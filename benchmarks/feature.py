"""The definition of a feature in the survey."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

# The modes in which a feature can be called.
ALL_MODES = "eager", "jit", "vmap", "grad"
NO_GRAD_MODES = "eager", "jit", "vmap"
EAGER_ONLY = ("eager",)


@dataclass(frozen=True)
class Peer:
    """What a user would call instead. A peer written in JAX is always compiled."""

    name: str
    call: Callable[..., Any]
    is_jax: bool = False


@dataclass(frozen=True)
class Feature:
    """`inputs(rng, size)` returns the arguments of both calls. Gradients are in the first one.

    After `postprocess`, the two results must match within `tolerance` of the largest entry. A
    tolerance of None is for a peer with a different method. With `is_loss`, jaxinfo's result may
    also be lower.
    """

    inputs: Callable[..., tuple[Any, ...]]
    sizes: tuple[int, int]
    call: Callable[..., Any]
    peer: Peer | None
    modes: tuple[str, ...] = ALL_MODES
    tolerance: float | None = 1e-3
    is_loss: bool = False
    postprocess: Callable[[Any], Any] = lambda result: result

    def sample_inputs(self, size: int, index: int = 0) -> tuple[Any, ...]:
        return self.inputs(np.random.default_rng([2027, index]), size)


def make_jax_peer(name: str, call: Callable[..., Any]) -> Peer:
    return Peer(name, call, is_jax=True)


def apply_mode(call: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """Return `call` under the transformation that `mode` names, without `jit`."""
    if mode == "grad":
        return jax.value_and_grad(lambda *args: jax.tree.leaves(call(*args))[0].sum())
    return jax.vmap(call) if mode == "vmap" else call
