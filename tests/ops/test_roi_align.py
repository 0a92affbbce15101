import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from arrays import to_device, to_numpy
from backends import every_backend
from oracles import proposals

import ferrule
from ferrule.ops import RoiAlignPlugin, roi_align

ODD_BOXES = [
    [0, 0, 0, 0],
    [9, 7, 9, 30],  # No width.
    [30, 20, 10, 5],  # Both pairs of corners swapped.
    [30, 5, 10, 20],  # One pair, so that the area is negative.
    [-500, -400, -300, -200],
    [-40, -30, 700, 500],
    [-3, -3, -1, -1],  # With a scale of 1/2, samples on the margin and beyond it.
    [39, 27, 41, 29],
]
SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


def sample(plane, y, x):
    height, width = plane.shape[-2:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    return sum(
        plane[..., row, column] * (1 - abs(y - row)) * (1 - abs(x - column))
        for row in {math.floor(y), math.ceil(y)}
        for column in {math.floor(x), math.ceil(x)}
    )


def oracle(x, boxes, size, scale, ratio, aligned):
    """The definition, sample by sample, in float64."""
    y = np.zeros((len(boxes), x.shape[1], *size))
    for result, (image, *corners) in zip(y, boxes.astype("f8"), strict=True):
        start, stop = np.reshape(corners, (2, 2))[:, ::-1] * scale - aligned / 2
        side = (stop - start if aligned else np.maximum(stop - start, 1)) / size
        grid = np.array([ratio] * 2) if ratio > 0 else np.ceil(side).clip(0).astype(int)
        planes = x[int(image)].astype("f8")
        for place, step in itertools.product(np.ndindex(size), np.ndindex(*grid)):
            at = start + side * (place + (np.array(step) + 0.5) / grid)
            result[:, *place] += sample(planes, *at) / grid.prod()
    return y


def with_images(boxes, batch=2):
    return np.column_stack([np.arange(len(boxes)) % batch, boxes]).astype(np.float32)


def pyramid(count=4, channels=3, dtype="float32"):
    random = np.random.default_rng(0)
    shapes = [(2, channels, max(60 >> i, 1), max(76 >> i, 1)) for i in range(count)]
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


@every_backend
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("size", "ratio"), [((3, 4), 2), ((2, 1), 3), ((4, 2), -1)])
def test_one_level(backend, size, ratio, aligned):
    x = np.random.default_rng(0).normal(size=(2, 19, 14, 20)).astype(np.float32)
    odd = np.clip(ODD_BOXES, -150, 150)  # The oracle visits every sample.
    boxes = with_images([*proposals(20, 280, 400) / 10, *odd])
    fields = {"output_height": size[0], "output_width": size[1], "sampling_ratio": ratio}
    fields |= {"scales": [0.5], "aligned": aligned}
    found = backend.run_checked(RoiAlignPlugin, boxes, None, x, **fields)
    expected = oracle(x, boxes, size, 0.5, ratio, aligned)
    for result in (found, RoiAlignPlugin(**fields).reference(boxes, None, x)):
        np.testing.assert_allclose(result, expected.astype("f"), atol=2e-5, strict=True)


@every_backend
@pytest.mark.parametrize(
    ("scales", "chosen"),
    [
        (SCALES, [0, 0, 0, 1, 1, 2, 2, 3, 3, None]),
        (SCALES[1:3], [0, 0, 0, 0, 0, 1, 1, 1, 1, None]),
        ([2.0**-i for i in range(9)], [0, 1, 2, 3, 3, 4, 4, 5, 7, None]),
        (SCALES[1::2], [0, 0, 0, 0, 0, 1, 1, None, None, None]),  # torchvision counts octaves.
    ],
)
def test_a_box_takes_the_level_of_its_size(backend, scales, chosen):
    levels = pyramid(len(scales))
    sides = [0, 30, 111, 112, 223, 224, 447, 448, 2000]
    boxes = with_images([*([5, 3, 5 + 2 * side, 3 + side / 2] for side in sides), ODD_BOXES[3]])
    fields = {"scales": scales, "output_height": 2, "output_width": 3, "sampling_ratio": 2}
    found = backend.run_checked(RoiAlignPlugin, boxes, None, *levels, **fields)
    expected = np.zeros_like(found)
    for k, i in enumerate(chosen):
        if i is not None:
            expected[k] = oracle(levels[i], boxes[k : k + 1], (2, 3), scales[i], 2, False)[0]
    for result in (found, RoiAlignPlugin(**fields).reference(boxes, None, *levels)):
        np.testing.assert_allclose(result, expected, atol=2e-5, strict=True)


@every_backend
@pytest.mark.parametrize("ratio", [2, -1])
def test_wild_boxes_give_zeros_in_a_bounded_time(backend, ratio):
    wild = [
        [np.nan, 0, 5, 5],
        [-np.inf, 0, np.inf, 5],
        [-1e30, -1e30, 2e30, 2e30],
        [-1e9, -1e9, 2e9, 2e9],
    ]
    fields = {"scales": [1], "sampling_ratio": ratio, "aligned": True}
    found = backend.run_checked(RoiAlignPlugin, with_images(wild), None, pyramid(1)[0], **fields)
    np.testing.assert_allclose(found, 0, atol=1e-9)


@every_backend
@pytest.mark.parametrize("bad", [2, -1, -0.5, np.nan, 2.0**32, np.int64(-1), np.int64(2**32)])
def test_an_image_outside_the_batch_is_an_error(backend, bad):
    boxes, images = with_images(ODD_BOXES), None
    if isinstance(bad, np.int64):
        boxes, images = boxes[:, 1:].copy(), np.where(np.arange(len(boxes)) == 3, bad, 0)
    else:
        boxes[3, 0] = bad
    with pytest.raises(ferrule.ExecutionError, match="outside the batch"):  # noqa: PT012
        backend.run_checked(RoiAlignPlugin, boxes, images, *pyramid(1), scales=[0.25])
        ferrule.synchronize(backend.device)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "box_type"), [("float16", "float32"), ("bfloat16", "bfloat16")])
def test_halves_are_summed_in_float32(device, dtype, box_type):
    x, boxes = pyramid(1, dtype=dtype)[0], with_images(proposals(9, 240, 304)).astype(box_type)
    found = to_numpy(roi_align(to_device(x, device), to_device(boxes, device), 3, 0.25, 4))
    assert found.dtype == dtype
    expected = oracle(x, boxes, (3, 3), 0.25, 4, False)
    np.testing.assert_allclose(found.astype("f"), expected, float(ml_dtypes.finfo(dtype).eps), 2e-5)


@pytest.mark.parametrize("counts", [[4], [3, 5], [0, 2], [0, 0]])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_list_has_the_boxes_of_each_image(counts, convert):
    levels, lists = pyramid(), [proposals(n, 240, 304, seed=n) for n in counts]
    rows = np.column_stack([np.repeat(range(len(counts)), counts), np.concatenate(lists)])
    found = roi_align([*map(convert, levels)], [*map(convert, lists)], [2, 3], SCALES)
    assert found.shape == (sum(counts), 3, 2, 3)
    np.testing.assert_array_equal(found, roi_align(levels, rows.astype("f"), (2, 3), SCALES))


def test_lists_compile_as_one_graph():
    levels = [*map(torch.from_numpy, pyramid())]
    lists = [torch.from_numpy(proposals(n, 240, 304, seed=n)) for n in (3, 5)]
    compiled = torch.compile(roi_align, fullgraph=True, backend="eager")
    assert compiled(levels, lists, 2, SCALES).equal(roi_align(levels, lists, 2, SCALES))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "ratio"), [(7, 2), (14, 2), ((5, 3), -1)])
def test_matches_torchvision(size, ratio):
    theirs = pytest.importorskip("torchvision").ops
    levels = [to_device(level, "cuda") for level in pyramid(channels=37)]
    lists = [proposals(300, 240, 304) * 1.5 - 60, np.float32(ODD_BOXES)]
    lists = [to_device(each, "cuda") for each in lists]
    for boxes, aligned in itertools.product(
        (lists, to_device(with_images(ODD_BOXES), "cuda")), (False, True)
    ):
        arguments = levels[0], boxes, size, 0.25, ratio, aligned
        torch.testing.assert_close(
            roi_align(*arguments), theirs.roi_align(*arguments), rtol=0, atol=1e-4
        )
    for step in (1, 2):
        named = {str(i): level for i, level in enumerate(levels[::step])}
        expected = theirs.MultiScaleRoIAlign([*named], size, ratio)(named, lists, [(240, 304)] * 2)
        found = roi_align(levels[::step], lists, size, SCALES[::step], ratio)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": zeros(3, 4)}, r"\[K, 5\] or a list"),
        ({"boxes": [zeros(3, 5)]}, r"\[L, 4\] for each image"),
        ({"boxes": []}, r"\[L, 4\] for each image"),
        ({"x": []}, "levels"),
        ({"x": [zeros(1, 2, 4, 4)] * 2}, "2 levels, but 1 scales"),
        ({"x": [zeros(1, 2, 4, 4), zeros(1, 3, 2, 2)], "spatial_scale": [1, 0.5]}, "2 channels"),
        ({"x": [zeros(1, 2, 4, 4)] * 2, "spatial_scale": [0.5, 1]}, "finest level must come first"),
        ({"x": zeros(1, 2, 0, 4)}, "no pixels"),
        ({"spatial_scale": np.nan}, "above 0"),
        ({"output_size": 0}, "from 1 to"),
        ({"output_size": (1, 2, 3)}, "one integer or two"),
        ({"sampling_ratio": 2**32}, "at most"),
    ],
)
def test_refusals(changes, message):
    arguments = {"x": zeros(1, 2, 4, 4), "boxes": zeros(3, 5), "output_size": 2}
    with pytest.raises(ferrule.FerruleError, match=message):
        roi_align(**arguments | changes)
