"""Kernels written on tiles, against the vendor's and Triton's: the examples, and `ops.attention`.

python benchmarks/tiles.py [--tables gemm softmax] [--all-peers]
"""

import argparse
import statistics
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import describe_machine, graph_times, print_table, relative_error, rotation, wall_times
from torch.nn.attention import SDPBackend, sdpa_kernel

import ferrule
from ferrule.plugins.exporting.export import Use

EXAMPLES = Path(__file__).parents[1] / "examples" / "tiles"
MMA = "mma.sync"


@dataclass
class Case:
    title: str
    shapes: list[tuple[int, ...]]
    # By column. Where a column has several candidates, it shows the fastest.
    peers: dict[str, Callable | dict[str, Callable]]
    expected: Callable
    dtype: torch.dtype = torch.float16
    device: str = "cuda"


@cache
def example(name):
    (creator,) = ferrule.load(EXAMPLES / f"{name}.py")
    return creator


@cache
def without_hopper(creator):
    """The code that every other GPU gets: sm_80's PTX, which the driver compiles for this one."""
    use = Use(creator(), ("float16",) * len(creator.inputs))
    with tempfile.TemporaryDirectory() as folder:
        path = ferrule.hosts.tensorrt.export(
            [use], Path(folder, "lib.so"), archs=["compute_80"]
        ).path
        (exported,) = ferrule.hosts.tensorrt.open_library(path).creators
    return exported


def forced(creator, **fields):
    plugin = cache(lambda: without_hopper(creator)(**fields))
    return lambda *inputs: plugin()(*inputs)


def sdpa(backend, q, k, v, is_causal):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def attention_peers(is_causal):
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    return {name: partial(sdpa, x, is_causal=is_causal) for name, x in backends.items()}


def exact_attention(q, k, v, is_causal):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=is_causal)


def linear_relu(x, w, bias):
    return F.linear(x.float(), w.float(), bias.float()).relu()


def cublaslt(x, w, bias):
    return torch._addmm_activation(bias, x, w.T)  # One kernel, with the bias and the ReLU.


def gemm_cases():
    import triton_peers

    even = ((4096, 4096, 4096), (8192, 8192, 8192), (1024, 3072, 768))
    for m, n, k in (*even, (4000, 4104, 4040), (777, 5000, 1000), (2001, 3003, 1005)):
        peers = {
            "Ferrule": example("gemm")(),
            "cuBLASLt": cublaslt,
            "Triton": triton_peers.gemms(allows_tma=n % 8 == k % 8 == 0),
            MMA: forced(example("gemm")),
        }
        yield Case(f"{m} x {n} x {k}", [(m, k), (n, k), (n,)], peers, linear_relu)


def example_attention_cases():
    import triton_peers

    plugin = example("attention")()
    for shape in ((4, 32, 4096, 128), (8, 16, 1024, 64)):
        peers = {
            "Ferrule": lambda *x: plugin(*(each.flatten(0, 1) for each in x)).view(x[0].shape),
            "Triton": triton_peers.causal_attentions(),
            **attention_peers(True),
        }
        expected = partial(exact_attention, is_causal=True)
        yield Case(" x ".join(map(str, shape)), [shape] * 3, peers, expected)


def attention_case(title, q, kv, is_causal):
    peers = {
        "Ferrule": partial(ferrule.ops.attention, is_causal=is_causal),
        **attention_peers(is_causal),
        MMA: forced(ferrule.ops.AttentionPlugin, is_causal=is_causal),
    }
    return Case(title, [q, kv, kv], peers, partial(exact_attention, is_causal=is_causal))


def attention_cases():
    for size in (64, 128):
        for is_causal in (False, True):
            for tokens in (1024, 4096, 16384):
                shape = (16384 // tokens, 2048 // size, tokens, size)
                title = " x ".join(map(str, shape)) + ", causal" * is_causal
                yield attention_case(title, shape, shape, is_causal)


def decode_cases():
    for batch, key_heads in ((1, 8), (1, 32), (8, 8), (32, 8)):
        q, kv = (batch, 32, 1, 128), (batch, key_heads, 8192, 128)
        case = attention_case(f"Batch {batch}, {key_heads} key heads", q, kv, False)
        # A copy of k alone moves as many bytes as reading k and v.
        case.peers["A copy"] = lambda q, k, v: k.clone()
        yield case


def softmax_cases():
    for rows, width, dtype in (
        (16384, 4096, torch.float16),
        (16384, 4096, torch.float32),
        (65536, 1000, torch.float16),
        (4096, 16384, torch.float16),
    ):
        peers = {
            "Ferrule": example("softmax")(),
            "A copy": lambda x: x + 0,  # A kernel, which is quicker than the copy engines.
            "PyTorch": lambda x: x.softmax(1),
        }
        title = f"{rows} x {width}, {str(dtype).removeprefix('torch.')}"
        yield Case(title, [(rows, width)], peers, lambda x: x.float().softmax(1), dtype)


def cpu_cases():
    torch.set_num_threads(2)
    shapes = [(1024, 768), (3072, 768), (3072,)]
    peers = {"Ferrule": example("gemm")(), "PyTorch": linear_relu}
    yield Case("GEMM 1024 x 3072 x 768", shapes, peers, linear_relu, torch.float32, "cpu")
    for q, kv, is_causal in (
        ((1, 8, 1024, 64), (1, 8, 1024, 64), True),
        ((1, 8, 1024, 128), (1, 8, 1024, 128), False),
        ((1, 32, 1, 128), (1, 8, 4096, 128), False),
    ):
        exact = partial(exact_attention, is_causal=is_causal)
        half = partial(F.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
        peers = {
            "Ferrule": partial(ferrule.ops.attention, is_causal=is_causal),
            "PyTorch": {"float16": half, "float32": exact},
        }
        title = f"Attention {' x '.join(map(str, q))}, {kv[2]} keys" + ", causal" * is_causal
        yield Case(title, [q, kv, kv], peers, exact, device="cpu")


TABLES = {
    "gemm": gemm_cases,
    "example-attention": example_attention_cases,
    "attention": attention_cases,
    "decode": decode_cases,
    "softmax": softmax_cases,
    "cpu": cpu_cases,
}


def candidates(case):
    for column, peer in case.peers.items():
        for name, call in peer.items() if isinstance(peer, dict) else [("", peer)]:
            yield column, name, call


def inputs_of(case):
    return [torch.randn(shape, dtype=case.dtype, device=case.device) for shape in case.shapes]


def measure(case, *, lists_all):
    """Microseconds by column. Each result is checked first."""
    inputs, calls = inputs_of(case), {}
    expected, copies = case.expected(*inputs), rotation(*inputs)
    for column, name, call in candidates(case):
        if column == "A copy" or (error := relative_error(call(*inputs), expected)) < 2e-3:
            calls[column, name] = [partial(call, *copy) for copy in copies]
        else:
            print(f"{case.title}: {column} {name} is wrong, by {error:.2g}")
    if case.device == "cpu":
        times = wall_times({key: each[:4] for key, each in calls.items()})
    else:
        if len(calls) > len(case.peers):  # A short race picks each column's fastest.
            times = graph_times(calls, least_calls=4, settle_seconds=0.01)
            for key, time in times.items() if lists_all else ():
                print(f"{case.title}: {' '.join(key)}: {time:.1f}", flush=True)
            fastest = {key[0]: key for key in sorted(times, key=times.get, reverse=True)}
            calls = {key: calls[key] for key in calls if key in fastest.values()}
        times = graph_times(calls, least_calls=4, settle_seconds=0.1)
    return {column: min(times[key] for key in times if key[0] == column) for column, _ in times}


def report(cases, *, lists_all=False):
    results = {case.title: measure(case, lists_all=lists_all) for case in cases}
    columns = list(dict.fromkeys(column for row in results.values() for column in row))
    print_table(
        ["µs", *columns], [[title, *map(row.get, columns)] for title, row in results.items()]
    )
    for own in {"Ferrule", MMA} & set(columns):
        for peer in (column for column in columns if column not in ("Ferrule", MMA)):
            ratios = [row[peer] / row[own] for row in results.values() if {own, peer} <= set(row)]
            mean = statistics.geometric_mean(ratios)
            print(f"{own} against {peer}: mean {mean:.2f}, {min(ratios):.2f} to {max(ratios):.2f}")


def warm(cases, shard, shards):
    """Compiles a share of the candidates, so that several processes can fill the caches."""
    for case in cases:
        for column, name, call in candidates(case):
            if zlib.crc32(f"{column}{name}{len(case.shapes[0])}".encode()) % shards == shard:
                call(*inputs_of(case))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES)[:-1])
    parser.add_argument("--all-peers", action="store_true", help="list every configuration's time")
    parser.add_argument("--warm", nargs=2, type=int, metavar=("SHARD", "SHARDS"))
    options = parser.parse_args()
    for name in options.tables:
        if options.warm:
            warm(TABLES[name](), *options.warm)
        else:
            print(f"\n{name}: {describe_machine('cpu' if name == 'cpu' else 'cuda')}")
            report(TABLES[name](), lists_all=options.all_peers)


if __name__ == "__main__":
    main()
