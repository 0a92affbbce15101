"""`ferrule bench` on a plugin file: each tactic is checked, and then timed."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.cli import environment, terminal
from ferrule.conformance import comparing, graphs
from ferrule.conformance.calls import Call, Failure, Fills, StatusError
from ferrule.conformance.cases import Array, CannotCheck, Case, seeds, values
from ferrule.conformance.cases.case import Subject, input_names, is_float
from ferrule.conformance.checks import require_agreement
from ferrule.conformance.references import Oracle
from ferrule.errors import ArgumentError, KernelError, PluginError
from ferrule.plugins.calling.access import definition_of, in_place_outputs
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices
from ferrule.runtime.devices import Device

# Calls take turns on enough copies of their data to fill the cache this many times.
_CACHE_FILLS = 4
_CPU_CACHE_BYTES = 50 << 20
_MOST_COPIES = 256
_QUICK_REFERENCE_SECONDS = 0.1  # A slower one runs only once.
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 15


@dataclass(frozen=True)
class Request:
    fields: Mapping[str, object]
    inputs: Mapping[str, Array]
    shapes: seeds.Profile
    dtype: str | None
    device: Device
    seconds: float  # For each case.
    with_reference: bool


def measure(creators: Sequence[Creator], request: Request) -> dict[str, Any]:
    inputs = {name for creator in creators for name in input_names(creator)}
    for option, given, known in (
        ("--field", request.fields, {x.name for c in creators for x in c.fields}),
        ("--input", request.inputs, inputs),
        ("--shape", request.shapes, inputs),
    ):
        for name in sorted(given.keys() - known):
            listed = ", ".join(sorted(known)) or "none"
            raise ArgumentError(f"{option} names {name!r}, but the plugins have: {listed}")
    work = [(creator, case) for creator in creators for case in _cases(creator, request)]
    records = []
    with terminal.progress("Timing") as progress:
        for done, (creator, case) in enumerate(work):
            progress(done, len(work), creator.name)
            records.append(_measure_case(creator, case, request))
    return {
        "device": environment.describe_device(request.device),
        "passed": not any(each["problem"] for case in records for each in case["tactics"]),
        "cases": records,
    }


def _cases(creator: Creator, request: Request) -> list[Case]:
    """The given inputs, the examples or a guess, in the shapes and the type that are asked for."""
    subject = Subject(creator, creator, request.fields)
    first = seeds.from_inputs(subject, request.inputs) or seeds.from_examples(subject)
    subject.has_examples = bool(first)
    try:
        first = first or [seeds.guess(subject, request.shapes)]
    except CannotCheck as error:
        raise PluginError(f"{creator.name} cannot be timed: {error}") from None
    first = [seeds.with_named_parts(subject, seed, request.shapes) for seed in first]
    cases: dict[object, Case] = {}
    refusals = []
    shapes = request.shapes
    for point in dict.fromkeys(tuple(tuple(x[at]) for x in shapes.values()) for at in range(3)):
        for seed in first:
            case = _adapted(subject, seed, dict(zip(shapes, point, strict=True)), request.dtype)
            try:
                creator.create(case.fields).infer(*case.inputs)
            except ArgumentError as error:
                refusals.append(error)
            else:
                sizes = [np.size(value) for value in case.fields.values()]
                cases.setdefault((case.describe(creator), *sizes), case)
    if not cases:
        raise refusals[0]
    if refusals:
        terminal.note(f"note: {len(refusals)} of the cases are refused, as in: {refusals[0]}")
    return list(cases.values())


def _adapted(
    subject: Subject, seed: Case, shapes: Mapping[str, tuple[int, ...]], dtype: str | None
) -> Case:
    inputs: list[Array | None] = []
    for position, info in enumerate(seed.infos(subject.creator)):
        x, shape = seed.input(position), seeds.entry_for(info, shapes)
        if shape is not None and x is None:
            like = None if info.like is None else inputs[info.like]
            kind = seeds.usual_type(info) if like is None else like.dtype.name
            x = values.usual(subject.rng, kind, shape)
        if x is not None:
            x = x if shape is None else values.like(subject, x, shape)
            is_first = position == 0 or (info.variadic and len(subject.creator.inputs) == 1)
            if dtype and (is_first or (is_float(x) and dtype in info.dtypes)):
                x = values.converted(subject, x, dtype)
        inputs.append(x)
    while inputs[-1] is None:
        inputs.pop()
    return Case(seed.fields, tuple(inputs), is_wanted=True)


def _measure_case(creator: Creator, case: Case, request: Request) -> dict[str, Any]:
    plugin, device = creator.create(case.fields), request.device
    tactics = plugin.tactics(*case.inputs, device=device)
    oracle = Oracle(creator)
    started = time.perf_counter()
    try:
        expected = oracle.expectation(case) if request.with_reference else None
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise PluginError(f"{creator.name}: `reference` raises {problem}") from error
    reference_seconds = None if expected is None else time.perf_counter() - started
    if reference_seconds is not None and reference_seconds < _QUICK_REFERENCE_SECONDS:
        copies = [None if x is None else x.copy() for x in case.inputs]
        reference_seconds = _median(lambda: _wall_time(lambda: plugin.reference(*copies)), 0)

    cache_bytes = graphs.l2_bytes(device) if device.kind == "cuda" else _CPU_CACHE_BYTES
    held = [*case.tensors, *plugin.fields.values()]
    first: list[Array] | None = None
    records = []
    for tactic in tactics:
        record: dict[str, Any] = {"tactic": tactic, "seconds": None, "problem": None}
        records.append(record)
        try:
            results = Call(plugin, case.inputs, device, tactic).run()
            if expected is not None:
                require_agreement(creator, results, expected, oracle.tolerance(case))
            else:
                first = results if first is None else first
                _require_likeness(creator, results, first, case, oracle.tolerance(case))
            moved = sum(getattr(x, "nbytes", 0) for x in (*held, *results))
            state = sum(results[output].nbytes for output in in_place_outputs(creator))
            moved -= state  # An input and its output are the same memory.
            count = min(-(-_CACHE_FILLS * cache_bytes // max(moved, 1)), _MOST_COPIES)
            with _rotation(plugin, case, device, tactic, count) as sample:
                seconds = _median(sample, request.seconds / len(tactics)) / count
        except (Failure, StatusError) as error:
            record["problem"] = str(error)
        else:
            record |= {
                "seconds": seconds,
                # How much of an in-place input a call touches is not known.
                "bytes": None if state else moved,
                "fits_cache": count * moved < cache_bytes,
            }
    titles = _titles(plugin, case, device)
    return {
        "plugin": creator.name,
        "case": case.describe(creator),
        "reference_seconds": reference_seconds,
        "tactics": [each | {"title": titles.get(each["tactic"], "")} for each in records],
    }


def _require_likeness(
    creator: Creator, results: Sequence[Array], first: Sequence[Array], case: Case, least: float
) -> None:
    tolerance = max(comparing.tolerance_of([*case.inputs, *results]), least)
    for info, found, wanted in zip(creator.outputs, results, first, strict=True):
        if problem := comparing.difference(info.name, found, wanted, tolerance):
            raise Failure("reference", f"it differs from the first tactic: {problem}")


@contextlib.contextmanager
def _rotation(
    plugin: Plugin, case: Case, device: Device, tactic: int, count: int
) -> Iterator[Callable[[], float]]:
    """Gives a function that times `count` calls, each with tensors and weights of its own."""
    calls = [
        Call(plugin.creator.create(plugin.fields), case.inputs, device, tactic)
        for _ in range(count)
    ]
    for call in calls:
        call.allocate(Fills())

    def run_all() -> None:
        for call in calls:
            call.enqueue()

    def sample() -> float:
        for call in calls:
            call.restore()
        return _wall_time(run_all)

    if device.kind == "cuda":
        with graphs.captured(calls, device) as graph:
            yield graph.seconds
    else:
        yield sample


def _wall_time(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _median(sample: Callable[[], float], budget: float) -> float:
    """The first sample only warms up."""
    count = min(max(int(budget / max(_wall_time(sample), 1e-9)), _LEAST_SAMPLES), _MOST_SAMPLES)
    return statistics.median(sample() for _ in range(count))


def _titles(plugin: Plugin, case: Case, device: Device) -> dict[int, str]:
    """A library does not know its tactics' names."""
    if (definition := definition_of(plugin.creator)) is None:
        return {}
    titles = {tactic.id: tactic.method.__name__ for tactic in definition.interface.tactics}
    given = map(case.input, range(len(plugin.creator.inputs)))
    use = Use(plugin, tuple("absent" if x is None else x.dtype.name for x in given))
    target = devices.target_of(device)
    for key in filter(use.selects, definition.variant_keys(target)):
        with contextlib.suppress(KernelError):  # It is that tactic's problem.
            titles |= definition.configured_tactics(key, target)
    return titles


def show(record: dict[str, Any]) -> None:
    device = record["device"]
    terminal.show(f"On {device['device']} ({device['name']})")
    for case in record["cases"]:
        terminal.show("\n" + terminal.printable(f"{case['plugin']}: {case['case']}"))
        timed = [each for each in case["tactics"] if each["seconds"] is not None]
        best = min(timed, key=lambda each: each["seconds"]) if len(timed) > 1 else None
        rows = [_row(each, each is best) for each in case["tactics"]]
        if (seconds := case["reference_seconds"]) is not None:
            rows.append(("", "reference, on the CPU", terminal.format_seconds(seconds), "", ""))
        terminal.show_table(rows, header=("tactic", "", "time", "bandwidth", ""))
        if seconds is None:
            terminal.show("  With no reference, the tactics were only compared with each other.")
        if any(each["fits_cache"] for each in timed):
            terminal.show("  The data is small enough to stay in the cache.")
        for each in case["tactics"]:
            if each["problem"]:
                terminal.show(f"  Tactic {each['tactic']} fails: {each['problem']}")


def _row(tactic: dict[str, Any], is_best: bool) -> tuple[object, ...]:
    if (seconds := tactic["seconds"]) is None:
        return tactic["tactic"], tactic["title"], "FAIL", "", ""
    moved = tactic["bytes"]
    speed = "" if moved is None else f"{moved / max(seconds, 1e-12) / 1e9:,.1f} GB/s"
    shown = terminal.format_seconds(seconds)
    return tactic["tactic"], tactic["title"], shown, speed, "fastest" * is_best
