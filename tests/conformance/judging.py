"""Runs what `ferrule check` runs, in this process and in one place."""

import contextlib

import ferrule
from ferrule.conformance import Result
from ferrule.conformance.budget import seconds_for_each
from ferrule.conformance.cases import generate
from ferrule.conformance.checks import Place, Trial, cases_by_tactic
from ferrule.conformance.references import Oracle
from ferrule.conformance.results import SECONDS
from ferrule.runtime.devices import CPU


class _Failed(Exception):
    pass


def checked_place(creator, arch="cpu"):
    return Place(arch, ferrule.emulated(creator, arch, check=True), CPU, is_checked=True)


def judge(creator, place=None, cases=None, on_step=lambda: None, seconds=SECONDS):
    """Each tactic's result, up to the first failure."""
    place, oracle, results = place or checked_place(creator), Oracle(creator), []

    def stop_at_failure(*_):
        on_step()
        if results[-1].has_failed:
            raise _Failed

    plan = cases_by_tactic(place, generate(creator, creator) if cases is None else cases)
    with contextlib.suppress(_Failed):
        for tactic, chosen in plan.items():
            results.append(Result(creator.name, place.name, tactic))
            Trial(place, oracle, results[-1], stop_at_failure).run(
                chosen, seconds_for_each(len(plan), seconds)
            )
            stop_at_failure()
    return results


def first_failure(results):
    verdicts = (item for result in results for item in result.verdicts.items())
    return next((f"{check}: {v.detail}" for check, v in verdicts if v.status == "failed"), "")
