"""A direct call goes through its operator, or is refused, whenever PyTorch must see it."""

import numpy as np
import pytest
import torch
from sample_plugins import Affine, Fill, Lookup, TwoSides
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import ferrule
from ferrule import lang as T
from ferrule import ops
from ferrule.torch import QuantizedLinear, operator

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit", "ignore:There is a performance drop", "ignore::torch.jit.TracerWarning"
)
AFFINE = Affine(a=2, b=[1, 2, 3])


@T.prim_func
def double(x: T.Buffer(("n",)), y: T.Buffer(("n",))):
    T.device_entry()
    i = T.cta_id([x.shape[0]])
    T.thread_id([1])
    y[i] = 2 * x[i]


@pytest.fixture(scope="module")
def kernel():
    return ferrule.compile(double)


@pytest.fixture(scope="module")
def context():
    network = ferrule.Network()
    network.add_output("y", network.add_plugin(AFFINE, network.add_input("x", "float32", (3,))))
    return ferrule.build(network, device="cpu").context()


@pytest.fixture(params=["kernel", "engine"])
def write(request):
    """A function that writes its second argument, and what it writes for ones."""
    if request.param == "kernel":
        return request.getfixturevalue("kernel"), [2, 2, 2]
    context = request.getfixturevalue("context")
    return lambda x, y: context.run({"x": x}, outputs={"y": y}), [3, 4, 5]


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **(kwargs or {}))


TRACERS = {
    "jit": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "make_fx": lambda f, x: make_fx(f)(x),
    "symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "pre-dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(Wrapped(f), (x,), strict=False).module(),
    "functionalize": lambda f, x: torch.func.functionalize(f),
    "vmap": lambda f, x: lambda x: torch.vmap(f)(torch.stack([0 * x, x]))[1],
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_plugin_follows_its_input(tracer, device):
    ones = torch.ones(3, device=device)
    assert TRACERS[tracer](lambda x: AFFINE(x), ones)(7 * ones).tolist() == [15, 16, 17]


def test_traced_built_ins_follow_their_inputs():
    ones, grid = torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2)
    sample = torch.jit.trace(lambda x: ops.grid_sample(x, grid), ones)
    assert sample(7 * ones).item() == 7
    # Its plugin has a second output, which the function leaves out.
    nonzero = torch.jit.trace(lambda x: ops.nonzero(x), torch.tensor([1, 0, 0]))
    assert nonzero(torch.tensor([0, 5, 5])).tolist() == [[1], [2]]


def test_a_trace_leaves_nothing_of_its_own_in_a_weight():
    codes, x = np.arange(-6, 6).reshape(3, 4), torch.tensor([1.0, 10, 100, 1000])
    w = ferrule.QuantizedWeight(codes, 0.5, input_order=[2, 0, 3, 1])
    wanted = (codes @ [100, 1, 1000, 10] / 2).tolist()
    traced = TRACERS["symbolic"](lambda x: ops.quantized_matmul(x, w), 0 * x)
    with torch.inference_mode():
        assert ops.quantized_matmul(x, w).tolist() == traced(x).tolist() == wanted
    assert ops.quantized_matmul(x.requires_grad_(), w).tolist() == wanted


def test_shape_inputs_and_constant_inputs_are_traced():
    fill = Fill(mode="count")
    traced = TRACERS["symbolic"](lambda x: fill(x, [2, x.shape[0]]), torch.ones(3))
    assert traced(torch.ones(4)).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    lookup, x = Lookup(constant_inputs="table", sign="minus"), np.int32([1])
    traced = make_fx(lambda table: lookup(x, table))(torch.ones(2))
    assert traced(torch.tensor([0.0, 3])).item() == -9


@pytest.mark.parametrize("tracer", ["jit", "make_fx", "pre-dispatch"])
def test_a_traced_value_does_not_become_a_field_or_a_shape(tracer):
    ones = torch.ones(3)
    for call in (lambda x: Affine(b=x)(ones), lambda x: Fill()(ones, x[:2].long())):
        with pytest.raises(ferrule.FerruleError, match="while PyTorch traces"):
            TRACERS[tracer](call, ones)


def test_tensors_without_memory_of_their_own_go_through_the_operator():
    for length in (0, 2):
        y = AFFINE(torch.ones(length, 3, device="meta"))
        assert (y.is_meta, y.shape) == (True, (length, 3))
    with FakeTensorMode() as mode:
        fake = torch.ones(2, 3)
        assert AFFINE(fake).fake_mode is mode
    assert AFFINE(fake).fake_mode is mode
    pair = AFFINE(TwoTensor(torch.zeros(3), torch.ones(3)))
    assert (pair.a.tolist(), pair.b.tolist()) == ([1, 2, 3], [3, 4, 5])


def test_modes_and_subclasses_see_the_operator(kernel):
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x, y = torch.ones(3), torch.zeros(3)
    with Recorder() as recorder:
        assert AFFINE(x).tolist() == [3, 4, 5]
    assert "samples::Affine" in recorder.names
    assert AFFINE(x.as_subclass(Logged)).tolist() == [3, 4, 5]
    assert operator(Affine) in seen
    kernel(x.as_subclass(Logged), y)  # Its memory holds its values.
    assert y.tolist() == [2, 2, 2]


def test_a_mode_that_only_watches_stops_no_call(write):
    (call, wanted), x, y = write, torch.ones(3), torch.zeros(3)
    with FlopCounterMode(display=False):
        call(x, y)
        assert (y.tolist(), AFFINE(x).tolist()) == (wanted, [3, 4, 5])
        with pytest.raises(ferrule.ArgumentError, match="PyTorch cannot see"):
            make_fx(lambda x: call(x, y))(x)
        with FakeTensorMode(), pytest.raises(ferrule.ArgumentError, match="PyTorch cannot see"):
            call(x, y)


def test_a_plugin_without_an_operator_is_refused():
    twin = ferrule.emulated(Affine)(b=[1, 2, 3])
    with pytest.raises(ferrule.ArgumentError, match=r"jit\.trace.*the registry has"):
        torch.jit.trace(lambda x: twin(x), torch.ones(3))
    with pytest.raises(ferrule.ArgumentError, match="Proxy"):
        torch.fx.symbolic_trace(lambda x: AFFINE(x))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_kernel_or_engine_is_refused(tracer, write):
    y = torch.zeros(3)
    with pytest.raises(ferrule.ArgumentError, match="PyTorch cannot see"):
        TRACERS[tracer](lambda x: (write[0](x, y), y)[1], torch.ones(3))(torch.ones(3))
    assert not y.any()


def test_a_kernel_or_engine_refuses_what_is_more_than_memory(write):
    for x, cause in [
        (torch.ones(3, device="meta"), "`meta` device"),
        (TwoTensor(torch.ones(3), torch.ones(3)), "TwoTensor"),
        (torch._neg_view(torch.ones(3)), "negated view"),
        (torch.ones(3, dtype=torch.complex64).conj(), "conj|real floats"),
    ]:
        with pytest.raises(ferrule.ArgumentError, match=cause):
            write[0](x, torch.zeros(3))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_kernel_inside_a_custom_operator_is_traced(tracer, kernel):
    @torch.library.custom_op("ferrule_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        kernel(x, y := torch.empty_like(x))
        return y

    doubled.register_fake(torch.empty_like)
    traced = TRACERS[tracer](lambda x: doubled(x), torch.ones(3))
    assert traced(torch.full((3,), 7.0)).tolist() == [14, 14, 14]


def test_a_gradient_is_refused_when_it_is_computed(device):
    x = torch.nn.Parameter(torch.ones(3, device=device))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert AFFINE(x).cpu().numpy().tolist() == [3, 4, 5]
    y = AFFINE(x)
    assert y.tolist() == [3, 4, 5]
    with pytest.raises(ferrule.PluginError, match="Affine has no gradient"):
        (y + x).sum().backward()
    values, count, pairs, _ = TwoSides(limit=0.5)(-x)
    assert [each.requires_grad for each in (values, count, pairs)] == [True, False, False]


def test_a_built_in_refuses_a_gradient_and_indices_need_none():
    x = torch.ones(1, 1, 2, 2, requires_grad=True)
    with pytest.raises(ferrule.PluginError, match="GridSamplePlugin has no gradient"):
        (ops.grid_sample(x, torch.zeros(1, 1, 1, 2)) + x).sum().backward()
    x = torch.tensor([0.0, 3], requires_grad=True)
    x[ops.nonzero(x)].sum().backward()
    assert x.grad.tolist() == [0, 1]


def test_what_a_kernel_or_engine_wrote_refuses_a_gradient(write):
    run, wanted = write
    x, rows = torch.nn.Parameter(torch.ones(3)), torch.zeros(2, 3)
    with torch.no_grad():
        run(x, rows[0])
    assert not rows.requires_grad
    for row in rows:
        run(x, row)
    assert rows.tolist() == [wanted, wanted]
    with pytest.raises(ferrule.PluginError, match="has no gradient"):
        (rows + x).sum().backward()


def test_an_engines_own_results_refuse_a_gradient(context):
    with pytest.raises(ferrule.PluginError, match="the engine has no gradient"):
        context.run({"x": torch.ones(3, requires_grad=True)})["y"].sum().backward()


def test_a_kernel_may_write_a_parameter_which_stays_a_leaf(kernel):
    a, b = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.zeros(3))
    kernel(a, b)
    assert (b.tolist(), b.is_leaf, b._version) == ([2, 2, 2], True, 1)
    hidden = a + 1
    kernel(torch.ones(3), hidden)  # Its history no longer describes it.
    with pytest.raises(ferrule.PluginError, match="has no gradient"):
        hidden.sum().backward()


def test_kernels_serve_a_function_with_a_backward_of_its_own(kernel):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            kernel(x.contiguous(), y := torch.empty(3))
            return y

        backward = forward

    x = torch.ones(3, requires_grad=True)
    Double.apply(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_forward_mode_and_functional_gradients_are_refused(kernel):
    x, layer = torch.ones(3), QuantizedLinear(3, 2)
    calls = AFFINE, lambda x: operator(Affine)(x, torch.ones(3)), layer
    for call in calls:
        with pytest.raises(ferrule.PluginError, match="forward-mode"):
            torch.func.jvp(call, (x,), (x,))
        with pytest.raises(ferrule.PluginError, match="has no gradient"):
            torch.func.grad(lambda x, call=call: call(x).sum())(x)
    with forward_ad.dual_level(), torch.no_grad():
        assert AFFINE(x).tolist() == [3, 4, 5]
        for call in (*calls, lambda x: kernel(x, torch.zeros(3))):
            with pytest.raises(ferrule.PluginError, match="forward-mode"):
                call(forward_ad.make_dual(x, x))


def test_a_layer_minds_its_bias_and_a_negated_input():
    layer = QuantizedLinear.from_weight(ferrule.QuantizedWeight(np.int8([[1, 1]]), 1.0), [0.5])
    assert layer(torch._neg_view(torch.ones(2))).item() == -1.5
    layer.bias.requires_grad_()
    with pytest.raises(ferrule.PluginError, match="has no gradient"):
        layer(torch.ones(2)).backward()


def test_a_write_advances_the_version(write):
    x, y = torch.ones(3), torch.zeros(2, 3)
    loss = (torch.ones(3, requires_grad=True) * y).sum()
    write[0](x, y[1])
    assert (x._version, y._version) == (0, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        write[0](x, fresh := torch.zeros(3))
        write[0](x, y[0])
    assert (fresh.tolist(), y._version) == (write[1], 2)


def test_a_layer_sees_a_kernel_write_its_scales(kernel, device):
    weight = ferrule.QuantizedWeight(np.ones((1, 32), np.int8), 1.0)
    layer, x = QuantizedLinear.from_weight(weight, device=device), torch.ones(32, device=device)
    assert layer(x).item() == 32
    kernel(layer.scales[0], layer.scales[0])
    assert layer(x).item() == 64


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_direct_calls_break_a_compiled_graph_and_stay_right(kernel):
    def run(x):
        kernel(AFFINE(x + 1), y := torch.empty(3))
        return y + x

    compiled = torch.compile(run, backend="aot_eager")
    for value in (0.0, 1.0):
        y = compiled(torch.full((3,), value, requires_grad=True))
        assert y.tolist() == [2 * (2 * value + 2 + b) + value for b in (1, 2, 3)]
        with pytest.raises(ferrule.PluginError, match="has no gradient"):
            y.sum().backward()


def test_a_scalar_field_does_not_drop_its_gradient():
    a, b = torch.nn.Parameter(torch.tensor(2.0)), torch.nn.Parameter(torch.ones(3))
    with pytest.raises(ferrule.PluginError, match="the field `a` requires a gradient"):
        Affine(a=a, b=b)
    with torch.no_grad():
        assert Affine(a=a, b=b).fields["a"] == 2
    assert Affine(a=a.detach(), b=b).fields["a"] == 2
