"""A user's model, traced for one number of rows and applied to any number, a batch at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinfo._core.checks import mask_invalid
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.closures import TracedFunction, trace_function
from jaxinfo._core.tracing.jit import compiled, preserve_jvp_rules
from jaxinfo._solver.descent import Vector
from jaxinfo.distributions.base import Distribution
from jaxinfo.fitting.data.sample import RawSample
from jaxinfo.fitting.likelihood import Likelihood
from jaxinfo.fitting.regression.input_rows import collect_primitives

Predict = Callable[[Vector, PyTree], Distribution]

ROW_INPUTS_HINT = (
    "Pass everything that differs from row to row, such as an offset, a time or a lagged value, "
    "in `inputs`, which may be a dict of arrays."
)


def compute_row_log_probs(d: Distribution, targets: Array) -> Float[Array, " rows"]:
    values = mask_invalid(d.unchecked_log_prob(targets), d.is_valid())
    return values.reshape(len(values), -1).sum(1)


class RowModel(Record):
    """`function` takes the parameters as a vector, and the inputs of `batch_size` rows."""

    function: TracedFunction
    batch_size: int = static()
    must_ignore_order: bool = static(default=False)

    def map(
        self, function: Callable[..., PyTree], params: Vector, inputs: PyTree, *columns: Array
    ) -> Any:
        """Return `function(prediction, *columns)` for all rows.

        A result without a row axis is taken from the first batch. Only one batch's activations
        exist at a time, in the gradient too.
        """

        def apply_to_batch(inputs: PyTree, *columns: Array) -> PyTree:
            return function(self.function(params, inputs).cast(params.dtype), *columns)

        if (rows := len(columns[0])) == self.batch_size:
            return apply_to_batch(inputs, *columns)

        def apply_at_indices(indices: Array) -> PyTree:
            return apply_to_batch(*jax.tree.map(lambda x: x[indices], (inputs, *columns)))

        def merge_batches(x: Array) -> Array:
            if x.shape[1:2] != (self.batch_size,):
                return x[0]
            return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:rows]

        batches = self._get_batch_indices(rows)
        return jax.tree.map(
            merge_batches,
            lax.map(
                jax.checkpoint(preserve_jvp_rules(apply_at_indices), prevent_cse=False), batches
            ),
        )

    def _get_batch_indices(self, row_count: int) -> Int[Array, "batch_count batch_size"]:
        # Each batch is strided over the whole table, so that sorted rows give typical batches.
        indices = jnp.arange(row_count + -row_count % self.batch_size) % row_count
        return indices.reshape(self.batch_size, -1).T

    @compiled(fast_compile=True)
    def average_batches(self, params: Vector, rows: tuple[PyTree, Array]) -> PyTree:
        """The mean of `function` over the batches of `rows`, which are inputs and targets."""
        if len(rows[1]) == self.batch_size:
            return self.function(params, rows[0])
        results = lax.map(
            lambda indices: self.function(params, jax.tree.map(lambda x: x[indices], rows[0])),
            self._get_batch_indices(len(rows[1])),
        )
        return jax.tree.map(lambda x: x.mean(0), results)

    def depends_on_row_order(self, params: Vector, inputs: PyTree) -> Bool[Array, ""]:
        """Return whether the prediction for a row depends on its index in the batch."""
        if not self.must_ignore_order:
            return jnp.zeros((), bool)
        # A parameter of 0 would mask the terms that it multiplies.
        params = params + 0.1 * jnp.sin(jnp.arange(1, len(params) + 1, dtype=params.dtype))

        def predict_rolled(shift: Array) -> Distribution:
            batch = jax.tree.map(lambda x: jnp.roll(x[: self.batch_size], shift, 0), inputs)
            return self.function(params, batch).map_batch(lambda x: jnp.roll(x, -shift, 0))

        def differs(pair: Array) -> Array:
            pair = jnp.where(jnp.isfinite(pair), pair, 0) * 1.0
            rounding = min(300 * float(jnp.finfo(pair.dtype).eps), 0.03) * jnp.abs(pair).max()
            tolerance = 1e-2 * jnp.ptp(pair) + rounding
            return (jnp.abs(pair[0] - pair[1]) > tolerance).any()

        try:
            leaves = jax.tree.leaves(lax.map(predict_rolled, jnp.array([0, self.batch_size // 2])))
        except NotImplementedError:  # a batch of another library's bijectors cannot be reordered
            return jnp.zeros((), bool)
        return jnp.stack([differs(x) for x in leaves if x.size]).any()


class RowLikelihood(Likelihood):
    """The rows of `sample` are inputs and targets. The parameters are a vector."""

    model: RowModel
    initial_params: Vector

    @property
    def prediction(self) -> Distribution:
        """The model's output, with placeholders for its arrays."""
        structure = self.model.function.result
        return jax.tree.unflatten(structure, [self.initial_params] * structure.num_leaves)

    def map_rows(self, function: Callable[..., PyTree], params: Vector, *columns: Array) -> Any:
        """Return `function(prediction, targets, *columns)` for all rows."""
        return self.model.map(function, params, *self.sample.rows, *columns)

    def log_probs(self, params: Vector) -> Float[Array, " rows"]:
        return self.map_rows(compute_row_log_probs, params)

    @property
    def active_row_mask(self) -> Bool[Array, " rows"]:
        return self.sample.weights > 0


def trace_for_count(predict: Predict, start: Vector, raw: RawSample, count: int) -> Any:
    """Trace `predict`, which accepts the rows of `raw`, for `count` rows."""

    def resize(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype)

    message = (
        f"`model_fn` predicts the {raw.count} training rows, but not {count} rows. "
        + ROW_INPUTS_HINT
    )
    try:
        program, prediction = trace_function(predict, start, jax.tree.map(resize, raw.rows[0]))
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if prediction.batch_shape[:1] not in ((), (count,)):
        raise ValueError(message)
    return program, prediction


def make_batched_model(
    predict: Predict, start: Vector, raw: RawSample, batch_size: int
) -> RowModel:
    size = min(batch_size, int(raw.count))
    program, prediction = trace_for_count(predict, start, raw, size)
    # Dropout gives each index in the batch a different mask, which is harmless.
    is_random = any(name == "random_bits" for name, _ in collect_primitives(program.jaxpr))
    must_ignore_order = bool(prediction.batch_shape) and not is_random
    return RowModel(TracedFunction.from_trace(program, prediction), size, must_ignore_order)
