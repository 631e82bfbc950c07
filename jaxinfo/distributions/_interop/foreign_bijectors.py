"""Adapt the bijectors of distrax, NumPyro and FlowJAX, matched by class name and not imported."""

import sys
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PyTree

from jaxinfo._core.arrays import (
    add_axes,
    get_last_axes,
    is_traced,
    logical_and_all,
    to_device,
    upcast_half,
)
from jaxinfo._core.tracing.closures import StaticKey, as_static
from jaxinfo.bijectors import Affine, Bijector, Exp, Sigmoid, Tanh, Values

_BASE_CLASSES = {"distrax": "Bijector", "numpyro": "Transform", "flowjax": "AbstractBijection"}
# These cache copies and determinants of their parameters, which training would make inconsistent,
# so they are rebuilt from their constructors' arguments.
_DISTRAX_ARGUMENTS = {
    "DiagLinear": ("diag",),
    "DiagPlusLowRankLinear": ("diag", "u_matrix", "v_matrix"),
    "ScalarAffine": ("shift", "scale"),
    "TriangularLinear": ("matrix", "is_lower"),
    "UnconstrainedAffine": ("matrix", "bias"),
}


def get_library_and_name(cls: type) -> tuple[str, str]:
    return cls.__module__.partition(".")[0], cls.__name__


def distribute_non_trainable(obj: Any) -> Any:
    """Move each `paramax.NonTrainable` around a module onto that module's arrays."""
    if get_library_and_name(type(obj))[0] not in ("flowjax", "paramax"):
        return obj
    paramax = sys.modules["paramax"]

    def is_wrapped_module(node: Any) -> bool:
        return (
            isinstance(node, paramax.NonTrainable)
            and get_library_and_name(type(node.tree))[0] == "flowjax"
        )

    def distribute(node: Any) -> Any:
        if not is_wrapped_module(node):
            return node
        return paramax.non_trainable(distribute_non_trainable(node.tree))

    return jax.tree.map(distribute, obj, is_leaf=is_wrapped_module)


def _get_library(obj: Any) -> str:
    for library, name in map(get_library_and_name, type(obj).__mro__):
        if _BASE_CLASSES.get(library) == name:
            return library
    raise TypeError(
        "`bijector` must be an instance from jaxinfo.bijectors, distrax, NumPyro or FlowJAX, not "
        f"{obj!r:.80}."
    )


def get_event_ndim(obj: Any) -> int:
    """Return the number of event axes of the input of any library's bijector."""
    if isinstance(obj, Bijector):
        return obj.event_ndim
    obj = distribute_non_trainable(obj)
    if (library := _get_library(obj)) == "flowjax":
        return len(obj.shape)
    return obj.event_ndims_in if library == "distrax" else obj.domain.event_dim


def flatten_chain(obj: Any, is_inverted: bool = False) -> list[Bijector]:
    """Return a chain's bijectors in order of application, as jaxinfo's own where possible."""
    if isinstance(obj, Bijector):
        return [obj]
    obj = distribute_non_trainable(obj)
    if _get_library(obj) == "flowjax" and obj.cond_shape is not None:
        raise ValueError("`bijector` is conditional. Wrap it in one that supplies the condition.")
    match get_library_and_name(type(obj)):
        case "distrax", "Chain" | "LowerUpperTriangularAffine":
            parts = obj.bijectors[::-1]
        case "numpyro", "ComposeTransform":
            parts = obj.parts
        case "flowjax", "Chain":
            parts = obj.bijections
        case "distrax", "Block":
            parts = [obj.bijector]
        case "numpyro", "IndependentTransform":
            parts = [obj.base_transform]
        case "distrax", "Inverse":
            return flatten_chain(obj.bijector, not is_inverted)
        case _:
            return [(not is_inverted and _to_native(obj)) or Foreign(obj, is_inverted)]
    return [
        x for part in parts[:: -1 if is_inverted else 1] for x in flatten_chain(part, is_inverted)
    ]


def _to_native(obj: Any) -> Bijector | None:
    match get_library_and_name(type(obj)):
        case ("distrax" | "flowjax", "Tanh"):
            return Tanh()
        case ("distrax" | "flowjax", "Sigmoid") | ("numpyro", "SigmoidTransform"):
            return Sigmoid()
        case ("flowjax", "Exp") | ("numpyro", "ExpTransform"):
            return Exp()
        case "distrax", "ScalarAffine":
            return Affine(obj.shift, obj.scale)
        case "numpyro", "AffineTransform":
            return Affine(obj.loc, obj.scale)
    return None


def _is_leaf(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray)
    return is_traced(x) or (is_array and jnp.issubdtype(x.dtype, jnp.floating))


def _as_static_leaf(x: Any) -> StaticKey:
    """Permutations and masks are static, since `jax.grad` rejects integer leaves."""
    if not isinstance(x, jax.Array | np.ndarray) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return as_static(x)
    return StaticKey(to_device(x), (x.shape, x.dtype.name, np.asarray(x).tobytes()))


class Foreign(Bijector):
    """Another library's bijector, with its floating arrays as the leaves in `arrays`."""

    arrays: list[Array]
    library: str
    is_inverted: bool
    constructor: type | None
    structure: Any
    # For each original leaf: a constant, or an array's rank, with its dtype if not floating.
    slots: tuple[StaticKey | tuple[int, np.dtype | None], ...]

    def __init__(self, obj: Any, is_inverted: bool):
        library, name = get_library_and_name(type(obj))
        names = _DISTRAX_ARGUMENTS.get(name, ()) if library == "distrax" else ()
        leaves, structure = jax.tree.flatten({k: getattr(obj, k) for k in names} if names else obj)

        def describe_slot(x: Array) -> tuple[int, np.dtype | None]:
            return x.ndim, None if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype

        self._store(
            {"arrays": [to_device(x) for x in leaves if _is_leaf(x)]},
            library=_get_library(obj),
            event_ndim=get_event_ndim(obj),
            is_inverted=is_inverted,
            constructor=type(obj) if names else None,
            structure=structure,
            slots=tuple(describe_slot(x) if _is_leaf(x) else _as_static_leaf(x) for x in leaves),
        )

    def original(self) -> Any:
        """Rebuild the other library's object from `arrays`."""
        arrays = iter(self.arrays)

        def next_array(ndim: int, dtype: np.dtype | None) -> Array:
            if (x := next(arrays)).ndim != ndim:
                raise ValueError("These bijectors came out of `jax.vmap`. Use them inside one too.")
            return x if dtype is None or x.dtype == dtype else x.astype(dtype)

        leaves = (x.value if isinstance(x, StaticKey) else next_array(*x) for x in self.slots)
        obj = jax.tree.unflatten(self.structure, leaves)
        return self.constructor(**obj) if self.constructor else obj

    def forward_and_log_det(self, x: Values) -> tuple[Values, Values]:
        return self._apply(x, self.is_inverted)

    def inverse_and_log_det(self, y: Values) -> tuple[Values, Values]:
        return self._apply(y, not self.is_inverted)

    def _forward(self, x: Values) -> Values:
        return self.forward_and_log_det(x)[0]

    def _inverse(self, y: Values) -> Values:
        return self.inverse_and_log_det(y)[0]

    def _apply(self, x: Values, is_inverse: bool) -> tuple[Values, Values]:
        obj = self.original()
        if self.library == "distrax":
            return obj.inverse_and_log_det(x) if is_inverse else obj.forward_and_log_det(x)
        if self.library == "numpyro":
            y = obj.inv(x) if is_inverse else obj(x)
            log_det = obj.log_abs_det_jacobian(*((y, x) if is_inverse else (x, y)))
            return y, -log_det if is_inverse else log_det
        method = obj.inverse_and_log_det if is_inverse else obj.transform_and_log_det

        def apply_batched(x: Values) -> tuple[Values, Values]:  # FlowJAX takes no batch
            return method(x) if x.ndim <= self.event_ndim else jax.vmap(apply_batched)(x)

        return apply_batched(x)

    def misses(self, y: Values) -> Bool[Array, "..."]:
        detached, y = lax.stop_gradient((self, y))
        x = detached.inverse(y)
        is_outside = ~jnp.isfinite(x).all(get_last_axes(self.event_ndim))
        if self.library == "numpyro":  # whose inverse may be finite outside the codomain
            is_outside |= ~detached.original().codomain(y)
        is_outside = add_axes(is_outside, self.event_ndim + y.ndim - x.ndim)
        return jnp.isinf(y) | (
            is_outside & ~jnp.isnan(y).any(get_last_axes(self.event_ndim), keepdims=True)
        )

    def is_valid(self) -> Bool[Array, ""]:
        return logical_and_all(
            jnp.ones((), bool),
            *(~jnp.isnan(x).any() for x in self._get_trainable_arrays().values()),
        )

    def _get_trainable_arrays(self) -> dict[str, Array]:
        types = (
            describe_slot[1]
            for describe_slot in self.slots
            if not isinstance(describe_slot, StaticKey)
        )
        return {str(i): self.arrays[i] for i, dtype in enumerate(types) if dtype is None}

    def unconstrain(self) -> dict[str, PyTree]:
        return jax.tree.map(upcast_half, self._get_trainable_arrays())

    def constrain(self, raw: dict[str, PyTree]) -> Self:
        return self._replace(arrays=[raw.get(str(i), x) for i, x in enumerate(self.arrays)])

    def cast(self, dtype: DTypeLike) -> Self:
        return self.constrain(
            {name: x.astype(dtype) for name, x in self._get_trainable_arrays().items()}
        )
