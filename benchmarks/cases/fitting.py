"""Complete fits, as eager calls on NumPy data. The output is the final loss."""

from functools import partial

import jax
import numpy as np

import jaxinfo as ji
from benchmarks.case import (
    FLOOR,
    JAXINFO,
    Case,
    PreparedCall,
    prepare_eager,
    prepare_jitted,
    prepare_matmul_floor,
)


def make_clusters(row_count, dim=16, component_count=16, separation=1):
    """Return clusters of unit width, and initial means that are off by that width."""
    rng = np.random.default_rng(0)
    means = separation * rng.normal(size=(component_count, dim))
    shapes = np.eye(dim) + rng.normal(size=(component_count, dim, dim)) / np.sqrt(8 * dim)
    parts = [
        m + rng.normal(size=(row_count // component_count, dim)) @ s
        for m, s in zip(means, shapes, strict=True)
    ]
    start = means + rng.normal(size=means.shape)
    return rng.permutation(np.concatenate(parts)).astype(np.float32), start.astype(np.float32)


def prepare_mixture(data, means):
    component_count, dim = means.shape
    start = ji.Mixture(
        np.full(component_count, 1 / component_count), ji.MultivariateNormal(means, np.eye(dim))
    )
    return prepare_eager(lambda: ji.fit(start, data).loss)


def prepare_mixture_sklearn(data, means):
    from sklearn.mixture import GaussianMixture

    component_count, dim = means.shape
    # With its default tolerance and variance floor, it stops before the optimum.
    model = GaussianMixture(
        component_count,
        tol=1e-4,
        reg_covar=0,
        weights_init=np.full(component_count, 1 / component_count),
        means_init=means,
        precisions_init=np.tile(np.eye(dim), (component_count, 1, 1)),
        init_params="random_from_data",
    )
    return prepare_eager(lambda: -model.fit(data).lower_bound_)


def prepare_mixture_floor(data, means):
    """The two products of an EM step, ten times."""
    return prepare_matmul_floor(10 * 2 * data.size * means.size)


def prepare_default_mixture(data):
    return prepare_eager(
        lambda: ji.fit(ji.Mixture.of(ji.MultivariateNormal, 16), data, restarts=1).loss
    )


def prepare_default_mixture_sklearn(data):
    from sklearn.mixture import GaussianMixture

    return prepare_eager(
        lambda: -GaussianMixture(16, tol=1e-4, random_state=0).fit(data).lower_bound_
    )


def define_default_mixture_case(separation):
    return Case(
        "Mixture fit from its own start, 131,072 × 16, 16 full components "
        f"{separation} widths apart",
        lambda: make_clusters(131_072, separation=separation)[:1],
        {JAXINFO: prepare_default_mixture, "scikit-learn": prepare_default_mixture_sklearn},
        tolerance=1e-6,
        is_loss=True,
        rounds=3,
    )


def make_student_datasets(dataset_count, row_count):
    rng = np.random.default_rng(0)
    df, loc, scale = rng.uniform([2, -5, 0.5], [10, 5, 3], (dataset_count, 3)).T[..., None]
    return ((loc + scale * rng.standard_t(df, (dataset_count, row_count))).astype(np.float32),)


def prepare_student_fits(data):
    return prepare_jitted(jax.vmap(lambda x: ji.fit(ji.StudentT, x).loss), data)


def prepare_student_fits_scipy(data):
    from scipy import stats

    def compute_losses(datasets):
        return np.array([-stats.t.logpdf(x, *stats.t.fit(x)).mean() for x in np.float64(datasets)])

    return PreparedCall(
        lambda: compute_losses(data), prepare_eager(compute_losses, data[:1]).first_call_seconds
    )


def load_iris_data():
    from sklearn.datasets import load_iris

    return (load_iris().data,)


def prepare_iris(data):
    return prepare_eager(lambda: ji.fit(ji.Mixture.of(ji.MultivariateNormal, 3), data).loss)


def prepare_iris_sklearn(data):
    from sklearn.mixture import GaussianMixture

    return prepare_eager(
        lambda: -GaussianMixture(3, n_init=8, tol=1e-5, random_state=0).fit(data).lower_bound_
    )


def prepare_jitted_mixture(data, means):
    component_count, dim = means.shape
    start = ji.Mixture(
        np.full(component_count, 1 / component_count), ji.MultivariateNormal(means, np.eye(dim))
    )
    return prepare_jitted(lambda data: ji.fit(start, data).loss, data)


def define_scaling_cases(row_count):
    """Return cases at `row_count` rows, to measure how time and memory scale."""
    return {
        f"growth-mixture-{row_count}": Case(
            f"Mixture fit under jit, {row_count:,} × 8, 4 full components",
            partial(make_clusters, row_count, 8, 4),
            {JAXINFO: prepare_jitted_mixture},
            rounds=3,
        ),
        f"growth-student-{row_count}": Case(
            f"One Student-t fit under jit, {row_count:,} points",
            partial(make_student_datasets, 1, row_count),
            {JAXINFO: prepare_student_fits},
            rounds=3,
        ),
    }


CASES = {
    "iris-fit": Case(
        "Mixture fit, iris, 3 full components, 8 starts",
        load_iris_data,
        {JAXINFO: prepare_iris, "scikit-learn": prepare_iris_sklearn},
        tolerance=1e-4,
    ),
    "student-fits": Case(
        "1,000 Student-t fits of 500 points",
        partial(make_student_datasets, 1000, 500),
        {JAXINFO: prepare_student_fits, "SciPy": prepare_student_fits_scipy},
        tolerance=2e-6,
        is_loss=True,
        rounds=1,
    ),
    "mixture-fit": Case(
        "Mixture fit from given means, 131,072 × 16, 16 full components",
        partial(make_clusters, 131_072),
        {
            JAXINFO: prepare_mixture,
            "scikit-learn": prepare_mixture_sklearn,
            FLOOR: prepare_mixture_floor,
        },
        tolerance=1e-6,
        is_loss=True,
        rounds=3,
    ),
    "mixture-default": define_default_mixture_case(1),
    "mixture-default-apart": define_default_mixture_case(3),
}
CASES |= define_scaling_cases(100_000) | define_scaling_cases(1_000_000)
