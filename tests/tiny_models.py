"""Small random transformers models, and checkpoints of them in other libraries' formats."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = torch.tensor([[1, 5, 9, 2, 7]])
SIZES = {
    "vocab_size": 48,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def tiny(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(SIZES | settings))
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def check_same(model, wanted, ids=IDS):
    with torch.no_grad():
        logits = model(ids.to(model.device)).logits.cpu()
        torch.testing.assert_close(logits, wanted(ids).logits.cpu(), atol=2e-4, rtol=1e-4)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_quantized(model, folder, pack, settings):
    """Saves the model under its checkpoint's names, with `pack(name, weight)` for each matrix.

    That gives the tensors of the layer and the floats that they stand for, or None to keep it.
    Returns the model that transformers loads from those floats.
    """
    model.save_pretrained(floats := folder / "floats")
    state, packed = load_file(floats / "model.safetensors"), {}
    for key, weight in state.items():
        name = key.removesuffix(".weight")
        if weight.ndim > 1 and (result := pack(name, weight)):
            parts, state[key] = result
            packed |= {name + "." * (part[0] != "_") + part: x for part, x in parts.items()}
        else:
            packed[key] = weight
    for tensors, home in [(state, floats), (packed, folder)]:
        save_file({k: x.contiguous() for k, x in tensors.items()}, home / "model.safetensors")
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((floats / name).read_text())
    edit_config(folder, quantization_config=settings)
    return type(model).from_pretrained(floats, experts_implementation="eager")


def transformers_fp8(block):
    """A `pack` and its settings, by transformers' own code."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)

    def pack(name, weight):
        if not name.endswith(("proj", "w1", "w2", "w3")):
            return None
        codes, scales = Fp8Quantize(quantizer).convert({"weight": weight}).values()
        parts = {"weight": codes, "weight_scale_inv": scales}
        return parts, Fp8Dequantize(quantizer)._dequantize_one(codes, scales)

    return pack, json.loads(config.to_json_string(use_diff=False))


def compressed_tensors(presets):
    """The same by compressed-tensors, for its presets by the ends of the layers' names."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme, utils

    schemes = {end: preset_name_to_scheme(name, [f"re:.*{end}$"]) for end, name in presets.items()}
    for scheme in schemes.values():
        scheme.format = infer_module_format(torch.nn.Linear, scheme)

    def pack(name, weight):
        if not (
            scheme := next((each for end, each in schemes.items() if name.endswith(end)), None)
        ):
            return None
        form, (rows, columns), state = scheme.weights, weight.shape, {"weight": weight}
        down, across = form.block_structure or (1, form.group_size or columns)
        down = rows if form.strategy == "tensor" else down
        blocks = weight.view(rows // down, down, columns // across, across)
        if form.strategy == "tensor_group":
            state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
        state["weight_scale"], state["weight_zero_point"] = utils.calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), form, state.get("weight_global_scale")
        )
        library = BaseCompressor.get_value_from_registry(scheme.format)
        parts = library.compress(state, scheme)
        return parts, _in_float32(library, parts, scheme)

    groups = {end: scheme.model_dump(mode="json") for end, scheme in schemes.items()}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    return pack, settings | {"config_groups": groups}


def _in_float32(library, parts, scheme):
    """Its `decompress` rounds NVFP4 to bfloat16. These are the same steps, without that one."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    whole = library.decompress(parts, scheme)["weight"]
    if "weight_global_scale" not in parts:
        return whole.float()
    exact = dequantize(
        unpack_fp4_from_uint8(parts["weight_packed"], *whole.shape, torch.float32),
        parts["weight_scale"].float(),
        args=scheme.weights,
        global_scale=parts["weight_global_scale"],
    )
    assert torch.equal(exact.to(whole.dtype), whole)
    return exact
