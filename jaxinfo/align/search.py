"""Coarse-to-fine optimization of a transform, over decreasing blur widths."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import is_traced
from jaxinfo._core.checks import warn_unconverged
from jaxinfo._solver.loop import minimize
from jaxinfo._solver.problem import (
    CoordinateSystem,
    Index,
    Optimizer,
    Problem,
    Tolerances,
    read_options,
)

MAX_BINS = 512
FINEST_BLUR = 0.4
_STEPS_PER_LEVEL = 100
_FINAL_GAP = 1e-6  # a smaller one adds steps, and does not reduce the error in pixels
_MAX_OPTIMALITY_GAP = 1e-3


class ScaledCoordinates(CoordinateSystem):
    unit: Array

    def move(self, coordinates: Array, step: Array) -> Array:
        return coordinates + self.unit * step


class Level(Problem):
    """The loss at one blur width. Steps are in units of that width, so the curvature is near 1."""

    initial_params: Array
    blur: Array

    def start(self, index: Index) -> Array:
        return self.initial_params

    def get_tolerances(self, dtype: np.dtype) -> Tolerances:
        # Linear interpolation has kinks, so the gradient never reaches 0.
        return Tolerances(_FINAL_GAP, _MAX_OPTIMALITY_GAP, max_settled_steps=3, max_stalled_steps=8)

    @property
    def coordinate_system(self) -> CoordinateSystem:
        return ScaledCoordinates(self.blur)

    def attach_derivatives(self, optimum: Array) -> Array:
        return optimum


def minimize_coarse_to_fine(
    build_level: Callable[[Array, Array], Level],
    start: Any,
    coarsest: float,
    optimizer: Optimizer | None,
    inputs: PyTree,
) -> tuple[Array, Array, Array]:
    """Halve the blur from `coarsest`. Return the parameters, their loss, and a convergence flag."""
    options = read_options(
        _STEPS_PER_LEVEL if optimizer is None else 10 * _STEPS_PER_LEVEL, optimizer
    )
    level_count = 1 + max(0, round(math.log2(coarsest / FINEST_BLUR)))
    blurs: Any = (FINEST_BLUR * 2.0 ** np.arange(level_count))[::-1].astype(start.dtype)

    def refine(params: Array, blur: Array) -> tuple[Array, tuple[Array, Array]]:
        solution = minimize(build_level(params, blur), options)
        return solution.params, (solution.loss, solution.gap)

    if is_traced(inputs):
        scan: Any = lax.scan
        params, (losses, optimality_gaps) = scan(refine, start, blurs)
        return params, losses[-1], optimality_gaps[-1] < _MAX_OPTIMALITY_GAP
    with jax.core.eval_context():
        for blur in blurs:
            start, (loss, optimality_gap) = refine(start, blur)
        if not optimality_gap < _MAX_OPTIMALITY_GAP:
            warn_unconverged(
                "The alignment did not converge at the finest level. Check that the images "
                "overlap, or omit `optimizer`."
            )
        return start, loss, optimality_gap < _MAX_OPTIMALITY_GAP
