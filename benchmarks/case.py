"""The definition of a benchmark case, and the preparation of its contenders."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

JAXINFO, FLOOR = "jaxinfo", "floor"


@dataclass
class PreparedCall:
    """A warmed-up call that blocks until its result is ready."""

    run: Callable[[], Any]
    first_call_seconds: float
    scratch_bytes: int | None = None


@dataclass
class Case:
    """`contenders` maps a library's name to a function from the inputs to a `PreparedCall`.

    A peer's outputs must match jaxinfo's within `tolerance` of each array's largest entry. With
    `is_loss`, jaxinfo's output may also be lower than the peer's.
    """

    title: str
    inputs: Callable[[], tuple[Any, ...]]
    contenders: dict[str, Callable[..., PreparedCall]]
    tolerance: float = 1e-3
    is_loss: bool = False
    rounds: int = 9


def prepare_eager(function: Callable[..., Any], *args: Any) -> PreparedCall:
    def run() -> Any:
        return jax.block_until_ready(function(*args))

    start_time = time.perf_counter()
    run()
    return PreparedCall(run, time.perf_counter() - start_time)


def prepare_jitted(function: Callable[..., Any], *args: Any) -> PreparedCall:
    args = jax.block_until_ready(jax.device_put(args))
    start_time = time.perf_counter()
    # Peers use the same matmul precision as jaxinfo.
    with jax.default_matmul_precision("highest"):
        program = jax.jit(function).lower(*args).compile()
    run = prepare_eager(program, *args).run
    return PreparedCall(
        run, time.perf_counter() - start_time, program.memory_analysis().temp_size_in_bytes
    )


def prepare_torch(
    function: Callable[..., Any], *args: np.ndarray, grads: tuple[int, ...] = (), compiled: bool
) -> PreparedCall:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    tensors = [torch.tensor(x, device=device, requires_grad=i in grads) for i, x in enumerate(args)]
    forward = torch.compile(function, dynamic=False) if compiled else function

    def call() -> Any:
        value = forward(*tensors)
        gradients = torch.autograd.grad(value, [tensors[i] for i in grads]) if grads else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return value.detach(), gradients

    return prepare_eager(call)


def prepare_matmul_floor(multiplications: int) -> PreparedCall:
    """Prepare a square matmul with that many multiplications, as a lower bound on the time."""
    size = round(multiplications ** (1 / 3))
    matrix = np.ones((size, size), np.float32)
    return prepare_jitted(jnp.matmul, matrix, matrix)
