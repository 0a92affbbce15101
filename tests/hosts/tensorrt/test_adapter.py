"""The exported vtables, called by slot number with what TensorRT may send."""

import re
import subprocess

import numpy as np
import pytest
from arrays import to_device
from hosts.tensorrt import slots
from hosts.tensorrt.slots import dynamic, field

B = field("b", np.float32([1, 2, 3]))
PIN = "tensorrt_input_types"


@pytest.fixture(scope="module")
def library(exported):
    return slots.Library(exported)


def revived(library, name, plugin, **changes):
    fields = (field(*item) for item in (plugin.serialized() | changes).items())
    return library.create(name, *fields, phase=slots.RUNTIME, on_cpu=False).attach()


def test_it_exports_only_the_entry_points_and_needs_only_system_libraries(exported):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", exported], text=True)
    assert sorted(symbols.split()) == ["ferrule_library", "getCreators", "setLoggerFinder"]
    lines = subprocess.check_output(["readelf", "-d", exported], text=True).splitlines()
    needed = {line.split("[")[1].split(".")[0] for line in lines if "NEEDED" in line}
    system = {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"}
    assert {name for name in needed if not name.startswith("ld-linux")} <= system


def test_a_creator_lists_its_fields_and_the_reserved_ones(library):
    assert library.field_names("Affine") == {
        "a": slots.FLOAT32, "b": slots.FLOAT32, "constant_inputs": slots.CHAR, PIN: slots.CHAR,
    }  # fmt: skip


def test_fields_survive_an_engine_and_a_clone_its_source(library):
    plugin = library.create("Affine", field("a", np.float32(0.5)), B).clone()
    y = np.zeros(3, np.float32)
    assert revived(library, "Affine", plugin).run([np.float32([2, 2, 2])], [y]) == 0
    assert y.tolist() == [2, 3, 4]


def test_fields_are_taken_as_the_onnx_parser_delivers_them(library):
    delivered = [
        field("big", str(2**62 + 1)),
        field("exact", "0.1"),
        field("flag", np.int32(1)),
        field("codes", np.int16([255, 0])),
        field("offsets", "\0".join(["-1", "5000000000"])),
        field("sizes", np.int32([3, -4])),
        field("label", "süß"),
    ]
    first = library.create("Wide_TRT", *delivered)
    for plugin in (first, revived(library, "Wide_TRT", first)):
        stored = plugin.serialized()
        assert stored.pop("label").tobytes() == "süß\0".encode()
        assert {name: stored[name].tolist() for name in list(stored)[:6]} == {
            "big": [2**62 + 1],
            "exact": [0.1],
            "flag": [1],
            "codes": [255, 0],
            "offsets": [-1, 5_000_000_000],
            "sizes": [3, -4],
        }


def unreadable(name, kind, length):
    return slots.Field(name and name.encode(), 8, kind, length)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        # Reading any of these would crash.
        (unreadable("codes", slots.FLOAT16, 1000), "an int64, uint8 or bool tensor"),
        (unreadable("big", slots.INT32, 2), "must be one number, but has 2"),
        (unreadable("big", slots.INT32, 0), "must be one number, but has 0"),
        (unreadable("offsets", slots.INT32, -1), "claims -1 elements"),
        (unreadable("offsets", 12, 4), "field type 12"),
        (unreadable("offsets", slots.UNKNOWN, 12), "holds int64, but got 12 bytes"),
        (unreadable("label", slots.INT32, 4), "holds text, but got numbers"),
        (unreadable("sizes", slots.DIMS, 2), "one Dims"),
        (unreadable("bgi", slots.INT32, 1), "no field `bgi`. The fields are: big, exact"),
        (unreadable("codes", slots.CHAR, 4), "holds uint8, but got text"),
        (unreadable(None, slots.INT32, 1), "a field has no name"),
        (slots.Field(b"offsets", None, slots.INT32, 3), "claims 3 elements, but has none"),
        (field("big", "12 monkeys"), "must be int64, but is text"),
        (field("big", str(2**63)), "must be int64, but is text"),
        (field("big", np.float32(1.5)), "cannot hold 1.5"),
        (field("codes", np.int8([-1])), "cannot hold -1"),
        (field("label", "two\0texts"), "one text, but got several"),
        (field("sizes", np.int64([9, *[0] * 8]), slots.DIMS, 1), "rank from 0 to 8, but got 9"),
        (field(PIN, "float16"), 'says "float16" for `x`, which takes float32'),
        (field(PIN, "any,any"), "has 2 entries, but there are 1 inputs"),
    ],
)
def test_a_malformed_field_is_refused_with_its_reason(library, capfd, given, message):
    assert library.create("Wide_TRT", given) is None
    logged = capfd.readouterr().err
    assert logged.startswith('Wide_TRT (layer "layer 7"): ')
    assert message in logged


def test_output_types_need_no_ranks(library, capfd):
    assert library.create("Affine", B).output_types("float16") == ["float16"]
    assert library.create("TwoSides").output_types("float32") == [
        "float32",
        "int32",
        "int64",
        "int64",
    ]
    assert library.create("Affine", B).output_types("int32") is None
    assert "takes float32 or float16, but got int32; add a Cast" in capfd.readouterr().err
    assert library.create("Blend").output_types(*["float32"] * 4) is None
    assert "x, plus (optional), times (optional), but the layer has 4" in capfd.readouterr().err


def test_a_weakly_typed_builder_may_call_int8_and_a_pinned_type_float(library, capfd):
    assert library.create("Affine", B).output_types("float32") == ["float32"]
    assert capfd.readouterr().err == ""
    pinned = library.create("Affine", B, field(PIN, "float16"))
    assert pinned.output_types("float32") == ["float16"]
    assert pinned.clone().output_shapes((2, 3))[0] == [(2, 3)]
    assert library.create("Requantize").output_types("float32") == ["int8"]
    assert "will ask for `x` as int8. In a strongly typed network" in capfd.readouterr().err
    lookup = library.create("Lookup", field("table", np.float32([1])))
    assert lookup.output_types("float32") is None


def test_only_declared_and_pinned_formats_are_accepted(library):
    def accepted(plugin):
        return [
            (x, y, layout)
            for x in slots.TYPES
            for y in slots.TYPES
            for layout in (0, 3)
            if plugin.supports([dynamic(x, (2, 3), format=layout)], [dynamic(y, (2, 3))])
        ]

    both = [("float32", "float32", 0), ("float16", "float16", 0)]
    assert accepted(library.create("Affine", B)) == both
    pinned = library.create("Affine", B, field(PIN, "float32"))
    assert accepted(pinned) == accepted(revived(library, "Affine", pinned)) == both[:1]


def test_a_variant_that_was_not_exported_is_not_offered(library):
    table = field("table", np.float32([1]))
    tensors = [dynamic("int32", (2,))], [dynamic("float32", (2,))]
    assert library.create("Lookup", table).supports(*tensors)
    assert not library.create("Lookup", table, field("sign", "minus")).supports(*tensors)


def test_workspace_covers_the_profile_and_tactics_are_not_zero(library, capfd):
    plugin = library.create("RowSums")
    profile = [dynamic("float32", (1, 3), (8, 3))], [dynamic("float32", (1,), (8,))]
    workspace, tactics = plugin.configure(*profile)
    assert workspace == 1024 * 2 * 4  # Two rows need more than eight.
    assert tactics == [2**31 - 1, 7]
    context = revived(library, "RowSums", plugin)
    for tactic in (*tactics, 12345):
        context.set_tactic(tactic)
        for rows in (1, 8, 2):
            y = np.zeros(rows, np.float32)
            assert context.run([np.ones((rows, 3), np.float32)], [y], workspace=workspace) == 0
            assert y.tolist() == [3] * rows
    assert "workspace" not in capfd.readouterr().err


@pytest.mark.parametrize("stored", [0, 256])
def test_an_engine_with_too_little_workspace_still_runs(library, capfd, stored, device):
    """It may be from another GPU or an older library. Eight rows need 256 bytes, and two 8192."""
    to_device(np.zeros(1), device)  # As TensorRT would, this makes the GPU's context current.
    plugin = library.create("RowSums", on_cpu=device == "cpu")
    context = revived(library, "RowSums", plugin, ferrule_workspace=np.int64([stored]))
    for rows in (8, 1, 2, 8, 1):
        x, y = np.arange(3.0 * rows, dtype=np.float32).reshape(rows, 3), np.zeros(rows, np.float32)
        assert context.run([x], [y], workspace=stored, device=device) == 0
        assert y.tolist() == x.sum(axis=1).tolist()
    assert capfd.readouterr().err.count(f"the engine has {stored} bytes of workspace") == 1


def test_each_profile_keeps_its_own_size_of_workspace(library):
    layer, stored = library.create("RowSums"), []
    for rows in (2, 8):
        copy = layer.attach()
        asked, _ = copy.configure([dynamic("float32", (rows, 3))], [dynamic("float32", (rows,))])
        stored.append((asked, *copy.serialized()["ferrule_workspace"]))
    assert stored == [(8192, 8192), (256, 256)]


def configured_reorder(library, *fields):
    plugin, floats = library.create("Reorder", *fields).attach(), dynamic("float32", (3,))
    has_input = any(each.name == b"constant_inputs" for each in fields)
    assert plugin.configure([floats, *[dynamic("int32", (3,))] * has_input], [floats])
    return plugin


def test_a_constant_input_that_fails_an_assert_fails_inference_but_not_timing(library, capfd):
    x, y, bad = np.float32([7, 8, 9]), np.zeros(3, np.float32), np.int32([5, -1, 5])
    timed = configured_reorder(library, field("constant_inputs", "order"))
    assert timed.run([x, bad], [y]) == 0
    assert y.tolist() == [7, 8, 9]  # The kernel has run, on the stand-in 0, 1, 2.
    assert capfd.readouterr().err == ""

    context = revived(library, "Reorder", timed)
    assert context.run([x, bad], [y]) != 0
    assert "order is no permutation" in capfd.readouterr().err
    assert context.run([x, np.int32([2, 0, 1])], [y]) == 0
    assert y.tolist() == [8, 9, 7]


def test_nothing_is_launched_on_constants_that_could_not_be_prepared(library, capfd):
    fields = field("constant_inputs", "order"), field("first", np.int32(2))
    timed, y = configured_reorder(library, *fields), np.zeros(3, np.float32)
    assert timed.run([np.float32([7, 8, 9]), np.int32([5, -1, 5])], [y]) == 0
    assert not y.any()
    assert re.search("tactic 0 is not timed.*order (is no|starts)", capfd.readouterr().err)


def test_fields_are_prepared_when_a_context_is_attached(library, capfd):
    built = configured_reorder(library, field("order", np.int32([0, 0, 0])))
    assert built.run([np.ones(3, np.float32)], [np.ones(3, np.float32)]) != 0
    capfd.readouterr()
    fields = (field(*item) for item in built.serialized().items())
    loaded = library.create("Reorder", *fields, phase=slots.RUNTIME, on_cpu=False)
    loaded.set_tactic(3)
    assert loaded.attach() is None
    assert "order is no permutation" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((7, 3), (2, 3, 7)), ((7, 0), (0, 0, 0)), ((7, 2), (3, 4, 0)), ((7, 1), (7, 7, 0))],
)
def test_tensorrt_never_divides_by_zero(library, shape, expected):
    assert library.create("Shares").output_shapes(shape)[0] == [expected, ()]


def test_only_a_count_that_an_extent_uses_is_a_size_tensor(library):
    assert library.create("Shares").output_shapes((7, 3))[1] == []
    assert library.create("Append").output_shapes((7, 3)) == ([(21,), ()], [1])


def test_a_profile_that_the_plugin_refuses_fails_when_it_is_configured(library, capfd):
    wrong = [dynamic("float32", (2, 4))]
    assert library.create("Affine", B).configure(wrong, wrong) is None
    assert "x is (2, 4), but b has 3" in capfd.readouterr().err


def test_the_timing_cache_id_ignores_only_the_values_of_weights(library):
    def identity(*fields):
        return library.create("Affine", *fields).timing_cache_id()

    assert identity(B) == identity(field("b", np.float32([7, 8, 9])))
    others = (
        [B],
        [field("b", np.float32([1]))],
        [B, field("a", np.float32(2))],
        [B, field(PIN, "float32")],
    )
    assert len({identity(*fields) for fields in others}) == 4


def test_empty_input_with_null_pointers_and_then_rows_on_one_context(library):
    context = library.create("Append").attach()
    for x, expected in [(np.zeros((0, 5), "f4"), []), (np.eye(3, 5, dtype="f4") * 2, [2, 2, 2])]:
        values, count = np.full(x.size, np.nan, np.float32), np.full((), -7, np.int32)
        assert context.run([x], [values, count], shapes=[(-1,), ()]) == 0
        assert values[:count].tolist() == expected
        assert count == len(expected)


def test_overflow_and_a_failed_assert_are_reported_and_nothing_is_overrun(library, capfd):
    values, count = np.zeros(6, np.float32), np.zeros((), np.int32)
    plugin = library.create("Append", field("most", np.int32(2)))
    assert plugin.run([np.ones(6, np.float32)], [values, count], shapes=[(-1,), ()]) != 0
    assert values[2:].tolist() == [0] * 4
    lookup = library.create("Lookup", field("table", np.float32([3])))
    assert lookup.run([np.int32([1])], [values[:1]]) != 0
    assert "a position is outside the table" in capfd.readouterr().err
    assert lookup.run([np.int32([0])], [values[:1]]) == 0
    assert values[0] == 9


def test_int8_tensors_get_their_scales_unless_the_node_has_its_own(library):
    def run(plugin, *scales):
        y = np.zeros(2, np.int8)
        assert plugin.run([np.int8([8, -16])], [y], scales=scales) == 0
        return y.tolist()

    plugin = library.create("Requantize")
    assert run(plugin, 0.5, 2.0) == [2, -4]
    assert run(plugin, 2.0, -1.0) == [16, -32]
    assert run(plugin, -1.0, 2.0) == [4, -8]
    assert run(revived(library, "Requantize", plugin), -1.0, -1.0) == [8, -16]
    assert run(library.create("Requantize", field("x_scale", np.float32(4))), 0.5, 2.0) == [16, -32]


def test_weights_can_arrive_as_a_constant_input(library):
    plugin = library.create("Lookup", field("constant_inputs", "table"))
    assert plugin.output_types("int32", "float32") == ["float32"]
    table, y = np.float32([2, 3]), np.zeros(1, np.float32)
    # The builder times a plugin on whatever its memory holds.
    for value in (3, 5):
        table[1] = value
        assert plugin.run([np.int32([1]), table], [y]) == 0
        assert y[0] == value**2


def test_an_in_place_input_is_aliased_by_its_index_among_the_tensors(library):
    plugin = library.create("Accumulate")
    assert plugin.output_shapes((3,), (3,), values=[(2,)])[0] == [(2,), (3,)]
    assert [plugin.clone().aliased_input(output) for output in (0, 1, 2, -1)] == [-1, 1, -1, -1]
    assert library.create("Affine", B).aliased_input(0) == -1


def test_an_in_place_input_is_copied_only_into_another_buffer(library, capfd):
    context = revived(library, "Accumulate", library.create("Accumulate"))
    x, total, other, ones = np.float32([[1, 2], [10, 20], [0, 0], [0, 0]])
    assert context.run([x, total], [ones, total]) == 0
    assert total.tolist() == [11, 22]
    assert context.run([x, total], [ones, other]) == 0
    assert (total.tolist(), other.tolist()) == ([11, 22], [12, 24])
    assert context.run([total, total], [ones, total]) != 0
    assert "overlaps" in capfd.readouterr().err
    assert total.tolist() == [11, 22]


def test_a_variadic_input_takes_what_tensors_are_left(library, capfd):
    plugin = library.create("Join", field(PIN, "absent"), field("constant_inputs", "shift"))
    assert plugin.output_types(*["int32"] * 30, "float32") == ["float32"]
    assert plugin.output_shapes(*[(2, 1, 1)] * 30, (1,))[0] == [(60,)]
    ints, floats = dynamic("int32", (2,)), dynamic("float32", (1,))
    assert plugin.supports([ints, ints, floats], [floats])
    assert not plugin.supports([ints, floats, floats], [floats])
    for types, message in [
        (["float32"], "parts (one or more), shift, but the layer has 1"),
        (["float32"] * 32, "at most 32 inputs"),
        (["int32", "float32", "float32"], "int32"),
    ]:
        assert plugin.output_types(*types) is None
        assert message in capfd.readouterr().err
