"""The Fisher information of a distribution."""

import math

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinfo._core.checks import as_key, mask_invalid
from jaxinfo._core.tracing.automatic_axes import with_automatic_axes
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.tracing.varying_axes import cast_varying_like
from jaxinfo._kernels.loops.items import map_items
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.registry import ClosedForm
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.empirical import Atoms
from jaxinfo.fitting.data.model import unwrap_distribution
from jaxinfo.measures.closed_forms import find_kl
from jaxinfo.measures.monte_carlo import check_sample_count

Information = Float[Array, "*batch parameters parameters"]

_MAX_PARAMETERS = 5000


@with_automatic_axes
def fisher_information(
    d: Distribution, *, key: PRNGKeyArray | None = None, num_samples: int = 16_384
) -> Information:
    """Return E[s·sᵀ] for one observation, where s is the score: the gradient of `d.log_prob`.

    The parameters are the trainable leaves as given, flattened in order: (loc, scale) for a
    `Normal`. The result is exact for `StudentT`, and for a family with a closed-form KL to itself,
    including a registered one. Otherwise, as for a mixture, it is a Monte Carlo estimate.

    Args:
        d: a distribution or a batch of them.
        key: a PRNG key for the Monte Carlo estimate. By default a fixed one.
        num_samples: the sample count of that estimate.

    Returns:
        An array of shape `(*batch, parameters, parameters)`.

    Raises:
        ValueError: If the support of `d` depends on its parameters, or it has over 5,000 of them.

    Example:
        >>> print(ji.fisher_information(ji.Normal(0.0, 0.5)).diagonal())
        [4. 8.]
    """
    if not isinstance(d, Distribution):
        raise TypeError(f"`d` must be a distribution, not {type(d).__name__}.")
    check_regular(d, "no Fisher information")
    shapes = jax.tree.leaves(jax.eval_shape(lambda d: d.unconstrain(), d))
    check_parameter_count(sum(x.size for x in shapes) // max(math.prod(d.batch_shape), 1), "d")
    key = None if key is None else as_key(key)
    return _compute_fisher_information(d, key, find_kl(d, d), check_sample_count(num_samples))


def check_parameter_count(size: int, name: str) -> None:
    if size > _MAX_PARAMETERS:
        raise ValueError(
            f"`{name}` has {size:,} trainable parameters, but a dense Hessian may have at most "
            f"{_MAX_PARAMETERS:,} rows. For the errors of a fit, use `bootstrap`."
        )


def check_regular(d: Distribution, consequence: str) -> None:
    component = unwrap_distribution(d)
    if isinstance(component, Atoms) or fit_hooks.traits(component).smoothness == "jumping":
        name = type(component).__name__
        raise ValueError(
            f"The support of {name} depends on its parameters, so it has {consequence}."
        )


def _format_path(path: tuple[jax.tree_util.GetAttrKey | jax.tree_util.DictKey, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


@compiled("kl", "count")
def _compute_fisher_information(
    d: Distribution, key: PRNGKeyArray | None, kl: ClosedForm | None, count: int
) -> Information:
    def compute_unbatched(d: Distribution) -> Information:
        if (closed_form := fit_hooks.known_fisher_information(d)) is not None:
            return closed_form
        trainable = {_format_path(path) for path, _ in jax.tree.leaves_with_path(d.unconstrain())}
        leaves, structure = jax.tree.flatten_with_path(d)
        params, unravel = ravel_pytree(
            [x if _format_path(path) in trainable else None for path, x in leaves]
        )

        def rebuild(vector: Array) -> Distribution:
            pairs = zip(unravel(vector), leaves, strict=True)
            return jax.tree.unflatten(structure, [old if x is None else x for x, (_, old) in pairs])

        if kl is not None:
            return jax.hessian(lambda vector: kl(d, rebuild(vector)))(params)
        points, weights, log_values = d.sample_weighted(
            jax.random.key(0) if key is None else key, count, True
        )
        jvp = jax.linearize(
            lambda vector: rebuild(vector).log_prob_of_samples(points, log_values), params
        )[1]
        vjp = jax.linear_transpose(jvp, params)
        return map_items(
            lambda v: vjp(jvp(v) * weights / len(weights))[0],
            cast_varying_like(jnp.eye(len(params), dtype=params.dtype), params),
        )

    mapped = compute_unbatched
    for _ in d.batch_shape:
        mapped = jax.vmap(mapped)
    upcast = jax.tree.map(lambda leaf: leaf.astype(d.float_type), d)
    return mask_invalid(
        mapped(upcast.broadcast_to(d.batch_shape, keep_shared=False)), d.is_valid(), 2
    )
