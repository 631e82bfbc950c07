"""KL through a bfloat16 output layer, with the gradient in the student's hidden states and kernel.

The optax and `torch.compile` peers round the logits to bfloat16. jaxinfo and Liger do not.
"""

import jax
import jax.numpy as jnp

import jaxinfo as ji
from benchmarks.workloads.categorical import compute_kl_optax, compute_kl_torch
from benchmarks.workloads.workload import LIGER, TORCH_COMPILE, Workload


def make_layers(key, row_count, feature_count, class_count):
    """Return the hidden states and kernel of a student, and then those of a teacher."""
    shapes = [(row_count, feature_count), (feature_count, class_count)] * 2
    scales = [1, feature_count**-0.5] * 2
    return tuple(
        (scale * jax.random.normal(subkey, shape)).astype(jnp.bfloat16)
        for subkey, shape, scale in zip(jax.random.split(key, 4), shapes, scales, strict=True)
    )


def compute_layer_kl(student, teacher):
    """Return the mean KL. `student` and `teacher` are pairs of hidden states and a kernel."""
    layers = ji.LinearCategorical(*teacher), ji.LinearCategorical(*student)
    return ji.blockwise_sum(ji.kl_divergence, *layers) / len(student[0])


def compute_layer_kl_optax(student, teacher):
    return compute_kl_optax(teacher[0] @ teacher[1], student[0] @ student[1]).mean()


def compute_layer_kl_torch(student, teacher):
    return compute_kl_torch(teacher[0] @ teacher[1], student[0] @ student[1]).mean()


def compute_layer_kl_liger(student, teacher):
    from liger_kernel.transformers import LigerFusedLinearJSD

    forward_kl = LigerFusedLinearJSD(jsd_beta=0.0)
    return forward_kl(student[0], student[1].T, teacher[0], teacher[1].T, None)


def pair_arguments(function):
    return lambda *args: function(args[:2], args[2:])


def define_layer_kl(*sizes):
    return Workload(
        lambda key, divisor: make_layers(key, *(size // divisor for size in sizes)),
        pair_arguments(compute_layer_kl),
        {"optax": pair_arguments(compute_layer_kl_optax)},
        {
            TORCH_COMPILE: pair_arguments(compute_layer_kl_torch),
            LIGER: pair_arguments(compute_layer_kl_liger),
        },
        gradient_argnums=(0, 1),
        row_argnums=(0, 2),
        tolerance=5e-2,
        matmul_precision=None,
    )


WORKLOADS = {
    "layer-16384x4096x128256": define_layer_kl(16_384, 4096, 128_256),
    "layer-16384x1024x151936": define_layer_kl(16_384, 1024, 151_936),
}
