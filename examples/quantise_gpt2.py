"""The KL at each token from quantizing DistilGPT2's output layer, and a bias that reduces it."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from networks import gpt2
from scipy import special

import jaxinfo as ji

TEXT = """The ferry leaves the island twice a day in summer and once a day in winter, if the \
weather allows. Most of the people on the morning boat are going to work on the mainland, and they \
sit in the same seats every time. The children do their homework at the long table near the \
engine, where it is warm. At the back, the post is stacked in grey sacks beside crates of fish \
packed in ice. The crossing takes about forty minutes. Halfway over, the boat passes a rock with a \
white lighthouse on it, and anyone who is new to the route goes outside to take a photograph. \
Nobody has lived there since the lamp was made automatic in 1987, but the last keeper still lives \
in the village, and he will tell you about it if you buy him a cup of coffee. There has been talk \
of building a bridge for more than thirty years. The government says that it would cost too much, \
and many of the islanders are quietly glad to hear it. They say that a place you can drive to is \
not really an island at all. In the evening the same people come back, a little more tired, and \
the captain waits for anyone he can see running down the hill. When the wind is too strong the \
boat stays in the harbour, the school closes, and the shop runs out of bread by ten o'clock. On \
those days the old men stand on the pier with their hands in their pockets and agree that the \
storms were much worse when they were young."""
BITS, TRAINED_BITS, STEP_COUNT = (4, 8, 12, 16), 4, 6

# By default a GPU rounds matmul operands to 11 bits, which would mask the finest quantization.
jax.config.update("jax_default_matmul_precision", "highest")
tokenizer, weights = gpt2.load_model()
tokens = jnp.asarray(tokenizer.encode(TEXT).ids)
hidden, kernel = (
    gpt2.compute_hidden_states(weights, tokens[:-1]),
    jnp.asarray(weights["wte.weight"].T),
)
surprisals = ji.surprisal(ji.LinearCategorical(hidden, kernel), tokens[1:])
print(f"The model's perplexity on these {len(hidden)} tokens is {jnp.exp(surprisals.mean()):.0f}.")


def quantize_kernel(bits):
    """Round each token's column to its own grid of 2**bits − 1 levels."""
    step = jnp.abs(kernel).max(0) / (2 ** (bits - 1) - 1)
    return jnp.round(kernel / step) * step


@jax.jit
def compute_token_kls(kernel, quantized):
    def compute_both_kls(p, q):
        a, b = (jax.nn.log_softmax(d.parameters["logits"]) for d in (p, q))
        return ji.kl_divergence(p, q), optax.losses.kl_divergence_with_log_targets(b, a)

    return ji.blockwise_map(
        compute_both_kls, *(ji.LinearCategorical(hidden, k) for k in (kernel, quantized))
    )


def compute_float64_log_probs(kernel):
    return special.log_softmax(np.float64(hidden @ kernel), -1)


log_probs = compute_float64_log_probs(kernel)
probs = np.exp(log_probs)

figure, (token_ax, error_ax, training_ax) = plt.subplots(
    1, 3, figsize=(15, 4.2), layout="constrained"
)
for i, bits in enumerate(BITS):
    quantized = quantize_kernel(bits)
    kls, textbook_kls = compute_token_kls(kernel, quantized)
    expected = np.vecdot(probs, log_probs - compute_float64_log_probs(quantized))
    print(
        f"{bits:2} bits: median KL {np.median(kls):.2g} nats. The textbook formula is "
        f"typically {np.median(np.abs(textbook_kls / expected - 1)):.0e} of that off, and negative "
        f"at {(textbook_kls < 0).sum()} tokens."
    )
    token_ax.semilogy(kls, color=f"C{i}", lw=1, label=f"{bits} bits")
    token_ax.semilogy(np.where(textbook_kls > 0, textbook_kls, np.nan), "k.", ms=2)
    for values, color, name in (textbook_kls, "k", "textbook"), (kls, "C9", "jaxinfo"):
        error = np.abs(np.float64(values) / expected - 1)
        error_ax.loglog(expected, error, ".", ms=3, color=color, label=None if i else name)

# Fit a bias for each token id on the first half of the text, and evaluate it on the second.
optimizer, is_train = optax.adam(0.4), jnp.arange(len(hidden)) < len(hidden) // 2


def compute_loss(bias, kernel, quantized):
    p, q = ji.LinearCategorical(hidden, kernel), ji.LinearCategorical(hidden, quantized, bias=bias)
    return ji.blockwise_sum(
        lambda p, q: (ji.kl_divergence(p, q),) * 2,
        p,
        q,
        weights=is_train / is_train.sum(),
        has_aux=True,
    )


@jax.jit
def train_step(bias, state, kernel, quantized):
    (train_loss, per_token), grad = jax.value_and_grad(compute_loss, has_aux=True)(
        bias, kernel, quantized
    )
    updates, state = optimizer.update(grad, state)
    return optax.apply_updates(bias, updates), state, (train_loss, per_token.mean(where=~is_train))


bias, quantized, history = jnp.zeros(kernel.shape[1]), quantize_kernel(TRAINED_BITS), []
state = optimizer.init(bias)
for _ in range(STEP_COUNT + 1):
    bias, state, losses = train_step(bias, state, kernel, quantized)
    history.append(losses)
initial_loss, final_loss = history[0][1], history[-1][1]
summary = f"from {initial_loss:.2f} to {final_loss:.2f} nats"
print(f"At {TRAINED_BITS} bits, a bias takes unseen tokens {summary}.")
assert final_loss < 0.75 * initial_loss

token_ax.plot([], "k.", label="textbook, if above 0")
token_ax.set(title="KL to each rounded copy", xlabel="token", ylabel="nats")
error_ax.set(title="Error in float32", xlabel="KL in float64, nats", ylabel="relative error")
training_ax.plot(history, label=["first half, trained on", "second half, unseen"])
training_ax.set(title=f"Fitting a bias to the {TRAINED_BITS}-bit copy", xlabel="Adam step")
training_ax.set(ylabel="mean KL, nats", ylim=0, xticks=range(0, STEP_COUNT + 1, 2))
token_ax.legend(loc="lower left", ncols=2, fontsize="small")
error_ax.legend(markerscale=3)
training_ax.legend()
figure.savefig("quantise_gpt2.png", dpi=90)
