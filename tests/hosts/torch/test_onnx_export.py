import numpy as np
import onnx
import pytest
import torch
from sample_plugins import Fill, TwoSides

import ferrule
from ferrule.torch import PluginModule, QuantizedLinear, export_onnx, onnx_translations

pytest.importorskip("onnxscript")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = QuantizedLinear.from_linear(torch.nn.Linear(32, 16), 4, 16, symmetric=False)
        self.second = QuantizedLinear.from_linear(torch.nn.Linear(16, 4, bias=False))
        self.sides = PluginModule(TwoSides(limit=0.125))
        self.fill = PluginModule(Fill(padding=[1, 0], mode="count"))

    def forward(self, x):
        y = self.second(self.first(x))
        return *self.sides(y), self.fill(y, [2, 3])


@pytest.mark.parametrize("as_fields", [True, False])
def test_the_engine_runs_the_exported_nodes(as_fields, tmp_path):
    network, path = Network().eval(), tmp_path / "model.onnx"
    options = {"dynamic_shapes": [{0: "rows"}], "verbose": False}
    if as_fields:
        export_onnx(network, (torch.ones(2, 32),), path, domain="trt.plugins", **options)
    else:
        options["custom_translation_table"] = onnx_translations()
        torch.onnx.export(network, (torch.ones(2, 32),), path, **options)
    onnx.checker.check_model(path)
    graph = onnx.load(path).graph
    built_in, samples = ["trt.plugins"] * 2 if as_fields else ["ferrule", "samples"]
    assert [(node.domain, node.op_type, len(node.input)) for node in graph.node] == [
        (built_in, "QuantizedMatmulPlugin", 2 if as_fields else 5),
        (built_in, "QuantizedMatmulPlugin", 1 if as_fields else 3),
        (samples, "TwoSides", 1),
        (samples, "Fill", 2),
    ]
    assert len(graph.initializer) == (2 if as_fields else 7)

    imported, x = ferrule.Network.from_onnx(path), torch.randn(5, 32)
    engine = ferrule.build(imported, {"rows": (1, 4, 8)}, device="cpu", time_tactics=False)
    results = engine.context().run({"x": x.numpy()})
    for output, wanted in zip(graph.output, network(x), strict=True):
        assert np.array_equal(results[output.name], wanted.numpy())
