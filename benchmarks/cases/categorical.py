"""KL between two batches of logits, with its gradient in the second.

NumPyro has no KL between logits, so it is omitted.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import FLOOR, JAXINFO, Case, prepare_eager, prepare_jitted, prepare_torch
from benchmarks.workloads.categorical import compute_kl, compute_kl_optax, compute_kl_torch
from benchmarks.workloads.workload import average_rows


def make_logits(row_count, class_count):
    return tuple(np.random.default_rng(0).standard_normal((2, row_count, class_count), np.float32))


def compute_kl_distrax(p, q):
    import distrax

    return distrax.Categorical(logits=p).kl_divergence(distrax.Categorical(logits=q))


def compute_kl_tfp(p, q):
    from tensorflow_probability.substrates.jax import distributions as tfd

    return tfd.Categorical(logits=p).kl_divergence(tfd.Categorical(logits=q))


def compute_kl_scipy(p, q):
    from scipy import special

    p, q = special.softmax(p, -1), special.softmax(q, -1)
    return special.rel_entr(p, q).sum(-1).mean(), (q - p) / len(p)


JAX_CONTENDERS = {
    JAXINFO: compute_kl,
    "optax": compute_kl_optax,
    "distrax": compute_kl_distrax,
    "TFP": compute_kl_tfp,
}


def prepare_training_step(kl, p, q):
    return prepare_jitted(jax.value_and_grad(lambda p, q: kl(p, q).mean(), 1), p, q)


def define_case(row_count, class_count):
    contenders = {
        name: partial(prepare_training_step, kl) for name, kl in JAX_CONTENDERS.items()
    } | {
        "PyTorch eager": partial(
            prepare_torch, average_rows(compute_kl_torch), grads=(1,), compiled=False
        ),
        "PyTorch compiled": partial(
            prepare_torch, average_rows(compute_kl_torch), grads=(1,), compiled=True
        ),
        "SciPy": partial(prepare_eager, compute_kl_scipy),
        FLOOR: partial(prepare_jitted, jnp.add),
    }
    title = f"KL of logits {row_count:,} × {class_count:,}, value and gradient"
    return Case(title, partial(make_logits, row_count, class_count), contenders)


CASES = {
    "kl-wide": define_case(1024, 32768),
    "kl-narrow": define_case(1 << 20, 16),
    "kl-small": define_case(128, 10),
}
