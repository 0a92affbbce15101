"""`ferrule doctor`."""

from __future__ import annotations

from collections.abc import Callable

import typer

from ferrule.cli import options, terminal
from ferrule.errors import FerruleError

EXAMPLE = "ferrule doctor"


def _try_kernel(device: str) -> str:
    from ferrule.cli import environment, probe
    from ferrule.runtime import devices

    found = devices.resolve(device)
    probe.run_on(found)
    facts = environment.describe_device(found)
    driver = f", driver for CUDA {facts['driver']}" if facts["driver"] else ""
    memory = terminal.format_bytes(facts["total_bytes"])
    return f"{facts['name']}, {facts['arch']}, {memory}{driver}; compiled and ran a kernel"


def _try_cache() -> str:
    import os

    from ferrule.compiler import cache

    folder = cache.directory()
    if not os.access(folder, os.W_OK):
        raise FerruleError(f"{folder} cannot be written, so nothing is kept. Set FERRULE_CACHE_DIR")
    return str(folder)


def command(as_json: options.Json = False) -> None:
    """Show the devices and toolchains, and try each device.

    The exit status is 1 if the CPU, or a GPU that is present, cannot run a kernel.
    """
    import functools

    from ferrule.cli import environment
    from ferrule.runtime import devices

    checks: dict[str, dict[str, object]] = {}

    def check(name: str, attempt: Callable[[], str], *, is_needed: bool) -> bool:
        try:
            checks[name] = {"status": "ok", "detail": attempt()}
        except FerruleError as error:
            checks[name] = {"status": "failed" if is_needed else "absent", "detail": str(error)}
        return checks[name]["status"] == "ok"

    for name, version in environment.TOOLS.items():
        check(name, version, is_needed=name == "c++")
    if check("cpu", functools.partial(_try_kernel, "cpu"), is_needed=True):
        count = devices.cuda_device_count()
        for name in [f"cuda:{index}" for index in range(count)] or ["cuda"]:
            check(name, functools.partial(_try_kernel, name), is_needed=count > 0)
    check("cache", _try_cache, is_needed=False)

    versions = environment.versions()
    is_healthy = all(each["status"] != "failed" for each in checks.values())
    if as_json:
        terminal.show_json({"ok": is_healthy, "versions": versions, "checks": checks})
    else:
        terminal.show(
            f"ferrule {versions['ferrule']}, Python {versions['python']}, {versions['platform']}\n"
        )
        rows = [
            (name, each["status"], " ".join(str(each["detail"]).split()))
            for name, each in checks.items()
        ]
        rows += [
            (name, "ok" if versions[name] else "absent", versions[name] or "")
            for name in environment.HOSTS
        ]
        terminal.show_table(rows)
    raise typer.Exit(0 if is_healthy else 1)
