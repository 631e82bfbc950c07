"""A tour of jaxinfo on data that scikit-learn ships. Saves quickstart.png."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn import datasets

import jaxinfo as ji


def plot_mixture_fit(ax):
    iris = datasets.load_iris()
    result = ji.fit(ji.Mixture.of(ji.MultivariateNormal, 3), iris.data)
    print(f"Iris, 3 Gaussians: {-result.loss:.6f} nats a flower. {result.message}")

    ji.plot.density(result, iris.data, columns=[2, 3], ax=ax)
    ax.set(
        title="A mixture fitted to raw iris data", xlabel="petal length (cm)", ylabel="width (cm)"
    )


def plot_class_divergences(ax):
    iris = datasets.load_iris()
    # Row weights select each species, and vmap fits all three at once.
    species_masks = np.eye(3)[iris.target].T
    species = jax.vmap(lambda w: ji.fit(ji.MultivariateNormal, iris.data, weights=w))(species_masks)
    entropies = ji.entropy(species.distribution, base=2)
    table = ji.pairwise_kl(species.distribution, species.distribution)
    for name, entropy, row in zip(iris.target_names, entropies, np.asarray(table), strict=True):
        print(f"  {name:<10} entropy {entropy:5.2f} bits; KL to each species {row.round(1)} nats")

    ax.imshow(np.log1p(table), cmap="Blues", vmax=9)
    for (row, column), value in np.ndenumerate(table):
        ax.text(column, row, f"{value:.1f}", ha="center", va="center")
    ax.set_xticks(range(3), iris.target_names)
    ax.set_yticks(range(3), iris.target_names)
    ax.set_title("KL(row ‖ column), nats")


def plot_kl_directions(ax):
    target = ji.Mixture([0.4, 0.6], ji.Normal([-3.0, 2.5], [0.7, 0.9]))
    x = np.linspace(-8, 8, 400)
    ax.fill_between(x, jnp.exp(target.log_prob(x)), color="0.85", label="target p")
    for direction, label in [("forward", "min KL(p‖q)"), ("reverse", "min KL(q‖p)")]:
        result = ji.minimize_kl(target, ji.Normal(2, 1), key=jax.random.key(0), direction=direction)
        q = result.distribution
        print(f"{direction} KL {result.loss:.3f} nats, at Normal({q.loc:.2f}, {q.scale:.2f})")
        ax.plot(x, jnp.exp(q.log_prob(x)), label=label)
    ax.legend()
    ax.set_title("One Gaussian for two modes")


def predict(params, image):
    hidden = jax.nn.relu(image.reshape(64) @ params["hidden"] / 16)
    return ji.Categorical(logits=hidden @ params["output"])


@jax.jit
def train_classifier(images, labels, key):
    hidden_key, output_key = jax.random.split(key)
    params = {
        "hidden": jax.random.normal(hidden_key, (64, 48)) / 8,
        "output": jax.random.normal(output_key, (48, 10)) / 7,
    }
    optimizer = optax.adamw(0.01, weight_decay=0.1)

    def compute_loss(params):
        return ji.surprisal(jax.vmap(predict, (None, 0))(params, images), labels).mean()

    def train_step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(train_step, (params, optimizer.init(params)), length=400)[0][0]


def plot_digit_saliency(image_ax, map_ax, runner_up_ax):
    digits = datasets.load_digits()
    images, labels = digits.images[1400:], digits.target[1400:]
    params = train_classifier(digits.images[:1400], digits.target[:1400], jax.random.key(0))
    model = jax.tree_util.Partial(predict, params)
    print(
        f"Digits: {(jax.vmap(model)(images).mode() == labels).mean():.1%} right on held-out images"
    )

    image, mean_image = images[labels == 3][0], digits.images.mean(0)
    image_ax.imshow(image, cmap="gray_r")
    image_ax.set_title(f"A digit read as {model(image).mode()}")
    for ax, target, name in [(map_ax, None, "the prediction"), (runner_up_ax, 8, "an 8")]:
        saliency = ji.explain.kl_saliency(model, image, baseline=mean_image, target=target)
        print(f"  toward {name}: {saliency.total:.2f} nats, {saliency.residual:.3f} unexplained")
        limit = jnp.abs(saliency.attribution).max()
        heatmap = ax.imshow(saliency.attribution, cmap="RdBu_r", vmin=-limit, vmax=limit)
        ax.figure.colorbar(heatmap, label="nats")
        ax.set_title(f"Evidence for {name}: {saliency.total:.1f} nats")
    for ax in (image_ax, map_ax, runner_up_ax):
        ax.set(xticks=[], yticks=[])


if __name__ == "__main__":
    figure, (top_axes, bottom_axes) = plt.subplots(2, 3, figsize=(13, 7.5), layout="constrained")
    plot_mixture_fit(top_axes[0])
    plot_class_divergences(top_axes[1])
    plot_kl_directions(top_axes[2])
    plot_digit_saliency(*bottom_axes)
    figure.savefig("quickstart.png", dpi=90)
    print("Saved quickstart.png")
