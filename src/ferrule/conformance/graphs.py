"""Captures calls in a CUDA graph, and replays it."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache

from ferrule.conformance.calls import Call, Failure, Fills, StatusError
from ferrule.conformance.cases import Array
from ferrule.runtime.devices import Device

_NON_BLOCKING = 1
_STRICTEST_MODE = 0
_L2_CACHE_SIZE = 38


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _require(name: str, *arguments: object) -> None:
    if result := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(result, byref(text))
        raise Failure("graph", f"{name}: {(text.value or b'failed').decode()}")


def _handle(device: Device) -> c_int:
    _require("cuDeviceGet", byref(handle := c_int()), device.index)
    return handle


def l2_bytes(device: Device) -> int:
    _require("cuDeviceGetAttribute", byref(size := c_int()), _L2_CACHE_SIZE, _handle(device))
    return size.value


@dataclass(frozen=True)
class Graph:
    executable: c_void_p
    stream: c_void_p
    events: tuple[c_void_p, c_void_p]
    states: Sequence[tuple[int, int, int]]  # See `Call.states`.

    def replay(self) -> None:
        _require("cuGraphLaunch", self.executable, self.stream)

    def _restore(self) -> None:
        for to, source, size in self.states:
            _require("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_uint64(size), self.stream)

    def seconds(self) -> float:
        """Of one replay. Another runs before it, so that the GPU does not wait for the host."""
        start, end = self.events
        self._restore()
        self.replay()
        self._restore()
        _require("cuEventRecord", start, self.stream)
        self.replay()
        _require("cuEventRecord", end, self.stream)
        _require("cuEventSynchronize", end)
        _require("cuEventElapsedTime", byref(milliseconds := c_float()), start, end)
        return milliseconds.value / 1000


@contextlib.contextmanager
def captured(calls: Sequence[Call], device: Device) -> Iterator[Graph]:
    """The calls, which have their memory, one after another. Leaving waits for every replay."""
    cuda, handle = _driver(), _handle(device)
    context, stream, graph, executable, start, end = (c_void_p() for _ in range(6))
    with contextlib.ExitStack() as undo:
        _require("cuDevicePrimaryCtxRetain", byref(context), handle)
        undo.callback(cuda.cuDevicePrimaryCtxRelease_v2, handle)
        _require("cuCtxPushCurrent_v2", context)
        undo.callback(cuda.cuCtxPopCurrent_v2, byref(c_void_p()))
        _require("cuStreamCreate", byref(stream), _NON_BLOCKING)
        undo.callback(cuda.cuStreamDestroy_v2, stream)
        for event in (start, end):
            _require("cuEventCreate", byref(event), 0)
            undo.callback(cuda.cuEventDestroy_v2, event)
        _require("cuStreamBeginCapture_v2", stream, _STRICTEST_MODE)
        try:
            for call in calls:
                call.enqueue(stream=stream.value)
        except StatusError as error:
            cuda.cuStreamEndCapture(stream, byref(graph))
            raise Failure("graph", f"it fails while being captured: {error}") from error
        _require("cuStreamEndCapture", stream, byref(graph))
        undo.callback(cuda.cuGraphDestroy, graph)
        _require("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        undo.callback(cuda.cuGraphExecDestroy, executable)
        # Work that escaped the capture has run by now, and must not count.
        _require("cuCtxSynchronize")
        undo.callback(cuda.cuStreamSynchronize, stream)
        yield Graph(executable, stream, (start, end), [x for call in calls for x in call.states()])


def run_as_graph(call: Call, device: Device) -> list[Array]:
    call.allocate(Fills(is_in_place=False))  # So that each replay starts from the same state.
    with captured([call], device) as graph:
        call.refill(Fills())
        for _ in range(2):  # The second replay meets what the first has left.
            graph.replay()
        return call.results()
