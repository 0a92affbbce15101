"""Running an engine."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ferrule.engine import bindings
from ferrule.engine.building.schedule import Schedule
from ferrule.errors import ArgumentError, DeviceError, did_you_mean
from ferrule.runtime import devices
from ferrule.runtime.arrays import empty_like_library, host_integers, shrink
from ferrule.runtime.host_arrays import Array


class Counters(NamedTuple):
    """What a context has done on the GPU so far."""

    graph_captures: int
    graph_replays: int
    waits: int


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise ArgumentError(f"expected a PyTorch or CuPy stream, or its handle, but got {stream!r}")
    return handle


def _log_fault(text: bytes) -> None:
    logging.getLogger("ferrule").error("%s", text.decode(errors="replace"))


def _refuse_names(kind: str, given: object, known: Collection[str]) -> NoReturn:
    listed = ", ".join(map(repr, known)) or "none"
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"{kind}s are a dict of tensors by name ({listed}), not a {type(given).__name__}"
        )
    for name in given:
        if name not in known:
            hint = did_you_mean(str(name), known) or f"it has {listed}"
            raise ArgumentError(f"the engine has no {kind} {name!r}; {hint}")
    missing = ", ".join(repr(name) for name in known if name not in given)
    raise ArgumentError(f"the engine needs the {kind}s {listed}, but did not get {missing}")


class Context:
    """The memory and the CUDA graphs for running an engine. Make one for each thread.

    Threads that do share a context take turns.
    """

    def __init__(
        self, schedule: Schedule, *, cuda_graphs: bool, wait_for_faults: bool = True
    ) -> None:
        graph, tensors = schedule.analysis.graph, schedule.analysis.tensors
        if schedule.arena_bytes > (total := devices.memory(schedule.device)[1]):
            raise DeviceError(
                f"a context needs {schedule.arena_bytes:,} bytes, but {schedule.device} has "
                f"{total:,}. Build the engine for smaller shapes"
            )
        self._inputs, self._outputs = tuple(graph.inputs), tuple(graph.outputs)
        self._input_names = frozenset(graph.inputs)
        self._layer_count = len(graph.layers)
        self._shape_inputs = [
            (index, tensors[name].dtype)
            for index, name in enumerate(graph.inputs)
            if tensors[name].values
        ]
        self._schedule, self._options = schedule, (cuda_graphs, wait_for_faults)
        self._natives = devices.PerContext[bindings.NativeContext](schedule.device)
        self._run, self._synchronize = self._natives.get(self._open)

    def _open(self) -> bindings.NativeContext:
        native = self._schedule.native()
        owners = native, self._schedule
        functions = empty_like_library, shrink, _log_fault
        return bindings.context_maker()(
            (ctypes.addressof(native), *self._options, *functions, owners)
        )

    def _run_in_current_context(self, *arguments: object) -> tuple[Any, ...]:
        """Its memory, streams and graphs belong to one CUDA context. Another gets its own."""
        run, self._synchronize = self._natives.get(self._open)
        self._run = run
        results = run(*arguments)
        assert results is not None
        return results

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Every output by name, as new tensors of the inputs' library and device.

        `outputs` holds buffers to write instead. For the new state of an in-place input, that may
        be the input itself, which is otherwise left as it was.

        With inputs on the GPU the work is queued on their library's current stream, or on
        `stream`. It may not have ended on return, unless one of its kernels can fail.
        """
        buffers = None
        if outputs is not None:
            if not isinstance(outputs, Mapping) or outputs.keys() - self._outputs:
                _refuse_names("output", outputs, self._outputs)
            buffers = tuple(map(outputs.get, self._outputs))
        handle = None if stream is None else _stream_handle(stream)
        ordered = self._in_order(inputs)
        if (results := self._run(ordered, buffers, handle)) is None:
            results = self._run_in_current_context(ordered, buffers, handle)
        return dict(zip(self._outputs, results))  # noqa: B905  Checking the lengths is slow.

    def synchronize(self) -> Counters:
        """Waits for the last run to end, and raises a failure in a graph that you captured."""
        return Counters(*self._synchronize())

    def time_layers(self, inputs: Mapping[str, Any], *, samples: int = 15) -> list[float]:
        """The median seconds that each layer takes in a run on `inputs`, launched by itself."""
        if type(samples) is not int or not 0 < samples <= 1_000_000:
            raise ArgumentError(f"samples must be a number from 1 to 1,000,000, not {samples!r}")
        seconds: Array = np.zeros((self._layer_count, samples))
        self._run_in_current_context(
            self._in_order(inputs), None, None, samples, seconds.ctypes.data
        )
        self.synchronize()
        return [float(median) for median in np.median(seconds, axis=1)]

    def _in_order(self, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        if not isinstance(inputs, (dict, Mapping)) or inputs.keys() != self._input_names:
            _refuse_names("input", inputs, self._inputs)
        ordered = [inputs[name] for name in self._inputs]
        for index, dtype in self._shape_inputs:
            if getattr(ordered[index], "dtype", None) != dtype:
                # Saturating keeps a value that is too large outside the profile.
                bounds = np.iinfo(dtype)
                clipped = host_integers(ordered[index]).clip(bounds.min, bounds.max)
                ordered[index] = np.asarray(clipped, dtype)
        return tuple(ordered)
