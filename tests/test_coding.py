import itertools
from collections import Counter

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

from jaxinfo import coding
from tests.helpers import assert_close

VOWELS = dict(zip("aeiou", [0.3, 0.3, 0.1, 0.2, 0.1], strict=True))


def test_huffman_code_of_vowel_frequencies():
    code = coding.huffman_code(VOWELS)
    assert_close(coding.expected_length(code, pd.Series(VOWELS)[::-1]), 2.2)
    assert_close(coding.expected_length([2, 2, 2, 3, 3], list(VOWELS.values())), 2.3)
    assert code.decode(code.encode("eiaeou")) == list("eiaeou")


@pytest.mark.parametrize(
    "p", [[1.0], [0.5, 0, 0.5], *np.random.default_rng(0).dirichlet([0.5] * 5, 3)]
)
def test_huffman_code_is_optimal_among_kraft_lengths(p):
    lengths = np.array(list(itertools.product(range(1, 5), repeat=len(p))))
    code = coding.huffman_code(p)
    assert_close(code.lengths @ p, (lengths[(0.5**lengths).sum(1) <= 1] @ p).min())
    assert code.decode(code.encode(np.arange(len(p)))) == list(range(len(p)))


def test_invalid_codes_and_messages_raise():
    code = coding.huffman_code(VOWELS)
    with pytest.raises(ValueError, match="position"):
        code.decode(code.encode("ai")[:-1])
    with pytest.raises(ValueError, match="'x'"):
        code.encode("ax")
    with pytest.raises(ValueError, match="prefix"):
        coding.Code({"a": "0", "b": "01"})
    with pytest.raises(ValueError, match="normalize"):
        coding.huffman_code({"a": 3.0, "b": 1.0})


def test_channels_with_closed_forms():
    e = np.array([0, 0.1, 0.25, 0.5 - 2**-8, 0.5])
    entropy = stats.bernoulli(e).entropy() / np.log(2)
    cases = [
        ([[1 - e, e, 0 * e], [e, 1 - e, 0 * e]], 1 - entropy),
        ([[1 - e, e, 0 * e], [0 * e, e, 1 - e]], 1 - e),
        ([[1 + 0 * e, 0 * e, 0 * e], [e, 1 - e, 0 * e]], np.log2(1 + 2 ** (-entropy / (1 - e)))),
    ]
    for channel, bits in cases:
        assert_close(
            coding.channel_capacity(np.moveaxis(channel, -1, 0), base=2).value, bits, atol=1e-12
        )


@pytest.mark.parametrize("concentration", [0.3, 3000])
def test_capacity_of_random_channel_with_unused_inputs(concentration):
    channel = np.float64(np.float32(np.random.default_rng(0).dirichlet([concentration] * 4, 12)))
    channel /= channel.sum(1, keepdims=True)

    def loss(inputs):
        return (
            -concentration
            * inputs
            @ special.rel_entr(channel, inputs @ channel / inputs.sum()).sum(1)
        )

    total = optimize.LinearConstraint(np.ones(12), 1, 1)
    solution = optimize.minimize(
        loss, np.full(12, 1 / 12), bounds=[(0, 1)] * 12, constraints=total, tol=1e-13
    )
    assert_close(coding.channel_capacity(channel).value, -solution.fun / concentration, 1e-4)


def test_capacity_has_a_gradient():
    def capacity(e):
        return coding.channel_capacity([[1 - e, e], [e, 1 - e]]).value

    assert_close(jax.grad(capacity)(0.1), np.log(0.1 / 0.9))


@pytest.mark.slow
def test_capacity_hessian_includes_optimal_input_derivative():
    def result(e):  # a Z channel, and a third input whose optimal probability is 0
        return coding.channel_capacity([[1, 0], [e, 1 - e], [0.7, 0.3]])

    def capacity(e):
        return mpmath.log(1 + (1 - e) * e ** (e / (1 - e)))

    def compute_input_probability(e):
        return e ** (e / (1 - e)) / mpmath.exp(capacity(e))

    curvature = jax.hessian(lambda e: result(e).value)(0.2)
    assert_close(curvature, float(mpmath.diff(capacity, 0.2, 2)), 1e-4)
    input_curvature = jax.hessian(lambda e: result(e).inputs[1])(0.2)
    assert_close(input_curvature, float(mpmath.diff(compute_input_probability, 0.2, 2)), 1e-4)
    input_gradient = jax.jacfwd(lambda e: result(e).inputs)(0.2)
    assert_close(
        input_gradient,
        float(mpmath.diff(compute_input_probability, 0.2)) * np.array([-1, 1, 0]),
        1e-4,
        1e-6,
    )


def test_huffman_code_from_counts():
    assert coding.huffman_code(Counter("aaaabbc")).lengths.tolist() == [1, 2, 2]
