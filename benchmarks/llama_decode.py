"""One decode step of a Llama-3-8B-shaped model with random weights, in a CUDA graph.

As in inference servers, the Q, K and V projections are one layer, and so are gate and up.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from timing import describe_machine, graph_time, print_table, relative_error
from torch import nn

from ferrule.torch import QuantizedLinear

HIDDEN, INNER, HEAD, QUERY_HEADS, KEY_HEADS, VOCABULARY = 4096, 14336, 128, 32, 8, 128256
FORMATS = {"int8": (8, None), "int4, groups of 128": (4, 128)}
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def linear(inputs, outputs):
    return nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, **ON_GPU)


class Block(nn.Module):
    def __init__(self, batch, context):
        super().__init__()
        self.qkv = linear(HIDDEN, (QUERY_HEADS + 2 * KEY_HEADS) * HEAD)
        self.out = linear(HIDDEN, HIDDEN)
        self.gate_up = linear(HIDDEN, 2 * INNER)
        self.down = linear(INNER, HIDDEN)
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN, 1e-5, **ON_GPU) for _ in range(2))
        self.keys, self.values = torch.randn(2, batch, KEY_HEADS, context, HEAD, **ON_GPU)

    def forward(self, x, cos, signed_sin):
        heads = self.qkv(self.norms[0](x)).view(len(x), -1, HEAD)
        turning = heads[:, : QUERY_HEADS + KEY_HEADS]
        turned = torch.addcmul(turning * cos, turning.roll(HEAD // 2, -1), signed_sin)
        self.keys[:, :, -1], self.values[:, :, -1] = turned[:, QUERY_HEADS:], heads[:, -KEY_HEADS:]
        queries = turned[:, :QUERY_HEADS, None]
        attended = F.scaled_dot_product_attention(queries, self.keys, self.values, enable_gqa=True)
        x = x + self.out(attended.reshape(len(x), HIDDEN))
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, layers, batch, context):
        super().__init__()
        self.embedding = torch.randn(VOCABULARY, HIDDEN, **ON_GPU)
        self.blocks = nn.ModuleList(Block(batch, context) for _ in range(layers))
        self.norm = nn.RMSNorm(HIDDEN, 1e-5, **ON_GPU)
        self.head = linear(HIDDEN, VOCABULARY)
        angles = (context - 1) * 500_000.0 ** -(torch.arange(0, HEAD, 2) / HEAD)
        self.cos = angles.cos().repeat(2).to(**ON_GPU)
        self.signed_sin = torch.cat([-angles.sin(), angles.sin()]).to(**ON_GPU)

    def forward(self, tokens):
        x = self.embedding[tokens]
        for block in self.blocks:
            x = block(x, self.cos, self.signed_sin)
        return self.head(self.norm(x))


def random_layer(dense, bits, group_size):
    """A layer of random codes, made on the GPU. `dense` gets the weights that they stand for."""
    rows, columns = dense.weight.shape
    layer = QuantizedLinear(columns, rows, False, bits=bits, group_size=group_size, device="meta")
    top = (1 << bits - 1) - 1
    codes = torch.randint(-top, top + 1, (rows, columns), dtype=torch.int8, device="cuda")
    scales = (torch.rand(layer.scales.shape, device="cuda") + 1) / (top * columns**0.5)
    dense.weight.copy_((codes.view(*scales.shape, -1) * scales[..., None]).view(rows, columns))
    stored = codes if bits == 8 else codes[:, ::2] & 15 | codes[:, 1::2] << 4
    layer.load_state_dict({"weight": stored, "scales": scales}, assign=True)
    return layer


def install(model, layers):
    for name, layer in layers.items():
        model.set_submodule(name, layer)


def milliseconds(model, layers, tokens):
    """For the linear layers alone, and for the whole step."""
    inputs = {width: torch.randn(len(tokens), width, **ON_GPU) for width in (HIDDEN, INNER)}
    calls = [lambda layer=layer: layer(inputs[layer.in_features]) for layer in layers.values()]
    install(model, layers)
    step = graph_time([lambda: model(tokens)], least_calls=1)
    return graph_time(calls) * len(calls) / 1000, step / 1000


def gpu_bytes_per_weight(layer):
    """What the driver counts, for a layer that was moved to the GPU with `.to` and called."""
    x = torch.ones(1, layer.in_features, **ON_GPU)
    layer = copy.deepcopy(layer).cpu()
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    layer.to("cuda")(x)
    torch.cuda.empty_cache()
    return (free - torch.cuda.mem_get_info()[0]) / (layer.in_features * layer.out_features)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=512)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = Llama(options.layers, options.batch, options.context)
    dense = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    tokens, rows = torch.randint(VOCABULARY, (options.batch,), device="cuda"), []
    for title, form in FORMATS.items():
        quantized = {name: random_layer(layer, *form) for name, layer in dense.items()}
        install(model, dense)
        expected = model(tokens)
        if not rows:
            base = milliseconds(model, dense, tokens)
            rows.append(["bfloat16", base[0], 1.0, base[1], 1.0, 2.0, None])
        install(model, quantized)
        error = relative_error(model(tokens), expected)
        assert error < 0.1, f"{title}: the logits differ by {error}"
        linears, step = milliseconds(model, quantized, tokens)
        held = gpu_bytes_per_weight(quantized["head"])
        rows.append([title, linears, base[0] / linears, step, base[1] / step, held, error])
    print(f"{describe_machine('cuda')}; batch {options.batch}, context {options.context}")
    header = ["Weights", "Linear layers, ms", "Speed-up", "Whole step, ms", "Speed-up"]
    print_table([*header, "GPU bytes a weight", "Logits' RMS error"], rows)


if __name__ == "__main__":
    main()
