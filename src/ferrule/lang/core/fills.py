"""Decides whether a memo may be filled by code that might not run, or might run many times.

It may if nobody can tell when it was filled: nothing else looks at it, what it holds is known while
parsing and stays as it was made, and what it was computed from stays the same too.
"""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ferrule.ir.nodes import Const
from ferrule.lang.core import memos
from ferrule.lang.core.authorship import is_users_file
from ferrule.lang.core.snapshots import Memo, State, is_same, names_in, reachable, state_of

# With these, code can reach a variable without naming it.
_REFLECTION = frozenset(("__dict__", "vars", "globals", "getattr", "setattr"))


@dataclass
class Uses:
    """What some statements could reach, and the attributes and globals that they name."""

    keys: set[Hashable] = field(default_factory=set)
    functions: set[types.CodeType] = field(default_factory=set)
    names: set[str] = field(default_factory=set)

    def add(self, other: Uses) -> None:
        self.keys |= other.keys
        self.functions |= other.functions
        self.names |= other.names


class Fill:
    """A memo, and all that its function could reach when it was filled."""

    def __init__(self, memo: Memo) -> None:
        self.memo = memo
        reached = reachable([memo.function, memo.owner])
        self._inputs = [pair for pair in reached if type(pair[0]) is not Memo]

    def is_current(self) -> bool:
        return all(is_same(state, state_of(thing)) for thing, state in self._inputs)

    def is_exposed_by(self, uses: Uses) -> bool:
        """Whether the memo can be seen other than through its function."""
        memo = self.memo
        if id(memo.table) in uses.keys or memo.name in uses.names:
            return True
        if any(_is_rival(key, memo) for key in uses.keys):
            return True
        return bool(memo.name) and any(
            (memo.name in names_in(code) or _REFLECTION & names_in(code))
            and memo.name not in memos.kept_by(code)
            for code in uses.functions
            if code.co_name not in ("__init__", "__post_init__") and _is_written_by_user(code)
        )

    def is_harmless(self, before: State, uses: Uses) -> bool:
        """Whether a block with these uses only added to the memo, in a way that cannot show."""
        memo = self.memo
        if memo.is_lazy:
            kept, added = before[0] is None, state_of(memo)
        else:
            count, values = len(before) // 2, tuple(memo.table.values())
            kept = is_same(before, (*tuple(memo.table)[:count], *values[:count]))
            added = values[count:]
        held = (*added, *_items(added), *(x for _, state in reachable(added) for x in state))
        return (
            kept
            and not any(map(_is_run_time, (*held, *_items(held))))
            and not any(self._may_be_changed(entry, uses.functions) for entry in added)
            and not self.is_exposed_by(uses)
            and self.is_current()
        )

    def _may_be_changed(self, entry: object, functions: Iterable[types.CodeType]) -> bool:
        """A statement can make an entry and change it, with no look at it in between."""
        parts = [thing for thing, _ in reachable([entry])]
        if not parts:
            return False
        is_plain = type(entry) in (list, dict) or getattr(entry, "ndim", None) == 1
        is_flat, own = is_plain and len(parts) == 1, self.memo.function.__code__
        if self.memo.is_lazy and not memos.only_reads(own, self.memo.name, is_flat=is_flat):
            return True
        return any(
            not memos.only_reads(code, own.co_name, is_flat=is_flat)
            for code in functions
            if code is not own and own.co_name in names_in(code) | {*code.co_freevars}
        )


def _is_written_by_user(code: types.CodeType) -> bool:
    return code.co_filename != "<string>" and is_users_file(code.co_filename)


def _is_rival(key: Hashable, memo: Memo) -> bool:
    """Whether it is the key of the same memo as another function, or another object, fills it."""
    return isinstance(key, tuple) and key[0] == memo.key[0] and key != memo.key


def _items(things: Iterable[object]) -> Iterable[object]:
    """All that the tuples among them hold, at any depth."""
    for thing in things:
        if isinstance(thing, tuple):
            yield from (*thing, *_items(thing))


def _is_run_time(thing: object) -> bool:
    """Whether it is one of the language's values or buffers, other than a constant."""
    is_ours = type(thing).__module__.startswith(("ferrule.lang", "ferrule.tile"))
    return is_ours and not isinstance(thing, str) and type(getattr(thing, "_expr", 0)) is not Const
