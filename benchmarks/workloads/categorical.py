"""Measures of stored logits. Every peer computes in float32 on upcast logits."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax

import jaxinfo as ji
from benchmarks.workloads.workload import LIGER, TORCH_COMPILE, Workload, average_rows, upcast

ROW_COUNT = 8192
DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32}
# A gradient that is rounded to bfloat16 has a relative error of about 2e-3.
TOLERANCES = {"bf16": 1e-2, "f32": 1e-4}
TEMPERATURE = 2.0
MASK_VALUE = -1e30


def make_logit_pair(key, row_count, class_count, dtype):
    """Return a teacher's logits, and a student's that differ from them by unit noise."""
    teacher_key, noise_key = jax.random.split(key)
    teacher = 2 * jax.random.normal(teacher_key, (row_count, class_count))
    student = teacher + jax.random.normal(noise_key, teacher.shape)
    return teacher.astype(dtype), student.astype(dtype)


def make_logits(*args):
    return make_logit_pair(*args)[:1]


def make_labeled_logits(key, row_count, class_count, dtype):
    labels = jax.random.randint(jax.random.fold_in(key, 2), (row_count,), 0, class_count)
    return *make_logits(key, row_count, class_count, dtype), labels


def make_masked_pair(key, row_count, class_count, dtype):
    mask = jax.random.bernoulli(jax.random.fold_in(key, 2), 0.9, (1, class_count))
    return *make_logit_pair(key, row_count, class_count, dtype), mask


def apply_to_categoricals(measure, *logits, **options):
    return measure(*(ji.Categorical(logits=x, **options) for x in logits))


compute_kl = partial(apply_to_categoricals, ji.kl_divergence)


def compute_kl_optax(p, q):
    log_p, log_q = jax.nn.log_softmax(upcast(p)), jax.nn.log_softmax(upcast(q))
    return optax.losses.kl_divergence_with_log_targets(log_q, log_p)


def compute_log_probs_torch(logits):
    return logits.float().log_softmax(-1)


def compute_kl_torch(p, q):
    from torch.nn.functional import kl_div

    log_p, log_q = compute_log_probs_torch(p), compute_log_probs_torch(q)
    return kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def compute_mean_kl_liger(p, q):
    from liger_kernel.transformers import LigerKLDIVLoss

    loss = LigerKLDIVLoss(reduction="batchmean", log_target=True)
    return loss(compute_log_probs_torch(q), compute_log_probs_torch(p))


def compute_mean_kl_blockwise(p, q):
    return apply_to_categoricals(partial(ji.blockwise_sum, ji.kl_divergence), p, q) / len(p)


def compute_masked_kl(p, q, mask):
    return compute_kl(p, q, where=mask, temperature=TEMPERATURE)


def compute_masked_kl_optax(p, q, mask):
    return compute_kl_optax(*(jnp.where(mask, upcast(x) / TEMPERATURE, MASK_VALUE) for x in (p, q)))


def compute_masked_kl_torch(p, q, mask):
    return compute_kl_torch(*((x.float() / TEMPERATURE).where(mask, MASK_VALUE) for x in (p, q)))


def compute_entropy_jax(logits):
    log_probs = jax.nn.log_softmax(upcast(logits))
    return -(jnp.exp(log_probs) * log_probs).sum(-1)


def compute_cross_entropy_optax(p, q):
    return optax.losses.softmax_cross_entropy(upcast(q), jax.nn.softmax(upcast(p)))


def compute_cross_entropy_torch(p, q):
    return -(compute_log_probs_torch(p).exp() * compute_log_probs_torch(q)).sum(-1)


def compute_entropy_torch(logits):
    log_probs = compute_log_probs_torch(logits)
    return -(log_probs.exp() * log_probs).sum(-1)


def compute_surprisal_optax(logits, labels):
    return optax.losses.softmax_cross_entropy_with_integer_labels(upcast(logits), labels)


def compute_surprisal_torch(logits, labels):
    from torch.nn.functional import cross_entropy

    return cross_entropy(logits.float(), labels.long(), reduction="none")


def compute_mean_surprisal_liger(logits, labels):
    """Liger overwrites `logits` with their gradient, so only the first call's result is valid."""
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()(logits, labels.long())


def compute_js_jax(p, q):
    log_probs = jax.nn.log_softmax(upcast(p)), jax.nn.log_softmax(upcast(q))
    log_mean = jnp.logaddexp(*log_probs) - jnp.log(2)
    return sum(jnp.exp(x) * (x - log_mean) for x in log_probs).sum(-1) / 2


def compute_js_torch(p, q):
    log_p, log_q = compute_log_probs_torch(p), compute_log_probs_torch(q)
    probs_p, probs_q = log_p.exp(), log_q.exp()
    log_mean = ((probs_p + probs_q) / 2).log()
    return (probs_p * (log_p - log_mean) + probs_q * (log_q - log_mean)).sum(-1) / 2


def compute_js_from_probs_jax(p, q):
    """Faster than `compute_js_jax`, but NaN where both probabilities underflow."""
    log_probs = jax.nn.log_softmax(upcast(p)), jax.nn.log_softmax(upcast(q))
    log_mean = jnp.log(sum(map(jnp.exp, log_probs)) / 2)
    return sum(jnp.exp(x) * (x - log_mean) for x in log_probs).sum(-1) / 2


def compute_mean_js_liger(p, q):
    from liger_kernel.transformers import LigerJSD

    return LigerJSD(beta=0.5)(compute_log_probs_torch(q), compute_log_probs_torch(p))


def define_measure(
    make_inputs,
    function,
    jax_peers,
    torch_peer,
    liger_peer=None,
    *,
    dtype="bf16",
    class_count=128_256,
    row_count=ROW_COUNT,
):
    """Define the mean of a measure, with its gradient in the student's logits."""
    is_pair = make_inputs in (make_logit_pair, make_masked_pair)
    return Workload(
        lambda key, divisor: make_inputs(
            key, row_count // divisor, class_count // divisor, DTYPES[dtype]
        ),
        average_rows(function),
        {name: average_rows(peer) for name, peer in jax_peers.items()},
        {TORCH_COMPILE: average_rows(torch_peer)} | ({LIGER: liger_peer} if liger_peer else {}),
        gradient_argnums=(1,) if is_pair else (0,),
        row_argnums=(0,) if make_inputs is make_logits else (0, 1),
        tolerance=TOLERANCES[dtype],
    )


def define_kl(**options):
    peers = {"optax": compute_kl_optax}, compute_kl_torch, compute_mean_kl_liger
    return define_measure(make_logit_pair, compute_kl, *peers, **options)


def define_kl_value(**options):
    return Workload(
        define_kl(**options).make_inputs,
        compute_kl,
        {"optax": compute_kl_optax},
        {TORCH_COMPILE: compute_kl_torch},
        row_argnums=(0, 1),
    )


# The vocabularies of Llama 2, GPT-2, Llama 3 and Gemma.
_KL_GRADIENT_SIZES = [
    *(("bf16", class_count) for class_count in (32_000, 50_257, 128_256, 262_144)),
    *(("f32", class_count) for class_count in (50_257, 128_256)),
]
_KL_VALUE_SIZES = [("bf16", 50_257), ("bf16", 128_256), ("f32", 128_256)]

WORKLOADS = {
    **{
        f"kl-grad-{dtype}-{class_count}": define_kl(dtype=dtype, class_count=class_count)
        for dtype, class_count in _KL_GRADIENT_SIZES
    },
    **{
        f"kl-value-{dtype}-{class_count}": define_kl_value(dtype=dtype, class_count=class_count)
        for dtype, class_count in _KL_VALUE_SIZES
    },
    "kl-blockwise-bf16-6144x151936": replace(
        define_kl(row_count=6144, class_count=151_936), function=compute_mean_kl_blockwise
    ),
    "kl-masked-bf16-128256": define_measure(
        make_masked_pair,
        compute_masked_kl,
        {"optax": compute_masked_kl_optax},
        compute_masked_kl_torch,
    ),
    "entropy-bf16-128256": define_measure(
        make_logits,
        partial(apply_to_categoricals, ji.entropy),
        {"jax.nn": compute_entropy_jax},
        compute_entropy_torch,
    ),
    "cross-entropy-bf16-128256": define_measure(
        make_logit_pair,
        partial(apply_to_categoricals, ji.cross_entropy),
        {"optax": compute_cross_entropy_optax},
        compute_cross_entropy_torch,
    ),
    "surprisal-bf16-128256": define_measure(
        make_labeled_logits,
        lambda logits, labels: ji.surprisal(ji.Categorical(logits=logits), labels),
        {"optax": compute_surprisal_optax},
        compute_surprisal_torch,
        compute_mean_surprisal_liger,
    ),
    "log-normalizer-bf16-128256": define_measure(
        make_logits,
        lambda logits: ji.Categorical(logits=logits).log_normalizer(),
        {"jax.nn": lambda logits: jax.nn.logsumexp(upcast(logits), -1)},
        lambda logits: logits.float().logsumexp(-1),
    ),
    "js-bf16-128256": define_measure(
        make_logit_pair,
        partial(apply_to_categoricals, ji.js_divergence),
        {"logaddexp": compute_js_jax, "jax.nn": compute_js_from_probs_jax},
        compute_js_torch,
        compute_mean_js_liger,
    ),
}
