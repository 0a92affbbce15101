"""Converting a model keeps what it computes, or says by name what stands in the way."""

import copy
import json
import logging
import warnings
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import ferrule
from ferrule.torch import QuantizedLinear, ShardedLinear, load_quantized, quantize_model

ONES = torch.ones(32)


def ones(rows=1, kind=nn.Linear):
    layer = kind(32, rows, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def test_a_layer_with_hooks_keeps_them():
    model = named(head=ones(), rest=nn.Identity())
    model.head.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    model.head.register_forward_hook(lambda _, inputs, y: y + 100)
    with pytest.warns(UserWarning, match=r"100\.0%.*`head` was kept, because it has a forward pre"):
        assert quantize_model(model)(ONES).item() == 164
    hooked = QuantizedLinear(32, 1)
    hooked.register_forward_pre_hook(print)
    for convert in (QuantizedLinear.from_linear, lambda _: ShardedLinear(hooked, "rows")):
        with pytest.raises(ferrule.ArgumentError, match="it has a forward pre-hook"):
            convert(model.head)


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def nothing(*_):
    return None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.register_forward_hook(nothing, with_kwargs=True), "forward hook"),
        (lambda m: m.register_full_backward_hook(nothing), "backward hook"),
        (lambda m: m.register_full_backward_pre_hook(nothing), "backward pre-hook"),
        (lambda m: m.register_state_dict_pre_hook(nothing), "state_dict hook"),
        (lambda m: m.register_state_dict_post_hook(nothing), "state_dict hook"),
        (lambda m: m.register_load_state_dict_pre_hook(nothing), "load_state_dict hook"),
        (lambda m: m.register_load_state_dict_post_hook(nothing), "load_state_dict hook"),
        (lambda m: setattr(m, "forward", torch.neg), "`forward` has been replaced"),
        (lambda m: setattr(m, "__class__", Negated), "Negated"),
        (parametrizations.weight_norm, "parametrization"),
        (lambda m: m.register_buffer("gain", ONES), "`gain`"),
        (lambda m: m.add_module("adapter", nn.PReLU()), "`adapter`"),
    ],
)
def test_a_layer_that_does_more_is_kept_by_name(change, reason):
    model = named(plain=ones(32), odd=ones(32))
    change(odd := model.odd)
    with warnings.catch_warnings(action="error"):
        quantize_model(named(plain=ones(32), odd=odd), exclude="odd")
    with pytest.warns(UserWarning, match=rf"50\.\d%.*`odd` was kept, because .*{reason}"):
        quantize_model(model)
    assert (type(model.plain), model.odd) == (QuantizedLinear, odd)


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm`")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: prune.l1_unstructured(prune.l1_unstructured(m, "bias", 0.5), "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
    ],
)
def test_a_reparametrized_weight_is_rounded_as_it_is_now(wrap):
    torch.manual_seed(0)
    layer = wrap(nn.Linear(32, 8)).eval()
    with torch.no_grad():  # As loading does, which leaves `weight` stale until the next call.
        for parameter in layer.parameters():
            parameter.mul_(-3)
    converted = QuantizedLinear.from_linear(layer)(ONES)
    wanted = layer(ONES).detach()
    torch.testing.assert_close(converted, wanted, rtol=0, atol=0.02 * wanted.abs().max())
    if type(layer) is nn.Linear:
        assert torch.equal(quantize_model(named(layer=layer))(ONES), converted)


def test_one_layer_with_a_forward_of_its_own_is_refused():
    with pytest.raises(ferrule.ArgumentError, match="Negated, which has a `forward` of its own"):
        QuantizedLinear.from_linear(ones(kind=Negated))


def test_the_share_that_is_left_is_reported(caplog):
    model = named(router=ones(32), experts=nn.Module())
    model.experts.down = nn.Parameter(torch.ones(3, 32, 32))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match=r"left 75\.0% .* such as `experts\.down`"):
            quantize_model(model)
        assert type(model.router) is nn.Linear
        with caplog.at_level(logging.INFO, "ferrule"):
            quantize_model(model, exclude="experts")
    assert "left 75.0% of the weights alone" in caplog.text


def test_a_tied_weight_stays_for_its_other_user_and_cannot_be_tied_again():
    model = named(embedding=nn.Embedding(4, 32), head=ones(4))
    model.embedding.weight = model.head.weight
    with pytest.warns(UserWarning, match=r"50\.0%.*`embedding\.weight`"):
        quantize_model(model)
    with pytest.raises(ferrule.ArgumentError, match="`head` holds int8 codes"):
        model.head.weight = model.embedding.weight
    assert model(torch.tensor(2)).tolist() == pytest.approx([32] * 4)


class Reader(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layers, self.use = nn.ModuleList([ones()]), use

    def forward(self, x):
        return self.use(self.layers[0], x)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer, x: x @ layer.weight.T.to(x.dtype),
        lambda layer, x: x * layer.weight,
        lambda layer, x: layer.weight[0] * x,
        lambda layer, x: nn.functional.linear(x, weight=layer.weight),
        lambda layer, x: torch.cat([layer.weight, x[None]]),
        lambda layer, x: layer(x.type_as(layer.weight)),
    ],
)
def test_a_model_that_reads_a_weight_does_not_get_the_codes(use):
    model = quantize_model(Reader(use))
    for run in (model, model.forward, copy.deepcopy(model)):
        with pytest.raises(ferrule.ArgumentError, match=r"reads `layers\.0\.weight`"):
            run(ONES)
    assert model.layers[0].weight.tolist() == [[127] * 32]


def test_a_hook_that_reads_a_weight_does_not_get_the_codes():
    model = named(head=ones())
    model.register_forward_hook(lambda model, _, y: y + model.head.weight.sum())
    with pytest.raises(ferrule.ArgumentError, match=r"reads `head\.weight`"):
        quantize_model(model)(ONES)


def test_layers_whose_class_is_patched_are_kept(monkeypatch):
    forward = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: forward(layer, x) + 100)
    with pytest.warns(UserWarning, match="the `forward` of the class Linear has been replaced"):
        assert quantize_model(named(head=ones()))(ONES).item() == 132


def test_a_layers_own_attributes_stay():
    model = Reader(lambda layer, x: layer(x) * getattr(layer, "gain", 1))
    model.layers[0].gain = 3
    assert quantize_model(model)(ONES).item() == pytest.approx(96)


def test_a_model_may_ask_what_a_weight_was_like():
    def use(layer, x):
        weight = layer.weight
        return layer(x.to(weight.device, weight.dtype)) + weight.new_ones(weight.shape[0])

    model = quantize_model(Reader(use))
    for run in (model, torch.compile(model, backend="eager", fullgraph=True)):
        assert run(ONES.double() / 2).item() == pytest.approx(17)
    assert torch.export.export(model, (ONES,)).module()(2 * ONES).item() == pytest.approx(65)
    assert model.bfloat16()(ONES).dtype == torch.bfloat16


def awq(folder, scales, **others):
    """A checkpoint of 32 x 32 layers by name, whose weights all equal the layer's scale."""
    for name, scale in scales.items():
        others[f"{name}.qweight"] = torch.full((32, 4), 0x11111111, dtype=torch.int32)
        others[f"{name}.qzeros"] = torch.zeros(1, 4, dtype=torch.int32)
        others[f"{name}.scales"] = torch.full((1, 32), float(scale))
    save_file(others, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "awq"}})
    )
    return folder


def mlp():
    return named(mlp=named(up=ones(32), act=nn.ReLU(), down=ones(32)))


LAYERS = {"mlp.up": 1, "mlp.down": 4}


@pytest.mark.parametrize("key", ["mlp.act.scales", "mlp.norm.weight", "mlp.gain", "other.scales"])
def test_a_tensor_that_would_change_the_results_is_not_left_out(key, tmp_path):
    model = mlp()
    with pytest.raises(ferrule.FileError, match=f"has the tensor `{key}`"):
        load_quantized(model, awq(tmp_path, LAYERS, **{key: 4 * ONES}))
    assert type(model.mlp.up) is nn.Linear


def test_a_bias_is_taken_only_where_the_model_has_one(tmp_path):
    def load(has_bias, bias):
        model = named(a=nn.Linear(32, 32, has_bias))
        return load_quantized(model, awq(tmp_path, {"a": 1}, **{"a.bias": bias})).a.bias

    assert load(False, 0 * ONES) is None
    assert torch.equal(load(True, ONES.half()), ONES)
    for has_bias, bias, message in [
        (False, ONES, "the model has no bias there"),
        (True, ONES.int(), "must be 32 floats .* but is int32"),
    ]:
        with pytest.raises(ferrule.FileError, match=message):
            load(has_bias, bias)


def test_a_module_may_apply_a_tensor_and_whole_parts_may_be_missing(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x):
            return x / self.scales

    model = mlp()
    model.mlp.act = Scaled()
    model.mlp.act.scales = nn.Parameter(ONES.clone())
    spare = "pooler.dense.weight", "mlp.rotary.inv_freq", "mlp.k_scale"
    tensors = {key: torch.full((32,), 4.0) for key in (*spare, "mlp.act.scales")}
    with pytest.warns(UserWarning, match="no place for 3 tensors"):
        load_quantized(model, awq(tmp_path, LAYERS, **tensors))
    assert model(ONES).tolist() == [1024] * 32


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.register_forward_hook(nothing), "forward hook"),
        (lambda m: prune.identity(m, "weight"), "pruned"),
        (lambda m: setattr(m, "__class__", Negated), "Negated"),
    ],
)
def test_a_checkpoint_does_not_replace_a_layer_that_does_more(change, reason, tmp_path):
    model = mlp()
    change(model.mlp.down)
    with pytest.raises(ferrule.FileError, match=f"`mlp.down`.*{reason}"):
        load_quantized(model, awq(tmp_path, LAYERS))


def test_nothing_stays_on_meta(tmp_path):
    with torch.device("meta"):
        with_buffer, with_attribute = mlp(), mlp()
        with_buffer.mlp.register_buffer("table", torch.ones(32), persistent=False)
        with_attribute.mlp.table = torch.ones(32)
    for model in (with_buffer, with_attribute):
        with pytest.raises(ferrule.ArgumentError, match=r"`mlp\.table` is on the `meta` device"):
            load_quantized(model, awq(tmp_path, LAYERS))
        assert type(model.mlp.up) is nn.Linear
    load_quantized(with_buffer, awq(tmp_path, LAYERS, **{"mlp.table": 3 * ONES}))
    assert with_buffer.mlp.table.tolist() == [3] * 32


def test_what_the_model_ties_must_agree_in_the_checkpoint(tmp_path):
    def model():
        tied = named(a=(layer := ones(32)), b=layer, c=nn.PReLU(), d=nn.PReLU())
        tied.d.weight = tied.c.weight
        return tied

    def folder(b, d):
        return awq(tmp_path, {"a": 1, "b": b}, **{"c.weight": torch.ones(1), "d.weight": d})

    assert load_quantized(model(), folder(1, torch.ones(1)))(-ONES).tolist() == [-1024] * 32
    for b, d, message in [
        (2, torch.ones(1), "one layer in the model"),
        (1, torch.zeros(1), "tied in the model"),
        (1, torch.ones(1, dtype=torch.int8), "torch.int8 in"),
    ]:
        with pytest.raises(ferrule.FileError, match=message):
            load_quantized(model(), folder(b, d))


def test_a_parameter_that_the_state_dict_hides_is_not_left_as_it_was(tmp_path):
    model = named(a=ones(32), b=nn.PReLU())
    model.b.register_state_dict_post_hook(lambda _, state, *rest: state.__delitem__("b.weight"))
    with pytest.raises(ferrule.ArgumentError, match=r"`b\.weight` would not be loaded"):
        load_quantized(model, awq(tmp_path, {"a": 1}))
