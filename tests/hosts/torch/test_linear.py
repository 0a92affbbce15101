import copy
import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import ferrule
from ferrule.hosts.torch.instances import Instances
from ferrule.hosts.torch.operators import registered
from ferrule.torch import QuantizedLinear, operator, quantize_model

FORMATS = [{}, {"bits": 4, "group_size": 32, "symmetric": False}]
FLOAT_FORMATS = [
    {"format": "fp8"},
    {"format": "fp8", "block": "tensor"},
    {"format": "fp8", "block": (8, 64)},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(result, x, weight, bias):
    bias = None if bias is None else bias.detach().cpu().double()
    wanted = nn.functional.linear(x.cpu().double(), torch.from_numpy(weight).double(), bias)
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 2e-2}[result.dtype]
    torch.testing.assert_close(result.cpu().double(), wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("form", "bias"), [(FORMATS[0], False), (FORMATS[1], True)])
def test_a_layer_computes_with_the_rounded_weights(form, bias, device):
    linear, x = nn.Linear(75, 20, bias), torch.randn(2, 3, 75, device=device)
    rounded = ferrule.quantize(linear.weight.detach(), **form).dequantize()
    layer = QuantizedLinear.from_linear(linear.to(device), **form)
    for each in (x, x.transpose(0, 1), x[:0]):
        check(layer(each), each, rounded, linear.bias)


@pytest.mark.parametrize("form", FLOAT_FORMATS, ids=str)
def test_a_model_takes_fp8_and_fp4_weights(form, device):
    model, x = nn.Sequential(nn.Linear(75, 20)), torch.randn(3, 75, device=device)
    rounded = ferrule.quantize(model[0].weight.detach(), **form).dequantize()
    blank = quantize_model(copy.deepcopy(model).to("meta"), **form)
    state = safetensors.torch.save(quantize_model(model, **form).state_dict())
    blank.load_state_dict(safetensors.torch.load(state), assign=True)
    assert np.array_equal(blank.to(device)[0].quantized_weight().dequantize(), rounded)
    runs = [blank]
    if form["format"] == "nvfp4":
        runs.append(torch.compile(blank, fullgraph=True, backend="aot_eager"))
        runs.append(torch.export.export(blank, (x,)).module())
    for run in runs:
        check(run(x), x, rounded, model[0].bias)


def test_the_matmul_passes_opcheck(device):
    layer = QuantizedLinear.from_linear(nn.Linear(64, 8), **FORMATS[1]).to(device)
    x = torch.ones(3, 64, device=device)
    tensors = x, layer.weight, layer.scales, layer.bias, layer.zero_points
    fields = {"bits": 4, "group_size": 32, "in_features": 64, "beta": 1.0}
    torch.library.opcheck(operator("QuantizedMatmulPlugin"), tensors, fields)


def test_tracers_and_the_profiler_see_the_operator():
    layer, x = QuantizedLinear(32, 4), torch.ones(1, 32)
    for graph in (make_fx(layer)(x), torch.fx.symbolic_trace(nn.Sequential(layer))):
        assert "ferrule.QuantizedMatmulPlugin" in graph.code
    with torch.autograd.profiler.profile() as profile:
        layer(x)
    assert "ferrule::QuantizedMatmulPlugin" in [event.name for event in profile.function_events]
    assert layer(x.requires_grad_()).requires_grad


def test_casting_leaves_the_weights_exact(device):
    layer = QuantizedLinear.from_linear(nn.Linear(64, 16))
    before = layer.quantized_weight().dequantize()
    layer.type(torch.float16).to(device, torch.bfloat16)
    assert np.array_equal(layer.quantized_weight().dequantize(), before)
    assert (layer.bias.dtype, layer.scales.device.type) == (torch.bfloat16, device)
    x = torch.randn(3, 64, dtype=torch.bfloat16, device=device)
    check(layer(x), x, before, layer.bias)


@pytest.mark.parametrize("form", FORMATS)
def test_a_layer_is_copied_saved_and_loaded(form, device):
    layer = QuantizedLinear.from_linear(nn.Linear(64, 16), **form).to(device)
    x = torch.randn(3, 64, device=device)
    wanted, state = layer(x), safetensors.torch.load(safetensors.torch.save(layer.state_dict()))

    blank = QuantizedLinear(64, 16, **form, device=device)
    assert not blank(x).any()
    blank.load_state_dict(state)
    with torch.inference_mode():
        assigned = QuantizedLinear(64, 16, **form, device="meta")
        assigned.load_state_dict({k: v.clone() for k, v in state.items()}, assign=True)
        assigned.to(device)
    emptied = QuantizedLinear(64, 16, **form, device="meta").to_empty(device=device)
    emptied.load_state_dict(state)
    copied = copy.deepcopy(layer)
    layer.scales.zero_()
    for other in (blank, assigned, emptied, copied):
        assert not other.weight.is_inference()
        assert torch.equal(other(x), wanted)
    assert torch.equal(layer(input=x), layer.bias.expand(3, 16))


def test_a_checkpoint_of_another_kind_is_refused():
    layer = QuantizedLinear(64, 16)
    with pytest.raises(RuntimeError, match=r"weight must be torch\.int8, but is torch\.float32"):
        layer.load_state_dict(nn.Linear(64, 16).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict(QuantizedLinear(64, 16, bits=4).state_dict())
    fp8 = QuantizedLinear(64, 16, format="fp8")
    for one, other, message in [(layer, fp8, "holds fp8"), (fp8, layer, "holds integers, not fp8")]:
        with pytest.raises(RuntimeError, match=message):
            one.load_state_dict(other.state_dict(), strict=False)


def test_group_sizes_that_give_the_same_shapes_are_told_apart():
    odd, usual = (QuantizedLinear(96, 8, group_size=size) for size in (48, 64))
    assert usual.state_dict().keys() == {"weight", "scales", "bias"}
    odd.load_state_dict(odd.state_dict())
    with pytest.raises(RuntimeError, match="holds int8, group_size=48, not int8, group_size=64"):
        usual.load_state_dict(odd.state_dict())
    with pytest.warns(UserWarning, match="If it was saved with groups of 64"):
        odd.load_state_dict(usual.state_dict())


def test_a_state_keeps_how_activations_are_rounded():
    saved = QuantizedLinear(128, 16).round_activations("int8", 0.1)
    saved._pinned_tactic = 3
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    for activations in None, "int8":
        layer = QuantizedLinear(128, 16).round_activations(activations)
        for each in state, QuantizedLinear(128, 16).state_dict():  # The second says nothing.
            layer.load_state_dict(each)
            assert (layer.activations, layer.activation_scale) == ("int8", 0.1)
        assert layer._pinned_tactic == 3
    with pytest.raises(RuntimeError, match="activations is"):
        layer.load_state_dict(state | {"activations": state["activations"][:5]})


def test_one_scale_and_an_input_order_are_kept():
    codes, order = np.arange(-6, 6).reshape(3, 4), [2, 0, 3, 1]
    layer = QuantizedLinear.from_weight(ferrule.QuantizedWeight(codes, 0.5, input_order=order))
    loaded, x = QuantizedLinear(4, 3, bias=False), torch.tensor([1.0, 10, 100, 1000])
    loaded.load_state_dict(layer.state_dict())
    loaded.type(torch.float32)
    assert loaded(x).tolist() == (codes @ [100, 1, 1000, 10] / 2).tolist()
    with pytest.raises(ferrule.ArgumentError, match="last axis of 4"):
        loaded(torch.ones(5))


def small_model():
    shared = nn.Linear(32, 32)
    inner = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    return nn.Sequential(shared, nn.ReLU(), shared, inner, nn.Linear(32, 5)).eval()


def test_one_call_converts_a_model():
    model, x = small_model(), torch.randn(4, 32)
    wanted = model(x)
    assert quantize_model(model, exclude="3") is model
    kinds = [type(layer) for layer in (model[0], model[3][0], model[4])]
    assert kinds == [QuantizedLinear, nn.Linear, QuantizedLinear]
    assert model[0] is model[2]
    assert not model[0].training
    assert 0 < (model(x) - wanted).abs().max() < 0.01


def test_activations_are_rounded_only_on_request():
    model, x = nn.Sequential(nn.Linear(128, 16)), torch.randn(4, 128)
    rounded = quantize_model(copy.deepcopy(model), int8_activations=True)(x)
    assert 1e-4 < (rounded - quantize_model(model)(x)).abs().max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("form", [{"format": "int8"}, {"format": "fp8", "block": (128, 128)}])
def test_a_model_takes_8_bit_activations(form, device):
    model, x = nn.Sequential(nn.Linear(256, 16)), torch.randn(4, 256)
    weight, kind = ferrule.quantize(model[0].weight.detach(), **form), form["format"]
    (layer,) = quantize_model(model, **form, activations=kind).to(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for options in [(kind, None), (kind, 0.5), (None, None)]:
        wanted = ferrule.ops.quantized_matmul(
            x.to(device), weight, layer.bias, activations=options[0], activation_scale=options[1]
        )
        if options != (kind, None):
            layer.round_activations(*options)
        assert all(torch.equal(run(x.to(device)), wanted) for run in (model, compiled))
    with pytest.raises(ferrule.ArgumentError, match="call the layer's round_activations"):
        layer.activations = kind


def test_a_model_on_meta_takes_a_quantized_state_dict():
    model, x = quantize_model(small_model(), 4, 16), torch.randn(4, 32)
    with torch.device("meta"):
        blank = quantize_model(small_model(), 4, 16)
    blank.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(blank(x), model(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:.*left 50.0%")
def test_the_fused_transformer_encoder_calls_its_converted_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 32), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        wanted = model(x, src_key_padding_mask=padding)
        result = quantize_model(model)(x, src_key_padding_mask=padding)
    assert 0 < (result - wanted)[~padding].abs().max() < 0.02


def test_a_refused_model_is_left_as_it_was():
    model = small_model()
    model[4].weight.data[0, 0] = float("nan")
    for call, message in [
        (lambda: quantize_model(model), "`4` is not finite"),
        (lambda: quantize_model(model, exclude=["head"]), "matches no module"),
        (lambda: quantize_model(model, bits=3), "bits is 8 or 4"),
        (lambda: quantize_model(model, 4, activations="fp8"), "need fp8 weights"),
        (lambda: quantize_model(model[0]), "from_linear"),
    ]:
        with pytest.raises(ferrule.ArgumentError, match=message):
            call()
    assert type(model[0]) is nn.Linear


def test_a_converted_model_compiles_and_exports(device):
    model = quantize_model(small_model()).to(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    example, rows = (torch.ones(2, 32, device=device),), [{0: torch.export.Dim("rows")}]
    program = torch.export.export(model, example, dynamic_shapes=rows)
    torch.export.save(program, file := io.BytesIO())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for run in (compiled, torch.export.load(file).module()):
        for rows in (2, 9):
            x = torch.randn(rows, 32, device=device)
            torch.testing.assert_close(run(x), model(x))


@pytest.mark.gpu
def test_compiling_with_cuda_graphs_captures_the_layers(monkeypatch):
    torch.compiler.reset()
    model = quantize_model(small_model()).cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(3):
            compiled(torch.randn(2, 32, device="cuda"))
        x = torch.randn(2, 32, device="cuda")
        wanted = model(x)
        monkeypatch.delattr(Instances, "find")  # A replay runs no Python of ours.
        torch.testing.assert_close(compiled(x), wanted)


@pytest.mark.gpu
def test_the_gpu_holds_the_codes_once_and_only_while_the_layer_is_there():
    layer = QuantizedLinear(4096, 4096)
    before = torch.cuda.memory_allocated()
    layer.cuda()(torch.ones(1, 4096, device="cuda"))
    assert torch.cuda.memory_allocated() - before < layer.weight.nbytes // 100
    families = registered[layer._key]._instances._families
    assert any(layer.weight.data_ptr() in place for place in families)
    layer.cpu()
    assert not any(layer.weight.data_ptr() in place for place in families)
