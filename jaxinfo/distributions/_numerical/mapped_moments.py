"""The entropy and moments of f(X): for an affine f, or for normal coordinates."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfo._core.arrays import get_last_axes
from jaxinfo._kernels.quadrature.normal_expectations import compute_normal_expectation
from jaxinfo.bijectors import Affine, Bijector, Exp, Sigmoid, Tanh
from jaxinfo.distributions.base import Distribution, PerBatch, PerCoordinate
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.log_normal import LogNormal


class MappedMoments(Distribution):
    base: Distribution
    bijector: Bijector

    def _sum_over_event(self, log_det: Array) -> Array:
        return log_det.sum(get_last_axes(len(self.base.event_shape) - self.bijector.event_ndim))

    @property
    def _has_normal_coordinates(self) -> bool:
        inner = self.base
        while isinstance(inner, Independent):
            inner = inner.base
        return isinstance(inner, Gaussian) and isinstance(self.bijector, Exp | Tanh | Sigmoid)

    def _get_normal_coordinates(self, quantity: str) -> tuple[PerCoordinate, PerCoordinate]:
        """Return the mean and standard deviation of each normal coordinate of the base."""
        if not self._has_normal_coordinates:
            raise self._make_not_implemented_error(
                f"{quantity} for this base and bijector: average over samples"
            )
        loc, scale = jnp.broadcast_arrays(self.base._mean(), self.base._stddev())
        return loc, scale

    @property
    def has_entropy(self) -> bool:
        is_affine = isinstance(self.bijector, Affine)
        return self._has_normal_coordinates or (is_affine and self.base.has_entropy)

    def _entropy(self) -> PerBatch:
        if not self.has_entropy:
            return super()._entropy()
        if isinstance(f := self.bijector, Affine):
            log_det = jnp.log(jnp.abs(f.scale))
        else:
            log_det = compute_normal_expectation(
                lambda x: f.forward_and_log_det(x)[1], *self._get_normal_coordinates("entropy")
            )
        return self.base._entropy() + self._sum_over_event(log_det)

    def _mean(self) -> PerCoordinate:
        if isinstance(f := self.bijector, Affine):
            return f.forward(self.base._mean())
        loc, scale = self._get_normal_coordinates("mean")
        if isinstance(f, Exp):
            return LogNormal.unchecked(loc=loc, scale=scale)._mean()
        return compute_normal_expectation(f.forward, loc, scale)

    def _variance(self) -> PerCoordinate:
        if isinstance(f := self.bijector, Affine):
            return jnp.square(self._stddev())
        loc, scale = self._get_normal_coordinates("variance")
        if isinstance(f, Exp):
            return LogNormal.unchecked(loc=loc, scale=scale)._variance()
        mean = self._mean()
        return compute_normal_expectation(lambda x: jnp.square(f.forward(x) - mean), loc, scale)

    def _stddev(self) -> PerCoordinate:
        if isinstance(f := self.bijector, Affine):
            return jnp.abs(f.scale) * self.base._stddev()
        return super()._stddev()

    def _circular_moments(self, center: PerCoordinate) -> Array:
        f = self.bijector
        sine, cosine, second, third, fourth = self.base._circular_moments(f.inverse(center))
        sign = jnp.sign(f.parameters["scale"])
        return jnp.stack([sign * sine, cosine, second, sign * third, fourth])

    def _mode(self) -> PerCoordinate:
        if not isinstance(self.bijector, Affine):
            raise self._make_not_implemented_error(
                "mode for this bijector: `transformed_mode` maps that of the base"
            )
        return self.bijector.forward(self.base._mode())

    def _covariance(self) -> Float[Array, "*batch dim dim"]:
        if isinstance(f := self.bijector, Affine):
            return f.scale[..., None] * self.base._covariance() * f.scale[..., None, :]
        base = self.base.simplify()
        if not isinstance(base, Gaussian) or base.get_whitening_transform().whitener is not None:
            raise self._make_not_implemented_error(
                "covariance for this base and bijector: average over samples"
            )
        return super()._covariance()
