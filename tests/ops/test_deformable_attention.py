import ml_dtypes
import numpy as np
import oracles
import pytest
import torch
from arrays import to_device, to_numpy
from backends import every_backend

import ferrule
from ferrule.ops import DeformableAttentionPlugin, deformable_attention

SHAPES = [(7, 5), (1, 3), (2, 2)]


def inputs(channels, dtype="float32", queries=9):
    random = np.random.default_rng(0)
    return [
        random.normal(size=(2, 42, 3, channels)).astype(dtype),
        np.array(SHAPES),
        np.array([0, 35, 38]),
        random.uniform(-0.3, 1.3, (2, queries, 3, 3, 5, 2)).astype(dtype),
        random.random((2, queries, 3, 3, 5)).astype(dtype),
    ]


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("channels", [32, 3])
def test_matches_the_pytorch_form(backend, dtype, channels):
    arrays = inputs(channels, dtype)
    value, _, _, locations, weights = (torch.from_numpy(array.astype("f8")) for array in arrays)
    expected = oracles.deformable_attention(value, SHAPES, locations, weights).numpy()
    found = backend.run_checked(DeformableAttentionPlugin, *arrays)
    for result in (found, DeformableAttentionPlugin().reference(*arrays)):
        assert result.dtype == dtype
        np.testing.assert_allclose(
            result.astype("f"), expected, float(ml_dtypes.finfo(dtype).eps), 1e-5
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_matches_transformers(dtype):
    model = pytest.importorskip("transformers.models.deformable_detr.modeling_deformable_detr")
    tensors = [to_device(array, "cuda") for array in inputs(32, dtype, queries=300)]
    value, shapes, starts, locations, weights = tensors
    expected = model.MultiScaleDeformableAttention()(
        value.double(), shapes, SHAPES, starts, locations.double(), weights.double(), 64
    )
    found = to_numpy(deformable_attention(*tensors))
    np.testing.assert_allclose(found, to_numpy(expected), np.finfo(dtype).eps, 1e-5)


@every_backend
@pytest.mark.parametrize("location", [np.nan, np.inf, -1e30])
def test_wild_locations_are_outside(backend, location):
    arrays = inputs(32)
    arrays[3][..., 0] = location
    assert not backend.run_checked(DeformableAttentionPlugin, *arrays).any()


def test_values_need_no_alignment():
    value, *rest = inputs(32)
    shifted = np.concatenate([value.ravel()[:1], value.ravel()])[1:].reshape(value.shape)
    np.testing.assert_array_equal(
        deformable_attention(shifted, *rest), deformable_attention(value, *rest)
    )


def test_no_queries(device):
    found = deformable_attention(*(to_device(array, device) for array in inputs(4, queries=0)))
    assert to_numpy(found).shape == (2, 0, 12)


@pytest.mark.parametrize(("shape", "start"), [((2, 3), 38), ((2, 2), -1), ((2**32, 2**32), 0)])
def test_a_level_outside_the_values_is_an_error(shape, start):
    arrays = inputs(4)
    arrays[1][2], arrays[2][2] = shape, start
    with pytest.raises(ferrule.ExecutionError, match="outside `value`"):
        deformable_attention(*arrays)


def test_shapes_must_agree():
    arrays = inputs(4)
    arrays[2] = arrays[2][:2]
    with pytest.raises(ferrule.FerruleError, match=r"starts must be \(3,\)"):
        deformable_attention(*arrays)
