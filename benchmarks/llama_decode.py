"""One decode step of a Llama-3-8B-shaped model with random weights, in a CUDA graph.

As in inference servers, the Q, K and V projections are one layer, and so are gate and up. What
lies between the linear layers is under `torch.compile`, and is the same code for every format.
Each format, bfloat16 too, gets the quickest of the same few settings of the compiler.
"""

import argparse
import copy
from functools import partial

import torch
import torch.nn.functional as F
from timing import describe_machine, graph_times, print_table, relative_error
from torch import nn

from ferrule.torch import QuantizedLinear

HIDDEN, INNER, HEAD, QUERY_HEADS, KEY_HEADS, VOCABULARY = 4096, 14336, 128, 32, 8, 128256
FORMATS = {
    "int8": {"format": "int8"},
    "FP8": {"format": "fp8"},
    "int4, groups of 128": {"format": "int4", "group_size": 128},
}
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def linear(inputs, outputs):
    return nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, **ON_GPU)


def add_and_normalize(x, change, gain):
    x = x + change
    return x, F.rms_norm(x, gain.shape, gain, 1e-5)


def rotate_and_store(qkv, cos, signed_sin, cache, position):
    heads = qkv.view(len(qkv), -1, HEAD)
    turned = heads * cos + heads.roll(HEAD // 2, -1) * signed_sin
    cache[:, :, position] = turned[:, QUERY_HEADS:, None]
    return turned[:, :QUERY_HEADS, None].contiguous()


def activate(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


# The pieces that use dependent launch, with which a kernel starts while the one before finishes.
SETTINGS = {
    "all": (add_and_normalize, rotate_and_store, activate),
    "not the norms": (rotate_and_store, activate),
    "none": (),
}


def compiled_pieces(dependent):
    def compiled(piece):
        options = {"triton.enable_pdl": piece in dependent, "combo_kernels": True}
        return torch.compile(piece, fullgraph=True, dynamic=False, options=options)

    return [compiled(piece) for piece in SETTINGS["all"]]


class Block(nn.Module):
    def __init__(self, batch, context):
        super().__init__()
        self.qkv = linear(HIDDEN, (QUERY_HEADS + 2 * KEY_HEADS) * HEAD)
        self.out = linear(HIDDEN, HIDDEN)
        self.gate_up = linear(HIDDEN, 2 * INNER)
        self.down = linear(INNER, HIDDEN)
        self.gains = [torch.ones(HIDDEN, **ON_GPU) for _ in range(2)]
        self.cache = torch.randn(batch, 2 * KEY_HEADS, context, HEAD, **ON_GPU)


class Llama(nn.Module):
    def __init__(self, layers, batch, context):
        super().__init__()
        self.embedding = torch.randn(VOCABULARY, HIDDEN, **ON_GPU)
        self.blocks = nn.ModuleList(Block(batch, context) for _ in range(layers))
        self.gain, self.zeros = torch.ones(HIDDEN, **ON_GPU), torch.zeros(batch, HIDDEN, **ON_GPU)
        self.head = linear(HIDDEN, VOCABULARY)
        self.position = torch.tensor([context - 1], device="cuda")
        angles = (context - 1) * 500_000.0 ** -(torch.arange(0, HEAD, 2) / HEAD)
        # Values turn by no angle, so that one formula serves all the heads.
        angles = (
            angles * (torch.arange(QUERY_HEADS + 2 * KEY_HEADS) < QUERY_HEADS + KEY_HEADS)[:, None]
        )
        self.cos = angles.cos().repeat(1, 2).to(**ON_GPU)
        self.signed_sin = torch.cat([-angles.sin(), angles.sin()], -1).to(**ON_GPU)

    def forward(self, tokens, pieces):
        normalize, rotate, activate = pieces
        x, change = self.embedding[tokens], self.zeros
        for block in self.blocks:
            x, normal = normalize(x, change, block.gains[0])
            q = rotate(block.qkv(normal), self.cos, self.signed_sin, block.cache, self.position)
            attended = F.scaled_dot_product_attention(q, *block.cache.chunk(2, 1), enable_gqa=True)
            x, normal = normalize(x, block.out(attended.reshape(-1, HIDDEN)), block.gains[1])
            change = block.down(activate(block.gate_up(normal)))
        return self.head(normalize(x, change, self.gain)[1])


def random_layer(dense, form):
    """A layer of random codes, made on the GPU. `dense` gets the weights that they stand for."""
    rows, columns = dense.weight.shape
    layer = QuantizedLinear(columns, rows, False, **form, device="meta")
    top = (1 << layer.bits - 1) - 1
    codes = stored = torch.randint(-top, top + 1, (rows, columns), dtype=torch.int8, device="cuda")
    if layer.format == "fp8":
        stored = codes.to(torch.float8_e4m3fn).view(torch.int8)
        codes = stored.view(torch.float8_e4m3fn).float()
    elif layer.format == "int4":
        stored = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    scales = (torch.rand(layer.scales.shape, device="cuda") + 1) / (top * columns**0.5)
    dense.weight.copy_((codes.view(*scales.shape, -1) * scales[..., None]).view(rows, columns))
    layer.weight, layer.scales = stored, scales
    return layer


def install(model, layers):
    for name, layer in layers.items():
        model.set_submodule(name, layer)


def step_with(model, layers, tokens, pieces, logits):
    """A graph's replay refills what this leaves in `logits`."""
    install(model, layers)
    logits[:] = [model(tokens, pieces)]


def linears_alone(layers, inputs):
    for layer in layers.values():
        layer(inputs[layer.in_features])


def milliseconds(calls):
    """The formats take turns, since a GPU's clock follows the power that it draws."""
    peers = {title: [call] for title, call in calls.items()}
    times = graph_times(peers, least_calls=1, settle_seconds=0.04)
    return {title: microseconds / 1000 for title, microseconds in times.items()}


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
    pieces = {setting: compiled_pieces(dependent) for setting, dependent in SETTINGS.items()}
    model = Llama(options.layers, options.batch, options.context)
    dense = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    tokens = torch.randint(VOCABULARY, (options.batch,), device="cuda")
    layers, expected = {"bfloat16": dense}, {}
    for title, form in FORMATS.items():
        layers[title] = {name: random_layer(layer, form) for name, layer in dense.items()}
        expected[title] = model(tokens, pieces["none"])
    logits = {(title, setting): [] for title in layers for setting in SETTINGS}
    each = milliseconds(
        {
            (title, setting): partial(step_with, model, layers[title], tokens, pieces[setting], own)
            for (title, setting), own in logits.items()
        }
    )
    steps = {title: min(each[title, setting] for setting in SETTINGS) for title in layers}
    errors = {
        title: max(relative_error(logits[title, setting][0], right) for setting in SETTINGS)
        for title, right in expected.items()
    }
    assert max(errors.values()) < 0.1, f"the logits differ by {errors}"
    inputs = {width: torch.randn(options.batch, width, **ON_GPU) for width in (HIDDEN, INNER)}
    alone = milliseconds({title: partial(linears_alone, layers[title], inputs) for title in layers})
    rows = []
    for title in layers:
        times = [x for ms in (alone, steps) for x in (ms[title], ms["bfloat16"] / ms[title])]
        layer = layers[title]["blocks.0.gate_up"]
        held = gpu_bytes_per_weight(layer) if title in FORMATS else layer.weight.element_size()
        rows.append([title, *times, held, errors.get(title)])
    print(f"{describe_machine('cuda')}; batch {options.batch}, context {options.context}")
    header = ["Weights", "Linear layers, ms", "Speed-up", "Whole step, ms", "Speed-up"]
    print_table([*header, "GPU bytes a weight", "Logits' RMS error"], rows)
    print_table(
        ["Whole step, ms, by the pieces with dependent launch", *SETTINGS],
        [[title, *(each[title, setting] for setting in SETTINGS)] for title in layers],
    )


if __name__ == "__main__":
    main()
