"""The measures used as training losses, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import jaxinfo as ji
from tests.helpers import (
    assert_all_finite,
    assert_close,
    assert_close_in_norm,
    categorical_kl,
    exact,
    f32,
    floats,
    softmax,
)

RNG = np.random.default_rng(0)
NOISE_SCALES = [30, 1, 1e-2, 1e-4, 1e-6]


def make_categorical(logits, **options):
    return ji.Categorical(logits=logits, **options)


def sample_perturbed_logits(count, noise_scale, classes=40):
    return f32(3 * RNG.normal(size=classes) + noise_scale * RNG.normal(size=(count, classes)))


def compute_mixture_information(members, weights):
    """Σ w·KL(member‖mixture), its gradient in each member's logits, and each KL."""
    mixture = [mp.fdot(weights, column) for column in zip(*members, strict=True)]
    kls, gradients, _ = zip(*(categorical_kl(p, mixture) for p in members), strict=True)
    return mp.fdot(weights, kls), floats(gradients) * floats(weights)[:, None], kls


def assert_gradients_close(actual, expected, members, noise_scale):
    for actual_row, expected_row, p in zip(actual, expected, members, strict=True):
        # Far apart, each log-ratio to the mixture is near its limit, and is rounded at that size.
        tolerance = 2e-7 * float(1 - max(p)) * (noise_scale > 1)
        assert_close(actual_row, expected_row, 0, 2e-5 * np.abs(expected_row).max() + tolerance)


@jax.jit
def compute_weighted_js(z, weight):
    js = jax.value_and_grad(
        lambda z, w: ji.js_divergence(make_categorical(z[0]), make_categorical(z[1]), weight=w),
        (0, 1),
    )
    return js(z, weight)


@pytest.mark.parametrize("noise_scale", NOISE_SCALES)
@pytest.mark.parametrize("weight", [2**-20, 0.125, 0.5, 1 - 2**-10])
@pytest.mark.rounding
def test_weighted_js(noise_scale, weight):
    z = sample_perturbed_logits(2, noise_scale)
    if noise_scale >= 1:
        z[0, 0] = z[1, 1] = -np.inf
    members = [softmax(row) for row in z]
    value, gradients, kls = compute_mixture_information(members, exact([weight, 1 - weight]))
    result, (logit_gradients, weight_gradient) = compute_weighted_js(z, weight)
    assert_close(result, value)
    assert_gradients_close(logit_gradients, gradients, members, noise_scale)
    assert_close(weight_gradient, kls[0] - kls[1], atol=1e-5 * float(max(kls)))


def test_weighted_js_boundary_weights_and_other_operands():
    z = sample_perturbed_logits(2, 30)
    z[0, 0] = z[1, 1] = -np.inf
    for weight in (0.0, 1.0):
        value, (gradients, _) = compute_weighted_js(z, weight)
        assert value == 0
        assert not gradients.any()
    assert compute_weighted_js(z[[0, 0]], 0.3)[0] == 0
    assert np.isnan(compute_weighted_js(z, 1.5)[0])
    max_divergence = special.entr([0.25, 0.75]).sum()
    assert_close(ji.js_divergence(ji.Empirical([1, 2]), ji.Dirac(3.0), weight=0.25), max_divergence)
    assert_close(ji.js_divergence([1, 0], ji.Bernoulli(probs=1), weight=0.25), max_divergence)
    with pytest.raises(ValueError, match="`weight`"):
        ji.js_divergence([1, 0], [0, 1], weight=-0.1)

    def sharded(p, q):
        return ji.js_divergence(
            *(ji.ShardedCategorical(make_categorical(x), "v") for x in (p, q)), weight=0.25
        )

    result = jax.vmap(sharded, axis_name="v")(*z.reshape(2, 2, -1))
    assert_close(result[0], compute_weighted_js(z, 0.25)[0])


@pytest.mark.parametrize("noise_scale", NOISE_SCALES)
@pytest.mark.parametrize("form", ["logits", "tempered", "probs"])
@pytest.mark.rounding
def test_ensemble_information(noise_scale, form):
    z = sample_perturbed_logits(5, noise_scale) - 100 * (noise_scale > 1e-3)
    z[:, 0] = z[: int(noise_scale >= 1), 1] = -np.inf
    temperature = 2 if form == "tempered" else 1
    if form == "probs":
        z = f32(special.softmax(z / max(noise_scale, 1), -1))
    members = [softmax(row, temperature, are_probs=form == "probs") for row in z]
    value, gradients, _ = compute_mixture_information(members, [mp.mpf(1) / 5] * 5)
    result, gradient = jax.value_and_grad(
        lambda z: ji.ensemble_information(
            z if form == "probs" else make_categorical(z, temperature=temperature)
        )
    )(z)
    assert_close(result, value)
    assert_gradients_close(
        gradient * (z if form == "probs" else temperature), gradients, members, noise_scale
    )


def test_ensembles_by_axis_with_padding_and_through_a_layer():
    hidden, kernel = f32(RNG.normal(size=(2, 3, 4))), f32(RNG.normal(size=(4, 6)))
    z = hidden @ kernel
    probs = special.softmax(np.float64(z), -1)

    def expected(p, axis):
        return special.entr(p.mean(axis)).sum(-1) - special.entr(p).sum(-1).mean(axis)

    assert_close(ji.ensemble_information(probs), expected(probs, 0))
    assert_close(
        ji.ensemble_information(ji.LinearCategorical(hidden, kernel), axis=-1), expected(probs, 1)
    )
    assert not ji.ensemble_information(make_categorical(z[[0, 0]])).any()
    mask = np.array([[1, 0, 1], [0, 0, 0]], bool)[..., None]
    result, gradients = jax.vjp(
        lambda z: ji.ensemble_information(make_categorical(z, where=mask), axis=1), z
    )
    assert_close(result, [expected(probs[0, ::2], 0), 0])
    assert (np.abs(gradients(jnp.ones(2))[0]).sum(-1, keepdims=True) > 0).tolist() == mask.tolist()
    z[0, 1, 0] = np.nan
    assert np.isnan(ji.ensemble_information(make_categorical(z))).tolist() == [False, True, False]
    bernoulli_information = ji.ensemble_information(ji.Bernoulli(probs=[0.25, 0.75]))
    assert_close(bernoulli_information, expected(np.array([[0.25, 0.75], [0.75, 0.25]]), 0))
    for axis in (2, -2):
        with pytest.raises(ValueError, match="`axis`"):
            ji.ensemble_information(probs, axis=axis)


@pytest.mark.rounding
def test_sampled_kl():
    log_p = f32(-RNG.exponential(size=60))
    log_q = f32(log_p + RNG.choice([-1, 1], 60) * np.logspace(-7, 1.3, 60))
    d = [b - a for a, b in zip(exact(log_p), exact(log_q), strict=True)]
    assert_close(ji.sampled_kl(log_p, log_q), [mp.expm1(x) - x for x in d], 2e-6)
    gradients = jax.grad(lambda *x: ji.sampled_kl(*x).sum(), (0, 1))(log_p, log_q)
    assert_close([-gradients[0], gradients[1]], [[mp.expm1(x) for x in d]] * 2, 2e-6)
    assert ji.sampled_kl(*jnp.bfloat16([-1, -2])).dtype == np.float32


def test_sampled_kl_padding_and_invalid_input():
    extremes = f32([-np.inf, -1, -np.inf, -200]), f32([-np.inf, -np.inf, -1, 0])
    assert_close(ji.sampled_kl(*extremes), [0, np.inf, np.inf, np.inf])
    gradient = jax.grad(lambda *x: ji.sampled_kl(*x).sum(), 1)(*extremes)
    assert_close(gradient[:2], [0, -1])
    assert ((gradient[2:] > 1e38) & np.isfinite(gradient[2:])).all()
    assert np.isnan(
        jax.jit(ji.sampled_kl)(f32([np.nan, np.inf, -np.inf]), f32([-np.inf, 0, np.nan]))
    ).all()
    with pytest.raises(ValueError, match="every other"):
        ji.sampled_kl(np.zeros((3, 1)), np.zeros(3))


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_log_normalizer_is_the_logsumexp(temperature):
    z = f32([[1, 2, -np.inf], [0, -30, -40], [-np.inf] * 3, [900, 900, -3e38]])

    def total(z, temperature):
        return make_categorical(z, temperature=temperature).log_normalizer()

    logits = np.float64(z[[0, 1, 3]]) / temperature
    value, (gradients, temperature_gradient) = (
        total(z, temperature),
        jax.jacobian(total, (0, 1))(z, temperature),
    )
    assert_close(
        value,
        np.insert([mp.log(mp.fsum(map(mp.exp, row))) for row in exact(logits)], 2, 0).tolist(),
    )
    probs = np.insert(special.softmax(logits, -1), 2, 0, 0)
    assert_close(gradients.sum(0), probs / temperature)
    assert_close(
        temperature_gradient, -(probs * np.nan_to_num(z, neginf=0)).sum(-1) / temperature**2
    )
    hessian = jax.hessian(total)(z[0], temperature)
    assert_close(hessian, (np.diag(probs[0]) - np.outer(probs[0], probs[0])) / temperature**2)
    assert np.isnan(jax.jit(total)(f32([[np.inf, 0], [np.nan, 0]]), temperature)).all()


def test_overflowing_order_is_treated_as_infinite():
    assert_close(ji.renyi_entropy([0.25] * 4, 1e38), np.log(4))
    assert_close(ji.renyi_divergence([0.5, 0.5], [0.999, 0.001], 1e38), np.log(500))


def make_top_k(z, k=8):
    log_probs, indices = jax.lax.top_k(make_categorical(z).log_probs, k)
    return ji.TopK(indices, log_probs)


def merge_unlisted_classes(teacher, z, temperature=1):
    """Return p and q on k + 1 outcomes, and a map from a gradient in those to q's classes."""
    listed, q = np.asarray(teacher.indices), softmax(z, temperature)
    p, listed_probs = [mp.exp(x) for x in exact(teacher.log_probs)], [q[i] for i in listed]
    remainder = 1 - mp.fsum(listed_probs)

    def expand_gradient(gradients):
        class_gradient = floats([x / remainder * gradients[-1] for x in q])
        class_gradient[listed] = floats(gradients[:-1])
        return class_gradient / temperature

    return [*p, 1 - mp.fsum(p)], [*listed_probs, remainder], expand_gradient


@pytest.mark.parametrize(
    ("noise_scale", "rtol"), [(30, 1e-5), (1, 1e-5), (1e-2, 1e-5), (1e-3, 1e-4)]
)
@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.rounding
def test_top_k_on_either_side(noise_scale, rtol, offset):
    z = sample_perturbed_logits(2, noise_scale) + offset
    teacher = make_top_k(z[0] / max(noise_scale, 1))
    p, q, expand_gradient = merge_unlisted_classes(teacher, z[1])
    value, _, gradients = categorical_kl(p, q)
    result, gradient = jax.value_and_grad(lambda z: ji.kl_divergence(teacher, make_categorical(z)))(
        z[1]
    )
    assert_close(result, value, rtol)
    assert_close_in_norm(gradient, expand_gradient(gradients), rtol)
    value, gradients, _ = categorical_kl(q, p)
    result, gradient = jax.value_and_grad(lambda z: ji.kl_divergence(make_categorical(z), teacher))(
        z[1]
    )
    assert_close(result, value, rtol)
    assert_close_in_norm(gradient, expand_gradient(gradients), rtol)


@pytest.mark.parametrize(
    "measure",
    [
        ji.cross_entropy,
        ji.jeffreys_divergence,
        ji.total_variation,
        lambda p, q: ji.js_divergence(q, p, weight=0.25),
        lambda p, q: ji.renyi_divergence(p, q, 2) + ji.renyi_entropy(p, 2) + ji.entropy(p),
    ],
)
@pytest.mark.slow
def test_top_k_measures_match_merged_probabilities(measure):
    z = sample_perturbed_logits(2, 1)
    teacher = make_top_k(z[0])
    p, q, _ = merge_unlisted_classes(teacher, z[1], 2)
    expected = measure(f32(floats(p)), f32(floats(q)))
    assert_close(measure(teacher, make_categorical(z[1], temperature=2)), expected)
    assert_close(measure(teacher, special.softmax(z[1] / 2)), expected)
    other = ji.TopK(teacher.indices[::-1], f32(np.log(floats(q[-2::-1]))))
    assert_close(measure(teacher, other), expected)


def test_top_k_gradients_in_teacher_and_temperature():
    z = sample_perturbed_logits(2, 1)
    teacher = make_top_k(z[0])

    def kl(log_probs, temperature):
        return ji.kl_divergence(
            ji.TopK(teacher.indices, log_probs), make_categorical(z[1], temperature=temperature)
        )

    p, q, expand_gradient = merge_unlisted_classes(teacher, z[1], 2)
    ratios = np.log(floats(p) / floats(q))
    log_prob_gradient, temperature_gradient = jax.grad(kl, (0, 1))(teacher.log_probs, 2.0)
    assert_close_in_norm(log_prob_gradient, floats(p[:-1]) * (ratios[:-1] - ratios[-1]))
    assert_close(temperature_gradient, -expand_gradient(categorical_kl(p, q)[2]) @ z[1] / 2)


@pytest.mark.rounding
def test_top_k_preserves_tiny_residual_mass():
    z = f32([0, -20, -22, -23, -25])
    teacher = make_top_k(z, 2)
    p, q, _ = merge_unlisted_classes(teacher, z * 0)
    assert_close(ji.kl_divergence(make_categorical(z * 0), teacher), categorical_kl(q, p)[0])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_top_k_of_full_support_matches_categorical_kl(dtype):
    z = f32(RNG.normal(size=(2, 50, 8)))
    z[..., 0] = -np.inf
    log_probs = jax.nn.log_softmax(z[0]).astype(dtype)
    teacher = ji.TopK(np.tile(np.arange(8), (50, 1)), log_probs)
    for order in (1, -1):
        assert_close(
            ji.kl_divergence(*(teacher, make_categorical(z[1]))[::order]),
            ji.kl_divergence(*(make_categorical(log_probs), make_categorical(z[1]))[::order]),
        )
    assert ji.kl_divergence(ji.TopK([0], [-1e-3]), [1, 0]) == np.inf
    assert ji.kl_divergence([0.5, 0.5], ji.TopK([0], [0.0])) == np.inf


def test_top_k_padding_and_unused_slots():
    half = np.log(0.5)
    teacher = ji.TopK([[2, -1], [0, 0]], f32([[half, -np.inf], [-np.inf, -np.inf]]))
    value, gradients = jax.vjp(
        lambda z: ji.kl_divergence(teacher, make_categorical(z)), jnp.zeros((2, 4))
    )
    assert_close(value, [np.log(4 / 3) / 2, 0])
    assert_close(gradients(jnp.ones(2))[0], [[1 / 12, 1 / 12, -0.25, 1 / 12], [0] * 4])
    assert_close(ji.surprisal(teacher, [2, -100]), [-half, 0])
    assert teacher.mode().tolist() == [2, -1]

    def compute_zero_weight_loss(kernel):
        student = ji.LinearCategorical(np.ones((2, 3)), kernel, temperature=2)
        return ji.blockwise_sum(ji.kl_divergence, teacher, student, weights=[0, 0])

    assert_all_finite(jax.value_and_grad(compute_zero_weight_loss)(jnp.ones((3, 4))))


@pytest.mark.parametrize(
    ("indices", "log_probs", "match"),
    [
        ([1, 1], [-1, -2], "different classes"),
        ([1, -1], [-1, -2], "different classes"),
        ([1, 3], [-1, -2], "less than the class count of `q`, 3"),
        ([1, 2], [2, 1], "sum to at most 1"),
    ],
)
def test_invalid_top_k_raises_or_gives_nan_row(indices, log_probs, match):
    def kl(indices, log_probs):
        return ji.kl_divergence(ji.TopK(indices, log_probs), make_categorical([0, 1, 2]))

    args = np.array([[0, 1], indices]), f32([[-1, -2], log_probs])
    with pytest.raises(ValueError, match=match):
        kl(*args)
    assert np.isnan(jax.jit(kl)(*args)).tolist() == [False, True]


def test_top_k_rejects_unlisted_classes():
    first, second = ji.TopK([0], [-1]), ji.TopK([1], [-1])
    with pytest.raises(ValueError, match="same classes"):
        ji.kl_divergence(first, second)
    with pytest.raises(ValueError, match="among"):
        first.log_prob(1)
    assert np.isnan(jax.jit(ji.kl_divergence)(first, second))
    with pytest.raises(TypeError, match="second"):
        ji.TopK(*jax.lax.top_k(jnp.zeros(3), 1))
