"""Laplace regression: its optimum and its derivatives, against the dual linear program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxinfo as ji
from tests.helpers import assert_close, assert_close_in_norm, f32

pytestmark = pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")

ROW_COUNT, COLUMN_COUNT = 81, 3


def predict(params, x):
    return ji.Laplace(x @ params[:-1], jnp.exp(params[-1]))


def fit_median(x, y):
    return ji.fit_model(predict, np.zeros(COLUMN_COUNT + 1), x, y)


def make_data(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(ROW_COUNT), rng.normal(3, 1, (ROW_COUNT, COLUMN_COUNT - 1))]
    y = (x.sum(1) + rng.standard_t(2, ROW_COUNT)) * 10 ** rng.uniform(-4, 8)
    return np.float64(f32(x * 10 ** rng.uniform(-3, 3, COLUMN_COUNT))), np.float64(f32(y))


def solve_dual(x, y):
    """Return the rows that the optimum interpolates, and the subgradient of each |residual|."""
    constraints = (x / x.max(0)).T
    duals = optimize.linprog(-y / y.std(), A_eq=constraints, b_eq=0 * x[0], bounds=(-1, 1)).x
    return np.argsort(np.abs(duals))[:COLUMN_COUNT], duals


def test_optimum_interpolates_the_rows_of_the_linear_program():
    for x, y in map(make_data, range(20)):
        result, (active, _) = fit_median(x, y), solve_dual(x, y)
        assert result.converged
        assert_close_in_norm(
            x @ result.params[:-1], x @ np.linalg.solve(x[active], y[active]), 1e-4
        )


@pytest.mark.slow
def test_exact_targets_have_no_maximum():
    for seed in range(10):
        x = np.random.default_rng(seed).integers(1, 9, (ROW_COUNT, COLUMN_COUNT))
        assert fit_median(f32(x), f32(x @ [1, -2, seed])).status == ji.Status.UNBOUNDED


@pytest.mark.slow
def test_jacobian_in_the_targets_is_that_of_the_interpolated_rows():
    xs, ys = map(np.stack, zip(*map(make_data, range(8)), strict=True))
    xs[-1], ys[-1] = np.eye(COLUMN_COUNT)[np.arange(ROW_COUNT) // 30], np.arange(ROW_COUNT)
    jacobians = jax.jit(jax.vmap(jax.jacrev(lambda x, y: fit_median(x, y).params, 1)))(xs, ys)
    assert np.isnan(jacobians[-1]).all()  # the median of 30 rows is not unique
    for x, y, jacobian in zip(xs[:-1], ys, jacobians, strict=False):
        active, duals = solve_dual(x, y)
        expected = np.zeros((COLUMN_COUNT, ROW_COUNT))
        expected[:, active] = np.linalg.inv(x[active])
        assert_close_in_norm(x @ jacobian[:-1], x @ expected, 1e-4)
        assert_close(jacobian[-1] * (duals @ y), duals, 0, 1e-3)
