"""The quantized matmul with 8-bit activations, against Humming, PyTorch and unquantized cuBLAS.

Every time includes quantizing x, which PyTorch does in a compiled kernel.
"""

import argparse
import copy
import json
import statistics
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from timing import copies_to_overflow_l2, describe_machine, graph_times, print_table, relative_error

import ferrule
from ferrule.plugins.exporting.export import Use

FP8, BLOCK, DTYPE = torch.float8_e4m3fn, 128, torch.bfloat16
FORMATS = ("fp8", "fp8-blocks", "int8")
RIVALS = ("PyTorch", "Humming")
# With fast accumulation PyTorch leaves its sums in the tensor cores, which keep about 13 bits.
PEERS = ("Ferrule", *RIVALS, "fast accumulation", "cuBLAS")
compiled = partial(torch.compile, dynamic=False, fullgraph=True)
torch._dynamo.config.recompile_limit = 64


def rounded(x, axes, dtype):
    scales = x.abs().amax(axes, keepdim=True).float() / (448 if dtype == FP8 else 127)
    codes = x.float() / scales
    return (codes.clamp(-448, 448) if dtype == FP8 else codes.round()).to(dtype), scales


@compiled
def by_token(x, dtype):
    return rounded(x, 1, dtype)


@compiled
def by_group(x):
    codes, scales = rounded(x.view(len(x), -1, BLOCK), 2, FP8)
    return codes.view(x.shape), scales[..., 0].T.contiguous().T


@compiled
def rescaled(sums, rows, columns):
    return (sums * rows * columns).to(DTYPE)


@cache
def exported(arch, format):
    """The plugin of a library for this architecture alone. Any later GPU runs one of PTX."""
    fields = ferrule.quantize(torch.ones(1, 1), format=format).plugin_for(format)[1]
    use = Use(ferrule.ops.W8A8MatmulPlugin(**fields), ("bfloat16", "absent"))
    with tempfile.TemporaryDirectory() as folder:
        library = ferrule.hosts.tensorrt.export([use], Path(folder, "lib.so"), archs=[arch])
        (creator,) = ferrule.load(library.path)
    return creator


class Case:
    """One random matrix, in as many copies as overflow L2, in each library's own form."""

    def __init__(self, n, k, format):
        self.n, self.k, self.format, self.in_blocks = n, k, format, format == "fp8-blocks"
        self.dtype = torch.int8 if format == "int8" else FP8
        matrix = torch.randn(n, k, device="cuda") / k**0.5
        if self.in_blocks:
            codes, scales = rounded(matrix.view(-1, BLOCK, k // BLOCK, BLOCK), (1, 3), FP8)
        else:
            codes, scales = rounded(matrix, 1, self.dtype)
        self.codes, self.scales = codes.view(n, k), scales.view(len(scales), -1)
        self.dense = (codes.float() * scales).view(n, k)
        self.copies = copies_to_overflow_l2(n * k)

    def ferrule(self, arch):
        codes, scales = self.codes.view(torch.int8).cpu().numpy(), self.scales.cpu().numpy()
        fields = {
            "weight": codes.reshape(-1),
            "scales": scales.reshape(-1),
            "out_features": self.n,
            "in_features": self.k,
            "format": self.format.removesuffix("-blocks"),
        }
        if self.in_blocks:
            fields |= {"group_size": BLOCK, "group_rows": BLOCK, "activation_group_size": BLOCK}
        creator = exported(arch, fields["format"]) if arch else ferrule.ops.W8A8MatmulPlugin
        return [creator.create(fields, borrow=True) for _ in range(self.copies)]

    def cublas(self):
        weights = [self.dense.to(DTYPE) for _ in range(copies_to_overflow_l2(2 * self.n * self.k))]
        return [partial(torch.nn.functional.linear, weight=w) for w in weights]

    def pytorch(self, *, is_fast=False):
        def call(w, x):
            codes, scales = by_group(x) if self.in_blocks else by_token(x, self.dtype)
            if self.dtype == torch.int8:
                return rescaled(torch._int_mm(codes, w.T), scales, self.scales.T)
            return torch._scaled_mm(
                codes, w.T, scales, self.scales.T, out_dtype=DTYPE, use_fast_accum=is_fast
            )

        return [partial(call, self.codes.clone()) for _ in range(self.copies)]

    def humming(self):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        inputs = {"dtype": "int8" if self.dtype == torch.int8 else "float8e4m3"}
        inputs |= {"group_size": BLOCK} if self.in_blocks else {}
        blocks = {"group_size_n": BLOCK, "scale_dtype": "float32"} if self.in_blocks else {}
        layer = HummingLayer(self.n, self.k, inputs | blocks, inputs, torch_dtype=DTYPE).cuda()
        layer.load_from_unquantized(self.dense.to(DTYPE))
        layer.transform()
        layers = [layer, *(copy.deepcopy(layer) for _ in range(self.copies - 1))]
        # Left alone it compiles its choice for every M, for a minute. This is that same choice.
        choices = [(m, json.dumps(c)) for _, m, c in get_heuristics_config(layer.humming_config)]

        def call(layer, x):
            return layer(x, tuning_config=next(c for most, c in choices if len(x) <= most))

        return [partial(call, layer) for layer in layers]

    def peers(self, names, arch):
        makers = {
            "Ferrule": partial(self.ferrule, arch),
            "PyTorch": self.pytorch,
            "Humming": self.humming,
            "cuBLAS": self.cublas,
        }
        if self.format == "fp8":
            makers["fast accumulation"] = partial(self.pytorch, is_fast=True)
        return {name: make() for name, make in makers.items() if name in names}


def measure(case, token_counts, names, arch):
    """For each M, the microseconds of each peer."""
    peers = case.peers(names, arch)
    for m in token_counts:
        x = torch.randn(m, case.k, dtype=DTYPE, device="cuda")
        expected = x[:64].double() @ case.dense.double().T
        for name, layers in peers.items():
            # Each has the format's error in x, and Humming quantizes the weights again.
            error = relative_error(layers[0](x)[:64], expected)
            assert error <= (0.02 if case.dtype == torch.int8 else 0.045), f"{name} errs by {error}"
        calls = {name: [partial(layer, x) for layer in layers] for name, layers in peers.items()}
        times = graph_times(calls, least_calls=4, settle_seconds=0.05 if m > 1024 else 0)
        shown = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        print(f"{case.n} x {case.k}, {case.format}, M = {m}: {shown}", file=sys.stderr)
        yield m, times


def speedups(times):
    """Over the faster of the rivals, and over unquantized cuBLAS."""
    rival = min(times[name] for name in RIVALS if name in times)
    return rival / times["Ferrule"], times["cuBLAS"] / times["Ferrule"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "14336x4096", "4096x14336"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[256, 4096])
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument(
        "--arch", help="time an export: compute_89 is for Ada, compute_80 for Ampere"
    )
    options = parser.parse_args()
    print(describe_machine("cuda"))
    names, rows, groups = {*PEERS} - {*RIVALS} | {*options.rivals}, [], {}
    for format in options.formats:
        for shape in options.shapes:
            case = Case(*map(int, shape.split("x")), format)
            for m, times in measure(case, options.tokens, names, options.arch):
                rows.append((shape, format, m, *map(times.get, PEERS), *speedups(times)))
                groups.setdefault((format, m), []).append(speedups(times))
    header = ("N x K", "Format", "M", *(f"{name}, µs" for name in PEERS))
    print_table((*header, "Over the best rival", "Over cuBLAS"), rows)
    summaries = (statistics.geometric_mean, min)
    print_table(
        ("Format", "M", "Over the best rival, mean", "Lowest", "Over cuBLAS, mean", "Lowest"),
        [
            (*key, *(summary(x) for x in zip(*cells, strict=True) for summary in summaries))
            for key, cells in groups.items()
        ],
    )


if __name__ == "__main__":
    main()
