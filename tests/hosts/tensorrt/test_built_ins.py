"""The built-ins through the V3 lifecycles, NVIDIA's ROIAlign in our host, and the examples."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from arrays import to_device, to_numpy
from hosts.tensorrt.support import HERE, export_for_this_machine, runtime_file

import ferrule
from ferrule.hosts import tensorrt
from ferrule.plugins.exporting.export import Use

RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(-127, 128, (40, 96), np.int8)
SCALES = RANDOM.uniform(0.01, 0.02, 40).astype(np.float32)


@pytest.fixture(scope="module")
def built_ins(tmp_path_factory):
    nonzero, matmul = map(ferrule.registry.find, ("NonZeroPlugin", "QuantizedMatmulPlugin"))
    uses = [
        *(Use(nonzero(rowOrder=order), ("float16",)) for order in (0, 1)),
        Use(matmul(weight=CODES, scales=SCALES), ("float16", "absent")),
    ]
    path = export_for_this_machine(uses, tmp_path_factory.mktemp("built_ins") / "lib.so")
    return tensorrt.open_library(path).creators


@pytest.mark.parametrize("row_order", [0, 1])
def test_nonzero(built_ins, device, row_order):
    x = (np.random.default_rng(1).random((130, 77)) < 0.3).astype(np.float16)
    indices, count = built_ins[0](rowOrder=row_order)(to_device(x, device))
    expected = np.argwhere(x)
    assert to_numpy(count) == len(expected)
    np.testing.assert_array_equal(to_numpy(indices), expected if row_order else expected.T)


@pytest.mark.parametrize("rows", [0, 1, 33])
def test_matmul_with_every_tactic(built_ins, device, rows):
    plugin = built_ins[1](weight=CODES, scales=SCALES, alpha=2)
    x = np.random.default_rng(2).normal(size=(rows, 96)).astype(np.float16)
    expected = 2 * x.astype(np.float64) @ (CODES * SCALES[:, None]).T
    for tactic in plugin.tactics(x, device=device):
        y = to_numpy(plugin(to_device(x, device), tactic=tactic))
        np.testing.assert_allclose(y, expected, rtol=2e-3, atol=2e-2)


@pytest.mark.gpu
def test_the_matmul_is_timed_on_noise_for_zero_points_and_refuses_a_real_bad_one(tmp_path):
    weight = ferrule.quantize(RANDOM.normal(size=(64, 256)), 4, 128, symmetric=False)
    fields = weight.fields()
    arrays = {name: fields.pop(name) for name in ("weight", "scales", "zero_points")}
    fields["constant_inputs"] = ",".join(arrays)
    use = Use(ferrule.ops.QuantizedMatmulPlugin(**fields), ("float16", "absent"))
    (creator,) = tensorrt.open_library(export_for_this_machine([use], tmp_path / "lib.so")).creators
    x = RANDOM.normal(size=(4, 256)).astype(np.float16)

    def run(arrays):
        return to_numpy(creator(**fields)(*(to_device(a, "cuda") for a in (x, *arrays.values()))))

    np.testing.assert_allclose(run(arrays), x @ weight.dequantize().T, rtol=1e-2, atol=5e-2)
    with pytest.raises(ferrule.FerruleError, match="a zero point of 4-bit weights is above 16"):
        run(arrays | {"zero_points": np.full_like(arrays["zero_points"], 99)})


@pytest.mark.gpu
def test_nvidias_roi_align_matches_torchvision(major):
    (creator,) = ferrule.load(runtime_file(major, "tensorrt_lean_libs/libnvinfer_vc_plugin.so.*"))
    torchvision = pytest.importorskip("torchvision")
    import torch

    plugin = creator(
        coordinate_transformation_mode=1,
        mode=1,
        output_height=7,
        output_width=5,
        sampling_ratio=2,
        spatial_scale=0.5,
    )
    torch.manual_seed(0)
    x, corners = torch.rand(2, 8, 32, 32, device="cuda"), torch.rand(9, 2, device="cuda") * 30
    boxes = torch.cat([corners, corners + 2 + torch.rand(9, 2, device="cuda") * 30], 1)
    images = torch.randint(2, (9,), dtype=torch.int32, device="cuda")
    expected = torchvision.ops.roi_align(
        x, torch.cat([images[:, None], boxes], 1), (7, 5), 0.5, 2, aligned=True
    )
    torch.testing.assert_close(plugin(x, boxes, images), expected)

    network = ferrule.Network()
    shapes = {"x": x.shape, "boxes": ("n", 4), "images": ("n",)}
    inputs = (
        network.add_input(name, "int32" if name == "images" else "float32", tuple(shape))
        for name, shape in shapes.items()
    )
    network.add_output("y", network.add_plugin(plugin, *inputs))
    context = ferrule.build(network, {"n": (1, 4, 9)}, device="cuda").context()
    for n in (9, 3, 9):
        y = context.run({"x": x, "boxes": boxes[:n], "images": images[:n]})["y"]
        torch.testing.assert_close(y, expected[:n])


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="no TensorRT builder")
@pytest.mark.parametrize(
    "command",
    ["nonzero.py --tensorrt", "nonzero.py --tensorrt --columnOrder --fp16", "digits_tensorrt.py"],
)
def test_the_examples_in_tensorrt(command):
    examples = HERE.parents[2] / "examples"
    printed = subprocess.check_output([sys.executable, *command.split()], cwd=examples, text=True)
    assert printed.endswith("PASSED\n")
