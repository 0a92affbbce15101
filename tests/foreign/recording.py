"""Compares what Triton and Ferrule ask of a driver that only records: `recording.py CC NAME...`.

Each launch must have the same instructions, shape, attributes and bytes in its parameters.
"""

import ctypes
import hashlib
import math
import os
import re
import struct
import sys
import tempfile
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p
from pathlib import Path

import fake_driver
import numpy as np
import triton
from foreign.pairs import PAIRS
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

import ferrule
from ferrule.hosts import tensorrt
from ferrule.ir.target import cuda_target

MULTIPROCESSORS = SHARED_BYTES = 227 * 1024  # The driver has one answer for all such questions.
SCHEDULING_POLICY = 5  # A preference, which Triton states for clusters.
launches, addresses = [], {}


class Attribute(ctypes.Structure):
    _fields_ = (("kind", c_int), ("padding", c_int), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("shape", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("count", c_uint),
    )


@CFUNCTYPE(None, POINTER(Config), c_void_p, POINTER(c_void_p))
def record(config, image, parameters):
    sections, count = struct.unpack_from("<Q12xH", ctypes.string_at(image, 64), 40)
    cubin, asked = ctypes.string_at(image, sections + 64 * count), config[0]
    # The cubin has an EIATTR_KPARAM_INFO record with each parameter's position and size.
    records = re.findall(rb"\x04\x17\x0c\x00\0{4}(.{8})", cubin, re.S)
    sizes = {i: flags >> 18 for i, _, flags in (struct.unpack("<HHI", x) for x in records)}
    attributes = {
        x.kind: x.value[: 3 if x.kind == 4 else 1]
        for x in asked.attributes[: asked.count]
        if x.kind != SCHEDULING_POLICY
    }
    values = [named(ctypes.string_at(parameters[i], sizes[i])) for i in range(len(sizes))]
    if b"clamp_" not in cubin:  # Ferrule's own check of a size tensor.
        launches.append((instructions(cubin), asked.shape[:], attributes, values))


def instructions(cubin):
    """A hash of the executable sections. The others record when the source file was written."""
    start, count = struct.unpack_from("<Q12xH", cubin, 40)
    headers = (struct.unpack_from("<8xQ8xQQ", cubin, start + 64 * i) for i in range(count))
    code = b"".join(cubin[at : at + size] for flags, at, size in headers if flags & 4)
    assert code
    return hashlib.sha256(code).hexdigest()


def named(parameter):
    """The two allocate their own outputs, so an address stands as the order of its first use."""
    number = int.from_bytes(parameter, "little")
    if len(parameter) == 8 and number >> 40 and not number >> 48 and number not in inputs:
        return addresses.setdefault(number, f"buffer {len(addresses)}")
    return parameter.hex()


class TypeName(str):
    is_floating_point = property(lambda self: "float" in self)
    itemsize = property(lambda self: np.dtype(str(self)).itemsize)


class Memory:
    """What Triton needs of a tensor."""

    def __init__(self, shape, dtype):
        self.tensor = ferrule.Tensor(shape, dtype, "cuda")
        self.shape, self.dtype = shape, TypeName(dtype)

    def data_ptr(self):
        return self.tensor.address


class Driver:
    """Triton's own launcher and utilities, without PyTorch to say where they run."""

    def __init__(self, capability):
        self.utils, self.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def start(capability, folder):
    wanted = re.findall(
        r"\bcu[A-Z][A-Za-z]+\b", Path(nvidia.__file__).with_suffix(".c").read_text()
    )
    path = fake_driver.build(Path(__file__).with_suffix(".cpp").read_text(), sorted(wanted))
    Path(folder, "libcuda.so.1").symlink_to(path)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    driver, context = ctypes.CDLL(path), c_void_p()
    c_int.in_dll(driver, "capabilities").value = capability
    c_int.in_dll(driver, "other_attributes").value = SHARED_BYTES
    c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(record, c_void_p).value
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    triton.runtime.driver.set_active(Driver(capability))


def recorded(function, *arguments, **options):
    launches.clear()
    addresses.clear()
    function(*arguments, **options)
    assert launches
    return list(launches)


def compare(pair, shapes, tactic=0, creator=None, **options):
    given, kept = [Memory(shape, pair.dtype) for shape in shapes], []
    inputs[:] = [each.data_ptr() for each in given]

    def new(shape, dtype):
        kept.append(Memory(shape, dtype))
        return kept[-1]

    theirs = recorded(pair.launch, new, MULTIPROCESSORS, *given, **options)
    ours = recorded((creator or pair.creator)(), *(each.tensor for each in given), tactic=tactic)
    assert ours == theirs, f"{pair.name} {shapes}\nFerrule: {ours}\nTriton:  {theirs}"
    print(f"{pair.name}: {len(ours)} alike, of {math.prod(ours[0][1][:3])} blocks")


inputs = []
with tempfile.TemporaryDirectory() as folder:
    start(int(sys.argv[1]), folder)
    for pair in (pair for pair in PAIRS if pair.name in sys.argv[2:]):
        compare(pair, pair.aligned)
        if pair.name == "matmul":
            compare(pair, [(33, 208), (208, 272)])  # Only the rows are aligned.
            tactics = pair.creator().tactics(*pair.inputs(pair.aligned), device="cuda")
            compare(pair, pair.aligned, tactics[3], configuration=2)
        if pair.name == "persistent_matmul":  # As an export, in the TensorRT harness.
            arch = cuda_target(int(sys.argv[1])).arch
            path = tensorrt.export([pair.creator], Path(folder, "lib.so"), archs=[arch]).path
            compare(pair, pair.aligned, creator=tensorrt.open_library(path).creators[0])
