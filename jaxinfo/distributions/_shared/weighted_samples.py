"""Weighted samples for an expectation, with side information that rounding would lose."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxinfo._core.pytrees.record import Record, static


class Preimage(Record):
    """The samples of a `Transformed` before its bijector, which rounding may make unrecoverable."""

    values: Array  # last axis: the point before the bijector, then the bijector's parameters
    inner: "Logs"  # of the base's samples
    kind: type = static()  # of the bijector


Logs = Array | Preimage | None


class WeightedSamples(NamedTuple):
    """Points and weights with E[Σ_strata weight·f(point)] = E[f], in value and in gradient.

    `logs` is for a family whose samples can round to 0 or 1. Its last axis has log(point) and log(1
    − point), or 0 where that is undefined. For a `Transformed` it is a `Preimage`.
    """

    points: Float[Array, "count strata *batch_and_event"]
    weights: Float[Array, "count strata *batch"]
    logs: Any = None
