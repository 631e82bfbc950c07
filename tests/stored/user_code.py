"""A user's own functions and classes. The fixtures refer to them by this module's path."""

import dataclasses

import jax.numpy as jnp

import jaxinfo as ji


def predict_line(params, x):
    return ji.Normal(params["slope"] * x + params["intercept"], jnp.exp(params["log_scale"]))


def compute_ridge_prior(strength, params):
    return -strength * params["slope"] ** 2


def compute_location_prior(hyperprior, d):
    return hyperprior.log_prob(d.loc)


@dataclasses.dataclass
class ScalePrior:
    """A callable that is not hashable, and holds an array."""

    rate: object

    def __call__(self, d):
        return -self.rate * d.scale


class Gumbel(ji.Distribution):
    _constraints = {"loc": ji.constraints.real, "scale": ji.constraints.positive}

    def __init__(self, loc, scale):
        self._set_parameters(loc=loc, scale=scale)

    def _log_density(self, x):
        z = (x - self.loc) / self.scale
        return -z - jnp.exp(-z) - jnp.log(self.scale)
