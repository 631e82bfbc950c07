import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as nd
import pytest
from scipy import stats

import jaxinfo as ji
from jaxinfo.bijectors import Affine, Exp, Sigmoid, Tanh
from tests.helpers import OptionalModule, assert_all_finite, assert_close, f32

KEY = jax.random.key(0)
DERIVATIVES = {Tanh: lambda x: mp.sech(x) ** 2, Sigmoid: lambda x: mp.sech(x / 2) ** 2 / 4}


def integrate_normal(function, loc, scale):
    breakpoints = sorted({-12, 0, 12, *(np.clip((np.array([-9, 0, 9]) - loc) / scale, -12, 12))})
    with mp.workdps(20):
        return float(mp.quad(lambda z: mp.npdf(z) * function(loc + scale * z, z), breakpoints))


def squashed_entropy(kind, loc, scale):
    """Also return its derivatives in `loc` and `scale`, by Stein's identity."""
    value, first, second = (
        integrate_normal(lambda x, z, f=f: mp.log(DERIVATIVES[kind](x)) * f(z), loc, scale)
        for f in (lambda z: 1, lambda z: z / scale, lambda z: (z * z - 1) / scale)
    )
    return stats.norm(loc, scale).entropy() + value, first, second + 1 / scale


def make_policy(loc, scale, kind=Tanh):
    return ji.Transformed(ji.Normal(loc, scale), kind())


@pytest.mark.parametrize("kind", [Tanh, Sigmoid])
@pytest.mark.parametrize(("loc", "scale"), [(3, 2), (0.25, 0.125), (30, 1), (-2, 50), (0, 1)])
def test_entropy_of_a_squashed_normal_and_its_gradient(kind, loc, scale):
    entropy = jax.value_and_grad(lambda *args: ji.entropy(make_policy(*args, kind)), (0, 1))
    value, derivatives = entropy(f32(loc), f32(scale))
    assert_close([value, *derivatives], squashed_entropy(kind, loc, scale), atol=2e-6)


def test_float64_entropy_and_moments(float64):
    d = make_policy(3.0, 2.0)
    assert_close(ji.entropy(d), squashed_entropy(Tanh, 3, 2)[0], 1e-12)
    mean = integrate_normal(lambda x, _: mp.tanh(x), 3, 2)
    assert_close(d.mean(), mean, 1e-12)
    assert_close(d.variance(), integrate_normal(lambda x, _: (mp.tanh(x) - mean) ** 2, 3, 2), 1e-12)


def test_sample_log_prob_and_gradient_are_accurate_where_tanh_saturates():
    locs = f32([0, 3, 12, -30])
    x = np.float64(ji.Normal(locs, 2).sample(KEY, 50))
    actions, logs = make_policy(locs, 2).sample_and_log_prob(KEY, 50)
    assert_close(actions, np.tanh(x))
    assert_close(actions, make_policy(locs, 2).sample(KEY, 50), 0)
    assert_close(logs, stats.norm.logpdf(x, locs, 2) + 2 * np.log(np.cosh(x)), atol=1e-6)
    assert_all_finite(make_policy(locs, 2).log_prob(actions))
    derivatives = jax.jvp(
        lambda m: make_policy(m, 2).sample_and_log_prob(KEY, 50), [locs], [locs * 0 + 1]
    )[1]
    assert_close(derivatives[0], np.cosh(x) ** -2, 1e-4)
    assert_close(derivatives[1], 2 * np.tanh(x), atol=1e-6)


def apply_affine(d):
    return ji.Transformed(d, Affine(0.5, -3.0))


@pytest.mark.parametrize(
    ("wrap", "stretch"),
    [
        (lambda d: d, 0),
        (apply_affine, np.log(3)),
        (lambda d: ji.Mixture([0.3, 0.7], apply_affine(d.broadcast_to((2,)))), np.log(3)),
        (lambda d: ji.Independent(d[None], 1), 0),
    ],
)
@pytest.mark.slow
def test_sampled_measures_where_tanh_saturates(wrap, stretch):
    def entropy(loc, scale):
        return ji.monte_carlo_entropy(
            wrap(make_policy(loc, scale)), key=KEY, num_samples=40_000
        ).value

    value, derivatives = jax.value_and_grad(entropy, (0, 1))(9.0, 4.0)
    assert_close([value - stretch, *derivatives], squashed_entropy(Tanh, 9, 4), 0.01, 0.03)
    result = ji.monte_carlo_kl(
        wrap(make_policy(9, 4)), wrap(make_policy(7, 4)), key=KEY, num_samples=40_000
    )
    assert_close(result.value, 0.125, atol=0.01)


def test_sampled_kl_across_bijectors_and_families():
    def estimate(p, q):
        return ji.monte_carlo_kl(p, q, key=KEY, num_samples=40_000).value

    p = make_policy(0.0, 1.0, Sigmoid)
    assert_close(estimate(p, ji.Beta(1, 1)), -squashed_entropy(Sigmoid, 0, 1)[0], atol=0.01)
    narrow, wide = (ji.Transformed(ji.Gamma(3, 1), Affine(0, s)) for s in (1, 2))
    assert_close(estimate(narrow, wide), 3 * (np.log(2) - 0.5), atol=0.02)
    assert (
        estimate(apply_affine(make_policy(0, 1)), ji.Transformed(make_policy(0, 1), Affine(0.5, 1)))
        == np.inf
    )


def test_closed_forms():
    assert_close(
        ji.pairwise_kl(make_policy([0, 1], 1), make_policy([0, 3], 1)), [[0, 4.5], [0.5, 2]]
    )
    p, q = make_policy(3.0, 2.0), make_policy(3 + 2**-12, 2.0)
    assert_close(ji.kl_divergence(p, q), 2**-27)
    assert_close(ji.renyi_divergence(p, q, 3), 3 * 2**-27)
    assert_close(ji.cross_entropy(p, q), squashed_entropy(Tanh, 3, 2)[0])
    assert_close(ji.kl_divergence(make_policy(0, 1, Exp), ji.LogNormal(1, 1)), 0.5)
    assert_close(ji.kl_divergence(apply_affine(ji.Normal(0, 1)), ji.Normal(3.5, 3)), 0.5)
    with pytest.raises(NotImplementedError):
        ji.kl_divergence(p, make_policy(3.0, 2.0, Sigmoid))
    with pytest.raises(NotImplementedError, match="monte_carlo_entropy"):
        ji.entropy(ji.Transformed(ji.Laplace(0, 1), Tanh()))


@pytest.mark.parametrize(
    ("d", "peer"),
    [
        (lambda: make_policy(0.5, 0.25, Exp), stats.lognorm(0.25, scale=np.exp(0.5))),
        (lambda: make_policy(0.5, 2, Sigmoid), stats.johnsonsb(-0.25, 0.5)),
        (lambda: make_policy(0.5, 2), stats.johnsonsb(-0.25, 0.25, -1, 2)),
        (lambda: apply_affine(ji.Exponential(1)), stats.weibull_max(1, 0.5, 3)),
    ],
)
def test_against_scipy(d, peer):
    d, x = d(), np.float64(f32([-np.inf, -2, -0.3, 0.01, 0.2, 0.4, 0.9, 1.5, np.inf]))
    assert_close(d.log_prob(x), np.where(np.isinf(x), -np.inf, peer.logpdf(x)), atol=1e-6)
    assert_close(d.cdf(x), peer.cdf(x), atol=1e-6)
    assert_close([d.mean(), d.variance()], peer.stats(), 1e-4)
    assert_close(ji.entropy(d), peer.entropy(), 1e-4)
    assert_close(d.support_bounds(), peer.support())
    assert_all_finite(jax.grad(lambda d: jnp.maximum(d.log_prob(x), -99).sum())(d))
    assert np.isnan(d.log_prob(np.nan))


def test_shapes_and_invalid_input():
    d = ji.Transformed(ji.DiagonalNormal([0, 1], 1), Affine(np.zeros((3, 1)), [2, -1]))
    assert (d.batch_shape, d.event_shape, d[1:].batch_shape) == ((3,), (2,), (2,))
    assert_close(d.covariance()[0], [[4, 0], [0, 1]])
    assert_close(jax.vmap(lambda d: d.log_prob([0, 0]))(d), d.log_prob([0, 0]))
    assert_close(d.constrain(d.unconstrain()).mean(), d.mean())
    result = jax.jit(lambda s: ji.Transformed(ji.Laplace(0, 1), Affine(0, s)).log_prob(1))(
        f32([0, 1])
    )
    assert np.isnan(result).tolist() == [True, False]
    for error, match, build in [
        (TypeError, "start from", lambda: ji.fit(ji.Transformed, [0.1, 0.2])),
        (ValueError, "not 0", lambda: Affine(0, 0)),
        (TypeError, "density", lambda: ji.Transformed(ji.Poisson(1), Exp())),
        (TypeError, "instance", lambda: ji.Transformed(ji.Normal(0, 1), Exp)),
        (ValueError, "broadcast", lambda: ji.Transformed(d, Affine([0, 0, 0], 1))),
        (ValueError, "axes", lambda: ji.Transformed(ji.Normal(0, 1), fb.Tanh((2,)))),
    ]:
        with pytest.raises(error, match=match):
            build()


distrax = OptionalModule("distrax")
fb = OptionalModule("flowjax.bijections")
fd = OptionalModule("flowjax.distributions")
flows = OptionalModule("flowjax.flows")
MATRIX, VECTOR = f32([[1.5, 0.3], [-0.4, 0.8]]), f32([0.5, -1.5])


def with_distrax(bijector, batch=()):
    base = distrax.MultivariateNormalDiag(jnp.zeros((*batch, 2)), jnp.ones((*batch, 2)))
    return distrax.Transformed(base, bijector)


def with_numpyro(*transforms):
    return nd.TransformedDistribution(nd.Normal(jnp.zeros(2), 1), list(transforms))


FOREIGN_DISTRIBUTIONS = {
    "distrax chain": lambda: with_distrax(
        distrax.Chain(
            [
                distrax.Block(distrax.Tanh(), 1),
                distrax.Inverse(distrax.LowerUpperTriangularAffine(MATRIX, VECTOR / 9)),
                distrax.DiagLinear(VECTOR / 2),
                distrax.Block(distrax.ScalarAffine(VECTOR, log_scale=VECTOR), 1),
            ]
        )
    ),
    "distrax coupling": lambda: with_distrax(
        distrax.Chain(
            [
                distrax.UnconstrainedAffine(MATRIX, VECTOR),
                distrax.MaskedCoupling(
                    np.array([True, False]), lambda x: x[..., ::-1], distrax.Shift
                ),
            ]
        ),
        (3,),
    ),
    "distrax batch": lambda: with_distrax(distrax.DiagLinear(MATRIX)),
    "numpyro softplus": lambda: with_numpyro(
        nd.transforms.LowerCholeskyAffine(VECTOR, np.tril(MATRIX)),
        nd.transforms.SoftplusTransform(),
    ),
    "numpyro simplex": lambda: with_numpyro(
        nd.transforms.AffineTransform(VECTOR, 0.5), nd.transforms.StickBreakingTransform()
    ),
    "flowjax chain": lambda: fd.Transformed(
        fd.StudentT(jnp.full(2, 5.0)), fb.Chain([fb.Affine(VECTOR, 0.2), fb.Sigmoid((2,))])
    ),
    "flowjax flow": lambda: flows.coupling_flow(
        KEY, base_dist=fd.Normal(jnp.zeros(3)), flow_layers=2, nn_width=4
    ),
}


@pytest.mark.parametrize("name", FOREIGN_DISTRIBUTIONS)
@pytest.mark.slow
def test_transformed_distributions_of_other_libraries(name):
    with jax.numpy_rank_promotion("allow"):
        foreign = FOREIGN_DISTRIBUTIONS[name]()
        d = ji.as_distribution(foreign)
        x, logs = d.sample_and_log_prob(KEY, 5)
        expected = jax.jit(lambda x: foreign.log_prob(x))(x)
    assert x.shape == expected.shape + d.event_shape == (5, *d.batch_shape, *d.event_shape)
    assert_close(logs, expected, 1e-4, 1e-4)
    value, grad = jax.jit(jax.value_and_grad(lambda d: d.log_prob(x).sum()))(d)
    assert_close(value, expected.sum(), 1e-4)
    assert_all_finite(grad)
    # After a step on the leaves, the two directions must still agree.
    updated = jax.tree.map(lambda leaf, derivative: leaf + 0.02 * jnp.tanh(derivative), d, grad)
    x, logs = updated.sample_and_log_prob(KEY, 5)
    assert_close(updated.log_prob(x), logs, 1e-3, 1e-3)


def test_log_prob_is_neg_inf_outside_the_image_of_a_foreign_bijector():
    with jax.numpy_rank_promotion("allow"):
        positive, simplex = (
            ji.as_distribution(FOREIGN_DISTRIBUTIONS[f"numpyro {k}"]())
            for k in ("softplus", "simplex")
        )
    assert simplex.log_prob([0.2, 0.2, 0.2]) == -np.inf
    points = f32([[1, -1], [1, 2], [np.nan, 1]])
    assert_close(positive.log_prob(points)[0], -np.inf)
    assert np.isnan(positive.log_prob(points)[2])
    assert_all_finite(jax.grad(lambda d: jnp.maximum(d.log_prob(points[:2]), -99).sum())(positive))


def make_bounded_policy(loc, limit=(2.0, 3.0)):
    squashed = ji.Transformed(ji.DiagonalNormal(loc, 0.5), Tanh())
    return ji.Transformed(squashed, ji.bijectors.Affine(1.0, limit))


def test_transformed_mode_is_the_image_of_the_innermost_mode():
    loc = np.array([[0.5, -1.0], [2.0, 0.0]])
    assert_close(make_bounded_policy(loc).transformed_mode(), 1 + np.tanh(loc) * [2, 3])
    gradient = jax.grad(lambda x: make_bounded_policy(x).transformed_mode().sum())(loc)
    assert_close(gradient, [2, 3] / np.cosh(loc) ** 2)
    with pytest.raises(NotImplementedError, match="transformed_mode"):
        make_bounded_policy(loc).base.mode()


def test_divergences_under_equal_bijectors_are_those_of_the_bases():
    loc = np.array([[0.5, -1.0], [2.0, 0.0]])
    p, q, expected = make_bounded_policy(loc), make_bounded_policy([0, 0]), 2 * (loc**2).sum(-1)
    assert_close([ji.kl_divergence(p, q), jax.jit(ji.kl_divergence)(p, q)], [expected] * 2)
    assert_close(ji.renyi_divergence(p, q, 3), 3 * expected)
    assert_close(ji.cross_entropy(p, q), ji.entropy(p) + expected)

    def loss(loc, limit):
        return ji.kl_divergence(
            make_bounded_policy(loc, limit), make_bounded_policy([0, 0], limit)
        ).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))(loc, np.array([2.0, 3.0]))
    assert_close(np.vstack(gradients), [*4 * loc, [0, 0]])
    other = make_bounded_policy([0, 0], [[2, 3], [2, 4]])
    with pytest.raises(NotImplementedError, match="differ at index 1"):
        ji.kl_divergence(p, other)
    np.testing.assert_allclose(jax.jit(ji.kl_divergence)(p, other), [expected[0], np.nan], 1e-6)


def test_a_shared_flow_has_no_gradient_and_one_of_two_copies_has_no_closed_form():
    def kl(first, second):
        p = ji.Transformed(ji.DiagonalNormal([1, 0], 1), distrax.DiagLinear(first))
        q = ji.Transformed(ji.DiagonalNormal([0, 0], 1), distrax.DiagLinear(second))
        return ji.kl_divergence(p, q)

    diagonal = jax.numpy.array([2.0, 3.0])
    assert_close(kl(diagonal, diagonal), 0.5)
    assert_close(jax.grad(lambda x: kl(x, x))(diagonal), [0, 0])
    assert np.isnan(jax.grad(kl)(diagonal, diagonal)).all()


def test_indexing_keeps_a_shared_bijector_and_rejects_a_batched_one():
    d = ji.Transformed(ji.DiagonalNormal(MATRIX, 1), distrax.DiagLinear(VECTOR))
    expected = stats.norm.logpdf(1, MATRIX * VECTOR, abs(VECTOR)).sum(-1)
    assert_close(d[1].log_prob([1, 1]), expected[1])
    assert_close(ji.blockwise_map(ji.surprisal, d, np.ones((2, 2))), -expected)
    with pytest.raises(NotImplementedError, match="split"):
        ji.Transformed(ji.DiagonalNormal(MATRIX, 1), distrax.DiagLinear(MATRIX))[0]


@pytest.mark.slow
def test_fits():
    x = np.random.default_rng(0).normal(0.5, 0.8, 400)
    base = ji.fit(make_policy(0.0, 1.0), np.tanh(x)).distribution.base
    assert_close([base.loc, base.scale], [x.mean(), x.std()], 1e-3)


@pytest.mark.slow
def test_fit_trains_a_distrax_bijector():
    rows = np.random.default_rng(1).normal(size=(400, 2)) @ MATRIX
    start = ji.Transformed(ji.DiagonalNormal([0, 0], 1), distrax.TriangularLinear(np.eye(2)))
    best = stats.multivariate_normal(rows.mean(0), np.cov(rows.T, ddof=0))
    with pytest.warns(ji.ConvergenceWarning, match="not identified"):  # both have a scale
        fitted = ji.fit(start, rows).distribution
    assert_close(fitted.log_prob(rows).mean(), best.logpdf(rows).mean(), 1e-4)
