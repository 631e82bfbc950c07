"""Which back end runs a kernel, and how much work each kind of device is given at once.

A CPU needs blocks that fit its cache. An accelerator needs few, large kernels and no loop whose
length depends on the data, since each loop test synchronizes with the host; there, blocks only
bound memory. No other file sets a block size.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxinfo._core.checks import check_choice

# "auto" uses Mosaic GPU on these compute capabilities. List a generation only once the tests have
# passed on such a GPU, and `python -m benchmarks gpu` has shown Mosaic GPU to be faster there.
VERIFIED_GPU_GENERATIONS: dict[str, str] = {}
_BFLOAT16_GPU_GENERATIONS = ("8.", "9.", "10.", "11.", "12.")  # Ampere and later
# The tests set this to "cpu", where Mosaic GPU kernels run in the Pallas interpreter.
CUDA_PLATFORM = "cuda"

_selected_backend = jax.make_user_context("auto")


class Platform(NamedTuple):
    is_accelerator: bool
    block_elements: int  # the size of one block's largest intermediate
    min_layer_rows: int  # with fewer, a layer's product is bound by loading its kernel


# Smaller blocks are not shared between threads; larger ones fall out of the cache.
CPU = Platform(False, block_elements=1 << 18, min_layer_rows=256)
ACCELERATOR = Platform(True, block_elements=1 << 24, min_layer_rows=2048)

# The classes in one row of a Mosaic GPU tile. A larger tile spills registers.
MOSAIC_TILE_SIZES = (256, 512, 1024)
MOSAIC_MIN_ELEMENTS = 1 << 20  # below this, launching kernels takes most of the time
# Under XLA: the classes of a tile, then the summaries of a merge. XLA splits a larger kernel.
UNROLLED_TILE_SIZES = (16, 8)
UNROLLED_MIN_ELEMENTS = 1 << 26  # below this, the longer compilation outweighs the gain

# The Gaussian kernels for large inputs on an accelerator.
GAUSSIAN_MIN_FUSED_ROWS = 1 << 14
GAUSSIAN_MAX_UNROLLED_DIM = 8
GAUSSIAN_MAX_UNROLLED_DISTANCE_DIM = 16  # distances alone; more columns take too long to compile
GAUSSIAN_UNROLLED_TERMS = 16  # of a diagonal distance
GAUSSIAN_MIN_TRANSPOSED_COMPONENTS = 5  # diagonal ones; fewer do not repay a copy of the rows
GAUSSIAN_MAX_MOSAIC_DIM = 128  # a larger whitener does not fit in shared memory
GAUSSIAN_TABLE_BLOCKS = 16  # a (components, rows) table may be this many times `block_elements`
GAUSSIAN_DENSE_BLOCK_ELEMENTS = 1 << 27  # of the whitened rows that are stored at once
GAUSSIAN_THREAD_BLOCKS = 4096  # about this many share one Mosaic GPU kernel
GAUSSIAN_MAX_CHUNK_TILES = 256  # bounds the length of a running sum
GAUSSIAN_MOMENT_ROWS = 64


class GaussianTile(NamedTuple):
    row_count: int
    max_width: int  # of a block of columns
    group_size: int  # the components that one thread block applies to each tile


# By the largest number of columns that each serves.
GAUSSIAN_TILES = {
    16: GaussianTile(128, 16, 16),
    32: GaussianTile(128, 32, 8),
    64: GaussianTile(64, 32, 2),
    128: GaussianTile(64, 32, 1),
}
GAUSSIAN_DIAGONAL_TILE = GaussianTile(64, 32, 64)

MAX_UNROLLED_LOSS_ENTRIES = 128  # a product with a smaller table is faster as one elementwise sum
SOLVER_LIVE_COPIES = 2  # of a solver's arguments in one step, which a block of a `vmap` must hold


def kernel_backend(name: Literal["auto", "xla", "mosaic_gpu"]) -> AbstractContextManager[None]:
    """Select the back end of the categorical and Gaussian kernels, inside a `with` block.

    The selection is part of the cache key of `jax.jit`. Whatever a Mosaic GPU kernel does not take
    (another platform, float64, a small input) runs under XLA, with the same result.

    Args:
        name: "xla" runs on every platform. "mosaic_gpu" uses Mosaic GPU on any NVIDIA GPU.
            "auto", the default, uses it only on the GPU generations where it has been verified.

    Returns:
        A context manager.

    Raises:
        ValueError: If `name` is none of these.

    >>> with ji.kernel_backend("xla"):
    ...     print(f"{ji.entropy(ji.Categorical(logits=[0, 0])):.4f}")
    0.6931
    """
    check_choice(name, "name", ["auto", "xla", "mosaic_gpu"])
    return _selected_backend(name)


def get_compute_capability() -> str | None:
    """Return that of the default device, such as "9.0", or None if it is not an NVIDIA GPU."""
    return getattr(jax.local_devices()[0], "compute_capability", None)


def get_fastest_exact_precision(dtype: np.dtype) -> lax.PrecisionLike:
    """Return the fastest precision of an accelerator's matrix product that is exact to `dtype`."""
    capability = get_compute_capability()
    has_bfloat16_cores = capability is None or capability.startswith(_BFLOAT16_GPU_GENERATIONS)
    return "BF16_BF16_F32_X6" if dtype == np.float32 and has_bfloat16_cores else "highest"


def is_mosaic_selected() -> bool:
    if _selected_backend.value == "auto":
        return get_compute_capability() in VERIFIED_GPU_GENERATIONS
    return _selected_backend.value == "mosaic_gpu"


def run_on_backend[Result](
    xla: Callable[..., Result], mosaic_gpu: Callable[..., Result], *args: PyTree
) -> Result:
    """`mosaic_gpu(*args)` if it is selected and compiled for CUDA, and otherwise `xla(*args)`."""
    if not is_mosaic_selected():
        return xla(*args)
    return lax.platform_dependent(*args, default=xla, **{CUDA_PLATFORM: mosaic_gpu})


def get_default_platform() -> Platform:
    """Return the platform on which an eager call on host arrays would run."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def dispatch_by_platform[Choice, Result](
    choose: Callable[[Platform], Choice], run: Callable[..., Result], *args: PyTree
) -> Result:
    """`run(choose(platform), *args)`, for whichever platform the program is compiled for."""
    on_cpu, elsewhere = choose(CPU), choose(ACCELERATOR)
    if on_cpu == elsewhere:
        return run(on_cpu, *args)
    return lax.platform_dependent(*args, cpu=partial(run, on_cpu), default=partial(run, elsewhere))
