"""NVIDIA's registry loads an exported library, creates its plugins and unloads it."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import tensorrt_lean_bindings as trt

mode, path = sys.argv[1:]
registry = trt.get_plugin_registry()
FLOAT32, INT8 = trt.PluginFieldType.FLOAT32, trt.PluginFieldType.INT8
WEIGHTS = {"weight": (np.ones(64, np.int8), INT8), "scales": (np.ones(2, np.float32), FLOAT32)}
PLUGINS = [
    ("NonZeroPlugin", "ferrule", {}, 2),
    ("QuantizedMatmulPlugin", "ferrule", WEIGHTS, 1),
    ("Silu", "digits", {}, 1),
]


def create(name, namespace, fields, phase=trt.TensorRTPhase.BUILD):
    given = trt.PluginFieldCollection([trt.PluginField(key, *each) for key, each in fields.items()])
    return registry.get_creator(name, "1", namespace).create_plugin("a layer", given, phase)


def create_all():
    for name, namespace, fields, output_count in PLUGINS:
        creator = registry.get_creator(name, "1", namespace)
        assert creator.interface_info.kind == "PLUGIN CREATOR_V3ONE"
        assert {field.name for field in creator.field_names} > set(fields)
        assert create(name, namespace, fields, trt.TensorRTPhase.RUNTIME)
        plugin = create(name, namespace, fields)
        core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
        build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
        assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == (
            name,
            "1",
            namespace,
        )
        assert build.num_outputs == output_count
        assert build.timing_cache_id
        assert build.metadata_string
    assert create("QuantizedMatmulPlugin", "ferrule", {}) is None


def names():
    return {creator.name for creator in registry.all_creators}


if mode == "load":
    for _ in range(2):
        handle = registry.load_library(path)
        create_all()
        registry.deregister_library(handle)
        assert "Silu" not in names()
        assert path not in Path("/proc/self/maps").read_text()
    ctypes.CDLL(path)
    assert "Silu" not in names()
    assert registry.load_library(path)  # It is still loaded when the process exits.
elif mode == "dlopen":
    ctypes.CDLL(path)
    create_all()
else:
    assert registry.load_library(path)
    create_all()
