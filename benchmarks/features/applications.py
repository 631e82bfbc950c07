"""Explanations, alignment, Bayes' rule, codes and decisions."""

import heapq
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, optimize, special, stats
from sklearn.datasets import load_sample_image
from sklearn.naive_bayes import GaussianNB

import jaxinfo as ji
from benchmarks.faithfulness import compute_grad_cam
from benchmarks.feature import EAGER_ONLY, NO_GRAD_MODES, Feature, Peer, make_jax_peer
from benchmarks.features.fits import make_classes, make_log_posterior, make_logistic_data
from benchmarks.optional import import_optional
from benchmarks.workloads.explain import compute_integrated_gradients, compute_saliency

registration = import_optional("skimage.registration")

_CHANNELS = 3, 16, 32, 64, 64


def make_perceptron(rng, width):
    """Return an input, and the weights of a network of that `width`."""
    first, second = rng.normal(size=(width, width)), rng.normal(size=(width, 10))
    return tuple(
        map(np.float32, (rng.normal(size=width), *(2 * w / width**0.5 for w in (first, second))))
    )


def apply_perceptron(first, second, x):
    return jax.nn.relu(x @ first) @ second


def make_convnet_inputs(rng, size):
    """Return an image of `size` × `size`, and the kernels of a network of four stages."""
    shapes = [(3, 3, *_CHANNELS[i : i + 2]) for i in range(4)]
    kernels = [rng.normal(size=shape) * (2 / np.prod(shape[:3])) ** 0.5 for shape in shapes]
    return tuple(map(np.float32, (rng.normal(size=(size, size, 3)), *kernels)))


def apply_convnet(kernels, image, tap=lambda name, features: features):
    for stage, kernel in enumerate(kernels, 1):
        layout = "NHWC", "HWIO", "NHWC"
        image = jax.lax.conv_general_dilated(
            image[None], kernel, (2, 2), "SAME", None, None, layout
        )
        image = tap(f"stage{stage}", jax.nn.relu(image[0]))
    return 4 * image.mean((0, 1))


def compute_heatmap(stages, image, *kernels):
    result = ji.explain.layer_saliency(
        partial(apply_convnet, kernels), image, stages, from_logits=True, target=0
    )
    return ji.explain.heatmap(result, image.shape[:2])


def compute_convnet_grad_cam(image, *kernels):
    return compute_grad_cam(jax.tree_util.Partial(apply_convnet, kernels), image, 0)


def compute_deletion_auc_batched(image, *kernels):
    ranks = jnp.argsort(jnp.argsort(-image[..., 0].ravel())).reshape(*image.shape[:2], 1)
    images = jnp.where(ranks < np.linspace(0, ranks.size, 33)[:, None, None, None], 0, image)
    return (
        jnp.trapezoid(jax.nn.softmax(jax.vmap(partial(apply_convnet, kernels))(images))[:, 0]) / 32
    )


EXPLAIN = {
    "kl_saliency": Feature(
        make_perceptron,
        (30, 1000),
        lambda x, *w: compute_saliency(partial(apply_perceptron, *w), x),
        make_jax_peer(
            "integrated gradients",
            lambda x, *w: compute_integrated_gradients(partial(apply_perceptron, *w), x),
        ),
        NO_GRAD_MODES,
        tolerance=0.02,
    ),
    "layer_saliency, last stage": Feature(
        make_convnet_inputs,
        (48, 224),
        partial(compute_heatmap, ["stage4"]),
        make_jax_peer("Grad-CAM", compute_convnet_grad_cam),
        NO_GRAD_MODES,
        tolerance=None,
    ),
    "layer_saliency, two stages": Feature(
        make_convnet_inputs,
        (48, 224),
        partial(compute_heatmap, ["stage3", "stage4"]),
        make_jax_peer("Grad-CAM", compute_convnet_grad_cam),
        NO_GRAD_MODES,
        tolerance=None,
    ),
    "affinity_saliency": Feature(
        lambda rng, classes: (rng.normal(size=classes), rng.random((7, 7, 512))),
        (10, 1000),
        lambda z, maps: ji.explain.affinity_saliency(maps, z, 0).map,
        None,
        NO_GRAD_MODES,
    ),
    "deletion_auc": Feature(
        make_convnet_inputs,
        (48, 224),
        lambda x, *w: ji.explain.deletion_auc(
            partial(apply_convnet, w), x, x[..., 0], from_logits=True, target=0
        ),
        make_jax_peer("one batch", compute_deletion_auc_batched),
        NO_GRAD_MODES,
    ),
}


def make_shifted_pair(rng, size):
    """Return a photo of `size` × `size`, and a noisy copy shifted by a few pixels."""
    photo = load_sample_image("china.jpg")[:, :427].mean(-1) / 255
    fixed = ndimage.zoom(photo, size / len(photo), order=1)
    moving = ndimage.shift(fixed, (2.6, -3.3), mode="nearest")
    return fixed, moving + rng.normal(0, 0.02, fixed.shape)


def make_blobs(rng, count):
    """Return a stack of `count` small images."""
    rows, columns = np.mgrid[:28, :28]
    center_y, center_x = rng.normal(14, 1.5, (2, count, 1, 1))
    return (np.exp(-((rows - center_y) ** 2) / 30 - (columns - center_x) ** 2 / 12),)


def make_rotated_pair(rng, size):
    """Like `make_shifted_pair`, but the copy has another contrast and is rotated by 5 degrees."""
    fixed, moving = make_shifted_pair(rng, size)
    return fixed, ndimage.rotate(np.cos(5 * moving), 5, reshape=False, mode="nearest")


def register_with_itk(fixed, moving):
    """Mattes's mutual information at three scales, as in SimpleITK's tutorial on registration."""
    import SimpleITK as itk

    images = [itk.GetImageFromArray(np.float32(x)) for x in (fixed, moving)]
    method = itk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetInterpolator(itk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, 1e-3, 200)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0])
    result = itk.Euler2DTransform((np.array(fixed.shape) - 1) / 2)
    method.SetInitialTransform(result)
    method.Execute(*images)
    return np.array(result.TransformPoint((0, 0))[::-1])


ALIGN = {
    "register": Feature(
        make_rotated_pair,
        (96, 256),
        lambda a, b: ji.align.register(a, b).matrix[:2, 2],
        Peer("SimpleITK", register_with_itk),
        NO_GRAD_MODES,
        tolerance=0.1,
    ),
    "register, a shift in one contrast": Feature(
        make_shifted_pair,
        (96, 256),
        lambda a, b: ji.align.register(a, b, transform="translation").matrix[:2, 2],
        Peer(
            "phase correlation",
            lambda a, b: registration.phase_cross_correlation(b, a, upsample_factor=20)[0],
        ),
        NO_GRAD_MODES,
        tolerance=0.1,
    ),
    "congeal": Feature(
        make_blobs, (8, 40), lambda images: ji.align.congeal(images).entropy, None, NO_GRAD_MODES
    ),
}


def make_bernoulli_data(rng, row_count):
    return (np.float32(rng.random(row_count) < 0.3),)


def make_counts(rng, row_count):
    return (rng.poisson(4, row_count),)


def compute_evidence_scipy(x):
    shape = 1 + x.sum()
    return special.gammaln(shape) - shape * np.log(1 + len(x)) - special.gammaln(1 + x).sum()


def make_regression_data(rng, row_count):
    x = rng.standard_normal((row_count, 12), np.float32)
    return x, np.float32(x.sum(1) + rng.normal(size=row_count))


def fit_laplace_scipy(x):
    def compute_loss(w):
        return w @ w / 2 - special.log_expit(x @ w).sum(), w - special.expit(-x @ w) @ x

    mode = optimize.minimize(compute_loss, np.zeros(x.shape[1]), jac=True).x
    curvature = (x.T * stats.logistic.pdf(x @ mode)) @ x + np.eye(len(mode))
    return mode, np.linalg.inv(curvature)


def fit_laplace(x):
    result = ji.bayes.laplace(make_log_posterior(x), np.zeros(x.shape[1])).posterior
    return result.loc, result.cov


BAYES = {
    "beta_binomial": Feature(
        make_bernoulli_data,
        (50, 2_000_000),
        lambda x: ji.bayes.beta_binomial(ji.Beta(1, 1), x).log_evidence,
        Peer(
            "SciPy",
            lambda x: special.betaln(1.0 + x.sum(dtype=float), 1.0 + len(x) - x.sum(dtype=float)),
        ),
    ),
    "gamma_poisson": Feature(
        make_counts,
        (50, 2_000_000),
        lambda x: ji.bayes.gamma_poisson(ji.Gamma(1, 1), x).log_evidence,
        Peer("SciPy", compute_evidence_scipy),
        NO_GRAD_MODES,
    ),
    "dirichlet_categorical": Feature(
        make_counts,
        (50, 2_000_000),
        lambda x: (
            ji.bayes.dirichlet_categorical(ji.Dirichlet(np.ones(30)), x).posterior.concentration
        ),
        Peer("NumPy, the counts alone", lambda x: 1 + np.bincount(x, minlength=30)),
        NO_GRAD_MODES,
    ),
    "gaussian_mean": Feature(
        make_regression_data,
        (50, 200_000),
        lambda x, _: (
            ji.bayes.gaussian_mean(ji.DiagonalNormal(np.zeros(12), 1.0), x, 1.0).posterior.loc
        ),
        Peer("NumPy, the mean alone", lambda x, _: x.sum(0, float) / (len(x) + 1)),
    ),
    "linear_regression": Feature(
        make_regression_data,
        (50, 200_000),
        lambda x, y: (
            ji.bayes.linear_regression(
                ji.DiagonalNormal(np.zeros(12), 1.0), x, y, noise_scale=1.0
            ).posterior.loc
        ),
        Peer("NumPy, the mean alone", lambda x, y: np.linalg.solve(x.T @ x + np.eye(12), x.T @ y)),
    ),
    "laplace": Feature(make_logistic_data, (3, 120), fit_laplace, Peer("SciPy", fit_laplace_scipy)),
}


def make_channel(rng, size):
    return (rng.dirichlet(np.full(size, 0.3), size),)


def run_blahut_arimoto(channel):
    """Iterate until the capacity's bounds are about as tight as jaxinfo's."""
    inputs, row_entropies = np.full(len(channel), 1 / len(channel)), special.entr(channel).sum(1)
    while (gains := -row_entropies - channel @ np.log(inputs @ channel)).max() > (
        1 + 1e-6
    ) * inputs @ gains:
        inputs = special.softmax(np.log(inputs + 1e-300) + gains)
    return inputs @ gains


def compute_huffman_length(probs):
    """Return the expected length, without building codewords."""
    heap, length = sorted(probs.tolist()), 0
    while len(heap) > 1:
        length += (merged := heapq.heappop(heap) + heapq.heappop(heap))
        heapq.heappush(heap, merged)
    return length


CODING = {
    "channel_capacity": Feature(
        make_channel,
        (5, 300),
        lambda c: ji.coding.channel_capacity(c).value,
        Peer("NumPy", run_blahut_arimoto),
    ),
    "huffman_code": Feature(
        lambda rng, symbol_count: (rng.dirichlet(np.ones(symbol_count)),),
        (26, 30_000),
        lambda p: ji.coding.huffman_code(p).lengths @ p,
        Peer("heapq, the length alone", compute_huffman_length),
        EAGER_ONLY,
    ),
}


PRIOR = np.arange(1, 9, dtype=np.float32) / 36


def make_posteriors(rng, row_count):
    return np.float32(rng.dirichlet(np.ones(8), row_count)), rng.random((8, 5), np.float32)


DECISION = {
    "bayes_decision": Feature(
        make_posteriors,
        (40, 300_000),
        ji.decision.bayes_decision,
        Peer("NumPy", lambda p, losses: (p @ losses).argmin(1)),
        NO_GRAD_MODES,
        postprocess=np.mean,
    ),
    "expected_loss": Feature(
        make_posteriors, (40, 300_000), ji.decision.expected_loss, Peer("NumPy", np.matmul)
    ),
    "change_prior": Feature(
        make_posteriors,
        (40, 300_000),
        lambda p, _: ji.decision.change_prior(p, old=np.full(8, 1 / 8), new=PRIOR).probs,
        Peer("NumPy", lambda p, _: p * PRIOR / (p @ PRIOR)[:, None]),
    ),
    "fit_classifier": Feature(
        make_classes,
        (700, 60_000),
        lambda x, y: ji.decision.fit_classifier(ji.DiagonalNormal, x, y).posterior(x).probs,
        Peer("scikit-learn", lambda x, y: GaussianNB().fit(x, y).predict_proba(x)),
        EAGER_ONLY,
    ),
}
