"""The quantized matmul on a GPU, against Humming, PyTorch's kernels and unquantized cuBLAS."""

import argparse
import copy
import json
import statistics
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from reading import read_time
from timing import copies_to_overflow_l2, describe_machine, graph_times, print_table, relative_error

import ferrule
from ferrule.plugins.exporting.export import Use

# As Humming spells each.
FORMATS = {
    "int8": {"dtype": "int8"},
    "int4": {"dtype": "int4", "group_size": 128},
    "fp8": {"dtype": "float8e4m3"},
    "fp8-blocks": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}
QUANTIZED_PEERS = ("Humming", "tinygemm", "scaled_mm")
SHAPES = ("4096x4096", "14336x4096", "4096x14336")
# N x K of the fused q, k and v, the attention's output, the fused gate and up, and down.
MODELS = {
    "Llama-3.2-1B": ("3072x2048", "2048x2048", "16384x2048", "2048x8192"),
    "Phi-3-mini": ("9216x3072", "3072x3072", "16384x3072", "3072x8192"),
    "Qwen2.5-7B": ("4608x3584", "3584x3584", "37888x3584", "3584x18944"),
    "Llama-3-8B": ("6144x4096", "4096x4096", "28672x4096", "4096x14336"),
    "Qwen2.5-14B": ("7168x5120", "5120x5120", "27648x5120", "5120x13824"),
}
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def random_weight(n, k, format):
    """The weight, and on the GPU what it stands for. `ferrule.quantize` would take seconds."""
    rows, size = FORMATS[format].get("group_size_n", 1), FORMATS[format].get("group_size", k)
    torch.manual_seed(0)
    scales = (torch.rand(n // rows, k // size, device="cuda") + 0.5) / k**0.5
    if format.startswith("int"):
        bits = int(format[3:])
        top = 2 ** (bits - 1) - 1
        values = torch.randint(-top, top + 1, (n, k), dtype=torch.int8, device="cuda")
        values[:, ::size] = top  # So that Humming quantizes to these same codes.
        scales /= top
        weight = ferrule.QuantizedWeight(
            values.cpu(), scales.cpu(), bits=bits, group_size=FORMATS[format].get("group_size")
        )
    elif format.startswith("fp8"):
        values = (torch.randn(n, k, device="cuda") * 112).clamp(-448, 448)
        values[:, ::size] = 448
        values, scales = values.to(torch.float8_e4m3fn), scales / 112
        weight = ferrule.QuantizedWeight.from_packed(
            values.cpu(), scales.cpu(), "fp8", block=(rows, size) if rows > 1 else None
        )
    else:
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
        codes[:, ::size] = 7
        values = torch.tensor([*E2M1, *(-x for x in E2M1)], device="cuda")[codes.int()]
        if format == "mxfp4":
            exponents = (scales / 3).log2().round()
            stored, whole, scales = exponents + 127, None, exponents.exp2()
        else:
            stored, whole = (scales * 256 * k**0.5).to(torch.float8_e4m3fn), 2.0**-16
            stored, scales = stored.view(torch.uint8), stored.float() * whole
        packed = codes[:, ::2] | codes[:, 1::2] << 4
        weight = ferrule.QuantizedWeight.from_packed(
            packed.cpu(), stored.to(torch.uint8).cpu(), format, global_scale=whole
        )
    blocks = values.double().view(n // rows, rows, k // size, size)
    return weight, (blocks * scales[:, None, :, None]).view(n, k)


@cache
def exported(arch, format, dtype):
    """The matmul of a library for this architecture alone. Any later GPU runs one of PTX."""
    weight, _ = random_weight(128, 128, format)
    plugin = getattr(ferrule.ops, weight.plugin_name).create(weight.fields())
    use = Use(plugin, (str(dtype).removeprefix("torch."), "absent"))
    with tempfile.TemporaryDirectory() as folder:
        library = ferrule.hosts.tensorrt.export([use], Path(folder, "lib.so"), archs=[arch])
        (creator,) = ferrule.load(library.path)
    return creator


class Case:
    """One random matrix, in as many copies as overflow L2, in each library's own form."""

    def __init__(self, n, k, format, dtype):
        self.n, self.k, self.format, self.dtype = n, k, format, dtype
        self.weight, self.dense = random_weight(n, k, format)
        self.nbytes = n * k * self.weight.bits // 8
        self.copies = copies_to_overflow_l2(self.nbytes)

    def ferrule(self, arch):
        creator, fields = getattr(ferrule.ops, self.weight.plugin_name), self.weight.fields()
        if arch:
            creator = exported(arch, self.format, self.dtype)
        return [creator.create(fields, borrow=True) for _ in range(self.copies)]

    def cublas(self):
        count = copies_to_overflow_l2(self.n * self.k * self.dtype.itemsize)
        weights = [self.dense.to(self.dtype) for _ in range(count)]
        return [lambda x, w=w: torch.nn.functional.linear(x, w) for w in weights]

    def humming(self):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        config = dict(FORMATS[self.format])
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
        codes, scales = (torch.tensor(x).cuda() for x in (self.weight.codes, self.weight.scales))
        unsigned = (codes + 8).to(torch.uint8)
        packed = torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], 8)
        factors = torch.stack([scales.T, 0 * scales.T], -1).to(self.dtype).contiguous()
        copies = [(packed.clone(), factors.clone()) for _ in range(self.copies)]
        return [lambda x, w=w, f=f: torch._weight_int4pack_mm(x, w, 128, f) for w, f in copies]

    def scaled_mm(self):
        """PyTorch's FP8 product, behind Humming's kernel that quantizes x."""
        from humming.ops import process_input

        def call(codes, x):
            rounded, _, rows = process_input(
                x, quant_mode="dynamic_token", quant_dtype="float8e4m3", use_pdl=True
            )
            return torch._scaled_mm(
                rounded, codes.T, rows.view(-1, 1), scales, out_dtype=x.dtype, use_fast_accum=True
            )

        scales = torch.tensor(self.weight.scales).cuda().view(1, -1)
        codes = torch.tensor(self.weight.codes.view("uint8")).cuda().view(torch.float8_e4m3fn)
        return [partial(call, codes.clone()) for _ in range(self.copies)]


def measure(case, token_counts, arch, quantized_peers, tactic=0):
    """A record for each M, with the microseconds of each peer."""
    peers = {"Ferrule": case.ferrule(arch), "cuBLAS": case.cublas()}
    if tactic:
        peers["Ferrule"] = [partial(layer, tactic=tactic) for layer in peers["Ferrule"]]
    if "Humming" in quantized_peers and case.dtype != torch.float32:
        peers["Humming"] = case.humming()
    if "tinygemm" in quantized_peers and case.dtype == torch.bfloat16 and case.format == "int4":
        peers["tinygemm"] = case.tinygemm()
    if "scaled_mm" in quantized_peers and case.dtype == torch.bfloat16 and case.format == "fp8":
        peers["scaled_mm"] = case.scaled_mm()
    for m in token_counts:
        x = torch.randn(m, case.k, dtype=case.dtype, device="cuda")
        expected = x[:64].double() @ case.dense.T
        calls = {}
        for name, layers in peers.items():
            if name in ("tinygemm", "scaled_mm") and m > 16:  # One is slow, the other rounds x.
                continue
            # Humming quantizes the matrix again by its own rule, so it has the format's error.
            allowed = max(2 * torch.finfo(case.dtype).eps, 1e-5)
            if name in ("Humming", "scaled_mm"):
                allowed = 0.05 if case.weight.bits == 8 else 0.25
            error = relative_error(layers[0](x)[:64], expected)
            assert error <= allowed, f"{name} is wrong at M = {m}: the error is {error}"
            calls[name] = [partial(layer, x) for layer in layers]
        times = graph_times(calls, least_calls=24 if m <= 256 else 4)
        times["read"] = read_time(case.nbytes)
        print(f"{case.n} x {case.k}, {case.format}, M = {m}: {times}", file=sys.stderr)
        yield {"n": case.n, "k": case.k, "format": case.format, "m": m, "times": times}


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
                r["format"],
                r["m"],
                *map(r["times"].get, columns),
                speedup(r),
            )
            for r in records
        ],
    )
    groups = {(r["format"], r["m"]): [] for r in records}
    for record in records:
        groups[record["format"], record["m"]].append(speedup(record))
    print_table(
        ("Weights", "M", "Geometric mean", "Lowest"),
        [(format, m, statistics.geometric_mean(s), min(s)) for (format, m), s in groups.items()],
    )
    speedups = list(map(speedup, records))
    print(f"\nOver all {len(records)} rows: {min(speedups):.2f} to {max(speedups):.2f}")


def plot(records, path):
    import matplotlib.pyplot as plt

    shapes, formats = (
        list(dict.fromkeys(map(key, records)))
        for key in (lambda r: (r["n"], r["k"]), lambda r: r["format"])
    )
    figure, axes = plt.subplots(
        len(formats),
        len(shapes),
        figsize=(4 * len(shapes), 3 * len(formats)),
        squeeze=False,
        sharey="row",
    )
    for row, format in zip(axes, formats, strict=True):
        for axis, (n, k) in zip(row, shapes, strict=True):
            mine = [r for r in records if (r["n"], r["k"], r["format"]) == (n, k, format)]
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
            axis.set(xscale="log", xlabel="M", title=f"{n} x {k}, {format}")
        row[0].set(ylabel="speed over unquantized cuBLAS", ylim=(0, None))
    max(axes[:, -1], key=lambda axis: len(axis.lines)).legend()
    figure.tight_layout()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="each is NxK, or `models`")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument(
        "--arch", help="time an export: compute_80 has the kernels of all but Hopper"
    )
    parser.add_argument("--tactic", type=int, default=0, help="103 is what other GPUs run")
    parser.add_argument("--peers", nargs="*", choices=QUANTIZED_PEERS, default=QUANTIZED_PEERS)
    parser.add_argument("--save", type=Path, help="write the figures as JSON")
    parser.add_argument(
        "--load", nargs="+", type=Path, help="report saved figures instead of measuring"
    )
    parser.add_argument("--plot", type=Path, help="draw speed against M, as .svg or .png")
    options = parser.parse_args()
    if options.load:
        records = [record for path in options.load for record in json.loads(path.read_text())]
    else:
        print(describe_machine("cuda"))
        dtype = getattr(torch, options.dtype)
        layers = [shape for model in MODELS.values() for shape in model]
        cases = (
            Case(*map(int, shape.split("x")), format, dtype)
            for format in options.formats
            for name in options.shapes
            for shape in (layers if name == "models" else [name])
        )
        records = [
            record
            for case in cases
            for record in measure(case, options.tokens, options.arch, options.peers, options.tactic)
        ]
    report(records)
    if options.save:
        options.save.write_text(json.dumps(records))
    if options.plot:
        plot(records, options.plot)


if __name__ == "__main__":
    main()
