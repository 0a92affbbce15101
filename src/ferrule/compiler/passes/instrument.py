"""Makes a function report its accesses and its waits to the checker; see ferrule/check.h.

It runs before buffers are flattened, while an access still has its name and an index per axis.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from ferrule.compiler.passes.flatten import positions
from ferrule.compiler.passes.stray_shuffles import follow_stray_shuffles
from ferrule.compiler.raw_code import GpuOnlyError
from ferrule.errors import Span
from ferrule.ir import analysis, build, visit
from ferrule.ir.intrinsic import Access, Intrinsic, pointee_bytes
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host, threads
from ferrule.ir.nodes import (
    Address,
    Allocate,
    Assign,
    Body,
    Buffer,
    Call,
    Const,
    Effect,
    Expr,
    For,
    Function,
    If,
    Launch,
    Let,
    Load,
    Place,
    Stmt,
    Var,
    While,
)
from ferrule.ir.types import BOOL, INT64, UINT64, DType, Pointer

# An array with a flag for each launch, in program order.
HAS_RUN = "ferrule_has_run_"
_UNKNOWN_ORIGIN = -1
_ZERO: Expr = build.integer(0)
_DIVISIONS = (ops.FLOORDIV, ops.CEILDIV, ops.TRUNCDIV, ops.FLOORMOD, ops.TRUNCMOD)
_SHUFFLE_MODES = {op: mode for mode, op in threads.SHUFFLES.items()}
_MODE_TRAITS = {"read": ("reads",), "write": ("writes",), "atomic": ("reads", "writes")}
_AFTER_SYNC = {
    "fence": "fence(thread, false)",
    "block_fence": "fence(thread, true)",
    "grid_wait": "wait_for_grid(thread)",
    "commit_copies": "commit_copies(thread)",
    "wait_copies": "wait_copies(thread)",
}


@dataclass(frozen=True, slots=True)
class Site:
    """An `fr::check::Site`."""

    span: Span
    name: str = ""
    traits: tuple[str, ...] = ()
    origin: int = _UNKNOWN_ORIGIN
    rank: int = 0
    element_bytes: int = 0
    bytes: int = 0
    width: int = 1
    lanes: int = 32


@cache
def _op(template: str, *, waits: bool = False) -> Intrinsic:
    return Intrinsic(template, "", template, waits=waits)


def _hook(template: str, span: Span, *args: Expr | int) -> Effect:
    operands = tuple(build.integer(arg) if isinstance(arg, int) else arg for arg in args)
    return Effect(_op(template), (), operands, span)


def instrument(function: Function, outputs: range) -> tuple[Function, list[Site]]:
    """`outputs` are a plugin's output slots, which follow its inputs."""
    sites: list[Site] = []

    def site(span: Span, name: str) -> Const:
        sites.append(Site(span, name))
        return build.integer(len(sites) - 1)

    marked = follow_stray_shuffles(function.body, site)
    state = _Instrumenter(marked, sites)
    body, span = state.body(marked), function.span
    calls = [expr for expr in visit.all_expressions(function.body) if isinstance(expr, Call)]
    slots = {x.args[0]: state.number(x.args[0]) for x in calls if x.op is host.SLOT_DATA}
    for first in state.variadic_slots:
        parts = map(build.integer, range(build.known_int(first) or 0, host.MAX_TENSORS))
        slots |= {slot: state.number(slot) for slot in parts}
    # Writes are guarded by a capacity exactly where an output's shape depends on data.
    dependent = {x.args[0] for x in calls if x.op is host.SLOT_CAPACITY}
    # No name that comes from a user ends with an underscore.
    opening = [
        _hook("fr::check::Session session_(frame, sites_, $*)", span, state.origin_count),
        _hook("fr::Thread& thread = session_.thread()", span),
    ]
    for slot, origin in slots.items():
        number = build.known_int(slot) or 0
        content = (
            "input" if number < outputs.start else "output" if number in outputs else "constant"
        )
        content = "dependent_output" if slot in dependent else content
        opening.append(
            _hook(f"session_.tensor($*, fr::check::Content::{content})", span, origin, slot)
        )
    return replace(function, body=(*opening, *body)), state.sites


class _Instrumenter:
    def __init__(self, body: Body, sites: list[Site]) -> None:
        self.sites = sites
        self._numbers: dict[Expr, int] = {}
        self._in_kernel = False
        self._launch_count = 0
        self._mutated = analysis.mutated_variables(body)
        # Without its definition, a pointer that changes is its own origin, which we call unknown.
        self._origins = analysis.Origins(
            tuple(
                stmt
                for stmt in visit.statements(body)
                if isinstance(stmt, Let) and stmt.var not in self._mutated
            )
        )
        allocations = [stmt for stmt in visit.statements(body) if isinstance(stmt, Allocate)]
        self._allocated = {stmt.var for stmt in allocations if stmt.is_checked}
        self._unchecked = {stmt.var for stmt in allocations if not stmt.is_checked}
        self._mentions = Counter(x for x in visit.all_expressions(body) if isinstance(x, Var))
        self._exposed = analysis.exposed_variables(body)
        # For each scalar that is declared without a value, a variable that says if it has one.
        self._is_set: dict[Var, Var] = {}
        # Only its address tells which part of a variadic input an access is in.
        self.variadic_slots = {
            expr.args[0]
            for expr in visit.all_expressions(body)
            if isinstance(expr, Call) and expr.op in host.PART_POINTERS
        }
        # In program order, since a set's would give other code in each process, and miss the cache.
        for expr in visit.all_expressions(body):
            if isinstance(expr, Call) and expr.op is host.SLOT_DATA:
                self.number(expr.args[0])
            elif isinstance(expr, Var):
                self._known_number(expr)

    @property
    def origin_count(self) -> int:
        return len(self._numbers)

    def number(self, origin: Expr) -> int:
        return self._numbers.setdefault(origin, len(self._numbers))

    def _known_number(self, origin: Expr) -> int:
        is_known = isinstance(origin, Const) or origin in self._allocated or origin in self._exposed
        is_known = is_known and origin not in self.variadic_slots
        return self.number(origin) if is_known else _UNKNOWN_ORIGIN

    def _origin(self, pointer: Expr) -> int:
        first, *others = self._origins.of(pointer)
        return _UNKNOWN_ORIGIN if others else self._known_number(first)

    def _site(self, site: Site) -> Const:
        self.sites.append(site)
        return build.integer(len(self.sites) - 1)

    def body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Assign):
            yield from self._assign(stmt.place, self._expr(stmt.value, stmt.span), stmt.span)
            return
        if isinstance(stmt, Effect):
            yield from self._effect(stmt)
            return
        changed = visit.map_expressions(stmt, lambda expr: self._expr(expr, stmt.span))
        match changed:
            case Launch():
                yield from self._launch(changed)
            case Allocate(is_checked=True):
                yield changed
                yield self._declaration(changed)
            case Let(Var(type=DType() as dtype) as var, None) if self._in_kernel:
                yield replace(changed, value=build.cast(build.const(0, dtype.element), dtype))
                # A vector is filled lane by lane, and a pointer can set what it points to.
                if dtype.lanes == 1 and var not in self._exposed:
                    self._is_set[var] = Var(f"{var.name}_is_set", BOOL)
                    yield Let(self._is_set[var], build.FALSE, stmt.span)
            case While() if self._in_kernel and isinstance(stmt, While):
                yield from self._watched(replace(changed, body=self.body(stmt.body)), stmt)
            case For():  # Unrolling would only slow the compiler.
                yield replace(changed, body=self.body(changed.body), unroll=None)
            case _:
                yield visit.map_bodies(changed, self.body)

    def _launch(self, launch: Launch) -> Iterator[Stmt]:
        effects = (stmt for stmt in visit.statements(launch.body) if isinstance(stmt, Effect))
        starts_early = any(stmt.op.sync == "grid_wait" for stmt in effects)
        yield _hook(
            f"session_.will_launch({HAS_RUN} + $0, $1)",
            launch.span,
            self._launch_count,
            int(starts_early),
        )
        self._launch_count += 1
        for origin in sorted(set(map(self._known_number, self._origins.written(launch.body)))):
            yield _hook("session_.will_write($0)", launch.span, origin)
        used = (s.op for s in visit.statements(launch.body) if isinstance(s, Effect))
        if any(op.waits and (op.min_arch >= 90 or op.only_arch) for op in used):
            yield _hook("session_.will_use_agents()", launch.span)
        self._in_kernel = True
        body = self.body(launch.body)
        self._in_kernel = False
        # As it waits, every kernel runs as fibers, which the checker can stop anywhere.
        end = Effect(_op("fr::check::reach_end(thread)", waits=True), (), (), launch.span)
        start = Effect(_op("(void)thread", waits=True), (), (), launch.span)
        yield replace(launch, body=(start, *body, end))

    def _declaration(self, stmt: Allocate) -> Effect:
        pointer, origin = build.pointer_of(stmt.var), self.number(stmt.var)
        size = build.binary(ops.MUL, stmt.count, build.const(pointer.pointee.bytes, INT64))
        template = {
            "global": "session_.workspace($*)",
            "local": "fr::check::declare_local(thread, $*, false)",
        }.get(pointer.scope, f"fr::check::declare_shared(thread, $*, {stmt.align})")
        # The launch knows the size of dynamic shared memory.
        return _hook(template, stmt.span, origin, stmt.var, -1 if "dyn" in pointer.scope else size)

    def _expr(self, expr: Expr, span: Span) -> Expr:
        if isinstance(expr, Load) and expr.buffer.data not in self._unchecked:
            return Call(
                _op("fr::check::load<$T>(thread, $*)"), self._element(expr, "reads"), expr.type
            )
        if isinstance(expr, Var) and expr in self._is_set:
            args = (self._site(Site(span, expr.name)), self._is_set[expr], expr)
            return Call(_op("fr::check::if_set(thread, $*)"), args, expr.type)
        if isinstance(expr, Call) and expr.op is ops.ADDRESS_OF:
            origin = build.integer(self.number(expr.args[0]))
            return Call(_op("fr::check::expose(thread, $*)"), (origin, expr), expr.type)
        changed = visit.map_operands(expr, lambda operand: self._expr(operand, span))
        if self._in_kernel and isinstance(changed, Call) and changed.op in _DIVISIONS:
            dividend, divisor = changed.args
            if not build.known_int(divisor):
                site = self._site(Site(span))
                divisor = Call(_op("fr::check::divisor(thread, $*)"), (site, divisor), divisor.type)
            return replace(changed, args=(dividend, divisor))
        if isinstance(changed, Call) and changed.op is ops.LANE_INDEX:
            return self._lane_index(changed, span)
        if isinstance(changed, Call) and changed.op is ops.LANE:
            vector, index = changed.args
            if not isinstance(index, Const):
                count = build.integer(build.dtype_of(vector).lanes)
                lane = self._lane_index(Call(ops.LANE_INDEX, (index, count), index.type), span)
                return replace(changed, args=(vector, lane))
        return changed

    def _lane_index(self, lane: Call, span: Span) -> Expr:
        """A lane that the vector lacks is reported as a read outside an array would be."""
        index, count = (build.cast(arg, INT64) for arg in lane.args)
        site = self._site(Site(span, "vector", ("reads",), rank=1))
        report = "fr::check::load<$T>(thread, $0, nullptr, $1, $2, int64_t(0))"
        exists = build.binary(
            ops.AND,
            build.binary(ops.GREATER_EQUAL, index, build.binary(ops.SUB, _ZERO, count)),
            build.binary(ops.LESS, index, count),
        )
        missing = Call(_op(report), (site, index, count), lane.type)
        return Call(ops.SELECT, (exists, lane, missing), lane.type)

    def _element(self, element: Load, trait: str) -> tuple[Expr, ...]:
        size = element.type.bytes
        site = Site(
            element.span, traits=(trait,), bytes=size, width=size // element.buffer.dtype.bytes
        )
        return self._located(site, element.buffer, element.indices)

    def _located(self, site: Site, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The operands that name an element: a site, a pointer, and three numbers per axis."""
        number = self._site(
            replace(
                site,
                name=buffer.name,
                origin=self._origin(buffer.data),
                rank=len(buffer.fixed_axes) + len(indices),
                element_bytes=buffer.dtype.bytes,
            )
        )
        axes = [(index, extent, _ZERO) for index, extent in buffer.fixed_axes]
        axes += zip(positions(buffer, indices), buffer.shape, buffer.strides, strict=True)
        numbers = (build.cast(self._expr(x, site.span), INT64) for axis in axes for x in axis)
        return (number, buffer.data, *numbers)

    def _assign(self, place: Place, value: Expr, span: Span) -> Iterator[Stmt]:
        if isinstance(place, Load) and place.buffer.data not in self._unchecked:
            store = _op("fr::check::store<$T>(thread, $*)")
            stored = Var("stored", place.type)
            yield Let(stored, value, span)
            yield Effect(store, (stored,), self._element(place, "writes"), span)
            return
        yield Assign(place, value, span)
        if place in self._is_set:
            yield Assign(self._is_set[place], build.TRUE, span)

    def _effect(self, stmt: Effect) -> Iterator[Stmt]:
        op, span = stmt.op, stmt.span
        if op.user_source and (not op.cpu or any(isinstance(a.type, Pointer) for a in stmt.args)):
            raise GpuOnlyError(
                span,
                f"the checker cannot see what the raw CUDA `{op.name}` does to memory",
                "pass it values rather than pointers, or write it in the language",
            )
        if op.updates_outputs:
            yield from self._product(stmt) if op.waits else ()
            return
        accesses = [access for access in op.accesses if not access.is_reported]
        accessed = {access.operand for access in accesses}
        args = [x if i in accessed else self._expr(x, span) for i, x in enumerate(stmt.args)]
        for access in accesses:
            opened = self._opened(stmt, access, args)
            args[access.operand] = address = Var("address", opened.type)
            yield Let(address, opened, span)
        if op.waits:
            yield self._approach(stmt, args)
        results = [Var("result", x.type) if isinstance(x, Load) else x for x in stmt.outputs]
        pairs = list(zip(stmt.outputs, results, strict=True))
        yield from (Let(result, None, span) for place, result in pairs if place is not result)
        yield Effect(op, tuple(results), tuple(args), span)
        if accesses:
            yield _hook("fr::check::close_accesses(thread)", span)
        if op.sync in _AFTER_SYNC:
            call = _AFTER_SYNC[op.sync].replace("thread", "thread, $*" if args else "thread")
            yield _hook(f"fr::check::{call}", span, *args)
        for place, result in pairs:
            if place is not result or result in self._is_set:
                yield from self._assign(place, result, span)

    def _product(self, stmt: Effect) -> Iterator[Stmt]:
        """A wgmma, which keeps its registers until it has been waited for."""
        span = stmt.span
        yield _hook("fr::check::issue_product(thread, true)", span)
        args: list[Expr] = []
        for arg in stmt.args:
            args.append(operand := Var("operand", arg.type))
            yield Let(operand, self._expr(arg, span), span)
        # One call checks all the sums, as there are up to 128 of them to compile.
        if sums := [x for x in stmt.outputs if isinstance(x, Load)]:
            sites = (Site(span, sums[0].buffer.name, (x,), bytes=4) for x in ("reads", "writes"))
            yield _hook("fr::check::update_sums(thread, $*)", span, *map(self._site, sites), *sums)
        yield self._approach(stmt, args)
        yield replace(stmt, args=tuple(args))
        yield _hook("fr::check::issue_product(thread, false)", span)

    def _opened(self, stmt: Effect, access: Access, args: list[Expr]) -> Expr:
        pointer = stmt.args[access.operand]
        is_observed = any(isinstance(x, Load) or self._mentions[x] > 1 for x in stmt.outputs)
        flags = {
            "atomic": access.mode == "atomic" or access.order,
            "block_scoped": access.is_block_scoped,
            "acquires": access.order in ("acquire", "acq_rel"),
            "releases": access.order in ("release", "acq_rel"),
            "asynchronous": access.is_asynchronous,
            "unobserved": not is_observed,
        }
        traits = (*_MODE_TRAITS[access.mode], *(name for name, holds in flags.items() if holds))
        size = pointee_bytes(access, pointer.type)
        site = Site(stmt.span, traits=traits, bytes=size, lanes=access.lanes)
        if isinstance(pointer, Address):
            operands = self._located(site, pointer.buffer, pointer.indices)
        else:
            site = replace(site, name=_pointer_name(pointer), origin=self._origin(pointer))
            operands = (self._site(site), self._expr(pointer, stmt.span))
        limit = build.integer(size) if access.limit_operand is None else args[access.limit_operand]
        return Call(_op("($T)fr::check::open(thread, $*)"), (limit, *operands), pointer.type)

    def _approach(self, stmt: Effect, args: list[Expr]) -> Effect:
        traits = (stmt.op.sync,) if stmt.op.sync and stmt.op.sync not in _AFTER_SYNC else ()
        site = self._site(Site(stmt.span, stmt.op.name, traits))
        if mode := _SHUFFLE_MODES.get(stmt.op):
            source = f"fr::source_lane<fr::Shuffle::{mode}>(thread.lane(), $1, $2)"
            return _hook(f"fr::check::approach(thread, $0, {source})", stmt.span, site, *args[2:])
        return _hook("fr::check::approach(thread, $0)", stmt.span, site)

    def _watched(self, loop: While, original: While) -> Iterator[Stmt]:
        """Let the checker see when a turn of the loop is the same as the one before."""
        inner = visit.statements(original.body)
        if any(
            isinstance(s, Effect) and (s.op is threads.CLOCK or s.op.user_source) for s in inner
        ):
            yield loop
            return
        history = (Var("last_state", UINT64), Var("idle_turns", UINT64))
        yield from (Let(var, build.const(0, UINT64), loop.span) for var in history)
        state = [var for var in _steering_variables(original) if var in self._mutated]
        args: tuple[Expr, ...] = (self._site(Site(loop.span)), *state)
        turn = Effect(_op("fr::check::turn(thread, $*)"), history, args, loop.span)
        yield replace(loop, body=(turn, *loop.body))


def _pointer_name(pointer: Expr) -> str:
    parts = visit.subexpressions(pointer)
    return next((x.name for x in parts if isinstance(x, Var)), "pointer")


def _steering_variables(loop: While) -> list[Var]:
    """The outer variables that a loop's course depends on. A count of its turns is not one."""

    def variables(*roots: Expr) -> set[Var]:
        return {x for x in visit.subexpressions(*roots) if isinstance(x, Var)}

    steering: set[Var] = set()
    flows: list[tuple[Var, set[Var]]] = []
    for stmt in visit.statements((loop,)):
        match stmt:
            case Let(var, value) | Assign(Var() as var, value):
                flows.append((var, variables(value) if value else set()))
            case Assign() | Effect() | If() | For() | While():
                steering |= variables(*visit.expressions(stmt))
    while more := {x for var, sources in flows if var in steering for x in sources} - steering:
        steering |= more
    return [var for var in analysis.free_variables((loop,)) if var in steering]
