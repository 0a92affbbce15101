"""The headers of C's library that kernels include. NVRTC has their functions, but not the files."""

from __future__ import annotations

import math
from functools import cache

from ferrule.ir.types import FLOAT32, FLOAT64

_BITS = (8, 16, 32, 64)
# Only the first form is a constant expression.
_FLOAT_OF_BITS = """\
#if __CUDACC_VER_MAJOR__ >= 13
#define FR_FLOAT_OF_BITS(bits) __builtin_bit_cast(float, bits)
#else
#define FR_FLOAT_OF_BITS(bits) __int_as_float(bits)
#endif
"""


def _macros(**values: object) -> str:
    return "".join(f"#ifndef {k}\n#define {k} ({v})\n#endif\n" for k, v in values.items())


def _integer_range(name: str, bits: int, suffix: str = "") -> str:
    largest = f"{(1 << bits - 1) - 1}{suffix}"
    unsigned = f"{(1 << bits) - 1}{'U' * (bits >= 32)}{suffix}"
    limits = {f"{name}_MAX": largest, f"{name}_MIN": f"-{largest} - 1", f"U{name}_MAX": unsigned}
    return _macros(**limits)


def _stdint() -> str:
    # ferrule/numbers.h has defined the types of exact widths.
    text = "typedef int64_t intptr_t, intmax_t;\ntypedef uint64_t uintptr_t, uintmax_t;\n"
    for bits in _BITS:
        text += _integer_range(f"INT{bits}", bits, "L" * (bits == 64))
        for sign in ("", "u"):
            suffix = sign.upper() * (bits >= 32) + "L" * (bits == 64)
            text += f"#define {sign.upper()}INT{bits}_C(x) x{f'##{suffix}' * bool(suffix)}\n"
    return text + _macros(SIZE_MAX="UINT64_MAX")


def _limits() -> str:
    widths = (("SHRT", 16, ""), ("INT", 32, ""), ("LONG", 64, "L"), ("LLONG", 64, "LL"))
    narrow = _macros(CHAR_BIT=8, SCHAR_MIN=-128, SCHAR_MAX=127, UCHAR_MAX=255)
    return narrow + "".join(_integer_range(*width) for width in widths)


def _float() -> str:
    text = ""
    for name, dtype, least, suffix in (("FLT", FLOAT32, -126, "f"), ("DBL", FLOAT64, -1022, "")):
        values = {
            "MAX": dtype.largest_finite,
            "MIN": 2.0**least,
            "EPSILON": 0.5**dtype.mantissa_bits,
        }
        text += _macros(**{f"{name}_{key}": f"{value!r}{suffix}" for key, value in values.items()})
    return text


def _math() -> str:
    return _FLOAT_OF_BITS + _macros(
        INFINITY="FR_FLOAT_OF_BITS(0x7f800000)",
        NAN="FR_FLOAT_OF_BITS(0x7fc00000)",
        HUGE_VALF="INFINITY",
        HUGE_VAL="(double)INFINITY",
        M_E=math.e,
        M_LOG2E=math.log2(math.e),
        M_LN2=math.log(2),
        M_LN10=math.log(10),
        M_PI=math.pi,
        M_PI_2=math.pi / 2,
        M_PI_4=math.pi / 4,
        M_1_PI=1 / math.pi,
        M_2_PI=2 / math.pi,
        M_2_SQRTPI=2 / math.sqrt(math.pi),
        M_SQRT2=math.sqrt(2),
        M_SQRT1_2=math.sqrt(0.5),
    )


# What C++'s form of each header also puts in namespace std.
_IN_STD = {
    "stdint": "intptr_t uintptr_t " + " ".join(f"int{bits}_t uint{bits}_t" for bits in _BITS),
    "stddef": "size_t ptrdiff_t",
    "stdio": "printf",
    "stdlib": "abs",
    "string": "memcpy memset",
    "math": "abs fabs fmin fmax fmod fma floor ceil trunc round rint nearbyint copysign sqrt cbrt "
    "hypot pow exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh "
    "erf erfc ldexp frexp isnan isinf isfinite signbit",
}


@cache
def c_headers() -> dict[str, str]:
    """Each one's text, by name."""
    texts = {"stdint": _stdint(), "limits": _limits(), "float": _float(), "math": _math()}
    headers = {}
    for stem in ("assert", *texts, *_IN_STD):
        names = "".join(f"using ::{name};\n" for name in _IN_STD.get(stem, "").split())
        headers[f"{stem}.h"] = f"#pragma once\n{texts.get(stem, '')}"
        headers[f"c{stem}"] = f"#pragma once\n#include <{stem}.h>\nnamespace std {{\n{names}}}\n"
    return headers
