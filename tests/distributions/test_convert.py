"""`as_distribution` preserves the density of a foreign object, or raises an error that names it."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinfo as ji
from tests.helpers import OptionalModule, assert_close

distrax, numpyro = OptionalModule("distrax"), OptionalModule("numpyro.distributions")
flowjax, bijections = OptionalModule("flowjax.distributions"), OptionalModule("flowjax.bijections")
paramax = OptionalModule("paramax")
X = np.array([0.3, 0.6])


def test_a_numpyro_transform_has_no_density_outside_its_codomain():
    root = numpyro.transforms.PowerTransform(0.5)
    d = ji.as_distribution(numpyro.TransformedDistribution(numpyro.Gamma(2.0, 3.0), root))
    expected = stats.nakagami(2, scale=(2 / 3) ** 0.5).logpdf([-1, 1])
    assert_close(d.log_prob([-1.0, 1.0]), expected)


@pytest.mark.parametrize("wrapper", ["non_trainable", "NonTrainable"])
def test_flowjax_families_and_non_trainable_parts(wrapper):
    wrap, ones = getattr(paramax, wrapper), jnp.ones(2)
    affine = bijections.Affine(ones, 2 * ones)
    normal = flowjax.Normal(0 * ones, ones)
    flow = flowjax.Transformed(normal, bijections.Chain([affine]))
    equinox = pytest.importorskip("equinox")
    parts = lambda d: d.base_dist, lambda d: d.bijection, lambda d: d.bijection.bijections[0]
    cases = [
        (wrap(flowjax.Gamma(2 * ones, 3 * ones)), stats.gamma(2, scale=3)),
        (wrap(flowjax.Beta(2 * ones, 3 * ones)), stats.beta(2, 3)),
        (wrap(flowjax.LogNormal(0 * ones, 2 * ones)), stats.lognorm(2)),
        (wrap(flow), stats.norm(1, 2)),
        *((equinox.tree_at(get, flow, replace_fn=wrap), stats.norm(1, 2)) for get in parts),
    ]
    for d, reference in cases:
        assert_close(ji.as_distribution(d).log_prob(X), reference.logpdf(X).sum())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: numpyro.Geometric(1.0), "numpyro's GeometricProbs"),
        (lambda: distrax.Deterministic(1.0, atol=0.1), "Deterministic: `atol`"),
        (lambda: distrax.Deterministic(1.0, rtol=0.1), "Deterministic: .*`rtol`"),
    ],
)
def test_unsupported_parameters_raise_an_error_that_names_them(build, message):
    with pytest.raises(ValueError, match=message):
        ji.as_distribution(build())
