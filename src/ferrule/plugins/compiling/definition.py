"""A plugin class as the native library needs it: its description, and its variants."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import ferrule
from ferrule import sources
from ferrule.compiler import cache, programs
from ferrule.compiler.host import Source
from ferrule.errors import KernelError
from ferrule.forks import cached_property
from ferrule.ir.nodes import Function
from ferrule.ir.target import Target
from ferrule.ir.types import TYPE_CODES
from ferrule.lang.tuning.configurations import SURVEY
from ferrule.plugins.authoring.declaration import Tactic
from ferrule.plugins.authoring.fields import KINDS, FieldInfo
from ferrule.plugins.authoring.interface import InputInfo, Interface, OutputInfo, span_of
from ferrule.plugins.compiling.encoding import Words
from ferrule.plugins.compiling.variant_cache import remembered
from ferrule.plugins.compiling.variants import Variant, VariantKey, compile_variant, output_forms
from ferrule.plugins.rules.formulas import Decision, Op, Output, Term, negated, term
from ferrule.plugins.rules.tracing import Tracer
from ferrule.runtime import abi


class Definition:
    def __init__(self, cls: type, name: str, version: str, namespace: str) -> None:
        self.interface = Interface(cls)
        self.name, self.version, self.namespace = name, version, namespace
        self.span = span_of(self.interface.outputs_method)
        self._variants: dict[object, list[tuple[VariantKey, Variant]]] = {}

    # Tracing waits for first use, when the helpers that follow the class in its file exist too.
    @cached_property
    def _shapes(self) -> Decision:
        return Tracer(self.interface).outputs()

    @cached_property
    def outputs(self) -> tuple[OutputInfo, ...]:
        infos, names = [], iter(self.interface.output_names)
        for forms in zip(*self._shapes.results(), strict=True):
            if len({form.same_as for form in forms}) > 1:
                raise KernelError(self.span, "an in-place input must always be the same output")
            same_as = forms[0].same_as
            name = next(names) if same_as is None else self.interface.inputs[same_as].name
            if len({form.upper is None for form in forms}) > 1:
                raise KernelError(self.span, f"`{name}` must be a size tensor always or never")
            infos.append(OutputInfo(name, forms[0].upper is not None, same_as))
        return tuple(infos)

    @cached_property
    def _conditions(self) -> dict[int, Decision]:
        return {
            tactic.id: Tracer(self.interface).condition(tactic.when)
            for tactic in self.interface.tactics
        }

    def words(self, variants: Iterable[bytes] = ()) -> bytes:
        """What `fr::Definition` is made from.

        An export's fingerprint also covers its `variants`, whose code may come from other files.
        """
        interface, words = self.interface, Words()

        def field(info: FieldInfo) -> None:
            words.text(info.name)
            words.numbers(info.type_code, KINDS.index(info.kind), info.default is None)
            words.text(info.to_bytes(info.default))
            words.each(info.choices, lambda choice: words.text(info.to_bytes(choice)))

        def input(info: InputInfo) -> None:
            words.text(info.name)
            like, ndim = (-1 if value is None else value for value in (info.like, info.ndim))
            types = sum(1 << TYPE_CODES[name] for name in info.dtypes)
            words.numbers(types, like, ndim, info.optional, info.shape_length)

        def output(info: OutputInfo) -> None:
            words.text(info.name)
            words.numbers(info.is_size_tensor)

        def tactic(tactic: Tactic) -> None:
            words.numbers(
                tactic.id, abi.DEVICE_KINDS.get(tactic.device or "", 0), *tactic.compute_capability
            )
            words.decision(self._conditions[tactic.id])

        words.each(interface.fields, field)
        words.each(interface.inputs, input)
        words.each(self.outputs, output)
        words.numbers(interface.is_variadic)
        same_as = [-1 if info.same_as is None else info.same_as for info in self.outputs]
        words.each(same_as if interface.in_place_slots else (), words.numbers)
        words.decision(Tracer(interface).validation())
        words.decision(self._shapes)
        words.each(interface.tactics, tactic)

        heading = Words()
        summary = (interface.cls.__doc__ or "").strip().partition("\n")[0]
        fingerprint = cache.digest(
            (ferrule.__version__, bytes(words.data), *linecache.getlines(self.span.file), *variants)
        )
        for text in (self.name, self.version, self.namespace, summary, fingerprint):
            heading.text(text)
        return bytes(heading.data + words.data)

    def variant_keys(self, target: Target) -> Iterator[VariantKey]:
        """Every variant that a plugin can need on the target, but for `configured_tactics`."""
        inputs = self.interface.inputs
        options = [
            (*(TYPE_CODES[name] for name in info.dtypes), *(abi.ABSENT,) * info.optional)
            for info in inputs
        ]
        choices = [range(len(info.choices)) for info in self.interface.fields if info.choices]
        for types, chosen in itertools.product(
            itertools.product(*options), itertools.product(*choices)
        ):
            if any(
                info.like is not None and code not in (0, types[info.like])
                for info, code in zip(inputs, types, strict=True)
            ):
                continue
            known = self._known(types, chosen)
            for output_types in dict.fromkeys(map(_type_codes, self._shapes.results(known))):
                for tactic in self.interface.tactics:
                    if runs_on(tactic, target) and list(self._conditions[tactic.id].results(known)):
                        yield VariantKey(tactic.id, types, output_types, chosen)

    def configured_tactics(self, key: VariantKey, target: Target) -> Mapping[int, str]:
        """The tactics that come from tuned kernels, with their titles. It takes parsing to tell."""
        return self.survey(key, target).configured

    def survey(self, key: VariantKey, target: Target) -> Variant:
        return self.compile(replace(key, tactic=SURVEY), target)

    def compile(self, key: VariantKey, target: Target) -> Variant:
        if key.tactic == 0:
            survey = self._compile(replace(key, tactic=SURVEY), target)
            if survey.sources:
                return survey
        return self._compile(key, target)

    def _compile(self, key: VariantKey, target: Target) -> Variant:
        results = self._shapes.results(self._known(key.input_types, key.choices))
        possible = [outputs for outputs in results if _type_codes(outputs) == key.output_types]
        edits = sources.edits_under(Path("/"))  # Of a .cu file or a header, wherever it is.
        inputs = zip(self.interface.inputs, key.input_types, strict=True)
        are_none = tuple(info.none_if_absent and not code for info, code in inputs)
        situation = target, are_none, output_forms(possible), edits
        earlier = self._variants.setdefault(situation, [])
        for other, variant in earlier:
            if all(other.words[i] == key.words[i] for i in variant.consulted):
                return variant
        generate = partial(self.generate, target=target)
        make = partial(
            compile_variant, self.interface, self.outputs, key, target, possible, generate
        )
        is_plain = type(self).generate is Definition.generate
        forms = output_forms(possible), self.outputs
        variant = remembered(self.interface, (key, forms), target, make) if is_plain else make()
        earlier.append((key, variant))
        return variant

    def generate(self, function: Function, target: Target) -> Source:
        return programs.generate(function, target)

    def _known(self, types: tuple[int, ...], choices: tuple[int, ...]) -> dict[Term, int]:
        """The values that a key gives to the terms on which shape rules branch."""
        known = {}
        for slot, code in enumerate(types):
            known[term(Op.TYPE, slot)] = code
            known[negated(negated(term(Op.TYPE, slot)))] = int(code != abi.ABSENT)
        first = self.interface.first_field_slot
        slots = (first + index for index, info in enumerate(self.interface.fields) if info.choices)
        return known | {
            term(Op.CHOICE, slot): choice for slot, choice in zip(slots, choices, strict=True)
        }


def _type_codes(outputs: tuple[Output, ...]) -> tuple[int, ...]:
    return tuple(TYPE_CODES[output.dtype] for output in outputs)


def runs_on(tactic: Tactic, target: Target) -> bool:
    lowest, highest = tactic.compute_capability
    is_supported = target.device == "cpu" or lowest <= target.compute_capability <= highest
    return tactic.device in (None, target.device) and is_supported
