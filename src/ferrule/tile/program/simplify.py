"""Removes the copies that parsing makes, and joins a product to the sum that takes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ferrule.ir import analysis
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.nodes import Call, Var
from ferrule.lang.core.context import current
from ferrule.tile.program import formulas
from ferrule.tile.program.formulas import Apply, Formula, Position, Read, Variable, whole
from ferrule.tile.program.operations import Compute, Definition, Load, Product
from ferrule.tile.program.tree import Node, Program


def simplify(program: Program) -> None:
    rules: tuple[Callable[[Program, Node], bool], ...] = (
        _add_in_product,
        _write_directly,
        _start_anew,
        _drop_copy,
        _recompute_positions,
    )
    for rule in rules:
        for node, _ in list(program.steps):
            if node in node.siblings and rule(program, node):
                program.index()
    remove_unused(program)


def remove_unused(program: Program) -> None:
    def unused() -> Iterator[Node]:
        for variable, writers in program.writers.items():
            yield from () if program.readers[variable] else writers

    while node := next(unused(), None):
        program.remove(node)


def _plain_compute(node: Node) -> Compute | None:
    return node.operation if type(node.operation) is Compute else None


def _only_for(program: Program, formula: Formula, user: Node) -> Node | None:
    """The node beside `user` whose whole result is `formula`, if nothing else reads that."""
    assert user.operation
    if not isinstance(formula, Read) or formula != whole(formula.variable):
        return None
    writer = program.only_writer(formula.variable)
    is_private = program.readers[formula.variable] == [user]
    fits = is_private and formula.variable.shape == user.operation.shape
    return writer if fits and writer and writer.siblings is user.siblings else None


def _add_in_product(program: Program, node: Node) -> bool:
    """`sums + a @ b` becomes one product, which starts from `sums`."""
    total = _plain_compute(node)
    if total is None or not isinstance(code := total.value, Apply) or code.body:
        return False
    is_sum = isinstance(code.result, Call) and code.result.op is ops.ADD
    if not isinstance(code.result, Call) or not is_sum or code.result.args != code.parameters:
        return False
    for term, addend in (code.operands[::-1], code.operands):
        source = _only_for(program, term, node)
        product = source and source.operation
        if not source or not isinstance(product, Product) or product.addend:
            continue
        # Tensor cores keep few bits of a sum of 8-bit floats, so each tile is added apart.
        factor = product.a.variable.dtype
        if term not in formulas.parts(addend) and not (factor.is_float and factor.bits == 8):
            product.target, product.addend, node.operation = total.target, addend, product
            source.siblings.remove(source)
            return True
    return False


def _write_directly(program: Program, node: Node) -> bool:
    """An operation whose result is only copied to a variable writes that variable itself."""
    copy = _plain_compute(node)
    source = copy and _only_for(program, copy.value, node)
    if not copy or not source or not isinstance(source.operation, Definition):
        return False
    is_next = source.start + 1 == node.start
    if not is_next or source in program.readers[copy.target]:
        return False
    source.operation.target = copy.target
    node.siblings.remove(node)
    return True


def _start_anew(program: Program, node: Node) -> bool:
    """Where a name is used again, a load gets a variable of its own, so that it can be staged."""
    if not isinstance(operation := node.operation, Definition):
        return False
    old, (first, *others) = operation.target, program.writers[operation.target]
    follows_load = isinstance(first.operation, Load) and others[:1] == [node]
    is_again = node is not first and node.siblings is first.siblings
    if not is_again or not (follows_load or isinstance(operation, Load)):
        return False
    new = replace(old)
    _substitute([x for x in program.readers[old] if x.start > node.start], old, whole(new))
    for writer in others[others.index(node) :]:
        assert isinstance(writer.operation, Definition)
        writer.operation.target = new
    return True


def _drop_copy(program: Program, node: Node) -> bool:
    """The readers of a copy read the original, if that keeps its value for long enough."""
    copy = _plain_compute(node)
    if not copy or not isinstance(copy.value, Read) or not program.only_writer(copy.target):
        return False
    original, users = copy.value.variable, program.readers[copy.target]
    # A factor of a product must stay a variable of two axes.
    if sorted(original.shape) != sorted(copy.shape):
        return False
    last = max((_last_need(user, node) for user in users), default=node.start)
    for writer in (x for x in program.writers[original] if node.start < x.start <= last):
        is_last_user = writer.start == last and not _loops_around(writer, node)
        if not is_last_user or not _is_in_place(writer, copy):
            return False
    _substitute(users, copy.target, copy.value)
    node.siblings.remove(node)
    return True


def _loops_around(user: Node, definition: Node) -> list[Node]:
    return [loop for loop in user.ancestors() if loop.is_loop and definition not in loop]


def _last_need(user: Node, definition: Node) -> int:
    return max(x.end for x in (user, *_loops_around(user, definition)))


def _is_in_place(writer: Node, copy: Compute) -> bool:
    """Whether it reads each element of the copy only to write the same element of the original."""
    operation = writer.operation
    assert isinstance(operation, Definition)
    if isinstance(operation, Product):
        if copy.target in (operation.a.variable, operation.b.variable):
            return False
    elif _plain_compute(writer) is None:
        return False
    own = (read for read in operation.reads() if read.variable is copy.target)
    return all(formulas.along(copy.value, x.axes) == whole(operation.target) for x in own)


def _substitute(users: list[Node], variable: Variable, value: Formula) -> None:
    def change(leaf: Read | Position) -> Formula:
        is_it = isinstance(leaf, Read) and leaf.variable is variable
        return formulas.along(value, leaf.axes) if isinstance(leaf, Read) and is_it else leaf

    for user in users:
        assert user.operation
        user.operation.change_formulas(lambda formula: formulas.replace_leaves(formula, change))


def is_timeless(formula: Formula) -> bool:
    """Whether its scalar code gives the same at any later time."""
    mutable = current().mutable
    for part in formulas.parts(formula):
        if isinstance(part, Apply):
            inner = {analysis.declared(stmt) for stmt in part.body}
            named = {x for x in part.expressions if isinstance(x, Var)} - inner
            if not part.is_pure or not mutable.isdisjoint(named):
                return False
    return True


def _recompute_positions(program: Program, node: Node) -> bool:
    """What follows from positions and numbers alone takes no registers, and fits any layout."""
    cheap = _plain_compute(node)
    if not cheap or cheap.reads() or not program.only_writer(cheap.target):
        return False
    users = program.readers[cheap.target]
    factors = (x.operation for x in users if isinstance(x.operation, Product))
    if any(cheap.target in (x.a.variable, x.b.variable) for x in factors):
        return False
    code = [x for x in formulas.parts(cheap.value) if isinstance(x, Apply)]
    has_floats = any(getattr(x.result.type, "is_float", False) and x.operands for x in code)
    if has_floats or not is_timeless(cheap.value):
        return False
    _substitute(users, cheap.target, cheap.value)
    node.siblings.remove(node)
    return True
