"""One Markdown row for each workload."""

import numpy as np

from benchmarks.formatting import format_number, format_ratio, format_row
from benchmarks.gpu.measurement import Measurement, compute_errors
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import BACKENDS

HEADER = """\
Times are in ms. The ratios are a peer's time over Mosaic's and over XLA's: below 1, jaxinfo loses.
The floor is the time to move the inputs and outputs once. The last three columns list Mosaic, XLA,
the JAX peer and the other peer. An error is relative to float64: the value's, then the largest of
the gradients or other outputs. First calls were compiled concurrently.

| Workload | Floor | Mosaic | XLA | JAX peer | Other peer | Error | First call, s | Scratch, MiB |
|---|--:|--:|--:|---|---|---|---|---|"""


class WorkloadRow:
    """The measurements of one workload, compared with its float64 `reference`."""

    def __init__(
        self, name: str, reference: list[np.ndarray], measurements: dict[str, Measurement]
    ):
        self._name, self._workload, self._measurements = name, WORKLOADS[name], measurements
        self._errors = {
            contender: compute_errors(measurement.samples, reference)
            for contender, measurement in measurements.items()
            if not measurement.status
        }

    def _get_status(self, contender: str) -> str | None:
        if contender not in self._errors:
            return self._measurements.get(contender, Measurement(status="not run")).status
        error = np.max(self._errors[contender])
        return None if error <= self._workload.tolerance else f"error {error:.0e}"

    @property
    def has_failed(self) -> bool:
        """Whether a back end raised an exception or exceeded the tolerance."""
        return any(self._get_status(x) not in (None, "no kernel", "not run") for x in BACKENDS)

    def _format_time(self, contender: str) -> str:
        status = self._get_status(contender)
        if contender not in self._errors:
            return status
        time = format_number(self._measurements[contender].seconds * 1e3, 3)
        return f"{time} **{status}**" if status else time

    def _format_peers(self, peers: list[str]) -> tuple[str | None, str]:
        """Return the fastest peer within the tolerance, and a cell that lists the others too."""
        peers = sorted(
            (peer for peer in peers if peer in self._measurements),
            key=lambda peer: (bool(self._get_status(peer)), self._measurements[peer].seconds),
        )
        parts = [f"{peer} {self._format_time(peer)}" for peer in peers]
        if not peers or self._get_status(peers[0]):
            return None, "; ".join(parts)
        seconds = self._measurements[peers[0]].seconds
        ratios = (
            "–" if self._get_status(x) else format_ratio(seconds / self._measurements[x].seconds)
            for x in BACKENDS
        )
        parts[0] += f" ({', '.join(ratios)})"
        return peers[0], "; ".join(parts)

    def _format_details(self, contender: str | None) -> tuple[str, str, str]:
        if contender not in self._errors:
            return "–", "–", "–"
        measurement = self._measurements[contender]
        value_error, *other_errors = self._errors[contender]
        errors = [value_error, np.max(other_errors)] if other_errors else [value_error]
        scratch = measurement.scratch_bytes
        return (
            "/".join(f"{error:.0e}".replace("e-0", "e-") for error in errors),
            f"{measurement.first_call_seconds:.1f}",
            "–" if scratch is None else f"{scratch / 2**20:.0f}",
        )

    def format(self, floor_seconds: float) -> str:
        jax_peer, jax_cell = self._format_peers(list(self._workload.jax_peers))
        other_peer, other_cell = self._format_peers(list(self._workload.torch_peers))
        details = map(self._format_details, (*BACKENDS, jax_peer, other_peer))
        return format_row(
            self._name,
            format_number(floor_seconds * 1e3),
            *map(self._format_time, BACKENDS),
            jax_cell,
            other_cell,
            *(", ".join(column) for column in zip(*details, strict=True)),
        )
