"""What a launch of a Triton kernel means in `enqueue`, and how a wrong one is refused."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from kernel_support import define

import ferrule
from ferrule.compiler.raw_code import GpuOnlyError
from ferrule.compiler.resources import kernel_resources
from ferrule.ir.target import Target, cpu_target
from ferrule.plugins.calling.access import definition_of

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from foreign import pairs, unusual  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402, F401

AMPERE = Target("cuda", "sm_80")
_numbers = itertools.count()


@triton.jit
def fill(y, n, VALUE: tl.constexpr, BLOCK: tl.constexpr = 32):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, VALUE, i < n)


@triton.heuristics({"VALUE": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def fill_by_heuristic(y, n, VALUE: tl.constexpr):
    fill(y, n, VALUE)


@triton.jit
def bump_in_loop(x, y, n):
    ahead, behind = x + tl.arange(0, 16), y + tl.arange(0, 16)
    for _ in range(n):
        tl.atomic_add(behind, tl.load(ahead))
        ahead += 16
        behind += 16


@triton.jit
def odd_range():
    return tl.arange(0, 3)


@triton.jit
def calls_odd_range(y):
    tl.store(y + odd_range(), 0)


@triton.autotune(
    [triton.Config({"VALUE": 1}), triton.Config({"VALUE": 2})],
    key=[],
    prune_configs_by={"early_config_prune": lambda all, args, **_: all[: 1 + (args["n"] > 4)]},
)
@triton.jit
def pruned_by_size(y, n, VALUE: tl.constexpr):
    fill(y, n, VALUE)


def plain_wrapper(y, n):
    fill[(1,)](y, n, 0)


def plugin_with(*lines, **names):
    body = "".join(f"\n        {line}" for line in lines)
    source = f"""
@ferrule.plugin(name="Launch{next(_numbers)}", namespace="triton_tests")
class Launch:
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        n = x.size{body}
"""
    names |= {name: value for name, value in globals().items() if "__" not in name}
    return define(source, **names)["Launch"]


def source_for(creator, target):
    definition = definition_of(creator)
    return definition.compile(next(definition.variant_keys(target)), target).sources[0]


def test_scalars_tuples_none_functions_and_types_are_arguments():
    x = np.arange(3 * 37, dtype=np.float32).reshape(3, 37)
    assert np.array_equal(unusual.Mixed()(x), -(2 * x + 10.5))
    assert np.array_equal(unusual.Mixed(slope=3, flag=False, wide=-1)(x), 3 * x + 4.5)


def test_configurations_are_tactics_and_one_that_cannot_compile_is_passed_over():
    plugin, x = unusual.Padding(), np.ones((48, 40), ml_dtypes.bfloat16)
    _, too_small, _, of_32 = plugin.tactics(x, device="cpu")
    assert set(plugin(x)) == set(plugin(x, tactic=too_small)) == {11624}
    assert set(plugin(x[:21])) == {1624}
    assert set(plugin(x, tactic=of_32)) == {3224}
    with pytest.raises(ferrule.ArgumentError, match=r"`xs` needs strides .* 16 bytes, not 78"):
        plugin(np.ones((2, 39), ml_dtypes.bfloat16))


def test_constants_follow_from_a_bucket_and_a_larger_size_is_refused():
    plugin = plugin_with(
        "size = ferrule.bucket(n, 16, 4, 8)",
        "offset = 100",
        "fill_by_heuristic[(1,)](y, n, VALUE=offset + size * (2 if n % 2 == 1 else 1))",
        "offset = 0",
        "for turn in range(min(n - 15, 1)):",
        "    offset += 1",
        "    fill[(1,)](y, offset, -1)",
    )()
    found = {n: plugin(np.zeros(n, np.float32)).tolist() for n in (1, 4, 5, 8, 16)}
    expected = {1: [108], 4: [104] * 4, 5: [116] * 5, 8: [108] * 8, 16: [-1] + [116] * 15}
    assert found == expected
    with pytest.raises(ferrule.ArgumentError, match="choices up to 16, but the size is 17"):
        plugin(np.zeros(17, np.float32))


def test_an_integer_that_its_parameter_cannot_hold_is_refused():
    plugin = plugin_with("fill[(1,)](y, n << 30, 7, BLOCK=1)")()
    assert plugin(np.zeros(1, np.float32)).tolist() == [7]
    with pytest.raises(ferrule.ArgumentError, match=r"`n` .* is int32.* cannot be 2147483648"):
        plugin(np.zeros(2, np.float32))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fill[(1,)](y, n, 0, triton.next_power_of_2(n))", "(?s)`BLOCK` of `fill`.*ferrule.bucket"),
        ("fill_by_heuristic[(1,)](y, n)", "`VALUE` of `fill_by_heuristic` must be known"),
        ("fill[(1,)](y, n, 0, num_warp=4)", "(?s)no parameter or option `num_warp`.*num_warps"),
        ("fill[(1,)](y, n, 0, num_warps=3)", "num_warps must be a power of 2"),
        ("fill[(1,)](y, n)", "needs an argument for `VALUE`"),
        ("fill[(1,)](y, n, 0, n=1)", "multiple values for argument 'n'"),
        ("fill[(1,)](y, 'n', 0)", "`n` cannot be a Python str"),
        ("fill[(1,)](y, n, x)", "`VALUE` is a tl.constexpr, so it cannot be a tensor"),
        ("fill[n](y, n, 0)", "a grid is a tuple of 1 to 3 integers"),
        ("fill[(n * 0.5,)](y, n, 0)", "an extent of a grid must be an integer"),
        ("fill(y, n, 0)", "needs a grid"),
        ("plain_wrapper(y, n)", "(?s)`plain_wrapper` is a plain Python function.*@T.inline"),
        ("fill[(1,)](y, y.numel(), 0)", "(?s)no attribute `numel`.*use `.size`"),
        ("fill[(1,)](y, y.size(0), 0)", r"(?s)`y.size` is a number.*shape\[axis\]"),
        ("for i in T.parallel(n): fill[(1,)](y, n, 0)", "only possible in host code"),
        ("pruned_by_size[(1,)](y, n)", "`early_config_prune` of `pruned_by_size` can test only"),
        ("pruned_by_size[(1,)](y, n, VALUE=1)", "is set by @triton.autotune"),
        ("TensorDescriptor(x, [n], [1], [16, 16])", "1 to 5 axes"),
        ("ferrule.bucket(9, 4, 8)", "choices up to 8, but the size is 9"),
        ("bump_in_loop[(1,)](y, x, n)", "writes to an input"),
    ],
)
def test_a_wrong_launch_is_refused(line, message):
    with pytest.raises(ferrule.KernelError, match=message):
        source_for(plugin_with(line), AMPERE)


def test_a_pointer_that_is_only_read_beside_a_written_one_may_be_an_input():
    assert source_for(plugin_with("bump_in_loop[(1,)](x, y, n)"), AMPERE).binaries


def test_tritons_error_is_at_the_line_of_the_helper():
    with pytest.raises(ferrule.KernelError, match="power of 2") as caught:
        source_for(plugin_with("calls_odd_range[(1,)](y)"), cpu_target())
    assert caught.value.span.excerpt().split() == ["return", "tl.arange(0,", "3)", "^" * 15]
    assert "odd_range()" in caught.value.callers[0].excerpt()


def test_an_unknown_release_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.10.0")
    with pytest.raises(ferrule.KernelError, match=r"does not know how Triton 3\.10\.0 launches"):
        source_for(plugin_with("fill[(1,)](y, n, 0)"), AMPERE)


def test_a_kernel_with_another_hidden_parameter_is_refused(monkeypatch):
    def with_one_more(*arguments, real=triton.compile):
        compiled = real(*arguments)
        compiled.asm["ptx"] = compiled.asm["ptx"].replace("fill(", "fill(.param .u64 hidden,")
        return compiled

    monkeypatch.setattr(triton, "compile", with_one_more)
    with pytest.raises(ferrule.KernelError, match=r"\[8, 8, 4, 8, 8\] bytes.* \[8, 4, 8, 8\]"):
        source_for(plugin_with("fill[(1,)](y, n, 0)"), AMPERE)


def test_a_kernel_of_ours_and_its_emulated_twin_can_launch_one():
    inner = define(
        """
        @T.jit
        def inner(y: T.Buffer):
            fill[(1,)](y, y.size, 3)
        """,
        fill=fill,
    )["inner"]
    creator = plugin_with("inner(y)", inner=inner)
    source = source_for(creator, AMPERE)
    assert not source.needs_nvrtc
    assert {(x.kernel, 0 < x.registers < 32) for x in kernel_resources(source)} == {("fill", True)}
    assert ferrule.emulated(creator, "sm_80")()(np.zeros(2, np.float32)).tolist() == [3, 3]


def test_what_only_a_gpu_can_run_still_compiles_for_one():
    with pytest.raises(GpuOnlyError):
        unusual.Early()(np.zeros(1024, np.float32))
    (binary, _), *_ = source_for(unusual.Early, Target("cuda", "sm_90a")).binaries
    assert binary.starts_early
    assert b"0f3F800000" in binary.ptx  # It has been told its target, so it adds 1.


def test_the_filter_has_a_size_that_depends_on_its_data():
    x = np.random.default_rng(0).standard_normal(4099, np.float32)
    kept, total = pairs.example("keep_positive").KeepPositive()(x)
    assert total == len(kept)
    assert np.array_equal(kept, x[x > 0])


@triton.jit
def seven():
    return 7


@triton.jit
def eight():
    return 8


FACTOR = tl.constexpr(1)


@triton.jit
def store_product(y):
    tl.store(y, seven() * FACTOR)


@pytest.mark.parametrize(
    ("name", "replacement", "product"), [("seven", eight, 8), ("FACTOR", tl.constexpr(3), 21)]
)
def test_a_gpu_gets_the_helper_and_the_global_that_the_cpu_ran(
    monkeypatch, name, replacement, product
):
    def stored_by_a_new_plugin():
        plugin = plugin_with("store_product[(1,)](y)")
        ptx = b"".join(binary.ptx for binary, _ in source_for(plugin, AMPERE).binaries)
        words = np.uint32([int(x) for x in re.findall(rb"mov\.\w+\s+%r\d+, (\d+);", ptx)])
        return plugin()(np.zeros(1, np.float32)).tolist(), words.view(np.float32).tolist()

    assert stored_by_a_new_plugin() == ([7], [7])
    monkeypatch.setitem(globals(), name, replacement)  # As running a notebook's cell again does.
    assert stored_by_a_new_plugin() == ([product], [product])


def test_a_wrong_option_is_refused_at_the_launch():
    with pytest.raises(ferrule.KernelError, match="power of 2") as caught:
        source_for(plugin_with("fill[(1,)](y, n, 0, num_warps=3)"), cpu_target())
    assert "num_warps=3" in caught.value.span.excerpt()
