"""The examples under `ferrule check`, in exports, and against Triton's own launcher."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import ferrule_command
from hosts.onnxruntime.support import declare, model_of, open_session
from onnx import helper

from ferrule.hosts import onnxruntime
from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.exporting.export import Use

pytest.importorskip("triton")
from foreign.pairs import EXAMPLES, PAIRS, example

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
# `make test-slow` installs the newest release there.
RELEASES = [None, *sorted(Path(sys.prefix, "triton").glob("*[0-9]"))]


def run_python(*arguments, first_on_path=None):
    paths = [first_on_path, HERE.parent, os.environ["PYTHONPATH"]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_an_example_passes_check(file):
    outcome = ferrule_command("check", file, "--device", "cpu")
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "1 passed"), outcome.out


def test_check_says_what_it_could_only_compile():
    outcome = ferrule_command("check", HERE / "unusual.py", "--plugin", "Early", "--device", "cpu")
    assert "compiled for sm_90a and did not run" in outcome.out


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name if path else "installed")
@pytest.mark.parametrize("capability", [80, 90])
def test_the_driver_gets_what_tritons_launcher_gives_it(release, capability):
    conventions = ["persistent_matmul", "mixed", "padding", "early"]
    on_hopper = conventions if release else [pair.name for pair in PAIRS]
    names = on_hopper if capability == 90 else ["padding"]  # Its descriptor becomes pointers.
    printed = run_python(HERE / "recording.py", capability, *names, first_on_path=release)
    assert {line.partition(":")[0] for line in printed.splitlines()} == set(names)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
def test_launches_mean_the_same_in_another_release(release):
    options = ["-q", "-p", "no:cacheprovider", HERE / "test_launches.py", HERE / "test_cpu.py"]
    assert " passed" in run_python("-m", "pytest", *options, first_on_path=release)


def test_an_export_holds_each_gpus_code_and_runs_without_triton(tmp_path):
    archs = [runnable_cpu_archs()[-1], "sm_90a", "sm_120", "compute_80"]
    uses = [Use(example("keep_positive").KeepPositive(), ("float32",))]
    (note,) = onnxruntime.export(uses, tmp_path / "narrow.so", archs=archs[:-1]).notes
    assert "sm_120 runs only on compute capability 12.0" in note
    written = onnxruntime.export(uses, tmp_path / "lib.so", archs=archs)
    assert not written.notes  # The PTX serves the rest.
    assert written.path.read_bytes().count(b"\n.target sm_80\n") >= 4  # Two kernels, in two forms.

    x = np.float32([3, -1, 0, 2])
    node = helper.make_node("KeepPositive", ["x"], ["kept", "total"], domain="acme_triton")
    model = model_of([node], [declare("x", x.dtype, ["n"])], ["kept", "total"])
    assert open_session(model, written.path).run(None, {"x": x})[0].tolist() == [3, 2]
    script = f"""if True:
        import sys, numpy, ferrule
        (creator,) = ferrule.load({str(written.path)!r})
        print(creator()(numpy.float32([3, -1, 0, 2]))[0], "triton" in sys.modules)
    """
    assert run_python("-c", script) == "[3. 2.] False\n"
