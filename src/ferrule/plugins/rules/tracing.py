"""Runs a plugin's shape rules on symbolic values, once for each way that they can branch."""

from __future__ import annotations

import builtins
import struct
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path as FilePath
from types import FunctionType, MethodType
from typing import Any

from ferrule.errors import ArgumentError, KernelError, Span
from ferrule.ir.types import MAX_RANK, SCALARS, TYPE_CODES, TYPE_NAMES
from ferrule.lang.core.values import TypeName
from ferrule.plugins.authoring.declaration import PrepareStep
from ferrule.plugins.authoring.interface import InputInfo, Interface, SelfView, span_of
from ferrule.plugins.rules import shapes
from ferrule.plugins.rules.formulas import Decision, Op, Output, Slot, Term, constant, term
from ferrule.plugins.rules.shapes import (
    Dim,
    Fork,
    Misuse,
    Path,
    Refusal,
    Shape,
    SizeTensor,
    TensorSpec,
    path,
)
from ferrule.runtime import abi

_MOST_PATHS = 50_000
_LONGEST_LIST = 2 * MAX_RANK
_OUR_FOLDERS = tuple(
    str(FilePath(__file__).parents[2] / name) for name in ("plugins", "lang", "runtime")
)


class _Input:
    def __init__(self, info: InputInfo, slot: int, type_slot: int) -> None:
        self._info = info
        self._type_slot = type_slot
        self.in_place_slot = slot if info.inplace else None
        whole = Shape.of_input(slot)
        self.size = Dim(term(Op.EXTENT_PRODUCT, slot, constant(0), constant(MAX_RANK)))
        self.ndim: Any = shapes.rank_of(slot) if info.ndim is None else info.ndim
        self.shape = (
            whole if info.ndim is None else Shape.of([whole[axis] for axis in range(info.ndim)])
        )

    @property
    def dtype(self) -> str:
        codes = [TYPE_CODES[name] for name in self._info.dtypes]
        code = (
            codes[0]
            if len(codes) == 1
            else path().choose_among(term(Op.TYPE, self._type_slot), codes)
        )
        return TypeName(TYPE_NAMES[code])


class _Field:
    """A field whose value cannot be an extent."""

    def __init__(self, slot: int) -> None:
        self._slot = slot

    def __repr__(self) -> str:
        return path().placeholder(Slot(self._slot))

    def __format__(self, _: str) -> str:
        return repr(self)


class _Text(_Field):
    def __eq__(self, other: object) -> Any:
        return isinstance(other, str) and Dim(term(Op.EQUALS_TEXT, self._slot, (other,)))

    def __ne__(self, other: object) -> Any:
        return not isinstance(other, str) or ~(self == other)

    def __bool__(self) -> bool:
        return bool(self != "")

    __hash__ = object.__hash__


def _comparison(*accepted: int) -> Callable[[Any, Any], Any]:
    def compare(self: _Float, other: Any) -> Any:
        if not isinstance(other, int | float):
            self.unsupported()
        (bits,) = struct.unpack("<q", struct.pack("<d", SCALARS[self.dtype].convert(float(other))))
        order = Dim(term(Op.COMPARE_FLOAT, self._slot, bits))
        return reduce(Dim.__or__, (order == outcome for outcome in accepted))

    return compare


class _Float(_Field):
    def __init__(self, slot: int, dtype: str) -> None:
        super().__init__(slot)
        self.dtype = dtype

    __lt__, __le__, __gt__, __ge__ = (_comparison(*c) for c in ((-1,), (-1, 0), (1,), (0, 1)))
    __eq__, __ne__ = _comparison(0), _comparison(-1, 1, 2)
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def unsupported(self, *_: object) -> Any:
        raise Misuse(
            "a shape rule can only compare a float field with a number",
            "hosts compute shapes in integers: give a ratio as two int fields",
        )

    __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __float__ = unsupported


class _Array(_Field):
    @property
    def size(self) -> Dim:
        return Dim(term(Op.EXTENT, self._slot, constant(0), 0))

    @property
    def shape(self) -> tuple[Dim]:
        return (self.size,)

    def __getitem__(self, _: object) -> Any:
        raise Misuse(
            "a shape rule can read only the .size of this field", "declare it as list[int]"
        )


class _IntegerList(_Array, Sequence[Dim]):
    def __len__(self) -> int:
        refusal = (
            f"a list in a shape rule has at most {_LONGEST_LIST} numbers, not ",
            self.size.term,
        )
        return path().choose_among(self.size.term, range(_LONGEST_LIST + 1), refusal)

    def __getitem__(self, key: Any) -> Any:
        return tuple(Dim(term(Op.FIELD, self._slot, constant(i))) for i in range(len(self)))[key]


def _extreme(name: str) -> Callable[..., Any]:
    def pick(*items: Any, **options: Any) -> Any:
        values = list(items[0] if len(items) == 1 else items)
        if not any(isinstance(value, Dim) for value in values):
            return getattr(builtins, name)(values, **options)
        return reduce(lambda a, b: Dim.shape_operation(name, a, b), values)

    return pick


def _any_or_all(is_any: bool) -> Callable[[Iterable[object]], object]:
    def join(items: Iterable[object]) -> object:
        open_tests = []
        for item in items:
            if isinstance(item, Dim) and item.term.known_from != "fields":
                open_tests.append(item != 0)
            elif bool(item) == is_any:
                return is_any
        return (
            reduce(Dim.__or__ if is_any else Dim.__and__, open_tests) if open_tests else not is_any
        )

    return join


_BUILTINS = {
    "any": _any_or_all(is_any=True),
    "all": _any_or_all(is_any=False),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "len": lambda item: item.size if type(item) is _Array else len(item),
}


class Tracer:
    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._methods: dict[object, Callable[..., Any]] = {}
        self._self = SelfView(interface, self._field, self._method, self._step)
        self._paths = 0
        self._field_names = dict(
            enumerate((info.name for info in interface.fields), interface.first_field_slot)
        )

    def outputs(self) -> Decision:
        method = self._interface.outputs_method
        decision = self._trace(method, self._inputs, self._read_outputs)
        if not any(decision.results()):
            reasons = (part for check in _requirements(decision) for part in check.operands[1:])
            text = "".join(x if isinstance(x, str) else "..." for x in next(reasons))  # type: ignore[union-attr]
            raise KernelError(span_of(method), f"`outputs` refuses every input: {text}")
        return decision

    def validation(self) -> Decision:
        method = getattr(self._interface.cls, "validate", None)
        return self._trace(method, list, lambda _: ()) if method else Decision((), outputs=())

    def condition(self, when: Callable[..., Any] | None) -> Decision:
        def holds(result: object) -> tuple[Output, ...]:
            shapes.require(bool(result), "the tactic does not apply")
            return ()

        return self._trace(when, self._inputs, holds) if when else Decision((), outputs=())

    def _trace(
        self,
        method: Callable[..., Any],
        make_arguments: Callable[[], list[Any]],
        read_result: Callable[[Any], tuple[Output, ...]],
    ) -> Decision:
        interface = self._interface

        def explore(answers: dict[Term, int | None], settled: int) -> Decision:
            self._paths += 1
            if self._paths > _MOST_PATHS:
                raise KernelError(
                    span_of(method),
                    "the shape rules branch in too many ways",
                    "declare each Input's ndim",
                )
            run = Path(answers, self._field_names, len(interface.inputs) - 1, interface.is_variadic)
            token = shapes.active_path.set(run)
            try:
                result = self._method(method)(*make_arguments())
                outputs = read_result(result)
                sizes = _size_positions(result) if outputs else ()
                return Decision(
                    tuple(run.requirements[settled:]), outputs=outputs, size_outputs=sizes
                )
            except Fork as raised:
                fork = raised.with_traceback(None)  # A cycle would keep the locals of all callers.
            except Refusal:
                return Decision(tuple(run.requirements[settled:]))
            except (ValueError, IndexError, AssertionError) as error:
                if isinstance(error, ArgumentError):
                    raise _located(error, method) from error
                text = f"{str(error) or 'an assert failed'} ({_located(error, method).span})"
                return Decision((*run.requirements[settled:], _refusal(run.message(text))))
            except Exception as error:
                raise _located(error, method) from error
            finally:
                shapes.active_path.reset(token)
            done = len(run.requirements)
            branches = [explore({**answers, fork.subject: case}, done) for case in fork.cases]
            is_open = fork.otherwise is None
            branches.append(
                explore({**answers, fork.subject: None}, done)
                if is_open
                else Decision((_refusal(fork.otherwise or ()),))
            )
            return Decision(
                tuple(run.requirements[settled:]), fork.subject, fork.cases, tuple(branches)
            )

        return explore({}, 0)

    def _inputs(self) -> list[Any]:
        arguments: list[Any] = []
        for slot, info in enumerate(self._interface.inputs):
            if info.optional and not Dim(term(Op.TYPE, slot)):
                arguments.append(None)
            elif info.shape_length:
                arguments.append(
                    tuple(Dim(term(Op.INPUT_VALUE, slot, i)) for i in range(info.shape_length))
                )
            else:
                counts = range(1, abi.MAX_TENSORS - slot + 1)
                count = path().choose_among(term(Op.PART_COUNT), counts) if info.variadic else 1
                type_slot = slot if info.like is None else info.like
                arguments += (_Input(info, slot + part, type_slot) for part in range(count))
        return arguments

    def _field(self, index: int) -> object:
        info, slot = self._interface.fields[index], self._interface.first_field_slot + index
        if info.choices:
            return info.choices[
                path().choose_among(term(Op.CHOICE, slot), range(len(info.choices)))
            ]
        is_float = info.dtype != "text" and SCALARS[info.dtype].is_float
        if info.kind != "scalar":
            return _Array(slot) if info.kind == "array" or is_float else _IntegerList(slot)
        if info.dtype == "text":
            return _Text(slot)
        value = Dim(term(Op.FIELD, slot, constant(0)))
        return (
            _Float(slot, info.dtype) if is_float else bool(value) if info.dtype == "bool" else value
        )

    def _method(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The method, with versions of Python's functions that understand extents."""
        if function not in self._methods:
            scope = {**_BUILTINS, **function.__globals__}
            copy = FunctionType(
                function.__code__, scope, None, function.__defaults__, function.__closure__
            )
            copy.__kwdefaults__ = function.__kwdefaults__
            self._methods[function] = MethodType(copy, self._self)
        return self._methods[function]

    def _step(self, name: str, _: PrepareStep) -> object:
        raise Misuse(
            f"a shape rule cannot use the prepared `{name}`", "use the fields that it is made from"
        )

    def _read_outputs(self, result: object) -> tuple[Output, ...]:
        items, names = _as_items(result), self._interface.output_names
        returned = [item.in_place_slot for item in items if isinstance(item, _Input)]
        in_place = self._interface.in_place_slots
        for slot in in_place:
            if returned.count(slot) != 1:
                name = self._interface.inputs[slot].name
                raise Misuse(
                    f"`outputs` must return the in-place input `{name}` once",
                    f"another output like it is ferrule.TensorSpec({name}.shape, {name}.dtype)",
                )
        if (count := len(items) - len(in_place)) != len(names):
            which = " not in place" * bool(in_place)
            raise Misuse(
                f"`outputs` returns {count} outputs{which}, but `enqueue` takes {len(names)} "
                f"({', '.join(names)})",
                f"`enqueue` takes the inputs and then one parameter for each output{which}",
            )
        if sorted(item.ordinal for item in items if isinstance(item, SizeTensor)) != list(
            range(path().size_count)
        ):
            raise Misuse("each size tensor must be returned, once, as an output of its own")
        return tuple(map(_as_output, items))


def _as_items(result: object) -> Sequence[object]:
    return result if isinstance(result, tuple | list) else (result,)


def _size_positions(result: object) -> tuple[int, ...]:
    sizes = (
        (item.ordinal, i)
        for i, item in enumerate(_as_items(result))
        if isinstance(item, SizeTensor)
    )
    return tuple(position for _, position in sorted(sizes))


def _as_output(item: object) -> Output:
    if isinstance(item, SizeTensor):
        return item.output
    if not isinstance(item, TensorSpec | _Input):
        raise Misuse(
            "an output is a TensorSpec, a size tensor, or an input to be like; found a "
            f"{type(item).__name__}",
            "return ferrule.TensorSpec(shape, dtype)",
        )
    same_as = item.in_place_slot if isinstance(item, _Input) else None
    return Output(str(item.dtype), item.shape.parts, same_as=same_as)


def _refusal(message: tuple[Any, ...]) -> Term:
    return term(Op.REQUIRE, constant(0), message)


def _requirements(decision: Decision) -> Iterator[Term]:
    yield from (check for check in decision.requirements if check.operands[0] is constant(0))
    for branch in decision.branches:
        yield from _requirements(branch)


def _located(error: Exception, method: Callable[..., Any]) -> KernelError:
    span = span_of(method)
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(_OUR_FOLDERS) and not frame.filename.startswith("<frozen"):
            end = frame.end_colno if frame.end_lineno == frame.lineno else 0
            span = Span(frame.filename, frame.lineno or 0, frame.colno or 0, end or 0)
    if isinstance(error, Misuse):
        return KernelError(span, *error.args)
    return KernelError(
        span, str(error) if isinstance(error, ArgumentError) else f"{type(error).__name__}: {error}"
    )
