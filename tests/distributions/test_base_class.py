"""What a user-defined family inherits from `Distribution`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfo as ji
from tests.families import Gumbel
from tests.helpers import assert_close


def test_only_exported_families_are_builtin():
    class Shifted(ji.Normal):
        pass

    families = {
        value
        for module in (ji, ji.bayes)
        for name in module.__all__
        if isinstance(value := getattr(module, name), type) and issubclass(value, ji.Distribution)
    }
    assert {cls for cls in families if not cls.is_builtin} == {
        ji.Distribution,
        ji.ExponentialFamily,
    }
    assert ji.fit_hooks.has_scaled_steps(ji.Normal(0, 1))
    assert not ji.fit_hooks.has_scaled_steps(Shifted(0, 1))


def test_repeated_eager_calls_trace_a_formula_once():
    traced = []

    class Counted(Gumbel):
        def _log_density(self, x):
            traced.append("density")
            return super()._log_density(x)

        def _sample(self, key, shape):
            traced.append("sample")
            return self.loc + self.scale * jax.random.gumbel(key, shape)

    for loc in range(3):
        Counted(loc, 1).log_prob(0.5)
        Counted(loc, 1).sample(jax.random.key(loc), 2)
    assert traced == ["density", "sample"]


def test_overridden_hook_can_call_the_default():
    class HalfStep(Gumbel):
        def _displaced(self, step):
            return super()._displaced({name: x / 2 for name, x in step.items()})

    d = ji.fit_hooks.displaced(HalfStep(1, 3), {"loc": 4.0, "scale": 0.0})
    assert_close([d.loc, d.scale], [3, 3])


def test_parameter_named_widths_is_not_called_as_a_hook():
    class Box(ji.Distribution):
        _constraints = {"widths": ji.constraints.positive}

        def __init__(self, widths):
            self._set_parameters(widths=widths)

    assert ji.fit_hooks.widths(Box(2)) is None


def test_undefined_formula_raises_an_error_that_names_it():
    with pytest.raises(NotImplementedError, match="Gumbel has no sampler"):
        Gumbel(0, 1).sample(jax.random.key(0))
    with pytest.raises(NotImplementedError, match="Gumbel has no variance"):
        Gumbel(0, 1).variance()


def test_top_k_log_prob_outside_the_support_has_no_gradient():
    d = ji.TopK([2, -1], np.float32([-0.5, -np.inf]))
    assert_close(d.log_prob([2, -1, 0.5]), [-0.5, -np.inf, -np.inf])
    gradient = jax.grad(lambda x: d._replace(log_probs=x).log_prob(-1))(d.log_probs)
    assert_close(gradient, jnp.zeros(2))
