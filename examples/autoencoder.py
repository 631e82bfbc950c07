"""A variational autoencoder in Equinox, whose KL term is in closed form."""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from sklearn import datasets

import jaxinfo as ji

LATENT_SIZE, BATCH_SIZE = 2, 128
PRIOR = ji.IsotropicNormal(jnp.zeros(LATENT_SIZE), 1.0)


class Autoencoder(eqx.Module):
    encoder: eqx.nn.MLP
    decoder: eqx.nn.MLP

    def encode(self, image):
        loc, raw_scale = jnp.split(self.encoder(image), 2)
        return ji.DiagonalNormal(loc, jax.nn.softplus(raw_scale))

    def negative_elbo(self, image, key):
        posterior = self.encode(image)
        pixels = ji.Independent(ji.Bernoulli(logits=self.decoder(posterior.sample(key))), 1)
        return ji.kl_divergence(posterior, PRIOR) - pixels.log_prob(image)


@eqx.filter_jit
def compute_loss(model, images, key):
    return jax.vmap(model.negative_elbo)(images, jax.random.split(key, len(images))).mean()


@eqx.filter_jit
def train_step(model, state, images, key):
    key, batch_key, noise_key = jax.random.split(key, 3)
    batch = jax.random.choice(batch_key, images, (BATCH_SIZE,))
    updates, state = optimizer.update(eqx.filter_grad(compute_loss)(model, batch, noise_key), state)
    return eqx.apply_updates(model, updates), state, key


digits = datasets.load_digits()
images = jnp.float32(digits.data > 7)
encoder_key, decoder_key, key = jax.random.split(jax.random.key(0), 3)
model = Autoencoder(
    eqx.nn.MLP(64, 2 * LATENT_SIZE, 64, 1, key=encoder_key),
    eqx.nn.MLP(LATENT_SIZE, 64, 64, 1, key=decoder_key),
)
optimizer = optax.adam(0.01)
state = optimizer.init(eqx.filter(model, eqx.is_array))
for _ in range(600):
    model, state, key = train_step(model, state, images, key)

loss = compute_loss(model, images, key)
baseline_loss = ji.entropy(ji.Bernoulli(probs=images.mean(0))).sum()
print(f"{loss:.1f} nats an image, against {baseline_loss:.1f} for independent pixels.")
assert loss < baseline_loss - 3

figure, ax = plt.subplots(figsize=(6, 5), layout="constrained")
figure.colorbar(
    ax.scatter(*jax.vmap(model.encode)(images).loc.T, c=digits.target, s=6, cmap="tab10"),
    label="digit",
)
figure.savefig("autoencoder.png", dpi=90)
