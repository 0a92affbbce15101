"""Runs Liger-Kernel's forward functions in Triton's interpreter, and records every launch.

The argument is a folder. It gets `launches.json`, and each tensor's bytes before and after.
"""

import importlib
import inspect
import json
import os
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

FOLDER = Path(sys.argv[1])
launches = {}


def with_numpy(function):
    def apply(x):
        handle = interpreter.TensorHandle(function(x.handle.data), x.handle.dtype)
        return tl.tensor(handle, x.type)

    return apply


# The interpreter lacks libdevice.
libdevice.tanh, libdevice.log1p = with_numpy(np.tanh), with_numpy(np.log1p)
libdevice.expm1, libdevice.rsqrt = with_numpy(np.expm1), with_numpy(lambda x: 1 / np.sqrt(x))


def as_argument(value, convert=interpreter._implicit_cvt):
    """The compiler makes a float32 of a float, where the interpreter would leave Python's."""
    if not isinstance(value, float):
        return convert(value)
    return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)


def binary_op(self, a, b, op, apply=interpreter.InterpreterBuilder.binary_op):
    """The interpreter gives a comparison the type of its operands, and later trips over that."""
    result = apply(self, a, b, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter._implicit_cvt, interpreter.InterpreterBuilder.binary_op = as_argument, binary_op
# There is no GPU to time configurations on, so the first is taken.
tune = triton.autotune
triton.autotune = lambda configs, key, **_: tune(configs[:1], key)


def contents(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().copy()


def describe(value, storages):
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        storages.setdefault(storage.data_ptr(), storage)
        number, dtype = list(storages).index(storage.data_ptr()), str(value.dtype)[len("torch.") :]
        return {"storage": number, "dtype": dtype, "offset": value.storage_offset()}
    if isinstance(value, TensorDescriptor):
        layout = [list(x) for x in (value.shape, value.strides, value.block_shape)]
        return {"base": describe(value.base, storages), "layout": layout}
    if isinstance(value, tl.dtype):
        return {"type": value.name}
    return value.value if isinstance(value, tl.constexpr) else value


def recording(self, *args, run=interpreter.GridExecutor.__call__, **named):
    name, signature = f"{self.fn.__module__}:{self.fn.__name__}", inspect.signature(self.fn)
    given = signature.bind(*args, **{k: v for k, v in named.items() if k in signature.parameters})
    storages = {}
    arguments = {k: describe(v, storages) for k, v in given.arguments.items()}
    before = [contents(storage) for storage in storages.values()]
    run(self, *args, **named)
    if name not in launches:
        np.savez(FOLDER / f"{len(launches)}.before.npz", *before)
        np.savez(FOLDER / f"{len(launches)}.after.npz", *map(contents, storages.values()))
        grid = self.grid(given.arguments) if callable(self.grid) else self.grid
        launches[name] = {"number": len(launches), "grid": list(grid), "arguments": arguments}


interpreter.GridExecutor.__call__ = recording
# What a kernel leaves unwritten must be equal on both sides, and so not NaN.
torch.empty, torch.empty_like = torch.zeros, torch.zeros_like
torch.manual_seed(0)
r = torch.randn


def ops(module):
    return importlib.import_module(f"liger_kernel.ops.{module}")


def labels(count, *shape):
    return torch.randint(count, shape)


def norms():
    x, w, b = r(5, 200), r(200), r(200)
    ops("rms_norm").rms_norm_forward(x.half(), w.half(), 1e-6, 0.0, "llama", None)
    ops("rms_norm")._block_rms_norm_forward_kernel[(2,)](
        x * 0, 200, x, 200, w, 1, r(5), 1, 5, 200, 1e-6, 1.0, 1, True, BLOCK_SIZE=256, BLOCK_ROW=4
    )
    ops("fused_add_rms_norm").fused_add_rms_norm_forward(x, r(5, 200), w, 1e-6, 1.0, "gemma")
    modulated = ops("modulated_rms_norm").modulated_rms_norm_forward
    modulated(x, w, r(5, 200), r(5, 200), 1e-6, 0.0, "llama")
    ops("layer_norm").layer_norm_forward(x, w, b, 1e-5)
    ops("group_norm").group_norm_forward(r(2, 6, 50), 6, 3, r(6), r(6), 1e-5)
    ops("poly_norm").poly_norm_forward(x, r(3), r(1))
    ops("dyt").liger_dyt_fwd(x, r(1), w, b)
    ops("attn_res").attn_res_forward(r(3, 2, 4, 200), w, b)


def activations():
    a, b = r(5, 200), r(5, 200)
    ops("geglu").geglu_forward(a, b)
    ops("swiglu").swiglu_forward(a.half(), b.half())
    ops("swiglu").swiglu_fused_gate_up_forward(a)
    ops("swiglu")._swiglu_forward_kernel_tiled[(5, 4)](a, b, a * 0, 200, 0.5, 200, BLOCK_SIZE=64)
    ops("relu_squared").relu_squared_forward(a)
    ops("softmax")._softmax_forward(a)
    ops("softmax")._softmax_multi_block_forward_kernel[(5,)](a * 0, 200, a, 200, 200, BLOCK_SIZE=64)
    ops("sparsemax")._sparsemax_forward(a, -1)


def attention():
    q, k, v = r(2, 3, 20, 24), r(2, 3, 20, 24), r(2, 3, 20, 24)
    ops("fused_neighborhood_attention").fused_neighborhood_attention_forward(q, k, v, 5, 2)
    ops("multi_token_attention")._mask_inf_forward(r(2, 40, 40))
    ops("rope").rope_forward(r(2, 3, 5, 24), r(2, 1, 5, 24), r(1, 5, 24), r(1, 5, 24))
    ops("rope").LigerStridedRopeFunction.apply(r(5, 2, 3, 24), r(5, 2, 1, 24), r(5, 16), r(5, 16))
    angles = r(3, 2, 5, 24), r(3, 2, 5, 24)
    ops("qwen2vl_mrope").qwen2vl_mrope_forward(r(2, 3, 5, 24), r(2, 1, 5, 24), *angles, [2, 4, 6])
    turns = torch.view_as_complex(r(5, 12, 2))
    ops("llama4_rope").llama4_rope_forward(r(2, 5, 3, 24), r(2, 5, 1, 24), turns)


def losses():
    x, y, target = r(6, 150), r(6, 150), labels(150, 6)
    target[2] = -100
    p, q = x.softmax(-1), y.softmax(-1)
    entropy = ops("cross_entropy").cross_entropy_forward
    entropy(x.clone(), target, r(150).abs(), -100, 1e-4, 0.1, "mean", 30.0, True, True, True)
    ops("kl_div").kldiv_forward_triton(p.log(), q, False, "batchmean", 1e-10)
    ops("jsd").jsd_forward(p.log(), q.log(), target, 0.3, -100, True)
    ops("tvd").tv_distance_forward_triton(p, q, target, "batchmean", -100, True)
    ops("fused_ce_tvd").fused_ce_tvd_forward(x, y, target, -100)
    student, teacher = (r(6, 16), r(150, 16)), (r(6, 16), r(150, 16))
    ops("fused_linear_jsd").LigerFusedLinearJSDFunction.apply(*student, *teacher, target)
    ops("fused_linear_kl_div").LigerFusedLinearKLDivFunction.apply(*student, q, target)


def policies():
    logits, chosen, mask = r(2, 5, 150), labels(150, 2, 4), labels(2, 2, 4).int()
    ops("grpo_loss").fused_selective_log_softmax(logits, chosen, 0.9, mask)
    given = logits, -r(2, 4).abs(), -r(2, 4).abs(), chosen, r(2), mask, 0.9, 0.04, 0.2, 0.3, False
    ops("grpo_loss").GrpoLossFunction.apply(*given)
    ops("grpo_loss").GrpoLossFunction.apply(*given, "grpo", None, True, "sequence")


def layers():
    ops("experimental.embedding").LigerEmbeddingFunction.apply(r(30, 40), labels(30, 2, 9))
    x, mhc = r(20, 4, 40).half(), ops("mhc")
    mix, _ = mhc.mhc_mm_norm_fwd(x.view(20, 160), r(160, 24).half(), 1e-6)
    settings = {"tmax": 5, "pre_eps": 0.0, "sinkhorn_eps": 1e-6, "post_mult": 2.0}
    pre, post, residual = mhc.mhc_split_sinkhorn_fwd(mix / 8, r(24), r(1), r(1), r(1), **settings)
    mhc.mhc_post_res_fwd(x, mhc.mhc_pre_fwd(x, pre), post, residual)


def experts():
    weights, chosen = r(20, 4).softmax(-1).topk(2)
    given = r(20, 32), r(4, 48, 32) / 4, r(4, 32, 24) / 4, chosen.int(), weights
    ops("fused_moe").LigerFusedMoEFunction.apply(*given)


def descriptors():
    tensors = r(2, 70, 80) / 4, r(136, 80) / 4, r(136, 80) / 4, *r(3, 2, 70, 136)
    given = [TensorDescriptor.from_tensor(x.clone(), [16] * x.ndim) for x in tensors]
    sizes = 70, 80, 136, 128
    ops("mlp")._swiglu_kernel_forward[(4, 2)](*given, *sizes, gate_multiplier=1.0)
    ops("mlp")._swiglu_kernel_forward_inference[(4, 2)](*given[:4], *sizes, gate_multiplier=0.5)


for group in (norms, activations, attention, losses, policies, layers, experts, descriptors):
    group()
(FOLDER / "launches.json").write_text(json.dumps(launches), encoding="utf-8")
