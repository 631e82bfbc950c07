"""Entropies and divergences. A size is a number of rows, unless its function says otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import integrate, spatial, special, stats

import jaxinfo as ji
from benchmarks.feature import Feature, Peer, make_jax_peer
from benchmarks.optional import import_optional
from benchmarks.workloads.categorical import compute_kl_optax

distrax = import_optional("distrax")

SIZES = 24, 3000
CLASS_COUNT = 700


def as_categorical(logits):
    return ji.Categorical(logits=logits)


def make_logits(rng, row_count):
    return tuple(2 * rng.standard_normal((2, row_count, CLASS_COUNT), np.float32))


def make_labeled_logits(rng, row_count):
    return make_logits(rng, row_count)[0], rng.integers(CLASS_COUNT, size=row_count, dtype=np.int32)


def make_probabilities(rng, row_count):
    return tuple(special.softmax(x, -1) for x in make_logits(rng, row_count))


def make_positives(rng, row_count):
    return tuple(np.float32(rng.uniform(0.5, 20, (4, row_count))))


def make_gaussians(rng, row_count):
    """Return the means and Cholesky factors of two batches of 12-dimensional Gaussians."""
    means = rng.standard_normal((2, row_count, 12), np.float32)
    factors = np.float32(np.tril(rng.random((2, row_count, 12, 12))) / 4 + np.eye(12))
    return means[0], factors[0], means[1], factors[1]


def make_layers(rng, row_count):
    """Return a student's and a teacher's kernel, of 9,000 classes, and their features."""
    hidden = rng.standard_normal((2, row_count, 96), np.float32)
    return *(rng.standard_normal((2, 96, 9000), np.float32) / 10), *hidden


def make_means(rng, count):
    """Return the means of a mixture of `count` unit normals."""
    return (np.float32(rng.normal(0, 3, count)),)


def make_mixture(means):
    return ji.Mixture(np.full(len(means), 1 / len(means)), ji.Normal(means, 1.0))


def estimate_kl_distrax(means):
    mixing = distrax.Categorical(logits=jnp.zeros(len(means)))
    p = distrax.MixtureSameFamily(mixing, distrax.Normal(means, 1.0))
    x, log_p = p.sample_and_log_prob(seed=jax.random.key(0), sample_shape=1024 * len(means))
    return (log_p - distrax.Normal(0.0, 9.0).log_prob(x)).mean()


def integrate_kl_scipy(means):
    def integrand(x):
        p = stats.norm.pdf(x, means).mean()
        return special.rel_entr(p, stats.norm.pdf(x, 0, 9))

    return integrate.quad(integrand, means.min() - 9, means.max() + 9, epsrel=1e-5)[0]


def integrate_entropy_scipy(means):
    def integrand(x):
        return special.entr(stats.norm.pdf(x, means).mean())

    return integrate.quad(integrand, means.min() - 9, means.max() + 9, epsrel=1e-5)[0]


def compute_swapped_kl_optax(q, p):
    return compute_kl_optax(p, q)


def compute_renyi_divergence(q, p):
    return jax.nn.logsumexp(2 * jax.nn.log_softmax(p) - jax.nn.log_softmax(q), -1)


def compute_renyi_entropy(z):
    return -jax.nn.logsumexp(2 * jax.nn.log_softmax(z), -1)


def compute_hellinger(q, p):
    return jnp.sqrt(1 - jnp.sqrt(jax.nn.softmax(p) * jax.nn.softmax(q)).sum(-1))


def make_top_k_inputs(rng, row_count):
    """Return a student's logits, and the top 20 classes of a teacher."""
    student, teacher = make_logits(rng, row_count)
    indices = np.int32(np.argsort(-teacher)[:, :20])
    return student, indices, np.take_along_axis(special.log_softmax(teacher, -1), indices, -1)


def compute_top_k_kl(q, indices, log_p):
    log_q = jnp.take_along_axis(jax.nn.log_softmax(q), indices, -1)
    residual_p, residual_q = (1 - jnp.exp(x).sum(-1) for x in (log_p, log_q))
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1) + residual_p * jnp.log(
        residual_p / residual_q
    )


def define_logit_feature(call, peer):
    """Compare `call(p, q)` on two batches of logits with the JAX formula `peer(q, p)`."""
    return Feature(
        make_logits,
        SIZES,
        lambda q, p: call(as_categorical(p), as_categorical(q)),
        make_jax_peer("the formula", peer),
    )


def compute_gaussian_kl(mean, factor, other_mean, other_factor):
    """Use one triangular solve. distrax runs two concurrently, which can deadlock on a CPU."""
    right_hand_sides = jnp.concatenate([factor, (mean - other_mean)[..., None]], -1)
    squares = jnp.square(
        jax.scipy.linalg.solve_triangular(other_factor, right_hand_sides, lower=True)
    )
    ratios = other_factor.diagonal(0, -2, -1) / factor.diagonal(0, -2, -1)
    return squares.sum((-2, -1)) / 2 + (jnp.log(ratios) - 0.5).sum(-1)


def compute_ensemble_information(logits):
    probs = jax.nn.softmax(logits.reshape(6, -1, CLASS_COUNT))
    return jax.scipy.special.entr(probs.mean(0)).sum(-1) - jax.scipy.special.entr(probs).sum(
        -1
    ).mean(0)


def compute_pairwise_kl(q, p):
    log_p, log_q = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
    return (jnp.exp(log_p) * log_p).sum(-1, keepdims=True) - jnp.exp(log_p) @ log_q.T


FEATURES = {
    "entropy": Feature(
        make_logits,
        SIZES,
        lambda z, _: ji.entropy(as_categorical(z)),
        make_jax_peer("distrax", lambda z, _: distrax.Categorical(logits=z).entropy()),
    ),
    "kl_divergence": Feature(
        make_logits,
        SIZES,
        lambda q, p: ji.kl_divergence(as_categorical(p), as_categorical(q)),
        make_jax_peer("optax", compute_swapped_kl_optax),
    ),
    "kl_divergence of probabilities": Feature(
        make_probabilities,
        SIZES,
        ji.kl_divergence,
        Peer("SciPy", lambda p, q: stats.entropy(p, q, axis=-1)),
    ),
    "cross_entropy": Feature(
        make_logits,
        SIZES,
        lambda q, p: ji.cross_entropy(as_categorical(p), as_categorical(q)),
        make_jax_peer(
            "optax", lambda q, p: optax.losses.softmax_cross_entropy(q, jax.nn.softmax(p))
        ),
    ),
    "surprisal": Feature(
        make_labeled_logits,
        SIZES,
        lambda z, y: ji.surprisal(as_categorical(z), y),
        make_jax_peer("optax", optax.losses.softmax_cross_entropy_with_integer_labels),
    ),
    "js_divergence": Feature(
        make_probabilities,
        SIZES,
        ji.js_divergence,
        Peer("SciPy", lambda p, q: spatial.distance.jensenshannon(p, q, axis=-1) ** 2),
    ),
    "renyi_divergence": define_logit_feature(
        lambda p, q: ji.renyi_divergence(p, q, 2.0), compute_renyi_divergence
    ),
    "renyi_entropy": define_logit_feature(
        lambda _, q: ji.renyi_entropy(q, 2.0), lambda q, _: compute_renyi_entropy(q)
    ),
    "tsallis_entropy": define_logit_feature(
        lambda _, q: ji.tsallis_entropy(q, 2.0), lambda q, _: 1 - (jax.nn.softmax(q) ** 2).sum(-1)
    ),
    "perplexity": define_logit_feature(
        lambda _, q: ji.perplexity(q), lambda q, _: jnp.exp(distrax.Categorical(logits=q).entropy())
    ),
    "jeffreys_divergence": define_logit_feature(
        ji.jeffreys_divergence,
        lambda q, p: compute_swapped_kl_optax(q, p) + compute_swapped_kl_optax(p, q),
    ),
    "hellinger_distance": define_logit_feature(ji.hellinger_distance, compute_hellinger),
    "total_variation": define_logit_feature(
        ji.total_variation, lambda q, p: jnp.abs(jax.nn.softmax(p) - jax.nn.softmax(q)).sum(-1) / 2
    ),
    "KL from a TopK": Feature(
        make_top_k_inputs,
        SIZES,
        lambda q, indices, log_p: ji.kl_divergence(ji.TopK(indices, log_p), as_categorical(q)),
        make_jax_peer("the formula", compute_top_k_kl),
    ),
    "sampled_kl": Feature(
        lambda rng, sample_count: tuple(-rng.standard_exponential((2, sample_count), np.float32)),
        (60, 700_000),
        lambda q, p: ji.sampled_kl(p, q),
        make_jax_peer("the formula", lambda q, p: jnp.exp(q - p) - 1 - (q - p)),
    ),
    "ensemble_information": Feature(
        make_logits,
        SIZES,
        lambda z, _: ji.ensemble_information(as_categorical(z.reshape(6, -1, CLASS_COUNT))),
        make_jax_peer("the formula", lambda z, _: compute_ensemble_information(z)),
    ),
    "pairwise_kl": Feature(
        make_logits,
        (24, 900),
        lambda q, p: ji.pairwise_kl(as_categorical(p), as_categorical(q)),
        make_jax_peer("one matrix product", compute_pairwise_kl),
    ),
    "blockwise_sum": Feature(
        make_layers,
        (40, 1500),
        lambda w, v, h, g: ji.blockwise_sum(
            ji.kl_divergence, ji.LinearCategorical(g, v), ji.LinearCategorical(h, w)
        ),
        make_jax_peer("optax", lambda w, v, h, g: compute_swapped_kl_optax(h @ w, g @ v).sum()),
    ),
    "blockwise_map": Feature(
        make_layers,
        (40, 1500),
        lambda w, v, h, g: ji.blockwise_map(ji.entropy, ji.LinearCategorical(h, w)),
        make_jax_peer("distrax", lambda w, v, h, g: distrax.Categorical(logits=h @ w).entropy()),
    ),
    "KL of Normals": Feature(
        make_positives,
        (60, 700_000),
        lambda a, b, c, d: ji.kl_divergence(ji.Normal(a, b), ji.Normal(c, d)),
        make_jax_peer(
            "distrax", lambda a, b, c, d: distrax.Normal(a, b).kl_divergence(distrax.Normal(c, d))
        ),
    ),
    "KL of Gammas": Feature(
        make_positives,
        (60, 300_000),
        lambda a, b, c, d: ji.kl_divergence(ji.Gamma(a, b), ji.Gamma(c, d)),
        make_jax_peer(
            "distrax", lambda a, b, c, d: distrax.Gamma(a, b).kl_divergence(distrax.Gamma(c, d))
        ),
    ),
    "KL of MultivariateNormals": Feature(
        make_gaussians,
        (3, 6000),
        lambda a, b, c, d: ji.kl_divergence(
            ji.MultivariateNormal(a, scale_tril=b), ji.MultivariateNormal(c, scale_tril=d)
        ),
        make_jax_peer("the formula", compute_gaussian_kl),
    ),
    "monte_carlo_kl": Feature(
        make_means,
        (3, 40),
        lambda means: (
            ji.monte_carlo_kl(make_mixture(means), ji.Normal(0, 9), key=jax.random.key(0)).value
        ),
        make_jax_peer("distrax", estimate_kl_distrax),
        tolerance=0.1,
    ),
    "quadrature_kl": Feature(
        make_means,
        (3, 40),
        lambda means: ji.quadrature_kl(make_mixture(means), ji.Normal(0, 9)).value,
        Peer("SciPy", integrate_kl_scipy),
    ),
    "quadrature_entropy": Feature(
        make_means,
        (3, 40),
        lambda means: ji.quadrature_entropy(make_mixture(means)).value,
        Peer("SciPy", integrate_entropy_scipy),
    ),
    "monte_carlo_entropy": Feature(
        make_means,
        (3, 40),
        lambda means: ji.monte_carlo_entropy(make_mixture(means), key=jax.random.key(0)).value,
        None,
    ),
    "entropy_bounds": Feature(
        make_means, (3, 400), lambda means: ji.entropy_bounds(make_mixture(means)), None
    ),
    "kl_bounds": Feature(
        make_means,
        (3, 400),
        lambda means: ji.kl_bounds(make_mixture(means), make_mixture(means + 1)),
        None,
    ),
    "fisher_information": Feature(
        make_means, (3, 400), lambda loc: ji.fisher_information(ji.DiagonalNormal(loc, 2.0)), None
    ),
}
