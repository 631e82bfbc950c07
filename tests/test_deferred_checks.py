"""An eager call synchronizes at most once to validate values, and names each invalid argument."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfo as ji
from jaxinfo._core import checks, constraints, deferred_checks

PROBS, ONES, TWO = jnp.array([[0.25, 0.75], [0.5, 0.5]]), jnp.ones(2), jnp.float32(2)


@pytest.fixture
def device_checks(monkeypatch):
    """Checks every JAX array on its device, as on an accelerator."""
    monkeypatch.setattr(constraints, "view_on_host", lambda x: x)


@pytest.mark.usefixtures("device_checks")
@pytest.mark.parametrize(
    "call",
    [
        lambda: ji.StudentT(3, ONES, ONES),
        lambda: ji.Categorical(probs=PROBS, where=[[1, 1], [1, 0]], temperature=TWO),
        lambda: ji.LinearCategorical(PROBS, PROBS, bias=ONES, temperature=TWO),
        lambda: ji.kl_divergence(PROBS, PROBS, base=TWO),
        lambda: ji.renyi_divergence(PROBS, PROBS, TWO, base=TWO),
        lambda: ji.surprisal(PROBS, jnp.arange(2), base=TWO),
        lambda: ji.mutual_information(PROBS / 2, base=TWO),
        lambda: ji.bayes.update(PROBS[0], PROBS),
        lambda: ji.fit(ji.Normal, PROBS[0], weights=ONES, fixed={"loc": TWO}),
    ],
)
def test_checks_are_read_in_one_sync(call, monkeypatch):
    reads, read = [], deferred_checks._read_any
    monkeypatch.setattr(deferred_checks, "_read_any", lambda x: reads.append(len(x)) or read(x))
    call()
    (count,) = filter(None, reads)
    assert count > 1


def test_small_numpy_arrays_are_checked_on_the_host(monkeypatch):
    monkeypatch.setattr(checks, "_any_invalid", None)
    probs = [0.25, 0.75]
    assert ji.kl_divergence(probs, ji.Categorical(probs=np.array(probs)), base=2) == 0
    with pytest.raises(ValueError, match=r"`scale` must be positive .* at index 1 it is -1"):
        ji.Normal(0, [1, -1])


def test_small_cpu_arrays_are_checked_on_the_host_and_can_still_be_donated(monkeypatch):
    monkeypatch.setattr(checks, "_any_invalid", None)
    with pytest.raises(ValueError, match=r"`scale` must be positive .* at index 1 it is -1"):
        ji.Normal(0, jnp.array([1.0, -1.0]))
    scale = ONES + 1
    ji.Normal(0, scale)
    jax.jit(jnp.negative, donate_argnums=0)(scale)
    assert scale.is_deleted()


def test_parameters_do_not_share_the_callers_buffer():
    logits = np.zeros((128, 16), np.float32)
    distribution = ji.Categorical(logits=logits)
    logits[:] = 1
    assert not distribution.logits.any()


@pytest.mark.usefixtures("device_checks")
def test_first_invalid_argument_is_reported():
    with pytest.raises(ValueError, match="`p` must be probabilities") as exc_info:
        ji.kl_divergence(2 * PROBS, np.ones(3) / 3, base=-1)
    assert exc_info.value.__suppress_context__


@pytest.mark.usefixtures("device_checks")
def test_call_with_invalid_value_runs_once():
    calls = []
    with pytest.raises(ValueError, match="`weights`"):
        ji.blockwise_sum(lambda x: calls.append(x) or x, ONES, weights=ONES * jnp.inf)
    assert len(calls) == 1


def test_invalid_constant_in_jitted_model_raises():
    model = jax.jit(lambda x: ji.Normal(x.sum(), -1.0))
    with pytest.raises(ValueError, match="`scale`"):
        ji.explain.kl_saliency(model, ONES)


def test_large_integers_on_the_device_are_still_checked():
    with pytest.raises(ValueError, match="cannot resolve"):
        ji.fit(ji.Normal, 2**30 + jnp.arange(9))


@pytest.mark.slow
def test_warning_is_attributed_to_the_caller():
    code = "import jaxinfo\njaxinfo.coding.channel_capacity([[0.9, 0.1], [0.4, 0.6]], max_steps=1)"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "<string>:2: ConvergenceWarning" in process.stderr
