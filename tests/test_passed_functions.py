"""An eager call reads the current values of a passed function's free variables."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from flax.core import FrozenDict
from scipy import special

import jaxinfo as ji
from tests.helpers import assert_close, check_leaks, compilations, f32

DATA, X = np.linspace(4, 6, 20), f32([1, -2])
STRENGTH = 1


def fit_regularized_mean(log_prior):
    return ji.fit(ji.Normal, DATA, fixed={"scale": 1.0}, log_prior=log_prior).distribution.loc


def prior(d):
    return -STRENGTH * d.loc**2


def test_changed_global_is_read_without_recompiling(monkeypatch):
    assert_close(fit_regularized_mean(prior), 100 / 22)
    monkeypatch.setitem(globals(), "STRENGTH", 1000)
    with compilations() as compiled:
        assert_close(fit_regularized_mean(prior), 100 / 2020, 1e-4)
        assert_close(fit_regularized_mean(lambda d: -40 * d.loc**2), 1)
    assert not compiled


@pytest.mark.parametrize(
    ("one", "forty", "read"),
    [
        (False, True, lambda x: 40 if x else 1),
        ("weak", "strong", {"weak": 1, "strong": 40}.get),
        (lambda: 1, lambda: 40, lambda x: x()),
        (type("A", (), {"n": 1}), type("A", (), {"n": 40}), lambda x: x.n),
        (pd.DataFrame([1]), pd.DataFrame([40]), lambda x: x.iloc[0, 0].item()),
        (FrozenDict(n=1.0), FrozenDict(n=40.0), lambda x: x["n"]),
    ],
    ids=["bool", "string", "helper", "class attribute", "DataFrame", "FrozenDict"],
)
def test_changed_free_variable_is_read(one, forty, read):
    settings = SimpleNamespace(value=one)

    def log_prior(d):
        return -read(settings.value) * d.loc**2

    assert_close(fit_regularized_mean(log_prior), 100 / 22)
    settings.value = forty
    assert_close(fit_regularized_mean(log_prior), 1)


def compute_saliency(model):
    return ji.explain.kl_saliency(model, X, from_logits=True, target=0, steps=8)


def test_flax_param_is_an_array_under_a_trace():
    gradient = jax.grad(lambda loc: ji.Normal(loc, 1.0).log_prob(3.0))(nnx.Param(jnp.float32(1)))
    assert jax.tree.leaves(gradient) == [2]


def test_updated_flax_module_is_read_without_recompiling():
    layer = nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))

    def model(x):
        return layer(x)

    compute_saliency(model)
    layer.kernel[...] = kernel = jnp.asarray(f32([[1, 0, 2], [0, 1, 1]]))
    with compilations() as compiled:
        result = compute_saliency(model).total
    assert_close(result, special.log_softmax(X @ np.float64(kernel))[0] + np.log(3))
    assert not compiled


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: f], ids=["jit", "remat", "bare"]
)
def test_array_mutated_in_place_is_read(wrap):
    weights = f32([1, 0])
    for _ in range(2):
        result = compute_saliency(lambda x: wrap(lambda x: x * weights)(x)).total
        assert_close(result, special.log_softmax(X * weights)[0] + np.log(2))
        weights[:] += 1


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_free_variable_of_custom_derivative_is_read(mode):
    if mode == "forward":
        amplify = jax.custom_jvp(lambda x: x)
        amplify.defjvp(lambda primals, tangents: (primals[0], gain * tangents[0]))
    else:
        amplify = jax.custom_vjp(lambda x: x)
        amplify.defvjp(lambda x: (x, None), lambda _, cotangent: (gain * cotangent,))
    for gain in 1, 3:
        result = compute_saliency(amplify).attribution.sum()
        assert_close(result, gain * (special.log_softmax(X)[0] + np.log(2)), 1e-4)


def test_new_lambda_with_custom_rules_compiles_nothing():
    def explain(slope):
        return compute_saliency(lambda x: jax.nn.relu(slope * x) + jax.nn.softplus(x)).total

    explain(1.0)
    with compilations() as compiled:
        result = explain(2.0)
    assert_close(
        result, special.log_softmax(np.maximum(2 * X, 0) + np.logaddexp(X, 0))[0] + np.log(2)
    )
    assert not compiled


def scaled_model(a, x):
    return ji.Normal(a * STRENGTH * x, 1.0)


def test_models_and_log_densities_read_changed_globals(monkeypatch):
    def log_density(x):
        return -((x - STRENGTH) ** 2)

    for strength in 2, 5:
        monkeypatch.setitem(globals(), "STRENGTH", strength)
        assert_close(ji.fit_model(scaled_model, 0.0, [1, 2], [3, 6]).params, 3 / strength, 1e-4)
        assert_close(ji.bayes.laplace(log_density, 0.0).posterior.loc, strength, 1e-4)
        q = ji.minimize_kl(log_density, ji.Normal(0, 1), key=jax.random.key(0), num_samples=8)
        assert_close(q.distribution.loc, strength, 1e-2)


def test_closed_over_array_is_freed():
    def get_mode(center):
        return ji.bayes.laplace(lambda x: -((x - center) ** 2).sum(), 0.0).mode

    center = jnp.arange(7.0)
    reference = weakref.ref(center)
    assert_close(get_mode(center), 3)
    del center
    gc.collect()
    assert reference() is None
    with check_leaks():
        jax.eval_shape(get_mode, jnp.arange(6.0))


def test_closed_over_ref_raises():
    gain = jax.new_ref(jnp.ones(()))
    with pytest.raises(TypeError, match=r"jax\.new_ref"):
        ji.fit_model(lambda a, x: ji.Normal(a * gain[...] * x, 1.0), 0.0, [1, 2], [3, 6])


def test_unpickled_result_detects_changed_prior(monkeypatch):
    result = ji.fit(ji.Normal, DATA, fixed={"scale": 1.0}, log_prior=prior)
    result = pickle.loads(pickle.dumps(result))
    assert_close(ji.standard_errors(result, DATA, method="fisher").loc, 22**-0.5, 1e-4)
    monkeypatch.setitem(globals(), "STRENGTH", 1000)
    with pytest.raises(ValueError, match="changed since"):
        ji.standard_errors(result, DATA)


def test_learning_rate_under_vmap():
    def run_one_step(rate):
        return ji.fit_model(
            scaled_model, 0.0, [1, 1], [2, 4], optimizer=optax.sgd(rate), max_steps=2
        ).params

    assert_close(jax.vmap(run_one_step)(f32([0.1, 0.2])), [0.3, 0.6])


@pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")
def test_optimizer_cache_key_is_its_jaxpr():
    def run_one_step(optimizer):
        return ji.fit_model(
            scaled_model, 0.0, [1, 1], [2, 4], optimizer=optimizer, max_steps=2
        ).params

    scheduled = optax.sgd(lambda _: rate)
    for rate in 0.1, 0.2:
        assert_close(run_one_step(scheduled), 3 * rate)
    with compilations() as compiled:
        assert_close(run_one_step(optax.sgd(lambda _: 0.2)), 0.6)
    assert not compiled
