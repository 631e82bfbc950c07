"""The base class of `Truncated` and `ZeroInflated`, which wrap a scalar `base` of any family."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import (
    Data,
    Numbers,
    RowWeights,
    Shape,
    compute_dtype,
    is_traced,
    logical_and_all,
)
from jaxinfo._core.checks import broadcast_batches
from jaxinfo._core.constraints import Constraint
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions.base import Distribution, PerBatch


class ModifiedDistribution(Distribution):
    """The leaves in `_constraints` have the batch shape of `base`."""

    _log_density_checks_support = True

    base: Distribution

    def _set_base(self, base: Distribution, **values: Numbers) -> None:
        if not isinstance(base, Distribution) or base.event_shape:
            raise TypeError(
                f"`base` must be a distribution of scalars, such as ji.Gamma(2, 1), not "
                f"{base!r:.60}. To fit a family, use `{type(self).__name__}.of`."
            )
        parameters = self._read_parameters(compute_dtype(base, values), **values)
        shapes = {name: leaf.shape for name, leaf in parameters.items()}
        batch = broadcast_batches(base=base.batch_shape, **shapes)
        self._store(self._wrap_base(base, **parameters).broadcast_to(batch).parameters)

    @classmethod
    def _wrap_base(cls, base: Distribution, **parameters: Array) -> Self:
        return cls.unchecked(base=base, **parameters)

    @classmethod
    @abstractmethod
    def _derive_traits(cls, base: fit_hooks.FitTraits) -> fit_hooks.FitTraits:
        """Derive the traits of the wrapper from those of its base."""

    @property
    def _array_parameters(self) -> dict[str, Array]:
        return {name: self.parameters[name] for name in self._constraints}

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    def broadcast_to(self, batch: Shape, keep_shared: bool = True) -> Self:
        parameters = {
            name: jnp.broadcast_to(leaf, batch) for name, leaf in self._array_parameters.items()
        }
        return self._replace(base=self.base.broadcast_to(batch, keep_shared), **parameters)

    def is_valid(self) -> Bool[Array, "*batch"]:
        parameters = (
            self._constraints[name].is_satisfied(leaf)
            for name, leaf in self._array_parameters.items()
        )
        return logical_and_all(self.base.is_valid(), *parameters)

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Array]) -> Self:
        raise TypeError(f"Pass the base family too, as in {cls.__name__}.of(ji.Gamma).")

    def off_boundary(self) -> Self:
        return self._replace(base=fit_hooks.off_boundary(self.base))

    def with_parameter(self, name: str, value: Array) -> tuple[Self, str]:
        if name in self._constraints:
            return fit_hooks.set_leaf(self, name, value), name
        base, leaf = fit_hooks.with_parameter(self.base, name, value)
        return self._replace(base=base), leaf

    def _apply_wrapper_step(self, step: dict[str, PyTree]) -> Self:
        return self

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        base = fit_hooks.displaced(self.base, step["base"])
        return self._apply_wrapper_step(step)._replace(base=base)

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        base = fit_hooks.displaced_separately(self.base, step["base"])
        return self._apply_wrapper_step(step)._replace(base=base)

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array] | None:
        return fit_hooks.centre_and_spread(self.base, data, weights)

    def rescaled(self, shift: Array, factor: Array) -> Self:
        return self._replace(base=fit_hooks.rescaled(self.base, shift, factor))

    def widths(self) -> PerBatch | None:
        return fit_hooks.widths(self.base)

    def cluster_features(self, data: Data) -> Float[Array, "rows ..."]:
        return fit_hooks.cluster_features(self.base, data)

    def known_fisher_information(self) -> None:
        """The Fisher information of the base does not apply to the wrapper."""


@dataclass(frozen=True, eq=False)
class ModifiedFamily:
    """The instances of `kind` whose base is from `family`. `fit` accepts it in place of a class."""

    kind: type[ModifiedDistribution]
    family: "FamilyLike"
    parameters: dict[str, Numbers]  # of `kind`, such as the bounds of a `Truncated`

    def __post_init__(self) -> None:
        family, name = self.family, self.kind.__name__
        if not is_family(family):
            raise TypeError(
                f"`family` must be a class such as ji.Gamma, not {family!r:.60}. A mixture goes "
                f"outside, as in Mixture.of({name}.of(ji.Gamma), 2)."
            )
        if self.fit_traits.row_ndim or (isinstance(family, Distribution) and family.batch_shape):
            raise TypeError(
                f"`family` must be one family of scalars, not {get_family_name(family)}."
            )

    @property
    def fit_traits(self) -> fit_hooks.FitTraits:
        return self.kind._derive_traits(fit_hooks.traits(self.family))

    def parameter_constraints(self) -> dict[str, Constraint]:
        return self.family.parameter_constraints() | self.kind.parameter_constraints()

    def template(self, data: Data, fixed: dict[str, Array]) -> ModifiedDistribution:
        base: Any = self.family
        base = base if isinstance(base, Distribution) else fit_hooks.template(base, data, fixed)
        parameters = self.kind._read_parameters(data.dtype, **self.parameters)
        return self.kind._wrap_base(base, **parameters)

    def __repr__(self) -> str:
        parts = [get_family_name(self.family)]
        for name, value in self.parameters.items():
            is_fixed = not self.kind._constraints[name].to_free
            if is_fixed and (is_traced(self.parameters) or np.isfinite(value)):
                parts.append(f"{name}={value}")
        return f"{self.kind.__name__}.of({', '.join(parts)})"


FamilyLike = type[Distribution] | Distribution | ModifiedFamily


def is_family(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, Distribution | ModifiedFamily)


def get_family_name(family: FamilyLike) -> str:
    if isinstance(family, ModifiedDistribution):
        return f"{type(family).__name__}({get_family_name(family.base)})"
    if isinstance(family, ModifiedFamily):
        return repr(family)
    return (family if isinstance(family, type) else type(family)).__name__


def with_unscaled_steps(traits: fit_hooks.FitTraits, **changes: Any) -> fit_hooks.FitTraits:
    """The base preconditions its steps by its Fisher information, which is not the wrapper's."""
    return replace(traits, steps_are_scaled=False, **changes)
