"""Runs the checks in child processes, so that a plugin which crashes or hangs is only a result."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from ferrule.conformance.results import Request, Result
from ferrule.errors import PluginError

_SHOWN_OUTPUT_BYTES = 1500
_LEAST_SECONDS_TO_LOAD = 120  # The first run also builds the native runtime.
# The current folder must not shadow the modules that the parent would find.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from ferrule.conformance.worker import main; main()"
)


def check(
    request: Request, *, progress: Callable[[int, str], None] = lambda *_: None
) -> list[Result]:
    """The results for each plugin, place and tactic. `progress` gets their count and the step."""
    results: list[Result] = []
    while not _run_worker(request, results, progress):
        pass
    return results


def _run_worker(
    request: Request, results: list[Result], progress: Callable[[int, str], None]
) -> bool:
    """Add to the results, and tell whether they are complete."""
    step: dict[str, Any] | None = None
    reading, writing = os.pipe()
    with (
        open(reading, "rb", buffering=0) as events,
        open(writing, "wb") as their_end,
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as output,
    ):
        done = [result.as_json() for result in results]
        given.write(json.dumps({"request": request.as_json(), "done": done}).encode())
        given.seek(0)
        command = [sys.executable, "-c", _START, str(writing), *sys.path]
        child = subprocess.Popen(
            command, stdin=given, stdout=output, stderr=output, pass_fds=[writing]
        )
        their_end.close()
        try:
            for event in _events(events, request.timeout):
                if "step" in event:
                    step = event
                    progress(len(results), "{plugin}, {place}".format(**event["step"]))
                elif "result" in event:
                    results.append(Result.from_json(event["result"]))
                    step = None
                elif "error" in event:
                    raise PluginError(event["error"])
                else:
                    return "finished" in event
            ending = _ending(child.wait(request.timeout))
        except (TimeoutError, subprocess.TimeoutExpired):
            ending = f"does not finish within {request.timeout:g} s (see --timeout)"
        finally:
            child.kill()
            child.wait()
        output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_OUTPUT_BYTES, 0))
        ending = f"{ending}\n{output.read().decode(errors='replace')}".rstrip()
    if step is None:
        raise PluginError(f"loading {request.path} {ending}")
    results.append(Result.from_json(step["step"]))
    results[-1].record(step["check"], "failed", f"with {step['case']}:\nit {ending}")
    return False


def _events(pipe: IO[bytes], timeout: float) -> Iterator[dict[str, Any]]:
    rest, limit = b"", max(timeout, _LEAST_SECONDS_TO_LOAD)
    while select.select([pipe], [], [], limit)[0]:
        limit = timeout
        if not (data := pipe.read(1 << 16)):
            return
        *lines, rest = (rest + data).split(b"\n")
        yield from map(json.loads, lines)
    raise TimeoutError


def _ending(status: int) -> str:
    if status >= 0:
        return f"ends the process with status {status}"
    return f"crashes the process: {signal.strsignal(-status)}"
