"""The log-density of a Gaussian or of a mixture, and a VAE's KL, in float32.

`scale` holds Cholesky factors of shape (components, dim, dim), or standard deviations of shape
(components, dim).
"""

import math
from functools import partial

import jax
import jax.numpy as jnp

import jaxinfo as ji
from benchmarks.workloads.workload import TORCH_COMPILE, Workload, average_rows


def make_mixture_inputs(key, row_count, dim, component_count, is_diagonal=False):
    """Return rows, and the weights, means and scales of overlapping components."""
    keys = jax.random.split(key, 5)
    x = jax.random.normal(keys[0], (row_count, dim))
    weights = jax.nn.softmax(jax.random.normal(keys[1], (component_count,)) / 4)
    loc = jax.random.normal(keys[2], (component_count, dim)) / math.sqrt(dim)
    scale = jnp.exp(jax.random.normal(keys[3], loc.shape) / math.sqrt(4 * dim))
    if is_diagonal:
        return x, weights, loc, scale
    lower = jnp.tril(jax.random.normal(keys[4], (component_count, dim, dim)), -1) / dim
    return x, weights, loc, lower + scale[..., None] * jnp.eye(dim)[None]


def evaluate_log_prob(make_gaussian, make_mixture, x, weights, loc, scale):
    """Evaluate one library's Gaussian if there is one component, and otherwise its mixture."""
    if len(weights) == 1:
        return make_gaussian(loc[0], scale[0]).log_prob(x)
    return make_mixture(weights, make_gaussian(loc, scale)).log_prob(x)


def make_same_family_mixture(library, weights, components):
    return library.MixtureSameFamily(library.Categorical(probs=weights), components)


def make_gaussian(loc, scale):
    if scale.ndim == loc.ndim:
        return ji.DiagonalNormal(loc, scale)
    return ji.MultivariateNormal(loc, scale_tril=scale)


compute_log_prob = partial(evaluate_log_prob, make_gaussian, ji.Mixture)


def compute_log_prob_numpyro(x, weights, loc, scale):
    from numpyro import distributions

    if scale.ndim == loc.ndim:  # MixtureSameFamily rejects Independent components
        log_probs = distributions.Normal(loc[None], scale[None]).to_event(1).log_prob(x[:, None])
        return jax.nn.logsumexp(log_probs + jnp.log(weights)[None], -1)

    def make_components(loc, scale):
        return distributions.MultivariateNormal(loc, scale_tril=scale)

    make_mixture = partial(make_same_family_mixture, distributions)
    return evaluate_log_prob(make_components, make_mixture, x, weights, loc, scale)


def compute_log_joint(xp, x, weights, loc, scale):
    """Return log(weight · density), of shape (components, rows). `xp` is `jax.numpy` or `torch`.

    The diagonal case expands the square into two matrix products, as scikit-learn does.
    """
    if scale.ndim == loc.ndim:
        precision, diagonal = scale**-2, scale
        distances = precision @ (x * x).T - 2 * (loc * precision) @ x.T
        distances = distances + (loc * loc * precision).sum(-1)[:, None]
    else:
        whitened = xp.einsum("kij,knj->kni", xp.linalg.inv(scale), x[None] - loc[:, None])
        distances, diagonal = (whitened * whitened).sum(-1), scale.diagonal(0, -2, -1)
    constants = xp.log(weights) - xp.log(math.sqrt(2 * math.pi) * diagonal).sum(-1)
    return constants[:, None] - distances / 2


def compute_log_prob_einsum(*args):
    return jax.nn.logsumexp(compute_log_joint(jnp, *args), 0)


def compute_log_prob_torch(*args):
    import torch

    return compute_log_joint(torch, *args).logsumexp(0)


def average_log_prob(function):
    """Return the mean of `function`, with no gradient in the upper triangle of `scale`."""

    def compute_mean(x, weights, loc, scale):
        if scale.ndim > loc.ndim:
            scale = jnp.tril(scale) if isinstance(scale, jax.Array) else scale.tril()
        return function(x, weights, loc, scale).mean()

    return compute_mean


def define_log_prob(row_count, *shape, has_gradient=False):
    wrap = average_log_prob if has_gradient else lambda function: function
    return Workload(
        lambda key, divisor: make_mixture_inputs(key, row_count // divisor, *shape),
        wrap(compute_log_prob),
        {"einsum": wrap(compute_log_prob_einsum), "NumPyro": wrap(compute_log_prob_numpyro)},
        {TORCH_COMPILE: wrap(compute_log_prob_torch)},
        gradient_argnums=(2, 3) if has_gradient else (),
        row_argnums=(0,),
        tolerance=1e-3 if has_gradient else 1e-5,
    )


def make_vae_inputs(key, divisor):
    loc, log_scale = jax.random.normal(key, (2, 65_536 // divisor, 512))
    return loc, jnp.exp(log_scale / 2)


def compute_vae_kl(loc, scale):
    prior = ji.DiagonalNormal(jnp.zeros(loc.shape[-1]), 1.0)
    return ji.kl_divergence(ji.DiagonalNormal(loc, scale), prior)


def compute_vae_kl_textbook(loc, scale):
    log_scale = jnp.log(scale) if isinstance(scale, jax.Array) else scale.log()
    return ((loc * loc + scale * scale - 1) / 2 - log_scale).sum(-1)


def format_shape(row_count, dim, component_count, is_diagonal=False):
    rows = f"{row_count >> 20}M" if row_count >= 1 << 20 else f"{row_count >> 10}k"
    return f"{'diag' if is_diagonal else 'full'}-{rows}-d{dim}-k{component_count}"


# Rows, dimensions, components, and whether the covariances are diagonal.
_GRADIENT_SHAPES = [
    (1 << 23, 2, 8),
    (1 << 20, 32, 16),
    (1 << 21, 64, 1),
    (1 << 18, 128, 64),
    (1 << 20, 64, 64, True),
]
_VALUE_SHAPES = [(1 << 22, 8, 8), (1 << 20, 16, 64), *_GRADIENT_SHAPES, (1 << 21, 128, 1, True)]

WORKLOADS = {
    **{f"gaussian-{format_shape(*shape)}": define_log_prob(*shape) for shape in _VALUE_SHAPES},
    **{
        f"mixture-grad-{format_shape(*shape)}": define_log_prob(*shape, has_gradient=True)
        for shape in _GRADIENT_SHAPES
    },
    "vae-kl-65536x512": Workload(
        make_vae_inputs,
        average_rows(compute_vae_kl),
        {"textbook": average_rows(compute_vae_kl_textbook)},
        {TORCH_COMPILE: average_rows(compute_vae_kl_textbook)},
        gradient_argnums=(0, 1),
    ),
}
