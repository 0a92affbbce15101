"""Plugins with the kinds of argument, option and decorator that the examples lack."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule


class Line(NamedTuple):
    slope: object
    offset: object


@triton.jit
def negated(x):
    return -x


@triton.jit(do_not_specialize=["one"])
def mixed_kernel(x, absent, y, shape, line, flag, wide: tl.int64, half: tl.float16, one, huge,
                 finish: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr = 64):  # fmt: skip
    column = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0) * shape[1] + column, column < shape[1]
    values = tl.load(x + place, inside) * line.slope + line.offset + half + one
    values += (wide >> 32).to(DTYPE) + (huge >> 33).to(DTYPE)
    if absent is not None:
        values += tl.load(absent)
    if flag:
        values = finish(values)
    tl.store(y + place, values, inside)


@ferrule.plugin(namespace="triton_tests")
class Mixed:
    x = ferrule.Input("float32", ndim=2)
    slope: float = 2.0
    flag: bool = True
    wide: int = 5 << 32

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        mixed_kernel[x.shape[0], 1](
            x, None, y, x.shape, Line(self.slope, -3), self.flag, self.wide, 0.5, 1, 7 << 33,
            negated, x.dtype, launch_cooperative_grid=True, maxnreg=64,
        )  # fmt: skip

    def reference(self, x):
        return (x * self.slope - 3 + 0.5 + 1 + (self.wide >> 32) + 7) * (-1 if self.flag else 1)


def set_block(args):
    args["xs"].block_shape = [args["ROWS"], 64]


@triton.autotune(
    [
        triton.Config({"ROWS": 8}, pre_hook=set_block),  # Its static_assert fails.
        triton.Config({"ROWS": 16}, pre_hook=set_block),
        triton.Config({"ROWS": 32}, num_warps=2, pre_hook=set_block),
        triton.Config({"ROWS": 64}, pre_hook=set_block),
    ],
    key=[],
    prune_configs_by={"early_config_prune": lambda configs, args, **_: configs[:3]},
)
@triton.heuristics({"IS_WHOLE": lambda a: a["rows"] % a["ROWS"] == 0 and a["rows"] > 0})
@triton.jit
def padding_kernel(xs, y, rows, ROWS: tl.constexpr, IS_WHOLE: tl.constexpr):
    tl.static_assert(ROWS > 8)
    block = xs.load([tl.program_id(0) * ROWS, 0]).to(tl.float32)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outside = tl.sum((block != block).to(tl.int32), 1)
    tl.store(y + row, outside + 100 * ROWS + 10000 * IS_WHOLE, row < rows)


@ferrule.plugin(namespace="triton_tests")
class Padding:
    """For each row: the columns that it lacks of 64, and the constants that it was run with."""

    x = ferrule.Input("bfloat16", ndim=2)

    def outputs(self, x):
        return ferrule.TensorSpec(x.shape[:1], "int32")

    def enqueue(self, x, y):
        xs = TensorDescriptor(x, x.shape, x.stride(), [1, 1], padding="nan")
        padding_kernel[lambda meta: [triton.cdiv(meta["rows"], meta["ROWS"])]](xs, y, x.shape[0])


@triton.jit
def early_kernel(x, y, BLOCK: tl.constexpr):
    tl.extra.cuda.gdc_wait()
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    same = tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [tl.load(x + i)], tl.float32, True, 1
    )
    tl.store(y + i, same + tl.target_info.cuda_capability_geq(9))


@ferrule.plugin(namespace="triton_tests")
class Early:
    """Clusters and dependent launch. Its inline assembly runs only on a GPU."""

    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        ferrule.require(x.size % 1024 == 0, "x has whole blocks")
        return x

    def enqueue(self, x, y):
        early_kernel[(x.size // 1024,)](x, y, BLOCK=1024, num_ctas=2, launch_pdl=True)

    def reference(self, x):
        return x + 1

    @staticmethod
    def examples(rng):
        yield {}, [rng.random(2048, "float32")]
