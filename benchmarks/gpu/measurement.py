"""The timing of asynchronous launches, and the comparison of outputs with a reference."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_SAMPLED_ELEMENT_COUNT = 1 << 20
_BATCH_SECONDS = 0.02
_MAX_LAUNCH_COUNT = 100
_BATCH_COUNT, _SLOW_BATCH_COUNT, _SLOW_SECONDS = 5, 2, 0.1
_MAX_MESSAGE_LENGTH = 300


@dataclass
class Measurement:
    """The result of one contender. If it has a `status`, such as "failed", it has no time."""

    seconds: float = float("inf")
    first_call_seconds: float = 0.0
    scratch_bytes: int | None = None
    samples: list[np.ndarray] = field(default_factory=list)
    status: str | None = None


def report_failure(label: str, error: Exception) -> Measurement:
    """Print `error` to stderr, and return the measurement that represents it."""
    message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
    print(f"{label}: {type(error).__name__}: {message}", file=sys.stderr, flush=True)
    return Measurement(status="not installed" if isinstance(error, ImportError) else "failed")


def time_launches(launch: Callable[[], Any], synchronize: Callable[[Any], Any]) -> float:
    """Return the median seconds per launch, over batches that each end in one `synchronize`."""

    def time_batch(launch_count: int) -> float:
        start = time.perf_counter()
        for _ in range(launch_count - 1):
            launch()
        synchronize(launch())
        return (time.perf_counter() - start) / launch_count

    estimate = time_batch(1)
    launch_count = min(1 + int(_BATCH_SECONDS / estimate), _MAX_LAUNCH_COUNT)
    batch_count = _BATCH_COUNT if estimate < _SLOW_SECONDS else _SLOW_BATCH_COUNT
    return statistics.median(time_batch(launch_count) for _ in range(batch_count))


def sample_rows(array: Any) -> Any:
    """Return evenly spaced rows of a JAX array or a tensor, at a stride that ends on the last."""
    stride = 1 + int(np.prod(array.shape)) // _SAMPLED_ELEMENT_COUNT
    if stride == 1:
        return array
    stride |= 1  # an even stride would meet the same offset in every tile
    return array[(len(array) - 1) % stride :: stride]


def compute_errors(samples: list[np.ndarray], reference: list[np.ndarray]) -> list[float]:
    """Return ‖sample − reference‖ / ‖reference‖ for each output, or inf if the shapes differ."""
    if [x.shape for x in samples] != [x.shape for x in reference]:
        return [float("inf")]
    return [
        float(np.sqrt(np.square(x.astype(np.float64) - y).sum() / np.square(y).sum()))
        for x, y in zip(samples, reference, strict=True)
    ]
