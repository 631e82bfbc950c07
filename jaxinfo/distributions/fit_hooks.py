"""The hooks of `fit` as functions, and helpers for a family that wraps another.

Each function with the name of a hook calls that method of its first argument. `estimate` and
`displaced` call `_estimate` and `_displaced`.
"""

from typing import Any

from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Data, RowWeights
from jaxinfo.distributions._base.core import PerCoordinate
from jaxinfo.distributions._base.fitting import FitMixin
from jaxinfo.distributions._base.fitting import FitTraits as FitTraits
from jaxinfo.distributions._base.fitting import set_leaf as set_leaf

_HOOK_NAMES = {name for name in vars(FitMixin) if not name.startswith("__")} - {"is_builtin"}


def wrapper[Family: FitMixin](cls: type[Family]) -> type[Family]:
    """Decorate a family that wraps another distribution, and so must forward every hook.

    Raises:
        TypeError: if `cls` inherits the default of a hook.
    """
    overridden = {name for base in cls.__mro__ if base is not FitMixin for name in vars(base)}
    if missing := sorted(_HOOK_NAMES - overridden):
        raise TypeError(f"{cls.__name__} must pass {missing} on to the distribution that it wraps.")
    return cls


def has_scaled_steps(d: FitMixin) -> bool:
    """Return whether `_displaced` is known to be preconditioned by the Fisher information."""
    overrides_default = type(d)._displaced is not FitMixin._displaced
    return d.is_builtin and overrides_default and d.fit_traits.steps_are_scaled


def traits(family: Any) -> FitTraits:
    """Return the `fit_traits` of a family or a distribution."""
    return family.fit_traits


def template[Family: FitMixin](family: type[Family], data: Data, fixed: dict[str, Array]) -> Family:
    return family.template(data, fixed)


def can_fit(d: FitMixin, data: Data) -> Bool[Array, "rows ..."]:
    return d.can_fit(data)


def estimate[Family: FitMixin](d: Family, data: Data, weights: RowWeights) -> Family:
    return d._estimate(data, weights)


def off_boundary[Family: FitMixin](d: Family) -> Family:
    return d.off_boundary()


def with_parameter[Family: FitMixin](d: Family, name: str, value: Array) -> tuple[Family, str]:
    return d.with_parameter(name, value)


def displaced[Family: FitMixin](d: Family, step: dict[str, PyTree]) -> Family:
    return d._displaced(step)


def displaced_separately[Family: FitMixin](d: Family, step: dict[str, PyTree]) -> Family:
    return d.displaced_separately(step)


def centre_and_spread(d: FitMixin, data: Data, weights: RowWeights) -> tuple[Array, Array] | None:
    return d.centre_and_spread(data, weights)


def rescaled[Family: FitMixin](d: Family, shift: Array, factor: Array) -> Family:
    return d.rescaled(shift, factor)


def widths(d: FitMixin) -> PerCoordinate | None:
    return type(d).widths(d)  # a parameter of a user's family may have this name


def cluster_features(d: FitMixin, data: Data) -> Float[Array, "rows ..."]:
    return d.cluster_features(data)


def known_fisher_information(d: FitMixin) -> Float[Array, "parameters parameters"] | None:
    return d.known_fisher_information()
