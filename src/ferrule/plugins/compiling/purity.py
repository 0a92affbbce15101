"""The outside names that a function uses, and the library functions that read nothing outside."""

from __future__ import annotations

import ast
import builtins
import dis
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import numpy as np

# Whole modules, and of others the names that are listed.
_PURE_MODULES = ("math", "operator", "_operator", "itertools", "ml_dtypes")
_PURE_NAMES = {
    "builtins": vars(builtins).keys()
    - {"open", "input", "eval", "exec", "compile", "__import__", "breakpoint", "help"}
    - {"globals", "locals", "vars", "dir", "id", "hash"}
    - {"print"},  # It may print while parsing, which its author wants to see.
    "functools": {"partial", "reduce"},
    "_functools": {"reduce"},
    "dataclasses": {"replace", "astuple", "asdict"},
    "typing": {"cast", "Any"},
    "numpy": {
        *("array", "asarray", "arange", "linspace", "zeros", "ones", "full", "eye", "dtype"),
        *("finfo", "iinfo", "prod", "sum", "cumsum", "min", "max", "clip", "round", "where"),
    },
}


def is_pure(value: object) -> bool:
    """Whether this is a library's function, class or module that reads nothing outside."""
    if isinstance(value, ModuleType):
        return value.__name__ in _PURE_MODULES
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    if not isinstance(value, type | BuiltinFunctionType | FunctionType | type(np.sum)):
        return False
    module, name = value.__module__, value.__name__
    is_number_type = module == "numpy" and isinstance(value, type) and issubclass(value, np.generic)
    is_listed = is_number_type or module in _PURE_MODULES or name in _PURE_NAMES.get(module, ())
    return is_listed and getattr(sys.modules.get(module), name, None) is value


@dataclass
class Uses:
    """What some code names. A path is a global and the attributes that are taken of it at once."""

    paths: set[tuple[str, ...]] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    has_effects: bool = False  # It imports, or assigns to a global.

    def add_bytecode(self, code: CodeType) -> None:
        """What running the function uses."""
        path: tuple[str, ...] = ()
        for instruction in dis.get_instructions(code):
            operation = instruction.opname
            if operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                self.attributes.add(instruction.argval)
                path = path and (*path, instruction.argval)
            elif operation != "EXTENDED_ARG":
                self.paths.update(filter(None, [path]))
                path = (instruction.argval,) if operation in ("LOAD_GLOBAL", "LOAD_NAME") else ()
            self.has_effects |= operation in ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self.add_bytecode(inner)

    def add_syntax(self, function: ast.FunctionDef, parts: Iterable[ast.AST]) -> None:
        """What parsing the parts uses, with the annotations that Python compiles away."""
        local = set()
        for node in ast.walk(function):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                local.add(node.id)
            elif isinstance(node, ast.arg):
                local.add(node.arg)
        self.paths.update(path for x in parts for path in self._paths(x) if path[0] not in local)

    def _paths(self, node: ast.AST) -> Iterator[tuple[str, ...]]:
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        self.attributes.update(attributes)
        if isinstance(node, ast.Name):
            yield (node.id, *attributes)
        for child in ast.iter_child_nodes(node):
            yield from self._paths(child)
