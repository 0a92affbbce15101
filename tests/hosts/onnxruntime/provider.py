"""A stand-in for ONNX Runtime that runs one node on either provider, with PyTorch's memory.

It has only the functions that a kernel calls. Attributes arrive as tensors or strings.
"""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p

import torch

from ferrule.hosts.onnxruntime.exporting import ADAPTER

TYPES = {1: torch.float32, 6: torch.int32, 7: torch.int64, 9: torch.bool}
CODES = {dtype: code for code, dtype in TYPES.items()}
HEADER = ADAPTER.sources[0].with_name("api.h").read_text()
SLOTS = {
    name: int(slot) for slot, name in re.findall(r"constexpr \w+<(\d+),[^;]*>\s+(\w+);", HEADER)
}
NAME, PROVIDER, DESTROY, INPUT_MEMORY, CREATE, COMPUTE = 2, 3, 9, 12, 17, 18


def put(address, value, kind=c_size_t):
    kind.from_address(address).value = value


class Provider:
    """`outputs` gives each one's type, or None to leave it out."""

    def __init__(self, library, device, name, inputs, outputs, constants=0, **attributes):
        self.device, self.attributes, self.output_types = device, attributes, outputs
        self.stream = torch.cuda.Stream() if device == "cuda" else None
        self.objects, self.operators, self.scratch = [None], [], {}
        self.allocator = self.table(None, self.allocate, self.release, lambda _: 1)
        functions = {slot: getattr(self, name, lambda: 0) for name, slot in SLOTS.items()}
        api = self.table(*map(functions.get, range(max(functions) + 1)))
        release = ctypes.create_string_buffer(b"1.24.0")
        base = self.table(lambda _: api, lambda: ctypes.addressof(release))
        self.check(
            CFUNCTYPE(c_size_t, c_size_t, c_size_t)(("RegisterCustomOps", ctypes.CDLL(library)))(
                0, base
            )
        )
        self.operator = next(
            op
            for op in self.operators
            if [self.call(op, slot, op, result=c_char_p).decode() for slot in (NAME, PROVIDER)]
            == [name, f"{device.upper()}ExecutionProvider"]
        )
        self.inputs = [
            None
            if x is None
            else torch.as_tensor(x).to(
                "cpu"
                if self.call(self.operator, INPUT_MEMORY, self.operator, i, result=ctypes.c_int)
                else device
            )
            for i, x in enumerate(inputs)
        ]
        self.first_constant, self.kernel = len(inputs) - constants, c_size_t()
        self.check(
            self.call(self.operator, CREATE, self.operator, api, 1, ctypes.addressof(self.kernel))
        )

    def enqueue(self):
        self.outputs = {}
        with torch.cuda.stream(self.stream):
            self.check(self.call(self.operator, COMPUTE, self.kernel.value, 1))
        assert not self.scratch

    def results(self):
        self.enqueue()
        with torch.cuda.stream(self.stream):
            return [self.outputs[i].tolist() for i in sorted(self.outputs)]

    def close(self):
        self.call(self.operator, DESTROY, self.kernel.value)

    def call(self, table, slot, *arguments, result=c_size_t):
        address = ctypes.cast(table, POINTER(c_void_p))[slot]
        return CFUNCTYPE(result, *[c_size_t] * len(arguments))(address)(*arguments)

    def check(self, status):
        if status:
            raise RuntimeError(self.objects[status].value.decode())

    def handle(self, value):
        self.objects.append(value)
        return len(self.objects) - 1

    def table(self, *functions):
        def pointer(function):
            count = function.__code__.co_argcount - hasattr(function, "__self__")
            callback = CFUNCTYPE(c_size_t, *[c_size_t] * count)(
                lambda *given: function(*given) or 0
            )
            self.handle(callback)
            return ctypes.cast(callback, c_void_p)

        table = (c_void_p * len(functions))(*(each and pointer(each) for each in functions))
        self.handle(table)
        return ctypes.addressof(table)

    def allocate(self, _, count):
        memory = torch.full((count,), 0xA5, dtype=torch.uint8, device=self.device)
        self.scratch[memory.data_ptr()] = memory
        return memory.data_ptr()

    def release(self, _, address):
        del self.scratch[address]

    def error(self, text=b"No attribute with name"):
        return self.handle(ctypes.create_string_buffer(text))

    def give(self, out, value):
        return self.error() if value is None else put(out, self.handle(value))

    def CreateStatus(self, _, text):
        return self.error(ctypes.string_at(text))

    def GetErrorMessage(self, status):
        return ctypes.addressof(self.objects[status])

    def GetSessionConfigEntry(self):
        return self.error()

    def CustomOpDomain_Add(self, _, operator):
        self.operators.append(operator)

    def KernelInfoGetAllocator(self, _, kind, out):
        put(out, self.allocator)

    def KernelInfo_GetInputCount(self, _, out):
        put(out, len(self.inputs))

    def KernelInfo_GetOutputCount(self, _, out):
        put(out, len(self.output_types))

    def KernelInfo_GetInputTypeInfo(self, _, index, out):
        return self.give(out, self.inputs[index])

    def KernelInfo_GetOutputTypeInfo(self, _, index, out):
        dtype = self.output_types[index]
        return self.give(out, dtype and torch.empty((), dtype=dtype))

    def KernelInfoGetConstantInput_tensor(self, _, index, is_constant, out):
        put(is_constant, index >= self.first_constant, ctypes.c_int)
        return self.give(out, self.inputs[index])

    def KernelInfoGetAttribute_tensor(self, _, name, allocator, out):
        value = self.attributes.get(ctypes.string_at(name).decode())
        if isinstance(value, str):
            return self.error(b"The type does not match")
        return self.give(out, None if value is None else torch.as_tensor(value))

    def KernelInfoGetAttribute_int64(self):
        return self.error()

    KernelInfoGetAttribute_float = KernelInfoGetAttribute_int64

    def KernelInfoGetAttribute_string(self, _, name, out, size):
        text = self.attributes[ctypes.string_at(name).decode()].encode() + b"\0"
        put(size, len(text))
        ctypes.memmove(out, text, len(text) * bool(out))

    def GetTensorTypeAndShape(self, value, out):
        put(out, value)

    CastTypeInfoToTensorInfo = GetTensorTypeAndShape

    def GetTensorElementType(self, value, out):
        put(out, CODES[self.objects[value].dtype], ctypes.c_int)

    def GetDimensionsCount(self, value, out):
        put(out, self.objects[value].ndim)

    def GetDimensions(self, value, out):
        for axis, extent in enumerate(self.objects[value].shape):
            put(out + 8 * axis, extent)

    def GetTensorShapeElementCount(self, value, out):
        put(out, self.objects[value].numel())

    def GetTensorMutableData(self, value, out):
        put(out, self.objects[value].data_ptr())

    def KernelContext_GetInput(self, _, index, out):
        put(out, 0 if self.inputs[index] is None else self.handle(self.inputs[index]))

    def KernelContext_GetOutput(self, _, index, extents, rank, out):
        shape = list((c_size_t * rank).from_address(extents))
        self.outputs[index] = torch.empty(shape, dtype=self.output_types[index], device=self.device)
        return self.give(out, self.outputs[index])

    def KernelContext_GetGPUComputeStream(self, _, out):
        put(out, self.stream.cuda_stream)

    def KernelContext_GetScratchBuffer(self, _, memory, count, out):
        put(out, self.allocate(None, count))

    def KernelContext_ParallelFor(self):
        return self.error()
