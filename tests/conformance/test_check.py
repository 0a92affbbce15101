import json
from pathlib import Path

import numpy as np
import pytest
from command_line import ferrule_command
from hosts.tensorrt.support import runtime_file

import ferrule
from ferrule.compiler.native import build_library
from ferrule.conformance import Request, check
from ferrule.plugins.exporting.export import Adapter, export_library
from ferrule.plugins.exporting.platforms import choose_platform

FLAWED = Path(__file__).with_name("flawed_plugins.py")
DEFECTS = {
    "SkipsLast": ("outputs", "it never writes y[2] (1 of 3 elements)"),
    "WritesPastOutput": ("outputs", "it writes byte 24 of the output `y`, which has 24 bytes"),
    "ChangesInput": ("outputs", "it changes the input `x`"),
    "WritesPastWorkspace": ("workspace", "it writes byte 24 of the workspace"),
    "TrustsZeros": ("workspace", "when the workspace held other bytes, y[0] is"),
    "AsksTooLittle": ("workspace", "it asks for 12 bytes, but: it will not"),
    "WrongOverRange": ("workspace", "from x float32[6] to x float32[31], but x float32[31] needs"),
    "CountsTooMany": ("sizes", "`count` holds 32, but its bounds are 0 and 31"),
    "WritesWholeBound": ("outputs", "it writes byte 12 of the output `y`, which has 12 bytes"),
    "LosesField": ("serialization", "after serializing, y[0] is"),
    "CloneForgets": ("clone", "from a clone, y[0] is"),
    "CloneBorrows": ("clone", "once its source is gone, y[0] is"),
    "CloneMiscounts": ("clone", "`count` holds -1"),
    "Crashes": ("runs", "with x float32[0]:\nit crashes the process: Aborted\nlast words"),
    "Exits": ("runs", "it ends the process with status 0"),
}


def failures(result):
    return {name: v.detail for name, v in result.verdicts.items() if v.status == "failed"}


@pytest.fixture(scope="module")
def broken():
    return str(build_library("broken", [Path(__file__).with_name("broken.cpp")]))


@pytest.fixture(scope="module")
def broken_results(broken):
    request = Request(broken, names=["Sound", "RoundsOddlyOnce", *DEFECTS], device="cpu")
    return {result.plugin: result for result in check(request)}


@pytest.mark.parametrize("name", DEFECTS)
def test_each_defect_fails_its_check_alone(broken_results, name):
    wanted, words = DEFECTS[name]
    ((found, detail),) = failures(broken_results[name]).items()
    assert found == wanted
    assert words in detail


def test_a_library_passes_and_says_what_is_left(broken_results):
    verdicts = broken_results["Sound"].verdicts
    assert {name: verdict.status for name, verdict in verdicts.items()} == {
        **dict.fromkeys(
            ("runs", "outputs", "workspace", "sizes", "serialization", "clone"), "passed"
        ),
        **dict.fromkeys(("checker", "reference", "graph"), "unchecked"),
    }


def test_a_rare_difference_in_rounding_is_no_failure(broken_results):
    result = broken_results["RoundsOddlyOnce"]
    assert (failures(result), result.verdicts["outputs"].status) == ({}, "unchecked")
    assert "differ within the tolerance" in result.verdicts["outputs"].detail


def test_a_hang_is_a_result(broken):
    (result,) = check(Request(broken, names=["Hangs"], device="cpu", timeout=1))
    assert "does not finish within 1 s" in failures(result)["runs"]


@pytest.mark.gpu
def test_what_cannot_be_captured_fails(broken):
    names = ["Sound", "Synchronises", "IgnoresStream"]
    sound, *others = check(Request(broken, names=names, device="cuda"))
    assert sound.verdicts["graph"].status == "passed"
    assert [list(failures(result)) for result in (sound, *others)] == [[], ["graph"], ["graph"]]


@pytest.fixture(scope="module")
def flawed():
    status, out, _ = ferrule_command("check", FLAWED, "--device", "cpu", "--json")
    report = json.loads(out)
    assert (status, report["passed"]) == (1, False)
    return {
        (r["plugin"].removeprefix("flawed."), r["place"], r["tactic"]): r for r in report["results"]
    }


@pytest.mark.parametrize(
    ("row", "name", "status", "words"),
    [
        (("Sound", "sm_90a, emulated", 0), "checker", "passed", ""),
        (("Sound", "sm_90a, emulated", 0), "graph", "unchecked", "no GPU"),
        (("Sound", "cpu", 0), "reference", "passed", ""),
        (("SlightlyOff", "cpu", 0), "reference", "failed", "elements differ"),
        (("Tolerated", "cpu", 0), "reference", "passed", ""),
        (("OddSizesOverrun", "cpu, checked", 0), "checker", "passed", ""),
        (("OddSizesOverrun", "cpu, checked", 4), "checker", "failed", "reads x[1], but the shape"),
        (("OddSizesOverrun", "cpu", 4), "runs", "unchecked", "until it passes the checker"),
        (("BoundTooLow", "cpu", 0), "sizes", "failed", "outside its bounds"),
        (("BoundTooLow", "cpu", 0), "reference", "unchecked", "no `reference`"),
        (("GpuOnly", "sm_90a, emulated", 0), "runs", "unchecked", "raw CUDA for `twice`"),
        (("GpuOnly", "cpu", 0), "runs", "unchecked", "cannot run on the CPU"),
        (("NeedsWeights", "all", 0), "runs", "unchecked", "weights have no default"),
        (("BadExamples", "all", 0), "runs", "failed", "must be a static method that yields"),
    ],
)
def test_a_plugin_file_is_judged(flawed, row, name, status, words):
    verdict = flawed[row]["verdicts"][name]
    assert verdict["status"] == status
    assert words in verdict["detail"]


def test_cases_outside_the_reference_are_noted(flawed):
    assert "`reference` fails on 3 of the cases" in flawed["Tolerated", "cpu", 0]["notes"][0]


def test_the_report_says_what_was_not_varied():
    arguments = ("--device", "cpu", "--plugin", "Sound", "--field", "scaleBy=4")
    status, out, _ = ferrule_command("check", FLAWED, *arguments)
    assert status == 0
    assert "Not varied\n    scaleBy is always 4\n    x only holds values from 0.0" in out


@pytest.mark.slow
def test_code_that_only_a_gpu_can_run_is_compiled_and_said_not_to_have_run():
    names = ("--plugin", "GpuOnly", "--plugin", "GpuOnlyAndMisspelt", "--plugin", "GpuOnlyOnAGpu")
    status, out, _ = ferrule_command("check", FLAWED, "--device", "cpu", *names)
    assert status == 1
    assert "its GPU code compiled for sm_90a and did not run, as there is no GPU" in out
    assert "it does not compile for sm_90a" in out
    assert out.splitlines()[-1] == (
        "1 passed on the CPU, with GPU code that compiled and did not run, 1 failed, "
        "1 compiled and did not run"
    )


@pytest.mark.slow
def test_fields_and_shapes_can_be_given(device):
    arguments = ("check", FLAWED, "--device", device, "--plugin")
    status, out, _ = ferrule_command(*arguments, "NeedsWeights", "--field", "weights=[1.5]")
    assert (status, out.splitlines()[-1]) == (0, "1 passed")
    status, out, _ = ferrule_command(*arguments, "OddSizesOverrun", "--shape", "x=2:4:777")
    assert (status, out.splitlines()[-1]) == (1, "1 failed")
    assert "FAILED: checker" in out
    assert "with x float32[777]:" in out


def test_inputs_can_come_from_files(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([0, 0, 5]))
    status, out, _ = ferrule_command(
        "check", FLAWED, "--device", "cpu", "--plugin", "SlightlyOff", "-i", f"x={tmp_path}/x.npy"
    )
    assert status == 1
    assert "y[2] is 10.0, not 10.01" in out


def foreign_library():
    return str(runtime_file(11, "tensorrt_lean_libs/libnvinfer_vc_plugin.so.*"))


def test_another_vendors_gpu_code_is_not_passed_without_a_gpu():
    status, out, _ = ferrule_command("check", foreign_library(), "--device", "cpu")
    assert (status, out.splitlines()[-1]) == (1, "1 not run")
    assert "the library has code only for cuda" in out


@pytest.mark.gpu
def test_another_vendors_plugin_is_checked_on_given_inputs():
    x = np.random.default_rng(0).random((2, 4, 16, 16), np.float32)
    inputs = {"input0": x, "input1": np.float32([[1, 2, 9, 12]]), "input2": np.int32([1])}
    fields = {"output_height": 3, "output_width": 2}
    (result,) = check(Request(foreign_library(), fields=fields, inputs=inputs, device="cuda"))
    assert not failures(result)
    assert {result.verdicts[name].status for name in ("outputs", "clone", "graph")} == {"passed"}


@pytest.mark.gpu
def test_raw_cuda_is_checked_on_a_gpu():
    _, on_gpu = check(Request(str(FLAWED), names=["GpuOnly"], device="cuda"))
    assert {verdict.status for verdict in on_gpu.verdicts.values()} == {"passed"}
    assert {"reference", "graph"} <= on_gpu.verdicts.keys()


def test_an_export_is_compared_with_its_source(tmp_path, device):
    creators = [c for c in ferrule.load(FLAWED) if c.name in ("Sound", "SlightlyOff")]
    platform = choose_platform([device], ["compute_75"] if device == "cuda" else [])
    path = export_library(creators, tmp_path / "lib.so", Adapter("Plain"), platform).path
    results = check(Request(str(path), sources=[str(FLAWED)], device=device))
    assert [list(failures(result)) for result in results] == [[], ["reference"]]
    assert results[0].verdicts["reference"].status == "passed"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((FLAWED, "--plugin", "Sond"), "did you mean `Sound`?"),
        ((FLAWED, "--field", "scaleBy"), "--field takes NAME=VALUE"),
        ((FLAWED, "--shape", "z=3"), "has no input 'z'"),
        ((FLAWED, "--arch", "hopper"), "written like 'sm_90a'"),
        (("missing.py",), "missing.py"),
    ],
)
def test_a_mistake_in_the_arguments_is_explained(arguments, words):
    status, _, err = ferrule_command("check", *arguments, "--device", "cpu")
    assert status == 1
    assert words in err


def test_a_file_that_crashes_while_loading_is_reported(tmp_path):
    (tmp_path / "bad.py").write_text("import os\nos.abort()\n")
    with pytest.raises(ferrule.PluginError, match=r"loading .*bad\.py crashes the process"):
        check(Request(str(tmp_path / "bad.py"), device="cpu"))
