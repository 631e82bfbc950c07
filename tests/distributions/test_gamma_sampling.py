import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxinfo as ji
from jaxinfo._kernels.special.gamma_sampling import sample_log_gamma

KEY = jax.random.key(0)


@jax.jit
def sample_with_derivative(concentrations):
    def sample(a):
        return sample_log_gamma(KEY, a, (50_000, len(a)))

    return jax.jvp(sample, (concentrations,), (jnp.ones_like(concentrations),))


def compute_levels(log_ratios, a):
    return stats.loggamma.cdf(np.float64(log_ratios) + np.log(a), a)


def test_samples_follow_the_exact_distribution():
    a = np.float32([1e-3, 0.3, 0.999, 1, 7, 1e5])
    levels = compute_levels(sample_with_derivative(a)[0], np.float64(a))
    assert stats.kstest(levels, "uniform").pvalue.min() > 1e-3


def test_derivative_is_that_of_the_quantile():
    a = np.float64([1, 2.5, 30, 299, 301, 1e5])
    log_ratios, actual = (x[:500] for x in sample_with_derivative(np.float32(a)))
    levels, step = compute_levels(log_ratios, a), 1e-4 * a
    low, high = (stats.loggamma.ppf(levels, x) - np.log(x) for x in (a - step, a + step))
    expected = (high - low) / (2 * step)
    assert (np.abs(actual - expected).mean(0) < 1e-3 * np.abs(expected).mean(0)).all()


def test_invalid_concentration_gives_nan_under_jit():
    samples = jax.jit(lambda a: ji.Gamma(a, 1.0).sample(KEY))(np.array([np.nan, -1, np.inf, 2]))
    assert np.isnan(samples).tolist() == [True, True, True, False]
