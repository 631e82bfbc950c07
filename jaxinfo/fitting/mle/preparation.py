"""Building the likelihood that `fit` maximizes from a model and raw rows."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxinfo._core.arrays import Data
from jaxinfo._core.numerics.moments import compute_mean_and_std
from jaxinfo._core.tracing.closures import TracedFunction
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._solver.problem import Options
from jaxinfo.distributions import fit_hooks
from jaxinfo.distributions._shared.modified import get_family_name
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.gamma import Gamma
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.distributions.normal import DiagonalNormal, IsotropicNormal, Normal
from jaxinfo.distributions.zero_inflated import ZeroInflated
from jaxinfo.fitting.data.incomplete import Censored, Incomplete, PartiallyObserved, get_points
from jaxinfo.fitting.data.model import Model, get_constraints, get_parameter_leaves
from jaxinfo.fitting.data.sample import RawSample, Sample, is_out_of_support, sanitize_sample
from jaxinfo.fitting.data.units import Units
from jaxinfo.fitting.likelihood import maximize_likelihood
from jaxinfo.fitting.mle.family import FamilyLikelihood, Method
from jaxinfo.fitting.mle.incomplete_likelihoods import CensoredLikelihood, MissingDataLikelihood
from jaxinfo.fitting.result import FitResult

# Their estimates are exact, but their mixtures have faster solvers than `EM`.
_EXACT_FAMILIES = Gamma, Normal, DiagonalNormal, IsotropicNormal
_MAX_SHORT_FIT_ELEMENTS = 1 << 14
_MAX_SHORT_SEARCH_ELEMENTS = 1 << 20  # of the data, times the components and the restarts


def choose_method(model: Model, rows: Data | Incomplete, needs_gradients: bool = False) -> Method:
    """Return the first applicable method. A prior, an optimizer or censoring needs gradients."""
    needs_gradients |= isinstance(rows, Censored)
    traits, constraints = fit_hooks.traits(model.template), get_constraints(model.template)
    has_fixed_estimate = any(
        constraints[name].to_free
        for name in model.fixed
        if name not in ("weights", *traits.may_fix)
    )
    if traits.smoothness == "jumping" and needs_gradients:
        raise ValueError(
            f"The likelihood of {get_family_name(model.template)} jumps at each data point, so it "
            "takes no `log_prior`, `optimizer` or `Interval`, which need gradients."
        )
    if needs_gradients or (has_fixed_estimate and traits.smoothness != "jumping"):
        return "descent"
    if traits.estimate_is_exact:
        return "closed form" if model.count is None else "EM"
    if model.fixed:
        return "descent"
    base = model.template.base if isinstance(model.template, ZeroInflated) else model.template
    if type(base) in _EXACT_FAMILIES and model.count is None and not isinstance(rows, Incomplete):
        return "closed form"
    return "Gaussian EM" if isinstance(model.template, Gaussian) else "descent"


def clean_sample(template: Distribution, raw: RawSample) -> Sample:
    def is_in_range(sample: Sample) -> Bool[Array, " rows"]:
        rows = get_points(sample.rows)
        mean, std = compute_mean_and_std(*lax.stop_gradient((rows, sample.weights)))
        return (jnp.abs(rows - mean) <= 1e3 * std).all(axes)

    if isinstance(raw.rows, Incomplete):
        raw = replace(raw, rows=raw.rows.impute(template, raw.get_row_weights()))
    points = get_points(raw.rows)
    axes = tuple(range(1, points.ndim))
    return sanitize_sample(
        raw, ~is_out_of_support(template, points, None).any(axes), points.dtype, is_in_range
    )


StandardizedData = tuple[Sample, Data | Incomplete, Units]


def convert_to_standard_units(template: Distribution, sample: Sample) -> StandardizedData:
    """Return the sample in standard units, its original rows, and the units."""
    units = Units.of(template, sample)
    return replace(sample, rows=units.standardize(sample.rows)), sample.rows, units


@compiled(fast_compile=True)
def standardize_sample(template: Distribution, raw: RawSample) -> StandardizedData:
    return convert_to_standard_units(template, clean_sample(template, raw))


@compiled(fast_compile=True)
def _standardize_fixed_leaves(model: Model, units: Units) -> dict[str, Array]:
    d, names = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), model.get_result_shapes()), []
    for name, value in model.fixed.items():
        d, leaf = fit_hooks.with_parameter(d, name, value)
        names.append(leaf)
    d = units.to_standard(d)
    weights = {"weights": d.mixing.class_probs()} if isinstance(d, Mixture) else {}
    return {name: (get_parameter_leaves(d) | weights)[name] for name in names}


def make_family_likelihood(
    model: Model,
    standard: StandardizedData,
    log_prior: TracedFunction | None,
    has_optimizer: bool = False,
    key: PRNGKeyArray | None = None,
    restarts: int = 1,
) -> FamilyLikelihood:
    sample, rows, units = standard
    fixed = _standardize_fixed_leaves(model, units) if model.fixed else {}
    method = choose_method(model, rows, has_optimizer or log_prior is not None)
    likelihood_class = {Censored: CensoredLikelihood, PartiallyObserved: MissingDataLikelihood}.get(
        type(rows), FamilyLikelihood
    )
    return likelihood_class(sample, log_prior, model, rows, units, fixed, key, method, restarts > 1)


def is_short_fit(model: Model, raw: RawSample, options: Options) -> bool:
    """Whether dispatch would outweigh the work, so that an eager call should run one program."""
    if options.optimizer is not None or isinstance(raw.rows, Censored):
        return False
    rows, method = get_points(raw.rows), choose_method(model, raw.rows)
    if options.restarts > 1:
        work = (model.count or 1) * options.restarts * rows.size
        return work <= _MAX_SHORT_SEARCH_ELEMENTS and method == "Gaussian EM"
    is_quick = method == "closed form" or (
        model.count is None
        and rows.ndim == 1
        and fit_hooks.has_scaled_steps(model.template)
        and not isinstance(model.template, Gaussian)
    )
    return is_quick and rows.size <= _MAX_SHORT_FIT_ELEMENTS


@compiled(fast_compile=True)
def fit_sample(
    model: Model,
    raw: RawSample,
    prior: TracedFunction | None,
    key: PRNGKeyArray | None,
    options: Options,
) -> FitResult:
    """Run all the stages of a fit as one program, with no checks."""
    settings = options.optimizer is not None, key, options.restarts
    return maximize_likelihood(
        make_family_likelihood(model, standardize_sample(model.template, raw), prior, *settings),
        options,
    )
