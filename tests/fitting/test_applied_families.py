"""Hard fits of lifetimes, counts, angles and extremes, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jaxinfo as ji
from tests.helpers import assert_all_finite, assert_close, f32

RNG = np.random.default_rng(0)
ROW_COUNT = 300
pytestmark = pytest.mark.slow


def compute_scipy_loss(peer, data, *start, **peer_options):
    """Return the loss of SciPy's fit, started from the true parameters."""
    data = np.float64(data)
    return -peer.logpdf(data, *peer.fit(data, *start, **peer_options)).mean()


def assert_no_worse(result, loss):
    assert_close(result.loss, loss, rtol=0, atol=2e-5)


def test_weibull_fit_converges_in_few_steps_at_any_scale():
    for k, scale in [(0.2, 1e-6), (2, 1e9), (300, 1)]:
        data = f32(scale * RNG.weibull(k, ROW_COUNT))
        result = ji.fit(ji.Weibull, data)
        assert result.steps <= 3
        best = compute_scipy_loss(stats.weibull_min, data / np.float64(scale), k, floc=0, scale=1)
        assert_no_worse(result, best + np.log(scale))
    with pytest.raises(ValueError, match=r"positive.*2 zeros"):
        ji.fit(ji.Weibull, [0, 0, 1, 2])


@pytest.mark.parametrize(
    ("family", "peer", "sign", "peer_options"),
    [
        (ji.GeneralizedExtremeValue, stats.genextreme, -1, {"loc": 0}),
        (ji.GeneralizedPareto, stats.genpareto, 1, {"floc": 0}),
    ],
    ids=["extreme values", "Pareto"],
)
def test_tail_fit_matches_scipy_at_any_scale(family, peer, sign, peer_options):
    for tail, scale in [(-0.7, 1e9), (0, 1e-6), (0.3, 1), (2, 1e9)]:
        data = f32(scale * peer(sign * tail).rvs(ROW_COUNT, random_state=RNG))
        best = compute_scipy_loss(
            peer, data / np.float64(scale), sign * tail, scale=1, **peer_options
        )
        assert_no_worse(ji.fit(family, data), best + np.log(scale))
    # Below a tail of −1 the likelihood has no maximum, but the support still contains the rows.
    for offset in 1e4 * (sign < 0) * RNG.random(5):
        with pytest.warns(ji.ConvergenceWarning, match="no maximum"):
            result = ji.fit(family, f32(offset + peer(-2 * sign).rvs(ROW_COUNT, random_state=RNG)))
        assert result.distribution.tail < -1
        assert_all_finite(result)


@pytest.mark.parametrize("fixed", [{"loc": 9, "tail": 0.7}, {"scale": 0.05}], ids=str)
def test_initial_support_contains_data_with_fixed_parameters(fixed):
    data = f32(RNG.gumbel(size=ROW_COUNT))
    result = ji.fit(ji.GeneralizedExtremeValue, data, fixed=fixed)
    free = [name for name in ("loc", "scale", "tail") if name not in fixed]

    def loss(values):
        d = fixed | dict(zip(free, values, strict=True))
        return -stats.genextreme.logpdf(np.float64(data), -d["tail"], d["loc"], d["scale"]).mean()

    start = [float(getattr(result.distribution, name)) for name in free]
    assert_no_worse(result, optimize.minimize(loss, start, method="Nelder-Mead").fun)


def test_infeasible_start_is_replaced_and_irregular_fit_has_nan_errors():
    data = f32(1e9 * stats.genpareto(-0.7).rvs(ROW_COUNT, random_state=RNG))
    result = ji.fit(ji.GeneralizedPareto(1, 0), data)
    assert_no_worse(result, compute_scipy_loss(stats.genpareto, data, -0.7, floc=0, scale=1e9))
    assert np.isnan(ji.standard_errors(result, data).tail)


def test_negative_binomial_fit_from_overdispersed_to_poisson_limit():
    for a, mean in [(0.02, 5), (3, 0.5), (2, 1e6), (1e6, 1e6)]:
        data = RNG.poisson(RNG.gamma(a, mean / a, ROW_COUNT))

        def loss(log_a, data=data):
            return -stats.nbinom.logpmf(
                data, np.exp(log_a), 1 / (1 + data.mean() / np.exp(log_a))
            ).mean()

        best = optimize.minimize_scalar(loss, bounds=np.log(a) + np.array([-3, 3])).fun
        assert_no_worse(ji.fit(ji.NegativeBinomial, data), best)
    for data in (
        RNG.binomial(10, 0.5, ROW_COUNT),
        RNG.binomial(2e6, 0.5, ROW_COUNT),
        np.zeros(ROW_COUNT, int),
    ):
        result = ji.fit(ji.NegativeBinomial, data)
        assert_no_worse(result, -stats.poisson.logpmf(data, data.mean()).mean())


def test_von_mises_fit_across_branch_cut_in_any_period():
    for kappa, periods in [(1e-6, 0), (2, 0), (50, 3), (1e5, 0)]:
        data = f32(RNG.vonmises(np.pi, kappa, ROW_COUNT) + 2 * np.pi * periods)
        result = ji.fit(ji.VonMises, data)
        assert_no_worse(result, compute_scipy_loss(stats.vonmises, data, fscale=1))


def test_von_mises_loc_error_at_branch_cut():
    data = f32(RNG.vonmises(np.pi, 4, ROW_COUNT))
    result = ji.fit(ji.VonMises, data)
    offsets = np.float64(data) - np.float64(result.distribution.loc)
    expected = np.sqrt(np.mean(np.sin(offsets) ** 2) / ROW_COUNT) / np.mean(np.cos(offsets))
    assert_close(ji.standard_errors(result, data).loc, expected, 1e-4)
    replicates = ji.bootstrap(result, data, key=jax.random.key(0))
    assert_close(replicates.distribution.loc.std(), expected, 0.2)


@pytest.mark.parametrize(
    "family", [ji.Weibull, ji.Logistic, ji.VonMises, ji.GeneralizedExtremeValue]
)
def test_constant_data_warns_and_stays_finite(family):
    with pytest.warns(ji.ConvergenceWarning, match="no spread"):
        assert_all_finite(ji.fit(family, np.full(ROW_COUNT, 100, np.float32)))
