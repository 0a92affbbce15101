"""The Triton examples as plugins, against Triton's own launch of the same kernels, on a GPU."""

import argparse
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import triton
from timing import describe_machine, graph_time, print_table, rotation, wall_times

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from foreign.pairs import PAIRS

EXAMPLES = {pair.name: pair for pair in PAIRS if pair.large}


def new(shape, dtype):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")


def inputs_of(pair, shapes):
    return [new(shape, pair.dtype).normal_() for shape in shapes]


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
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls * 4:
            call()
        torch.cuda.synchronize()
    kernels = [event for event in profile.key_averages() if event.key.endswith("_kernel")]
    return sum(event.device_time_total for event in kernels) / (4 * len(calls))


def measure(pair):
    """Both allocate their outputs, and compute their grids, in each call."""
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    ours, theirs = pair.creator(), partial(pair.launch, new, multiprocessors)
    kernels, small = kernel_times(pair, ours, theirs), inputs_of(pair, pair.aligned)
    peers = {"ours": [partial(ours, *small)], "theirs": [partial(theirs, *small)]}
    calls = list(wall_times(peers, synchronize=torch.cuda.synchronize).values())
    return [cell for a, b in (kernels, calls) for cell in (a, b, f"{a / b:.3f}")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", action="append", choices=EXAMPLES, help="by default, all")
    failed = []

    def rows(names):
        for name in names:
            try:
                yield [name, *measure(EXAMPLES[name])]
            except Exception:
                traceback.print_exc()
                failed.append(name)

    names = parser.parse_args().example or EXAMPLES
    print(f"{describe_machine('cuda')}, Triton {triton.__version__}")
    columns = ["Kernels, µs", "Triton's", "Ratio", "A small call, µs", "Triton's", "Ratio"]
    print_table(["Example", *columns], rows(names))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
