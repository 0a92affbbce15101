"""A hash of all that parsing a user's plugin can see.

It follows the names that the code uses and hashes the values behind them, so it does not matter
whether a value came from a file, the environment or a notebook's cell. Anything that it does not
understand, or that could read the outside world while parsing, makes it give up.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ferrule.errors import KernelError
from ferrule.lang.core.authorship import is_own_file
from ferrule.lang.parser.functions import JitFunc, PrimFunc
from ferrule.lang.parser.source import Scope, Source, scope_of
from ferrule.plugins.authoring.interface import Interface
from ferrule.plugins.compiling.purity import Uses, is_pure

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_PYTHONS_FILES = os.path.dirname(os.__file__)
# Beyond this, hashing would cost about what parsing does.
_MOST_OBJECTS = 200_000
# What Python puts in a class besides what its author wrote.
_BOOKKEEPING = {
    *("__module__", "__dict__", "__weakref__", "__orig_bases__", "__parameters__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__"),
    *("__dataclass_fields__", "__dataclass_params__"),
}
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# These methods of a plugin count only if compiled code names them.
_NOT_COMPILED = ("outputs", "validate", "reference", "examples")


class Unsure(Exception):
    """The plugin's code may depend on something that a fingerprint cannot cover."""


def _is_own(value: object) -> bool:
    """Whether a function, class or module is Ferrule's, whose files the cache's key covers."""
    if isinstance(value, types.FunctionType):
        return is_own_file(value.__code__.co_filename)
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0] == "ferrule"


def _is_plain(value: object) -> bool:
    return isinstance(value, _ATOMS) or (type(value) is tuple and all(map(_is_plain, value)))


class Fingerprint:
    """Of a plugin's compiled methods. Raises `Unsure` if there can be none."""

    def __init__(self, interface: Interface) -> None:
        self._hasher = hashlib.sha256()
        self._seen: dict[
            int, tuple[int, object]
        ] = {}  # Each is held, so that its id stays its own.
        self._names: set[tuple[str, int]] = set()
        self._attributes: set[str] = set()
        self._kernels: set[PrimFunc] = set()
        try:
            self._plugin(interface)
        except Exception as error:  # Such as a lazy module's failure, or a half-edited file.
            raise Unsure(str(error)) from error
        self.digest = self._hasher.hexdigest()

    def covers_name(self, namespace: Mapping[str, object], name: str) -> bool:
        # Other namespaces are closures: covered, or made by code that is.
        is_module = "__builtins__" in namespace or "__name__" in namespace
        is_users = is_module and not str(namespace.get("__name__")).startswith("ferrule.")
        value = namespace[name]
        return not is_users or (name, id(value)) in self._names or is_pure(value)

    def covers_kernel(self, kernel: object) -> bool:
        """Whether its IR is right for this fingerprint, whenever it was parsed."""
        assert isinstance(kernel, PrimFunc)
        source, _, constants, *_ = kernel._recipe
        is_fixed = _is_own(source.function) and not source.function.__closure__
        return kernel in self._kernels or (is_fixed and all(map(_is_plain, constants.values())))

    def _plugin(self, interface: Interface) -> None:
        self._add((sys.version, np.__version__, interface.cls.__name__, interface.inputs))
        self._add((interface.fields, interface.field_attributes, interface.output_names))
        self._add([(tactic.id, tactic.method) for tactic in interface.tactics])
        members = {k: v for k, v in interface.members.items() if _is_written(interface.cls, k, v)}
        spared = {name: members.pop(name) for name in _NOT_COMPILED if name in members}
        self._add(members)
        while named := [name for name in spared if not self._attributes.isdisjoint((name, "*"))]:
            self._add({name: spared.pop(name) for name in named})

    def _write(self, *parts: object) -> None:
        self._hasher.update(repr(parts).encode(errors="surrogatepass"))

    def _each(self, values: Iterable[object]) -> None:
        self._write("[")
        for value in values:
            self._add(value)
        self._write("]")

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            # `hex` takes integers of any length, and the bytes of a float tell NaNs apart.
            is_float = kind is float
            shown = (
                hex(value) if kind is int else np.float64(value).tobytes() if is_float else value
            )
            return self._write(kind.__name__, shown)
        if kind is tuple:  # Whether Python shares two equal ones is its own business.
            return self._each(value)
        if id(value) in self._seen:
            return self._write("again", self._seen[id(value)][0])
        if len(self._seen) > _MOST_OBJECTS:
            raise Unsure("it reaches too many values")
        self._seen[id(value)] = len(self._seen), value
        self._write(kind.__name__)
        self._contents(value, kind)

    def _contents(self, value: Any, kind: type) -> None:
        if kind is list:
            self._each(value)
        elif kind in (dict, types.MappingProxyType):
            self._each(value.items())
        elif kind in (set, frozenset) and all(map(_is_plain, value)):
            self._each(sorted(value, key=repr))
        elif kind is np.ndarray or isinstance(value, np.generic):
            if value.dtype.hasobject:
                raise Unsure("an array holds objects")
            self._write(value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest())
        elif isinstance(value, np.dtype):
            self._write(value)
        elif kind in _PARTS:
            self._each(getattr(value, name) for name in _PARTS[kind])
        elif kind is types.CodeType:
            self._code(value)
        elif kind is inspect.Parameter:
            self._add((value.name, int(value.kind), value.default))
        elif isinstance(value, types.ModuleType) and (_is_own(value) or is_pure(value)):
            self._write(value.__name__)
        elif isinstance(value, Source | JitFunc | PrimFunc):
            self._kernel(value)
        elif callable(value) and is_pure(value):
            self._write(getattr(value, "__module__", ""), value.__name__)
            if value.__name__ in ("getattr", "hasattr", "attrgetter", "methodcaller"):
                self._attributes.add("*")
        elif kind is types.FunctionType:
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        else:
            self._instance(value)

    def _code(self, code: types.CodeType) -> None:
        self._write(code.co_qualname, code.co_filename, code.co_firstlineno, code.co_flags)
        self._write(code.co_code, code.co_linetable, code.co_exceptiontable, code.co_names)
        self._write(code.co_varnames, code.co_freevars, code.co_cellvars)
        self._write(code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
        self._add(code.co_consts)

    def _function(self, function: types.FunctionType) -> None:
        scope = scope_of(function)
        if _is_own(function):
            self._write(function.__code__.co_filename, function.__code__.co_firstlineno)
            if "<locals>" in function.__code__.co_qualname:
                self._each((dict(scope.outer[0]), function.__defaults__, function.__kwdefaults__))
            return
        self._each((function.__code__, function.__name__, vars(function)))
        self._each((function.__defaults__, function.__kwdefaults__))
        uses = Uses()
        uses.add_bytecode(function.__code__)
        # A method is parsed from its file, which may have changed since it was imported.
        if not hasattr(function, "__wrapped__"):
            with suppress(KernelError):
                node = Source(function).node
                self._write(ast.dump(node, include_attributes=True))
                uses.add_syntax(node, node.body)
        uses.paths.update((name,) for name in scope.outer[0])
        self._follow(uses, scope)

    def _kernel(self, kernel: Source | JitFunc | PrimFunc) -> None:
        if isinstance(kernel, Source):
            self._source(kernel, kernel.scope())
        elif isinstance(kernel, JitFunc):
            self._instance(kernel, leaving={"_specialized"})
        elif None in kernel._parsed:  # What it was parsed from no longer matters.
            self._kernels.add(kernel)
            self._each((kernel._parsed[None], kernel._signature))
        else:
            source, make_scope, *rest = kernel._recipe
            self._source(source, make_scope())
            self._each(rest)

    def _source(self, source: Source, scope: Scope) -> None:
        function, node = source.function, source.node
        if _is_own(function):
            return self._add(function)
        self._write(source.file, ast.dump(node, include_attributes=True))
        self._add(source.signature)
        # Those of a helper are only for type checkers.
        self._each(x for x in function.__annotations__.values() if _is_own(type(x)))
        uses = Uses()
        uses.add_syntax(node, node.body)
        self._follow(uses, scope)
        for arg in ast.walk(node.args):
            if isinstance(arg, ast.arg) and arg.annotation:
                self._annotation(node, arg.annotation, scope)

    def _annotation(self, node: ast.FunctionDef, annotation: ast.expr, scope: Scope) -> None:
        """A bare name of a class is a hint. Should the parser read it, `covers_name` says no."""
        uses = Uses()
        uses.add_syntax(node, [annotation])
        found = {path: _resolve(path, scope)[-1] for path in uses.paths}
        uses.paths = {path for path in found if not _is_hint(found[path])}
        self._follow(uses, scope)

    def _follow(self, uses: Uses, scope: Scope) -> None:
        if uses.has_effects:
            raise Unsure("it imports, or assigns to a global")
        self._attributes |= uses.attributes
        for path in sorted(uses.paths):
            *owners, value = steps = _resolve(path, scope)
            self._names.add((path[0], id(steps[0])))
            self._write(path, value is _MISSING)
            # Such as `T.ptx`, which the package's files describe, and which may hold caches.
            is_builtin = bool(owners) and _is_own(owners[-1]) and _is_own(type(value))
            self._add(owners[-1] if is_builtin else None if value is _MISSING else value)

    def _class(self, cls: type) -> None:
        self._write(cls.__qualname__)
        if _is_own(cls) or cls in _BASES:
            return self._write(cls.__module__)
        is_pythons = cls.__module__.partition(".")[0] in sys.stdlib_module_names
        if (
            is_pythons
            or type(cls) not in (type, enum.EnumType)
            or not cls.__flags__ & _IS_HEAP_TYPE
        ):
            raise Unsure(f"it uses the class {cls.__qualname__}")
        self._each(cls.__bases__)
        if dataclasses.is_dataclass(cls):
            self._write(cls.__dataclass_params__)  # type: ignore[attr-defined]
            for each in dataclasses.fields(cls):
                parts = (each.name, each.compare, each.default, each.default_factory)
                self._each(part for part in parts if part is not dataclasses.MISSING)
        if issubclass(cls, enum.Enum):
            self._add([(member.name, member.value) for member in cls])
        self._each(
            (name, member) for name, member in vars(cls).items() if _is_written(cls, name, member)
        )

    def _instance(self, value: Any, leaving: Iterable[str] = ()) -> None:
        cls = type(value)
        self._add(cls)
        if isinstance(value, enum.Enum):
            return self._add((value.name, value.value))
        if isinstance(value, str | tuple):
            self._add(str.__str__(value) if isinstance(value, str) else tuple(value))
        elif any(is_pure(x) or not x.__flags__ & _IS_HEAP_TYPE for x in cls.__mro__[:-1]):
            raise Unsure(f"it uses a {cls.__qualname__}, whose state cannot be read")
        state = dict(getattr(value, "__dict__", {}))
        for base in cls.__mro__[:-1]:
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                    state[name] = getattr(value, name)
                elif isinstance(member, functools.cached_property) and _is_own(base):
                    state.pop(name, None)
        # A kernel or a helper has copies of its function's attributes.
        left = {*leaving, *_COPIED} if _is_own(cls) else ()
        self._each(item for item in state.items() if item[0] not in left)


_MISSING = object()
_IS_HEAP_TYPE = 1 << 9
_COPIED = (*functools.WRAPPER_ASSIGNMENTS, "__wrapped__")
_BASES = (inspect.Parameter.empty, enum.Enum, enum.IntEnum, enum.StrEnum, typing.Generic)
_PARTS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    inspect.Signature: ("parameters",),
}


def _resolve(path: tuple[str, ...], scope: Scope) -> list[object]:
    """What each step of the path leads to, for as long as it goes through modules."""
    steps = [next((names[path[0]] for names in scope.outer if path[0] in names), _MISSING)]
    for name in path[1:]:
        if isinstance(steps[-1], types.ModuleType):
            steps.append(getattr(steps[-1], name, _MISSING))
    return steps


def _is_hint(value: object) -> bool:
    return getattr(type(value), "__module__", "") in ("typing", "types") or (
        isinstance(value, type) and not _is_own(value)
    )


def _is_written(cls: type, name: str, member: object) -> bool:
    """Whether the class's author wrote this, rather than `dataclass`, `NamedTuple` or `Enum`."""
    if (
        name in _BOOKKEEPING
        or isinstance(member, _SLOTS)
        or type(member).__name__ == "_tuplegetter"
    ):
        return False
    function = getattr(member, "__func__", member)
    if not name.startswith("_"):
        return not (issubclass(cls, enum.Enum) and name in cls.__members__)
    if isinstance(function, types.FunctionType):
        file = function.__code__.co_filename
        return file != "<string>" and (not file.startswith(_PYTHONS_FILES) or "-packages" in file)
    return not (issubclass(cls, enum.Enum) and name.endswith("_"))
