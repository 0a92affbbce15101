"""The expert layer, against sums that are worked out here a token at a time."""

import numpy as np
import pytest
import torch
from arrays import to_device, to_numpy
from backends import Backend, every_backend_slowly
from ml_dtypes import bfloat16
from quantized import assert_close, random_floats, random_weight

import ferrule
from ferrule import ops
from ferrule.hosts import tensorrt
from ferrule.ops import QuantizedExpertsPlugin
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices

GPT_OSS = {"alpha": 1.702, "limit": 0.75, "up_offset": 1.0}  # With a limit that many values reach.
ARRAYS = ("weight", "scales", "zero_points", "e4m3_scales", "e8m0_scales")


class Layer:
    """`format` is what `random_weight` or `random_floats` takes after the sizes."""

    def __init__(self, format, experts=5, hidden=192, inner=64, has_biases=False, **options):
        self.rng, self.options = np.random.default_rng(0), options
        self.experts, self.hidden = experts, hidden
        self.fields = {"experts": experts, "hidden_size": hidden, "intermediate_size": inner}
        self.dense, self.biases = [], []
        for name, n, k in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
            if is_integer := len(format) == 3:
                weight, dense = random_weight(self.rng, experts * n, k, *format)
                own = weight.fields()
            else:
                own, dense = random_floats(self.rng, experts * n, k, format)
            self.fields |= {f"{name}_{array}": own[array] for array in ARRAYS if array in own}
            self.fields |= {x: own[x] for x in ("group_size", "group_rows") if x in own}
            self.fields["format"] = f"{'int' if is_integer else 'fp'}{own['bits']}"
            self.dense.append(dense.reshape(experts, n, k))
            bias = self.rng.standard_normal((experts, n))
            self.biases += [bias.astype(bfloat16 if name == "down" else np.float32)] * has_biases
        self.fields |= options

    def inputs(self, dtype, tokens, top_k=2):
        x = self.rng.standard_normal((tokens, self.hidden)) / self.hidden**0.5 / self.dense[0].std()
        ids = self.rng.integers(0, self.experts, (tokens, top_k))
        return x.astype(dtype), ids, np.float32(self.rng.uniform(-1, 1, ids.shape)), *self.biases

    def expected(self, x, ids, weights, first_bias=None, last_bias=None):
        y, options = np.zeros(x.shape), {"alpha": 1, "limit": np.inf, "up_offset": 0} | self.options
        for (token, slot), expert in np.ndenumerate(ids):
            both = self.dense[0][expert] @ np.float64(x[token])
            gate, up = np.split(both + (0 if first_bias is None else first_bias[expert]), 2)
            gate, up = gate.clip(max=options["limit"]), up.clip(-options["limit"], options["limit"])
            if options.get("activation") == "gelu_tanh":
                gate = torch.nn.functional.gelu(torch.tensor(gate), approximate="tanh").numpy()
            else:
                gate = gate / (1 + np.exp(-options["alpha"] * gate))
            row = self.dense[1][expert] @ (gate * (up + options["up_offset"]))
            y[token] += float(weights[token, slot]) * (
                row + (0 if last_bias is None else last_bias[expert])
            )
        return y

    def plugin(self, backend):
        return backend.creator(QuantizedExpertsPlugin)(**self.fields)

    def check(self, backend, *inputs):
        y = backend.run(self.plugin(backend), *inputs)
        assert y.dtype == inputs[0].dtype
        assert_close(y, self.expected(*inputs), y.dtype)
        return y


INT4 = (4, 64, False)


@every_backend_slowly
@pytest.mark.parametrize(
    ("format", "options"),
    [
        (INT4, {}),
        ((4, None, False), {"activation": "gelu_tanh"}),
        pytest.param(INT4, {"hidden": 144, "inner": 80}, marks=pytest.mark.slow),
        ((4, 32, True), {"has_biases": True, **GPT_OSS}),
    ],
)
def test_groups_activations_and_biases(backend, format, options):
    layer = Layer(format, **options)
    for tokens, top_k in ((1, 1), (1, 11), (15, 3)):
        layer.check(backend, *layer.inputs(np.float16, tokens, top_k))


@every_backend_slowly
@pytest.mark.parametrize("tokens", [3, 90])
def test_a_group_far_smaller_than_its_rows_largest_keeps_its_precision(backend, tokens):
    """Each row's first group is made huge, and meets only zeros. Expert 0 stays as it was."""
    layer = Layer(INT4, inner=128, has_biases=True)
    x, ids, weights, first_bias, last_bias = layer.inputs(np.float16, tokens)
    x[:, :64], first_bias[:, :64], layer.dense[0][:, :64] = 0, 0, 0
    for name in ("gate_up_weight", "gate_up_scales", "down_scales"):
        layer.fields[name] = layer.fields[name].copy()
    layer.fields["gate_up_weight"].reshape(5, 256, -1)[:, :64] = 0
    for name, rows in (("gate_up", 256), ("down", 192)):
        layer.fields[f"{name}_scales"].reshape(5, rows, -1)[1:, rows // 3 :, 0] *= 2.0**40
    layer.check(backend, x, ids, weights, first_bias, last_bias)


@every_backend_slowly
def test_all_tokens_at_one_expert(backend):
    layer = Layer(INT4, experts=70, hidden=64, inner=64)
    x, ids, weights = layer.inputs(np.float16, 141)
    for expert in (0, 69):
        layer.check(backend, x, np.full_like(ids, expert), weights)


@every_backend_slowly
def test_a_tokens_result_does_not_depend_on_the_others(backend):
    layer = Layer(INT4)
    x, ids, weights = layer.inputs(np.float16, 20)
    y = layer.check(backend, x, ids, weights)
    x[0], ids[1:10] = np.nan, 3
    other = backend.run(
        layer.plugin(backend), x[::-1].copy(), np.int32(ids[::-1]), weights[::-1].copy()
    )
    np.testing.assert_array_equal(other[:10][::-1], y[10:])
    assert np.isnan(other[-1]).all()


@every_backend_slowly
def test_no_tokens_and_unaligned_ones(backend):
    layer = Layer(INT4)
    assert backend.run(layer.plugin(backend), *layer.inputs(np.float16, 0)).shape == (0, 192)
    x, ids, weights = layer.inputs(np.float16, 3)
    shifted = to_device(np.append(x[0, 0], x), backend.device)[1:].reshape(x.shape)
    y = layer.plugin(backend)(shifted, *(to_device(a, backend.device) for a in (ids, weights)))
    assert_close(to_numpy(y), layer.expected(x, ids, weights), np.float16)


@every_backend_slowly
@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1])
def test_a_bad_id_is_reported(backend, bad):
    layer = Layer(INT4)
    x, ids, weights = layer.inputs(np.float16, 4)
    plugin, wrong = layer.plugin(backend), ids.copy()
    wrong[2, 1] = bad
    results = []
    with pytest.raises(ferrule.ExecutionError, match="an expert id is negative, or not less"):  # noqa: PT012
        results.append(backend.run(plugin, x, wrong, weights))
        backend.run(plugin, x, ids, weights)  # A GPU's failure is raised by the next call.
    for y in results:
        assert np.isnan(y).any(1).tolist() == [False, False, True, False]
    layer.check(backend, x, ids, weights)


@pytest.mark.slow
def test_each_height_of_hoppers_narrow_tiles():
    layer = Layer(INT4, experts=7, hidden=320, inner=192)
    counts = [1, 3, 0, 7, 9, 16, 18]
    x, ids, *others = layer.inputs(np.float16, sum(counts) // 2)
    ids = layer.rng.permutation(np.arange(7).repeat(counts)).reshape(ids.shape)
    layer.check(Backend("emulated"), x, ids, *others)


@pytest.mark.slow
def test_each_width_of_hoppers_large_tiles():
    layer = Layer("mxfp4", experts=7, hidden=208, inner=112, has_biases=True, **GPT_OSS)
    counts = [20, 50, 0, 81, 128, 130, 301]
    x, ids, *others = layer.inputs(bfloat16, sum(counts) // 2)
    ids = layer.rng.permutation(np.arange(7).repeat(counts)).reshape(ids.shape)
    layer.check(Backend("emulated"), x, ids, *others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "format", "tokens"),
    [
        ("sm_80", bfloat16, (16, 64), 3),
        ("sm_80", bfloat16, (16, 64), 90),
        ("sm_75", np.float16, (8, 16, True), 9),
    ],
)
def test_other_gpus_under_the_checker(arch, dtype, format, tokens):
    layer = Layer(format, has_biases=True)
    inputs = layer.inputs(dtype, tokens)
    y = ferrule.emulated(QuantizedExpertsPlugin, arch, check=True)(**layer.fields)(*inputs)
    assert_close(y, layer.expected(*inputs), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        (bfloat16, (4, 128, True)),
        (bfloat16, (8, None, False)),
        (np.float16, (8, 64, True)),
        (np.float16, (128, 128)),
        (bfloat16, (1, 0)),
        (bfloat16, "mxfp4"),
        (np.float16, "nvfp4"),
        (np.float32, (8, 32, True)),
    ],
)
def test_formats_with_few_and_many_tokens(dtype, format):
    layer = Layer(format, experts=8, hidden=1216, inner=448, has_biases=True, **GPT_OSS)
    for tokens in (1, 9, 50, 100, 150, 500, 700):
        layer.check(Backend("cuda"), *layer.inputs(dtype, tokens))


def exported(layer, dtype, arch, folder):
    use = Use(QuantizedExpertsPlugin(**layer.fields), (np.dtype(dtype).name,))
    return tensorrt.export([use], folder / "lib.so", archs=[arch]).path


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("host", "dtype", "format"),
    [
        ("direct", np.float16, INT4),
        ("tensorrt", bfloat16, (8, None, False)),
        ("compute_80", bfloat16, (4, 128, True)),
        ("compute_80", np.float16, (16, 64)),
    ],
)
def test_a_graph_follows_new_ids(host, dtype, format, tmp_path):
    """PTX for compute_80 has the kernels of other GPUs than Hopper, and runs on any later one."""
    layer, creator = Layer(format, experts=9, hidden=448, inner=192), QuantizedExpertsPlugin
    if host != "direct":
        arch = host if host == "compute_80" else devices.target_of(devices.Device("cuda")).arch
        (creator,) = tensorrt.open_library(exported(layer, dtype, arch, tmp_path)).creators
    plugin = creator(**layer.fields)
    for tokens in (1, 20, 90, 400):
        tensors = [to_device(x, "cuda") for x in layer.inputs(dtype, tokens)]
        plugin(*tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = plugin(*tensors)
        for choices in (range(9), [8], [0, 5], range(9)):
            x, ids, weights = layer.inputs(dtype, tokens)
            ids = layer.rng.choice(choices, ids.shape)
            for tensor, array in zip(tensors, (x, ids, weights), strict=True):
                tensor.copy_(to_device(array, "cuda"))
            graph.replay()
            assert_close(to_numpy(y), layer.expected(x, ids, weights), dtype)


@pytest.mark.gpu
def test_two_streams_share_the_gpu():
    """For a few tokens, one CTA waits for another, and each kernel wants every SM."""
    layer = Layer(INT4, experts=32, hidden=1024, inner=512)
    plugin, inputs = layer.plugin(Backend("cuda")), layer.inputs(np.float16, 16, 4)
    tensors = [to_device(x, "cuda") for x in inputs]
    first, results = plugin(*tensors), []
    assert_close(to_numpy(first), layer.expected(*inputs), np.float16)
    for stream in [torch.cuda.Stream(priority=priority) for priority in (0, -1)] * 100:
        with torch.cuda.stream(stream):
            results.append(plugin(*tensors))
    torch.cuda.synchronize()
    assert all(torch.equal(y, first) for y in results)


def test_the_function_takes_stacked_weights():
    layer = Layer(INT4, has_biases=True, **GPT_OSS)
    weights = [ferrule.quantize(x.reshape(-1, x.shape[2]), 4, 32) for x in layer.dense]
    layer.dense = [w.dequantize().reshape(5, -1, w.shape[1]) for w in weights]
    inputs = layer.inputs(np.float16, 6)
    for layer.options in (GPT_OSS, {}):
        y = ops.quantized_experts(*inputs[:3], *weights, *inputs[3:], **layer.options)
        assert_close(y, layer.expected(*inputs), np.float16)


@pytest.mark.parametrize(
    ("gate_up", "down", "problem"),
    [
        (((64, 32), 4), ((64, 32), 4), r"gate_up must be \[E \* 2I, H\]"),
        (((64, 32), 4), ((64, 16), 8), "need one format"),
        (((32, 32), 4), ((64, 8), 4), "intermediate_size is a multiple of 16"),
        (((64, 32), 4, 24), ((64, 16), 4, 24), "a multiple of 16; not 24"),
        (((64, 16), 4), ((32, 16), 4), "take a last axis of 16"),
    ],
)
def test_weights_that_do_not_fit_are_refused(gate_up, down, problem):
    weights = (ferrule.quantize(np.ones(shape), *format) for shape, *format in (gate_up, down))
    inputs = np.ones((1, 32), np.float16), np.int32([[0]]), np.float32([[1]])
    with pytest.raises(ferrule.FerruleError, match=problem):
        ops.quantized_experts(*inputs, *weights)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"experts": 6}, "gate_up_weight has"),
        ({"experts": 1025}, "from 1 to 1024 experts"),
        ({"down_scales": [1, 2]}, "down_scales needs 960 numbers"),
        ({"down_zero_points": [1]}, "but 1 zero points"),
        ({"down_e8m0_scales": [1]}, "integers cannot have"),
        ({"format": "fp4", "down_e8m0_scales": [1]}, "down needs 960 8-bit scales"),
        ({"activation": "relu"}, "gelu_tanh"),
        ({"limit": -1.0}, "limit is positive"),
    ],
)
def test_fields_that_do_not_fit_are_refused(changes, problem):
    with pytest.raises(ferrule.PluginError, match=problem):
        QuantizedExpertsPlugin(**Layer(INT4).fields | changes)


@pytest.mark.parametrize("position", range(1, 5))
def test_inputs_of_other_shapes_are_refused(position):
    layer = Layer(INT4, has_biases=True)
    inputs = list(layer.inputs(np.float16, 3))
    inputs[position] = inputs[position][1:]
    with pytest.raises(ferrule.ArgumentError, match="must have shape"):
        QuantizedExpertsPlugin(**layer.fields)(*inputs)
