"""An entropy bonus on a policy with illegal actions, checked against the known optimal policy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import jaxinfo as ji

STATE_COUNT, ACTION_COUNT, ENTROPY_WEIGHT = 8, 6, 0.5
reward_key, mask_key, init_key, *keys = jax.random.split(jax.random.key(0), 600)
rewards = jax.random.normal(reward_key, (STATE_COUNT, ACTION_COUNT))
is_legal = jax.random.bernoulli(mask_key, 0.6, rewards.shape).at[:, 0].set(True)
optimal_policy = ji.Categorical(logits=rewards, where=is_legal, temperature=ENTROPY_WEIGHT)


def make_policy(network):
    return ji.Categorical(logits=jax.vmap(network)(jnp.eye(STATE_COUNT)), where=is_legal)


@eqx.filter_jit
def train_step(network, state, key):
    def compute_loss(network):
        policy = make_policy(network)
        actions = policy.sample(key, 256)
        returns = rewards[jnp.arange(STATE_COUNT), actions]
        return (
            -((returns - returns.mean(0)) * policy.log_prob(actions)).mean()
            - ENTROPY_WEIGHT * ji.entropy(policy).mean()
        )

    updates, state = optimizer.update(eqx.filter_grad(compute_loss)(network), state)
    return (
        eqx.apply_updates(network, updates),
        state,
        ji.kl_divergence(make_policy(network), optimal_policy).mean(),
    )


network, optimizer = eqx.nn.Linear(STATE_COUNT, ACTION_COUNT, key=init_key), optax.adam(0.03)
state, divergences = optimizer.init(network), []
for key in keys:
    network, state, divergence = train_step(network, state, key)
    divergences.append(divergence)
print(f"KL to the best policy: {divergences[0]:.2f} to {divergences[-1]:.1e} nats.")
assert divergences[-1] < 0.01

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
ax.semilogy(divergences)
ax.set(xlabel="step", ylabel="KL(policy‖best), nats")
figure.savefig("masked_policy.png", dpi=90)
