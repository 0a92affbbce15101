import ctypes
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import to_device, to_numpy
from native_calls import CountingHost, NativeCall
from sample_plugins import Affine, Append, Lookup, RowSums, TwoSides

import ferrule
from ferrule.compiler import toolchain
from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.calling.library import Library
from ferrule.plugins.rules.formulas import Op
from ferrule.runtime import abi

X = np.float32([[-3, 2, 0.5], [5, -7, -4]])


def test_pythons_numbers_are_the_headers():
    header = re.sub(r"/\*.*?\*/", "", toolchain.kernel_headers()["ferrule/abi.h"], flags=re.S)
    declared = {}
    for body in re.findall(r"typedef enum \{(.*?)\}", header, flags=re.S):
        value = -1
        for name, given in re.findall(r"FERRULE_(\w+)(?: = (\d+))?", body):
            value = declared[name] = int(given) if given else value + 1
    ours = {member.name: member.value for member in (*abi.Status, *abi.Operation)}
    ours |= {name.upper(): code for name, code in TYPE_CODES.items()}
    ours |= {member.name: member.value for member in Op if member <= Op.SIZE}
    ours |= {f"EXTENSION_{kind.name}": kind.value for kind in abi.ExtensionKind}
    assert ours.items() <= declared.items()


def test_shape_rules_replay_with_the_nine_operations():
    plugin, rules = TwoSides(), ctypes.POINTER(abi.ShapeRules)()
    x = abi.tensor(TYPE_CODES["float32"], (-1, -1))
    assert not plugin.creator._library.entries.shape_rules(
        plugin._handle, ctypes.byref(x), 1, ctypes.byref(rules)
    )
    texts = []
    for node in rules[0].nodes[: rules[0].node_count]:
        leaves = {9: f"{node.a}", 10: f"x{node.b}", 12: f"size{node.a}"}
        texts.append(
            leaves.get(node.operation)
            or f"{abi.Operation(node.operation).name}({texts[node.a]}, {texts[node.b]})"
        )
    values, below, pairs, above = rules[0].outputs[:4]
    assert [texts[n] for n in (values.shape[0], *pairs.shape[:2])] == ["size1", "size3", "2"]
    assert texts[above.upper] == "PRODUCT(x0, x1)"
    assert texts[below.optimum] == "FLOOR_DIVIDE(PRODUCT(x0, x1), 4)"
    assert (values.upper, below.rank) == (-1, 0)


def test_both_halves_at_once_fill_the_start_of_the_bound(device):
    outputs = [np.full(6, 9, "f"), np.int32(-1), np.full((6, 2), 9), np.int64(-1)]
    call = NativeCall(TwoSides(limit=1), device, [X], outputs).prepare()
    call.enqueue()
    values, below, pairs, above = map(to_numpy, call.outputs)
    assert (values.tolist(), below, above) == ([-3, -7, -4, 9, 9, 9], 3, 2)
    assert pairs.tolist() == [[1, 0], [3, 1]] + [[9, 9]] * 4


def test_the_first_half_needs_no_memory_for_dependent_outputs(device):
    call = NativeCall(
        TwoSides(limit=1), device, [X], [None, np.int32(-1), None, np.int64(-1)]
    ).prepare()
    call.enqueue(abi.Phase.SIZES)
    _, below, _, above = call.outputs
    assert (below.item(), above.item(), call.call.settled) == (3, 2, 0b1010)
    call.set_outputs(
        [
            to_device(np.zeros(3, "f"), device),
            below,
            to_device(np.zeros((2, 2), int), device),
            above,
        ]
    )
    call.enqueue(abi.Phase.DATA)
    assert call.outputs[0].tolist() == [-3, -7, -4]


def test_a_size_written_with_its_data_is_not_settled(device):
    call = NativeCall(Append(), device, [X], [None, np.int32(-1)]).prepare()
    call.enqueue(abi.Phase.SIZES)
    assert call.call.settled == 0


def test_sizes_are_mirrored_unless_atomics_change_them():
    found = np.full(2, -1)
    outputs = [None, np.int32(-1), None, np.int64(-1)]
    call = NativeCall(TwoSides(limit=1), "cpu", [X], outputs).prepare()
    call.call.mirrors = (ctypes.c_void_p * 4)(None, found.ctypes.data, None, found.ctypes.data + 8)
    call.enqueue(abi.Phase.SIZES)
    assert (call.call.mirrored, found.tolist()) == (0b1010, [3, 2])

    call = NativeCall(Append(), "cpu", [X], [np.zeros(6, "f"), np.int32(-1)]).prepare()
    call.enqueue()
    assert call.call.mirrored == 0


def test_overflow_is_reported_and_nothing_is_written_past_the_bound(device):
    call = NativeCall(
        Append(most=2), device, [np.ones(50, "f")], [np.zeros(8, "f"), np.int32(0)]
    ).prepare()
    whole, count = call.outputs
    call.set_outputs([whole[:2], count])
    with pytest.raises(ferrule.ExecutionError, match=r"beyond the end|outside its bounds"):
        call.enqueue()
    assert whole.tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    if device == "cuda":  # The host learns of it late, and by then later layers have read the size.
        assert count.item() == 2
    assert Append()(to_device(X, device))[1].item() == 3


def test_an_output_smaller_than_the_real_size_is_not_overrun(device):
    call = NativeCall(
        TwoSides(limit=1),
        device,
        [X],
        [np.zeros(6, "f"), np.int32(0), np.zeros((6, 2), int), np.int64(0)],
    ).prepare()
    whole, *rest = call.outputs
    call.set_outputs([whole[:1], *rest])
    with pytest.raises(ferrule.ExecutionError, match="beyond the end of the output `values`"):
        call.enqueue()
    assert whole.tolist() == [-3, 0, 0, 0, 0, 0]


def test_workspace_is_bounded_over_the_whole_profile(device):
    plugin = RowSums()
    each = [plugin.workspace_size(("float32", (m, 3)), device=device) for m in range(1, 9)]
    bound = plugin.workspace_size(
        ("float32", (8, 3)), smallest=[("float32", (1, 3))], device=device
    )
    assert bound == max(each) == 8192 > each[-1]
    for m in (1, 8, 2):
        call = NativeCall(
            plugin, device, [np.ones((m, 3), "f")], [np.zeros(m, "f")], workspace_bytes=bound
        )
        call.prepare().enqueue()
        assert call.outputs[0].tolist() == [3] * m


def test_enqueue_checks_what_the_host_passes(device):
    x, y = np.ones((2, 3), "f"), np.zeros(2, "f")
    with pytest.raises(ferrule.PluginError, match="call `prepare` first"):
        NativeCall(RowSums(), device, [x], [y]).enqueue()
    for outputs, workspace_bytes, message in [
        ([y], 256, "workspace has 256 bytes, but this call needs at least 8192"),
        ([y[:1]], 8192, r"`y` must be float32 of shape \(2,\), but is float32 of shape \(1,\)"),
        ([np.float16(y)], 8192, "but is float16"),
        ([y, y], 8192, "1 outputs, but got 2"),
    ]:
        with pytest.raises(ferrule.ArgumentError, match=message):
            NativeCall(
                RowSums(), device, [x], outputs, workspace_bytes=workspace_bytes
            ).prepare().enqueue()


def test_constants_are_prepared_once_shared_by_clones_and_released(device):
    host = CountingHost(device)

    def run(plugin):
        call = NativeCall(
            plugin, device, [np.int32([2, 0])], [np.zeros(2, "f")], host=host.host
        ).prepare()
        before = host.allocations
        call.enqueue()
        assert host.allocations == before
        return call.outputs[0].tolist()

    source = Lookup(table=[1, 2, 3])
    assert run(source) == [9, 1]
    allocations, clones = host.allocations, [source.clone(), source.clone(offset=1, sign="minus")]
    del source
    assert [run(clone) for clone in clones] == [[9, 1], [-10, -2]]
    assert (host.allocations, len(host.live)) == (allocations, 1)
    assert run(clones[0].clone(table=[4, 5, 6])) == [36, 16]
    del clones
    gc.collect()
    assert not host.live


def test_the_hosts_threads_are_used_when_it_lends_them():
    host, x = CountingHost("cpu"), np.ones((64, 100), "f")
    call = NativeCall(Affine(a=2, b=np.ones(100)), "cpu", [x], [x], host=host.host).prepare()
    call.enqueue()
    assert host.parallel_calls == 1
    assert (call.outputs[0] == 3).all()


def test_one_instance_serves_threads_at_once(device):
    plugin = RowSums()

    def sums(length):
        x = to_device(np.ones((1, length), "f"), device)
        return {plugin(x).item() for _ in range(100)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sums, [16, 65536] * 2)) == [{16}, {65536}] * 2


def test_the_layouts_of_this_abi_version_never_change(tmp_path):
    sizes = {
        "Tensor": 88, "Field": 32, "FieldInfo": 64, "InputInfo": 32, "OutputInfo": 16,
        "Creator": 88, "Node": 24, "OutputRule": 48, "ShapeRules": 24, "Host": 56, "Call": 104,
        "Inferred": 112, "Library": 128,
    }  # fmt: skip
    lines = ["#include <stddef.h>", '#include "ferrule/abi.h"']
    for name, size in sizes.items():
        mirror = getattr(abi, name)
        assert ctypes.sizeof(mirror) == size
        lines.append(f"static_assert(sizeof(Ferrule{name}) == {size});")
        for member, _ in mirror._fields_:
            offset = getattr(mirror, member).offset
            lines.append(f"static_assert(offsetof(Ferrule{name}, {member}) == {offset});")
    (tmp_path / "layouts.cpp").write_text("\n".join(lines))
    toolchain.host_compiler().run([*toolchain.COMMON_FLAGS, "-c", "layouts.cpp"], tmp_path)


def test_a_library_skips_the_extensions_of_a_later_host():
    host, extension = CountingHost("cpu"), (ctypes.c_uint64 * 3)(77, 0, 123)
    call = NativeCall(Affine(a=2, b=np.ones(3)), "cpu", [X], [X * 0], host=host.host)
    call.call.extensions = host.host.extensions = ctypes.addressof(extension)
    call.prepare().enqueue()
    assert (call.outputs[0] == 2 * X + 1).all()


def test_a_wrong_abi_version_is_refused_naming_both():
    future = abi.Library(abi_version=41)
    with pytest.raises(ferrule.PluginError, match=r"version 41, but this Ferrule has version 1\b"):
        Library(ctypes.addressof(future), "future.so")


@pytest.mark.parametrize(
    "field",
    [
        abi.Field(b"b", None, 3, 12),
        abi.Field(b"b", 8, -1, 12),
        abi.Field(b"b", 8, 1, 40),
        abi.Field(b"b", 8, 1 << 62, 12),
        abi.Field(None, None, 0, 12),
    ],
)
def test_a_malformed_field_is_refused_unread(field):
    entries, made = Affine._library.entries, ctypes.c_void_p()
    assert (
        entries.create(Affine._address, ctypes.byref(field), 1, ctypes.byref(made))
        == abi.Status.BAD_FIELD
    )
    assert re.search(b"malformed|no field", entries.error_text())
