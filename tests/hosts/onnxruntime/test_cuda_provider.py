"""What only the CUDA provider has: a stream that runs ahead of the host, and CUDA graphs."""

import subprocess
import sys
import time

import numpy as np
import pytest
from hosts.onnxruntime.support import bind, declare, model_of, node

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]
B = np.float32([1, 2, 3])
GOOD, BAD = np.int32([2, 0, 1]), np.int32([2, 0, 3])
LOOKUP = model_of([node("Lookup", ["x"], ["y"], table=B)], [declare("x", "int32", [3])], ["y"])
AFFINE = model_of([node("Affine", ["x"], ["y"], b=B)], [declare("x", "float32", [3])], ["y"])
NO_WAIT, GRAPH = {"ferrule.wait_for_faults": "0"}, {"enable_cuda_graph": "1"}
WARNINGS = 2


def run_options(**entries):
    options = onnxruntime.RunOptions()
    for key, value in entries.items():
        options.add_run_config_entry(key, value)
    return options


def next_fault_in_log(capfd):
    log, deadline = "", time.monotonic() + 30
    while "No run failed" not in log and time.monotonic() < deadline:
        time.sleep(0.02)
        log += capfd.readouterr().err
    return log


@pytest.mark.parametrize(
    ("model", "x", "entries", "waits"),
    [(LOOKUP, GOOD, {}, True), (LOOKUP, GOOD, NO_WAIT, False), (AFFINE, B, {}, False)],
    ids=["can fault", "opted out", "cannot fault"],
)
def test_a_node_waits_for_the_stream_only_to_report_a_fault(load, model, x, entries, waits):
    import torch

    stream = torch.cuda.Stream()
    session = load(model, cuda={"user_compute_stream": str(stream.cuda_stream)}, **entries)
    binding, _ = bind(session, "cuda", x=x, y=B * 0)
    session.run_with_iobinding(binding)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 30)
        earlier_work = stream.record_event()
    session.run_with_iobinding(binding, run_options(disable_synchronize_execution_providers="1"))
    assert earlier_work.query() == waits
    stream.synchronize()


def test_without_the_wait_a_fault_is_logged_and_fails_no_run(load, capfd):
    session = load(LOOKUP, severity=WARNINGS, **NO_WAIT)
    session.run(None, {"x": BAD})
    assert session.run(None, {"x": GOOD})[0].tolist() == [9, 1, 4]
    log = next_fault_in_log(capfd)
    assert "node 'the node': Lookup: " in log
    assert "outside the table" in log
    session.run(None, {"x": BAD})
    del session
    assert capfd.readouterr().err.count("outside the table") == 1


def test_a_node_that_waits_for_a_size_fails_its_own_run_in_any_case(load):
    append = node("Append", ["x"], ["values", "count"], most=2)
    session = load(model_of([append], [declare("x", "float32", [3])], ["values"]), **NO_WAIT)
    with pytest.raises(Exception, match=r"beyond the end of .*`values`|`count` is outside its"):
        session.run(None, {"x": B})
    assert session.run(None, {"x": B - 2})[0].tolist() == [1]


@pytest.mark.parametrize("entries", [{}, NO_WAIT], ids=["by default", "opted out"])
def test_a_fault_in_a_replay_is_logged_and_fails_no_other_run(load, capfd, entries):
    session = load(LOOKUP, cuda=GRAPH, severity=WARNINGS, **entries)
    binding, values = bind(session, "cuda", x=GOOD, y=B * 0)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert capfd.readouterr().err.count("cannot fail a replay") == (not entries)
    values["x"].update_inplace(BAD)
    session.run_with_iobinding(binding)
    values["x"].update_inplace(GOOD[::-1].copy())
    for options in (run_options(gpu_graph_id="-1"), None):
        session.run_with_iobinding(binding, options)
        assert values["y"].numpy().tolist() == [4, 1, 9]
    assert "outside the table" in next_fault_in_log(capfd)


def test_a_graph_holds_a_fixed_capacity(load):
    padded = node("NonZeroPlugin", ["x"], ["found", "count"], "ferrule", capacity=2)
    session = load(model_of([padded], [declare("x", "float32", [3])], padded.output), cuda=GRAPH)
    outputs = {"found": np.zeros((2, 1), np.int32), "count": np.zeros((), np.int32)}
    binding, values = bind(session, "cuda", x=B, **outputs)
    for position in (0, 1, 2, 1):
        values["x"].update_inplace(np.eye(3, dtype=np.float32)[position])
        session.run_with_iobinding(binding)
        assert [values[name].numpy().tolist() for name in outputs] == [[[position], [-1]], 1]


@pytest.mark.parametrize(
    ("waiting", "arrays"),
    [
        (node("Append", ["x"], ["y", ""]), {"x": B}),
        (node("Lookup", ["x", "table"], ["y"], constant_inputs="table"), {"x": GOOD, "table": B}),
    ],
    ids=["for a size", "for its constants"],
)
def test_a_graph_refuses_a_node_that_must_wait(load, waiting, arrays):
    inputs = [declare(name, x.dtype, x.shape) for name, x in arrays.items()]
    session = load(model_of([waiting], inputs, ["y"]), cuda=GRAPH)
    binding, _ = bind(session, "cuda", y=B * 0, **arrays)
    with pytest.raises(Exception, match="a CUDA graph cannot hold"):
        [session.run_with_iobinding(binding) for _ in range(3)]


def test_a_fault_is_logged_when_a_process_ends_with_its_session_open(device_library, tmp_path):
    (tmp_path / "model.onnx").write_bytes(LOOKUP.SerializeToString())
    script = """if True:
        import ctypes, sys, torch, numpy, onnxruntime
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("ferrule.wait_for_faults", "0")
        options.register_custom_ops_library(sys.argv[2])
        session = onnxruntime.InferenceSession(sys.argv[1], options, ["CUDAExecutionProvider"])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        session.run(None, {"x": numpy.int32([0, 0, 3])})
    """
    command = [sys.executable, "-c", script, tmp_path / "model.onnx", device_library]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("outside the table")) == (0, 1), done.stderr
