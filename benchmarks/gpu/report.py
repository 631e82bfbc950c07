"""The schedule of a run, in which only one program uses the device while it is timed.

The PyTorch workers compile and measure while this process lowers the JAX programs, which needs no
device. XLA's autotuner does, so compilation starts once the workers have exited. Timing starts
once every program is compiled.
"""

import os
import platform
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import jax
import jax.numpy as jnp

from benchmarks.formatting import format_row
from benchmarks.gpu.jax_programs import WorkloadPrograms, measure_bandwidth
from benchmarks.gpu.measurement import report_failure
from benchmarks.gpu.table import HEADER, WorkloadRow
from benchmarks.gpu.torch_peers import measure_torch_peers
from benchmarks.selection import select_names
from benchmarks.workloads import WORKLOADS

_PACKAGES = "jax", "optax", "numpyro", "torch", "triton", "liger_kernel"
_MAX_COMPILATION_THREADS = 8
_RESERVED_MEMORY_FRACTION = 0.8


def _describe_environment() -> str:
    versions = [
        f"{package} {result.version}"
        for package in _PACKAGES
        if (result := next(iter(metadata.distributions(name=package)), None))
    ]
    device = jax.devices()[0].device_kind
    return f"{device}; Python {platform.python_version()}, {', '.join(versions)}."


def _reserve_memory() -> None:
    """Grow JAX's pool by one large region. Grown array by array, the pool would fragment."""
    if limit := (jax.devices()[0].memory_stats() or {}).get("bytes_limit"):
        try:
            jnp.zeros((int(_RESERVED_MEMORY_FRACTION * limit) >> 22, 1 << 20)).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            report_failure("Reserving memory", error)


def print_report(
    parts: Sequence[str], backends: Sequence[str], divisor: int, torch_timeout: float | None
) -> bool:
    """Print the table, and return whether every back end ran within the tolerance.

    Args:
        parts: parts of the names of the workloads to run. If empty, all of them run.
        backends: the back ends to run jaxinfo under.
        divisor: divides the large dimensions of every workload.
        torch_timeout: the seconds allowed for all PyTorch peers, or None to omit them.
    """
    names, start = select_names(WORKLOADS, parts), time.perf_counter()
    print(_describe_environment(), flush=True)
    if divisor > 1:
        print(f"The large dimensions are divided by {divisor}.")

    def log_progress(event: str) -> None:
        print(f"{event} after {time.perf_counter() - start:.0f} s.", file=sys.stderr, flush=True)

    def run_torch_phase() -> dict:
        results = measure_torch_peers(names if torch_timeout else [], divisor, torch_timeout or 0)
        _reserve_memory()
        log_progress("XLA's compilation started")
        return results

    with ThreadPoolExecutor(1) as torch_thread:
        torch_results = torch_thread.submit(run_torch_phase)
        thread_count = min(os.cpu_count(), _MAX_COMPILATION_THREADS)
        with ThreadPoolExecutor(thread_count, initializer=torch_results.exception) as executor:
            programs = [WorkloadPrograms(name, backends, divisor, executor) for name in names]
            log_progress("Lowered")
    log_progress("Compiled")

    bandwidth = measure_bandwidth(divisor)
    print(f"Measured memory bandwidth: {bandwidth / 1e9:,.0f} GB/s.", HEADER, sep="\n", flush=True)
    failed_names = []
    for program in programs:
        try:
            reference, measurements = program.measure()
        except Exception as error:
            report_failure(f"{program.name}, inputs or reference", error)
            print(format_row(program.name, "failed"), flush=True)
            failed_names.append(program.name)
            continue
        measurements |= torch_results.result().get(program.name, {})
        row = WorkloadRow(program.name, reference, measurements)
        print(row.format(program.min_bytes / bandwidth), flush=True)
        if row.has_failed:
            failed_names.append(program.name)
    seconds = time.perf_counter() - start
    print(
        f"\n{len(names)} workloads in {seconds:.0f} s. Failed: {', '.join(failed_names) or 'none'}."
    )
    return not failed_names
