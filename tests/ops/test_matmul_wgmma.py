"""Each tiling of the Hopper kernel, whatever the heuristic would choose, and the code it gives."""

from functools import cache

import numpy as np
import pytest
from backends import Backend, on_hopper
from ml_dtypes import bfloat16
from quantized import check_product

import ferrule
from ferrule import lang as T
from ferrule.compiler import programs
from ferrule.compiler.folders import without_folders
from ferrule.compiler.resources import kernel_resources
from ferrule.ir.target import Target
from ferrule.lang.tuning.on_demand import FIRST_PARTIAL_TACTIC
from ferrule.ops import FloatQuantizedMatmulPlugin, QuantizedMatmulPlugin
from ferrule.ops.matmul.epilogue import Epilogue
from ferrule.ops.matmul.gpu.problem import GpuProblem
from ferrule.ops.matmul.hopper import choice as hopper
from ferrule.ops.matmul.hopper.stream_k import Division, PartialSums
from ferrule.ops.matmul.hopper.wgmma import multiply_with_wgmma
from ferrule.plugins.compiling.definition import TYPE_CODES
from ferrule.plugins.compiling.variants import VariantKey

TILINGS = {
    f"{choice.tiling.tokens}{'_streamed' * choice.only_streams_k}": choice.tiling
    for choice in hopper.CHOICES
}


@cache
def with_tiling(name):
    tiling = TILINGS[str(name)]

    @ferrule.plugin(namespace=f"tiles_of_{name}")
    class Fixed(QuantizedMatmulPlugin._definition.interface.cls):
        splits: int = 1
        pieces: int = 0

        def enqueue(self, x, c, y):
            rows = x.view(T.prod(x.shape[:-1]), x.shape[-1])
            problem = GpuProblem(self, rows, Epilogue(self, c, y))
            division = Division(tiling.tokens, self.splits, self.pieces, PartialSums(tiling.tokens))
            division.partial_sums.clear_for(self.pieces)
            multiply_with_wgmma(problem, tiling, (0, problem.channels), division)

    return Fixed


@on_hopper
@pytest.mark.parametrize(
    ("tokens", "dtype", "bits"),
    [
        (32, np.float16, 4),
        (64, bfloat16, 8),
        (128, np.float16, 8),
        (256, bfloat16, 4),
    ],
)
def test_every_way_in_and_out(backend, tokens, dtype, bits):
    def run(*inputs, **fields):
        return backend.run(backend.creator(with_tiling(tokens))(**fields), *inputs)

    m = tokens + 5
    for *problem, splits in [
        (2 * tokens - 1, 136, 1100, None, False, None, 1),  # With 2 * m and m, each main loop.
        (2 * m, 136, 456, 128, False, (136,), 1),
        (m, 72, 333, 16, True, (m, 72), 1),
        (m, 67, 700, 64, False, (m, 1), 2),
        (m, 132, 1100, 32, False, (132,), 3),
        (tokens - 1, 8, 2100, None, True, None, 7),
        (3, 8, 2100, 256, False, None, 8),  # Some blocks have no rows to add.
    ]:
        check_product(run, dtype, bits, *problem, splits=splits)
    for *problem, pieces in [
        (tokens, 136, 1100, 128, False, (136,), 1),
        (m, 67, 400, 16, True, (m, 1), 3),
    ]:
        if TILINGS[str(tokens)].streams_k:
            check_product(run, dtype, bits, *problem, pieces=pieces)


@on_hopper
@pytest.mark.parametrize(
    ("waves", "c_rows", "pieces"), [(0.4, 1, 2), (0.7, 3, 1), (1.1, 1, 3), (1.9, 1, 1), (1.7, 3, 1)]
)
@pytest.mark.slow
def test_idle_ctas_help_with_the_last_wave(backend, waves, c_rows, pieces):
    """Helpers have one piece, several or none. With rows of c, a CTA has no whole tile before."""

    def run(*inputs, **fields):
        return backend.run(backend.creator(with_tiling("64_streamed"))(**fields), *inputs)

    n = int(waves * 2 * backend.multiprocessors) * 64 - 8
    check_product(run, np.float16, 4, 3, n, 512, 128, False, (c_rows, n), pieces=pieces)


def test_the_checker_finds_no_fault():
    def run(*inputs, **fields):
        return Backend("emulated").run_checked(with_tiling(32), *inputs, **fields)

    check_product(run, bfloat16, 4, 70, 72, 1100, 128, False, (72,))
    check_product(run, bfloat16, 4, 20, 60, 3000, 32, True, (20, 60), splits=3)


@pytest.mark.slow
def test_the_checker_finds_no_fault_in_stream_k():
    def run(*inputs, **fields):
        return Backend("emulated").run_checked(with_tiling("64_streamed"), *inputs, **fields)

    check_product(run, bfloat16, 4, 70, 60, 1100, 128, False, None, pieces=2)
    check_product(run, bfloat16, 4, 3, 64 * 180, 384, 32, True, (3, 1), pieces=1)


@on_hopper
@pytest.mark.slow
def test_a_short_last_wave_is_launched_apart(backend):
    def run(*inputs, **fields):
        return backend.run(backend.creator(QuantizedMatmulPlugin)(**fields), *inputs)

    check_product(
        run, np.float16, 8, 256, 128 * backend.multiprocessors + 24, 1536, None, False, None
    )


@pytest.mark.gpu("sm_90a")
@pytest.mark.parametrize(
    ("bits", "group_size", "has_zero_points", "m", "c_shape"),
    [(4, 128, False, 24, None), (8, None, False, 48, (48, 1)), (4, 32, True, 100, (5120,))],
)
def test_stream_k_gives_the_same_bits_on_every_run(bits, group_size, has_zero_points, m, c_shape):
    """These sizes leave SMs idle on an H100 or H200. Each call meets the last one's flags."""

    def run(*inputs, **fields):
        plugin = QuantizedMatmulPlugin(**fields)
        first, *others = (Backend("cuda").run(plugin, *inputs) for _ in range(8))
        assert all(np.array_equal(first, other) for other in others)
        return first

    check_product(run, bfloat16, bits, m, 5120, 13824, group_size, has_zero_points, c_shape)


@pytest.mark.parametrize(
    ("arch", "m", "n", "kernels"),
    [
        ("sm_90a", 1, 4096, 1),
        ("sm_90a", 16, 512, 1),
        ("sm_90a", 100, 4096, 1),
        ("sm_90a", 256, 128 * 132 + 24, 2),  # The last wave has a tiling of its own.
        ("sm_80", 1, 512, 1),
        ("sm_80", 600, 4096, 2),  # A large tiling, and the one main loop of it that runs.
    ],
)
def test_a_direct_call_compiles_only_the_kernels_that_it_launches(monkeypatch, arch, m, n, kernels):
    twin = ferrule.emulated(QuantizedMatmulPlugin, arch)
    survey = twin._definition.compile

    def stop(key, target):
        if key.tactic >= 0:
            raise InterruptedError(key.tactic - FIRST_PARTIAL_TACTIC)
        return survey(key, target)

    monkeypatch.setattr(twin._definition, "compile", stop)
    # No other test has these types, so nothing is compiled for them yet.
    plugin = twin(weight=np.zeros(n * 1536, np.int8), scales=np.ones(n), output_dtype="bfloat16")
    with pytest.raises(InterruptedError) as stopped:
        plugin(np.zeros((m, 1536), np.float16))
    assert stopped.value.args[0] > 0
    assert stopped.value.args[0].bit_count() == kernels + (arch == "sm_90a")  # And one path.


@pytest.mark.parametrize(
    ("creator", "arch", "dtype", "bits"),
    [
        (QuantizedMatmulPlugin, "sm_90a", "bfloat16", 8),
        (FloatQuantizedMatmulPlugin, "sm_90a", "bfloat16", 8),
        (FloatQuantizedMatmulPlugin, "sm_90a", "float16", 4),
        (QuantizedMatmulPlugin, "sm_90a", "float32", 4),
        (QuantizedMatmulPlugin, "sm_80", "float16", 4),
        (QuantizedMatmulPlugin, "sm_80", "float32", 8),
        (QuantizedMatmulPlugin, "sm_120", "bfloat16", 8),
        (FloatQuantizedMatmulPlugin, "sm_120", "float32", 4),
    ],
)
@pytest.mark.slow
def test_no_kernel_spills_or_is_serialised(creator, arch, dtype, bits):
    definition = creator._definition
    key = VariantKey(0, (TYPE_CODES[dtype], 0), (TYPE_CODES[dtype],), ((8, 4).index(bits), 0))
    sources = definition.compile(key, Target("cuda", arch)).sources
    kernels = [kernel for source in sources for kernel in kernel_resources(source)]
    assert kernels
    found = {kernel.kernel: kernel.problems for kernel in kernels if kernel.problems}
    if (creator, bits) == (FloatQuantizedMatmulPlugin, 8):  # ptxas spills a little, for occupancy.
        found.pop("multiply_in_float32_kernel", None)
    assert found == {}


@pytest.mark.slow
def test_forcing_a_tiling_adds_no_kernel_to_an_export():
    def kernels(tactic):
        key = VariantKey(tactic, (TYPE_CODES["bfloat16"], 0), (TYPE_CODES["bfloat16"],), (0, 0))
        source = QuantizedMatmulPlugin._definition.compile(key, Target("cuda", "sm_90a")).sources[0]
        return {image.symbol for image in programs.images_of(without_folders(source))}

    assert kernels(100) | kernels(101) < kernels(0)
