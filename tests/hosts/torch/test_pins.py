import copy

import pytest
from tuned_plugins import Magnitude, slow_and_quick

torch = pytest.importorskip("torch")

import ferrule.torch  # noqa: E402


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = (ferrule.torch.PluginModule(Magnitude()) for _ in range(2))

    def forward(self, x, *, twice=False):
        y, turns = self.used(x)
        return self.used(y[:2]) if twice else (y, turns)


def turns(model, device="cpu"):
    return model(torch.ones(4, device=device))[1].item()


def test_pins_take_effect_and_survive_copies_and_checkpoints(device):
    model, untuned = Model(), Model().state_dict()
    assert (turns(model, device), list(untuned)) == (20_000, [])
    pins = ferrule.torch.tune(model, torch.ones(4, device=device), twice=True)
    assert pins == {"used": slow_and_quick()[1]}
    loaded = Model()
    loaded.load_state_dict(model.state_dict())
    assert [turns(each, device) for each in (model, copy.deepcopy(model), loaded)] == [2] * 3
    model.load_state_dict(untuned)
    assert turns(model, device) == 2
    with pytest.raises(RuntimeError, match="must be a tactic's id"):
        model.load_state_dict({"used.ferrule_tactic": torch.tensor(1.5)})


def test_pins_survive_exports(tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    model, example = Model().eval(), (torch.ones(4),)
    ferrule.torch.tune(model, *example)
    assert turns(torch.export.export(model, example).module()) == 2
    ferrule.torch.export_onnx(model, example, tmp_path / "m.onnx")
    (node,) = onnx.load(tmp_path / "m.onnx").graph.node
    assert [x.i for x in node.attribute if x.name == "ferrule_tactic"] == [slow_and_quick()[1]]


@pytest.mark.gpu("sm_90a")
def test_quantized_layers_are_tuned_too():
    layer = ferrule.torch.QuantizedLinear.from_linear(
        torch.nn.Linear(256, 256).half().cuda(), 4, 128
    )
    x = torch.randn(24, 256, dtype=torch.half, device="cuda")
    before = layer(x)
    assert ferrule.torch.tune(layer, x).keys() == {""}
    torch.testing.assert_close(layer(x), before, rtol=0.01, atol=0.01)
