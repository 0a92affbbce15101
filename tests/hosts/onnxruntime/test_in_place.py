"""To a graph, a node that works in place is a pure function. Only the copy may be saved."""

import numpy as np
import onnx
import pytest
from hosts.onnxruntime.support import bind, declare, model_of, node
from onnx import helper

pytest.importorskip("onnxruntime")
X, START = np.float32([1, 2, 3]), np.float32([10, 20, 30])
INPUTS = [declare("given", "float32", [3]), declare("x", "float32", [3])]
NO_ADDRESS = np.zeros(1, np.uint64)


def add_to(total, result, x="x", address=""):
    adding = node("AddTo", [total, x], [address, result])
    adding.name = result
    return adding


def op(name, inputs, output, **attributes):
    return helper.make_node(name, inputs.split(), [output], **attributes)


def in_a_branch(total):
    def branch(name):
        nodes = [add_to(total, f"{name}_sum"), op("Abs", f"{name}_sum", name)]
        return helper.make_graph(nodes, name, [], [declare(name, "float32", [3])])

    return [
        op("Cast", "shape", "condition", to=onnx.TensorProto.BOOL),
        op("If", "condition", "sum", then_branch=branch("then"), else_branch=branch("else")),
    ]


COMPUTED = op("Abs", "given", "total")
# Each makes `sum`, and most from a tensor that must still hold START afterwards.
GRAPHS = {
    "an input": [add_to("given", "sum")],
    "an initializer": [add_to("stored", "sum")],
    "a view of an input": [op("Reshape", "given shape", "view"), add_to("view", "sum")],
    "a view of an initializer": [op("Reshape", "stored shape", "view"), add_to("view", "sum")],
    "a view of a result": [COMPUTED, op("Reshape", "total shape", "view"), add_to("view", "sum")],
    "a result": [COMPUTED, add_to("total", "sum")],
    "a result from outside a branch": [COMPUTED, *in_a_branch("total")],
}


@pytest.mark.parametrize("parallel", [False, True], ids=["in order", "in parallel"])
@pytest.mark.parametrize("source", GRAPHS)
def test_a_tensor_that_is_still_needed_is_left_alone(load, source, parallel):
    last = op("Concat", "sum total" if "result" in source else "sum x", "y", axis=0)
    nodes, inputs = [*GRAPHS[source], last], [*INPUTS, declare("shape", "int64", [None])]
    session = load(model_of(nodes, inputs, ["y"], {"stored": START}), parallel=parallel)
    feed = {"given": START.copy(), "x": X, "shape": np.int64([3])}
    for _ in range(3):
        (y,) = session.run(None, feed)
        np.testing.assert_array_equal(y, [*START + X, *(START if "result" in source else X)])
        np.testing.assert_array_equal(feed["given"], START)


@pytest.mark.parametrize("is_output", [False, True])
def test_a_result_is_reused_unless_it_is_also_an_output(load, is_output):
    nodes = [
        add_to("given", "once", address="first"),
        add_to("once", "twice", address="second"),
        op("Neg", "twice", "y"),
    ]
    session = load(model_of(nodes, INPUTS, ["first", "second", "y", *["once"] * is_output]))
    first, second, y, *once = session.run(None, {"given": START, "x": X})
    assert (first == second) == (not is_output)
    np.testing.assert_array_equal([y, *once], [-START - 2 * X, *[START + X] * is_output])


@pytest.fixture
def one_node(load):
    return load(model_of([add_to("given", "y", address="address")], INPUTS, ["address", "y"]))


def test_one_bound_buffer_keeps_its_state_and_two_do_not(one_node, device):
    for y, steps in ((START, 3), (START * 0, 1)):
        binding, values = bind(one_node, device, given=START, x=X, y=y, address=NO_ADDRESS)
        for _ in range(3):
            one_node.run_with_iobinding(binding)
        assert values["address"].numpy() == values["y"].data_ptr()
        np.testing.assert_array_equal(values["y"].numpy(), START + steps * X)


def test_a_buffer_that_is_another_input_too_is_refused_and_unchanged(one_node, device):
    binding, values = bind(one_node, device, given=START, x=START, y=START, address=NO_ADDRESS)
    with pytest.raises(Exception, match="overlap"):
        one_node.run_with_iobinding(binding)
    np.testing.assert_array_equal(values["y"].numpy(), START)


@pytest.mark.parametrize("parallel", [False, True], ids=["in order", "in parallel"])
def test_a_node_can_read_the_result_that_it_updates(load, parallel):
    nodes = [COMPUTED, add_to("total", "sum", x="total"), op("Neg", "sum", "y")]
    session = load(model_of(nodes, INPUTS[:1], ["y"]), parallel=parallel)
    np.testing.assert_array_equal(session.run(None, {"given": START})[0], -2 * START)


def test_an_output_that_is_left_out_leaves_its_input_alone(load):
    model = model_of([node("AddTo", ["given", "x"], ["address", ""])], INPUTS, ["address"])
    given = START.copy()
    load(model).run(None, {"given": given, "x": X})
    np.testing.assert_array_equal(given, START)
