"""The manual's training losses and its example family, against optax, SciPy or a textbook."""

import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_softmax, logsumexp, softmax
from optax import losses
from scipy import optimize, special, stats

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm
from tests.test_examples import ROOT, extract_code, extract_expected_outputs

pytestmark = pytest.mark.slow
hard, soft = losses.softmax_cross_entropy_with_integer_labels, losses.kl_divergence_with_log_targets


def run_page(path):
    """Execute a page of the manual, check what it prints, and return its variables."""
    text, outputs = (ROOT / "docs" / path).read_text("utf-8"), []

    def record_output(*values):
        outputs.append([sys._getframe(1).f_lineno, " ".join(map(str, values))])

    names = {"print": record_output}
    with (
        jax.numpy_rank_promotion("allow"),
        np.printoptions(precision=8, suppress=False),  # the defaults, which conftest.py changes
        warnings.catch_warnings(action="error", category=UserWarning),
    ):
        exec(extract_code(text), names)
    assert outputs == extract_expected_outputs(text)
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def page():
    return run_page("losses.md")


def distillation(page, kernel):
    z, teacher = page.hidden @ kernel, page.teacher_hidden @ page.teacher_kernel
    return 3.6 * soft(log_softmax(z / 2), log_softmax(teacher / 2)) + 0.1 * hard(z, page.tokens)


def from_top(page, kernel):
    listed = jnp.take_along_axis(softmax(page.hidden @ kernel), page.indices, -1)
    p, q = (jnp.c_[x, 1 - x.sum(-1, keepdims=True)] for x in (jnp.exp(page.log_probs), listed))
    return losses.kl_divergence(jnp.log(q), p)


def smoothed(page, kernel):
    targets = losses.smooth_labels(jax.nn.one_hot(page.tokens, 200), 0.1)
    return losses.softmax_cross_entropy(page.hidden @ kernel, targets)


def with_z_loss(page, kernel):
    z = 30 * jnp.tanh(page.hidden @ kernel / 30)
    return hard(z, page.tokens) + 1e-4 * logsumexp(z, -1) ** 2


def next_token(page, table):
    logits = (jnp.tanh(table[page.tokens]) @ table.T)[:, :-1]
    return (page.weights[:, 1:] * hard(logits, page.tokens[:, 1:])).sum()


def policy_loss(page, kernel):
    z = page.hidden @ kernel
    old = -hard(page.hidden @ (0.99 * page.kernel), page.tokens)
    d, entropy = old + hard(z, page.tokens), losses.softmax_cross_entropy(z, softmax(z))
    gain = jnp.minimum(*(r * page.advantages for r in (jnp.exp(-d), jnp.exp(-d).clip(0.8, 1.2))))
    return 0.04 * (jnp.expm1(d) - d) - gain - 0.01 * entropy


def preference_loss(page, kernel):
    teacher = hard(page.teacher_hidden @ page.teacher_kernel, page.tokens)
    rewards = ((teacher - hard(page.hidden @ kernel, page.tokens)) * (page.labels >= 0)).sum(-1)
    return jax.nn.softplus(0.1 * (rewards[2:] - rewards[:2])).mean()


def negative_elbo(page, kernel):
    z = ji.DiagonalNormal(page.loc, page.scale).sample(jax.random.key(0)) @ kernel
    rate = (page.loc**2 + page.scale**2 - 1) / 2 - jnp.log(page.scale)
    return (losses.sigmoid_binary_cross_entropy(z, page.pixels).sum() + rate.sum()) / 8


@pytest.mark.parametrize(
    "textbook",
    [
        distillation,
        from_top,
        smoothed,
        with_z_loss,
        next_token,
        policy_loss,
        preference_loss,
        negative_elbo,
    ],
)
def test_recipe_and_gradient_ignore_padding(page, textbook, monkeypatch):
    recipe = getattr(page, textbook.__name__)

    def run_with_padding(kernel, fill_value):
        for name in ("hidden", "teacher_hidden", "log_probs", "old", "reference"):
            array = getattr(page, name)
            is_real = (page.labels >= 0).reshape(4, 9, *(1,) * (array.ndim - 2))
            monkeypatch.setitem(recipe.__globals__, name, jnp.where(is_real, array, fill_value))
        return recipe(kernel)

    def total(kernel):
        loss = textbook(page, kernel)
        return (page.weights * loss).sum() if loss.ndim else loss

    kernel = page.kernel.T if textbook is next_token else page.kernel
    with jax.numpy_rank_promotion("allow"):
        expected_value, expected_gradient = jax.jit(jax.value_and_grad(total))(kernel)
        step = jax.jit(jax.value_and_grad(run_with_padding))
        for fill_value in (-1.0, -125.0, 3e38, np.inf, np.nan):
            value, gradient = step(kernel, fill_value)
            assert_close(value, expected_value)
            assert_close_in_norm(gradient, expected_gradient)


def test_calibration_finds_the_maximum_likelihood_temperature(page):
    def loss(temperature):
        logs = special.log_softmax(jax.device_get(page.logits).astype(float) / temperature, -1)
        return -logs[range(len(logs)), page.outcomes].mean()

    assert_close(page.temperature, optimize.minimize_scalar(loss, bounds=(1, 4)).x, 1e-3)


def test_the_example_family_is_the_inverse_gaussian():
    page = run_page("reference/adding-a-family.md")
    p, q = stats.invgauss(300 / 900, scale=900), stats.invgauss(400 / 500, scale=500)
    times = np.float64(page.times)
    assert_close(page.truth.log_prob(times), p.logpdf(times))
    assert stats.kstest(times, p.cdf).pvalue > 0.001
    assert_close(page.fitted.loc, times.mean(), 1e-4)
    assert_close(page.fitted.concentration, 1 / np.mean(1 / times - 1 / times.mean()), 1e-4)
    expected = p.expect(lambda x: p.logpdf(x) - q.logpdf(x))
    assert_close(ji.kl_divergence(page.truth, page.InverseGaussian(400, 500)), expected)
