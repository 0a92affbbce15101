"""Every kernel that Ferrule ships runs under the checker."""

import pytest
from conformance.judging import first_failure, judge

import ferrule
from ferrule.conformance.cases import generate
from ferrule.conformance.checks import Place
from ferrule.plugins.calling.emulation import kernels_never_run
from ferrule.runtime.devices import CPU, Device

BUILT_INS = [creator for creator in ferrule.registry.creators() if creator.namespace == "ferrule"]
ON_TILES = (
    ferrule.ops.AttentionPlugin,
    ferrule.ops.DeformConv2dPlugin,
    ferrule.ops.W8A8MatmulPlugin,
)
MATMULS = (ferrule.ops.QuantizedMatmulPlugin, ferrule.ops.FloatQuantizedMatmulPlugin)
SLOW = (
    *ON_TILES,
    *MATMULS,
    ferrule.ops.QuantizedExpertsPlugin,
    ferrule.ops.RoiAlignPlugin,
    ferrule.ops.NmsPlugin,
    ferrule.ops.DynamicNmsPlugin,
    ferrule.ops.UniquePlugin,
)
# No example is large enough for W8A8's larger tiles or for stream-K. Their own tests check them.
FOR_LARGE_PRODUCTS = ("w8a8/kernel.py", "hopper/stream_k.py", "launch 2 of wgmma_64x64_kernel")
each_built_in = pytest.mark.parametrize("creator", BUILT_INS, ids=lambda creator: creator.name)


def require_passing(creator, place, wanted):
    generated = generate(creator, creator)
    # Other types run the same kernels, and each would have to be compiled.
    variants = {case.variant(creator) for case in generated if case.is_wanted}
    cases = [case for case in generated if case.variant(creator) in variants]
    if place.is_checked:  # The longest axes and the other fields would take most of the time.
        cases = [
            case
            for case in cases
            if case.is_wanted or (case.parent and case.parent.is_wanted and is_short(case))
        ]
    is_experts = place.is_checked and creator is ferrule.ops.QuantizedExpertsPlugin
    if is_experts or (place.name == "sm_90a" and creator in ON_TILES):
        cases = [case for case in cases if case.is_wanted]  # Each emulated tile takes a while.
    if place.name == "sm_90a" and creator is ferrule.ops.W8A8MatmulPlugin:
        # Its own tests check int8, which would double the compiling here.
        cases = [case for case in cases if case.all_fields(creator)["format"] == "fp8"]
    results = judge(creator, place, cases, seconds=1e6)
    assert first_failure(results) == ""
    for result in results:
        assert result.verdicts["reference"].status == "passed"
        assert wanted in result.verdicts


def is_short(case):
    shapes = zip(case.tensors, case.parent.tensors, strict=True)
    changed = {n for a, b in shapes for n, old in zip(a.shape, b.shape, strict=True) if n != old}
    return len(changed) == 1 and changed <= {0, 1, 31, 64}


@pytest.mark.parametrize("arch", ["sm_90a", "cpu"])
@pytest.mark.parametrize(
    "creator",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW), id=x.name) for x in BUILT_INS],
)
def test_each_kernel_passes_the_checker(creator, arch):
    twin = ferrule.emulated(creator, arch, check=True)
    require_passing(creator, Place(arch, twin, CPU, is_checked=True), "checker")
    never_run = kernels_never_run(twin)
    missed = "\n".join(x for x in never_run if not any(map(x.__contains__, FOR_LARGE_PRODUCTS)))
    assert not missed, f"add a case to {creator.name}.examples that launches:\n{missed}"


@pytest.mark.gpu
@each_built_in
def test_each_tactic_conforms_on_a_gpu(creator):
    require_passing(creator, Place("cuda", creator, Device("cuda")), "graph")
