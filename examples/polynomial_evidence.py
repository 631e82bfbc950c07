"""Choose a polynomial's degree by its evidence, on synthetic points from a cubic."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxinfo as ji

NOISE_SCALE, DEGREES = 0.3, np.arange(9)
rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, 40)
y = 1 - 2 * x + 3 * x**3 + NOISE_SCALE * rng.normal(size=len(x))


def make_design_matrix(points, degree):
    """Columns above the degree are 0, so that all the models have one shape and vmap together."""
    return points[:, None] ** DEGREES * (degree >= DEGREES)[None]


prior = ji.IsotropicNormal(np.zeros(len(DEGREES)), 3.0)
updates = jax.vmap(
    lambda d: ji.bayes.linear_regression(prior, make_design_matrix(x, d), y, NOISE_SCALE)
)(DEGREES)
probabilities = ji.bayes.model_probabilities(updates.log_evidence)
best_degree = int(probabilities.argmax())
print(f"Degree {best_degree} has probability {probabilities[best_degree]:.2f}.")
print(f"The data gave {updates.information_gain[best_degree]:.1f} nats about its coefficients.")

grid = np.linspace(-1.1, 1.1, 200)
prediction = ji.bayes.linear_regression(
    prior, make_design_matrix(x, best_degree), y, NOISE_SCALE
).predictive(make_design_matrix(grid, best_degree))
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.fill_between(grid, *(prediction.loc + k * prediction.scale for k in (-2, 2)), color="0.85")
left.plot(grid, prediction.loc, "k")
left.plot(x, y, ".")
left.set(xlabel="x", ylabel="y", title=f"Degree {best_degree}, ± 2 standard deviations")
right.bar(DEGREES, probabilities)
right.set(xlabel="degree", ylabel="posterior probability", title="From the evidence")
figure.savefig("polynomial_evidence.png", dpi=90)
