import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from arrays import to_device, to_numpy
from backends import Backend, every_backend_slowly
from quantized import assert_close, check_extremes, random_weight

import ferrule
from ferrule import QuantizedWeight
from ferrule.ops import QuantizedMatmulPlugin, quantized_matmul

bfloat16 = ml_dtypes.bfloat16
# M, N, K, the group size, and whether there are zero points.
PROBLEMS = [
    (1, 1, 1, None, False),
    (1, 33, 1088, None, False),
    (3, 70, 333, None, True),
    (2, 20, 600, 128, False),
    (4, 20, 600, 64, True),
    (8, 16, 64, 16, False),
    (13, 49, 416, 32, True),
    (16, 130, 520, 128, False),
    (11, 200, 1344, 128, False),
    (41, 65, 144, 48, True),
    (130, 20, 72, 64, False),
    (5, 17, 75, 20, True),
    (0, 5, 16, None, False),
    (0, 4100, 64, 32, False),
    (2, 0, 16, None, False),
    (300, 0, 64, 32, True),
    (2, 5, 0, None, False),
]


def results(backend, plugin, x, c=None):
    """Of every tactic. Each takes seconds to compile, so in emulation only one type has all."""
    if backend.name == "emulated" and (x.dtype, plugin.fields["bits"]) != (np.float16, 8):
        return [backend.run(plugin, x, c)]
    return backend.run_each_tactic(plugin, x, c)


def check_problems(backend, dtype, bits, problems):
    rng = np.random.default_rng(0)
    for m, n, k, group_size, has_zero_points in problems:
        weight, dense = random_weight(rng, n, k, bits, group_size, has_zero_points)
        x = rng.standard_normal((m, k)).astype(dtype)
        plugin = backend.creator(QuantizedMatmulPlugin).create(weight.fields())
        for y in (*results(backend, plugin, x), plugin.reference(x)):
            assert y.dtype == dtype
            assert_close(y, np.float64(x) @ dense.T, dtype)


@pytest.mark.parametrize(
    ("backend", "dtype", "bits"),
    [
        *((Backend("cpu"), *x) for x in [(np.float32, 8), (np.float16, 4), (bfloat16, 4)]),
        *((Backend("emulated"), *x) for x in [(np.float32, 8), (np.float16, 8), (bfloat16, 4)]),
        *(
            pytest.param(Backend("cuda"), dtype, bits, marks=pytest.mark.gpu)
            for dtype in (np.float32, np.float16, bfloat16)
            for bits in (8, 4)
        ),
    ],
    ids=lambda value: getattr(value, "name", None),
)
@pytest.mark.slow
def test_ragged_shapes_and_every_format(backend, dtype, bits):
    check_problems(backend, dtype, bits, PROBLEMS)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_shapes_that_fill_a_gpu(dtype, bits):
    formats = [(1536, 5120, None, False), (4099, 1096, 128, False), (11008, 512, 32, True)]
    check_problems(
        Backend("cuda"), dtype, bits, [(m, *rest) for m in (1, 16, 48, 300) for rest in formats]
    )


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["x86-64-v4", "x86-64-v3", "x86-64"])
def test_older_cpus(arch):
    from ferrule.ir.target import runnable_cpu_archs

    if arch not in runnable_cpu_archs():
        pytest.skip(f"this CPU cannot run {arch}")
    import os
    import subprocess
    import sys

    name = os.path.join(os.path.dirname(__file__), "test_matmul_cpu.py")
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", name, "-k", "(span or int8_holds) and 4"],
        env=os.environ | {"FERRULE_CPU_ARCH": arch},
        check=True,
    )


@every_backend_slowly
def test_c_broadcasts_and_types_are_free(backend):
    rng = np.random.default_rng(1)
    weight, dense = random_weight(rng, 19, 40, 8, None, False)
    x = np.float16(rng.standard_normal((2, 3, 4, 40)))
    shapes = [(), (19,), (4, 1), (4, 19), (2, 1, 4, 19), (3, 1, 1), (2, 3, 4, 19)]
    types = [(np.float16, "float32"), (np.float32, "")]
    for shape in shapes:
        for c_type, output in types:
            c = np.asarray(rng.standard_normal(shape), c_type)
            plugin = backend.creator(QuantizedMatmulPlugin)(
                **weight.fields(), alpha=-0.5, beta=3, output_dtype=output
            )
            for y in backend.run_each_tactic(plugin, x, c):
                assert y.dtype == (output or np.float16)
                assert_close(y, -0.5 * np.float64(x) @ dense.T + 3 * np.float64(c), np.float16)


def ones_times(backend, weight, x, c=None, **fields):
    """The distinct values that any tactic gives."""
    plugin = backend.creator(QuantizedMatmulPlugin)(**weight.fields(), **fields)
    return set(np.float64(results(backend, plugin, np.float16(x), c)).ravel())


def constant_weight(n, k, code=1, scale=1.0, group_size=None, **options):
    scales = np.full((n, k // (group_size or k)), scale)
    return QuantizedWeight(np.full((n, k), code), scales, group_size=group_size, **options)


@every_backend_slowly
def test_exact_cases(backend):
    for k in (96, 7392):
        assert ones_times(backend, constant_weight(3, k), np.ones((1, k))) == {k}
    for group_size in (16, 32, 64, 128, 256, 512):
        assert ones_times(
            backend, constant_weight(3, 512, 1, 0.25, group_size), np.ones((1, 512))
        ) == {128}
    fives = constant_weight(2, 32, 5, zero_points=[0, 0])
    assert ones_times(backend, fives, np.ones((1, 32))) == {160}
    nans = np.full((17, 17), np.nan, np.float32)
    assert ones_times(backend, constant_weight(17, 32), np.ones((17, 32)), nans, alpha=2) == {64}


@every_backend_slowly
@pytest.mark.parametrize("m", [1, 16, 33])
def test_partial_sums_are_never_narrow(backend, m):
    x = np.zeros((m, 2560))
    x[:, ::512] = [2048, 1, 1, 1, 1]
    assert ones_times(backend, constant_weight(3, 2560), x) == {2052}


@every_backend_slowly
@pytest.mark.parametrize("group_size", [None, 32])
def test_only_the_result_has_to_fit_its_type(backend, group_size):
    huge = constant_weight(2, 64, 127, 2.0**20, group_size)
    assert ones_times(backend, huge, np.full((1, 64), 2.0**-20)) == {127 * 64}
    tiny = constant_weight(2, 64, 127, 2.0**-30, group_size)
    assert ones_times(backend, tiny, np.full((1, 64), 2.0**15)) == {127 * 64 / 2**15}


@every_backend_slowly
@pytest.mark.parametrize("m", [1, 33])
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(bfloat16, 8), (bfloat16, 4), (np.float32, 8)],
)
def test_x_times_the_codes_need_not_fit_float32(backend, dtype, bits, m):
    def run(x, **fields):
        return results(backend, backend.creator(QuantizedMatmulPlugin)(**fields), x)

    check_extremes(run, dtype, bits, m)


@every_backend_slowly
@pytest.mark.parametrize("m", [1, 9])
def test_float32_keeps_every_bit_large_or_small(backend, m):
    def times(weight, values):
        x = np.tile(np.float32(values), (m, 1))
        return backend.run(backend.creator(QuantizedMatmulPlugin)(**weight.fields()), x)[-1]

    identity = QuantizedWeight(np.eye(64, dtype=np.int8), np.ones((64, 2)), group_size=32)
    values = np.float32(np.random.default_rng(4).uniform(1, 2, 64) * np.logspace(-28, 38, 64))
    values[-1] = np.finfo(np.float32).max
    np.testing.assert_array_equal(times(identity, values), values)
    small = constant_weight(2, 64, 127, 2.0**-20, 32)
    assert times(small, np.full(64, 2.0**110)).tolist() == [127 * 2.0**96] * 2
    for special in (np.inf, -np.inf, np.uint32(0x7F800001).view(np.float32)):
        np.testing.assert_array_equal(times(small, np.full(64, special)), [special] * 2)


@every_backend_slowly
def test_one_scale_for_all_and_the_smallest_set_of_fields(backend):
    codes = np.int8([[1, -2, 3], [4, 5, -128]])
    assert ones_times(backend, QuantizedWeight(codes, 0.5), np.ones((1, 3))) == {1, -59.5}
    plugin = backend.creator(QuantizedMatmulPlugin)(weight=codes.ravel(), scales=[1, 2])
    assert backend.run(plugin, np.ones(3, np.float16)).tolist() == [2, -238]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_input_that_starts_anywhere(device, dtype):
    rng = np.random.default_rng(2)
    weight, dense = random_weight(rng, 20, 64, 8, None, False)
    values = rng.standard_normal(129).astype(dtype)
    y = quantized_matmul(to_device(values, device)[1:].reshape(2, 64), weight)
    assert_close(to_numpy(y), np.float64(values[1:]).reshape(2, 64) @ dense.T, dtype)


def test_results_are_the_same_on_every_run(device):
    rng = np.random.default_rng(3)
    weight, _ = random_weight(rng, 300, 2048, 8, None, False)
    for m in (1, 16, 70):
        x = to_device(np.float16(rng.standard_normal((m, 2048))), device)
        assert len({to_numpy(quantized_matmul(x, weight)).tobytes() for _ in range(10)}) == 1


def test_beta_defaults_to_one_with_c_and_needs_c():
    weight, x = constant_weight(2, 4), np.ones(4, np.float16)
    assert quantized_matmul(x, weight, np.float32([1, 2])).tolist() == [5, 6]
    assert quantized_matmul(x, weight, alpha=2).tolist() == [8, 8]
    with pytest.raises(ferrule.ArgumentError, match="beta is 2, but there is no c"):
        quantized_matmul(x, weight, beta=2)


def test_dropping_a_weight_drops_its_packed_form():
    from ferrule.ops.matmul import call

    weight = constant_weight(2, 4)
    quantized_matmul(np.ones(4, np.float16), weight)
    plugin = weakref.ref(*call._plugins[weight].values())
    del weight
    gc.collect()
    assert plugin() is None


@pytest.mark.gpu
def test_a_graph_outlasts_any_number_of_other_settings():
    import torch

    weight, graph = constant_weight(64, 256), torch.cuda.CUDAGraph()
    x = torch.ones(256, dtype=torch.float16)
    for alpha in range(40):  # On the CPU, so that none of these holds the GPU's weights.
        quantized_matmul(x, weight, alpha=alpha)
    on_gpu = x.cuda()
    with torch.cuda.graph(graph):
        y = quantized_matmul(on_gpu, weight, alpha=0.5)
    for alpha in range(40, 44):
        quantized_matmul(x, weight, alpha=alpha)
    other = constant_weight(64, 256, code=3)  # It would take over the memory that was freed.
    assert quantized_matmul(on_gpu, other).tolist() == [768] * 64
    graph.replay()
    assert y.tolist() == [128] * 64


def test_only_a_few_settings_of_a_weight_are_kept():
    from ferrule.ops.matmul import call

    weight, x = constant_weight(2, 4), np.ones(4, np.float16)
    plain = quantized_matmul(x, weight)
    first = weakref.ref(*call._plugins[weight].values())
    for alpha in range(40):
        assert (quantized_matmul(x, weight, alpha=alpha) == alpha * plain).all()
    assert first() is not None
    assert len(call._plugins[weight]) == 32


def test_alpha_keeps_the_sign_of_its_zero():
    weight, x = constant_weight(2, 4), np.ones(4, np.float16)
    c = np.full(2, -0.0, np.float16)
    results = [quantized_matmul(x, weight, c, alpha) for alpha in (0.0, -0.0)]
    assert [np.signbit(y).tolist() for y in results] == [[False, False], [True, True]]


@pytest.mark.parametrize(
    ("x", "c", "message"),
    [
        (
            np.ones((2, 5), "f"),
            None,
            r"x has shape \(2, 5\), but the weights take a last axis of 4",
        ),
        (np.ones((), "f"), None, "needs an axis -1, but has only 0"),
        (np.ones(4), None, "must be float16, bfloat16 or float32, but is float64"),
        (np.ones((2, 4), "f"), np.ones(2, "f"), r"c \(2,\) does not broadcast"),
        (np.ones((2, 4), "f"), np.ones((1, 2, 3), "f"), "does not broadcast"),
    ],
)
def test_bad_inputs(x, c, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        quantized_matmul(x, constant_weight(3, 4), c)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": [1, 1, 1, 1, 1]}, "64 bytes, which is not 5 rows of 12"),
        ({"scales": []}, "64 bytes, which is not 0 rows"),
        ({"in_features": 30}, "not 2 rows of 30"),
        ({"in_features": -32}, "from 0 to 2"),
        ({"in_features": 32, "group_size": 16}, "expected 2 x 2 scales or one, but got 2"),
        ({"in_features": 32, "group_size": 8}, "from 16 up"),
        ({"group_size": 16}, "together with in_features"),
        ({"zero_points": [1, 2, 3]}, "2 scales, but 3 zero points"),
        ({"bits": 2}, "one of 8, 4, not 2"),
    ],
)
def test_fields_that_disagree(changes, message):
    with pytest.raises(ferrule.PluginError, match=message):
        QuantizedMatmulPlugin.create({"weight": np.ones(64, np.int8), "scales": [1, 1]} | changes)
