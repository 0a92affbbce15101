"""How every benchmark measures, so that their figures can be compared."""

import math
import statistics
import time

import ferrule
from ferrule.runtime import devices

CPU_WORKING_SET = 200 << 20
CPU_THREADS = devices.describe(devices.CPU).multiprocessors
MOST_COPIES = 64


def copies_to_overflow_l2(nbytes):
    """How many copies of an input it takes to overflow the GPU's L2 cache four times."""
    import torch

    return max(math.ceil(4 * torch.cuda.get_device_properties(0).L2_cache_size / nbytes), 1)


def rotation_length(nbytes, on_gpu):
    """How many copies of a call's inputs it takes for each call to find its own outside the cache.

    Inputs too small for that with any practical number of copies stay cached, for every peer alike.
    """
    count = copies_to_overflow_l2(nbytes) if on_gpu else math.ceil(CPU_WORKING_SET / nbytes)
    return 1 if count > 4 * MOST_COPIES else min(count, MOST_COPIES)


def rotation(*tensors):
    """That many copies of PyTorch tensors."""
    count = rotation_length(sum(tensor.nbytes for tensor in tensors), tensors[0].is_cuda)
    return [tensors, *([tensor.clone() for tensor in tensors] for _ in range(count - 1))]


def graph_times(peers, *, least_calls=24, replays=15, settle_seconds=0.0):
    """Microseconds per call for each peer: the median replay of a CUDA graph of its list of calls.

    A GPU's clock follows the power that a kernel draws. So several peers take turns, in three
    rounds, and each first runs long enough to settle at its own clock.
    """
    import torch

    graphs, times = {}, {name: [] for name in peers}
    for name, calls in peers.items():
        for call in calls:
            call()
        torch.cuda.synchronize()
        sequence = list(calls) * math.ceil(least_calls / len(calls))
        graph = torch.cuda.CUDAGraph()
        # Unlike torch.cuda.graph, this does not collect garbage and empty the allocator's cache.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for call in sequence:
                call()
            graph.capture_end()
        graph.replay()
        graphs[name] = graph, len(sequence)
    rounds = 3 if len(peers) > 1 else 1
    for name, (graph, count) in [*graphs.items()] * rounds:
        settled = time.perf_counter() + settle_seconds
        while time.perf_counter() < settled:
            graph.replay()
            torch.cuda.synchronize()
        for _ in range(replays // rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / count)
    return {name: statistics.median(samples) for name, samples in times.items()}


def graph_time(calls, **options):
    return graph_times({"": calls}, **options)[""]


def wall_times(peers, *, synchronize=lambda: None, batch_seconds=0.03, batches=7):
    """Microseconds per call for each peer, given as a list of calls to rotate through.

    The peers take turns, batch by batch, so that a noisy machine is unfair to none of them.
    """

    def batch(calls, rounds):
        start = time.perf_counter()
        for _ in range(rounds):
            for call in calls:
                call()
        synchronize()
        return time.perf_counter() - start

    rounds = {}
    for name, calls in peers.items():
        batch(calls, 1)
        rounds[name] = max(math.ceil(batch_seconds / batch(calls, 1)), 1)
    times = {name: [] for name in peers}
    for _ in range(batches):
        for name, calls in peers.items():
            times[name].append(batch(calls, rounds[name]) * 1e6 / rounds[name] / len(calls))
            time.sleep(0.005)  # Lets this peer's worker threads stop spinning.
    return {name: statistics.median(samples) for name, samples in times.items()}


def relative_error(result, expected):
    """The RMS error over the RMS of what is expected, for PyTorch tensors."""
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()


def describe_machine(device):
    import torch

    facts = devices.describe(devices.resolve(device))
    threads = f", {facts.multiprocessors} threads" if device == "cpu" else ""
    return f"{facts.name}{threads}; Ferrule {ferrule.__version__}, PyTorch {torch.__version__}"


def print_table(header, rows):
    """As Markdown, with three significant digits."""

    def shown(cell):
        if isinstance(cell, float):
            return f"{cell:.0f}" if cell >= 100 else f"{cell:#.3g}"
        return "" if cell is None else str(cell)

    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(shown, row))} |", flush=True)
