"""Counts the mutants that `ferrule check` catches. Run it as a module, with targets' names.

It prints a line of JSON for each mutant, which is built in a fork, since it may crash.
"""

import importlib
import importlib.util
import json
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
from conformance.judging import checked_place, first_failure, judge
from conformance.mutation import probes
from conformance.mutation.mutants import mutants

import ferrule
from ferrule.compiler import programs
from ferrule.conformance.cases import Case, generate
from ferrule.ir.target import cpu_target
from ferrule.plugins.calling.access import definition_of

SEED = 2
ROOT = Path(__file__).parents[3]
OPS = Path(ferrule.__file__).with_name("ops")
_PROBES = 60
_SECONDS_FOR_A_STEP = 8  # Of processor time. It stands for `--timeout`.
_MOST_BYTES = 8 << 30
_DISCARDED, _UNCHANGED, _MISSED, _CAUGHT = OUTCOMES = ("discarded", "unchanged", "missed", "caught")


class Target(NamedTuple):
    plugin: str
    files: list[Path]
    probe: object
    arch: str
    count: int


def _targets():
    digits, keep_above = ROOT / "examples/digits/plugins.py", ROOT / "examples/keep_above.py"
    yield Target("Silu", [digits], probes.silu, "sm_90a", 6)
    yield Target("BestClass", [digits], probes.best_class, "sm_90a", 6)
    yield Target("KeepAbove", [keep_above], probes.keep_above, "cpu", 3)
    for plugin, probe, on_cpu, on_gpu in (
        ("DeformableAttention", probes.deformable_attention, 5, 5),
        ("GridSample", probes.grid_sample, 10, 8),
        ("Nms", probes.nms, 10, 4),
        ("NonZero", probes.nonzero, 8, 3),
        ("ScatterReduce", probes.scatter_reduce, 8, 8),
        ("Unique", probes.unique, 10, 2),
    ):
        files = _files(f"*{probe.__name__}*")
        yield Target(f"{plugin}Plugin", files, probe, "cpu", on_cpu)
        yield Target(f"{plugin}Plugin", files, probe, "sm_90a", on_gpu)
    for arch, folder, count in (("cpu", "cpu", 6), ("sm_80", "mma", 2)):
        files = _files(f"matmul/{folder}", "matmul/epilogue*")
        yield Target("QuantizedMatmulPlugin", files, probes.quantized_matmul, arch, count)


def _files(*patterns):
    found = (path for pattern in patterns for path in OPS.glob(pattern))
    every = (x for path in found for x in (path.rglob("*.py") if path.is_dir() else [path]))
    return sorted(path for path in every if path.suffix == ".py")


TARGETS = {f"{x.plugin.removesuffix('Plugin')}-{x.arch}": x for x in _targets()}


def _forked(function):
    """What it returns, which is one of OUTCOMES, or None if it crashes or hangs."""
    if not (child := os.fork()):
        try:
            os._exit(10 + OUTCOMES.index(function()))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return OUTCOMES[status - 10] if status >= 10 else None


def _restart_timer():
    signal.setitimer(signal.ITIMER_PROF, _SECONDS_FOR_A_STEP)


def _load(target, original=None, replacement=None):
    """The plugin, with one of its files read from elsewhere."""
    if not target.files[0].is_relative_to(OPS):
        creators = ferrule.load(replacement or target.files[0])
        return next(creator for creator in creators if creator.name == target.plugin)
    if replacement:
        name = ".".join(("ferrule", *original.relative_to(OPS.parent).with_suffix("").parts))

        class Finder:
            @staticmethod
            def find_spec(wanted, *_):
                return (
                    importlib.util.spec_from_file_location(name, replacement)
                    if wanted == name
                    else None
                )

        sys.meta_path.insert(0, Finder)
        for module in [x for x in sys.modules if f"{x}.".startswith("ferrule.ops.")]:
            del sys.modules[module]
        importlib.import_module("ferrule.ops")
    return ferrule.registry.find(target.plugin, namespace="ferrule")


def _results(twin, fields, inputs):
    given = twin.create(fields)(*inputs)
    return [np.asarray(x) for x in (given if isinstance(given, tuple) else (given,))]


def _is_changed(found, wanted):
    if found.shape != wanted.shape or wanted.dtype.kind in "iub":
        return not np.array_equal(found, wanted)
    # More than a sum in another order would explain.
    share = 1e-4 if wanted.itemsize >= 4 else 2e-2
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    largest = abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return not np.allclose(found, wanted, share, share * largest / 10, equal_nan=True)


class Bench:
    """One variant of one plugin, for one device, under the checker."""

    def __init__(self, target):
        self.target, self.creator = target, _load(target)
        twin, rng = checked_place(self.creator, target.arch).creator, np.random.default_rng(SEED)
        with np.errstate(all="ignore"):
            self.calls = [target.probe(rng) for _ in range(_PROBES)]
        self.results = [_results(twin, *call) for call in self.calls]
        self.variant = Case(*self.calls[0]).variant(self.creator)
        self.keys = [key for made in definition_of(twin)._variants.values() for key, _ in made]
        self.code = [source.host for source in self._sources(twin)]

    def _sources(self, twin):
        variants = (definition_of(twin).compile(key, cpu_target()) for key in self.keys)
        return [source for variant in variants for source in variant.sources]

    def mutants(self):
        interface = definition_of(self.creator).interface
        defaults = {
            attribute: info.default
            for attribute, info in zip(interface.field_attributes, interface.fields, strict=True)
            if info.kind == "scalar" and info.default is not None
        }
        return mutants(self.target.files, defaults, SEED)

    def outcome(self, mutant, file):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
        _restart_timer()
        try:
            if not mutant.path.is_relative_to(OPS):  # Or it would be declared twice.
                file.write_bytes(file.read_bytes().replace(b'namespace="', b'namespace="mutant'))
            creator = _load(self.target, mutant.path, file)
            place = checked_place(creator, self.target.arch)
            signal.setitimer(signal.ITIMER_PROF, 10 * _SECONDS_FOR_A_STEP)
            sources = self._sources(place.creator)
            if [x.host.replace(str(file), str(mutant.path)) for x in sources] == self.code:
                return _DISCARDED
            for source in sources:
                programs.build_loadable(source)
        except ferrule.FerruleError:
            return _DISCARDED
        if _forked(lambda: self._probe(place.creator)) == _UNCHANGED:
            return _UNCHANGED
        return _forked(lambda: self._check(creator, place, mutant)) or _CAUGHT

    def _probe(self, twin):
        for call, wanted in zip(self.calls, self.results, strict=True):
            _restart_timer()
            try:
                if any(map(_is_changed, _results(twin, *call), wanted)):
                    return _MISSED
            except ferrule.FerruleError:
                return _MISSED
        return _UNCHANGED

    def _check(self, creator, place, mutant):
        try:
            cases = [x for x in generate(creator, creator) if x.variant(creator) == self.variant]
            results = judge(creator, place, cases, _restart_timer)
        except MemoryError:
            return _CAUGHT
        except Exception:  # A fault of `check` itself must not count for it.
            traceback.print_exc()
            return _MISSED
        has_run = any(result.cases for result in results)
        return _CAUGHT if first_failure(results) or not has_run else _MISSED


def measure(name, count=None):
    bench, made = Bench(TARGETS[name]), 0
    for mutant in bench.mutants():
        if made == (count or bench.target.count):
            return
        with tempfile.TemporaryDirectory() as folder:
            file, start = Path(folder, mutant.path.name), _processor_seconds()
            file.write_bytes(mutant.source())
            outcome = _forked(lambda: bench.outcome(mutant, file)) or _DISCARDED  # noqa: B023
        made += outcome != _DISCARDED
        seconds = round(_processor_seconds() - start, 2)
        yield {"target": name, "outcome": outcome, "mutant": str(mutant), "seconds": seconds}


def _processor_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, _, count = argument.partition("=")
        for row in measure(name, int(count or 0)):
            print(json.dumps(row), flush=True)
