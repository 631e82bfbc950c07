"""Fit a density to raw tumor areas, with the number of components chosen by BIC."""

import matplotlib.pyplot as plt
from sklearn import datasets

import jaxinfo as ji

cancer = datasets.load_breast_cancer()
areas = cancer.data[:, list(cancer.feature_names).index("worst area")]

selection = ji.select_mixture(ji.LogNormal, areas, counts=[1, 2, 3])
mixture = selection.result.distribution
errors = ji.standard_errors(selection.result, areas)
print(f"BIC chooses {selection.components} components.")
for weight, error, mean in zip(
    mixture.weights, errors.weights, mixture.components.mean(), strict=True
):
    print(f"  weight {weight:.2f} ± {error:.2f}, mean area {mean:.0f}")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
ji.plot.density(mixture, areas, ax=left).set(
    xlabel="worst area", title=f"{selection.components} log-normals"
)
ji.plot.history(selection.result, ax=middle).set_title("The best start")
right.plot(selection.scores.keys(), selection.scores.values(), "o-")
right.set(xlabel="components", ylabel="BIC", xticks=list(selection.scores), title="Lower is better")
figure.savefig("choose_components.png", dpi=90)
