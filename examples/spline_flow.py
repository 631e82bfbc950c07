"""Fit a FlowJAX spline flow to a curved density, and compare it with a Gaussian mixture."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import StandardNormal
from flowjax.flows import masked_autoregressive_flow

import jaxinfo as ji

# A wave, with noise that has heavy tails and grows along it.
rng = np.random.default_rng(0)
x = rng.normal(size=7000)
rows = np.c_[x, np.sin(3 * x) + 0.1 * np.exp(x / 3) * rng.laplace(size=7000)]
train, validation, test = np.split(rows, [3000, 4000])

bijection = masked_autoregressive_flow(
    jax.random.key(0),
    base_dist=StandardNormal((2,)),
    transformer=RationalQuadraticSpline(knots=8, interval=4),
    flow_layers=2,
    nn_width=32,
    nn_depth=2,
).bijection


def make_flow(bijection, inputs=None):
    return ji.Transformed(ji.DiagonalNormal(np.zeros(2), 1), bijection)


def compute_test_loss(d):
    return float(-d.log_prob(test).mean())


result = ji.fit_model(
    make_flow,
    bijection,
    None,
    train,
    optimizer=optax.adam(optax.cosine_decay_schedule(0.01, 800)),
    batch_size=256,
    key=jax.random.key(1),
    validation=(None, validation),
)
print(result.message)

mixture = ji.fit(ji.Mixture.of(ji.MultivariateNormal, 24), train, restarts=2).distribution
fitted = {"Spline flow": make_flow(result.params), f"{len(mixture.weights)} Gaussians": mixture}

figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
for ax, (name, d) in zip(axes, fitted.items(), strict=False):
    print(title := f"{name}: {compute_test_loss(d):.3f} nats a held-out row")
    ji.plot.density(d, test, ax=ax).set(title=title, xlim=(-3.5, 3.5), ylim=(-2, 2))
ji.plot.history(result, ax=axes[2]).set(title="Training the flow", xlabel="pass")
figure.savefig("spline_flow.png", dpi=90)
assert compute_test_loss(make_flow(result.params)) < compute_test_loss(mixture)
