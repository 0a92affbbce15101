"""A plugin file or a library: its creators, with their inputs, outputs and fields."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ferrule import loading
from ferrule.cli import terminal
from ferrule.cli.views.engines import plugin_title
from ferrule.errors import ArgumentError, did_you_mean
from ferrule.files import open_input
from ferrule.plugins.calling.access import definition_of, native_library
from ferrule.plugins.calling.library import Creator


def holds_plugins(path: Path) -> bool:
    with open_input(path) as file:
        return file.read(4) == b"\x7fELF" or path.suffix in (".py", ".so")


def named(path: Path, names: Sequence[str] | None) -> list[Creator]:
    """The file's plugins that have these names, or all of them."""
    creators = loading.load(path)
    known = sorted({creator.name for creator in creators})
    for name in sorted(set(names or ()).difference(known)):
        hint = did_you_mean(name, known) or f"it has {', '.join(known)}"
        raise ArgumentError(f"{path} has no plugin {name!r}; {hint}")
    return [creator for creator in creators if not names or creator.name in names]


def _describe_creator(creator: Creator) -> dict[str, Any]:
    return {
        "plugin": creator.name,
        "version": creator.version,
        "namespace": creator.namespace,
        "summary": creator.summary,
        "inputs": [
            {
                "name": each.name,
                "dtypes": each.dtypes,
                "like": None if each.like is None else creator.inputs[each.like].name,
                "ndim": each.ndim,
                "optional": each.optional,
                "shape_length": each.shape_length,
                "inplace": each.inplace,
                "variadic": each.variadic,
            }
            for each in creator.inputs
        ],
        "outputs": [
            {"name": each.name, "is_size_tensor": each.is_size_tensor} for each in creator.outputs
        ],
        "fields": [
            {
                "name": each.name,
                "dtype": each.dtype,
                "kind": each.kind,
                "required": each.default is None,
                "default": terminal.as_json(each.default),
                "choices": terminal.as_json(each.choices),
            }
            for each in creator.fields
        ],
    }


def describe(creators: Sequence[Creator]) -> dict[str, Any]:
    record = {"kind": "plugins", "creators": [_describe_creator(each) for each in creators]}
    if not creators or definition_of(creators[0]):
        return record
    build = native_library(creators[0]).build_info
    if build.get("is_foreign"):
        record["creators"] = [_describe_foreign(each) for each in creators]
    return record | {"build": build}


def _describe_foreign(creator: Creator) -> dict[str, Any]:
    """A TensorRT creator tells only the names and types of its fields."""
    fields = [{"name": each.name, "dtype": each.dtype} for each in creator.fields]
    return _describe_creator(creator) | {"inputs": [], "outputs": [], "fields": fields}


def show_build(build: dict[str, Any]) -> None:
    if build.get("is_foreign"):
        others = len(build.get("other_creators", ()))
        terminal.show(
            "A library of TensorRT V3 plugins" + f", and of {others} others" * bool(others)
        )
        return
    needs = build["needs"]
    words = {
        "driver": "NVIDIA driver {}",
        "cuda_for_ptx": "for PTX, a driver with CUDA {}",
        "glibc": "glibc {}",
        "glibcxx": "libstdc++ with GLIBCXX_{}",
    }
    terminal.show_table(
        [
            ("host", f"{build['host']}, on {build['machine']}; by Ferrule {build['ferrule']}"),
            ("code for", ", ".join(build["architectures"])),
            (
                "needs at least",
                "; ".join(text.format(needs[key]) for key, text in words.items() if key in needs),
            ),
        ]
    )


def _input_text(record: dict[str, Any]) -> str:
    parts = (
        f"the type of {record['like']}"
        if record["like"]
        else " | ".join(record["dtypes"]) or "no exported type",
        record["ndim"] is not None and f"rank {record['ndim']}",
        record["shape_length"] and f"a shape of {record['shape_length']}",
        record["optional"] and "optional",
        record["inplace"] and "updated in place",
        record["variadic"] and "one or more",
    )
    return ", ".join(part for part in parts if part)


def _field_text(record: dict[str, Any]) -> str:
    if "kind" not in record:
        return str(record["dtype"])
    parts = (
        record["dtype"] if record["kind"] == "scalar" else f"{record['dtype']} {record['kind']}",
        record["choices"] and f"one of {record['choices']}",
        "required" if record["required"] else f"default {record['default']!r}",
    )
    return ", ".join(part for part in parts if part)


def show(record: dict[str, Any]) -> None:
    if "build" in record:
        show_build(record["build"])
        terminal.show()
    for number, creator in enumerate(record["creators"]):
        summary = creator["summary"] and f": {creator['summary']}"
        terminal.show("\n" * bool(number) + terminal.printable(plugin_title(creator) + summary))
        terminal.show_table(
            [
                *(("input", each["name"], _input_text(each)) for each in creator["inputs"]),
                *(
                    ("output", each["name"], "size tensor" * each["is_size_tensor"])
                    for each in creator["outputs"]
                ),
                *(("field", each["name"], _field_text(each)) for each in creator["fields"]),
            ]
        )
