"""Pure functions. Each one defined here is `T.<name>` in the language."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

from ferrule.ir.intrinsic import Intrinsic, Promoted, Signature, intrinsic
from ferrule.ir.types import BOOL, FLOAT32, INT32

if TYPE_CHECKING:
    from ferrule.lang.core.values import Value

P = ParamSpec("P")
_FLOATS = Promoted(("float",), otherwise=FLOAT32)
_FLOAT_TEST = Promoted(("float",), result=BOOL, otherwise=FLOAT32)
_BIT_COUNT = Promoted(("int", "uint"), result=INT32)


# These two have type rules of their own, in the language.
LDEXP = Intrinsic("ldexp", "::ldexp$f($*)", "__builtin_ldexp$f($*)")
NEXTAFTER = Intrinsic("nextafter", "::nextafter$f($*)", "__builtin_nextafter$f($*)")
FAST_DIVIDE = Intrinsic(
    "fdividef", "__fdividef($*)", "(($0) / ($1))", Signature((FLOAT32,) * 2, FLOAT32)
)
FAST_EXP2 = Intrinsic("fast_exp2", *("fr::fast_exp2($0)",) * 2, Signature((FLOAT32,), FLOAT32))


def _libm(name: str) -> Callable[[Callable[P, Any]], Callable[P, Value]]:
    return intrinsic(_FLOATS, cuda=f"::{name}$f($*)", cpu=f"__builtin_{name}$f($*)")


@_libm("exp")
def exp(x: Any) -> Any:
    """e raised to the power x."""
    return math.exp(x)


@_libm("exp2")
def exp2(x: Any) -> Any:
    """2 raised to the power x."""
    return math.exp2(x)


@_libm("log")
def log(x: Any) -> Any:
    """The natural logarithm."""
    return math.log(x)


@_libm("log2")
def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return math.log2(x)


@_libm("log1p")
def log1p(x: Any) -> Any:
    """The natural logarithm of 1 + x, accurate for small x."""
    return math.log1p(x)


@_libm("pow")
def pow(x: Any, y: Any) -> Any:
    """x raised to the power y."""
    return math.pow(x, y)


@_libm("sqrt")
def sqrt(x: Any) -> Any:
    """The square root, correctly rounded."""
    return math.sqrt(x)


@intrinsic(_FLOATS, cuda="::rsqrt$f($0)", cpu="(1 / __builtin_sqrt$f($0))")
def rsqrt(x: Any) -> Any:
    """One over the square root."""
    return 1 / math.sqrt(x)


@_libm("erf")
def erf(x: Any) -> Any:
    """The error function."""
    return math.erf(x)


@intrinsic(_FLOATS, cuda="(1 / (1 + ::exp$f(-($0))))", cpu="(1 / (1 + __builtin_exp$f(-($0))))")
def sigmoid(x: Any) -> Any:
    """The logistic function, 1 / (1 + exp(-x))."""
    return 1 / (1 + math.exp(-x))


@_libm("sin")
def sin(x: Any) -> Any:
    """The sine of an angle in radians."""
    return math.sin(x)


@_libm("cos")
def cos(x: Any) -> Any:
    """The cosine of an angle in radians."""
    return math.cos(x)


@_libm("tanh")
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return math.tanh(x)


@_libm("exp10")
def exp10(x: Any) -> Any:
    """10 raised to the power x."""
    return 10.0**x


@_libm("expm1")
def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate for small x."""
    return math.expm1(x)


@_libm("log10")
def log10(x: Any) -> Any:
    """The logarithm to base 10."""
    return math.log10(x)


@_libm("erfc")
def erfc(x: Any) -> Any:
    """1 - erf(x), accurate for large x."""
    return math.erfc(x)


@_libm("tan")
def tan(x: Any) -> Any:
    """The tangent of an angle in radians."""
    return math.tan(x)


@_libm("asin")
def asin(x: Any) -> Any:
    """The angle in radians whose sine is x."""
    return math.asin(x)


@_libm("acos")
def acos(x: Any) -> Any:
    """The angle in radians whose cosine is x."""
    return math.acos(x)


@_libm("atan")
def atan(x: Any) -> Any:
    """The angle in radians whose tangent is x."""
    return math.atan(x)


@_libm("atan2")
def atan2(y: Any, x: Any) -> Any:
    """The angle in radians of the point (x, y)."""
    return math.atan2(y, x)


@_libm("sinh")
def sinh(x: Any) -> Any:
    """The hyperbolic sine."""
    return math.sinh(x)


@_libm("cosh")
def cosh(x: Any) -> Any:
    """The hyperbolic cosine."""
    return math.cosh(x)


@_libm("asinh")
def asinh(x: Any) -> Any:
    """The inverse hyperbolic sine."""
    return math.asinh(x)


@_libm("acosh")
def acosh(x: Any) -> Any:
    """The inverse hyperbolic cosine."""
    return math.acosh(x)


@_libm("atanh")
def atanh(x: Any) -> Any:
    """The inverse hyperbolic tangent."""
    return math.atanh(x)


@_libm("fmod")
def fmod(x: Any, y: Any) -> Any:
    """The remainder of x / y, with the sign of x."""
    return math.fmod(x, y)


@_libm("hypot")
def hypot(x: Any, y: Any) -> Any:
    """The square root of x * x + y * y, without overflow on the way."""
    return math.hypot(x, y)


@_libm("copysign")
def copysign(x: Any, y: Any) -> Any:
    """The magnitude of x with the sign of y."""
    return math.copysign(x, y)


@_libm("floor")
def floor(x: Any) -> Any:
    """The largest whole number not above x, as a float."""
    return float(math.floor(x))


@_libm("ceil")
def ceil(x: Any) -> Any:
    """The smallest whole number not below x, as a float."""
    return float(math.ceil(x))


@_libm("trunc")
def trunc(x: Any) -> Any:
    """x without its fraction, as a float."""
    return float(math.trunc(x))


@_libm("rint")
def round(x: Any) -> Any:
    """The nearest whole number, as a float. Ties go to the even one."""
    return float(builtins.round(x))


@intrinsic(_FLOATS, cuda="fr::fma($*)", vector="fr::fma($*)")
def fma(x: Any, y: Any, z: Any) -> Any:
    """x * y + z, rounded once. The compiler never fuses these by itself."""
    return x * y + z


@intrinsic(_FLOAT_TEST, cuda="::isnan($0)", cpu="bool(__builtin_isnan($0))")
def isnan(x: Any) -> Any:
    """Whether x is not a number."""
    return math.isnan(x)


@intrinsic(_FLOAT_TEST, cuda="::isinf($0)", cpu="bool(__builtin_isinf($0))")
def isinf(x: Any) -> Any:
    """Whether x is an infinity of either sign."""
    return math.isinf(x)


@intrinsic(_FLOAT_TEST, cuda="::isfinite($0)", cpu="bool(__builtin_isfinite($0))")
def isfinite(x: Any) -> Any:
    """Whether x is neither infinite nor NaN."""
    return math.isfinite(x)


@intrinsic(_BIT_COUNT, cuda="fr::popcount($0)", bounds=lambda _: (0, 64))
def popcount(bits: Any, /, *, _width: int = 32) -> Any:
    """The number of bits that are set."""
    return (bits % (1 << _width)).bit_count()


@intrinsic(_BIT_COUNT, cuda="fr::clz($0)", bounds=lambda _: (0, 64))
def clz(bits: Any, /, *, _width: int = 32) -> Any:
    """The number of zero bits above the highest set one; the type's width for 0."""
    return _width - (bits % (1 << _width)).bit_length()


@intrinsic(_BIT_COUNT, cuda="fr::ctz($0)", bounds=lambda _: (0, 64))
def ctz(bits: Any, /, *, _width: int = 32) -> Any:
    """The number of zero bits below the lowest set one; the type's width for 0."""
    return (bits & -bits).bit_length() - 1 if bits else _width
