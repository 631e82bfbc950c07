"""Gaussian densities and divergences against mpmath."""

import itertools

import jax
import mpmath as mp
import numpy as np
import pytest

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, exact, f32, floats

pytestmark = pytest.mark.rounding

FORMS = ["cov", "scale_tril", "precision"]
DIM = 4

log_prob_and_grad = jax.jit(jax.value_and_grad(ji.MultivariateNormal.log_prob))


def sample_cov(rng, condition=30.0):
    basis = np.linalg.qr(rng.normal(size=(DIM, DIM)))[0]
    cov = basis * np.geomspace(1, condition, DIM) @ basis.T
    return (cov + cov.T) / 2


def convert_cov(form, cov):
    inverse = np.linalg.inv(cov)
    return {
        "cov": cov,
        "scale_tril": np.linalg.cholesky(cov),
        "precision": (inverse + inverse.T) / 2,
        "diagonal": np.sqrt(np.diag(cov)),
        "isotropic": np.sqrt(cov[0, 0]),
    }[form]


def build_normal(form, loc, value):
    if form in FORMS:
        return ji.MultivariateNormal(loc, **{form: value})
    return (ji.DiagonalNormal if form == "diagonal" else ji.IsotropicNormal)(loc, value)


def compute_exact_cov(form, value):
    if form not in FORMS:
        return mp.diag([s**2 for s in exact(np.broadcast_to(value, DIM))])
    matrix = mp.matrix(exact(value))
    return {"cov": matrix, "scale_tril": matrix * matrix.T, "precision": matrix**-1}[form]


def compute_exact_kl(p_loc, p_cov, q_loc, q_cov):
    offset, ratio = mp.matrix(exact(p_loc)) - mp.matrix(exact(q_loc)), q_cov**-1 * p_cov
    trace = mp.fsum(ratio[i, i] for i in range(ratio.rows))
    return (trace - ratio.rows - mp.log(mp.det(ratio)) + (offset.T * q_cov**-1 * offset)[0]) / 2


def convert_cov_gradient(form, value, cov_gradient):
    """Convert a gradient in the covariance to one in the matrix of this `form`."""
    cov = compute_exact_cov(form, value)
    if form == "scale_tril":
        return np.tril(floats(2 * cov_gradient * mp.matrix(exact(value))))
    return floats(cov_gradient if form == "cov" else -cov * cov_gradient * cov)


@pytest.mark.parametrize(("p_form", "q_form"), list(itertools.product(FORMS, FORMS)))
def test_kl_and_its_gradients_between_matrix_forms(p_form, q_form):
    rng = np.random.default_rng(0)
    kl = jax.jit(jax.value_and_grad(ji.kl_divergence, (0, 1)))
    for distance in [1e-6, 1e-4, 1e-2, 1, 100]:
        scales = np.outer(*2 * [10.0 ** rng.uniform(-3, 3, DIM)])
        p_cov = sample_cov(rng)
        q_cov = p_cov + distance * sample_cov(rng)
        a, b = f32(convert_cov(p_form, p_cov * scales)), f32(convert_cov(q_form, q_cov * scales))
        loc = np.zeros(DIM, np.float32)
        value, (p_grad, q_grad) = kl(build_normal(p_form, loc, a), build_normal(q_form, loc, b))
        p, q = compute_exact_cov(p_form, a), compute_exact_cov(q_form, b)
        assert_close(value, compute_exact_kl(loc, p, loc, q))
        cov_gradients = (q**-1 - p**-1) / 2, (q**-1 - q**-1 * p * q**-1) / 2
        for form, matrix, grad, cov_gradient in zip(
            (p_form, q_form), (a, b), (p_grad, q_grad), cov_gradients, strict=True
        ):
            assert_close_in_norm(
                grad.parameters[form], convert_cov_gradient(form, matrix, cov_gradient)
            )


@pytest.mark.parametrize(
    ("p_form", "q_form"), list(itertools.product(["cov", "diagonal", "isotropic"], repeat=2))
)
def test_measures_between_all_forms(p_form, q_form):
    rng = np.random.default_rng(1)
    for distance in [1e-5, 3]:
        p_loc = f32(rng.normal(size=DIM))
        q_loc = f32(p_loc + distance * rng.normal(size=DIM))
        a, b = (
            f32(convert_cov(form, 2.3 * np.eye(DIM) + distance * sample_cov(rng, 3)))
            for form in (p_form, q_form)
        )
        p, q = build_normal(p_form, p_loc, a), build_normal(q_form, q_loc, b)
        kl = compute_exact_kl(
            p_loc, compute_exact_cov(p_form, a), q_loc, compute_exact_cov(q_form, b)
        )
        entropy = mp.log(mp.det(2 * mp.pi * mp.e * compute_exact_cov(p_form, a))) / 2
        assert_close(ji.kl_divergence(p, q), kl)
        assert_close(ji.entropy(p), entropy)
        assert_close(ji.cross_entropy(p, q), entropy + kl)


@pytest.mark.parametrize("scale", [1e-15, 1e-3, 1, 3e7])
@pytest.mark.parametrize("ratio", [1e-12, 0.01, 0.6, 1 - 1e-6, 1 + 1e-4, 2.7, 1e10])
def test_scalar_kl(scale, ratio):
    s, t, m = f32(scale * ratio**0.5), f32(scale / ratio**0.5), f32(scale * 1e-7)

    def reference(s, t):
        return mp.log(t / s) + (s**2 + exact(m) ** 2) / (2 * t**2) - 0.5

    if min(s, t) < 1e-18:  # JAX's own derivative of a quotient overflows below this
        assert_close(ji.kl_divergence(ji.Normal(m, s), ji.Normal(0, t)), reference(*exact([s, t])))
        return
    value, grads = jax.value_and_grad(
        lambda s, t: ji.kl_divergence(ji.Normal(m, s), ji.Normal(0, t)), (0, 1)
    )(s, t)
    s, t = exact([s, t])
    assert_close(value, reference(s, t))
    assert_close(grads, [s / t**2 - 1 / s, 1 / t - (s**2 + exact(m) ** 2) / t**3])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("condition", [10, 1e4])
def test_log_density_and_its_gradients(form, condition):
    # A float32 factor limits gradients to a few roundings times the root of the condition number.
    grad_rtol = max(1e-5, 4 * np.finfo(np.float32).eps * condition**0.5)
    rng = np.random.default_rng(2)
    cov = sample_cov(rng, condition)
    loc, matrix = f32(1e4 + rng.normal(size=DIM)), f32(convert_cov(form, cov))
    points = f32(rng.multivariate_normal(loc, cov, 5))
    d, precision = build_normal(form, loc, matrix), compute_exact_cov(form, matrix) ** -1
    for x, batched in zip(points, d.log_prob(points), strict=True):
        offset = mp.matrix(exact(x)) - mp.matrix(exact(loc))
        score = precision * offset
        expected = (mp.log(mp.det(precision / (2 * mp.pi))) - (offset.T * score)[0]) / 2
        value, grad = log_prob_and_grad(d, x)
        assert_close([value, batched], [expected] * 2)
        assert_close_in_norm(grad.loc, floats(score).ravel(), grad_rtol)
        cov_gradient = convert_cov_gradient(form, matrix, (score * score.T - precision) / 2)
        assert_close_in_norm(grad.parameters[form], cov_gradient, grad_rtol)


def test_float64_kl(float64):
    rng = np.random.default_rng(3)
    p_cov, loc = sample_cov(rng), np.zeros(DIM)
    a, b = convert_cov("precision", p_cov), p_cov + 1e-9 * sample_cov(rng)
    expected = compute_exact_kl(
        loc, compute_exact_cov("precision", a), loc, compute_exact_cov("cov", b)
    )
    assert_close(
        ji.kl_divergence(build_normal("precision", loc, a), build_normal("cov", loc, b)),
        expected,
        1e-12,
    )


def test_known_badly_scaled_covariance():
    d = ji.MultivariateNormal(np.zeros(3), np.diag([1e-8, 1, 1e5]))
    assert_close(d.log_prob([1e-4, -1, 200]), -0.502938)


def test_known_mixture_with_a_zero_weight():
    def log_prob(weights):
        return ji.Mixture(weights, ji.Normal([-1, 0.5, 2], 1)).log_prob(0.25)

    value, grad = jax.value_and_grad(log_prob)(f32([0.25, 0, 0.75]))
    densities = np.exp(-((0.25 - np.array([-1, 0.5, 2])) ** 2) / 2)
    assert_close(value, -2.20391)
    assert_close(grad, densities / (densities @ [0.25, 0, 0.75]) - 1)


def test_mixture_preserves_underflowing_weight():
    d = ji.Mixture(ji.Categorical(logits=[0, -200]), ji.Normal([0, 100], 1))
    assert_close(d.log_prob([100.0]), [-200 - np.log(2 * np.pi) / 2])
    assert_close(d.responsibilities(100.0), [0, 1])


@pytest.mark.slow
def test_large_batches_of_matrices_do_not_deadlock():
    rng = np.random.default_rng(4)
    roots = rng.normal(size=(2, 1500, 24, 48)) / 7
    p, q = (ji.MultivariateNormal(np.zeros(24), root @ root.mT) for root in roots)
    grads = jax.jit(jax.vmap(jax.grad(ji.kl_divergence, (0, 1))))(p, q)
    expected = (np.linalg.inv(np.float64(q.cov[-1])) - np.linalg.inv(np.float64(p.cov[-1]))) / 2
    assert_close_in_norm(grads[0].parameters["cov"][-1], expected)
