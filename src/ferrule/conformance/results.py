"""What is asked for, and what comes back."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ferrule.runtime.tensor import dtype_name, numpy_dtype

Status: TypeAlias = Literal["passed", "unchecked", "failed"]
_SEVERITY = {"passed": 0, "unchecked": 1, "failed": 2}

# In the order of the report's columns. docs/conformance.md says what each proves.
CHECKS = (
    *("runs", "checker", "reference", "outputs", "workspace"),
    *("sizes", "serialization", "clone", "graph"),
)
SECONDS = 40.0


@dataclass(frozen=True)
class Request:
    path: str  # A plugin file or an exported library.
    names: Sequence[str] = ()  # Of the plugins to check; by default all.
    sources: Sequence[str] = ()  # Plugin files with the examples and references for a library.
    fields: Mapping[str, Any] = field(default_factory=dict)
    # With these, they and `fields` stand in for the plugin's examples.
    inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    # For some inputs, the smallest, usual and largest shape.
    shapes: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    device: str = "auto"
    arch: str | None = None  # The GPU to emulate; by default the one that is present, or sm_90a.
    timeout: float = 300.0  # Seconds for one step, compiling included.
    seconds: float = SECONDS  # For the cases in each place, compiling apart.

    def as_json(self) -> dict[str, Any]:
        inputs = {
            name: (dtype_name(x.dtype.name), x.shape, base64.b64encode(_native_bytes(x)).decode())
            for name, x in self.inputs.items()
        }
        return {**vars(self), "inputs": inputs}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Request:
        inputs = {
            name: np.frombuffer(base64.b64decode(text), numpy_dtype(dtype)).reshape(shape)
            for name, (dtype, shape, text) in data["inputs"].items()
        }
        return Request(**{**data, "inputs": inputs})


def _native_bytes(array: NDArray[Any]) -> bytes:
    return array.astype(numpy_dtype(array.dtype.name)).tobytes()


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str = ""


@dataclass
class Result:
    """Of one tactic in one place. A check that does not apply there has no verdict."""

    plugin: str
    place: str
    tactic: int
    cases: int = 0
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    not_varied: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # The cases that there was no time for.
    is_only_compiled: bool = False  # It has code that only a GPU can run, and there is none.

    @property
    def has_failed(self) -> bool:
        return any(verdict.status == "failed" for verdict in self.verdicts.values())

    def record(self, check: str, status: Status, detail: str = "") -> None:
        """Keep the first of the worst verdicts."""
        old = self.verdicts.get(check)
        if old is None or _SEVERITY[status] > _SEVERITY[old.status]:
            self.verdicts[check] = Verdict(status, detail)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Result:
        verdicts = {name: Verdict(**verdict) for name, verdict in data["verdicts"].items()}
        return Result(**{**data, "verdicts": verdicts})
