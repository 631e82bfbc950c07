"""Families that users write, and wrappers around them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinfo as ji
from tests.families import Gumbel
from tests.helpers import assert_close


class HookedGumbel(Gumbel):
    """With every hook that the manual of 0.1.0 names."""

    def _sample(self, key, shape):
        return self.loc + self.scale * jax.random.gumbel(key, shape)

    def _mean(self):
        return self.loc + np.euler_gamma * self.scale

    def _entropy(self):
        return jnp.log(self.scale) + np.euler_gamma + 1

    def _bounds(self):
        return -np.inf, np.inf

    def _estimate(self, data, weights):
        mean = weights @ data
        return HookedGumbel(mean, jnp.sqrt(weights @ (data - mean) ** 2))

    def _displaced(self, step):
        return HookedGumbel(
            self.loc + self.scale * step["loc"], self.scale * jnp.exp(step["scale"])
        )


def test_family_with_custom_estimate_and_step_hooks():
    data = np.random.default_rng(0).gumbel(2e5, 4e4, 200)
    d = ji.fit(HookedGumbel, data).distribution
    peer = stats.gumbel_r(*stats.gumbel_r.fit(data))
    assert_close(
        [d.loc, d.scale, d.mean(), ji.entropy(d)], [*peer.args, peer.mean(), peer.entropy()], 1e-4
    )


class Logistic(ji.Distribution):
    """The example family of the manual."""

    _constraints = {"loc": ji.constraints.real, "scale": ji.constraints.positive}

    def __init__(self, loc, scale):
        self._set_parameters(loc=loc, scale=scale)

    def _log_density(self, x):
        return jax.scipy.stats.logistic.logpdf(x, self.loc, self.scale)

    def _sample(self, key, shape):
        return self.loc + self.scale * jax.random.logistic(key, shape)


class PoorlyScaledLogistic(Logistic):
    def _displaced(self, step):
        return PoorlyScaledLogistic(
            self.loc + 1e-7 * step["loc"], self.scale * jnp.exp(1e-4 * step["scale"])
        )


@pytest.mark.parametrize(
    "model", [Logistic(0, 1), Logistic, PoorlyScaledLogistic(0, 1)], ids=["start", "class", "hook"]
)
@pytest.mark.parametrize(("loc", "scale"), [(2e5, 4e4), (0, 1e-9), (-1e5, 1)])
@pytest.mark.slow
def test_family_without_hooks_fits_unscaled_data(model, loc, scale):
    data = np.random.default_rng(0).logistic(loc, scale, 2000)
    d = ji.fit(model, data).distribution
    standard = (np.float64(np.float32(data)) - loc) / scale
    expected = stats.logistic.fit(standard)
    assert_close((np.float64(d.loc) - loc) / scale, expected[0], 0, 1e-4 + 1e-7 * abs(loc) / scale)
    assert_close(d.scale / scale, expected[1], 2e-4)


@pytest.mark.slow
def test_mixture_of_a_family_without_hooks():
    data = np.random.default_rng(0).logistic([1e3, 9e3], [10, 300], (200, 2))
    d = ji.fit(ji.Mixture.of(Logistic(0, 1), 2), data.ravel(), restarts=2).distribution.components
    expected = np.transpose([stats.logistic.fit(column) for column in data.T])
    assert_close([np.sort(d.loc), np.sort(d.scale)], expected, 1e-3)


def test_independent_forwards_the_hooks_of_its_base():
    data = np.random.default_rng(0).uniform([0, 5], [2, 15], (100, 2))
    result = ji.fit(ji.Independent(ji.Uniform([-9, -9], 30), 1), data)
    assert_close(result.loss, np.log(np.ptp(data, axis=0)).sum())
    start = ji.Independent(ji.Laplace([0, 0], 1), 1)
    d = ji.fit(start, data, fixed={"loc": [1, 10]}).distribution.base
    assert_close(d.scale, np.abs(data - [1, 10]).mean(0), 1e-4)


def test_wrapper_must_forward_every_hook():
    with pytest.raises(TypeError, match=r"must pass .*'widths'"):
        ji.fit_hooks.wrapper(type("IncompleteWrapper", (HookedGumbel,), {}))


class CustomLaplace(Logistic):
    def _log_density(self, x):
        return -abs(x - self.loc) / self.scale - jnp.log(2 * self.scale)


@pytest.mark.slow
def test_undeclared_kink_is_detected():
    data = np.random.default_rng(0).laplace(1e4, 300, 501)
    result, scale = ji.fit(CustomLaplace, data), np.abs(data - np.median(data)).mean()
    assert_close(result.loss, 1 + np.log(2 * scale))
    assert_close(ji.standard_errors(result, data).loc, scale / 501**0.5, 0.01)
