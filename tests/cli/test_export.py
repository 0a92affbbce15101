"""`ferrule export`, and what `ferrule inspect` says of libraries and of nodes that do not match."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import ferrule_command
from hosts.tensorrt.more_plugins import Blend, Wide
from hosts.tensorrt.support import runtime_file
from onnx import TensorProto, helper
from sample_plugins import Affine, Fill, TwoSides

import ferrule
from ferrule.cli.selection import plugins_to_export
from ferrule.hosts.tensorrt import make_node
from ferrule.ir.target import runnable_cpu_archs

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
ON_CPU = ("--host", "tensorrt", "--device", "cpu", "--arch", runnable_cpu_archs()[-1])


def save(path, *nodes):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("samples", 1)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", [x], [y]), opset_imports=opsets), path
    )
    return path


def in_new_process(*arguments):
    """A library that is loaded replaces the classes of its plugins for the rest of a process."""
    return subprocess.check_output([sys.executable, "-m", "ferrule", *arguments], text=True)


@pytest.mark.slow
def test_the_digits_run_from_a_library_exported_for_their_model(tmp_path):
    library, model = tmp_path / "libdigits.so", DIGITS / "digits.onnx"
    status, out, _ = ferrule_command(
        "export", DIGITS / "plugins.py", "--model", model, *ON_CPU, "-o", library
    )
    assert status == 0
    assert "glibc 2." in out
    assert ["Silu", "1", "digits", "1"] in [line.split() for line in out.splitlines()]

    image = f"image={DIGITS / 'images' / '7.pgm'}"
    in_new_process(
        "run",
        model,
        "--plugins",
        library,
        "--input",
        image,
        "--device",
        "cpu",
        "--output",
        tmp_path,
    )
    assert np.load(tmp_path / "digit.npy").tolist() == [7]
    shown = in_new_process("inspect", library)
    for text in ("TensorRT, on ", "needs at least", "NonZeroPlugin", "rowOrder", "BestClass"):
        assert text in shown


def test_one_plugin_of_a_file_as_json(tmp_path):
    arguments = (DIGITS / "plugins.py", "--plugin", "Silu", *ON_CPU, "-o", tmp_path / "a.so")
    record = json.loads(ferrule_command("export", *arguments, "--json").out)
    assert [each["name"] for each in record["plugins"]] == ["Silu"]


def test_without_a_file_the_built_ins_are_exported():
    assert {each.namespace for each in plugins_to_export([], [], None)} == {"ferrule"}
    chosen = plugins_to_export([DIGITS / "plugins.py"], ["Silu", "NonZeroPlugin"], None)
    assert [each.name for each in chosen] == ["Silu", "NonZeroPlugin"]


def test_types_are_followed_through_a_model(tmp_path, capsys):
    branch = helper.make_graph([make_node(Affine(b=[1]), ["c"], ["inner"])], "branch", [], [])
    model = save(
        tmp_path / "m.onnx",
        helper.make_node("Cast", ["x"], ["a"], to=TensorProto.FLOAT16),
        make_node(Affine(b=[1]), ["a"], ["b"]),
        helper.make_node("Relu", ["b"], ["c"]),
        helper.make_node("If", ["x"], ["d"], then_branch=branch),
        helper.make_node("Mystery", ["x"], ["e"], domain="theirs"),
        make_node(TwoSides(), ["e"], ["y"]),
    )
    uses = plugins_to_export([], [], model)
    assert [use.input_types for use in uses] == [("float16",), ("float16",), (None, "absent")]
    assert "'Mystery' matches no plugin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--host", "tensorrrt"), "did you mean `tensorrt`"),
        (("--host", "tensorrt", "--plugin", "NonZero"), "did you mean `NonZeroPlugin`"),
        (("--host", "tensorrt", "--arch", "sm_80,hopper"), "not 'hopper'"),
        (("--host", "tensorrt", "--device", "auto"), "'cuda' or 'cpu', not 'auto'"),
        (("--host", "tensorrt", "missing.py"), "missing.py"),
        (("--host", "tensorrt", "--model", __file__), "cannot be read as an ONNX model"),
    ],
)
def test_a_wrong_export_is_refused(tmp_path, arguments, message):
    status, _, err = ferrule_command("export", *arguments, "-o", tmp_path / "a.so")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert message in err


def test_an_export_does_not_overwrite_its_source(tmp_path):
    (source := tmp_path / "plugins.py").write_text("precious")
    assert ferrule_command("export", source, *ON_CPU, "-o", source).status == 1
    assert source.read_text() == "precious"


def wide(**attributes):
    return helper.make_node(Wide.name, ["x"], ["y"], **{"plugin_version": "7"} | attributes)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (helper.make_node("Afine", ["x"], ["y"], domain="samples"), "Near matches: <plugin Affine"),
        (wide(plugin_version="2"), "asks for version '2', but the plugin has version '7'"),
        (wide(plugin_version=7), "plugin_version must be a string"),
        (
            helper.make_node("Affine", ["x"], ["y"], domain="acme"),
            "domain is 'acme', but the plugin's namespace is 'samples'",
        ),
        (wide(label=3), "`label` must be text, but is int64"),
        (wide(big=2**40), "cuts `big` to 32 bits"),
        (
            wide(offsets=onnx.numpy_helper.from_array(np.int64([1]))),
            "garbles `offsets`, a tensor of int64",
        ),
        (
            helper.make_node(Fill.name, ["x", "x"], ["y"], domain="samples"),
            "shape_input_indices to be [1]",
        ),
        (helper.make_node("Selu", ["x"], ["y"]), "standard operator, which wins over the plugin"),
        (helper.make_node("Selu", ["x"], ["y"], domain="clash"), "parser will prefer its own"),
    ],
)
def test_inspect_says_why_a_node_does_not_match(tmp_path, node, message):
    ferrule.plugin(name="Selu", namespace="clash")(Blend._definition.interface.cls)
    assert message in ferrule_command("inspect", save(tmp_path / "m.onnx", node)).out


def test_inspect_lists_a_strangers_library():
    library = runtime_file(11, "tensorrt_lean_libs/libnvinfer_vc_plugin.so.*")
    lines = ferrule_command("inspect", library).out.splitlines()
    assert "ROIAlign_TRT" in lines[2]
    assert ["field", "spatial_scale", "float32"] in [line.split() for line in lines]


@pytest.mark.parametrize("host", ferrule.hosts.__all__)
def test_exporting_from_python_takes_lists(tmp_path, host):
    export, plugin = getattr(ferrule.hosts, host).export, ferrule.ops.NonZeroPlugin
    with pytest.raises(ferrule.ArgumentError, match="a list of plugins"):
        export(plugin, tmp_path / "out.so")
    with pytest.raises(ferrule.ArgumentError, match=r"write archs=\['sm_90a'\]"):
        export([plugin], tmp_path / "out.so", archs="sm_90a")
