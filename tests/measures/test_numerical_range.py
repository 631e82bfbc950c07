"""Results outside float32's range, or that clipping or an extra axis would make incorrect."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import special, stats

import jaxinfo as ji
from tests.families import dirichlet_kl
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, f32

KEY = jax.random.key(0)


def test_gradient_has_attributes_of_distribution():
    probs = special.softmax([0, 1, 2])
    gradient = jax.grad(ji.entropy)(ji.Categorical(logits=[0.0, 1, 2]))
    assert_close(gradient.logits, -probs * (np.log(probs) + stats.entropy(probs)))
    assert_close(jax.grad(ji.entropy)(ji.Bernoulli(probs=0.75)).probs, -np.log(3))
    gradient = jax.grad(lambda d: d.log_prob(1))(ji.Binomial(4, probs=0.5))
    assert_close(gradient.probs, -4)
    d = ji.Categorical(logits=[0.0, 2, 4], temperature=2.0)
    assert_close([d.logits, d.log_probs], [[0, 2, 4], np.log(probs)])


@pytest.mark.parametrize("through_a_layer", [False, True])
def test_the_surprisal_of_padding_is_zero(through_a_layer):
    def compute_surprisals(z):
        where = np.array([[True], [False], [False], [True]])
        if through_a_layer:
            return ji.surprisal(ji.LinearCategorical(z, np.eye(2), where=where), [1, 0, -100, -100])
        return ji.surprisal(ji.Categorical(logits=z, where=where), [1, 0, -100, -100])

    assert_close(compute_surprisals(jnp.zeros((4, 2))), [np.log(2), 0, 0, np.inf])
    gradient = jax.grad(lambda z: compute_surprisals(z)[:3].sum())(jnp.zeros((4, 2)))
    assert_close(gradient, [[0.5, -0.5]] + [[0, 0]] * 3)


def test_surprisal_rejects_label_column():
    with pytest.raises(ValueError, match="axis of size 1"):
        ji.surprisal(ji.Categorical(logits=np.zeros((4, 2))), np.zeros((4, 1)))


@pytest.mark.parametrize("count", [1, 2])
def test_monte_carlo_kl_is_unbiased_with_few_samples(count):
    p = ji.Normal(np.full(100_000, 0.1), 1)
    result = ji.monte_carlo_kl(p, ji.Normal(0, 1), key=KEY, num_samples=count)
    assert_close(result.value.mean(), 0.005, 0, 4 * 0.1 / (count * 100_000) ** 0.5)
    assert np.isinf(result.standard_error).all() == (count == 1)


GAMMA_KL = -0.99 * special.digamma(0.01) - special.gammaln(0.01)


@pytest.mark.parametrize(
    ("p", "q", "expected"),
    [
        (ji.Gamma(0.01, 1), ji.Gamma(1, 1), GAMMA_KL),
        (ji.Mixture([0.5, 0.5], ji.Gamma([0.01, 0.01], 1)), ji.Exponential(1), GAMMA_KL),
        (ji.Independent(ji.Beta([2], 0.05), 1), ji.Independent(ji.Beta([1], 1), 1), 16.9300),
        (
            ji.Dirichlet([0.01, 1, 3]),
            ji.Dirichlet([2, 1, 1]),
            dirichlet_kl([0.01, 1, 3], [2, 1, 1]),
        ),
        (ji.LogNormal(0, 60), ji.LogNormal(0, 30), 1.5 - np.log(2)),
    ],
    ids=["Gamma", "mixture", "Beta", "Dirichlet", "LogNormal"],
)
def test_monte_carlo_kl_is_unbiased_when_samples_underflow(p, q, expected):
    value, error = ji.monte_carlo_kl(p, q, key=KEY, num_samples=20_000)
    assert abs(value - float(expected)) < 4 * error < 0.1 * float(expected)


@pytest.mark.slow
def test_monte_carlo_gradient_is_unbiased_when_samples_underflow():
    def kl(a):
        return ji.monte_carlo_kl(ji.Gamma(a, 1), ji.Gamma(1, 1), key=KEY, num_samples=10_000).value

    assert_close(jax.grad(kl)(0.01), -0.99 * special.polygamma(1, 0.01), 0.04)


@pytest.mark.slow
def test_near_pairs_have_exact_gradients():
    rng = np.random.default_rng(0)
    a = f32(rng.uniform(-1e4, 1e4, (5, 3)))
    b = f32(a + rng.normal(size=(5, 3)) / 10)
    gradient = jax.grad(
        lambda a: ji.pairwise_kl(*(ji.DiagonalNormal(x, 1) for x in (a, b))).trace()
    )
    assert_close_in_norm(gradient(a), np.float64(a) - b)
    a = f32(rng.normal(size=3) + 1e-6 * rng.normal(size=(5, 3)))
    gradient = jax.grad(lambda b: ji.pairwise_kl(*(ji.Categorical(logits=x) for x in (a, b))).sum())
    probs = special.softmax(np.float64(a), 1)
    assert_close_in_norm(gradient(a), 5 * probs - probs.sum(0), 1e-4)


def test_converted_zero_probability_has_a_finite_gradient():
    distrax = pytest.importorskip("distrax")

    def entropy(probs):
        return ji.entropy(ji.as_distribution(distrax.Categorical(probs=probs)))

    with jax.numpy_rank_promotion("allow"):
        assert_all_finite(jax.grad(entropy)(f32([0.25, 0.75, 0])))


def test_conversion_preserves_event_shape_and_rejects_log_density():
    with jax.numpy_rank_promotion("allow"):
        assert ji.as_distribution(numpyro.MultivariateNormal(0.0, np.eye(2))).event_shape == (2,)
        with pytest.raises(ValueError, match="log_density"):
            ji.as_distribution(numpyro.Delta(1.0, log_density=2.0))


def test_float64_probabilities_do_not_underflow():
    assert_close(ji.kl_divergence([0.5, 0.5], [1.0, 1e-60]), np.log(0.5) + 30 * np.log(10))
    assert_close(ji.Categorical(probs=[1.0, 1e-60]).log_prob(1), np.log(1e-60))
    assert_close(ji.Bernoulli(probs=1 - 1e-9).log_prob(0), np.log(1e-9))
    assert_close(ji.bayes.update([0.5, 0.5], [1e-60, 3e-60]).posterior.probs, [0.25, 0.75])


@pytest.mark.parametrize(
    "call",
    [
        lambda: ji.Beta(2, 3).log_prob(1 - 1e-9),
        lambda: ji.Mixture([1], ji.Gamma([2], 3)).log_prob([1e-50]),
        lambda: ji.Normal(0, 1e-50),
        lambda: ji.Normal(1e50, 1),
        lambda: ji.topological_entropy([[1e-50]]),
    ],
)
def test_error_caused_by_float32_cast_suggests_x64(call):
    with pytest.raises(ValueError, match=r"float32.*jax_enable_x64"):
        call()


def test_graphs_whose_powers_underflow():
    hessenberg, tilted = np.tril(np.ones((42, 42)), 1), 10 * np.eye(42, k=1) + np.eye(42, k=-1)
    ring = np.roll(np.diag(np.repeat([1e3, 1e-3], 21)), 1, 1)
    expected = [4 * np.cos(np.pi / 44) ** 2, 2 * 10**0.5 * np.cos(np.pi / 43), 1]
    result = ji.topological_entropy(np.stack([hessenberg, tilted, ring]))
    assert_close(result, np.log(expected), atol=1e-5)
    result = ji.topological_entropy(np.tril(np.ones((100, 100)), 1))
    assert_close(result, 2 * np.log(2 * np.cos(np.pi / 102)))


@pytest.mark.parametrize("states", [81, 161])
def test_stationary_distribution_with_underflowing_states(states):
    up = np.where(np.arange(states) < states // 2, 0.1, 0.9)
    transitions = np.diag(up[:-1], 1) + np.diag(1 - up[1:], -1)
    transitions[0, 0], transitions[-1, -1] = 1 - up[0], up[-1]
    expected = special.softmax(np.r_[0, np.log(up[:-1] / (1 - up[1:])).cumsum()])
    order = np.random.default_rng(0).permutation(states)
    result = ji.stationary_distribution(transitions[order][:, order])
    assert_close(result, expected[order], 1e-4, 1e-37)


@pytest.mark.slow
def test_stationary_gradient_with_underflowing_transitions():
    def compute_first_probability(barrier):  # sigmoid(barrier − 200)
        logits = jnp.array([[0, -barrier], [-200, 0]])
        return ji.stationary_distribution(ji.Categorical(logits=logits))[0]

    assert_close(jax.value_and_grad(compute_first_probability)(200.0), [0.5, 0.25], 1e-4)


@pytest.mark.parametrize("family", [ji.Normal, ji.Laplace])
def test_gradients_at_extreme_scales(family):
    def compute_gradients(unit):
        def values(scale):
            d = family(0, scale)
            return d.log_prob(2 * unit), ji.kl_divergence(family(0, unit / 4), d)

        return jax.numpy.array(jax.jacrev(values)(unit)) * unit

    expected = [3, 15 / 16] if family is ji.Normal else [1, 3 / 4]
    assert_close(jax.jit(jax.vmap(compute_gradients))(f32([1e-25, 1e25])), [expected] * 2)


def test_weights_near_the_largest_float():
    assert_close(ji.normalize([3e38, 3e38, 1.5e38]), [0.4, 0.4, 0.2])
    assert_close(ji.von_neumann_entropy(1e38 * (1 - np.eye(3))), np.log(2))


@pytest.mark.slow
def test_renyi_between_normals_at_extreme_scales():
    unit = f32([1e-25, 1, 1e25])
    p, q = ji.Normal(0, unit), ji.Normal(unit, 2 * unit)
    for alpha, expected in [(2, np.log(16 / 7) / 2 + 1 / 7), (np.inf, np.log(2) + 1 / 6)]:
        assert_close(ji.renyi_divergence(p, q, alpha), [expected] * 3)
