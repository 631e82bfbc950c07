import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import jaxinfo as ji
from jaxinfo.explain import kl_saliency
from tests.helpers import assert_close, assert_close_in_norm, compilations, f32

RNG = np.random.default_rng(0)
WEIGHTS, X = f32(RNG.normal(size=(3, 6))), f32(RNG.normal(size=6))
HIDDEN, OUTPUT = f32(RNG.normal(size=(2, 64, 6)))


def linear(x):
    return jnp.matmul(WEIGHTS, x, precision="highest")


def network(x):
    return jax.nn.relu(HIDDEN @ x - 1) @ OUTPUT


def expected_attribution(target, baseline=0 * X, gain=1):
    """For a linear softmax the gradient of the KL is Wᵀ(q − t)."""

    def gradient(s):
        point = np.float64(baseline) + s * (np.float64(X) - baseline)
        return gain * WEIGHTS.T @ (target - special.softmax(gain * WEIGHTS @ point))

    return (X - baseline) * integrate.quad_vec(gradient, 0, 1, epsabs=1e-10, points=[1 / gain / 2])[
        0
    ]


@pytest.mark.parametrize("target", [None, 1, [0.2, 0.5, 0.3], ji.Categorical(logits=[0, 1, 2])])
@pytest.mark.parametrize("from_logits", [True, False])
def test_attribution_matches_path_integral(target, from_logits):
    model = linear if from_logits else lambda x: jax.nn.softmax(linear(x))
    baseline = f32(np.linspace(-1, 1, 6))
    saliency = kl_saliency(model, X, from_logits=from_logits, target=target, baseline=baseline)
    start, end = (special.softmax(np.float64(WEIGHTS) @ x) for x in (baseline, X))
    t = end if target is None else np.eye(3)[1] if target == 1 else getattr(target, "probs", target)
    t = np.float64(t)
    assert_close_in_norm(saliency.attribution, expected_attribution(t, baseline), 1e-4)
    assert_close(saliency.total, (special.rel_entr(t, start) - special.rel_entr(t, end)).sum())
    assert_close(saliency.attribution.sum() + saliency.residual, saliency.total)


@pytest.mark.parametrize("gain", [20, 1000])
def test_saturated_softmax(gain):
    saliency = kl_saliency(lambda x: gain * linear(x), X, from_logits=True)
    target = special.softmax(gain * np.float64(WEIGHTS) @ X)
    assert_close_in_norm(saliency.attribution, expected_attribution(target, gain=gain), 0.02)
    assert abs(saliency.residual) < 0.01 * saliency.total


@pytest.mark.parametrize("target", [None, 1, [0.2, 0.5, 0.3]])
def test_logit_score_of_linear_model_is_weight_times_input(target):
    bias = f32([9, 0, 0])  # the KL to class 0 is saturated at the baseline
    options = {"from_logits": True, "target": target, "score": "logit"}
    saliency = kl_saliency(lambda x: linear(x) + bias, X, **options)
    weights = target if isinstance(target, list) else np.eye(3)[target or 0]
    assert_close(saliency.attribution, weights @ np.float64(WEIGHTS) * X)
    assert_close(saliency.total, weights @ np.float64(WEIGHTS) @ X)


def test_logit_score_accepts_log_odds_and_rejects_probabilities():
    saliency = kl_saliency(lambda x: ji.Bernoulli(logits=linear(x)[0]), X, target=0, score="logit")
    assert_close(saliency.attribution, -WEIGHTS[0] * X)
    for model in (lambda x: jax.nn.softmax(linear(x)), lambda x: ji.Normal(linear(x), 1.0)):
        with pytest.raises(ValueError, match="needs the logits"):
            kl_saliency(model, X, score="logit")


@pytest.mark.parametrize("score", ["kl", "logit"])
@pytest.mark.slow
def test_refinement_stops_at_the_rounding_error_of_a_bfloat16_model(score):
    def explain(seed, dtype):
        rng = np.random.default_rng(seed)
        shapes = (1, 3, 12, 12), (8, 3, 3, 3), (8, 8, 3, 3), (8, 5)
        image, first, second, head = (f32(rng.normal(size=shape)) for shape in shapes)

        def convolve(x, kernel):
            kernel = jnp.asarray(kernel / kernel[0].size ** 0.5, dtype)
            return jax.nn.relu(jax.lax.conv(x.astype(dtype), kernel, (1, 1), "SAME"))

        def model(x):
            pooled = convolve(convolve(x, first), second).mean((0, 2, 3))
            return (pooled @ head.astype(dtype) + 1).astype(jnp.float32)

        return kl_saliency(model, image, from_logits=True, target=0, score=score)

    for seed in range(8):
        rounded, expected = explain(seed, jnp.bfloat16), explain(seed, jnp.float32)
        assert rounded.steps <= 40
        difference = np.linalg.norm(rounded.attribution - expected.attribution)
        assert difference < 0.15 * np.linalg.norm(expected.attribution)


def test_steep_bfloat16_model_is_refined():
    def model(x):
        return 100 * linear(x).astype(jnp.bfloat16)

    saliency = kl_saliency(model, X, from_logits=True, max_steps=128)
    target = special.softmax(100 * np.float64(WEIGHTS) @ X)
    assert_close_in_norm(saliency.attribution, expected_attribution(target, gain=100), 0.02)


def test_refinement_reduces_fixed_step_residual():
    fixed = kl_saliency(network, 5 * X, from_logits=True, steps=8)
    refined = kl_saliency(network, 5 * X, from_logits=True)
    assert abs(refined.residual) < 0.01 * refined.total < abs(fixed.residual)
    start, end = (special.softmax(np.float64(network(x))) for x in (0 * X, 5 * X))
    assert_close(refined.attribution.sum(), special.rel_entr(end, start).sum(), 0.01)


@pytest.mark.parametrize("gain", [1, 1000])
def test_initial_steps_cost_one_gradient_and_refined_steps_three(gain):
    gradients = []

    def count(g):
        gradients.append(g)
        return g

    counted = jax.custom_vjp(lambda x: x)
    counted.defvjp(lambda x: (x, None), lambda _, g: (jax.pure_callback(count, g, g),))
    steps = kl_saliency(lambda x: gain * linear(counted(x)), X, from_logits=True).steps
    assert (steps > 32) == (gain > 1)
    assert len(gradients) == 32 + 3 * (steps - 32)


def test_discontinuous_model_warns_at_max_steps():
    with pytest.warns(ji.ConvergenceWarning, match="max_steps"):
        saliency = kl_saliency(lambda x: jnp.round(linear(x)), X, from_logits=True, max_steps=64)
    assert saliency.steps == 64


@pytest.mark.parametrize("head", ["normal", "mixture"])
@pytest.mark.slow
def test_regression_head(head):
    def model(x):
        mean = linear(x)[0]
        if head == "normal":
            return ji.Normal(mean, 2.0)
        return ji.Mixture([0.5, 0.5], ji.Normal(jnp.stack([mean, mean]), 2.0))

    parts = np.float64(WEIGHTS[0]) * X
    assert_close_in_norm(kl_saliency(model, X).attribution, parts * parts.sum() / 8, 1e-4)
    toward_one = kl_saliency(model, X, target=1.0).attribution
    assert_close_in_norm(toward_one, parts * (1 - parts.sum() / 2) / 4, 1e-4)


def test_pytrees_lists_and_integers():
    flat = kl_saliency(linear, [1, 2, 3, 4, 5, 6], from_logits=True, baseline=1)
    parts = kl_saliency(
        lambda x: linear(jnp.concatenate([x["a"], x["b"]])),
        {"a": np.uint8([1, 2]), "b": [3, 4, 5, 6]},
        from_logits=True,
        baseline=1,
    )
    assert_close(np.r_[parts.attribution["a"], parts.attribution["b"]], flat.attribution)


def test_vmap_refines_each_example_independently():
    batch, targets = f32([X, -3 * X, 0 * X]), np.array([0, 1, 2])

    def explain(x, target):
        return kl_saliency(network, x, from_logits=True, target=target)

    batched = jax.jit(jax.vmap(explain))(batch, targets)
    for i in range(3):
        unbatched = explain(batch[i], targets[i])
        assert batched.steps[i] == unbatched.steps
        assert_close_in_norm(batched.attribution[i], unbatched.attribution, 1e-4)


def test_attribution_is_differentiable():
    def total_attribution(x):
        return kl_saliency(linear, x, from_logits=True, target=0).attribution.sum()

    expected = WEIGHTS.T @ (np.eye(3)[0] - special.softmax(WEIGHTS @ X))
    assert_close_in_norm(jax.grad(total_attribution)(X), expected, 1e-4)


@pytest.mark.slow
def test_second_derivative_through_scan():
    def total_attribution(x):
        return kl_saliency(linear, x, from_logits=True, target=0).attribution.sum()

    q = special.softmax(np.float64(WEIGHTS) @ X)
    result = jax.hessian(lambda x: jax.lax.map(total_attribution, x[None])[0])(X)
    assert_close_in_norm(result, WEIGHTS.T @ (np.outer(q, q) - np.diag(q)) @ WEIGHTS, 1e-4)


def test_new_weights_and_inputs_do_not_recompile():
    first = kl_saliency(jax.tree_util.Partial(jnp.matmul, WEIGHTS), X, from_logits=True)
    doubled, halved = 2 * WEIGHTS, X / 2
    with compilations() as compiled:
        second = kl_saliency(jax.tree_util.Partial(jnp.matmul, doubled), halved, from_logits=True)
    assert not compiled
    assert_close(second.attribution, first.attribution)


def test_memory_does_not_grow_with_the_steps():
    def get_temp_bytes(steps):
        def explain(x):
            return kl_saliency(lambda u: jnp.tanh(u).sum(0), x, from_logits=True, steps=steps)

        compiled = jax.jit(explain).lower(np.ones((20_000, 5), np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert get_temp_bytes(2048) < 1.1 * get_temp_bytes(8)


@pytest.mark.parametrize(
    ("model", "x", "options", "message"),
    [
        (linear, X, {}, "from_logits=True"),
        (lambda x: linear(x)[:1], X, {"from_logits": True}, "Bernoulli"),
        (lambda x: linear(x)[0], X, {"from_logits": True}, "Bernoulli"),
        (lambda x: ji.Normal(x, 1), X, {"from_logits": True}, "omit `from_logits`"),
        (linear, X, {"from_logits": True, "target": 3}, "class from 0 to 2"),
        (linear, X, {"from_logits": True, "target": -1}, "class from 0 to 2"),
        (linear, X, {"from_logits": True, "target": [0.5, 0.5]}, "2 classes"),
        (linear, X, {"from_logits": True, "baseline": [0, 0]}, "baseline"),
        (linear, X, {"from_logits": True, "steps": 0}, "steps"),
        (linear, [0, 0, np.nan, 0, 0, 0], {"from_logits": True}, "index 2"),
        (lambda x: jax.nn.softmax(1000 * linear(x)), X, {"baseline": -X}, "underflow"),
    ],
)
def test_invalid_input_raises(model, x, options, message):
    with pytest.raises(ValueError, match=message):
        kl_saliency(model, x, **options)


@pytest.mark.slow
def test_mutated_closure_weights_are_not_cached():
    params, gain = {"weights": WEIGHTS.copy()}, 1.0

    def model(x):
        return gain * params["weights"] @ x

    def check():
        expected = special.log_softmax(np.float64(model(X)))[0] + np.log(3)
        assert_close(kl_saliency(model, X, from_logits=True, target=0).total, expected)

    check()
    params["weights"] *= -1
    check()
    gain = 0.5
    check()


def test_adaptive_saliency_runs_inside_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    explain = jax.shard_map(
        jax.vmap(lambda x: kl_saliency(linear, x, from_logits=True, target=1).attribution),
        mesh=mesh,
        in_specs=jax.P("rows"),
        out_specs=jax.P("rows"),
    )
    assert_close_in_norm(jax.jit(explain)(X[None])[0], expected_attribution(np.eye(3)[1]), 1e-4)


def test_affine_operations_are_separated_from_the_others():
    def compute_logits(x):
        # The first sum is constant along the path, though its terms are not.
        logit = ((x - 1) / 2) @ jnp.array([2.0, -2, 0]) + (x * x).sum() + (1 / (x + 1)).sum()
        return jnp.stack([logit, 0])

    x = np.float32([2, 2, 3])
    result = kl_saliency(compute_logits, x, from_logits=True, target=0, score="logit")
    assert_close(result.attribution, x * [1, -1, 0] + x * x + 1 / (x + 1) - 1)
