"""Puts one tactic of a plugin through every check."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ferrule.compiler.raw_code import GpuOnlyError
from ferrule.conformance import comparing
from ferrule.conformance.calls import Call, Failure, Fills, StatusError
from ferrule.conformance.cases import Array, Case
from ferrule.conformance.graphs import run_as_graph
from ferrule.conformance.results import Result
from ferrule.errors import FerruleError
from ferrule.plugins.calling.access import class_of
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime.abi import Status
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import raw_bytes

_OTHER_OUTPUTS = Fills(outputs=0x5A)
_OTHER_WORKSPACES = (Fills(workspace=0), Fills(workspace=0x3C))
_REPEATS = 8
_REFUSALS = (Status.BAD_ARGUMENT, Status.ASSERT_FAILED)
# Whatever goes wrong in one of these, the fault lies in what it did differently.
_REPEATS_OF_A_GOOD_RUN = ("graph", "serialization", "clone")


@dataclass(frozen=True)
class Place:
    """Where a plugin's code runs. `creator` is the one whose code runs there."""

    name: str
    creator: Creator
    device: Device
    is_checked: bool = False
    stands_for_gpu: bool = False  # The plugin has GPU code, and this is the nearest it gets.
    checked_by: str = ""  # The place that runs the same code under the checker.


def cases_by_tactic(place: Place, cases: Sequence[Case]) -> dict[int, list[Case]]:
    plan: dict[int, list[Case]] = {}
    for case in cases:
        try:
            tactics = place.creator.create(case.fields).tactics(*case.inputs, device=place.device)
        except FerruleError:
            tactics = (0,)  # Running it reports the error.
        for tactic in tactics:
            plan.setdefault(tactic, []).append(case)
    return dict(sorted(plan.items()))


class DeviceLost(Exception):
    """Nothing more can run in this process."""


class Trial:
    """`announce` is told each check and case as it starts, in case the process does not survive."""

    def __init__(
        self,
        place: Place,
        source: Creator | None,
        result: Result,
        announce: Callable[[str, str], None],
    ) -> None:
        self._place, self._result, self._announce = place, result, announce
        self._class = class_of(source) if source else None
        self._source = source if hasattr(self._class, "reference") else None
        self._title = ""
        self._refusals: list[str] = []
        self._outside_reference: list[str] = []

    def run(self, cases: Sequence[Case]) -> None:
        result, accepted = self._result, []
        for case in cases:
            self._title = case.describe(self._place.creator)
            with self._checking("runs"):
                if self._try(case):
                    accepted.append(case)
        self._check_ranges(accepted)
        if not accepted and not result.has_failed:
            reason = "".join((*self._refusals, *self._outside_reference)[:1])
            result.verdicts = {}
            result.record("runs", "unchecked", f"it ran on none of the cases, such as {reason}")
            return
        if not self._source:
            result.record("reference", "unchecked", "there is no `reference` method at hand")
        for what, titles in (
            ("the plugin refuses", self._refusals),
            ("`reference` fails on", self._outside_reference),
        ):
            if titles:
                result.notes.append(f"{what} {len(titles)} of the cases, such as {titles[0]}")

    @contextlib.contextmanager
    def _checking(self, check: str) -> Iterator[None]:
        self._announce(check, self._title)
        try:
            yield
        except (Failure, StatusError, FerruleError) as error:
            status = getattr(error, "status", Status.OK)
            if check not in _REPEATS_OF_A_GOOD_RUN:
                check = getattr(error, "check", "sizes" if status == Status.OVERFLOW else check)
            if status == Status.KERNEL_FAULT and self._place.is_checked:
                check = "checker"
            self._result.record(check, "failed", f"with {self._title}:\n{error}")
            if status == Status.DEVICE_FAILED:
                raise DeviceLost from error
        else:
            self._result.record(check, "passed")

    def _call(self, plugin: Plugin, case: Case) -> Call:
        return Call(plugin, case.inputs, self._place.device, self._result.tactic)

    def _try(self, case: Case) -> bool:
        """Whether the case is within the plugin's domain."""
        try:
            expected = self._expected(case)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            if case.is_wanted:
                raise Failure("reference", f"`reference` raises {problem}") from error
            self._outside_reference.append(f"{self._title} ({problem})")
            return False
        plugin = self._place.creator.create(case.fields)
        try:
            call = self._call(plugin, case)
            results = self._first_run(call)
        except StatusError as error:
            lacks_code = error.status == Status.UNSUPPORTED or isinstance(
                error.__cause__, GpuOnlyError
            )
            if not lacks_code and (case.is_wanted or error.status not in _REFUSALS):
                raise
            self._refusals.append(f"{self._title} ({str(error).splitlines()[0]})")
            return False
        self._result.cases += 1
        if self._place.is_checked:
            self._result.record("checker", "passed")
        self._examine(case, plugin, call, results, expected)
        return True

    def _expected(self, case: Case) -> list[Array] | None:
        if self._source is None:
            return None
        inputs = (None if x is None else x.copy() for x in case.inputs)
        with np.errstate(all="ignore"):
            given = self._source.create(case.fields).reference(*inputs)
        return [np.asarray(x) for x in (given if isinstance(given, tuple) else (given,))]

    def _first_run(self, call: Call) -> list[Array]:
        try:
            return call.run()
        except StatusError as error:
            if error.status != Status.BAD_ARGUMENT:
                raise
            asked, call.workspace_bytes = call.workspace_bytes, 4 * call.workspace_bytes + (1 << 22)
            call.run()  # This raises too, unless the refusal was for lack of workspace.
            raise Failure("workspace", f"it asks for {asked} bytes, but: {error}") from error

    def _examine(
        self,
        case: Case,
        plugin: Plugin,
        call: Call,
        results: list[Array],
        expected: list[Array] | None,
    ) -> None:
        names = [info.name for info in plugin.creator.outputs]
        tolerance = comparing.tolerance_of((*case.inputs, *results))
        if isinstance(declared := getattr(self._class, "tolerance", None), numbers.Real):
            tolerance = max(tolerance, float(declared))
        same = partial(self._require_same, names, call, results, tolerance)
        with self._checking("outputs"):
            others = call.run(_OTHER_OUTPUTS)
            _require_written(names, results, others)
            same("outputs", "when the outputs held other bytes", others)
        if expected is not None:
            with self._checking("reference"):
                _require_agreement(plugin.creator, results, expected, tolerance)
        with self._checking("workspace"):
            for fills in _OTHER_WORKSPACES if call.workspace_bytes else ():
                same("workspace", "when the workspace held other bytes", call.run(fills))
        if call.has_size_tensors:
            with self._checking("sizes"):
                same("sizes", "when it runs in two halves", call.run_in_halves())
        if self._place.device.kind == "cuda":
            with self._checking("graph"):
                same("graph", "from a graph", run_as_graph(call, self._place.device))
        if case.parent is not None:  # What follows does not depend on extents.
            return
        with self._checking("serialization"):
            restored = self._place.creator.create(plugin.fields)
            same("serialization", "after serializing", self._call(restored, case).run())
        with self._checking("clone"):
            same("clone", "from a clone", self._call(plugin.clone(), case).run())
            same("clone", "once its source is gone", self._call(self._orphan(case), case).run())

    def _orphan(self, case: Case) -> Plugin:
        """A clone of a plugin that has run, and is gone together with the memory of its fields."""
        fields = {k: v if np.ndim(v) == 0 else np.array(v) for k, v in case.fields.items()}
        source = self._place.creator.create(fields)
        self._call(source, case).run()
        clone = source.clone()
        del source
        for value in fields.values():
            if isinstance(value, np.ndarray) and value.ndim:
                raw_bytes(value)[:] = 0x7B
        return clone

    def _require_same(
        self,
        names: Sequence[str],
        call: Call,
        results: Sequence[Array],
        tolerance: float,
        check: str,
        when: str,
        others: Sequence[Array],
    ) -> None:
        if comparing.are_identical(results, others):
            return
        problem = _differences(names, others, results, tolerance)
        # Atomics may keep one order for many runs, so no repeat can prove rounding to be a fault.
        repeats = (call.run() for _ in range(_REPEATS))
        if problem and not any(_differences(names, each, results, tolerance) for each in repeats):
            raise Failure(check, f"{when}, {problem}")
        slight = f"{when}, its results differ within the tolerance"
        varying = "its results vary from one run to the next"
        self._result.record(check, "unchecked", varying if problem else slight)

    def _check_ranges(self, cases: Sequence[Case]) -> None:
        """TensorRT sizes one workspace for a whole profile, from its two ends."""
        device, tactic = self._place.device, self._result.tactic
        for root in (case for case in cases if case.parent is None):
            family = [root, *(case for case in cases if case.parent is root)]
            self._title = root.describe(self._place.creator)
            with self._checking("workspace"):
                plugin = self._place.creator.create(root.fields)
                size = partial(plugin.workspace_size, device=device, tactic=tactic)
                needs = [size(*case.inputs) for case in family]
                for low, high in ((a, b) for a in family for b in family if _is_within(a, b)):
                    offered = size(*high.inputs, smallest=low.inputs)
                    for case, need in zip(family, needs, strict=True):
                        if need > offered and _is_within(low, case) and _is_within(case, high):
                            a, b, c = (x.describe(plugin.creator) for x in (low, high, case))
                            problem = f"it asks for {offered} bytes from {a} to {b}, but {c}"
                            raise Failure("workspace", f"{problem} needs {need}")


def _is_within(low: Case, high: Case) -> bool:
    return all(
        a is None or b is None or (a.ndim == b.ndim and np.less_equal(a.shape, b.shape).all())
        for a, b in zip(low.inputs, high.inputs, strict=True)
    )


def _differences(
    names: Sequence[str], found: Sequence[Array], wanted: Sequence[Array], tolerance: float
) -> str:
    triples = zip(names, found, wanted, strict=True)
    return next(filter(None, (comparing.difference(*each, tolerance) for each in triples)), "")


def _require_written(names: Sequence[str], first: Sequence[Array], second: Sequence[Array]) -> None:
    for name, a, b in zip(names, first, second, strict=True):
        if a.shape == b.shape:
            is_kept = (raw_bytes(a) == Fills().outputs) & (raw_bytes(b) == _OTHER_OUTPUTS.outputs)
            if (unwritten := is_kept.reshape(*a.shape, a.itemsize).all(axis=-1)).any():
                index = np.argwhere(unwritten)[0].tolist()
                raise Failure(
                    "outputs",
                    f"it never writes {comparing.element(name, index)} "
                    f"({np.count_nonzero(unwritten)} of {a.size} elements)",
                )


def _require_agreement(
    creator: Creator, results: Sequence[Array], expected: Sequence[Array], tolerance: float
) -> None:
    pairs = list(zip(creator.outputs, results, strict=True))
    if len(expected) != len(pairs):  # A reference may leave the size tensors out.
        pairs = [(info, result) for info, result in pairs if not info.is_size_tensor]
    if len(expected) != len(pairs) or any(x.dtype.kind in "OUS" for x in expected):
        raise Failure(
            "reference",
            f"`reference` must return an array for each of {', '.join(x.name for x, _ in pairs)}",
        )
    names, found = [info.name for info, _ in pairs], [result for _, result in pairs]
    if problem := _differences(names, found, expected, tolerance):
        raise Failure("reference", problem)
