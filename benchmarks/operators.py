"""The operators against their usual implementations, as whole calls from Python.

On a GPU, calls that never wait are also timed in a CUDA graph, which leaves only the kernels.
So is each tactic of an operator that has several.
Every peer rotates over the same copies of the inputs. A wrong result is reported, and not timed.
"""

import argparse
import itertools
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import (
    CPU_THREADS,
    describe_machine,
    graph_time,
    print_table,
    relative_error,
    rotation,
    wall_times,
)

from ferrule import ops

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracles

DTYPES = {"float32": torch.float32, "float16": torch.float16}


class Case(NamedTuple):
    """Each function takes the `inputs`."""

    name: str
    inputs: tuple
    ours: Any
    peers: dict
    expected: Any
    tolerance: float = 0.0
    padded: Any = None  # For an operator that waits: its form that a graph can capture.
    fill: int = 0  # What that form pads with.
    plugin: Any = None  # For an operator with tactics. It takes the `inputs` too.
    # A peer that waits, or launches on the default stream, is timed as the sum of its kernels.
    peer_fits_graph: bool = True
    # PyTorch rounds each step to float16, and so can be this far from the true result.
    float16_peer_tolerance: float = 0.1


def in_float32(function):
    return lambda *inputs: function(*(x.float() if x.is_floating_point() else x for x in inputs))


def float_types(device):
    return DTYPES.items() if device == "cuda" else [("float32", torch.float32)]


def nms_with_torchvision(boxes, scores, *, iou_threshold, score_threshold, max_per_class):
    """`batched_nms` has no score threshold and no cap, so PyTorch applies them around it."""
    import torchvision

    label, box = torch.nonzero(scores[0] > score_threshold, as_tuple=True)
    kept = torchvision.ops.batched_nms(boxes[0, box], scores[0, label, box], label, iou_threshold)
    label, order = label[kept].sort(stable=True)
    rank = torch.arange(len(label), device=label.device) - torch.searchsorted(label, label)
    return torch.stack([torch.zeros_like(label), label, box[kept[order]]], 1)[rank < max_per_class]


def nms(device):
    on_cpu = oracles.onnx_nms(threads=CPU_THREADS) if device == "cpu" else None
    for size in (1000, 5000, 20000):
        arrays = oracles.detections(1, 1, size)
        arrays[1][...] = np.random.default_rng(0).permutation(size) / size
        if on_cpu:

            def theirs(boxes, scores):
                given = boxes.numpy()[None], scores.numpy()[None, None]
                return on_cpu(*given, len(scores), 0.5, -1)[:, 2]

        else:
            import torchvision

            theirs = partial(torchvision.ops.nms, iou_threshold=0.5)
        yield Case(
            f"{size} boxes",
            tuple(torch.from_numpy(array).to(device).squeeze() for array in arrays),
            partial(ops.nms, iou_threshold=0.5),
            {"ONNX Runtime" if on_cpu else "torchvision": theirs},
            expected=theirs,
            padded=partial(ops.nms_padded, iou_threshold=0.5, capacity=size),
            fill=-1,
        )

    arrays = oracles.detections(1, 80, 8400)
    arrays[1][...] **= 200  # As from a detector, under 1% of the scores pass: about 58 in a class.
    for cap in (100, 20):
        options = {"iou_threshold": 0.5, "score_threshold": 0.25, "max_per_class": cap}
        peers = {"torchvision, then the cap": partial(nms_with_torchvision, **options)}
        if on_cpu:
            peers = {"ONNX Runtime": lambda b, s, n=cap: on_cpu(b.numpy(), s.numpy(), n, 0.5, 0.25)}
        yield Case(
            f"8400 boxes, 80 classes, at most {cap} in each",
            tuple(torch.from_numpy(array).to(device) for array in arrays),
            partial(ops.nms, **options),
            peers,
            expected=lambda *_, options=options: ops.NmsPlugin(**options).reference(*arrays)[0],
            padded=partial(ops.nms_padded, capacity=80 * cap, **options),
            fill=-1,
        )


def grid_sample(device):
    for shape, mode, padding_mode, align_corners in (
        ((1, 3, 1080, 1920), "bilinear", "border", True),
        ((4, 64, 128, 128), "bilinear", "zeros", False),
        ((4, 64, 128, 128), "bilinear", "zeros", True),
        ((4, 64, 128, 128), "nearest", "reflection", False),
        ((4, 64, 128, 128), "bicubic", "zeros", False),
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
                (x, grid),
                partial(ops.grid_sample, **options),
                {"PyTorch": theirs},
                in_float32(theirs),
                0.02 if mode == "nearest" else 1e-3,  # A tie may round the other way.
            )


def deformable_attention(device):
    """Deformable DETR's own fused kernel is in no package, so `torch.compile` does the fusing."""
    for model, levels, queries in (
        ("Deformable DETR's encoder", [(100, 134), (50, 67), (25, 34), (13, 17)], 17821),
        ("RT-DETR's decoder", [(80, 80), (40, 40), (20, 20)], 300),
    ):

        def formula(value, shapes, starts, locations, weights, levels=levels):
            return oracles.deformable_attention(value, levels, locations, weights)

        shapes = torch.tensor(levels, device=device)
        sizes, taps = shapes.prod(1), (1, queries, 8, len(levels), 4)
        near = torch.rand(1, queries, 1, 1, 1, 2) + 0.03 * torch.randn(*taps, 2)
        given = torch.randn(1, int(sizes.sum()), 8, 32), near, torch.rand(taps)
        for name, dtype in float_types(device):
            value, locations, weights = (tensor.to(device, dtype) for tensor in given)
            compiled = torch.compile(formula, fullgraph=True, dynamic=False)
            yield Case(
                f"{model}, {queries} queries, {name}",
                (value, shapes, sizes.cumsum(0) - sizes, locations, weights),
                ops.deformable_attention,
                {"The formula, unfused": formula, "The formula under `torch.compile`": compiled},
                in_float32(formula),
                1e-3,
            )


def deform_conv2d(device):
    """The 3 x 3 layers of ResNet-50, modulated, with offsets of about a pixel."""
    import torchvision

    def with_function(function, x, weight, offset, bias, mask, *, stride):
        return function(x, offset, weight, bias, stride, 1, 1, mask)

    layers = [(64 << i, 56 >> i, 1) for i in range(4)] + [(64 << i, 56 >> i, 2) for i in (1, 2, 3)]
    pads = {f"pad_{side}": 1 for side in ("top", "left", "bottom", "right")}
    for (channels, size, stride), batch in itertools.product(layers, (1, 8)):
        given = (
            torch.randn(batch, channels, size * stride, size * stride),
            torch.randn(channels, channels, 3, 3) / (3 * channels**0.5),
            torch.randn(batch, 18, size, size),
            torch.randn(channels),
            torch.rand(batch, 9, size, size),
        )
        theirs = partial(with_function, torchvision.ops.deform_conv2d, stride=stride)
        for name, dtype in float_types(device):
            yield Case(
                f"{described(given[0].shape)}, stride {stride}, {name}",
                tuple(tensor.to(device, dtype) for tensor in given),
                partial(with_function, ops.deform_conv2d, stride=stride),
                {"torchvision": theirs},
                in_float32(theirs),
                1e-4 if name == "float32" else 1e-3,
                plugin=ops.DeformConv2dPlugin(stride_h=stride, stride_w=stride, **pads),
                peer_fits_graph=False,
            )


def roi_align(device):
    """Mask R-CNN's box head and mask head on its pyramid, and the box head of its C4 form."""
    import torchvision

    image = 800, 1216

    def ours(*inputs, scales, options):
        levels, boxes = inputs[: len(scales)], inputs[len(scales) :]
        return ops.roi_align(
            levels, boxes if scales[1:] else boxes[0], spatial_scale=scales, **options
        )

    def on_pyramid(*inputs, pooler):
        levels, boxes = dict(zip("0123", inputs[:4], strict=True)), list(inputs[4:])
        return pooler(levels, boxes, [image] * len(boxes))

    for strides, batch, channels, count, size, ratio in (
        ((4, 8, 16, 32), 1, 256, 1000, 7, 2),
        ((4, 8, 16, 32), 1, 256, 100, 14, 2),
        ((4, 8, 16, 32), 2, 256, 512, 7, 2),
        ((8,), 1, 256, 1000, 7, 2),
        ((8,), 1, 256, 100, 14, 2),
        ((8,), 1, 256, 1000, 7, 0),
        ((16,), 1, 1024, 300, 14, 0),
    ):
        levels = [torch.randn(batch, channels, *(n // each for n in image)) for each in strides]
        boxes = [torch.from_numpy(oracles.proposals(count, *image, seed)) for seed in range(batch)]
        scales = [1 / each for each in strides]
        options = {"output_size": size, "sampling_ratio": ratio}
        what = f"{batch} x " * (batch > 1) + f"{count} boxes to {size} x {size}"
        if len(strides) > 1:
            pooler = torchvision.ops.MultiScaleRoIAlign(list("0123"), size, ratio)
            theirs, where = partial(on_pyramid, pooler=pooler), "4 levels"
        else:
            boxes, where = [torch.nn.functional.pad(boxes[0], (1, 0))], described(levels[0].shape)
            theirs = partial(torchvision.ops.roi_align, spatial_scale=scales[0], **options)
        for name, dtype in float_types(device):
            yield Case(
                f"{where}, {what}{', adaptive' * (not ratio)}, {name}",
                tuple(tensor.to(device, dtype) for tensor in (*levels, *boxes)),
                partial(ours, scales=scales, options=options),
                {"torchvision": theirs},
                in_float32(theirs),
                1e-4 if name == "float32" else 1e-3,
                peer_fits_graph=len(strides) == 1,
                float16_peer_tolerance=0.8,  # Its positions are float16, and its areas overflow.
            )


def scatter_with(function, x, index, src, *, reduce):
    return function(x, 0, index.expand_as(src), src, reduce)


def scatter_reduce(device):
    for rows, targets, width, reductions in (
        (200_000, 20_000, 64, ("sum", "mean", "amax", "prod")),  # Messages in a graph network.
        (1_000_000, 100_000, 1, ("sum", "amax")),  # Points in voxels.
    ):
        column = torch.randint(targets, (rows, 1), device=device)
        indices = {"": column.squeeze()}
        if width > 1:
            indices = {", expanded index": column, ", dense index": column.repeat(1, width)}
        for (form, index), (name, dtype) in itertools.product(indices.items(), float_types(device)):
            x = torch.randn(targets, width, device=device).to(dtype).squeeze()
            src = torch.randn(rows, width, device=device).to(dtype).squeeze()
            for reduce in reductions if name == "float32" else reductions[:1]:
                theirs = partial(scatter_with, torch.scatter_reduce, reduce=reduce)
                yield Case(
                    f"{described(src.shape)} into {targets}{form}, {reduce}, {name}",
                    (x, index, src),
                    partial(scatter_with, ops.scatter_reduce, reduce=reduce),
                    {"PyTorch": theirs},
                    in_float32(theirs),
                    1e-3,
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
        peers = {"PyTorch": partial(torch.unique, **options)}
        if device == "cpu":
            peers = {"NumPy": lambda x, options=options: np.unique(x.numpy(), **options)}
        yield Case(
            name + ", with inverse and counts" * bool(options),
            (x.to(device),),
            partial(ops.unique, **options),
            peers,
            expected=partial(torch.unique, **options),
            padded=partial(ops.unique_padded, capacity=len(x), **options),
        )


OPERATORS = {
    each.__name__: each
    for each in (
        nms,
        grid_sample,
        deformable_attention,
        deform_conv2d,
        roi_align,
        scatter_reduce,
        unique,
    )
}


def described(shape):
    return " x ".join(map(str, shape))


def tensors_of(results, device):
    results = results if isinstance(results, tuple) else (results,)
    return [torch.as_tensor(result, device=device) for result in results]


def agree(results, expected, tolerance):
    return all(
        found.shape == wanted.shape
        and (relative_error(found, wanted) < tolerance if tolerance else torch.equal(found, wanted))
        for found, wanted in zip(results, expected, strict=True)
    )


def wrong_results(case, device):
    """Who gives one: Ferrule, its padded form, or a peer."""
    expected = tensors_of(case.expected(*case.inputs), device)
    is_half = case.inputs[0].dtype == torch.float16
    for name, function in {"Ferrule": case.ours, **case.peers}.items():
        tolerance = (
            case.float16_peer_tolerance if is_half and name in case.peers else case.tolerance
        )
        if not agree(tensors_of(function(*case.inputs), device), expected, tolerance):
            yield name
    if case.padded:
        *results, count = case.padded(*case.inputs)
        pairs = list(zip(results, expected, strict=True))
        if not (
            count == len(expected[0])
            and agree([found[: len(wanted)] for found, wanted in pairs], expected, 0)
            and all((found[len(wanted) :] == case.fill).all() for found, wanted in pairs)
        ):
            yield "Ferrule's padded form"


def kernel_times(calls):
    """Each kernel's time on the GPU. That of a dependent launch includes its wait."""
    calls = calls * math.ceil(8 / len(calls))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
            torch.cuda.synchronize()
    kernels = (each for each in profile.key_averages() if each.device_time_total)
    return {each.key: each.device_time_total / len(calls) for each in kernels}


def peer_on_gpu(case, calls):
    """The time of a peer's kernels alone, where that can be had."""
    if not case.peer_fits_graph:
        return sum(kernel_times(calls).values())
    return None if case.padded else graph_time(calls, least_calls=8)


def measure(case, device, rotates, profiles):
    """A row for each peer."""
    copies = rotation(*case.inputs) if rotates else [case.inputs]

    def calls(function):
        return [partial(function, *inputs) for inputs in copies]

    peers = {name: calls(each) for name, each in {"Ferrule": case.ours, **case.peers}.items()}
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = wall_times(peers, synchronize=synchronize, batch_seconds=0.01)
    in_graph = device == "cuda" and graph_time(calls(case.padded or case.ours), least_calls=8)
    for name in case.peers:
        row = [case.name, times["Ferrule"], name, times[name], times[name] / times["Ferrule"]]
        if in_graph:
            row += [in_graph, peer_on_gpu(case, peers[name])]
        yield row
    if in_graph and profiles and case.plugin:
        for tactic in case.plugin.tactics(*case.inputs, device=device)[1:]:
            pinned = graph_time(calls(partial(case.plugin, tactic=tactic)), least_calls=8)
            yield [f"{case.name}, tactic {tactic}", *[None] * 4, pinned, None]
    for name in peers if profiles else ():
        times = ", ".join(f"{x[:40]} {time:.1f}" for x, time in kernel_times(peers[name]).items())
        yield [f"{case.name}, kernels of {name} (µs): {times}", *[None] * 6]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument(
        "--cases", nargs="+", default=[""], help="only those with one of these words"
    )
    parser.add_argument("--no-rotation", action="store_true", help="leave the inputs in the cache")
    parser.add_argument(
        "--kernels", action="store_true", help="time each tactic and kernel on a GPU"
    )
    arguments = parser.parse_args()
    device, failures = arguments.device, []
    torch.set_num_threads(CPU_THREADS)

    def rows():
        for operator in arguments.operators:
            torch.manual_seed(0)
            for case in OPERATORS[operator](device):
                if not any(words in case.name for words in arguments.cases):
                    continue
                if wrong := list(wrong_results(case, device)):
                    failures.append(f"{operator}, {case.name}: wrong result from {wrong}")
                    continue
                for row in measure(case, device, not arguments.no_rotation, arguments.kernels):
                    yield f"`{operator}`", *row

    print(describe_machine(device))
    header = ["Operator", "Case", "Ferrule (µs)", "Peer", "Peer (µs)", "Speed-up"]
    if device == "cuda":
        header += ["Ferrule in a graph (µs)", "Peer in a graph (µs)"]
    print_table(header, rows())
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
