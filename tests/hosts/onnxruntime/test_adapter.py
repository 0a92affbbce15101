"""The adapter on both providers. `test_releases` runs this again in the oldest."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hosts.onnxruntime.support import declare, model_of, node, open_session
from onnx import helper

onnxruntime = pytest.importorskip("onnxruntime")
RELEASE = int(onnxruntime.__version__.split(".")[1])
X = np.float32([[-3, 0, 2], [0.5, -1, 4]])
B = np.float32([1, 2, 3])


@pytest.fixture
def run(load):
    def run(node, constants=None, **inputs):
        declared = [declare(name, x.dtype, [None] * x.ndim) for name, x in inputs.items()]
        model = model_of([node], declared, filter(None, node.output), constants)
        return [y.tolist() for y in load(model).run(None, inputs)]

    return run


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [["batch", 3], None])
def test_plugins_run_between_standard_operators(load, dtype, shape):
    nodes = [
        helper.make_node("Neg", ["x"], ["negated"]),
        node("Affine", ["negated"], ["moved"], a=2.0, b=B),
        helper.make_node("Shape", ["moved"], ["shape"]),
        helper.make_node("Abs", ["moved"], ["y"]),
    ]
    session = load(model_of(nodes, [declare("x", dtype, shape)], ["y", "shape"]))
    assert session.get_outputs()[0].shape == (shape or [])
    for rows in (2, 0, 1):
        y, extents = session.run(None, {"x": X[:rows].astype(dtype)})
        assert (y.dtype, extents.tolist()) == (dtype, [rows, 3])
        np.testing.assert_array_equal(y, abs(B - 2 * X[:rows]))


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
@pytest.mark.parametrize("shape", [[None, None], None])
def test_a_field_sets_the_type_of_a_data_dependent_output(load, index_dtype, shape):
    nodes = [
        node("NonZeroPlugin", ["x"], ["found", "count"], "ferrule", index_dtype=index_dtype),
        helper.make_node("Transpose", ["found"], ["columns"]),
    ]
    session = load(model_of(nodes, [declare("x", "float32", shape)], ["columns", "count"]))
    for x in (X, X * 0, X[:0], np.ones((300, 70), np.float32)):
        columns, count = session.run(None, {"x": x})
        assert columns.dtype == count.dtype == index_dtype
        assert count == np.count_nonzero(x)
        np.testing.assert_array_equal(columns, np.nonzero(x))


def test_several_size_tensors_with_and_without_an_optional_input(run):
    outputs = ["values", "below", "pairs", "above"]
    both = [[-3, -1], 2, [[2, 0], [5, 1]], 2]
    assert run(node("TwoSides", ["x"], outputs, limit=0.75), x=X) == both
    assert run(node("TwoSides", ["x", ""], outputs, limit=0.75), x=X) == both
    assert run(node("TwoSides", ["x", "mask"], outputs, limit=0.75), x=X, mask=X != -3) == [
        [-1],
        1,
        *both[2:],
    ]
    assert run(node("TwoSides", ["x"], ["", "", "pairs", ""], limit=0.75), x=X) == [both[2]]


def test_an_input_in_the_middle_can_be_left_out(run):
    assert run(node("Blend", ["x", "", "times"], ["y"]), x=B, times=B[1:]) == [[2, 4, 6]]
    assert run(node("Blend", ["x", "plus"], ["y"]), x=B, plus=B[1:]) == [[3, 4, 5]]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_variadic_input_between_an_optional_one_and_a_constant_one(run, dtype):
    a, b, ten = B[:2].astype(dtype), B[2:].astype(dtype), np.float32([10])
    assert run(node("Join", ["", "a"], ["y"]), a=a) == [[1, 2]]
    assert run(node("Join", ["", *"b" * 31], ["y"]), b=b) == [[3] * 31]
    shifted = node("Join", ["ten", "b", "a", "b", "shift"], ["y"], constant_inputs="shift")
    assert run(shifted, {"shift": ten * 10}, ten=ten, a=a, b=b) == [[113, 111, 112, 113]]


def test_a_shape_is_inferred_from_parts_and_past_an_input_that_is_left_out(load):
    inputs = [declare("a", "int32", [2, 3]), declare("b", "int32", [1, 5])]
    (y,) = load(model_of([node("Join", ["", "a", "b", "a"], ["y"])], inputs, ["y"])).get_outputs()
    assert (y.type, y.shape) == ("tensor(float)", [17] if RELEASE >= 24 else [])


def test_a_short_list_of_outputs_works_or_is_refused(run):
    """Older releases would crash in shape inference."""
    named, short = (node("Append", ["x"], outputs) for outputs in (["values", ""], ["values"]))
    assert run(named, x=B - 2) == [[1]]
    if RELEASE >= 28:
        assert run(short, x=B - 2) == [[1]]
    else:
        with pytest.raises(Exception, match="has output size 1 not in range"):
            run(short, x=B)


def test_an_output_that_is_written_with_its_size_is_cut_to_it(run):
    values, count = run(node("Append", ["x"], ["values", "count"]), x=X)
    assert (sorted(values), count) == ([0.5, 2, 4], 3)
    with pytest.raises(Exception, match=r"beyond the end of .*`values`|`count` is outside its"):
        run(node("Append", ["x"], ["values", "count"], most=2), x=X)


@pytest.mark.parametrize("padding", [[1, 0], np.int32([1, 0]), [1.0, 0.0]])
def test_shape_inputs_and_fields_of_every_form(run, padding):
    fill = node("Fill", ["x", "extents"], ["y"], padding=padding, mode="count", negate=1)
    assert run(fill, x=X, extents=np.int64([1, 2])) == [[[0, -1], [-2, -3]]]


def test_versions_and_a_plugin_without_a_namespace(run):
    assert run(node("Blend", ["x"], ["y"], plugin_version="2"), x=B) == [[-1, -2, -3]]
    fields = {"big": str(1 << 40), "codes": np.int16([200]), "offsets": np.int64([1 << 50])}
    wide = node("Wide_TRT", ["x"], ["y"], "trt.plugins", plugin_version="7", **fields)
    assert run(wide, x=B) == [[(1 << 40) + 200 + (1 << 50)]]


def test_other_domains_are_opt_in(load):
    model = model_of(
        [node("Blend", ["x"], ["y"], "", plugin_version="2")], [declare("x", "float32", [3])], ["y"]
    )
    with pytest.raises(Exception, match="Blend"):
        load(model)
    session = load(model, **{"ferrule.extra_domains": "ai.onnx,other"})
    assert session.run(None, {"x": B})[0].tolist() == [-1, -2, -3]


def test_a_constant_input_is_prepared_again_when_it_changes(load, run):
    lookup, x = node("Lookup", ["x", "table"], ["y"], constant_inputs="table"), np.int32([2, 0])
    assert run(lookup, {"table": B}, x=x) == [[9, 1]]
    inputs = [declare("x", "int32", [2]), declare("table", "float32", [3])]
    session = load(model_of([lookup], inputs, ["y"]))

    def in_a_thread(scale):
        table = B.copy()
        for step in range(50):
            table[:] = B * (scale + step)
            (y,) = session.run(None, {"x": x, "table": table})
            np.testing.assert_array_equal(y, table[x] ** 2)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(in_a_thread, range(3)))


def test_a_fault_fails_its_own_run_and_no_other(load):
    nodes = [node("Lookup", ["x"], ["found"], table=B), helper.make_node("Neg", ["found"], ["y"])]
    session = load(model_of(nodes, [declare("x", "int32", [None])], ["y"]))

    def in_a_thread(seed):
        for position in np.random.default_rng(seed).integers(4, size=100):
            inputs = {"x": np.full(500, position, np.int32)}
            if position < len(B):
                assert (session.run(None, inputs)[0] == -(B[position] ** 2)).all()
                continue
            with pytest.raises(Exception, match=r"'the node'.*Lookup: .*outside the table"):
                session.run(None, inputs)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(in_a_thread, range(6)))


def test_a_misspelt_setting_is_refused(load):
    with pytest.raises(Exception, match="wait_for_faults must be 0 or 1, not 'no'"):
        load(model_of([], [], []), **{"ferrule.wait_for_faults": "no"})


def test_the_sessions_threads_do_the_work(library):
    x = np.ones((4096, 3), np.float32)
    model = model_of([node("Affine", ["x"], ["y"], b=B)], [declare("x", "float32", x.shape)], ["y"])
    session = open_session(model, library, threads=2)
    before = set(os.listdir("/proc/self/task"))
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x + B)
    assert set(os.listdir("/proc/self/task")) <= before


@pytest.mark.parametrize(
    ("wrong", "x", "message"),
    [
        (node("Affine", ["x"], ["y"]), X, "'the node': Affine: the field `b` .* is missing"),
        (node("Affine", ["x"], ["y"], b=B, a="two"), X, "the field `a`"),
        (node("Affine", ["x"], ["y"], b=B, a=["1", "2"]), X, "`a` must be"),
        (node("Affine", ["x"], ["y"], b=B), X.T.copy(), r"x is .*3, 2.*, but b has 3"),
        (
            node("Affine", ["x"], ["y"], b=B),
            np.int8(X),
            "`x` must be float16 or float32, but is int8",
        ),
        (node("Affine", ["x"], ["y"], b=B), np.ones((1,) * 9, np.float32), "at most 8 axes"),
        (node("Affine", ["x"], ["y"], b=B, plugin_version="3"), X, "version '3' of Affine"),
        (node("Affine", ["x"], ["y"], b=B, plugin_version=3), X, "must be a string"),
        (node("Affine", ["x", "x"], ["y"], b=B), X, "takes 1 inputs"),
        (node("Blend", ["", "x"], ["y"]), B, "`x` is missing"),
        (node("AddTo", ["", "x"], ["", "y"]), B, "`total` is missing|input 0 is marked single"),
        (node("Join", ["x"], ["y"]), B[:1], r"from 1 to 31 tensors for `\*parts`, but got 0"),
        (node("Join", ["", "x", "", "x"], ["y"]), B, "parts.* is missing"),
        (node("Join", ["", *"x" * 32], ["y"]), B, "input size 33 not in range"),
        (node("Lookup", ["x"], ["y"], table=B), np.int32([3]), "outside the table"),
        (node("Lookup", ["x"], ["y"], table=B, sign="minus"), np.int32([0]), "another model"),
    ],
)
def test_a_mistake_is_explained(run, wrong, x, message):
    with pytest.raises(Exception, match=message):
        run(wrong, x=x)
