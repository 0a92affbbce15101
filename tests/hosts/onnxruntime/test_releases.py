import os
import subprocess
import sys
from pathlib import Path

import pytest
from hosts.onnxruntime.support import declare, model_of
from onnx import helper

pytest.importorskip("onnxruntime")
OLDEST = Path(sys.prefix, "onnxruntime", "1.19.2")


@pytest.mark.skipif(not OLDEST.exists(), reason="`make test` installs the oldest ONNX Runtime")
def test_the_oldest_release_passes_the_same_tests(library):
    environment = os.environ | {
        "PYTHONPATH": f"{OLDEST}{os.pathsep}{os.environ['PYTHONPATH']}",
        "SAMPLES_FOR_ONNXRUNTIME": str(library),
    }
    script = "import onnxruntime, pytest; print(onnxruntime.__version__); exit(pytest.main())"
    command = [
        sys.executable,
        "-c",
        script,
        "-q",
        "-m",
        "not gpu",
        "-p",
        "no:cacheprovider",
        *(Path(__file__).with_name(name) for name in ("test_adapter.py", "test_in_place.py")),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.split()[0]) == (0, OLDEST.name), done.stdout


def test_a_release_that_is_too_old_is_told_which_one_it_takes(library):
    """The stand-in has only `CreateStatus`, the first entry of every version of the API."""
    script = """if True:
        import sys
        from ctypes import *
        def table(*functions):
            return (c_void_p * len(functions))(*(cast(each, c_void_p) for each in functions))
        create_status = CFUNCTYPE(c_void_p, c_int, c_char_p)(lambda _, text: print(text) or 7)
        api, release = table(create_status), create_string_buffer(b"1.18.1")
        get_api = CFUNCTYPE(c_void_p, c_uint32)(lambda version: addressof(api) * (version <= 18))
        get_release = CFUNCTYPE(c_void_p)(lambda: addressof(release))
        print(CDLL(sys.argv[1]).RegisterCustomOps(None, table(get_api, get_release)))
    """
    output = subprocess.check_output([sys.executable, "-I", "-c", script, library], text=True)
    assert output.endswith("needs ONNX Runtime 1.19 or later, not 1.18.1'\n7\n")


def test_a_library_needs_only_onnx_runtime_and_can_be_loaded_again(library, tmp_path):
    node = helper.make_node("Affine", ["x"], ["y"], domain="samples", b=[1.0, 2.0])
    model = tmp_path / "model.onnx"
    model.write_bytes(model_of([node], [declare("x", "float32", [2])], ["y"]).SerializeToString())
    script = """if True:
        import sys, numpy, onnxruntime
        for _ in range(2):
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library(sys.argv[2])
            session = onnxruntime.InferenceSession(sys.argv[1], options)
            del options
            print(*session.run(None, {"x": numpy.float32([1, 1])})[0])
            del session
        print("ferrule" in sys.modules)
    """
    output = subprocess.check_output(
        [sys.executable, "-I", "-c", script, model, library], text=True
    )
    assert output.split() == ["2.0", "3.0", "2.0", "3.0", "False"]
    assert "python" not in subprocess.check_output(["readelf", "-d", library], text=True).lower()
