"""The quantized matmul on a GPU, against Humming, PyTorch's int4 kernel and unquantized cuBLAS."""

import argparse
import copy
import json
import statistics
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from reading import read_time
from timing import copies_to_overflow_l2, describe_machine, graph_time, print_table, relative_error

import ferrule
from ferrule.plugins.exporting.export import Use

GROUP_SIZES = {8: None, 4: 128}
QUANTIZED_PEERS = ("Humming", "tinygemm")


@cache
def exported(arch, bits, dtype):
    """The matmul of a library for this architecture alone. Any later GPU runs one of PTX."""
    weight = ferrule.quantize(np.ones((128, 128), np.float32), bits, GROUP_SIZES[bits])
    plugin = ferrule.ops.QuantizedMatmulPlugin.create(weight.fields())
    use = Use(plugin, (str(dtype).removeprefix("torch."), "absent"))
    with tempfile.TemporaryDirectory() as folder:
        library = ferrule.hosts.tensorrt.export([use], Path(folder, "lib.so"), archs=[arch])
        (creator,) = ferrule.load(library.path)
    return creator


class Case:
    """One random matrix, in as many copies as overflow L2, in each library's own form."""

    def __init__(self, n, k, bits, dtype):
        self.n, self.k, self.bits, self.dtype = n, k, bits, dtype
        rng, group_size, top = np.random.default_rng(0), GROUP_SIZES[bits], 2 ** (bits - 1) - 1
        codes = rng.integers(-top, top + 1, (n, k), np.int8)
        # Each group reaches the largest code, so that Humming quantizes to these same codes.
        codes[:, :: group_size or k] = top
        scales = rng.uniform(0.5, 1.5, (n, k // (group_size or k))) / top / k**0.5
        self.weight = ferrule.QuantizedWeight(codes, scales, bits=bits, group_size=group_size)
        self.codes, self.scales = torch.from_numpy(codes).cuda(), torch.from_numpy(scales).cuda()
        self.dense = (self.codes.view(n, scales.shape[1], -1) * self.scales[..., None]).view(n, k)
        self.nbytes = n * k * bits // 8
        self.copies = copies_to_overflow_l2(self.nbytes)

    def ferrule(self, arch):
        creator, fields = ferrule.ops.QuantizedMatmulPlugin, self.weight.fields()
        if arch:
            creator = exported(arch, self.bits, self.dtype)
        return [creator.create(fields, borrow=True) for _ in range(self.copies)]

    def cublas(self):
        count = copies_to_overflow_l2(self.n * self.k * self.dtype.itemsize)
        weights = [self.dense.to(self.dtype) for _ in range(count)]
        return [lambda x, w=w: torch.nn.functional.linear(x, w) for w in weights]

    def humming(self):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        config = {"dtype": f"int{self.bits}", "group_size": GROUP_SIZES[self.bits] or 0}
        layer = HummingLayer(
            shape_n=self.n, shape_k=self.k, weight_config=config, torch_dtype=self.dtype
        ).cuda()
        layer.load_from_unquantized(self.dense.to(self.dtype))
        layer.transform()
        layers = [layer, *(copy.deepcopy(layer) for _ in range(self.copies - 1))]
        # Left alone it compiles its choice for every M, for a minute. This is that same choice.
        choices = [
            (most, json.dumps(c)) for _, most, c in get_heuristics_config(layer.humming_config)
        ]

        def call(layer, x):
            return layer(
                x, tuning_config=next(config for most, config in choices if len(x) <= most)
            )

        return [partial(call, layer) for layer in layers]

    def tinygemm(self):
        unsigned = (self.codes + 8).to(torch.uint8)
        packed = torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], 8)
        factors = torch.stack([self.scales.T, 0 * self.scales.T], -1).to(self.dtype).contiguous()
        copies = [(packed.clone(), factors.clone()) for _ in range(self.copies)]
        return [lambda x, w=w, f=f: torch._weight_int4pack_mm(x, w, 128, f) for w, f in copies]


def measure(case, token_counts, arch, quantized_peers):
    """A record for each M, with the microseconds of each peer."""
    peers = {"Ferrule": case.ferrule(arch), "cuBLAS": case.cublas()}
    if "Humming" in quantized_peers and case.dtype != torch.float32:
        peers["Humming"] = case.humming()
    if "tinygemm" in quantized_peers and case.dtype == torch.bfloat16 and case.bits == 4:
        peers["tinygemm"] = case.tinygemm()
    for m in token_counts:
        x = torch.randn(m, case.k, dtype=case.dtype, device="cuda")
        expected = x[:64].double() @ case.dense.T
        times = {"read": read_time(case.nbytes)}
        for name, layers in peers.items():
            if name == "tinygemm" and m > 16:
                continue
            # Humming quantizes the matrix again by its own rule, so it has the format's error.
            allowed = (
                2.0 ** (2 - case.bits)
                if name == "Humming"
                else max(2 * torch.finfo(case.dtype).eps, 1e-5)
            )
            error = relative_error(layers[0](x)[:64], expected)
            assert error <= allowed, f"{name} is wrong at M = {m}: the error is {error}"
            calls = [lambda layer=layer, x=x: layer(x) for layer in layers]
            times[name] = graph_time(calls, least_calls=24 if m <= 256 else 4)
        print(f"{case.n} x {case.k}, int{case.bits}, M = {m}: {times}", file=sys.stderr)
        yield {"n": case.n, "k": case.k, "bits": case.bits, "m": m, "times": times}


def speedup(record):
    """Over the fastest quantized peer, or over cuBLAS where there is none."""
    times = record["times"]
    return (
        min([times[name] for name in QUANTIZED_PEERS if name in times] or [times["cuBLAS"]])
        / times["Ferrule"]
    )


def report(records):
    columns = ("Ferrule", *QUANTIZED_PEERS, "cuBLAS", "read")
    print_table(
        ("N x K", "Weights", "M", *(f"{name}, µs" for name in columns), "Speed-up"),
        [
            (
                f"{r['n']} x {r['k']}",
                f"int{r['bits']}",
                r["m"],
                *map(r["times"].get, columns),
                speedup(r),
            )
            for r in records
        ],
    )
    groups = {(r["bits"], r["m"]): [] for r in records}
    for record in records:
        groups[record["bits"], record["m"]].append(speedup(record))
    print_table(
        ("Weights", "M", "Geometric mean", "Lowest"),
        [
            (f"int{bits}", m, statistics.geometric_mean(s), min(s))
            for (bits, m), s in groups.items()
        ],
    )
    speedups = list(map(speedup, records))
    print(f"\nOver all {len(records)} rows: {min(speedups):.2f} to {max(speedups):.2f}")


def plot(records, path):
    import matplotlib.pyplot as plt

    shapes, formats = (
        list(dict.fromkeys(map(key, records)))
        for key in (lambda r: (r["n"], r["k"]), lambda r: r["bits"])
    )
    figure, axes = plt.subplots(
        len(formats),
        len(shapes),
        figsize=(4 * len(shapes), 3 * len(formats)),
        squeeze=False,
        sharey="row",
    )
    for row, bits in zip(axes, formats, strict=True):
        for axis, (n, k) in zip(row, shapes, strict=True):
            mine = [r for r in records if (r["n"], r["k"], r["bits"]) == (n, k, bits)]
            for name in ("Ferrule", "Humming", "cuBLAS", "read", "tinygemm"):
                points = [
                    (r["m"], r["times"]["cuBLAS"] / r["times"][name])
                    for r in mine
                    if name in r["times"] and (name != "read" or r["m"] <= 64)
                ]
                if points:
                    axis.plot(
                        *zip(*points, strict=True),
                        "k:" if name == "read" else "o-",
                        label=name.replace("read", "floor: a plain read"),
                    )
            axis.set(xscale="log", xlabel="M", title=f"{n} x {k}, int{bits}")
        row[0].set(ylabel="speed over unquantized cuBLAS", ylim=(0, None))
    axes[-1, -1].legend()
    figure.tight_layout()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "14336x4096", "4096x14336"])
    parser.add_argument("--bits", nargs="+", type=int, default=[8, 4])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument(
        "--arch", help="time an export: compute_80 has the kernels of all but Hopper"
    )
    parser.add_argument("--peers", nargs="*", choices=QUANTIZED_PEERS, default=QUANTIZED_PEERS)
    parser.add_argument("--save", type=Path, help="write the figures as JSON")
    parser.add_argument("--load", type=Path, help="report saved figures instead of measuring")
    parser.add_argument("--plot", type=Path, help="draw speed against M, as .svg or .png")
    options = parser.parse_args()
    if options.load:
        records = json.loads(options.load.read_text())
    else:
        print(describe_machine("cuda"))
        dtype = getattr(torch, options.dtype)
        cases = (
            Case(*map(int, shape.split("x")), bits, dtype)
            for bits in options.bits
            for shape in options.shapes
        )
        records = [
            record
            for case in cases
            for record in measure(case, options.tokens, options.arch, options.peers)
        ]
    report(records)
    if options.save:
        options.save.write_text(json.dumps(records))
    if options.plot:
        plot(records, options.plot)


if __name__ == "__main__":
    main()
