"""The pickle formats, and the migrations from old ones.

An object is pickled as the call `jaxinfo.restore_object(name, version, fields)`, so modules can
move freely. To rename a field in the source alone, list it in `_STORED_FIELD_NAMES`. To change what
is stored, raise `FORMAT_VERSION`, convert the older fields in `restore_object`, and add a fixture
to `tests/stored`.

Formats 1 (release 0.1.0) and 2 (0.2.0) are Python's default: a class's module path, and the
instance's `__dict__`. Those paths stay importable as aliases, and `__setstate__` converts the dict.
"""

# ruff: noqa: SLF001

import contextlib
import copy
import copyreg
import dataclasses
import functools
import pickle
import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, PyTreeDef
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.arrays import Scalar
from jaxinfo._core.pytrees.node import PyTreeNode, _ColumnNames
from jaxinfo._core.tracing.closures import Partitioned, StaticKey
from jaxinfo._solver.preconditioning import Preconditioner
from jaxinfo._solver.problem import Status
from jaxinfo.bayes.gaussian import predict_targets
from jaxinfo.distributions._interop.foreign_bijectors import Foreign
from jaxinfo.distributions._shared.modified import ModifiedFamily
from jaxinfo.distributions.mixture import MixtureFamily
from jaxinfo.estimate.uncertainty import InformationInterval, PermutationTest
from jaxinfo.fitting.mle.family import ByParameter
from jaxinfo.fitting.regression.layout import pack
from jaxinfo.fitting.result import FitResult, Specification
from jaxinfo.fitting.selection.comparison import Entry
from jaxinfo.fitting.selection.criteria import Selection
from jaxinfo.fitting.streaming.summary import Summary
from jaxinfo.fitting.uncertainty.parameter_table import Parameter
from jaxinfo.measures.bounds import Bounds
from jaxinfo.measures.monte_carlo import Estimate
from jaxinfo.measures.quadrature import Integral

FORMAT_VERSION = 3

type Fields = dict[str, Any]

# By stored name. What is not exported is named after the public attribute or function that gives
# it. `register_formats` adds the exported names.
_OBJECTS: dict[str, Any] = {
    "Comparison.entry": Entry,
    "Distribution.fitted_columns": _ColumnNames,
    "FitResult.problem": Specification,
    "FitResult.problem.coordinates": Preconditioner,
    "FitResult.problem.function": Partitioned,
    "Mixture.of": MixtureFamily,
    "ParameterTable.parameter": Parameter,
    "StreamResult.state": Summary,
    "Transformed.bijector": Foreign,
    "Transformed.bijector.constant": StaticKey,
    "Truncated.of": ModifiedFamily,
    "bayes.linear_regression.predictive": predict_targets,
    "entropy_bounds.result": Bounds,
    "estimate.mutual_information_interval.result": InformationInterval,
    "estimate.permutation_test.result": PermutationTest,
    "monte_carlo_entropy.result": Estimate,
    "quadrature_entropy.result": Integral,
    "select_mixture.result": Selection,
    "standard_errors.result": ByParameter,
    "jax.tree_util.Partial": Partial,
    "jax.tree_util.PyTreeDef": PyTreeDef,
    "functools.partial": functools.partial,
}
_STORED_FIELD_NAMES: dict[type, dict[str, str]] = {
    Preconditioner: {"center": "centre"},
    ModifiedFamily: {"parameters": "own"},
}
_NAMES_BY_ID: dict[int, str] = {}
_PARTIALS = Partial, functools.partial


def restore_object(name: str | type, version: int, fields: Fields | None) -> Any:
    """Rebuild a pickled object. `name` is a stored name, or a user's own class.

    With `fields=None`, return the named class or function itself.
    """
    if version > FORMAT_VERSION or (isinstance(name, str) and name not in _OBJECTS):
        raise pickle.UnpicklingError(
            f"This pickle holds {name!r} in format {version}, from a newer release of jaxinfo. The "
            f"installed release reads formats up to {FORMAT_VERSION}. Upgrade jaxinfo."
        )
    cls = _OBJECTS[name] if isinstance(name, str) else name
    return cls if fields is None else _build_object(cls, _decode_value(fields))


restore_object.__module__ = "jaxinfo"


def _build_object(cls: Any, fields: Fields) -> Any:
    if issubclass(cls, PyTreeNode):
        node = object.__new__(cls)
        node._store(fields["leaves"], **fields["static"])
        return node.with_columns(fields["columns"])
    if cls is Partitioned:
        return Partitioned.from_tree(fields["value"])
    if cls is PyTreeDef:
        registry, node_data = jax.tree_util.default_registry, fields["node_data"]
        return cls.from_node_data_and_children(registry, node_data, fields["children"])
    if cls in _PARTIALS:
        return cls(fields["function"], *fields["args"], **fields["keywords"])
    names = {stored: name for name, stored in _STORED_FIELD_NAMES.get(cls, {}).items()}
    return cls(**{names.get(stored, stored): x for stored, x in fields.items()})


def _get_fields(value: Any) -> Fields:
    match value:
        case PyTreeNode():
            leaves, static = value.parameters, dict(value._static)
            return {"leaves": leaves, "static": static, "columns": value.fitted_columns}
        case Partitioned():
            return {"value": value.restore()}
        case StaticKey():
            return {"value": value.value, "key": value._key}
        case _ColumnNames():
            return {"names": value.names}
        case Status():
            return {"value": value.value}
        case PyTreeDef():
            return {"node_data": value.node_data(), "children": value.children()}
        case functools.partial():
            return {"function": value.func, "args": value.args, "keywords": value.keywords}
        case tuple():
            return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _reduce_object(value: Any) -> tuple[Any, ...]:
    name = _NAMES_BY_ID.get(id(type(value)), type(value))
    stored_names = _STORED_FIELD_NAMES.get(type(value), {})
    fields = {stored_names.get(field, field): x for field, x in _get_fields(value).items()}
    return restore_object, (name, FORMAT_VERSION, _encode_value(fields))


def _reduce_node(node: PyTreeNode) -> tuple[Any, ...]:
    cls: Any = type(node)
    if id(cls) in _NAMES_BY_ID:
        return _reduce_object(node)
    # A user's subclass may define its own state, or have set attributes of its own.
    if cls.__getstate__ is not object.__getstate__ or cls.__setstate__ is not _set_node_state:
        return copyreg.__newobj__, (cls,), node.__getstate__()  # type: ignore[attr-defined]
    inherited = vars(_build_object(cls, _get_fields(node)))
    return *_reduce_object(node), {k: v for k, v in vars(node).items() if k not in inherited}


@dataclasses.dataclass
class _Reduction:
    """Pickles as `reduced`, in place of a value whose own reduction would name a module."""

    reduced: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


def _map_containers(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def _encode_value(value: Any) -> Any:
    if id(value) in _NAMES_BY_ID:
        return _Reduction((restore_object, (_NAMES_BY_ID[id(value)], FORMAT_VERSION, None)))
    if type(value) is PyTreeDef or (type(value) in _PARTIALS and not vars(value)):
        return _Reduction(_reduce_object(value))
    return _map_containers(_encode_value, value)


def _decode_value(value: Any) -> Any:
    """Resolve any `_Reduction`, which `copy.copy`, unlike `pickle`, passes on as it is."""
    if isinstance(value, _Reduction):
        return copy.copy(value)
    return _map_containers(_decode_value, value)


# Where formats 1 and 2 found each exported name. Never edit a path: no module need still be there.
_LEGACY_EXPORTS = {
    "_core.distribution": "Distribution",
    "_core.exponential_family": "ExponentialFamily",
    "_solver.problem": "Status",
    "align.congealing": "Congealing",
    "align.registration": "Registration",
    "bayes.laplace": "Approximation",
    "bayes.named_normal": "NamedNormal",
    "bayes.predictive": "BetaBinomial NegativeBinomial",
    "bayes.result": "Update",
    "coding.capacity": "Capacity",
    "coding.huffman": "Code",
    "decision.classifier": "Classifier",
    "distributions.base": "Distribution",
    "distributions.bernoulli": "Bernoulli",
    "distributions.beta": "Beta",
    "distributions.binomial": "Binomial",
    "distributions.categorical": "Categorical",
    "distributions.dirichlet": "Dirichlet",
    "distributions.empirical": "Dirac Empirical",
    "distributions.exponential": "Exponential",
    "distributions.exponential_family": "ExponentialFamily",
    "distributions.extreme_value": "GeneralizedExtremeValue",
    "distributions.gamma": "Gamma",
    "distributions.independent": "Independent",
    "distributions.interval": "Interval",
    "distributions.laplace": "Laplace",
    "distributions.linear_categorical": "LinearCategorical",
    "distributions.log_normal": "LogNormal",
    "distributions.logistic": "Logistic",
    "distributions.mixture": "Mixture",
    "distributions.multinomial": "Multinomial",
    "distributions.multivariate_normal": "MultivariateNormal",
    "distributions.negative_binomial": "NegativeBinomial",
    "distributions.normal": "DiagonalNormal IsotropicNormal Normal",
    "distributions.pareto": "GeneralizedPareto",
    "distributions.poisson": "Poisson",
    "distributions.sharded_categorical": "ShardedCategorical",
    "distributions.student_t": "StudentT",
    "distributions.top_k": "TopK",
    "distributions.transformed": "Transformed",
    "distributions.truncated": "Truncated",
    "distributions.uniform": "Uniform",
    "distributions.von_mises": "VonMises",
    "distributions.weibull": "Weibull",
    "distributions.zero_inflated": "ZeroInflated",
    "explain.affinity": "AffinitySaliency",
    "explain.saliency": "Saliency",
    "fitting.comparison": "Comparison",
    "fitting.grouped": "GroupedResult",
    "fitting.parameter_table": "ParameterTable",
    "fitting.result": "FitResult Status",
    "fitting.stream": "StreamResult",
    "measures.shannon": "cross_entropy entropy kl_divergence surprisal",  # as a `log_prior`
}


class _Format1Object:
    """Takes the attributes of an instance of a class that only format 1 had."""

    value: Any  # of a `_ByIdentity`


# Where they found what was not exported.
_LEGACY_INTERNALS = {
    "_core.function.Function": _Format1Object,
    "_core.function.Keyed": StaticKey,
    "_core.function.Stored": Partitioned,
    "_core.function._ByIdentity": _Format1Object,
    "_core.pytree._ColumnNames": _ColumnNames,
    "_solver.measured.Affine": Preconditioner,
    "bayes.gaussian._predict": predict_targets,
    "distributions.foreign_bijectors.Foreign": Foreign,
    "distributions.mixture.MixtureFamily": MixtureFamily,
    "distributions.modified.ModifiedFamily": ModifiedFamily,
    "estimate.information.PermutationTest": PermutationTest,
    "estimate.uncertainty.InformationInterval": InformationInterval,
    "estimate.uncertainty.PermutationTest": PermutationTest,
    "fitting.comparison.Entry": Entry,
    "fitting.family.ByParameter": ByParameter,
    "fitting.fit_model.ConditionalProblem": _Format1Object,
    "fitting.parameter_table.Parameter": Parameter,
    "fitting.refit.ByParameter": ByParameter,
    "fitting.result.Specification": Specification,
    "fitting.search.DensityProblem": _Format1Object,
    "fitting.selection.Selection": Selection,
    "fitting.summary.Summary": Summary,
    "measures.bounds.Bounds": Bounds,
    "measures.monte_carlo.Estimate": Estimate,
    "measures.quadrature.Integral": Integral,
}


def _set_node_state(node: PyTreeNode, state: Fields) -> None:
    """Set the attributes of a user's subclass. In formats 1 and 2, `state` has the fields too."""
    attributes = dict(state)
    if "_child_names" in state:
        fields = {
            "leaves": {name: attributes.pop(name) for name in attributes.pop("_child_names")},
            "static": {name: attributes.pop(name) for name, _ in attributes.pop("_static")},
            "columns": getattr(attributes.pop("_columns", None), "names", None),
        }
        attributes |= vars(_build_object(type(node), fields))
    vars(node).update(attributes)


def _set_legacy_state(instance: Any, state: Fields) -> None:
    """Fill `instance` from the `__dict__` that format 1 or 2 stored."""
    if isinstance(instance, StaticKey):  # its stored hash holds only in the process that wrote it
        fields = {"value": state["value"], "key": state["_key"]}
    elif isinstance(instance, Partitioned):
        fields = {"value": _restore_legacy_function(**state)}
    else:
        fields = _migrate_format1_result(state) if "_child_names" in state else state
    vars(instance).update(vars(_build_object(type(instance), fields)))


def _restore_legacy_function(
    arrays: list[Any], others: tuple[Any, ...], structure: Any, **_: Any
) -> Any:
    others = tuple(x.value if isinstance(x, StaticKey | _Format1Object) else x for x in others)
    leaves = [other if x is None else x for x, other in zip(arrays, others, strict=True)]
    return jax.tree.unflatten(structure, leaves)


def _migrate_format1_result(state: Fields) -> Fields:
    """Add the parameter names and the prior's value, which format 1 did not record."""
    fields = {name: state[name] for name in (*state["_child_names"], "column_names")}
    if (problem := fields["problem"]) is None:
        return fields
    log_prior, model_fn = (
        None if function is None else _restore_legacy_function(**vars(function))
        for function in (problem.log_prior, getattr(problem, "model", None))
    )
    if model_fn is not None:
        batch_ndim, names = np.ndim(fields["status"]), pack(fields["params"])[1].names
        fields["names"] = tuple((name, shape[batch_ndim:]) for name, shape in names)
    fields["problem"] = Specification(
        total_weight=problem.total_weight,
        prior_value=_compute_prior_value(log_prior, fields["params"], fields["loss"]),
        num_parameters=problem.num_parameters,
        fixed=getattr(problem, "fixed", ()),
        log_prior=Partitioned.from_tree(log_prior),
        model_fn=None if model_fn is None else Partitioned.from_tree(model_fn),
    )
    return fields


def _compute_prior_value(
    log_prior: Any, params: PyTree, loss: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Return `log_prior(params)`, or NaN if it raises, since the result must open regardless."""
    if log_prior is None:
        return jnp.zeros_like(loss)

    def evaluate_prior(stored: Partitioned) -> Scalar:
        function, value = stored.restore()
        return jnp.sum(function(value))

    for _ in loss.shape:
        evaluate_prior = jax.vmap(evaluate_prior)
    with contextlib.suppress(Exception), jax.default_matmul_precision("highest"):
        return evaluate_prior(Partitioned.from_tree((log_prior, params))).astype(loss.dtype)
    return jnp.full_like(loss, jnp.nan)


def _register_alias(path: str, value: Any) -> None:
    """Make `jaxinfo.<path>` resolve, adding an empty module wherever there no longer is one.

    A name that is still in use is left alone. Default unpickling fills any class's `__dict__`, so
    today's `Function` serves as well as a `_Format1Object`.
    """
    *parts, name = f"jaxinfo.{path}".split(".")
    for length in range(2, len(parts) + 1):
        module_name = ".".join(parts[:length])
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
    vars(module).setdefault(name, value)


def register_formats(*modules: ModuleType) -> None:
    """Set up pickling, once the package is imported. `modules` are its public namespaces."""
    for module in modules:
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                _OBJECTS[f"{module.__name__}.{name}".removeprefix("jaxinfo.")] = value
    for name, value in _OBJECTS.items():
        _NAMES_BY_ID.setdefault(id(value), name)
        is_ours = isinstance(value, type) and value.__module__.startswith("jaxinfo.")
        if is_ours and not issubclass(value, PyTreeNode | Warning):
            copyreg.pickle(value, _reduce_object)
    PyTreeNode.__reduce__ = _reduce_node  # type: ignore[method-assign, assignment]
    PyTreeNode.__setstate__ = _set_node_state  # type: ignore[attr-defined]
    for cls in (FitResult, StaticKey, Partitioned, ModifiedFamily):
        cls.__setstate__ = _set_legacy_state  # type: ignore[union-attr]
    for path, names in _LEGACY_EXPORTS.items():
        for name in names.split():
            qualified_name = f"{path.partition('.')[0]}.{name}"
            _register_alias(f"{path}.{name}", _OBJECTS.get(qualified_name) or _OBJECTS[name])
    for path, value in _LEGACY_INTERNALS.items():
        _register_alias(path, value)
