"""A Gaussian over named parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxinfo._core.arrays import Numbers, Shape
from jaxinfo._core.pytrees.unflatten import unflatten
from jaxinfo.distributions.multivariate_normal import MultivariateNormal
from jaxinfo.distributions.normal import Normal


class NamedNormal(MultivariateNormal, builtin=True):
    """A `MultivariateNormal` over the leaves of a pytree, concatenated in JAX's order.

    `posterior["name"]` is short for `posterior.marginals["name"]`.

    Example:
        >>> def log_joint(p):
        ...     return -((p["a"] - 1) ** 2 + (p["b"] - p["a"]) ** 2) / 2
        >>> posterior = ji.bayes.laplace(log_joint, {"a": 0.0, "b": 0.0}).posterior
        >>> print(f"{posterior['b'].loc:.2f} {posterior['b'].scale:.2f}")
        1.00 1.41
        >>> posterior.unflatten(posterior.sample(jax.random.key(0), 100))["a"].shape
        (100,)
    """

    structure: Any
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, d: Any, structure: Any, shapes: tuple[Shape, ...]) -> "NamedNormal":
        """Return `d` over a pytree with this structure, whose leaves have these shapes."""
        return super().unchecked(**d.parameters).with_static(structure=structure, shapes=shapes)

    @classmethod
    def unchecked(cls, **children: PyTree) -> Any:
        """A derived distribution, such as a marginal, has other coordinates and so no names."""
        return MultivariateNormal.unchecked(**children)

    def unflatten(self, vectors: Numbers) -> PyTree:
        """Convert vectors on the last axis, such as samples, to a pytree like `start`."""
        return unflatten(self.read_points(vectors, "vectors"), self.structure, self.shapes)

    @property
    def marginals(self) -> PyTree:
        """A pytree like `start`, with a `Normal` for each scalar. It has no correlations."""
        moments = self.loc, jnp.sqrt(self.variance())
        return jax.tree.map(Normal, *(unflatten(x, self.structure, self.shapes) for x in moments))

    def __getitem__(self, index: Any) -> Any:
        return self.marginals[index] if isinstance(index, str) else super().__getitem__(index)
