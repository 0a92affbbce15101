"""NonZero on a GPU: whole calls against PyTorch, and kernels against CUB and the memory's speed."""

import argparse
import ctypes
import subprocess
from functools import partial
from pathlib import Path

import torch
from reading import read_time
from timing import describe_machine, graph_time, print_table, rotation, wall_times

import ferrule
from ferrule.compiler import cache

SIDES, DENSITIES = (28, 1024, 8192), (0.01, 0.5)


def sparse(side, density):
    return torch.randn(side, side, device="cuda") * (
        torch.rand(side, side, device="cuda") < density
    )


def cub_select():
    source = Path(__file__).with_name("cub_select.cu")

    def build(path):
        subprocess.run(
            ["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", path],
            check=True,
        )

    select = ctypes.CDLL(
        str(cache.fetch(f"cub-{cache.digest([source.read_bytes()])}.so", build))
    ).select_nonzero
    select.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_size_t, ctypes.c_int]
    scratch = torch.empty(1 << 22, dtype=torch.uint8, device="cuda")

    def call(x, indices, count):
        pointers = (t.data_ptr() for t in (x, indices, count, scratch))
        assert not select(
            *pointers, torch.cuda.current_stream().cuda_stream, len(scratch), x.numel()
        )

    return call


def whole_calls():
    for side in SIDES:
        for density in DENSITIES:
            x = sparse(side, density)
            assert torch.equal(ferrule.ops.nonzero(x), torch.nonzero(x))
            copies = rotation(x)
            peers = {
                "Ferrule": [partial(ferrule.ops.nonzero, *copy) for copy in copies],
                "PyTorch": [partial(torch.nonzero, *copy) for copy in copies],
            }
            ours, theirs = wall_times(peers, synchronize=torch.cuda.synchronize).values()
            yield f"{side} x {side}", f"{density:.0%}", ours, theirs, theirs / ours


def flat_kernels():
    select = cub_select()
    for side in SIDES:
        for density in DENSITIES:
            x = sparse(side, density).view(-1)
            expected = torch.nonzero(x).int()
            indices, count = (
                torch.empty_like(expected),
                torch.empty((), dtype=torch.int32, device="cuda"),
            )
            ours = partial(ferrule.ops.nonzero_padded, capacity=len(expected), index_dtype="int32")
            select(x, indices, count)
            assert torch.equal(indices, expected)
            assert torch.equal(ours(x)[0], expected)
            copies = rotation(x)
            mine = graph_time([partial(ours, *copy) for copy in copies])
            theirs = graph_time([partial(select, *copy, indices, count) for copy in copies])
            yield x.numel(), f"{density:.0%}", mine, theirs, theirs / mine


def bandwidth():
    """Against the bytes per second of a kernel that copies, counting its reads and writes."""
    source = torch.randn(1 << 27, device="cuda")
    # In a graph `copy_` goes to the copy engine, which reaches two thirds of a kernel's speed.
    copy = partial(torch.neg, source, out=torch.empty_like(source))
    ceiling = 2 * source.nbytes / graph_time([copy], least_calls=4)
    print(
        f"\nA copy moves {ceiling / 1e3:.0f} GB/s; a plain read of the input takes "
        f"{read_time(4 * 8192**2):.1f} µs."
    )
    for density in DENSITIES:
        x = sparse(8192, density)
        expected = torch.nonzero(x)
        for row_order in (True, False):
            call = partial(ferrule.ops.nonzero_padded, x, len(expected), row_order=row_order)
            assert torch.equal(call()[0], expected if row_order else expected.T)
            time = graph_time([call], least_calls=4)
            share = (x.nbytes + expected.nbytes) / time / ceiling
            yield f"{density:.0%}", "K x 2" if row_order else "2 x K", time, f"{share:.0%}"


TABLES = {
    "calls": (("Whole call", "Set", "Ferrule, µs", "torch.nonzero, µs", "Speed-up"), whole_calls),
    "kernels": (("Flat int32", "Set", "Ferrule, µs", "CUB, µs", "Speed-up"), flat_kernels),
    "bandwidth": (
        ("8192 x 8192, int64", "Order", "Ferrule, µs", "Of a copy's bandwidth"),
        bandwidth,
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    chosen = parser.parse_args().tables
    print(describe_machine("cuda"))
    for header, rows in map(TABLES.get, chosen):
        print_table(header, list(rows()))
