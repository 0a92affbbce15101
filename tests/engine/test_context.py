import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import to_device, to_numpy
from networks import B, Race, Ramp, Sum, branching_network, branching_results, network_of, rows
from numpy.testing import assert_equal
from sample_plugins import Affine, Append, Fill, Lookup, RowSums, TwoSides

import ferrule
from ferrule import ArgumentError, ExecutionError

ROWS = {"rows": (0, 4, 64)}


def build(network, *profiles, device):
    return ferrule.build(network, *profiles, device=device, time_tactics=False)


def run(context, device, **inputs):
    results = context.run({name: to_device(value, device) for name, value in inputs.items()})
    return {name: to_numpy(value) for name, value in results.items()}


def chain(length, width=3):
    """Adds `length` to each element."""
    network, plugin = ferrule.Network(), Affine(b=np.ones(width, np.float32))
    value = network.add_input("x", "float32", ("rows", width))
    for _ in range(length):
        value = network.add_plugin(plugin, value)
    network.add_output("y", value)
    return network


@pytest.fixture
def context(device):
    return build(branching_network(), ROWS, device=device).context()


def test_shapes_and_sizes_change_between_runs(context, device):
    # Each shape recurs often enough to be captured, with other sizes behind it.
    for seed, count in enumerate([0, 3, 3, 1, 8, 2, 64, 0] * 4):
        x = rows(count, seed % 16)
        assert_equal(run(context, device, x=x), branching_results(x))


def test_host_arrays_suit_any_device(context):
    for seed in range(5):
        results = context.run({"x": rows(4, seed)})
        assert all(isinstance(value, np.ndarray) for value in results.values())
        assert_equal(results, branching_results(rows(4, seed)))


def test_results_are_of_the_inputs_library(context, device):
    torch = pytest.importorskip("torch")
    x = rows(5)
    results = context.run({"x": torch.from_numpy(x).to(device)})
    assert {(type(each), each.device.type) for each in results.values()} == {(torch.Tensor, device)}
    own = context.run({"x": ferrule.Tensor.from_numpy(x, device)})
    assert_equal({name: value.numpy() for name, value in own.items()}, branching_results(x))


def test_earlier_results_outlive_later_runs_and_the_engine(device):
    context = build(branching_network(), ROWS, device=device).context()
    gc.collect()
    kept = [context.run({"x": to_device(rows(4, seed), device)}) for seed in range(6)]
    del context
    gc.collect()
    for seed, results in enumerate(kept):
        assert_equal(
            {name: to_numpy(each) for name, each in results.items()},
            branching_results(rows(4, seed)),
        )


def test_the_caller_supplies_output_buffers(context, device):
    x, expected = rows(4), branching_results(rows(4))
    sums, roomy = (to_device(np.full(size, 99, np.float32), device) for size in (4, 12))
    results = context.run({"x": to_device(x, device)}, outputs={"sums": sums, "doubled": roomy})
    assert results["sums"] is sums
    assert_equal({name: to_numpy(value) for name, value in results.items()}, expected)
    count = expected["count"]
    assert_equal(to_numpy(roomy), [*expected["doubled"], *[99] * (12 - count)])


def test_the_context_is_usable_after_any_error(context, device):
    def on_device(size, dtype="float32"):
        return to_device(np.zeros(size, dtype), device)

    x = to_device(rows(4), device)
    mistakes = [
        ({"x": on_device((65, 3))}, None, r"shape \(65, 3\), but the profile allows \[0..64, 3\]"),
        ({"x": on_device(3)}, None, r"shape \(3,\), but the profile allows"),
        ({"x": on_device((2, 3), "float64")}, None, "must be float32, but is float64"),
        ({"x": on_device((3, 4)).T}, None, "must be contiguous"),
        ({"x": [[1, 2, 3]]}, None, "must be a tensor"),
        ({"X": x}, None, "no input 'X'; did you mean `x`"),
        ({"x": x, "y": x}, None, "no input 'y'"),
        ({}, None, "did not get 'x'"),
        (x, None, "a dict of tensors"),
        ({"x": x}, {"sum": x}, "no output 'sum'"),
        ({"x": x}, {"sums": on_device(5)}, r"must be float32 \(4,\), but is float32 \(5,\)"),
        ({"x": x}, {"doubled": on_device(1)}, "or larger"),
        ({"x": x}, {"fixed": x[1]}, "overlaps `x`"),
    ]
    for seed, (inputs, outputs, message) in enumerate(mistakes):
        with pytest.raises(ArgumentError, match=message):
            context.run(inputs, outputs=outputs)
        assert_equal(run(context, device, x=rows(4, seed)), branching_results(rows(4, seed)))


def test_a_kernels_failure_names_its_layer(device):
    network = network_of(Sum(), x=("float32", ["n"]), y=("float32", ["n"]))
    context = build(network, {"n": (1, 1, 4)}, device=device).context()
    one = np.ones(1, np.float32)

    for _ in range(3):
        with pytest.raises(ExecutionError, match=r"layer 'only'.*unlucky"):
            run(context, device, x=one, y=one * -14)
        assert run(context, device, x=one, y=one)["z"] == 2
    with pytest.raises(
        ArgumentError, match="`n` must have one extent, but is 1 in input `x` and 2"
    ):
        run(context, device, x=one, y=one.repeat(2))


def test_overflow_is_reported(device):
    context = build(network_of(Append(most=2), x=("float32", [4])), device=device).context()
    with pytest.raises(ExecutionError, match="layer 'only'"):
        run(context, device, x=np.ones(4, np.float32))
    assert_equal(run(context, device, x=np.float32([0, 7, 0, 0])), {"values": [7], "count": 1})


def test_the_workspace_suffices_across_the_profile(device):
    network = network_of(RowSums(), x=("float32", ("n", 3)))
    context = build(network, {"n": (1, 8, 8)}, device=device).context()
    for n in (1, 8, 2):
        assert run(context, device, x=np.ones((n, 3), np.float32))["y"].tolist() == [3] * n


def test_two_size_tensors_and_an_optional_input(device):
    plugin = TwoSides(limit=2)
    network = network_of(plugin, x=("float32", [None]), mask=("bool", [None]))
    sizes = [(0,), (9,), (30,)]
    context = build(network, {"x": sizes, "mask": sizes}, device=device).context()
    for count in (10, 0, 3):
        x, mask = rows(count).ravel(), rows(count, 1).ravel() > -4
        assert_equal(list(run(context, device, x=x, mask=mask).values()), plugin.reference(x, mask))
    with pytest.raises(ArgumentError, match=r"layer 'only'.*mask is"):
        run(context, device, x=x, mask=mask[1:])


def test_shapes_come_from_inputs_constants_and_sizes(device):
    network = ferrule.Network()
    x, extents = network.add_input("x", "float32", [4]), network.add_input("extents", "int32", [2])
    network.add_output("asked", network.add_plugin(Fill(), x, extents))
    network.add_output("fixed", network.add_plugin(Ramp(), x, network.add_constant(np.array([3]))))
    _, count = network.add_plugin(Append(), x)
    network.add_output("found", network.add_plugin(Ramp(), x, count))
    context = build(network, {"extents": [(0, 1), (2, 2), (4, 4)]}, device=device).context()
    for shape, found in [((2, 3), 1), ((4, 1), 4), ((0, 2), 2)] * 4:
        values = to_device(np.float32([5] * found + [0] * (4 - found)), device)
        results = context.run({"x": values, "extents": shape})
        expected = [np.full(shape, 5), np.arange(3), np.arange(found)]
        assert_equal([to_numpy(value) for value in results.values()], expected)
    for shape in [(5, 1), (2**32 + 1, 1)]:
        with pytest.raises(ArgumentError, match=r"values .* allows \[0..4, 1..4\]"):
            context.run({"x": values, "extents": shape})


def test_one_plugin_serves_layers_with_different_constant_inputs(device):
    network, plugin = ferrule.Network(), Lookup(constant_inputs="table")
    x = network.add_input("x", "int32", [2])
    for name, table in [("a", B), ("b", B + 1)]:
        network.add_output(name, network.add_plugin(plugin, x, network.add_constant(table)))
    context = build(network, device=device).context()
    plugin(np.int32([0]), B * 10)
    assert_equal(run(context, device, x=np.int32([2, 0])), {"a": [9, 1], "b": [16, 4]})


def test_any_tensor_can_be_an_output_and_more_than_once(device):
    network = ferrule.Network()
    x, constant = network.add_input("x", "float32", [3]), network.add_constant(B)
    total = network.add_plugin(Sum(), x, constant)
    later = network.add_plugin(Sum(), total, total)
    for name, value in {
        "x": x,
        "b": constant,
        "once": total,
        "twice": total,
        "later": later,
    }.items():
        network.add_output(name, value)
    expected = {"x": B * 2, "b": B, "once": B * 3, "twice": B * 3, "later": B * 6}
    assert_equal(run(build(network, device=device).context(), device, x=B * 2), expected)


def test_eight_threads_run_a_thousand_times_each(device):
    engine = build(branching_network(), ROWS, device=device)
    cases = [(x, branching_results(x)) for x in (rows(seed % 9, seed) for seed in range(37))]
    shared = engine.context()

    def work(thread):
        context = shared if thread < 2 else engine.context()
        wrong = 0
        for step in range(1000):
            x, expected = cases[step * (thread + 1) % len(cases)]
            results = context.run({"x": x})
            wrong += any(results[name].tobytes() != expected[name].tobytes() for name in expected)
        return wrong

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [0] * 8


def test_contexts_share_no_state(device):
    engine = build(
        network_of(RowSums(), x=("float32", (1, "n"))), {"n": (1, 16, 65536)}, device=device
    )

    def work(count):
        context, x = engine.context(), np.ones((1, count), np.float32)
        return {float(context.run({"x": x})["y"][0]) for _ in range(100)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [16, 65536])) == [{16}, {65536}]


def test_python_goes_on_during_a_run():
    network = ferrule.Network()
    value = network.add_input("x", "float32", [2])
    for _ in range(200):
        value = network.add_plugin(Race(), value)
    network.add_output("y", value)
    network.add_output("first", network.add_plugin(Sum(), value, value))
    context = build(network, device="cpu").context()
    x, y = np.zeros(2, np.float32), np.zeros(2, np.float32)
    thread = threading.Thread(target=context.run, args=[{"x": x}], kwargs={"outputs": {"y": y}})
    thread.start()
    turns = 0
    while not y[1]:
        turns += 1
        time.sleep(0)
    thread.join()
    assert turns > 10


def test_layers_are_timed(context, device):
    seconds = context.time_layers({"x": to_device(rows(4), device)}, samples=3)
    assert len(seconds) == 5
    assert min(seconds) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3, 1 << 18], ids=["copied", "in place"])
def test_a_steady_run_replays_one_graph_and_never_waits(width):
    import torch

    context = build(chain(6, width), ROWS, device="cuda").context()
    inputs = [torch.full((2, width), float(value), device="cuda") for value in range(20)]
    results = [context.run({"x": x})["y"] for x in inputs]
    assert context.synchronize() == (1, 18, 0)
    assert all(torch.equal(y, x + 6) for x, y in zip(inputs, results, strict=True))


@pytest.mark.gpu
def test_it_waits_only_for_sizes_and_for_kernels_that_can_fail():
    context = build(branching_network(), ROWS, device="cuda").context()
    for _ in range(5):
        run(context, "cuda", x=rows(4))
    assert context.synchronize() == (2, 6, 10)


@pytest.mark.gpu
def test_runs_on_different_streams_are_ordered():
    import torch

    context = build(chain(50), ROWS, device="cuda").context()
    streams = [torch.cuda.Stream() for _ in range(3)]
    inputs = [torch.full((64, 3), float(value), device="cuda") for value in range(30)]
    torch.cuda.synchronize()
    results = []
    for step, x in enumerate(inputs):
        if step % 2:
            results.append(context.run({"x": x}, stream=streams[step % 3])["y"])
        else:
            with torch.cuda.stream(streams[step % 3]):
                torch.cuda._sleep(1_000_000)
                results.append(context.run({"x": x + 0})["y"])
    torch.cuda.synchronize()
    assert all(torch.equal(y, x + 50) for x, y in zip(inputs, results, strict=True))


@pytest.mark.gpu
def test_the_caller_can_capture_a_run():
    import torch

    context = build(network_of(RowSums(), x=("float32", (1, 2))), device="cuda").context()
    waiting = build(branching_network(), ROWS, device="cuda").context()
    x, wide = torch.tensor([[1.0, 2.0]], device="cuda"), to_device(rows(2), "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = context.run({"x": x})["y"]
        with pytest.raises(ArgumentError, match="being captured"):
            waiting.run({"x": wide})
    x += 2
    graph.replay()
    assert y.item() == 7


@pytest.mark.gpu
def test_a_cpu_engine_refuses_gpu_tensors():
    context = build(chain(1), ROWS, device="cpu").context()
    with pytest.raises(ArgumentError, match="the engine is on cpu, but the tensors are on cuda:0"):
        run(context, "cuda", x=rows(1))
