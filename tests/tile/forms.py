"""The forms that a tile kernel is lowered to, and running one test body in each of them."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from arrays import to_device, to_numpy
from tile import in_numpy

import ferrule
from ferrule import lang as T
from ferrule.runtime import devices


@dataclass(frozen=True)
class Form:
    name: str
    device: str = "cpu"

    def compile(self, kernel, *arguments, **constants):
        """For the ranks and types of these arguments, and any sizes."""
        names = kernel.__wrapped__.__code__.co_varnames
        buffers = {
            name: T.Buffer([T.int64(f"{name}{axis}") for axis in range(x.ndim)], x.dtype.name)
            for name, x in zip(names, arguments, strict=False)
            if isinstance(x, np.ndarray)
        }
        function = T.jit(kernel.__wrapped__).specialize(**buffers, **constants)
        if self.name == "mma":  # Without the `a` of sm_90a, even Hopper uses `mma.sync`.
            arch = devices.target_of(devices.resolve("cuda")).arch.rstrip("a")
            return ferrule.compile(function, "cuda", arch=arch)
        if self.name in ("cpu", "cuda"):
            return ferrule.compile(function, self.name)
        # With two multiprocessors, CTAs run in pairs, and each takes many tiles.
        with mock.patch.object(T, "multiprocessors", return_value=T.int32(2)):
            return ferrule.compile(function, check=True, arch=self.name)

    def call(self, executable, *arguments, offset=0):
        """What copies of the arrays hold afterwards. Each is misaligned by `offset` elements."""

        def moved(array):
            padded = np.concatenate([np.zeros(offset, array.dtype), array.reshape(-1)])
            return to_device(padded, self.device)[offset:].reshape(array.shape)

        given = [moved(x) if isinstance(x, np.ndarray) else x for x in arguments]
        executable(*given)
        pairs = zip(given, arguments, strict=True)
        return [to_numpy(tensor) for tensor, x in pairs if isinstance(x, np.ndarray)]

    def run(self, kernel, *arguments, **constants):
        return self.call(self.compile(kernel, *arguments, **constants), *arguments)

    def compare(self, kernel, *calls, offsets=(0,), **constants):
        """For each tuple of arguments, the kernel must give exactly what NumPy does."""
        executable = self.compile(kernel, *calls[0], **constants)
        for arguments in calls:
            expected = in_numpy.run(kernel, *arguments, **constants)
            for offset in offsets:
                found = self.call(executable, *arguments, offset=offset)
                for number, pair in enumerate(zip(found, expected, strict=True)):
                    np.testing.assert_array_equal(
                        *(x.astype("float64") if x.itemsize < 4 else x for x in pair),
                        err_msg=f"array {number}, at the offset {offset}",
                    )


ON_GPU = [pytest.param(Form(x, "cuda"), marks=pytest.mark.gpu, id=x) for x in ("cuda", "mma")]
CPU, AMPERE, HOPPER = "cpu", "sm_80", "sm_90a"


def forms(*usual, slow=()):
    """A test runs in these forms, and in both of a real GPU's."""
    listed = [
        pytest.param(Form(name), marks=[pytest.mark.slow] * (name in slow), id=name)
        for name in (*usual, *slow)
    ]
    return pytest.mark.parametrize("form", [*listed, *ON_GPU])


def small(shape, dtype="float32", seed=0):
    """Small integers, which every type holds exactly. So do their sums, in any order."""
    lowest = 0 if np.dtype(dtype).kind in "ub" else -3
    generator = np.random.default_rng([seed, *np.atleast_1d(shape)])
    return generator.integers(lowest, 2 if dtype == "bool" else 4, shape).astype(dtype)
