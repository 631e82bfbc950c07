"""`log_prob(x, missing="marginalize")`."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.helpers import assert_all_finite, assert_close

NAN = np.nan
LOC = np.array([[0.0, 1.0, -2.0], [3.0, 0.0, 1.0]])
ROOT = np.random.default_rng(0).normal(size=(2, 3, 3))
COV = ROOT @ ROOT.mT + np.eye(3)
SCALE = np.sqrt(np.diagonal(COV, axis1=1, axis2=2))
ROWS = np.array([[1, 2, 3], [NAN, 2, 3], [1, NAN, NAN], [NAN, NAN, NAN]])


def compute_reference(cov):
    """Return the marginal log-densities, of shape (rows, batch)."""

    def score(row, loc, cov):
        i = np.flatnonzero(~np.isnan(row))
        return stats.multivariate_normal(loc[i], cov[i][:, i]).logpdf(row[i]) if len(i) else 0

    return np.array([[score(row, *pair) for pair in zip(LOC, cov, strict=True)] for row in ROWS])


@pytest.mark.parametrize(
    ("d", "cov"),
    [
        (ji.MultivariateNormal(LOC, COV), COV),
        (ji.MultivariateNormal(LOC, precision=np.linalg.inv(COV[0])), COV[[0, 0]]),
        (ji.DiagonalNormal(LOC, SCALE), COV * np.eye(3)),
        (ji.Independent(ji.Normal(LOC, SCALE), 1), COV * np.eye(3)),
    ],
    ids=["full", "shared", "diagonal", "independent"],
)
def test_gaussian_matches_scipy(d, cov):
    expected = compute_reference(cov)
    assert_close(d.log_prob(ROWS[:, None], missing="marginalize"), expected)
    assert_close(d.log_prob(ROWS[1:3], missing="marginalize"), expected[1:3].diagonal())
    assert (d.log_prob([[[NAN, np.inf, 0]]] * 4, missing="marginalize") == -np.inf).all()


def test_mixture_matches_scipy_and_has_finite_gradients():
    d = ji.Mixture([0.3, 0.7], ji.MultivariateNormal(LOC, COV))
    expected = special.logsumexp(compute_reference(COV), 1, [0.3, 0.7])
    assert_close(d.log_prob(ROWS, missing="marginalize"), expected, atol=1e-6)
    assert_all_finite(jax.grad(lambda d: d.log_prob(ROWS, missing="marginalize").sum())(d))


def test_scalar_log_prob_of_a_missing_value_is_zero():
    for d, reference in (ji.Normal(1, 2), stats.norm(1, 2)), (ji.Gamma(2, 1), stats.gamma(2)):
        assert_close(d.log_prob([NAN, 3], missing="marginalize"), [0, reference.logpdf(3)])


def test_unsupported_family_raises_an_error_that_names_it():
    with pytest.raises(ValueError, match="Dirichlet"):
        ji.Dirichlet([1, 2]).log_prob([NAN, 0.5], missing="marginalize")
