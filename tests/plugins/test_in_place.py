import ctypes

import numpy as np
import pytest
from arrays import to_device, to_numpy
from backends import every_backend
from native_calls import NativeCall, tensor_array

import ferrule
from ferrule import lang as T
from ferrule.plugins.calling.access import in_place_outputs
from ferrule.plugins.calling.emulation import emulated
from ferrule.runtime import abi


@ferrule.plugin(namespace="in_place")
class Accumulate:
    """Adds x to a total, and lists the totals that are then positive."""

    total = ferrule.Input("float32", ndim=1, inplace=True)
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x, total):
        ferrule.require(x.size == total.size, "the sizes differ")
        count = ferrule.size_tensor(upper=x.size)
        return ferrule.TensorSpec((count,)), total, count

    def enqueue(self, x, total, positive, count):
        for _ in T.parallel(1):
            found = 0
            for i in range(x.size):
                total[i] += x[i]
                found += total[i] > 0
            count[()] = found
        for _ in T.parallel(1):
            found = 0
            for i in range(x.size):
                if total[i] > 0:
                    positive[found] = total[i]
                    found += 1

    def reference(self, x, total):
        total += x
        return total[total > 0], total, (total > 0).sum()


X = np.float32([1, -5, 2])


@every_backend
def test_a_direct_call_changes_the_callers_tensor_once(backend):
    creator = emulated(Accumulate, check=True) if backend.name == "emulated" else Accumulate
    total = to_device(np.float32([10, 1, -1]), backend.device)
    for expected in ([11, -4, 1], [12, -9, 3]):
        positive, same, count = creator()(to_device(X, backend.device), total)
        assert same is total
        assert to_numpy(total).tolist() == expected
        assert (to_numpy(positive).tolist(), to_numpy(count)) == (expected[::2], 2)


def test_hosts_are_told_which_output_it_is():
    assert [x.name for x in Accumulate.outputs] == ["positive", "total", "count"]
    assert [x.inplace for x in Accumulate.inputs] == [False, True]
    assert in_place_outputs(Accumulate) == {1: 1}


@pytest.mark.parametrize("phases", [[abi.Phase.ALL], [abi.Phase.SIZES, abi.Phase.DATA]])
def test_separate_memory_gets_a_copy_and_the_input_stays(device, phases):
    outputs = [np.zeros(3, "f"), np.full(3, np.nan, "f"), np.int32(-1)]
    call = NativeCall(Accumulate(), device, [X, np.float32([10, 1, -1])], outputs).prepare()
    for phase in phases:
        call.enqueue(phase)
    assert [to_numpy(y).tolist() for y in call.outputs] == [[11, 1, 0], [11, -4, 1], 2]
    assert to_numpy(call.inputs[1]).tolist() == [10, 1, -1]


@pytest.mark.parametrize(
    ("starts", "culprit"),
    [  # Of x, the total, the list, and the total as an output.
        ((2, 0, 9, 0), "input 0"),
        ((0, 3, 9, 2), "input 0"),
        ((0, 3, 9, 5), "a part of its output's"),
        ((0, 3, 5, 3), "the output `positive`"),
    ],
)
def test_overlaps_are_refused_before_anything_is_written(starts, culprit):
    memory = np.arange(12, dtype="f")
    x, total, positive, result = (memory[start : start + 3] for start in starts)
    call = NativeCall(Accumulate(), "cpu", [X, X], []).prepare()
    call.call.inputs = tensor_array([x, total])
    call.set_outputs([positive, result, np.array(-1, np.int32)])
    with pytest.raises(ferrule.ArgumentError, match=f"`total` is changed in place.*{culprit}"):
        call.enqueue()
    assert memory.tolist() == list(range(12))


def test_an_input_that_is_only_copied_may_be_another_too():
    outputs = [np.zeros(3, "f"), np.zeros(3, "f"), np.int32(-1)]
    call = NativeCall(Accumulate(), "cpu", [X, X], outputs).prepare()
    call.call.inputs = tensor_array([X, X])
    call.enqueue()
    assert call.outputs[1].tolist() == [2, -10, 4]


def test_a_direct_call_never_writes_a_copy_or_what_it_reads():
    memory = np.ones(6, "f")
    frozen = memory[:3].view()
    frozen.flags.writeable = False
    for x, total, problem in [
        (X, memory[::2], "contiguous"),
        (X, frozen, "read-only"),
        (X, [1.0, 1.0, 1.0], "must be a tensor"),
        (memory[:3], memory[2:5], "overlaps input 0"),
    ]:
        with pytest.raises(ferrule.ArgumentError, match=problem):
            Accumulate()(x, total)
    assert memory.tolist() == [1] * 6
    Accumulate()(memory[:3], memory[3:])
    assert memory.tolist() == [1, 1, 1, 2, 2, 2]
    assert Accumulate()(memory[:0], memory[:0])[2] == 0


def test_pytorch_learns_of_the_write():
    torch = pytest.importorskip("torch")
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(3)
    loss = (weight * total).sum()
    assert Accumulate()(torch.from_numpy(X), total)[1] is total
    assert total.tolist() == X.tolist()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_cupy_arrays_change_in_place():
    cupy = pytest.importorskip("cupy")
    memory = cupy.ones(6, "f")
    Accumulate()(cupy.asarray(X), memory[3:])
    assert memory.tolist() == [1, 1, 1, 2, -4, 3]
    with pytest.raises(ferrule.ArgumentError, match="contiguous"):
        Accumulate()(cupy.asarray(X), memory[::2])


def test_the_reference_changes_a_copy():
    total = np.zeros(3, "f")
    assert Accumulate().reference(X, total)[1].tolist() == X.tolist()
    assert not total.any()


def test_a_host_must_say_that_it_knows_in_place_inputs():
    entries, made = Accumulate._library.entries, ctypes.c_void_p()
    status = entries.create(Accumulate._address, None, 0, ctypes.byref(made))
    assert (status, made.value) == (abi.Status.UNSUPPORTED, None)
    assert b"in-place input, which this host does not know" in entries.error_text()


@pytest.mark.parametrize(
    ("outputs", "problem"),
    [
        (lambda self, a: (ferrule.TensorSpec(a.shape),) * 2, "return the in-place input `a` once"),
        (lambda self, a: (a, a), "return the in-place input `a` once"),
        (lambda self, a: a, "returns 0 outputs not in place, but `enqueue` takes 1"),
        (
            lambda self, a: (a, ferrule.TensorSpec(()))[:: 1 if self.flag else -1],
            "always be the same output",
        ),
        (lambda self, a=None: a, "cannot be optional"),
    ],
)
def test_mistakes_in_the_declaration(outputs, problem):
    class Mistaken:
        a = ferrule.Input("float32", inplace=True)
        flag: bool = False

        def enqueue(self, a, y):
            pass

    Mistaken.outputs = outputs
    with pytest.raises(ferrule.FerruleError, match=problem):
        ferrule.plugin(namespace="in_place")(Mistaken)()
