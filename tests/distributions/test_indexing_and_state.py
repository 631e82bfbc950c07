"""Indexing a batch, `sample_and_log_prob`, and serialization with Flax."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxinfo as ji
from tests.helpers import assert_close, f32

KEY = jax.random.key(0)
GRID = f32(np.random.default_rng(0).normal(size=(2, 3, 4)))
MASK = np.array([[[1, 1, 0, 1]], [[0, 1, 1, 1]]], bool)
# Each has the batch shape (2, 3).
BATCHES = {
    "tempered": lambda: ji.Categorical(logits=GRID, temperature=[1, 2, 3]),
    "layer": lambda: ji.LinearCategorical(GRID, GRID[0].T @ GRID[1], where=MASK, softcap=2),
    "shared matrix": lambda: ji.MultivariateNormal(GRID[..., :2], [[2, 1], [1, 2]]),
    "mixture": lambda: ji.Mixture([0.25] * 4, ji.Normal(GRID, 1)),
    "independent": lambda: ji.Independent(ji.Laplace(GRID, 1), 1),
    "transformed": lambda: ji.Transformed(ji.DiagonalNormal(GRID, 1), ji.bijectors.Affine(GRID, 2)),
    "top": lambda: ji.TopK(np.tile([0, 1, 2, 3], (2, 3, 1)), GRID - 5),
    "point": lambda: ji.Dirac(np.sign(GRID[..., :1]), event_ndim=1),
}
INDICES = [np.s_[:, :-1], -1, np.s_[..., 1], np.s_[None, [1, 0, 1]], GRID[..., 0] > 0]


def compute_log_probs(d):
    return np.asarray(d.log_prob(np.ones(d.event_shape)))


@pytest.mark.parametrize("name", BATCHES)
def test_indexing_selects_batch_elements(name):
    d = BATCHES[name]()
    for index in INDICES:
        assert d[index].batch_shape == compute_log_probs(d)[index].shape
        assert_close(compute_log_probs(d[index]), compute_log_probs(d)[index])
    assert_close(compute_log_probs(jax.jit(lambda d, i: d[:, i])(d, 2)), compute_log_probs(d)[:, 2])


def test_index_into_event_axes_or_out_of_range_is_rejected():
    d = BATCHES["tempered"]()
    for index in (2, np.s_[0, 0, 0], jnp.array([0, 5])):
        with pytest.raises(IndexError, match="batch shape"):
            d[index]
    result = jax.jit(lambda i: ji.entropy(d[0, i]))(jnp.array([-1, 3]))
    assert np.isnan(result).tolist() == [False, True]
    with pytest.raises(TypeError, match="not iterable"):
        list(d)


def test_slicing_does_not_broadcast_the_mask():
    assert BATCHES["layer"]()[:, :-1].parameters["mask"].shape == MASK.shape


def test_sample_and_log_prob_is_accurate_for_a_narrow_normal():
    _, logs = ji.Normal(3.0, 1e-9).sample_and_log_prob(KEY, 5)
    assert_close(logs, ji.Normal(0.0, 1.0).sample_and_log_prob(KEY, 5)[1] - np.log(1e-9))


@pytest.mark.parametrize("name", BATCHES)
def test_flax_stores_and_restores(name):
    d = BATCHES[name]()
    stored = serialization.to_bytes({"d": d})
    restored = serialization.from_bytes({"d": jax.tree.map(jnp.zeros_like, d)}, stored)["d"]
    assert_close(compute_log_probs(restored), compute_log_probs(d), 0)
    with pytest.raises(ValueError, match="leaves"):
        serialization.from_bytes({"d": ji.Poisson(1)}, stored)


@pytest.mark.parametrize("first", ["", "import flax"])
@pytest.mark.slow
def test_flax_may_be_imported_first_or_last(first):
    code = (
        f"{first}\nimport sys, jaxinfo as ji; d = ji.Normal(0, 2)\n"
        "assert not [x for x in sys.meta_path if 'jaxinfo' in str(x)]\n"
        f"assert ('flax' in sys.modules) == {bool(first)}\n"
        "from flax.serialization import to_state_dict\n"
        "assert to_state_dict(d) == {'loc': 0, 'scale': 2}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
