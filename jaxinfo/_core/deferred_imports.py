"""Dependencies that are slow to import, each imported on the first access to an attribute.

Quote any annotation that names one, since Python 3.12 and 3.13 evaluate annotations on import.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "nw",
    "optax",
    "scipy_interpolate",
    "scipy_linalg",
    "scipy_spatial",
    "scipy_special",
    "tqdm",
]


class _DeferredModule:
    def __init__(self, module_name: str):
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # probes by `inspect`, `copy` and `doctest` are not uses
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module_name), name)


if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
    import optax
    import scipy.interpolate as scipy_interpolate
    import scipy.linalg as scipy_linalg
    import scipy.spatial as scipy_spatial
    import scipy.special as scipy_special
    import tqdm
else:
    nw = _DeferredModule("narwhals.stable.v2")
    optax = _DeferredModule("optax")
    scipy_interpolate = _DeferredModule("scipy.interpolate")
    scipy_linalg = _DeferredModule("scipy.linalg")
    scipy_spatial = _DeferredModule("scipy.spatial")
    scipy_special = _DeferredModule("scipy.special")
    tqdm = _DeferredModule("tqdm")
