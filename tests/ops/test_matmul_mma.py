"""Both `mma.sync` kernels: the narrow one on Hopper, and the pipelined one for every GPU."""

from functools import partial

import numpy as np
import pytest
from backends import Backend, on_hopper
from ml_dtypes import bfloat16
from quantized import check_extremes, check_floats, check_product, random_weight

import ferrule
from ferrule import lang as T
from ferrule.ops import FloatQuantizedMatmulPlugin, QuantizedMatmulPlugin
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.mma import choice
from ferrule.ops.matmul.mma.tiles import Plan
from ferrule.plugins.calling.emulation import kernels_never_run

NARROW, PIPELINED, PLANNED = 102, 103, 1


def with_a_given_plan(creator):
    @ferrule.plugin(namespace="pipelined", name=f"Planned{creator.name}")
    class Planned(creator._definition.interface.cls):
        """Small problems can reach every tiling, and Hopper the variants that its tactic lacks."""

        position: int = 0
        slices: int = 1
        splits: int = 1
        unsplit: int = 0
        height: int = 8

        @ferrule.tactic(PLANNED)
        def planned(self, x, c, y):
            rows = x.view(T.prod(x.shape[:-1]), x.shape[-1])
            chosen = self.position, Plan(self.slices, self.splits, self.unsplit, self.height)
            choice.multiply(GpuProblem(self, rows, Epilogue(self, c, y)), lambda *_: chosen)

    return Planned


INTEGERS, FLOATS = map(with_a_given_plan, (QuantizedMatmulPlugin, FloatQuantizedMatmulPlugin))


def plans(tilings):
    """Each width of each tiling, with M, N, K and the shape of c. The rings go round twice."""
    for position, tiling in enumerate(tilings):
        for i, m in enumerate((tiling.widths[0] + 3, *tiling.widths)):
            slices, splits = max(tiling.most_slices >> i, tiling.least_slices), (1, 3)[i % 2]
            n, k = (260, 37, 35, 292, 36)[i % 5], 64 * slices * (2 * tiling.most_stages + 1) - 28
            plan = {"position": position, "slices": slices, "splits": splits}
            height = tiling.tokens if i else tiling.widths[0]
            yield plan | {"height": height}, (m, n, k), ((n,), (m, 1), None, (m, n), None)[i % 5]
        # Two rows of CTAs, and only the last channels are split.
        plan |= {"splits": 2, "unsplit": 256, "height": tiling.tokens}
        yield plan, (tiling.tokens + 3, 280, 200), (tiling.tokens + 3, 280)


def check_integer_plans(run, dtype, bits):
    fast, general = [(128, False), (None, False)], [(128, True), (16, True), (48, False)]
    paths = [(choice.FAST, fast), (choice.GENERAL, general)]
    for tilings, formats in [(choice.FLOAT32, general + fast)] if dtype == np.float32 else paths:
        for i, (plan, sizes, c_shape) in enumerate(plans(tilings)):
            check_product(run, dtype, bits, *sizes, *formats[i % len(formats)], c_shape, **plan)


def on_a_gpu(creator, *inputs, **fields):
    return Backend("cuda").run(creator(**fields), *inputs, tactic=PLANNED)


@on_hopper
def test_narrow_ctas_of_every_width_and_depth(backend):
    def run(*inputs, **fields):
        plugin = backend.creator(QuantizedMatmulPlugin)(**fields)
        return backend.run(plugin, *inputs, tactic=NARROW)

    for tiles in (1, 3, 6, 9, 17):  # For each SM; some get one fewer.
        n = 16 * (tiles * backend.multiprocessors - 1) - 3
        check_product(run, bfloat16, 4, 3, n, 300, 128, False, (n,))
    check_product(run, bfloat16, 4, 37, 33 * backend.multiprocessors, 300, 32, True, None)
    for m, group_size, has_zero_points in [(1, None, False), (8, 16, True), (16, 2048, True)]:
        # The ring goes round more than twice.
        check_product(run, bfloat16, 4, m, 40, 15000, group_size, has_zero_points, None)


@pytest.mark.parametrize(
    ("dtype", "bits", "problems"),
    [
        (bfloat16, 8, [(1, 33, 4400, None, False, None), (2, 5, 0, None, False, (2, 5))]),
        (np.float32, 4, [(5, 70, 1333, 16, True, (5, 70))]),
    ],
)
@pytest.mark.slow
def test_few_tokens_as_ampere_runs_them(dtype, bits, problems):
    def run(*inputs, **fields):
        return ferrule.emulated(QuantizedMatmulPlugin, "sm_80", check=True)(**fields)(*inputs)

    for problem in problems:
        check_product(run, dtype, bits, *problem)


@pytest.mark.slow
def test_every_pipelined_tiling_passes_the_checker():
    twin = ferrule.emulated(INTEGERS, check=True)

    def run(*inputs, **fields):
        return twin(**fields)(*inputs, tactic=PLANNED)

    check_integer_plans(run, bfloat16, 4)
    check_extremes(lambda x, **fields: [run(x, np.zeros(1, "f"), **fields)], bfloat16, 4, 1)
    assert not [name for name in kernels_never_run(twin) if "matmul/mma/" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_every_pipelined_plan_for_integers(dtype, bits):
    run = partial(on_a_gpu, INTEGERS)
    check_integer_plans(run, dtype, bits)
    if dtype != np.float16:
        check_extremes(lambda x, **fields: [run(x, np.zeros(1, "f"), **fields)], dtype, bits, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "formats", [("tensor", (1, 0), (128, 128), (5, 192)), ("mxfp4", "nvfp4")], ids=["fp8", "fp4"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_every_pipelined_plan_for_floats(dtype, formats):
    for format in formats:
        for plan, sizes, c_shape in plans(choice.FLOAT32 if dtype == np.float32 else choice.FAST):
            check_floats(partial(on_a_gpu, FLOATS), dtype, format, *sizes, c_shape, **plan)


@pytest.mark.gpu("sm_90a")
def test_split_sums_repeat_exactly():
    rng = np.random.default_rng(0)
    weight, _ = random_weight(rng, 256, 16384, 4, 128, False)
    plugin = QuantizedMatmulPlugin(**weight.fields(), output_dtype="float32")
    x = rng.standard_normal((16, 16384)).astype(bfloat16)
    results = {Backend("cuda").run(plugin, x, tactic=PIPELINED).tobytes() for _ in range(20)}
    assert len(results) == 1
