"""Reads a plugin class: its fields, inputs, outputs and tactics."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from ferrule.errors import KernelError, PluginError, Span, did_you_mean
from ferrule.lang.parser.inlining import Inline
from ferrule.plugins.authoring.declaration import (
    REQUIRED,
    FieldOptions,
    Input,
    Method,
    PrepareStep,
    Tactic,
)
from ferrule.plugins.authoring.fields import FieldInfo, read_annotation
from ferrule.runtime import abi
from ferrule.runtime.tensor import numpy_dtype


@dataclass(frozen=True)
class InputInfo:
    name: str
    dtypes: tuple[str, ...]
    like: int | None  # The position of the input whose type it shares.
    ndim: int | None
    optional: bool
    shape_length: int  # 0 unless it is a shape input.
    inplace: bool = False
    variadic: bool = False  # Only the last input can be.
    none_if_absent: bool = True


@dataclass(frozen=True)
class OutputInfo:
    name: str
    is_size_tensor: bool
    same_as: int | None = None  # The position of the in-place input that it is.


def span_of(function: Callable[..., Any]) -> Span:
    return Span(function.__code__.co_filename, function.__code__.co_firstlineno)


class Interface:
    """Slots are numbered in the order of inputs, outputs and fields.

    A variadic input has a slot for every part that a call could have.
    """

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.members: dict[str, Any] = {}
        for base in reversed(cls.__mro__[:-1]):
            self.members.update(vars(base))
        if "__post_init__" in self.members or (
            "__init__" in self.members and not is_dataclass(cls)
        ):
            raise self._error(
                "other hosts create it without Python, so `__init__` and `__post_init__` would "
                "never run. Annotate its fields, check them in `validate`, and derive values in "
                "properties or a @ferrule.prepare step"
            )
        if "validate" in self.members:
            self._method("validate")
        self.outputs_method = self._method("outputs")
        self.inputs = self._read_inputs()
        self.tactics = self._read_tactics()
        self.in_place_slots = tuple(slot for slot, info in enumerate(self.inputs) if info.inplace)
        self.is_variadic = self.inputs[-1].variadic
        # The parameters of `enqueue`. Only tracing tells where in-place outputs lie among them.
        self.output_names = self._outputs_of(self.tactics[0].method)
        self.output_count = len(self.output_names) + len(self.in_place_slots)
        self.first_output_slot = abi.MAX_TENSORS if self.is_variadic else len(self.inputs)
        self.first_field_slot = self.first_output_slot + self.output_count
        fields = self._read_fields()
        self.field_attributes = tuple(fields)
        self.fields = tuple(fields.values())
        for tactic in self.tactics[1:]:
            if len(self._outputs_of(tactic.method)) != len(self.output_names):
                raise KernelError(
                    span_of(tactic.method), "a tactic takes the same parameters as `enqueue`"
                )

    def _error(self, problem: str) -> PluginError:
        return PluginError(f"{self.cls.__name__}: {problem}")

    def _method(self, name: str) -> Method:
        method: Method | None = self.members.get(name)
        if not inspect.isfunction(method):
            raise self._error(
                f"a plugin class needs a method `{name}`. "
                f"{did_you_mean(name, self.members)}".strip()
            )
        return method

    def _parameters(self, method: Method) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(method).parameters.values())[1:]
        if (
            any(p.kind is p.VAR_KEYWORD for p in parameters)
            or len(parameters) > 2 * abi.MAX_TENSORS
        ):
            raise KernelError(span_of(method), "each tensor needs a parameter of its own")
        return parameters

    def _read_inputs(self) -> tuple[InputInfo, ...]:
        parameters = self._parameters(self.outputs_method)
        names = [parameter.name for parameter in parameters]
        if any(parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters):
            raise KernelError(
                span_of(self.outputs_method),
                "each input needs a positional parameter of its own",
                "a variadic input, as in `*parts`, comes last",
            )
        for name in names:
            if isinstance(kind := self.members.get(name), type) and issubclass(kind, Input):
                raise self._error(f"`{name}` needs an Input with its arguments, as in Input()")
        declared = {name: value for name, value in self.members.items() if isinstance(value, Input)}
        for name in declared.keys() - names:
            raise self._error(
                f"the Input `{name}` is not a parameter of `outputs`. "
                f"{did_you_mean(name, names)}".strip()
            )
        inputs: list[InputInfo] = []
        for parameter in parameters:
            spec = declared.get(parameter.name) or Input("float32")
            like = None
            if spec.like is not None:
                if spec.like not in names[: len(inputs)] or inputs[names.index(spec.like)].optional:
                    raise self._error(
                        f"`{parameter.name}` is like `{spec.like}`, which must be an earlier, "
                        "required input"
                    )
                model = inputs[names.index(spec.like)]
                like = names.index(spec.like) if model.like is None else model.like
            dtypes = spec.dtypes if like is None else inputs[like].dtypes
            inputs.append(
                InputInfo(
                    parameter.name,
                    dtypes,
                    like,
                    spec.ndim,
                    parameter.default is None,
                    spec.shape_length,
                    spec.inplace,
                    parameter.kind is parameter.VAR_POSITIONAL,
                    spec.none_if_absent or parameter.default is not None,
                )
            )
            if inputs[-1].variadic and (spec.inplace or spec.shape_length):
                raise self._error(f"`*{parameter.name}` can be neither in place nor a ShapeInput")
            if spec.inplace and parameter.default is None:
                raise self._error(f"`{parameter.name}` is in place, so it cannot be optional")
        if not 0 < len(inputs) <= abi.MAX_TENSORS:
            raise KernelError(
                span_of(self.outputs_method), f"a plugin has from 1 to {abi.MAX_TENSORS} inputs"
            )
        return tuple(inputs)

    def _outputs_of(self, method: Method) -> tuple[str, ...]:
        parameters = self._parameters(method)
        names = tuple("*" * (p.kind is p.VAR_POSITIONAL) + p.name for p in parameters)
        passed = tuple("*" * x.variadic + x.name for x in self.inputs if not x.shape_length)
        if not self.is_variadic and any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
            raise KernelError(
                span_of(method),
                "each tensor needs a positional parameter of its own",
                "only `outputs` can declare a variadic input",
            )
        count = len(names) - len(passed) + len(self.in_place_slots)
        if names[: len(passed)] != passed or not 0 < count <= abi.MAX_TENSORS:
            shown = ", ".join(passed if self.in_place_slots else (*passed, "y"))
            raise KernelError(
                span_of(method),
                f"`{method.__name__}` takes the inputs and then from 1 to {abi.MAX_TENSORS} "
                f"outputs{', except those that are in place' * bool(self.in_place_slots)}",
                f"def {method.__name__}(self, {shown}):",
            )
        return names[len(passed) :]

    def _read_tactics(self) -> tuple[Tactic, ...]:
        tactics = {0: Tactic(0, self._method("enqueue"))}
        for member in self.members.values():
            if isinstance(member, Tactic) and tactics.setdefault(member.id, member) is not member:
                raise KernelError(span_of(member.method), f"the tactic id {member.id} is taken")
        return tuple(tactics[number] for number in sorted(tactics))

    def _read_fields(self) -> dict[str, FieldInfo]:
        try:
            annotations = typing.get_type_hints(self.cls)
        except Exception as error:
            raise self._error(f"a field's annotation cannot be evaluated: {error}") from error
        fields = {
            attribute: self._read_field(attribute, annotation)
            for attribute, annotation in annotations.items()
            if typing.get_origin(annotation) is not typing.ClassVar
            and not isinstance(self.members.get(attribute), Input)
        }
        names = [abi.CONSTANT_INPUTS, *(info.name for info in fields.values())]
        for name in names:
            if names.count(name) > 1 or not name or "," in name or "\0" in name:
                raise self._error(f"the field name {name!r} is reserved, repeated or not a name")
        return fields

    def _read_field(self, attribute: str, annotation: object) -> FieldInfo:
        declared = read_annotation(annotation)
        if declared is None:
            raise self._error(
                f"the field `{attribute}` cannot be a {annotation}. Use int, float, bool, str, a "
                "NumPy "
                "scalar type, a list of numbers, Literal[...] or ferrule.Array[np.float32]"
            )
        dtype, kind, choices = declared
        options = self.members.get(attribute, REQUIRED)
        if not isinstance(options, FieldOptions):
            options = FieldOptions(options, None)
        default = None if options.default is REQUIRED else options.default
        if options.default is not REQUIRED and not _is_valid_default(default, dtype, kind, choices):
            raise self._error(
                f"{default!r:.80} is not a value of the field `{attribute}`, which is {annotation}"
            )
        return FieldInfo(options.name or attribute, dtype, kind, default, choices)


def _is_valid_default(value: Any, dtype: str, kind: str, choices: tuple[object, ...]) -> bool:
    if choices or dtype == "text":
        is_plain = isinstance(value, str | int | np.generic)
        return is_plain and value in choices if choices else isinstance(value, str)
    try:
        given = np.asarray(value)
        with np.errstate(over="raise"):
            stored = np.asarray(value, numpy_dtype(dtype))
    except (TypeError, ValueError, ArithmeticError):
        return False
    is_kept = "float" in dtype or np.array_equal(given, stored)
    return given.dtype.kind not in "OUS" and is_kept and (given.ndim == 0) == (kind == "scalar")


class SelfView:
    """What `self` is while a method is traced or compiled."""

    def __init__(
        self,
        interface: Interface,
        read_field: Callable[[int], object],
        bind_method: Callable[[Method], Callable[..., Any]],
        read_step: Callable[[str, PrepareStep], object],
    ) -> None:
        self.__dict__["_parts"] = interface, read_field, bind_method, read_step

    def __getattr__(self, name: str) -> Any:
        interface, read_field, bind_method, read_step = self._parts
        if name in interface.field_attributes:
            return read_field(interface.field_attributes.index(name))
        if name not in interface.members:
            hint = did_you_mean(name, [*interface.field_attributes, *interface.members])
            raise AttributeError(
                f"{interface.cls.__name__} has no field or method `{name}`. {hint}".strip()
            )
        member = interface.members[name]
        if isinstance(member, PrepareStep):
            return read_step(name, member)
        if isinstance(member, property):
            return bind_method(member.fget)()
        if isinstance(member, Tactic):
            return bind_method(member.method)
        if inspect.isfunction(member) or isinstance(member, Inline):
            return bind_method(member)
        return getattr(interface.cls, name)

    def __dir__(self) -> list[str]:
        interface = self._parts[0]
        return [*interface.field_attributes, *interface.members]

    def __setattr__(self, name: str, _: object) -> None:
        raise AttributeError(
            f"`self.{name}` cannot be set: a plugin does not change once it is created"
        )
