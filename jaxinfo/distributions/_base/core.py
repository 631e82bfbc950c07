"""The parameters, shapes, support and log-density of a distribution."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import (
    Data,
    Numbers,
    Shape,
    add_axes,
    broadcast_shapes,
    compute_dtype,
    logical_and_all,
    to_device,
    upcast_half,
)
from jaxinfo._core.checks import broadcast_batches, mask_invalid
from jaxinfo._core.constraints import Constraint
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.pytrees.node import PyTreeNode
from jaxinfo._core.resolution import check_support_bounds, read_samples
from jaxinfo._core.tables.labels import (
    check_labels,
    check_same_columns,
    get_axis_labels,
    has_several_tables,
)
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.sharding import with_batch_sharding
from jaxinfo._kernels.loops.blocks import map_rows
from jaxinfo.distributions._shared.indexing import BatchFunction

PerBatch = Float[Array, "*#batch"]
PerCoordinate = Float[Array, "*batch_and_event"]
Points = Float[Array, "*#points_and_event"]


class DistributionCore(PyTreeNode):
    """The members that every `Distribution` inherits for its parameters, shapes and support."""

    # There is no `ABCMeta`, which would slow down `isinstance`: mypy checks the abstract methods.

    _constraints: ClassVar[dict[str, Constraint]] = {}
    _log_density_checks_support: ClassVar[bool] = False  # if so, it is called with any point
    is_builtin: ClassVar[bool] = False

    def __init_subclass__(cls, *, builtin: bool = False, **options: Any) -> None:
        """`builtin` marks a family whose `fit_traits` are tested. Subclasses do not inherit it."""
        super().__init_subclass__(**options)
        cls.is_builtin = builtin
        if "__init__" in vars(cls):
            cls.__init__ = defer_checks(cls.__init__)  # type: ignore[method-assign]

    # Parameters

    def _set_parameters(self, **values: Numbers) -> None:
        arrays, batches = self._read_parameters(compute_dtype(values), **values), {}
        for name, array in arrays.items():
            batches[name] = array.shape[: array.ndim - self._constraints[name].event_ndim]
        if len(set(batches.values())) > 1:
            arrays = self.unchecked(**arrays).broadcast_to(broadcast_batches(**batches)).parameters
        self._store(arrays)

    @classmethod
    def _read_parameters(cls, dtype: np.dtype, /, **values: Numbers) -> dict[str, Array]:
        """Convert `values` to arrays, and check their constraints and their table labels."""
        arrays = {
            name: cls._constraints[name].read(x, name, dtype, may_compile=True)
            for name, x in values.items()
        }
        if has_several_tables(values):
            event_ndims = {name: cls._constraints[name].event_ndim for name in values}
            check_labels({name: value for name, value in values.items() if event_ndims[name]}, -1)
            for batch_axis in (-1, -2):
                check_labels(values, {name: batch_axis - event_ndims[name] for name in values})
        return arrays

    @classmethod
    def parameter_constraints(cls) -> dict[str, Constraint]:
        """Return the constraint of each parameter, by name."""
        return cls._constraints

    def is_valid(self) -> Bool[Array, "*batch"]:
        """Whether each batch element satisfies its constraints, which a trace does not check."""
        return logical_and_all(
            *(self._constraints[name].is_satisfied(x) for name, x in self.parameters.items())
        )

    @property
    def float_type(self) -> np.dtype:
        """The dtype that the formulas are computed in: float32 or float64."""
        return compute_dtype(self)

    def cast(self, dtype: DTypeLike) -> Self:
        """Cast the parameters to `dtype`, as the unchecked methods expect."""
        return self._replace(
            **{
                name: x.cast(dtype) if isinstance(x, DistributionCore) else x.astype(dtype)
                for name, x in self.parameters.items()
            }
        )

    def unconstrain(self) -> dict[str, PyTree]:
        """Return the trainable parameters as finite, unconstrained arrays, for an optimizer."""
        raw: dict[str, PyTree] = {}
        for name, child in self.parameters.items():
            if isinstance(child, DistributionCore):
                raw[name] = child.unconstrain()
            elif to_free := self._constraints[name].to_free:
                raw[name] = to_free(upcast_half(child))
        return raw

    def constrain(self, raw: dict[str, PyTree]) -> Self:
        """Invert `unconstrain`.

        Args:
            raw: unconstrained arrays, with the structure that `unconstrain` returns.

        Returns:
            A distribution with those parameters, and with the masks, counts and temperatures of
            this one.

        Raises:
            ValueError: if `raw` has other keys or shapes.
        """
        expected = [
            name
            for name, child in self.parameters.items()
            if isinstance(child, DistributionCore) or self._constraints[name].to_free
        ]
        if not isinstance(raw, dict) or set(raw) != set(expected):
            raise ValueError(f"`raw` must be a dict of {expected}, as `unconstrain` returns it.")
        updates: dict[str, PyTree] = {}
        for name, x in raw.items():
            child = self.parameters[name]
            if isinstance(child, DistributionCore):
                updates[name] = child.constrain(x)
            elif jnp.shape(x) != child.shape:
                raise ValueError(f"`raw[{name!r}]` has shape {jnp.shape(x)}, not {child.shape}.")
            else:
                updates[name] = self._constraints[name].from_free(x, child)
        return self._replace(**updates)

    def _inner_distributions(self) -> list[Any]:
        return [d for d in self.parameters.values() if isinstance(d, DistributionCore)]

    def _contains(self, family: Any) -> bool:
        """Whether this or any distribution nested in it is an instance of `family`."""
        inner = self._inner_distributions()
        return isinstance(self, family) or any(d._contains(family) for d in inner)

    # Shapes

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of distributions."""
        return broadcast_shapes(
            *(
                leaf.shape[: leaf.ndim - self._constraints[name].event_ndim]
                for name, leaf in self.parameters.items()
            )
        )

    @property
    def event_shape(self) -> Shape:
        """The shape of one sample of one distribution."""
        return ()

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        """Broadcast the parameters.

        Args:
            batch: the batch shape of the result.
            keep_shared: whether a matrix that has no batch axes stays unbroadcast.
        """

        def broadcast(leaf: Array, event_ndim: int) -> Array:
            shape = batch + leaf.shape[leaf.ndim - event_ndim :]
            is_shared = keep_shared and leaf.ndim == event_ndim == 2
            return leaf if is_shared or leaf.shape == shape else jnp.broadcast_to(leaf, shape)

        return self._replace(
            **{k: broadcast(x, self._constraints[k].event_ndim) for k, x in self.parameters.items()}
        )

    def map_batch(self, function: BatchFunction) -> Self:
        """Apply `function` to each array that starts with the batch axes."""

        def map_child(name: str, child: Any) -> Any:
            if isinstance(child, DistributionCore):
                return child.map_batch(function)
            is_shared = child.ndim == self._constraints[name].event_ndim == 2
            return child if is_shared else function(child)

        return self._replace(**{name: map_child(name, x) for name, x in self.parameters.items()})

    def _split_rows(self) -> tuple[PyTree, Callable[[PyTree], Any]]:
        """Return arrays that start with the batch axes, and a constructor that takes their rows."""
        return self.broadcast_to(self.batch_shape, keep_shared=False), lambda rows: rows

    @property
    def _layer_width(self) -> int:
        """How many logits a batch element computes lazily, from the first of those arrays."""
        return 0

    # Support

    @property
    def is_discrete(self) -> bool:
        """Whether `log_prob` is a log-probability, and not a log-density."""
        return False

    @property
    def open_bounds(self) -> tuple[float, ...]:
        """Which of 0 and 1 are bounds of the support where the density may vanish or diverge."""
        return sum((d.open_bounds for d in self._inner_distributions()), ())

    @property
    def has_atom_at_zero(self) -> bool:
        """Whether it has a point mass at 0, and a density elsewhere."""
        return any(d.has_atom_at_zero for d in self._inner_distributions())

    @property
    def period(self) -> Array | float | None:
        """The period of `log_prob` in each coordinate, or None if it is not periodic.

        Tails, quantiles and samples are those of the period within `support_bounds`. The mean is
        the mean direction, and the other moments are those of the angle from it.
        """
        return None

    def support_bounds(self) -> tuple[Array | float, Array | float]:
        """Return the lower and upper bounds of the support, for scalar events."""
        return self._bounds()

    def _bounds(self) -> tuple[Array | float, Array | float]:
        return -math.inf, math.inf

    def in_support(self, x: Points) -> Bool[Array, "*points"]:
        """Return whether each event of the array `x` is in the support."""
        low, high = self._bounds()
        is_inside = jnp.isfinite(x) & (x >= low) & (x <= high)
        return is_inside & (x == jnp.floor(x)) if self.is_discrete else is_inside

    def _interior_point(self) -> Array | float:
        """Return a placeholder for points outside the support, to keep their gradients finite."""
        return 0.0

    def read_points(self, x: Numbers, name: str = "x") -> Points:
        """Convert `x` to an array of events, and check its shape. Errors call it `name`."""
        ndim = len(self.event_shape)
        if self.fitted_columns:
            labels = get_axis_labels(x, -1 if ndim else 1)
            check_same_columns(labels, name, self.fitted_columns)
        check_support_bounds(x, name, self.open_bounds)
        points = to_device(read_samples(x, name, ndim, self.float_type), may_compile=True)
        if points.ndim < ndim or points.shape[points.ndim - ndim :] != self.event_shape:
            raise ValueError(
                f"`{name}` must end in the event shape {self.event_shape}, but it has shape "
                f"{points.shape}."
            )
        leading_shape = points.shape[: points.ndim - ndim]
        broadcast_batches(**{name: leading_shape, type(self).__name__: self.batch_shape})
        return points

    # Log-density

    @abstractmethod
    def _log_density(self, x: Points) -> Float[Array, "*points"]:
        """The formula of `log_prob` inside the support."""
        raise self._make_not_implemented_error("density")

    def unchecked_log_prob(self, x: Points) -> Float[Array, "*points"]:
        """`log_prob` with no conversion or checks, for use inside compiled code."""
        if self._log_density_checks_support:
            return self._log_density(x)
        ndim = len(self.event_shape)
        is_inside = self.in_support(x) | jnp.isnan(x).any(tuple(range(-ndim, 0)))
        x = jnp.where(add_axes(is_inside, ndim), x, self._interior_point())
        return jnp.where(is_inside, self._log_density(x), -jnp.inf)

    def _marginal_log_prob(self, x: Points) -> Float[Array, "*points"]:
        """`unchecked_log_prob` with the NaN coordinates of `x` integrated out."""
        if self.event_shape:
            raise ValueError(
                'missing="marginalize" supports scalar families, Gaussians, and `Independent` and '
                f"`Mixture` of those, not {type(self).__name__}."
            )
        is_missing = jnp.isnan(x)
        safe_x = jnp.where(is_missing, self._interior_point(), x)
        return jnp.where(is_missing, 0, self.unchecked_log_prob(safe_x))

    def _map_log_probs[Result](self, function: Callable[[Array], Result], rows: Data) -> Result:
        """For one batch axis, apply `function` to the (batch, rows) log-densities, in blocks."""
        width = math.prod(self.batch_shape + self.event_shape)
        return map_rows(lambda x: function(self.unchecked_log_prob(x[:, None]).T), rows, width)

    def _make_not_implemented_error(self, feature: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {feature}.")


@compiled("formula", "trailing_ndim")
def evaluate_formula(
    d: DistributionCore, formula: Callable[..., Array], trailing_ndim: int, *points: Array
) -> Array:
    """Return `formula(d, *points)`, compiled and upcast, with NaN for invalid batch elements.

    `formula` is a key of the compilation cache, so pass an unbound method or a module-level
    function, not a new closure. Its result has `trailing_ndim` axes after the batch axes.
    """
    dtype = compute_dtype(d, points)

    def compute(d: DistributionCore, *points: Array) -> Array:
        value = formula(d.cast(dtype), *(x.astype(dtype) for x in points))
        return mask_invalid(value, d.is_valid(), trailing_ndim)

    if trailing_ndim or d._layer_width:  # these keep the explicit axes of their events or blocks
        return compute(d, *points)
    batches = ((x, x.shape[: x.ndim - len(d.event_shape)]) for x in points)
    return with_batch_sharding(compute, (d, d.batch_shape), *batches)
