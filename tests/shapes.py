"""An import hook that checks each call of a package's functions against its array annotations.

jaxtyping's own hook does not import on Python 3.15, and generates code each time that a nested
function is defined.
"""

import ast
import dataclasses
import functools
import inspect
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder, SourceFileLoader
from types import UnionType
from typing import TypeAliasType, Union, get_args, get_origin

import jax
from jaxtyping import AbstractArray, jaxtyped


def _is_alias(hint):
    return isinstance(get_origin(hint) or hint, TypeAliasType)


def _is_array_type(hint):
    return inspect.isclass(hint) and issubclass(hint, AbstractArray)


def _may_contain_array_type(hint):
    """Aliases are not evaluated here, since they may refer to names that are defined later."""
    if _is_alias(hint) or _is_array_type(hint):
        return True
    return any(map(_may_contain_array_type, get_args(hint)))


def _list_alternatives(hint):
    """Return the members of the union `hint`, with `type` aliases expanded."""
    origin, arguments = get_origin(hint), get_args(hint)
    if _is_alias(hint):
        try:
            value = (origin or hint).__value__
        except NameError:  # the alias refers to a name imported under TYPE_CHECKING
            return []
        return _list_alternatives(value[arguments] if arguments else value)
    if origin in (Union, UnionType):
        return [option for member in arguments for option in _list_alternatives(member)]
    return [hint]


def _matches_hint(value, hint):
    """Only JAX arrays are checked: other invalid input must reach the package's own errors."""
    if isinstance(value, tuple):
        options = [x for x in _list_alternatives(hint) if get_origin(x) is tuple]
        return not options or any(all(map(_matches_hint, value, get_args(x))) for x in options)
    # jaxtyping cannot compare symbolic dimensions.
    if isinstance(value, jax.Array) and not any(map(jax.export.is_symbolic_dim, value.shape)):
        options = [x for x in _list_alternatives(hint) if _is_array_type(x)]
        return not options or any(isinstance(value, option) for option in options)
    return True


def check_shapes(function):
    """Wrap a function, or a dataclass's `__init__`, to assert its array annotations."""
    if inspect.isclass(function):
        if dataclasses.is_dataclass(function):
            function.__init__ = check_shapes(function.__init__)
        return function
    hints = {name: x for name, x in function.__annotations__.items() if _may_contain_array_type(x)}
    if not hints:
        return function
    parameter_names = function.__code__.co_varnames[: function.__code__.co_argcount]

    def check_value(name, value):
        assert name not in hints or _matches_hint(value, hints[name]), (
            f"{function.__qualname__}: `{name}` must be {hints[name]}, got {value!r}"
        )

    @functools.wraps(function)
    def call_checked(*args, **kwargs):
        with jaxtyped("context"):
            for name, value in (*zip(parameter_names, args, strict=False), *kwargs.items()):
                check_value(name, value)
            result = function(*args, **kwargs)
            check_value("return", result)
        return result

    return call_checked


class _CheckingLoader(SourceFileLoader):
    def get_code(self, fullname):
        """Compile the source with `check_shapes` on each definition, bypassing `__pycache__`."""
        tree = ast.parse(self.get_data(self.path), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                decorator = ast.copy_location(ast.Name("__check_shapes__", ast.Load()), node)
                # Innermost on a function, so that `custom_jvp` and the like keep their methods.
                index = 0 if isinstance(node, ast.ClassDef) else len(node.decorator_list)
                node.decorator_list.insert(index, decorator)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module.__check_shapes__ = check_shapes
        super().exec_module(module)


class _CheckingFinder(MetaPathFinder):
    def __init__(self, package_name):
        self.package_name = package_name

    def find_spec(self, fullname, path=None, target=None):
        if fullname.partition(".")[0] != self.package_name:
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _CheckingLoader(fullname, spec.origin)
        return spec


def install_hook(package_name):
    """Check every module of `package_name` that is imported from now on."""
    sys.meta_path.insert(0, _CheckingFinder(package_name))
