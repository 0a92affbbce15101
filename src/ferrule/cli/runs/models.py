"""From a command's arguments to an engine and its inputs."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import loading, sources
from ferrule.cli import terminal
from ferrule.cli.inputs import binary, read_input
from ferrule.engine.building.tuning import random_tensor
from ferrule.engine.engine import Engine, build
from ferrule.engine.networks.graph import Input
from ferrule.engine.networks.network import Network
from ferrule.engine.networks.profiles import Profile, ProfileRequest
from ferrule.engine.plans import tensor_file
from ferrule.errors import ArgumentError, FileError, did_you_mean
from ferrule.files import open_input
from ferrule.onnx_files import storage
from ferrule.onnx_files.models import read_model
from ferrule.runtime.host_arrays import Array

_SHAPE = r"[0-9]{1,18}(?:x[0-9]{1,18})*"


def load_plugins(paths: Sequence[Path] | None) -> None:
    for path in paths or ():
        loading.load(path)


def files_of_plugins(paths: Sequence[Path] | None) -> list[Path]:
    """Once they are loaded: those files, and the modules and CUDA sources that they have read."""
    return [*(paths or ()), *sources.files_read()]


def is_plan(path: Path) -> bool:
    with open_input(path) as file:
        return tensor_file.has_signature(file.read(16)) or path.suffix == ".plan"


def files_of(model: Path) -> list[Path]:
    """A plan, or an ONNX model and its external data."""
    if is_plan(model):
        return [model]
    return [model, *storage.data_files(read_model(model), model)]


def parse_shapes(arguments: Sequence[str] | None, inputs: Sequence[Input]) -> ProfileRequest:
    input_names = {item.name for item in inputs}
    profile: dict[str, Any] = {}
    for argument in arguments or ():
        name, _, written = argument.rpartition("=")
        if not name or not re.fullmatch(f"{_SHAPE}(?::{_SHAPE}:{_SHAPE})?", written):
            raise ArgumentError(
                "--shape takes NAME=MIN:OPT:MAX, like x=1x784:8x784:64x784 or batch=1:8:64, "
                f"but got {argument!r}"
            )
        if name in profile:
            raise ArgumentError(f"--shape gives {name!r} twice")
        points = [tuple(map(int, point.split("x"))) for point in written.split(":")]
        points *= 3 // len(points)
        is_dimension = name not in input_names and "x" not in written
        profile[name] = [point[0] for point in points] if is_dimension else points
    return profile


def parse_input_shapes(arguments: Sequence[str] | None) -> dict[str, list[tuple[int, ...]]]:
    """For a plugin's inputs, which have no named dimensions."""
    profile: Any = parse_shapes(arguments, ())
    return {k: [(x,) if isinstance(x, int) else x for x in v] for k, v in profile.items()}


def read_named_array(argument: str) -> tuple[str, Array]:
    name, _, path = argument.partition("=")
    if not name or not path:
        raise ArgumentError(f"--input takes NAME=FILE, like x=x.npy, but got {argument!r}")
    try:
        return name, binary.read_npy(Path(path).expanduser())
    except FileError as error:
        raise FileError(f"{path} cannot be read as input {name!r}: {error}") from None


def parse_inputs(arguments: Sequence[str] | None, inputs: Sequence[Input]) -> dict[str, Path]:
    """The file for each input that has one. A name may be left out when there is just one input."""
    names = [item.name for item in inputs]
    files = {}
    for argument in arguments or ():
        # Both names and paths can hold "=", so the model's own names decide where to split.
        name = max((n for n in names if argument.startswith(f"{n}=")), key=len, default=None)
        if name is not None:
            path = argument[len(name) + 1 :]
        elif len(names) == 1 and ("=" not in argument or Path(argument).exists()):
            name, path = names[0], argument
        else:
            given = argument.partition("=")[0]
            hint = did_you_mean(given, names) or f"its inputs are {', '.join(map(repr, names))}"
            raise ArgumentError(
                f"--input takes NAME=FILE, and the model has no input {given!r}; {hint}"
            )
        if name in files:
            raise ArgumentError(f"--input gives {name!r} twice")
        files[name] = Path(path).expanduser() if path.startswith("~/") else Path(path)
    return files


def read_inputs(files: Mapping[str, Path], inputs: Sequence[Input]) -> dict[str, Array]:
    def note(remark: str) -> None:
        terminal.note(f"note: {remark}")

    return {
        item.name: read_input(files[item.name], item, note) for item in inputs if item.name in files
    }


def exact_profile(arrays: Mapping[str, Array], shape_inputs: Container[str]) -> ProfileRequest:
    """The profile that holds these inputs and no others."""
    return {name: [_extents(array, name in shape_inputs)] * 3 for name, array in arrays.items()}


def with_random_inputs(
    given: Mapping[str, Array],
    inputs: Sequence[Input],
    profile: Profile,
    shape_inputs: Container[str],
) -> dict[str, Array]:
    """An input that is not given has its opt shape, or its opt values if it is a shape."""
    arrays = dict(given)
    for item in inputs:
        if item.name not in arrays:
            usual = profile[item.name].opt
            if item.name in shape_inputs:
                arrays[item.name] = np.array(usual if item.shape else usual[0], item.dtype)
            else:
                arrays[item.name] = random_tensor(item.dtype, usual)
    return arrays


def _extents(array: Array, is_shape: bool) -> tuple[int, ...]:
    return tuple(array.reshape(-1).tolist()) if is_shape else array.shape


def choose_profile(engine: Engine, arrays: Mapping[str, Array]) -> int:
    """The first profile that holds these inputs. Without one, running the first says why."""

    def holds(number: int) -> bool:
        for name, array in arrays.items():
            low, _, high = engine.profiles[number][name]
            extents = _extents(array, name in engine.shape_inputs)
            if not all(a <= e <= b for a, e, b in zip(low, extents, high, strict=True)):
                return False
        return True

    return next(filter(holds, range(len(engine.profiles))), 0)


def build_timed(network: Network, profile: ProfileRequest, device: str, **options: Any) -> Engine:
    with terminal.progress("Timing tactics") as progress:
        return build(network, profile, device=device, progress=progress, **options)


def load_timed(path: Path, device: str, **options: Any) -> Engine:
    with terminal.progress("Timing tactics") as progress:
        return Engine.load(path, device=device, progress=progress, **options)
