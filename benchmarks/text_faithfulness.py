"""The faithfulness of explanations of DistilGPT2's next token, compared with baselines."""

import jax
import numpy as np

from jaxinfo import explain

# Each is truncated to its last `TOKEN_COUNT` tokens, so that all share one compiled program.
SENTENCES = (
    "My aunt was born in a village near Madrid, and so she speaks fluent",
    "The doctor looked at the test results and said that the patient had a",
    "After three days without rain, the farmers began to worry about their",
    "He put the key in the lock, turned it slowly and opened the",
    "The first game of the season will be played on Saturday in New",
    "To make the sauce, melt the butter in a small pan over medium",
    "Shares in the company fell by more than ten per cent on",
    "When Mary and John went to the shop, John gave a drink to",
    "The shop is closed on Monday, Tuesday, Wednesday, Thursday and",
    "The court ruled that the new law was a violation of the First",
    "She picked up her guitar, sat on the stage and began to",
    "The war began in 1914 and did not come to an end until",
    "If you have any questions about your order, please feel free to contact",
    "The cat climbed up the tree and could not find its way back",
    "Scientists say that the rise in sea levels is caused by climate",
    "I was so tired last night that I went straight home and fell",
)
TOKEN_COUNT, RANDOM_ORDER_COUNT = 12, 4


@jax.jit
def compute_gradient_scores(model, ids):
    """Return the top token, and gradient × input of its log-probability at the embedding."""
    activations = {}
    label = model(ids, activations.setdefault).argmax()
    embeddings = activations["embedding"]
    gradient = jax.grad(
        lambda embeddings: jax.nn.log_softmax(model(ids, lambda *_: embeddings))[label]
    )(embeddings)
    return label, (gradient * embeddings).sum(-1)


def print_report():
    from examples.networks import gpt2

    tokenizer, weights = gpt2.load_model()
    model = jax.tree_util.Partial(gpt2.predict_next_token, jax.device_put(weights))
    rng, rows = np.random.default_rng(0), {}
    for sentence in SENTENCES:
        ids = np.array(tokenizer.encode(sentence).ids[-TOKEN_COUNT:])
        label, products = compute_gradient_scores(model, ids)
        options = {"from_logits": True, "target": label, "baseline": gpt2.SPACE_TOKEN_ID}
        saliency = explain.layer_saliency(model, ids, ["embedding"], **options)["embedding"]
        orders = {
            "`layer_saliency` of the embedding": [saliency.attribution.sum(-1)],
            "gradient × input": [products],
            "the last token first": [np.arange(len(ids))],
            "random": rng.random((RANDOM_ORDER_COUNT, len(ids))),
        }
        for name, score_sets in orders.items():
            areas = [
                [compute_area(model, ids, scores, **options) for scores in score_sets]
                for compute_area in (explain.deletion_auc, explain.insertion_auc)
            ]
            rows.setdefault(name, []).append(np.mean(areas, 1))

    print(f"\n### Faithfulness on {len(SENTENCES)} sentences, with standard errors\n")
    print("| Order | Deletion ↓ | Insertion ↑ |\n|---|--:|--:|")
    for name, result in rows.items():
        errors = np.std(result, 0, ddof=1) / len(result) ** 0.5
        cells = (f"{m:.3f} ± {e:.3f}" for m, e in zip(np.mean(result, 0), errors, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")
