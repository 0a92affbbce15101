"""Our host drives a plugin written on NVIDIA's Python bindings.

NVIDIA's compiled adapters then sit behind every slot: they read our structures, and call our
expression builder and allocator.
"""

import ctypes
import gc
import sys

import numpy as np
import pytest
import tensorrt_lean_bindings as trt
from hosts.tensorrt import slots

import ferrule
from ferrule.hosts.tensorrt.hosting import HostedLibrary

calls = []
Operation = trt.DimensionOperation


def at(address, dtype, count):
    memory = (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype)


class Above(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime):
    """The first `most` values above a limit, times the tactic; their count; and a shape probe."""

    def __init__(self, limit, phase, width=None):
        for base in Above.__bases__:
            base.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = "Above", "3", "theirs"
        self.num_outputs, self.limit, self.phase, self.width = 3, limit, phase, width

    def get_capability_interface(self, kind):
        return self

    def clone(self):
        calls.append("clone")
        return type(self)(self.limit, self.phase, self.width)

    def get_output_data_types(self, types):
        return [types[0], trt.int32, trt.int64]

    def get_output_shapes(self, inputs, shape_inputs, builder):
        (rows, columns), most = (inputs[0][0], inputs[0][1]), shape_inputs[0][0]
        calls.append(
            ("shapes", rows.is_constant(), columns.is_constant() and columns.get_constant_value())
        )
        upper = builder.operation(
            Operation.MIN, builder.operation(Operation.PROD, rows, columns), most
        )
        size = builder.declare_size_tensor(
            1, builder.operation(Operation.FLOOR_DIV, upper, builder.constant(2)), upper
        )
        assert size.is_size_tensor()
        probes = ["SUM", "MAX", "SUB", "EQUAL", "LESS", "CEIL_DIV"]
        values, probe = trt.DimsExprs(1), trt.DimsExprs(len(probes))
        values[0] = size
        for axis, name in enumerate(probes):
            probe[axis] = builder.operation(getattr(Operation, name), columns, builder.constant(3))
        return [values, trt.DimsExprs(0), probe]

    def supports_format_combination(self, position, tensors, input_count):
        # The lean bindings cannot show a format.
        types = [trt.float32, trt.float32, trt.int32, trt.int64]
        calls.append("format")
        return tensors[position].desc.type == types[position]

    def get_aliased_input(self, output):
        calls.append("alias")
        return 0 if self.limit == 99 else -1

    def configure_plugin(self, inputs, outputs):
        x, values = inputs[0], outputs[0]
        calls.append(
            (
                "configure",
                *(tuple(d) for d in (x.desc.dims, x.min, x.max, values.desc.dims, values.max)),
            )
        )
        self.width = x.max[1]

    def get_workspace_size(self, inputs, outputs):
        calls.append("workspace")
        return 4 * inputs[0].max[0] * inputs[0].max[1]

    def get_valid_tactics(self):
        return [1, 10]

    def get_fields_to_serialize(self):
        calls.append("serialize")
        self.state = np.float32([self.limit, self.width])
        self.fields = trt.PluginFieldCollection(
            [trt.PluginField("state", self.state, trt.PluginFieldType.FLOAT32)]
        )
        self.wrapped = trt.PluginFieldCollection_(self.fields)
        return self.wrapped

    def attach_to_context(self, context):
        memory = context.gpu_allocator.allocate(100, 256, 0)
        calls.append(("attach", self.phase.name, self.width, bool(memory)))
        context.gpu_allocator.deallocate(memory)
        attached = type(self)(self.limit, self.phase, self.width)
        attached.tactic = getattr(self, "tactic", None)
        return attached

    def set_tactic(self, tactic):
        calls.append(("tactic", tactic))
        self.tactic = tactic

    def on_shape_change(self, inputs, outputs):
        calls.append(("shape change", tuple(inputs[0].dims), tuple(outputs[0].dims)))

    def enqueue(self, input_descs, output_descs, inputs, outputs, workspace, stream):
        count = int(np.prod(tuple(input_descs[0].dims)))
        x = at(workspace, np.float32, count)
        x[:] = at(inputs[0], np.float32, count)
        calls.append("enqueue" if np.array_equal(x, x.round()) else "enqueue on noise")
        kept = x[x > self.limit][:3] * self.tactic
        at(outputs[0], np.float32, len(kept))[:] = kept
        at(outputs[1], np.int32, 1)[0] = len(kept) if self.limit >= 0 else 4


class Doubling(Above):
    """Doubles its input where that lies, as NVIDIA's samples of aliasing do."""

    def __init__(self, *state):
        super().__init__(*state)
        self.num_outputs = 1

    def get_output_data_types(self, types):
        return [types[0]]

    def get_output_shapes(self, inputs, shape_inputs, builder):
        return [trt.DimsExprs(inputs[0])]

    def get_aliased_input(self, output):
        return 0

    def enqueue(self, input_descs, output_descs, inputs, outputs, workspace, stream):
        at(inputs[0], np.float32, int(np.prod(tuple(input_descs[0].dims))))[:] *= 2


class Creator(trt.IPluginCreatorV3One):
    def __init__(self):
        super().__init__()
        self.name, self.plugin_version, self.plugin_namespace = "Above", "3", "theirs"
        limit = trt.PluginField("limit", np.float32([]), trt.PluginFieldType.FLOAT32)
        self.field_names = trt.PluginFieldCollection([limit])

    def create_plugin(self, name, fields, phase):
        (field,) = fields
        assert field.name == ("limit" if phase == trt.TensorRTPhase.BUILD else "state")
        assert field.type == trt.PluginFieldType.FLOAT32
        limit, *width = field.data.tolist()
        return (Doubling if limit == 2 else Above)(limit, phase, *width)


major, creator = int(sys.argv[1]), Creator()
assert trt.get_plugin_registry().register_creator(creator, "theirs")
lean = ctypes.CDLL(f"libnvinfer_lean.so.{major}")
lean.getPluginRegistry.restype = ctypes.c_void_p
get_creator = {10: 14, 11: 10}[major]
native = slots.call(
    lean.getPluginRegistry(), get_creator, ctypes.c_void_p, b"Above", b"3", b"theirs"
)
declared = {"Above": [ferrule.Input(), ferrule.ShapeInput(1)]}
(hosted,) = HostedLibrary(__file__, [native], None, declared, ["cpu"]).creators

network = ferrule.Network()
x, most = network.add_input("x", "float32", ("n", 7)), network.add_constant(np.int64([3]))
for name, output in zip("abc", network.add_plugin(hosted(limit=4), x, most), strict=True):
    network.add_output(name, output)
plugin = hosted(limit=4)
assert plugin.infer(("float32", (2, 7)), [3]) == (
    ("float32", (3,)),
    ("int32", ()),
    ("int64", (10, 7, 4, 0, 0, 3)),
)
assert [output.is_size_tensor for output in plugin.creator.outputs] == [False, True, False]

calls.clear()
assert (
    plugin.workspace_size(
        ("float32", (8, 7)), [3], smallest=[("float32", (1, 7)), [3]], device="cpu"
    )
    == 4 * 56
)
x = np.arange(14, dtype=np.float32).reshape(2, 7)
assert plugin.tactics(x, [3], device="cpu") == (1, 10)
clone = plugin.clone()
del plugin
assert clone(x, [3])[0].tolist() == [5, 6, 7]
assert clone(x, [3], tactic=10)[0].tolist() == [50, 60, 70]
assert clone(x[:1], [3])[0].tolist() == [5, 6]
assert ("shapes", False, 7) in calls
assert "clone" in calls
configured = [("attach", "BUILD", None, True), ("configure", (-1, 7), (1, 7), (8, 7), (-1,), (3,))]
one_row, two_rows = (("shape change", (rows, 7), (-1,)) for rows in (1, 2))
timed = ["workspace", one_row, "enqueue on noise", "enqueue on noise"]
attached = ("attach", "RUNTIME", 7, True)
assert [call for call in calls if call != "clone" and call[0] != "shapes"] == [
    *["alias"] * 3,
    *["format"] * 4,
    *configured,
    *[("tactic", 1), "workspace", ("tactic", 10), "workspace"],
    *[("tactic", 1), *timed, ("tactic", 10), *timed],
    *configured,
    *[("tactic", 1), "workspace", "serialize", "serialize"],
    *[("tactic", 1), attached, two_rows, "enqueue"],
    *[("tactic", 10), attached, two_rows, "enqueue"],
    *[one_row, "enqueue"],
], calls

context = ferrule.build(network, {"n": (1, 2, 4)}, device="cpu").context()
assert context.run({"x": x[:1]})["a"].tolist() in ([5, 6], [50, 60])

with pytest.raises(ferrule.ArgumentError, match="does not take linear float16 as input 0"):
    clone(x.astype(np.float16), [3])
with pytest.raises(ferrule.ExecutionError, match="is 4, outside its bounds of 0 and 3"):
    hosted(limit=-1)(x, [3])
with pytest.raises(ferrule.ArgumentError, match="aliases input 0, but has another type or shape"):
    hosted(limit=99)(x, [3])
before = x.copy()
assert np.array_equal(hosted(limit=2)(x, [3]), 2 * before)
assert np.array_equal(x, before)
del clone, context, network
gc.collect()
