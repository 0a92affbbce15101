"""The Triton examples as plugins, against Triton's own launch of the same kernels, on a GPU."""

import argparse
import statistics
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
from onnx import helper
from timing import describe_machine, graph_time, print_table, rotation, wall_times

from ferrule import hosts
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from foreign.pairs import PAIRS

EXAMPLES = {pair.name: pair for pair in PAIRS if pair.large}


def new(shape, dtype):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")


def inputs_of(pair, shapes):
    return [new(shape, pair.dtype).normal_() for shape in shapes]


def own_launch(pair):
    return partial(pair.launch, new, torch.cuda.get_device_properties(0).multi_processor_count)


def kernel_times(pair, ours, theirs):
    """Microseconds for each. A direct call that reads a size cannot be captured in a graph."""
    copies = rotation(*inputs_of(pair, pair.large))
    calls = [[partial(launch, *inputs) for inputs in copies] for launch in (ours, theirs)]
    measure = profiled_time if len(pair.creator.outputs) > 1 else graph_time
    rounds = [[measure(each) for each in calls] for _ in range(3)]  # They take turns.
    return [min(times) for times in zip(*rounds, strict=True)]


def profiled_time(calls):
    """The sum of the kernels' durations in a call, as the profiler sees them."""
    calls[0]()
    # Reading this empties L2, or a call would pay to write back what the last one left there.
    other = new((torch.cuda.get_device_properties(0).L2_cache_size,), "float32").zero_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls * 4:
            other.sum().item()
            call()
            torch.cuda.synchronize()  # As ONNX Runtime does, so every host meets the same clock.
    kernels = [event for event in profile.key_averages() if event.key.endswith("_kernel")]
    return sum(event.device_time_total for event in kernels) / (4 * len(calls))


def measure(pair):
    """Both allocate their outputs, and compute their grids, in each call."""
    ours, theirs = pair.creator(), own_launch(pair)
    kernels, small = kernel_times(pair, ours, theirs), inputs_of(pair, pair.aligned)
    peers = {"ours": [partial(ours, *small)], "theirs": [partial(theirs, *small)]}
    calls = list(wall_times(peers, synchronize=torch.cuda.synchronize).values())
    return [cell for a, b in (kernels, calls) for cell in (a, b, f"{a / b:.3f}")]


def in_onnxruntime(pair, library):
    import onnxruntime

    creator, options = pair.creator, onnxruntime.SessionOptions()
    names, outputs = ([each.name for each in side] for side in (creator.inputs, creator.outputs))
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(pair.dtype))
    graph = helper.make_graph(
        [helper.make_node(creator.name, names, outputs, domain=creator.namespace)],
        pair.name,
        [
            helper.make_tensor_value_info(x, dtype, y)
            for x, y in zip(names, pair.large, strict=True)
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(creator.namespace, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(model, options, ["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"

    def run(*inputs):
        binding = session.io_binding()
        for name, x in zip(names, inputs, strict=True):
            binding.bind_input(name, "cuda", 0, np.dtype(pair.dtype).type, x.shape, x.data_ptr())
        for name in outputs:
            binding.bind_output(name, "cuda")
        session.run_with_iobinding(binding)

    return run


def measure_in_hosts(pair):
    """Triton's kernel time, and the ratio to it of each host's, from exported libraries."""
    uses = [Use(pair.creator(), (pair.dtype,) * len(pair.large))]
    options = {"devices": ["cuda"], "archs": [devices.target_of(devices.resolve("cuda")).arch]}
    with tempfile.TemporaryDirectory() as folder:
        for_tensorrt, for_onnxruntime = (
            host.export(uses, Path(folder, f"{host.__name__}.so"), **options).path
            for host in (hosts.tensorrt, hosts.onnxruntime)
        )
        (creator,) = hosts.tensorrt.open_library(for_tensorrt).creators
        launches = own_launch(pair), creator(), in_onnxruntime(pair, for_onnxruntime)
    copies = rotation(*inputs_of(pair, pair.large))
    torch.cuda.synchronize()
    calls = [[partial(launch, *inputs) for inputs in copies] for launch in launches]
    rounds = [[profiled_time(each) for each in calls] for _ in range(5)]
    theirs, *ours = map(statistics.median, zip(*rounds, strict=True))
    return [theirs, *(f"{time / theirs:.3f}" for time in ours)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", action="append", choices=EXAMPLES, help="by default, all")
    parser.add_argument(
        "--hosts", action="store_true", help="time exports instead, which needs onnxruntime-gpu"
    )
    arguments, failed = parser.parse_args(), []
    measured = measure_in_hosts if arguments.hosts else measure

    def rows(names):
        for name in names:
            try:
                yield [name, *measured(EXAMPLES[name])]
            except Exception:
                traceback.print_exc()
                failed.append(name)

    names = arguments.example or EXAMPLES
    print(f"{describe_machine('cuda')}, Triton {triton.__version__}")
    columns = ["Kernels, µs", "Triton's", "Ratio", "A small call, µs", "Triton's", "Ratio"]
    if arguments.hosts:
        columns = ["Triton's kernels, µs", "In the TensorRT harness", "In ONNX Runtime"]
    print_table(["Example", *columns], rows(names))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
