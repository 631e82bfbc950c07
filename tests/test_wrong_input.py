"""Every public function is passed invalid arguments, and must name the argument at fault."""

import inspect
import re
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxinfo as ji
from jaxinfo import align, bayes, coding, decision, estimate, explain, plot
from tests.test_interface import FUNCTIONS

ROWS = np.random.default_rng(0).uniform(0.1, 0.9, (40, 2))
PROBS, KEY = np.array([[0.25, 0.75], [0.5, 0.5]]), jax.random.key(0)
GAUSSIAN = ji.DiagonalNormal([0, 0], 1)


def line(coefficients, x):
    return ji.Normal(x @ coefficients, 1.0)


def network(x):
    return ji.Categorical(logits=x.sum(0))


def alone(*functions):
    return {f: f for f in functions}


def each(call, *functions):
    return {f: lambda x, f=f: call(f, x) for f in functions}


OF_A_PAIR = (
    *(ji.kl_divergence, ji.cross_entropy, ji.js_divergence, ji.jeffreys_divergence),
    *(ji.hellinger_distance, ji.total_variation, ji.pairwise_kl, ji.kl_bounds),
)
ON_PROBABILITIES = {
    **alone(ji.entropy, ji.perplexity, ji.entropy_bounds, ji.ensemble_information),
    **alone(ji.quadrature_entropy),
    ji.quadrature_kl: lambda p: ji.quadrature_kl(p, PROBS),
    **alone(ji.entropy_rate, ji.stationary_distribution),
    **alone(ji.topological_entropy, ji.von_neumann_entropy, ji.normalize, ji.fisher_information),
    **alone(ji.joint_entropy, ji.mutual_information, ji.conditional_mutual_information),
    **alone(ji.pointwise_mutual_information, ji.normalized_mutual_information),
    **alone(ji.symmetric_conditional_probability),
    **alone(decision.bayes_decision, coding.huffman_code, coding.channel_capacity),
    **each(lambda f, p: f(p, 2), ji.renyi_entropy, ji.tsallis_entropy),
    ji.surprisal: lambda p: ji.surprisal(p, 0),
    **each(
        lambda f, p: f(p, PROBS),
        *OF_A_PAIR,
        *(decision.expected_loss, decision.expected_utility, bayes.update),
    ),
    **each(lambda f, p: f(p, PROBS, key=KEY), ji.monte_carlo_kl, ji.minimize_kl),
    ji.monte_carlo_entropy: lambda p: ji.monte_carlo_entropy(p, key=KEY),
    ji.renyi_divergence: lambda p: ji.renyi_divergence(PROBS, p, 2),
    ji.conditional_entropy: lambda p: ji.conditional_entropy(p, given="rows"),
    bayes.model_probabilities: lambda p: bayes.model_probabilities([0, 1], p),
    decision.combine: lambda p: decision.combine([p], [0.5, 0.5]),
    decision.change_prior: lambda p: decision.change_prior(p, old=PROBS, new=PROBS),
    coding.expected_length: lambda p: coding.expected_length([1, 1], p),
}
ON_ROWS = {
    **each(lambda f, x: f(GAUSSIAN, x), ji.fit, ji.select_mixture),
    **each(lambda f, x: f(ROWS, x), estimate.kl_divergence, estimate.soft_mutual_information),
    **alone(estimate.differential_entropy),
    ji.compare: lambda x: ji.compare([GAUSSIAN], x),
    ji.fit_stream: lambda x: ji.fit_stream(GAUSSIAN, [x]),
    ji.fit_model: lambda x: ji.fit_model(line, np.zeros(2), x, ROWS[:, 0]),
    ji.standard_errors: lambda x: ji.standard_errors(ji.fit(ji.DiagonalNormal, ROWS), x),
    ji.delta_method: lambda x: ji.delta_method(ji.entropy, ji.fit(ji.DiagonalNormal, ROWS), x),
    ji.bootstrap: lambda x: ji.bootstrap(ji.fit(ji.DiagonalNormal, ROWS), x, key=KEY),
    ji.maximum_entropy: lambda x: ji.maximum_entropy(x, [0.5, 0.5]),
    bayes.beta_binomial: lambda x: bayes.beta_binomial(ji.Beta(1, 1), x),
    bayes.dirichlet_categorical: lambda x: bayes.dirichlet_categorical(ji.Dirichlet([1, 1]), x),
    bayes.gamma_poisson: lambda x: bayes.gamma_poisson(ji.Gamma(1, 1), x),
    bayes.gaussian_mean: lambda x: bayes.gaussian_mean(GAUSSIAN, x, 1.0),
    bayes.linear_regression: lambda x: bayes.linear_regression(GAUSSIAN, x, ROWS[:, 0], 1.0),
    decision.fit_classifier: lambda x: decision.fit_classifier(GAUSSIAN, x, ROWS[:, 0] > 0.5),
    **each(lambda f, x: f(network, ROWS, x), explain.deletion_auc, explain.insertion_auc),
}
ON_ANY_COLUMNS = {
    **each(
        lambda f, x: f(x, ROWS),
        *(estimate.mutual_information, estimate.mutual_information_scores),
        estimate.transfer_entropy,
    ),
    estimate.mutual_information_interval: lambda x: estimate.mutual_information_interval(
        x, ROWS, key=KEY
    ),
    estimate.conditional_mutual_information: lambda x: estimate.conditional_mutual_information(
        ROWS, ROWS, x
    ),
    estimate.permutation_test: lambda x: estimate.permutation_test(x, ROWS, key=KEY),
    estimate.select_features: lambda x: estimate.select_features(x, ROWS, 1),
}
ON_ANY_TABLE = alone(
    estimate.discrete_entropy, estimate.mutual_information_matrix, estimate.total_correlation
)
ON_OTHER_NUMBERS = {
    **alone(estimate.approximate_entropy, estimate.sample_entropy, estimate.fuzzy_entropy),
    **alone(estimate.multiscale_entropy, estimate.permutation_entropy),
    **alone(estimate.infonce, estimate.nwj, estimate.donsker_varadhan),
    ji.blockwise_sum: lambda x: ji.blockwise_sum(jnp.negative, ROWS[:, 0], weights=x),
    **alone(align.congeal, plot.history, plot.mutual_information_matrix),
    align.register: lambda x: align.register(x, x),
    bayes.laplace: lambda x: bayes.laplace(jnp.sum, x),
    explain.kl_saliency: lambda x: explain.kl_saliency(network, x),
    explain.layer_saliency: lambda x: explain.layer_saliency([jnp.tanh, network], x, [0]),
    explain.affinity_saliency: lambda x: explain.affinity_saliency(x, [1.0, 2, 3], 0),
    plot.token_saliency: lambda x: plot.token_saliency(["a"] * 40, x),
    plot.saliency_overlay: lambda x: plot.saliency_overlay(PROBS, x),
}
PROPAGATING_NAN = {
    explain.heatmap: lambda x: explain.heatmap(x, (4, 4)),
    ji.blockwise_map: lambda x: ji.blockwise_map(ji.surprisal, ji.Normal(ROWS, 1), x),
    ji.sampled_kl: lambda x: ji.sampled_kl(x, ROWS),
    plot.qq: lambda x: plot.qq(ji.Normal(0, 1), x),
    plot.density: lambda x: plot.density(GAUSSIAN, x),
}
INVALID_VALUES = {
    "logits": np.array([[2.0, -1.0], [0.5, 3.0]]),
    "empty": np.zeros((0,)),
    "text": pd.DataFrame({"a": ROWS[:, 0], "name": "x"}),
    "transposed": ROWS.T,
    "missing": np.where(ROWS > 0.85, np.nan, ROWS),
}
SWEEP = [
    (ON_PROBABILITIES, ["logits", "empty", "text"]),
    (each(lambda f, q: f(PROBS, q), *OF_A_PAIR), ["logits", "empty", "text"]),
    (ON_ROWS, ["empty", "text", "transposed", "missing"]),
    (ON_ANY_COLUMNS, ["empty", "transposed", "missing"]),
    (ON_ANY_TABLE, ["empty", "missing"]),
    (ON_OTHER_NUMBERS, ["empty", "text", "missing"]),
    (PROPAGATING_NAN, ["empty", "text"]),
]
CASES = [
    pytest.param(
        function,
        call,
        INVALID_VALUES[kind],
        id=f"{function.__module__}.{function.__name__}-{kind}",
    )
    for calls, kinds in SWEEP
    for function, call in calls.items()
    for kind in kinds
]


def test_sweep_covers_every_numeric_function():
    swept = {function for calls, _ in SWEEP for function in calls}
    assert set(FUNCTIONS.values()) - swept == {
        ji.as_distribution,
        ji.kernel_backend,
        ji.register_kl,
    }


@contextmanager
def find_receiving_parameters(value, function):
    """Collects the names under which `function` is given `value`, alone or in a list or tuple."""
    code, names = inspect.unwrap(function).__code__, []

    def watch(frame, event, _):
        if frame.f_code is code:
            sys.setprofile(None)
            for name, given in frame.f_locals.items():
                if any(x is value for x in (given if isinstance(given, list | tuple) else [given])):
                    names.append(name)

    sys.setprofile(watch)
    try:
        yield names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(("function", "call", "invalid"), CASES)
def test_invalid_input_raises_an_error_that_names_the_argument(function, call, invalid):
    error = TypeError if function in (ji.fisher_information, plot.history) else ValueError
    with pytest.raises(error) as caught, find_receiving_parameters(invalid, function) as at_fault:
        call(invalid)
    assert set(at_fault) & set(re.findall(r"`(\w+)", str(caught.value))), (at_fault, caught.value)
    origin = traceback.extract_tb(caught.tb)[-1]
    assert origin.line.startswith("raise")
    assert Path(origin.filename).is_relative_to(Path(ji.__file__).parent)


TABLE = pd.DataFrame(ROWS, columns=["a", "b"])
BACKWARD, MEANS = TABLE.a[::-1], TABLE.mean()
FRACTIONS = MEANS / MEANS.sum()
MISALIGNED = {
    "fit": lambda: ji.fit(GAUSSIAN, TABLE, weights=BACKWARD),
    "fit_model": lambda: ji.fit_model(line, np.zeros(2), TABLE, BACKWARD),
    "maximum_entropy": lambda: ji.maximum_entropy(TABLE, MEANS[::-1]),
    "regression": lambda: bayes.linear_regression(GAUSSIAN, TABLE, BACKWARD, 1.0),
    "trials": lambda: bayes.beta_binomial(ji.Beta(1, 1), TABLE.b > 0.5, BACKWARD > 0),
    "soft": lambda: estimate.soft_mutual_information(TABLE.b, BACKWARD),
    "tolerance": lambda: estimate.sample_entropy(TABLE.T, tolerance=MEANS[::-1]),
    "baseline": lambda: explain.kl_saliency(network, TABLE, baseline=MEANS[::-1]),
    "scores": lambda: explain.deletion_auc(network, TABLE, BACKWARD),
    "batch": lambda: ji.Normal(TABLE.b, BACKWARD),
    "event": lambda: ji.MultivariateNormal(MEANS[::-1], TABLE.cov()),
    "batch_of_events": lambda: ji.IsotropicNormal(TABLE, BACKWARD),
    "sources": lambda: decision.combine([FRACTIONS, FRACTIONS[::-1]], [0.5, 0.5]),
    "priors": lambda: decision.change_prior(FRACTIONS, old=[0.5, 0.5], new=FRACTIONS[::-1]),
    "lengths": lambda: coding.expected_length(MEANS[::-1], FRACTIONS),
    "mask": lambda: ji.Categorical(logits=TABLE.b, where=BACKWARD > 0.5),
    "points": lambda: ji.Empirical(TABLE, BACKWARD),
}


@pytest.mark.parametrize("name", MISALIGNED)
def test_pandas_arguments_whose_labels_differ_raise(name):
    with pytest.raises(ValueError, match="different labels"):
        MISALIGNED[name]()


def test_pandas_arguments_whose_labels_match_are_accepted():
    assert ji.IsotropicNormal(TABLE, TABLE.a).batch_shape == (40,)
    assert ji.MultivariateNormal(TABLE, TABLE.cov()).batch_shape == (40,)


def test_positional_index_is_not_read_as_a_label():
    fractions = pd.Series([0, 1, 1, 1]).value_counts(normalize=True)
    with pytest.raises(ValueError, match="positions"):
        ji.surprisal(fractions, 0)
    for p in (fractions.sort_index(), ji.Empirical(fractions.index, fractions)):
        np.testing.assert_allclose(ji.surprisal(p, 0, base=2), 2, 1e-6)


def test_legacy_keys_give_the_same_results():
    def answers(key):
        return (
            GAUSSIAN.sample(key),
            ji.monte_carlo_entropy(GAUSSIAN, key=key),
            ji.fit_stream(ji.Uniform, [ROWS[:, 0]], key=key, capacity=16).state,
        )

    jax.tree.map(np.testing.assert_array_equal, answers(jax.random.PRNGKey(0)), answers(KEY))
