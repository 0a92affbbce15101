"""Random calls of each plugin, on which a mutant is compared with the original.

They share nothing with `ferrule check`: not its generators, nor a class's examples or reference.
Each function draws fields and inputs from all that the plugin's documentation allows.
"""

import numpy as np

from ferrule.quantization.weights import quantize
from ferrule.runtime.tensor import numpy_dtype


def extent(rng, most):
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def pick(rng, *options):
    return options[rng.integers(len(options))]


def floats(rng, *shape):
    """Of any scale, and often with ties and zeros."""
    values = np.asarray(rng.standard_normal(shape) * pick(rng, 0.1, 1, 1, 20), np.float32)
    return np.asarray(pick(rng, values, values, np.round(values)))


def with_specials(rng, values):
    specials = rng.choice(np.float32([np.nan, np.inf, -np.inf, -0.0]), values.shape)
    return np.where(rng.random(values.shape) < pick(rng, 0, 0, 0.05), specials, values)


def any_shape(rng, most):
    rank = pick(rng, 1, 1, 2, 2, 3, 4)
    return [extent(rng, most ** (1 / rank) * 1.5) for _ in range(rank)]


def silu(rng):
    return {}, (floats(rng, *any_shape(rng, 2000)),)


def best_class(rng):
    return {}, (floats(rng, extent(rng, 400), extent(rng, 40)),)


def keep_above(rng):
    return {"threshold": pick(rng, 0.0, 1.0, -0.4)}, (floats(rng, *any_shape(rng, 5000)),)


def nonzero(rng):
    x = with_specials(rng, floats(rng, *any_shape(rng, 12_000)))
    fields = {
        "rowOrder": pick(rng, True, False),
        "capacity": pick(rng, -1, -1, 0, extent(rng, 3000)),
        "fill": pick(rng, -1, 5),
    }
    return fields, (x * (rng.random(x.shape) < rng.random()),)


def unique(rng):
    capacity = pick(rng, -1, -1, 0, extent(rng, 300))
    fields = {"with_counts": pick(rng, True, True, False), "capacity": capacity}
    return fields, (with_specials(rng, floats(rng, *any_shape(rng, 3000))),)


def nms(rng):
    size, batch, classes = extent(rng, 700), extent(rng, 2), extent(rng, 3)
    corners, sides = rng.uniform(-8, 8, (batch, size, 2)), rng.uniform(0, 6, (batch, size, 2))
    form = pick(rng, "corners", "any_corners", "center")
    signs = rng.choice((-1, 1), sides.shape) if form == "any_corners" else 1
    boxes = np.concatenate([corners, sides if form == "center" else corners + sides * signs], -1)
    boxes = pick(rng, boxes, np.round(boxes)).astype(np.float32)
    fields = {
        "iou_threshold": pick(rng, 0.0, 0.25, 0.5, rng.random()),
        "score_threshold": pick(rng, -np.inf, -np.inf, 0.0, -0.5),
        "max_per_class": pick(rng, -1, -1, 0, extent(rng, 200)),
        "capacity": pick(rng, -1, -1, 0, extent(rng, 300)),
        "box_format": form,
    }
    scores = floats(rng, batch, classes, size)
    return fields, pick(rng, (boxes, scores), (boxes[0], scores[0, 0]))


def grid_sample(rng):
    axes, batch = pick(rng, 2, 2, 3), extent(rng, 3)
    x = floats(rng, batch, extent(rng, 9), *(extent(rng, 12) for _ in range(axes)))
    points = [extent(rng, 20 if axes == 2 else 6) for _ in range(axes)]
    grid = rng.uniform(-1, 1, (batch, *points, axes)) * pick(rng, 1, 1.3, 5)
    fields = {
        "padding_mode": pick(rng, "zeros", "border", "reflection"),
        "align_corners": pick(rng, True, False),
    }
    return fields, (x, grid.astype(np.float32))


def scatter_reduce(rng):
    shape = any_shape(rng, 600)
    dim = int(rng.integers(-len(shape), len(shape)))
    index_shape = [pick(rng, n, n, n, extent(rng, n)) for n in shape]
    index_shape[dim] = extent(rng, 12)
    spare = pick(rng, 0, 0, 1)
    fields = {
        "dim": dim,
        "reduce": pick(rng, "sum", "mean", "prod", "amax", "amin"),
        "include_self": pick(rng, True, False),
    }
    index = rng.integers(-shape[dim], shape[dim], index_shape)
    src = with_specials(rng, floats(rng, *(n + spare for n in index_shape)))
    return fields, (floats(rng, *shape), index, src)


def deformable_attention(rng):
    batch, queries, heads, levels, points = (extent(rng, most) for most in (3, 9, 4, 4, 6))
    shapes = rng.integers(1, 8, (levels, 2))
    ends = np.cumsum(shapes.prod(1))
    value = floats(rng, batch, ends[-1], heads, pick(rng, 4, 16, 32, extent(rng, 20)))
    weights = floats(rng, batch, queries, heads, levels, points)
    locations = (rng.uniform(-1, 1, (*weights.shape, 2)) * pick(rng, 0.6, 2) + 0.5).astype("f")
    return {}, (value, shapes, ends - shapes.prod(1), locations, weights)


def quantized_matmul(rng):
    rows, n, k = extent(rng, 24), extent(rng, 80), pick(rng, 16 * extent(rng, 20), extent(rng, 200))
    weights = quantize(
        rng.standard_normal((n, k)), 4, pick(rng, None, 16, 32, 128), pick(rng, True, False)
    )
    shapes = (rows, k), pick(rng, (n,), (rows, n), (rows, 1))
    fields = weights.fields() | {"alpha": pick(rng, 1.0, -0.7), "beta": pick(rng, 0.0, 1.0, 1.5)}
    return fields, tuple(floats(rng, *shape).astype(numpy_dtype("bfloat16")) for shape in shapes)
