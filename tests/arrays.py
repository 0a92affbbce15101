"""Moving test data to a device and back."""

import numpy as np


def to_device(array, device):
    """A copy of a NumPy array: itself a NumPy array on the CPU, a PyTorch tensor on the GPU."""
    array = np.array(array, order="C")
    if device == "cpu":
        return array
    import torch

    raw = torch.from_numpy(array.reshape(-1).view(np.uint8)).cuda() if array.size else None
    dtype = getattr(torch, array.dtype.name)
    if raw is None:
        return torch.empty(array.shape, dtype=dtype, device="cuda")
    return raw.view(dtype).reshape(array.shape)


def to_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    import ml_dtypes  # noqa: F401  It teaches NumPy the names of the narrow floats.
    import torch

    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    raw = tensor.contiguous().reshape(-1).view(torch.uint8).cpu().numpy()
    return raw.view(dtype).reshape(tuple(tensor.shape))


def assert_identical(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
