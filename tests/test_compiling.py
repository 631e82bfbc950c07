"""A new row count compiles nothing, padding changes no result, and the cache is bounded."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfo as ji
from jaxinfo import estimate
from jaxinfo._core.tracing import jit
from jaxinfo._core.tracing.padding import get_padded_size
from tests.helpers import assert_close, compilations, f32

KEY = jax.random.key(0)
TABLE = np.random.default_rng(0).gamma(3, size=(256, 4)) + 9 * (np.arange(256) % 2)[:, None]


def linear_model(params, x):
    return ji.Normal(params[0] * jnp.ones(len(x)) + x @ params[1:], 1.0)


def get_standard_errors(result, data):
    return ji.standard_errors(result, data)


def make_slow_case(call, name):
    return pytest.param(call, id=name, marks=pytest.mark.slow)


CALLS = {
    "fit": lambda t: get_standard_errors(ji.fit(ji.Gamma, t[:, 0]), t[:, 0]),
    "weights": lambda t: ji.fit(ji.Poisson, t[:, 0].astype(int), weights=t[:, 1]),
    "device array": lambda t: ji.fit(ji.Normal, jax.device_put(f32(t[:, :1]))),
    "information": lambda t: estimate.mutual_information(t[:, 0], t[:, 1]),
    "conditional": lambda t: estimate.conditional_mutual_information(*t.T[:3]),
    "matrix": lambda t: estimate.mutual_information_matrix(np.c_[t, t > 9]),
    "selection": lambda t: estimate.select_features(t, t[:, 0] > 9, 2),
    "shuffles": lambda t: estimate.permutation_test(*t.T[:2], key=KEY, permutations=3),
    "entropies": lambda t: (estimate.differential_entropy(t), estimate.discrete_entropy(t > 9)),
    "divergence": lambda t: estimate.kl_divergence(t[:, 0], t[:, 1]),
    "series": lambda t: (estimate.sample_entropy(t[:, 0]), estimate.permutation_entropy(t[:, 0])),
    "soft": lambda t: estimate.soft_mutual_information(t[:, 0], t[:, 1]),
}
SLOW_CALLS = [
    make_slow_case(lambda t: ji.select_mixture(ji.DiagonalNormal, t, [1, 2]), "mixtures"),
    make_slow_case(lambda t: estimate.mutual_information(t[:, :1], t[:, 1:3]), "vectors"),
    make_slow_case(
        lambda t: ji.bootstrap(ji.fit(ji.Poisson, t[:, 0] // 1), t[:, 0] // 1, key=KEY), "bootstrap"
    ),
]


@pytest.mark.parametrize("call", [*(pytest.param(f, id=k) for k, f in CALLS.items()), *SLOW_CALLS])
def test_new_row_count_compiles_nothing(call):
    call(TABLE[:250])
    with compilations() as programs:
        call(TABLE[:217])
        call(TABLE[:256])
    assert not programs


def test_padded_size_has_few_buckets_and_low_overhead():
    assert len({get_padded_size(row_count) for row_count in range(100, 5001)}) <= 10
    assert all(
        row_count <= get_padded_size(row_count) < 1.07 * row_count
        for row_count in range(70_000, 10**7, 9973)
    )
    assert get_padded_size(10, width=224 * 224) == 10


def test_fit_runs_on_the_device_of_its_data():
    device = jax.devices("cpu")[-1]
    assert ji.fit(ji.Normal, jax.device_put(f32(TABLE[:9, 0]), device)).loss.devices() == {device}


X, Y = f32(TABLE[:21, 0]), f32(TABLE[:21, 1])


def test_fit_model_reuses_its_program_for_the_same_row_count():
    def fit_line(table):
        data = table[:, 1:], table[:, 0]
        return get_standard_errors(ji.fit_model(linear_model, np.zeros(4), *data), data)

    fit_line(TABLE[:21])
    with compilations() as programs:
        fit_line(TABLE[21:42])
    assert not programs


@pytest.mark.parametrize(
    "feature",
    [
        lambda x: x * jax.jit(lambda x: 1 / len(x))(x),
        lambda x: x ** (len(x) // 10),
        lambda x: x * Y - x.mean(),
    ],
    ids=["literal in jit", "primitive parameter", "closure and mean"],
)
def test_model_fn_receives_the_original_row_count(feature):
    shapes = set()

    def model(slope, x):
        shapes.add(x.shape)
        return ji.Normal(slope * feature(x), 1.0)

    column = np.float64(feature(jnp.asarray(X)))
    result = ji.fit_model(model, 0.0, X, Y)
    assert shapes == {X.shape}
    assert_close(result.params, column @ Y / (column @ column), 1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_old_executables_are_evicted(monkeypatch):
    def count_memory_maps(sizes):
        for size in sizes:
            assert_close(ji.Exponential(1.0).log_prob(np.ones(size)), np.full(size, -1))
        return len(Path("/proc/self/maps").read_text().splitlines())

    monkeypatch.setattr(jit, "MAX_CACHED_EQUATIONS", 800)
    baseline = count_memory_maps(range(1, 11))
    assert count_memory_maps(range(11, 51)) < baseline + 40  # a cached executable takes at least 3
