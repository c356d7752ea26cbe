"""Loads user-provided methods, backbones and readers, which are named as `module:Name`."""

import hashlib
import importlib
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from rankmatch_jax.utils.errors import UserError


def is_plugin(name: object) -> bool:
    """Returns whether `name` has the form `module:Name`."""
    return isinstance(name, str) and re.fullmatch(r"[\w.]+:\w+", name) is not None


def get_plugin_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__name__}"


def load_plugin(name: str) -> Any:
    """Imports the object that `module:Name` refers to."""
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"Could not load '{name}': {error}. Its module must be in the current directory, on"
            " PYTHONPATH or installed."
        ) from error


def get_config_prefix(name: str) -> str:
    """Returns the config section of a plugin: `sharp_match` for `my_module:SharpMatch`."""
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name.rpartition(":")[2]).lower()


def _iterate_code_parts(obj: Any, module_name: str, visited_ids: set[int]) -> Iterator[object]:
    """Yields the bytecode and constants of `obj`, and of its dependencies in `module_name`."""
    obj = inspect.unwrap(obj) if inspect.isfunction(obj) else obj
    if isinstance(obj, types.CodeType):
        yield from (obj.co_code, obj.co_names)
        for constant in obj.co_consts:
            yield from _iterate_code_parts(constant, module_name, visited_ids)
    elif isinstance(obj, int | float | str):
        yield obj
    elif isinstance(obj, tuple):
        yield [x for x in obj if isinstance(x, int | float | str)]
    elif id(obj) not in visited_ids and getattr(obj, "__module__", None) == module_name:
        visited_ids.add(id(obj))
        if isinstance(obj, type):
            members = [
                x
                for k, x in vars(obj).items()
                if callable(x) and (k == "__call__" or k[:2] != "__")
            ]
            for member in [*obj.__bases__, *members]:
                yield from _iterate_code_parts(member, module_name, visited_ids)
        elif inspect.isfunction(obj):
            yield from _iterate_code_parts(obj.__code__, module_name, visited_ids)
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            for dependency in [*map(obj.__globals__.get, obj.__code__.co_names), *cells]:
                yield from _iterate_code_parts(dependency, module_name, visited_ids)


def hash_code(obj: Any) -> str:
    """Returns a hash of the code of a user's class, instance or function.

    It starts with the interpreter's tag, since bytecode differs between Python versions.
    """
    cls = obj if isinstance(obj, type) or inspect.isfunction(obj) else type(obj)
    code = repr([*_iterate_code_parts(cls, cls.__module__, set())])
    return f"{sys.implementation.cache_tag} {hashlib.sha256(code.encode()).hexdigest()[:16]}"
