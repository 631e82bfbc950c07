"""Eager, `jit` and `vmap` run one implementation, so they must agree to the last digit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_array_equal

from jaxinfo import estimate
from tests.helpers import compilations

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(150, 3)) + RNG.normal(size=(150, 1)))
NAMES = np.where(TABLE[:, 0] > 0, "high", "low")
# Clean rows, rounded rows, and rows that a resample has duplicated.
TABLES = np.stack([TABLE, TABLE.round(1), TABLE[RNG.integers(75, size=150)]])
CALLS = {
    "pair": lambda t: estimate.mutual_information(t[:, 0], t[:, 1]),
    "text": lambda t: estimate.mutual_information(t[:, 1], NAMES),
    "conditional": lambda t: estimate.conditional_mutual_information(*t.T),
    "concrete given": lambda t: estimate.conditional_mutual_information(*t.T[:2], TABLE[:, 2]),
    "transfer": lambda t: estimate.transfer_entropy(t[:-1, 0], t[1:, 1], order=2),
    "total": partial(estimate.total_correlation, method="gaussian"),
    "scores": lambda t: estimate.mutual_information_scores(t[:, 1:], t[:, 0]),
    "matrix": estimate.mutual_information_matrix,
    "selection": lambda t: estimate.select_features(t[:, 1:], t[:, 0], 2),
    "interval": lambda t: estimate.mutual_information_interval(*t.T[:2], key=KEY),
    "test": lambda t: estimate.permutation_test(*t.T[:2], key=KEY, permutations=5),
    "labels": lambda t: estimate.discrete_entropy(t, corrected=True),
    "divergence": lambda t: estimate.kl_divergence(t[:, 0], 2 * TABLE[:, 1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_traced_estimates_equal_eager_ones_and_confine_nan(name):
    call = CALLS[name]
    expected = jax.tree.map(lambda *x: np.stack(x), *map(call, TABLES))
    batch = jax.jit(jax.vmap(call))(np.concatenate([TABLES, np.nan * TABLES[:1]]))
    jax.tree.map(lambda x, y: assert_array_equal(x[:-1], y, strict=True), batch, expected)
    for leaf in jax.tree.leaves(batch):
        assert (np.isnan(leaf[-1]) | (leaf[-1] == -1)).all()


def test_nested_vmap_broadcasts_and_compiles_once():
    columns = jnp.asarray(TABLE.T)
    all_pairs = jax.vmap(jax.vmap(estimate.mutual_information, (None, 0)), (0, None))
    expected = [[estimate.mutual_information(x, y) for y in TABLE.T] for x in TABLE.T]
    assert_array_equal(all_pairs(columns, columns), expected)
    with compilations() as programs:
        all_pairs(columns, columns)
    assert not programs


def test_missing_rows_are_dropped_under_jit():
    x, y = np.where(TABLE[:, 2] > 1, np.nan, TABLE[:, 0]), TABLE[:, 1]
    traced = jax.jit(partial(estimate.mutual_information, missing="drop"))(x, y)
    assert traced == estimate.mutual_information(x[~np.isnan(x)], y[~np.isnan(x)])


def test_float64_digits_reach_the_estimator(float64):
    x, y = 1 + 1e-12 * np.float64(TABLE.T[:2])
    traced = jax.jit(estimate.mutual_information)(x, y)
    assert_array_equal(traced, estimate.mutual_information(x, y), strict=True)


def test_gradient_is_zero_and_shape_errors_are_raised_while_tracing():
    assert not jax.grad(estimate.differential_entropy)(TABLE).any()
    with pytest.raises(ValueError, match="one column each"):
        jax.eval_shape(partial(estimate.mutual_information, method="binned"), TABLE, TABLE)


@pytest.mark.slow
def test_concurrent_callbacks_may_run_compiled_kernels():
    table = np.float32(RNG.normal(size=(400, 4)) + RNG.normal(size=(400, 1)))

    def estimate_all(table):
        shifted = (jnp.roll(table, shift, 1) for shift in range(4))
        return [estimate.mutual_information(t[:, :2], t[:, 2:]) for t in shifted]

    assert_array_equal(jax.jit(estimate_all)(table), estimate_all(table))


def test_sharded_rows_are_gathered():
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        x, y = (jax.device_put(column, PartitionSpec("rows")) for column in TABLE.T[:2])
        traced = jax.jit(estimate.mutual_information)(x, y)
    assert float(traced) == float(estimate.mutual_information(*TABLE.T[:2]))
