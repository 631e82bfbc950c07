"""The log-density of a Gaussian or a mixture of them, given Cholesky factors."""

from functools import partial

import jax
import numpy as np

from benchmarks.case import (
    FLOOR,
    JAXINFO,
    Case,
    prepare_eager,
    prepare_jitted,
    prepare_matmul_floor,
    prepare_torch,
)
from benchmarks.workloads.gaussian import (
    average_log_prob,
    compute_log_prob,
    compute_log_prob_numpyro,
    evaluate_log_prob,
    make_same_family_mixture,
)


def make_inputs(point_count, dim, component_count):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(component_count, dim, 2 * dim))
    arrays = (
        rng.normal(size=(point_count, dim)),
        rng.dirichlet(np.full(component_count, 10.0)),
        rng.normal(size=(component_count, dim)),
        np.linalg.cholesky(roots @ roots.mT / dim),
    )
    return tuple(x.astype(np.float32) for x in arrays)


def compute_log_prob_distrax(*args):
    import distrax

    return evaluate_log_prob(
        distrax.MultivariateNormalTri, partial(make_same_family_mixture, distrax), *args
    )


def compute_log_prob_tfp(*args):
    from tensorflow_probability.substrates.jax import distributions as tfd

    return evaluate_log_prob(
        tfd.MultivariateNormalTriL, partial(make_same_family_mixture, tfd), *args
    )


def compute_log_prob_torch(*args):
    from torch import distributions as dist

    def make_gaussian(loc, tril):
        return dist.MultivariateNormal(loc, scale_tril=tril, validate_args=False)

    def make_mixture(weights, components):
        mixing = dist.Categorical(weights, validate_args=False)
        return dist.MixtureSameFamily(mixing, components, validate_args=False)

    return evaluate_log_prob(make_gaussian, make_mixture, *args)


def prepare_scipy(x, weights, loc, tril):
    from scipy import special, stats

    components = [
        stats.multivariate_normal(m, stats.Covariance.from_cholesky(t))
        for m, t in zip(loc, tril, strict=True)
    ]
    if len(components) == 1:
        return prepare_eager(components[0].logpdf, x)
    return prepare_eager(
        lambda: special.logsumexp([d.logpdf(x) for d in components], 0, weights[:, None])
    )


def prepare_sklearn(x, weights, loc, tril):
    from sklearn.mixture import GaussianMixture

    model = GaussianMixture(len(weights))
    model.weights_, model.means_ = weights, loc
    model.precisions_cholesky_ = np.linalg.inv(tril).mT
    return prepare_eager(model.score_samples, x)


JAX_CONTENDERS = {
    JAXINFO: compute_log_prob,
    "distrax": compute_log_prob_distrax,
    "TFP": compute_log_prob_tfp,
    "NumPyro": compute_log_prob_numpyro,
}


def prepare_floor(x, weights, loc, tril):
    if x.shape[1] <= 4:
        return prepare_jitted(lambda x: x[:, 0] + x[:, 1], x)
    return prepare_matmul_floor(len(x) * tril.size)


def define_density_case(point_count, dim, component_count):
    contenders = {
        name: partial(prepare_jitted, function) for name, function in JAX_CONTENDERS.items()
    } | {
        "PyTorch eager": partial(prepare_torch, compute_log_prob_torch, compiled=False),
        "PyTorch compiled": partial(prepare_torch, compute_log_prob_torch, compiled=True),
        "SciPy": prepare_scipy,
        "scikit-learn": prepare_sklearn,
        FLOOR: prepare_floor,
    }
    title = f"Gaussian log-density, {point_count:,} points, D = {dim}, K = {component_count}"
    return Case(title, partial(make_inputs, point_count, dim, component_count), contenders, 1e-5)


def define_gradient_case(point_count, dim, component_count):
    contenders = {
        name: partial(prepare_jitted, jax.value_and_grad(average_log_prob(function), (2, 3)))
        for name, function in JAX_CONTENDERS.items()
    } | {
        "PyTorch eager": partial(
            prepare_torch, average_log_prob(compute_log_prob_torch), grads=(2, 3), compiled=False
        ),
        "PyTorch compiled": partial(
            prepare_torch, average_log_prob(compute_log_prob_torch), grads=(2, 3), compiled=True
        ),
        FLOOR: prepare_floor,
    }
    title = f"Gaussian log-density, {point_count:,} points, D = {dim}, K = {component_count}"
    title += ", with the gradient"
    # PyTorch's float32 sum over a million points is off by 3e-3.
    return Case(title, partial(make_inputs, point_count, dim, component_count), contenders, 5e-3)


CASES = {
    "gaussian-32": define_density_case(65_536, 32, 16),
    "gaussian-2": define_density_case(1 << 20, 2, 8),
    "gaussian-2-gradient": define_gradient_case(1 << 20, 2, 8),
    "gaussian-64": define_density_case(262_144, 64, 1),
}
