"""The objects in the fixtures. This runs on every release, back to Python 3.11."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import special

import jaxinfo as ji
from tests.stored import user_code

# A low-discrepancy sequence, since NumPy may change its random streams.
UNIFORM = np.arange(1, 65)[:, None] * np.sqrt([2, 3, 5]) % 1
NOISE = special.ndtri(UNIFORM).astype(np.float32)
X, WEIGHTS, LABELS = 3 + 2 * NOISE[:, 0], 1.0 + np.arange(64) % 3, np.array(["a", "b"] * 32)
BIMODAL, COUNTS = X + 20 * (LABELS == "a"), np.floor(6 * UNIFORM[:, 0])
TABLE = pd.DataFrame({"height": X, "mass": X + NOISE[:, 1]})
LINE = X, 1 + 2 * X + NOISE[:, 1]
STREAM = np.split(X, 4)
COV = [[2.0, 1.0], [1.0, 2.0]]


def build_distributions(version):
    """Return (distribution, point in its support) by name."""
    normal, normals = ji.Normal(1.0, 2.0), ji.Normal([0.0, 3.0], [1.0, 2.0])
    vector, logits = [0.5, 0.25], jnp.array([0.0, 1.0, 2.0])
    layer = jnp.array([[0.5, -1.0]]), jnp.arange(6.0).reshape(2, 3)
    components = ji.MultivariateNormal([[0.0, 0.0], [1.0, 2.0]], COV)
    cases = {
        "Bernoulli": (ji.Bernoulli(probs=0.25), 1),
        "Bernoulli logits": (ji.Bernoulli(logits=0.5), 1),
        "Beta": (ji.Beta(2.0, 3.0), 0.25),
        "BetaBinomial": (ji.bayes.BetaBinomial(5, 2.0, 3.0), 2),
        "Binomial": (ji.Binomial(5, probs=0.25), 2),
        "Categorical": (ji.Categorical(probs=[0.25, 0.75]), 1),
        "Categorical tempered": (ji.Categorical(logits=logits, temperature=2.0), 2),
        "Categorical masked": (ji.Categorical(logits=logits, where=logits > 0), 2),
        "Categorical bfloat16": (ji.Categorical(logits=logits.astype(jnp.bfloat16)), 2),
        "DiagonalNormal": (ji.DiagonalNormal([0.0, 1.0], [1.0, 2.0]), vector),
        "Dirac": (ji.Dirac(2.0), 2.0),
        "Dirichlet": (ji.Dirichlet([2.0, 3.0]), [0.25, 0.75]),
        "Empirical": (ji.Empirical([1.0, 3.0, 3.0], [1.0, 2.0, 1.0]), 3.0),
        "Exponential": (ji.Exponential(1.5), 2.0),
        "Gamma": (ji.Gamma(2.0, 3.0), 2.0),
        "Independent": (ji.Independent(ji.Poisson([1.0, 2.0]), 1), [0, 3]),
        "IsotropicNormal": (ji.IsotropicNormal([0.0, 1.0], 2.0), vector),
        "Laplace": (ji.Laplace(1.0, 2.0), 2.0),
        "LinearCategorical": (
            ji.LinearCategorical(*layer, bias=logits, where=logits[None] > 0, temperature=2.0),
            [1],
        ),
        "LogNormal": (ji.LogNormal(1.0, 2.0), 2.0),
        "Mixture": (ji.Mixture([0.25, 0.75], components), vector),
        "Multinomial": (ji.Multinomial(4, logits=logits), [1, 1, 2]),
        "MultivariateNormal": (ji.MultivariateNormal([0.0, 1.0], COV), vector),
        "NegativeBinomial": (ji.bayes.NegativeBinomial(2.0, 1.0), 4),
        "Normal": (normals, 2.0),
        "Poisson": (ji.Poisson(3.5), 2),
        "StudentT": (ji.StudentT(5.0, 1.0, 2.0), 2.0),
        "Uniform": (ji.Uniform(-1.0, 3.0), 2.0),
        "user's family": (user_code.Gumbel(1.0, 2.0), 2.0),
    }
    if version < 2:
        return cases
    from numpyro.distributions import transforms

    bijectors = ji.bijectors
    squashed = ji.Transformed(ji.Transformed(normal, bijectors.Tanh()), bijectors.Affine(1.0, 2.0))
    permutation = transforms.PermuteTransform(jnp.array([1, 0]))
    start = {"a": 0.0, "b": 0.0}
    named = ji.bayes.laplace(lambda p: normal.log_prob(p["a"] + p["b"]) - p["b"] ** 2, start)
    return cases | {
        "GeneralizedExtremeValue": (ji.GeneralizedExtremeValue(1.0, 2.0, 0.25), 2.0),
        "GeneralizedPareto": (ji.GeneralizedPareto(2.0, 0.25), 2.0),
        "LinearCategorical capped": (ji.LinearCategorical(*layer, softcap=2.0), [1]),
        "Logistic": (ji.Logistic(1.0, 2.0), 2.0),
        "Mixture truncated": (ji.Mixture([0.25, 0.75], ji.Truncated(normals, 0.0)), 2.0),
        "NamedNormal": (named.posterior, vector),
        "TopK": (ji.TopK([4, 1], np.log(vector)), 1),
        "Transformed": (squashed, 2.0),
        "Transformed exp": (ji.Transformed(normal, bijectors.Exp()), 2.0),
        "Transformed sigmoid": (ji.Transformed(normal, bijectors.Sigmoid()), 0.25),
        "Transformed by NumPyro": (ji.Transformed(normals, permutation), vector),
        "Truncated": (ji.Truncated(normal, 0.0, 6.0), 2.0),
        "VonMises": (ji.VonMises(0.5, 2.5), 2.0),
        "Weibull": (ji.Weibull(2.5, 2.0), 2.0),
        "ZeroInflated": (ji.ZeroInflated(ji.Poisson(3.5), 0.25), 0),
        "fitted columns": (ji.fit(ji.DiagonalNormal, TABLE).distribution, vector),
    }


def list_fits(version):
    """Return (model, data, options) by name. A function for a model means `fit_model`."""
    location_prior = jax.tree_util.Partial(user_code.compute_location_prior, ji.Normal(0.0, 1.0))
    line, ridge_prior = user_code.predict_line, partial(user_code.compute_ridge_prior, 3.0)
    fits = {
        "weights": (ji.Normal, X, {"weights": WEIGHTS}),
        "fixed": (ji.Normal, X, {"fixed": {"loc": 2.5}}),
        "fixed cov": (ji.MultivariateNormal, TABLE, {"fixed": {"cov": COV}}),
        "fixed count": (ji.Binomial, COUNTS, {"fixed": {"total_count": 8}}),
        "columns": (ji.MultivariateNormal, TABLE, {}),
        "pytree prior": (ji.Normal, X, {"log_prior": location_prior}),
        "unhashable prior": (ji.Normal, X, {"log_prior": user_code.ScalePrior(jnp.array(2.0))}),
        "library prior": (ji.Normal, X, {"log_prior": ji.entropy}),
        "mixture": (ji.Mixture.of(ji.Normal, 2), BIMODAL, {"fixed": {"weights": [0.5, 0.5]}}),
        "model": (line, LINE, {}),
        "model with prior": (line, LINE, {"log_prior": ridge_prior, "weights": WEIGHTS}),
    }
    if version < 2:
        return fits
    gaps = TABLE.mask(UNIFORM[:, 1:] < [0.1, 0.0])
    return fits | {
        "censored": (ji.Normal, ji.Interval(np.minimum(X, 5), np.where(X > 5, np.inf, X)), {}),
        "missing": (ji.DiagonalNormal, gaps, {"missing": "marginalize"}),
        "grouped": (ji.Normal, X, {"groups": LABELS, "log_prior": location_prior}),
        "truncated": (ji.Truncated.of(ji.Normal, -3.0), X, {}),
    }


def run_fit(model, data, options):
    if model is user_code.predict_line:
        start = {"slope": 0.0, "intercept": 0.0, "log_scale": 0.0}
        return ji.fit_model(model, start, *data, max_steps=50, **options)
    return ji.fit(model, data, max_steps=50, **options)


def select_summary_options(options):
    return {name: options[name] for name in ("weights", "groups") if name in options}


def build_other_objects(version):
    key, normal = jax.random.key(0), ji.Normal(1.0, 2.0)
    mixture = ji.Mixture([0.5, 0.5], ji.Normal([-1.0, 1.0], 1.0))
    fitted, line_fit = (run_fit(*list_fits(1)[name]) for name in ("fixed", "model with prior"))
    rows, columns = np.mgrid[:16, :16]
    images = [np.exp(-((rows - row) ** 2 + (columns - 8) ** 2) / 20) for row in (7, 8)]
    leaves, structure = jax.tree.flatten(mixture)
    objects = {
        "Classifier": ji.decision.fit_classifier(ji.DiagonalNormal, TABLE, LABELS),
        "StreamResult": ji.fit_stream(ji.Normal, STREAM[:3], capacity=32, max_steps=50),
        "stream state": ji.fit_stream(ji.Poisson, [[1, 2], [3]], capacity=16).state,
        "batch of fits": jax.vmap(lambda x: run_fit(ji.Normal, x, list_fits(1)["pytree prior"][2]))(
            NOISE.T
        ),
        "batch of model fits": jax.tree.map(lambda x: jnp.stack([x, x]), line_fit),
        "bootstrap": ji.bootstrap(fitted, X, key=key, replicates=3),
        "standard errors": ji.standard_errors(fitted, X),
        "minimize_kl": ji.minimize_kl(normal, ji.Normal(0.0, 1.0), key=key, max_steps=50),
        "maximum_entropy": ji.maximum_entropy([1, 2, 3], 2.5, max_steps=50),
        "Selection": ji.select_mixture(ji.Normal, BIMODAL, [2], max_steps=50),
        "Status": ji.Status.COLLAPSED,
        "mixture family": ji.Mixture.of(ji.Normal, 2),
        "ShardedCategorical": ji.ShardedCategorical(ji.Categorical(logits=[0.0, 1.0]), "classes"),
        "Bounds": ji.entropy_bounds(mixture),
        "Estimate": ji.monte_carlo_entropy(mixture, key=key),
        "Update": ji.bayes.gamma_poisson(ji.Gamma(2, 1), [3, 5]),
        "Approximation": ji.bayes.laplace(normal.log_prob, 0.0),
        "Capacity": ji.coding.channel_capacity([[0.75, 0.25], [0.25, 0.75]]),
        "Code": ji.coding.huffman_code({"a": 0.5, "b": 0.25, "c": 0.25}),
        "PermutationTest": ji.estimate.permutation_test(
            COUNTS, COUNTS, key=key, permutations=19, method="discrete"
        ),
        "Saliency": ji.explain.kl_saliency(lambda x: 3 * x, [1.0, 2.0], from_logits=True),
        "AffinitySaliency": ji.explain.affinity_saliency(np.ones((2, 2, 4)), [2.0, 0.0, -1.0], 0),
        "Registration": ji.align.register(*images, transform="translation"),
        "Congealing": ji.align.congeal(images, transform="translation"),
        "optax state": optax.adam(0.1).init(normal),
    }
    # What `public_fields` cannot read: each has a test of its own.
    opaque = {
        "treedef and leaves": (structure, leaves),
        "regression": ji.bayes.linear_regression(ji.IsotropicNormal([0], 1), [[1], [2]], [2, 5], 1),
    }
    if version >= 2:
        objects |= {
            "Comparison": ji.compare([ji.Normal, ji.Laplace, ji.Poisson], X, max_steps=50),
            "ParameterTable": fitted.summary(X),
            "Interval": ji.Interval([0.0, 1.0], [1.0, np.inf]),
            "Integral": ji.quadrature_entropy(mixture),
            "InformationInterval": ji.estimate.mutual_information_interval(COUNTS, COUNTS, key=key),
            "truncated family": ji.Truncated.of(ji.Normal, 0.0),
            "validated fit": run_fit(user_code.predict_line, LINE, {"validation": LINE}),
        }
    return objects, opaque
