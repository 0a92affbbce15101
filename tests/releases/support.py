"""What make.py and the tests share. It runs with the release's code and with today's."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import typer

import ferrule
from ferrule import cli, ops
from ferrule.compiler.toolchain import host_compiler
from ferrule.hosts import tensorrt

STORED = Path(__file__).with_name("abe5e78")
ABI_1 = Path(__file__).with_name("abi1")
# The kinds of `QuantizedLinear(96, 8)` that are stored.
LINEAR_OPTIONS = {
    "int8": {"bias": False},
    "int4": {"bits": 4, "group_size": 32, "symmetric": False},
}


def compile_c(name, output, *flags):
    source = ABI_1 / name
    host_compiler().run(["-x", "c", "-std=c11", source, "-o", output, *flags], output.parent)
    return output


def load_c_plugin(folder):
    (creator,) = ferrule.load(compile_c("library.c", folder / "libabi1.so", "-shared", "-fPIC"))
    return creator


def export_for_tensorrt(path, arch, use):
    """NonZero and the int8 matmul for float16. `use` is the class `Use`, which has moved."""
    matmul = ops.QuantizedMatmulPlugin(weight=np.int8([1]), scales=np.float32([1]))
    uses = [use(ops.NonZeroPlugin(rowOrder=0), ("float16",)), use(matmul, ("float16", "absent"))]
    return tensorrt.export(uses, path, devices=["cpu"], archs=[arch]).path


def build_with_timings(plugin, timing_cache):
    """An engine of the C plugin. Timings are keyed by the CPU's model, so that is fixed here."""
    network = ferrule.Network()
    outputs = network.add_plugin(plugin, network.add_input("x", "float32", ("n",)))
    for name, output in zip(("values", "count", "tactic"), outputs, strict=True):
        network.add_output(name, output)
    tuning = sys.modules[sys.modules[ferrule.build.__module__].choose_tactics.__module__]
    with mock.patch.object(tuning, "device_model", return_value="any CPU"):
        return ferrule.build(network, {"n": (1, 4, 8)}, device="cpu", timing_cache=timing_cache)


def command_line():
    """Each command's arguments, by position, and options, by each of their spellings."""
    root = typer.main.get_command(cli._application())
    commands = {}
    for name, command in {"": root, **root.commands}.items():
        commands[name], position = {}, 0
        for parameter in command.params:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            if parameter.param_type_name == "argument":
                spellings, position = [f"argument {position}"], position + 1
            for spelling in spellings:
                commands[name][spelling] = {
                    "required": parameter.required,
                    "takes_value": not getattr(parameter, "is_flag", False),
                    "repeats": parameter.multiple or parameter.nargs == -1,
                    "default": str(parameter.default),
                }
    return commands


def interface_of(creator):
    fields = {
        field.name: {
            "dtype": field.dtype,
            "kind": field.kind,
            "required": field.default is None,
            "default": repr(np.asarray(field.default).tolist()),
            "choices": list(field.choices),
        }
        for field in creator.fields
    }
    inputs = [
        {"name": each.name, "dtypes": list(each.dtypes), "optional": each.optional}
        for each in creator.inputs
    ]
    return {"fields": fields, "inputs": inputs, "outputs": [x.name for x in creator.outputs]}
