"""NVIDIA's libdevice on the CPU. Its approximate functions become the accurate ones."""

from __future__ import annotations

import re
from functools import partial

from ferrule.foreign.triton.cpu.arithmetic import (
    Function,
    high_product,
    like,
    reinterpret,
    same,
    signed,
    unsigned,
)
from ferrule.foreign.triton.cpu.ttir import Operation, refusal
from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic, op_of
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import math
from ferrule.ir.nodes import Call, Expr
from ferrule.ir.types import BOOL, INT32, DType, integer_type

_LIBM = """
acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1
fabs fdim floor fma fmod hypot ilogb j0 j1 ldexp lgamma llrint llround log log10 log1p log2 logb
nearbyint nextafter pow remainder rint round scalbn sin sinh sqrt tan tanh tgamma trunc y0 y1
"""
_ROUNDINGS = {"rn": math.round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}


def _libm(name: str, *args: Expr) -> Expr:
    op = Intrinsic(name, "", f"__builtin_{name}{'f' * (build.dtype_of(args[0]).bits == 32)}($*)")
    is_integer = name in ("ilogb", "llrint", "llround")
    dtype = integer_type(32 if name == "ilogb" else 64, signed=True)
    return Call(op, args, dtype if is_integer else args[0].type)


def _reciprocal(x: Expr) -> Expr:
    return same(ops.DIVIDE, like(1, x), x)


def _normal_cdf(x: Expr) -> Expr:
    return same(ops.MUL, like(0.5, x), _libm("erfc", same(ops.MUL, x, like(-(0.5**0.5), x))))


def _first_set_bit(x: Expr) -> Expr:
    place = same(ops.ADD, build.call(op_of(math.ctz), (x,), INT32), build.integer(1))
    return same(ops.MUL, place, build.cast(build.cast(x, BOOL), INT32))


def _sign_bit(x: Expr) -> Expr:
    bits = reinterpret(x, integer_type(build.dtype_of(x).bits, signed=True))
    return build.binary(ops.LESS, bits, like(0, bits))


def _giving(op: Intrinsic, dtype: DType) -> Function:
    return lambda x: build.call(op, (x,), dtype)


# By patterns of the names, which differ for each type.
_FUNCTIONS: dict[str, Function] = {
    **{f"(fast_)?{name}f?": partial(_libm, name) for name in _LIBM.split()},
    "f?rsqrt(f|_rn)?": partial(same, op_of(math.rsqrt)),
    "[fd]sqrt_rn": partial(_libm, "sqrt"),
    "[fd]add_rn": partial(same, ops.ADD),
    "[fd]sub_rn": partial(same, ops.SUB),
    "[fd]mul_rn": partial(same, ops.MUL),
    "[fd]div_rn|fast_fdividef": partial(same, ops.DIVIDE),
    "[fd]rcp_rn": _reciprocal,
    "fmaf?_rn": partial(_libm, "fma"),
    "rcbrtf?": lambda x: _reciprocal(_libm("cbrt", x)),
    "rhypotf?": lambda x, y: _reciprocal(_libm("hypot", x, y)),
    "powif?": lambda x, n: _libm("pow", x, build.cast(n, build.dtype_of(x))),
    "normcdff?": _normal_cdf,
    "saturatef": lambda x: same(ops.MINIMUM, same(ops.MAXIMUM, x, like(0, x)), like(1, x)),
    "isnan[fd]": _giving(op_of(math.isnan), BOOL),
    "isinf[fd]": _giving(op_of(math.isinf), BOOL),
    "finitef|isfinited": _giving(op_of(math.isfinite), BOOL),
    "signbit[fd]": _sign_bit,
    "(ll)?abs": partial(same, ops.ABSOLUTE),
    "popc(ll)?": _giving(op_of(math.popcount), INT32),
    "clz(ll)?": _giving(op_of(math.clz), INT32),
    "ffs(ll)?": _first_set_bit,
    "mul(64)?hi": partial(high_product, signed),
    "umul(64)?hi": partial(high_product, unsigned),
    "(int|ll|double)2(float|double)_rn": lambda x: x,
    "u(int|ll)2(float|double)_rn": unsigned,
}


def function_of(operation: Operation) -> Function:
    """What a `tt.extern_elementwise` does to one element."""
    symbol, dtype = operation.text("symbol"), operation.results[0].type.dtype
    if re.fullmatch(r"__nv_\w+_as_\w+", symbol):
        return lambda x: reinterpret(x, dtype)
    if found := re.fullmatch("__nv_(?:float|double)2(u?)(?:int|ll)_(r[nzdu])", symbol):
        rounding, whole = op_of(_ROUNDINGS[found[2]]), integer_type(dtype.bits, signed=not found[1])
        return lambda x: build.cast(build.cast(same(rounding, x), whole), dtype)
    for pattern, function in _FUNCTIONS.items():
        if re.fullmatch(f"__nv_(?:{pattern})", symbol):
            return partial(_converted, function, dtype)
    raise refusal(operation.span, f"the external function `{symbol}`")


def _converted(function: Function, dtype: DType, *args: Expr) -> Expr:
    return build.cast(function(*args), dtype)
