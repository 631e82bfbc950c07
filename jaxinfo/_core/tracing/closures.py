"""Closure conversion: passing a user's function into a compiled function.

The function is retraced on every call, so it reads the current values of its free variables. The
jaxpr is the compilation cache key, and its constants and float literals become arguments.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import is_traced, to_device
from jaxinfo._core.pytrees.record import Record, static
from jaxinfo._core.tracing.automatic_axes import trace_on_caller_mesh

_CUSTOM_RULES = "custom_jvp_call", "custom_vjp_call"
# JAX caches the jaxpr of a `jit` inside the function, so its fingerprint can be cached too.
_fingerprint_cache: weakref.WeakKeyDictionary[Any, dict[bool, Hashable]] = (
    weakref.WeakKeyDictionary()
)


class StaticKey:
    """Any value as a static argument. It compares by `key`, or by identity if that is None."""

    def __init__(self, value: Any, key: Hashable = None):
        self.value, self._key, self._hash = value, key, id(value) if key is None else hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self._key is None or not isinstance(other, StaticKey):
            return isinstance(other, StaticKey) and other.value is self.value
        return self is other or self._key == other._key


def as_static(value: Any) -> StaticKey:
    """Wrap `value` to compare by equality if it is hashable, and otherwise by identity."""
    try:
        return StaticKey(value, (value,))
    except TypeError:
        return StaticKey(value)


def check_callable(function: Any, name: str) -> None:
    if not callable(function):
        raise TypeError(f"`{name}` must be callable, not {type(function).__name__}.")


def trace_function(
    function: Callable[..., PyTree], *args: PyTree
) -> tuple[core.ClosedJaxpr, PyTree]:
    """Return the jaxpr of `function(*args)` and the shapes of its result."""
    return trace_on_caller_mesh(_make_pure_program, function, *args)


def _make_pure_program(
    function: Callable[..., PyTree], *args: PyTree
) -> tuple[core.ClosedJaxpr, Any]:
    program, result = _make_program(function, *args)
    if refs := [x.aval for x in program.constvars if isinstance(x.aval, jax.ref.AbstractRef)]:
        raise TypeError(
            f"The function closes over {refs[0]}, a mutable `jax.new_ref`, which jaxinfo cannot "
            "trace. Read it outside the function, as in `value = ref[...]`, and use `value`."
        )
    return program, result


def _make_program(function: Callable[..., PyTree], *args: PyTree) -> tuple[core.ClosedJaxpr, Any]:
    # A new wrapper keeps JAX from reusing the trace of a function whose globals have changed.
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)


def compute_fingerprint(part: Any, with_rules: bool = True) -> Hashable:
    """Return a key for a jaxpr or equation parameter. Equal keys imply equal computations."""
    if isinstance(part, core.ClosedJaxpr | core.Jaxpr):
        cached = _fingerprint_cache.setdefault(part, {})
        if with_rules not in cached:
            jaxpr = part.jaxpr if isinstance(part, core.ClosedJaxpr) else part
            body = _compute_jaxpr_fingerprint(jaxpr, with_rules, lambda _: False)
            cached[with_rules] = body, compute_fingerprint(tuple(getattr(part, "consts", ())))
        return cached[with_rules]
    if isinstance(part, tuple):
        return tuple(compute_fingerprint(x, with_rules) for x in part)
    if isinstance(part, jax.Array):
        return StaticKey(part)
    if hasattr(part, "__array__") and not isinstance(part, type):
        return part.shape, part.dtype, np.asarray(part).tobytes()
    return part if isinstance(part, int | str | None) else as_static(part)


def _compute_jaxpr_fingerprint(
    jaxpr: core.Jaxpr, with_rules: bool, is_argument: Callable[[Any], bool]
) -> Hashable:
    variable_ids: dict[Any, int] = {}

    def encode_atom(x: Any) -> Hashable:
        if not isinstance(x, core.Literal):
            return x.aval, variable_ids.setdefault(x, len(variable_ids))
        return x.aval, None if is_argument(x) else compute_fingerprint(np.asarray(x.val))

    def encode_equation(eqn: core.JaxprEqn) -> Hashable:
        params = eqn.params
        if eqn.primitive.name in _CUSTOM_RULES:
            rule = _trace_derivative_rule(eqn) if with_rules else None
            params = {"call": params["call_jaxpr"], "rule": rule}
        encoded_params = tuple(
            (k, compute_fingerprint(v, with_rules and k != "rule")) for k, v in params.items()
        )
        return eqn.primitive, encoded_params, tuple(map(encode_atom, (*eqn.invars, *eqn.outvars)))

    inputs = tuple(map(encode_atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(encode_equation, jaxpr.eqns)), tuple(map(encode_atom, jaxpr.outvars))


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _trace_derivative_rule(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """Trace a custom derivative rule, since only running it reveals the values that it reads."""

    def differentiate(*operands: Array) -> PyTree:
        const_count = eqn.params["num_consts"]
        perturbed = {i: x for i, x in enumerate(operands) if i >= const_count and _is_float(x)}

        def call(perturbed: dict[int, Array]) -> list[Array]:
            args = (perturbed.get(i, x) for i, x in enumerate(operands))
            results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
            return list(filter(_is_float, results))

        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(call, (perturbed,), (perturbed,))
        results, pull_back = jax.vjp(call, perturbed)
        return pull_back(results)

    with eqn.ctx.manager:  # the equation's mesh
        return _make_pure_program(differentiate, *(x.aval for x in eqn.invars))[0]


def _is_float_literal(x: Any) -> bool:
    """Return True for a scalar float literal. Integers stay static: they may be loop bounds."""
    return isinstance(x, core.Literal) and not np.ndim(x.val) and _is_float(x.aval)


def _remove_dead_equations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Remove the equations that no output or effect needs, whose rules would be traced too."""
    live, equations = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not live.isdisjoint(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            equations.append(eqn)
    return jaxpr.replace(eqns=equations[::-1])


class TracedFunction(Record):
    """A function traced at fixed shapes, as a pytree of its constants and float literals."""

    constants: list[Array]
    numbers: dict[str, Array]  # the literals of each dtype, in order
    program: StaticKey = static()
    result: Any = static()
    # The constants that are not leaves, by their index among the inputs of `program`.
    static_constants: tuple[tuple[int, StaticKey], ...] = static(default=())

    @classmethod
    def from_callable(
        cls, function: Callable[..., PyTree], *args: PyTree, with_rules: bool = True
    ) -> "TracedFunction":
        """Trace `function`. Without `with_rules` this is faster, but not differentiable."""
        return cls.from_trace(*trace_function(function, *args), with_rules)

    @classmethod
    def from_trace(
        cls, closed: core.ClosedJaxpr, result: PyTree, with_rules: bool = True
    ) -> "TracedFunction":
        # The program is a cache key, so it must not hold the constants. They become inputs.
        program = core.ClosedJaxpr(_remove_dead_equations(closed.jaxpr), [])
        numbers: dict[str, list[Any]] = {}
        operands: list[Any] = [x for eqn in program.eqns for x in eqn.invars]
        for x in filter(_is_float_literal, operands):
            numbers.setdefault(x.aval.dtype.name, []).append(x.val)
        return cls(
            list(map(to_device, closed.consts)),
            {name: to_device(np.array(values, name)) for name, values in numbers.items()},
            StaticKey(program, _compute_jaxpr_fingerprint(program, with_rules, _is_float_literal)),
            jax.tree.structure(result),
        )

    @classmethod
    def from_closure(
        cls, function: Callable[..., PyTree], *args: PyTree
    ) -> tuple["TracedFunction", PyTree]:
        """Trace `function` with only its tracers as leaves, and return its result types too.

        This is for use within the current trace: it compares by identity, so it is no cache key.
        """
        closed, result = _make_program(function, *args)
        structure = jax.tree.structure(result)
        tracers = [x for x in closed.consts if is_traced(x)]
        concrete = tuple((i, StaticKey(x)) for i, x in enumerate(closed.consts) if not is_traced(x))
        program = StaticKey(core.ClosedJaxpr(closed.jaxpr, []))
        # Unlike `result`, `out_avals` include an automatic mesh.
        result_types = jax.tree.unflatten(structure, closed.out_avals)
        return cls(tracers, {}, program, structure, concrete), result_types

    def __call__(self, *args: PyTree) -> Any:
        jaxpr, numbers = self.program.value, {k: iter(v) for k, v in self.numbers.items()}

        def substitute(x: Any) -> Any:
            if not _is_float_literal(x):
                return x
            return core.Literal(next(numbers[x.aval.dtype.name]), x.aval)

        if numbers:
            eqns = [eqn.replace(invars=list(map(substitute, eqn.invars))) for eqn in jaxpr.eqns]
            jaxpr = jaxpr.replace(eqns=eqns)
        inputs = [*self.constants, *jax.tree.leaves(args)]
        for index, constant in self.static_constants:
            inputs.insert(index, constant.value)
        return jax.tree.unflatten(self.result, jax.core.eval_jaxpr(jaxpr, [], *inputs))


class Partitioned(Record):
    """Any pytree or callable, partitioned into array leaves and static values."""

    arrays: list[Array | None]
    others: tuple[StaticKey | None, ...] = static()
    structure: Any = static()

    @classmethod
    def from_tree(cls, value: Any) -> "Partitioned":
        leaves, structure = jax.tree.flatten(value)
        arrays: list[Any] = [x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves]
        others = (as_static(x) if a is None else None for x, a in zip(leaves, arrays, strict=True))
        return cls(arrays, tuple(others), structure)

    def restore(self) -> Any:
        pairs = zip(self.arrays, self.others, strict=True)
        return jax.tree.unflatten(self.structure, [x if k is None else k.value for x, k in pairs])
