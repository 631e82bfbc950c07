"""One EM step, a whole mixture fit, and batches of small fits. A fit's output is its loss."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.scipy import special, stats

import jaxinfo as ji
from benchmarks.workloads.gaussian import (
    compute_log_joint,
    format_shape,
    make_gaussian,
    make_mixture_inputs,
)
from benchmarks.workloads.workload import Workload

_MAX_STEPS = 300
_EM_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = 1e-3
_NEWTON_STEP_COUNT = 4
_ROWS_PER_FIT = 500


def run_em_step(x, weights, loc, scale):
    """Return the loss, and the next weights, means and scales. No public function takes a step."""
    from jaxinfo.fitting.data.sample import Sample
    from jaxinfo.fitting.likelihood import Likelihood
    from jaxinfo.fitting.mle.em import GaussianEM

    sample = Sample(x, jnp.full(len(x), 1 / len(x)), jnp.float32(len(x)), jnp.zeros((), bool))
    problem, solver = Likelihood(sample, None), GaussianEM()
    start = ji.Mixture(weights, make_gaussian(loc, scale))
    iterate, state = solver.step(problem, solver.init(problem, start))
    components = state.params.components
    scale = components.scale if scale.ndim == loc.ndim else components.scale_tril
    return iterate.loss, state.params.weights, components.loc, scale


def run_em_step_einsum(x, weights, loc, scale):
    log_joint = compute_log_joint(jnp, x, weights, loc, scale)
    log_probs = jax.nn.logsumexp(log_joint, 0, keepdims=True)
    responsibilities = jnp.exp(log_joint - log_probs)
    totals = responsibilities.sum(1, keepdims=True)
    means = responsibilities @ x / totals
    if scale.ndim == loc.ndim:
        scale = jnp.sqrt(responsibilities @ (x * x) / totals - means * means)
    else:
        centered = x[None] - means[:, None]
        scatter = jnp.einsum("kni,knj->kij", responsibilities[..., None] * centered, centered)
        scale = jnp.linalg.cholesky(scatter / totals[..., None])
    return -log_probs.mean(), totals[:, 0] / len(x), means, scale


def define_em_step(row_count, *shape):
    return Workload(
        lambda key, divisor: make_mixture_inputs(key, row_count // divisor, *shape),
        run_em_step,
        {"einsum": run_em_step_einsum},
        tolerance=1e-3,
    )


def make_clusters(key, divisor, row_count=1 << 20, dim=16, component_count=16):
    """Return clusters of unit width, and a start whose means are off by half of that width."""
    keys = jax.random.split(key, 3)
    means = jax.random.normal(keys[0], (component_count, dim))
    noise = jax.random.normal(keys[1], (row_count // divisor // component_count, *means.shape))
    return (
        (means[None] + noise).reshape(-1, dim),
        jnp.full(component_count, 1 / component_count, jnp.float32),
        means + jax.random.normal(keys[2], means.shape) / 2,
        jnp.tile(jnp.eye(dim), (component_count, 1, 1)),
    )


def fit_mixture(x, weights, loc, scale):
    return ji.fit(ji.Mixture(weights, make_gaussian(loc, scale)), x).loss


def fit_mixture_einsum(x, *start):
    def is_improving(state):
        step, previous_loss, (loss, *_) = state
        return (step < _MAX_STEPS) & (previous_loss - loss > _EM_LOSS_TOLERANCE)

    def run_step(state):
        step, _, (loss, *params) = state
        return step + 1, loss, run_em_step_einsum(x, *params)

    initial = 0, jnp.full((), jnp.inf, x.dtype), run_em_step_einsum(x, *start)
    return lax.while_loop(is_improving, run_step, initial)[2][0]


def make_gamma_batch(key, divisor):
    """A sum of two exponential variables is Gamma distributed, and needs no rejection loop."""
    terms = jax.random.exponential(key, (2, 100_000 // divisor, _ROWS_PER_FIT))
    return (terms.sum(0),)


def fit_gamma_newton(x):
    """Newton's method on the two sufficient statistics, from Minka's starting point."""
    mean, mean_log = x.mean(), jnp.log(x).mean()
    statistic = jnp.log(mean) - mean_log
    shape = (3 - statistic + jnp.sqrt((statistic - 3) ** 2 + 24 * statistic)) / (12 * statistic)
    for _ in range(_NEWTON_STEP_COUNT):
        residual = jnp.log(shape) - special.digamma(shape) - statistic
        shape -= residual / (1 / shape - special.polygamma(1, shape))
    return special.gammaln(shape) + shape * (1 - jnp.log(shape / mean)) - (shape - 1) * mean_log


def make_student_batch(key, divisor):
    """Student-t variables with 4 degrees of freedom, as a normal over the root of a Gamma."""
    normal_key, gamma_key = jax.random.split(key)
    shape = 4096 // divisor, _ROWS_PER_FIT
    precision = jax.random.exponential(gamma_key, (2, *shape)).mean(0)
    return (3 + 2 * jax.random.normal(normal_key, shape) * lax.rsqrt(precision),)


def fit_student_lbfgs(x):
    def compute_loss(params):
        return -stats.t.logpdf(x, jnp.exp(params[0]), params[1], jnp.exp(params[2])).mean()

    def is_unconverged(carry):
        step, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        has_large_gradient = jnp.linalg.norm(gradient) > _GRADIENT_TOLERANCE
        return (step == 0) | ((step < _MAX_STEPS) & has_large_gradient)

    def run_step(carry):
        params, state = carry
        loss, gradient = optax.value_and_grad_from_state(compute_loss)(params, state=state)
        updates, state = optimizer.update(
            gradient, state, params, value=loss, grad=gradient, value_fn=compute_loss
        )
        return params + updates, state

    optimizer = optax.lbfgs()
    start = jnp.stack([jnp.ones((), x.dtype), x.mean(), jnp.log(x.std())])
    return compute_loss(lax.while_loop(is_unconverged, run_step, (start, optimizer.init(start)))[0])


def fit_batch(family, batch):
    return jax.vmap(lambda x: ji.fit(family, x).loss)(batch)


_EM_SHAPES = [(1 << 20, 32, 16), (1 << 20, 64, 64, True)]

WORKLOADS = {
    **{f"em-step-{format_shape(*shape)}": define_em_step(*shape) for shape in _EM_SHAPES},
    "fit-mixture-full-1M-d16-k16": Workload(
        make_clusters, fit_mixture, {"einsum": fit_mixture_einsum}
    ),
    "fit-gamma-100000x500": Workload(
        make_gamma_batch, partial(fit_batch, ji.Gamma), {"Newton": jax.vmap(fit_gamma_newton)}
    ),
    "fit-student-4096x500": Workload(
        make_student_batch, partial(fit_batch, ji.StudentT), {"optax": jax.vmap(fit_student_lbfgs)}
    ),
}
