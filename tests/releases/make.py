"""Writes the files of abe5e78/ with the code of that release, which the tests then hold us to.

    git worktree add ../release abe5e78
    PYTHONPATH=../release/src:tests python tests/releases/make.py  # On x86-64.

A test of this folder that fails shows a broken promise: mend the code, and never these files.
`samples.plan` is `branching_network` of tests/networks.py, from the release's own tests.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
from ferrule.plugins.export import Use
from hosts.tensorrt import slots
from onnx import helper
from releases import support
from releases.support import STORED
from safetensors.numpy import save_file
from test_api import listed

import ferrule
from ferrule import ops
from ferrule.hosts import tensorrt
from ferrule.torch import QuantizedLinear

CHECKOUT = Path(ferrule.__file__).parents[2]
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def layers():
    """Each built-in, with fields that are not the defaults, and its inputs."""
    sparse = floats(5, 7) * (floats(5, 7) > 0)
    boxes = np.abs(floats(2, 30, 4)) + np.float32([0, 0, 1, 1])
    int8 = ferrule.quantize(floats(8, 96))
    int4 = ferrule.quantize(floats(8, 96), bits=4, group_size=32, symmetric=False)
    return {
        "nonzero": (ops.NonZeroPlugin(index_dtype="int64", capacity=32, fill=-7), [sparse]),
        "int8": (ops.QuantizedMatmulPlugin(**int8.fields(), alpha=0.5), [floats(3, 96)]),
        "int4": (ops.QuantizedMatmulPlugin(**int4.fields(), beta=2.0), [floats(3, 96), floats(8)]),
        "nms": (
            ops.NmsPlugin(iou_threshold=0.3, max_per_class=4, box_format="center"),
            [boxes, floats(2, 3, 30)],
        ),
        "grid_sample": (
            ops.GridSamplePlugin(padding_mode="reflection", align_corners=1),
            [floats(1, 2, 4, 5), floats(1, 3, 3, 2)],
        ),
        "deformable_attention": (
            ops.DeformableAttentionPlugin(),
            [
                floats(1, 16, 2, 4),
                np.int64([[3, 4], [2, 2]]),
                np.int64([0, 12]),
                np.abs(floats(1, 3, 2, 2, 2, 2)) / 2,
                floats(1, 3, 2, 2, 2),
            ],
        ),
        "scatter_reduce": (
            ops.ScatterReducePlugin(dim=1, reduce="mean", include_self=0),
            [floats(3, 4), RANDOM.integers(0, 4, (3, 6)), floats(3, 6)],
        ),
        "unique": (ops.UniquePlugin(), [RANDOM.integers(-5, 5, 20)]),
    }


def write_built_ins():
    nodes, inputs, outputs = [], {}, []
    for name, (plugin, tensors) in layers().items():
        ins = {f"{name}.{x.name}": t for x, t in zip(plugin.creator.inputs, tensors, strict=False)}
        outs = [f"{name}.out.{x.name}" for x in plugin.creator.outputs]
        nodes.append(tensorrt.make_node(plugin, list(ins), outs, name=name))
        inputs |= ins
        outputs += zip(outs, plugin.infer(*tensors), strict=True)
    assert {node.op_type for node in nodes} == {x.name for x in ferrule.registry.creators()}

    def declared(name, dtype, shape):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, code, shape)

    graph = helper.make_graph(
        nodes,
        "built-ins",
        [declared(name, x.dtype, x.shape) for name, x in inputs.items()],
        [declared(name, x.dtype, [None] * len(x.shape)) for name, x in outputs],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ferrule", 1)]
    model = STORED / "built-ins.onnx"
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), model)
    engine = ferrule.build(ferrule.Network.from_onnx(model), device="cpu", time_tactics=False)
    engine.save(STORED / "built-ins.plan")
    save_file(inputs, STORED / "built-ins.inputs.safetensors")
    save_file(engine.context().run(inputs), STORED / "built-ins.results.safetensors")


def write_tensorrt_fields(folder):
    """What an engine file holds for each layer, with a run of it."""
    library = slots.Library(support.export_for_tensorrt(folder / "lib.so", "x86-64", Use))
    weight = ferrule.quantize(floats(8, 96)).fields()
    cases = {
        "NonZeroPlugin": (
            {"rowOrder": np.int32(0)},
            np.float16(floats(5, 7) > 0),
            [np.zeros((2, 35), np.int32), np.zeros((), np.int32)],
        ),
        "QuantizedMatmulPlugin": (
            {"weight": weight["weight"], "scales": weight["scales"], "alpha": np.float32(2)},
            np.float16(floats(3, 96)),
            [np.zeros((3, 8), np.float16)],
        ),
    }
    for name, (fields, x, outputs) in cases.items():
        plugin = library.create(name, *(slots.field(*item) for item in fields.items()))
        ins, outs = ([slots.dynamic(t.dtype, t.shape) for t in side] for side in ([x], outputs))
        workspace, _ = plugin.configure(ins, outs)
        stored = {f"field.{key}": value for key, value in plugin.serialized().items()}
        assert plugin.run([x], outputs, workspace=workspace) == 0
        results = {f"output.{i}": output for i, output in enumerate(outputs)}
        np.savez(STORED / f"tensorrt.{name}.npz", x=x, workspace=workspace, **stored, **results)


def write_linear_layers():
    tensors = {"x": torch.from_numpy(floats(3, 96))}
    for name, options in support.LINEAR_OPTIONS.items():
        grouped = {key: value for key, value in options.items() if key != "bias"}
        weight, bias = ferrule.quantize(floats(8, 96), **grouped), None
        if grouped:  # As from a GPTQ checkpoint in activation order.
            parts = weight.codes, weight.scales, weight.zero_points, 4, 32
            weight = ferrule.QuantizedWeight(*parts, input_order=RANDOM.permutation(96))
            bias = floats(8)
        layer = QuantizedLinear.from_weight(weight, bias)
        safetensors.torch.save_file(layer.state_dict(), STORED / f"linear.{name}.safetensors")
        tensors[name] = layer(tensors["x"])
    safetensors.torch.save_file(tensors, STORED / "linear.results.safetensors")


def write_surface():
    reference, lines = (CHECKOUT / "docs" / "api.md").read_text(), []
    for module, text in re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", reference, re.M | re.S):
        for name, (parameters, members) in listed(text).items():
            lines.append(f"{module}.{name}{parameters or ''}\n")
            lines += [f"{module}.{name}.{key}{value or ''}\n" for key, value in members.items()]
    (STORED / "api.txt").write_text("".join(lines))
    built_ins = {x.name: support.interface_of(x) for x in ferrule.registry.creators()}
    for name, data in {"commands": support.command_line(), "built-ins": built_ins}.items():
        (STORED / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")


def main():
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True)
    if not commit.startswith(STORED.name):
        raise SystemExit(f"{CHECKOUT} is at {commit[:7]}. Put {STORED.name} on PYTHONPATH")
    write_surface()
    write_built_ins()
    write_linear_layers()
    with tempfile.TemporaryDirectory() as folder:
        write_tensorrt_fields(Path(folder))
        (STORED / "timings.json").unlink(missing_ok=True)
        plugin = support.load_c_plugin(Path(folder))(scale=2.0)
        support.build_with_timings(plugin, STORED / "timings.json")


if __name__ == "__main__":
    main()
