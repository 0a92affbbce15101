import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from ferrule import lang as T
from ferrule.compiler import cache, programs, toolchain
from ferrule.ir.target import Target, runnable_cpu_archs
from ferrule.lang.parser.host import launcher


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / 'a cache\'s "folder"'
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(path))
    return path


@T.jit
def fill(x: T.Buffer((1,)), *, value: T.constexpr):
    T.device_entry()
    x[T.thread_id([1])] = value


def build(value=1.0, arch=None):
    arch = arch or runnable_cpu_archs()[-1]
    target = Target("cuda" if arch.startswith("sm") else "cpu", arch)
    return programs.build_loadable(
        programs.generate(launcher(fill.specialize(value=value).ir_for(target)), target)
    )


def test_a_warm_cache_starts_no_compiler_even_after_moving(folder, monkeypatch):
    first = build(arch="sm_90a")
    monkeypatch.setenv("FERRULE_CACHE_DIR", shutil.move(folder, str(folder.with_name("moved"))))
    monkeypatch.delattr("ferrule.compiler.toolchain.HostCompiler.run")
    monkeypatch.delattr("ferrule.compiler.nvrtc.Nvrtc.compile")
    assert build(arch="sm_90a").name == first.name


def test_all_that_the_compiler_sees_is_in_the_key(folder, monkeypatch):
    entries = [build(), build(2.0), build(arch="sm_80"), build(arch="sm_90a")]
    monkeypatch.setitem(toolchain.kernel_headers(), "ferrule/new.h", "")
    entries.append(build())
    monkeypatch.setenv("CXX", "c++ -DOTHER")
    entries.append(build())
    assert len(set(entries)) == 6


def test_a_changed_constant_gives_the_new_behaviour():
    x = np.zeros(1, "f")
    for value in (1.0, 2.0):
        ferrule.compile(fill.specialize(value=value), "cpu")(x)
        assert x[0] == value


def write(contents):
    return lambda path: path.write_bytes(contents)


@pytest.mark.parametrize(
    "damage",
    [
        lambda p: p.write_bytes(p.read_bytes()[1:]),
        lambda p: p.write_bytes(b""),
        lambda p: p.chmod(0o666),
    ],
)
def test_a_damaged_or_exposed_entry_is_rebuilt(folder, damage):
    damage(cache.fetch("entry", write(b"old")))
    assert cache.contents(cache.fetch("entry", write(b"new"))) == b"new"


def test_a_folder_that_others_can_write_is_not_read(folder):
    cache.fetch("planted", write(b"theirs"))
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.contents(cache.fetch("planted", write(b"ours"))) == b"ours"


def test_a_read_only_cache_is_read_but_not_needed(folder, monkeypatch):
    old = cache.fetch("old", write(b"old"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions would not stop root.
    assert cache.fetch("old", None) == old
    assert cache.fetch("unwritten", write(b"new")).parent != folder


def test_racing_writers_and_a_failure_leave_only_whole_entries(folder):
    with ThreadPoolExecutor(8) as pool:
        found = set(
            pool.map(lambda _: cache.contents(cache.fetch("raced", write(b"x" * 10**6))), range(16))
        )
    with pytest.raises(ZeroDivisionError):
        cache.fetch("failed", lambda path: path.write_bytes(b"half") / 0)
    assert (found, os.listdir(folder)) == ({b"x" * 10**6}, ["raced"])


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "needs a C\\+\\+ compiler"),
        ("CXX", "no-such-compiler", "not a program"),
        ("CXX", "false", "failed with status 1"),
        ("FERRULE_NVRTC", "/no/such.so", "is not a file"),
    ],
)
def test_a_missing_compiler_is_explained(folder, monkeypatch, variable, value, message):
    monkeypatch.setattr(toolchain, "zig_compiler", lambda: None)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ferrule.ToolchainError, match=message):
        build(arch="sm_90a")
