"""The PyTorch peers. Worker processes compile concurrently, and then measure one at a time."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import jax

from benchmarks.gpu.jax_programs import NO_AUTOTUNING
from benchmarks.gpu.measurement import Measurement, report_failure, sample_rows, time_launches
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import TORCH_COMPILE

_MAX_WORKER_COUNT = 6
_COMPILATION_TIMEOUT_FRACTION = 0.6
_compile_seconds: dict[str, float] = {}  # in a worker, by workload


def _configure_worker() -> None:
    # JAX only generates the inputs here, and this allocator returns their memory to the device.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


@cache
def _compile_inputs(name: str, divisor: int) -> jax.stages.Compiled:
    return WORKLOADS[name].lower_inputs(divisor).compile(NO_AUTOTUNING)


@cache
def _get_forward(name: str, peer: str) -> Callable[..., Any]:
    import torch
    import torch._dynamo.config as dynamo_config

    # Workloads share code objects, and past this limit Dynamo would run them eagerly.
    dynamo_config.recompile_limit = len(WORKLOADS)
    function = WORKLOADS[name].torch_peers[peer]
    return torch.compile(function, dynamic=False) if peer == TORCH_COMPILE else function


def _make_launch(name: str, peer: str, divisor: int) -> Callable[[], list[Any]]:
    import torch

    forward, argnums = _get_forward(name, peer), WORKLOADS[name].gradient_argnums
    arrays = jax.block_until_ready(_compile_inputs(name, divisor)())
    tensors = [torch.from_dlpack(x).requires_grad_(i in argnums) for i, x in enumerate(arrays)]

    def launch() -> list[Any]:
        value = forward(*tensors)
        gradients = torch.autograd.grad(value, [tensors[i] for i in argnums]) if argnums else ()
        return [value.detach(), *gradients]

    return launch


def _synchronize(outputs: list[Any]) -> list[Any]:
    import torch

    if outputs[0].is_cuda:
        torch.cuda.synchronize()
    return outputs


def _release_memory() -> None:
    with suppress(ImportError):
        import torch

        torch.cuda.empty_cache()


def _compile_workloads(names: Sequence[str], divisor: int) -> None:
    for name in names:
        # A failure is retried and reported by `_measure_peer`, with the device to itself.
        with suppress(Exception):
            launch = _make_launch(name, TORCH_COMPILE, divisor)
            start = time.perf_counter()
            _synchronize(launch())
            _compile_seconds[name] = time.perf_counter() - start
        launch = None
        _release_memory()


def _measure_launch(launch: Callable[[], list[Any]]) -> Measurement:
    import torch

    start = time.perf_counter()
    outputs = _synchronize(launch())
    first_call_seconds = time.perf_counter() - start
    samples = [sample_rows(x).float().cpu().numpy().copy() for x in outputs]
    is_cuda, output_bytes = outputs[0].is_cuda, sum(x.nbytes for x in outputs)
    del outputs
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    seconds = time_launches(launch, _synchronize)
    # JAX allocated the inputs, so the peak does not include them.
    scratch_bytes = max(torch.cuda.max_memory_allocated() - output_bytes, 0) if is_cuda else None
    return Measurement(seconds, first_call_seconds, scratch_bytes, samples)


def _measure_peer(name: str, peer: str, divisor: int) -> Measurement:
    try:
        measurement = _measure_launch(_make_launch(name, peer, divisor))
    except Exception as error:
        measurement = report_failure(f"{name}, {peer}", error)
    if peer == TORCH_COMPILE:
        measurement.first_call_seconds += _compile_seconds.get(name, 0)
    _release_memory()
    return measurement


def measure_torch_peers(
    names: Sequence[str], divisor: int, timeout: float
) -> dict[str, dict[str, Measurement]]:
    """Return each workload's measurements by peer, once every worker has released the device."""
    results = {
        name: {peer: Measurement(status="timed out") for peer in WORKLOADS[name].torch_peers}
        for name in names
    }
    names = [name for name in names if results[name]]
    worker_count = min(len(names), _MAX_WORKER_COUNT, max(os.cpu_count() // 2, 1))
    make_worker = partial(multiprocessing.get_context("spawn").Pool, 1, _configure_worker)
    start = time.monotonic()

    def get_remaining_seconds(fraction: float = 1) -> float:
        return max(start + fraction * timeout - time.monotonic(), 0)

    with ExitStack() as stack:
        workers = [stack.enter_context(make_worker()) for _ in range(worker_count)]
        compilations = [
            worker.apply_async(_compile_workloads, (names[index::worker_count], divisor))
            for index, worker in enumerate(workers)
        ]
        ready_workers = {}
        for index, (worker, compilation) in enumerate(zip(workers, compilations, strict=True)):
            compilation.wait(get_remaining_seconds(_COMPILATION_TIMEOUT_FRACTION))
            if compilation.ready():
                ready_workers |= dict.fromkeys(names[index::worker_count], worker)
            else:
                worker.terminate()
        # Every torch.compile row precedes Liger's, whose kernels compile at their first call.
        jobs = [(name, peer) for name in names if name in ready_workers for peer in results[name]]
        for name, peer in sorted(jobs, key=lambda job: job[1] != TORCH_COMPILE):
            pending = ready_workers[name].apply_async(_measure_peer, (name, peer, divisor))
            try:
                results[name][peer] = pending.get(get_remaining_seconds())
            except multiprocessing.TimeoutError:
                break
            except Exception as error:
                results[name][peer] = report_failure(f"{name}, {peer}", error)
    return results
