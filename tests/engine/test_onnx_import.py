import numpy as np
import onnx
import pytest
from networks import B, branching_model, branching_results, model_of, node, rows, saved, tensor
from numpy.testing import assert_equal
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ferrule
from ferrule import ArgumentError, FileError, Network, PluginError

ROWS = {"rows": (1, 4, 8)}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "test.onnx"


def run(path, x, *profiles, device="cpu"):
    return ferrule.build(Network.from_onnx(path), *profiles, device=device).context().run({"x": x})


def test_plugin_nodes_initializers_and_symbolic_dimensions(path, device):
    assert_equal(
        run(saved(branching_model(), path), rows(5), ROWS, device=device),
        branching_results(rows(5)),
    )


def test_standard_nonzero_agrees_with_onnx(path, device):
    nodes = [helper.make_node("NonZero", ["x"], ["y"])]
    model = model_of(nodes, [tensor("x", ["rows", 3])], [tensor("y", [2, "k"], TensorProto.INT64)])
    x = rows(8).clip(0)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(
        run(saved(model, path), x, ROWS, device=device)["y"], expected, strict=True
    )


def test_constant_and_identity_nodes_need_no_layer(path):
    nodes = [
        helper.make_node("Constant", [], ["c"], value=helper.make_tensor("", 1, [3], B)),
        helper.make_node("Identity", ["c"], ["same"]),
        node("Affine", ["x"], ["shifted"], b=[1.0, 1.0, 1.0]),
        node("Sum", ["shifted", "same"], ["total"]),
        helper.make_node("Identity", ["total"], ["y"]),
    ]
    assert_equal(
        run(saved(model_of(nodes, [tensor("x", [3])], [tensor("y")]), path), B), {"y": 2 * B + 1}
    )


def with_external_data(path, **changes):
    options = {"location": "data.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(branching_model(), path, save_as_external_data=True, **options)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = changes.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data(path):
    assert_equal(run(with_external_data(path), rows(2), ROWS), branching_results(rows(2)))


@pytest.mark.parametrize("location", ["../outside.bin", "absolute", "link.bin"])
def test_external_data_stays_within_the_models_folder(path, location):
    (outside := path.parent.parent / "outside.bin").write_bytes(bytes(64))
    path.with_name("link.bin").symlink_to(outside)
    with pytest.raises(FileError, match="outside the model's folder"):
        Network.from_onnx(
            with_external_data(path, location=location.replace("absolute", str(outside)))
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"location": "gone.bin"}, "gone.bin: no such file"),
        ({"offset": "9999"}, "at offset 9,999"),
        ({"offset": "-4"}, "at offset -4"),
        ({"length": str(1 << 50)}, "needs 12 bytes"),
        ({"length": "many"}, "no number"),
    ],
)
def test_external_data_must_be_all_there(path, changes, message):
    with pytest.raises(FileError, match=message):
        Network.from_onnx(with_external_data(path, **changes))


def test_all_unsupported_nodes_are_in_one_message(path):
    nodes = [
        helper.make_node("Relu", ["x"], ["a"], "first"),
        helper.make_node("Relu", ["a"], ["b"], "second"),
        helper.make_node("Gelu", ["b"], ["c"], domain="com.microsoft"),
        node("Afine", ["c"], ["d"], "misspelt"),
        node("Affine", ["d"], ["y"], "numbered", plugin_version=1),
    ]
    with pytest.raises(PluginError) as caught:
        Network.from_onnx(saved(model_of(nodes, [tensor("x", [3])], [tensor("y")]), path))
    for part in [
        "'Relu' ('first', 'second')",
        "'Gelu'",
        "'misspelt'",
        "<plugin Affine",
        "plugin_version must be a string",
        "ONNX Runtime",
    ]:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: graph.initializer[0].dims.append(1 << 30), "needs 12,884,901,888 bytes"),
        (lambda graph: graph.initializer[0].dims.extend([1] * 8), "rank .* the limit is 8"),
        (
            lambda graph: graph.initializer[0].CopyFrom(numpy_helper.from_array(B * 1j, "b")),
            "COMPLEX",
        ),
        (lambda graph: graph.input[0].type.tensor_type.ClearField("shape"), "a type and a rank"),
        (
            lambda graph: graph.node[0].attribute.append(helper.make_attribute("c", 1)),
            "'scale'.*no field 'c'",
        ),
        (lambda graph: graph.node[0].attribute.pop(), "'scale'.*`b`"),
        (lambda graph: graph.node[0].output.append("more"), "lists 2 outputs"),
        (lambda graph: graph.node.pop(0), "reads 'scaled', which is no input"),
        (lambda graph: graph.ClearField("output"), "no graph with outputs"),
    ],
)
def test_a_faulty_model_is_refused(path, change, message):
    model = branching_model()
    change(model.graph)
    with pytest.raises(FileError, match=message):
        Network.from_onnx(saved(model, path))


def test_an_output_must_be_what_the_model_declares(path):
    model = branching_model()
    model.graph.output[3].CopyFrom(tensor("fixed", [4]))
    with pytest.raises(
        ArgumentError, match=r"'fixed' as float32 \[4\], but its layers make it float32 \[3\]"
    ):
        run(saved(model, path), rows(1), ROWS)
