import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from arrays import to_device, to_numpy
from backends import Backend, every_backend
from sample_plugins import Affine, Append, Fill, Lookup, RowSums, TwoSides

import ferrule
from ferrule.compiler import programs
from ferrule.ir.target import Target

X = np.float32([[-3, 2, 0.5], [5, -7, -4]])


@pytest.mark.parametrize("mask", [None, X != -7])
@pytest.mark.parametrize("limit", [0, 4.5, 100])
def test_an_optional_input_and_two_size_tensors(device, mask, limit):
    kept = X.ravel() if mask is None else np.where(mask, X, 0).ravel()
    values, below, pairs, above = Backend(device).run(TwoSides(limit=limit), X, mask)
    np.testing.assert_array_equal(values, kept[kept < -limit], strict=True)
    np.testing.assert_array_equal(pairs[:, 0], np.flatnonzero(kept > limit), strict=True)
    assert (below, above, below.dtype, above.dtype) == (len(values), len(pairs), np.int32, np.int64)


def test_an_empty_input_and_then_a_full_one(device):
    plugin, backend = Append(), Backend(device)
    assert [part.tolist() for part in backend.run(plugin, np.ones((0, 5), "f"))] == [[], 0]
    assert sorted(backend.run(plugin, X)[0]) == [0.5, 2, 5]


def test_results_come_from_the_inputs_library(device):
    import torch

    plugin = Append()
    for x in (torch.from_numpy(X).to(device), ferrule.Tensor.from_numpy(X, device)):
        values, count = plugin(x)
        assert type(values) is type(count) is type(x)
        assert (str(values.device), tuple(values.shape)) == (str(x.device), (3,))
        assert sorted(torch.from_dlpack(values).tolist()) == [0.5, 2, 5]


@pytest.mark.gpu
def test_cupy_results():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        values, _ = Append()(cupy.asarray(X))
        assert isinstance(values, cupy.ndarray)
        assert sorted(values.tolist()) == [0.5, 2, 5]
        assert RowSums()(cupy.asarray(X)).tolist() == [-0.5, -6]


def test_shape_inputs_and_list_text_and_bool_fields(device):
    x = to_device(X, device)
    assert Fill(padding=[1, 2], mode="count", negate=True)(x, (1, 0)).tolist() == [
        [-2, -3],
        [-4, -5],
    ]
    assert Fill()(x, to_device(np.int32([1, 2]), device)).tolist() == [[-3, -3]]
    for extents, message in [
        ((1, 2, 3), "must hold 2 integers"),
        ((-1, 2), r"shape \(-1, 2\), which no tensor can"),
        ((1.5, 2), "holds integers"),
    ]:
        with pytest.raises(ferrule.ArgumentError, match=message):
            Fill()(x, extents)


@every_backend
def test_tactics_follow_the_device_and_an_unknown_one_is_picked_again(backend):
    plugin = backend.creator(RowSums)()
    assert plugin.tactics(X, device=backend.device) == (
        (0, 7) if backend.name == "cpu" else (0, 7, 9)
    )
    assert [plugin.workspace_size(X, device=backend.device, tactic=t) for t in (0, 7, 1234)] == [
        8192,
        0,
        8192,
    ]
    for tactic in (0, 7, 9, 1234):
        assert backend.run(plugin, X, tactic=tactic).tolist() == [-0.5, -6]


def test_serialized_fields_hold_defaults_and_recreate_the_plugin_in_a_new_process(tmp_path):
    assert Lookup(table=[1]).fields.keys() == {"table", "sign", "addThis"}
    np.savez(tmp_path / "fields.npz", **Affine(a=0.5, b=[1, 2, 3]).fields)
    script = (
        "import sys, ferrule, numpy as np; ferrule.load(sys.argv[1]);"
        "plugin = ferrule.registry.find('Affine', '1', "
        "'samples').create(dict(np.load(sys.argv[2])));"
        "print(plugin(np.full(3, 2, 'f')).tobytes().hex())"
    )
    source = Path(__file__).parents[1] / "sample_plugins.py"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, source, tmp_path / "fields.npz"]
    )
    assert bytes.fromhex(printed.decode()) == np.float32([2, 3, 4]).tobytes()


def test_fields_are_copied_unless_borrowed_and_outlive_their_plugin():
    table = np.float32([1, 2, 3, 4])
    copied, borrowed = (
        Lookup(table=table).fields["table"],
        Lookup.create({"table": table}, borrow=True).clone().fields["table"],
    )
    assert (np.shares_memory(copied, table), np.shares_memory(borrowed, table)) == (False, True)
    assert copied.tolist() == [1, 2, 3, 4]
    assert not copied.flags.writeable


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_constant_input_is_prepared_again_when_it_changes(device, library):
    import torch

    def tensor(array):
        return (
            torch.as_tensor(to_device(array, device))
            if library == "torch"
            else to_device(array, device)
        )

    plugin, x, table = (
        Lookup(constant_inputs="table"),
        tensor(np.int32([1])),
        tensor(np.float32([4, 5])),
    )
    assert plugin(x, table).tolist() == [25]
    table += 1
    assert plugin(x, table).tolist() == [36]
    assert plugin.clone()(x, tensor(np.float32([0, 2]))).tolist() == [4]
    assert Lookup.create(plugin.fields)(x, table).tolist() == [36]
    with pytest.raises(ferrule.ArgumentError, match="the table is empty"):
        plugin(x, table[:0])


def test_a_failed_assert_is_reported_once_and_the_device_lives_on(device):
    plugin = Lookup(table=[1, 2])

    def look_up(position):
        y = plugin(to_device(np.int32([position]), device))
        ferrule.synchronize(device)
        return y.tolist()

    with pytest.raises(
        ferrule.ExecutionError, match=r"sample_plugins.py:\d+: a position is outside"
    ):
        look_up(2)
    assert look_up(1) == [4]


@pytest.mark.gpu
def test_a_call_with_workspace_can_be_captured_even_the_first_time():
    import torch

    x, graph = torch.tensor([[1.0, 2]], device="cuda"), torch.cuda.CUDAGraph()
    sums, affine = RowSums(), Affine(b=[10])
    with torch.cuda.graph(graph):
        y = affine(sums(x))
    x.copy_(torch.tensor([[3.0, 4]]))
    graph.replay()
    assert to_numpy(y).tolist() == [17]


@pytest.mark.parametrize(
    "creator", [Affine, Append, Fill, Lookup, RowSums, TwoSides], ids=lambda c: c.name
)
def test_plugins_compile_for_cuda_without_a_gpu(creator):
    target = Target("cuda", "sm_80")
    *_, key = creator._definition.variant_keys(target)
    for source in creator._definition.compile(key, target).sources:
        assert b"sm_80" in programs.build_loadable(source).read_bytes()


def test_only_types_tactics_and_compile_time_fields_select_a_variant():
    counts = [
        len(list(c._definition.variant_keys(Target("cuda", "sm_90a"))))
        for c in (Affine, Lookup, RowSums, TwoSides)
    ]
    assert counts == [2, 2, 3, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Lookup(), r"`table` \(float32\) is required, but is missing"),
        (
            lambda: Lookup(tabel=[1]),
            "no field 'tabel'. Its fields are: table, sign, addThis; did you",
        ),
        (lambda: Lookup(table=[]), "the table is empty"),
        (lambda: Lookup(table="abc"), "must be float32, but is text"),
        (lambda: Lookup(table=None), "must be a number, a string or an array"),
        (lambda: Lookup(table=[1e60]), "float32, which cannot hold 1e"),
        (lambda: Lookup(table=[1], sign="up"), "one of 'plus', 'minus', not 'up'"),
        (lambda: Lookup(table=[1], offset=[1, 2]), "must be one number, but has 2"),
        (lambda: Lookup(table=[1], offset=1, addThis=2), "both of its names"),
        (lambda: Lookup(table=[1], constant_inputs="table"), "also a constant input"),
        (lambda: Lookup(table=[1], constant_inputs="sign"), "is not an array"),
        (lambda: Append(most=1.5), "int64, which cannot hold 1.5"),
        (lambda: Fill(mode="a\0b"), "zero byte"),
        (lambda: Fill(mode=3), "must be text, but is int64"),
    ],
)
def test_bad_fields(make, message):
    with pytest.raises(ferrule.PluginError, match=message):
        make()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TwoSides()(), "the input `x` is missing"),
        (lambda: TwoSides()(X, None, X), "takes 2 inputs, but got 3"),
        (lambda: TwoSides()(X, X), "`mask` must be bool, but is float32"),
        (lambda: TwoSides()(X, np.ones(2, bool)), r"mask is \(2,\), but x is \(2, 3\)"),
        (lambda: RowSums()(X[0]), "must have 2 axes, but has 1"),
        (lambda: RowSums()(X, tactic="fast"), "a tactic is an integer"),
        (lambda: Fill(mode="last")(X, (1, 1)), "unknown mode 'last'"),
    ],
)
def test_bad_inputs(call, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        call()
