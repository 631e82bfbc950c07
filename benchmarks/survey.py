"""Times each public feature in each calling mode, and lists the largest slowdowns against peers."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.case import PreparedCall, prepare_eager, prepare_jitted
from benchmarks.feature import ALL_MODES, Feature, apply_mode
from benchmarks.features import FEATURES
from benchmarks.formatting import format_number, format_ratio, format_row
from benchmarks.harness import measure_call_seconds, outputs_match, sample_outputs
from benchmarks.selection import select_names
from benchmarks.survey_file import replace_feature_rows

BATCH_SIZES = 8, 2  # of the small input and of the large one
# Each traced mode of these takes up to a minute to compile, so it is timed on one of the two sizes.
_SLOW_TO_COMPILE = "fits/", "estimates/", "alignment/"
_SKIPPED_MODES_IF_SLOW = ("jit", "grad"), ("vmap",)
_ROUND_COUNT, _MAX_REPEATED_SECONDS = 3, 0.3
_SHORT_CALL_SECONDS = (
    0.002  # shorter calls mostly measure argument handling, so they are listed separately
)
_MAX_LISTED_SLOWDOWNS = 40
_HEADER = """\
| Feature | Peer | Size | First | Eager | `jit` | `vmap` | `grad` |
|---|---|--:|--:|--:|--:|--:|--:|"""


@dataclass
class Timing:
    first_call_seconds: float
    seconds: float
    outputs: list[np.ndarray]


@dataclass
class Cell:
    name: str
    size: int
    mode: str
    timing: Timing | None = None
    peer_timing: Timing | None = None
    error: str = ""
    is_peer_missing: bool = False

    @property
    def speedup(self) -> float:
        return self.peer_timing.seconds / self.timing.seconds

    def __str__(self) -> str:
        if self.error:
            return f"**{self.error}**"
        ratio = f" ({format_ratio(self.speedup)})" if self.peer_timing else ""
        return format_number(self.timing.seconds * 1e3) + ratio

    def to_csv_row(self) -> dict[str, object]:
        peer = FEATURES[self.name].peer
        return {
            "feature": self.name,
            "size": self.size or None,
            "mode": self.mode,
            "seconds": self.timing and f"{self.timing.seconds:.4g}",
            "first_call_seconds": self.timing and f"{self.timing.first_call_seconds:.4g}",
            "peer": peer and peer.name,
            "peer_seconds": self.peer_timing and f"{self.peer_timing.seconds:.4g}",
            "error": self.error,
        }


def _time_call(prepared: PreparedCall, postprocess: Callable[[Any], Any]) -> Timing:
    start_time = time.perf_counter()
    result = prepared.run()
    seconds = [time.perf_counter() - start_time]
    if seconds[0] < _MAX_REPEATED_SECONDS:
        seconds = [measure_call_seconds(prepared.run) for _ in range(_ROUND_COUNT)]
    return Timing(
        prepared.first_call_seconds, statistics.median(seconds), sample_outputs(postprocess(result))
    )


def _make_arguments(feature: Feature, size: int, mode: str, batch_size: int) -> tuple[Any, ...]:
    if mode == "vmap":
        samples = (feature.sample_inputs(size, index) for index in range(batch_size))
        return tuple(map(np.stack, zip(*samples, strict=True)))
    return (
        feature.sample_inputs(size)
        if mode == "eager"
        else tuple(map(np.asarray, feature.sample_inputs(size)))
    )


def _measure_cell(cell: Cell, batch_size: int, host_peer_timing: Timing | None) -> None:
    """Time `cell`. `host_peer_timing` is that of one call of a peer that does not use JAX."""
    feature, mode = FEATURES[cell.name], cell.mode
    args = _make_arguments(feature, cell.size, mode, batch_size)

    def postprocess(result: Any) -> Any:
        is_first_only = mode == "vmap" and host_peer_timing
        return feature.postprocess(
            jax.tree.map(lambda x: x[0], result) if is_first_only else result
        )

    def time_function(call: Callable[..., Any]) -> Timing:
        prepared = (
            prepare_eager(call, *args)
            if mode == "eager"
            else prepare_jitted(apply_mode(call, mode), *args)
        )
        return _time_call(prepared, postprocess)

    cell.timing = time_function(feature.call)
    if host_peer_timing and mode != "grad":
        cell.peer_timing = replace(
            host_peer_timing,
            seconds=host_peer_timing.seconds * (batch_size if mode == "vmap" else 1),
        )
    elif feature.peer and feature.peer.is_jax:
        try:
            cell.peer_timing = time_function(jax.jit(feature.peer.call))
        except ModuleNotFoundError:
            cell.is_peer_missing = True
    if any(np.isnan(x).any() for x in cell.timing.outputs):
        cell.error = "returned NaN"
    elif cell.peer_timing and feature.tolerance is not None:
        outputs = cell.timing.outputs, cell.peer_timing.outputs
        if not outputs_match(*outputs, feature.tolerance, feature.is_loss):
            cell.error = "outputs differ"


def _measure_feature(name: str) -> list[Cell]:
    """Time the feature `name`. This must run in a fresh process, for valid first-call times."""
    jax.numpy.zeros(1).block_until_ready()
    feature, result = FEATURES[name], []
    titles = name.split("/", 1)[1], feature.peer.name if feature.peer else ""
    skipped_modes = _SKIPPED_MODES_IF_SLOW if name.startswith(_SLOW_TO_COMPILE) else ((), ())
    for size, batch_size, skipped in zip(feature.sizes, BATCH_SIZES, skipped_modes, strict=True):
        cells = {mode: Cell(name, size, mode) for mode in feature.modes if mode not in skipped}
        host_peer_timing = None
        if feature.peer and not feature.peer.is_jax:
            try:
                host_peer_timing = _time_call(
                    prepare_eager(feature.peer.call, *feature.sample_inputs(size)),
                    feature.postprocess,
                )
            except ModuleNotFoundError:
                cells = {mode: replace(cell, is_peer_missing=True) for mode, cell in cells.items()}
        for cell in cells.values():
            try:
                _measure_cell(cell, batch_size, host_peer_timing)
            except Exception as error:
                cell.error = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        first_call = (
            f"{cells['eager'].timing.first_call_seconds:.1f} s" if cells["eager"].timing else ""
        )
        modes = (cells.get(mode, "") for mode in ALL_MODES)
        if titles[1] and any(cell.is_peer_missing for cell in cells.values()):
            titles = titles[0], f"{titles[1]} (not installed)"
        print(format_row(*titles, f"{size:,}", first_call, *modes), flush=True)
        titles = "", ""
        result += cells.values()
    return result


def _print_list(title: str, cells: Sequence[Cell]) -> None:
    if cells:
        lines = (f"- {cell.name}, {cell.size:,}, {cell.mode}: {cell}" for cell in cells)
        print(f"\n### {title}\n", *lines, sep="\n")


def print_report(names: Sequence[str], timeout: float, output_path: Path) -> None:
    """Time the features that match `names`, and save each to `output_path` when it ends."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    if jax.config.jax_compilation_cache_dir:
        print("The persistent cache is on, so first calls may not compile.\n")
    print("Warm times in milliseconds, and in brackets the peer's time over ours.")
    cells, start_time, last_area = [], time.perf_counter(), None
    for name in select_names(FEATURES, names):
        if (area := name.split("/")[0]) != last_area:
            print(f"\n### {area.capitalize()}\n", _HEADER, sep="\n", flush=True)
        last_area = area
        with context.Pool(1) as pool:
            try:
                feature_cells = pool.apply_async(_measure_feature, (name,)).get(timeout)
            except multiprocessing.TimeoutError:
                feature_cells = [Cell(name, 0, "", error=f"timed out after {timeout:.0f} s")]
        replace_feature_rows(output_path, [cell.to_csv_row() for cell in feature_cells])
        cells += feature_cells
    compared_cells = [cell for cell in cells if cell.peer_timing and not cell.error]
    slower_cells = sorted(
        (x for x in compared_cells if x.speedup < 1), key=lambda cell: cell.speedup
    )
    _print_list("Failures", [cell for cell in cells if cell.error])
    for is_short, relation in (True, "under"), (False, "over"):
        slowdowns = [
            cell for cell in slower_cells if (cell.timing.seconds < _SHORT_CALL_SECONDS) == is_short
        ]
        title = f"The largest slowdowns in calls of {relation} {_SHORT_CALL_SECONDS * 1e3:g} ms"
        _print_list(title, slowdowns[:_MAX_LISTED_SLOWDOWNS])
    if missing_peer_names := dict.fromkeys(cell.name for cell in cells if cell.is_peer_missing):
        print(
            f"\nTimed without their peer, which is not installed: {', '.join(missing_peer_names)}."
        )
    seconds = time.perf_counter() - start_time
    loss_count, compared_count = len(slower_cells), len(compared_cells)
    print(f"\n{len(cells)} timings in {seconds:.0f} s. We lose {loss_count} of {compared_count}.")
    print(f"The rows are in {output_path}.")
