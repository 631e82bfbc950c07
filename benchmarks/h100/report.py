"""The modeled cost of the workloads, of larger programs, and of the survey's features."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxinfo as ji
from benchmarks.cases import scale
from benchmarks.feature import apply_mode
from benchmarks.formatting import format_number, format_ratio, format_row
from benchmarks.h100.compilation import estimate_function_cost, estimate_lowered_cost, make_spec
from benchmarks.h100.roofline import Cost
from benchmarks.selection import select_names
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.layer import compute_layer_kl, compute_layer_kl_optax
from benchmarks.workloads.workload import BACKENDS, has_mosaic_kernel

_WORKLOAD_HEADER = """\
Times are in ms. A time after ≥ counts a loop of unknown length once. The ratios are the fastest JAX
peer's time over Mosaic's and over XLA's. The last four columns list Mosaic, XLA and that peer.

| Workload | Mosaic | XLA | JAX peer | Bytes alone | Instructions alone | Scratch, MiB | Kernels |
|---|--:|--:|---|---|---|---|---|"""
_MAX_MESSAGE_LENGTH = 80


def _describe_failure(error: Exception) -> str:
    return f"not compiled: {' '.join(str(error).split())[:_MAX_MESSAGE_LENGTH]}"


def _format_time(cost: Cost) -> str:
    bound = "≥ " if cost.sync_count or cost.unknown_loop_count else ""
    return bound + format_number(cost.seconds * 1e3, 3)


def _format_details(cost: Cost | str) -> tuple[str, ...]:
    if isinstance(cost, str):
        return ("–",) * 4
    times = (format_number(x * 1e3) for x in (cost.memory_seconds, cost.instruction_seconds))
    return *times, f"{cost.scratch_bytes / 2**20:.0f}", str(cost.kernel_count)


def _estimate_contender(name: str, contender: str) -> Cost | str:
    workload = WORKLOADS[name]
    specs = tuple(make_spec(*x.shape, dtype=x.dtype) for x in workload.get_input_specs())
    try:
        lowered = workload.lower_contender(contender, specs)
        if contender == "mosaic_gpu" and not has_mosaic_kernel(lowered):
            return "no kernel"
        return estimate_lowered_cost(lowered)
    except Exception as error:
        return _describe_failure(error)


def _format_workload(name: str, backends: Sequence[str]) -> str:
    ours = [_estimate_contender(name, x) if x in backends else "–" for x in BACKENDS]
    peers = {peer: _estimate_contender(name, peer) for peer in WORKLOADS[name].jax_peers}
    order = sorted(peers, key=lambda peer: getattr(peers[peer], "seconds", np.inf))
    fastest = peers[order[0]]

    def format_cost(cost: Cost | str) -> str:
        return cost if isinstance(cost, str) else _format_time(cost)

    def format_speedup(cost: Cost | str) -> str:
        if (
            isinstance(cost, str)
            or isinstance(fastest, str)
            or cost.sync_count + fastest.sync_count
        ):
            return "–"
        return format_ratio(fastest.seconds / cost.seconds)

    peer_cells = [f"{peer} {format_cost(peers[peer])}" for peer in order]
    peer_cells[0] += f" ({', '.join(map(format_speedup, ours))})"
    details = zip(*map(_format_details, (*ours, fastest)), strict=True)
    return format_row(
        name, *map(format_cost, ours), "; ".join(peer_cells), *map(", ".join, details)
    )


def _compute_mixture_density(weights, loc, cov, x):
    return ji.Mixture(weights, ji.MultivariateNormal(loc, cov)).log_prob(x).mean()


def _fit_default_mixture(x):
    return ji.fit(ji.Mixture.of(ji.MultivariateNormal, 64), x, restarts=1).loss


def _define_large_programs() -> dict[str, tuple]:
    """Return each program's function and arguments. They show how far the memory scales."""
    make_half = partial(make_spec, dtype=jnp.bfloat16)
    make_indices = partial(make_spec, dtype=jnp.int32)
    layer = make_half(32_768, 4096), make_half(4096, 128_256)
    top_32 = make_spec(32_768, 32), make_indices(32_768, 32)
    table = make_spec(10_000_000, 32)
    mixture = make_spec(64), make_spec(64, 32), make_spec(64, 32, 32)
    losses = {
        "optax": (compute_layer_kl_optax, layer),
        "blockwise-sum": (compute_layer_kl, layer),
        "per-token": (scale.compute_per_token_kl, layer),
        "cross-entropy-and-z-loss": (scale.compute_combined_loss, layer, make_indices(32_768)),
        "top-32-teacher": (scale.compute_top_k_kl, None, *top_32),
    }
    return {
        **{
            f"large-kl-32768x4096x128256-{name}": (jax.value_and_grad(loss), layer, *args)
            for name, (loss, *args) in losses.items()
        },
        "large-mixture-10M-d32-k64-grad": (
            jax.value_and_grad(_compute_mixture_density, (0, 1, 2)),
            *mixture,
            table,
        ),
        "large-mixture-10M-d32-k64-fit": (_fit_default_mixture, table),
        "large-sample-entropy-64x10000": (ji.estimate.sample_entropy, make_spec(64, 10_000)),
    }


def _format_resources(cost: Cost) -> tuple[str, ...]:
    return f"{cost.scratch_bytes / 2**20:,.0f}", f"{cost.kernel_count:,}", str(cost.sync_count)


def _print_workloads(parts: Sequence[str], backends: Sequence[str]) -> None:
    programs = _define_large_programs()
    names = select_names([*WORKLOADS, *programs], parts)
    if workload_names := [name for name in names if name in WORKLOADS]:
        print(_WORKLOAD_HEADER)
        for name in workload_names:
            print(_format_workload(name, backends), flush=True)
    if program_names := [name for name in names if name in programs]:
        print("\n| Program, under XLA | Modeled ms | Scratch, MiB | Kernels | Host syncs |")
        print("|---|--:|--:|--:|--:|")
        for name in program_names:
            cost = estimate_function_cost(*programs[name])
            print(format_row(name, _format_time(cost), *_format_resources(cost)), flush=True)


def _format_feature(feature, size: int) -> tuple[str, ...]:
    mode = "grad" if "grad" in feature.modes else "jit"
    arrays = map(np.asarray, feature.sample_inputs(size))
    args = [make_spec(*x.shape, dtype=jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
    cost = estimate_function_cost(apply_mode(feature.call, mode), *args)
    time = _format_time(cost)
    if feature.peer and feature.peer.is_jax and not cost.sync_count:
        try:
            peer = estimate_function_cost(apply_mode(feature.peer.call, mode), *args)
            time += f" ({format_ratio(peer.seconds / cost.seconds)})"
        except ModuleNotFoundError as error:
            time += f" ({error})"
    return f"`{mode}`", time, *_format_resources(cost)


def _print_features(parts: Sequence[str]) -> None:
    """Print the cost of the survey's large inputs."""
    from benchmarks.features import FEATURES  # imports every peer

    print("| Feature | Size | Mode | Modeled ms | Scratch, MiB | Kernels | Host syncs |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for name in select_names(FEATURES, parts):
        feature, size = FEATURES[name], FEATURES[name].sizes[1]
        if "jit" in feature.modes:
            try:
                cells = _format_feature(feature, size)
            # Some library calls do not compile without a card.
            except (jax.errors.JaxRuntimeError, ModuleNotFoundError, ValueError) as error:
                cells = (_describe_failure(error),)
            print(format_row(name, f"{size:,}", *cells), flush=True)


def print_report(parts: Sequence[str], backends: Sequence[str]) -> None:
    """Print the rows whose names contain any of `parts`: the survey's, after "features"."""
    jax.config.update("jax_platforms", "cpu")
    print(f"Compiled for an H100 by jax {jax.__version__}, and modeled. Nothing was measured.\n")
    if parts and parts[0] == "features":
        _print_features(parts[1:])
    else:
        _print_workloads(parts, backends)
