"""A first kernel, compiled and run with TVM's spellings. Only the two imports differ from TVM."""

import numpy as np

from ferrule import lang as T
from ferrule import tvm


@T.prim_func
def scale(A_ptr: T.handle, B_ptr: T.handle):
    A = T.match_buffer(A_ptr, (256,), "float32")
    B = T.match_buffer(B_ptr, (256,), "float32")
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([256])
    B[tx] = A[tx] * T.float32(2.0)


def main():
    has_gpu = tvm.cuda(0).exist
    device = tvm.cuda(0) if has_gpu else tvm.cpu(0)
    target = tvm.target.Target("cuda" if has_gpu else "llvm")
    exe = tvm.compile(tvm.IRModule({"main": scale}), target=target, tir_pipeline="tirx")

    values = np.arange(256, dtype="float32")
    a = tvm.runtime.tensor(values, device=device)
    b = tvm.runtime.tensor(np.zeros(256, "float32"), device=device)
    exe(a, b)
    np.testing.assert_array_equal(b.numpy(), values * 2)
    print(f"Ferrule's tensors on {device}: {b.numpy()[:4]} ...")

    try:
        import torch
    except ImportError:
        print("PyTorch is not installed, so its tensors are skipped.")
    else:
        x = torch.arange(256, dtype=torch.float32, device=str(device))
        y = torch.empty_like(x)
        exe(x, y)
        torch.testing.assert_close(y, x * 2)
        print(f"PyTorch's tensors on {device}: {y[:4].tolist()} ...")

    if not has_gpu:  # CUDA compiles without a GPU once the architecture is named.
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
        exe = tvm.compile(tvm.IRModule({"main": scale}), target=target, tir_pipeline="tirx")
    print(exe.mod.imports[0].inspect_source())


if __name__ == "__main__":
    main()
