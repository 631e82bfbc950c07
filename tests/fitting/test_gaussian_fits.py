"""Gaussians and their mixtures, fitted to raw measurements."""

import jax
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn import datasets, mixture

import jaxinfo as ji
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, f32

IRIS = f32(datasets.load_iris().data)
WINE = f32(datasets.load_wine().data)
CANCER = datasets.load_breast_cancer(as_frame=True).data
THREE_FULL = ji.Mixture.of(ji.MultivariateNormal, 3)


@pytest.mark.parametrize(
    ("model", "data", "optimum"),
    [
        (THREE_FULL, IRIS, -1.201237),
        (ji.MultivariateNormal, CANCER, 32.512944),
        (ji.MultivariateNormal(np.zeros(30), np.eye(30)), CANCER, 32.512944),
        (ji.Normal, CANCER["worst area"], -7.762567),
    ],
    ids=["iris", "breast cancer", "breast cancer from a distant start", "worst area"],
)
def test_known_optima(model, data, optimum):
    result = ji.fit(model, data)
    assert result.converged
    assert_close(-result.loss, optimum, rtol=0, atol=1e-4)
    assert_close(result.distribution.log_prob(data).mean(), optimum, rtol=0, atol=1e-4)
    assert_close(result.history[-1], result.loss, rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
@pytest.mark.slow
def test_wine_mixture_reaches_a_good_local_optimum(seed):
    key = None if seed is None else jax.random.key(seed)
    assert -ji.fit(THREE_FULL, WINE, key=key).loss >= -15.75


@pytest.mark.parametrize(
    ("family", "kind"), [(ji.DiagonalNormal, "diag"), (ji.IsotropicNormal, "spherical")]
)
@pytest.mark.slow
def test_diagonal_and_isotropic_mixtures_match_converged_scikit_learn(family, kind):
    data = np.float64(IRIS)
    options = {"tol": 1e-10, "reg_covar": 0, "n_init": 10, "max_iter": 5000, "random_state": 0}
    reference = mixture.GaussianMixture(3, covariance_type=kind, **options).fit(data)
    assert -ji.fit(ji.Mixture.of(family, 3), IRIS).loss >= reference.score(data) - 1e-5


def test_one_gaussian_is_the_sample_mean_and_covariance():
    data = np.float64(f32(CANCER))
    d = ji.fit(ji.MultivariateNormal, CANCER).distribution
    scales = np.outer(data.std(0), data.std(0))
    assert_close(d.loc, data.mean(0))
    assert_close_in_norm(d.cov / scales, np.cov(data.T, bias=True) / scales)


@pytest.mark.parametrize("factor", [[1e-6, 1, 1e3, 1e8], [1e-22] * 4, [1e22] * 4])
def test_mixture_fit_is_equivariant_to_column_scales(factor):
    unscaled, scaled = ji.fit(THREE_FULL, IRIS), ji.fit(THREE_FULL, f32((IRIS + 3) * factor))
    assert_close(scaled.loss - np.log(factor).sum(), unscaled.loss, rtol=0, atol=1e-4)
    assert_close(scaled.distribution.weights, unscaled.distribution.weights, 1e-4)
    actual, expected = scaled.distribution.components, unscaled.distribution.components
    assert_close(np.asarray(actual.loc) / factor - 3, expected.loc, rtol=0, atol=1e-4)
    assert_close_in_norm(np.asarray(actual.scale_tril) / np.c_[factor], expected.scale_tril, 1e-4)


@pytest.mark.parametrize("offset", [2e4, 1e6])
@pytest.mark.slow
def test_large_offset_preserves_the_variance(offset):
    data = f32(offset + 0.5 * np.random.default_rng(0).normal(size=(2000, 2)))
    d = ji.fit(ji.Mixture.of(ji.DiagonalNormal, 2), data).distribution
    assert_close(d.variance(), np.float64(data).var(0), 0.02)


def test_narrow_clusters_far_apart_are_not_widened():
    noise = np.random.default_rng(0).normal(size=(2, 500))
    data = f32(noise + np.c_[[0, 1e4]])
    d = ji.fit(ji.Mixture.of(ji.Normal, 2), data.ravel()).distribution.components
    assert_close(d.scale[d.loc.argsort()], np.float64(data).std(1), 1e-3)


@pytest.mark.slow
def test_mixture_converges_with_overlapping_components():
    data = f32(np.random.default_rng(0).normal(size=3000) + (np.arange(3000) < 1000))
    options = {"tol": 1e-11, "reg_covar": 0, "max_iter": 20_000, "random_state": 0}
    column = np.float64(data)[:, None]
    best = mixture.GaussianMixture(2, **options).fit(column).score(column)
    assert -ji.fit(ji.Mixture.of(ji.Normal, 2), data).loss >= best - 1e-5


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.02),
        optax.lbfgs(),
        optax.chain(optax.clip(1), optax.sgd(optax.cosine_decay_schedule(0.3, 5000), 0.5)),
    ],
    ids=["adam", "lbfgs", "sgd"],
)
@pytest.mark.slow
def test_optax_optimizers_reach_the_optimum(optimizer):
    result = ji.fit(THREE_FULL, IRIS, optimizer=optimizer, restarts=3)
    assert_close(-result.loss, -1.201237, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_adam_converges_from_a_distant_start():
    start = ji.MultivariateNormal(np.zeros(30), np.eye(30))
    result = ji.fit(start, CANCER, optimizer=optax.adam(0.01))
    assert_close(-result.loss, 32.512944, rtol=0, atol=1e-4)


def test_optimizer_takes_every_step():
    with pytest.warns(ji.ConvergenceWarning, match="max_steps"):
        result = ji.fit(ji.Normal(1, 2), IRIS[:, 0], optimizer=optax.sgd(0.0), max_steps=5)
    assert_close([result.distribution.loc, result.distribution.scale], [1, 2])
    assert (result.steps, result.status, result.history.shape) == (5, ji.Status.MAX_STEPS, (5,))


def test_constant_columns_are_floored_and_named():
    digits = datasets.load_digits(as_frame=True).data
    with pytest.warns(ji.ConvergenceWarning, match="pixel_0_0.*pixel_4_0.*pixel_4_7"):
        result = ji.fit(ji.MultivariateNormal, digits)
    assert_all_finite(result)
    assert result.status == ji.Status.FLOORED
    assert np.flatnonzero(result.floored).tolist() == [0, 32, 39]
    assert_close(result.distribution.variance(), digits.var(ddof=0), 1e-4, atol=1e-11)


@pytest.mark.slow
def test_float64(float64):
    data = np.float64(IRIS)
    d = ji.fit(ji.MultivariateNormal, data).distribution
    assert_close(d.cov, np.cov(data.T, bias=True), 1e-11)
    assert ji.fit(THREE_FULL, IRIS).loss.dtype == np.float32


@pytest.mark.slow
def test_single_start_on_many_rows_finds_a_small_distant_cluster():
    rng = np.random.default_rng(0)
    means = np.r_[6 * rng.normal(size=(11, 4)), [[300, 0, 0, 0]]]
    labels = np.r_[rng.integers(11, size=40_000), [11] * 12]
    data = means[labels] + rng.normal(size=(len(labels), 4))
    fractions = np.bincount(labels) / len(labels)
    true_density = sum(
        w * stats.multivariate_normal(m).pdf(data) for w, m in zip(fractions, means, strict=True)
    )
    for seed in range(5):
        model = ji.Mixture.of(ji.MultivariateNormal, 12)
        result = ji.fit(model, data, restarts=1, key=jax.random.key(seed))
        assert result.converged
        assert result.loss < -np.log(true_density).mean()
