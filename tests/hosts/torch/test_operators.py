import copy
import gc
import io
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch._inductor.config
from sample_plugins import Affine, Append, Fill, Lookup, RowSums, TwoSides
from torch_support import QUICK_INDUCTOR

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T
from ferrule.hosts.torch import operators
from ferrule.runtime import abi
from ferrule.torch import PluginModule, operator


@ferrule.plugin(namespace="torch-tests", version="2.1")
class Shapes:
    """Its output's shape uses every operation of the shape rules, and its names are awkward."""

    step: int = ferrule.field(default=3, name="lambda")
    value: int = ferrule.field(default=0, name="tactic")

    def outputs(self, x):
        a, b = x.shape[0], x.shape[1]
        compared = (a == b) + 2 * (a < b)
        divided = T.ceildiv(a, self.step) + a // b + T.ceildiv(b, a)
        return TensorSpec((max(a, b) - min(a, b), compared, divided + a * b))

    def enqueue(self, x, y):
        flat = y.view(-1)
        for i in T.parallel(y.size):
            flat[i] = self.value


def samples(device):
    def tensor(values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=device)

    x = tensor([[-3, 0.5, 2], [4, -1, 0]])
    return {
        "field": (Affine, (x, tensor([1, 2, 3])), {"a": 0.5}),
        "strided": (Affine, (x.T, tensor([1, 2])), {}),
        "two sizes": (TwoSides, (x,), {"limit": 0.75}),
        "optional": (TwoSides, (x, x < 3), {}),
        "tactic": (RowSums, (x,), {"tactic": 7}),
        "prepared": (Lookup, (tensor([2, 0], torch.int32), tensor([1, 2, 3])), {"sign": "minus"}),
        "bound": (Append, (tensor([-1, 5, 0]),), {}),
        "shape input": (Fill, (x, [2, 3]), {"padding": [1, 0], "mode": "count"}),
        "built in": ("NonZeroPlugin", (x,), {"rowOrder": False}),
    }


EXPECTED = {
    "field": [[-0.5, 2.25, 4], [3, 1.5, 3]],
    "strided": [[-2, 6], [1.5, 1], [3, 2]],
    "two sizes": ([-3, -1], 2, [[2, 0], [3, 1]], 2),
    "optional": ([-3, -1], 2, [[1, 0], [2, 1]], 2),
    "tactic": [-0.5, 3],
    "prepared": [-9, -1],
    "bound": ([5], 1),
    "shape input": [[0, 1, 2], [3, 4, 5], [6, 7, 8]],
    "built in": ([[0, 0, 0, 1, 1], [0, 1, 2, 0, 1]], 5),
}


def lists(result):
    return tuple(map(lists, result)) if isinstance(result, tuple) else result.tolist()


@pytest.mark.parametrize("case", EXPECTED)
def test_any_plugin_is_an_operator_that_passes_opcheck(case, device):
    plugin, arguments, fields = samples(device)[case]
    assert lists(operator(plugin)(*arguments, **fields)) == EXPECTED[case]
    torch.library.opcheck(operator(plugin), arguments, fields)


def test_symbolic_shapes_follow_the_rules_without_guards():
    op, graphs = operator(Shapes), []
    assert op is torch.ops.torch_tests.Shapes_v2_1.default

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def shape(x):
        y = op(x, lambda_=2, tactic=5)
        return y.shape, y

    compiled = torch.compile(shape, backend=backend, dynamic=True, fullgraph=True)
    for a, b in [(3, 7), (9, 2), (4, 4)]:
        traced, y = compiled(torch.empty(a, b))
        divided = -(-a // 2) + a // b + -(-b // a)
        assert traced == y.shape == (abs(a - b), (a == b) + 2 * (a < b), divided + a * b)
        assert (y == 5).all()
    assert len(graphs) == 1


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.affine, self.sides = PluginModule(Affine(a=2, b=[0, 1, -1])), PluginModule(TwoSides())

    def forward(self, x):
        values, _, pairs, above = self.sides(self.affine(x))
        return values * 2, pairs[:, 0], above


def check_network(network, device):
    for rows in (2, 5):
        x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
        y = (2 * x + torch.tensor([0, 1, -1])).flatten()
        values, positions, count = network(x.to(device))
        torch.testing.assert_close(values.cpu(), y[y < 0] * 2)
        assert positions.tolist() == (y > 0).nonzero()[:, 0].tolist()
        assert count.item() == (y > 0).sum()


def test_sizes_that_depend_on_data_compile_as_one_graph(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    check_network(torch.compile(Network().to(device), fullgraph=True, backend=backend), device)


def test_an_exported_program_has_one_unbacked_size_for_each_size_tensor(device):
    example = (torch.ones(4, 3, device=device),)
    rows = torch.export.Dim("rows", max=100)
    program = torch.export.export(Network().to(device), example, dynamic_shapes=[{0: rows}])
    assert sum(str(symbol).startswith("u") for symbol in program.range_constraints) == 2
    torch.export.save(program, file := io.BytesIO())
    check_network(torch.export.load(file).module(), device)


def families(creator):
    return operators.registered[creator.name, "1", "samples"]._instances._families


def test_an_array_is_prepared_again_only_when_it_changes(device):
    lookup, x = operator(Lookup), torch.tensor([0, 1], dtype=torch.int32, device=device)
    gc.collect()
    before, table = len(families(Lookup)), torch.tensor([2.0, 3.0], device=device)
    assert lookup(x, table).tolist() == [4, 9]
    table.data[0] = 10  # PyTorch does not count this, which shows that nothing is prepared again.
    assert lookup(x, table.view(1, 2)).tolist() == [4, 9]
    for offset in range(1, 40):
        assert lookup(x, table, addThis=offset).tolist() == [4 + offset, 9 + offset]
    assert lookup(x, table).tolist() == [4, 9]
    table[1] = 5
    assert lookup(x, table).tolist() == [100, 25]
    assert len(families(Lookup)) == before + 1
    memory = weakref.ref(table.untyped_storage())
    del table
    assert memory() is None
    assert len(families(Lookup)) == before


def test_an_array_at_a_reused_address_is_not_mistaken_for_the_old_one():
    lookup, x = operator(Lookup), torch.tensor([0], dtype=torch.int32)
    for value in range(20):
        assert lookup(x, torch.full((4,), float(value))).item() == value**2


@pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method`")
def test_arrays_that_a_compiled_graph_computes_are_told_apart(device):
    lookup = operator(Lookup)

    def chain(x, table):
        first = lookup(x, table + 1)
        second = lookup(x, table + first.sum())
        return first, second, lookup(x, (table + second.sum()).view(2, 4))

    x = torch.tensor([0, 1], dtype=torch.int32, device=device)
    with torch._inductor.config.patch(QUICK_INDUCTOR):
        y = torch.compile(chain, fullgraph=True)(x, torch.arange(8.0, device=device))
    assert lists(y) == ([1, 4], [25, 36], [61**2, 62**2])


@pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method`")
def test_a_compiled_graph_sees_writes_to_its_arrays(device):
    lookup = operator(Lookup)

    def read(x, rows, bits, halves, state):
        arrays = state, rows[1], rows.view(-1), rows.chunk(2)[1], bits[1].view(torch.float32)
        arrays += halves.view(torch.float32)[1], halves[1].view(torch.float32)
        before = [lookup(x, array) for array in arrays]
        state[x.long()] = before[0]
        return *before, lookup(x, state)

    x, state = torch.tensor([1], dtype=torch.int32, device=device), torch.zeros(2, device=device)
    tables = [torch.zeros(2, 4, device=device) for _ in range(3)]
    given = tables[0], tables[1].view(torch.int32), tables[2].view(torch.int16)
    with torch._inductor.config.patch(QUICK_INDUCTOR):
        compiled = torch.compile(read, fullgraph=True)
        for n in (2, 3):
            for each in (*tables, state):
                each.fill_(n)
            assert [y.item() for y in compiled(x, *given, state)] == [n**2] * 7 + [n**4]


@pytest.mark.parametrize("is_direct", [False, True])
def test_a_step_of_a_fused_optimizer_is_a_write(is_direct, device):
    lookup = Lookup(constant_inputs="table") if is_direct else operator(Lookup)
    x = torch.zeros(1, dtype=torch.int32, device=device)
    table = torch.nn.Parameter(torch.full((1,), 3.0, device=device))
    optimizer = torch.optim.SGD([table], lr=1, fused=True)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    for wanted in (9, 4, 1):
        assert lookup(x, table).item() == wanted
        table.grad = torch.ones_like(table)
        optimizer.step()


def test_an_inductor_that_has_moved_is_reported(monkeypatch):
    x, table = torch.zeros(1, dtype=torch.int32, device="meta"), torch.ones(2, device="meta")
    monkeypatch.setitem(sys.modules, "torch._inductor.virtualized", None)
    with pytest.raises(ferrule.ToolchainError, match="could be stale"):
        operator(Lookup)(x, table)


NAMES = "kernel cls op func target args kwargs input out device dtype name self NoneType __debug__"


@pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method`")
def test_a_field_may_have_any_name_under_inductor(device):
    class Named:
        def outputs(self, x):
            count = ferrule.size_tensor(upper=x.size)
            return TensorSpec((count,)), count

        def enqueue(self, x, y, count):
            total = sum(getattr(self, f"f{index}") for index in range(len(names)))
            for _ in T.parallel(1):
                count[()] = 1
                y[0] = x.view(-1)[1] + total

    names = NAMES.split()
    for index, name in enumerate(names):
        Named.__annotations__[f"f{index}"] = int
        setattr(Named, f"f{index}", ferrule.field(default=0, name=name))
    plugin = ferrule.plugin(namespace="torch_tests")(Named)
    op, module = operator(plugin), PluginModule(plugin.create(dict.fromkeys(names, 1)))

    def run(x):
        return op(x.T, kernel=10, cls=20, device=30)[0], module(x)[0], op(x)[0]

    x = torch.tensor([[0.0, 100], [200, 0]], device=device)
    with torch._inductor.config.patch(QUICK_INDUCTOR):
        assert lists(torch.compile(run, fullgraph=True)(x)) == ([260], [115], [100])


def test_inference_tensors_are_never_stale():
    with torch.inference_mode():
        x, table = torch.tensor([0], dtype=torch.int32), torch.tensor([2.0])
        assert operator(Lookup)(x, table).item() == 4
        table += 1
        assert operator(Lookup)(x, table).item() == 9
        module = copy.deepcopy(PluginModule(Lookup(table=[4])).to(torch.float16))
        assert not module.table.is_inference()
        assert module.table.dtype == torch.float32
        assert module(x).item() == 16


def test_a_module_loads_new_arrays(device):
    module = PluginModule(Lookup(table=[1, 2], offset=0.5)).to(device)
    x = torch.tensor([1], dtype=torch.int32, device=device)
    assert module(x).item() == 4.5
    module.load_state_dict({"table": torch.tensor([0.0, 3.0])})
    assert module(x).item() == 9.5


def test_a_gradient_is_refused_only_when_it_is_computed():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), PluginModule(Affine(b=[1, 2])))
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        y = run(torch.ones(1, 2))
        torch.testing.assert_close(y, module[0](torch.ones(1, 2)) + torch.tensor([1, 2]))
        with pytest.raises(ferrule.PluginError, match="Affine has no gradient"):
            y.sum().backward()


def test_a_call_that_runs_out_of_memory_is_repeated_with_an_empty_cache(monkeypatch):
    statuses, emptied = [abi.Status.DEVICE_FAILED, abi.Status.OUT_OF_MEMORY], []

    def call(*_):
        if statuses:
            raise abi.error_for(statuses.pop(0), b"while loading kernels")
        return "result"

    affine = operators.operator_for((Affine.name, Affine.version, Affine.namespace))
    monkeypatch.setattr(affine._instances, "find", lambda _: (SimpleNamespace(_host_call=call), []))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with pytest.raises(ferrule.DeviceError):
        affine.run(torch.ones(3), torch.ones(3))
    assert (affine.run(torch.ones(3), torch.ones(3)), emptied) == ("result", [True])


def test_mistakes_are_explained():
    affine, x, b = operator(Affine), torch.ones(2, 3), torch.ones(3)
    for call, message in [
        (lambda: affine(x, b[:2]), "but b has 2"),
        (lambda: affine(x.to("meta"), b[:2]), "but b has 2"),
        (lambda: affine(x, b.to("meta")), "on one device"),
        (lambda: affine(x.double(), b), "must be float16 or float32"),
        (lambda: affine(x, b.double()), "`b` must be torch.float32"),
        (lambda: affine(x, torch.ones(6)[::2]), "`b` must be contiguous"),
        (lambda: operator(Fill)(x.to("meta"), [1]), "must hold 2 integers"),
        (lambda: operator(Lookup)(x[0].int(), b[:1]), "outside the table"),
        (lambda: operator("Afine"), "Near matches"),
        (lambda: operator(Affine(b=[1])), "PluginModule"),
        (lambda: PluginModule(Affine), "calling its class"),
        (lambda: PluginModule(RowSums())(x, x), "takes 1 inputs"),
    ]:
        with pytest.raises(ferrule.FerruleError, match=message):
            call()


def test_an_operator_follows_a_class_that_is_edited(tmp_path):
    source = """
import ferrule
from ferrule import lang as T

@ferrule.plugin(namespace="torch_tests")
class Edited:
    {field}: float = {value}

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        for i in T.parallel(1):
            y.view(-1)[i] = self.{field}
"""
    file, x = tmp_path / "edited.py", torch.ones(1)
    for field, value in [("first", 1.0), ("second", 2.0)]:
        file.write_text(source.format(field=field, value=value))
        op = operator(*ferrule.load(file))
        assert (op(x).item(), op(x, **{field: 7}).item()) == (value, 7)


@pytest.mark.gpu
def test_a_cuda_graph_replays_operators_and_refuses_a_size_from_data():
    nonzero, lookup = operator("NonZeroPlugin"), PluginModule(Lookup(table=[0, 2, 3])).cuda()
    x, graph = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # With no call beforehand, so that it prepares while capturing.
        squares = lookup(x)
        indices, count = nonzero(squares, capacity=3)
        with pytest.raises(ferrule.ArgumentError, match="fixed capacity"):
            nonzero(squares)
    x.copy_(torch.tensor([0, 2, 0, 1]))
    graph.replay()
    assert lists((squares, indices, count)) == ([0, 9, 0, 4], [[1], [3], [-1]], 2)


@pytest.mark.gpu
def test_a_cuda_graph_outlasts_any_number_of_other_settings():
    lookup, graph = operator(Lookup), torch.cuda.CUDAGraph()
    x, table = torch.zeros(1, dtype=torch.int32), torch.tensor([3.0])
    for offset in range(40):  # On the CPU, so that none of these holds the GPU's squares.
        lookup(x, table=table, addThis=offset)
    on_gpu = x.cuda()
    with torch.cuda.graph(graph):
        y = lookup(on_gpu, table=table, addThis=0.5)
    for offset in range(40, 44):
        lookup(x, table=table, addThis=offset)
    other = torch.tensor([5.0])  # Its squares would take over the memory that was freed.
    assert lookup(on_gpu, table=other).item() == 25
    graph.replay()
    assert y.item() == 9.5


def test_a_field_keeps_the_sign_of_its_zero():
    x, b = torch.ones(1), torch.tensor([-0.0])
    results = [operator(Affine)(x, b=b, a=a) for a in (0.0, -0.0)]
    assert [y.signbit().item() for y in results] == [False, True]
