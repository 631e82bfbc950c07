"""Damped Fisher scoring: hard optima, fits that have no maximum, and gradients at kinks."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special, stats
from sklearn import linear_model

import jaxinfo as ji
from tests.helpers import assert_close, f32

pytestmark = pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")
slow = pytest.mark.slow

# The files in nist/ are public data from NIST's Statistical Reference Datasets.
NIST_MEANS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
}


def fit_nist_problem(name, start_index):
    """Return the result, and its largest error in certified standard deviations."""
    lines = (Path(__file__).parent / "nist" / f"{name}.dat").read_text().splitlines()
    table = np.float64([line.split()[2:] for line in lines[40:50] if line.startswith("  b")]).T
    y, x = np.loadtxt(lines[60:]).T
    result = ji.fit_model(
        lambda p, x: ji.Normal(NIST_MEANS[name](p[:-1], x), jnp.exp(p[-1])),
        np.r_[table[start_index], 0],
        x,
        y,
    )
    return result, np.abs((result.params[:-1] - table[2]) / table[3]).max()


@pytest.mark.parametrize("name", ["BoxBOD", pytest.param("Roszman1", marks=slow)])
def test_nist_regression_reaches_certified_values(name):
    for start_index in range(2):
        result, error = fit_nist_problem(name, start_index)
        assert result.converged and error < 0.01


@slow
@pytest.mark.parametrize("name", ["Bennett5", "MGH17"])
def test_nist_regression_has_no_false_status(name):
    for start_index in range(2):
        result, error = fit_nist_problem(name, start_index)
        assert result.status == ji.Status.STALLED or (result.converged and error < 1)


@slow
def test_fit_does_not_converge_on_a_ridge():
    def compute_peak(b, x, xp=np):
        return b[0] + b[1] * xp.exp(-(((x - b[2]) / b[3]) ** 2))

    def predict_peak(params, x):
        return ji.Normal(compute_peak(params, x, jnp), jnp.exp(params[-1]))

    x = np.linspace(-2, 2, 40)
    for seed in 178, 211, 266, 288:  # noise whose path to a peak crosses a nearly flat ridge
        y = f32(1e3 * np.random.default_rng(seed).normal(size=40))
        result = ji.fit_model(predict_peak, np.array([0, 1e3, 0, 1, 7]), x, y)
        b, y = np.float64(result.params[:-1]), np.float64(y)
        peer = optimize.least_squares(
            lambda b, y=y: compute_peak(b, x) - y, b, method="lm", x_scale="jac", ftol=1e-12
        )
        gap = 20 * np.log(np.square(compute_peak(b, x) - y).sum() / (2 * peer.cost))
        assert result.status == ji.Status.STALLED or (result.converged and gap < 1e-3)


def predict_with_scale(params, x):
    return ji.Normal(x @ params[:-1], jnp.exp(params[-1]))


@slow
def test_least_squares_on_300_correlated_columns():
    rng = np.random.default_rng(0)
    x = f32((rng.normal(size=(2000, 300)).cumsum(1) + 100) * 10 ** rng.uniform(-2, 2, 300))
    y = x @ (rng.normal(size=300) / x.std(0)) + rng.normal(size=2000)
    result = ji.fit_model(predict_with_scale, np.zeros(301), x, y)
    residual_sum = np.linalg.lstsq(np.float64(x) / x.std(0), y)[1][0]
    assert result.converged
    assert_close(result.loss, stats.norm(0, (residual_sum / 2000) ** 0.5).entropy(), 0, 1e-4)


def predict_classes(params, x):
    return ji.Categorical(logits=params[:1] + x @ params[1:])


@slow
def test_softmax_regression_with_reused_information_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_000, 7))
    y = (x[:, :3] + rng.gumbel(size=(12_000, 3))).argmax(1)
    peer = linear_model.LogisticRegression(alpha=0, tol=1e-10).fit(x, y)
    expected = np.r_[peer.intercept_[None], peer.coef_.T]
    scales = 10.0 ** np.arange(-3, 4)

    def fit_classes(y):
        return ji.fit_model(predict_classes, np.zeros((8, 3)), x * scales, y)

    result, batch = fit_classes(y), jax.vmap(fit_classes)(np.stack([y, 2 - y]))
    assert result.converged and batch.converged.all()
    for params in result.params, batch.params[0], batch.params[1, :, ::-1]:
        centered = params - params.mean(1, keepdims=True)
        assert_close(centered * np.r_[1, scales][:, None], expected, 0, 2e-4)


@slow
def test_separation_is_detected_with_reused_information():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(40_000, 7)), np.arange(40_000) < 2000]
    y = (x[:, 0] + rng.logistic(size=40_000) > 0) | (x[:, -1] == 1)
    result = ji.fit_model(lambda w, x: ji.Bernoulli(logits=x @ w), np.zeros(8), x, y)
    assert result.status == ji.Status.SEPARATED
    assert result.undetermined.tolist() == [False] * 7 + [True]


@slow
@pytest.mark.parametrize(("row_count", "strength"), [(100, 100), (8, 0.5)])
def test_lasso_matches_scikit_learn(row_count, strength):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 10)) + rng.normal(size=(row_count, 1))
    y = x @ np.r_[3, -2, 1.5, np.zeros(7)] + rng.normal(size=row_count)
    result = ji.fit_model(
        lambda w, x: ji.Normal(x @ w, 1.0),
        np.zeros(10),
        x,
        y,
        log_prior=lambda w: -strength * jnp.abs(w).sum(),
    )
    peer = linear_model.Lasso(strength / row_count, fit_intercept=False, tol=1e-12, max_iter=10**6)
    expected = peer.fit(x, y).coef_
    assert result.converged
    assert_close(result.params, expected, 0, 1e-3)
    assert ((result.params == 0) == (expected == 0)).all()


@slow
def test_traced_fit_with_a_fallback_solver_keeps_its_standard_errors():
    x, y = f32(np.random.default_rng(0).normal(size=(2, 40)))

    def predict_hinge(slope, x):
        return ji.Normal(slope * jnp.maximum(x, 0), 1.0)

    def compute_error(y):
        result = ji.fit_model(predict_hinge, 0.0, x, y)
        return ji.standard_errors(result, (x, y), method="fisher")

    assert_close(jax.jit(compute_error)(y), 1 / np.linalg.norm(np.maximum(x, 0)), 1e-4)


@slow
def test_noiseless_regression_has_no_maximum():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = np.c_[np.ones(30), rng.integers(-9, 10, (30, 2))]
        coefficients = rng.integers(1, 6, 3)
        result = ji.fit_model(predict_with_scale, np.zeros(4), x, x @ coefficients)
        assert result.status == ji.Status.UNBOUNDED
        assert_close(result.params[:3], coefficients, 1e-4)
    assert ji.fit_model(predict_with_scale, np.zeros(4), x, 0 * x[:, 0]).status == result.status


@slow
def test_censored_weibull_with_one_failure_at_the_end_has_no_maximum():
    result = ji.fit(ji.Weibull, ji.Interval([100.0] * 5, [np.inf] * 4 + [100.0]))
    assert result.status == ji.Status.FLOORED
    result = ji.fit(ji.Weibull, ji.Interval([1.0, 2, 3, 4, 5], [np.inf] * 4 + [5.0]))
    assert result.status in (ji.Status.FLOORED, ji.Status.UNBOUNDED)


@slow
@pytest.mark.parametrize("weight", [1e6, 1e9, 1e12, 1e15])
def test_tolerance_refers_to_the_total_log_likelihood(weight):
    times, weights = np.array([2.0, 3, 5, 8, 9, 10]), np.r_[np.ones(5), weight]
    result = ji.fit(ji.Weibull, ji.Interval(times, np.r_[times[:5], np.inf]), weights=weights)

    def compute_score(shape):
        logs = np.log(times)
        return 1 / shape + logs[:5].mean() - np.average(logs, weights=weights * times**shape)

    assert result.converged
    assert_close(result.distribution.concentration, optimize.brentq(compute_score, 0.1, 9), 5e-3)


@slow
def test_covariance_that_collapses_on_few_complete_rows_is_reported():
    collapsed_count = 0
    for seed in range(28):
        rng = np.random.default_rng(seed)
        x = rng.multivariate_normal(np.zeros(4), 0.9 + 0.1 * np.eye(4), 300)
        x[rng.random(x.shape) < 0.7] = np.nan
        result = ji.fit(ji.MultivariateNormal, x, missing="marginalize")
        tril = np.float64(result.distribution.scale_tril)
        has_collapsed = np.linalg.svd(tril)[1].min() < 1e-4
        assert (result.status == ji.Status.FLOORED) == has_collapsed
        collapsed_count += has_collapsed
    assert collapsed_count


COUNTS = np.random.default_rng(0).binomial(12, 0.6, 150)  # less dispersed than a Poisson


@slow
@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        (ji.StudentT, np.linspace(-1, 1, 30), "df"),
        (ji.NegativeBinomial, COUNTS, "concentration"),
        (ji.ZeroInflated.of(ji.NegativeBinomial), np.r_[COUNTS, [0] * 50], "base.concentration"),
        (ji.Truncated.of(ji.NegativeBinomial, low=1), COUNTS, "base.concentration"),
    ],
    ids=["StudentT", "NegativeBinomial", "zero-inflated", "zero-truncated"],
)
def test_only_the_parameter_at_a_limit_is_flagged(model, data, expected):
    result = ji.fit(model, data)
    assert result.converged
    assert result.undetermined.tolist() == [name == expected for name, _ in result.names]


@slow
def test_gradient_under_a_kinked_prior_is_right_or_nan():
    x = np.random.default_rng(0).normal(size=50)
    x = f32((x - x.mean()) / x.std())

    def fit_location(shift):
        result = ji.fit(ji.Normal, x + shift, log_prior=lambda d: -0.1 * jnp.abs(d.loc))
        return result.distribution.loc

    # The optimum is on the kink if 50·|shift| < 0.1.
    *on_kink, off_kink = jax.jit(jax.vmap(jax.grad(fit_location)))(f32([0, 1e-3, -15e-4, 1]))
    assert (np.isnan(on_kink) | (np.abs(on_kink) < 1e-3)).all()
    assert_close(off_kink, 1, 1e-3)


@slow
@pytest.mark.parametrize(
    ("family", "concentration"),
    [
        (ji.Gamma, [0.05]),
        (ji.Gamma, [1e6]),
        (ji.Beta, [0.3, 0.4]),
        (ji.Beta, [3, 1e6]),
        (ji.Dirichlet, [0.3, 2, 5]),
        (ji.Dirichlet, [1e5, 2e5, 4e5]),
    ],
)
def test_fit_from_sufficient_statistics_solves_the_score_equation(family, concentration):
    samples = np.random.default_rng(0).gamma(concentration, size=(40, len(concentration)))
    if family is ji.Gamma:
        x = f32(1e4 * samples[:, 0])
        expected = stats.gamma.fit(np.float64(x), floc=0)[0]
        assert_close(ji.fit(family, x).distribution.concentration, expected, 1e-4)
        return
    x = f32(samples / samples.sum(1, keepdims=True))
    exact = np.float64(x if family is ji.Dirichlet else np.c_[x[:, 0], 1 - np.float64(x[:, 0])])
    mean_logs = np.log(exact / exact.sum(1, keepdims=True)).mean(0)
    expected = np.float64(concentration)
    for _ in range(20):  # Newton's method
        score = mean_logs - special.digamma(expected) + special.digamma(expected.sum())
        curvature = np.diag(special.polygamma(1, expected)) - special.polygamma(1, expected.sum())
        expected += 0.7 * np.linalg.solve(curvature, score)
    d = ji.fit(family, x if family is ji.Dirichlet else x[:, 0]).distribution
    assert_close(np.ravel(jax.tree.leaves(d)), expected, 2e-4)


@slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.sophia(0.01),
        optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.01), opaque_mode=True),
    ],
    ids=["sophia", "opaque SAM"],
)
def test_optimizer_gets_the_extra_arguments_that_it_needs(optimizer):
    result = ji.fit_model(
        lambda a, x: ji.Normal(a * x, 1), 0.0, [1, 1], [2, 4], optimizer=optimizer
    )
    assert_close(result.params, 3, 1e-2)


def test_unsupported_optimizer_is_named():
    with pytest.raises(TypeError, match=r"`optimizer.update` must.*LookaheadParams"):
        ji.fit(ji.Normal, [1, 2, 4], optimizer=optax.lookahead(optax.sgd(0.1), 5, 0.5))
