import jax
import numpy as np
import pytest
from scipy import special

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, f32

pytestmark = pytest.mark.rounding

RNG = np.random.default_rng(0)


def sample_clustered_rows(noise_scale, dim=50):
    return f32(
        np.repeat(2 * RNG.normal(size=(6, dim)), 8, 0) + noise_scale * RNG.normal(size=(48, dim))
    )


def compute_scipy_kl(a, b):
    with np.errstate(invalid="ignore"):
        p, q = (np.nan_to_num(special.softmax(np.float64(x), -1)) for x in (a, b))
    return np.where(p.any(-1)[:, None], special.kl_div(p[:, None], q).sum(-1), 0)


def compute_pairwise_kl(a, b):
    return ji.pairwise_kl(ji.Categorical(logits=a), ji.Categorical(logits=b))


@pytest.mark.parametrize("noise_scale", [3, 0.3, 1e-3])
def test_near_and_identical_rows(noise_scale):
    for logits in (
        sample_clustered_rows(noise_scale),
        sample_clustered_rows(noise_scale)[0] + f32(noise_scale * RNG.normal(size=(48, 50))),
    ):
        assert_close(
            compute_pairwise_kl(logits, logits[:41]),
            compute_scipy_kl(logits, logits[:41]),
            atol=1e-16,
        )


def test_masks_padding_and_nan():
    logits = sample_clustered_rows(0.1)
    logits[:, 0] = logits[::3, 7] = logits[::5, 9] = logits[4] = -np.inf
    expected = compute_scipy_kl(logits, logits[:41])
    assert_close(compute_pairwise_kl(logits, logits[:41]), expected)
    logits[2, 3] = np.nan
    result = np.array(compute_pairwise_kl(logits, logits[:41]))
    assert np.isnan(result[2]).all() and np.isnan(result[:, 2]).all()
    assert_close(result[3:, 3:], expected[3:, 3:])


def test_gradients_match_broadcast_kl():
    a, b = sample_clustered_rows(1), sample_clustered_rows(1)[:41]
    a[:, 0] = b[:, 0] = -np.inf

    def broadcast(a, b):
        return ji.kl_divergence(ji.Categorical(logits=a[:, None]), ji.Categorical(logits=b))

    gradients = (
        jax.grad(lambda a, b, f=f: f(a, b).sum(), (0, 1))(a, b)
        for f in (compute_pairwise_kl, broadcast)
    )
    for actual, expected in zip(*gradients, strict=True):
        assert_close_in_norm(actual, expected)


@pytest.mark.parametrize("form", ["diagonal", "full", "shared"])
def test_gaussians_at_an_offset(form):
    loc, scale = 1e3 + sample_clustered_rows(1e-2, 4), np.exp(sample_clustered_rows(1e-2, 4) / 4)
    tril = (
        scale[:, None] * np.eye(4, dtype="f")
        + (form != "diagonal") * np.tri(4, k=-1, dtype="f") / 3
    )
    d = (
        ji.DiagonalNormal(loc, scale)
        if form == "diagonal"
        else ji.MultivariateNormal(loc, scale_tril=tril[0] if form == "shared" else tril)
    )
    tril = np.float64(np.broadcast_to(tril[0], tril.shape) if form == "shared" else tril)
    inverse, logdet = np.linalg.inv(tril), np.linalg.slogdet(tril)[1]
    offsets = np.einsum("jab,ijb->ija", inverse, np.float64(loc)[:, None] - loc)
    squares = np.square(inverse @ tril[:, None]).sum((2, 3)) + np.square(offsets).sum(2)
    assert_close(ji.pairwise_kl(d, d), (squares - 4) / 2 + logdet - logdet[:, None], atol=1e-14)


def test_other_families_and_invalid_shapes():
    a, b = np.array([1.0, 2, 3]), np.array([2.0, 5])
    assert_close(ji.pairwise_kl(ji.Poisson(a), ji.Poisson(b)), special.kl_div(a[:, None], b))
    with pytest.raises(ValueError, match="one batch axis"):
        ji.pairwise_kl([0.5, 0.5], np.eye(2))
    with pytest.raises(ValueError, match="classes"):
        ji.pairwise_kl(np.eye(3), np.eye(2))


def test_a_second_derivative_through_a_scan():
    def squared(distance):
        p, q = (ji.DiagonalNormal(distance * np.full((1, 1), end), 1.0) for end in (0, 1))
        return ji.pairwise_kl(p, q).sum() ** 2  # distance⁴/4

    result = jax.hessian(lambda x: jax.lax.map(squared, x).sum())(np.array([2.0]))
    assert_close(result, [[12]], 1e-5)
