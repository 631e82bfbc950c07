"""The normalized form of the `model` and `fixed` arguments of `fit`."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinfo._core.arrays import Data, Numbers, Shape, as_float
from jaxinfo._core.constraints import Constraint, simplex
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.jit import compiled
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.modified import (
    ModifiedDistribution,
    ModifiedFamily,
    get_family_name,
)
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.empirical import Atoms
from jaxinfo.distributions.independent import Independent
from jaxinfo.distributions.mixture import Mixture, MixtureFamily

Family = type[Distribution] | ModifiedFamily
ModelLike = Family | MixtureFamily | Distribution
Fixed = Mapping[str, Numbers] | Iterable[str] | str | None


class Model(Record):
    """A family or mixture to fit, with its initial and fixed values.

    Attributes:
        template: an unbatched instance of the family, or of the components' family.
        start: the user's initial distribution, if any.
        fixed: the non-trainable parameters, by the names that the user gave.
        count: the number of components, or None for no mixture.
    """

    template: Distribution
    start: Distribution | None
    fixed: dict[str, Array]
    count: int | None = static()
    row_shape: Shape = static()
    dtype: Any = static()

    def get_result_shapes(self) -> Distribution:
        return jax.eval_shape(_build_example, self)


@compiled()
def _build_example(model: Model) -> Distribution:
    if model.start is not None:
        return normalize_start(model.start, model.dtype)
    rows, weights = jnp.ones((2, *model.row_shape), model.dtype), jnp.ones(2, model.dtype)
    component = fit_hooks.estimate(model.template, rows, weights)
    if model.count is None:
        return component
    components = jax.tree.map(lambda x: jnp.stack([x] * (model.count or 1)), component)
    return build_mixture(jnp.ones(model.count, model.dtype), components)


def build_mixture(weights: Array, components: Distribution) -> Mixture:
    mixing = Categorical.unchecked(probs=weights / weights.sum())
    return Mixture.unchecked(mixing=mixing, components=components)


def get_mixing_probs(mixture: Mixture) -> Array:
    """Return the weights of a result of `build_mixture`, which are already normalized."""
    return mixture.mixing.parameters["probs"]


def normalize_start(d: Distribution, dtype: Any) -> Distribution:
    """Convert `d` to the parameterization of the iterates, with no matrix shared by components."""
    d = jax.tree.map(lambda leaf: leaf.astype(dtype), d).broadcast_to((), keep_shared=False)
    if isinstance(d, Mixture):
        d = build_mixture(d.mixing.class_probs(), d.components)
    return fit_hooks.displaced(d, jax.tree.map(jnp.zeros_like, d.unconstrain()))


def check_start(start: Distribution, name: str) -> None:
    if start.batch_shape:
        raise ValueError(
            f"`{name}` must be one distribution, but its batch shape is {start.batch_shape}. Use "
            "jax.vmap for many fits, or `Independent` to make the batch an event."
        )


def get_components(d: Distribution) -> Distribution:
    """Return the components of a mixture, or else `d` itself."""
    return d.components if isinstance(d, Mixture) else d


def unwrap_distribution(d: Distribution) -> Distribution:
    """Return the distribution inside any `Mixture` and `Independent` wrappers."""
    if isinstance(d, Mixture):
        return unwrap_distribution(d.components)
    return unwrap_distribution(d.base) if isinstance(d, Independent) else d


def get_parameter_owners(d: Distribution) -> dict[str, Distribution]:
    """Map each name that `fixed` accepts to the nested distribution that has that parameter."""
    d = unwrap_distribution(d)
    inner = get_parameter_owners(d.base) if isinstance(d, ModifiedDistribution) else {}
    return inner | dict.fromkeys(d.parameter_constraints(), d)


def get_constraints(component: Family | Distribution) -> dict[str, Constraint]:
    if not isinstance(component, Distribution):
        return component.parameter_constraints()
    return {
        name: d.parameter_constraints()[name] for name, d in get_parameter_owners(component).items()
    }


def get_parameter_leaves(d: Distribution) -> dict[str, Array]:
    return {
        name: x.parameters[name]
        for name, x in get_parameter_owners(d).items()
        if name in x.parameters
    }


def with_fixed(d: Distribution, fixed: dict[str, Array]) -> Any:
    for name, value in fixed.items():
        d = fit_hooks.with_parameter(d, name, value)[0]
    return d


def count_parameters(d: Distribution, fixed: Iterable[str] = ()) -> int:
    if isinstance(d, Mixture):
        weights = 0 if "weights" in fixed else d.mixing.num_classes - 1
        return weights + count_parameters(d.components, fixed)
    total = 0
    for name, leaf in d.parameters.items():
        if isinstance(leaf, Distribution):
            total += count_parameters(leaf, fixed)
        elif (constraint := d.parameter_constraints()[name]).to_free and name not in fixed:
            length = leaf.shape[-1] if constraint.event_ndim else 1
            total += leaf.size // length**constraint.event_ndim * constraint.dimension(length)
    return total


def _get_component_family(model: ModelLike) -> Family | Distribution:
    component = model.family if isinstance(model, MixtureFamily) else model
    if isinstance(component, ModifiedFamily):
        _get_component_family(component.family)
        return component
    if issubclass(component if isinstance(component, type) else type(component), Atoms):
        raise TypeError("There is nothing to fit: `Empirical(data, weights)` is its own optimum.")
    if isinstance(component, type) and issubclass(component, Independent | ModifiedDistribution):
        return component.template(jnp.zeros(0), {})
    if isinstance(component, Distribution):
        check_start(component, "model")
        return get_components(component)
    is_family = isinstance(component, type) and issubclass(component, Distribution)
    if component is Mixture or not is_family:
        raise TypeError(
            "`model` must be a family such as ji.Normal, a mixture of one such as "
            f"ji.Mixture.of(ji.Normal, 2), or a distribution to start from, not {model!r:.80}."
        )
    return component


def get_row_ndim_and_name(model: ModelLike) -> tuple[int, str]:
    """Return the event rank and the name of the family, or of a mixture's component family."""
    component = _get_component_family(model)
    if isinstance(component, Distribution):
        return len(component.event_shape), get_family_name(component)
    return fit_hooks.traits(component).row_ndim, get_family_name(component)


def read_model(model: ModelLike, fixed: Fixed, data: Data, data_name: str = "data") -> Model:
    start = model if isinstance(model, Distribution) else None
    component: Any = _get_component_family(model)
    values = _read_fixed(fixed, start, component, data)
    count = model.count if isinstance(model, MixtureFamily) else None
    if not isinstance(component, Distribution):
        template = fit_hooks.template(component, data, values)
    elif component.event_shape != data.shape[1:]:
        raise ValueError(
            f"`model` has events of shape {component.event_shape}, but the rows of `{data_name}` "
            f"have shape {data.shape[1:]}. Rows go on the first axis."
        )
    elif isinstance(start, Mixture):
        count = start.mixing.num_classes
        components = component.broadcast_to((count,), keep_shared=False)
        template = jax.tree.map(lambda leaf: leaf[0], components)
    else:
        template = component
    template = jax.tree.map(lambda leaf: leaf.astype(data.dtype), template)
    # Treat truncation bounds as fixed parameters, so that they are rescaled and differentiable.
    for name, d in get_parameter_owners(start or template).items():
        if isinstance(d, ModifiedDistribution) and not d.parameter_constraints()[name].to_free:
            if name in values and isinstance(fixed, Mapping):
                raise ValueError(f"Give {name!r} to the model itself, and not in `fixed`.")
            values[name] = d.parameters[name].astype(data.dtype)
    start = None if start is None else start.with_columns(None)
    return Model(template.with_columns(None), start, values, count, data.shape[1:], data.dtype)


def _read_fixed(
    fixed: Fixed, start: Distribution | None, component: Family | Distribution, data: Data
) -> dict[str, Array]:
    names = [fixed] if isinstance(fixed, str) else list(() if fixed is None else fixed)
    family_constraints = get_constraints(component)
    allowed = family_constraints | {"weights": simplex}
    if unknown := [name for name in names if name not in allowed]:
        raise ValueError(
            f"`fixed` names {unknown}, but {get_family_name(component)} has "
            f"{list(family_constraints)}."
        )
    if not isinstance(fixed, Mapping):
        if names and start is None:
            raise ValueError(
                f"`fixed` needs values, as in {{{names[0]!r}: ...}}, unless `model` is a "
                "distribution to take them from."
            )
        fixed = {k: getattr(start and get_parameter_owners(start).get(k, start), k) for k in names}
    values = {name: as_float(fixed[name], name, data.dtype) for name in names}
    for name, value in values.items():
        if value.ndim >= allowed[name].event_ndim or allowed[name].event_ndim == 2:
            allowed[name].check(value, name)
        else:  # a scalar that broadcasts over the event
            allowed[name].check(value[None], name)
    return values
