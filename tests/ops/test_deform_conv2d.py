import numpy as np
import onnx
import pytest
from arrays import to_device, to_numpy
from backends import every_backend
from command_line import ferrule_command
from hosts.onnxruntime.support import declare, open_session
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ferrule
from ferrule import ops
from ferrule.compiler.resources import kernel_resources
from ferrule.ir.target import Target
from ferrule.ops import DeformConv2dPlugin
from ferrule.plugins.compiling.definition import TYPE_CODES
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.rewriting.operators import rewrite_model

NAMES = ("x", "weight", "offset", "bias", "mask")


class Layer:
    """Inputs in the plugin's order, with the same settings as its fields and as ONNX's."""

    def __init__(
        self, x, weight, offset_groups=1, strides=(1, 1), pads=(1, 1, 1, 1), dilations=(1, 1)
    ):
        spans = np.multiply(dilations, np.subtract(weight[2:], 1)) + 1
        pixels = (np.add(x[2:], pads[:2]) + pads[2:] - spans) // strides + 1
        planes, rng = offset_groups * weight[2] * weight[3], np.random.default_rng(0)
        shapes = x, weight, (x[0], 2 * planes, *pixels), weight[:1], (x[0], planes, *pixels)
        self.inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
        self.attributes = {"strides": strides, "pads": pads, "dilations": dilations}
        self.attributes |= {"group": x[1] // weight[1], "offset_group": offset_groups}
        self.fields = dict(zip(("stride_h", "stride_w"), strides, strict=True))
        self.fields |= zip(("pad_top", "pad_left", "pad_bottom", "pad_right"), pads, strict=True)
        self.fields |= zip(("dilation_h", "dilation_w"), dilations, strict=True)

    def model(self, dtype, names=NAMES):
        node = helper.make_node("DeformConv", names, ["y"], **self.attributes)
        inputs = [declare(n, dtype, x.shape) for n, x in zip(names, self.inputs, strict=True) if n]
        graph = helper.make_graph([node], "g", inputs, [declare("y", dtype, None)])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)

    def exact(self, inputs):
        return DeformConv2dPlugin(**self.fields).reference(*(x.astype("f8") for x in inputs))


UNEVEN = Layer((2, 6, 5, 7), (4, 3, 2, 3), 3, (2, 1), (2, 0, 1, 1), (1, 2))
LAYERS = [
    UNEVEN,
    Layer((3, 32, 7, 7), (12, 16, 3, 3), 4),  # Runs of channels; images share a tile.
    Layer((1, 8, 9, 9), (130, 8, 1, 1), strides=(2, 2), pads=(0, 0, 0, 0)),
    Layer((2, 344, 2, 3), (9, 344, 3, 3)),  # Split-K.
    Layer((1, 4, 1, 6), (4, 1, 3, 3), 2),  # Depthwise.
]


def assert_close(found, expected, dtype):
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    tolerance = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}[dtype]
    np.testing.assert_allclose(
        found.astype("f8"), expected, tolerance, 2 * tolerance * expected.std()
    )


def test_the_reference_is_that_of_onnx():
    inputs = [x.astype("f8") for x in UNEVEN.inputs]
    feed = dict(zip(NAMES, inputs, strict=True))
    (expected,) = ReferenceEvaluator(UNEVEN.model("f8")).run(None, feed)
    np.testing.assert_allclose(UNEVEN.exact(inputs), expected, 1e-5, 1e-5, strict=True)


@every_backend
@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("float16", "bfloat16"))],
)
def test_layers(backend, dtype):
    for layer, given in (*((layer, 5) for layer in LAYERS), (LAYERS[1], 3), (UNEVEN, 4)):
        inputs = [x.astype(dtype) for x in layer.inputs[:given]]
        found = backend.run_checked(DeformConv2dPlugin, *inputs, **layer.fields)
        assert_close(found, layer.exact(inputs), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "float32"), ("sm_90a", "float16")])
def test_every_tactic_under_the_checker(arch, dtype):
    for layer in LAYERS[1:3]:
        inputs = [x.astype(dtype) for x in layer.inputs]
        plugin = ferrule.emulated(DeformConv2dPlugin, arch, check=True)(**layer.fields)
        tactics = plugin.tactics(*inputs, device="cpu")
        assert len(tactics) == 4
        for tactic in tactics[1:]:
            assert_close(plugin(*inputs, tactic=tactic), layer.exact(inputs), dtype)


@every_backend
def test_what_is_not_finite_stays_where_it_belongs(backend):
    x = np.float32([np.inf, 3.4e38, 1 + 2**-23, 5, 6, 7]).reshape(1, 1, 1, 6)
    weight, offset = np.ones((1, 1, 1, 1), "f"), np.zeros((1, 2, 1, 6), "f")
    offset[0, 1, 0, 3:] = np.nan, -np.inf, 1e30
    inputs = x, weight, offset, np.zeros(1, "f"), np.ones_like(x)
    found = backend.run_checked(DeformConv2dPlugin, *inputs)
    assert found.ravel().tolist() == [*x.ravel()[:3], 0, 0, 0]


def test_a_large_image_takes_several_passes(device):
    layer = Layer((2, 8, 60, 61), (2, 8, 25, 25), pads=(12, 12, 12, 12))
    x, weight, offset, bias, mask = layer.inputs
    offset[...], weight[...] = 0, 0
    weight[0, 3, 12, 12] = weight[1, 5, 12, 12] = 1  # These pick two channels.
    found = DeformConv2dPlugin(**layer.fields)(*(to_device(x, device) for x in layer.inputs))
    assert_close(to_numpy(found), x[:, [3, 5]] * mask[:, [312]] + bias[:, None, None], "float32")


def test_the_function_takes_torchvisions_arguments():
    layer = Layer((2, 4, 6, 7), (6, 2, 3, 2), 2, (2, 1), (1, 2, 1, 2), (2, 2))
    x, weight, offset, bias, mask = layer.inputs
    found = ops.deform_conv2d(x, offset, weight, bias, (2, 1), [1, 2], 2, mask)
    assert_close(found, layer.exact(layer.inputs), "float32")
    empty = ops.deform_conv2d(x[:0], offset[:0], weight, bias, (2, 1), [1, 2], 2, mask[:0])
    assert empty.shape == (0, *found.shape[1:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": 0}, "a stride is from 1"),
        ({"padding": (1, 1, 1)}, "one integer or two"),
        ({"padding": 0}, r"offset must be \(1, 18, 3, 3\)"),
        ({"dilation": 4}, "smaller than the dilated weight"),
        ({"weight": (4, 3, 3, 3)}, "whole groups"),
        ({"weight": (3, 2, 3, 3)}, "whole groups"),
        ({"weight": (4, 4, 0, 3)}, "for each offset group"),
        ({"offset": (1, 54, 5, 5)}, "must divide the 4 channels"),
        ({"bias": (5,)}, r"bias must be \(4,\)"),
        ({"mask": (1, 18, 5, 5)}, r"mask must be \(1, 9, 5, 5\)"),
    ],
)
def test_refusals(changes, message):
    given = {"x": (1, 4, 5, 5), "offset": (1, 18, 5, 5), "weight": (4, 4, 3, 3), "padding": 1}
    arguments = {k: np.zeros(v, "f") if k in NAMES else v for k, v in (given | changes).items()}
    with pytest.raises(ferrule.FerruleError, match=message):
        ops.deform_conv2d(**arguments)


def test_a_rewritten_node_with_uneven_pads_and_no_bias(tmp_path):
    model = UNEVEN.model("f4", ("x", "weight", "offset", "", "mask"))
    feed = {name: x for name, x in zip(NAMES, UNEVEN.inputs, strict=True) if name != "bias"}
    onnx.save(model, tmp_path / "in.onnx")
    rewrite_model(tmp_path / "in.onnx", tmp_path / "out.onnx")
    engine = ferrule.build(ferrule.Network.from_onnx(tmp_path / "out.onnx"), device="cpu")
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    assert_close(engine.context().run(feed)["y"], expected, "float32")


@pytest.mark.slow
def test_onnx_runtime_runs_a_rewritten_node(tmp_path):
    model, feed = UNEVEN.model("f4"), dict(zip(NAMES, UNEVEN.inputs, strict=True))
    source, target, library = (tmp_path / name for name in ("in.onnx", "out.onnx", "lib.so"))
    onnx.save(model, source)
    rewrite_model(source, target)
    ferrule_command(
        "export", "--host", "onnxruntime", "--device", "cpu", "--model", target, "-o", library
    )
    (found,) = open_session(onnx.load(target), library).run(None, feed)
    assert_close(found, UNEVEN.exact(UNEVEN.inputs), "float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_80", "float32"), ("sm_90a", "float32"), ("sm_90a", "float16")]
)
def test_no_kernel_spills_or_is_serialised(arch, dtype):
    key = VariantKey(0, (TYPE_CODES[dtype],) * 5, (TYPE_CODES[dtype],), ())
    sources = DeformConv2dPlugin._definition.compile(key, Target("cuda", arch)).sources
    kernels = [kernel for source in sources for kernel in kernel_resources(source)]
    assert kernels
    assert [(kernel.kernel, kernel.problems) for kernel in kernels if kernel.problems] == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_matches_torchvision(dtype):
    torchvision = pytest.importorskip("torchvision")
    for layer in (
        Layer((8, 64, 56, 56), (64, 64, 3, 3)),
        Layer((8, 512, 14, 14), (512, 512, 3, 3), strides=(2, 2)),
        Layer((3, 96, 33, 21), (200, 48, 3, 2), 4, (1, 2), (2, 1, 2, 1), (2, 1)),
        Layer((2, 3, 40, 50), (16, 3, 5, 5)),
    ):
        tensors = [to_device(x.astype(dtype), "cuda") for x in layer.inputs]
        x, weight, offset, bias, mask = (tensor.double() for tensor in tensors)
        options = [layer.attributes[name][:2] for name in ("strides", "pads", "dilations")]
        expected = to_numpy(torchvision.ops.deform_conv2d(x, offset, weight, bias, *options, mask))
        plugin = DeformConv2dPlugin(**layer.fields)
        for tactic in plugin.tactics(*tensors, device="cuda"):
            assert_close(to_numpy(plugin(*tensors, tactic=tactic)), expected, dtype)
