"""Reads Triton's IR, TTIR, into Python objects.

Triton's bindings give no access to most attributes, so this reads MLIR's generic text, which has
one grammar for every operation.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

import triton
from triton._C.libtriton import ir, passes

from ferrule.compiler.raw_code import GpuOnlyError
from ferrule.errors import Span
from ferrule.ir import types
from ferrule.ir.types import DType

Shape: TypeAlias = tuple[int, ...]

# TTIR's integers have no sign. They are held as signed ones, and each operation says what it means.
_DTYPES = {
    "i1": types.BOOL,
    **{f"i{bits}": types.integer_type(bits, signed=True) for bits in (8, 16, 32, 64)},
    "f16": types.FLOAT16,
    "bf16": types.BFLOAT16,
    "f32": types.FLOAT32,
    "f64": types.FLOAT64,
    "f8E4M3FN": types.FLOAT8_E4M3,
    "f8E5M2": types.FLOAT8_E5M2,
}
_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = r"%[\w.$#-]+"
_HEAD = re.compile(
    r'(?:(?P<results>%.*?) = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)(?:\[(?P<to>[^\]]*)\])?'
)
_TAIL = re.compile(r".*\) -> (?P<types>[^\"]*?) loc\((?P<location>.*)\)$")
_ATTRIBUTE = re.compile(rf"[{{ ]([\w.]+) = ({_STRING}|array<[^>]*>|dense<[^>]*>|[^,}} ]+)")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?([^>]+)>*")


class Type(NamedTuple):
    shape: Shape
    dtype: DType  # A pointer is held as an int64.
    pointee: DType | None = None


@dataclass(eq=False)
class Ssa:
    """An operation's result or a block's argument."""

    name: str
    type: Type
    block: Block
    source: Operation | None = None
    users: set[Operation] = field(default_factory=set)


@dataclass(eq=False)
class Block:
    arguments: list[Ssa] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


Region: TypeAlias = list[Block]


@dataclass(eq=False)
class Operation:
    name: str
    block: Block
    attributes: dict[str, str]
    span: Span
    operands: list[Ssa] = field(default_factory=list)
    results: list[Ssa] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)  # A call has its own copy of the callee.
    successors: list[Block] = field(default_factory=list)

    def integer(self, name: str) -> int:
        return int(self.attributes[name])

    def integers(self, name: str) -> list[int]:
        return [int(x) for x in re.findall(r"-?\d+", self.attributes[name].partition(":")[2])]

    def text(self, name: str) -> str:
        return _unquoted(self.attributes[name])

    @property
    def jumps(self) -> list[tuple[Block, list[Ssa]]]:
        """Each block that it may go to, with the values that it passes."""
        operands = iter(self.operands[self.name == "cf.cond_br" :])
        return [(to, [next(operands) for _ in to.arguments]) for to in self.successors]


def walk(region: Region) -> Iterator[Operation]:
    for block in region:
        for operation in block.operations:
            yield operation
            for inner in operation.regions:
                yield from walk(inner)


def refusal(span: Span, what: str) -> GpuOnlyError:
    return GpuOnlyError(span, f"{what} only runs on a GPU", "the kernel still exports for 'cuda'")


def read_kernel(module: ir.module, name: str, launch: Span) -> Region:
    """The body of a kernel, whose descriptors have become pointers and masks."""
    return _Reader(_generic_text(module), launch).function(name)


def _generic_text(module: ir.module) -> str:
    # The module is the caller's, and a file is the only way to copy one.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.ttir")
        path.write_text(module.str(), encoding="utf-8")
        copy = ir.parse_mlir_module(str(path), module.context)
    manager = ir.pass_manager(module.context)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_cse(manager)
    manager.run(copy, "lower_descriptors")
    # MLIR prints a module in the generic form if it is invalid, as it is with this attribute.
    copy.set_attr("generic", ir.builder(module.context).get_bool_attr(True))
    return str(copy.str())


def _unquoted(literal: str) -> str:
    """MLIR writes a byte as a backslash and two hexadecimal digits."""
    return unquote(literal[1:-1].replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))


def _type(text: str, span: Span) -> Type:
    found = _TYPE.fullmatch(text)
    if not found or found[3] not in _DTYPES:
        raise refusal(span, f"Triton's type {text}")
    shape, dtype = tuple(map(int, (found[1] or "").split("x")[:-1])), _DTYPES[found[3]]
    return Type(shape, types.INT64, dtype) if found[2] else Type(shape, dtype)


class _Reader:
    def __init__(self, text: str, launch: Span) -> None:
        self._lines = [line.strip() for line in text.split("\n")]
        self._aliases = dict(re.findall(r"(?m)^(#loc\d*) = loc\((.*)\)$", text))
        self._launch = launch
        self._library = Path(triton.__file__).parent

    def function(self, name: str) -> Region:
        for number, line in enumerate(self._lines):
            symbol = line.startswith('"tt.func"') and re.search(f"sym_name = ({_STRING})", line)
            if symbol and _unquoted(symbol[1]) == name:
                return self._region(iter(self._lines[number + 1 :]), [])[0]
        raise refusal(self._launch, f"`{name}`, which has no body in Triton's IR,")

    def _places(self, location: str) -> Iterator[tuple[Span | None, str]]:
        """The lines and the names in a location, innermost first."""
        for string, line, alias in re.findall(rf"({_STRING})(?::(\d+))?|(#loc\d*)", location):
            if alias:
                yield from self._places(self._aliases[alias])
            else:
                text = _unquoted(string)
                yield (Span(text, int(line)), "") if line else (None, text)

    def _span(self, location: str) -> Span:
        """The innermost line that is the user's, so not one inside `tl.sum`."""
        spans = (span for span, _ in self._places(location) if span)
        return next((x for x in spans if self._library not in Path(x.file).parents), self._launch)

    def _name(self, location: str) -> str:
        return next((name for _, name in self._places(location) if name.isidentifier()), "value")

    def _region(
        self, lines: Iterator[str], outer: list[tuple[Operation, int, str]]
    ) -> tuple[Region, str]:
        """Gives the line that ends it too. Operands that it does not define go to `outer`."""
        region: Region = []
        labels: dict[str, Block] = {}
        defined: dict[str, Ssa] = {}
        used: list[tuple[Operation, int, str]] = []
        while not (line := next(lines)).startswith("}"):
            if label := re.match(r"\^\w+", line):
                region.append(block := labels.setdefault(label[0], Block()))
                for name, kind, at in re.findall(
                    rf"({_NAME}): (.*?) loc\((.*?)\)(?=, %|\):)", line
                ):
                    defined[name] = Ssa(self._name(at), _type(kind, self._span(at)), block)
                    block.arguments.append(defined[name])
                continue
            region = region or [Block()]
            head = _HEAD.match(line)
            assert head, line
            attributes = dict(_ATTRIBUTE.findall(line, head.end()))
            operation = Operation(head["name"], region[-1], attributes, self._launch)
            region[-1].operations.append(operation)
            operation.successors = [
                labels.setdefault(to, Block()) for to in re.findall(r"\^\w+", head["to"] or "")
            ]
            names = re.findall(_NAME, head["operands"])
            used += ((operation, place, name) for place, name in enumerate(names))
            while line.endswith("{"):
                inner, line = self._region(lines, used)
                operation.regions.append(inner)
            if operation.name == "tt.call":
                callee = attributes["callee"].removeprefix("@")
                operation.regions = [self.function(_unquoted(callee) if '"' in callee else callee)]
            defined |= self._results(operation, head["results"] or "", line)
        for operation, place, name in used:
            if name in defined:
                operation.operands += [defined[name]] * (place + 1 - len(operation.operands))
                operation.operands[place] = defined[name]
                defined[name].users.add(operation)
            else:
                outer.append((operation, place, name))
        return region, line

    def _results(self, operation: Operation, declared: str, line: str) -> dict[str, Ssa]:
        tail = _TAIL.match(line)
        assert tail, line
        operation.span, title = self._span(tail["location"]), self._name(tail["location"])
        names = []
        for name, count in re.findall(rf"({_NAME})(?::(\d+))?", declared):
            names += [f"{name}#{i}" for i in range(int(count))] if count else [name]
        operation.results = [
            Ssa(title, _type(kind, operation.span), operation.block, operation)
            for kind in tail["types"].strip("()").split(", ")
            if kind
        ]
        return dict(zip(names, operation.results, strict=True))
