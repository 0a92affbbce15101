"""The operators against their usual implementations, as whole calls from Python.

On a GPU, calls that never wait are also timed in a CUDA graph, which leaves only the kernels.
Inputs are not rotated: in a model, the layer before has just written them.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import describe_machine, graph_time, print_table, relative_error, wall_times

from ferrule import ops

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracles

DTYPES = {"float32": torch.float32, "float16": torch.float16}


class Case(NamedTuple):
    name: str
    ours: Any
    peer: str
    theirs: Any
    tolerance: float = 0.0
    padded: Any = None  # For an operator that waits: its form that a graph can capture.
    expected: Any = None  # Where the peer is not exact enough to judge.


def float_types(device):
    return DTYPES.items() if device == "cuda" else [("float32", torch.float32)]


def nms(device):
    on_cpu = oracles.onnx_nms(threads=torch.get_num_threads()) if device == "cpu" else None
    for size in (1000, 5000, 20000):
        arrays = oracles.detections(1, 1, size)
        arrays[1][...] = np.random.default_rng(0).permutation(size) / size
        boxes, scores = (torch.from_numpy(array).to(device).squeeze() for array in arrays)
        if on_cpu:
            peer = "ONNX Runtime", lambda a=arrays, n=size: on_cpu(*a, n, 0.5, -1)[:, 2]
        else:
            import torchvision

            peer = "torchvision", partial(torchvision.ops.nms, boxes, scores, 0.5)
        ours = partial(ops.nms, boxes, scores, 0.5)
        yield Case(f"{size} boxes", ours, *peer, padded=partial(ops.nms_padded, *ours.args, size))

    arrays = oracles.detections(1, 80, 8400)
    arrays[1][...] **= 200  # As from a detector, under 1% of the scores pass.
    boxes, scores = (torch.from_numpy(array).to(device) for array in arrays)
    options = {"score_threshold": 0.25, "max_per_class": 100}

    def with_torchvision():
        label, box = torch.nonzero(scores[0] > 0.25, as_tuple=True)
        kept = torchvision.ops.batched_nms(boxes[0, box], scores[0, label, box], label, 0.5)
        return label[kept], box[kept]

    peer = "torchvision", with_torchvision
    if on_cpu:
        peer = "ONNX Runtime", partial(on_cpu, *arrays, 100, 0.5, 0.25)
    ours = partial(ops.nms, boxes, scores, 0.5, **options)
    expected = ops.NmsPlugin(**options).reference(*arrays)[0]
    padded = partial(ops.nms_padded, *ours.args, 8000, **options)
    yield Case("8400 boxes, 80 classes", ours, *peer, padded=padded, expected=expected)


def grid_sample(device):
    for shape, mode, padding_mode, align_corners in (
        ((1, 3, 1080, 1920), "bilinear", "border", True),
        ((4, 64, 128, 128), "bilinear", "zeros", False),
        ((4, 64, 128, 128), "bilinear", "zeros", True),
        ((4, 64, 128, 128), "nearest", "reflection", False),
        ((2, 256, 32, 32), "bilinear", "zeros", False),
        ((1, 32, 16, 64, 64), "bilinear", "zeros", False),
    ):
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        theirs = partial(torch.nn.functional.grid_sample, **options)
        axes = len(shape) - 2
        turn = torch.eye(axes, axes + 1) + 0.1 * torch.randn(shape[0], axes, axes + 1)
        warp = torch.nn.functional.affine_grid(turn.to(device), shape, align_corners)
        for name, dtype in float_types(device):
            x, grid = torch.randn(shape, device=device).to(dtype), warp.to(dtype)
            yield Case(
                f"{described(shape)}, {mode}, {padding_mode}{', aligned' * align_corners}, {name}",
                partial(ops.grid_sample, x, grid, **options),
                "PyTorch",
                partial(theirs, x, grid),
                0.02 if mode == "nearest" else 1e-3,  # A tie may round the other way.
                expected=theirs(x.float(), grid.float()),
            )


def deformable_attention(device):
    for model, levels, queries in (
        ("Deformable DETR's encoder", [(100, 134), (50, 67), (25, 34), (13, 17)], 17821),
        ("RT-DETR's decoder", [(80, 80), (40, 40), (20, 20)], 300),
    ):
        shapes = torch.tensor(levels, device=device)
        sizes, taps = shapes.prod(1), (1, queries, 8, len(levels), 4)
        near = torch.rand(1, queries, 1, 1, 1, 2) + 0.03 * torch.randn(*taps, 2)
        given = torch.randn(1, int(sizes.sum()), 8, 32), near, torch.rand(taps)
        for name, dtype in float_types(device):
            value, locations, weights = (tensor.to(device, dtype) for tensor in given)
            starts = sizes.cumsum(0) - sizes
            yield Case(
                f"{model}, {queries} queries, {name}",
                partial(ops.deformable_attention, value, shapes, starts, locations, weights),
                "PyTorch",
                partial(oracles.deformable_attention, value, levels, locations, weights),
                1e-3,
                expected=oracles.deformable_attention(
                    value.float(), levels, locations.float(), weights.float()
                ),
            )


def scatter_reduce(device):
    for rows, targets, width, reductions in (
        (200_000, 20_000, 64, ("sum", "mean", "amax", "prod")),  # Messages in a graph network.
        (1_000_000, 100_000, 1, ("sum", "amax")),  # Points in voxels.
    ):
        index = torch.randint(targets, (rows, 1), device=device).repeat(1, width).squeeze()
        for name, dtype in float_types(device):
            x = torch.randn(targets, width, device=device).to(dtype).squeeze()
            src = torch.randn(index.shape, device=device).to(dtype)
            for reduce in reductions if name == "float32" else reductions[:1]:
                yield Case(
                    f"{described(src.shape)} into {targets}, {reduce}, {name}",
                    partial(ops.scatter_reduce, x, 0, index, src, reduce),
                    "PyTorch",
                    partial(torch.scatter_reduce, x, 0, index, src, reduce),
                    1e-3,
                    expected=x.float().scatter_reduce(0, index, src.float(), reduce),
                )


def unique(device):
    both = {"return_inverse": True, "return_counts": True}
    for name, x, options in (
        ("4096 int64 below 50000", torch.randint(50_000, (4096,)), both),
        ("100000 int64 below 2^24", torch.randint(2**24, (100_000,)), both),
        ("1000000 int64 below 2^24", torch.randint(2**24, (1_000_000,)), both),
        ("1000000 int64 of all sizes", torch.randint(2**63 - 1, (1_000_000,)), both),
        ("1000000 float32", torch.randn(1_000_000), {}),
        *[("16000000 float32", torch.randn(16_000_000), {})] * (device == "cuda"),
    ):
        x = x.to(device)
        peer = "PyTorch", partial(torch.unique, x, **options)
        if device == "cpu":
            peer = "NumPy", partial(np.unique, x.numpy(), **options)
        yield Case(
            name + ", with inverse and counts" * bool(options),
            partial(ops.unique, x, **options),
            *peer,
            padded=partial(ops.unique_padded, x, len(x), **options),
        )


OPERATORS = {
    each.__name__: each for each in (nms, grid_sample, deformable_attention, scatter_reduce, unique)
}


def described(shape):
    return " x ".join(map(str, shape))


def check(case):
    results = case.ours(), case.theirs() if case.expected is None else case.expected
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in results), strict=True):
        theirs = torch.as_tensor(theirs, device=ours.device)
        is_close = case.tolerance and relative_error(ours, theirs) < case.tolerance
        assert is_close or torch.equal(ours, theirs), f"wrong result for {case.name}"


def measure(operator, device):
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    torch.manual_seed(0)
    for case in OPERATORS[operator](device):
        check(case)
        peers = {"ours": [case.ours], "theirs": [case.theirs]}
        ours, theirs = wall_times(peers, synchronize=synchronize, batch_seconds=0.01).values()
        row = [f"`{operator}`", case.name, ours, case.peer, theirs, theirs / ours]
        if device == "cuda":
            row.append(graph_time([case.padded or case.ours], least_calls=8))
            row.append(None if case.padded else graph_time([case.theirs], least_calls=8))
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    arguments = parser.parse_args()
    print(describe_machine(arguments.device))
    header = ["Operator", "Case", "Ferrule (µs)", "Peer", "Peer (µs)", "Speed-up"]
    if arguments.device == "cuda":
        header += ["Ferrule in a graph (µs)", "Peer in a graph (µs)"]
    print_table(header, (row for x in arguments.operators for row in measure(x, arguments.device)))


if __name__ == "__main__":
    main()
