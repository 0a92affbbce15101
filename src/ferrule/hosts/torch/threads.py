"""Lends PyTorch's threads to CPU kernels.

They spin for a while after each of PyTorch's own operators, so a second pool would fight them for
the cores.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path

from ferrule.compiler.native import build_library
from ferrule.runtime import abi, bridge
from ferrule.runtime.torch_internals import symbol_address

_IMPORTING_PROCESS = os.getpid()
_hosts: list[abi.Host] = []  # Never freed, since only their addresses are handed out.


@cache
def host_address(threads: int) -> int:
    """A `FerruleHost` with this many of PyTorch's threads, or 0 to use Ferrule's own pool."""
    run_team = symbol_address("GOMP_parallel")
    # OpenMP's threads do not survive a fork, and it would wait for them forever.
    if threads > 1 and (not run_team or os.getpid() != _IMPORTING_PROCESS):
        return 0
    path = build_library(
        "ferrule_torch", [Path(__file__).with_suffix(".cpp")], link=[bridge.runtime_path()]
    )
    host = abi.Host(
        pool=run_team,
        parallel_for=ctypes.cast(bridge.open_library(path).fr_openmp_for, ctypes.c_void_p),
        threads=threads,
    )
    _hosts.append(host)
    return ctypes.addressof(host)


os.register_at_fork(after_in_child=host_address.cache_clear)
