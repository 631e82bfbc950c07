"""The error of a Student-t's scale fitted to 50 to 500 points, from a thousand fits in one call."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxinfo as ji

true_distribution = ji.StudentT(4.0, 100.0, 15.0)
sizes = np.linspace(50, 500, 1000).astype(int)
data = true_distribution.sample(jax.random.key(0), (1000, 500))
# Rows of weight 0 are ignored, so data sets of different sizes share one array.
weights = np.arange(500) < sizes[:, None]

results = jax.jit(jax.vmap(lambda x, w: ji.fit(ji.StudentT, x, weights=w)))(data, weights)
print(results.message)

covariance = np.linalg.inv(
    ji.fisher_information(true_distribution)
)  # of (df, loc, scale), from one point
margin = 1.96 * np.sqrt(covariance[2, 2] / sizes)
scales = np.asarray(results.distribution.scale)
print(f"{np.mean(np.abs(scales - 15) < margin):.1%} of the fitted scales are in the 95% band.")

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
ax.fill_between(sizes, 15 - margin, 15 + margin, color="0.85", label="95%, by Fisher information")
ax.plot(sizes, scales, ".", ms=3, label="one fit")
ax.set(xlabel="points in the data set", ylabel="fitted scale", title="1,000 Student-t fits")
ax.legend()
figure.savefig("thousand_fits.png", dpi=90)
