"""Notices Python objects that change where only run time says whether, or how often, they should.

Python code runs once, while parsing. So what a branch has changed is right until that branch ends
and must not be used afterwards, and a loop must leave what was made outside it as it found it. What
outlives the kernel could be used by any other, so neither may change that.
"""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from ferrule.errors import KernelError, Span
from ferrule.lang.core.fills import Fill, Uses
from ferrule.lang.core.snapshots import Global, Memo, State, is_same, key_of, reachable, state_of

_HINT = (
    "Python objects change once, while parsing. Keep run-time state in a variable or in "
    "T.alloc_local, or make the condition a constant and loop with T.unroll. To compute something "
    "only once, use functools.cache or functools.cached_property"
)


@dataclass(slots=True)
class _Sighting:
    """An object, and the expression by which a statement could reach it."""

    thing: object
    state: State
    name: str
    span: Span


@dataclass(eq=False)
class _Region:
    """Code that may not run, or may run many times."""

    depth: int  # Names that were bound in fewer frames than this are from outside.
    repeats: bool
    outside: dict[int, object]
    changed: dict[Hashable, _Sighting] = field(default_factory=dict)  # As they were before.
    left_changed: set[Hashable] = field(default_factory=set)
    uses: Uses = field(default_factory=Uses)


class SideEffects:
    """Compares what each statement can reach before and after it."""

    def __init__(self) -> None:
        self._regions: dict[object, _Region] = {}
        # For each statement that is being parsed, from the outermost.
        self._statements: list[dict[Hashable, _Sighting]] = [{}]
        self._stale: dict[Hashable, _Sighting] = {}
        self._from_outside_kernel: dict[int, object] = {}
        self._changes = 0
        # The memos that were filled in a region, and those of them whose region has ended.
        self._fills: dict[Hashable, Fill] = {}
        self._perhaps_filled: dict[Hashable, _Sighting] = {}

    def count_changes(self) -> int:
        """How many have been noticed so far."""
        self._settle_all()
        return self._changes

    def begin_statement(self) -> None:
        self._statements.append({})

    def end_statement(self) -> None:
        if sightings := self._statements.pop():
            self._settle(sightings.values())

    def watch(self, value: object, name: str, span: Span) -> None:
        """The statement is about to use a value, and so might change anything in it."""
        sightings, uses = self._statements[-1], Uses()
        for thing, state in reachable([value]):
            self.refuse_if_stale(thing, name, span)
            sightings.setdefault(key_of(thing), _Sighting(thing, state, name, span))
            uses.keys.add(key_of(thing))
            if isinstance(thing, types.FunctionType):
                uses.functions.add(thing.__code__)
        self._note_uses(uses, name, span)

    def note_name(self, name: str, span: Span) -> None:
        """The statement names a global or an attribute."""
        if self._regions or self._perhaps_filled:
            self._note_uses(Uses(names={name}), name, span)

    def _note_uses(self, uses: Uses, name: str, span: Span) -> None:
        for region in self._regions.values():
            region.uses.add(uses)
        for key, change in self._perhaps_filled.items():
            if self._fills[key].is_exposed_by(uses):
                raise _too_late(change, name, span)

    def note_origin(self, value: object, depth: int) -> None:
        """A value was found under a name that was bound in `depth` frames: none, for a global."""
        if depth == 0:
            self._from_outside_kernel[id(value)] = value
        for region in self._regions.values():
            if depth < region.depth:
                region.outside[id(value)] = value

    def refuse_if_stale(self, thing: object, name: str, span: Span) -> None:
        if change := self._stale.get(key_of(thing)):
            raise _too_late(change, name, span)
        # A dict of which only one item is read is not watched.
        if type(thing) is dict and (self._regions or self._perhaps_filled):
            self._note_uses(Uses(keys={id(thing)}), name, span)

    def open(self, owner: object, depth: int, *, repeats: bool = False) -> None:
        if owner not in self._regions:
            in_use = {id(x.thing): x.thing for x in self._settle_all()}
            self._regions[owner] = _Region(depth, repeats, in_use)

    def leave_early(self, depth: int) -> None:
        """A jump out of the regions beyond a depth skips whatever would undo their changes."""
        self._settle_all()
        for region in self._regions.values():
            if region.depth >= depth:
                region.left_changed |= self._lasting_changes(region).keys()

    def close(self, owner: object) -> None:
        if owner not in self._regions:
            return
        self._settle_all()
        region = self._regions.pop(owner)
        if not region.changed:
            return
        changes = self._lasting_changes(region)
        if any(type(change.thing) is Memo for change in changes.values()):
            self._excuse_memos(region, changes)
        self._stale |= changes
        # A variable's next use cannot be told from that of the number in it, so it cannot wait.
        urgent = {
            key
            for key, change in changes.items()
            if region.repeats or type(change.thing) in (Global, types.CellType, Memo)
        }
        for roots, keys in ((region.outside, urgent), (self._from_outside_kernel, changes.keys())):
            for thing, _ in reachable(roots.values() if keys else ()):
                if key_of(thing) in keys:
                    raise _refusal(changes[key_of(thing)], "loop" if region.repeats else "branch")

    def _excuse_memos(self, region: _Region, changes: dict[Hashable, _Sighting]) -> None:
        """Take out of the changes those that only filled a memo from outside the region."""
        for thing, _ in reachable(region.outside.values()):
            key = key_of(thing)
            if type(thing) is not Memo or key not in changes:
                continue
            if self._fills[key].is_harmless(changes[key].state, region.uses):
                self._perhaps_filled[key] = changes.pop(key)

    def _lasting_changes(self, region: _Region) -> dict[Hashable, _Sighting]:
        return {
            key: change
            for key, change in region.changed.items()
            if key in region.left_changed or not is_same(change.state, state_of(change.thing))
        }

    def _settle_all(self) -> list[_Sighting]:
        sightings = [x for statement in self._statements for x in statement.values()]
        self._settle(sightings)
        return sightings

    def _settle(self, sightings: Iterable[_Sighting]) -> None:
        """Put each change since the last look down to the regions that are open."""
        for sighting in sightings:
            thing, key = sighting.thing, key_of(sighting.thing)
            if key in self._perhaps_filled and not self._fills[key].is_current():
                raise KernelError(
                    sighting.span,
                    f"`{sighting.name}` cannot be used here: it memoised a result at "
                    f"{self._perhaps_filled[key].span}, in a block that might not run, and an "
                    "object that the result may depend on has changed since",
                    "call it once before that block",
                )
            state = state_of(thing)
            if not is_same(sighting.state, state):
                self._changes += 1
                if type(thing) is Memo and self._regions and key not in self._fills:
                    self._fills[key] = Fill(thing)
                for region in self._regions.values():
                    region.changed.setdefault(key, replace(sighting))
                sighting.state = state


def _too_late(change: _Sighting, name: str, span: Span) -> KernelError:
    return KernelError(
        span,
        f"`{name}` cannot be used here: its {_kind(change.thing)} was changed at {change.span}, "
        "in a block that has ended and that might not run",
        _HINT,
    )


def _refusal(change: _Sighting, block: str) -> KernelError:
    return KernelError(
        change.span,
        f"this use of `{change.name}` changes a Python {_kind(change.thing)} "
        f"from outside the run-time {block}",
        _HINT,
    )


def _kind(thing: object) -> str:
    if isinstance(thing, Memo):
        return f"memo of `{thing.function.__name__}`"
    if isinstance(thing, Global):
        return f"global variable `{thing.name}`"
    return "closure variable" if isinstance(thing, types.CellType) else type(thing).__name__
