"""The work of each kernel, from the PTX and launch dimensions that the compilers dump."""

import math
import re
import subprocess
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.h100.sass import Dimensions, ThreadCounts, count_thread_instructions

_TOOL_DIRECTORY = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
_WARPGROUP_SIZE = 128


@dataclass(frozen=True)
class Kernel:
    ptx: str
    grid: Dimensions
    block: Dimensions


@cache
def _disassemble(ptx: str) -> str:
    with TemporaryDirectory() as directory:
        source, binary = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run(
            [_TOOL_DIRECTORY / "ptxas", "-arch=sm_90a", source, "-o", binary], check=True
        )
        return subprocess.check_output([_TOOL_DIRECTORY / "nvdisasm", "-c", binary], text=True)


@cache
def count_kernel_instructions(kernel: Kernel) -> ThreadCounts:
    """Sum over all threads. The first thread of each warpgroup of one block stands for the rest."""
    listing, total, block_size = _disassemble(kernel.ptx), ThreadCounts(), math.prod(kernel.block)
    for first in range(0, block_size, _WARPGROUP_SIZE):
        counts = count_thread_instructions(listing, first, kernel.grid, kernel.block)
        thread_count = min(_WARPGROUP_SIZE, block_size - first) * math.prod(kernel.grid)
        total.instructions += thread_count * counts.instructions
        total.special_functions += thread_count * counts.special_functions
        total.half_flops += thread_count * counts.half_flops
        total.tf32_flops += thread_count * counts.tf32_flops
        total.has_unknown_trip_count |= counts.has_unknown_trip_count
    return total


def _make_kernel(ptx: str, dimensions: list[str]) -> Kernel:
    sizes = tuple(map(int, dimensions))
    return Kernel(ptx, sizes[:3], sizes[3:])


def read_xla_kernels(directory: Path) -> dict[str, Kernel]:
    """Return the kernels in XLA's dump, by the name of the HLO instruction that launches each."""
    texts = (path.read_text() for path in directory.glob("*.ptx"))
    ptx_by_entry = {
        match[1]: text for text in texts if (match := re.search(r"\.entry (\w+)", text))
    }
    metadata = next(directory.glob("*.thunk_metadata.txt")).read_text()
    annotations = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', metadata)
    names = {int(thunk_id): name for name, thunk_id in annotations}
    sequence = next(directory.glob("*.thunk_sequence.txt")).read_text()
    launches = re.findall(r"(\d+): k\w+ .* (\w+) grid: (\[.*\] threads: \[.*?\])", sequence)
    return {
        names[int(thunk_id)]: _make_kernel(ptx_by_entry[entry], re.findall(r"\d+", dimensions))
        for thunk_id, entry, dimensions in launches
    }


def read_mosaic_kernel(directory: Path, backend_config: str) -> Kernel:
    """Return the kernel in Mosaic GPU's dump whose file name occurs in `backend_config`."""
    path = next(x for x in directory.glob("*.ptx") if rf"\00{x.stem}\00" in backend_config)
    with path.with_suffix(".mlir-passes.log").open() as log:
        constants = {}
        for line in log:
            constants |= dict(re.findall(r"(%\w+) = arith\.constant (\d+) : index", line))
            if launch := re.search(r"gpu\.launch .* blocks\(.* threads\(.*? in \(.*?\)", line):
                names = re.findall(r"= (%\w+)", launch[0])
                if all(name in constants for name in names):
                    return _make_kernel(path.read_text(), [constants[name] for name in names])
    raise ValueError(f"The kernel {path.stem} has no constant launch dimensions.")
