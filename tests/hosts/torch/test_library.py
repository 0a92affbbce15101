"""The library of `ferrule export --host torch`."""

import ctypes
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ferrule
from ferrule.compiler import toolchain

torch = pytest.importorskip("torch")

from hosts.torch import native_plugins as native  # noqa: E402

import ferrule.torch  # noqa: E402
from ferrule.hosts.torch.schema import Schema  # noqa: E402


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return native.library(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def ops(library):
    torch.ops.load_library(library)
    return torch.ops.native


def floats(values, device="cpu"):
    return torch.tensor(values, dtype=torch.float32, device=device)


def indices(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def run_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


def test_the_schemas_are_those_of_pythons_operators(ops):
    for creator in native.PLUGINS:
        expected = torch._C.parse_schema(f"native::{creator.name}{Schema(creator).text}")
        assert getattr(ops, creator.name).default._schema == expected


def test_fields_and_inputs_of_every_kind(ops, device):
    x = floats([[1, 2], [3, 4]], device)
    for place in ("cpu", device):
        assert ops.NativeAffine(x, floats([10, 20], place), a=2).tolist() == [[12, 24], [16, 28]]
    assert ops.NativeAffine(x.T, floats([0, 0])).tolist() == [[1, 3], [2, 4]]
    assert ops.NativeAffine(x[:0], floats([0, 0])).shape == (0, 2)
    assert ops.NativeFill(x, [1, 2]).tolist() == [[1, 1]]
    filled = ops.NativeFill(x, [1, 1], padding=[0, 2], mode="count", negate=True)
    assert filled.tolist() == [[-2, -3, -4]]
    table = floats([1, 2, 3], device)
    for offset in range(40):  # More than are kept.
        y = ops.NativeLookup(indices([2, 0], device), table, sign="minus", addThis=offset)
        assert y.tolist() == [-9 - offset, -1 - offset]


def test_outputs_have_the_sizes_that_the_data_gives(ops, device):
    x = floats([-3, 0, 2, -1, 5], device)
    values, below, pairs, above = ops.NativeTwoSides(x, limit=0.5)
    assert (values.tolist(), pairs.tolist(), below, above) == ([-3, -1], [[2, 0], [4, 1]], 2, 2)
    assert ops.NativeTwoSides(x, x > -2)[0].tolist() == [-1]
    values, count = ops.NativeAppend(x)  # It knows its size only at the end.
    assert (sorted(values.tolist()), count, values.untyped_storage().nbytes()) == ([2, 5], 2, 8)


def test_a_pinned_tactic_runs_with_its_own_workspace(ops, device):
    x = floats([[2**24, 1, -(2**24), 1]] * 3, device)  # The order of the sum shows.
    assert ops.NativeRowSums(x).tolist() == [2, 2, 2]
    assert ops.NativeRowSums(x, tactic=7).tolist() == [1, 1, 1]


def test_an_input_is_changed_in_place(ops, device):
    cache, at = torch.zeros(3, 2, device=device), indices([1], device)
    assert ops.NativeCacheAppend(cache, floats([[1, 2]], device), at) is None
    with pytest.raises(RuntimeError, match="`cache` is written in place, so it must be contiguous"):
        ops.NativeCacheAppend(cache.T, floats([[7, 8, 9]], device), at)
    with pytest.raises(RuntimeError, match="overlap"):
        ops.NativeCacheAppend(cache, cache[:1], at)
    assert cache.tolist() == [[0, 0], [1, 2], [0, 0]]


def test_a_write_in_place_is_seen_by_autograd_and_by_prepared_arrays(ops, device):
    cache, first = floats([[2]], device), indices([0], device)
    product = cache * floats([1], device).requires_grad_()
    assert ops.NativeLookup(first, cache).item() == 4
    for value in (3, 4):
        ops.NativeCacheAppend(cache, floats([[value]], device), first)
        assert ops.NativeLookup(first, cache).item() == value**2
        ferrule.torch.operator(native.CacheAppend)  # Python adds its kernels to the library's.
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_array_may_follow_a_cast_of_its_model(ops, device):
    x = floats([1, 2], device)
    for dtype in (torch.float16, torch.bfloat16):
        b = torch.nn.Parameter(floats([0.5, 3], device).to(dtype))
        assert ops.NativeAffine(x, b).tolist() == [1.5, 5]
        assert ops.NativeAffine(x, b.detach().add_(1), a=2).tolist() == [3.5, 8]


def test_a_variadic_input_is_a_list(ops, device):
    x, weight = floats([1, 2, 3], device), floats([10], device)
    assert ops.NativeTotal([x], weight).item() == 30
    assert ops.NativeTotal([x[:2], x[::2]], weight, start=x).item() == 1 + 20 + 2 * 30
    with pytest.raises(RuntimeError, match="`parts` must be a list of at least one tensor"):
        ops.NativeTotal([], weight)
    with pytest.raises(RuntimeError, match="at most 32 inputs and constant arrays"):
        ops.NativeTotal([x] * 31, weight)


def test_a_prepared_array_is_never_stale(ops, device):
    def squared(table):
        return ops.NativeLookup(indices([0], device), table).item()

    table = floats([2], device)
    assert squared(table) == squared(table) == 4
    assert squared(table.add_(1)) == 9
    for value in range(4):  # Each would take the address of the one before.
        assert squared(floats([value], device)) == value**2
        table.data = floats([value + 10], device)
        assert squared(table) == (value + 10) ** 2
    memory = floats([0], device)
    for value in (5, 6):  # As the weights of one package after another: new tensors, one address.
        assert squared(torch.from_dlpack(memory.fill_(value))) == value**2
    with torch.inference_mode():
        table = floats([7], device)
        assert (squared(table), squared(table.add_(1))) == (49, 64)


def test_an_array_is_prepared_once_and_held_until_it_is_released(ops, library):
    table, x = floats([2]), indices([0])
    assert ops.NativeLookup(x, table) == 4
    table.data.add_(1)  # No version counts this write.
    assert ops.NativeLookup(x, table, addThis=1) == 5
    storage = weakref.ref(table.untyped_storage())
    del table
    assert storage()
    ctypes.CDLL(library).ferrule_torch_release()
    assert not storage()


def test_a_fault_fails_its_own_call_and_no_other(ops, device):
    table = floats([1, 2, 3], device)

    def client(position):
        stream = torch.cuda.Stream() if device == "cuda" else None
        try:
            with torch.cuda.stream(stream):
                return ops.NativeLookup(indices([position], device), table).item()
        except RuntimeError as error:
            return str(error).splitlines()[0]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(client, [2, 3] * 50))
    assert set(answers[::2]) == {9}
    (message,) = set(answers[1::2])
    assert message.startswith("NativeLookup: sample_plugins.py:")
    assert "a position is outside the table" in message


def test_threads_may_share_an_operator_with_different_arrays(ops):
    def client(value):
        b = floats([value])
        return {ops.NativeAffine(floats([0]), b).item() for _ in range(200)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(client, range(4))) == [{0}, {1}, {2}, {3}]


def test_bad_arguments_are_named(ops):
    x, b = floats([1, 2]), floats([1, 2])
    for arguments, named, message in [
        ((x.double(), b), {}, "`x` must be float32, but is float64"),
        ((x.cfloat(), b), {}, "`x` has a type that no plugin takes"),
        ((x.to_sparse(), b), {}, "`x` is not a dense tensor"),
        ((x.view((1,) * 8 + (2,)), b), {}, "`x` has more than 8 axes"),
        ((x, b[:1]), {}, r"x is \(2,\), but b has 1"),
        ((x, b.double()), {}, "`b` must be float32"),
        ((x, floats([1, 2, 3])[::2]), {}, "`b` must be contiguous"),
        ((x, b.to("meta")), {}, "all tensors must be on one device, but they are on cpu and meta"),
        ((x, b), {"tactic": -1}, "a tactic is an integer"),
    ]:
        with pytest.raises(RuntimeError, match=f"^NativeAffine: .*{message}"):
            ops.NativeAffine(*arguments, **named)
    with pytest.raises(RuntimeError, match="`sign` is one of 'plus', 'minus', not 'times'"):
        ops.NativeLookup(indices([0]), b, sign="times")
    with pytest.raises(RuntimeError, match="`extents` must hold 2 integers"):
        ops.NativeFill(x, [1])


def test_fixed_shapes_are_traced_with_no_python_of_ferrules(ops):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.NativeRowSums(ops.NativeFill(x, [3, 2], padding=[1, 0]))

    program = torch.export.export(Model(), (floats([2]),))
    assert program.graph.output_node().args[0][0].meta["val"].shape == (4,)
    assert program.module()(floats([5])).tolist() == [10] * 4
    with pytest.raises(RuntimeError, match=r"depends on data.*ferrule\.torch\.operator"):
        ops.NativeAppend(torch.empty(3, device="meta"))
    with pytest.raises(RuntimeError, match=r"change `b` unseen.*ferrule\.torch\.operator"):
        ops.NativeAffine(*torch.empty(2, 3, device="meta"))


def test_python_adopts_a_loaded_operator_and_traces_any_shape(ops):
    operator = ferrule.torch.operator(native.TwoSides)
    assert operator is ops.NativeTwoSides.default
    compiled = torch.compile(operator, backend="eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(floats([-1, 2, -3]))[0].tolist() == [-1, -3]
    # The library's kernel still runs: Python's would raise a TypeError.
    with pytest.raises(RuntimeError, match="must be float32"):
        operator(indices([1]))


@pytest.mark.slow
def test_an_adopted_operator_follows_a_fused_optimizer(ops):
    lookup, table = ferrule.torch.operator(native.Lookup), torch.nn.Parameter(floats([3]))
    assert lookup(indices([0]), table).item() == 9
    table.grad = floats([1])
    torch.optim.SGD([table], lr=1, fused=True).step()
    assert lookup(indices([0]), table).item() == 4


def test_an_operator_that_was_there_first_stays(library):
    script = """if True:
        import sys, torch

        torch.library.define("native::NativeRowSums", "(Tensor x) -> Tensor")
        torch.library.impl("native::NativeRowSums", "cpu", torch.neg)
        torch.ops.load_library(sys.argv[1])
        x, ops = torch.ones(1), torch.ops.native
        print(ops.NativeRowSums(x).item(), ops.NativeAffine(x, x).item())
    """
    done = run_python(script, library)
    assert done.stdout == "-1.0 2.0\n"
    assert "goes on using those: native::NativeRowSums. Load this library first" in done.stderr


def test_a_missing_or_old_pytorch_is_named(library, tmp_path):
    (tmp_path / "old.cpp").write_text(
        'extern "C" void aoti_torch_delete_tensor_object() {}\n'
        'extern "C" unsigned long aoti_torch_abi_version() { return 2ul << 56 | 9ul << 48; }\n'
    )
    options = ["-shared", "-fPIC", "-Wl,-soname,libtorch_cpu.so", "-o", "old.so"]
    toolchain.host_compiler().run(["old.cpp", *options], tmp_path)
    script = """if True:
        import ctypes, sys

        *_, library = map(ctypes.CDLL, sys.argv[1:])
        library.ferrule_torch_register.restype = ctypes.c_char_p
        print(library.ferrule_torch_register().decode())
    """
    alone = run_python(script, library)
    assert ("PyTorch is not loaded" in alone.stdout, alone.stderr) == (True, "")
    old = run_python(script, tmp_path / "old.so", library)
    assert old.stdout == old.stderr
    assert "needs PyTorch 2.11 or later, but has met 2.9" in old.stdout


def test_two_plugins_cannot_be_one_operator(tmp_path):
    cls = native.class_of(native.Append)
    twins = [ferrule.plugin(name=name, namespace="twins")(cls) for name in ("a-b", "a.b")]
    with pytest.raises(ferrule.PluginError, match="both be the PyTorch operator twins::a_b"):
        native.export(twins, tmp_path / "lib.so")


@pytest.mark.gpu
def test_a_call_runs_on_the_current_stream_and_in_a_graph(ops, capfd):
    x, b, table = torch.zeros(2, device="cuda"), floats([1, 2], "cuda"), floats([1, 2, 3], "cuda")
    ops.NativeAffine(x, b), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert ops.NativeAffine(x.fill_(1), b).tolist() == [2, 3]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.NativeRowSums(ops.NativeLookup(ops.NativeAffine(x, b).int(), table)[None])
        with pytest.raises(RuntimeError, match="a CUDA graph cannot hold"):
            ops.NativeAppend(x)
        with pytest.raises(RuntimeError, match="`b` must be widened to float32"):
            ops.NativeAffine(x, b.half())
    x.fill_(0), graph.replay()
    assert y.tolist() == [13]
    x.fill_(5), graph.replay(), torch.cuda.synchronize()
    assert ops.NativeLookup(indices([1], "cuda"), table).tolist() == [4]
    assert re.search("an earlier call failed.*outside the table", capfd.readouterr().err)


@pytest.mark.gpu
def test_only_a_call_that_can_fail_waits_for_the_gpu(ops):
    x, b = torch.zeros(2, device="cuda"), floats([1, 2], "cuda")
    ops.NativeAffine(x, b), torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    ops.NativeAffine(x, b)
    assert not torch.cuda.current_stream().query()


class Packaged(torch.nn.Module):
    """Has every kind of argument and result, since a package passes each in its own way."""

    def __init__(self):
        super().__init__()
        self.lookup, self.sides, self.fill, self.append, self.total = map(
            ferrule.torch.PluginModule,
            [
                native.Lookup(table=[1, 2, 3, 4], offset=-10),
                native.TwoSides(limit=2),
                native.Fill(padding=[0, 1], mode="count", negate=True),
                native.CacheAppend(),
                native.Total(weight=[10]),
            ],
        )

    def forward(self, x):
        cache, squares = x.new_zeros(2, 2), self.lookup(x.int())
        self.append(cache, self.fill(x, [1, 1]), x[:1].int())
        return torch.cat([self.sides(squares)[0], cache.view(-1), self.total(None, x, squares)])


@pytest.mark.slow
def test_a_package_runs_in_a_program_with_no_python(ops, library, device, tmp_path):
    root = Path(torch.__file__).parent
    compiling = ThreadPoolExecutor().submit(
        toolchain.host_compiler().run,
        [
            *("-std=c++20", native.EXAMPLES / "deploying" / "run_package.cpp", "-o", "run_package"),
            *(f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"),
            *("-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"),
        ],
        tmp_path,
    )
    program = torch.export.export(
        Packaged().to(device),
        (floats([0, 1, 2], device),),
        dynamic_shapes=[{0: torch.export.Dim("n")}],
    )
    quick = {"aot_inductor.compile_wrapper_opt_level": "O0", "cpp.vec_isa_ok": False}
    quick |= {"aot_inductor.precompile_headers": False}
    package = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=package, inductor_configs=quick)
    compiling.result()

    def run(*numbers):
        command = [tmp_path / "run_package", library, package, device, *numbers]
        return subprocess.run(command, capture_output=True, text=True)

    done = run("1", "3", "0", "2", "1")
    below, cache, total = [-6, -9, -6], [0, 0, -1, -2], 10 * 1 + 2 * 10 * -6
    assert list(map(int, done.stdout.split())) == [*below, *cache, total], done.stderr
    failed = run("1", "4")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "a position is outside the table" in failed.stderr
    needed = subprocess.check_output(["ldd", tmp_path / "run_package", library], text=True)
    assert ("libtorch_cpu" in needed, re.search(r"lib\w*python", needed)) == (True, None)
