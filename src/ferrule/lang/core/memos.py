"""Recognises a function that keeps its own results in a dict, as `functools.cache` would.

Such a function gives the same result however often it was called before, so a run-time branch or
loop may call it.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import types

from ferrule.lang.core.authorship import is_users_file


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


@functools.lru_cache(maxsize=1024)
def _table_names(code: types.CodeType) -> tuple[str, ...]:
    if not is_users_file(code.co_filename):
        return ()
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return ()
    if not isinstance(function, ast.FunctionDef) or function.name != code.co_name:
        return ()
    names = {use[0] for node in ast.walk(function) if (use := _entry(node))}
    return tuple(name for name in sorted(names) if _memoises_in(function, name))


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
    if not parameters - {table} <= _parts(next(iter(uses.values())), assignments):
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
