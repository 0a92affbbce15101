"""Every kernel that Ferrule ships runs under the checker."""

import pytest

import ferrule
from ferrule.conformance import Result
from ferrule.conformance.cases import Cases
from ferrule.conformance.checks import Place, Trial, cases_by_tactic
from ferrule.plugins.emulation import kernels_never_run
from ferrule.runtime.devices import CPU

BUILT_INS = [creator for creator in ferrule.registry.creators() if creator.namespace == "ferrule"]


@pytest.mark.parametrize("arch", ["sm_90a", "cpu"])
@pytest.mark.parametrize("creator", BUILT_INS, ids=lambda creator: creator.name)
def test_each_kernel_passes_the_checker(creator, arch):
    generated = Cases(creator, creator.definition.interface.cls, {}).generate({}, {})
    # Other types run the same kernels, and each would have to be compiled.
    cases = [case for case in generated if case.is_wanted or case.parent] or generated
    place = Place(arch, ferrule.emulated(creator, arch, check=True), CPU, is_checked=True)
    for tactic, chosen in cases_by_tactic(place, cases).items():
        result = Result(creator.name, arch, tactic)
        Trial(place, creator, result, lambda *_: None).run(chosen)
        for check, verdict in result.verdicts.items():
            assert verdict.status == "passed", f"tactic {tactic}, {check}: {verdict.detail}"
        assert {"checker", "reference"} <= result.verdicts.keys()
    assert kernels_never_run(place.creator) == []
