"""Opens compiled libraries, with clear errors where the system's loader has none."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
from pathlib import Path

from ferrule.errors import FileError, PluginError
from ferrule.files import open_input
from ferrule.plugins.calling import registry
from ferrule.plugins.calling.library import Library

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_opened: dict[Path, list[tuple[int, int]]] = {}  # The libraries that each path has held.


def library_in(loaded: ctypes.CDLL, file: Path) -> Library | None:
    """The plugins that it offers through Ferrule's C ABI, if it does."""
    if not hasattr(loaded, "ferrule_library"):
        return None
    loaded.ferrule_library.restype = ctypes.c_void_p
    return Library(loaded.ferrule_library(), str(file), loaded)


def open_shared_object(file: Path) -> ctypes.CDLL:
    with open_input(file) as opened:
        header, status = opened.read(64).ljust(64, b"\0"), os.fstat(opened.fileno())
    if header.startswith(b"\x7fELF\2\1"):
        # The loader calls the first a missing file, and crashes on the second.
        machine, sections = struct.unpack_from("<H20xQ", header, 18)
        if (built_for := _ELF_MACHINES.get(machine, "another machine")) != platform.machine():
            raise PluginError(f"{file} was built for {built_for}, but this is {platform.machine()}")
        if sections + int.from_bytes(header[60:62], "little") * 64 > status.st_size:
            raise FileError(f"{file} is cut short. Copy or export it again")
    # The loader answers a path that it knows with the old library, so a new one is spelled anew.
    file, identity = file.absolute(), (status.st_dev, status.st_ino)
    with registry.lock:
        if identity not in (held := _opened.setdefault(file, [])):
            held.append(identity)
    try:
        return ctypes.CDLL(os.path.join(file.parent, *"." * held.index(identity), file.name))
    except OSError as error:
        raise PluginError(f"cannot load the library {file}: {error}") from error
