"""Every family in the table, against SciPy."""

import itertools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxinfo as ji
from tests.families import FAMILIES, get_leaves_by_name, make_peer, peer_log_prob
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm

KEY = jax.random.key(0)
SLOW_FAMILIES = (
    "NegativeBinomial VonMises GeneralizedExtremeValue GeneralizedPareto Truncated ZeroInflated"
)
ROWS = [
    pytest.param(x, marks=[pytest.mark.slow] * (x.name in SLOW_FAMILIES.split())) for x in FAMILIES
]


@pytest.fixture(params=ROWS, ids=lambda family: family.name)
def family(request):
    return request.param


def select_families(predicate):
    """Restrict a test's `family` to the rows of FAMILIES that satisfy `predicate`."""
    rows = [row for row in ROWS if predicate(*row.values)]
    return pytest.mark.parametrize("family", rows, ids=lambda family: family.name)


def sample_points(family, count=5):
    """Samples from SciPy, rounded to float32."""
    samples = make_peer(family, family.p).rvs(size=count, random_state=np.random.default_rng(0))
    return np.float32(samples)


def has_kl(family):
    return family.name not in (
        "StudentT",
        "Logistic",
        "GeneralizedExtremeValue",
        "GeneralizedPareto",
    )


def compute_expectation(peer, function):
    """E[function(X)] by SciPy: by quadrature, as a sum, or for vectors not at all."""
    if hasattr(peer, "pmf"):
        k = np.arange(80)
        return np.sum(peer.pmf(k[peer.pmf(k) > 0]) * function(k[peer.pmf(k) > 0]))
    breakpoints = peer.ppf([1e-300, 1e-9, 0.01, 0.2266827763, 0.5, 0.99, 1 - 1e-9, 1 - 1e-16])
    breakpoints = np.sort(
        np.r_[breakpoints, -0.5] if peer.pdf(-0.5) else breakpoints
    )  # the kink of the second Laplace
    segments = itertools.pairwise(breakpoints)
    return sum(
        integrate.quad(lambda x: peer.pdf(x) * function(x), a, b, epsabs=1e-14, epsrel=1e-13)[0]
        for a, b in segments
    )


@jax.jit
def compute_statistics(d, x):
    result = {
        "log_prob": d.log_prob(x),
        "entropy": ji.entropy(d),
        "mean": d.mean(),
        "var": d.variance(),
    }
    if d.event_shape:
        return result | {"cov": d.covariance()}
    return result | {"cdf": d.cdf(x), "skew": d.skewness(), "kurtosis": d.kurtosis()}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_match_scipy(family, dtype):
    peer, x = make_peer(family, family.p), sample_points(family)
    with jax.enable_x64(dtype is np.float64):
        d = family.make(family.p, dtype)
        result = compute_statistics(d, x.astype(dtype))
        assert all(value.dtype == dtype for value in result.values())
    expected = {"log_prob": peer_log_prob(peer, x), "entropy": peer.entropy()}
    if d.event_shape:
        mean, cov = (v() if callable(v) else v for v in (peer.mean, peer.cov))
        expected |= {"mean": mean, "cov": cov, "var": np.diag(cov)}
    else:
        expected |= dict(
            zip(["mean", "var", "skew", "kurtosis"], peer.stats(moments="mvsk"), strict=True)
        )
        expected["cdf"] = peer.cdf(np.float64(x))
    for name, value in result.items():
        assert_close(value, expected[name], 1e-5 if dtype is np.float32 else 1e-12)


@select_families(lambda x: has_kl(x) and not x.make(x.p).event_shape)
def test_scalar_divergences_match_scipy(family):
    p, q = family.make(family.p), family.make(family.q)
    p_peer, q_peer = make_peer(family, family.p), make_peer(family, family.q)
    cross = compute_expectation(p_peer, lambda x: -peer_log_prob(q_peer, x))
    result = jax.jit(
        lambda p, q: (ji.cross_entropy(p, q), ji.kl_divergence(p, q), ji.kl_divergence(p, p))
    )(p, q)
    assert_close(result, [cross, cross - p_peer.entropy(), 0], atol=1e-12)


@jax.jit
def compute_gradients(d, x):
    """Return the gradients of `log_prob`, the entropy, and `cdf` or for vectors the mean."""
    last = (lambda d: d.mean()) if d.event_shape else (lambda d: d.cdf(x))
    return jax.jacrev(lambda d: jnp.stack([d.log_prob(x).sum(), ji.entropy(d), last(d).sum()]))(d)


@pytest.mark.slow
def test_gradients_match_finite_differences_of_scipy(family):
    x, d = sample_points(family), family.make(family.p)

    def compute_expected(arguments):
        peer = make_peer(family, arguments)
        mean = peer.mean() if callable(peer.mean) else peer.mean
        last = mean if d.event_shape else peer.cdf(np.float64(x))
        return np.array([peer_log_prob(peer, x).sum(), peer.entropy(), np.sum(last)])

    gradients = get_leaves_by_name(compute_gradients(d, x))
    for name in set(gradients) - {"points", "total_count"}:
        value = np.float64(family.p[name])
        direction = np.random.default_rng(1).normal(size=value.shape)
        direction = direction + direction.T
        forward, backward = (
            compute_expected(family.p | {name: value + h * direction}) for h in (1e-6, -1e-6)
        )
        result = (np.asarray(gradients[name]) * direction).reshape(3, -1).sum(1)
        assert_close_in_norm(result, (forward - backward) / 2e-6, 2e-5)


@pytest.mark.slow
def test_log_prob_and_cdf_outside_the_support(family):
    # With the shape of `sample_points`, these reuse the programs of the tests above.
    d, shape = family.make(family.p), sample_points(family).shape
    assert len(family.outside) < shape[0]
    x = np.resize(np.float32(family.outside), shape)
    x[-1] = np.nan
    result = jax.device_get(compute_statistics(d, x))
    assert_close(result["log_prob"][:-1], np.full(len(x) - 1, -np.inf))
    assert np.isnan(result["log_prob"][-1])
    if np.isfinite(x[0]).all():
        assert_all_finite(compute_gradients(d, np.resize(x[0], shape)))
    if not d.event_shape:
        assert_close(result["cdf"][:-1], make_peer(family, family.p).cdf(x[:-1]))


def test_invalid_parameters_raise_eagerly_and_give_nan_under_jit(family):
    with pytest.raises(ValueError, match=next(iter(family.invalid))):
        family.make(family.p | family.invalid)
    invalid = family.p | family.invalid
    batched = {k: np.float32([family.p[k], invalid[k]]) for k in family.p}
    x = sample_points(family)[0]

    def compute_results(arguments):
        d = family.build(**arguments)
        return d.log_prob(x), ji.entropy(d), d.mean().sum()

    result = np.array(jax.jit(jax.vmap(compute_results))(batched))
    assert np.isfinite(result[:, 0]).all() and np.isnan(result[:, 1]).all()


@pytest.mark.slow
def test_batched_results_match_vmap(family):
    elements = [family.make(arguments) for arguments in (family.p, family.q)]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *elements)
    assert (batch.batch_shape, batch.event_shape) == ((2,), elements[0].event_shape)
    x = sample_points(family)

    def compute_results(d, x):
        kl = ji.kl_divergence(elements[0], d) if has_kl(family) else ji.entropy(d)
        return d.log_prob(x).T, ji.entropy(d), d.variance(), d.skewness(), d.mode(), kl

    @jax.jit  # in one program, XLA compiles the kernels that the two have in common once
    def compute_both_results(batch, x):
        return compute_results(batch, x[:, None]), jax.vmap(compute_results, (0, None))(batch, x)

    batched_results, mapped = compute_both_results(batch, x)
    chex.assert_trees_all_close(batched_results, mapped, rtol=1e-5, atol=1e-7)
    assert jax.eval_shape(lambda d: d.sample(KEY, (4, 1)), batch).shape == (
        4,
        1,
        2,
        *batch.event_shape,
    )


@jax.jit
def compute_samples_and_mode(d):
    return d.sample(KEY, 20_000), d.mode()


@pytest.mark.slow
def test_samples_match_scipy_and_mode_maximizes_log_prob(family):
    d, peer = family.make(family.p), make_peer(family, family.p)
    samples, mode = compute_samples_and_mode(d)
    samples = np.float64(samples)
    reference = np.float64(sample_points(family, 20_000))
    for actual, expected in zip(
        samples.reshape(20_000, -1).T, reference.reshape(20_000, -1).T, strict=True
    ):
        assert stats.ks_2samp(actual, expected, method="asymp").pvalue > 1e-3
    assert np.all(
        peer_log_prob(peer, np.asarray(mode)[None]) >= peer_log_prob(peer, samples) - 1e-6
    )


def overrides_sampled_log_prob(family):
    names = "_sample_and_log_prob", "_sample_with_logs", "log_prob_of_samples"
    cls = type(family.make(family.p))
    return any(getattr(cls, name) is not getattr(ji.Distribution, name) for name in names)


@pytest.mark.slow
@select_families(lambda x: overrides_sampled_log_prob(x) or x.name in ("Bernoulli", "Laplace"))
def test_sample_and_log_prob_matches_separate_calls(family):
    """The families that inherit the default share its code, so two represent them."""
    d = family.make(family.p)
    samples, log_probs = jax.device_get(d.sample_and_log_prob(KEY, 20_000))
    assert_close(samples, compute_samples_and_mode(d)[0], atol=1e-5)
    assert_close(
        log_probs[:5], compute_statistics(d, np.float32(samples[:5]))["log_prob"], atol=1e-5
    )


@pytest.mark.slow
@select_families(lambda x: not hasattr(make_peer(x, x.p), "pmf"))
def test_continuous_samples_have_pathwise_gradients(family):
    d = family.make(family.p)

    def gradients(d):
        sampled = jax.grad(lambda d: d.sample(KEY, 20_000).mean(0).ravel()[0])(d)
        exact = jax.grad(lambda d: d.mean().ravel()[0])(d)
        return [jax.flatten_util.ravel_pytree(tree)[0] for tree in (sampled, exact)]

    assert_close_in_norm(*jax.jit(gradients)(d), 0.03)


def test_pytree_paths_pickling_and_unconstrain_round_trip(family):
    d = family.make(family.p)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(d)]
    assert [path.removeprefix(".base") for path in paths] == [f".{name}" for name in family.p]
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(d)), d)
    with pytest.raises(AttributeError, match="immutable"):
        d.anything = 1

    def round_trip(d):
        updated = d.constrain(jax.tree.map(lambda raw: -3 * raw - 1, d.unconstrain()))
        return d.constrain(d.unconstrain()), updated.mode()

    restored, updated_mode = jax.jit(round_trip)(d)
    chex.assert_trees_all_close(restored, d, rtol=1e-5)
    assert_all_finite(updated_mode)


@pytest.mark.slow
def test_half_precision_and_strict_promotion(family):
    d, x = family.make(family.p, jnp.bfloat16), sample_points(family)
    compute_total = jax.jit(lambda d: d.log_prob(x).sum() + ji.entropy(d))
    with jax.numpy_dtype_promotion("strict"):
        value, gradients = compute_total(d), jax.eval_shape(jax.grad(compute_total), d)
    peer = make_peer(family, family.p)
    assert value.dtype == np.float32
    assert_close(value, peer_log_prob(peer, x).sum() + peer.entropy())
    assert all(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
@select_families(lambda x: has_kl(x) and x.name not in ("Uniform", "Empirical"))
def test_the_hessian_of_kl_is_the_covariance_of_the_score(family):
    d = family.make(family.p)
    raw, unravel = jax.flatten_util.ravel_pytree(d.unconstrain())

    def batched(x):
        hessian = jax.hessian(lambda v: ji.kl_divergence(d, d.constrain(unravel(v))))(raw)
        return hessian, jax.jacfwd(lambda v: d.constrain(unravel(v)).log_prob(x))(raw)

    hessian, scores = jax.jit(batched)(sample_points(family, 100_000))
    assert_close_in_norm(hessian, np.float64(scores).T @ np.float64(scores) / len(scores), 0.03)


@pytest.mark.slow
@select_families(lambda x: isinstance(x.make(x.p), ji.ExponentialFamily))
def test_natural_parameters(family):
    d, x = family.make(family.p), sample_points(family)

    def rebuild_log_prob(d):
        natural, statistics = d.natural_parameters(), d.sufficient_statistics(x)
        pairs = zip(natural, statistics, strict=True)
        inner = sum((eta[None] * t).reshape(len(x), -1).sum(1) for eta, t in pairs)
        fixed = {"total_count": d.total_count} if "total_count" in family.p else {}
        restored = type(d).from_natural_parameters(natural, **fixed)
        return inner - d.log_normalizer() + d.log_base_measure(x), restored.log_prob(x)

    for result in jax.jit(rebuild_log_prob)(d):
        assert_close(result, peer_log_prob(make_peer(family, family.p), x), atol=1e-5)


def test_lowers_for_accelerators_at_highest_precision(family):
    d, x = family.make(family.p), sample_points(family)

    def loss(d):
        return (
            d.log_prob(x).sum() + ji.entropy(d) + (ji.kl_divergence(d, d) if has_kl(family) else 0)
        )

    exported = jax.export.export(
        jax.jit(
            lambda leaves: jax.tree.leaves(
                jax.grad(loss)(jax.tree.unflatten(jax.tree.structure(d), leaves))
            )
        ),
        platforms=["cuda", "tpu"],
    )
    text = exported(jax.tree.leaves(d)).mlir_module()
    assert text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]")
