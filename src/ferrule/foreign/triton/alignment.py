"""The variants of a kernel, by which of its arguments are multiples of 16.

Triton compiles one for each pattern that it meets, and without those hints it can use neither
wide accesses nor `cp.async`. An export cannot hold every pattern, so it holds up to three.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ferrule.foreign.triton.arguments import Argument
from ferrule.foreign.triton.compiling import Path
from ferrule.foreign.triton.descriptors import TensorDescriptor, is_multiple_of_16
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Call, Expr, Var
from ferrule.ir.types import BOOL, MAX_RANK, Pointer
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current


@dataclass(frozen=True)
class Variant:
    aligned: frozenset[Path]
    condition: Expr


def variants(arguments: Sequence[Argument]) -> list[Variant]:
    """Everything aligned; then only the pointers and the rows; then only the constants."""
    tensors = (
        x.value.base if isinstance(x.value, TensorDescriptor) else x.value for x in arguments
    )
    rows = {_origin(x.ir.shape[-1]) for x in tensors if isinstance(x, BufferView) and x.ir.shape}
    tests: dict[Path, Expr] = {}
    of_rows = set()
    for argument in arguments:
        if isinstance(value := argument.value, TensorDescriptor) or not argument.can_be_hinted:
            continue
        expr = value.ir.data if isinstance(value, BufferView) else value.expr
        if isinstance(expr.type, Pointer):
            tests[argument.path] = Call(host.IS_ALIGNED, (expr, build.integer(16)), BOOL)
            of_rows.add(argument.path)
        elif (test := is_multiple_of_16(expr)) != build.FALSE:
            tests[argument.path] = test
            if test == build.TRUE or _is_whole_rows(expr, rows):
                of_rows.add(argument.path)
    certain = (path for path, test in tests.items() if test == build.TRUE)
    return [
        Variant(paths, _all([tests[path] for path in sorted(paths)]))
        for paths in dict.fromkeys(map(frozenset, (tests, of_rows, certain)))
    ]


def _all(tests: Sequence[Expr]) -> Expr:
    return build.binary(ops.AND, _all(tests[:-1]), tests[-1]) if tests else build.TRUE


def _origin(expr: Expr) -> Expr:
    """An integer, without the variables and conversions that it has passed through."""
    if isinstance(expr, Var) and (value := current().definition(expr, relied_on=False)):
        return _origin(value)
    if isinstance(expr, Call) and expr.op in (ops.CAST, host.CHECKED_EXTENT):
        return _origin(expr.args[0])
    return expr


def _is_whole_rows(expr: Expr, rows: Collection[Expr]) -> bool:
    """Whether it is a multiple of a tensor's last extent, as a stride is and a batch is not."""
    expr = _origin(expr)
    if expr in rows:
        return True
    match expr:
        case Call(host.SLOT_EXTENT, (_, axis)):
            return build.known_int(axis) == -1
        case Call(host.SLOT_PRODUCT, (_, _, stop)):
            return build.known_int(stop) == MAX_RANK
        case Call(ops.MUL, factors):
            return any(_is_whole_rows(factor, rows) for factor in factors)
    return False
