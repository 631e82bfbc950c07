"""`jax.export` serializes functions whose arguments and results are distributions."""

import jax
import numpy as np
import pytest

import jaxinfo as ji
from tests.helpers import f32

pytest.importorskip("flatbuffers")
NORMAL = ji.Normal(f32([0, 1]), 2.0)


def define_subclass():
    class Shifted(ji.Normal):
        pass

    return Shifted


@pytest.mark.parametrize(
    "build",
    [
        lambda: ji.DiagonalNormal(f32([0, 1]), 2.0).with_columns(("a", 1)),
        lambda: ji.Mixture([0.25, 0.75], ji.Transformed(NORMAL, ji.bijectors.Tanh())),
        lambda: ji.bayes.NamedNormal.of(
            ji.MultivariateNormal([0, 1], np.eye(2)),
            structure=jax.tree.structure({"a": 0, "b": ([0],)}),
            shapes=((), ()),
        ),
        lambda: ji.LinearCategorical(np.ones((2, 3)), np.ones((3, 4)), dtype="bfloat16"),
        lambda: [define_subclass()(0.0, 1.0) for _ in range(2)],
    ],
    ids=["columns", "nested", "named", "dtype", "class defined twice"],
)
def test_distribution_round_trips_through_serialization(build):
    expected = build()
    exported = jax.export.export(jax.jit(lambda d: d))(expected)
    restored = jax.export.deserialize(exported.serialize()).call(expected)
    assert repr(jax.tree.structure(restored)) == repr(jax.tree.structure(expected))
    jax.tree.map(np.testing.assert_array_equal, restored, expected)


def test_foreign_bijector_raises_an_error_that_names_it():
    transforms = pytest.importorskip("numpyro.distributions.transforms")
    d = ji.Transformed(NORMAL, transforms.SoftplusTransform())
    with pytest.raises(TypeError, match=r"cannot serialize jaxinfo\.Foreign"):
        jax.export.export(jax.jit(lambda d: d))(d).serialize()
