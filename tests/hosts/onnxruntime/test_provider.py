"""The CUDA kernels, without ONNX Runtime's CUDA build. The CPU's cases test the stand-in too."""

import shutil

import pytest
from hosts.onnxruntime.support import export_samples

torch = pytest.importorskip("torch")
from hosts.onnxruntime.provider import Provider  # noqa: E402

X = [[-3, 0, 2], [0.5, -1, 4]]
F32, I32, I64 = torch.float32, torch.int32, torch.int64


@pytest.fixture(scope="module")
def cuda_library(tmp_path_factory):
    return export_samples(tmp_path_factory.mktemp("cuda") / "lib.so", "cuda")


@pytest.fixture
def node(request, device, tmp_path):
    library, made = request.getfixturevalue("library" if device == "cpu" else "cuda_library"), []

    def node(*arguments, **attributes):
        # A loaded library belongs to one host.
        own = shutil.copy(library, tmp_path / f"{len(made)}.so")
        made.append(Provider(str(own), device, *arguments, **attributes))
        return made[-1]

    yield node
    for each in made:
        each.close()


def test_fields_shape_inputs_and_constant_inputs(node):
    assert node("Affine", [X], [F32], a=2.0, b=[1.0, 2, 3]).results() == [[[-5, 2, 7], [2, 0, 11]]]
    assert node("Fill", [X, [1, 2]], [F32]).results() == [[[-3, -3]]]
    for constants in (0, 1):
        inputs = [torch.tensor([2, 0], dtype=I32), [1.0, 2, 3]]
        lookup = node("Lookup", inputs, [F32], constants, constant_inputs="table")
        assert lookup.results() == [[9, 1]]
        lookup.inputs[1] *= 2
        assert lookup.results() == [[9, 1] if constants else [36, 4]]


def test_data_dependent_outputs(node):
    assert node("NonZeroPlugin", [X], [I32, I32]).results() == [
        [[0, 0], [0, 2], [1, 0], [1, 1], [1, 2]],
        5,
    ]
    assert node("TwoSides", [X, None], [F32, None, I64], limit=0.75).results() == [
        [-3, -1],
        [[2, 0], [5, 1]],
    ]
    values, count = node("Append", [X], [F32, I32]).results()
    assert (sorted(values), count) == ([0.5, 2, 4], 3)


def test_a_kernels_fault_is_reported_by_the_next_run_at_the_latest(node):
    lookup = node("Lookup", [torch.tensor([5], dtype=I32)], [F32], table=[1.0])
    with pytest.raises(RuntimeError, match="outside the table"):
        [lookup.results() for _ in range(2)]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_graph_captures_the_hosts_stream(node):
    padded = node("NonZeroPlugin", [X], [I32, I32], capacity=1)
    exact = node("NonZeroPlugin", [X], [I32, I32])
    exact.stream, graph = padded.stream, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=padded.stream):
        padded.enqueue()
        with pytest.raises(RuntimeError, match="a CUDA graph cannot hold"):
            exact.enqueue()
    padded.inputs[0][0] = 0
    graph.replay()
    assert [padded.outputs[i].tolist() for i in (0, 1)] == [[[1, 0]], 3]
