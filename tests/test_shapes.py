"""The tests' import hook rejects arrays that contradict their annotations."""

import jax.numpy as jnp
import pytest
from jaxtyping import Array, Float

from jaxinfo._kernels.gaussian import triangular
from tests.shapes import check_shapes

type Vector = Float[Array, " size"]
type NestedAlias = Vector
type Maybe[T] = T | None
type ForwardAlias = DefinedLater
DefinedLater = Float[Array, " size"]


@pytest.mark.parametrize(
    "hint",
    [DefinedLater, Vector, NestedAlias, Vector | None, Maybe[Vector], ForwardAlias],
    ids=["direct", "alias", "nested", "union", "generic", "forward"],
)
def test_arguments_are_checked_through_aliases(hint):
    @check_shapes
    def get_first(x: hint, y: hint):
        return x

    assert get_first(jnp.ones(3), jnp.ones(3)).shape == (3,)
    for invalid in jnp.ones((3, 3)), jnp.ones(2), jnp.ones(3, int):
        with pytest.raises(AssertionError, match="`y` must be"):
            get_first(jnp.ones(3), invalid)
        with pytest.raises(AssertionError, match="`y` must be"):
            get_first(jnp.ones(3), y=invalid)


def test_returned_tuples_are_checked_against_the_arguments():
    type Pair = tuple[Vector, Vector]

    @check_shapes
    def slice_pair(x: Vector, start: int) -> Pair:
        return x, x[start:]

    assert len(slice_pair(jnp.ones(3), 0)) == 2
    with pytest.raises(AssertionError, match="`return` must be"):
        slice_pair(jnp.ones(3), 1)


def test_the_hook_is_installed_on_the_package():
    with pytest.raises(AssertionError, match="must be"):
        triangular.diagonal(jnp.ones((2, 3)))
