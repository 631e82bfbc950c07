"""`kl_saliency` of a batch of inputs to a two-layer network."""

from functools import partial

import jax
import numpy as np

import jaxinfo as ji
from benchmarks.workloads.workload import Workload


def compute_saliency(model, x):
    return ji.explain.kl_saliency(model, x, from_logits=True, target=0).attribution


def compute_integrated_gradients(model, x):
    """Use 50 Gauss–Legendre nodes in one batch, which is Captum's default."""
    nodes, weights = np.polynomial.legendre.leggauss(50)
    compute_gradient = jax.grad(lambda x: jax.nn.log_softmax(model(x))[0])
    return x * (weights / 2 @ jax.vmap(compute_gradient)((nodes[:, None] + 1) / 2 * x[None]))


def make_network_inputs(key, divisor, width=1024, class_count=1000):
    keys = jax.random.split(key, 3)
    return (
        jax.random.normal(keys[0], (256 // divisor, width)),
        jax.random.normal(keys[1], (width, width)) / width**0.5,
        jax.random.normal(keys[2], (width, class_count)) / width**0.5,
    )


def explain_batch(explain, batch, hidden_kernel, output_kernel):
    def compute_logits(x):
        return jax.nn.gelu(x @ hidden_kernel) @ output_kernel

    return jax.vmap(partial(explain, compute_logits))(batch)


WORKLOADS = {
    "explain-256x1024": Workload(
        make_network_inputs,
        partial(explain_batch, compute_saliency),
        {"Gauss–Legendre": partial(explain_batch, compute_integrated_gradients)},
        tolerance=1e-2,
    )
}
