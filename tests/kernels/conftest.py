"""Running Mosaic GPU kernels on whatever device there is."""

import contextlib

import jax
import pytest
from jax._src import callback, effects
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxinfo as ji
from jaxinfo._kernels import backends


@pytest.fixture
def mosaic_interpreter(monkeypatch):
    """Select Mosaic GPU for inputs of any size. Without a GPU, it runs in the interpreter."""
    monkeypatch.setattr(backends, "MOSAIC_MIN_ELEMENTS", 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(ji.kernel_backend("mosaic_gpu"))
        if jax.default_backend() == "cpu":
            monkeypatch.setattr(backends, "CUDA_PLATFORM", "cpu")
            stack.enter_context(plgpu.force_gpu_interpret_mode())
            # Unlike a real kernel, the interpreter has an effect, which JAX does not differentiate.
            for allowed in (
                effects.remat_allowed_effects,
                effects.custom_derivatives_allowed_effects,
            ):
                types = {*allowed._effect_types, callback.OrderedIOEffect}
                monkeypatch.setattr(allowed, "_effect_types", types)
        yield
