"""Compilation for an H100 with no card present."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
from jax.experimental import topologies
from jax.typing import DTypeLike

from benchmarks.h100.machine_code import Kernel, read_mosaic_kernel, read_xla_kernels
from benchmarks.h100.roofline import Cost, estimate_cost

# The H100 SXM's data sheet, in the fields of XLA's target configuration.
_DEVICE_INFO = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 85 * 10**9,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
# Each of these would otherwise ask a card.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}


@cache
def _get_sharding() -> jax.sharding.Sharding:
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE_INFO.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 22 } "
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {fields} }}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


@cache
def _enable_mosaic_dump() -> TemporaryDirectory:
    """Use one directory for the process, since a cached kernel is not dumped again."""
    directory = TemporaryDirectory()
    os.environ |= {"MOSAIC_GPU_DUMP_TO": directory.name, "MOSAIC_GPU_DUMP_PTX": "1"}
    return directory


def make_spec(*shape: int, dtype: DTypeLike = "float32") -> jax.ShapeDtypeStruct:
    """Return an argument that makes `jax.jit` lower for the H100."""
    _enable_mosaic_dump()  # Mosaic GPU names its dump files while it lowers
    return jax.ShapeDtypeStruct(shape, dtype, sharding=_get_sharding())


def estimate_lowered_cost(lowered: jax.stages.Lowered) -> Cost:
    with TemporaryDirectory() as directory:
        program = lowered.compile(
            _OPTIONS | {"xla_dump_to": directory, "xla_dump_emitter_re": "ptx"}
        )
        xla_kernels = read_xla_kernels(Path(directory))

    def find_kernel(name: str, attributes: str) -> Kernel | None:
        if 'custom_call_target="mosaic_gpu' in attributes:
            return read_mosaic_kernel(Path(_enable_mosaic_dump().name), attributes)
        return xla_kernels.get(name)

    cost = estimate_cost(program.as_text(), find_kernel)
    return replace(cost, scratch_bytes=program.memory_analysis().temp_size_in_bytes)


def estimate_function_cost(function: Callable[..., Any], *specs: Any) -> Cost:
    return estimate_lowered_cost(jax.jit(function).lower(*specs))
