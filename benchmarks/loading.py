"""Peak host memory and time of `from_pretrained`, on random checkpoints of real models' shapes."""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from timing import print_table

import ferrule.torch

SETTINGS = {
    "GPTQ, int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "AWQ, int4": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "FP8 in blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "compressed-tensors, int4, the embedding too": {"quant_method": "compressed-tensors"},
    "gpt-oss's MXFP4 experts": {"quant_method": "mxfp4"},
}


def codes(rows, columns, dtype):
    """Random bytes, none of which is a NaN in FP8."""
    return torch.randint(127, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)


def layer(method, n, k):
    if method == "fp8":
        scales = torch.rand(n // 128, k // 128)
        return {"weight": codes(n, k, torch.float8_e4m3fn), "weight_scale_inv": scales}
    if method == "compressed-tensors":
        scales = {"weight_scale": torch.rand(n, k // 128).bfloat16()}
        packed = {"weight_packed": codes(n, k // 8, torch.int32)}
        return packed | scales | {"weight_shape": torch.tensor([n, k])}
    if method == "modelopt":
        scales = {"weight_scale": codes(n, k // 16, torch.float8_e4m3fn)}
        return {"weight": codes(n, k // 2, torch.uint8), "weight_scale_2": torch.rand(())} | scales
    return {
        "qweight": codes(*((k, n // 8) if method == "awq" else (k // 8, n)), torch.int32),
        "qzeros": torch.full((k // 128, n // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.rand(k // 128, n).half(),
    }


def blank(method, layers):
    if method == "mxfp4":  # Two of gpt-oss-20b's layers, with a small vocabulary.
        config = transformers.GptOssConfig(
            vocab_size=1024, num_hidden_layers=2, num_local_experts=32
        )
    else:
        config = transformers.LlamaConfig(
            vocab_size=128256,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=layers,
            num_key_value_heads=8,
            tie_word_embeddings=True,
        )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write(folder, settings, layers):
    model, state = blank(method := settings["quant_method"], layers), {}
    ends = ("_proj.weight", *["embed_tokens.weight"] * (method == "compressed-tensors"))
    for key, weight in model.named_parameters():
        if weight.ndim == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            state[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            state[f"{key}_scales"] = torch.full(shape, 120, dtype=torch.uint8)
        elif key.endswith(ends) and method != "mxfp4":
            parts = layer(method, *weight.shape)
            state |= {key.replace("weight", part): tensor for part, tensor in parts.items()}
        else:
            state[key] = torch.ones(weight.shape, dtype=torch.bfloat16)
    save_file(state, folder / "model.safetensors")
    model.config.update({"quantization_config": settings, "architectures": [type(model).__name__]})
    model.config.save_pretrained(folder)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder):
    """In a new process. Memory is counted from when the libraries have been imported."""
    _ = transformers.LlamaForCausalLM, transformers.GptOssForCausalLM
    before, start = resident("VmRSS"), time.process_time()
    model = ferrule.torch.from_pretrained(folder)
    seconds = time.process_time() - start
    assert any(isinstance(each, ferrule.torch.QuantizedLinear) for each in model.modules())
    return resident("VmHWM") - before, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    layers, rows = parser.parse_args().layers, []
    for name, settings in SETTINGS.items():
        with (
            tempfile.TemporaryDirectory() as made,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
        ):
            write(folder := Path(made), settings, layers)
            size = (folder / "model.safetensors").stat().st_size
            peak, seconds = child.submit(measure, folder).result()
        rows.append([name, size / 1e6, peak / 1e6, peak / size, seconds])
    print_table(["Checkpoint", "Size, MB", "Peak, MB", "Ratio", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
