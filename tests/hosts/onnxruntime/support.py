"""Models of the sample plugins, and sessions that run them."""

import numpy as np
import onnx
from hosts.tensorrt.more_plugins import Blend, Join, Wide
from onnx import helper, numpy_helper
from sample_plugins import Affine, Append, Fill, Lookup, TwoSides

import ferrule
from ferrule import lang as T
from ferrule.hosts import onnxruntime as host
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices

CUDA_PROVIDER = "CUDAExecutionProvider"


@ferrule.plugin(name="Blend", version="2", namespace="samples")
class NegatingBlend:
    """Shares its operator with another version."""

    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            y[i] = -x[i]


@ferrule.plugin(namespace="samples")
class AddTo:
    """Adds x to a total in place, and says where that lies."""

    total = ferrule.Input("float32", ndim=1, inplace=True)
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, total, x):
        ferrule.require(x.size == total.size, "the sizes differ")
        return ferrule.TensorSpec((1,), "uint64"), total

    def enqueue(self, total, x, address):
        for i in T.parallel(x.size):
            total[i] += x[i]
            address[0] = T.reinterpret("uint64", total.data)


def export_samples(path, device):
    non_zero = ferrule.ops.NonZeroPlugin
    plugins = [
        *(AddTo, Affine, Append, Blend, Join, NegatingBlend, Wide),
        Lookup(table=[1]),
        Use(Fill(), ("float32",)),
        Use(TwoSides(), ("float32",)),
        *(Use(non_zero(index_dtype=dtype), ("float32",)) for dtype in ("int32", "int64")),
    ]
    arch = devices.target_of(devices.resolve(device)).arch
    return host.export(plugins, path, devices=[device], archs=[arch]).path


def node(name, inputs, outputs, domain="samples", **fields):
    fields = {
        k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in fields.items()
    }
    return helper.make_node(name, inputs, outputs, "the node", domain=domain, **fields)


def declare(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def model_of(nodes, inputs, outputs, constants=None):
    """The outputs have no declared type, so ONNX Runtime must infer it."""
    graph = helper.make_graph(
        nodes,
        "test",
        inputs,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    domains = {node.domain: 1 for node in nodes} | {"": 17}
    opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def open_session(model, library=None, threads=1, cuda=None, severity=4, parallel=False, **entries):
    """On the CPU provider, or on the CUDA provider with the options `cuda`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, severity
    if parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    if library:
        options.register_custom_ops_library(str(library))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    name = "CPUExecutionProvider" if cuda is None else CUDA_PROVIDER
    session = onnxruntime.InferenceSession(
        source, options, [(name, cuda or {})], enable_fallback=False
    )
    assert session.get_providers()[0] == name
    return session


def bind(session, device, **arrays):
    """Binds each input and output to a copy of its array, which two names can share."""
    from onnxruntime import OrtValue

    copies = {id(x): OrtValue.ortvalue_from_numpy(x.copy(), device) for x in arrays.values()}
    values, binding = {name: copies[id(x)] for name, x in arrays.items()}, session.io_binding()
    for each in session.get_inputs():
        binding.bind_ortvalue_input(each.name, values[each.name])
    for each in session.get_outputs():
        binding.bind_ortvalue_output(each.name, values[each.name])
    return binding, values
