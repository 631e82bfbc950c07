"""A generative classifier, with one density per class."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinfo._core.arrays import Numbers, compute_dtype, is_traced
from jaxinfo._core.checks import ConvergenceWarning, mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.pytrees.node import PyTreeNode
from jaxinfo._core.tables.categories import encode_categories, read_categories
from jaxinfo._core.tables.labels import check_columns, get_axis_labels, get_column_labels
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels.categorical import CategoricalParams, PerClass, normalize_rows
from jaxinfo._kernels.gaussian.triangular import diagonal
from jaxinfo._solver.problem import Status
from jaxinfo.decision.actions import bayes_decision
from jaxinfo.decision.posteriors import as_classes
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.gaussian import Gaussian
from jaxinfo.distributions.interval import Interval
from jaxinfo.distributions.mixture import Mixture
from jaxinfo.estimate._data.reading import Samples, check_paired, read_columns
from jaxinfo.fitting.data.model import ModelLike, get_components
from jaxinfo.fitting.data.sample import check_weights, read_weights
from jaxinfo.fitting.mle.fit import fit
from jaxinfo.fitting.result import FitResult, warn_unless_converged
from jaxinfo.measures.operands import Operand

_MAX_UNGROUPED_ROW_READS = 5_000_000


type Missing = Literal["propagate", "marginalize"]


class Classifier(PyTreeNode):
    """P(k | x) ∝ prior(k)·densityₖ(x), as a pytree. `fit_classifier` makes one from data.

    Args:
        prior: the probability of each class.
        densities: a distribution with one batch axis, with one element per class.
        classes: their names, by default the labels of a pandas `prior`, or 0, 1, ...

    Example:
        >>> model = ji.decision.Classifier([0.5, 0.5], ji.Normal([0, 2], 1))
        >>> print(model.posterior(1.0).probs)
        [0.5 0.5]
    """

    prior: Classes
    densities: Distribution
    classes: tuple[Any, ...]
    column_names: tuple[Any, ...] | None
    # These two are stored only where they differ from their defaults.
    categories: tuple[Any, ...] | None = None
    missing: Missing = "propagate"

    def __init__(
        self, prior: Operand, densities: Distribution, classes: Sequence[Any] | None = None
    ):
        weights = as_classes(prior, "prior")
        labels = get_axis_labels(prior, -1)
        default_names = tuple(range(weights.num_classes) if labels is None else labels)
        names = default_names if classes is None else tuple(classes)
        if labels is not None and default_names != names:
            raise ValueError(
                f"`prior` has the labels {default_names}. Reindex it to the classes, {names}."
            )
        shapes = getattr(densities, "batch_shape", None), (len(names),)
        if weights.batch_shape or set(shapes) != {(weights.num_classes,)}:
            raise ValueError(
                f"`prior` must be one distribution over {weights.num_classes} classes, with as "
                "many `classes`, and `densities` a distribution with that batch shape."
            )
        self._store({"prior": weights, "densities": densities}, classes=names, column_names=None)

    def posterior(self, x: Numbers) -> Categorical:
        """P(class | x) for each point. A point that no class can produce gives a padding row."""
        return _compute_posterior(self.prior, self.densities, self._read(x), self.missing)

    def predict(self, x: Numbers) -> np.ndarray:
        """The name of each point's most probable class. Runs on the host."""
        choices = np.asarray(bayes_decision(self.posterior(x)))
        if (choices < 0).any():
            raise ValueError("`x` has a point that is missing, or that no class can produce.")
        return np.asarray(self.classes)[choices]

    def novelty(self, x: Numbers, *, base: Numbers | None = None) -> Float[Array, "*points"]:
        """−log p(x), which is high for a point unlike every class's training rows."""
        log_joint = _compute_log_joint(self.prior, self.densities, self._read(x), self.missing)
        return convert_log_base(-jax.nn.logsumexp(log_joint, -1), base)

    def _read(self, x: Numbers) -> Array:
        if self.categories is not None and not (isinstance(x, jax.Array) or is_traced(x)):
            check_columns(x, "x", self.column_names)
            x = encode_categories(x, self.categories)
        mixture = Mixture.unchecked(mixing=self.prior, components=self.densities)
        points = mixture.with_columns(self.column_names).read_points(x)
        is_single_column = not mixture.event_shape and points.shape[1:] == (1,)  # as `fit` takes
        return points[:, 0] if is_single_column else points


@defer_checks
def fit_classifier(
    model: ModelLike,
    data: Numbers,
    labels: Samples,
    *,
    prior: Operand = None,
    weights: Numbers | None = None,
    **options: Any,
) -> Classifier:
    """Fit a density to each class's rows. Runs on the host, since `labels` may be text.

    If a column is constant within a class, that class is fitted again with the whole data set
    added, at the total weight of one row.

    Args:
        model: as for `fit`; so are `data`, `weights` and `options`. The classifier reads new points
            with the same categories and the same `missing` option.
        labels: shape `(rows,)`. The classes are sorted.
        prior: by default the classes' fractions of the rows.

    Returns:
        The `Classifier`.

    Raises:
        TypeError: if `data` is an `Interval`.
        ValueError: if an argument is traced, `labels` is not one column, or a class has no weight.

    Example:
        >>> model = ji.decision.fit_classifier(ji.Normal, [1, 2, 8, 9], ["low", "low", "up", "up"])
        >>> print(model.predict([0, 7]))
        ['low' 'up']
    """
    if isinstance(data, Interval):
        raise TypeError("`data` must be exact values: a `Classifier` does not take an `Interval`.")
    if is_traced((data, labels, weights)):
        raise ValueError("`fit_classifier` runs on the host. Under a trace, build a `Classifier`.")
    if read_columns(labels, "labels", discrete=True).width != 1:
        raise ValueError("`labels` must be one column.")
    try:
        distinct, codes = np.unique(np.ravel(labels), return_inverse=True)
    except TypeError as error:
        raise TypeError(f"`labels` must be of one sortable type, but {error}.") from None
    is_nanoseconds = distinct.dtype in ("M8[ns]", "m8[ns]")  # which `tolist` makes integers
    names = list(distinct) if is_nanoseconds else distinct.tolist()
    row_weights = read_weights(weights, len(codes), compute_dtype(data))
    check_weights(row_weights, weights)
    check_paired(data=data, labels=labels, weights=weights)
    counts = (
        np.ones(len(codes), compute_dtype(data)) if weights is None else np.asarray(row_weights)
    )
    class_fractions = np.bincount(codes, counts) / counts.sum(dtype=float)
    if not class_fractions.all():
        raise ValueError(f"`weights` are all 0 in the class {names[class_fractions.argmin()]!r}.")

    fit_data = partial(fit, model, data, **options)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = list(_fit_each_class(fit_data, codes, counts))
    for result in fits:
        if result.status != Status.FLOORED:  # then all classes are floored equally
            warn_unless_converged(result)
    class_densities = (result.distribution.with_columns(None) for result in fits)
    densities = jax.tree.map(lambda *leaves: jnp.stack(leaves), *class_densities)
    classifier = Classifier(class_fractions if prior is None else prior, densities, names)
    if (categories := read_categories(data)) is not None:
        classifier = classifier.with_static(categories=categories)
    if options.get("missing") == "marginalize":
        classifier = classifier.with_static(missing="marginalize")
    return classifier.with_static(column_names=get_column_labels(data))


def _fit_each_class(
    fit_data: Callable[..., Any],
    codes: Int[np.ndarray, " rows"],
    counts: Float[np.ndarray, " rows"],
) -> Iterator[FitResult]:
    class_count = codes.max() + 1
    # A fit by groups reads each row once, not once per class, but takes longer to compile.
    is_grouped = class_count * len(codes) > _MAX_UNGROUPED_ROW_READS
    grouped = fit_data(weights=counts, groups=codes) if is_grouped else None
    for index in range(class_count):
        class_weights = counts * (codes == index)
        result = fit_data(weights=class_weights) if grouped is None else grouped.group(index)
        if result.status == Status.FLOORED:
            result = fit_data(
                weights=class_weights
                + counts / counts.sum() * class_weights[class_weights > 0].mean()
            )
        yield result


@compiled("missing")
def _compute_posterior(
    prior: Classes, densities: Distribution, x: Array, missing: Missing
) -> Categorical:
    class_densities = get_components(densities).simplify()
    if isinstance(class_densities, Gaussian) and class_densities.event_shape:
        # A column modeled equally by all classes adds a common term that could absorb the others.
        loc, tril = (
            a.reshape(-1, *a.shape[a.ndim - n :])
            for a, n in ((class_densities.loc, 1), (class_densities.factor().tril, 2))
        )
        scale = diagonal(tril)
        is_correlated = jnp.abs(jnp.tril(tril, -1)) > 1e-6 * scale[..., None]
        is_equal = (loc == loc[0]) & (jnp.abs(scale / scale[0] - 1) < 1e-4)
        is_uninformative = is_equal.all(0) & ~(is_correlated | is_correlated.mT).any((0, 1))
        x = jnp.where(is_uninformative & jnp.isfinite(x), loc[0], x)
    log_joint = _compute_log_joint(prior, densities, x, missing)
    return Categorical.unchecked(logits=normalize_rows(CategoricalParams(log_joint)).log_probs)


@compiled("missing")
def _compute_log_joint(
    prior: Classes, densities: Distribution, x: Array, missing: Missing
) -> PerClass:
    points = jnp.expand_dims(x, -1 - len(densities.event_shape))
    log_likelihoods = densities.log_prob(points, missing=missing)
    return mask_invalid(prior.class_log_probs() + log_likelihoods, prior.is_valid(), 1)
