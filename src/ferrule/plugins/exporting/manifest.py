"""Writes the tables of an exported library, which `native/exported.h` describes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ferrule.ir.target import CPU_ARCHS, Target
from ferrule.plugins.compiling.definition import Definition
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.runtime import abi

# Jetsons share no cubins with the desktop GPUs of their major version. `exported.cpp` knows it too.
_JETSONS = (87, 101)


@dataclass(frozen=True, slots=True)
class Arch:
    """A target, and for a GPU the form of its code. A driver compiles PTX for any later GPU."""

    target: Target
    is_ptx: bool = False

    def __str__(self) -> str:
        return self.target.arch.replace("sm_", "compute_") if self.is_ptx else self.target.arch

    @property
    def capabilities(self) -> tuple[int, int]:
        """The lowest and highest of the GPUs that run it."""
        own = self.target.compute_capability
        if self.target.device == "cpu":
            return 0, -1
        if self.target.arch.endswith("a") or (own in _JETSONS and not self.is_ptx):
            return own, own
        is_portable = self.is_ptx and not self.target.arch.endswith("f")
        return own, 1 << 16 if is_portable else own // 10 * 10 + 9

    @property
    def preference(self) -> tuple[int, ...]:
        """Lower for an arch that a device should choose first."""
        if self.target.device == "cpu":
            return 2, list(CPU_ARCHS).index(self.target.arch)
        return self.is_ptx, -self.capabilities[0], self.capabilities[1]


@dataclass(frozen=True, slots=True)
class Entry:
    arch: Arch
    key: VariantKey
    words: bytes
    symbols: tuple[str, ...]  # Of its programs.
    is_arch_specific: bool  # Some of its code runs on no later GPU.
    has_gpu_kernels: bool


@dataclass(frozen=True, slots=True)
class Member:
    definition: Definition
    entries: list[Entry] = field(default_factory=list)


def narrowed(members: Sequence[Member]) -> list[Arch]:
    """The archs that would serve later GPUs too, but for some of the code that they hold."""
    archs = (x.arch for member in members for x in member.entries if x.is_arch_specific)
    return [arch for arch in dict.fromkeys(archs) if arch.capabilities[0] < arch.capabilities[1]]


def write_manifest(members: Sequence[Member], archs: Sequence[Arch], build_info: bytes) -> str:
    """C++ that defines `fr::manifest`. Users' text appears in it only as numbers."""
    lines = ['#include "plugins/native/exported.h"']
    symbols = (s for member in members for entry in member.entries for s in entry.symbols)
    lines += [f'extern "C" const fr::Program {symbol};' for symbol in dict.fromkeys(symbols)]
    names: dict[tuple[str, str], str] = {}

    def array(element: str, items: Iterable[object]) -> str:
        contents = ", ".join(map(str, items))
        if (element, contents) not in names:
            name = names[element, contents] = f"table_{len(names)}"
            lines.append(f"static {element} const {name}[] = {{{contents}}};")
        return names[element, contents]

    def words(data: bytes) -> str:
        numbers = array("uint64_t", (f"{n}u" for n in memoryview(data).cast("Q")))
        return f"(const int64_t*){numbers}"

    def variant(entry: Entry) -> str:
        programs = array("const fr::Program*", (f"&{symbol}" for symbol in entry.symbols))
        key = array("int64_t", entry.key.words)
        return f"{{{archs.index(entry.arch)}, {key}, {{{words(entry.words)}, {programs}}}}}"

    def creator(member: Member) -> str:
        columns = zip(*(entry.key.input_types for entry in member.entries), strict=True)
        masks = (sum(1 << code for code in set(column) - {abi.ABSENT}) for column in columns)
        types = array("uint64_t", masks)
        variants = array("fr::ExportedVariant", map(variant, member.entries))
        definition = words(member.definition.words(entry.words for entry in member.entries))
        return f"{{{definition}, {types}, {variants}, {len(member.entries)}}}"

    def target(arch: Arch) -> str:
        features = "".join(f"{name} " for name in CPU_ARCHS.get(arch.target.arch, ()))
        kind, (lowest, highest) = abi.DEVICE_KINDS[arch.target.device], arch.capabilities
        highest = lowest if arch in narrowed(members) else highest
        return f'{{"{arch}", {kind}, {lowest}, {highest}, "{features}"}}'

    info = array("unsigned char", (*build_info, 0))
    targets = array("fr::ExportedTarget", map(target, archs))
    creators = array("fr::ExportedCreator", map(creator, members))
    lines.append(
        f"const fr::Manifest fr::manifest = "
        f"{{(const char*){info}, {targets}, {len(archs)}, {creators}, {len(members)}}};\n"
    )
    return "\n".join(lines)
