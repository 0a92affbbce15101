import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from arrays import to_device, to_numpy
from safetensors.torch import load_file, save_file

import ferrule
from ferrule import QuantizedWeight
from ferrule.torch import QuantizedLinear, load_quantized

DATA = Path(__file__).with_name("checkpoints")
# Bits, group size, whether it is symmetric and whether it has an input order.
FORMATS = {
    "gptq-4-symmetric": (4, 32, True, False),
    "gptq-4-act-order": (4, 32, False, True),
    "gptq-8": (8, 32, False, False),
    "awq-4": (4, 32, False, False),
    "compressed-4": (4, 32, False, False),
    "compressed-8-odd": (8, None, True, False),
    "compressed-8-unpacked": (8, None, False, False),
    "modelopt-fp8": (8, None, True, False),
    "modelopt-nvfp4": (4, 16, True, False),
}


def expected(name):
    return np.load(DATA / name / "expected.npy").astype(np.float32)


def edited(name, folder, tensors=lambda state: {}, **settings):
    """A copy of a checkpoint with some tensors and settings changed. None removes a tensor."""
    state = load_file(DATA / name / "model.safetensors")
    state = {key: value for key, value in (state | tensors(state)).items() if value is not None}
    save_file({k: v.contiguous() for k, v in state.items()}, folder / "model.safetensors")
    config = json.loads((DATA / name / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_a_layer_holds_exactly_the_weights_that_were_packed(name, tmp_path):
    bare = shutil.copy(DATA / name / "model.safetensors", tmp_path)
    needs_settings = name in ("gptq-4-act-order", "gptq-8")
    for path in [DATA / name] if needs_settings else [DATA / name, bare]:
        weight = QuantizedWeight.load(path, "0")
        assert np.array_equal(weight.dequantize(), expected(name))
        kind = weight.zero_points is None, weight.input_order is not None
        assert (weight.bits, weight.group_size, *kind) == FORMATS[name]


@pytest.mark.parametrize("name", ["gptq-4-act-order", "awq-4", "compressed-4", "compressed-8-odd"])
def test_a_layer_is_read_a_few_rows_at_a_time(name, monkeypatch):
    monkeypatch.setattr("ferrule.quantization.checkpoints.integers._ROWS", 24)  # Of 32.
    assert np.array_equal(QuantizedWeight.load(DATA / name, "0").dequantize(), expected(name))


@pytest.mark.parametrize(
    ("settings", "key", "shape"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "weight_scale", (2, 1, 2, 1)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (2, 2)),
    ],
)
def test_the_last_blocks_of_fp8_may_be_short(settings, key, shape, tmp_path):
    scales = torch.tensor([1.0, 2, 4, 8]).to(torch.float8_e8m0fnu).view(shape)
    codes = torch.ones(130, 192).to(torch.float8_e4m3fn)
    save_file({"0.weight": codes, f"0.{key}": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    weight = QuantizedWeight.load(tmp_path, "0").dequantize()
    assert weight[127:129, 127:129].tolist() == [[1, 2], [4, 8]]


def test_the_matmul_gathers_x_for_act_order(device):
    weight = QuantizedWeight.load(DATA / "gptq-4-act-order", "0")
    x = np.random.default_rng(0).integers(-4, 4, (2, 3, 96)).astype(np.float32)
    y = ferrule.ops.quantized_matmul(to_device(x, device), weight)
    assert np.array_equal(to_numpy(y), x @ expected("gptq-4-act-order").T)
    with pytest.raises(ferrule.ArgumentError, match="last axis is 96"):
        ferrule.ops.quantized_matmul(to_device(np.ones(97, np.float32), device), weight)


def test_both_versions_of_gptq_zero_points(tmp_path):
    def version_2(state):
        return {"0.qzeros": state["0.qzeros"] + 0x11111111}

    for name, settings in [
        ("gptq-4-act-order", {"checkpoint_format": "gptq_v2"}),
        ("gptq-4-symmetric", {}),  # It says version 1, but is symmetric.
    ]:
        weight = QuantizedWeight.load(edited(name, tmp_path, version_2, **settings), "0")
        assert np.array_equal(weight.dequantize(), expected(name))

    # Zero points of 0, 1, 2, ... 7, less one each, as a version 1 word.
    word = torch.full((3, 4), 0x76543210 - 0x11111111, dtype=torch.int32)
    folder = edited("gptq-4-act-order", tmp_path, lambda _: {"0.qzeros": word})
    assert QuantizedWeight.load(folder, "0").zero_points[:, 0].tolist() == [*range(8)] * 4


def test_the_version_of_gptq_is_found_or_asked_for(tmp_path):
    name, config = "gptq-4-act-order", tmp_path / "config.json"
    edited(name, tmp_path, lambda s: {"0.qzeros": s["0.qzeros"] + 0x11111111}, format="gptq_v2")
    section = json.loads(config.read_text())
    for nested in (
        {"text_config": section, "vision_config": {"quantization_config": None}},
        {"thinker_config": {"text_config": section}},
        {"compression_config": section["quantization_config"]},
    ):
        config.write_text(json.dumps(nested))
        assert np.array_equal(QuantizedWeight.load(tmp_path, "0").dequantize(), expected(name))
    other = {"quantization_config": {"bits": 4}}
    for content, message in [
        ({"model_type": "llama"}, "there are no settings"),
        ({"quantization_config": {"format": "gptq"}, "text_config": section}, "gptq and gptq_v2"),
        ({"text_config": section, "vision_config": other}, "different `quantization_config`s"),
    ]:
        config.write_text(json.dumps(content))
        with pytest.raises(ferrule.FileError, match=message):
            QuantizedWeight.load(tmp_path, "0")
    config.write_text(json.dumps(section))
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq"}')
    with pytest.raises(ferrule.FileError, match="name gptq and gptq_v2"):
        QuantizedWeight.load(tmp_path, "0")


def test_settings_and_tensors_that_leave_the_weights_alone_are_accepted(tmp_path):
    usual = {"damp_percent": 0.01, "meta": {"quantizer": ["x"]}, "is_marlin_format": False}
    for name, tensors in [("gptq-8", {}), ("compressed-4", {"0.input_scale": torch.ones(1)})]:
        weight = QuantizedWeight.load(edited(name, tmp_path, lambda _, t=tensors: t, **usual), "0")
        assert np.array_equal(weight.dequantize(), expected(name))


@pytest.mark.parametrize("name", ["awq-4", "gptq-8", "compressed-4", "modelopt-fp8"])
@pytest.mark.parametrize(
    "key", ["pre_quant_scale", "lora_A.weight", "weight_global_scale", "weight"]
)
def test_a_tensor_of_a_layer_that_would_not_be_applied_is_refused(name, key, tmp_path):
    key = "weight_scale_2" if (name, key) == ("modelopt-fp8", "weight") else key
    folder = edited(name, tmp_path, lambda _: {f"0.{key}": torch.ones(96)})
    with pytest.raises(ferrule.FileError, match=f"has the tensor `{key}`"):
        QuantizedWeight.load(folder, "0")


def test_a_layer_may_span_the_files_that_the_index_lists(tmp_path):
    state = load_file(DATA / "awq-4" / "model.safetensors")
    homes = {key: f"part{index % 2}.safetensors" for index, key in enumerate(state)}
    for file in set(homes.values()):
        save_file({key: state[key] for key in state if homes[key] == file}, tmp_path / file)
    save_file(state, tmp_path / "consolidated.safetensors")
    with pytest.raises(ferrule.FileError, match="several files"):
        QuantizedWeight.load(tmp_path, "0")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert np.array_equal(QuantizedWeight.load(tmp_path, "0").dequantize(), expected("awq-4"))


@pytest.mark.parametrize(
    ("name", "key", "change", "settings", "message"),
    [
        ("awq-4", "qzeros", lambda _: None, {}, "no tensor '0.qzeros'"),
        ("awq-4", "qweight", torch.Tensor.float, {}, "must be a matrix of int32"),
        ("awq-4", "scales", lambda x: x * torch.inf, {}, "must be finite"),
        ("awq-4", "", None, {"version": "GEMV"}, "the layout 'gemv'"),
        ("awq-4", "", None, {"group_size": 128}, r"config.json has \[128\]"),
        ("awq-4", "", None, {"quant_method": "bitsandbytes"}, "quantized by 'bitsandbytes'"),
        ("awq-4", "", None, {"smooth_inputs": True}, "setting `smooth_inputs`"),
        ("gptq-8", "", None, {"is_marlin_format": True}, "setting `is_marlin_format`"),
        ("gptq-8", "", None, {"quant_method": "awq"}, "the settings name gemm"),
        ("gptq-4-act-order", "g_idx", lambda _: None, {}, "act-order, but it has no g_idx"),
        ("compressed-4", "weight_zero_point", lambda _: None, {}, "say asymmetric"),
        ("gptq-8", "qzeros", lambda x: x[:, :3], {}, "neither GPTQ of 4 or 8 bits"),
        ("gptq-8", "g_idx", lambda x: x // 2, {}, "must have shape"),
        ("gptq-8", "g_idx", lambda x: x * 2, {}, "same number of columns"),
        ("compressed-4", "weight_packed", lambda x: x[:, :9], {}, "have 3 bits"),
        ("compressed-4", "weight_shape", lambda x: x[:1], {}, "`weight_shape` is"),
        ("compressed-4", "", None, {"transform_config": {"a": 1}}, "rotates its activations"),
        ("compressed-8-unpacked", "weight", lambda x: x.to(torch.float8_e4m3fn), {}, "zero points"),
        ("compressed-4", "", None, {"format": "mxfp6-pack-quantized"}, "`format` 'mxfp6"),
        ("modelopt-fp8", "", None, {"quantized_layers": {"0": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        ("modelopt-fp8", "weight", lambda x: x.view(torch.float8_e5m2), {}, "is float8_e5m2"),
        ("modelopt-fp8", "weight_scale", lambda x: x.expand(2, 3), {}, "no single block"),
        ("modelopt-fp8", "weight_scale", lambda x: x.expand(32, 3), {"group_size": 32}, r"\(1, 32"),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: None, {}, "NVFP4 needs"),
        ("modelopt-nvfp4", "weight_scale_2", lambda x: x.expand(2), {}, "must be one float"),
        ("modelopt-nvfp4", "weight_scale", lambda x: x.float(), {}, "neither NVFP4 nor MXFP4"),
        ("modelopt-nvfp4", "weight_scale", lambda x: x[:, :3], {}, r"\(32, 6\) scales"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(name, key, change, settings, message, tmp_path):
    def tensors(state):
        return {f"0.{key}": change(state[f"0.{key}"])} if key else {}

    with pytest.raises(ferrule.FileError, match=message):
        QuantizedWeight.load(edited(name, tmp_path, tensors, **settings), "0")


def test_wrong_paths_and_damaged_files_are_explained(tmp_path):
    def refused(path, message, layer="0"):
        with pytest.raises(ferrule.FileError, match=message):
            QuantizedWeight.load(path, layer)

    refused(tmp_path, "no .safetensors file")
    refused(tmp_path / "absent", "no such file")
    refused(DATA / "awq-4", "its first is '0'", "lm_head")
    file = edited("awq-4", tmp_path) / "model.safetensors"
    (tmp_path / "config.json").write_text("{")
    refused(file, "not valid JSON")
    (tmp_path / "config.json").unlink()
    file.write_bytes(file.read_bytes()[:-1])
    refused(file, "not a whole safetensors file")
    save_file({"0.weight": torch.ones(2, 2)}, file)
    refused(file, "use ferrule.quantize")


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_model_is_filled_from_a_checkpoint(place, tmp_path):
    def model(rows=32):
        with torch.device(place):
            return torch.nn.Sequential(torch.nn.Linear(96, rows), torch.nn.PReLU())

    name, x = "gptq-4-act-order", torch.linspace(-1, 1, 96)
    folder = edited(name, tmp_path, lambda _: {"1.weight": torch.tensor([0.75]).bfloat16()})
    loaded = load_quantized(model(), folder)
    assert isinstance(loaded[0], QuantizedLinear)
    y = torch.from_numpy(expected(name)) @ x + load_file(folder / "model.safetensors")["0.bias"]
    torch.testing.assert_close(loaded(x), torch.where(y < 0, 0.75 * y, y))
    for other, path, message in [
        (model(), DATA / name, "lacks 1 of the model's tensors, such as 1.weight"),
        (model(rows=8), folder, r"is \(8, 96\) in the model"),
        (model()[1:], folder, "no such linear layer"),
    ]:
        with pytest.raises(ferrule.FileError, match=message):
            load_quantized(other, path)
        assert not any(isinstance(layer, QuantizedLinear) for layer in other)
    with pytest.warns(UserWarning, match="1.weight"):
        load_quantized(model()[:1], folder)


@pytest.mark.parametrize("name", ["awq-4", "compressed-8-odd"])
def test_rows_and_columns_are_taken_without_loss(name):
    weight, whole = QuantizedWeight.load(DATA / name, "0"), expected(name)
    assert np.array_equal(weight.rows(3, 10).dequantize(), whole[3:10])
    for start, stop in [(0, 33), (16, 75), (32, 64)]:
        assert np.array_equal(weight.columns(start, stop).dequantize(), whole[:, start:stop])
    with pytest.raises(ferrule.ArgumentError, match="has 32 rows"):
        weight.rows(3, 33)
