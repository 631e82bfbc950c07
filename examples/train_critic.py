"""Train a critic by InfoNCE, and compare its bound with the true mutual information."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import jaxinfo as ji

COLUMN_COUNT, CORRELATION, STEP_COUNT = 4, 0.7, 1500
TRUE_MI = -COLUMN_COUNT / 2 * jnp.log1p(-(CORRELATION**2))


def embed(layers, x):
    return jnp.tanh(x @ layers[0] + layers[1]) @ layers[2]


def compute_bound(params, key):
    x, noise = jax.random.normal(key, (2, 256, COLUMN_COUNT))
    y = jnp.arcsinh(CORRELATION * x + (1 - CORRELATION**2) ** 0.5 * noise)
    return ji.estimate.infonce(embed(params["x"], x) @ embed(params["y"], y).T)


def init_layers(key):
    shapes = (COLUMN_COUNT, 64), (64,), (64, 16)
    return [
        jax.random.normal(k, s) / s[0] ** 0.5
        for k, s in zip(jax.random.split(key, 3), shapes, strict=True)
    ]


def train_step(carry, key):
    params, state = carry
    loss, grad = jax.value_and_grad(lambda params: -compute_bound(params, key))(params)
    updates, state = optimizer.update(grad, state)
    return (optax.apply_updates(params, updates), state), -loss


optimizer = optax.adam(5e-3)
params = {"x": init_layers(jax.random.key(0)), "y": init_layers(jax.random.key(1))}
_, bounds = jax.lax.scan(
    train_step, (params, optimizer.init(params)), jax.random.split(jax.random.key(2), STEP_COUNT)
)
print(f"InfoNCE reaches {bounds[-200:].mean():.2f} nats of the true {TRUE_MI:.2f}.")
assert 0.9 * TRUE_MI < bounds[-200:].mean() < TRUE_MI

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
ax.plot(bounds, linewidth=0.5)
ax.axhline(TRUE_MI, color="k")
ax.set(xlabel="step", ylabel="nats", title="InfoNCE on fresh batches, and the truth")
figure.savefig("train_critic.png", dpi=90)
