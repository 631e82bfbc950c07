"""The methods through which `fit` uses a family, and their defaults."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxinfo._core.arrays import Data, RowWeights
from jaxinfo.distributions._base.core import DistributionCore, PerCoordinate
from jaxinfo.distributions._base.initialization import make_default, search_grid


@dataclass(frozen=True)
class FitTraits:
    """The type of a family's `fit_traits` attribute.

    Attributes:
        data_must_be: completes the error message "`data` must be ...".
        row_ndim: the number of axes of one row of data.
        estimate_is_exact: whether `_estimate` is the maximum-likelihood fit. Mixtures then use EM.
        smoothness: of the log-likelihood in the parameters, where one equals a data point.
        may_fix: the parameters that can be fixed without changing the optimum of the others.
        steps_are_scaled: false if `_displaced` is not preconditioned by the Fisher information.
            It is ignored for a user-defined family, whose fit always computes a preconditioner.
    """

    data_must_be: str = "finite"
    row_ndim: int = 0
    estimate_is_exact: bool = False
    smoothness: Literal["smooth", "kinked", "jumping"] = "smooth"
    may_fix: tuple[str, ...] = ()
    steps_are_scaled: bool = True


class FitMixin(DistributionCore):
    """The hooks of `fit`, which every `Distribution` inherits. Overriding them is optional."""

    fit_traits: Any = FitTraits()
    """A `FitTraits`: a class attribute, or a property if it depends on the instance."""

    @classmethod
    def template(cls, data: Data, fixed: dict[str, Array]) -> Self:
        """Return an instance with only the parameters that are not estimated, such as a count."""
        if cls._estimate is FitMixin._estimate:
            return make_default(cls, data.dtype)
        return cls.unchecked()

    def can_fit(self, data: Data) -> Bool[Array, "rows ..."]:
        """Return which rows, or entries, have a finite likelihood at all trainable parameters."""
        return self.in_support(data)

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        """Return the initial distribution of a fit. `self` is a template, and `weights` sum to 1.

        The default searches a small grid of parameters, made of the data's center and scale.
        """
        return search_grid(self, data, weights)

    def off_boundary(self) -> Self:
        """Return a nearby distribution with no parameter on a boundary, as a probability of 0."""
        return self

    def with_parameter(self, name: str, value: Array) -> tuple[Self, str]:
        """Return a copy with one parameter set, and the name of the leaf that stores it."""
        return set_leaf(self, name, value), name

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        """Apply `step`, which has the structure of `unconstrain()`, to the parameters.

        Fits optimize in these coordinates. For a built-in family their Fisher information is near
        the identity. For any other the fit computes it, so their scale does not matter.
        """
        return self.constrain(jax.tree.map(jnp.add, self.unconstrain(), step))

    def displaced_separately(self, step: dict[str, PyTree]) -> Self:
        """Like `_displaced`, but each parameter depends only on its own step, for `fixed`."""
        return self._displaced(step)

    def centre_and_spread(self, data: Data, weights: RowWeights) -> tuple[Array, Array] | None:
        """Return the shift and scale that standardize `data`, for a family with `rescaled`."""
        return None

    def rescaled(self, shift: Array, factor: Array) -> Self:
        """Return the distribution of shift + factor·X. The default raises `NotImplementedError`."""
        raise self._make_not_implemented_error("change of units")

    def widths(self) -> PerCoordinate | None:
        """Return each coordinate's scale given the others, if the likelihood can diverge at 0.

        The variance floor acts on these. They are relative to the mean, unless the family
        overrides `rescaled`.
        """
        return None

    def cluster_features(self, data: Data) -> Float[Array, "rows ..."]:
        """Return the features that k-means clusters to initialize a mixture."""
        return data

    def known_fisher_information(self) -> Float[Array, "parameters parameters"] | None:
        """Return the Fisher information, if it has a closed form and the KL divergence has none."""
        return None


def set_leaf[Family: DistributionCore](d: Family, name: str, value: Array) -> Family:
    """Return `d` with `value` broadcast into the leaf `name`.

    Raises:
        ValueError: if `d` has no such leaf.
    """
    if name not in d.parameters:
        raise ValueError(f"`fixed` names {name!r}, which is not one of {list(d.parameters)}.")
    leaf = d.parameters[name]
    return d._replace(**{name: jnp.broadcast_to(value, leaf.shape).astype(leaf.dtype)})
