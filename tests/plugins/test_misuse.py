"""Habits from ordinary Python either work, or get an error that says what to write instead."""

import dataclasses
import pickle
import typing
from typing import Literal

import numpy as np
import pytest
from sample_plugins import Affine, Fill, partial_sums

import ferrule
from ferrule import tvm

X = np.float32([1, 2, 3])
WEIGHT = ferrule.quantize(np.eye(3))


def declare(annotation=None, **members):
    members["__annotations__"] = {"f": annotation} if annotation else {}
    cls = type("Misused", (Affine._definition.interface.cls,), members)
    return ferrule.plugin(namespace="misuse")(cls)


def test_a_plugin_can_inherit_from_another_and_be_a_dataclass():
    @ferrule.plugin(namespace="misuse")
    @dataclasses.dataclass(frozen=True)
    class Doubling(Affine):
        a: float = 2.0

    plugin = Doubling(b=X)
    assert plugin(X).tolist() == plugin.reference(X).tolist() == [3, 6, 9]
    assert isinstance(plugin, Doubling)
    assert not isinstance(Affine(b=X), Doubling)


def test_narrow_numpy_integers_can_give_the_bits():
    assert ferrule.quantize(np.eye(1), np.int8(8), symmetric=False).codes.tolist() == [[255]]


MISTAKES = [
    (lambda: setattr(Affine(b=X), "a", 2), r"clone\(a=...\)"),
    (lambda: Affine(X), r"Affine\(a=..., b=...\)"),
    (lambda: Affine(b=X)(x=X), r"inputs \(x\) by position"),
    (lambda: Affine.create([1]), "a dict by name"),
    (lambda: Affine(b=X).infer([1, 2]), r"a tensor, a \(dtype, shape\)"),
    (lambda: Affine(b=X).infer(("float32", ("n", 3))), "a tuple of integers"),
    (lambda: Affine(b=X).infer(("float32", (2**64 + 3,))), "cannot have the shape"),
    (lambda: Affine(b=X).workspace_size(X, tactic="a"), "a tactic is an integer"),
    (lambda: Affine(b=X).workspace_size(X, smallest=3), "a list of 1 inputs"),
    (lambda: Affine(constant_inputs="b")(X, X.astype(object)), "of type object"),
    (lambda: Fill()(X, [[1], [1, 2]]), "cannot be read as an array"),
    (lambda: declare(__init__=lambda self: None), "would never run"),
    (lambda: declare(__post_init__=lambda self: None), "would never run"),
    (lambda: declare(validate=3), "a method `validate`"),
    (lambda: declare(x=ferrule.Input), r"Input\(\)"),
    (lambda: declare(typing.List), "cannot be a"),  # noqa: UP006
    (lambda: declare([int]), "cannot be a"),
    (lambda: declare(Literal[2**70]), "cannot be a"),
    (lambda: declare(float, f=1e300), "is not a value"),
    (lambda: declare(Literal[1, 2], f=X), "is not a value"),
    (lambda: ferrule.field(name=3), "is a string"),
    (lambda: ferrule.Input(ndim=1.0), "from 0 to 8"),
    (lambda: ferrule.tactic(1, compute_capability=9.0), "like 90"),
    (lambda: ferrule.tactic(1, when=True), "a plain method"),
    (lambda: ferrule.tactic(1)(3), "a plain method"),
    (lambda: ferrule.prepare(), "a plain method"),
    (lambda: ferrule.TensorSpec((2.5,)), "found a float; a shape rule"),
    (lambda: ferrule.Tensor(3), "a tuple of integers"),
    (lambda: ferrule.Tensor((2.5,)), "a tuple of integers"),
    (lambda: ferrule.Tensor((0, 2**70)), "cannot have the shape"),
    (lambda: ferrule.Tensor.from_numpy([[1], [1, 2]]), "cannot be read as an array"),
    (lambda: ferrule.load(3), "the path of a plugin file"),
    (lambda: ferrule.load("a\0"), "cannot be read"),
    (lambda: ferrule.registry.find(["a"], "1", ""), "are strings"),
    (lambda: ferrule.compile(partial_sums, arch=["a"]), "a CPU arch is one of"),
    (lambda: ferrule.compile(partial_sums, "cpu")(X, parts=X), "by position"),
    (lambda: pickle.dumps(ferrule.compile(partial_sums, "cpu")), "in each process"),
    (lambda: tvm.compile(partial_sums, "llvm")[0], "the module has main"),
    (lambda: tvm.target.Target({"kind": []}), "a target has a kind"),
    (lambda: ferrule.ops.nonzero(X, index_dtype=[]), "a dtype is one of"),
    (lambda: ferrule.ops.nonzero(X, X), "must be one number"),
    (lambda: ferrule.ops.quantized_matmul(X, WEIGHT, output_dtype=[]), "a dtype is one of"),
    (lambda: ferrule.quantize(np.eye(3), symmetric=3), "True or False"),
    (lambda: ferrule.quantize(np.eye(3), group_size=2**70), "group_size is an integer"),
    (lambda: WEIGHT.rows(0.5, 1), "has 3 rows"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(ferrule.FerruleError, match=message):
        mistake()


def test_a_sparse_tensor_is_no_field():
    torch = pytest.importorskip("torch")
    with pytest.raises(ferrule.PluginError, match="dense tensor"):
        Affine(b=torch.ones(3).to_sparse())


def test_a_compiler_with_an_open_quote_is_explained(monkeypatch):
    monkeypatch.setenv("CXX", '"g++')
    with pytest.raises(ferrule.ToolchainError, match="No closing quotation"):
        ferrule.compile(partial_sums, "cpu")
