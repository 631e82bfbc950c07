"""`minimize`, on problems that do not involve distributions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxinfo._solver.curvature import expand_to_second_order
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.minibatches import BatchedProblem, Minibatches
from jaxinfo._solver.problem import CoordinateSystem, Options, Problem, Status
from tests.helpers import assert_close, f32


class LeastSquares(BatchedProblem):
    design: jax.Array
    targets: jax.Array

    def start(self, index):
        return jnp.zeros(self.design.shape[1])

    def loss(self, params):
        return jnp.square(self.design @ params - self.targets).mean() / 2

    @property
    def active_row_mask(self):
        return jnp.ones(len(self.targets), bool)

    def select_rows(self, rows):
        return replace(self, design=self.design[rows], targets=self.targets[rows])


def make_least_squares(columns):
    design = f32(np.random.default_rng(0).normal(size=(250, columns)))
    return LeastSquares(design, design @ np.ones(columns, np.float32))


@pytest.mark.parametrize("columns", [3, 70], ids=["BFGS", "L-BFGS"])
def test_descent_solves_least_squares(columns):
    with jax.default_matmul_precision("highest"):
        result = minimize(make_least_squares(columns), Options(200))
    assert result.status == Status.CONVERGED
    assert_close(result.params, np.ones(columns), 1e-3)


def test_minibatches_take_many_updates_in_a_step():
    options = Options(8, optax.sgd(0.1))
    batched = Minibatches.of(make_least_squares(3), options.optimizer, jax.random.key(0), 16)
    assert minimize(make_least_squares(3), options).loss > 0.1
    assert_close(minimize(make_least_squares(3), options, batched).params, np.ones(3), 1e-3)


def test_vmap_computes_coordinates_once_per_batch_element():
    calls = []

    class CountedCoordinates(CoordinateSystem):
        target: jax.Array

        def compute(self, params):
            jax.debug.callback(calls.append, self.target)
            return params

    class Counted(LeastSquares):
        @property
        def coordinate_system(self):
            return CountedCoordinates(self.targets[0])

    def solve(targets):
        return minimize(Counted(make_least_squares(3).design, targets), Options(200))

    result = jax.jit(jax.vmap(solve))(make_least_squares(3).targets * f32([[0], [1]]))
    jax.effects_barrier()
    assert result.steps[0] < result.steps[1] and len(calls) == 2


def test_restart_with_the_lowest_loss_is_selected():
    class TwoWells(Problem):
        def start(self, index):
            return jnp.array([2.0, -2.0, 1.5])[index]

        def loss(self, params):
            return (params**2 - 1) ** 2 + params / 4

    assert_close(
        minimize(TwoWells(), Options(50, restarts=3)).params, min(np.roots([4, 0, -4, 0.25])), 1e-4
    )


def test_second_order_expansion_matches_closed_form():
    def function(x):
        return jnp.stack([jnp.exp(x[0] + 2 * x[1]), x[0] * x[2] + x[1] ** 3])

    evaluate = jax.jit(lambda step: expand_to_second_order(function, jnp.zeros(3))(step))
    exponent = 0.5 + 2 * 0.25
    expected = [1 + exponent + exponent**2 / 2, 0.5 * 3]
    np.testing.assert_allclose(evaluate(np.array([0.5, 0.25, 3])), expected, 1e-6)
