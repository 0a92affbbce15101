"""Our host, taking our own export through the build and run lifecycles."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import to_device, to_numpy
from hosts.tensorrt.support import HERE, export_for_this_machine, runtime_file
from sample_plugins import TwoSides
from tuned_plugins import Magnitude, slow_and_quick

import ferrule
from ferrule.conformance import Request, check
from ferrule.hosts import tensorrt
from ferrule.plugins.calling.access import native_creator, native_library


def run(plugin, device, *inputs, **options):
    moved = (to_device(x, device) if isinstance(x, np.ndarray) else x for x in inputs)
    results = plugin(*moved, **options)
    if isinstance(results, tuple):
        return [to_numpy(each).tolist() for each in results]
    return to_numpy(results).tolist()


def engine_of(plugin, device, shape, profile=None):
    network = ferrule.Network()
    outputs = network.add_plugin(plugin, network.add_input("x", "float32", shape))
    for i, output in enumerate(outputs if isinstance(outputs, tuple) else (outputs,)):
        network.add_output(f"y{i}", output)
    return ferrule.build(network, profile or {}, device=device)


def test_two_size_tensors(hosted, device):
    x = np.random.default_rng(0).normal(size=(7, 9)).astype(np.float32)
    expected = [each.tolist() for each in TwoSides(limit=0.5).reference(x)]
    assert run(hosted["TwoSides"](limit=0.5), device, x) == expected


def test_every_tactic(hosted, device):
    plugin, x = hosted["RowSums"](), np.ones((2, 5), np.float32)
    tactics = plugin.tactics(x, device=device)
    assert len(tactics) == (2 if device == "cpu" else 3)
    for tactic in tactics:
        assert run(plugin, device, x, tactic=tactic) == [5, 5]


def test_tactics_are_timed_on_noise_and_real_faults_are_still_reported(hosted, device):
    plugin, x = hosted["Reorder"](constant_inputs="order"), np.float32([7, 8, 9])
    for tactic in plugin.tactics(x, np.int32([0, 1, 2]), device=device):
        assert run(plugin, device, x, np.int32([2, 0, 1]), tactic=tactic) == [8, 9, 7]
    with pytest.raises(ferrule.FerruleError, match="order is no permutation"):
        run(hosted["Reorder"](constant_inputs="order"), device, x, np.int32([2, 2, 1]))


def test_a_count_that_is_no_size_tensor_in_an_engine(hosted, device):
    context = engine_of(hosted["Shares"](), device, (7, "n"), {"n": (0, 2, 3)}).context()
    for columns, shape in [(3, (2, 3, 7)), (0, (0, 0, 0))]:
        results = context.run({"x": to_device(np.ones((7, columns), np.float32), device)})
        assert (to_numpy(results["y0"]).shape, to_numpy(results["y1"])) == (shape, 7 * columns)


def test_an_in_place_input_is_changed_once_though_tactics_are_timed(hosted, device):
    x, total = (to_device(np.float32(each), device) for each in ([1, 2], [10, 20]))
    assert hosted["Accumulate"]()([1], x, total)[1] is total
    assert to_numpy(total).tolist() == [11, 22]


def test_a_variadic_input_between_an_optional_one_and_a_constant_one(hosted, device):
    a, b, ten, hundred = map(np.float32, ([1, 2], [3], [10], [100]))
    plugin = hosted["Join"](constant_inputs="shift")
    assert run(plugin, device, None, a, hundred) == [101, 102]
    assert run(plugin, device, None, b, a, b, hundred) == [103, 101, 102, 103]
    assert run(plugin, device, ten, a, b, hundred) == [111, 112, 113]
    for inputs in [(ten, hundred), (ten, a, None, b, hundred)]:
        with pytest.raises(ferrule.ArgumentError, match="parts"):
            run(plugin, device, *inputs)


def test_our_host_refuses_an_extension_to_a_caller_that_does_not_know_it(hosted):
    creator, made = hosted["Accumulate"], ctypes.c_void_p()
    library = native_library(creator)
    with pytest.raises(ferrule.PluginError, match="which this host does not know"):
        library.check(library.entries.create(native_creator(creator), None, 0, ctypes.byref(made)))


def test_a_tuned_kernels_configurations_are_tactics(tmp_path, device):
    library = export_for_this_machine([Magnitude], tmp_path / "libtuned.so")
    plugin, x = tensorrt.open_library(library).creators[0](), np.float32([-3])
    default, *configured = plugin.tactics(x, device=device)
    assert tuple(configured) == slow_and_quick()
    results = [run(plugin, device, x, tactic=tactic) for tactic in (default, *configured)]
    assert results == [[[3], [20_000]], [[3], [20_000]], [[3], [2]]]


def test_a_clone_outlives_its_source(hosted, device):
    source, x = hosted["Affine"](a=0.5, b=[1, 2, 3]), np.float16([2, 2, 2])
    run(source, device, x)
    same, changed = source.clone(), source.clone(a=1)
    del source
    assert run(same, device, x) == [2, 3, 4]
    assert run(changed, device, x) == [3, 4, 5]


def test_an_absent_input_before_a_present_one(hosted, device):
    plugin, x, three = hosted["Blend"](), np.float32([2]), np.float32([3])
    results = [
        run(plugin, device, x, *more) for more in [(), (three,), (None, three), (three, three)]
    ]
    assert results == [[2], [5], [6], [15]]


def test_the_values_of_a_shape_input_follow_from_the_outputs(hosted, device):
    plugin = hosted["Fill"](padding=[1, 2])
    plugin.workspace_size(
        np.float32([7]), [9, 9], smallest=[np.float32([7]), [0, 0]], device=device
    )
    for extents in ([1, 1], [0, 3], [9, 0]):
        expected = np.full((extents[0] + 1, extents[1] + 2), 7).tolist()
        assert run(plugin, device, np.float32([7]), extents) == expected


def test_a_shape_input_that_no_output_shows_must_be_a_constant(hosted, device):
    x = np.float32([1, -1, 2])
    assert run(hosted["FirstPositive"](), device, x, [2]) == [[1, 2], 2]
    with pytest.raises(ferrule.ArgumentError, match=r"hides `most\[0\]`.*Make `most` a constant"):
        hosted["FirstPositive"]().workspace_size(x, [3], smallest=[x, [2]], device=device)


def test_errors_reach_the_hosts_logger(hosted, exported, device):
    tensorrt.open_library(exported)  # Another test may have given it another logger.
    with pytest.raises(ferrule.PluginError, match=r"(?s)createPlugin.*the table is empty"):
        hosted["Lookup"](table=np.float32([]))
    with pytest.raises(ferrule.ArgumentError, match=r"x is \(2,\), but b has 1"):
        run(hosted["Affine"](b=[1]), device, np.float32([1, 2]))
    # Ferrule's host is strongly typed, as TensorRT 11 is.
    with pytest.raises(ferrule.ArgumentError, match="takes int8, but got float32; add a Cast"):
        hosted["Requantize"]().infer(("float32", (2,)))


def test_workspace_under_dynamic_shapes(hosted, device):
    context = engine_of(hosted["RowSums"](), device, ("n", 3), {"n": (1, 4, 8)}).context()
    for rows in (1, 8, 2):
        y = context.run({"x": to_device(np.ones((rows, 3), np.float32), device)})["y0"]
        assert to_numpy(y).tolist() == [3] * rows


def test_an_empty_input_and_then_rows_in_an_engine(hosted, device):
    context = engine_of(hosted["Append"](), device, ("n", 5), {"n": (0, 2, 3)}).context()
    for x in (np.zeros((0, 5), np.float32), np.eye(3, 5, dtype=np.float32)):
        results = context.run({"x": to_device(x, device)})
        assert to_numpy(results["y0"]).tolist() == [1] * len(x)
        assert to_numpy(results["y1"]) == len(x)


def test_contexts_on_two_threads_do_not_interfere(hosted, device):
    engine = engine_of(hosted["RowSums"](), device, (1, "n"), {"n": (1, 16, 65536)})

    def sums(count):
        context, ones = engine.context(), np.ones((1, count), np.float32)
        return {to_numpy(context.run({"x": ones})["y0"]).item() for _ in range(100)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sums, (16, 65536))) == [{16}, {65536}]


def test_fields_survive_a_plan_in_a_new_process(hosted, exported, device, tmp_path):
    engine_of(hosted["Affine"](a=0.5, b=[1, 2, 3]), device, (3,)).save(tmp_path / "a.plan")
    script = """if True:
        import sys, numpy as np, ferrule
        from ferrule.hosts import tensorrt

        plan, library, device = sys.argv[1:]
        try:
            ferrule.Engine.load(plan, device=device)
        except ferrule.PluginError as error:
            print(error)
        ferrule.plugins.calling.registry.register(tensorrt.open_library(library).creators)
        context = ferrule.Engine.load(plan, device=device).context()
        print(context.run({"x": np.float32([2, 2, 2])})["y0"].tolist())
    """
    command = [sys.executable, "-c", script, tmp_path / "a.plan", exported, device]
    printed = subprocess.check_output(command, text=True)
    assert "'Affine', version '1', in namespace 'samples'" in printed
    assert printed.endswith("[2.0, 3.0, 4.0]\n")


def test_the_check_of_an_export_also_goes_through_its_v3_entries(exported, device):
    names = ["RowSums", "TwoSides", "Accumulate", "Join"]
    request = Request(
        str(exported),
        names=names,
        sources=[str(HERE.parents[1] / "sample_plugins.py"), str(HERE / "more_plugins.py")],
        device=device,
    )
    hosted = [result for result in check(request) if result.place.endswith("as V3")]
    assert {result.plugin for result in hosted} == {f"samples.{name}" for name in names}
    assert {result.verdicts["reference"].status for result in hosted} == {"passed"}
    assert not any(result.has_failed for result in hosted)


def test_nvidias_library_is_listed_and_logs_through_our_finder(major):
    path = runtime_file(major, "tensorrt_lean_libs/libnvinfer_vc_plugin.so.*")
    (creator,) = ferrule.load(path)
    assert (creator.name, creator.version, creator.namespace) == ("ROIAlign_TRT", "2", "")
    assert {each.name: each.dtype for each in creator.fields} == {
        **dict.fromkeys(("coordinate_transformation_mode", "mode", "sampling_ratio"), "int32"),
        "output_height": "int32",
        "output_width": "int32",
        "spatial_scale": "float32",
    }
    with pytest.raises(ferrule.PluginError, match=r"(?s)returned no plugin.*outputHeight > 0"):
        creator(output_height=-7)
    with pytest.raises(ferrule.PluginError, match=r"is int32, which cannot hold 1\.5"):
        creator(output_height=1.5)


def test_what_is_no_v3_library_is_refused(exported, tmp_path):
    whole = exported.read_bytes()
    for contents, message in [
        (whole[: len(whole) // 2], "is cut short"),
        (whole[:18] + b"\xf3\0" + whole[20:], "was built for another machine"),
        (b"text", "cannot load the library"),
    ]:
        (tmp_path / "lib.so").write_bytes(contents)
        with pytest.raises(ferrule.FerruleError, match=message):
            tensorrt.open_library(tmp_path / "lib.so")
    with pytest.raises(ferrule.PluginError, match="not a library of TensorRT V3 plugins"):
        tensorrt.open_library(np._core._multiarray_umath.__file__)
    with pytest.raises(ferrule.ArgumentError, match="did you mean `Affine`"):
        tensorrt.open_library(exported, inputs={"Afine": [ferrule.Input()]})
