import ml_dtypes
import numpy as np
import pytest
from arrays import assert_identical, to_device, to_numpy
from backends import every_backend
from oracles import detections, onnx_nms

import ferrule
from ferrule.ops import DynamicNmsPlugin, NmsPlugin, nms, nms_padded


def check(backend, boxes, scores, expected, **fields):
    found = backend.run_checked(NmsPlugin, boxes, scores, **fields)
    for indices, count in (found, NmsPlugin(**fields).reference(boxes, scores)):
        assert_identical(indices, expected)
        assert count == len(expected)


@every_backend
@pytest.mark.parametrize(
    ("size", "iou"), [(1, 0.5), (128, 0.0), (700, 0.3), (700, 0.7), (300, 1.0)]
)
def test_one_class(backend, size, iou):
    boxes, scores = detections(1, 1, size)
    scores = scores.round(2)  # Ties go by index.
    expected = onnx_nms()(boxes, scores, size, iou, -1)[:, 2]
    check(backend, boxes[0], scores[0, 0], expected, iou_threshold=iou)


@every_backend
@pytest.mark.parametrize(
    ("box_format", "most", "least"),
    [("corners", 0, 0), ("corners", 7, 0), ("any_corners", 70, 0.2), ("center", 999, 0.9)],
)
def test_batches_and_classes(backend, box_format, most, least):
    boxes, scores = detections(2, 3, 300)
    scores[1, 1] = 0
    if box_format == "any_corners":
        boxes[:, ::2] = boxes[:, ::2][..., [2, 1, 0, 3]]
    expected = onnx_nms(center=box_format == "center")(boxes, scores, most, 0.5, least)
    fields = {"score_threshold": least, "max_per_class": most, "box_format": box_format}
    check(backend, boxes, scores, expected, **fields)


@every_backend
def test_a_chain_in_which_each_box_frees_the_next_but_one(backend):
    left = np.arange(300, dtype=np.float32)
    boxes = np.stack([left, 0 * left, left + 4, 0 * left + 1], axis=1)
    check(backend, boxes, -left, np.arange(0, 300, 2))


@every_backend
def test_odd_boxes_and_scores(backend):
    boxes = np.array(
        [[0, 0, 0, 0], [0, 0, 0, 0], [2, 2, 0, 0], [0, 0, 2, 2], [0, 0, 2, np.nan]], "f4"
    )
    scores = np.array([-np.inf, 1, np.inf, np.nan, 1], "f4")
    check(backend, boxes, scores, np.array([3, 2, 1, 4, 0]))


@every_backend
@pytest.mark.parametrize("shape", [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_empty(backend, shape):
    check(backend, *detections(*shape), np.zeros((0, 3), np.int64))


@every_backend
def test_settings_as_inputs(backend):
    boxes, scores = detections(2, 2, 300)
    scores[0, 0, :200] = -np.inf
    for most, iou, least in ((7, 0.5, 0.2), (2**62, 0.3, -np.inf), (0, 0.5, 0), (-3, 0.5, 0)):
        inputs = boxes, scores, np.array([most]), np.array(iou, "f"), np.array([least], "f")
        found = backend.run_checked(DynamicNmsPlugin, *inputs, box_format="any_corners")
        for indices, _ in (found, DynamicNmsPlugin().reference(*inputs)):
            assert_identical(indices, onnx_nms()(*inputs))


@every_backend
def test_settings_that_are_empty_or_wrong(backend):
    tensors, nothing = (*detections(1, 1, 9), np.array(9)), np.zeros(0, "f")
    indices, _ = backend.run_checked(DynamicNmsPlugin, *tensors, nothing, nothing)
    assert_identical(indices, onnx_nms()(*tensors, 0, -1))
    with pytest.raises(ferrule.FerruleError, match="iou_threshold must be one number"):
        backend.run_checked(DynamicNmsPlugin, *tensors, np.zeros(2, "f"), nothing)
    with pytest.raises(ferrule.ExecutionError, match="iou_threshold must be from 0 to 1"):
        backend.run_checked(DynamicNmsPlugin, *tensors, np.array(1.5, "f"), nothing)


@pytest.mark.parametrize(
    "dtype", [np.float16, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.slow)]
)
def test_many_boxes_in_16_bits(device, dtype):
    boxes, scores = (array.astype(dtype) for array in detections(1, 2, 9000))
    found = nms(to_device(boxes, device), to_device(scores, device), 0.6, score_threshold=0.25)
    assert_identical(to_numpy(found), onnx_nms()(boxes, scores, 9000, 0.6, 0.25))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "iou"), [(0, 0.5), (1000, 0.3), (9000, 0.5), (9000, 0.7)])
def test_matches_torchvision(size, iou):
    torchvision = pytest.importorskip("torchvision")
    boxes, scores = (to_device(x, "cuda") for x in detections(1, 1, size))
    boxes, scores = boxes[0], scores[0, 0].round(decimals=3)  # Ties go by index.
    assert nms(boxes, scores, iou).tolist() == torchvision.ops.nms(boxes, scores, iou).tolist()


@pytest.mark.gpu
def test_each_class_matches_torchvision():
    torchvision = pytest.importorskip("torchvision")
    boxes, scores = (to_device(x, "cuda") for x in detections(2, 3, 2000))
    expected = []
    for image, label in np.ndindex(2, 3):
        passing = (scores[image, label] > 0.25).nonzero()[:, 0]
        kept = torchvision.ops.nms(boxes[image, passing], scores[image, label, passing], 0.5)
        expected += [[image, label, box] for box in passing[kept[:100]].tolist()]
    assert nms(boxes, scores, 0.5, score_threshold=0.25, max_per_class=100).tolist() == expected


@pytest.mark.parametrize("capacity", [0, 4, 200])
def test_padded(device, capacity):
    arrays = detections(2, 2, 30)
    for boxes, scores in (arrays, (arrays[0][0], arrays[1][0, 0])):
        expected = nms(boxes, scores, 0.5)
        found, count = nms_padded(
            to_device(boxes, device), to_device(scores, device), 0.5, capacity
        )
        assert (len(found), to_numpy(count)) == (capacity, len(expected))
        assert_identical(to_numpy(found)[: len(expected)], expected[:capacity])
        assert (to_numpy(found)[len(expected) :] == -1).all()


@pytest.mark.parametrize(
    ("boxes", "scores", "options", "message"),
    [
        ((3, 5), (3,), {}, r"must be \[N, 4\] and \[N\]"),
        ((3, 4), (1, 1, 3), {}, "but are"),
        ((2, 3, 4), (1, 2, 3), {}, "but are"),
        ((4,), (), {}, "but are"),
        ((3, 4), (3,), {"iou_threshold": np.nan}, "from 0 to 1"),
        ((3, 4), (3,), {"iou_threshold": [0.5, 0.6]}, "iou_threshold"),
        ((3, 4), (3,), {"max_per_class": -2}, "cannot be -2"),
        ((3, 4), (3,), {"box_format": "xywh"}, "any_corners or center"),
    ],
)
def test_refusals(boxes, scores, options, message):
    with pytest.raises(ferrule.FerruleError, match=message):
        nms(np.zeros(boxes, "f4"), np.zeros(scores, "f4"), **{"iou_threshold": 0.5, **options})
