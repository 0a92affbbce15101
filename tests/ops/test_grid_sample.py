import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from arrays import to_device, to_numpy
from backends import every_backend

import ferrule
from ferrule.ops import GridSamplePlugin, grid_sample

SETTINGS = list(itertools.product(["zeros", "border", "reflection"], [False, True]))


def oracle(x, grid, mode="linear", **options):
    x, grid = (torch.from_numpy(each.astype(np.float32)) for each in (x, grid))
    mode = mode if mode == "nearest" else f"bi{mode}"
    return torch.nn.functional.grid_sample(x, grid, mode, **options).numpy()


def inputs(shape, points, dtype="float32"):
    random = np.random.default_rng(0)
    grid = random.uniform(-1, 1, (shape[0], *points, len(points))) * random.choice(
        [1, 4], len(points)
    )
    return random.normal(size=shape).astype(dtype), grid.astype("float32")


@every_backend
@pytest.mark.parametrize(
    ("mode", "dtype"), [("linear", "float32"), ("nearest", "float16"), ("cubic", "float32")]
)
def test_matches_pytorch(backend, mode, dtype):
    cases = [((2, 5, 7, 9), (11, 13)), ((1, 2, 1, 1), (3, 2)), ((2, 9, 3, 4, 5), (4, 1, 6))]
    if mode == "cubic":
        cases[2] = ((1, 2, 2, 3), (9, 9))
    for (shape, points), (padding_mode, align_corners) in itertools.product(cases, SETTINGS):
        x, grid = inputs(shape, points, dtype)
        fields = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        expected = oracle(x, grid, **fields).astype(dtype)
        found = backend.run_checked(GridSamplePlugin, x, grid, **fields)
        for result in (found, GridSamplePlugin(**fields).reference(x, grid)):
            np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)


@every_backend
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_wild_coordinates_stay_in_bounds(backend, padding_mode, mode):
    x = np.ones((1, 1, 3, 4), np.float32)
    grid = np.array([[np.nan, 0], [np.inf, -np.inf], [1e30, 0], [0, -3e9]], np.float32)[None, None]
    found = backend.run_checked(GridSamplePlugin, x, grid, mode=mode, padding_mode=padding_mode)
    np.testing.assert_allclose(found.ravel(), [padding_mode != "zeros"] * 4, 1e-6)


@pytest.mark.parametrize(("dtype", "step"), [("float16", 2**-11), (ml_dtypes.bfloat16, 2**-8)])
def test_halves_are_summed_in_float32(device, dtype, step):
    x, grid = inputs((1, 3, 8, 8), (9, 9), dtype)
    grid = grid.astype(dtype)
    found = to_numpy(grid_sample(to_device(x, device), to_device(grid, device), mode="bilinear"))
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype("f"), oracle(x, grid, align_corners=False), step, 1e-5)


@pytest.mark.parametrize(("shape", "points"), [((0, 2, 3, 3), (2, 2)), ((1, 2, 3, 3), (0, 2))])
def test_empty(device, shape, points):
    found = grid_sample(*(to_device(array, device) for array in inputs(shape, points)))
    assert tuple(found.shape) == (*shape[:2], *points)


@pytest.mark.parametrize(
    ("shape", "points", "options", "message"),
    [
        ((1, 2, 3), (2,), {}, "4 or 5 axes"),
        ((1, 2, 3, 3), (2, 2, 2), {}, "a last axis of 2"),
        ((1, 2, 0, 3), (2, 2), {}, "no pixels"),
        ((1, 2, 3, 3), (2, 2), {"mode": "area"}, "nearest"),
        ((1, 2, 3, 3, 3), (2, 2, 2), {"mode": "bicubic"}, "in cubic mode x must have 4 axes"),
        ((1, 2, 3, 3), (2, 2), {"padding_mode": "wrap"}, "border or reflection"),
    ],
)
def test_refusals(shape, points, options, message):
    with pytest.raises(ferrule.FerruleError, match=message):
        grid_sample(*inputs(shape, points), **options)


def test_a_batch_beyond_32_bit_offsets(device):
    # On the CPU, only the pages that are touched take memory.
    shape, corner = (5, 1, 2**15, 2**15), torch.ones(5, 1, 1, 2, device=device)
    try:
        x = torch.empty(shape, dtype=torch.float16, device=device)
    except RuntimeError:
        pytest.skip("there is no room for 10 GiB")
    x[:, 0, -1, -1] = torch.arange(1, 6)
    found = grid_sample(x, corner, mode="nearest", align_corners=True)
    assert found.ravel().tolist() == [1, 2, 3, 4, 5]
