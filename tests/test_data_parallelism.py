"""A blockwise loss on a sharded batch reduces each shared gradient once, after its loop."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import jaxinfo as ji
from jaxinfo._kernels import backends
from tests.helpers import assert_close_in_norm, f32

# Each of four devices has three blocks, the last of which overlaps the second.
RNG, ROW_COUNT, FEATURE_COUNT, CLASS_COUNT = np.random.default_rng(0), 4 * 601, 8, 1024
HIDDEN = f32(RNG.normal(size=(ROW_COUNT, FEATURE_COUNT)))
KERNEL, BIAS = f32(RNG.normal(size=(FEATURE_COUNT, CLASS_COUNT))), f32(RNG.normal(size=CLASS_COUNT))
LABELS = np.where(RNG.random(ROW_COUNT) < 0.9, RNG.integers(CLASS_COUNT, size=ROW_COUNT), -100)
COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)"


def list_collective_sizes(program):
    """Return the element counts of the collectives outside the entry computation, then inside."""
    inner, entry = program.as_text().split("\nENTRY ")
    return [
        [
            math.prod(map(int, filter(None, shape.split(","))))
            for types in re.findall(COLLECTIVE, text)
            for shape in re.findall(r"\[(.*?)\]", types)
        ]
        for text in (inner, entry)
    ]


def compute_expected_gradients():
    probs = special.softmax(np.float64(HIDDEN) @ KERNEL + BIAS, -1)
    in_logits = (probs - np.eye(CLASS_COUNT)[LABELS]) * (LABELS >= 0)[:, None]
    return HIDDEN.T @ in_logits, in_logits.sum(0), in_logits @ KERNEL.T


def sum_blockwise(kernel, bias, hidden, labels):
    model = ji.LinearCategorical(hidden, kernel, bias=bias)
    return ji.blockwise_sum(ji.surprisal, model, labels, weights=labels >= 0)


def map_blockwise(kernel, bias, hidden, labels):
    model = ji.LinearCategorical(hidden, kernel, bias=bias, where=labels[:, None] >= 0)
    return ji.blockwise_map(ji.surprisal, model, labels).sum()


def close_over_layer(kernel, bias, hidden, labels):
    def compute_loss(hidden, labels):
        return ji.surprisal(ji.Categorical(logits=hidden @ kernel + bias[None]), labels)

    return ji.blockwise_sum(compute_loss, hidden, labels, weights=labels >= 0)


CASES = [
    (loss, axis_type, spec)
    for loss, specs in [
        (sum_blockwise, [P(), P("data"), P(None, "data")]),
        (map_blockwise, [P(), P("data")]),
    ]
    for axis_type in (AxisType.Auto, AxisType.Explicit)
    for spec in specs
]


@pytest.mark.parametrize(
    ("loss", "axis_type", "kernel_spec"),
    [
        *CASES,
        (sum_blockwise, AxisType.Explicit, P(None, None, reduced={"data"})),
        (close_over_layer, AxisType.Auto, P()),
        (close_over_layer, AxisType.Explicit, P()),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
@pytest.mark.slow
def test_no_collective_runs_inside_the_loop(loss, axis_type, kernel_spec, monkeypatch):
    monkeypatch.setattr(backends, "CPU", backends.CPU._replace(block_elements=1 << 11))
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    shardings = [NamedSharding(mesh, spec) for spec in (kernel_spec, P(), P("data"), P("data"))]
    args = jax.device_put([KERNEL, BIAS, HIDDEN, LABELS], shardings)
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*args).compile()
        gradients = program(*args)
        if kernel_spec.reduced:
            assert jax.typeof(gradients[0]).sharding.spec.unreduced == {"data"}
            gradients = jax.sharding.reshard(gradients[0], P()), *gradients[1:]
    for gradient, expected in zip(gradients, compute_expected_gradients(), strict=True):
        assert_close_in_norm(gradient, expected)
    in_loops, outside = list_collective_sizes(program)
    assert "while(" in program.as_text()
    assert in_loops == []
    assert sum(outside) <= 2.5 * KERNEL.size  # one reduction, and one gather if fully sharded
