"""The oracle is transformers' own loop over its experts, on the floats that codes stand for."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import (
    IDS,
    check_same,
    compressed_tensors,
    tiny,
    transformers_fp8,
    write_quantized,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ferrule
from ferrule.hosts.torch.experts import QuantizedExperts
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.torch import from_pretrained, quantize_model

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left")
SETTINGS = {
    "mixtral": {"num_local_experts": 11},  # So that expert 10 sorts before expert 2.
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 128, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 3, "intermediate_size": 96, "num_experts_per_tok": 2},
}


def mixture(kind, **settings):
    model = tiny(kind, experts_implementation="eager", **SETTINGS[kind] | settings)
    for name, parameter in experts_of(model).named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=4)  # Enough for gpt-oss to clamp.
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


def check_loaded(folder, wanted, device="cpu"):
    loaded = from_pretrained(folder, device=device)
    loaded.save_pretrained(folder / "again")
    for model in (loaded, from_pretrained(folder / "again", device=device)):
        assert isinstance(experts_of(model), QuantizedExperts)
        check_same(model, wanted)
    tokens = loaded.generate(IDS.to(device), max_new_tokens=2)
    assert tokens.tolist() == wanted.generate(IDS, max_new_tokens=2).tolist()
    return experts_of(loaded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "presets"),
    [
        ("mixtral", None),
        ("mixtral", {"w1": "FP8", "w2": "FP8_BLOCK", "w3": "FP8_DYNAMIC"}),
        ("qwen3_moe", {"gate_proj": "W4A16", "up_proj": "W4A16_ASYM", "down_proj": "W4A16"}),
        ("qwen3_moe", dict.fromkeys(["gate_proj", "up_proj", "down_proj"], "NVFP4")),
    ],
    ids=["fp8 blocks", "any fp8", "int4", "nvfp4"],
)
def test_a_layer_for_each_expert_is_stacked_without_loss(kind, presets, tmp_path, device):
    packing = compressed_tensors(presets) if presets else transformers_fp8((128, 128))
    wanted = write_quantized(mixture(kind), tmp_path, *packing)
    experts, floats = check_loaded(tmp_path, wanted, device), experts_of(wanted)
    for stack, matrices in [
        (experts.gate_up, floats.gate_up_proj),
        (experts.down, floats.down_proj),
    ]:
        weights = torch.from_numpy(stack.quantized_weight().dequantize())
        assert torch.equal(weights, matrices.flatten(0, 1))


def test_gpt_oss(tmp_path, device):
    def pack(name, weight):
        if not name.endswith("_proj") or weight.ndim != 3:
            return None
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks, scales = (
            torch.randint(256, (*shape, 16)).byte(),
            torch.randint(119, 123, shape).byte(),
        )
        floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, floats

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    wanted = write_quantized(mixture("gpt_oss"), tmp_path, pack, settings)
    down = check_loaded(tmp_path, wanted, device).down.quantized_weight().dequantize()
    assert torch.equal(torch.from_numpy(down), experts_of(wanted).down_proj.mT.flatten(0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "form"),
    [
        ("gpt_oss", {}, {"format": "fp8", "block": (128, 128)}),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, {"bits": 4, "group_size": 32}),
    ],
)
def test_quantize_model_converts_experts(kind, settings, form, device):
    model = mixture(kind, **settings)
    wanted, options = copy.deepcopy(model), form | {"exclude": ["lm_head", "*.self_attn"]}
    floats = experts_of(wanted)
    if kind == "gpt_oss":
        fused = floats.gate_up_proj.mT
        matrices = *fused[:, ::2], *fused[:, 1::2], *floats.down_proj.mT
    else:
        matrices = *floats.gate_up_proj.flatten(0, 1).split(128), *floats.down_proj
    for matrix in matrices:
        matrix.copy_(torch.from_numpy(ferrule.quantize(matrix.contiguous(), **form).dequantize()))
    blank = quantize_model(copy.deepcopy(model).to("meta"), **options)
    check_same(quantize_model(model, **options).to(device), wanted)

    experts_of(blank).load_state_dict(experts_of(model).state_dict(), assign=True)
    inputs = torch.randn(3, 128), torch.tensor([[0, 2], [1, 0], [2, 1]]), torch.rand(3, 2)
    compiled = torch.compile(experts_of(blank).to(device), fullgraph=True, backend="aot_eager")
    result = compiled(*(x.to(device) for x in inputs)).cpu()
    torch.testing.assert_close(result, floats(*inputs), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "form", "reason"),
    [
        ({"hidden_act": "gelu"}, {}, "its activation is not"),
        ({"moe_intermediate_size": 24}, {}, "multiples of 16"),
        ({}, {"group_size": 24}, "not 24"),
    ],
)
def test_experts_that_the_plugin_cannot_run_are_kept_by_name(settings, form, reason):
    model = mixture("qwen3_moe", **settings)
    with pytest.warns(UserWarning, match=f"mlp.experts` was kept, because .*{reason}"):
        quantize_model(model, **form)
    assert experts_of(model).down_proj.dtype == torch.float32


def test_experts_that_cannot_be_stacked_are_refused_before_they_are_read(tmp_path, monkeypatch):
    write_quantized(mixture("qwen3_moe"), tmp_path, *transformers_fp8((128, 128)))
    state, layer = load_file(file := tmp_path / "model.safetensors"), "experts.1.up_proj"
    codes = next(key for key in state if key.endswith(f"{layer}.weight"))
    fp4 = {codes: torch.zeros(128, 64).byte(), f"{codes}_scale_inv": torch.zeros(128, 4).byte()}
    monkeypatch.delattr(Stored, "read_into")
    for tensors, message in [
        ({key: x for key, x in state.items() if layer not in key}, f"{layer}` is missing"),
        (state | fp4, "differ in their format"),
    ]:
        save_file({key: x.clone() for key, x in tensors.items()}, file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
        with pytest.raises(ferrule.FileError, match=message):
            from_pretrained(tmp_path)


def test_a_saved_bias_that_the_experts_have_not_is_refused(tmp_path):
    quantize_model(mixture("qwen3_moe")).save_pretrained(tmp_path)
    bias = {"model.layers.0.mlp.experts.down.bias": torch.ones(3 * 128)}
    save_file(load_file(file := tmp_path / "model.safetensors") | bias, file)
    with pytest.raises(ferrule.FileError, match=r"has the tensor `.*experts\.down\.bias`"):
        from_pretrained(tmp_path)


class Routed(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts, self.head = experts, torch.nn.Linear(128, 8)

    def forward(self, x, ids, routing, attention_mask=None):
        self.seen = self.experts(x, ids, top_k_weights=routing)
        return self.head(self.seen)


def floats_of(experts, like):
    """transformers' module, with the weights that the codes stand for."""
    made = copy.deepcopy(like)
    gate_up, down = (
        torch.from_numpy(stack.quantized_weight().dequantize()).unflatten(
            0, (len(made.down_proj), -1)
        )
        for stack in (experts.gate_up, experts.down)
    )
    if made.is_transposed:  # gpt-oss, whose gate and up have alternate columns.
        gate_up, down = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2).mT, down.mT
    made.gate_up_proj.copy_(gate_up)
    made.down_proj.copy_(down)
    return made


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_each_expert_is_calibrated_for_its_own_tokens(kind, device):
    floats = experts_of(mixture(kind)).to(device)
    bases = torch.randn(3, 8, 128) / 3

    def tokens(basis, expert, count=600):
        x = torch.randn(count, 8) @ bases[basis]
        routing = torch.rand(count, 1) + 0.5
        return tuple(each.to(device) for each in (x, torch.full((count, 1), expert), routing))

    def converted(**options):
        return quantize_model(Routed(copy.deepcopy(floats)).to(device), 4, 32, **options)

    def error(model, inputs):
        return (floats_of(model.experts, floats)(*inputs) - floats(*inputs)).norm()

    batches = [tokens(0, 0), tokens(1, 1)]  # Expert 2 gets none.
    model, plain = converted(calibration=batches), converted(clip=True)
    swapped = converted(calibration=[tokens(1, 0), tokens(0, 1)])
    for expert in 0, 1:
        unseen = tokens(expert, expert)
        assert error(model, unseen) < 0.6 * error(plain, unseen)
        assert error(model, unseen) < 0.8 * error(swapped, unseen)
    unseen = tokens(0, 2)
    assert error(model, unseen) < 0.8 * error(plain, unseen)

    x, ids, routing = map(torch.cat, zip(batches[1], tokens(2, 2), strict=True))
    mask = (torch.arange(1200) < 600).view(2, 600)
    padded = {"x": x, "ids": ids, "routing": routing, "attention_mask": mask}
    state = converted(calibration=[batches[0], padded]).experts.state_dict()
    torch.testing.assert_close(state, model.experts.state_dict(), rtol=0, atol=0)

    # What follows the experts is calibrated on their results once they are rounded.
    model = converted(calibration=batches[:1])
    wanted = floats_of(model.experts, floats)(*batches[0])
    torch.testing.assert_close(model.seen, wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_mixture_is_calibrated(dtype, device, recwarn):
    original = mixture("mixtral", num_hidden_layers=2).to(device, dtype)
    ids = torch.randint(48, (8, 40), device=device)
    batches = [
        {"input_ids": each, "attention_mask": torch.ones_like(each)} for each in ids.split(4)
    ]
    model, plain = (
        quantize_model(
            copy.deepcopy(original), 4, 32, exclude=["lm_head", "*.self_attn"], **options
        )
        for options in ({"calibration": batches}, {"clip": True})
    )
    assert not [each for each in recwarn if "calibration" in str(each.message)]
    errors = [(each(ids).logits - original(ids).logits).abs().median() for each in (model, plain)]
    assert errors[0] < 0.9 * errors[1]
