"""From a raw column to the best family, its figure, and a 99% quantile with an interval."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn import datasets

import jaxinfo as ji

areas = datasets.load_breast_cancer().data[:, 3]  # of cell nuclei
comparison = ji.compare([ji.Gamma, ji.LogNormal, ji.Weibull, ji.GeneralizedExtremeValue], areas)
best = comparison.best
refits = ji.bootstrap(best, areas, key=jax.random.key(0), replicates=400)
low, high = np.quantile(refits.distribution.quantile(0.99), [0.025, 0.975])
print(comparison, best.summary(areas), sep="\n\n")
print(f"\n99% quantile: {best.distribution.quantile(0.99):.0f} (95% from {low:.0f} to {high:.0f})")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
ji.plot.density(comparison, areas, ax=left).set_xlabel("mean area")
ji.plot.qq(best, areas, ax=right).set_title(comparison.names[0])
figure.savefig("best_family.png", dpi=90)
