"""The child process in which plugins are loaded and run.

It reads a request and the results so far from standard input, and writes a line of JSON for each
event to the descriptor that its argument names.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from ferrule import loading, registry
from ferrule.compiler import programs
from ferrule.conformance.budget import seconds_for_each
from ferrule.conformance.cases import CannotCheck, Case, generate
from ferrule.conformance.cases.case import input_names
from ferrule.conformance.checks import DeviceLost, Place, Trial, cases_by_tactic
from ferrule.conformance.references import Oracle
from ferrule.conformance.results import Request, Result, Verdict
from ferrule.errors import ArgumentError, FerruleError, ToolchainError, did_you_mean
from ferrule.files import open_input
from ferrule.hosts.tensorrt.hosting import behind_tensorrt_entries
from ferrule.ir.target import Target
from ferrule.plugins.calling.access import definition_of, native_library
from ferrule.plugins.calling.emulation import emulated, kernels_never_run
from ferrule.plugins.calling.library import Creator
from ferrule.runtime import devices
from ferrule.runtime.devices import CPU

_NO_PLACE = "all"
_MOST_VARIANTS_COMPILED = 32


class Worker:
    def __init__(self, request: Request, done: Sequence[Result], events: TextIO) -> None:
        self._request, self._events = request, events
        self._done = {(result.plugin, result.place, result.tactic): result for result in done}

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self._events, flush=True)

    def run(self) -> None:
        self._device = devices.resolve(self._request.device)
        for creator, source in self._load():
            title = f"{creator.namespace}{'.' * bool(creator.namespace)}{creator.name}"
            title += f", version {creator.version}" * (creator.version != "1")
            if (title, _NO_PLACE, 0) not in self._done:
                self._check_plugin(title, creator, source)

    def _load(self) -> list[tuple[Creator, Creator | None]]:
        """Each creator to check, with the class that has its examples and its reference."""
        request = self._request
        for source in request.sources:
            loading.load(source)
        classes = {
            (c.name, c.version, c.namespace): c for c in registry.creators() if definition_of(c)
        }
        path = Path(request.path)
        with open_input(path) as file:
            is_library = file.read(4) == b"\x7fELF"
        creators = loading.open_library(path).creators if is_library else loading.load(path)
        known = {
            "plugin": (request.names, [creator.name for creator in creators]),
            "field": (request.fields, [x.name for creator in creators for x in creator.fields]),
            "input": (
                {*request.shapes, *request.inputs},
                [name for creator in creators for name in input_names(creator)],
            ),
        }
        for kind, (wanted, names) in known.items():
            for name in set(wanted) - set(names):
                hint = did_you_mean(name, names) or f"there are: {', '.join(names) or 'none'}"
                raise ArgumentError(f"{path} has no {kind} {name!r}; {hint}")
        return [
            (c, c if definition_of(c) else classes.get((c.name, c.version, c.namespace)))
            for c in creators
            if not request.names or c.name in request.names
        ]

    def _start(self, result: Result, check: str, case: str) -> None:
        self.send(step=result.as_json(), check=check, case=case)

    def _finish(self, result: Result) -> None:
        self._done[result.plugin, result.place, result.tactic] = result
        self.send(result=result.as_json())

    def _check_plugin(self, title: str, creator: Creator, source: Creator | None) -> None:
        whole = Result(title, _NO_PLACE, 0)
        self._start(whole, "runs", "creating it and asking for its shapes")
        try:
            places = list(self._places(creator))
            request = self._request
            cases = generate(creator, source, request.fields, request.shapes, request.inputs)
            plans = [(place, cases_by_tactic(place, cases)) for place in places]
        except CannotCheck as error:
            whole.record("runs", "unchecked", str(error))
            return self._finish(whole)
        except FerruleError as error:
            whole.record("runs", "failed", str(error))
            return self._finish(whole)
        oracle = Oracle(source)
        for place, plan in plans:
            for tactic, chosen in plan.items():
                seconds = seconds_for_each(len(plan), request.seconds)
                if (title, place.name, tactic) not in self._done:
                    result = Result(title, place.name, tactic)
                    self._check_tactic(result, place, oracle, chosen, seconds, tactic == max(plan))

    def _places(self, creator: Creator) -> Iterator[Place]:
        """The checker comes first, so that code which it faults never reaches a device."""
        has_gpu, wants_cpu = self._device.kind == "cuda", "cuda" not in self._request.device
        if definition_of(creator) is None:
            built = native_library(creator).build_info.get("devices", ("cpu", "cuda"))
            usable = [CPU] * wants_cpu + [self._device] * has_gpu
            if not (found := [device for device in usable if device.kind in built]):
                raise CannotCheck(
                    f"the library has code only for {', '.join(built)}. Check it on such a device, "
                    "or export it with both --device cpu and --device cuda"
                )
            skips_gpu = "cuda" in built and not has_gpu
            yield from (Place(str(x), creator, x, stands_for_gpu=skips_gpu) for x in found)
            if hosted := behind_tensorrt_entries(creator):
                yield from (
                    Place(f"{x}, as V3", hosted, x, stands_for_gpu=skips_gpu) for x in found
                )
            return
        arch = self._request.arch or (devices.target_of(self._device).arch if has_gpu else "sm_90a")
        twin = emulated(creator, arch, check=True)
        as_gpu = Place(
            f"{arch}, emulated",
            twin,
            CPU,
            is_checked=True,
            stands_for_gpu=not has_gpu,
            emulates=(creator, Target("cuda", arch)),
        )
        yield as_gpu
        if has_gpu:
            yield Place(str(self._device), creator, self._device, checked_by=as_gpu.name)
        if wants_cpu:
            yield Place("cpu, checked", emulated(creator, "cpu", check=True), CPU, is_checked=True)
            yield Place("cpu", creator, CPU, checked_by="cpu, checked")

    def _check_tactic(
        self,
        result: Result,
        place: Place,
        oracle: Oracle,
        cases: Sequence[Case],
        seconds: float,
        is_last: bool,
    ) -> None:
        earlier = self._done.get((result.plugin, place.checked_by, result.tactic))
        if earlier and any(
            verdict.status == "failed" and check in ("checker", "runs")
            for check, verdict in earlier.verdicts.items()
        ):
            result.record("runs", "unchecked", "it is not run until it passes the checker")
            return self._finish(result)
        trial = Trial(place, oracle, result, lambda *step: self._start(result, *step))
        try:
            trial.run(cases, seconds)
        except DeviceLost:
            self._finish(result)
            raise
        if definition_of(place.creator) is None:
            result.record("checker", "unchecked", "the checker needs the plugin's Python source")
        if trial.gpu_only and place.stands_for_gpu and place.emulates:
            self._start(result, "runs", "compiling it")
            _compile_only(result, *place.emulates, trial.gpu_only)
        if place.stands_for_gpu:
            result.record("graph", "unchecked", "there is no GPU, so nothing has run on one")
        if place.is_checked and is_last and not result.has_failed:
            result.notes += [f"no case reaches {name}" for name in kernels_never_run(place.creator)]
        self._finish(result)


def _compile_only(result: Result, creator: Creator, target: Target, reason: str) -> None:
    """All that can be done without a GPU for code that the CPU cannot run."""
    definition = definition_of(creator)
    assert definition
    # The tactic of a tuned kernel's configuration has the keys of `enqueue`.
    is_declared = any(tactic.id == result.tactic for tactic in definition.interface.tactics)
    keys = (
        dataclasses.replace(key, tactic=result.tactic)
        for key in definition.variant_keys(target)
        if key.tactic == (result.tactic if is_declared else 0)
    )
    try:
        for key in itertools.islice(keys, _MOST_VARIANTS_COMPILED):
            for source in definition.compile(key, target).sources:
                if source.needs_nvrtc:
                    programs.build_image(source)
    except ToolchainError as error:
        text = f"its GPU code was neither compiled nor run: {error}"
    except FerruleError as error:
        return result.record("runs", "failed", f"it does not compile for {target.arch}:\n{error}")
    else:
        result.is_only_compiled = True
        what = "part of its GPU code" if result.cases else "its GPU code"
        text = f"{what} compiled for {target.arch} and did not run, as there is no GPU\n{reason}"
    if not result.has_failed:
        result.verdicts["runs"] = Verdict("unchecked", text)


def main() -> None:
    given = json.load(sys.stdin)
    with os.fdopen(int(sys.argv[1]), "w") as events:
        worker = Worker(
            Request.from_json(given["request"]), list(map(Result.from_json, given["done"])), events
        )
        try:
            worker.run()
        except DeviceLost:
            worker.send(restart=True)
        except FerruleError as error:
            worker.send(error=str(error))
        else:
            worker.send(finished=True)
