"""Tasks with known MI, and the corruptions that occur in real tables.

A task maps a generator and a row count to x, y and their MI in nats, as in `tasks.py`.
"""

from functools import cache, partial

import numpy as np
from scipy import integrate, special, stats

from benchmarks import tasks

POSITIVE_FRACTIONS = 0.5, 0.05, 0.01, 0.001
ROW_COUNTS = 200, 1000, 5000, 50_000, 200_000


@cache
def _compute_label_information(fraction, shift, scale):
    """Return the MI of a label and a unit normal that the positive class shifts and scales."""
    distributions = stats.norm(), stats.norm(shift, scale)
    x = np.linspace(-30, 30, 60_001)
    mixed = special.entr(
        (1 - fraction) * distributions[0].pdf(x) + fraction * distributions[1].pdf(x)
    )
    return integrate.simpson(mixed, x=x) - np.dot(
        [1 - fraction, fraction], [v.entropy() for v in distributions]
    )


def make_label_task(fraction, shift=0.0, scale=1.0):
    def sample(rng, row_count):
        y = rng.permutation(row_count) < max(1, round(fraction * row_count))
        x = np.where(y, scale, 1) * rng.normal(size=row_count) + shift * y
        return x[:, None], y, _compute_label_information(y.mean(), shift, scale)

    return sample


def make_category_task(level_count, as_text):
    """A random half of the categories shift a normal by 2."""

    def sample(rng, row_count):
        codes = rng.integers(level_count, size=row_count)
        x = rng.normal(size=row_count) + 2 * (rng.permutation(level_count) % 2)[codes]
        labels = np.char.add("name", codes.astype(str)) if as_text else codes
        return x[:, None], labels, _compute_label_information(0.5, 2, 1)

    return sample


def make_interaction_task(column_count):
    """The label is the sign of the product of two columns. The others are noise."""

    def sample(rng, row_count):
        x = rng.normal(size=(row_count, column_count))
        return x, x[:, 0] * x[:, 1] > 0, np.log(2)

    return sample


def _map_measurements(transform):
    def corrupt(rng, x, y):
        return transform(x), transform(y) if y.dtype.kind == "f" else y

    return corrupt


def _select_rows(choose_indices):
    def corrupt(rng, x, y):
        indices = choose_indices(rng, len(x))
        return x[indices], y[indices]

    return corrupt


def _compose(first, second):
    return lambda rng, x, y: second(rng, *first(rng, x, y))


def _add_noise_columns(rng, x, y):
    return np.c_[x, rng.normal(size=(len(x), 6)), rng.integers(3, size=(len(x), 2))], y


_repeat_rows = _select_rows(lambda rng, row_count: np.arange(row_count) // 2)
_resample_rows = _select_rows(lambda rng, row_count: rng.integers(row_count, size=row_count))
_round_values = _map_measurements(partial(np.round, decimals=1))
_quantize_values = _map_measurements(lambda x: np.round(50 * x).astype(int))

# The true values ignore the loss from rounding and the spike, which is a fifth for "noisy line".
CORRUPTIONS = {
    "clean": lambda rng, x, y: (x, y),
    "each row twice": _repeat_rows,
    "a few repeats": _select_rows(
        lambda rng, row_count: np.arange(row_count) % (row_count - row_count // 20)
    ),
    "resampled": _resample_rows,
    "rounded": _round_values,
    "rounded, resampled": _compose(_round_values, _resample_rows),
    "whole numbers": _quantize_values,
    "whole numbers, twice": _compose(_quantize_values, _repeat_rows),
    "spike at 0": _map_measurements(lambda x: np.where(np.abs(x) < 0.25, 0, x)),
    "heavy tails": _map_measurements(lambda x: np.sinh(3 * x)),
    "useless columns": _add_noise_columns,
}
DEPENDENT = {
    "correlated": tasks.make_dense_task(1, 0.75),
    "noisy line": tasks.make_additive_task(0.75),
    **{
        f"shifted, {fraction:.1%}": make_label_task(fraction, shift=2)
        for fraction in POSITIVE_FRACTIONS
    },
    "widened": make_label_task(0.5, scale=3),
    "50 names": make_category_task(50, True),
    "50 codes": make_category_task(50, False),
}
INDEPENDENT = {
    "amounts": tasks.make_dense_task(1, 0.0),
    **{f"label, {fraction:.1%}": make_label_task(fraction) for fraction in POSITIVE_FRACTIONS},
    "300 names": lambda rng, row_count: (
        *_shuffle_pairs(rng, *make_category_task(300, True)(rng, row_count)[:2]),
        0,
    ),
    "300 codes": lambda rng, row_count: (
        *_shuffle_pairs(rng, *make_category_task(300, False)(rng, row_count)[:2]),
        0,
    ),
}


TRENDS = {
    "linear": lambda z: z.sum(1),
    "curved": lambda z: np.sin(2 * z[:, 0]) + z[:, 1] * z[:, 2],
    "saturating": lambda z: 3 * np.tanh(z.sum(1) / 2),
}


def make_confounded_task(trend, correlation):
    """Return a task that yields x, y, their six confounding columns z, and I(x; y | z)."""

    def sample(rng, row_count):
        z = rng.normal(size=(row_count, 6))
        x, y, expected = tasks.make_dense_task(1, correlation)(rng, row_count)
        return TRENDS[trend](z) + x[:, 0] / 2, TRENDS[trend](z) + y[:, 0] / 2, z, expected

    return sample


def _make_normal_task(transform, expected, column_count=1):
    return lambda rng, row_count: (
        *transform(*rng.normal(size=(2, row_count, column_count))),
        expected,
    )


# Each task returns two samples and the KL divergence of their distributions.
DIVERGENCES = {
    "one rounded": _make_normal_task(lambda x, y: (50 * x, np.round(50 * y)), 0),
    "one repeated": _make_normal_task(lambda x, y: (x.repeat(2, 0), y), 0),
    "5 deviations apart": _make_normal_task(lambda x, y: (x, y + 5), 12.5),
    "3 times as wide": _make_normal_task(lambda x, y: (3 * x, y), 4 - np.log(3)),
    "the same, lognormal": _make_normal_task(
        lambda x, y: (np.exp(3 * x), np.exp(y)), 4 - np.log(3)
    ),
    "10 shifted columns": _make_normal_task(lambda x, y: (x, y + 0.5), 1.25, 10),
    "the same, heavy-tailed": _make_normal_task(
        lambda x, y: (np.sinh(x), np.sinh(y + 0.5)), 1.25, 10
    ),
}


def _shuffle_pairs(rng, x, y):
    return x, rng.permutation(y)


def sample_corrupted(task, corruption, row_count, seed):
    rng = np.random.default_rng(seed)
    x, y, expected = task(rng, row_count)
    return *CORRUPTIONS[corruption](rng, x, y), expected


def get_independence_tolerance(y):
    """Return the largest acceptable estimate between `y` and an independent variable."""
    if y.dtype != bool:
        return 0.02
    return min(0.02, 0.05 * stats.bernoulli(y.mean()).entropy())
