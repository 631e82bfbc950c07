"""Tasks with known conditional mutual information.

A task maps a generator, a row count and a correlation ρ to the arguments of an estimator. Apart
from their trends, the two variables are standard normals with correlation ρ.
"""

from functools import partial

import numpy as np

from jaxinfo import estimate

STRENGTHS = 1, 10, 100, 10_000  # of the trend, in units of the noise


def compute_true_information(correlation):
    return -np.log1p(-(correlation**2)) / 2


def _sample_noise(rng, row_count, correlation):
    a, b = rng.normal(size=(2, row_count))
    return a, correlation * a + np.sqrt(1 - correlation**2) * b


def _make_normal_sampler(column_count):
    return lambda rng, row_count: rng.normal(size=(column_count, row_count))


def _make_time(rng, row_count):
    return np.arange(row_count)[None]


# Each entry is a sampler of z, of shape (columns, rows), and the trend that x and y share.
CONFOUNDERS = {
    "linear": (_make_normal_sampler(1), lambda z: z[0]),
    "sine": (_make_normal_sampler(1), lambda z: np.sin(2 * z[0])),
    "cubic": (_make_normal_sampler(1), lambda z: z[0] ** 3 / 3),
    "lognormal": (lambda rng, row_count: rng.lognormal(size=(1, row_count)), lambda z: z[0]),
    "period 250": (_make_time, lambda t: np.sin(2 * np.pi * t[0] / 250)),
    "period 7": (_make_time, lambda t: (t[0] % 7 > 4) * 2.0),
    "trend and season": (_make_time, lambda t: np.sqrt(t[0] / 500 + 1) + np.cos(t[0] / 4)),
    "2 columns, interacting": (_make_normal_sampler(2), lambda z: np.tanh(z[0]) * np.cos(z[1]) * 2),
    "6 columns, linear": (_make_normal_sampler(6), lambda z: z.sum(0)),
    "6 columns, curved": (_make_normal_sampler(6), lambda z: np.sin(2 * z[0]) + z[1] * z[2]),
    "6 columns, saturating": (_make_normal_sampler(6), lambda z: 3 * np.tanh(z.sum(0) / 2)),
}


def sample_confounded(name, strength, rng, row_count, correlation):
    """Return x, y and z."""
    sample_given, trend = CONFOUNDERS[name]
    z, (a, b) = sample_given(rng, row_count), _sample_noise(rng, row_count, correlation)
    return strength * trend(z) + a, strength * trend(z) + b, z.T


def sample_drifting(drift, rng, row_count, correlation):
    """Return a source, and a random walk whose step follows the source's previous value."""
    a, b = _sample_noise(rng, row_count, correlation)
    return a, (np.roll(b, 1) + drift).cumsum()


def iterate_map(function, start, step_count):
    orbit = [start]
    for _ in range(step_count - 1):
        orbit.append(function(orbit[-1]))
    return np.array(orbit)


MAPS = {
    "logistic": lambda x: 3.99 * x * (1 - x),
    "tent": lambda x: 1.9999 * min(x, 1 - x),
    "sine": lambda x: 0.99 * np.sin(np.pi * x),
}


def sample_delayed_bits(delay, flip_probability, rng, row_count):
    """Return fair bits, and their noisy copy `delay` steps later."""
    bits = rng.integers(2, size=row_count)
    return bits, np.roll(bits, delay) ^ (rng.random(row_count) < flip_probability)


# Each entry is an estimator and a task.
TASKS = {
    **{
        f"{name} × {strength:,}": (
            estimate.conditional_mutual_information,
            partial(sample_confounded, name, strength),
        )
        for name in CONFOUNDERS
        for strength in STRENGTHS
    },
    **{
        f"transfer entropy, drift {drift}, order {order}": (
            partial(estimate.transfer_entropy, order=order),
            partial(sample_drifting, drift),
        )
        for drift in (0, 1, 100)
        for order in (1, 3)
    },
}
