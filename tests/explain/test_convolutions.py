import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxinfo.explain import kl_saliency
from jaxinfo.explain.convolutions import with_channels_last
from tests.helpers import assert_close_in_norm, f32

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 4, 9), (6, 4, 3), {}),
        ((1, 4, 7, 8), (6, 2, 3, 2), {"feature_group_count": 2, "rhs_dilation": (1, 2)}),
        ((1, 7, 8, 4), (6, 3, 2, 4), {"dimension_numbers": ("NHWC", "OWHI", "CWNH")}),
    ],
)
def test_rewrite_preserves_gradient(image, kernel, options):
    def loss(x, kernel):
        y = lax.conv_general_dilated(x, kernel, (2,) * (x.ndim - 2), "SAME", **options)
        return jnp.sin(y + jnp.arange(y.size, dtype=y.dtype).reshape(y.shape)).sum()

    args = f32(RNG.normal(size=image)), f32(RNG.normal(size=kernel))
    gradient = jax.grad(jax.checkpoint(jax.jit(loss)), (0, 1))
    for rewritten, original in zip(
        with_channels_last(gradient)(*args), gradient(*args), strict=True
    ):
        assert_close_in_norm(rewritten, original)


def test_compiled_saliency_has_only_channels_last_convolutions():
    def explain(kernel, x):
        model = jax.tree_util.Partial(
            lambda kernel, x: jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME")).mean((0, 2, 3)), kernel
        )
        return kl_saliency(model, x, from_logits=True, target=0)

    program = jax.jit(explain).lower(jnp.ones((3, 2, 3, 3)), jnp.ones((1, 2, 6, 6))).compile()
    assert set(re.findall(r"dim_labels=([\w>-]+)", program.as_text())) == {"b01f_01io->b01f"}


def test_accelerator_program_is_not_rewritten(accelerator):
    def convolve(x, kernel):
        return lax.conv(x, kernel, (1, 1), "SAME")

    args = jnp.ones((1, 2, 6, 6)), jnp.ones((3, 2, 3, 3))
    rewritten, original = (
        jax.make_jaxpr(f)(*args) for f in (with_channels_last(convolve), convolve)
    )
    assert str(rewritten) == str(original)
