"""What a call from Python costs in PyTorch, on a layer too small for its arithmetic to count."""

import argparse

import torch
import torch.nn.functional as F
from timing import describe_machine, print_table, wall_times

import ferrule
from ferrule import ops
from ferrule.torch import QuantizedLinear, operator


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    linear, x = torch.nn.Linear(32, 16, bias=False, device=device), torch.ones(1, 32, device=device)
    layer, matmul = QuantizedLinear.from_linear(linear), operator("QuantizedMatmulPlugin")
    plugin = ferrule.ops.QuantizedMatmulPlugin.create(layer.quantized_weight().fields())
    weight, scales = layer.weight, layer.scales
    peers = {
        "`nn.Linear`": [lambda: linear(x)],
        "`QuantizedLinear`": [lambda: layer(x)],
        "Its operator": [lambda: matmul(x, weight, scales)],
        "A direct call of its plugin": [lambda: plugin(x)],
    }
    for (call,) in peers.values():
        torch.testing.assert_close(call(), linear(x), atol=0.02, rtol=0)
    codes, image = layer.quantized_weight(), torch.ones(1, 2, 2, 2, device=device)
    grid, last = image / 2, image.contiguous(memory_format=torch.channels_last)
    peers |= {
        "`ops.quantized_matmul`": [lambda: ops.quantized_matmul(x, codes)],
        "PyTorch's `grid_sample`": [lambda: F.grid_sample(image, grid, align_corners=False)],
        "`ops.grid_sample`": [lambda: ops.grid_sample(image, grid)],
        "The same, channels-last": [lambda: ops.grid_sample(last, grid)],
    }
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            times.append(wall_times(peers, synchronize=synchronize))
    print(describe_machine(device))
    rows = [[name, *(each[name] for each in times)] for name in peers]
    print_table(["Call", "`no_grad`, µs", "`inference_mode`, µs"], rows)


if __name__ == "__main__":
    main()
