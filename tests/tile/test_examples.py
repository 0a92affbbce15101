import ast
from pathlib import Path

import numpy as np
import pytest
from backends import every_backend
from kernel_support import kernel_problems

import ferrule

EXAMPLES = Path(__file__).parents[2] / "examples" / "tiles"
LONGEST = {"gemm": 25, "attention": 45, "softmax": 12}


def example(name):
    (creator,) = ferrule.load(EXAMPLES / f"{name}.py")
    return creator


def random(*shapes, dtype=np.float16):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


@every_backend
@pytest.mark.parametrize(("m", "n", "k"), [(130, 264, 136), (33, 70, 45)])
def test_gemm(backend, m, n, k):
    x, w, bias = random((m, k), (n, k), n)
    expected = np.maximum(np.float64(x) @ np.float64(w).T + bias, 0)
    found = backend.run_checked(example("gemm"), x, w, bias)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@every_backend
def test_attention(backend):
    q, k, v = random(*[(2, 140, 80)] * 3)
    shares = np.exp(np.einsum("hqd,hkd->hqk", q, k, dtype=np.float64) / 80**0.5) * np.tri(140)
    expected = shares / shares.sum(axis=2, keepdims=True) @ v
    np.testing.assert_allclose(
        backend.run_checked(example("attention"), q, k, v), expected, atol=2e-3
    )


@every_backend
@pytest.mark.parametrize("width", [1, 1000, 5001])
def test_softmax(backend, width):
    (x,) = random((3, width), dtype=np.float32)
    expected = np.exp(np.float64(x)) / np.exp(np.float64(x)).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(backend.run_checked(example("softmax"), x), expected, rtol=3e-6)


@pytest.mark.parametrize("name", LONGEST)
def test_the_kernel_is_short_and_has_no_ptx(name):
    text = (EXAMPLES / f"{name}.py").read_text()
    (kernel,) = (x for x in ast.parse(text).body if getattr(x, "decorator_list", [])[1:])
    assert kernel.end_lineno - kernel.lineno < LONGEST[name]
    assert "ptx" not in text


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", LONGEST)
def test_no_kernel_spills_or_serialises_wgmma(name, arch):
    assert kernel_problems(example(name), arch) == []


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_gemm_does_not_spill_in_float32(arch):
    assert kernel_problems(example("gemm"), arch, "float32") == []
