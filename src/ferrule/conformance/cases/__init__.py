"""Finds fields and inputs that a plugin accepts, and varies all of them."""

from ferrule.conformance.cases.case import Array, Case
from ferrule.conformance.cases.coverage import not_varied
from ferrule.conformance.cases.plan import generate
from ferrule.conformance.cases.seeds import CannotCheck

__all__ = ["Array", "CannotCheck", "Case", "generate", "not_varied"]
