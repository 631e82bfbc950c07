"""Ranking several models of the same data."""

import contextlib
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from jaxinfo._core.arrays import Numbers, read_numbers
from jaxinfo._core.checks import check_choice
from jaxinfo._core.tables.text_table import format_text_table
from jaxinfo._solver.problem import Status
from jaxinfo.distributions._shared.modified import get_family_name, is_family
from jaxinfo.distributions._shared.periodic import is_within_period
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.interval import Interval
from jaxinfo.fitting.data.model import ModelLike
from jaxinfo.fitting.result import FitResult, warn_unless_converged
from jaxinfo.fitting.selection.criteria import CRITERIA, Criterion, fit_candidate, has_likelihood
from jaxinfo.fitting.selection.goodness import (
    ValueCounts,
    ks_distance,
    read_counts,
    rounded_log_likelihood,
)

_STALLED_REASON = (
    "The fit stalled before reaching a maximum. The likelihood may have none, as when a density "
    "is unbounded at tied values or at a bound of its support."
)
_ROUNDED_NOTE = "Scored by the probability of lying within ½ of each value, and not by density."
_NOT_COMPARABLE_REASON = "A density cannot be ranked against the probabilities of the other models."
_WRAPS_DATA_REASON = (
    "The data spans more than its period, so its density integrates to more than 1 over the data's "
    "range. If the data are angles, reduce them modulo the period."
)


@dataclass(frozen=True)
class Entry:
    """One row of a `Comparison`. `ks` is NaN for vectors, intervals, and a family with no CDF."""

    name: Any
    result: FitResult
    aic: float
    bic: float
    ks: float = np.nan
    note: str = ""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table, and `comparison[name]` is one row.

    Attributes:
        entries: the ranked models, best first, each with `name`, `result`, `aic`, `bic`, `ks`
            and `note`.
        excluded: the reason for each model that is not ranked, by name.
    """

    entries: list[Entry]
    excluded: dict[Any, str]

    @property
    def results(self) -> list[FitResult]:
        """The fits of the ranked models, best first."""
        return [entry.result for entry in self.entries]

    @property
    def names(self) -> list[Any]:
        """The names of the ranked models, best first."""
        return [entry.name for entry in self.entries]

    @property
    def best(self) -> FitResult:
        """The fit of the best model."""
        return self.entries[0].result

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __getitem__(self, name: Any) -> Entry:
        if name not in self.names:
            raise KeyError(self.excluded.get(name, f"`name` must be one of {self.names}."))
        return self.entries[self.names.index(name)]

    def __repr__(self) -> str:
        min_aic = min(entry.aic for entry in self.entries)
        rows = [["model", "parameters", "AIC", "ΔAIC", "BIC", "KS"]]
        for x in self.entries:
            assert x.result.problem is not None
            criteria = (f"{value:.1f}" for value in (x.aic, x.aic - min_aic, x.bic))
            distance = "" if np.isnan(x.ks) else f"{x.ks:.3f}"
            rows.append([str(x.name), str(x.result.problem.num_parameters), *criteria, distance])
        has_distances = any(row[-1] for row in rows[1:])
        table = format_text_table(rows if has_distances else [row[:-1] for row in rows])
        notes = _format_notes({x.name: x.note for x in self.entries if x.note}, "")
        return "\n".join(
            [table, *map(_wrap_note, notes + _format_notes(self.excluded, "Not ranked: "))]
        )


def _wrap_note(note: str) -> str:
    return textwrap.fill(note, 100, subsequent_indent="    ")


def _format_notes(texts: dict[Any, str], prefix: str) -> list[str]:
    """Return one line for each distinct text, preceded by the names that share it."""
    names: dict[str, list[str]] = {}
    for name, text in texts.items():
        names.setdefault(text, []).append(str(name))
    return [f"{prefix}{', '.join(group)}. {text}" for text, group in names.items()]


def compare(
    models: Iterable[ModelLike] | Mapping[Any, ModelLike],
    data: Numbers,
    *,
    criterion: Criterion = "aic",
    **options: Any,
) -> Comparison:
    """Fit each model to `data`, and rank the fits by AIC. This runs on the host.

    The table also has the BIC and the Kolmogorov–Smirnov distance, the maximum difference between
    the fitted and empirical CDFs. A model that rejects the data, or whose fit collapsed, was
    floored or stalled, is excluded with its reason. If any model is discrete, densities are scored
    by their probability mass within ½ of each value. A periodic model is ranked against others only
    if the data spans at most one period.

    Args:
        models: a list of anything that `fit` takes, or a dict of such by name.
        data: as for `fit`.
        criterion: "aic" or "bic", to rank by.
        **options: for every call of `fit`, such as `weights`.

    Returns:
        A `Comparison`.

    Raises:
        ValueError: If `models` is empty, or every model is excluded.
        TypeError: If the call is traced, or `options` has `groups`.

    Example:
        >>> waits = np.random.default_rng(0).gamma(2.0, 10.0, 200)
        >>> comparison = ji.compare([ji.Normal, ji.Exponential, ji.Gamma], waits)
        >>> comparison.names
        ['Gamma', 'Exponential', 'Normal']
    """
    check_choice(criterion, "criterion", CRITERIA)
    candidates, excluded = {}, {}
    for name, model in _index_by_name(models).items():
        try:
            result = fit_candidate(model, data, options)
        except ValueError as error:
            excluded[name] = str(error)
            continue
        if reason := _get_exclusion_reason(result):
            excluded[name] = reason
        else:
            note = "" if result.converged else result.message
            candidates[name] = Entry(name, result, float(result.aic), float(result.bic), note=note)
    for name in _find_wrapping_models(candidates, data, options.get("weights")):
        excluded[name] = _WRAPS_DATA_REASON
        del candidates[name]
    entries = _make_comparable(candidates, data, options.get("weights"))
    excluded |= {name: _NOT_COMPARABLE_REASON for name in candidates if name not in entries}
    if not entries:
        raise ValueError("\n".join(["None of `models` fits `data`.", *_format_notes(excluded, "")]))
    ranked = sorted(entries.values(), key=lambda entry: getattr(entry, criterion))
    warn_unless_converged(ranked[0].result)
    return Comparison(ranked, excluded)


def _get_exclusion_reason(result: FitResult) -> str:
    """Return why the likelihood of `result` is unreliable, or the empty string."""
    if int(result.status) == Status.STALLED:
        return _STALLED_REASON
    return "" if has_likelihood(result) and int(result.status) != Status.FLOORED else result.message


def _get_model_name(model: Any) -> str:
    return get_family_name(model) if is_family(model) else str(model)


def _index_by_name(models: Any) -> dict[Any, ModelLike]:
    if isinstance(models, str | Distribution) or not isinstance(models, Iterable):
        raise TypeError(
            "`models` must be a list such as [ji.Gamma, ji.Weibull], or a dict by name."
        )
    if isinstance(models, Mapping):
        named = dict(models)
    else:
        named, name_counts = {}, Counter[str]()
        for model in models:
            name_counts[name := _get_model_name(model)] += 1
            named[name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"] = model
    if not named:
        raise ValueError("`models` is empty.")
    return named


def _get_exact_values(data: Numbers | Interval) -> Numbers:
    """Return the exactly observed values, with NaN for each censored row."""
    if not isinstance(data, Interval):
        return data
    low, high = read_numbers(data.low, "low"), read_numbers(data.high, "high")
    return np.where(low == high, low, np.nan)


def _find_wrapping_models(
    entries: dict[Any, Entry], data: Numbers | Interval, weights: Numbers | None
) -> list[Any]:
    """Return the periodic models that identify data values which another model keeps distinct."""
    periods = {name: x.result.distribution.period for name, x in entries.items()}
    periods = {name: np.asarray(np.inf if x is None else x) for name, x in periods.items()}
    if all(np.allclose(a, b) for a, b in pairwise(periods.values())):
        return []
    parts = (data.low, data.high) if isinstance(data, Interval) else (data,)
    values = np.stack(np.broadcast_arrays(*(np.asarray(read_numbers(x, "data")) for x in parts)))
    values = np.ma.masked_invalid(values[:, read_counts(weights, values.shape[1]) > 0])
    span = np.ma.filled(values.max((0, 1)) - values.min((0, 1)), 0)
    return [name for name, x in periods.items() if not is_within_period(0, span, x).all()]


def _make_comparable(
    entries: dict[Any, Entry], data: Numbers | Interval, weights: Numbers | None
) -> dict[Any, Entry]:
    """Return entries whose likelihoods are comparable: all densities or all probabilities."""
    fitted = {name: x.result.distribution for name, x in entries.items()}
    discrete = {name: entries[name] for name, d in fitted.items() if d.is_discrete}
    if not fitted or any(d.event_shape for d in fitted.values()):
        return discrete or entries
    exact = ValueCounts.of(_get_exact_values(data), weights)
    if not discrete and 0 in exact.values:
        with_atoms = {name: entries[name] for name, d in fitted.items() if d.has_atom_at_zero}
        entries = with_atoms or entries
    if isinstance(data, Interval):  # intervals have no empirical CDF, and are not rounded
        return discrete if discrete and len(exact.values) else entries
    scored = {}
    for name, entry in entries.items():
        d, must_round = fitted[name], bool(discrete) and name not in discrete
        value_counts = exact if must_round else exact.wrap_to_support(d)
        if not must_round:
            scored[name] = entry
        with contextlib.suppress(NotImplementedError):  # the family has no CDF
            entry = _score_as_rounded(entry, exact) if must_round else entry
            scored[name] = replace(entry, ks=ks_distance(d, value_counts, must_round))
    return scored


def _score_as_rounded(entry: Entry, value_counts: ValueCounts) -> Entry:
    density_log_likelihood = -float(entry.result.loss) * float(value_counts.weights.sum())
    correction = (
        rounded_log_likelihood(entry.result.distribution, value_counts) - density_log_likelihood
    )
    note = f"{_ROUNDED_NOTE} {entry.note}".strip()
    return replace(entry, aic=entry.aic - 2 * correction, bic=entry.bic - 2 * correction, note=note)
