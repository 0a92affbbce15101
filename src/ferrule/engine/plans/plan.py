"""Plans: a built network as a file of data. docs/plan-format.md defines the format."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import numpy as np

import ferrule
from ferrule.engine.networks.graph import FieldValue, Graph, Input, Layer, Recipe
from ferrule.engine.networks.profiles import Profile, Range
from ferrule.engine.plans import tensor_file
from ferrule.errors import ArgumentError, FileError
from ferrule.files import PathLike, open_input, write_atomically
from ferrule.runtime import limits
from ferrule.runtime.host_arrays import Array
from ferrule.runtime.tensor import dtype_name

FORMAT = "ferrule-plan"
VERSION = 1
_BLANK_CHECKSUM = "sha256:" + "0" * 64
_Kind = TypeVar("_Kind")


@dataclass(frozen=True, slots=True)
class Plan:
    graph: Graph
    recipes: list[Recipe]
    profiles: list[Profile]
    tactics: list[list[int]]
    """For each profile, each layer's tactic."""
    tuned_on: str
    """The model of device that the tactics were chosen for."""


def _checksum(blank_header: bytes, data: Iterable[Array]) -> str:
    digest = hashlib.sha256(blank_header)
    for piece in data:
        digest.update(piece.data)
    return f"sha256:{digest.hexdigest()}"


def write_plan(plan: Plan, path: PathLike) -> None:
    stored: dict[str, Array] = {}

    def store(array: Array) -> str:
        key = str(len(stored))
        stored[key] = array
        return key

    def encode(value: FieldValue) -> object:
        if isinstance(value, float) and not math.isfinite(value):
            return {"array": store(np.array(value))}  # JSON has no spelling for these.
        return {"array": store(value)} if isinstance(value, np.ndarray) else value

    graph = plan.graph
    document = {
        "inputs": [
            {"name": item.name, "dtype": item.dtype, "shape": item.shape}
            for item in graph.inputs.values()
        ],
        "constants": [{"name": name, "array": store(a)} for name, a in graph.constants.items()],
        "plugins": [
            {
                "name": recipe.name,
                "version": recipe.version,
                "namespace": recipe.namespace,
                "fields": {name: encode(value) for name, value in recipe.fields.items()},
            }
            for recipe in plan.recipes
        ],
        "layers": [
            {"name": one.name, "plugin": one.plugin, "inputs": one.inputs, "outputs": one.outputs}
            for one in graph.layers
        ],
        "outputs": [{"name": name, "tensor": tensor} for name, tensor in graph.outputs.items()],
        "profiles": [
            {"ranges": {name: found._asdict() for name, found in profile.items()}, "tactics": ids}
            for profile, ids in zip(plan.profiles, plan.tactics, strict=True)
        ],
        "tuned_on": plan.tuned_on,
    }
    metadata = {
        "checksum": _BLANK_CHECKSUM,
        "format": FORMAT,
        "version": str(VERSION),
        "producer": f"ferrule {ferrule.__version__}",
        "network": json.dumps(document, separators=(",", ":")),
    }
    header, pieces = tensor_file.lay_out(stored, metadata)
    with write_atomically(path) as file:
        file.write(header.replace(_BLANK_CHECKSUM.encode(), _checksum(header, pieces).encode(), 1))
        for piece in pieces:
            file.write(piece.data)


def read_plan(path: PathLike) -> Plan:
    """The plan in a file, verified. Its arrays may be views of the file, mapped into memory."""
    with open_input(path) as file:
        try:
            return _decode(*_read_verified(file))
        except (ArgumentError, FileError, OSError) as error:
            raise FileError(f"{path} cannot be loaded as a plan: {error}") from None


def _read_verified(file: BinaryIO) -> tuple[Any, dict[str, Array]]:
    advice = "make a plan with `ferrule build` or Engine.save"
    if not tensor_file.has_signature(file.read(16)):
        raise FileError(f"it is another kind of file, or its start is damaged; {advice}")
    header = tensor_file.read_header(file)
    metadata = header.metadata
    if metadata.get("format") != FORMAT:
        raise FileError(f"it is a safetensors file that holds no network; {advice}")
    if metadata.get("version") != str(VERSION):
        raise FileError(
            f"it has format {metadata.get('version')!r}, written by {metadata.get('producer')!r}, "
            f"and ferrule {ferrule.__version__} reads format {VERSION}; upgrade Ferrule"
        )
    stored, data = tensor_file.read_arrays(file, header)
    claimed = str(metadata.get("checksum"))
    if not re.fullmatch("sha256:[0-9a-f]{64}", claimed) or claimed != _checksum(
        header.raw.replace(claimed.encode(), _BLANK_CHECKSUM.encode(), 1), [data]
    ):
        raise FileError("its checksum is wrong, so it was altered or damaged; copy it again")
    return tensor_file.parse_json(_member(metadata, "network", str), "its network"), stored


def _member(record: object, key: str, kind: type[_Kind]) -> _Kind:
    value = record.get(key) if isinstance(record, dict) else None
    if type(value) is not kind:
        raise FileError(f"{key!r} is missing or is no {kind.__name__}")
    return value


def _items(record: object, key: str, *kinds: type) -> list[Any]:
    items = _member(record, key, list)
    if any(type(item) not in kinds for item in items):
        raise FileError(f"{key!r} must hold only {' or '.join(kind.__name__ for kind in kinds)}")
    return items


def _array(record: object, stored: Mapping[str, Array]) -> Array:
    key = _member(record, "array", str)
    if key not in stored:
        raise FileError(f"it refers to the array {key!r}, which it does not hold")
    return stored[key]


def _field(name: str, value: object, stored: Mapping[str, Array]) -> FieldValue:
    if isinstance(value, str):
        limits.check(f"the length of field {name!r}", len(value), limits.TEXT_FIELD_CHARACTERS)
    if isinstance(value, bool | int | float | str):
        return value
    array = _array(value, stored)
    return array if array.ndim else array.item()


def _recipe(record: object, stored: Mapping[str, Array]) -> Recipe:
    fields = _member(record, "fields", dict)
    limits.check("the number of a plugin's fields", len(fields), limits.FIELDS)
    name, version, namespace = (_member(record, k, str) for k in ("name", "version", "namespace"))
    return Recipe(name, version, namespace, {k: _field(k, v, stored) for k, v in fields.items()})


def _decode(document: object, stored: Mapping[str, Array]) -> Plan:
    graph, none = Graph(), type(None)
    for record in _items(document, "inputs", dict):
        dtype = dtype_name(_member(record, "dtype", str))
        shape = tuple(_items(record, "shape", int, str, none))
        graph.add_input(Input(_member(record, "name", str), dtype, shape))
    for record in _items(document, "constants", dict):
        graph.add_constant(_member(record, "name", str), _array(record, stored))
    plugin_records = _items(document, "plugins", dict)
    limits.check("the number of plugins", len(plugin_records), limits.LAYERS)
    recipes = [_recipe(record, stored) for record in plugin_records]
    for record in _items(document, "layers", dict):
        name, plugin = _member(record, "name", str), _member(record, "plugin", int)
        if not 0 <= plugin < len(recipes):
            raise FileError(f"layer {name!r} uses plugin {plugin}, of {len(recipes)}")
        inputs, outputs = _items(record, "inputs", str, none), _items(record, "outputs", str)
        graph.add_layer(Layer(name, plugin, tuple(inputs), tuple(outputs)))
    for record in _items(document, "outputs", dict):
        graph.add_output(_member(record, "name", str), _member(record, "tensor", str))

    profiles, tactics = [], []
    profile_records = _items(document, "profiles", dict)
    limits.check("the number of profiles", len(profile_records), limits.PROFILES)
    for record in profile_records:
        profiles.append(
            {
                name: Range(*(tuple(_items(points, point, int)) for point in Range._fields))
                for name, points in _member(record, "ranges", dict).items()
            }
        )
        tactics.append(_items(record, "tactics", int))
    if not profiles or any(len(ids) != len(graph.layers) for ids in tactics):
        raise FileError("it must have a profile, with a tactic for every layer")
    return Plan(graph, recipes, profiles, tactics, _member(document, "tuned_on", str))
