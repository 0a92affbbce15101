"""The outcome of a run: on the terminal, as arrays, and as a verification record."""

from __future__ import annotations

import datetime
import hashlib
import json
import math
import resource
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.cli import environment, terminal
from ferrule.cli.runs.running import Outcome
from ferrule.files import open_input, refuse_overwriting, write_atomically
from ferrule.runtime.host_arrays import Array, format_shape, raw_bytes

_MOST_VALUES_RECORDED = 4096
_MOST_VALUES_SHOWN = 64
_LONGEST_STEM = 200


def _widened(array: Array) -> Array:
    """NumPy's files and printing do not know bfloat16 and float8, which float32 holds exactly."""
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def show_run(outcome: Outcome) -> None:
    host = f"the {outcome.host}" if outcome.host.islower() else outcome.host
    terminal.show(
        f"Ran on {environment.device_title(outcome.device)} with {host}, "
        f"in {terminal.format_seconds(outcome.run_seconds)}."
    )
    for name, array in outcome.outputs.items():
        title = f"{terminal.printable(name)}: {array.dtype.name} {format_shape(array.shape)}"
        values = np.array2string(
            _widened(array), 96, precision=4, threshold=_MOST_VALUES_SHOWN, prefix="  "
        )
        terminal.show(f"\n{title} = {values}" if array.size <= 1 else f"\n{title}\n  {values}")


def file_stem(name: str) -> str:
    """A different file name for every name, which cannot lead out of its folder."""
    stem = "".join(
        c if c.isalnum() or c in "_-." else urllib.parse.quote(c, safe="", errors="surrogatepass")
        for c in name
    )
    stem = "%2E" + stem[1:] if stem.startswith(".") else stem
    if len(stem.encode()) > _LONGEST_STEM:
        return f"{stem[: _LONGEST_STEM // 4]}+{hashlib.sha256(stem.encode()).hexdigest()[:16]}"
    return stem


def save_outputs(outputs: Mapping[str, Array], folder: Path, sources: Sequence[Path]) -> None:
    paths = {name: folder / f"{file_stem(name)}.npy" for name in outputs}
    refuse_overwriting(paths.values(), sources)
    for name, array in outputs.items():
        if (saved := _widened(array)) is not array:
            terminal.note(
                f"note: {paths[name]} holds float32, since .npy has no {array.dtype.name}"
            )
        with write_atomically(paths[name]) as file:
            # np.save writes past Python's file, and misses a disk that fills up in its last bytes.
            header = np.lib.format.header_data_from_array_1_0(saved) | {"fortran_order": False}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(raw_bytes(saved).data)


def save_json(record: object, path: Path) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(record, indent=2, allow_nan=False).encode() + b"\n")


def _describe_file(path: Path) -> dict[str, str]:
    with open_input(path) as file:
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    return {"path": str(path.absolute()), "sha256": digest.hexdigest()}


def _describe_output(array: Array) -> dict[str, Any]:
    record: dict[str, Any] = {
        "dtype": array.dtype.name,
        "shape": array.shape,
        "sha256": hashlib.sha256(raw_bytes(array).data).hexdigest(),
    }
    values = _widened(array)
    if array.size:
        record |= {"min": terminal.as_json(values.min()), "max": terminal.as_json(values.max())}
    if math.prod(max(extent, 1) for extent in array.shape) <= _MOST_VALUES_RECORDED:
        record["values"] = terminal.as_json(values)
    return record


def describe_run(outcome: Outcome, model: Path, plugins: Sequence[Path]) -> dict[str, Any]:
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": environment.versions(),
        "host": outcome.host,
        "device": environment.describe_device(outcome.device),
        "memory": outcome.memory | {"process_peak_bytes": peak_bytes},
        "model": _describe_file(model),
        "plugins": [_describe_file(path) for path in plugins],
        "inputs": {
            name: _describe_file(outcome.files[name])
            | {"dtype": array.dtype.name, "shape": array.shape}
            for name, array in outcome.inputs.items()
        },
        "layers": [
            {key: layer[key] for key in ("name", "plugin", "version", "namespace", "tactic")}
            for layer in outcome.layers
        ],
        "outputs": {name: _describe_output(array) for name, array in outcome.outputs.items()},
        "seconds": {"setup": outcome.setup_seconds, "run": outcome.run_seconds},
    }
