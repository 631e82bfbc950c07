"""Mutual information from two small networks, evaluated on held-out rows.

They map x and y to vectors whose dot product is a critic, and its InfoNCE score is a lower bound.
A group penalty on the weights of each input prunes uninformative columns.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Bool, Float

from jaxinfo._core.arrays import matmul
from jaxinfo._core.deferred_imports import optax
from jaxinfo._core.host import Array, Scalar, mix_hash_bits
from jaxinfo._core.tracing.jit import compiled
from jaxinfo.estimate._data.model_inputs import make_model_inputs
from jaxinfo.estimate._data.variables import (
    CONFIDENCE_Z,
    InformationEstimate,
    InformationProblem,
    subsample_problem,
)

Inputs = Float[Array, "rows _features"]

MIN_ROWS = 200
_PADDED_ROWS = 2048, 8192, 32_768  # the row counts for which a program is compiled
_FOLD_COUNT = 4
_HIDDEN_SIZE, _OUTPUT_SIZE = 32, 9
_BATCH_SHAPE = 4, 64
_STEPS_PER_ROW, _MIN_STEPS, _MAX_STEPS = 0.3, 200, 1000
_LEARNING_RATE, _WEIGHT_DECAY, _PENALTY = 0.015, 0.03, 2.4
_EVALUATION_BLOCK_SIZE = 1024  # rows, so the bound is at most log(1024)
MAX_INFORMATION = 5
_RATIO_SMOOTHING = 0.002  # mixes each ratio with 1, so that no single row dominates the mean log
_MAX_PENALTY_ROWS = 10_000  # the penalty decreases up to this row count
_WARMUP_FRACTION = 1 / 8  # of the steps, over which the penalty rises from 0
_MAX_CORRECTION_FRACTION = 1 / 8  # of the held-out value
_MAX_LOG_RATIO_STD = 0.4  # competing estimators share most of any larger error


class _Encoder(NamedTuple):
    first: Float[Array, "_features _units"]  # to the hidden layer, and straight to the outputs
    first_bias: Float[Array, " hidden"]
    second: Float[Array, "hidden hidden"]
    second_bias: Float[Array, " hidden"]
    last: Float[Array, "hidden outputs"]

    def __call__(self, x: Array) -> Array:
        hidden, direct = jnp.split(matmul(x, self.first), [_HIDDEN_SIZE], -1)
        hidden = matmul(_activate(hidden + self.first_bias), self.second) + self.second_bias
        return matmul(_activate(hidden), self.last) + direct

    def compute_penalty(self) -> Scalar:
        """Concave in each input's norm, so that a useful input is hardly shrunk."""
        return jnp.sqrt(jnp.sqrt(jnp.square(self.first).sum(1) + 1e-8) + 0.01).sum()


def _activate(x: Array) -> Array:
    """Like SiLU, and cheaper."""
    return x * (1 + x * lax.rsqrt(1 + x * x)) / 2


def _init_encoder(inputs: Inputs, seed: int) -> _Encoder:
    """Sample the first layer last, so that padding `inputs` changes no other weight."""
    normal = np.random.default_rng(seed).standard_normal
    bias, second = normal(_HIDDEN_SIZE), normal((_HIDDEN_SIZE,) * 2)
    last = normal((_HIDDEN_SIZE, _OUTPUT_SIZE))
    first = np.pad(normal((inputs.shape[1], _HIDDEN_SIZE)), ((0, 0), (0, _OUTPUT_SIZE)))
    first *= lax.rsqrt(jnp.maximum((inputs != 0).any(0).sum(), 1).astype(inputs.dtype))
    weights = first, bias / 2, second / _HIDDEN_SIZE**0.5, 0 * bias, 0.3 * last / _HIDDEN_SIZE**0.5
    return _Encoder(*(jnp.asarray(x, inputs.dtype) for x in weights))


def _compute_log_ratios(
    encoders: Any, x: Array, y: Array, is_valid: Bool[Array, " block"]
) -> Array:
    f, g = encoders[0](x), encoders[1](y)
    critic = matmul(f.at[..., 0].set(1), g.mT)
    matched = (f[..., 1:] * g[..., 1:]).sum(-1) + g[..., 0]
    critic = jnp.where(is_valid, critic, -jnp.inf)
    return matched - logsumexp(critic, -1) + jnp.log(is_valid.sum().astype(matched.dtype))


def _train_encoders(
    x: Inputs, y: Inputs, sample_batch: Any, penalty: Scalar, step_count: Array
) -> Any:
    schedule = optax.cosine_decay_schedule(_LEARNING_RATE, 1)
    optimizer = optax.adamw(
        lambda step: schedule(step / step_count), b2=0.99, weight_decay=_WEIGHT_DECAY
    )

    def compute_loss(encoders: Any, step: Array) -> Scalar:
        row_indices = sample_batch(step)
        is_valid = np.ones(_BATCH_SHAPE[1], bool)
        ratios = _compute_log_ratios(encoders, x[row_indices], y[row_indices], is_valid)
        # Without a warmup, the penalty would prune columns before the networks learn to use them.
        strength = penalty * jnp.minimum(step / _WARMUP_FRACTION / step_count, 1).astype(x.dtype)
        group_penalty = encoders[0].compute_penalty() + encoders[1].compute_penalty()
        return strength * group_penalty - ratios.mean()

    def update(step: Array, carry: Any) -> Any:
        encoders, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(encoders, step), state, encoders)
        return optax.apply_updates(encoders, updates), state

    encoders = _init_encoder(x, 0), _init_encoder(y, 1)
    return lax.fori_loop(0, step_count, update, (encoders, optimizer.init(encoders)))[0]


@compiled()
def _cross_validate(
    x: Inputs, y: Inputs, row_count: Array, scale: Scalar, min_value: Scalar
) -> InformationEstimate:
    fold_size = row_count // _FOLD_COUNT
    # Small samples overfit quickly, so they get fewer steps and a stronger penalty.
    step_count = jnp.clip(_STEPS_PER_ROW * row_count, _MIN_STEPS, _MAX_STEPS).astype(np.int32)
    penalty_rows = jnp.clip(row_count, MIN_ROWS, _MAX_PENALTY_ROWS)
    penalty = _PENALTY * jnp.sqrt(scale / penalty_rows).astype(x.dtype)
    batch_indices = np.arange(np.prod(_BATCH_SHAPE), dtype=np.uint32).reshape(_BATCH_SHAPE)

    def add_fold(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        fold, sums = carry

        def sample_batch(step: Array) -> Array:
            counters = step.astype(np.uint32) * batch_indices.size + batch_indices
            random_bits = (mix_hash_bits(counters) >> 1).astype(np.int32)
            return ((fold + 1) * fold_size + random_bits % (row_count - fold_size)) % row_count

        encoders = _train_encoders(x, y, sample_batch, penalty, step_count)
        block_count = 1 + (fold_size - 1) // _EVALUATION_BLOCK_SIZE

        def evaluate_block(fold_index: Array, block: Array) -> Array:
            indices = block + block_count * jnp.arange(_EVALUATION_BLOCK_SIZE)
            row_indices = (fold_index * fold_size + indices) % row_count
            is_valid = indices < fold_size
            ratios = _compute_log_ratios(encoders, x[row_indices], y[row_indices], is_valid)
            ratios += math.log1p(-_RATIO_SMOOTHING)
            ratios = jnp.logaddexp(ratios, math.log(_RATIO_SMOOTHING))
            return jnp.stack([ratios**0, ratios, ratios**2]).sum(1, where=is_valid)

        def add_block(block: Array, sums: Array) -> Array:
            return sums + lax.map(partial(evaluate_block, block=block), fold + jnp.arange(2))

        return fold + 1, lax.fori_loop(0, block_count, add_block, sums)

    def compute_mean_and_error(sums: Array) -> tuple[Scalar, Scalar]:
        mean, square = sums[1:] / jnp.maximum(sums[0], 1)
        return mean, jnp.sqrt(jnp.maximum(square - mean**2, 0) / jnp.maximum(sums[0], 1))

    def should_continue(carry: tuple[Array, Array]) -> Bool[Array, ""]:
        fold, (value, error) = carry[0], compute_mean_and_error(carry[1][0])
        is_competitive = (value + 2 * error > min_value) & (value > error)
        return (fold == 0) | ((fold < _FOLD_COUNT) & is_competitive)

    start = jnp.int32(0), jnp.zeros((2, 3), x.dtype)
    fold_count, (test_sums, train_sums) = lax.while_loop(should_continue, add_fold, start)
    value, error = compute_mean_and_error(test_sums)
    # The training and test scores have opposite biases of about equal size. The correction is also
    # added to the standard error, so that the lower bound depends only on the test score.
    max_correction = _MAX_CORRECTION_FRACTION * jnp.maximum(value, 0)
    correction = jnp.clip((compute_mean_and_error(train_sums)[0] - value) / 2, 0, max_correction)
    standard_error = jnp.minimum(error, _MAX_LOG_RATIO_STD * lax.rsqrt(test_sums[0]))
    value = jnp.where(fold_count == _FOLD_COUNT, value + correction, 0)
    return InformationEstimate(value, standard_error + correction / CONFIDENCE_Z)


def estimate_network_information(
    problem: InformationProblem, entropy: float, min_value: float
) -> InformationEstimate:
    """Return 0 early if the first folds are below `min_value`. `entropy` bounds the information."""
    problem = subsample_problem(problem, _PADDED_ROWS[-1])
    # The bound is tightest if the negatives come from the variable with fewer columns.
    variables = sorted(problem.variables, key=lambda v: -v.columns.width)
    x, y = (make_model_inputs(v).T for v in variables)
    row_count = problem.is_original.sum(dtype=np.int32)
    scale, min_value = np.array([min(entropy, 1), min_value], x.dtype)
    padded_count = next(size for size in _PADDED_ROWS if size >= len(x))
    x, y = (np.pad(v, ((0, padded_count - len(v)), (0, -v.shape[1] % 16))) for v in (x, y))
    return jax.device_get(_cross_validate(x, y, row_count, scale, min_value))
