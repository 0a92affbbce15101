"""A GPU kernel's failure belongs to its own run."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from networks import Sum

import ferrule
from ferrule import ExecutionError

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
DELAY = 50_000_000  # Cycles, so that a run is still in flight when the next one starts.


@pytest.fixture(scope="module")
def engine():
    """4 * x. Its first layer fails where x is -6.5."""
    network = ferrule.Network()
    x = network.add_input("x", "float32", ["n"])
    twice = network.add_plugin(Sum(), x, x, name="first")
    network.add_output("y", network.add_plugin(Sum(), twice, twice, name="second"))
    return ferrule.build(network, {"n": (1, 4, 1 << 19)}, device="cuda", time_tactics=False)


def inputs(is_bad, size=4):
    return {"x": torch.full((size,), -6.5 if is_bad else 1.0, device="cuda")}


def outcome(context, given, **options):
    try:
        return context.run(given, **options)["y"][-1].item()
    except ExecutionError as error:
        return "failed" if "layer 'first'" in str(error) and "unlucky" in str(error) else error


@pytest.mark.parametrize("size", [4, 1 << 19], ids=["in a graph", "in the caller's memory"])
def test_a_fault_fails_its_own_run(engine, size, caplog):
    context, buffers = engine.context(), {"y": torch.zeros(size, device="cuda")}
    for step in range(12):
        is_bad = step % 3 == 0
        given = inputs(is_bad, size)
        torch.cuda._sleep(DELAY // 10)
        found = outcome(context, given, outputs=buffers if step % 2 else None)
        assert found == ("failed" if is_bad else 4)
    assert context.synchronize().graph_replays == (10 if size == 4 else 0)
    assert not caplog.records


def test_threads_and_contexts_get_only_their_own_faults(engine):
    shared = engine.context()

    def work(thread):
        context, given = shared if thread < 3 else engine.context(), [inputs(False), inputs(True)]
        wanted = [(step + thread) % (thread + 2) == 0 for step in range(200)]
        found = [outcome(context, given[is_bad]) for is_bad in wanted]
        return found == ["failed" if is_bad else 4 for is_bad in wanted]

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


def test_a_bad_scatter_index_fails_its_own_run():
    network = ferrule.Network()
    kinds = {"x": "float32", "index": "int64", "source": "float32"}
    values = [network.add_input(name, dtype, [3]) for name, dtype in kinds.items()]
    network.add_output("y", network.add_plugin(ferrule.ops.ScatterReducePlugin(), *values))
    context = ferrule.build(network, device="cuda", time_tactics=False).context()
    given = {"x": torch.zeros(3, device="cuda"), "source": torch.ones(3, device="cuda")}
    for _ in range(3):
        with pytest.raises(ExecutionError):
            context.run({**given, "index": torch.tensor([0, 1, 99], device="cuda")})
        results = context.run({**given, "index": torch.tensor([0, 0, 2], device="cuda")})
        assert results["y"].tolist() == [2, 0, 1]


@pytest.mark.parametrize("then", ["a run", "a run that waits", "synchronize", "the end"])
def test_without_the_wait_a_fault_is_logged_and_fails_no_run(engine, then, caplog):
    context, bad = engine.context(wait_for_faults=False), inputs(True)
    torch.cuda._sleep(DELAY)
    context.run(bad)
    if then == "a run":
        assert [outcome(context, inputs(False)) for _ in range(2)] == [4, 4]
    elif then == "a run that waits":
        assert outcome(context, {"x": np.ones(4, np.float32)}) == 4
        assert outcome(context, {"x": np.full(4, -6.5, np.float32)}) == "failed"
    elif then == "synchronize":
        assert context.synchronize().waits == 0
    else:
        del context
        gc.collect()
    (record,) = caplog.records
    assert "layer 'first', in an earlier run" in record.getMessage()


def test_a_fault_in_the_callers_graph_fails_no_run(engine, caplog):
    context, graph, bad, good = engine.context(), torch.cuda.CUDAGraph(), *map(inputs, (1, 0))
    with torch.cuda.graph(graph):
        context.run(bad)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(ExecutionError, match="unlucky"):
        context.synchronize()
    torch.cuda._sleep(DELAY)
    graph.replay()
    assert [outcome(context, good) for _ in range(2)] == [4, 4]
    (record,) = caplog.records
    assert "in a captured run" in record.getMessage()
