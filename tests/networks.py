"""Small networks and models, and the plugins that only the engine's tests need."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sample_plugins import Affine, RowSums, TwoSides

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T


@ferrule.plugin(namespace="samples")
class Sum:
    """x + y, which refuses a result of exactly -13."""

    def outputs(self, x, y):
        ferrule.require(x.size == y.size, f"x is {x.shape}, but y is {y.shape}")
        return x

    def enqueue(self, x, y, z):
        left, right, result = x.view(-1), y.view(-1), z.view(-1)
        for i in T.parallel(z.size):
            assert left[i] + right[i] != -13, "unlucky"
            result[i] = left[i] + right[i]


@ferrule.plugin(namespace="samples")
class Ramp:
    """0, 1, 2, ... up to a length that arrives as a shape input."""

    length = ferrule.ShapeInput(1)

    def outputs(self, x, length):
        return TensorSpec((length[0],))

    def enqueue(self, x, y):
        for i in T.parallel(y.size):
            y[i] = i


@ferrule.plugin(namespace="samples")
class Race:
    """Writes the id of its tactic. The default is thousands of times slower than the other."""

    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        return TensorSpec((2,))

    def enqueue(self, x, y):
        for _ in T.parallel(1):
            total = x[0]
            for _step in range(500_000):
                total = total * 0.5 + 1.0
            y[0] = 0
            y[1] = total

    @ferrule.tactic(5)
    def quickly(self, x, y):
        for _ in T.parallel(1):
            y[0] = 5
            y[1] = 2


def network_of(plugin, **inputs):
    """One layer. Each input is a (dtype, shape), and the outputs have the plugin's own names."""
    network = ferrule.Network()
    values = network.add_plugin(
        plugin, *(network.add_input(n, *spec) for n, spec in inputs.items()), name="only"
    )
    outputs = plugin.creator.outputs
    for output, value in zip(outputs, values if len(outputs) > 1 else [values], strict=True):
        network.add_output(output.name, value)
    return network


B = np.array([1, 2, 3], np.float32)


def branching_network():
    """Uses a field, a constant, a workspace, and a data-dependent tensor that feeds a layer."""
    network = ferrule.Network()
    x = network.add_input("x", "float32", ("rows", 3))
    scaled = network.add_plugin(Affine(a=0.5, b=B), x, name="scale")
    network.add_output("sums", network.add_plugin(RowSums(), scaled, name="sums"))
    low, count, _, _ = network.add_plugin(TwoSides(), scaled, None, name="sides")
    network.add_output("doubled", network.add_plugin(Sum(), low, low, name="double"))
    network.add_output("count", count)
    constant = network.add_constant(B, name="b")
    network.add_output("fixed", network.add_plugin(Sum(), constant, constant, name="fixed"))
    return network


def branching_results(x):
    scaled = x / 2 + B
    low = scaled[scaled < 0]
    return {
        "sums": scaled.sum(axis=1),
        "doubled": low * 2,
        "count": np.int32(len(low)),
        "fixed": B * 2,
    }


def rows(count, seed=0):
    """Whole numbers, so that any order of summing gives the same result."""
    return np.random.default_rng(seed).integers(-9, 9, (count, 3)).astype(np.float32)


def node(op_type, inputs, outputs, name=None, **fields):
    return helper.make_node(op_type, inputs, outputs, name, domain="samples", **fields)


def tensor(name, shape=None, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model_of(nodes, inputs, outputs, initializers=()):
    return helper.make_model(helper.make_graph(nodes, "test", inputs, outputs, initializers))


def branching_model():
    """`branching_network` as an ONNX model."""
    nodes = [
        node("Affine", ["x"], ["scaled"], "scale", a=0.5, b=numpy_helper.from_array(B)),
        node("RowSums", ["scaled"], ["sums"], "sums", plugin_version="1"),
        node("TwoSides", ["scaled", ""], ["low", "count"], "sides", plugin_namespace="samples"),
        node("Sum", ["low", "low"], ["doubled"], "double"),
        node("Sum", ["b", "b"], ["fixed"], "fixed"),
    ]
    outputs = [
        tensor("sums", ["rows"]),
        tensor("doubled"),
        tensor("count", [], TensorProto.INT32),
        tensor("fixed", [3]),
    ]
    return model_of(nodes, [tensor("x", ["rows", 3])], outputs, [numpy_helper.from_array(B, "b")])


def saved(model, path):
    onnx.save(model, path)
    return path
