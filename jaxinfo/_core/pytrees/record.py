"""Immutable pytrees with typed fields."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Declare a static field. Each new value of it triggers a recompilation."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Record:
    """Every subclass is a frozen dataclass, registered with JAX."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        jax.tree_util.register_dataclass(cls)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in vars(self).items())})"
