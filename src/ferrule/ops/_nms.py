"""Non-maximum suppression (NMS)."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

import ferrule
from ferrule import lang as T
from ferrule.ops._nms_kernels import Rules, select_on_cpu, select_on_gpu
from ferrule.ops.annotations import (
    Condition,
    DLPackTensor,
    Examples,
    Index,
    InputSpec,
    TensorT,
)
from ferrule.ops.any_floats import FLOATS
from ferrule.ops.calls import checked_capacity, padded, reused
from ferrule.plugins.calling.access import direct
from ferrule.primitives import argsort, scan


@ferrule.plugin(namespace="ferrule")
class NmsPlugin:
    """The boxes that no kept box with a higher score overlaps too much, and their number."""

    boxes = ferrule.Input(*FLOATS)  # [N, 4], or [batch, N, 4]
    scores = ferrule.Input(like="boxes")  # [N], or [batch, classes, N]
    iou_threshold: float = 0.5
    score_threshold: float = -math.inf
    max_per_class: int = -1  # -1 for no limit.
    box_format: str = "corners"
    capacity: int = -1  # When not -1, the indices are cut or padded with -1 to this many.

    def validate(self) -> None:
        ferrule.require(
            (self.iou_threshold >= 0) & (self.iou_threshold <= 1),
            f"iou_threshold must be from 0 to 1, not {self.iou_threshold}",
        )
        _require_format(self.box_format)
        for name, limit in (("max_per_class", self.max_per_class), ("capacity", self.capacity)):
            ferrule.require(limit >= -1, f"{name} cannot be {limit}; -1 turns it off")

    def outputs(self, boxes: InputSpec, scores: InputSpec) -> tuple[ferrule.TensorSpec, int]:
        rows, size = _rows_and_size(boxes, scores)
        most = size if self.max_per_class < 0 else min(size, self.max_per_class)
        count = ferrule.size_tensor(upper=rows * most, dtype="int64")
        length = count if self.capacity < 0 else self.capacity
        return ferrule.TensorSpec((length, 3) if boxes.ndim == 3 else (length,), "int64"), count

    def enqueue(
        self, boxes: T.Buffer, scores: T.Buffer, indices: T.Buffer, count: T.Buffer
    ) -> None:
        size, least = scores.shape[-1], self.score_threshold
        most = size if self.max_per_class < 0 else T.min(size, self.max_per_class)
        rules = Rules(
            takes_part=lambda score: (score > least) | (least == -math.inf),
            iou_threshold=lambda: self.iou_threshold,
            most=lambda: most,
        )
        _suppress(boxes, scores, self.box_format, rules, most, self.capacity, indices, count)

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        yield {}, (_random_boxes(rng, 70), rng.random(70, np.float32))
        fields = {
            "score_threshold": 0.5,
            "max_per_class": 5,
            "capacity": 40,
            "box_format": "center",
        }
        yield fields, (_random_boxes(rng, 1, 9), rng.random((1, 2, 9), np.float32))
        yield {"score_threshold": 0.99}, (_random_boxes(rng, 9000), rng.random(9000, np.float32))
        # Whole numbers give equal scores, empty boxes, and overlaps of exactly the threshold.
        corners, scores = rng.integers(-4, 5, (50, 4)), rng.integers(-9, 9, 50)
        yield {"box_format": "any_corners"}, (corners.astype("f"), scores.astype("f"))

    def reference(self, boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        least = None if self.score_threshold == -np.inf else self.score_threshold
        most = scores.shape[-1] if self.max_per_class < 0 else self.max_per_class
        indices = _reference(boxes, scores, self.box_format, most, self.iou_threshold, least)
        return padded(indices, self.capacity, -1), np.array(len(indices), np.int64)


@ferrule.plugin(namespace="ferrule")
class DynamicNmsPlugin:
    """NMS whose limit and thresholds are inputs, as those of ONNX's NonMaxSuppression are."""

    boxes = ferrule.Input("float32", ndim=3)  # [batch, N, 4]
    scores = ferrule.Input("float32", ndim=3)  # [batch, classes, N]
    max_per_class = ferrule.Input("int64")  # Below 0, it counts as 0.
    iou_threshold = ferrule.Input("float32")
    score_threshold = ferrule.Input("float32")
    box_format: str = "corners"

    def validate(self) -> None:
        _require_format(self.box_format)

    def outputs(
        self,
        boxes: InputSpec,
        scores: InputSpec,
        max_per_class: InputSpec,
        iou_threshold: InputSpec,
        score_threshold: InputSpec | None = None,
    ) -> tuple[ferrule.TensorSpec, int]:
        for name, setting in (
            ("max_per_class", max_per_class),
            ("iou_threshold", iou_threshold),
            ("score_threshold", score_threshold),
        ):
            if setting is not None:
                ferrule.require(
                    setting.size <= 1, f"{name} must be one number, not {setting.shape}"
                )
        rows, size = _rows_and_size(boxes, scores)
        count = ferrule.size_tensor(upper=rows * size, dtype="int64")
        return ferrule.TensorSpec((count, 3), "int64"), count

    def enqueue(
        self,
        boxes: T.Buffer,
        scores: T.Buffer,
        max_per_class: T.Buffer,
        iou_threshold: T.Buffer,
        score_threshold: T.Buffer | None,
        indices: T.Buffer,
        count: T.Buffer,
    ) -> None:
        """A setting with no element counts as left out."""
        size = scores.shape[-1]
        most, overlap = ferrule.workspace((1,), "int32"), ferrule.workspace((1,), "float32")
        for _ in T.parallel(1):
            most[0] = T.min(T.max(max_per_class.view(-1)[0], 0), size) if max_per_class.size else 0
            overlap[0] = iou_threshold.view(-1)[0] if iou_threshold.size else 0.0
            assert 0 <= overlap[0] <= 1, "iou_threshold must be from 0 to 1"

        def takes_part(score: T.Value) -> Condition:
            if score_threshold is None:
                return True
            return score_threshold.size == 0 or score > score_threshold.view(-1)[0]

        rules = Rules(takes_part, iou_threshold=lambda: overlap[0], most=lambda: most[0])
        _suppress(boxes, scores, self.box_format, rules, size, -1, indices, count)

    @staticmethod
    def examples(rng: np.random.Generator) -> Examples:
        for classes, size, most, least in ((2, 70, 9, 0.3), (1, 9000, 200, 0.99)):
            tensors = _random_boxes(rng, 1, size), rng.random((1, classes, size), np.float32)
            yield {}, (*tensors, np.array([most]), np.array([0.4], "f"), np.array(least, "f"))

    def reference(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        max_per_class: np.ndarray,
        iou_threshold: np.ndarray,
        score_threshold: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        if not 0 <= (overlap := iou_threshold.sum()) <= 1:
            raise ValueError("iou_threshold must be from 0 to 1")
        least = (
            score_threshold.item() if score_threshold is not None and score_threshold.size else None
        )
        indices = _reference(boxes, scores, self.box_format, max_per_class.sum(), overlap, least)
        return indices, np.array(len(indices), np.int64)


def _require_format(box_format: str) -> None:
    ferrule.require(
        box_format in ("corners", "any_corners", "center"),
        f"box_format must be corners, any_corners or center, not {box_format}",
    )


def _rows_and_size(boxes: InputSpec, scores: InputSpec) -> tuple[int, int]:
    """A row is the scores of one class in one image."""
    mismatch = (
        "boxes and scores must be [N, 4] and [N], or [batch, N, 4] and [batch, classes, N], "
        f"but are {boxes.shape} and {scores.shape}"
    )
    is_batched = bool(boxes.ndim == 3)
    ranks = (boxes.ndim == 2 + is_batched) & (scores.ndim == 1 + 2 * is_batched)
    ferrule.require(ranks, mismatch)
    size = scores.shape[-1]
    fits = (boxes.shape[-2] == size) & (boxes.shape[-1] == 4)
    ferrule.require(fits & (boxes.shape[0] == scores.shape[0]), mismatch)
    return scores.shape[0] * scores.shape[1] if is_batched else 1, size


@T.inline
def _suppress(
    boxes: T.Buffer,
    scores: T.Buffer,
    box_format: str,
    rules: Rules,
    room: Index,
    capacity: Index,
    indices: T.Buffer,
    count: T.Buffer,
) -> None:
    """`room` is a bound on `rules.most()` that the host knows."""
    rows, classes, size = T.prod(scores.shape[:-1]), scores.shape[-2], scores.shape[-1]
    all_boxes, all_scores = boxes.view(boxes.shape[-3], size, 4), scores.view(rows, size)
    is_batched, results = scores.ndim == 3, indices.view(-1)
    candidates = argsort(
        all_scores, descending=True, keep=lambda row, i: rules.takes_part(all_scores[row, i])
    )

    def corners(row: T.Value, index: T.Value) -> T.Value:
        a, b, c, d = (T.float32(all_boxes[row // classes, index, i]) for i in range(4))
        if box_format == "center":
            return T.vector(a - c / 2, b - d / 2, a + c / 2, b + d / 2)
        if box_format == "any_corners":
            return T.vector(T.min(a, c), T.min(b, d), T.max(a, c), T.max(b, d))
        return T.vector(a, b, c, d)

    kept = ferrule.workspace((rows, room), "int32")
    counts = ferrule.workspace((rows,), "int32")
    select = select_on_gpu if ferrule.target().device == "cuda" else select_on_cpu
    select(candidates, corners, rules, kept, counts)

    starts = ferrule.workspace((rows,), "int64")

    def note_start(row: T.Value, end: T.Value) -> None:
        starts[row] = end - counts[row]

    def write(position: T.Value, image: Index, label: Index, index: Index) -> None:
        if capacity < 0 or position < capacity:
            if is_batched:
                results[3 * position], results[3 * position + 1] = image, label
            results[3 * position + 2 if is_batched else position] = index

    scan(rows, lambda row: counts[row], note_start, identity=T.int64(0), total=count)
    for i in T.parallel(T.max(rows * room, capacity)):
        row, rank = divmod(i, T.max(room, 1))
        if i < rows * room and rank < counts[row]:
            write(starts[row] + rank, row // classes, row % classes, kept[row, rank])
        if count[()] <= i < capacity:
            write(i, -1, -1, -1)


def _random_boxes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    corners = rng.random((*shape, 2), np.float32)
    return np.concatenate([corners, corners + rng.random((*shape, 2), np.float32)], -1)


def _reference(
    boxes: np.ndarray,
    scores: np.ndarray,
    box_format: str,
    most: int,
    iou_threshold: float,
    score_threshold: float | None,
) -> np.ndarray:
    low, high = np.split(boxes.astype(np.float32), 2, axis=-1)
    if box_format == "center":
        low, high = low - high / 2, low + high / 2
    elif box_format == "any_corners":
        low, high = np.fmin(low, high), np.fmax(low, high)
    found = []
    for row in np.ndindex(scores.shape[:-1]):
        values, start, end = scores[row].astype(np.float32), low[row[:1]], high[row[:1]]
        order = np.lexsort((-values, ~np.isnan(values)))
        if score_threshold is not None:
            order = order[values[order] > score_threshold]
        for _ in range(most):
            if not len(order):
                break
            best, order = order[0], order[1:]
            found.append((*row, best))
            with np.errstate(all="ignore"):
                areas = np.prod(end - start, axis=-1)
                sides = np.fmin(end[order], end[best]) - np.fmax(start[order], start[best])
                common = np.prod(np.fmax(sides, 0), axis=-1)
                iou = common / (areas[best] + areas[order] - common)
            order = order[~(iou > np.float32(iou_threshold))]
    return np.array(found, np.int64).reshape((-1, 3) if scores.ndim == 3 else -1)


def nms(
    boxes: TensorT,
    scores: DLPackTensor,
    iou_threshold: float,
    *,
    score_threshold: float = -math.inf,
    max_per_class: int = -1,
    box_format: str = "corners",
) -> TensorT:
    """The int64 indices of the boxes that are kept, by falling score, with ties in index order.

    Boxes [N, 4] and scores [N] give [K], as torchvision does. Boxes [batch, N, 4] and scores
    [batch, classes, N] give K rows of (image, class, box), as ONNX does. A box is dropped when its
    IoU with a kept one is above `iou_threshold`, or its score is not above `score_threshold`.

    `box_format` is "corners" for (x1, y1, x2, y2), "any_corners" where those may be swapped, or
    "center" for (x, y, width, height). On a GPU the call waits for K.
    """
    call = _call(iou_threshold, score_threshold, max_per_class, box_format, -1)
    indices: TensorT = call(boxes, scores)[0]
    return indices


def nms_padded(
    boxes: TensorT,
    scores: DLPackTensor,
    iou_threshold: float,
    capacity: int,
    *,
    score_threshold: float = -math.inf,
    max_per_class: int = -1,
    box_format: str = "corners",
) -> tuple[TensorT, TensorT]:
    """The first `capacity` results of `nms`, padded with -1, and the true count.

    It never waits, so a CUDA graph can capture it.
    """
    capacity = checked_capacity(capacity)
    call = _call(iou_threshold, score_threshold, max_per_class, box_format, capacity)
    indices, count = call(boxes, scores)
    return indices, count


@reused("NmsPlugin")
def _call(
    creator: ferrule.Creator, iou: float, score: float, most: int, form: str, capacity: int
) -> Callable[..., object]:
    plugin = creator(
        iou_threshold=iou,
        score_threshold=score,
        max_per_class=most,
        box_format=form,
        capacity=capacity,
    )
    return direct(plugin, True, capacity >= 0)
