"""How a plugin's inputs and fields become the arguments of an operator."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ferrule.plugins.authoring.fields import FieldInfo
from ferrule.plugins.authoring.interface import InputInfo
from ferrule.plugins.calling.library import Creator

Key = tuple[str, str, str]  # A plugin's name, version and namespace.
_DEFAULT_NAMESPACE = "ferrule_plugins"
# Beyond Python's keywords: what PyTorch renames, what its parser takes for keywords, and what no
# Python function can have as a parameter.
_RESERVED = "self", "Ellipsis", "NoneType", "__debug__"
Role = Literal["input", "array", "setting", "tactic"]


class Parameter(NamedTuple):
    name: str  # As the plugin knows it.
    role: Role
    type: str  # In PyTorch's schema language.
    required: bool


def identifier(text: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) or not name else name


def key_of(creator: Creator) -> Key:
    return creator.name, creator.version, creator.namespace


def torch_name(key: Key) -> tuple[str, str]:
    """Where the operator is in `torch.ops`."""
    name, version, namespace = key
    versioned = name if version == "1" else f"{name}_v{version}"
    return identifier(namespace or _DEFAULT_NAMESPACE), identifier(versioned)


def _input_type(info: InputInfo, position: int) -> str:
    if info.inplace:
        return f"Tensor(a{position}!)"
    return "SymInt[]" if info.shape_length else "Tensor[]" if info.variadic else "Tensor"


def _field_type(info: FieldInfo) -> str:
    if info.kind == "array":
        return "Tensor"
    number = "float" if "float" in info.dtype else "int"
    return {"text": "str", "bool": "bool"}.get(info.dtype, number) + "[]" * (info.kind == "list")


def _is_infinite(value: object) -> bool:
    return isinstance(value, float) and math.isinf(value)


def _results(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


class Schema:
    """Inputs, constant arrays and other fields: the required ones first, and the tactic last."""

    def __init__(self, creator: Creator) -> None:
        inputs = [
            Parameter(info.name, "input", _input_type(info, position), not info.optional)
            for position, info in enumerate(creator.inputs)
        ]
        fields = [
            Parameter(
                info.name,
                "array" if info.kind == "array" else "setting",
                _field_type(info),
                info.default is None,
            )
            for info in sorted(creator.fields, key=lambda info: info.kind != "array")
        ]
        declared = [*inputs, *fields, Parameter("tactic", "tactic", "int", False)]
        self.parameters = sorted(declared, key=lambda each: not each.required)
        self.inputs = [self.parameters.index(each) for each in inputs]
        self.arrays, self.settings = (
            {each.name: self.parameters.index(each) for each in fields if each.role == role}
            for role in ("array", "setting")
        )
        self.array_types = {f.name: f.dtype for f in creator.fields if f.kind == "array"}
        self._defaults = {info.name: info.default for info in creator.fields}
        self.is_variadic = any(info.variadic for info in creator.inputs)
        # For each of the plugin's outputs, the argument that it is, or None if it is returned.
        # `torch.compile` refuses an operator that returns an argument.
        self.in_place = tuple(
            None if info.same_as is None else self.inputs[info.same_as] for info in creator.outputs
        )
        self.mutated = [position for position in self.in_place if position is not None]
        self.names: list[str] = []
        for each in self.parameters:
            name = identifier(each.name)
            while name in (*self.names, *_RESERVED):
                name += "_"
            self.names.append(name)
        arguments = ", ".join(
            f"{each.type} {name}" if each.required else f"{each.type}? {name}=None"
            for each, name in zip(self.parameters, self.names, strict=True)
        )
        self.text = f"({arguments}) -> {_results(self.in_place.count(None))}"
        # Of an operator that changes nothing, and returns every output.
        unmarked = re.sub(r"\(a\d+!\)", "", arguments)
        self.functional_text = f"({unmarked}) -> {_results(len(creator.outputs))}"

    def complete(self, given: Sequence[Any], named: Mapping[str, Any] | None = None) -> list[Any]:
        """All the arguments, in order. PyTorch leaves off the last ones when they are None."""
        arguments = [*given, *[None] * (len(self.parameters) - len(given))]
        if named:
            arguments[len(given) :] = map(named.get, self.names[len(given) :])
        return arguments

    def bound(self, fields: Mapping[str, Any], tactic: int) -> list[Any]:
        """The arguments for a plugin with these fields, with None for its inputs and arrays."""
        arguments = self.complete(())
        arguments[-1] = tactic or None
        for name, position in self.settings.items():
            value = fields[name]
            # AOTInductor cannot read back an infinity, so None selects it if it is the default.
            if not (_is_infinite(value) and value == self._defaults[name]):
                arguments[position] = value.tolist() if isinstance(value, np.ndarray) else value
        return arguments

    def given(self, positions: dict[str, int], arguments: Sequence[Any]) -> dict[str, Any]:
        """Those of `arrays` or `settings` that are not left to their defaults."""
        return {name: arguments[i] for name, i in positions.items() if arguments[i] is not None}
