"""A softmax layer whose logits are never stored."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, Shape, as_float, compute_dtype, pad_rank
from jaxinfo._core.checks import broadcast_batches, mask_invalid
from jaxinfo._core.tracing.sharding import gather_over_batch
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._core.units import read_scalar_option
from jaxinfo._kernels.categorical import CategoricalParams, PerClass
from jaxinfo._kernels.linear_loss.layer import apply_soft_cap, make_linear_layer
from jaxinfo.distributions._base.core import evaluate_formula
from jaxinfo.distributions._shared.capped_categorical import CappedCategorical
from jaxinfo.distributions._shared.indexing import BatchFunction, map_without_broadcast
from jaxinfo.distributions.base import PerBatch
from jaxinfo.distributions.categorical import Categorical, check_temperature_shape, read_mask
from jaxinfo.distributions.classes import Classes


class LinearCategorical(Classes, builtin=True):
    """`Categorical(logits=hidden @ kernel + bias)`, with the logits computed in blocks.

    The measures, `log_prob`, `log_normalizer`, `sample` and `mode`, and their gradients, then need
    no array of tokens × classes. Other operations materialize the logits.
    `blockwise_sum` and `blockwise_map` let several measures share one product. That product
    follows `jax.default_matmul_precision`, as your own layer's would.

    Args:
        hidden: shape `(*batch, features)`.
        kernel: shape `(features, classes)`, as in Flax. Transpose an Equinox or PyTorch weight.
        bias: shape `(classes,)`; −inf for a class that cannot occur.
        where: as for `Categorical`: `mask[..., None]` marks padding, whose `hidden` is ignored.
        temperature: positive, and broadcast against the batch.
        softcap: a positive scalar c, for the logits c·tanh((hidden @ kernel + bias)/c). The
            temperature comes after it, and a `bias` of −inf still masks.
        dtype: the floating type that `hidden` and `kernel` are cast to, as in a Flax layer. By
            default the product is in bfloat16 only if both are. The logits have at least 32 bits.

    Raises:
        TypeError: if `dtype` is not a floating type.
        ValueError: if a parameter violates its constraint, or a shape is incompatible.

    Example:
        >>> d = ji.LinearCategorical(jnp.zeros((5, 2)), jnp.ones((2, 8)))
        >>> print(ji.entropy(d, base=2))
        [3. 3. 3. 3. 3.]
    """

    _constraints = {
        "hidden": constraints.real.vector(),
        "kernel": constraints.real,
        "bias": constraints.logits,
        "mask": constraints.real.vector().non_trainable(),
        "temperature": constraints.positive.non_trainable(),
        "softcap": constraints.positive.non_trainable(),
    }

    hidden: Float[Array, "*batch features"]
    kernel: Float[Array, "features classes"]

    def __init__(
        self,
        hidden: Numbers,
        kernel: Numbers,
        *,
        bias: Numbers = None,
        where: Numbers = None,
        temperature: Numbers = 1.0,
        softcap: Numbers = None,
        dtype: DTypeLike | None = None,
    ):
        arguments = {"hidden": hidden, "kernel": kernel} | ({} if bias is None else {"bias": bias})
        if not (isinstance(temperature, int | float) and temperature == 1):
            arguments["temperature"] = temperature
        leaves = {
            name: as_float(x, name, compute_dtype(arguments)) for name, x in arguments.items()
        }
        if dtype is not None:
            if not jnp.issubdtype(dtype, jnp.floating):
                raise TypeError(f"`dtype` must be a floating type, not {np.dtype(dtype)}.")
            leaves |= {name: leaves[name].astype(dtype) for name in ("hidden", "kernel")}
        shape, kernel_shape = leaves["hidden"].shape, leaves["kernel"].shape
        if len(kernel_shape) != 2 or shape[-1:] != kernel_shape[:1] or 0 in kernel_shape:
            raise ValueError(
                f"`hidden` of shape {shape} needs a `kernel` of shape (features, classes), not "
                f"{kernel_shape}. Transpose a weight that is stored the other way."
            )
        if bias is not None and leaves["bias"].shape != kernel_shape[1:]:
            raise ValueError(
                f"`bias` must have shape {kernel_shape[1:]}, not {leaves['bias'].shape}."
            )
        batches = {"hidden": shape[:-1]}
        if where is not None:
            # Left unbroadcast, and in half precision: it must not grow to the size of the logits.
            leaves["mask"] = read_mask(where, shape[:-1] + kernel_shape[1:], -1).astype(
                jnp.bfloat16
            )
            leaves["hidden"] = jnp.where(leaves["mask"].any(-1, keepdims=True), leaves["hidden"], 0)
            batches["where"] = leaves["mask"].shape[:-1]
        for name in arguments:
            self._constraints[name].check(leaves[name], name)
        if "temperature" in arguments:
            check_temperature_shape(temperature, shape[:-1])
            batches["temperature"] = leaves["temperature"].shape
        if softcap is not None:
            leaves["softcap"] = read_scalar_option(
                softcap, "softcap", constraints.positive, arguments
            )
        self._store(self.unchecked(**leaves).broadcast_to(broadcast_batches(**batches)).parameters)

    @property
    def batch_shape(self) -> Shape:
        return self.hidden.shape[:-1]

    @property
    def num_classes(self) -> int:
        """The number of classes, masked ones included."""
        return self.kernel.shape[-1]

    @property
    def probs(self) -> PerClass:
        """The materialized probabilities: normalized, masked and tempered."""
        return evaluate_formula(self, type(self).class_probs, 1)

    @property
    def logits(self) -> PerClass:
        """The materialized logits: masked and capped, but neither normalized nor tempered."""
        return evaluate_formula(self, type(self)._compute_logits, 1)

    def _compute_logits(self) -> PerClass:
        return self._materialize().logits

    @property
    def temperature(self) -> PerBatch:
        """The temperature, which `probs` and `log_probs` include and `logits` does not."""
        return self.parameters.get("temperature", jnp.ones(self.batch_shape, self.float_type))

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        shapes = {"hidden": batch + self.hidden.shape[-1:], "temperature": batch}
        leaves = {k: x for k, x in self.parameters.items() if k in shapes}
        return self._replace(**{k: jnp.broadcast_to(x, shapes[k]) for k, x in leaves.items()})

    def cast(self, dtype: DTypeLike) -> Self:
        # Half precision stays as it is for the product, which is accumulated in float32.
        return super().cast(dtype) if np.dtype(dtype).itemsize > 4 else self

    def is_valid(self) -> Bool[Array, "*batch"]:
        # Invalid weights propagate to NaN in the kernels.
        temperature = self.parameters.get("temperature")
        return (
            jnp.ones((), bool)
            if temperature is None
            else constraints.positive.is_satisfied(temperature)
        )

    def map_batch(self, function: BatchFunction) -> Any:
        if self.kernel.ndim > 2:
            return self._materialize().map_batch(function)
        leaves = {
            k: function(x) for k, x in self.parameters.items() if k in ("hidden", "temperature")
        }
        if (mask := self.parameters.get("mask")) is not None:
            leaves["mask"] = map_without_broadcast(mask, self.batch_shape, function)
        return self._replace(**leaves)

    @property
    def _layer_width(self) -> int:
        return self.num_classes

    def _split_rows(self) -> tuple[PyTree, Callable[[PyTree], Any]]:
        if self.kernel.ndim > 2:  # the output of a vmap has a kernel per batch element
            return jax.vmap(LinearCategorical._materialize)(self)._split_rows()
        leaves, ndim = self.parameters, len(self.batch_shape)
        kernel = gather_over_batch(self.kernel, self.hidden, ndim)  # once, not for each block
        layer = make_linear_layer(kernel, self.hidden)
        mask = pad_rank(leaves["mask"], self.hidden.ndim) if "mask" in leaves else None
        if (bias := leaves.get("bias")) is not None:
            bias = cast_varying_like(gather_over_batch(bias, self.hidden, ndim), self.hidden)
        has_infinite_weight = jnp.isinf(kernel).any()
        if (cap := leaves.get("softcap")) is not None:
            cap = cast_varying_like(
                mask_invalid(cap, constraints.positive.is_satisfied(cap)), self.hidden
            )

        def build(rows: tuple[Array, Array | None, Array | None]) -> Categorical:
            hidden, mask, temperature = rows
            # An infinite operand could give a logit of −inf, which would be mistaken for a mask.
            nan_mask = jnp.where(has_infinite_weight | jnp.isinf(hidden), jnp.nan, 0).astype(
                hidden.dtype
            )
            logits = layer(hidden + nan_mask)
            if bias is not None:
                logits += pad_rank(bias, logits.ndim).astype(logits.dtype)
            if mask is not None:
                logits = jnp.where(mask != 0, logits, -jnp.inf)
            tempered = {} if temperature is None else {"temperature": temperature}
            if cap is None:
                return Categorical.unchecked(logits=logits, **tempered)
            limit = cap.astype(logits.dtype)
            return CappedCategorical.unchecked(
                logits=apply_soft_cap(logits, limit),
                **tempered,
                uncapped=logits,
                softcap=jnp.broadcast_to(limit, logits.shape[:-1]),
            )

        return (self.hidden, mask, leaves.get("temperature")), build

    def _materialize(self) -> Categorical:
        parts, build = self._split_rows()
        return build(parts)

    @property
    def rows(self) -> CategoricalParams:
        return self._materialize().rows
