import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_support import define

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T


def plugin_with(rule, **members):
    """A plugin of one input and one output whose `outputs` is `rule`."""

    def enqueue(self, x, y):
        pass

    annotations = {"axis": int, "ratio": float, "sizes": list[int], "table": ferrule.Array[np.int8]}
    defaults = {"axis": 0, "ratio": 1.0, "sizes": (), "table": ()}
    body = {
        "outputs": rule,
        "enqueue": enqueue,
        "__annotations__": annotations,
        **defaults,
        **members,
    }
    return ferrule.plugin(namespace="shapes")(type("Ruled", (), body))


RULES = [
    lambda self, x: TensorSpec(x.shape[::-1]),
    lambda self, x: TensorSpec((*x.shape[:-1], 2 * x.size + 1)),
    lambda self, x: TensorSpec(x.shape[: self.axis] + x.shape[self.axis + 1 :]),
    lambda self, x: TensorSpec((math.prod(x.shape[1:]), x.shape[-1] % 3, x.ndim)),
    lambda self, x: TensorSpec(
        (T.ceildiv(x.size, 4), min(x.size, 5), T.max(x.shape[0], 2), abs(3 - x.size))
    ),
    lambda self, x: TensorSpec([d * s for d, s in zip(x.shape, self.sizes, strict=False)]),
    lambda self, x: TensorSpec(
        (x.shape[0] // 2,) if self.ratio < 1 and x.ndim != 2 else len(self.table)
    ),
    lambda self, x: TensorSpec(((x.size > 3) + (x.size == 2) + (x.size <= 1) * 5,)),
]


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_gives_what_python_would(rule):
    creator = plugin_with(rule)

    @given(
        st.lists(st.integers(0, 5), min_size=1, max_size=4),
        st.integers(0, 3),
        st.sampled_from([0.5, 1]),
    )
    def compare(shape, axis, ratio):
        fields = {"axis": axis, "ratio": ratio, "sizes": [2, 3], "table": [1, 2, 3]}
        expected = rule(type("Fields", (), fields), np.empty(shape)).shape.parts
        (spec,) = creator(**fields).infer(("float32", shape))
        assert spec.shape == tuple(extent.value for extent in expected)

    compare()


@pytest.mark.parametrize(
    "rule",
    [
        lambda self, x: TensorSpec((x.size // self.axis,)),
        lambda self, x: TensorSpec((7 % (self.axis + self.axis),)),
        lambda self, x: TensorSpec((T.ceildiv(12, x.size * self.axis),)),
    ],
)
def test_dividing_by_a_field_of_zero_is_refused(rule):
    creator = plugin_with(rule)
    assert creator(axis=2).infer(("float32", (2,)))[0].shape in ((1,), (3,))
    with pytest.raises(ferrule.ArgumentError, match=r"divides by 0\. Give `axis` another value"):
        creator(axis=0).infer(("float32", (2,)))


def test_a_guarded_field_and_an_empty_input_can_be_divisors():
    creator = plugin_with(
        lambda self, x: TensorSpec((6 // self.axis if self.axis else 5, 6 // x.size))
    )
    assert creator(axis=0).infer(("float32", (0,)))[0].shape == (5, 0)


def test_a_type_can_follow_an_input():
    wider = plugin_with(
        lambda self, x: TensorSpec(x.shape, "float32" if x.dtype == "float16" else x.dtype),
        x=ferrule.Input(),
    )()
    assert [wider.infer((dtype, ()))[0].dtype for dtype in ("float16", "int8")] == [
        "float32",
        "int8",
    ]


def test_a_python_error_refuses_only_the_inputs_that_reach_it():
    def outputs(self, x):
        rows, columns = x.shape
        return TensorSpec((columns, rows))

    plugin = plugin_with(outputs)()
    assert plugin.infer(("float32", (2, 3)))[0].shape == (3, 2)
    with pytest.raises(
        ferrule.ArgumentError, match=r"too many values to unpack.*test_shapes.py:\d+"
    ):
        plugin.infer(("float32", (2, 3, 4)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda self, x: TensorSpec((x.size / 2,)), "hosts cannot do this operation"),
        (lambda self, x: TensorSpec((x.size**2,)), "hosts cannot do this operation"),
        (lambda self, x: TensorSpec((x.size & 3,)), "combine comparisons only"),
        (lambda self, x: TensorSpec((x.size * 0.5,)), "expected an integer, found a float"),
        (lambda self, x: TensorSpec((self.ratio * x.size,)), "only compare a float field"),
        (lambda self, x: TensorSpec((1 if x.size > 3 else 2,)), "cannot branch on an extent"),
        (lambda self, x: TensorSpec((self.table[0],)), "only the .size"),
        (lambda self, x: TensorSpec((self.axes,)), "did you mean `axis`"),
        (lambda self, x: TensorSpec((1,), "float"), "a dtype is one of"),
        (lambda self, x: TensorSpec((ferrule.size_tensor(upper=x.size),)), "must be returned"),
        (
            lambda self, x: ferrule.size_tensor(upper=ferrule.size_tensor(upper=1)),
            "depend on another",
        ),
        (lambda self, x: (x, x), "returns 2 outputs, but `enqueue` takes 1"),
        (lambda self, x: x.shape, "an output is a TensorSpec"),
        (lambda self, x: ferrule.require(False, "never"), "refuses every input: never"),
    ],
)
def test_anything_else_is_a_located_error(rule, message):
    with pytest.raises(ferrule.KernelError, match=message) as caught:
        plugin_with(rule)()
    assert caught.value.span[:2] == (__file__, rule.__code__.co_firstlineno)


def test_a_bare_assert_in_a_rule_says_what_it_was():
    rule = define("def rule(self, x):\n    assert x.ndim == 2\n    return x")["rule"]
    with pytest.raises(ferrule.ArgumentError, match=r"an assert failed \(<cell \w+>:2\)"):
        plugin_with(rule)().infer(("float32", (3,)))
