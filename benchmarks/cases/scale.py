"""The losses of large models: KL through an output layer, and between all pairs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxinfo as ji
from benchmarks.case import FLOOR, JAXINFO, Case, prepare_jitted, prepare_matmul_floor
from benchmarks.cases.categorical import compute_kl_distrax, make_logits
from benchmarks.workloads.categorical import compute_kl_optax
from benchmarks.workloads.layer import compute_layer_kl, compute_layer_kl_optax

TOKEN_COUNT, FEATURE_COUNT, CLASS_COUNT = 4096, 256, 32768


def make_layers():
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((2, TOKEN_COUNT, FEATURE_COUNT), np.float32)
    kernels = rng.standard_normal((2, FEATURE_COUNT, CLASS_COUNT), np.float32) / FEATURE_COUNT**0.5
    return tuple(zip(hidden, kernels, strict=True))


def compute_per_token_kl(student, teacher):
    return ji.kl_divergence(ji.LinearCategorical(*teacher), ji.LinearCategorical(*student)).mean()


def make_labeled_layers():
    return *make_layers(), np.random.default_rng(1).integers(CLASS_COUNT, size=TOKEN_COUNT)


def compute_combined_loss(student, teacher, labels):
    def compute_token_losses(p, q, labels):
        return ji.kl_divergence(p, q) + ji.surprisal(q, labels) + 1e-4 * q.log_normalizer() ** 2

    layers = ji.LinearCategorical(*teacher), ji.LinearCategorical(*student)
    return ji.blockwise_sum(compute_token_losses, *layers, labels) / len(labels)


def compute_combined_loss_optax(student, teacher, labels):
    z = student[0] @ student[1]
    label_loss = optax.losses.softmax_cross_entropy_with_integer_labels(z, labels)
    z_loss = 1e-4 * jax.nn.logsumexp(z, -1) ** 2
    return (compute_kl_optax(teacher[0] @ teacher[1], z) + label_loss + z_loss).mean()


def make_top_k_inputs():
    student, teacher = make_layers()
    top_k = ji.blockwise_map(
        lambda p: jax.lax.top_k(p.log_probs, 32), ji.LinearCategorical(*teacher)
    )
    return student, teacher, *top_k


def compute_top_k_kl(student, teacher, log_probs, indices):
    pair = ji.TopK(indices, log_probs), ji.LinearCategorical(*student)
    return ji.blockwise_sum(ji.kl_divergence, *pair) / len(indices)


def compute_top_k_kl_optax(student, teacher, log_probs, indices):
    student_log_probs = jnp.take_along_axis(
        jax.nn.log_softmax(student[0] @ student[1]), indices, -1
    )
    a, b = (jnp.c_[x, jnp.log1p(-jnp.exp(x).sum(-1))] for x in (log_probs, student_log_probs))
    return optax.losses.kl_divergence_with_log_targets(b, a).mean()


def compute_pairwise_kl(p, q):
    return ji.pairwise_kl(ji.Categorical(logits=p), ji.Categorical(logits=q))


def make_clusters():
    centers, noise = make_logits(2048, 256)
    return (np.repeat(centers[:256], 8, 0) + 0.01 * noise,) * 2


def define_pairwise_case(title, inputs):
    contenders = {
        JAXINFO: partial(prepare_jitted, compute_pairwise_kl),
        "distrax": partial(prepare_jitted, lambda p, q: compute_kl_distrax(p[:, None], q[None])),
        FLOOR: lambda *_: prepare_matmul_floor(2048 * 2048 * 256),
    }
    return Case(title, inputs, contenders, rounds=3)


def define_layer_case(
    description, loss, peer=compute_layer_kl_optax, inputs=make_layers, matmul_count=4
):
    contenders = {
        JAXINFO: partial(prepare_jitted, jax.value_and_grad(loss)),
        "optax": partial(prepare_jitted, jax.value_and_grad(peer)),
        FLOOR: lambda *_: prepare_matmul_floor(
            matmul_count * TOKEN_COUNT * FEATURE_COUNT * CLASS_COUNT
        ),
    }
    shape = f"{TOKEN_COUNT:,} × {FEATURE_COUNT} × {CLASS_COUNT:,}"
    title = f"{description} through a layer, {shape}, value and gradient"
    return Case(title, inputs, contenders, rounds=3)


CASES = {
    "kl-linear-sum": define_layer_case("`blockwise_sum` of KL", compute_layer_kl),
    "kl-ce-z": define_layer_case(
        "`blockwise_sum` of KL, cross-entropy and z-loss",
        compute_combined_loss,
        compute_combined_loss_optax,
        make_labeled_layers,
    ),
    "kl-top-32": define_layer_case(
        "`blockwise_sum` of KL from a top-32 teacher",
        compute_top_k_kl,
        compute_top_k_kl_optax,
        make_top_k_inputs,
        3,
    ),
    "kl-linear": define_layer_case("KL of each token", compute_per_token_kl),
    "kl-pairwise": define_pairwise_case(
        "KL of all pairs, 2,048 × 2,048 × 256", partial(make_logits, 2048, 256)
    ),
    "kl-pairwise-near": define_pairwise_case("the same, in tight clusters of 8", make_clusters),
}
