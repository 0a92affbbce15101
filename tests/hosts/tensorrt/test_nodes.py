import numpy as np
import onnx
import pytest
from hosts.tensorrt import slots
from hosts.tensorrt.more_plugins import Blend, Join, Wide
from hosts.tensorrt.support import HERE
from onnx import AttributeProto, TensorProto, helper
from sample_plugins import Affine, Fill, Lookup

import ferrule
from ferrule.hosts import tensorrt
from ferrule.ir.target import runnable_cpu_archs
from ferrule.onnx_files.matching import match_node, node_fields
from ferrule.onnx_files.plugin_nodes import add_missing_fields, parser_problems
from ferrule.plugins.exporting.export import Use

WIDE = [
    {},
    {"big": -(2**63), "exact": 0.1, "codes": [255, 0], "offsets": [1, 2**40], "sizes": [2**31]},
    {"big": 2**31 - 1, "exact": 0.5, "flag": True, "offsets": [], "sizes": [], "label": "a,é"},
]


def as_parsed(attribute):
    """What TensorRT's ONNX parser makes of an attribute."""
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return slots.field(attribute.name, value.decode())
    if attribute.type == AttributeProto.TENSOR:
        value = onnx.numpy_helper.to_array(value)
        is_garbled = value.dtype.name in ("int64", "uint8", "bool")
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        return slots.field(attribute.name, value, slots.FLOAT16 if is_garbled else None)
    is_integer = attribute.type in (AttributeProto.INT, AttributeProto.INTS)
    return slots.field(
        attribute.name, np.array(value).astype(np.int32 if is_integer else np.float32)
    )


def plain(fields):
    return {name: np.ravel(value).tolist() for name, value in fields.items()}


@pytest.mark.parametrize("fields", WIDE)
def test_fields_pass_intact_through_tensorrts_parser_and_through_ours(exported, fields, tmp_path):
    plugin = Wide(**fields)
    node = tensorrt.make_node(plugin, ["x"], ["y"], input_types=[np.float32])
    assert not list(parser_problems(node, Wide))
    assert match_node(node) is Wide
    assert plain(Wide.create(node_fields(node, tmp_path)).fields) == plain(plugin.fields)

    library = slots.Library(exported)
    names = library.field_names(node.op_type)
    made = library.create(node.op_type, *(as_parsed(a) for a in node.attribute if a.name in names))
    stored = made.serialized()
    assert stored["tensorrt_input_types"].tobytes() == b"float32\0"
    stored["label"] = stored["label"].tobytes()[:-1].decode()
    assert plain({name: stored[name] for name in plugin.fields}) == plain(plugin.fields)


def attributes(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize(
    ("plugin", "inputs"),
    [
        (Blend(), ["x"]),
        (Affine(b=[1]), ["x"]),
        (Lookup(constant_inputs="table"), ["x", "table"]),
        (Wide(constant_inputs="offsets"), ["x", "offsets"]),
    ],
)
def test_a_node_has_every_field_that_the_parser_asks_for(exported, plugin, inputs, tmp_path):
    node, library = tensorrt.make_node(plugin, inputs, ["y"]), slots.Library(exported)
    given = {each.name: each for each in node.attribute}
    assert len(given) == len(node.attribute)
    asked = library.field_names(node.op_type)
    assert library.create(node.op_type, *(as_parsed(given[name]) for name in asked))
    assert plain(plugin.creator.create(node_fields(node, tmp_path)).fields) == plain(plugin.fields)


def test_the_digits_model_has_every_field():
    folder = HERE.parents[2] / "examples" / "digits"
    ferrule.load(folder / "plugins.py")
    for node in onnx.load(folder / "digits.onnx").graph.node:
        written = len(node.attribute)
        add_missing_fields(node, match_node(node))
        assert [each.name for each in node.attribute[written:]] == []


def test_a_node_has_its_key_and_passes_onnxs_checker():
    for plugin, asked, domain, namespace, version in [
        (Affine(b=[1]), None, "samples", b"samples", b"1"),
        (Affine(b=[1]), "trt.plugins", "trt.plugins", b"samples", b"1"),
        (Wide(), None, "trt.plugins", b"", b"7"),
    ]:
        node = tensorrt.make_node(plugin, ["x"], ["y"], name="a layer", domain=asked)
        assert match_node(node) is plugin.creator
        found = attributes(node)
        assert (node.domain, found["plugin_namespace"], found["plugin_version"]) == (
            domain,
            namespace,
            version,
        )
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
        graph = helper.make_graph([node], "g", [x], [y])
        onnx.checker.check_model(
            helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, 1)])
        )


def test_shape_inputs_and_absent_inputs_are_marked():
    node = tensorrt.make_node(Fill(), ["x", "extents"], ["y"])
    assert attributes(node)["tensorrt_plugin_shape_input_indices"] == [1]
    node = tensorrt.make_node(Blend(), ["x", None, "times"], ["y"])
    assert (node.input, attributes(node)["tensorrt_input_types"]) == (
        ["x", "", "times"],
        b"any,absent",
    )
    node = tensorrt.make_node(Join(), [None, "a", "b", "c"], ["y"], input_types=[None, "int32"])
    assert node.input == ["", "a", "b", "c"]
    assert attributes(node)["tensorrt_input_types"] == b"absent,int32"
    node = tensorrt.make_node(Blend(), ["x", "", None], ["y"])
    assert node.input == ["x"]
    assert attributes(node)["tensorrt_input_types"] == b""
    assert tensorrt.make_node(Lookup(constant_inputs="table"), ["x", "t"], ["y"]).input == [
        "x",
        "t",
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Affine, ["x"], ["y"]), {}, "made by calling its class"),
        ((Blend(), [None, "plus"], ["y"]), {}, r"inputs x, plus \(optional\)"),
        ((Blend(), "abc", ["y"]), {}, "a list of the inputs"),
        ((Blend(), list("abcd"), ["y"]), {}, "a list of the inputs"),
        ((Join(), ["plus"], ["y"]), {}, r"parts \(one or more\)"),
        ((Join(), ["plus", "a", None, "b"], ["y"]), {}, "a list of the inputs"),
        ((Join(), ["a"] * 33, ["y"]), {}, "up to 32 inputs, but got 33"),
        ((Blend(), ["x"], [None]), {}, "given by name"),
        ((Blend(), ["x"], ["y", "z"]), {}, "has the outputs y"),
        ((Blend(), ["x"], ["y"]), {"input_types": ["int8"]}, "takes float32, not int8"),
        ((Blend(), ["x"], ["y"]), {"domain": "trt.plugin"}, "can be 'trt.plugins', or be left"),
    ],
)
def test_a_wrong_node_is_refused(arguments, options, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        tensorrt.make_node(*arguments, **options)


def test_a_plugin_named_like_a_standard_operator_gets_a_warning(tmp_path):
    celu = ferrule.plugin(name="Celu", namespace="clash")(Blend._definition.interface.cls)
    with pytest.warns(UserWarning, match="TensorRT's parser will prefer its own"):
        tensorrt.make_node(celu(), ["x"], ["y"])
    written = tensorrt.export(
        [Use(celu(), (None, "absent", "absent"))],
        tmp_path / "lib.so",
        devices=["cpu"],
        archs=runnable_cpu_archs()[-1:],
    )
    assert "TensorRT's parser will prefer its own" in written.notes[0]


def test_uint8_is_to_be_cast_to_a_type_that_tensorrt_can_cast_it_to(tmp_path):
    members = {"x": ferrule.Input("uint8", ndim=1)}
    on_bytes = ferrule.plugin(type("OnBytes", (Blend._definition.interface.cls,), members))
    with pytest.raises(ferrule.PluginError, match=r"`x` as uint8 \(declare it as float32"):
        tensorrt.export([on_bytes], tmp_path / "lib.so", archs=["sm_80"])


def test_names_that_tensorrt_cannot_hold_are_refused(tmp_path):
    blend = Blend._definition.interface.cls
    reserved = type("Reserved", (blend,), {"__annotations__": {"ferrule_workspace": int}})
    for creator, message in [
        (ferrule.plugin(name="n" * 1024)(blend), "allows 1023 bytes in a name"),
        (ferrule.plugin(reserved), "'ferrule_workspace' is reserved"),
    ]:
        with pytest.raises(ferrule.PluginError, match=message):
            tensorrt.export([creator], tmp_path / "lib.so")
