"""Small faults in a file's kernel code, found in its syntax tree."""

import ast
import copy
import hashlib
import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

# These say what is accepted and what is right. The faults go in what computes.
_SPECIFICATION = ("reference", "examples", "tolerance", "outputs", "validate")
_OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_BOUNDS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_OPPOSITES = {"T.min": "T.max", "T.max": "T.min", "T.floor": "T.ceil", "T.ceildiv": "T.floordiv"}
_LOOPS = ("range", "T.serial", "T.parallel")


class Mutant(NamedTuple):
    kind: str
    path: Path
    node: ast.AST
    replacement: str

    def __str__(self):
        change = f"`{ast.unparse(self.node):.70}` to `{self.replacement:.70}`"
        return f"{self.path.name}:{self.node.lineno}: {self.kind}: {change}"

    def source(self):
        """Every other line keeps its number."""
        node, lines = self.node, self.path.read_bytes().splitlines(keepends=True)
        before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(
            lines[node.end_lineno :]
        )
        breaks = "\n" * (node.end_lineno - node.lineno)
        text = (
            f"({self.replacement}{breaks})"
            if isinstance(node, ast.expr)
            else self.replacement + breaks
        )
        return before + text.encode() + after


def mutants(paths, defaults, seed):
    """All of them, in an order that takes each kind in turn and that other edits hardly change.

    `defaults` has the value of each field that can be ignored.
    """
    by_kind, repeats = {}, Counter()
    for path in paths:
        for node in _computing_nodes(ast.parse(path.read_bytes()), False):
            for kind, replacement in _faults(node, defaults):
                identity = f"{seed} {ast.unparse(node)} {replacement}"
                repeats[identity] += 1
                rank = hashlib.sha256(f"{identity} {repeats[identity]}".encode()).digest()
                by_kind.setdefault(kind, {})[rank] = Mutant(kind, path, node, replacement)
    queues = ([found[rank] for rank in sorted(found)] for _, found in sorted(by_kind.items()))
    return [mutant for row in itertools.zip_longest(*queues) for mutant in row if mutant]


def _computing_nodes(node, is_in_function):
    if isinstance(node, ast.Assert | ast.JoinedStr) or getattr(node, "name", "") in _SPECIFICATION:
        return
    if is_in_function:
        yield node
    is_function = isinstance(node, ast.FunctionDef)
    for child in node.body if is_function else ast.iter_child_nodes(node):
        if child is not getattr(node, "annotation", None):
            yield from _computing_nodes(child, is_in_function or is_function)


def _with(node, **changes):
    changed = copy.copy(node)
    vars(changed).update(changes)
    return ast.unparse(changed)


def _faults(node, defaults):
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op) if type(op) in _OPERATORS:
            yield "operator", _with(node, op=_OPERATORS[type(op)]())
        case ast.Compare(ops=[op, *rest]) if type(op) in _BOUNDS:
            yield "bound", _with(node, ops=[_BOUNDS[type(op)](), *rest])
        case ast.Compare(ops=[op, *rest]) if type(op) in _OPERATORS:
            yield "operator", _with(node, ops=[_OPERATORS[type(op)](), *rest])
        case ast.UnaryOp(op=ast.Not() | ast.USub()):
            yield "operator", ast.unparse(node.operand)
        case ast.Constant(value=value) if type(value) in (int, float):
            yield "constant", repr(value + 1 if isinstance(value, int) else value * 1.05 or 0.05)
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr=name))) if name.endswith("sync"):
            yield "dropped barrier", "pass"
        case ast.Call(func=function) if ast.unparse(function) in _OPPOSITES:
            yield "operator", _with(node, func=ast.Name(_OPPOSITES[ast.unparse(function)]))
        case ast.Call(func=function, args=[_, *_] as args) if ast.unparse(function) in _LOOPS:
            stop = min(len(args) - 1, 1)
            shorter = ast.BinOp(args[stop], ast.Sub(), ast.Constant(1))
            yield "bound", _with(node, args=[*args[:stop], shorter, *args[stop + 1 :]])
        case ast.Attribute(value=ast.Name(id="self" | "plugin"), attr=name) if name in defaults:
            if isinstance(node.ctx, ast.Load):
                value = defaults[name]
                yield (
                    "ignored field",
                    f"float('{value}')" if isinstance(value, float) else repr(value),
                )
