"""Every kernel that Ferrule ships runs under the checker."""

import numpy as np
import pytest

import ferrule
from ferrule.conformance import Result
from ferrule.conformance.cases import Cases
from ferrule.conformance.checks import Place, Trial, cases_by_tactic
from ferrule.plugins.calling.emulation import kernels_never_run
from ferrule.runtime.devices import CPU, Device

BUILT_INS = [creator for creator in ferrule.registry.creators() if creator.namespace == "ferrule"]
each_built_in = pytest.mark.parametrize("creator", BUILT_INS, ids=lambda creator: creator.name)


def require_passing(creator, place, wanted):
    generated = Cases(creator, creator._definition.interface.cls, {}).generate({}, {})
    # Other types run the same kernels, and each would have to be compiled.
    cases = [case for case in generated if case.is_wanted or case.parent] or generated
    if place.is_checked:  # The longest axes would take most of the time.
        cases = [c for c in cases if not any(1031 in np.shape(x) for x in c.inputs)]
    for tactic, chosen in cases_by_tactic(place, cases).items():
        result = Result(creator.name, place.name, tactic)
        Trial(place, creator, result, lambda *_: None).run(chosen)
        for check, verdict in result.verdicts.items():
            assert verdict.status != "failed", f"tactic {tactic}, {check}: {verdict.detail}"
        assert result.verdicts["reference"].status == "passed"
        assert wanted in result.verdicts


@pytest.mark.parametrize("arch", ["sm_90a", "cpu"])
@each_built_in
def test_each_kernel_passes_the_checker(creator, arch):
    twin = ferrule.emulated(creator, arch, check=True)
    require_passing(creator, Place(arch, twin, CPU, is_checked=True), "checker")
    missed = "\n".join(kernels_never_run(twin))
    assert not missed, f"add a case to {creator.name}.examples that launches:\n{missed}"


@pytest.mark.gpu
@each_built_in
def test_each_tactic_conforms_on_a_gpu(creator):
    require_passing(creator, Place("cuda", creator, Device("cuda")), "graph")
