"""Fits and their uncertainty. A size is a number of rows, unless its function says otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture

import jaxinfo as ji
from benchmarks.feature import EAGER_ONLY, NO_GRAD_MODES, Feature, Peer, make_jax_peer
from benchmarks.optional import import_optional

sm = import_optional("statsmodels.api")

SIZES = 700, 90_000


def make_lifetimes(rng, row_count):
    return (340 * rng.weibull(1.7, row_count),)


def make_heavy_tailed(rng, row_count):
    return (50 + 7 * rng.standard_t(3.5, row_count),)


def make_clusters(rng, row_count):
    return (rng.normal(size=(row_count, 5)) + 4 * np.eye(5)[rng.integers(3, size=row_count)],)


def make_counts(rng, row_count):
    x = rng.normal(size=(row_count, 4))
    return x, rng.poisson(np.exp(0.5 + x @ [0.3, -0.2, 0.1, 0]))


def make_classes(rng, row_count):
    x = rng.normal(size=(row_count, 9))
    return x, (x[:, :4] + rng.gumbel(size=(row_count, 4))).argmax(1)


def make_censored(rng, row_count):
    lifetimes, censoring_times = make_lifetimes(rng, row_count)[0], rng.uniform(100, 900, row_count)
    return np.minimum(lifetimes, censoring_times), np.where(
        lifetimes > censoring_times, np.inf, lifetimes
    )


def make_groups(rng, count):
    """Return `count` groups of 20 to 2,000 rows, each from a different Weibull."""
    group = np.repeat(np.arange(count), np.geomspace(20, 2000, count).astype(int))
    lifetimes = rng.uniform(10, 900, count)[group] * rng.weibull(rng.uniform(0.7, 4, count)[group])
    return (pd.DataFrame({"group": group, "life": lifetimes}).sample(frac=1, random_state=0),)


def make_logistic_data(rng, dim):
    """Return logistic regression inputs with `dim` columns, each row times its label's sign."""
    x = rng.standard_normal((300, dim), np.float32) / dim**0.5
    return (np.where(x.sum(1, keepdims=True) + rng.logistic(size=(300, 1)) > 0, x, -x),)


def make_log_posterior(x):
    return lambda w: jax.nn.log_sigmoid(x @ w).sum() - w @ w / 2


def compute_loss_scipy(family, x, **fixed):
    return -family.logpdf(x, *family.fit(x, **fixed)).mean()


def define_scalar_fit(name, inputs, peer, sizes=SIZES, **fixed):
    return Feature(
        inputs,
        sizes,
        lambda x: ji.fit(getattr(ji, name), x).loss,
        Peer("SciPy", lambda x: compute_loss_scipy(peer, x, **fixed)),
        tolerance=1e-5,
        is_loss=True,
    )


def fit_censored_scipy(low, high):
    data = stats.CensoredData.right_censored(low, np.isinf(high))
    return stats.weibull_min.fit(data, floc=0)[0]


def fit_binned_scipy(low):
    return stats.gamma.fit(stats.CensoredData.interval_censored(low, low + 50), floc=0)[0]


def fit_groups_pandas(table):
    shapes = table.groupby("group")["life"].apply(lambda x: stats.weibull_min.fit(x, floc=0)[0])
    return shapes.to_numpy()


def compare_fits_scipy(x):
    families = stats.gamma, stats.lognorm, stats.weibull_min
    fitted = [family(*family.fit(x, floc=0)) for family in families]
    return min((-d.logpdf(x).mean(), stats.kstest(x, d.cdf).statistic) for d in fitted)[0]


def fit_mixture_sklearn(count, x):
    """Use jaxinfo's restart count, and a tolerance that reaches the optimum."""
    return GaussianMixture(count, n_init=8, tol=1e-5, max_iter=1000, random_state=0).fit(x)


def predict_poisson(params, x):
    return ji.Poisson(jnp.exp(params[0] + x @ params[1:]))


def fit_regression(x, y):
    return ji.fit_model(predict_poisson, np.zeros(5), x, y)


def fit_regression_statsmodels(x, y, **options):
    return sm.Poisson(y, sm.add_constant(x)).fit(disp=False, **options)


def predict_softmax(params, x):
    return ji.Categorical(logits=params[0] + x @ params[1:])


def fit_softmax_sklearn(x, y):
    model = LogisticRegression(alpha=0, tol=1e-6).fit(x, y)
    return -model.predict_log_proba(x)[np.arange(len(y)), y].mean()


def bootstrap_error(x):
    refits = ji.bootstrap(ji.fit(ji.Gamma, x), x, key=jax.random.key(0), replicates=400)
    return refits.distribution.concentration.std()


def bootstrap_error_scipy(x):
    result = stats.bootstrap(
        (x,), lambda x: stats.gamma.fit(x, floc=0)[0], n_resamples=400, method="percentile", rng=0
    )
    return result.standard_error


def fit_variational(x):
    start = ji.DiagonalNormal(np.zeros(x.shape[1]), 1.0)
    return ji.minimize_kl(make_log_posterior(x), start, key=jax.random.key(0)).distribution.loc


def fit_variational_adam(x):
    """Run 2,000 steps of 8 samples, as NumPyro's SVI would."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 2000))

    def compute_loss(params, key):
        samples = params[0] + jnp.exp(params[1]) * jax.random.normal(key, (8, x.shape[1]))
        return -jax.vmap(make_log_posterior(x))(samples).mean() - params[1].sum()

    def run_step(carry, key):
        updates, state = optimizer.update(jax.grad(compute_loss)(carry[0], key), carry[1])
        return (carry[0] + updates, state), None

    start, keys = jnp.zeros((2, x.shape[1])), jax.random.split(jax.random.key(0), 2000)
    return jax.lax.scan(run_step, (start, optimizer.init(start)), keys)[0][0][0]


def maximize_entropy_scipy(features):
    def compute_dual(weights):
        scores = (features - 0.2) @ weights
        return special.logsumexp(scores), special.softmax(scores) @ (features - 0.2)

    return special.softmax(features @ optimize.minimize(compute_dual, np.zeros(4), jac=True).x)


FEATURES = {
    "Normal": define_scalar_fit("Normal", make_heavy_tailed, stats.norm),
    "Gamma": define_scalar_fit("Gamma", make_lifetimes, stats.gamma, floc=0),
    "StudentT": define_scalar_fit("StudentT", make_heavy_tailed, stats.t, (700, 40_000)),
    "Weibull": define_scalar_fit("Weibull", make_lifetimes, stats.weibull_min, floc=0),
    "Weibull, censored": Feature(
        make_censored,
        (700, 30_000),
        lambda low, high: ji.fit(ji.Weibull, ji.Interval(low, high)).distribution.concentration,
        Peer("SciPy", fit_censored_scipy),
    ),
    "Gamma, binned": Feature(
        lambda rng, row_count: (make_lifetimes(rng, row_count)[0] // 50 * 50,),
        (700, 9000),
        lambda low: ji.fit(ji.Gamma, ji.Interval(low, low + 50)).distribution.concentration,
        Peer("SciPy", fit_binned_scipy),
    ),
    "Weibull, by group": Feature(
        make_groups,
        (12, 1000),
        lambda table: (
            ji.fit(ji.Weibull, table["life"], groups=table["group"]).distribution.concentration
        ),
        Peer("pandas and SciPy", fit_groups_pandas),
        EAGER_ONLY,
    ),
    "compare": Feature(
        make_lifetimes,
        SIZES,
        lambda x: ji.compare([ji.Gamma, ji.LogNormal, ji.Weibull], x).best.loss,
        Peer("SciPy", compare_fits_scipy),
        EAGER_ONLY,
        tolerance=1e-5,
    ),
    "Mixture": Feature(
        make_clusters,
        (700, 40_000),
        lambda x: ji.fit(ji.Mixture.of(ji.MultivariateNormal, 3), x).loss,
        Peer("scikit-learn", lambda x: -fit_mixture_sklearn(3, x).lower_bound_),
        tolerance=1e-5,
        is_loss=True,
    ),
    "select_mixture": Feature(
        make_clusters,
        (700, 9000),
        lambda x: ji.select_mixture(ji.MultivariateNormal, x, [2, 3, 4]).components,
        Peer(
            "scikit-learn",
            lambda x: 2 + np.argmin([fit_mixture_sklearn(k, x).bic(x) for k in (2, 3, 4)]),
        ),
        EAGER_ONLY,
    ),
    "fit_stream": Feature(
        make_lifetimes,
        (700, 2_000_000),
        lambda x: ji.fit_stream(ji.Gamma, np.split(x, 20)).distribution.concentration,
        Peer("SciPy, in memory", lambda x: stats.gamma.fit(x, floc=0)[0]),
        EAGER_ONLY,
    ),
    "fit_model, Poisson": Feature(
        make_counts,
        SIZES,
        lambda x, y: fit_regression(x, y).params,
        Peer("statsmodels", lambda x, y: fit_regression_statsmodels(x, y).params),
    ),
    "fit_model, softmax": Feature(
        make_classes,
        (700, 30_000),
        lambda x, y: ji.fit_model(predict_softmax, np.zeros((10, 4)), x, y).loss,
        Peer("scikit-learn", fit_softmax_sklearn),
        tolerance=1e-5,
        is_loss=True,
    ),
    "standard_errors, with the fit": Feature(
        make_counts,
        SIZES,
        lambda x, y: ji.standard_errors(fit_regression(x, y), (x, y)),
        Peer("statsmodels", lambda x, y: fit_regression_statsmodels(x, y, cov_type="HC0").bse),
    ),
    "bootstrap, with the fit": Feature(
        make_lifetimes,
        (700, 9000),
        bootstrap_error,
        Peer("SciPy", bootstrap_error_scipy),
        NO_GRAD_MODES,
        tolerance=0.2,
    ),
    "minimize_kl": Feature(
        make_logistic_data,
        (3, 40),
        fit_variational,
        make_jax_peer("optax", fit_variational_adam),
        NO_GRAD_MODES,
        tolerance=0.05,
    ),
    "maximum_entropy": Feature(
        lambda rng, outcome_count: (rng.normal(size=(outcome_count, 4)),),
        (60, 50_000),
        lambda features: ji.maximum_entropy(features, np.full(4, 0.2)).distribution.probs,
        Peer("SciPy", maximize_entropy_scipy),
    ),
}
