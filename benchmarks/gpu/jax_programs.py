"""The JAX programs of a workload: lowered in the calling thread, and compiled in a thread pool."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.measurement import Measurement, report_failure, sample_rows, time_launches
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import has_mosaic_kernel

# For the programs that are not timed.
NO_AUTOTUNING = {"xla_gpu_autotune_level": 0}
_BANDWIDTH_ELEMENT_COUNT = 1 << 29


def measure_bandwidth(divisor: int) -> float:
    """Return the bytes per second that an elementwise kernel reads and writes."""
    x = jax.jit(partial(jnp.arange, _BANDWIDTH_ELEMENT_COUNT // divisor, dtype=jnp.float32))()
    negate = jax.jit(jnp.negative)
    jax.block_until_ready(negate(x))
    return 2 * x.nbytes / time_launches(partial(negate, x), jax.block_until_ready)


def _sample_outputs(outputs: Any) -> list[jax.Array]:
    return [sample_rows(x) for x in jax.tree.leaves(outputs)]


def _get_output_specs(lowered: jax.stages.Lowered) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(lowered.out_info)]


class _PendingProgram:
    def __init__(self, lowered: jax.stages.Lowered, executor: Executor, options: Any = None):
        self._compile = partial(lowered.compile, options)
        self._future = executor.submit(self._compile_timed)
        self.compile_seconds = 0.0

    def _compile_timed(self) -> jax.stages.Compiled:
        start = time.perf_counter()
        compiled = self._compile()
        self.compile_seconds = time.perf_counter() - start
        return compiled

    def get_compiled(self) -> jax.stages.Compiled:
        """Retry after a failure, because concurrent autotuning can exhaust the device's memory."""
        return self._compile_timed() if self._future.exception() else self._future.result()


class WorkloadPrograms:
    """The input generator, the float64 reference and the JAX contenders of one workload."""

    def __init__(self, name: str, backends: Sequence[str], divisor: int, executor: Executor):
        self.name, self._workload, self._executor = name, WORKLOADS[name], executor
        lowered = self._workload.lower_inputs(divisor)
        self._specs = tuple(_get_output_specs(lowered))
        self._inputs = _PendingProgram(lowered, executor, NO_AUTOTUNING)
        with jax.enable_x64():
            reference = jax.jit(lambda *x: _sample_outputs(self._workload.compute_reference(*x)))
            self._reference = _PendingProgram(
                reference.lower(*self._specs), executor, NO_AUTOTUNING
            )
        self._output_specs: list[jax.ShapeDtypeStruct] = []
        contenders = *backends, *self._workload.jax_peers
        self._contenders = {contender: self._prepare(contender) for contender in contenders}

    @property
    def min_bytes(self) -> int:
        """The size of the inputs and outputs, which every implementation must move."""
        return sum(x.size * x.dtype.itemsize for x in (*self._specs, *self._output_specs))

    def _prepare(self, contender: str) -> Measurement | Callable[[Any], Measurement]:
        start = time.perf_counter()
        try:
            lowered = self._workload.lower_contender(contender, self._specs)
        except Exception as error:
            return report_failure(f"{self.name}, {contender}", error)
        lowering_seconds = time.perf_counter() - start
        if contender == "mosaic_gpu" and not has_mosaic_kernel(lowered):
            return Measurement(status="no kernel")
        self._output_specs = _get_output_specs(lowered)
        program = _PendingProgram(lowered, self._executor)
        lowered_sampler = jax.jit(_sample_outputs).lower(self._output_specs)
        sampler = _PendingProgram(lowered_sampler, self._executor, NO_AUTOTUNING)
        return partial(_measure_program, program, sampler, lowering_seconds)

    def measure(self) -> tuple[list[np.ndarray], dict[str, Measurement]]:
        """Return the samples of the float64 reference, and each contender's measurement."""
        args = self._inputs.get_compiled()()
        with jax.enable_x64():
            reference = jax.device_get(self._reference.get_compiled()(*args))
        measurements = {}
        for contender, prepared in self._contenders.items():
            try:
                measurements[contender] = prepared(args) if callable(prepared) else prepared
            except Exception as error:
                measurements[contender] = report_failure(f"{self.name}, {contender}", error)
        return reference, measurements


def _measure_program(
    program: _PendingProgram, sampler: _PendingProgram, lowering_seconds: float, args: Any
) -> Measurement:
    compiled = program.get_compiled()
    start = time.perf_counter()
    outputs = jax.block_until_ready(compiled(*args))
    first_call_seconds = lowering_seconds + program.compile_seconds + time.perf_counter() - start
    samples = jax.device_get(sampler.get_compiled()(jax.tree.leaves(outputs)))
    del outputs
    seconds = time_launches(partial(compiled, *args), jax.block_until_ready)
    scratch_bytes = compiled.memory_analysis().temp_size_in_bytes
    return Measurement(seconds, first_call_seconds, scratch_bytes, samples)
