"""The distribution over a finite set of classes."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import (
    Data,
    Numbers,
    RowWeights,
    Shape,
    add_axes,
    as_float,
    broadcast_shapes,
    is_traced,
    read_numbers,
    upcast_half,
)
from jaxinfo._core.checks import get_single_option, mask_invalid, on_invalid
from jaxinfo._core.numerics.compensated import hide_from_optimizer
from jaxinfo._core.numerics.special import log_or_neg_inf
from jaxinfo._core.resolution import read_exact_logs
from jaxinfo._core.tables.labels import check_broadcast_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._kernels.categorical import CategoricalParams, PerClass
from jaxinfo.distributions.base import PerBatch
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.fit_hooks import FitTraits


class Categorical(Classes, builtin=True):
    """Classes 0, 1, ..., with P(k) ∝ exp(logits[k] / temperature).

    Args:
        probs: shape `(*batch, classes)`, summing to 1 to the precision of bfloat16.
        logits: shape `(*batch, classes)`; −inf for a class that cannot occur.
        where: false for such classes. It has the same rank and broadcasts. A row with no
            unmasked class is padding: its entropy and divergences are 0, with gradient 0.
        temperature: positive, and broadcast against the batch. Pass it here and do not divide
            the logits, which would round them and give −inf logits a NaN gradient.
        axis: the axis of the classes.

    Raises:
        ValueError: if a parameter violates its constraint, or a shape is incompatible.

    Example:
        >>> d = ji.Categorical(logits=[0.0, 0.0, 5.0], where=[True, True, False])
        >>> print(d.probs)
        [0.5 0.5 0. ]
    """

    _constraints = {
        "probs": constraints.simplex,
        "logits": constraints.logits,
        "temperature": constraints.positive.non_trainable(),
    }
    fit_traits = FitTraits("class numbers from 0 that the model allows", estimate_is_exact=True)

    def __init__(
        self,
        *,
        probs: Numbers = None,
        logits: Numbers = None,
        where: Numbers = None,
        temperature: Numbers = 1.0,
        axis: int = -1,
    ):
        name, values = get_single_option(probs=probs, logits=logits)
        check_broadcast_labels({name: values, "where": where})
        is_tempered = not (isinstance(temperature, int | float) and temperature == 1)
        logs = read_exact_logs(values, name) if name == "probs" else None
        if axis != -1:
            values = jnp.moveaxis(as_float(values, name), axis, -1)
        if where is not None or logs is not None or (is_tempered and name == "probs"):
            values = as_float(values, name)
            mask = read_mask(where, values.shape, axis)
            if name == "probs":
                name, values = "logits", _masked_log(values, mask)
            if logs is not None:
                values = as_float(np.moveaxis(logs, axis, -1), name)
            values = jnp.where(mask, values, -jnp.inf)
        self._set_parameters(
            **{name: values}, **({"temperature": temperature} if is_tempered else {})
        )
        if is_tempered:
            check_temperature_shape(temperature, np.shape(values)[:-1])

    @property
    def probs(self) -> PerClass:
        """As given, or else computed from the logits and the temperature."""
        return self._get_or_compute("probs", type(self).class_probs, 1)

    @property
    def logits(self) -> PerClass:
        """As given, with −inf where masked, or else `log_probs`."""
        return self._get_or_compute("logits", type(self).class_log_probs, 1)

    @property
    def temperature(self) -> PerBatch:
        """The temperature, which `probs` and `log_probs` include and `logits` does not."""
        return self.parameters.get("temperature", jnp.ones(self.batch_shape, self.float_type))

    @property
    def num_classes(self) -> int:
        """The number of classes, masked ones included."""
        return self._values.shape[-1]

    @property
    def _values(self) -> PerClass:
        return self.parameters[self._child_names[0]]

    @property
    def rows(self) -> CategoricalParams:
        temperature = self.parameters.get("temperature")
        return CategoricalParams(
            hide_from_optimizer(self._values),
            None if temperature is None else temperature[..., None],
            are_probs="probs" in self.parameters,
        )

    def cast(self, dtype: DTypeLike) -> Self:
        # The kernels upcast half precision one block at a time, which saves a float32 copy.
        return super().cast(dtype) if np.dtype(dtype).itemsize > 4 else self

    def is_valid(self) -> Bool[Array, "*batch"]:
        # Invalid logits propagate to NaN in the kernels, which saves a validation pass.
        checked = {name: x for name, x in self.parameters.items() if name != "logits"}
        validity = (self._constraints[name].is_satisfied(x) for name, x in checked.items())
        return next(validity, jnp.ones((), bool))

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"logits": natural[0]}

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Numbers]) -> Self:
        if is_traced(data):
            raise ValueError(
                "Under a trace the number of classes is unknown: pass a Categorical with that "
                "many classes to start from, not the family."
            )
        labels = np.asarray(data)
        class_count = int(labels.max(initial=0, where=np.isfinite(labels))) + 1
        if class_count > max(1 << 20, 10 * labels.size):
            raise ValueError(
                f"The labels run to {class_count - 1}. Number the classes from 0 first, for "
                "example with numpy.unique(labels, return_inverse=True)."
            )
        return cls.unchecked(logits=jnp.zeros(class_count, data.dtype))

    def can_fit(self, data: Data) -> Bool[Array, " rows"]:
        return self.unchecked_log_prob(data) > -jnp.inf

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        return self.unchecked(
            probs=compute_frequencies(data.astype(int), weights, self.num_classes)
        )

    def off_boundary(self, trials: Array | float = 1.0) -> Self:
        smoothing = add_axes(0.01 / jnp.maximum(trials, 1), 1)
        return self.unchecked(
            probs=(1 - smoothing) * self.class_probs() + smoothing / self.num_classes
        )

    def _compute_step_sizes(self, trials: Array | float = 1.0) -> PerClass:
        # A rare class has little curvature, but a long step would be far from quadratic.
        expected = add_axes(jnp.asarray(trials), 1) * self.class_probs()
        return lax.stop_gradient(lax.rsqrt(jnp.maximum(expected, 1e-4)))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._apply_trial_step(step, 1.0)

    def _apply_trial_step(self, step: dict[str, PyTree], trials: Array | float) -> Self:
        name = self._child_names[0]
        delta = step[name] * self._compute_step_sizes(trials)
        if name == "logits":
            return self._replace(logits=self._values + delta * self.temperature[..., None])
        unnormalized_probs = self._values * jnp.exp(
            delta - lax.stop_gradient(delta).max(-1, keepdims=True)
        )
        return self._replace(probs=unnormalized_probs / unnormalized_probs.sum(-1, keepdims=True))


def compute_frequencies(
    labels: Int[Array, " rows"], weights: Float[Array, " rows"], class_count: int
) -> Array:
    """Return each class's fraction of the total weight."""
    # A scatter adds sequentially, which accumulates float32 rounding error, so sum within groups
    # first.
    group_count = max(1, min(math.isqrt(len(labels)), (1 << 22) // class_count))
    table = jnp.zeros((group_count, class_count), weights.dtype)
    counts = table.at[jnp.arange(len(labels)) % group_count, labels].add(weights).sum(0)
    return counts / counts.sum()


def check_temperature_shape(temperature: Numbers, batch: Shape) -> None:
    shape = np.shape(temperature)
    if shape[-1:] == (1,) and math.prod(shape) != 1 and broadcast_shapes(shape, batch) != batch:
        raise ValueError(
            f"`temperature` has shape {shape}, but it broadcasts against the batch shape {batch}, "
            "with no axis for the classes."
        )


def _is_not_binary(mask: Array) -> Array:
    return (mask != 0) & (mask != 1)


def read_mask(where: Numbers, shape: Shape, axis: int) -> Bool[Array, "*batch classes"]:
    if where is None:
        return jnp.ones((1,) * len(shape), bool)
    mask = read_numbers(where, "where")
    if mask.dtype != bool:

        @on_invalid(_is_not_binary, mask)
        def _(_: np.ndarray) -> None:
            raise ValueError("`where` must contain booleans: true for the classes that can occur.")

    if mask.ndim != len(shape):
        raise ValueError(
            f"`where` must have the rank of the values, {len(shape)}, but it has shape "
            f"{mask.shape}. Use `mask[..., None]` to mask rows, or `mask[None]` to mask classes."
        )
    class_mask = jnp.moveaxis(jnp.asarray(mask), axis, -1)
    if any(m != v and 1 not in (m, v) for m, v in zip(class_mask.shape, shape, strict=True)):
        raise ValueError(f"`where` has shape {class_mask.shape}, which does not fit {shape}.")
    return class_mask.astype(bool)


@compiled()
def _select_probs_to_check(probs: PerClass, mask: Bool[Array, "*#batch #classes"]) -> PerClass:
    """Probabilities may sum to 1 before the mask or after it, and padding may have any values."""
    masked = jnp.where(mask, probs, 0)
    is_normalized = constraints.simplex.is_satisfied(masked)[..., None]
    safe_probs = jnp.where(mask.any(-1, keepdims=True), probs, 1 / probs.shape[-1])
    return jnp.where(is_normalized, masked, safe_probs)


def _masked_log(probs: PerClass, mask: Bool[Array, "*#batch #classes"]) -> PerClass:
    constraints.simplex.check_shape(probs, "probs")
    checked = _select_probs_to_check(probs, mask)
    constraints.simplex.check(checked, "probs")
    logs = log_or_neg_inf(jnp.where(mask, upcast_half(probs), 0))
    return mask_invalid(logs, constraints.simplex.is_satisfied(checked), 1)
