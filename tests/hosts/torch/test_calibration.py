"""`quantize_model(..., calibration=batches)`."""

import copy
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ferrule
from ferrule.quantization.formats import scheme_of
from ferrule.quantization.gptq import calibrated
from ferrule.torch import QuantizedLinear, quantize_model

K = 32


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(60, 6) @ torch.randn(6, K)


def assert_rounded_for(layer, original, x):
    expected = calibrated(original.weight.detach().numpy(), scheme_of(4, 16), (x.T @ x).numpy())
    assert (layer.quantized_weight().codes == expected.codes).mean() > 0.98


def output_of(layer, x):
    return x @ torch.from_numpy(layer.quantized_weight().dequantize()).T + layer.bias


class Backwards(nn.Module):
    """Its layers run in another order than they were defined in."""

    def __init__(self):
        super().__init__()
        self.second, self.dropout, self.first = nn.Linear(K, 8), nn.Dropout(), nn.Linear(K, K)
        self.config = SimpleNamespace(use_cache=True)

    def forward(self, x, attention_mask=None):
        assert not self.config.use_cache
        with torch.autocast("cpu", enabled=False):
            hidden = self.first(x)
            assert not torch.is_autocast_enabled("cpu")
        assert torch.is_autocast_enabled("cpu")
        return self.second(self.dropout(hidden.relu()) + x)


def test_each_layer_is_rounded_for_what_the_rounded_ones_before_it_give(x):
    original = Backwards()
    padded = {
        "x": torch.cat([x[40:], torch.randn(9, K) * 50]),
        "attention_mask": torch.arange(29) < 20,
    }
    with torch.autocast("cpu"):
        batches = iter([x[:20].view(2, 10, K), (x[20:40],), padded])
        model = quantize_model(copy.deepcopy(original), 4, 16, calibration=batches)
        assert torch.is_autocast_enabled("cpu")
    assert_rounded_for(model.first, original.first, x)
    assert_rounded_for(model.second, original.second, output_of(model.first, x).relu() + x)
    assert model.first.input_order is None
    assert (model.dropout.training, model.config.use_cache, torch.is_grad_enabled()) == (True,) * 3


class Flattening(nn.Sequential):
    def forward(self, x, attention_mask):
        return self[0](x.flatten(0, 1))


def test_padding_is_left_out_of_a_flattened_batch(x):
    original = Flattening(nn.Linear(K, K))
    padded = torch.cat([x.view(2, 30, K), torch.randn(2, 9, K) * 50], dim=1)
    batch = {"x": padded, "attention_mask": (torch.arange(39) < 30).expand(2, 39)}
    model = quantize_model(copy.deepcopy(original), 4, 16, calibration=[batch])
    assert_rounded_for(model[0], original[0], x)
    with pytest.warns(UserWarning, match="did not reach 1 of the layers"):
        quantize_model(original, calibration=[batch | {"attention_mask": torch.zeros(2, 39)}])


class Latent(nn.Sequential):
    def forward(self, x, **masks):
        return self[0](x[:, None])


@pytest.mark.parametrize(
    ("decoder", "count"),
    [
        ({}, 10),
        ({"decoder_attention_mask": (torch.arange(30) < 20).expand(2, 30)}, 20),
        ({"decoder_attention_mask": torch.ones(2, 7)}, 10),
        ({"decoder_input_ids": torch.zeros(2, 30)}, 30),
        ({"labels": torch.where(torch.arange(30) < 20, 0, -100).expand(2, 30)}, 20),
    ],
)
def test_an_encoders_mask_drops_none_of_a_decoders_tokens(decoder, count, x):
    original, x = Latent(nn.Linear(K, K)), x.view(2, 30, K)
    original.config = SimpleNamespace(is_encoder_decoder=True)
    batch = {"x": x, "attention_mask": (torch.arange(30) < 10).expand(2, 30), **decoder}
    model = quantize_model(copy.deepcopy(original), 4, 16, calibration=[batch])
    assert_rounded_for(model[0], original[0], x[:, :count].flatten(0, 1))


def test_a_mode_that_the_model_enters_does_not_leak(x):
    class Exiting(nn.Sequential):
        @torch.inference_mode()
        def forward(self, x, depth):
            for layer in list(self)[:depth]:
                x = layer(x)

    quantize_model(Exiting(nn.Linear(K, K), nn.Linear(K, K)), calibration=[(x, 1), (x, 2)])
    assert not torch.is_inference_mode_enabled()


class Experts(nn.ModuleList):
    def forward(self, x, choice):
        return self[-1](self[choice](x))


def test_batches_that_part_meet_again(x):
    original = Experts(nn.Linear(K, K) for _ in range(4))
    with pytest.warns(UserWarning, match="did not reach 1 of the layers, such as `2`"):
        model = quantize_model(
            copy.deepcopy(original), 4, 16, calibration=[(x[:30], 1), (x[30:], 0), (x[:0], 2)]
        )
    assert_rounded_for(model[0], original[0], x[30:])
    hidden = torch.cat([output_of(model[1], x[:30]), output_of(model[0], x[30:])])
    assert_rounded_for(model[3], original[3], hidden)
    nearest = ferrule.quantize(original[2].weight, 4, 16)
    assert np.array_equal(model[2].quantized_weight().codes, nearest.codes)


def test_each_layer_runs_once_and_few_activations_are_held(x):
    seen, alive = [], []

    class Watch(nn.Module):
        def forward(self, x):
            seen.append(weakref.ref(x))
            alive.append(sum(each() is not None for each in seen))
            return x

    model = nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(K, K), Watch())))
    quantize_model(model, format="nvfp4", calibration=x.split(20))
    assert (len(seen), max(alive)) == (8 * 3, 3)


def test_the_layers_of_a_fused_encoder_are_reached(x):
    model = nn.TransformerEncoderLayer(K, 2, K, batch_first=True)
    plain = quantize_model(copy.deepcopy(model), 4, exclude="self_attn", clip=True)
    quantize_model(model, 4, exclude="self_attn", calibration=[x[None]])
    assert not torch.equal(model.linear2.weight, plain.linear2.weight)
    assert torch.backends.mha.get_fastpath_enabled()


def test_clip_searches_the_scales():
    layer = nn.Linear(K, K)
    expected = ferrule.quantize(layer.weight, 4, clip=True)
    weight = quantize_model(nn.Sequential(layer), 4, clip=True)[0].quantized_weight()
    assert np.array_equal(weight.dequantize(), expected.dequantize())


@pytest.mark.parametrize(
    ("batches", "kind", "message"),
    [
        ([], ferrule.ArgumentError, "has no batches"),
        (torch.ones(2, K), ferrule.ArgumentError, r"calibration=\[batch\]"),
        ([np.ones((2, K))], ferrule.ArgumentError, "`0` takes a tensor, but .* ndarray"),
        ([torch.ones(2, 5)], ferrule.ArgumentError, "`0` takes 32 features"),
        ([torch.full((2, K), torch.nan)], ferrule.ArgumentError, "`0` cannot be calibrated"),
        ([torch.ones(2, K), torch.ones(3, K)], RuntimeError, "batch 1 of `calibration`"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(batches, kind, message):
    model = nn.Sequential(nn.Linear(K, K), nn.Unflatten(0, (2, 1)), nn.Linear(K, K))
    before = model(torch.ones(2, K))
    with pytest.raises(kind, match=message):
        quantize_model(model, 4, calibration=batches)
    assert not any(isinstance(each, QuantizedLinear) or "forward" in vars(each) for each in model)
    assert torch.equal(model(torch.ones(2, K)), before)
    assert model.training
    assert torch.is_grad_enabled()


@pytest.mark.gpu
def test_a_model_on_a_gpu(x):
    original = nn.Sequential(nn.Linear(K, K), nn.ReLU(), nn.Linear(K, K)).to("cuda", torch.bfloat16)
    x = x.to("cuda", torch.bfloat16)
    plain = quantize_model(copy.deepcopy(original), 4, 16)
    with torch.inference_mode():
        model = quantize_model(copy.deepcopy(original), 4, 16, calibration=x.split(20))
        assert (model(x) - original(x)).norm() < (plain(x) - original(x)).norm() / 2
