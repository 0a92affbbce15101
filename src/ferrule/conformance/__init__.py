"""What `ferrule check` proves of a plugin."""

from ferrule.conformance.results import CHECKS, Request, Result, Verdict
from ferrule.conformance.supervisor import check

__all__ = ["CHECKS", "Request", "Result", "Verdict", "check"]
