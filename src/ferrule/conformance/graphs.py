"""Captures a call in a CUDA graph, and replays it."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

from ferrule.conformance.calls import Call, Failure, Fills, StatusError
from ferrule.conformance.cases import Array
from ferrule.runtime.devices import Device

_NON_BLOCKING = 1
_STRICTEST_MODE = 0


def run_as_graph(call: Call, device: Device) -> list[Array]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def require(function: Callable[..., int], *arguments: object) -> None:
        if result := function(*arguments):
            text = c_char_p()
            cuda.cuGetErrorString(result, byref(text))
            raise Failure("graph", f"{function.__name__}: {(text.value or b'failed').decode()}")

    handle = c_int()
    context, stream, graph, executable = (c_void_p() for _ in range(4))
    call.allocate(Fills())
    with contextlib.ExitStack() as undo:
        require(cuda.cuDeviceGet, byref(handle), device.index)
        require(cuda.cuDevicePrimaryCtxRetain, byref(context), handle)
        undo.callback(cuda.cuDevicePrimaryCtxRelease_v2, handle)
        require(cuda.cuCtxPushCurrent_v2, context)
        undo.callback(cuda.cuCtxPopCurrent_v2, byref(c_void_p()))
        require(cuda.cuStreamCreate, byref(stream), _NON_BLOCKING)
        undo.callback(cuda.cuStreamDestroy_v2, stream)
        require(cuda.cuStreamBeginCapture_v2, stream, _STRICTEST_MODE)
        try:
            call.enqueue(stream=stream.value)
        except StatusError as error:
            cuda.cuStreamEndCapture(stream, byref(graph))
            raise Failure("graph", f"it fails while being captured: {error}") from error
        require(cuda.cuStreamEndCapture, stream, byref(graph))
        undo.callback(cuda.cuGraphDestroy, graph)
        require(cuda.cuGraphInstantiateWithFlags, byref(executable), graph, c_uint64(0))
        undo.callback(cuda.cuGraphExecDestroy, executable)
        # Work that escaped the capture has run by now, and must not count.
        require(cuda.cuCtxSynchronize)
        call.refill(Fills())
        for _ in range(2):  # The second replay meets what the first has left.
            require(cuda.cuGraphLaunch, executable, stream)
        return call.results()
