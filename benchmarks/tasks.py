"""Pairs of variables with known mutual information.

These are the families of "Beyond Normal" (Czyż, Grabowski, Vogt, Beerenwinkel and Marx 2023).
A task maps a generator and a row count to x, y and their MI in nats.
"""

from functools import partial

import numpy as np
from scipy import special


def sample_gaussian(cov, rng, row_count):
    dim = len(cov) // 2
    x, y = np.split(
        rng.standard_normal((row_count, 2 * dim)) @ np.linalg.cholesky(cov).T, 2, axis=1
    )
    logdets = [np.linalg.slogdet(c)[1] for c in (cov[:dim, :dim], cov[dim:, dim:], cov)]
    return x, y, (logdets[0] + logdets[1] - logdets[2]) / 2


def make_dense_task(dim, correlation=0.5):
    return partial(sample_gaussian, correlation + (1 - correlation) * np.eye(2 * dim))


def make_sparse_task(dim):
    """Two pairs of coordinates are correlated, and the rest are noise."""
    cov = np.eye(2 * dim)
    cov[[0, 1, dim, dim + 1], [dim, dim + 1, 0, 1]] = 0.8
    return partial(sample_gaussian, cov)


def make_student_task(dim, df):
    """Uncorrelated, but sharing a random scale."""

    def compute_entropy_term(size):
        half = (df + size) / 2
        return special.gammaln(half) - half * special.digamma(half)

    def sample(rng, row_count):
        points = rng.standard_normal((row_count, 2 * dim)) / np.sqrt(
            rng.chisquare(df, (row_count, 1)) / df
        )
        return (
            points[:, :dim],
            points[:, dim:],
            compute_entropy_term(0) + compute_entropy_term(2 * dim) - 2 * compute_entropy_term(dim),
        )

    return sample


def make_additive_task(noise):
    def sample(rng, row_count):
        x = rng.uniform(size=(row_count, 1))
        expected = noise - np.log(2 * noise) if noise <= 0.5 else 1 / (4 * noise)
        return x, x + rng.uniform(-noise, noise, x.shape), expected

    return sample


def transform_task(task, x_map, y_map=None):
    """Apply an invertible map to each variable, which preserves the MI."""

    def sample(rng, row_count):
        x, y, expected = task(rng, row_count)
        return x_map(x), (y_map or x_map)(y), expected

    return sample


def apply_half_cube(x):
    return x * np.sqrt(np.abs(x))


def add_sinusoids(x):
    return x + 0.4 * np.sin(x) + 0.2 * np.sin(1.7 * x + 1) + 0.03 * np.sin(3.3 * x - 2.5)


def split_modes(x):
    return x + 2.5 * np.tanh(4 * (x + 0.5))


def embed_swiss_roll(x):
    angle = 1.5 * np.pi * (1 + 2 * special.ndtr(x))
    return np.hstack([angle * np.cos(angle), angle * np.sin(angle)]) / 21


def rotate_by_radius(axis, x):
    """Rotate coordinates `axis` and `axis + 1` by an angle that grows with the norm of `x`."""
    rotated = (x[:, axis] + 1j * x[:, axis + 1]) * np.exp(1j * np.square(x).mean(1))
    return np.column_stack([x[:, :axis], rotated.real, rotated.imag, x[:, axis + 2 :]])


def make_spiral_task(dim):
    return transform_task(
        make_sparse_task(dim), partial(rotate_by_radius, 0), partial(rotate_by_radius, 1)
    )


_BIVARIATE_TASK = make_dense_task(1, 0.75)
_STUDENT_SHAPES = [(1, 1), (2, 1), (2, 2), (3, 2), (3, 3), (5, 2), (5, 3)]

FAMILIES = {
    "Gaussian, dense": [_BIVARIATE_TASK, *map(make_dense_task, (2, 3, 5, 25, 50))],
    "Gaussian, sparse": [*map(make_sparse_task, (2, 3, 5, 25))],
    "Student": [make_student_task(*shape) for shape in _STUDENT_SHAPES],
    "additive noise": [make_additive_task(0.1), make_additive_task(0.75)],
    "monotone maps": [
        *(
            transform_task(_BIVARIATE_TASK, f)
            for f in (special.ndtr, apply_half_cube, add_sinusoids, split_modes)
        ),
        *(
            transform_task(make_sparse_task(dim), f)
            for f in (special.ndtr, apply_half_cube)
            for dim in (3, 5, 25)
        ),
        *(
            transform_task(make_student_task(*shape), np.arcsinh)
            for shape in [(1, 1), (2, 1), (3, 2), (5, 2)]
        ),
    ],
    "spirals and the Swiss roll": [
        *map(make_spiral_task, (3, 5, 25)),
        *(transform_task(make_spiral_task(dim), special.ndtr) for dim in (3, 5, 25)),
        transform_task(_BIVARIATE_TASK, embed_swiss_roll, special.ndtr),
    ],
}
