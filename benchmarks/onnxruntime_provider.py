"""The operators against ONNX Runtime's own, as whole runs of a session whose tensors are bound.

Each model of standard nodes is converted and exported by the `ferrule` command. It is timed with
and without the wait for faults. A result on which the sessions disagree is reported, and not timed.
It needs `onnxruntime-gpu`, unless the device is the CPU.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from onnxruntime import OrtValue
from timing import CPU_THREADS, describe_machine, print_table, rotation_length, wall_times

import ferrule
from ferrule.hosts import onnxruntime as host
from ferrule.runtime import devices

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracles
from hosts.onnxruntime.support import bind, declare, model_of, open_session

RANDOM = np.random.default_rng(0)
NO_WAIT = {"ferrule.wait_for_faults": "0"}


class Model(NamedTuple):
    name: str
    nodes: list  # The last one writes `y`.
    cases: dict  # The inputs of each, which differ only in their extents and values.
    constants: dict | None = None
    tolerance: float = 0.0
    command: str = "rewrite"
    tunings: tuple = ({},)  # Settings of the provider's operator. The fastest counts.
    in_graph: tuple = (False,)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def non_zero():
    cases = {
        f"{rows} x {columns}, {share:.0%} set": {
            "x": np.float32(RANDOM.random((rows, columns)) < share)
        }
        for rows, columns, share in ((64, 64, 0.5), (1024, 1024, 0.1), (4096, 4096, 0.1))
    }
    yield Model("NonZero", [helper.make_node("NonZero", ["x"], ["y"])], cases)


def nms():
    def detections(classes, size, power):
        boxes, scores = oracles.detections(1, classes, size)
        scores[0] = [RANDOM.permutation(size) / size for _ in range(classes)]  # No ties.
        return {"boxes": boxes, "scores": scores**power}

    cases = {f"{size} boxes": detections(1, size, 1) for size in (1000, 20000)}
    cases["8400 boxes, 80 classes"] = detections(80, 8400, 200)
    limits = {"most": np.int64([20000]), "iou": np.float32([0.5]), "least": np.float32([0.25])}
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", *limits], ["y"])
    yield Model("NonMaxSuppression", [node], cases, limits)


def grid_sample():
    cases = {}
    for shape in ((1, 3, 1080, 1920), (4, 64, 128, 128), (2, 256, 32, 32)):
        turn = torch.eye(2, 3) + 0.1 * torch.from_numpy(normal(shape[0], 2, 3))
        grid = torch.nn.functional.affine_grid(turn, shape, False).contiguous().numpy()
        cases[" x ".join(map(str, shape))] = {"x": normal(*shape), "grid": grid}
    node = helper.make_node("GridSample", ["x", "grid"], ["y"])
    yield Model("GridSample", [node], cases, tolerance=1e-3)


def scatter_elements():
    def case(rows, targets, width):
        index = RANDOM.integers(targets, size=(rows, 1)).repeat(width, 1)
        inputs = {"x": normal(targets, width), "index": index, "src": normal(rows, width)}
        return {f"{rows} x {width} into {targets}": inputs}

    def chain(length):
        names = ["x", *(f"x{step}" for step in range(1, length)), "y"]
        return [
            helper.make_node("ScatterElements", [x, "index", "src"], [y], reduction="add")
            for x, y in pairwise(names)
        ]

    small = case(1000, 100, 64)
    yield Model("ScatterElements", chain(1), small | case(200_000, 20_000, 64), tolerance=1e-5)
    yield Model("ScatterElements, 16 in a row", chain(16), small, tolerance=1e-5)


def roi_align():
    def case(count):
        corners = RANDOM.uniform(0, 600, (count, 2))
        boxes = np.float32(np.hstack([corners, corners + RANDOM.uniform(16, 200, (count, 2))]))
        return {"x": normal(2, 256, 200, 200), "boxes": boxes, "images": np.arange(count) % 2}

    fields = {"output_height": 7, "output_width": 7, "sampling_ratio": 2, "spatial_scale": 0.25}
    node = helper.make_node("RoiAlign", ["x", "boxes", "images"], ["y"], **fields)
    cases = {f"{count} boxes in 2 x 256 x 200 x 200": case(count) for count in (100, 1000)}
    yield Model("RoiAlign", [node], cases, tolerance=1e-4)


def matmul_layers(group, widths=(4096, 14336), layers=6):
    """Llama 3 8B's widest layers, up and down in turn. Their weights overflow the cache."""
    nodes, constants = [], {}
    for layer in range(layers):
        k, n = widths[layer % 2], widths[1 - layer % 2]
        codes = RANDOM.integers(1, 16, (2, n, k // group, group // 2), np.uint8)
        constants[f"w{layer}"] = codes[0] | codes[1] << 4
        constants[f"s{layer}"] = np.float16(RANDOM.uniform(0.2, 0.26, (n, k // group)) / k**0.5)
        inputs = [f"x{layer}", f"w{layer}", f"s{layer}"]
        output = f"x{layer + 1}" if layer + 1 < layers else "y"
        fields = {"K": k, "N": n, "bits": 4, "block_size": group, "domain": "com.microsoft"}
        nodes.append(helper.make_node("MatMulNBits", inputs, [output], **fields))
    cases = {f"M = {m}": {"x0": normal(m, widths[0], dtype=np.float16)} for m in (1, 16, 256, 2048)}
    tunings = tuple({"ep.cuda.fpa_intb_gemm": value} for value in "01")
    name = f"MatMulNBits, {layers} layers in groups of {group}"
    return Model(name, nodes, cases, constants, 1e-2, "quantize", tunings, (False, True))


def matmul():
    """The provider's wheel has its fused CUTLASS kernel only for groups of 32."""
    yield from map(matmul_layers, (128, 32))


OPERATORS = {
    each.__name__: each
    for each in (non_zero, nms, grid_sample, scatter_elements, roi_align, matmul)
}


def convert(model, folder, device):
    """The standard model, the one with plugins, and their library."""
    standard, ours, library = (
        folder / f"{model.name}{ending}" for ending in (".onnx", " with plugins.onnx", ".so")
    )
    first, *_ = model.cases.values()
    inputs = [declare(name, x.dtype, [None] * x.ndim) for name, x in first.items()]
    onnx.save(model_of(model.nodes, inputs, ["y"], model.constants), standard)
    platform = "--device", device, "--arch", devices.target_of(devices.resolve(device)).arch
    for arguments in (
        (model.command, standard, "-o", ours),
        ("export", "--host", "onnxruntime", "--model", ours, "-o", library, *platform),
    ):
        command = [sys.executable, "-m", "ferrule", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return standard, ours, library


def copy_to(device, array):
    return OrtValue.ortvalue_from_numpy(array.copy() if device == "cpu" else array, device)


def bound_runs(session, copies, device, graph):
    """A call for each copy of the inputs, and the result of the first."""
    calls, options = [], onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    for tensors in copies:
        binding = session.io_binding()
        for name, x in tensors.items():
            binding.bind_ortvalue_input(name, x)
        binding.bind_output("y", device)
        calls.append(partial(session.run_with_iobinding, binding, options))
    calls[0]()
    return calls, calls[0].args[0].copy_outputs_to_cpu()[0].astype(np.float32)


def agree(a, b, tolerance):
    return a.shape == b.shape and np.square(a - b).sum() <= tolerance**2 * np.square(b).sum()


def measure(model, files, device):
    standard, ours, library = files
    for in_graph in model.in_graph if device == "cuda" else [False]:
        cuda = {"enable_cuda_graph": int(in_graph)} if device == "cuda" else None
        load = partial(open_session, threads=CPU_THREADS if device == "cpu" else 1, cuda=cuda)
        sessions = [load(ours, library), load(ours, library, **NO_WAIT)]
        sessions += [load(standard, **entries) for entries in model.tunings]
        for number, (case, inputs) in enumerate(model.cases.items(), 1):
            nbytes = sum(x.nbytes for x in inputs.values())
            # Where there are weights, it is they that overflow the cache.
            count = 1 if model.command == "quantize" else rotation_length(nbytes, device == "cuda")
            copies = [{key: copy_to(device, x) for key, x in inputs.items()} for _ in range(count)]
            calls, results = zip(
                *(bound_runs(each, copies, device, number) for each in sessions), strict=True
            )
            name = f"{model.name}, {case}{', in a CUDA graph' * in_graph}"
            if not all(agree(y, results[0], model.tolerance) for y in results[1:]):
                yield f"{name}: THE RESULTS DIFFER", *[None] * 5
                continue
            waiting, not_waiting, *theirs = wall_times(dict(enumerate(calls))).values()
            each_tuning = ", ".join(f"{time:.0f}" for time in theirs) if len(theirs) > 1 else None
            yield name, waiting, not_waiting, min(theirs), min(theirs) / waiting, each_tuning


def cache_append(device, folder):
    """One row of examples/cache_append.py, with one buffer for the cache and with two."""
    (creator,) = ferrule.load(Path(__file__).parents[1] / "examples" / "cache_append.py")
    arch = devices.target_of(devices.resolve(device)).arch
    library = host.export([creator], folder / "cache.so", devices=[device], archs=[arch]).path
    small = {"rows": normal(1, 1024, dtype=np.float16), "position": np.int32([7])}
    inputs = [declare("cache", "float16", [None, 1024])]
    inputs += [declare(name, x.dtype, x.shape) for name, x in small.items()]
    node = helper.make_node(creator.name, ["cache", *small], ["y"], domain=creator.namespace)
    load = partial(open_session, model_of([node], inputs, ["y"]), library)
    load = partial(load, cuda={} if device == "cuda" else None)
    waiting, not_waiting = load(), load(**NO_WAIT)
    for length in (256, 8192, 131072):
        cache, calls, buffers = np.ones((length, 1024), np.float16), [], []
        expected = np.concatenate([cache[:7], small["rows"], cache[8:]])
        for session, y in ((waiting, cache), (not_waiting, cache), (waiting, cache * 0)):
            binding, values = bind(session, device, cache=cache, y=y, **small)
            calls.append(partial(session.run_with_iobinding, binding))
            buffers.append(values)  # A binding does not keep them.
            calls[-1]()
            assert np.array_equal(values["y"].numpy(), expected)
        yield f"{length} x 1024", *wall_times({call: [call] for call in calls}).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    names = [*OPERATORS, "cache_append"]
    parser.add_argument("--operators", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    print(f"{describe_machine(options.device)}, ONNX Runtime {onnxruntime.__version__}")
    models = [model for name in options.operators for model in OPERATORS.get(name, list)()]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CPU_THREADS) as pool:
        files = list(pool.map(partial(convert, folder=Path(folder), device=options.device), models))
        if "cache_append" in options.operators:
            header = "Cache append, µs", "One buffer", "Without the wait", "Two buffers"
            print_table(header, cache_append(options.device, Path(folder)))
        if not models:
            return
        print_table(
            ("µs", "Ferrule", "Without the wait", "The provider's own", "Speed-up", "Each tuning"),
            (
                row
                for pair in zip(models, files, strict=True)
                for row in measure(*pair, options.device)
            ),
        )


if __name__ == "__main__":
    main()
