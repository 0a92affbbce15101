import importlib
import json

import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from hosts.onnxruntime.support import declare, model_of, open_session
from onnx import helper
from oracles import detections, proposals

import ferrule
from ferrule.rewriting.operators import rewrite_model

# ONNX's cases that use what no plugin does, by a part of their names.
UNSUPPORTED = {
    "roialign_mode_max": "its mode is 'max'",
    "unique_not_sorted": "it does not sort",
    "unique_sorted_with_": "it compares slices",
}


def onnx_cases(module):
    """Importing a module of ONNX's node tests makes its cases."""
    importlib.import_module(f"onnx.backend.test.case.node.{module}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [
        case
        for case in cases
        if [node.op_type.lower() for node in case.model.graph.node] == [module]
    ]


@pytest.mark.parametrize(
    ("modules", "least"),
    [
        (["gridsample", "nonmaxsuppression", "nonzero", "scatterelements", "unique"], 42),
        (["deformconv"], 4),
        (["roialign"], 2),
    ],
    ids=["five operators", "deformconv", "roialign"],
)
def test_onnx_node_cases(modules, least, device, tmp_path):
    passed, source, target = 0, tmp_path / "in.onnx", tmp_path / "out.onnx"
    for case in (case for module in modules for case in onnx_cases(module)):
        ((given, expected),) = case.data_sets
        names = (each.name for each in case.model.graph.input)
        inputs = dict(zip(names, map(np.asarray, given), strict=True))
        onnx.save(case.model, source)
        if reason := next((why for part, why in UNSUPPORTED.items() if part in case.name), None):
            with pytest.raises(ferrule.FileError, match=reason):
                rewrite_model(source, target)
            continue
        rewrite_model(source, target)
        context = ferrule.build(ferrule.Network.from_onnx(target), device=device).context()
        for found, wanted in zip(context.run(inputs).values(), expected, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case.name
            found, wanted = found.astype("f8"), wanted.astype("f8")
            np.testing.assert_allclose(found, wanted, case.rtol, 1e-4, err_msg=case.name)
        passed += 1
    has_them_all = tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 24)
    assert passed >= (least if has_them_all else 1)


@pytest.mark.parametrize(
    ("settings", "plugin"),
    [
        (["3", "0.5", "0.3"], "NmsPlugin"),
        (["3", "0.5", "-inf"], "DynamicNmsPlugin"),
        (["most"], "DynamicNmsPlugin"),
        (["3", "", "least"], "DynamicNmsPlugin"),
        (["", "0.5", "least"], "DynamicNmsPlugin"),
    ],
)
def test_the_settings_of_nms_may_be_constants_or_inputs_or_left_out(settings, plugin, tmp_path):
    inputs = dict(zip(("boxes", "scores"), detections(1, 2, 50), strict=True))
    inputs["scores"][0, 0, 1:] = -np.inf
    varying = {"most": np.array([4]), "least": np.float32([0.9])}
    inputs |= {name: value for name, value in varying.items() if name in settings}
    constants = {"3": np.array([3])} | {x: np.float32([x]) for x in ("0.5", "0.3", "-inf")}
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", *settings], ["kept"])
    declared = [declare(name, x.dtype, x.shape) for name, x in inputs.items()]
    model = model_of([node], declared, ["kept"], constants)
    onnx.save(model, tmp_path / "in.onnx")
    (outcome,), (target,) = rewrite_model(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert outcome.plugin == plugin
    found = ferrule.build(ferrule.Network.from_onnx(target), device="cpu").context().run(inputs)
    np.testing.assert_array_equal(found["kept"], open_session(model).run(None, inputs)[0])


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (10, {}),
        (10, {"output_height": 3, "sampling_ratio": 2}),
        (16, {"output_width": 4}),
        (16, {"output_height": 2, "coordinate_transformation_mode": "output_half_pixel"}),
        (22, {"sampling_ratio": 3, "coordinate_transformation_mode": "half_pixel"}),
    ],
)
def test_roi_align_in_every_opset(opset, attributes, tmp_path):
    boxes = np.concatenate(
        [proposals(30, 200, 300) - 30, np.float32([[9, 9, 9, 9], [90, 90, 9, 9]])]
    )
    x = np.random.default_rng(0).normal(size=(2, 3, 20, 30)).astype(np.float32)
    inputs = {"x": x, "boxes": boxes, "images": np.arange(32) % 2}
    node = helper.make_node("RoiAlign", [*inputs], ["y"], spatial_scale=0.125, **attributes)
    model = model_of([node], [declare(name, x.dtype, x.shape) for name, x in inputs.items()], ["y"])
    model.opset_import[0].version = opset
    onnx.save(model, tmp_path / "in.onnx")
    _, (target,) = rewrite_model(tmp_path / "in.onnx", tmp_path / "out.onnx")
    found = ferrule.build(ferrule.Network.from_onnx(target), device="cpu").context().run(inputs)
    model.opset_import[0].version = min(opset, 16)  # ONNX Runtime lacks 22, which adds only a type.
    np.testing.assert_allclose(found["y"], open_session(model).run(None, inputs)[0], atol=1e-5)


@pytest.fixture
def detector(tmp_path):
    """Every operator, one in a branch, with standard nodes between them and external data."""
    branch = helper.make_graph(
        [helper.make_node("NonZero", ["sums"], ["found"])], "b", [], [declare("found", "i8", None)]
    )
    nodes = [
        helper.make_node("Constant", [], ["iou"], value_float=0.4),
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "iou"], ["kept"], "nms"),
        helper.make_node("Gather", ["kept", "one"], ["labels"], axis=1),
        helper.make_node("Unique", ["labels"], ["present", "", "", "counts"]),
        helper.make_node("Cast", ["counts"], ["amounts"], to=onnx.TensorProto.FLOAT),
        helper.make_node(
            "ScatterElements", ["zeros", "present", "amounts"], ["sums"], reduction="add"
        ),
        helper.make_node("If", ["yes"], ["where"], then_branch=branch, else_branch=branch),
        helper.make_node("RoiAlign", ["image", "regions", "images"], ["pooled"], output_width=3),
        helper.make_node("ScatterElements", ["zeros", "present", "amounts"], ["placed"]),
        helper.make_node("ReduceMin", ["scores"], ["least"], keepdims=0),
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "one", "", "least"], ["best"]),
        helper.make_node("GridSample", ["image", "grid"], ["sampled"], padding_mode="border"),
        helper.make_node(
            "GridSample",
            ["image", "grid"],
            ["smooth"],
            "cubic",
            mode="bicubic",
            padding_mode="border",
        ),
    ]
    random = np.random.default_rng(0)
    constants = {
        "most": np.array([2**63 - 1]),
        "one": np.array(1),
        "regions": proposals(4, 200, 200) / 10,
        "images": np.zeros(4, np.int64),
        "yes": np.array(True),
        "zeros": np.zeros(5, np.float32),
        "image": random.random((1, 2, 20, 20), np.float32),
    }
    inputs = [
        declare("boxes", "f4", [1, "n", 4]),
        declare("scores", "f4", [1, 3, "n"]),
        declare("grid", "f4", [1, "h", 4, 2]),
    ]
    model = model_of(
        nodes,
        inputs,
        ["kept", "sums", "where", "sampled", "smooth", "pooled", "placed", "best"],
        constants,
    )
    onnx.save(model, tmp_path / "detector.onnx", save_as_external_data=True)
    return tmp_path / "detector.onnx"


def test_onnx_runtime_gives_the_same_results(detector, tmp_path):
    target, library = tmp_path / "elsewhere" / "new.onnx", tmp_path / "lib.so"
    report = json.loads(ferrule_command("rewrite", detector, "-o", target, "--json").out)
    assert [each["name"] for each in report["nodes"] if not each["plugin"]] == ["cubic"]
    assert report["files"] == [str(target), f"{target}.data"]
    rewritten = onnx.load(target).graph
    assert "most" not in [each.name for each in rewritten.initializer]
    assert "iou" not in [name for each in rewritten.node for name in each.output]

    arguments = "--host", "onnxruntime", "--device", "cpu", "--arch", "x86-64", "-o", library
    assert ferrule_command("export", "--model", target, *arguments).status == 0
    ours, theirs = open_session(target, library), open_session(detector)
    for size in (200, 1):
        grid = np.random.default_rng(1).normal(size=(1, size, 4, 2)).astype(np.float32)
        inputs = dict(zip(("boxes", "scores"), detections(1, 3, size), strict=True), grid=grid)
        for found, wanted in zip(ours.run(None, inputs), theirs.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_one_operator_can_be_chosen(detector, tmp_path):
    out = ferrule_command("rewrite", detector, "-o", tmp_path / "b", "--operator", "GridSample").out
    assert "kept: it is cubic with border" in out
    assert "Nms" not in out


def test_refusals(detector, tmp_path):
    target = tmp_path / "new.onnx"
    assert "another name" in ferrule_command("rewrite", detector, "-o", detector).err
    assert (
        "no plugin" in ferrule_command("rewrite", detector, "-o", target, "--operator", "Add").err
    )
    assert not target.exists()


def test_a_setting_that_a_run_can_override_stays_an_input(detector, tmp_path):
    model = onnx.load(detector)
    model.graph.input.append(declare("most", "i8", [1]))  # Now the initializer is only a default.
    onnx.save(model, detector)
    rewrite_model(detector, tmp_path / "new.onnx", ["NonMaxSuppression"])
    (node,) = (each for each in onnx.load(tmp_path / "new.onnx").graph.node if each.name == "nms")
    assert (node.op_type, node.input[2]) == ("DynamicNmsPlugin", "most")


def test_a_damaged_model_is_rewritten_or_refused(detector, tmp_path):
    intact, random, refused = detector.read_bytes(), np.random.default_rng(0), 0
    for _ in range(100):
        damaged = bytearray(intact)
        damaged[random.integers(len(damaged))] = random.integers(256)
        detector.write_bytes(damaged)
        try:
            rewrite_model(detector, tmp_path / "new.onnx")
        except ferrule.FileError:
            refused += 1
    assert 0 < refused < 100


def test_nodes_can_be_in_the_domain_of_tensorrts_provider(tmp_path):
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    nodes = [helper.make_node("NonZero", ["x"], ["y"])]
    onnx.save(model_of(nodes, [declare("x", "float32", [3])], ["y"]), source)
    done = ferrule_command("rewrite", source, "-o", target, "--domain", "trt.plugins")
    assert "--host tensorrt --self-register" in done.out, done.err
    assert [node.domain for node in onnx.load(target).graph.node] == ["trt.plugins"]
    engine = ferrule.build(ferrule.Network.from_onnx(target), device="cpu", time_tactics=False)
    assert engine.context().run({"x": np.float32([0, 2, 3])})["y"].tolist() == [[1, 2]]
