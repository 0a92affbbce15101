"""The embedded engine's costs: python benchmarks/engine.py [NAME ...]

The names are memory, scaling, loading, digits, cache and chain.
`digits` needs onnxruntime, and the last two PyTorch. `chain` is left out without a GPU.
"""

import argparse
import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

import ferrule
from ferrule.runtime import devices

DIGITS = Path(__file__).parents[1] / "examples" / "digits"
MIB = 1 << 20


def process_bytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def medians(*functions, calls, wait=lambda: None):
    """Seconds a call of each function, as the median of 7 batches that take turns."""
    batches = [[] for _ in functions]
    for _ in range(8):
        for function, times in zip(functions, batches, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            wait()
            times.append((time.perf_counter() - start) / calls)
    return [statistics.median(times[1:]) for times in batches]


def random_matmuls(count, width):
    """Layers that keep the size of their input's values."""
    generator = np.random.default_rng(0)
    creator = ferrule.registry.find("QuantizedMatmulPlugin")
    scales = np.full(width, 1 / (73.6 * width**0.5), np.float32)
    return [
        creator(weight=generator.integers(-127, 128, width * width, np.int8), scales=scales)
        for _ in range(count)
    ]


def chain_of(plugins, dtype, width):
    network = ferrule.Network()
    value = network.add_input("x", dtype, (1, width))
    for plugin in plugins:
        value = network.add_plugin(plugin, value)
    network.add_output("y", value)
    return network


def digits_context(device, most_images):
    ferrule.load(DIGITS / "plugins.py")
    network = ferrule.Network.from_onnx(DIGITS / "digits.onnx")
    return ferrule.build(network, {"batch": (1, 1, most_images)}, device=device).context()


def digit_images():
    images = [np.asarray(Image.open(DIGITS / "images" / f"{digit}.pgm")) for digit in range(10)]
    return (np.reshape(images, (10, -1)) / 255).astype(np.float32)


def memory():
    """100,000 runs of the digits network, with changing shapes and sizes."""
    device, images = devices.resolve(), digit_images()
    context = digits_context(device, 10)
    batches = itertools.cycle(images[a:b] for a, b in itertools.combinations(range(11), 2))
    assert context.run({"image": images})["digit"].shape == (10,)
    readings = []
    for runs in (1_000, 100_000):
        for batch in itertools.islice(batches, runs):
            context.run({"image": batch})
        readings.append((process_bytes("VmRSS"), -devices.memory(device)[0]))
    host, gpu = np.subtract(*readings[::-1]) / 1024
    on_gpu = f", and the GPU's by {gpu:.0f} KiB" if device.kind == "cuda" else ""
    print(f"memory: over 100,000 runs on {device}, the process's grew by {host:.0f} KiB{on_gpu}")


def scaling():
    """Build, save and load, for 100 to 1,000 layers that each have their own weights."""
    x = np.ones((1, 64), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chain.plan")

        def per_layer(count):
            network = chain_of(random_matmuls(count, 64), "float32", 64)
            engine = ferrule.build(network)
            engine.save(path)
            ran = [
                each.context().run({"x": x})["y"] for each in (engine, ferrule.Engine.load(path))
            ]
            np.testing.assert_array_equal(*ran)
            steps = (
                lambda: ferrule.build(network),
                lambda: engine.save(path),
                lambda: ferrule.Engine.load(path).context(),
            )
            return [seconds / count * 1e6 for seconds in medians(*steps, calls=1)]

        for count in (100, 300, 1000):
            build, save, load = per_layer(count)
            print(
                f"scaling: {count:4} layers, us a layer: build {build:.0f}, "
                f"save {save:.0f}, load {load:.0f}"
            )


def save_large_plan(path):
    engine = ferrule.build(chain_of(random_matmuls(64, 4096), "float32", 4096), time_tactics=False)
    engine.save(path)
    return engine.context().run({"x": np.ones((1, 4096), np.float32)})["y"]


def load_large_plan(path):
    start = time.perf_counter()
    context = ferrule.Engine.load(path, time_tactics=False).context()
    y = context.run({"x": np.ones((1, 4096), np.float32)})["y"]
    return y, time.perf_counter() - start, process_bytes("VmHWM")


def loading():
    """The peak memory of a new process that loads 1 GiB of weights and runs them."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        path = Path(folder, "large.plan")
        expected = pool.submit(save_large_plan, path).result()
        y, seconds, peak = pool.submit(load_large_plan, path).result()
        size = path.stat().st_size
    np.testing.assert_array_equal(y, expected)
    print(
        f"loading: {size / MIB:.0f} MiB in {seconds:.1f} s, "
        f"peak {peak / MIB:.0f} MiB, {peak / size:.2f}x"
    )


def digits_in_standard_operators():
    model = onnx.load(DIGITS / "digits.onnx")
    graph, node = model.graph, helper.make_node
    for layer in graph.node:
        if layer.op_type == "QuantizedMatmulPlugin":
            fields = {each.name: each.t for each in layer.attribute}
            scales = numpy_helper.to_array(fields["scales"])[:, None]
            weight = numpy_helper.to_array(fields["weight"]).reshape(len(scales), -1) * scales
            graph.initializer.append(numpy_helper.from_array(weight, f"{layer.name}.weight"))
    del graph.node[:], graph.output[:], model.opset_import[1:]
    graph.node.extend(
        [
            node("NonZero", ["image"], ["indices"]),
            node("Shape", ["indices"], ["count"], start=1),
            node("Gemm", ["image", "dense1.weight", "dense1.bias"], ["hidden"], transB=1),
            node("Sigmoid", ["hidden"], ["gate"]),
            node("Mul", ["hidden", "gate"], ["activated"]),
            node("Gemm", ["activated", "dense2.weight", "dense2.bias"], ["scores"], transB=1),
            node("ArgMax", ["scores"], ["digit"], axis=1, keepdims=0),
        ]
    )
    graph.output.extend(
        map(helper.make_empty_tensor_value_info, ["indices", "count", "scores", "digit"])
    )
    return model.SerializeToString()


def digits():
    """A whole run from Python on the CPU, against ONNX Runtime with as many threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = devices.describe(devices.CPU).multiprocessors
    session = onnxruntime.InferenceSession(
        digits_in_standard_operators(), options, ["CPUExecutionProvider"]
    )
    context, inputs = digits_context("cpu", 1), {"image": digit_images()[7:8]}
    found, (indices, _, scores, digit) = context.run(inputs), session.run(None, inputs)
    np.testing.assert_array_equal(found["indices"], indices.T)
    np.testing.assert_allclose(found["scores"], scores, atol=1e-4)
    assert found["digit"] == digit
    ours, theirs = medians(
        lambda: context.run(inputs), lambda: session.run(None, inputs), calls=5000
    )
    print(
        f"digits: {ours * 1e6:.1f} us a run; ONNX Runtime {onnxruntime.__version__} takes "
        f"{theirs * 1e6:.1f} us, {theirs / ours:.2f}x as long"
    )


def cache():
    """One row goes into caches of three sizes, by each way of running the example."""
    import torch

    (creator,) = ferrule.load(DIGITS.parent / "cache_append.py")
    append, device, network = creator(), devices.resolve(), ferrule.Network()
    kinds = {"cache": ("float32", ("length", 1024)), "rows": ("float32", (1, 1024))}
    kinds["position"] = "int32", (1,)
    values = [network.add_input(name, *kind) for name, kind in kinds.items()]
    network.add_output("new", network.add_plugin(append, *values))
    engine = ferrule.build(network, {"length": (16, 1024, 65536)})
    waiting, queueing = engine.context(), engine.context(wait_for_faults=False)
    wait = torch.cuda.synchronize if device.kind == "cuda" else lambda: None
    for length in (16, 1024, 65536):
        with torch.device(str(device)):
            state, row, index = torch.zeros(length, 1024), torch.ones(1, 1024), torch.tensor([9])
        inputs = {"cache": state, "rows": row, "position": index.int()}
        ways = {
            "a direct call": partial(append, *inputs.values()),
            "the engine": partial(waiting.run, inputs, outputs={"new": state}),
            "not waiting for faults": partial(queueing.run, inputs, outputs={"new": state}),
            "index_copy_": partial(state.index_copy_, 0, index, row),
        }
        for way in ways.values():
            state.zero_()
            way()
            assert state.sum() == state[9].sum() == 1024
        times = medians(*ways.values(), calls=1000, wait=wait)
        copying = partial(waiting.run, inputs, outputs={"new": torch.empty_like(state)})
        times += medians(copying, calls=10, wait=wait)
        shown = zip([*ways, "the engine, into another buffer"], times, strict=True)
        print(
            f"cache: us with {state.nbytes / MIB:g} MiB:",
            "; ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in shown),
        )


def chain():
    """32 layers of 4096 x 4096 at M=1, against their kernels in one CUDA graph."""
    import torch

    plugins = random_matmuls(32, 4096)
    engine = ferrule.build(chain_of(plugins, "bfloat16", 4096), device="cuda")
    context, tactics = engine.context(), [layer["tactic"] for layer in engine.describe()["layers"]]

    def kernels(value):
        for plugin, tactic in zip(plugins, tactics, strict=True):
            value = plugin(value, tactic=tactic)
        return value

    fresh = list(torch.randn(5000, 1, 4096, dtype=torch.bfloat16, device="cuda"))
    assert torch.equal(context.run({"x": fresh[0]})["y"], kernels(fresh[0]))
    graph, inputs, results = torch.cuda.CUDAGraph(), iter(fresh), []
    with torch.cuda.graph(graph):
        kernels(fresh[0])

    def run():
        results.append(context.run({"x": next(inputs)}))  # Kept, so that no address is reused.

    wait = torch.cuda.synchronize
    ours, floor = medians(run, graph.replay, calls=200, wait=wait)
    print(
        f"chain: {ours * 1e6:.1f} us a run, its kernels {floor * 1e6:.1f} us, {ours / floor:.3f}x"
    )
    ours, floor = medians(lambda: (run(), wait()), lambda: (graph.replay(), wait()), calls=200)
    print(
        f"chain: waiting for each, {ours * 1e6:.1f} us against {floor * 1e6:.1f} us, "
        f"{ours / floor:.3f}x"
    )
    print(f"chain: {context.synchronize()}")


def main():
    known = {each.__name__: each for each in (memory, scaling, loading, digits, cache, chain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(known))
    device = devices.resolve()
    names = parser.parse_args().names or [n for n in known if n != "chain" or device.kind == "cuda"]
    if unknown := set(names) - known.keys():
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    threads = devices.describe(devices.CPU).multiprocessors
    print(f"{devices.describe(device).name}; {threads} CPU threads")
    for name in names:
        known[name]()


if __name__ == "__main__":
    main()
