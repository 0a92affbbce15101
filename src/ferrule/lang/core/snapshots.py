"""The state of Python objects, and of all that code could change by way of them."""

from __future__ import annotations

import ast
import enum
import functools
import gc
import io
import itertools
import numbers
import operator
import random
import re
import sys
import types
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, cast

from ferrule.lang.core import memos
from ferrule.lang.core.authorship import is_own_file, is_users_file

State = tuple[object, ...]

_PLAIN = (int, float, str, bytes)
# These never change, or only in caches that do not show.
_INERT = (
    *(numbers.Number, str, bytes, range, types.NoneType, enum.Enum, PurePath, re.Pattern, ast.AST),
    *(types.ModuleType, types.CodeType, types.FrameType, type(functools.cache(int))),
)
_INERT_PACKAGES = ("ferrule", "triton", "logging", "typing", "_abc", "weakref", "_weakrefset")
# Iterators whose position is all in the objects that they hold.
_WRAPPERS = (enumerate, zip, map, filter, itertools.chain, itertools.islice, itertools.starmap)


@dataclass(frozen=True, eq=False)
class Global:
    """A variable of a module."""

    namespace: Mapping[str, object]
    name: str


@dataclass(frozen=True, eq=False)
class Memo:
    """A dict or a lazily filled variable, as reached by way of the function that fills it."""

    table: dict[Any, object]  # For a variable, the namespace.
    function: types.FunctionType
    owner: object = None  # The method's `self`.
    name: str = ""  # Of the attribute, or of the lazy global.
    is_lazy: bool = False

    @property
    def key(self) -> tuple[Hashable, int, int]:
        place = Memo, id(self.table), self.is_lazy and self.name
        return place, id(self.function), id(self.owner)


def key_of(thing: object) -> Hashable:
    if type(thing) is Memo:
        return thing.key
    return (id(thing.namespace), thing.name) if type(thing) is Global else id(thing)


@functools.lru_cache(maxsize=4096)
def _is_inert_type(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    is_numpys = package in ("numpy", "ml_dtypes") and not hasattr(kind, "__setitem__")
    if is_numpys and not kind.__module__.startswith("numpy.random"):
        return not issubclass(kind, Iterator)
    return kind not in (Global, Memo) and (issubclass(kind, _INERT) or package in _INERT_PACKAGES)


def is_inert(thing: object) -> bool:
    """Whether nothing that matters can change by way of it. Ferrule's own objects are trusted."""
    kind: type = type(thing)
    if isinstance(thing, types.FunctionType):
        return is_own_file(thing.__code__.co_filename)
    if issubclass(kind, type):
        module = getattr(thing, "__module__", "")
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return module in sys.builtin_module_names or not is_users_file(file)
    if isinstance(thing, types.BuiltinFunctionType):
        return is_inert(thing.__self__)
    return _is_inert_type(cast(Hashable, kind))


def reachable(roots: Iterable[object]) -> Iterator[tuple[object, State]]:
    """Each object that can change and that the roots lead to, with its state."""
    pending, seen = list(roots), dict[Hashable, object]()
    while pending:
        thing = pending.pop()
        if is_inert(thing) or (key := key_of(thing)) in seen:
            continue
        seen[key] = thing
        state = state_of(thing)
        if type(thing) not in (tuple, types.MethodType, types.BuiltinFunctionType):
            yield thing, state
        if isinstance(thing, types.FunctionType):
            pending += _reached_by(thing)
        # A long table of numbers is passed over without a step of Python for each.
        elif not all(map(_is_inert_type, set(map(type, state)))):
            pending += state
        pending += _memos_of(thing)


def is_same(first: State, second: State) -> bool:
    if len(first) != len(second):
        return False
    return all(map(operator.is_, first, second)) or all(
        a is b or (type(a) is type(b) and type(a) in _PLAIN and repr(a) == repr(b))
        for a, b in zip(first, second, strict=True)
    )


def state_of(thing: Any) -> State:
    """The objects that it holds directly, and numbers for whatever else it knows."""
    kind = type(thing)
    if kind in (list, tuple, set, frozenset):
        return tuple(thing)
    if kind is dict:
        return (*thing, *thing.values())
    if kind is Memo:
        return (thing.table.get(thing.name),) if thing.is_lazy else state_of(thing.table)
    if kind is Global:
        return (thing.namespace.get(thing.name),)
    if kind is types.FunctionType:
        return (thing.__defaults__, thing.__kwdefaults__, *_attributes(thing))
    if isinstance(thing, type):
        # An enum.Flag remembers there each combination that has been made.
        members = (pair for pair in vars(thing).items() if pair[0] != "_value2member_map_")
        # Python adds some special names, such as `__slotnames__`, when they are first asked for.
        kept = (x for name, x in members if not name.startswith("__") or _is_handwritten(x))
        return (*thing.__bases__, *kept)
    if hasattr(kind, "__array_interface__") and hasattr(kind, "tobytes"):
        held = thing.ravel().tolist() if thing.dtype.hasobject else [zlib.crc32(thing.tobytes())]
        return (*thing.shape, str(thing.dtype), thing.base, *held)
    hidden, attributes = _hidden_state(thing), _attributes(thing)
    own = getattr(thing, "__dict__", None) if kind.__dictoffset__ else None
    keys = thing if isinstance(thing, dict) else ()
    return (*hidden, *attributes, *keys, *(x for x in gc.get_referents(thing) if x is not own))


def _is_handwritten(member: object) -> bool:
    """Whether it is a method from a user's source, rather than one that a dataclass was given."""
    file = member.__code__.co_filename if isinstance(member, types.FunctionType) else "<string>"
    return file != "<string>" and is_users_file(file)


def _attributes(thing: object) -> State:
    kind = type(thing)
    if not kind.__dictoffset__:
        return ()
    pairs = list(getattr(thing, "__dict__", {}).items())
    for memo in _memos_of(thing):  # These are watched by themselves.
        pairs = [pair for pair in pairs if pair[0] != memo.name]
        pairs += [] if memo.is_lazy else [(memo.name, id(memo.table))]
    return tuple(
        part
        for pair in pairs
        if not isinstance(getattr(kind, str(pair[0]), None), functools.cached_property)
        for part in pair
    )


def _memos_of(thing: object) -> list[Memo]:
    """The attributes of an object that its own methods fill."""
    kind: type = type(thing)
    if not kind.__dictoffset__ or not (methods := _memoising_methods(cast(Hashable, kind))):
        return []
    own, found = vars(thing), []
    for method, name, is_lazy in methods:
        table = own if is_lazy else own.get(name)
        if type(table) is dict and (name in own or getattr(kind, name, None) is None):
            found.append(Memo(table, method, thing, name, is_lazy))
    return found


@functools.lru_cache(maxsize=1024)
def _memoising_methods(kind: type) -> list[tuple[types.FunctionType, str, bool]]:
    members = (x for base in kind.__mro__ for x in vars(base).values())
    return [
        (method, name, kept.is_lazy)
        for method in (x.fget if isinstance(x, property) else x for x in members)
        if isinstance(method, types.FunctionType)
        for name, kept in memos.kept_by(method.__code__).items()
        if kept.is_attribute
    ]


def _hidden_state(thing: Any) -> State:
    """What an object that is implemented in C keeps outside of Python's objects."""
    kind = type(thing)
    if kind is types.GeneratorType:
        return (thing.gi_frame and thing.gi_frame.f_lasti,)
    if isinstance(thing, random.Random):
        return (hash(random.Random.getstate(thing)),)
    if kind.__module__.startswith("numpy.random"):
        state = thing.get_state(legacy=False) if hasattr(kind, "get_state") else None
        return tuple(_leaves(state or getattr(thing, "state", None)))
    if kind.__module__.startswith("torch"):
        is_generator = kind.__name__ == "Generator"
        return (
            bytes(thing.get_state().tolist()) if is_generator else getattr(thing, "_version", 0),
        )
    if isinstance(thing, io.IOBase):
        with suppress(OSError, ValueError):
            return (thing.tell(),) if thing.readable() else ()
        return ()
    if kind is itertools.count:
        return (repr(thing),)
    if isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType):
        if hasattr(kind, "__length_hint__"):
            return (operator.length_hint(thing),)
        # One that cannot say where it stands is taken to have moved.
        return () if kind in _WRAPPERS else (object(),)
    with suppress(TypeError, ValueError), memoryview(thing) as memory:
        return (zlib.crc32(memory.tobytes()),)
    return ()


def _leaves(state: object) -> Iterator[object]:
    if isinstance(state, dict):
        for part in state.values():
            yield from _leaves(part)
    else:
        yield state.tobytes() if hasattr(state, "tobytes") else state


def _reached_by(function: types.FunctionType) -> Iterator[object]:
    tables = {id(table): Memo(table, function) for table in memos.tables_of(function)}
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    for thing in (*defaults, *_attributes(function), *_variables_of(function)):
        if type(thing) is Global and thing.namespace is function.__globals__:
            kept = memos.kept_by(function.__code__).get(thing.name)
            if kept and not kept.is_attribute:
                yield Memo(function.__globals__, function, None, thing.name, is_lazy=True)
                continue
        is_variable = tables and type(thing) in (Global, types.CellType)
        held = state_of(thing) if is_variable else (thing,)
        yield next((tables[id(each)] for each in held if id(each) in tables), thing)


def _variables_of(function: types.FunctionType) -> Iterator[object]:
    """The variables outside a user's function that its code names, those of modules included."""
    if not is_users_file(function.__code__.co_filename):
        return
    cells, names = function.__closure__ or (), names_in(function.__code__)
    yield from cells
    modules = (x for x in gc.get_referents(*cells) if isinstance(x, types.ModuleType))
    namespaces = [function.__globals__, *map(vars, modules)]
    for namespace in namespaces:
        for name in names:
            value = namespace.get(name)
            if not isinstance(value, types.ModuleType):
                if name in namespace and not is_own_file(namespace.get("__file__") or ""):
                    yield Global(namespace, name)
            elif all(vars(value) is not other for other in namespaces):
                namespaces.append(vars(value))


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> frozenset[str]:
    inner = (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(code.co_names).union(*inner)
