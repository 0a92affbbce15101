"""In-place inputs, as PyTorch's mutable arguments."""

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import QUICK_INDUCTOR

import ferrule
import ferrule.torch
from ferrule import lang as T
from ferrule.torch import PluginModule, operator

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method`")


@ferrule.plugin(namespace="mutation")
class Accumulate:
    """Adds x to a total, and also gives the total that there was."""

    x = ferrule.Input("float32", "bfloat16", ndim=1)
    total = ferrule.Input(like="x", ndim=1, inplace=True)

    def outputs(self, x, total):
        ferrule.require(x.size == total.size, "the sizes differ")
        return total, x

    def enqueue(self, x, total, before):
        for i in T.parallel(x.size):
            before[i] = total[i]
            total[i] += x[i]

    @ferrule.tactic(1)
    def backwards(self, x, total, before):
        for i in T.parallel(x.size):
            before[x.size - 1 - i] = total[x.size - 1 - i]
            total[x.size - 1 - i] += x[x.size - 1 - i]


@ferrule.plugin(namespace="mutation")
class Double:
    x = ferrule.Input("float32", ndim=1, inplace=True)

    def outputs(self, x):
        return x

    def enqueue(self, x):
        for i in T.parallel(x.size):
            x[i] *= 2


class Step(torch.nn.Module):
    def __init__(self, make=PluginModule):
        super().__init__()
        self.add, self.twice = make(Accumulate()), make(Double())

    def forward(self, x, total):
        total, before = self.add(x, total)
        return self.twice(total), before


def check_steps(step, device):
    x, total = torch.tensor([[1.0, 2], [10, 20]], device=device).unbind()
    x, total = x.clone(), total.clone()
    for before, after in [([10, 20], [22, 44]), ([22, 44], [46, 92])]:
        version = total._version
        assert [each.tolist() for each in step(x, total)] == [after, before]
        assert (total.tolist(), total._version > version, x._version) == (after, True, 0)


def test_the_schema_says_what_is_written(device):
    add, double = operator(Accumulate), operator(Double)
    assert str(add._schema).endswith("(Tensor x, Tensor(a1!) total, int? tactic=None) -> Tensor")
    x, total = torch.ones(2, device=device), torch.full((2,), 3.0, device=device)
    assert (add(x, total).tolist(), double(total), total.tolist()) == ([3, 3], None, [8, 8])
    assert total._version == 2
    assert PluginModule(Double())(total) is total
    torch.library.opcheck(add, (x, total))


@pytest.mark.parametrize("make", [PluginModule, lambda plugin: plugin], ids=["module", "direct"])
def test_tracers_keep_the_write(make, device):
    step, example = Step(make), (torch.ones(2, device=device), torch.ones(2, device=device))
    check_steps(step, device)
    check_steps(make_fx(step)(*example), device)
    check_steps(torch.export.export(step, example).module(), device)


def test_a_compiled_graph_writes_the_callers_tensor_and_copies_nothing(device):
    compiled, total = torch.compile(Step(), fullgraph=True), torch.ones(2, device=device)
    with torch._inductor.config.patch(QUICK_INDUCTOR):
        _, (code,) = run_and_get_code(compiled, total.clone(), total)
        check_steps(compiled, device)
    assert "mutation.Accumulate.default(arg" in code
    assert not any(copy in code for copy in ("async_compile.cpp", "async_compile.triton", "copy_("))


def test_onnx_gets_the_plugins_nodes_alone(tmp_path):
    pytest.importorskip("onnxscript")
    with torch.inference_mode():
        example = torch.ones(2), torch.ones(2)
        program = torch.onnx.export(Step().eval(), example, verbose=False)
    program.save(path := tmp_path / "model.onnx")
    graph = program.model.graph
    assert [node.op_type for node in graph] == ["Accumulate", "Double"]
    engine = ferrule.build(ferrule.Network.from_onnx(path), device="cpu", time_tactics=False)
    inputs = [np.float32([1, 2]), np.float32([10, 20])]
    results = engine.context().run({x.name: y for x, y in zip(graph.inputs, inputs, strict=True)})
    assert [results[each.name].tolist() for each in graph.outputs] == [[22, 44], [10, 20]]


def test_a_gradient_through_the_write_is_refused():
    add = operator(Accumulate)
    compiled = torch.compile(lambda *both: add(*both), fullgraph=True, backend="aot_eager")
    for call in (add, Accumulate(), compiled):
        x, total = torch.ones(2, requires_grad=True), torch.ones(2)
        call(x, total)
        assert total.tolist() == [2, 2]
        with pytest.raises(ferrule.PluginError, match="Accumulate has no gradient"):
            (total + x).sum().backward()


def test_autocast_casts_the_other_inputs_to_what_is_written():
    for call in (operator(Accumulate), Accumulate()):
        total = torch.ones(2, dtype=torch.bfloat16)
        with torch.autocast("cpu"):
            call(torch.ones(2), total)
        assert total.tolist() == [2, 2]


def test_tuning_writes_once():
    x, total = torch.tensor([1.0, 2]), torch.tensor([10.0, 20])
    assert list(ferrule.torch.tune(Step(), x, total)) == ["add"]
    assert total.tolist() == [22, 44]


def test_bad_use_writes_nothing():
    memory, x = torch.ones(4), torch.ones(2)
    for call in (operator(Accumulate), Accumulate(), PluginModule(Accumulate())):
        for inputs, message in [
            ((x, memory[::2]), "contiguous"),
            ((x.to("meta"), memory.to("meta")[::2]), "contiguous"),
            ((memory[:2], memory[1:3]), "overlap"),
            ((x, memory), "sizes differ"),
        ]:
            with pytest.raises(ferrule.ArgumentError, match=message):
                call(*inputs)
    assert memory.tolist() == [1] * 4
    with pytest.raises(ferrule.ArgumentError, match="must be a PyTorch tensor"):
        make_fx(lambda x: Accumulate()(x, np.ones(2, np.float32)))(x)
    with pytest.raises(ferrule.PluginError, match="in-place"):
        operator(Accumulate, backward=Double)
