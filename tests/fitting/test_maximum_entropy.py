import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxinfo as ji
from tests.helpers import assert_close, f32

FACES = np.arange(1, 7)


def test_loaded_die_entropy_and_gradient():
    tilt = optimize.brentq(lambda t: special.softmax(t * FACES) @ FACES - 4.5, 0, 1)
    result = ji.maximum_entropy(FACES, 4.5)
    assert_close(result.distribution.probs, special.softmax(tilt * FACES), 1e-4)
    assert_close(result.loss, stats.entropy(special.softmax(tilt * FACES)))
    assert_close(jax.grad(lambda m: ji.maximum_entropy(FACES, m).loss)(4.5), -tilt, 1e-4)


def test_two_raw_moments_give_a_gaussian():
    x = np.linspace(0, 1000, 201)
    d = ji.maximum_entropy(np.c_[x, x**2], [400, 400**2 + 60**2]).distribution
    assert_close(d.probs, special.softmax(-(((x - 400) / 60) ** 2) / 2), 0, 1e-5)


def test_redundant_features_and_boundary_moments():
    features = np.c_[np.eye(3), np.ones(3)]
    assert_close(
        ji.maximum_entropy(features, [0.1, 0.2, 0.7, 1]).distribution.probs, [0.1, 0.2, 0.7], 1e-4
    )
    assert_close(ji.maximum_entropy(FACES, 6).distribution.probs, np.eye(6)[5], 0, 1e-4)


@pytest.mark.parametrize("moments", [[6.01, 36], [3.5, 12.3], [3.5, 19]])
def test_infeasible_moments_raise(moments):
    with pytest.raises(ValueError, match="infeasible"):
        ji.maximum_entropy(np.c_[FACES, FACES**2], moments)


def test_infeasible_moments_set_status_under_vmap():
    results = jax.vmap(lambda m: ji.maximum_entropy(FACES, m))(f32([3.5, 7]))
    assert results.status.tolist() == [ji.Status.CONVERGED, ji.Status.INFEASIBLE]
    assert_close(results.loss[0], np.log(6))
    assert np.isnan(results.distribution.probs[1]).all()
