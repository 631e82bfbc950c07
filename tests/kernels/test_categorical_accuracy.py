"""Categorical measures and their gradients against mpmath."""

import itertools
from functools import partial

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
    categorical_cross_entropy,
    categorical_kl,
    f32,
    floats,
    softmax,
)

pytestmark = pytest.mark.rounding

INF = np.inf


def on_logits(measure, *logits, **options):
    return measure(*(ji.Categorical(logits=z, **options) for z in logits))


@jax.jit
def all_measures(a, b):
    both = (0, 1)
    return (
        jax.value_and_grad(lambda a, b: on_logits(ji.kl_divergence, a, b), both)(a, b),
        jax.value_and_grad(lambda a, b: on_logits(ji.cross_entropy, a, b), both)(a, b),
        jax.value_and_grad(lambda a: on_logits(ji.entropy, a))(a),
    )


def check_pair(a, b, rtol=1e-5, grad_rtol=None, result=None):
    p, q = softmax(a), softmax(b)
    kl, p_grad, q_grad = categorical_kl(p, q)
    cross, cross_grad = categorical_cross_entropy(p, q)
    entropy, entropy_grad = categorical_cross_entropy(p, p)
    leaves = jax.tree.leaves(result or all_measures(a, b))
    expected = [kl, p_grad, q_grad, cross, cross_grad, q_grad, entropy, entropy_grad]
    assert leaves[0] >= 0
    for actual, reference in zip(leaves, expected, strict=True):
        if actual.ndim:
            assert_close_in_norm(actual, reference, grad_rtol or rtol)
        else:
            assert_close(actual, reference, rtol, atol=1e-37)


def make_pair(kind, class_count, distance, rng):
    a = rng.normal(size=class_count) * {"flat": 1e-6, "wide": 12}.get(kind, 1)
    a[0] += {"peaked": 20, "mildly peaked": 9}.get(kind, 0)
    b = a + distance * rng.normal(size=class_count)
    if kind == "max perturbed":
        a *= 0.01
        a[0] = 0.05
        b = a + distance * (np.arange(class_count) == 0)
    if kind == "shifted":
        b += 7.3
    if kind == "offset":
        a, b = a + 1000, b - 3000
    for mask, name in [(-INF, "masked"), (-1e9, "masked with -1e9")]:
        if kind == name:
            a[1] = b[1] = a[2] = mask
            b[2] -= 25
    if kind == "q peaks where p is masked":
        a[1], b[1] = -1e9, 50
    if kind == "q alone masked with -1e9":
        b[a.argmax()] = -1e9
    return a, b


KINDS = [
    "random",
    "flat",
    "wide",
    "peaked",
    "mildly peaked",
    "max perturbed",
    "shifted",
    "offset",
    "masked",
    "masked with -1e9",
    "q peaks where p is masked",
    "q alone masked with -1e9",
]


@pytest.mark.parametrize("class_count", [5, 32, 300])
@pytest.mark.parametrize("kind", KINDS)
def test_float32_sweep(kind, class_count):
    rng = np.random.default_rng(class_count)
    for distance in 10.0 ** np.arange(-6, 2.1, 0.5):
        check_pair(*map(f32, make_pair(kind, class_count, distance, rng)))


def test_jeffreys_divergence_and_its_gradients():
    rng = np.random.default_rng(3)
    compute = jax.jit(jax.value_and_grad(partial(on_logits, ji.jeffreys_divergence), (0, 1)))
    for kind, distance in itertools.product(KINDS[:8], [1e-5, 0.3, 30]):
        a, b = map(f32, make_pair(kind, 32, distance, rng))
        p, q = softmax(a), softmax(b)
        forward, backward = categorical_kl(p, q), categorical_kl(q, p)
        value, (a_grad, b_grad) = compute(a, b)
        assert_close(value, forward[0] + backward[0], 1e-5)
        assert_close_in_norm(a_grad, floats(forward[1]) + floats(backward[2]), 1e-5)
        assert_close_in_norm(b_grad, floats(forward[2]) + floats(backward[1]), 1e-5)


@pytest.mark.parametrize("kind", ["random", "max perturbed", "peaked"])
@pytest.mark.slow
def test_float32_sweep_at_vocabulary_size(kind):
    rng = np.random.default_rng(0)
    for distance in [1e-6, 0.3]:
        check_pair(*map(f32, make_pair(kind, 20_000, distance, rng)))


@pytest.mark.parametrize("kind", KINDS)
def test_float64_sweep(kind, float64):
    rng = np.random.default_rng(1)
    for distance in [1e-10, 1e-4, 0.5, 3, 100]:
        check_pair(*make_pair(kind, 40, distance, rng), rtol=1e-12)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_computed_in_float32(dtype):
    rng = np.random.default_rng(2)
    for distance in [0.01, 1, 10]:
        a, b = (jnp.asarray(z, dtype) for z in make_pair("random", 50, distance, rng))
        (kl, grads), *_ = all_measures(a, b)
        assert (kl.dtype, grads[0].dtype, grads[1].dtype) == (jnp.float32, dtype, dtype)
        check_pair(a, b, grad_rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("forms", [("probs", "probs"), ("probs", "logits"), ("logits", "probs")])
@pytest.mark.parametrize("distance", [1e-5, 1e-3, 0.5, 8])
def test_kl_of_probs_is_accurate(forms, distance):
    logits = make_pair("random", 40, distance, np.random.default_rng(3))
    values = [
        f32(floats(softmax(z)) if form == "probs" else z)
        for form, z in zip(forms, logits, strict=True)
    ]
    p, q = (softmax(v, are_probs=form == "probs") for form, v in zip(forms, values, strict=True))
    kl, *expected_grads = categorical_kl(p, q)

    def compute_actual(a, b):
        return ji.kl_divergence(ji.Categorical(**{forms[0]: a}), ji.Categorical(**{forms[1]: b}))

    value, grads = jax.value_and_grad(compute_actual, (0, 1))(*values)
    assert_close(value, kl)
    for form, v, grad, expected_grad in zip(forms, values, grads, expected_grads, strict=True):
        assert_close_in_norm(grad * v if form == "probs" else grad, expected_grad, 3e-5)


@pytest.mark.parametrize("temperatures", [(3.0, 3.0), (0.07, 0.07), (0.7, 0.70001), (100.0, 0.5)])
@pytest.mark.parametrize("distance", [1e-6, 1e-2, 2])
def test_temperature_does_not_round_logits(temperatures, distance):
    a, b = map(f32, make_pair("masked", 20, distance, np.random.default_rng(4)))
    s, t = map(f32, temperatures)
    kl, p_grad, q_grad = categorical_kl(softmax(a, s), softmax(b, t))

    def compute_actual(a, b, t):
        p = ji.Categorical(logits=a, temperature=s)
        return ji.kl_divergence(p, ji.Categorical(logits=b, temperature=t))

    value, grads = jax.value_and_grad(compute_actual, (0, 1, 2))(a, b, t)
    assert_close(value, kl)
    assert_close_in_norm(grads[0] * s, p_grad)
    assert_close_in_norm(grads[1] * t, q_grad)
    assert_close(grads[2], -floats(q_grad) @ np.where(b > -INF, b, 0) / t**2, rtol=1e-4)


def test_constants_inside_jit_are_not_reassociated():
    a, b = map(f32, make_pair("shifted", 5, 1e-6, np.random.default_rng(5)))
    expected = categorical_kl(softmax(a), softmax(b))[0]
    assert_close(jax.jit(lambda b: on_logits(ji.kl_divergence, a, b))(b), expected)
    assert_close(jax.jit(lambda a: on_logits(ji.kl_divergence, a, b))(a), expected)
    assert_close(jax.jit(lambda: on_logits(ji.kl_divergence, a, b))(), expected)


def test_min_float_is_a_mask_at_any_temperature():
    low = np.finfo(np.float32).min
    a, b = f32([1, low, 0, low]), f32([0, low, 2, 1])
    value, grads = jax.value_and_grad(
        lambda a, b, t: on_logits(ji.kl_divergence, a, b, temperature=t), (0, 1, 2)
    )(a, b, 0.5)
    masked = [softmax(np.where(z == low, -INF, z), 0.5) for z in (a, b)]
    assert_close(value, categorical_kl(*masked)[0])
    assert_all_finite(grads)


CLOSE = f32([0.3, -1.2, 2.1, 0.7, -0.4])


@pytest.mark.parametrize(
    ("a", "b", "kl"),
    [
        ([1.5, -INF, 0.25, -0.5], [0.5, -INF, 1, 0], 0.332913),
        ([2, -130, 0], [1, 0, 0.5], 0.374537),
        ([0, 1, 0], [0, 1, -120], 25.1948),
        (CLOSE, CLOSE + f32(1e-4) * f32([1, -2, 0.5, 3, -1]), 6.024e-9),
    ],
)
def test_known_divergences(a, b, kl):
    assert_close(on_logits(ji.kl_divergence, a, b), kl, rtol=1e-4)
    check_pair(f32(a), f32(b))


def test_known_entropies():
    assert_close(on_logits(ji.entropy, [20, 0, -1]), 5.99659e-8)
    assert_close(on_logits(ji.entropy, np.float16([4e4, 4e4, -4e4])), mp.log(2))
    value, grad = jax.value_and_grad(lambda z: ji.entropy(jax.nn.softmax(z)))(f32([1, -140, 0]))
    assert_close(value, 0.582203)
    assert_close(grad, [-0.196612, 0, 0.196612])


def test_known_cross_entropy_in_forward_mode():
    def loss(z):
        return ji.cross_entropy([0.25, 0, 0.75], ji.Categorical(logits=z))

    z = f32([0.5, -INF, 2])
    assert_close(loss(z), 0.576413)
    assert_close(jax.jacfwd(loss)(z), [-0.0675745, 0, 0.0675745])


def test_cross_entropy_gradient_at_zero_probability():
    q = f32([0.2, 0.3, 0.5])
    grad = jax.grad(lambda p: ji.cross_entropy(p, q))(f32([0.5, 0, 0.5]))
    assert_close(grad, -np.log(q) + np.log(0.1) / 2)


def test_known_log_probabilities():
    assert ji.Categorical(probs=[0.5, 0.5, 0]).log_prob(2) == -INF
    assert_close(ji.surprisal(ji.Categorical(logits=f32(3e6) + f32([0, 1, 2.5])), 1), 1.76637)
    half = jnp.asarray([12, 6, 5.5, 4], jnp.bfloat16)
    assert_close(ji.surprisal(ji.Categorical(logits=half), 0), 0.00430836)


def test_log_prob_gradient_is_accurate_near_probability_one():
    z = f32([30, 0, -1])
    grad = jax.grad(lambda z: ji.Categorical(logits=z).log_prob(0))(z)
    assert_close(grad, [(k == 0) - p for k, p in enumerate(softmax(z))])


def test_support_is_determined_from_logits():
    assert on_logits(ji.kl_divergence, [0, -200], [0, -INF]) == INF
    assert on_logits(ji.cross_entropy, [0, -200], [0, -INF]) == INF
    assert on_logits(ji.kl_divergence, [0, 1], [-INF, -INF]) == INF
    assert ji.kl_divergence([0.5, 0.5], [1, 0]) == INF
    assert_all_finite(all_measures(f32([0, 1]), f32([0, -INF]))[0][1])


@pytest.mark.parametrize("q_row", [[0, 1, 2], [-INF, -INF, -INF]])
def test_padding_has_no_value_and_no_gradient(q_row):
    for leaf in jax.tree.leaves(all_measures(f32([-INF] * 3), f32(q_row))):
        assert_close(leaf, np.zeros(leaf.shape))


@pytest.mark.parametrize("bad", [np.nan, INF])
@pytest.mark.parametrize("other", [[0, 1, 2], [-INF, 1, 2]])
def test_invalid_logit_propagates_nan(bad, other):
    invalid_logits = f32([bad, 0, 1])
    for (value, grads), *_ in [
        all_measures(invalid_logits, f32(other)),
        all_measures(f32(other), invalid_logits),
    ]:
        assert np.isnan(value)
        assert all(np.isnan(grad).any() for grad in grads)
    assert np.isnan(all_measures(invalid_logits, f32(other))[2][0])
    assert np.isnan(jax.jit(lambda z: ji.Categorical(logits=z).log_prob(1))(invalid_logits))


@pytest.mark.parametrize("b", [[1.5, -INF, 0.25, -0.5], [0.5, -INF, 1, 0], [-9, -INF, 6, 0]])
def test_hessians_with_a_mask(b):
    a, b = f32([1.5, -INF, 0.25, -0.5]), f32(b)
    p, q = floats(softmax(a)), floats(softmax(b))
    fisher = np.diag(p) - np.outer(p, p)
    expected_grad = floats(categorical_kl(softmax(a), softmax(b))[1])
    hessian = jax.hessian(lambda a, b: on_logits(ji.kl_divergence, a, b), (0, 1))
    (pp, pq), (qp, qq) = jax.jit(hessian)(a, b)
    assert_close_in_norm(qq, np.diag(q) - np.outer(q, q), 1e-4)
    assert_close_in_norm(pq, -fisher)
    assert_close_in_norm(qp, -fisher)
    assert_close_in_norm(
        pp,
        fisher + np.diag(expected_grad) - np.outer(p, expected_grad) - np.outer(expected_grad, p),
    )
    reverse_hessian = jax.jit(jax.jacrev(jax.grad(lambda a: on_logits(ji.kl_divergence, a, b))))(a)
    assert_close_in_norm(reverse_hessian, pp)


def test_logits_computed_inside_jit_are_rounded_once():
    """XLA may fuse the caller's product into each use, with or without rounding it."""
    gain = f32(1.37)
    for kind in ["peaked", "shifted"]:
        a, b = map(f32, make_pair(kind, 5, 1e-5, np.random.default_rng(6)))
        (kl, _), _, (entropy, _) = jax.jit(lambda a, b, g: all_measures(g * a, g * b))(a, b, gain)
        p, q = softmax(gain * a), softmax(gain * b)
        assert_close([kl, entropy], [categorical_kl(p, q)[0], categorical_cross_entropy(p, p)[0]])
    z = f32(np.random.default_rng(7).normal(size=(300, 200)))
    affine = jax.jit(lambda z, g: ji.Categorical(logits=g * z + g).probs)(z, gain)
    assert_close(affine, special.softmax(np.float64(gain) * z, 1))


def test_entropy_does_not_require_exact_division():
    """XLA may multiply by a reciprocal, so that the maximum divided by itself is not 1."""
    for probs in f32([[0.9999998, 1.52e-7], [0.99999994, 0], [0.9999999, 1e-7]]):
        expected = -sum(x * mp.log(x) for x in softmax(probs, are_probs=True) if x)
        assert_close(ji.entropy(probs), expected)


def test_subnormal_probability_gives_no_nan():
    q = f32([0.75, 0.25, 3e-42])
    for p in q, f32([0.5, 0.25, 0.25]):
        assert not np.isnan(jax.grad(ji.kl_divergence, (0, 1))(p, q)).any()
