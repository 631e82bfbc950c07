"""A `jax.jit` wrapper for the body of a public function, with a bounded compilation cache."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, cast

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

# An executable uses memory and memory maps in proportion to its length, and a process that runs out
# of maps is killed. This many equations take about 30,000 of the 65,530 that Linux allows.
MAX_CACHED_EQUATIONS = 150_000
_EXECUTABLE_OVERHEAD = 100  # the fixed cost of an executable, in equations

# These halve CPU compile time. They slow down long loops, so they are meant for small inputs.
FAST_COMPILE_OPTIONS = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}
_MAX_FAST_COMPILE_ELEMENTS = 1 << 15

_cached_equation_counts: OrderedDict[Any, int] = OrderedDict()  # least recently used first
with jax.core.eval_context():
    _NO_TRACE = core.get_opaque_trace_state()


def is_eager_call() -> bool:
    """Return True if no transformation, such as `jit`, `vmap` or `grad`, is in progress."""
    return core.get_opaque_trace_state() == _NO_TRACE


@contextmanager
def standard_promotion() -> Iterator[None]:
    """Enable NumPy's rank and dtype promotion, overriding any strict settings of the caller."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compiled[Compilable: Callable[..., Any]](
    *static: str, fast_compile: bool | Literal["always"] = False
) -> Callable[[Compilable], Compilable]:
    """`jax.jit` with these static arguments, traced under NumPy's promotion rules.

    `fast_compile` lowers the optimization level, for long programs of small kernels whose first
    eager call is dominated by compilation. It applies to small inputs only, unless it is "always".
    """

    def decorate(function: Compilable) -> Compilable:
        trace_count = 0

        @functools.wraps(function)
        def traced(*args: Any, **options: Any) -> Any:
            nonlocal trace_count
            trace_count += 1
            with standard_promotion():
                return function(*args, **options)

        optimized = jax.jit(traced, static_argnames=static)
        fast_compiled = jax.jit(
            traced, static_argnames=static, compiler_options=FAST_COMPILE_OPTIONS
        )

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            is_fast = fast_compile and is_eager_call() and jax.default_backend() == "cpu"
            is_fast = is_fast and (fast_compile == "always" or _is_small(args))
            # FAST_COMPILE_OPTIONS would override this flag with a higher optimization level.
            is_fast = is_fast and not jax.config.read("jax_disable_most_optimizations")
            previous_count, jitted = trace_count, fast_compiled if is_fast else optimized
            result = jitted(*args, **options)
            if trace_count != previous_count and is_eager_call():
                _record_executable(jitted, jitted.trace(*args, **options).jaxpr.jaxpr)
            elif jitted in _cached_equation_counts:
                _cached_equation_counts.move_to_end(jitted)
            return result

        return cast(Compilable, call)

    return decorate


def _is_small(args: Any) -> bool:
    size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(args))
    return size <= _MAX_FAST_COMPILE_ELEMENTS


def _count_equations(program: core.Jaxpr) -> int:
    return len(program.eqns) + sum(map(_count_equations, core.subjaxprs(program)))


def _record_executable(jitted: Any, program: core.Jaxpr) -> None:
    """Record a new executable. Above the limit, evict the least recently used function's."""
    size = min(_EXECUTABLE_OVERHEAD + _count_equations(program), MAX_CACHED_EQUATIONS // 8)
    _cached_equation_counts[jitted] = _cached_equation_counts.pop(jitted, 0) + size
    while sum(_cached_equation_counts.values()) > MAX_CACHED_EQUATIONS:
        _cached_equation_counts.popitem(last=False)[0].clear_cache()


def preserve_jvp_rules[Compilable: Callable[..., Any]](function: Compilable) -> Compilable:
    """Wrap `function` so that its custom JVP rules survive a second derivative through a scan.

    In jax 0.11 the gradient of a scan removes one checkpoint, and then any rule that is not inside
    another.
    """
    if jax.__version_info__ >= (0, 12):
        return function
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)
    return cast(Compilable, checkpoint(checkpoint(function)))


def has_tangent(tangent: Any) -> bool:
    """Return True if `tangent` is not None, a `SymbolicZero` or of dtype float0."""
    return not isinstance(tangent, SymbolicZero | None) and tangent.dtype != jax.dtypes.float0
