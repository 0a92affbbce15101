"""What a direct call does on PyTorch's tensors: its results, and how it learns their sizes."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from sample_plugins import Affine, Append, TwoSides

import ferrule
from ferrule import lang as T
from ferrule.plugins.calling.access import direct
from ferrule.runtime import torch_internals
from ferrule.runtime.tensor import to_numpy


@ferrule.plugin(namespace="direct")
class Head:
    """As many elements as the first one says. It goes wrong as the second one says."""

    x = ferrule.Input("int32", ndim=1)

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.size)
        return ferrule.TensorSpec((count,), "int32"), count

    def enqueue(self, x, head, count):
        for _ in T.parallel(1):
            count[()] = 0
            assert x[1] != 1, "asked to fail"
            count[()] = x[0]
        for i in T.parallel(x.size):
            if i < count[()]:
                head[i] = x[i]


def test_results_are_ordinary_tensors(device):
    for shape in (2, 3), (0, 3), (4, 0, 3):
        x = torch.ones(shape, device=device)
        y = Affine(a=2, b=[1, 2, 3])(torch.nn.Parameter(x, requires_grad=False))
        assert (type(y), y.device, y.stride()) == (torch.Tensor, x.device, x.stride())
        assert torch.equal(y, 2 * x + torch.tensor([1, 2, 3], device=device))
        assert y.resize_(1000).numel() == 1000  # Memory that PyTorch did not allocate cannot grow.
    with torch.inference_mode(), torch.device("meta"):
        y = Affine(b=[1, 2, 3])(x)
    assert (y.is_inference(), y.device) == (True, x.device)


def test_this_pytorch_has_every_quick_path():
    assert all(torch_internals.quick_paths())


def test_a_result_that_is_cut_to_size_is_no_view(device):
    values, count = Append()(torch.tensor([[-1.0, 2], [3, -4]], device=device))
    assert (sorted(values.tolist()), count.item(), values._base) == ([2, 3], 2, None)


def test_each_call_follows_its_own_shapes_and_types(device):
    plugin = Affine(a=2, b=[1])
    for shape, dtype in 2 * [((2, 1), "float32")] + [((2, 1), "float16"), ((9, 1), "float16")]:
        x = torch.ones(shape, dtype=getattr(torch, dtype), device=device)
        torch.testing.assert_close(plugin(x), 3 * x)
    for _ in range(2):
        with pytest.raises(ferrule.ArgumentError):
            plugin(x.view(1, 9))


def test_outputs_that_are_not_wanted_get_no_tensor(device):
    call = direct(TwoSides(limit=1), False, False, True, False)
    gc.collect()  # Nothing else refers to the plugin.
    values, below, pairs, above = call(torch.tensor([-3.0, 2, 5], device=device))
    assert (values, below, pairs.tolist(), above) == (None, None, [[1, 0], [2, 1]], None)


def test_a_negated_view_is_refused_or_resolved(device):
    x = torch.tensor([1 + 2j], device=device).conj().imag
    with pytest.raises(ferrule.ArgumentError, match=r"`x` is a negated view.*resolve_neg"):
        Affine(b=[0])(x)
    assert Affine(a=1, b=[0])(x.resolve_neg()).item() == to_numpy(x).item() == -2


def test_the_last_value_of_a_size_counts_and_a_failure_leaves_no_trace(device):
    def head(*values):
        return Head()(torch.tensor(values, dtype=torch.int32, device=device))[0].tolist()

    for wrong, message in ((3, 1, 5), "asked to fail"), ((4, 0, 5), "outside its bounds"):
        with pytest.raises(ferrule.ExecutionError, match=message):
            head(*wrong)
        assert head(2, 0, 5) == [2, 0]


def test_threads_on_their_own_streams_get_their_own_sizes(device):
    plugin = TwoSides(limit=1)

    def work(seed):
        rng = np.random.default_rng(seed)
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            for length in rng.integers(0, 300, 50):
                x = rng.standard_normal(length, np.float32)
                on_device = torch.from_numpy(x).to(device)
                if device == "cuda":
                    torch.cuda._sleep(100_000)  # The sizes arrive well after the launch.
                for found, expected in zip(plugin(on_device), plugin.reference(x), strict=True):
                    np.testing.assert_array_equal(found.cpu(), expected, strict=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@ferrule.plugin(namespace="direct")
class Reverse:
    """Passes through the workspace in both directions."""

    x = ferrule.Input("int32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        kept = ferrule.workspace((x.size,), "int32")
        for i in T.parallel(x.size):
            kept[i] = x[i]
        for i in T.parallel(x.size):
            y[i] = kept[x.size - 1 - i]


@pytest.mark.gpu
def test_only_a_graph_and_a_large_call_allocate_a_workspace():
    def allocations(length):
        x = torch.zeros(length, dtype=torch.int32, device="cuda")
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        Reverse()(x)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    assert (allocations(1 << 18), allocations((1 << 18) + 1)) == (1, 2)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert allocations(1 << 18) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("stream_count", [1, 4, 20])
def test_calls_at_the_same_time_never_share_a_workspace(stream_count):
    plugin, streams = Reverse(), [torch.cuda.Stream() for _ in range(stream_count)]
    plugin(torch.zeros(1, dtype=torch.int32, device="cuda"))  # The default stream asks first.

    def work(number):
        with torch.cuda.stream(streams[number % stream_count]):
            length = (1 << 18) + (number == 5)  # The most that a stream keeps, and once more.
            x = torch.arange(length, dtype=torch.int32, device="cuda") + number
            torch.cuda._sleep(5_000_000)  # So that the streams have work at the same time.
            results = [plugin(x) for _ in range(20)]
            return all(torch.equal(y, x.flip(0)) for y in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(20)))
