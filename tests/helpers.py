"""References in high precision, and comparisons against them."""

import contextlib
import gc

import jax
import mpmath as mp
import numpy as np
import pytest

mp.mp.dps = 60


class OptionalModule:
    """A module that is imported on first use, and skips the running test if it is not installed."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest and doctest probe these during collection
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


def f32(x):
    return np.asarray(x, np.float32)


def exact(x):
    """An array as nested lists of mpmath numbers, with no rounding."""
    x = np.asarray(x).astype(np.float64)
    return mp.mpf(float(x)) if x.ndim == 0 else [exact(row) for row in x]


def floats(x):
    return np.array(x.tolist() if isinstance(x, mp.matrix) else x, dtype=np.float64)


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    actual, expected = np.asarray(actual).astype(np.float64), floats(expected)
    assert not np.isnan(expected).any(), "the reference is NaN"
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def assert_close_in_norm(actual, expected, rtol=1e-5):
    """For gradients, whose entries cross zero: relative to the largest finite entry."""
    expected = floats(expected)
    norm = np.abs(expected).max(where=np.isfinite(expected), initial=0)
    assert_close(actual, expected, rtol=0, atol=rtol * norm + 1e-37)


def assert_all_finite(tree):
    assert all(np.isfinite(np.asarray(x).astype(float)).all() for x in jax.tree.leaves(tree))


@contextlib.contextmanager
def check_leaks():
    """`jax.checking_leaks`, which scans the heap after each trace, limited to the new objects."""
    gc.freeze()
    try:
        with jax.checking_leaks():
            yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def compilations():
    """Yields a list that gains the name of each program that is made."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def softmax(values, temperature=1, are_probs=False):
    values = exact(values)
    max_value = max(values)
    weights = (
        values if are_probs else [mp.exp((v - max_value) / exact(temperature)) for v in values]
    )
    total = mp.fsum(weights)
    return [x / total for x in weights]


def categorical_kl(p, q):
    """The KL, and its gradients in the two sets of logits."""
    logs = [mp.log(a / b) if a else 0 for a, b in zip(p, q, strict=True)]
    kl = mp.fsum(a * log for a, log in zip(p, logs, strict=True))
    p_grad = [a * (log - kl) for a, log in zip(p, logs, strict=True)]
    return kl, p_grad, [b - a for a, b in zip(p, q, strict=True)]


def categorical_cross_entropy(p, q):
    """The cross-entropy, and its gradient in p's logits."""
    logs = [-mp.log(b) if a else 0 for a, b in zip(p, q, strict=True)]
    value = mp.fsum(a * log for a, log in zip(p, logs, strict=True))
    return value, [a * (log - value) for a, log in zip(p, logs, strict=True)]


def map_over_shards(function):
    """Apply `function` to each of four shards of rows, and stack its results."""
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(
        lambda z: jax.tree.map(lambda x: x[None], function(z)),
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )
