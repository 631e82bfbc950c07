"""Registries of closed forms, keyed by the families of two distributions."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

ClosedForm = Callable[..., Array]


class ClosedFormRegistry:
    def __init__(self) -> None:
        self._functions: dict[tuple[type, type], ClosedForm] = {}

    def register[Function: ClosedForm](
        self, first: type, second: type
    ) -> Callable[[Function], Function]:
        def decorate(function: Function) -> Function:
            self._functions[first, second] = function
            return function

        return decorate

    def find(self, p: Any, q: Any) -> ClosedForm | None:
        """Return the closed form of the most specific families. p's family takes precedence."""
        pairs = ((first, second) for first in type(p).__mro__ for second in type(q).__mro__)
        return next((self._functions[pair] for pair in pairs if pair in self._functions), None)


# These propagate NaN from an invalid parameter, which saves a validation pass.
self_checking_rules: set[ClosedForm] = set()

kl_rules = ClosedFormRegistry()
cross_entropy_rules = ClosedFormRegistry()
renyi_rules = ClosedFormRegistry()  # each takes (p, q, alpha)
js_rules = ClosedFormRegistry()  # each takes (p, q) or (p, q, weight)
