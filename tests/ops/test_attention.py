import ml_dtypes
import numpy as np
import pytest
from backends import Backend, every_backend_slowly
from kernel_support import kernel_problems

import ferrule
from ferrule import ops

torch = pytest.importorskip("torch")


def expected(q, k, v, **options):
    tensors = (torch.from_numpy(x.astype(np.float64)) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*tensors, enable_gqa=True, **options).numpy()


def inputs(queries, keys, size, value_size=None, *, heads=(4, 2), batch=1, dtype=np.float16):
    rng = np.random.default_rng(queries * keys + size)
    shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, value_size or size)
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def assert_close(found, wanted):
    assert found.shape == wanted.shape
    step = float(ml_dtypes.finfo(found.dtype).eps)
    np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=step, atol=2 * step)


@every_backend_slowly
@pytest.mark.parametrize(
    ("is_causal", "queries", "keys", "size", "value_size"),
    [
        (True, 150, 150, 48, 48),
        (True, 140, 30, 80, 32),  # The later queries see every key.
        (True, 1, 200, 128, 128),  # As in PyTorch, this sees the first key alone.
        (False, 65, 257, 16, 112),
        (False, 1, 700, 128, 128),
        (False, 40, 1, 64, 64),
    ],
)
def test_it_is_pytorchs_attention(backend, is_causal, queries, keys, size, value_size):
    q, k, v = inputs(queries, keys, size, value_size, heads=(2, 1))
    found = backend.run_checked(ops.AttentionPlugin, q, k, v, is_causal=is_causal)
    assert_close(found, expected(q, k, v, is_causal=is_causal))


@pytest.mark.parametrize("scale", [0.0, -0.3, 5.0])
@pytest.mark.parametrize(("is_causal", "queries"), [(True, 70), (False, 2)])
def test_any_scale(device, scale, is_causal, queries):
    q, k, v = inputs(queries, 300, 32, batch=2)
    moved = (torch.from_numpy(x).to(device) for x in (q, k, v))
    found = ops.attention(*moved, is_causal=is_causal, scale=scale).cpu().numpy()
    wanted = ops.AttentionPlugin(is_causal=is_causal, scale=scale, normalize=False).reference(
        q, k, v
    )
    assert_close(found, wanted.astype(np.float64))
    if scale > 0:  # PyTorch's own kernels give NaN for the others under a mask.
        assert_close(found, expected(q, k, v, is_causal=is_causal, scale=scale))


@pytest.mark.parametrize("queries", [0, 1, 100])
def test_no_keys_give_zeros(device, queries):
    q, k, v = (torch.from_numpy(x).to(device) for x in inputs(queries, 0, 32))
    assert torch.equal(ops.attention(q, k, v), torch.zeros_like(q))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [64, 96])
@pytest.mark.parametrize(("is_causal", "queries"), [(True, 1500), (False, 700), (False, 3)])
def test_every_tactic_with_several_tiles_for_each_multiprocessor(dtype, size, is_causal, queries):
    q, k, v = inputs(queries, 1500, size, heads=(14, 7), batch=3, dtype=dtype)
    wanted = expected(q, k, v, is_causal=is_causal)
    for found in Backend("cuda").run_each_tactic(ops.AttentionPlugin(is_causal=is_causal), q, k, v):
        assert_close(found, wanted)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((1, 3, 4, 16), (1, 2, 4, 16), (1, 2, 4, 16)), "3 heads must be a multiple of k's 2"),
        (((1, 2, 4, 24), (1, 2, 4, 24), (1, 2, 4, 24)), "multiple of 16 up to 128, not 24"),
        (((1, 2, 4, 16), (1, 2, 4, 16), (1, 2, 4, 144)), "multiple of 16 up to 128, not 144"),
        (((1, 2, 4, 16), (1, 2, 4, 16), (1, 2, 5, 16)), "only in head size"),
        (((2, 2, 4, 16), (1, 2, 4, 16), (1, 2, 4, 16)), "must have the batch"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        ops.attention(*(np.zeros(shape, np.float16) for shape in shapes))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_no_kernel_spills(arch):
    assert kernel_problems(ops.AttentionPlugin, arch) == []


@pytest.mark.slow
@pytest.mark.parametrize(("is_causal", "queries", "size"), [(True, 150, 80), (False, 2, 64)])
def test_as_ampere_runs_it(is_causal, queries, size):
    q, k, v = inputs(queries, 600, size, heads=(2, 1))
    twin = ferrule.emulated(ops.AttentionPlugin, "sm_80", check=True)
    assert_close(twin(is_causal=is_causal)(q, k, v), expected(q, k, v, is_causal=is_causal))
