"""Deferring the value checks of an eager call, so that the host synchronizes with the device once.

The call runs as it would under a trace, and records each check without reading its result. All
results are read together at the end, and the first check that failed raises its error.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool


class _Check(NamedTuple):
    has_failed: Bool[Array, ""]
    report: Callable[[], None]


class _Call(NamedTuple):
    trace_state: Any
    pending_checks: list[_Check]


_current_call: ContextVar[_Call | None] = ContextVar("jaxinfo_call", default=None)


def defer_checks[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Defer the checks of `function`, which must terminate on invalid values, until it returns."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        trace_state, outer = get_opaque_trace_state(), _current_call.get()
        if outer is not None and outer.trace_state == trace_state:
            return function(*args, **options)
        token = _current_call.set(_Call(trace_state, []))
        try:
            try:
                return function(*args, **options)
            finally:
                read_checks()  # an earlier invalid value takes precedence over a later exception
        finally:
            _current_call.reset(token)

    return call


def report_if(has_failed: Bool[Array, ""], report: Callable[[], None]) -> None:
    """Call `report`, which raises the error, if `has_failed`: now, or when checks are read."""
    call = _current_call.get()
    # A check in an inner trace cannot be deferred: JAX would cache the trace, and not repeat it.
    if call is not None and call.trace_state == get_opaque_trace_state():
        call.pending_checks.append(_Check(has_failed, report))
    elif _read_any([has_failed]):
        report()


def read_checks() -> None:
    """Read the deferred checks now, for example before a long computation or a warning."""
    call = _current_call.get()
    if call is None or not call.pending_checks:
        return
    checks = call.pending_checks.copy()
    call.pending_checks.clear()
    if not _read_any([check.has_failed for check in checks]):
        return
    try:
        with suspend_deferral(), jax.core.eval_context():
            for check in checks:
                if check.has_failed:
                    check.report()
    except Exception as error:
        raise error from None


@contextmanager
def suspend_deferral() -> Iterator[None]:
    """Raise the errors of the checks in this block inside it, so that the caller can catch them."""
    token = _current_call.set(None)
    try:
        yield
    finally:
        _current_call.reset(token)


def _read_any(flags: list[Bool[Array, ""]]) -> bool:
    with jax.core.eval_context():
        return bool(flags[0] if len(flags) == 1 else _reduce_any(flags))


@jax.jit
def _reduce_any(flags: list[Bool[Array, ""]]) -> Bool[Array, ""]:
    return jnp.stack(flags).any()
