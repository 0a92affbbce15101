"""Recognises in its source a function that keeps its own results, as `functools.cache` would.

It keeps them in a dict, or in a global or an attribute that is None until it is first wanted.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import types
from typing import NamedTuple

from ferrule.lang.core.authorship import is_users_file


class Kept(NamedTuple):
    is_attribute: bool
    is_lazy: bool  # One value, rather than a dict of them.


def tables_of(function: types.FunctionType) -> list[dict[object, object]]:
    """The dicts in which it memoises: globals, closure variables or defaults."""
    if not (names := _table_names(function.__code__)):
        return []
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found = (
        cells[name].cell_contents
        if name in cells
        else defaults.get(name, function.__globals__.get(name))
        for name in names
    )
    return [table for table in found if type(table) is dict]


class _OwnAttributes(ast.NodeTransformer):
    """Makes `self.x` a name, `.x`."""

    def __init__(self, owner: str) -> None:
        self._owner = owner

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == self._owner:
            return ast.copy_location(ast.Name(f".{node.attr}", node.ctx), node)
        return self.generic_visit(node)


@functools.lru_cache(maxsize=1024)
def _parsed(code: types.CodeType) -> ast.FunctionDef | None:
    if not is_users_file(code.co_filename):
        return None
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(function, ast.FunctionDef) or function.name != code.co_name:
        return None
    if [each.arg for each in function.args.args[:1]] == ["self"]:
        _OwnAttributes("self").visit(function)
    return function


@functools.lru_cache(maxsize=1024)
def _table_names(code: types.CodeType) -> tuple[str, ...]:
    if (function := _parsed(code)) is None:
        return ()
    names = {use[0] for node in ast.walk(function) if (use := _entry(node))}
    return tuple(name for name in sorted(names) if _memoises_in(function, name))


@functools.lru_cache(maxsize=1024)
def kept_by(code: types.CodeType) -> dict[str, Kept]:
    """The attributes of `self` in which it memoises, and the globals that it fills lazily."""
    if (function := _parsed(code)) is None:
        return {}
    found = {name: False for name in _table_names(code) if name[0] == "."}
    for guard in function.body:
        name = _lazily_filled(function, guard)
        if name and (name[0] == "." or name in code.co_names):
            found[name] = True
    others = {node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute)}
    return {
        name.lstrip("."): Kept(name[0] == ".", is_lazy)
        for name, is_lazy in found.items()
        if name.lstrip(".") not in others
    }


def _lazily_filled(function: ast.FunctionDef, guard: ast.stmt) -> str | None:
    """`x`, if this is an `if x is None:` that only sets it, and uses no argument."""
    match guard:
        case ast.If(ast.Compare(ast.Name(name), [ast.Is()], [ast.Constant(None)]), _, []):
            inside = set(ast.walk(guard))
        case _:
            return None
    if any(isinstance(x, ast.Return | ast.Yield | ast.YieldFrom | ast.Expr) for x in inside):
        return None
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    outside = [node for node in names if node not in inside]
    if any(node.id == name and node.lineno <= guard.lineno for node in outside):
        return None
    given = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"self"}
    given |= {node.id for node in outside if not isinstance(node.ctx, ast.Load)}
    given |= {x.name for x in ast.walk(function) if isinstance(x, ast.FunctionDef)}
    within = [node for node in names if node in inside]
    made = {node.id for node in within if isinstance(node.ctx, ast.Store)}
    is_closed = not given & {x.id for x in within} and made & {x.id for x in outside} <= {name}
    return name if name in made and is_closed else None


def only_reads(code: types.CodeType, name: str, *, is_flat: bool) -> bool:
    """Whether it cannot change the object that is called `name`, or that a call of `name` gives.

    A flat one holds only numbers and the like. The function that fills it may return it.
    """
    if (function := _parsed(code)) is None:
        return False
    guards = [x for x in function.body if (_lazily_filled(function, x) or "").lstrip(".") == name]
    rest = [node for stmt in function.body if stmt not in guards for node in ast.walk(stmt)]
    parents = {child: node for node in rest for child in ast.iter_child_nodes(node)}

    def is_read(node: ast.AST) -> bool:
        match parents[node]:
            case ast.Call(callee) as call if callee is node:
                return is_read(call)
            case ast.Return():
                return bool(guards)
            case ast.Subscript(_, key, ast.Load()):
                return is_flat and not isinstance(key, ast.Slice)
            case ast.Call(ast.Name("len" | "sum" | "min" | "max")):
                return is_flat
        return False

    return all(
        is_read(node)
        for node in rest
        if getattr(node, "id", getattr(node, "attr", "")).lstrip(".") == name
    )


def _entry(node: ast.AST | None) -> tuple[str, ast.expr] | None:
    """The table and the key, if this looks one entry up or stores it."""
    match node:
        case (
            ast.Subscript(ast.Name(table), key, ast.Load() | ast.Store())
            | ast.Compare(key, [ast.In() | ast.NotIn()], [ast.Name(table)])
            | ast.Call(ast.Attribute(ast.Name(table), "get" | "setdefault"), [key, *_])
        ):
            return table, key
    return None


def _memoises_in(function: ast.FunctionDef, table: str) -> bool:
    """Whether it only uses the entry for its arguments, sets that once, and returns it."""
    nodes = list(ast.walk(function))
    uses = {node: use[1] for node in nodes if (use := _entry(node)) and use[0] == table}
    mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == table]
    if len(mentions) != len(uses) or len(set(map(ast.dump, uses.values()))) != 1:
        return False
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    if not parameters - {"self" if table[0] == "." else table} <= _parts(
        next(iter(uses.values())), assignments
    ):
        return False

    # Each variable that is read from the entry or stored to it stands for the entry.
    entry_names: set[str] = set()
    for node in assignments:
        if any(side in uses for side in (node.value, *node.targets)):
            entry_names |= {x.id for x in (node.value, *node.targets) if isinstance(x, ast.Name)}
    fetched = {name for node in assignments if node.value in uses for name in _targets(node)}

    def is_entry(value: ast.expr | None) -> bool:
        return value in uses and not isinstance(value, ast.Compare)

    def reads_entry(value: ast.expr) -> bool:
        return any(
            x in uses or (isinstance(x, ast.Name) and x.id in fetched) for x in ast.walk(value)
        )

    first_line = min(node.lineno for node in mentions)
    for each in nodes:
        match each:
            case ast.Expr(value) if value not in uses and reads_entry(value):
                return False
            case ast.Subscript(value, _, ast.Store()) | ast.Attribute(value, _, ast.Store()) if (
                reads_entry(value)
            ):
                return False
            case ast.AugAssign(target) if reads_entry(target):
                return False
            case ast.Assign(_, value) if not is_entry(value) and reads_entry(value):
                return False
            case ast.Return(value) if each.lineno >= first_line:
                if not is_entry(value) and getattr(value, "id", None) not in entry_names:
                    return False
    return any(isinstance(node, ast.Return) and node.lineno >= first_line for node in nodes)


def _targets(assignment: ast.Assign) -> list[str]:
    return [target.id for target in assignment.targets if isinstance(target, ast.Name)]


def _parts(key: ast.expr, assignments: list[ast.Assign]) -> set[str]:
    """The variables that a key holds whole."""
    if isinstance(key, ast.Tuple):
        return {part.id for part in key.elts if isinstance(part, ast.Name)}
    if not isinstance(key, ast.Name):
        return set()
    values = [node.value for node in assignments if key.id in _targets(node)]
    return _parts(values[0], []) if len(values) == 1 else {key.id}
