"""Properties of every family, in every parameterization and wrapper, on seeded data."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxinfo as ji
from tests.families import BY_NAME, COV, FAMILIES, LOC, make_finite_peer, make_peer, peer_log_prob
from tests.helpers import assert_close, f32

KEY = jax.random.key(0)
pytestmark = pytest.mark.slow

# Each is a distribution, and SciPy's equivalent.
FORMS = {x.name: (x.make(x.p), make_peer(x, x.p)) for x in FAMILIES} | {
    "tempered": (
        ji.Categorical(logits=[1, 0, 2], temperature=2.0, where=[True, False, True]),
        make_finite_peer(special.softmax([0.5, -np.inf, 1])),
    ),
    "Bernoulli logits": (ji.Bernoulli(logits=-1.0), stats.bernoulli(special.expit(-1))),
    "Binomial probs": (ji.Binomial(5, probs=0.25), stats.binom(5, 0.25)),
    "Multinomial logits": (
        ji.Multinomial(3, logits=[0, 1]),
        stats.multinomial(3, special.softmax([0, 1])),
    ),
    "scale_tril": (
        ji.MultivariateNormal(LOC, scale_tril=np.linalg.cholesky(COV)),
        stats.multivariate_normal(LOC, COV),
    ),
    "precision": (
        ji.MultivariateNormal(LOC, precision=COV),
        stats.multivariate_normal(LOC, np.linalg.inv(COV)),
    ),
    "layer": (
        ji.LinearCategorical([1.0, 2], [[0, 1, 0.5], [1, 0, 0]]),
        make_finite_peer(special.softmax([2, 1, 0.5])),
    ),
    "Dirac": (ji.Dirac(2.0), make_finite_peer([1], [2])),
}


# These compile for long, and share their lattice sum with Poisson and the other forms.
SUMMED_ENTROPIES = "NegativeBinomial", "Binomial", "Multinomial"


def needs_monte_carlo_check(name):
    """Families that inherit the weighted sampler share its code, so three represent them."""
    methods = "sample_weighted", "_sample_with_logs", "log_prob_of_samples"
    cls = type(FORMS[name][0])
    has_override = any(getattr(cls, x) is not getattr(ji.Distribution, x) for x in methods)
    return has_override or name in ("Laplace", "Bernoulli", "Multinomial logits")


@pytest.mark.parametrize("name", FORMS)
def test_mixture_and_independent_of_copies_match_original(name):
    d, peer = FORMS[name]

    def evaluate(d):
        pair = d.broadcast_to((2,))
        mixed, both = ji.Mixture([0.25, 0.75], pair), ji.Independent(pair, 1)
        # `monte_carlo_kl` samples this shape too, so XLA compiles the sampler's kernels once.
        x = mixed.sample(KEY, (4, 1))[0, 0]
        results = {
            "log_prob": mixed.log_prob(x),
            "mean": mixed.mean(),
            "variance": mixed.variance(),
            "surprisal": ji.surprisal(both, jax.numpy.stack([x, x])),
            "mode": both.mode()[1],
        }
        if name not in SUMMED_ENTROPIES:
            results["entropy"] = ji.entropy(both)
        if needs_monte_carlo_check(name):
            results["kl"] = ji.monte_carlo_kl(mixed, d, key=KEY, num_samples=4).value
        return x, d.mode(), results

    x, mode, results = jax.device_get(jax.jit(evaluate)(d))
    log_prob = np.squeeze(peer_log_prob(peer, x[None]))
    assert log_prob > -np.inf
    if d.event_shape:
        mean, cov = (v() if callable(v) else v for v in (peer.mean, peer.cov))
        variance = np.diag(cov)
    else:
        mean, variance = peer.mean(), peer.var()
    expected = {
        "log_prob": log_prob,
        "mean": mean,
        "variance": variance,
        "surprisal": -2 * log_prob,
        "entropy": 2 * peer.entropy(),
        "mode": mode,
        "kl": 0,
    }
    for statistic, result in results.items():
        assert_close(result, expected[statistic], atol=1e-5)


@pytest.mark.parametrize("name", ["Normal", "Laplace", "StudentT", "Gamma", "MultivariateNormal"])
def test_loss_is_equivariant_to_scale_offset_and_row_order(name):
    family, rng = BY_NAME[name], np.random.default_rng(0)
    x = make_peer(family, family.p).rvs(size=100, random_state=rng)
    expected = ji.fit(family.build, x).loss
    for unit in 10.0 ** rng.uniform(-12, 12, 6):
        offset = 0 if name == "Gamma" else 300 * rng.normal()
        loss = ji.fit(family.build, unit * (offset + rng.permutation(x))).loss
        assert_close(loss - x[0].size * np.log(unit), expected, 0, 1e-4)


@pytest.mark.parametrize("name", ["Beta", "Dirichlet", "Gamma", "StudentT", "Laplace", "LogNormal"])
def test_converged_fit_is_optimal_and_gradient_matches_finite_difference(name):
    family = BY_NAME[name]

    @jax.jit
    def fit(x):
        def fit_last_parameter(x):
            result = ji.fit(family.build, x)
            return jax.tree.leaves(result.distribution)[-1].sum(), result

        return jax.grad(fit_last_parameter, has_aux=True)(x)

    def refit_with_scipy(x, d):
        flat, unravel = jax.flatten_util.ravel_pytree(d.parameters)
        split_indices = np.cumsum([leaf.size for leaf in jax.tree.leaves(unravel(flat))])[:-1]

        def loss(vector):
            parts = (np.squeeze(part) for part in np.split(vector, split_indices))
            arguments = dict(zip(sorted(d.parameters), parts, strict=True))
            return -peer_log_prob(make_peer(family, arguments), x).mean()

        options = {"xatol": 1e-8, "fatol": 1e-14}
        solution = optimize.minimize(loss, np.float64(flat), method="Nelder-Mead", options=options)
        return solution.fun, np.split(solution.x, split_indices)[-1].sum()

    rng = np.random.default_rng(0)
    x = np.float64(f32(make_peer(family, family.q).rvs(size=101, random_state=rng)))
    gradient, result = fit(f32(x))
    assert result.converged
    assert result.loss < refit_with_scipy(x, result.distribution)[0] + 1e-5
    noise = 1e-3 * rng.normal(size=x.shape)
    perturbed = [x * np.exp(sign * noise) for sign in (1, -1)]
    forward, backward = (special.softmax(np.log(y), 1) if y.ndim == 2 else y for y in perturbed)
    difference = (
        refit_with_scipy(forward, result.distribution)[1]
        - refit_with_scipy(backward, result.distribution)[1]
    )
    assert_close(np.vdot(gradient, forward - backward), difference, 1e-2)
