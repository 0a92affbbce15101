"""`ferrule check` catches small faults. docs/conformance.md gives the method and the figure."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from conformance.mutation.measure import ROOT, TARGETS

# About equal in time, for two workers.
_FIRST_HALF = ("Silu", "BestClass", "KeepAbove", "DeformableAttention", "Nms", "NonZero")


def measured(*targets):
    # One process serves them all. It forks, so it must have no threads.
    path = os.pathsep.join((str(ROOT / "tests"), os.environ["PYTHONPATH"]))
    settings = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", "FERRULE_VERIFY_IR": ""}
    command = [sys.executable, "-m", "conformance.mutation.measure", *targets]
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=True)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    missed = "\n".join(row["mutant"] for row in rows if row["outcome"] == "missed")
    return Counter(row["outcome"] for row in rows), missed


def test_a_few_mutants_are_caught():
    counts, missed = measured("Silu-sm_90a=3", "KeepAbove-cpu=2")
    assert not missed
    assert counts["caught"] >= 4


@pytest.mark.slow
@pytest.mark.parametrize("is_first_half", [True, False], ids=["first half", "second half"])
def test_nearly_every_mutant_that_changes_a_result_is_caught(is_first_half):
    chosen = (x for x in TARGETS if (x.partition("-")[0] in _FIRST_HALF) == is_first_half)
    counts, missed = measured(*chosen)
    print(dict(counts), missed, sep="\n")
    changed = counts["caught"] + counts["missed"]
    assert changed + counts["unchanged"] >= 45
    assert changed >= 25
    assert counts["caught"] >= 0.95 * changed, missed
