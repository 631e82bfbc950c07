"""Identities and inequalities of information theory, on generated distributions."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special

import jaxinfo as ji
from tests.helpers import assert_close, f32

deterministic_settings = settings(derandomize=True, deadline=None, max_examples=60, database=None)
positive_floats = st.floats(2**-6, 2**20, width=32)
TOLERANCE = 1e-5


def probability_tables(*shape, axis=None):
    logits = arrays(np.float64, shape, elements=st.floats(-12, 12))
    return logits.map(lambda z: f32(special.softmax(z, axis)))


@deterministic_settings
@given(probability_tables(3, 4, 2))
def test_chain_rules(joint):
    pair = joint.sum(2)
    assert_close(
        ji.joint_entropy(pair),
        ji.entropy(pair.sum(1)) + ji.conditional_entropy(pair, given="rows"),
        atol=1e-9,
    )
    parts = ji.mutual_information(joint.sum(1)) + ji.conditional_mutual_information(joint)
    assert_close(ji.mutual_information(joint.reshape(3, 8)), parts, 1e-4, atol=1e-9)


@deterministic_settings
@given(probability_tables(5), probability_tables(5))
def test_divergences_are_ordered(p, q):
    kl, variation, hellinger = (
        ji.kl_divergence(p, q),
        ji.total_variation(p, q),
        ji.hellinger_distance(p, q),
    )
    margin = 1 + TOLERANCE
    assert 0 <= 2 * variation**2 <= kl * margin + 1e-30  # Pinsker
    assert hellinger**2 <= variation * margin <= 2**0.5 * hellinger * margin**2 + 1e-18
    assert 0 <= ji.js_divergence(p, q) <= variation * np.log(2) * margin
    orders = np.array([ji.renyi_divergence(p, q, alpha) for alpha in (0, 0.5, 1, 2, np.inf)])
    assert orders[0] >= 0 and np.all(orders[:-1] <= orders[1:] * margin + 1e-30)


@deterministic_settings
@given(probability_tables(5), probability_tables(5), probability_tables(5, 3, axis=1))
def test_data_processing_inequality(p, q, channel):
    assert (
        ji.kl_divergence(p @ channel, q @ channel)
        <= ji.kl_divergence(p, q) * (1 + TOLERANCE) + 1e-9
    )


@jax.jit
def compute_negentropies_and_divergences(a, b, c, d):
    pairs = [(family(a, b), family(c, d)) for family in (ji.Gamma, ji.Beta, ji.Laplace, ji.Normal)]
    negentropies = [
        ji.entropy(ji.Normal(0, jnp.sqrt(p.variance()))) - ji.entropy(p) for p, _ in pairs
    ]
    return jnp.stack(negentropies), jnp.stack([ji.kl_divergence(p, q) for p, q in pairs])


@deterministic_settings
@given(positive_floats, positive_floats, positive_floats, positive_floats)
def test_negentropy_and_kl_are_nonnegative(a, b, c, d):
    negentropies, divergences = compute_negentropies_and_divergences(a, b, c, d)
    assert negentropies.min() >= -TOLERANCE and divergences.min() >= 0
