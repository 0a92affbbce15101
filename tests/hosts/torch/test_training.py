"""Gradients from a backward plugin, and autocast."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ferrule
from ferrule import TensorSpec, ops
from ferrule import lang as T
from ferrule.hosts.torch.operators import registered
from ferrule.torch import PluginModule, operator


@ferrule.plugin(namespace="training")
class Gate:
    """y = gain * w * x * exp(g), and that exponential."""

    x = ferrule.Input("float64", "float32", "bfloat16", ndim=1)
    g = ferrule.Input(like="x", ndim=1)
    w: ferrule.Array[np.float64]
    gain: float = 2.0

    def outputs(self, x, g):
        return x, x

    def enqueue(self, x, g, y, e):
        for i in T.parallel(x.size):
            e[i] = T.exp(g[i])
            y[i] = self.gain * self.w[i] * x[i] * e[i]


@ferrule.plugin(namespace="training")
class GateBackward:
    grad_y = ferrule.Input("float64", "float32", "bfloat16", ndim=1)
    x = e = ferrule.Input(like="grad_y", ndim=1)
    w: ferrule.Array[np.float64]
    gain: float = 0.0  # Not the default of Gate, which is the one that counts.

    def outputs(self, grad_y, x, e):
        return x, x, TensorSpec(x.shape, "float64")

    def enqueue(self, grad_y, x, e, grad_g, grad_x, grad_w):
        for i in T.parallel(x.size):
            common = self.gain * grad_y[i] * e[i]
            grad_x[i] = common * self.w[i]
            grad_g[i] = common * self.w[i] * x[i]
            grad_w[i] = common * x[i]


@pytest.fixture
def gate():
    return operator(Gate, backward=GateBackward, autocast="promote")


def leaves(device="cpu"):
    values = torch.rand(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x, g, w = (row.to(device, copy=True) for row in values)
    return tuple(each.requires_grad_() for each in (x, g, w.view(2, 2).clone()))


def gradients(y, inputs):
    return torch.autograd.grad(y.square().sum(), inputs)


def test_a_backward_plugin_passes_gradcheck_and_opcheck(gate, device):
    # gradcheck changes its inputs through `.data`, which a constant array must not be.
    for gain in (None, 0.5):
        torch.autograd.gradcheck(lambda x, g, w, a=gain: gate(x, g, w + 0, a)[0], leaves(device))
    torch.library.opcheck(gate, leaves(device))


def test_every_way_of_calling_gives_the_same_gradients(gate, device):
    x, g, w = leaves(device)
    wanted = gradients(2 * w.flatten() * x * g.exp(), (x, g, w))
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda *all: gate(*all)[0], fullgraph=True, backend=backend, dynamic=True
    )
    torch.testing.assert_close(gradients(compiled(x, g, w), (x, g, w)), wanted)
    plugin = Gate(w=w.detach().cpu())
    for run in (plugin, PluginModule(plugin).to(device)):
        torch.testing.assert_close(gradients(run(x, g)[0], (x, g)), wanted[:2])


def test_only_what_the_backward_takes_is_saved(gate):
    saved, (x, g, w) = [], leaves()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        _, e = gate(x, g, w)
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in (x, e, w)]


def test_no_gradient_is_dropped(gate):
    x, g, w = leaves()
    assert [each.requires_grad for each in gate(x, g, w)] == [True, False]
    (first,) = torch.autograd.grad(gate(x, g, w)[0].sum(), x, create_graph=True)
    with pytest.raises(ferrule.PluginError, match="GateBackward has no gradient"):
        first.sum().backward()
    with pytest.raises(ferrule.PluginError, match=r"Use torch\.autograd"):
        torch.func.grad(lambda x: gate(x, g, w)[0].sum())(x)


def test_a_backward_that_does_not_fit_is_refused(gate):
    def backward(outputs, enqueue, **fields):
        members = {"outputs": outputs, "enqueue": enqueue, "__annotations__": fields}
        return ferrule.plugin(namespace="training")(type("Wrong", (), members))

    fits = (lambda self, grad_y: grad_y), (lambda self, grad_y, grad_x: None)
    for make, message in [
        (lambda: backward(lambda self, dy: dy, lambda self, dy, grad_x: None), "takes Tensor dy"),
        (lambda: backward(lambda self, x: x, lambda self, x, grad_x: None), "such as `grad_y`"),
        (lambda: backward(fits[0], lambda self, grad_y, dx: None), "`dx` is not one of grad_x"),
        (lambda: backward(*fits, gain=int), "takes int gain"),
        (lambda: "GateBackward", "must be a plugin's class"),
    ]:
        with pytest.raises(ferrule.FerruleError, match=message):
            operator(Gate, backward=make())
    assert registered["Gate", "1", "training"].gradients.backward.name == "GateBackward"
    with pytest.raises(ferrule.ArgumentError, match="autocast is one of"):
        operator(Gate, autocast=torch.float16)


@pytest.mark.parametrize(
    ("rule", "results"),
    [
        ("promote", (torch.float32, torch.float32, torch.bfloat16)),
        ("lower", (torch.bfloat16,) * 3),
        ("float32", (torch.float32,) * 3),
    ],
)
def test_autocast_follows_the_rule_however_the_plugin_is_called(gate, rule, results, device):
    operator(Gate, autocast=rule)
    wide, w = torch.ones(2, device=device, requires_grad=True), torch.ones(2, dtype=torch.float64)
    narrow, plugin = wide.detach().bfloat16(), Gate(w=w)

    def through_operator(*pairs):
        return [gate(*pair, w)[0] for pair in pairs]

    torch.compiler.reset()
    compiled = torch.compile(through_operator, fullgraph=True, backend="aot_eager")
    for run in (through_operator, compiled, lambda *pairs: [plugin(*pair)[0] for pair in pairs]):
        with torch.autocast(device, torch.bfloat16):
            ys = run((wide, wide), (wide, narrow), (narrow, narrow))
            assert run((wide.double(), wide.double()))[0].dtype == torch.float64
        assert tuple(y.dtype for y in ys) == results
        (gradient,) = torch.autograd.grad(ys[1].sum(), wide)
        torch.testing.assert_close(gradient, 2 * wide.exp(), rtol=0.02, atol=0)
    with pytest.raises(ferrule.ArgumentError, match="like `x`"):
        plugin(wide, narrow)


def test_built_ins_take_the_types_that_autocast_mixes(device):
    generator = torch.Generator().manual_seed(0)
    q, grid = (torch.rand(1, 2, 3, n, generator=generator).to(device) for n in (64, 2))
    with torch.autocast(device, torch.float16):
        attended, sampled = ops.attention(q, q, q.half()), ops.grid_sample(q, grid.half())
    wanted = F.scaled_dot_product_attention(q, q, q).half()
    torch.testing.assert_close(attended, wanted, atol=2e-3, rtol=0)
    torch.testing.assert_close(sampled, F.grid_sample(q, grid.half().float(), align_corners=False))
