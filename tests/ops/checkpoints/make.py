"""Writes the checkpoints in this folder, each packed by its format's own library.

    pip install transformers loguru pydantic
    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.21.0
    pip install nvidia-modelopt==0.49.0 accelerate requests

Each has one layer, `0`, and beside it `expected.npy`: the float weights that were packed.
"""

import importlib
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

ROWS, COLUMNS, GROUP = 32, 96, 32


def import_alone(name):
    """A module without its packages' `__init__`, which need older versions of transformers."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def on_a_grid(bits, group_of_column, symmetric, columns=COLUMNS, lowest_point=1):
    """Weights that quantize without loss: a layer, its scales and its unsigned zero points."""
    groups = int(group_of_column.max()) + 1
    scales = torch.randint(1, 8, (ROWS, groups)) / 64
    points = torch.randint(lowest_point, 1 << bits, (ROWS, groups))
    points = torch.full_like(points, 1 << bits - 1) if symmetric else points
    codes = torch.randint(1 << bits, (ROWS, columns))
    layer = torch.nn.Linear(columns, ROWS).requires_grad_(False)
    layer.weight.copy_((codes - points[:, group_of_column]) * scales[:, group_of_column])
    return layer, scales, points


def write(name, layer, tensors, settings):
    folder = Path(__file__).with_name(name)
    folder.mkdir(exist_ok=True)
    named = {f"0.{key}": value.contiguous() for key, value in tensors.items()}
    save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")
    np.save(folder / "expected.npy", layer.weight.half().numpy())
    assert torch.equal(layer.weight.half().float(), layer.weight)


def gptq(name, bits, symmetric, act_order):
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    groups = (torch.randperm(COLUMNS) if act_order else torch.arange(COLUMNS)) // GROUP
    layer, scales, points = on_a_grid(bits, groups, symmetric)
    packed = module.QuantLinear(bits, GROUP, COLUMNS, ROWS, bias=True)
    packed.pack(layer, scales, points.float(), groups.int())
    settings = {"bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": act_order}
    write(name, layer, packed.state_dict(), {"quant_method": "gptq", **settings})


def awq(name):
    module = import_alone("awq.modules.linear.gemm")
    layer, scales, points = on_a_grid(4, torch.arange(COLUMNS) // GROUP, False, lowest_point=0)
    packed = module.WQLinear_GEMM.from_linear(layer, 4, GROUP, False, scales.T, points.T)
    settings = {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    write(name, layer, packed.state_dict(), {"quant_method": "awq", **settings})


def compressed(name, layout, bits, group, symmetric, columns=COLUMNS):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    groups = torch.arange(columns) // (group or columns)
    layer, scales, points = on_a_grid(bits, groups, symmetric, columns, lowest_point=0)
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = QuantizationArgs(num_bits=bits, symmetric=symmetric, **strategy)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    signed = (points - (1 << bits - 1)).to(torch.int8)
    state = {**layer.state_dict(), "weight_scale": scales.bfloat16(), "weight_zero_point": signed}
    packed = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
    settings = {"format": layout, "config_groups": {"group_0": scheme.model_dump(mode="json")}}
    write(name, layer, packed, {"quant_method": "compressed-tensors", **settings})


def modelopt(name, recipe):
    """It exports only whole models, so this is one layer of a small Llama."""
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    sizes = {"hidden_size": COLUMNS, "intermediate_size": ROWS, "num_attention_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=8, num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes
    )
    model, folder = transformers.LlamaForCausalLM(config), Path(__file__).with_name(name)
    calibrate = None if "NVFP4" in recipe else lambda model: model(torch.arange(8)[None])
    with tempfile.TemporaryDirectory() as exported:
        export_hf_checkpoint(mtq.quantize(model, getattr(mtq, recipe), calibrate), None, exported)
        folder.mkdir(exist_ok=True)
        Path(exported, "hf_quant_config.json").rename(folder / "hf_quant_config.json")
        settings = json.loads(Path(exported, "config.json").read_text())["quantization_config"]
        state = load_file(Path(exported, "model.safetensors"))
    parts = {key.rpartition(".")[2]: value for key, value in state.items() if "up_proj" in key}
    save_file({f"0.{key}": value for key, value in parts.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")
    codes, scales = parts["weight"], parts["weight_scale"]
    if "NVFP4" in recipe:
        weight = NVFP4QTensor((ROWS, COLUMNS), torch.float32, codes).dequantize(
            scale=scales, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )
    else:
        weight = from_quantized_weight(codes, scales, "fp8", torch.float32)
    np.save(folder / "expected.npy", weight.numpy())


if __name__ == "__main__":
    torch.manual_seed(0)
    gptq("gptq-4-symmetric", 4, symmetric=True, act_order=False)
    gptq("gptq-4-act-order", 4, symmetric=False, act_order=True)
    gptq("gptq-8", 8, symmetric=False, act_order=False)
    awq("awq-4")
    compressed("compressed-4", "pack-quantized", 4, GROUP, symmetric=False)
    compressed("compressed-8-odd", "pack-quantized", 8, None, symmetric=True, columns=75)
    compressed("compressed-8-unpacked", "int-quantized", 8, None, symmetric=False)
    modelopt("modelopt-fp8", "FP8_DEFAULT_CFG")
    modelopt("modelopt-nvfp4", "NVFP4_DEFAULT_CFG")
