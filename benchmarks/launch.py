"""What a small kernel costs from Python on a GPU: each launch, and a process's first result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch


def ferrule_scale():
    import ferrule
    from ferrule import lang as T

    @T.prim_func
    def scale(a: T.Buffer((256,)), b: T.Buffer((256,))):
        T.device_entry()
        i = T.thread_id([256])
        b[i] = a[i] * 2.0

    return ferrule.compile(scale)


def triton_scale():
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton looks names up in the module.

    @triton.jit
    def scale(a, b):
        i = tl.arange(0, 256)
        tl.store(b + i, tl.load(a + i) * 2.0)

    return scale[(1,)]


MAKERS = {"Ferrule": ferrule_scale, "Triton": triton_scale}


def first_result(name):
    """Seconds from importing the library to a checked result. PyTorch and CUDA are already up."""
    a = torch.randn(256, device="cuda")
    b, expected = torch.empty_like(a), (a * 2).cpu()
    start = time.perf_counter()
    MAKERS[name]()(a, b)
    assert torch.equal(b.cpu(), expected)
    return time.perf_counter() - start


def first_results(name):
    """In new processes: with an empty cache, and then with what that one left."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FERRULE_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, __file__, name]
        return [float(subprocess.check_output(command, env=environment)) * 1000 for _ in range(2)]


def main():
    from timing import describe_machine, print_table, wall_times

    print(describe_machine("cuda"))
    a = torch.randn(256, device="cuda")
    b = torch.empty_like(a)
    peers = {"torch.mul": [lambda: torch.mul(a, 2.0, out=b)]}
    for name, make in MAKERS.items():
        kernel = make()
        kernel(a, b.zero_())
        assert torch.equal(b, a * 2)
        peers[name] = [lambda kernel=kernel: kernel(a, b)]
    rounds = [wall_times(peers, synchronize=torch.cuda.synchronize) for _ in range(3)]
    times = {name: statistics.median(times[name] for times in rounds) for name in peers}
    print_table(
        ("Launch", "µs", "Against Ferrule"),
        [(name, t, t / times["Ferrule"]) for name, t in times.items()],
    )
    print_table(
        ("First result", "Empty cache, ms", "Warm cache, ms"),
        ((name, *first_results(name)) for name in MAKERS),
    )


if __name__ == "__main__":
    print(first_result(sys.argv[1])) if sys.argv[1:] else main()
