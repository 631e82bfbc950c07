"""Explain DistilGPT2's next token: python examples/explain_text.py ["A sentence"]"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
from networks import gpt2

import jaxinfo as ji

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentence", nargs="?", default="She was born in Madrid and speaks fluent")
parser.add_argument("--word", help="the next word to explain; by default the likeliest")
arguments = parser.parse_args()

tokenizer, weights = gpt2.load_model()
ids = np.array(tokenizer.encode(arguments.sentence.rstrip()).ids)
if not 0 < len(ids) < gpt2.MAX_TOKENS:
    parser.error(f"the sentence must have from 1 to {gpt2.MAX_TOKENS - 1} tokens")
model = jax.tree_util.Partial(gpt2.predict_next_token, jax.device_put(weights))
if arguments.word:
    target = tokenizer.encode(f" {arguments.word.strip()}").ids[0]
else:
    target = int(jax.jit(gpt2.predict_next_token)(weights, ids).argmax())

saliency = ji.explain.layer_saliency(
    model, ids, ["embedding"], baseline=gpt2.SPACE_TOKEN_ID, from_logits=True, target=target
)["embedding"]
word, *tokens = (tokenizer.decode([int(i)]) for i in (target, *ids))
print(f"The sentence makes {word!r} likelier by {saliency.total:.2f} nats:")
for token, nats in zip(tokens, saliency.attribution.sum(-1), strict=True):
    print(f"{nats:7.2f}  {token!r}")

figure, ax = plt.subplots(figsize=(8, 1.6 + len(ids) / 40), layout="constrained")
ji.plot.token_saliency(tokens, saliency, ax=ax)
ax.set_title(f"Why DistilGPT2 would go on with {word!r}", parse_math=False)
figure.colorbar(ax.collections[-1], ax=ax, label="nats", location="bottom", aspect=50)
figure.savefig("explain_text.png", dpi=110)
