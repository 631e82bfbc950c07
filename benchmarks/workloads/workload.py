"""The definition of a workload, which `gpu` measures and `h100` models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

import jaxinfo as ji

BACKENDS = "mosaic_gpu", "xla"
TORCH_COMPILE, LIGER = "torch.compile", "Liger"
_REFERENCE_BLOCK_COUNT = 16

type Function = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    """One computation, written with jaxinfo and with each peer.

    Attributes:
        make_inputs: maps a PRNG key and a divisor of the large dimensions to the arguments.
        function: the jaxinfo implementation.
        jax_peers: implementations by name. The first, run in float64, is the reference.
        torch_peers: implementations on tensors, under the names `TORCH_COMPILE` and `LIGER`.
        gradient_argnums: if not empty, each implementation returns a mean over the rows, and is
            differentiated with respect to these arguments.
        row_argnums: the arguments whose leading axis indexes independent rows.
        tolerance: the largest accepted relative error of an output, in the Euclidean norm.
        matmul_precision: the `jax.default_matmul_precision` of jaxinfo and of every JAX peer.
    """

    make_inputs: Callable[[jax.Array, int], tuple[jax.Array, ...]]
    function: Function
    jax_peers: dict[str, Function]
    torch_peers: dict[str, Function] = field(default_factory=dict)
    gradient_argnums: tuple[int, ...] = ()
    row_argnums: tuple[int, ...] = ()
    tolerance: float = 1e-4
    matmul_precision: str | None = "highest"

    def lower_inputs(self, divisor: int) -> jax.stages.Lowered:
        """Lower a program without arguments that generates the inputs on the device."""
        return jax.jit(lambda: self.make_inputs(jax.random.key(0), divisor)).lower()

    def get_input_specs(self, divisor: int = 1) -> tuple[jax.ShapeDtypeStruct, ...]:
        return jax.eval_shape(lambda: self.make_inputs(jax.random.key(0), divisor))

    def trace_contender(self, name: str, specs: tuple[Any, ...]) -> jax.stages.Traced:
        """Trace jaxinfo under the back end `name`, or the JAX peer `name`."""
        function = self.function if name in BACKENDS else self.jax_peers[name]
        with (
            ji.kernel_backend(name if name in BACKENDS else "xla"),
            jax.default_matmul_precision(self.matmul_precision),
        ):
            return jax.jit(self._differentiate(function)).trace(*specs)

    def lower_contender(self, name: str, specs: tuple[Any, ...]) -> jax.stages.Lowered:
        return self.trace_contender(name, specs).lower()

    def compute_reference(self, *args: jax.Array) -> Any:
        """Evaluate the first JAX peer in float64. The caller must enable 64-bit types."""
        wide = (_to_float64(x) if i in self.gradient_argnums else x for i, x in enumerate(args))
        return self._differentiate(self._evaluate_in_blocks)(*wide)

    def _differentiate(self, function: Function) -> Function:
        argnums = self.gradient_argnums
        return jax.value_and_grad(function, argnums) if argnums else function

    def _evaluate_in_blocks(self, *args: jax.Array) -> Any:
        """Bound the memory of the float64 intermediates by mapping over blocks of rows."""
        peer = next(iter(self.jax_peers.values()))

        def evaluate(block: dict[int, jax.Array]) -> Any:
            return peer(*(_to_float64(block.get(i, x)) for i, x in enumerate(args)))

        if not self.row_argnums:
            return evaluate({})
        count = _REFERENCE_BLOCK_COUNT if len(args[0]) % _REFERENCE_BLOCK_COUNT == 0 else 1
        blocks = {i: args[i].reshape(count, -1, *args[i].shape[1:]) for i in self.row_argnums}
        values = jax.lax.map(jax.checkpoint(evaluate), blocks)
        return values.mean() if self.gradient_argnums else jax.lax.collapse(values, 0, 2)


def _to_float64(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x


def has_mosaic_kernel(lowered: jax.stages.Lowered) -> bool:
    return "custom_call @mosaic_gpu" in lowered.as_text()


def upcast(x: jax.Array) -> jax.Array:
    """Cast half precision to float32, and leave wider types unchanged."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def average_rows(function: Function) -> Function:
    return lambda *args: function(*args).mean()
