"""Generates code that runs under the checker."""

from __future__ import annotations

from dataclasses import replace

from ferrule.compiler import programs
from ferrule.compiler.host import Source
from ferrule.compiler.names import string_literal
from ferrule.compiler.passes.instrument import HAS_RUN, Site, instrument
from ferrule.compiler.passes.spin_waits import yield_in_spin_waits
from ferrule.ir import visit
from ferrule.ir.nodes import Allocate, Function, Launch
from ferrule.ir.target import Target

# Two excerpts and their explanation must fit in the runtime's error text.
_LONGEST_EXCERPT = 1000


def generate(function: Function, target: Target, outputs: range = range(0)) -> Source:
    """Checked code for a CPU. `outputs` names the slots that arrive uninitialised."""
    # Spin waits are recognised by their loads, which instrumenting turns into calls.
    checked, sites = instrument(yield_in_spin_waits(function), outputs)
    source = programs.generate(checked, target, may_alias=True)
    table = "".join(f"  {{{_initialiser(site)}}},\n" for site in sites)
    prelude = (
        f'#include "ferrule/check.h"\n{source.prelude}'
        f"FR_CHECK_API bool {HAS_RUN}[{len(launches(function)) + 1}];\n"
        f"static const fr::check::Site sites_[] = {{\n{table}  {{}}\n}};"
    )
    arrays = (stmt for stmt in visit.statements(function.body) if isinstance(stmt, Allocate))
    is_mostly_checks = all(array.is_checked for array in arrays)
    return replace(source, prelude=prelude, is_checked=True, is_mostly_checks=is_mostly_checks)


def launches(function: Function) -> list[Launch]:
    return [stmt for stmt in visit.statements(function.body) if isinstance(stmt, Launch)]


def _initialiser(site: Site) -> str:
    excerpt = site.span.excerpt()
    texts = (str(site.span), excerpt * (len(excerpt) <= _LONGEST_EXCERPT), site.name)
    traits = " | ".join(f"fr::check::{trait}" for trait in site.traits) or "0"
    numbers = (site.origin, site.rank, site.element_bytes, site.bytes, site.width, site.lanes)
    return ", ".join((*map(string_literal, texts), traits, *map(str, numbers)))
