"""Interleaved timing of a case's contenders, with each library in its own worker process."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.pool import Pool
from typing import Any

import jax
import numpy as np

from benchmarks.case import FLOOR, JAXINFO, PreparedCall
from benchmarks.cases import CASES

_MAX_SAMPLED_ENTRIES = 100_003
SETTLE_SECONDS = 0.05
_MIN_TIMED_SECONDS = 0.02
_prepared_calls: dict[str, PreparedCall] = {}  # in a worker


@dataclass
class Outcome:
    error: str | None = None
    first_call_seconds: float = 0.0
    scratch_bytes: int | None = None
    outputs: list[np.ndarray] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _subsample(array: Any) -> np.ndarray:
    flat = np.asarray(array.cpu() if hasattr(array, "cpu") else array).ravel()
    return flat[:: 1 + flat.size // _MAX_SAMPLED_ENTRIES].astype(np.float64)


def sample_outputs(result: Any) -> list[np.ndarray]:
    """Return a subsample of each array in `result`, for comparison with another library's."""
    return [_subsample(leaf) for leaf in jax.tree.leaves(result)]


def _prepare(case: str, contender: str) -> Outcome:
    try:
        prepared = _prepared_calls[contender] = CASES[case].contenders[contender](
            *CASES[case].inputs()
        )
    except ImportError:
        return Outcome("not installed")
    except Exception as error:
        return Outcome(f"failed: {type(error).__name__}")
    return Outcome(
        None, prepared.first_call_seconds, prepared.scratch_bytes, sample_outputs(prepared.run())
    )


def measure_call_seconds(run: Callable[[], Any]) -> float:
    """Return the mean seconds per call, over enough calls to fill `_MIN_TIMED_SECONDS`."""
    call_count, start_time = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < _MIN_TIMED_SECONDS or not call_count:
        run()
        call_count += 1
    return elapsed / call_count


def _time_contender(contender: str) -> float:
    return measure_call_seconds(_prepared_calls[contender].run)


def _clear_prepared_calls() -> None:
    _prepared_calls.clear()


def outputs_match(
    ours: list[np.ndarray], theirs: list[np.ndarray], tolerance: float, is_loss: bool
) -> bool:
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    errors = (a - b if is_loss else np.abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return all(
        np.all(error <= tolerance * np.abs(reference).max())
        for error, reference in zip(errors, ours, strict=True)
    )


class Harness:
    def __init__(self, timeout: float):
        self._timeout = timeout
        self._workers: dict[str, Pool] = {}

    def _call_worker(self, contender: str, function: Any, *args: Any) -> Any:
        """Return `function(*args)` from the contender's worker, or None after a timeout."""
        library = contender.split()[0]
        if library not in self._workers:
            self._workers[library] = multiprocessing.get_context("spawn").Pool(1)
        try:
            return self._workers[library].apply_async(function, args).get(self._timeout)
        except multiprocessing.TimeoutError:
            self._workers.pop(library).terminate()
            return None

    def run(self, name: str) -> dict[str, Outcome]:
        case, timeout_message = CASES[name], f"timed out after {self._timeout:.0f} s"
        outcomes = {
            c: self._call_worker(c, _prepare, name, c) or Outcome(timeout_message)
            for c in case.contenders
        }
        for contender, outcome in outcomes.items():
            is_checked = contender not in (JAXINFO, FLOOR) and not outcome.error
            if is_checked and not outputs_match(
                outcomes[JAXINFO].outputs, outcome.outputs, case.tolerance, case.is_loss
            ):
                outcome.error = "outputs differ"
        for _ in range(case.rounds):
            for contender, outcome in outcomes.items():
                if outcome.error:
                    continue
                time.sleep(SETTLE_SECONDS)  # the last worker's threads may still be spinning
                if (seconds := self._call_worker(contender, _time_contender, contender)) is None:
                    outcome.error = timeout_message
                else:
                    outcome.seconds.append(seconds)
        for library in list(self._workers):
            self._call_worker(library, _clear_prepared_calls)
        return outcomes

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
            worker.join()
