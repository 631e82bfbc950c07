"""Imports of peers that may be absent, or may not support the installed JAX."""

from importlib import import_module
from types import ModuleType


def import_optional(name: str) -> ModuleType:
    """Return the module `name`, or a placeholder whose attributes raise `ModuleNotFoundError`."""
    try:
        return import_module(name)
    except ImportError:
        placeholder = ModuleType(name)

    def raise_not_found(attribute: str) -> None:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        raise ModuleNotFoundError(f"{name} is not installed", name=name)

    placeholder.__getattr__ = raise_not_found
    return placeholder
