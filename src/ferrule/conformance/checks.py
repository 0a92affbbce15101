"""Puts one tactic of a plugin through every check."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ferrule.compiler.raw_code import GpuOnlyError
from ferrule.conformance import comparing
from ferrule.conformance.budget import Budget, Stopwatch
from ferrule.conformance.calls import Call, Failure, Fills, StatusError
from ferrule.conformance.cases import Array, Case, not_varied
from ferrule.conformance.graphs import run_as_graph
from ferrule.conformance.references import Expectation, Oracle
from ferrule.conformance.results import SECONDS, Result
from ferrule.conformance.tolerances import disagreement
from ferrule.errors import FerruleError, KernelError
from ferrule.ir.target import Target
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime.abi import Status
from ferrule.runtime.devices import Device
from ferrule.runtime.host_arrays import raw_bytes

_OTHER_OUTPUTS = Fills(outputs=0x5A)
_OTHER_WORKSPACES = (Fills(workspace=0), Fills(workspace=0x3C))
_APART = Fills(is_in_place=False)
_REPEATS = 8
_REFUSALS = (Status.BAD_ARGUMENT, Status.ASSERT_FAILED)
# Whatever goes wrong in one of these, the fault lies in what it did differently.
_REPEATS_OF_A_GOOD_RUN = ("graph", "serialization", "clone")

_REFUSED = "the plugin refuses {} of the cases"
_OUTSIDE_REFERENCE = "`reference` fails on {} of the cases"
_GPU_ONLY = "only a GPU can run {} of its variants"
_DOUBTFUL = "it does not pass {} cases that it need not be meant for"


@dataclass(frozen=True)
class Place:
    """Where a plugin's code runs. `creator` is the one whose code runs there."""

    name: str
    creator: Creator
    device: Device
    is_checked: bool = False
    stands_for_gpu: bool = False  # The plugin has GPU code, and this is the nearest it gets.
    checked_by: str = ""  # The place that runs the same code under the checker.
    emulates: tuple[Creator, Target] | None = None  # The real plugin, and its GPU.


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


class Excusable(Failure):
    """A disagreement with the reference that a right plugin may have too."""


class DeviceLost(Exception):
    """Nothing more can run in this process."""


class Trial:
    """`announce` is told each check and case as it starts, in case the process does not survive."""

    def __init__(
        self, place: Place, oracle: Oracle, result: Result, announce: Callable[[str, str], None]
    ) -> None:
        self._place, self._oracle, self._result, self._announce = place, oracle, result, announce
        self._title = ""
        self._is_doubtful, self._hint = False, ""
        self._remarks: dict[str, list[str]] = {}  # Cases, by what there is to say of them.
        self._ran: set[Case] = set()
        self._refused: set[Case] = set()
        self._uncompiled: set[tuple[object, ...]] = set()
        self.gpu_only = ""  # Why some of the code can run only on a GPU.

    def run(self, cases: Sequence[Case], seconds: float = SECONDS) -> None:
        result, creator = self._result, self._place.creator
        self._budget = Budget(creator, list(filter(self._is_safe, cases)), seconds, result.tactic)
        passed: set[Case] = set()
        for case, with_repeats in self._budget.turns():
            if case.variant(creator) in self._uncompiled:
                continue
            self._title, self._is_doubtful = case.describe(creator), case.is_doubtful
            self._hint = _hint(case)
            with self._checking("runs"):
                if self._try(case, with_repeats) and not case.is_doubtful:
                    passed.add(case)
        accepted = [case for case in cases if case in passed]
        self._is_doubtful, self._hint = False, ""
        self._check_ranges([case for case in accepted if case.baseline is None])
        is_vacuous = all(map(_is_trivial, accepted)) and not all(map(_is_trivial, cases))
        if (is_vacuous or not accepted) and not result.has_failed:
            reason = next(itertools.chain(*self._remarks.values()), "")
            but = " but the empty and one-element ones" * bool(accepted)
            result.verdicts, result.cases = {}, 0
            result.record(
                "runs", "unchecked", f"it ran on none of the cases{but}, such as {reason}"
            )
            return
        if not self._oracle.has_reference:
            result.record("reference", "unchecked", "there is no `reference` method at hand")
        elif any(self._oracle.tolerance(case) >= 0.5 for case in accepted):
            result.record("reference", "unchecked", "its `tolerance` would let zeros pass")
        for what, titles in sorted(self._remarks.items(), key=lambda item: item[0] == _DOUBTFUL):
            result.notes.append(f"{what.format(len(titles))}, such as {titles[0]}")
        self._note_lack_of_time()
        if not result.has_failed:
            result.not_varied = not_varied(creator, accepted)

    def _note_lack_of_time(self) -> None:
        result, creator = self._result, self._place.creator
        result.left_out = [
            case.describe(creator)
            for case in self._budget.left_out
            # These would have been refused.
            if case.variant(creator) not in self._uncompiled
            if self._refused.isdisjoint(case.steps)
        ]
        facts = []
        if hurried := self._budget.hurried:
            facts.append(f"{len(hurried)} cases ran only once")
        if result.left_out:
            facts.append(
                f"{len(result.left_out)} cases were left out, such as {result.left_out[0]}"
            )
        if facts:
            result.notes.append(f"for lack of time (see --seconds), {' and '.join(facts)}")

    def _remark(self, what: str, reason: object = "") -> None:
        first_line = str(reason).partition("\n")[0]
        self._remarks.setdefault(what, []).append(self._title + (first_line and f" ({first_line})"))

    def _is_safe(self, case: Case) -> bool:
        """Outside a plugin's domain, only the checker keeps it from harm. No GPU can be stopped."""
        if case.may_be_endless and self._place.device.kind != "cpu":
            return False
        return self._place.is_checked or not case.is_doubtful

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
            if self._is_doubtful or isinstance(error, Excusable):
                self._remark(_DOUBTFUL, error)
            else:
                self._result.record(check, "failed", f"with {self._title}:\n{error}{self._hint}")
            if status == Status.DEVICE_FAILED:
                raise DeviceLost from error
        else:
            self._result.record(check, "passed")

    def _call(self, plugin: Plugin, case: Case) -> Call:
        device, tactic = self._place.device, self._result.tactic
        return Call(plugin, case.inputs, device, tactic, may_be_endless=case.may_be_endless)

    def _try(self, case: Case, with_repeats: bool) -> bool:
        """Whether the case is within the plugin's domain."""
        try:
            expected = self._oracle.expectation(case)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            if case.is_wanted:
                raise Failure("reference", f"`reference` raises {problem}") from error
            self._remark(_OUTSIDE_REFERENCE, problem)
            self._refused.add(case)
            return False
        plugin = self._place.creator.create(case.fields)
        try:
            with self._budget.not_counting():
                call = self._call(plugin, case)
            stopwatch = Stopwatch()
            results = self._first_run(call)
            self._budget.note(case, stopwatch.seconds + (expected.seconds if expected else 0))
        except StatusError as error:
            if isinstance(error.__cause__, KernelError):  # Compiling it again would not help.
                self._uncompiled.add(case.variant(plugin.creator))
            if is_gpu_only := isinstance(error.__cause__, GpuOnlyError):
                self.gpu_only = self.gpu_only or str(error).splitlines()[0]
            if case.may_be_endless and error.status != Status.KERNEL_FAULT:
                return False  # It is a count or a size, and so cannot be that large.
            lacks_code = error.status == Status.UNSUPPORTED or is_gpu_only
            if not lacks_code and (case.is_wanted or error.status not in _REFUSALS):
                raise
            self._remark(_GPU_ONLY if is_gpu_only else _REFUSED, error)
            self._refused.add(case)
            return False
        self._ran.add(case)
        self._result.cases = len(self._ran)
        if self._place.is_checked:
            self._result.record("checker", "passed")
        self._examine(case, plugin, call, results, expected, with_repeats and case.is_repeated)
        return True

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
        expected: Expectation | None,
        is_repeated: bool,
    ) -> None:
        names = [info.name for info in plugin.creator.outputs]
        declared = self._oracle.tolerance(case)
        tolerance = max(comparing.tolerance_of((*case.inputs, *results)), declared)
        same = partial(self._require_same, names, call, results, tolerance)
        if is_repeated or (any(map(_may_be_unwritten, results)) and not case.may_be_endless):
            with self._checking("outputs"):
                others = call.run(_OTHER_OUTPUTS)
                _require_written(names, results, others)
                if is_repeated:
                    same("outputs", "when the outputs held other bytes", others)
        if expected is not None:
            with self._checking("reference"):
                require_agreement(plugin.creator, results, expected, declared)
        if not is_repeated:
            return
        if call.has_state:
            with self._checking("outputs"):
                same("outputs", "when it is not run in place", call.run(_APART))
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


def _hint(case: Case) -> str:
    if case.baseline:
        return "\nIf its inputs never hold such values, show what they hold with `examples`"
    if case.old_fields is not None:
        return "\nIf it is not meant for such fields, refuse them in `validate`"
    return ""


def _is_trivial(case: Case) -> bool:
    return not case.is_wanted and all(x.size <= 1 for x in case.tensors)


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


def _may_be_unwritten(result: Array) -> bool:
    is_filled = raw_bytes(result).reshape(-1, result.itemsize) == Fills().outputs
    return bool(is_filled.all(axis=-1).any())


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


def require_agreement(
    creator: Creator, results: Sequence[Array], expectation: Expectation, tolerance: float
) -> None:
    expected = expectation.results
    pairs = list(zip(creator.outputs, results, strict=True))
    if len(expected) != len(pairs):  # A reference may leave the size tensors out.
        pairs = [(info, result) for info, result in pairs if not info.is_size_tensor]
    if len(expected) != len(pairs) or any(x.dtype.kind in "OUS" for x in expected):
        raise Failure(
            "reference",
            f"`reference` must return an array for each of {', '.join(x.name for x, _ in pairs)}",
        )
    verdicts = (
        disagreement(info.name, result, expectation, position, tolerance)
        for position, (info, result) in enumerate(pairs)
    )
    for found in sorted(filter(None, verdicts), key=lambda found: found.is_excusable):
        raise (Excusable if found.is_excusable else Failure)("reference", found.text)
