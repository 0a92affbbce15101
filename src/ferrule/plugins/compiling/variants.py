"""Compiles one variant of a plugin: a tactic, for given types and compile-time fields."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule import collector, foreign  # noqa: F401  It lets host code launch Triton's kernels.
from ferrule.compiler import cache, folders
from ferrule.compiler.host import Source
from ferrule.errors import KernelError
from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Address, Allocate, Buffer, Call, Effect, Function, Load, Var
from ferrule.ir.target import Target
from ferrule.ir.types import MAX_RANK, SCALARS, TYPE_CODES, TYPE_NAMES, DType
from ferrule.lang.core import targets
from ferrule.lang.core.buffers import BufferView
from ferrule.lang.core.context import current, error
from ferrule.lang.core.values import Value
from ferrule.lang.parser import host as language
from ferrule.lang.tuning.configurations import SURVEY, selecting
from ferrule.lang.tuning.on_demand import FIRST_PARTIAL_TACTIC
from ferrule.plugins.authoring.declaration import Method, PrepareStep
from ferrule.plugins.authoring.interface import Interface, OutputInfo, SelfView, span_of
from ferrule.plugins.compiling import host_values
from ferrule.plugins.compiling.alignment import require_alignment
from ferrule.plugins.compiling.dependent_outputs import OutputSlot, protect_and_split
from ferrule.plugins.compiling.encoding import Words
from ferrule.plugins.compiling.host_values import PluginTensor
from ferrule.plugins.compiling.parts import Parts
from ferrule.plugins.compiling.workspace import HostFormulas
from ferrule.plugins.rules.formulas import Op, Output, Term, constant, term

_WHAT_STEPS_RETURN = "a prepare step must return buffers from ferrule.workspace, or their elements"


@dataclass(frozen=True, slots=True)
class VariantKey:
    """All that selects a variant. Types are their codes in the ABI, with 0 for an absent input."""

    tactic: int
    input_types: tuple[int, ...]
    output_types: tuple[int, ...]
    choices: tuple[int, ...]  # For each compile-time field, the position of its value.

    @property
    def words(self) -> tuple[int, ...]:
        return (self.tactic, *self.input_types, *self.output_types, *self.choices)

    @staticmethod
    def from_words(words: Sequence[int], interface: Interface) -> VariantKey:
        outputs = 1 + len(interface.inputs)
        choices = outputs + interface.output_count
        return VariantKey(
            words[0], tuple(words[1:outputs]), tuple(words[outputs:choices]), tuple(words[choices:])
        )


@dataclass(frozen=True, slots=True)
class Variant:
    """The words of an `fr::CompiledVariant`, and the source of each of its programs.

    A survey that leaves no launch out is tactic 0. Any other has no programs, and its words are the
    formula of the tactic that a direct call takes in place of 0.
    """

    words: bytes
    sources: tuple[Source, ...]
    # The positions in the key's words that the code depends on. Keys that agree there can share it.
    consulted: frozenset[int]
    # The tactics that its tuned kernels offer, each with the text of its configuration.
    configured: Mapping[int, str]


@dataclass
class _Routine:
    """Host code: a tactic or a prepare step."""

    name: str
    steps: dict[str, tuple[int, _Routine]] = field(default_factory=dict)  # With their first slots.
    results: list[Buffer | DType] = field(default_factory=list)  # A number has only a type.
    returns_tuple: bool = False
    function: Function = field(init=False)
    formulas: HostFormulas = field(init=False)


def compile_variant(
    interface: Interface,
    outputs: Sequence[OutputInfo],
    key: VariantKey,
    target: Target,
    possible_outputs: Sequence[tuple[Output, ...]],
    generate: Callable[[Function], Source],
) -> Variant:
    """`possible_outputs` is what the shape rules can give for this key."""
    with targets.compiling_for(target), collector.paused():
        return _Compilation(interface, key, generate).run(outputs, possible_outputs)


class _Compilation:
    def __init__(
        self, interface: Interface, key: VariantKey, generate: Callable[[Function], Source]
    ) -> None:
        self._interface = interface
        self._key = key
        self._generate = generate
        self._first_result_slot = interface.first_field_slot + len(interface.fields)
        self._first_part = len(interface.inputs) - 1 if interface.is_variadic else None
        self._steps: dict[str, _Routine | None] = {}
        self._sources: list[Source] = []
        self._consulted = {0}

    def run(
        self, infos: Sequence[OutputInfo], possible_outputs: Sequence[tuple[Output, ...]]
    ) -> Variant:
        interface, outputs = self._interface, {}
        tensors: list[PluginTensor | None] = [
            host_values.input_tensor(info, slot, code)
            for slot, (info, code) in enumerate(
                zip(interface.inputs, self._key.input_types, strict=True)
            )
            if not info.shape_length
        ]
        for position, info in enumerate(infos):
            if info.same_as is not None:  # The code knows it only as its input.
                continue
            slot, is_size = interface.first_output_slot + position, info.is_size_tensor
            dtype = SCALARS[TYPE_NAMES[self._key.output_types[position]]]
            rank, is_dependent = output_forms(possible_outputs)[position]
            tensors.append(PluginTensor(info.name, slot, dtype, rank))
            outputs[slot] = OutputSlot(info.name, position, dtype, is_size, is_dependent)
            if is_size:  # Its guards are of its type.
                self._consult(slot)
        # A configuration's tactic is `enqueue` too.
        declared = {tactic.id: tactic.method for tactic in interface.tactics}
        method = declared.get(self._key.tactic, declared[0])
        routine = _Routine(_snake_case(interface.cls.__name__))
        with selecting(0 if self._key.tactic in declared else self._key.tactic) as configured:
            self._parse(routine, method, tensors, None)
        for taken in configured.keys() & declared:
            raise KernelError(
                span_of(declared[taken]), f"the tactic id {taken} is that of {configured[taken]}"
            )
        if self._key.tactic == SURVEY and (configured or routine.formulas.deferred_launches):
            words = Words()
            words.formula([_narrowest_tactic(routine.formulas, max(declared))])
            return self._variant(words, tensors, configured)
        self._refuse_writes(routine, method, (*interface.in_place_slots, *outputs))
        if targets.target().device == "cuda":
            names = {tensor.slot: tensor.name for tensor in tensors if tensor is not None}
            routine.function = require_alignment(routine.function, names, self._first_part)
        routine.function = protect_and_split(routine.function, outputs)
        words = Words()
        words.formula([routine.formulas.workspace_bytes])
        self._write(routine, words)
        return self._variant(words, tensors, configured)

    def _variant(
        self, words: Words, tensors: Sequence[PluginTensor | None], configured: Mapping[int, str]
    ) -> Variant:
        for tensor in tensors:
            if tensor is not None and tensor.is_type_consulted:
                self._consult(tensor.slot)
        return Variant(
            bytes(words.data), tuple(self._sources), frozenset(self._consulted), configured
        )

    def _consult(self, slot: int) -> None:
        """Note a word of the key, which has only one for all the parts of a variadic input."""
        first_output, inputs = self._interface.first_output_slot, len(self._interface.inputs)
        self._consulted.add(1 + (slot if slot < first_output else slot - first_output + inputs))

    def _parse(
        self,
        routine: _Routine,
        method: Method,
        tensors: Sequence[PluginTensor | None],
        on_return: Callable[[object], None] | None,
    ) -> _Routine:
        view: SelfView = SelfView(
            self._interface,
            self._field,
            lambda function: language.inline_method(function, view),
            lambda name, step: self._use_step(routine, name, step),
        )

        def arguments() -> list[object]:
            given = (
                Parts(x) if x is not None and x.slot == self._first_part else x for x in tensors
            )
            return [view, *given]

        routine.function = language.parse_host(
            method, arguments, name=routine.name, on_return=on_return
        )
        shapes = {
            first + index: shape
            for first, step in routine.steps.values()
            for index, shape in enumerate(step.formulas.result_shapes)
        }
        routine.formulas = HostFormulas(routine.function.body, shapes)
        return routine

    def _field(self, index: int) -> object:
        fields = self._interface.fields
        if fields[index].choices:
            position = sum(1 for info in fields[:index] if info.choices)
            self._consult(self._interface.first_field_slot + position)
            return fields[index].choices[self._key.choices[position]]
        name, slot = (
            self._interface.field_attributes[index],
            self._interface.first_field_slot + index,
        )
        return host_values.field_value(fields[index], name, slot)

    def _use_step(self, user: _Routine, name: str, step: PrepareStep) -> Any:
        if name not in self._steps:
            self._steps[name] = None
            with selecting(0):  # It runs once, so no builder could time it.
                self._steps[name] = self._parse_step(name, step.method)
        if (routine := self._steps[name]) is None:
            raise error(f"the prepare step `{name}` needs its own result")
        taken = sum(len(earlier.results) for _, earlier in user.steps.values())
        first, _ = user.steps.setdefault(name, (self._first_result_slot + taken, routine))
        results = tuple(
            host_values.prepared(name, first + i, result)
            for i, result in enumerate(routine.results)
        )
        return results if routine.returns_tuple else results[0]

    def _parse_step(self, name: str, method: Method) -> _Routine:
        routine = _Routine(name)

        def keep(result: Any) -> None:
            routine.returns_tuple = isinstance(result, tuple)
            for index, each in enumerate(result if routine.returns_tuple else (result,)):
                routine.results.append(_keep(index, each))

        body = self._parse(routine, method, (), keep).function.body
        origins = analysis.Origins(body)
        allocated = {stmt.var for stmt in body if isinstance(stmt, Allocate)}
        kept = [
            stmt.args[1]
            for stmt in body
            if isinstance(stmt, Effect) and stmt.op in (host.KEEP_RESULT, host.KEEP_NUMBER)
        ]
        if not kept or not all(origins.of(pointer) <= allocated for pointer in kept):
            raise KernelError(span_of(method), _WHAT_STEPS_RETURN)
        self._refuse_writes(routine, method, ())
        return routine

    def _refuse_writes(self, routine: _Routine, method: Method, writable: Sequence[int]) -> None:
        """Inputs, fields and prepared data are shared with other calls."""
        origins = analysis.Origins(routine.function.body)
        for stmt in visit.statements(routine.function.body):
            for use in (
                analysis.memory_uses(stmt)
                if visit.written_places(stmt) or isinstance(stmt, Effect)
                else ()
            ):
                slots = {
                    build.known_int(origin)
                    for origin in origins.of(use.pointer)
                    if not isinstance(origin, Var)
                }
                if use.writes and not slots <= {None, *writable}:
                    raise KernelError(
                        stmt.span,
                        "this writes to an input, a field or prepared data of "
                        f"`{method.__qualname__}`, which are read-only",
                        "write to an output, an Input(inplace=True) or a ferrule.workspace",
                    )

    def _fields_asked(self, routine: _Routine) -> tuple[set[int], set[int]]:
        """Those that it or its steps use in any way, and those whose data it reads itself."""
        first, asked, read = self._interface.first_field_slot, set(), set()
        for call in [x for x in visit.all_expressions(routine.function.body) if type(x) is Call]:
            if call.op.name.startswith("slot_"):
                slot = build.known_int(call.args[0]) or 0
                if first <= slot < self._first_result_slot:
                    asked.add(slot - first)
                    if call.op is host.SLOT_DATA:
                        read.add(slot - first)
        return asked.union(
            *(self._fields_asked(step)[0] for _, step in routine.steps.values())
        ), read

    def _write(self, routine: _Routine, words: Words) -> str:
        """Write a routine, and return a key that is equal for routines which do the same."""
        source = self._generate(routine.function)
        number, steps, step_keys = len(self._sources), Words(), []
        self._sources.append(source)
        steps.each(
            routine.steps.values(), lambda used: step_keys.append(self._write(used[1], steps))
        )
        key = cache.digest((*folders.plain_code(source), *step_keys))
        words.text(key)
        words.numbers(number)
        for fields in self._fields_asked(routine):
            words.each(sorted(fields), words.numbers)
        types = [x if isinstance(x, DType) else x.dtype for x in routine.results]
        words.each([TYPE_CODES[str(dtype)] for dtype in types], words.numbers)
        words.data += steps.data
        return key


def _keep(index: int, result: object) -> Buffer | DType:
    """Makes it a result of the prepare step that is being parsed."""
    number, span = build.integer(index), language.current_span()
    if isinstance(result, Value) and isinstance(element := result.place, Load):
        dtype = build.dtype_of(element)
        if dtype.lanes == 1:
            for at, extent in zip(element.indices, element.buffer.shape, strict=True):
                is_inside = (Value(at) >= 0) & (Value(at) < Value(extent))
                message = (f"the returned element of `{element.buffer.name}` has the index ", at)
                current().require(is_inside.expr, "argument", *message, " on an axis of ", extent)
            place = Address(element.buffer, element.indices, build.pointer_of(element.buffer.data))
            language.emit(Effect(host.KEEP_NUMBER, (), (number, place), span))
            return dtype
    if (
        not isinstance(result, BufferView)
        or not result.is_dense
        or result.ir.dtype.lanes > 1
        or len(result.ir.shape) > MAX_RANK
    ):
        raise error(_WHAT_STEPS_RETURN, "index an element in the `return` itself, as `count[0]`")
    language.emit(Effect(host.KEEP_RESULT, (), (number, result.ir.data, *result.ir.shape), span))
    return result.ir


def _narrowest_tactic(formulas: HostFormulas, last_declared: int) -> Term:
    """One that does what tactic 0 would with a call's shapes, and has fewer kernels to compile."""
    launches = formulas.surveyed_launches
    counts = Counter(kernel for kernel, _ in launches)
    # A tactic sets every launch of its kernel, which the rule might set differently.
    open_choices = (x for kernel, x in launches if counts[kernel] == 1 and x.value is None)
    partial = constant(0)
    if formulas.deferred_launches and last_declared < FIRST_PARTIAL_TACTIC:
        partial = constant(FIRST_PARTIAL_TACTIC)
        for bit, is_reached in formulas.deferred_launches.items():
            may_be_reached = term(Op.BOUND, is_reached)
            partial = term(Op.SUM, partial, term(Op.PRODUCT, may_be_reached, constant(bit)))
    return next(open_choices, partial)


def output_forms(possible: Sequence[tuple[Output, ...]]) -> tuple[tuple[int | None, bool], ...]:
    """Of each output: its rank if that is always the same, and whether it can depend on data."""
    return tuple(
        (
            _common_rank(forms),
            any(isinstance(x, Term) and x.known_from == "data" for f in forms for x in f.shape),
        )
        for forms in zip(*possible, strict=True)
    )


def _common_rank(forms: Sequence[Output]) -> int | None:
    ranks = {
        len(form.shape) if all(isinstance(x, Term) for x in form.shape) else None for form in forms
    }
    return ranks.pop() if len(ranks) == 1 else None


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
