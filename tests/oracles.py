"""Other implementations of the operators, for tests and benchmarks to compare with."""

import numpy as np
import torch
from onnx import helper


def deformable_attention(value, shapes, locations, weights):
    """The pure PyTorch form, with one `grid_sample` for each level. `shapes` is a list."""
    (batch, _, heads, channels), queries = value.shape, weights.shape[1]
    maps = value.permute(0, 2, 3, 1).split([height * width for height, width in shapes], dim=-1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    samples = [
        torch.nn.functional.grid_sample(
            maps[level].reshape(batch * heads, channels, *shape),
            grids[:, :, level],
            align_corners=False,
        )
        for level, shape in enumerate(shapes)
    ]
    shares = weights.transpose(1, 2).flatten(0, 1).flatten(-2).unsqueeze(1)
    total = (torch.cat(samples, dim=-1) * shares).sum(-1)
    return total.view(batch, heads * channels, queries).transpose(1, 2).contiguous()


def onnx_nms(*, center=False, threads=1):
    """ONNX Runtime's NonMaxSuppression, as a function of NumPy arrays and its three settings."""
    import onnxruntime

    types = {"boxes": "f4", "scores": "f4", "most": "i8", "iou": "f4", "least": "f4"}
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), None)
        for name, kind in {**types, "kept": "i8"}.items()
    ]
    node = helper.make_node("NonMaxSuppression", types, ["kept"], center_point_box=int(center))
    graph = helper.make_graph([node], "nms", values[:-1], values[-1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    def run(*inputs):
        pairs = zip(types.items(), inputs, strict=True)
        return session.run(None, {name: np.asarray(x, kind) for (name, kind), x in pairs})[0]

    return run


def detections(batch, classes, size, seed=0):
    """Boxes that crowd around some objects, as a detector's do, and their scores."""
    random = np.random.default_rng(seed)
    objects = random.uniform([0, 0, 20, 20], [1000, 1000, 200, 200], (size // 20 + 1, 4))
    near = random.choice(objects, (batch, size))
    centre, extent = np.split(
        near + random.normal(0, 0.12, near.shape) * near[..., [2, 3] * 2], 2, -1
    )
    boxes = np.concatenate([centre - extent / 2, centre + extent / 2], axis=-1)
    return boxes.astype(np.float32), random.random((batch, classes, size), np.float32)


def proposals(count, height, width, seed=0):
    """Boxes inside an image, whose sizes spread evenly over the octaves from 16 to 512 pixels."""
    random = np.random.default_rng(seed)
    size, aspect = 2 ** random.uniform(4, 9, (count, 1)), 2 ** random.uniform(-0.5, 0.5, (count, 1))
    centre, sides = random.uniform(0, [width, height], (count, 2)), size * aspect ** [1, -1]
    boxes = np.concatenate([centre - sides / 2, centre + sides / 2], axis=1)
    return boxes.clip(0, [width, height] * 2).astype(np.float32)
