"""The kernel language: `from ferrule import lang as T`."""

from typing import TYPE_CHECKING
from typing import Any as _Any

from ferrule.ir.intrinsics.math import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    clz,
    copysign,
    cos,
    cosh,
    ctz,
    erf,
    erfc,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    fma,
    fmod,
    hypot,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    popcount,
    pow,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from ferrule.ir.types import parse_dtype as _parse_dtype
from ferrule.lang import cuda
from ferrule.lang.builtins.allocation import (
    SMEMPool,
    alloc_buffer,
    alloc_local,
    alloc_scalar,
    alloc_shared,
    decl_buffer,
    local_scalar,
    shared_scalar,
)
from ferrule.lang.builtins.collectives import (
    tvm_storage_sync,
    tvm_warp_activemask,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    tvm_warp_shuffle_xor,
)
from ferrule.lang.builtins.dot_products import dot2, dot4
from ferrule.lang.builtins.ids import (
    cluster_id,
    cta_id,
    cta_id_in_cluster,
    cta_id_in_pair,
    lane_id,
    launch_thread,
    thread_id,
    thread_id_in_wg,
    warp_id,
    warp_id_in_wg,
    warpgroup_id,
)
from ferrule.lang.builtins.instructions import Instructions as _Instructions
from ferrule.lang.builtins.launch import attr, device_entry, func_attr
from ferrule.lang.builtins.loops import grid, parallel, serial, thread_binding, unroll, vectorized
from ferrule.lang.builtins.operations import (
    Broadcast,
    Cast,
    Select,
    Shuffle,
    abs,
    ceildiv,
    evaluate,
    floordiv,
    floormod,
    hint,
    if_then_else,
    infinity,
    ldexp,
    max,
    max_value,
    min,
    min_value,
    nextafter,
    reinterpret,
    static_assert,
    thread_return,
    truncdiv,
    truncmod,
    vector,
)
from ferrule.lang.builtins.printing import print_buffer
from ferrule.lang.builtins.tensor_maps import tensor_map
from ferrule.lang.builtins.tvm_tensor_maps import (
    call_packed,
    tensormap_encode_tiled,
    tvm_stack_alloca,
)
from ferrule.lang.core import annotations as _annotations
from ferrule.lang.core.buffers import address_of
from ferrule.lang.core.slots import is_aligned, multiprocessors, prod
from ferrule.lang.core.values import TypeName as _TypeName
from ferrule.lang.core.values import Value, cast
from ferrule.lang.parser.functions import JitFunc, PrimFunc, jit, prim_func
from ferrule.lang.parser.handles import match_buffer
from ferrule.lang.parser.inlining import inline, macro, meta_class, meta_var

# These are both annotations and run-time objects, which type checkers allow only of `Any`.
Optional: _Any = _annotations.OptionalType
constexpr: _Any = _annotations.ConstexprType
handle: _Any = _annotations.HandleType()
let: _Any = _annotations.LetType()

if TYPE_CHECKING:  # To a type checker, these stand for what a kernel has under such an annotation.
    from ferrule.lang.core.buffers import BufferView as _BufferView

    Buffer = _BufferView
    bool = Value
    int8 = Value
    int16 = Value
    int32 = Value
    int64 = Value
    uint8 = Value
    uint16 = Value
    uint32 = Value
    uint64 = Value
    float16 = Value
    bfloat16 = Value
    float32 = Value
    float64 = Value
    float8_e4m3fn = Value
    float8_e5m2 = Value
    float8_e8m0fnu = Value
    float4_e2m1fn = Value
    i8 = Value
    i16 = Value
    i32 = Value
    i64 = Value
    u8 = Value
    u16 = Value
    u32 = Value
    u64 = Value
    f16 = Value
    bf16 = Value
    f32 = Value
    f64 = Value
else:
    Buffer = _annotations.BufferType
    bool = _TypeName("bool")
    int8 = _TypeName("int8")
    int16 = _TypeName("int16")
    int32 = _TypeName("int32")
    int64 = _TypeName("int64")
    uint8 = _TypeName("uint8")
    uint16 = _TypeName("uint16")
    uint32 = _TypeName("uint32")
    uint64 = _TypeName("uint64")
    float16 = _TypeName("float16")
    bfloat16 = _TypeName("bfloat16")
    float32 = _TypeName("float32")
    float64 = _TypeName("float64")
    float8_e4m3fn = _TypeName("float8_e4m3fn")
    float8_e5m2 = _TypeName("float8_e5m2")
    float8_e8m0fnu = _TypeName("float8_e8m0fnu")
    float4_e2m1fn = _TypeName("float4_e2m1fn")
    i8 = int8
    i16 = int16
    i32 = int32
    i64 = int64
    u8 = uint8
    u16 = uint16
    u32 = uint32
    u64 = uint64
    f16 = float16
    bf16 = bfloat16
    f32 = float32
    f64 = float64

ptx = _Instructions()
fabs = abs
nearbyint = round

__all__ = [
    "Broadcast",
    "Buffer",
    "Cast",
    "JitFunc",
    "Optional",
    "PrimFunc",
    "SMEMPool",
    "Select",
    "Shuffle",
    "Value",
    "abs",
    "acos",
    "acosh",
    "address_of",
    "alloc_buffer",
    "alloc_local",
    "alloc_scalar",
    "alloc_shared",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "attr",
    "bf16",
    "bfloat16",
    "bool",
    "call_packed",
    "cast",
    "ceil",
    "ceildiv",
    "cluster_id",
    "clz",
    "constexpr",
    "copysign",
    "cos",
    "cosh",
    "cta_id",
    "cta_id_in_cluster",
    "cta_id_in_pair",
    "ctz",
    "cuda",
    "decl_buffer",
    "device_entry",
    "dot2",
    "dot4",
    "erf",
    "erfc",
    "evaluate",
    "exp",
    "exp2",
    "exp10",
    "expm1",
    "f16",
    "f32",
    "f64",
    "fabs",
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "floor",
    "floordiv",
    "floormod",
    "fma",
    "fmod",
    "func_attr",
    "grid",
    "handle",
    "hint",
    "hypot",
    "i8",
    "i16",
    "i32",
    "i64",
    "if_then_else",
    "infinity",
    "inline",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_aligned",
    "isfinite",
    "isinf",
    "isnan",
    "jit",
    "lane_id",
    "launch_thread",
    "ldexp",
    "let",
    "local_scalar",
    "log",
    "log1p",
    "log2",
    "log10",
    "macro",
    "match_buffer",
    "max",
    "max_value",
    "meta_class",
    "meta_var",
    "min",
    "min_value",
    "multiprocessors",
    "nearbyint",
    "nextafter",
    "parallel",
    "popcount",
    "pow",
    "prim_func",
    "print_buffer",
    "prod",
    "ptx",
    "reinterpret",
    "round",
    "rsqrt",
    "serial",
    "shared_scalar",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "static_assert",
    "tan",
    "tanh",
    "tensor_map",
    "tensormap_encode_tiled",
    "thread_binding",
    "thread_id",
    "thread_id_in_wg",
    "thread_return",
    "trunc",
    "truncdiv",
    "truncmod",
    "tvm_stack_alloca",
    "tvm_storage_sync",
    "tvm_warp_activemask",
    "tvm_warp_shuffle",
    "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up",
    "tvm_warp_shuffle_xor",
    "u8",
    "u16",
    "u32",
    "u64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "vector",
    "vectorized",
    "warp_id",
    "warp_id_in_wg",
    "warpgroup_id",
]


def __getattr__(name: str) -> _Any:
    """The vector types, such as `T.float32x4`."""
    if dtype := _parse_dtype(name):
        return _TypeName(dtype)
    raise AttributeError(f"module 'ferrule.lang' has no attribute {name!r}", name=name)
