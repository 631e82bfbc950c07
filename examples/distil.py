"""Distill one Flax language model into a smaller one, with padding and a masked vocabulary."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import jaxinfo as ji

VOCAB_SIZE, ACTIVE_VOCAB_SIZE, BATCH_SIZE, SEQUENCE_LENGTH = 4096, 4000, 16, 16


class LanguageModel(nn.Module):
    width: int

    @nn.compact
    def __call__(self, tokens):
        hidden = nn.LayerNorm()(nn.Embed(VOCAB_SIZE, self.width)(tokens))
        kernel = self.param("head", nn.initializers.lecun_normal(), (self.width, VOCAB_SIZE))
        mask_bias = jnp.where(jnp.arange(VOCAB_SIZE) < ACTIVE_VOCAB_SIZE, 0, -jnp.inf)
        return ji.LinearCategorical(hidden, kernel, bias=mask_bias, temperature=2.0)


def sample_batch(key):
    token_key, length_key = jax.random.split(key)
    lengths = jax.random.randint(length_key, (BATCH_SIZE, 1), 1, SEQUENCE_LENGTH + 1)
    return jax.random.randint(token_key, (BATCH_SIZE, SEQUENCE_LENGTH), 0, 24), jnp.arange(
        SEQUENCE_LENGTH
    ) < lengths


teacher, student, optimizer = LanguageModel(64), LanguageModel(32), optax.adam(0.02)
keys = jax.random.split(jax.random.key(0), 150)
teacher_params = jax.jit(teacher.init)(keys[0], sample_batch(keys[0])[0])
params = jax.jit(student.init)(keys[1], sample_batch(keys[0])[0])


def compute_loss(params, tokens, is_valid):
    p, q = teacher.apply(teacher_params, tokens), student.apply(params, tokens)
    return ji.blockwise_sum(ji.kl_divergence, p, q, weights=is_valid / is_valid.sum())


def train_step(carry, key):
    params, state = carry
    value, grad = jax.value_and_grad(compute_loss)(params, *sample_batch(key))
    updates, state = optimizer.update(grad, state)
    return (optax.apply_updates(params, updates), state), value


_, losses = jax.lax.scan(train_step, (params, optimizer.init(params)), keys)
print(f"KL from the teacher, a token: {losses[0]:.3f} to {losses[-1]:.2g} nats.")
assert 0 <= losses[-1] < losses[0] / 20

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
ax.semilogy(losses)
ax.set(xlabel="step", ylabel="KL(teacher‖student), nats a token")
figure.savefig("distil.png", dpi=90)
