"""Compiles all the object files of an export."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ferrule.compiler import cache, programs
from ferrule.compiler.folders import without_folders
from ferrule.compiler.host import Source
from ferrule.compiler.images import Image
from ferrule.compiler.native import build_objects
from ferrule.errors import KernelError, ToolchainError
from ferrule.ir.types import TYPE_NAMES
from ferrule.plugins.calling import on_demand
from ferrule.plugins.compiling.definition import Definition
from ferrule.plugins.compiling.variants import VariantKey
from ferrule.plugins.exporting.manifest import Arch, Entry, Member
from ferrule.plugins.exporting.platforms import Platform
from ferrule.runtime import bridge


class _Wanted(NamedTuple):
    definition: Definition
    arch: Arch
    key: VariantKey

    def __str__(self) -> str:
        types = ", ".join(TYPE_NAMES.get(code, "absent") for code in self.key.input_types)
        return f"{self.definition.name}({types}) for {self.arch}"

    @property
    def default(self) -> _Wanted:
        """The variant that stands in for this one, wherever its tactic is missing."""
        return self._replace(key=replace(self.key, tactic=0))


class Built(NamedTuple):
    members: list[Member]
    objects: list[Path]
    images: dict[str, bytes]  # The GPU code that the objects refer to, by its symbols.


class _Program(NamedTuple):
    object: Future[Path]
    images: list[str]


class Build:
    """Python generates each variant's code while other threads compile that of earlier ones."""

    def __init__(
        self, platform: Platform, flags: Sequence[str], progress: Callable[[int, int, str], None]
    ) -> None:
        self._platform, self._flags, self._progress = platform, flags, progress
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self._symbols: dict[tuple[Source, Arch], str] = {}
        self._programs: dict[str, _Program] = {}
        self._images: dict[str, tuple[Image, Future[bytes]]] = {}
        self._entries: dict[_Wanted, Entry] = {}
        self._left_out: dict[_Wanted, str] = {}  # Each with the reason.
        # The places in the progress bar that are not yet passed: variants, and fixed files.
        self._steps = deque[tuple[_Wanted | None, list[Future[Path] | Future[bytes]]]]()
        self._done = self._total = 0

    def run(
        self,
        selected: Mapping[Definition, Sequence[tuple[Arch, VariantKey]]],
        adapter_sources: Sequence[Path],
        adapter_flags: Sequence[str],
    ) -> Built:
        fixed = dict.fromkeys((*adapter_sources, on_demand.NATIVE / "exported.cpp"), adapter_flags)
        fixed |= dict.fromkeys((*on_demand.SOURCES, *bridge.CORE_SOURCES), ())
        work = deque(_Wanted(d, *pair) for d, pairs in selected.items() for pair in pairs)
        self._total = len(fixed) + len(work)
        try:
            jobs = [self._pool.submit(self._build_fixed, *item) for item in fixed.items()]
            self._steps += ((None, [job]) for job in jobs)
            while work:
                work += self._start(work.popleft())
                self._report(wait=False)
            self._report(wait=True)
        finally:
            self._pool.shutdown(cancel_futures=True)
        members = {definition: Member(definition) for definition in selected}
        images: dict[str, bytes] = {}
        for wanted, entry in self._entries.items():
            if not self._left_out.keys() & {wanted, wanted.default}:
                members[wanted.definition].entries.append(entry)
                for program in map(self._programs.__getitem__, entry.symbols):
                    jobs.append(program.object)
                    images |= {name: self._images[name][1].result() for name in program.images}
        return Built(list(members.values()), [job.result() for job in dict.fromkeys(jobs)], images)

    def notes(self) -> Iterator[str]:
        """What was left out of the optional archs, with the first reason for each plugin."""
        groups: dict[tuple[Definition, Arch], list[_Wanted]] = {}
        for wanted in self._left_out:
            groups.setdefault(wanted[:2], []).append(wanted)
        for first, *others in groups.values():
            more = f" and {len(others)} more of its variants are" if others else " is"
            yield f"{first}{more} left out: {self._left_out[first]}"

    def _start(self, wanted: _Wanted) -> list[_Wanted]:
        """Generates a variant. Returns the further ones that its tuned kernels offer."""
        definition, arch, key = wanted
        jobs: list[Future[Path] | Future[bytes]] = []
        further: list[_Wanted] = []
        with self._trying(wanted):
            variant = definition.compile(key, arch.target)
            sources = variant.sources
            symbols = tuple(self._start_program(source, arch) for source in sources)
            for program in map(self._programs.__getitem__, symbols):
                jobs += (*(self._images[name][1] for name in program.images), program.object)
            self._entries[wanted] = Entry(
                arch,
                key,
                variant.words,
                symbols,
                is_arch_specific=any(x.is_arch_specific for s in sources for x, _ in s.binaries),
                has_gpu_kernels=any(source.kernel_count for source in sources),
            )
            if key.tactic == 0:
                further += (wanted._replace(key=replace(key, tactic=i)) for i in variant.configured)
        self._steps.append((wanted, jobs))
        self._total += len(further)
        return further

    def _start_program(self, source: Source, arch: Arch) -> str:
        """Gives its symbol. Many variants share a program, and many programs a kernel."""
        if known := self._symbols.get((source, arch)):
            return known
        plain = without_folders(source)
        symbol = f"program_{cache.digest((plain.prelude, plain.host, plain.cuda, str(arch)))}"
        if symbol not in self._programs:
            wanted = programs.images_of(plain, ptx=arch.is_ptx, compiler=self._platform.nvrtc)
            for image in wanted:
                if image.symbol not in self._images:
                    self._images[image.symbol] = image, self._pool.submit(image.build)
            used = [self._images[image.symbol][0] for image in wanted]
            job = self._pool.submit(self._build_program, plain, symbol, used, arch)
            self._programs[symbol] = _Program(job, [image.symbol for image in used])
        self._symbols[source, arch] = symbol
        return symbol

    def _report(self, *, wait: bool) -> None:
        while self._steps and (wait or all(job.done() for job in self._steps[0][1])):
            wanted, jobs = self._steps.popleft()
            self._progress(self._done, self._total, str(wanted or "the runtime"))
            with self._trying(wanted) if wanted else nullcontext():
                for job in jobs:
                    job.result()
            self._done += 1

    @contextmanager
    def _trying(self, wanted: _Wanted) -> Iterator[None]:
        is_optional = wanted.arch in self._platform.optional
        try:
            yield
        except KernelError as error:
            if not is_optional:
                raise KernelError(
                    error.span, f"{error.problem} (in {wanted})", error.hint
                ) from None
            self._left_out[wanted] = f"{error.span}: {error.problem}"
        except ToolchainError as error:  # The assembler may be the first to refuse an instruction.
            if not is_optional:
                raise
            self._left_out[wanted] = str(error)

    def _build_fixed(self, source: Path, flags: Sequence[str]) -> Path:
        compiler = self._platform.compiler
        return build_objects([source], flags=(*flags, *self._flags), compiler=compiler)[0]

    def _build_program(
        self, source: Source, symbol: str, images: Sequence[Image], arch: Arch
    ) -> Path:
        # With a namespace for each CPU level, the linker cannot take an inline function that was
        # compiled for one level and use it in another.
        apart = (f"-Dfr=fr_{str(arch).replace('-', '_')}",) if arch.target.device == "cpu" else ()
        compiler = self._platform.compiler
        return programs.build_object(source, symbol, images, compiler=compiler, flags=apart)
