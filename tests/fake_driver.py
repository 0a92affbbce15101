"""Builds fake_driver.cpp. A process that loads it first takes it for libcuda.so.1."""

import re
from pathlib import Path

from ferrule.compiler import cache, toolchain
from ferrule.runtime import bridge


def build(more_source="", more_wanted=()):
    source = Path(__file__).with_suffix(".cpp").read_text() + more_source
    wanted = re.findall(r"X\(\w+,[\s\\]+(cu\w+)", (bridge.NATIVE / "driver.h").read_text())
    source += "".join(
        f'extern "C" int {name}() {{ return 0; }}\n'
        for name in dict.fromkeys([*wanted, *more_wanted])
        if f"{name}(" not in source
    )

    def make(path):
        path.with_name("driver.cpp").write_text(source)
        options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
        toolchain.host_compiler().run([*options, "driver.cpp", "-o", path.name], path.parent)

    return cache.fetch(f"fake-driver-{cache.digest([source])}.so", make)
