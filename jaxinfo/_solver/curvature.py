"""Curvature estimates of a loss, and bases in which its Hessian is near the identity."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Scalar, matmul
from jaxinfo._core.host import mix_hash_bits
from jaxinfo._kernels.gaussian.triangular import invert_lower, triangularize
from jaxinfo._kernels.loops.items import count_call_elements, map_items

Vector = Float[Array, " size"]
Basis = Float[Array, "size size"]
TallMatrix = Float[Array, "_ size"]
Loss = Callable[[Vector], Scalar]
LinearMap = Callable[[Vector], Vector]

MIN_DIVISOR = 1e-30
_DAMPINGS = (0, 1e-3, 1e-2, 1e-1, 1)
_PROBE_LENGTH, _PROBE_LOSS_TOLERANCE, _MAX_PROBE_CURVATURE = 0.3, 1e-5, 2
_MIN_LONG_STRIDE = 100
_BUCKETS_PER_PARAMETER, _MIN_BUCKETS = 16, 1024
_MAX_RESOLVED_CURVATURE = 1e3  # by one eigendecomposition
_MAX_PASSES = 4
_MIN_RELATIVE_CURVATURE = 1e-8
MAX_CONCAVE_EIGENVALUE = -1e-2  # a lower one is not due to rounding
_MAX_BATCH_ELEMENTS = 1 << 24
_MAX_CACHED_TANGENTS, _MIN_BATCH_SIZE = 1 << 19, 4


def map_directions(
    jvp: Callable[[Vector], PyTree], basis: Basis, element_count: int, tangent_count: int = 0
) -> PyTree:
    """Apply `jvp` to each column of `basis`, and stack the results on the last axis.

    One call holds about `element_count` numbers, of which it writes at least `tangent_count`. On
    a CPU, the first bounds the memory of a batch of columns, and the second keeps it in the cache.
    """
    size = len(basis)
    batch_count = max(
        -(-size * element_count // _MAX_BATCH_ELEMENTS),
        min(-(-size * tangent_count // _MAX_CACHED_TANGENTS), size // _MIN_BATCH_SIZE),
    )
    if batch_count <= 1:
        return jax.vmap(jvp, 1, -1)(basis)
    batch_size = -(-size // batch_count)
    directions = jnp.pad(basis.T, ((0, -size % batch_size), (0, 0)))
    columns = map_items(jvp, directions, on_cpu=batch_size)
    return jax.tree.map(lambda x: jnp.moveaxis(x[:size], 0, -1), columns)


def _linearize_gradient(loss: Loss, center: Vector) -> tuple[Vector, LinearMap, int]:
    """Return the gradient, the product with the Hessian, and that product's element count."""
    gradient, times_hessian = jax.linearize(jax.grad(loss), center)
    element_count = min(count_call_elements(times_hessian, center), _MAX_BATCH_ELEMENTS)
    return gradient, times_hessian, int(element_count)


def compute_hessian(loss: Loss, center: Vector, basis: Basis) -> Basis:
    """Return the Hessian in `basis`, which is more accurate than transforming it."""
    with jax.default_matmul_precision("highest"):
        _, times_hessian, element_count = _linearize_gradient(loss, center)
        return matmul(basis.T, map_directions(times_hessian, basis, element_count))


def expand_to_second_order(
    function: Callable[[Vector], Float[Array, " _"]], origin: Vector
) -> Callable[[Vector], Float[Array, " _"]]:
    """Return the Taylor polynomial of each entry of `function`, in a step from `origin`.

    It compiles one copy of `function`, in forward mode, which runs for each pair of parameters.
    """

    def differentiate(pair: Float[Array, "2 size"]) -> PyTree:
        return jax.jvp(lambda x: jax.jvp(function, (x,), (pair[0],)), (origin,), (pair[1],))

    rows, columns = np.triu_indices(len(origin))
    pairs = np.eye(len(origin), dtype=origin.dtype)[np.stack([rows, columns], 1)]
    (values, first), (_, second) = lax.map(differentiate, pairs)
    second = jnp.where(jnp.isfinite(second), second, 0)
    factors = np.where(rows == columns, 0.5, 1).astype(origin.dtype)
    coefficients = jnp.concatenate([first[rows == columns], second])

    def evaluate(step: Vector) -> Float[Array, " _"]:
        monomials = jnp.concatenate([step, factors * step[rows] * step[columns]])
        return values[0] + matmul(monomials, coefficients)

    return evaluate


class WhitenedHessian(NamedTuple):
    basis: Basis
    decrement: Scalar  # the norm of the gradient in `basis`
    max_curvature: Scalar  # the largest absolute eigenvalue before whitening
    floored: Scalar  # the number of eigenvalues below the minimum
    is_concave: Bool[Array, " size"]  # for each column of the basis

    @property
    def initial_step_length(self) -> Scalar:
        return compute_initial_step_length(self.decrement)


def compute_initial_step_length(decrement: Scalar) -> Scalar:
    """Return the initial step length: Newton's, if the loss would round away a unit step."""
    return jnp.where((decrement > _MIN_LONG_STRIDE) & (decrement < jnp.inf), decrement, 1)


def whiten_loss(
    loss: Loss, center: Vector, basis: Basis, min_value: Scalar | float
) -> WhitenedHessian:
    """Return `whiten_hessian` of `loss` at `center`."""
    with jax.default_matmul_precision("highest"):
        gradient, times_hessian, element_count = _linearize_gradient(loss, center)
        return whiten_hessian(times_hessian, gradient, basis, min_value, element_count)


def whiten_hessian(
    times_hessian: LinearMap,
    gradient: Vector,
    basis: Basis,
    min_curvature: Scalar | float | None,
    element_count: int,
) -> WhitenedHessian:
    """Return a basis in which the Hessian's eigenvalues are ±1, or were under `min_curvature`.

    None for `min_curvature` selects the smallest value that the eigendecomposition resolves.
    """

    def refine(state: tuple[WhitenedHessian, Array]) -> tuple[WhitenedHessian, Array]:
        (basis, _, max_curvature, *_), remaining_passes = state
        # Forming the Hessian in the basis avoids cancellation.
        hessian = matmul(basis.T, map_directions(times_hessian, basis, element_count))
        signed, vectors = jnp.linalg.eigh(hessian)
        values = jnp.abs(signed)
        largest, floor = values.max(), min_curvature
        is_last = ~(largest > _MAX_RESOLVED_CURVATURE) | (remaining_passes == 1)
        if floor is None:
            floor = jnp.maximum(
                _MIN_RELATIVE_CURVATURE * jnp.minimum(largest, _MAX_RESOLVED_CURVATURE), MIN_DIVISOR
            )
        # Eigenvalues far below the largest are rounding noise. The next pass resolves them.
        values = jnp.where(is_last | (values > largest / _MAX_RESOLVED_CURVATURE), values, 1)
        basis = matmul(basis, vectors * lax.rsqrt(jnp.maximum(values, floor)))
        whitened = WhitenedHessian(
            basis,
            jnp.linalg.norm(matmul(gradient, basis)),
            jnp.maximum(max_curvature, largest),
            (values < floor).sum(dtype=largest.dtype),
            ~(signed >= MAX_CONCAVE_EIGENVALUE),  # a NaN curvature is no evidence of a minimum
        )
        return whitened, jnp.where(is_last, 0, remaining_passes - 1)

    zero = jnp.zeros_like(basis[0, 0])
    first = WhitenedHessian(basis, zero, zero, zero, jnp.zeros_like(gradient, bool))
    return lax.while_loop(lambda state: state[1] > 0, refine, (first, jnp.int32(_MAX_PASSES)))[0]


def compute_damping(
    loss: Loss, center: Vector, basis: Basis, decrement: Scalar, column_norms: Vector
) -> tuple[Basis, Vector]:
    """Return a rotation of `basis`, and the least damping under which the loss is quadratic.

    A linear model needs no damping. A network has directions that are flat only locally.
    `column_norms` are the square roots of the diagonal of the curvature.
    """
    scaled = jnp.maximum(column_norms, 1 / (1 + jnp.abs(center)))[:, None] * basis
    _, singular_values, rotation = jnp.linalg.svd(jnp.nan_to_num(scaled))
    rotated, radius = matmul(basis, rotation.T), jnp.minimum(_PROBE_LENGTH, decrement)
    dampings = jnp.asarray(_DAMPINGS, singular_values.dtype)[:, None]
    shrinks = lax.rsqrt(1 + jnp.square(dampings * singular_values))
    probes = matmul(shrinks, rotated.T) * radius / len(center) ** 0.5
    losses = lax.map(loss, center + jnp.concatenate([0 * probes[:1], probes, -probes]))
    curvatures = losses[1:].reshape(2, -1).sum(0) - 2 * losses[0]
    rounding = _PROBE_LOSS_TOLERANCE * jnp.abs(losses[0])
    is_trusted = jnp.abs(curvatures) < _MAX_PROBE_CURVATURE * radius**2 + rounding
    return rotated, shrinks[(is_trusted | (dampings[:, 0] == _DAMPINGS[-1])).argmax()]


def compute_whitening(root: TallMatrix, min_value: float) -> Basis:
    """Return a basis in which rootᵀ·root + min_value²·I is the identity."""
    damping = min_value * jnp.eye(root.shape[1], dtype=root.dtype)
    return invert_lower(triangularize(jnp.concatenate([root, damping]).T)).T


def compute_column_norms(matrix: TallMatrix) -> Vector:
    """Return the Euclidean norms of the columns without overflow, or 1 for a zero column."""
    largest = jnp.abs(matrix).max(0)
    largest = jnp.where(largest > MIN_DIVISOR, largest, 1)
    return largest * jnp.maximum(jnp.linalg.norm(matrix / largest, axis=0), 1)


def compute_sketch(values: Float[Array, "..."], size: int) -> Float[Array, " _"]:
    """Return a count sketch of `values`.

    Its Jacobian in `size` parameters has approximately the same Gram matrix as that of `values`.
    """
    values, bucket_count = values.ravel(), _BUCKETS_PER_PARAMETER * size + _MIN_BUCKETS
    if len(values) <= 2 * bucket_count:
        return values
    # The bucket counts are coprime, so two rows rarely collide in both. A hash is far cheaper to
    # compile and run than a random generator.
    bits = mix_hash_bits(jnp.arange(1, 2 * len(values) + 1, dtype=jnp.uint32).reshape(2, -1))
    factors = jnp.where(bits >> 31, 0.5**0.5, -(0.5**0.5)).astype(values.dtype)
    sums = [
        jnp.pad(values * factor, (0, -len(values) % count)).reshape(-1, count).sum(0)
        for factor, count in zip(factors, (bucket_count, bucket_count + 1), strict=True)
    ]
    return jnp.concatenate(sums)
