"""Sampling from parameters that are sharded over an explicit mesh."""

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinfo as ji
from tests.families import BY_NAME, FAMILIES
from tests.helpers import assert_close

KEY = jax.random.key(0)


def shard_batch(d):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    return mesh, jax.device_put(d, NamedSharding(mesh, P("x")))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=list(BY_NAME))
def test_samples_have_the_sharding_of_the_batch(family):
    mesh, d = shard_batch(family.make(family.p).broadcast_to((8,), keep_shared=False))
    with jax.set_mesh(mesh):
        traced = jax.jit(lambda d: d.sample_and_log_prob(KEY, 3)).trace(d)
        traced.lower()
    assert [tuple(x.sharding.spec)[:2] for x in traced.jaxpr.out_avals] == [(None, "x")] * 2


@pytest.mark.slow
def test_sharded_samples_and_gradients_equal_unsharded_ones():
    function = jax.value_and_grad(lambda alpha: ji.Beta(alpha, 2.0).sample(KEY, 3).sum())
    alpha = jax.numpy.arange(1.0, 9.0)
    mesh, sharded = shard_batch(alpha)
    assert_close(ji.Beta(sharded, 2.0).sample(KEY), ji.Beta(alpha, 2.0).sample(KEY))
    with jax.set_mesh(mesh):
        actual = jax.jit(function)(sharded)
    jax.tree.map(assert_close, actual, jax.jit(function)(alpha))
