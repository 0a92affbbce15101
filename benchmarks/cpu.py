"""Kernels on the CPU: the quantized matmul, NonZero, and a barrier-free elementwise kernel."""

import argparse
from functools import partial

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from timing import (
    CPU_THREADS,
    CPU_WORKING_SET,
    describe_machine,
    print_table,
    relative_error,
    rotation,
    wall_times,
)

import ferrule
from ferrule import lang as T

SIDE, GROUP_SIZE = 4096, 128


@T.prim_func
def add(a: T.Buffer(("n",)), b: T.Buffer(("n",)), out: T.Buffer(("n",))):
    n = a.shape[0]
    T.device_entry()
    i = T.cta_id([T.ceildiv(n, 256)]) * 256 + T.thread_id([256])
    if i < n:
        out[i] = a[i] + b[i]


def open_session(nodes, constants=()):
    """Its idle threads do not spin once a run is over, which would slow the next peer."""
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", SIDE])]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    graph = helper.make_graph(nodes, "peer", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CPU_THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def matmul_n_bits(weight, copies, accuracy_level):
    """One run goes through all the copies. They differ, or it would keep only one."""
    codes = np.uint8(weight.codes.astype(np.int16) + (1 << weight.bits - 1))
    packed = codes if weight.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    arrays = {
        "codes": packed.reshape(SIDE, SIDE // GROUP_SIZE, -1),
        "scales": weight.scales.ravel(),
    }
    fields = {"K": SIDE, "N": SIDE, "bits": weight.bits, "block_size": GROUP_SIZE}
    nodes = [
        helper.make_node(
            "MatMulNBits",
            ["x", f"codes{i}", f"scales{i}"],
            [f"y{i}"],
            domain="com.microsoft",
            accuracy_level=accuracy_level,
            **fields,
        )
        for i in range(copies)
    ]
    constants = [
        numpy_helper.from_array(np.roll(array, i, axis=0), f"{name}{i}")
        for i in range(copies)
        for name, array in arrays.items()
    ]
    return open_session(nodes, constants)


def matmul(bits, rounds_x):
    weight = ferrule.quantize(torch.randn(SIDE, SIDE), bits, GROUP_SIZE)
    dense, copies = torch.from_numpy(weight.dequantize()), CPU_WORKING_SET * 8 // bits // SIDE**2
    fields = weight.fields() | {"int8_activations": rounds_x}
    plugins = [ferrule.ops.QuantizedMatmulPlugin.create(fields, borrow=True) for _ in range(copies)]
    session = matmul_n_bits(weight, copies, 4 if rounds_x else 1)
    matrices = [] if rounds_x else [dense.clone() for _ in range(CPU_WORKING_SET // dense.nbytes)]
    for m in (1, 16, 256):
        x = torch.randn(m, SIDE)
        run = partial(session.run, None, {"x": x.numpy()})
        dense_results = [torch.nn.functional.linear(x, w) for w in matrices[:1]]
        for result in (plugins[0](x), torch.from_numpy(run()[0]), *dense_results):
            assert relative_error(result[:16], x[:16].double() @ dense.double().T) < (
                0.01 if rounds_x else 1e-5
            )
        peers = {"Ferrule": [partial(plugin, x) for plugin in plugins], "ONNX Runtime": [run]}
        if matrices:
            peers["PyTorch"] = [partial(torch.nn.functional.linear, x, w) for w in matrices]
        ours, theirs, *unquantized = (time / 1000 for time in wall_times(peers).values())
        theirs /= len(plugins)
        yield f"int{bits}", m, ours, theirs, *unquantized, min([theirs, *unquantized]) / ours


def nonzero():
    session = open_session([helper.make_node("NonZero", ["x"], ["indices"])])
    for density in (0.01, 0.5):
        x = torch.randn(SIDE, SIDE) * (torch.rand(SIDE, SIDE) < density)
        forms = {
            "Ferrule": ferrule.ops.nonzero,
            "NumPy": lambda x: np.nonzero(x.numpy()),
            "PyTorch": torch.nonzero,
            "ONNX Runtime": lambda x: session.run(None, {"x": x.numpy()})[0],
        }
        expected = torch.nonzero(x)
        assert torch.equal(forms["Ferrule"](x), expected)
        for name in ("NumPy", "ONNX Runtime"):
            assert np.array_equal(forms[name](x), expected.numpy().T), name
        copies = rotation(x)
        peers = {name: [partial(form, *copy) for copy in copies] for name, form in forms.items()}
        ours, *theirs = (time / 1000 for time in wall_times(peers).values())
        yield f"{density:.0%}", ours, *theirs, min(theirs) / ours


def elementwise():
    a, b, out = np.random.default_rng(0).random((3, 1 << 24), np.float32)
    kernel = ferrule.compile(add, "cpu")
    kernel(a, b, out)
    assert np.array_equal(out, a + b)
    ours, theirs = wall_times(
        {"Ferrule": [partial(kernel, a, b, out)], "NumPy": [partial(np.add, a, b, out)]}
    ).values()
    yield "2^24 floats", ours / 1000, theirs / 1000, theirs / ours


TABLES = {
    "exact": (
        ("Exact", "M", "Ferrule, ms", "MatMulNBits, ms", "PyTorch float32, ms", "Speed-up"),
        lambda: (row for bits in (8, 4) for row in matmul(bits, False)),
    ),
    "int8-activations": (
        ("int8 activations", "M", "Ferrule, ms", "MatMulNBits, ms", "Speed-up"),
        lambda: (row for bits in (8, 4) for row in matmul(bits, True)),
    ),
    "nonzero": (
        ("NonZero", "Ferrule, ms", "NumPy, ms", "PyTorch, ms", "ONNX Runtime, ms", "Speed-up"),
        nonzero,
    ),
    "add": (("a + b", "Ferrule, ms", "NumPy, ms", "Speed-up"), elementwise),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    chosen = parser.parse_args().tables
    torch.set_num_threads(CPU_THREADS)
    print(f"{describe_machine('cpu')}, ONNX Runtime {onnxruntime.__version__}")
    for header, rows in map(TABLES.get, chosen):
        print_table(header, rows())
