"""Settings shared by the tests and the docstring examples."""

import gc
import os

# Idle BLAS and OpenMP threads spin, which slows other test processes. This must precede NumPy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.shapes import install_hook

install_hook("jaxinfo")

import jaxinfo
from jaxinfo._kernels import backends

DISABLE_OPTIMIZATIONS = "jax_disable_most_optimizations"

matplotlib.use("agg")
# Users who set these strictly must be able to call everything.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
# Tracing and compiling take nearly all of the tests' time.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile every test as for users")


def pytest_configure(config):
    # In pyproject.toml this would import the package ahead of the hook.
    config.addinivalue_line("filterwarnings", "error::jaxinfo.ConvergenceWarning")


def needs_optimization(item):
    """Return True if `item` must compile with XLA's optimizations, which take about 50% longer."""
    if item.config.getoption("--optimized") or jax.default_backend() != "cpu":
        return True
    return bool(item.get_closest_marker("rounding")) and not item.get_closest_marker("slow")


def pytest_collection_modifyitems(items):
    # Each switch to optimized compilation clears JAX's caches, so those tests run first.
    items.sort(key=needs_optimization, reverse=True)


def pytest_collection_finish():
    gc.freeze()  # later collections need not traverse the imported modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    is_optimized = needs_optimization(item)
    if is_optimized and jax.config.read(DISABLE_OPTIMIZATIONS):
        jax.clear_caches()  # the flag is not part of their keys
    jax.config.update(DISABLE_OPTIMIZATIONS, not is_optimized)
    os.environ[DISABLE_OPTIMIZATIONS.upper()] = str(not is_optimized)  # for subprocesses


@pytest.fixture(autouse=True)
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(ji=jaxinfo, jax=jax, jnp=jnp, np=np)
    with np.printoptions(precision=4, suppress=True):
        yield
    plt.close("all")


@pytest.fixture(autouse=True)
def _seed_rng_by_test_name(request, monkeypatch):
    module = getattr(request.node, "module", None)
    if hasattr(module, "RNG"):
        monkeypatch.setattr(module, "RNG", np.random.default_rng(list(request.node.name.encode())))


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def accelerator(monkeypatch):
    """Runs an accelerator's branches and block sizes on whatever device there is."""
    jax.clear_caches()
    monkeypatch.setattr(backends, "CPU", backends.ACCELERATOR)
    yield
    jax.clear_caches()
