"""The quantized expert layer on a GPU, against Humming's indexed form.

Humming supplies the two products and the activation. Its sort and its weighted sum are the Triton
kernels here, and it is also timed with the sort done beforehand.
"""

import argparse
import copy
import json
import statistics
import sys
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from matmul import FORMATS, random_weight
from timing import describe_machine, graph_time, print_table, relative_error

import ferrule
from ferrule.ops.experts.fields import fields_of

# The experts, how many a token chooses, H, I, and the options of the activation.
MODELS = {
    "gpt-oss-20b": (32, 4, 2880, 2880, {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}),
    "Qwen3-30B-A3B": (128, 8, 2048, 768, {}),
}
CASES = ("gpt-oss-20b:mxfp4", "Qwen3-30B-A3B:int4", "Qwen3-30B-A3B:fp8-blocks")
DISTINCT = 4  # So many random experts are repeated, which is quicker than to make them all.
COPIES = 4  # Layers that take turns, so that none finds its experts in L2.
DTYPE = torch.bfloat16


@triton.jit
def _sort(ids, order, tile_experts, padded, pairs, height, E: tl.constexpr, BLOCK: tl.constexpr):
    expert, at, counts = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros((E,), tl.int32)
    for start in range(0, pairs, BLOCK):
        is_pair = start + at < pairs
        counts += tl.histogram(tl.load(ids + start + at, is_pair, 0).to(tl.int32), E, is_pair)
    sizes = tl.cdiv(counts, height) * height
    first = tl.sum(tl.where(tl.arange(0, E) < expert, sizes, 0))
    end = first + tl.sum(tl.where(tl.arange(0, E) == expert, sizes, 0))
    tl.store(padded, end, expert == E - 1)
    tl.store(tile_experts + first // height + at, expert, at < (end - first) // height)
    for start in range(0, pairs, BLOCK):
        is_own = tl.load(ids + start + at, start + at < pairs, -1) == expert
        tl.store(order + first + tl.cumsum(is_own.to(tl.int32)) - 1, start + at, is_own)
        first += tl.sum(is_own.to(tl.int32))
    tl.store(order + first + at, pairs, first + at < end)


@triton.jit
def _add_up(rows, weights, y, H: tl.constexpr, K: tl.constexpr):
    token, columns = tl.program_id(0), tl.program_id(1) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for slot in tl.static_range(K):
        row = tl.load(rows + (token * K + slot) * H + columns, columns < H)
        total += row.to(tl.float32) * tl.load(weights + token * K + slot)
    tl.store(y + token * H + columns, total, columns < H)


class Case:
    def __init__(self, name):
        model, self.format = name.split(":")
        self.experts, self.top_k, self.hidden, self.inner, self.options = MODELS[model]
        self.shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        stacks = [random_weight(DISTINCT * n, k, self.format) for n, k in self.shapes]
        self.dense = [dense.float().unflatten(0, (DISTINCT, -1)) for _, dense in stacks]
        self.fields = {
            field: np.tile(x, self.experts // DISTINCT) if np.size(x) > 1 else x
            for field, x in fields_of(*(weight for weight, _ in stacks)).items()
        } | {"experts": self.experts, **self.options}
        self.biases = [
            torch.randn(self.experts, n, dtype=DTYPE, device="cuda") / 4
            for n, _ in (self.shapes if self.options else ())
        ]
        # As a checkpoint has them, but with 16 bits for each float32 scale.
        arrays = [x for x in self.fields.values() if np.size(x) > 1]
        self.expert_bytes = sum(x.size * min(x.itemsize, 2) for x in arrays) / self.experts

    def inputs(self, tokens):
        """Each token's experts are drawn evenly."""
        weights, ids = torch.rand(tokens, self.experts, device="cuda").topk(self.top_k)
        x = torch.randn(tokens, self.hidden, dtype=DTYPE, device="cuda")
        return x, ids, weights.softmax(1).to(DTYPE)

    def expected(self, x, ids, weights):
        limit, alpha = self.options.get("limit", np.inf), self.options.get("alpha", 1.0)
        biases = [bias[ids] for bias in self.biases] or (0, 0)
        chosen = torch.nn.functional.one_hot(ids % DISTINCT, DISTINCT).float()
        both = torch.einsum(
            "tke,ten->tkn", chosen, torch.einsum("th,enh->ten", x.float(), self.dense[0])
        )
        gate, up = (both + biases[0]).chunk(2, -1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + self.options.get("up_offset", 0)
        rows = torch.einsum("tki,ehi->tkeh", gate * (alpha * gate).sigmoid() * up, self.dense[1])
        return (((rows * chosen[..., None]).sum(2) + biases[1]) * weights[..., None]).sum(1)

    def ferrule(self, creator=ferrule.ops.QuantizedExpertsPlugin):
        return [self.with_biases(creator.create(self.fields, borrow=True)) for _ in range(COPIES)]

    def with_biases(self, plugin):
        return lambda *inputs: plugin(*inputs, *self.biases)


class Humming:
    def __init__(self, case):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        self.case, self.layers, self.choices = case, [], []
        for i, ((n, k), dense) in enumerate(zip(case.shapes, case.dense, strict=True)):
            with torch.device("cuda"):
                layer = HummingLayer(
                    shape_n=n,
                    shape_k=k,
                    weight_config=dict(FORMATS[case.format]),
                    pad_n_to_multiple=256,
                    pad_k_to_multiple=128,
                    num_experts=case.experts,
                    has_bias=bool(case.biases),
                    torch_dtype=DTYPE,
                )
            layer.load_from_unquantized(dense.to(DTYPE).repeat(case.experts // DISTINCT, 1, 1))
            if case.biases:
                layer.bias.copy_(case.biases[i])
            layer.transform()
            self.layers.append([layer, *(copy.deepcopy(layer) for _ in range(COPIES - 1))])
            self.choices.append(get_heuristics_config(layer.humming_config, gemm_type="indexed"))

    def configs(self, pairs):
        """Left alone it compiles its choice for every size, for minutes. These are the same."""
        return [next(c for _, most, c in choices if pairs <= most) for choices in self.choices]

    def sort(self, ids, height):
        pairs, experts = ids.numel(), self.case.experts
        tiles = min(pairs, pairs // height + experts)
        order, tile_experts, padded = (
            torch.empty(shape, dtype=torch.int32, device="cuda")
            for shape in (tiles * height, tiles, ())
        )
        block = min(max(triton.next_power_of_2(pairs), 512), 4096)
        _sort[(experts,)](
            ids, order, tile_experts, padded, pairs, height, experts, block, num_warps=8
        )
        return {"sorted_ids": order, "expert_ids": tile_experts, "num_tokens_padded": padded}

    def call(self, copy, x, ids, weights, *, sorts):
        """Should the two products want different tiles, the second sort is never counted."""
        from humming import ops

        case, configs = self.case, self.configs(ids.numel())
        heights = [config["block_shape"][0] for config in configs]
        orders = {height: self.sort(ids, height) for height in heights}
        activation = "a / (1.f + __expf(-a)) * b"
        if case.options:
            activation = (
                "fminf(a, 7.f) / (1.f + __expf(-1.702f * fminf(a, 7.f)))"
                " * (fminf(fmaxf(b, -7.f), 7.f) + 1.f)"
            )

        def product(i, rows, orders, top_k):
            return self.layers[i][copy](
                rows,
                **orders[heights[i]],
                top_k=top_k,
                compute_config='{"gemm_type": "indexed"}',
                tuning_config=json.dumps(configs[i]),
            )

        def run():
            own = orders | {heights[0]: self.sort(ids, heights[0])} if sorts else orders
            both, y = product(0, x, own, case.top_k), torch.empty_like(x)
            rows, _, _ = ops.process_input(
                both, activation_type="binary_split", activation_impl=activation, use_pdl=True
            )
            grid = len(x), triton.cdiv(case.hidden, 512)
            _add_up[grid](product(1, rows, own, 1), weights, y, case.hidden, case.top_k)
            return y

        return run


def measure(case, tokens, peers):
    """Microseconds for each peer, which is given as a function from a copy and inputs to a call."""
    torch.manual_seed(tokens)
    batches = [case.inputs(tokens) for _ in range(24 if tokens <= 64 else 8)]
    expected, times = case.expected(*(x[-16:] for x in batches[0])), {}
    for name, make in peers.items():
        calls = [make(i % COPIES, *inputs) for i, inputs in enumerate(batches)]
        # Humming quantizes the weights again by its own rule, so it may have the format's error.
        error, allowed = (
            relative_error(calls[0]()[-16:], expected),
            0.4 if "Humming" in name else 0.01,
        )
        assert error <= allowed, f"{name} is wrong for {tokens} tokens: the error is {error}"
        times[name] = graph_time(calls, least_calls=1)
    chosen = statistics.mean(len(ids.unique()) for _, ids, _ in batches)
    return times, chosen * case.expert_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, help="each is MODEL:FORMAT")
    parser.add_argument(
        "--tokens", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 64, 256, 2048]
    )
    options, rows = parser.parse_args(), []
    print(describe_machine("cuda"))
    for name in options.cases:
        case = Case(name)
        ours, humming = case.ferrule(), Humming(case)
        peers = {
            "Ferrule": lambda copy, *inputs, ours=ours: partial(ours[copy], *inputs),
            "Humming": partial(humming.call, sorts=True),
            "Humming, sorted": partial(humming.call, sorts=False),
        }
        for tokens in options.tokens:
            times, nbytes = measure(case, tokens, peers)
            own = times["Ferrule"]
            rows.append((name, tokens, *times.values(), times["Humming"] / own, nbytes / own / 1e6))
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(("Layer", "Tokens", *(f"{x}, µs" for x in peers), "Speed-up", "TB/s"), rows)


if __name__ == "__main__":
    main()
