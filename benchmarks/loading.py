"""Peak host memory and time of `from_pretrained`, on random checkpoints shaped as Llama-3.2-1B."""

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
}


def codes(rows, columns, dtype):
    """Random bytes, none of which is a NaN in FP8."""
    return torch.randint(127, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)


def layer(method, n, k):
    if method == "fp8":
        scales = torch.rand(n // 128, k // 128)
        return {"weight": codes(n, k, torch.float8_e4m3fn), "weight_scale_inv": scales}
    if method == "modelopt":
        scales = {"weight_scale": codes(n, k // 16, torch.float8_e4m3fn)}
        return {"weight": codes(n, k // 2, torch.uint8), "weight_scale_2": torch.rand(())} | scales
    return {
        "qweight": codes(*((k, n // 8) if method == "awq" else (k // 8, n)), torch.int32),
        "qzeros": torch.full((k // 128, n // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.rand(k // 128, n).half(),
    }


def write(folder, settings, layers):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    state = {}
    for key, weight in model.named_parameters():
        if key.endswith("_proj.weight"):
            parts = layer(settings["quant_method"], *weight.shape)
            state |= {key.replace("weight", part): tensor for part, tensor in parts.items()}
        else:
            state[key] = torch.ones(weight.shape, dtype=torch.bfloat16)
    save_file(state, folder / "model.safetensors")
    config.quantization_config = settings
    config.save_pretrained(folder)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder):
    """In a new process. Memory is counted from when the libraries have been imported."""
    _ = transformers.LlamaForCausalLM
    before, start = resident("VmRSS"), time.process_time()
    model = ferrule.torch.from_pretrained(folder)
    seconds = time.process_time() - start
    assert isinstance(model.model.layers[0].mlp.up_proj, ferrule.torch.QuantizedLinear)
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
