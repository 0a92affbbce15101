"""Whole transformers models. The oracle is transformers, on floats that each library decodes."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    IDS,
    SIZES,
    check_same,
    compressed_tensors,
    edit_config,
    tiny,
    transformers_fp8,
    write_quantized,
)

import ferrule
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.torch import QuantizedLinear, from_pretrained, quantize_model

LAYERS = Path(__file__).parents[2] / "ops" / "checkpoints"
pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left")


def check_weights(model, wanted, count):
    layers = {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    assert len(layers) == count
    for name, layer in layers.items():
        weights = torch.from_numpy(layer.quantized_weight().dequantize())
        assert torch.equal(weights, wanted.get_submodule(name).weight)


@pytest.mark.parametrize("name", ["gptq-4-act-order", "awq-4", "modelopt-fp8", "modelopt-nvfp4"])
def test_a_model_generates_with_a_layer_that_its_library_packed(name, tmp_path, device):
    parts = {key[2:]: x for key, x in load_file(LAYERS / name / "model.safetensors").items()}
    floats = torch.from_numpy(np.load(LAYERS / name / "expected.npy")).float()
    parts.pop("bias", None)
    settings = json.loads((LAYERS / name / "config.json").read_text())["quantization_config"]
    model = tiny(hidden_size=96, intermediate_size=32, tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 3
    wanted = write_quantized(
        model, tmp_path, lambda layer, _: "up_proj" in layer and (parts, floats), settings
    )
    if name == "modelopt-fp8":  # Its older releases write only this file.
        shutil.copy(LAYERS / name / "hf_quant_config.json", tmp_path)
        edit_config(tmp_path, quantization_config=None)
    loaded = from_pretrained(tmp_path, device=device)
    check_weights(loaded, wanted, 1)
    check_same(loaded, wanted)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generate(IDS.to(device)).tolist() == wanted.generate(IDS).tolist()


def test_the_divisor_of_nvfp4_is_kept_through_casts_slices_and_saving(tmp_path):
    wanted = write_quantized(tiny(), tmp_path, *compressed_tensors({"up_proj": "NVFP4"}))
    floats = wanted.get_submodule(UP).weight.detach().numpy()
    weight = ferrule.QuantizedWeight.load(tmp_path, UP)
    assert np.array_equal(weight.rows(3, 9).columns(16, 48).dequantize(), floats[3:9, 16:48])
    from_pretrained(tmp_path).bfloat16().save_pretrained(tmp_path / "again")
    check_weights(loaded := from_pretrained(tmp_path / "again"), wanted, 1)
    layer = loaded.get_submodule(UP)
    layer.scales *= 2
    np.testing.assert_allclose(layer.quantized_weight().dequantize(), 2 * floats, rtol=1e-6)
    layer.load_state_dict(QuantizedLinear(128, 256, False, format="nvfp4").state_dict())
    assert layer.quantized_weight().global_divisor is None


@pytest.mark.slow
def test_each_layer_may_have_a_format_of_its_own(tmp_path, device):
    presets = {"q_proj": "FP8", "k_proj": "FP8_DYNAMIC", "v_proj": "W8A8", "o_proj": "NVFP4"}
    presets |= {"gate_proj": "MXFP4", "up_proj": "FP8_BLOCK", "down_proj": "W4A16_ASYM"}
    wanted = write_quantized(tiny(), tmp_path, *compressed_tensors(presets))
    loaded = from_pretrained(tmp_path, device=device)
    check_weights(loaded, wanted, 7)
    check_same(loaded, wanted)
    loaded.save_pretrained(tmp_path / "again", max_shard_size="100KB")
    assert len(list(tmp_path.glob("again/*.safetensors"))) > 1
    check_weights(from_pretrained(tmp_path / "again"), wanted, 7)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "preset"), [("llama", "W8A16"), ("gemma", "W4A16_ASYM")])
def test_a_packed_embedding_also_serves_the_head_that_is_tied_to_it(kind, preset, tmp_path, device):
    model = tiny(kind, tie_word_embeddings=True)
    wanted = write_quantized(model, tmp_path, *compressed_tensors({"embed_tokens": preset}))
    from_pretrained(tmp_path, device=device).save_pretrained(tmp_path / "again")
    for folder in tmp_path, tmp_path / "again":
        check_weights(loaded := from_pretrained(folder, device=device), wanted, 1)
        check_same(loaded, wanted)
    table, floats = loaded.get_input_embeddings().cpu(), wanted.get_input_embeddings()
    assert torch.equal(torch.compile(table, fullgraph=True, backend="eager")(IDS), floats(IDS))
    assert torch.equal(table.bfloat16()(IDS), floats.bfloat16()(IDS))


@pytest.mark.slow
def test_a_nested_config_and_the_names_of_an_older_release(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        text_config=SIZES | {"model_type": "llama"},
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
    )
    pack, settings = transformers_fp8((128, 128))
    wanted = write_quantized(
        transformers.LlavaForConditionalGeneration(config),
        tmp_path,
        lambda name, weight: name.startswith("language_model.model") and pack(name, weight),
        None,
    )
    edit_config(
        tmp_path, text_config=config.text_config.to_dict() | {"quantization_config": settings}
    )
    loaded = from_pretrained(tmp_path, attn_implementation="eager")
    assert loaded.model.language_model.config._attn_implementation == "eager"
    loaded.save_pretrained(tmp_path / "again")
    for model in (loaded, from_pretrained(tmp_path / "again")):
        check_weights(model, wanted, 7)
        check_same(model, wanted)


def test_float_experts_are_stacked_and_a_router_is_expanded(tmp_path):
    model = tiny("mixtral", num_local_experts=11, intermediate_size=16)
    wanted = write_quantized(
        model, tmp_path, *compressed_tensors({"q_proj": "W8A16", ".gate": "W8A16"})
    )
    check_same(from_pretrained(tmp_path, experts_implementation="eager"), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "form"),
    [
        ("llama", {"tie_word_embeddings": True}, {"bits": 4, "group_size": 48, "symmetric": False}),
        ("gpt2", {}, {"int8_activations": True}),
        ("qwen2", {}, {"format": "fp8", "block": (128, 128), "exclude": "lm_head"}),
    ],
)
def test_a_model_that_ferrule_quantized_saves_and_loads(kind, settings, form, tmp_path):
    model = quantize_model(tiny(kind, **settings), **form)
    layer = next(each for each in model.modules() if isinstance(each, QuantizedLinear))
    layer._pinned_tactic, layer.int8_activations = 0, False
    assert not hasattr(model.config, "quantization_config")  # A float model may share it.
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert not loaded.training
    assert from_pretrained(tmp_path, dtype="bfloat16").dtype == torch.bfloat16


@pytest.mark.slow
def test_saving_does_not_rearrange_codes_and_a_part_may_be_converted(tmp_path):
    # transformers stores this model's q, k and v as one tensor.
    fused = transformers.NomicBertModel(transformers.NomicBertConfig(**SIZES, pad_token_id=0))
    headless = tiny("gpt_neox")
    for model, part in [(fused, fused), (headless, headless.base_model)]:
        quantize_model(part)
        model.save_pretrained(tmp_path)
        state = from_pretrained(tmp_path).state_dict()
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)


def test_a_wrapped_model_and_its_parts_can_be_saved(tmp_path):
    quantize_model(torch.nn.ModuleDict({"inner": (model := tiny())}))
    for part in model.base_model, model:
        part.save_pretrained(tmp_path)
        state = from_pretrained(tmp_path).state_dict()
        torch.testing.assert_close(state, part.state_dict(), rtol=0, atol=0)


def test_a_model_may_be_saved_over_another_checkpoint(tmp_path):
    for format, size in ("int8", "50KB"), ("fp8", "1GB"), ("int4", "50KB"):
        model = quantize_model(tiny(), format=format)
        model.save_pretrained(tmp_path, max_shard_size=size)
        state = from_pretrained(tmp_path).state_dict()
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    write_quantized(tiny(), folder := tmp_path_factory.mktemp("fp8"), *transformers_fp8((128, 128)))
    return folder


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "by 'bitsandbytes'"),
        ({"architectures": ["MyModel"]}, {}, "has MyModel, but must name a model"),
        ({"model_type": "mine"}, {}, "cannot read the config"),
        ({"intermediate_size": 128}, {}, r"proj` is \(128, 128\) in the model"),
        ({}, {f"{UP}.pre_quant_scale": torch.ones(128)}, "`pre_quant_scale`"),
        ({}, {f"{UP}.weight_scale_inv": None}, "float8_e4m3fn in .* no scales"),
        ({}, {"model.norm.weight": None}, "lacks 1 of the model's tensors, such as model.norm"),
        ({}, {"norm.weight": torch.ones(128)}, "would both be `model.norm.weight`"),
    ],
)
def test_a_checkpoint_is_refused_before_its_weights_are_read(
    fp8, config, tensors, message, tmp_path, monkeypatch
):
    shutil.copy(fp8 / "config.json", tmp_path)
    edit_config(tmp_path, **config)
    state = load_file(fp8 / "model.safetensors") | tensors
    save_file({k: x for k, x in state.items() if x is not None}, tmp_path / "model.safetensors")
    monkeypatch.delattr(Stored, "read_into")
    with pytest.raises(ferrule.FileError, match=message):
        from_pretrained(tmp_path)


def test_a_saved_model_must_agree_with_its_settings(tmp_path):
    quantize_model(tiny(), format="fp8").save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (group,) = settings["quantized_layers"]
    for change, message in [
        ({"version": 2}, "`version` 2"),
        ({"quantized_layers": [group | {"rotate": True}]}, "may have format"),
        ({"quantized_layers": [group | {"format": "mxfp4"}]}, r"is torch.int8 of shape \(128, 64"),
        ({"quantized_layers": [group | {"format": "int8"}]}, "holds fp8"),
    ]:
        edit_config(tmp_path, quantization_config=settings | change)
        with pytest.raises(ferrule.FileError, match=message):
            from_pretrained(tmp_path)


def test_activations_are_rounded_on_request_where_the_weights_allow(tmp_path):
    pack, settings = compressed_tensors({"q_proj": "FP8", "k_proj": "FP8", "v_proj": "W4A16"})
    write_quantized(tiny(), tmp_path, pack, settings)
    stored = {"model.layers.0.self_attn.q_proj.input_scale": torch.tensor([0.25]).bfloat16()}
    save_file(load_file(file := tmp_path / "model.safetensors") | stored, file)
    save_file(stored, tmp_path / "consolidated.safetensors")
    model = from_pretrained(tmp_path, activations="fp8")
    model.model.layers[0].self_attn.k_proj.round_activations("fp8", "group")
    model.save_pretrained(tmp_path / "again")
    saved = [("fp8", 0.25), ("fp8", "group"), (None, None)]
    for folder, activations, wanted in [
        (tmp_path, None, [(None, None)] * 3),
        (tmp_path / "again", None, saved),
        (tmp_path / "again", "fp8", saved),
    ]:
        model = from_pretrained(folder, activations=activations)
        layers = [m for m in model.modules() if isinstance(m, QuantizedLinear)]
        assert [(layer.activations, layer.activation_scale) for layer in layers] == wanted


def test_mistaken_arguments_are_explained(fp8):
    for path, options, message in [
        (fp8 / "floats", {}, "no quantized layers"),
        (fp8 / "absent", {}, "not a folder"),
        (fp8, {"dtype": torch.int8}, "dtype is one of"),
        (fp8, {"trust_remote_code": True}, "runs no code"),
        (fp8, {"activations": "int8"}, "no layer .* need int8 weights"),
        (fp8, {"device": "gpu"}, "the device 'gpu'"),
        (fp8, {"device_map": "auto"}, "`device_map` is not an option"),
    ]:
        with pytest.raises(ferrule.FerruleError, match=message):
            from_pretrained(path, **options)


def test_a_name_is_fetched_from_the_hub_with_its_settings_first(fp8, monkeypatch):
    asked = []

    def download(name, revision, allow_patterns, **_):
        asked.append((revision, "*.safetensors" in allow_patterns))
        return {"acme/fp8": fp8, "acme/floats": fp8 / "floats"}[name]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(ferrule.FileError, match="acme/floats is not quantized"):
        from_pretrained("acme/floats")
    assert from_pretrained("acme/fp8", revision="v2").name_or_path == "acme/fp8"
    assert asked == [(None, False), ("v2", False), ("v2", True)]


def test_an_index_on_the_hub_may_outlive_its_shards(fp8, tmp_path, monkeypatch):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    def download(name, allow_patterns, **_):
        for file in (file for pattern in allow_patterns for file in fp8.glob(pattern)):
            shutil.copy(file, tmp_path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    check_same(from_pretrained("acme/fp8"), from_pretrained(fp8))
