"""DistilGPT2 (Hugging Face, Apache 2.0) as plain JAX, up to its output layer."""

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

REPOSITORY, LAYER_COUNT, HEAD_COUNT = "distilbert/distilgpt2", 6, 12
MAX_TOKENS = 1024  # tokens
SPACE_TOKEN_ID = 220  # the id of a space, as an uninformative baseline


def load_model():
    """Return the tokenizer and the weights. The first call downloads 350 MB."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return tokenizer, {name.removeprefix("transformer."): x for name, x in tensors.items()}


def predict_next_token(weights, tokens, tap=lambda name, features: features):
    """Return the logits of the next token. The token embeddings are tapped as "embedding"."""
    embedding_matrix = jnp.asarray(weights["wte.weight"])
    return embedding_matrix @ _apply_blocks(weights, tap("embedding", embedding_matrix[tokens]))[-1]


@jax.jit
def compute_hidden_states(weights, tokens):
    """Return shape (tokens, 768). The logits are its product with `weights["wte.weight"].T`."""
    return _apply_blocks(weights, weights["wte.weight"][tokens])


@jax.jit
def _apply_blocks(weights, embeddings):
    def apply_dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def apply_layer_norm(name, x):
        x = jax.nn.standardize(x, epsilon=1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = embeddings + weights["wpe.weight"][: len(embeddings)]
    for block in (f"h.{i}" for i in range(LAYER_COUNT)):
        projections = apply_dense(f"{block}.attn.c_attn", apply_layer_norm(f"{block}.ln_1", x))
        query, key, value = jnp.unstack(projections.reshape(len(x), 3, HEAD_COUNT, -1), axis=1)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += apply_dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(apply_dense(f"{block}.mlp.c_fc", apply_layer_norm(f"{block}.ln_2", x)))
        x += apply_dense(f"{block}.mlp.c_proj", hidden)
    return apply_layer_norm("ln_f", x)
