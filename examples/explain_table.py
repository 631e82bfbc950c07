"""Attribute a model's prediction for one tumor to its measurements, in nats."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn import datasets

import jaxinfo as ji

cancer = datasets.load_breast_cancer()
feature_std = cancer.data.std(0)


def predict(params, x):
    return ji.Bernoulli(logits=x @ params["weights"] + params["bias"])


def log_prior(params):
    return ji.Normal(0, 1 / feature_std).log_prob(params["weights"]).sum()


initial_params = {"weights": np.zeros(len(feature_std)), "bias": 0.0}
result = ji.fit_model(predict, initial_params, cancer.data, cancer.target == 0, log_prior=log_prior)
model = jax.tree_util.Partial(predict, result.params)

# A row of zeros is outside the data, so the baseline is the mean row.
patient, mean_row = cancer.data[cancer.target == 0][5], cancer.data.mean(0)
saliency = ji.explain.kl_saliency(model, patient, baseline=mean_row, target=1)
print(f"P(malignant) goes from {model(mean_row).probs:.2f} to {model(patient).probs:.2f}.")
print(f"That is {saliency.total:.2f} nats, of which {saliency.residual:.1e} is unexplained.")

nats = np.asarray(saliency.attribution)
top_indices = np.argsort(np.abs(nats))[-12:]
figure, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
ax.barh(
    cancer.feature_names[top_indices],
    nats[top_indices],
    color=np.where(nats[top_indices] > 0, "C3", "C0"),
)
ax.set(xlabel="nats toward malignant", title="One tumour against the average")
figure.savefig("explain_table.png", dpi=90)
