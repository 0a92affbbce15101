"""Several processes, and their accidents, on one compile cache."""

import os
import shutil
import signal
import subprocess
import sys
import time

from ferrule.runtime.bridge import runtime_path

PROGRAM = """
import sys
import numpy as np
import ferrule
from ferrule import lang as T

for factor in map(int, sys.argv[1:]):

    @T.prim_func
    def multiply(x: T.Buffer((1,), "int32")):
        T.device_entry()
        T.thread_id([1])
        x[0] *= factor

    x = np.array([7], np.int32)
    ferrule.compile(multiply, target="cpu")(x)
    print(x[0])
"""


def test_killed_compilers_and_damaged_entries_leave_it_usable(tmp_path):
    cache, program = tmp_path / "cache", tmp_path / "program.py"
    cache.mkdir(mode=0o700)
    shutil.copy(runtime_path(), cache)  # Only to save each process the time of building it.
    program.write_text(PROGRAM)

    def start():
        return subprocess.Popen(
            [sys.executable, program, "2", "3"],
            env=os.environ | {"FERRULE_CACHE_DIR": str(cache), "TMPDIR": str(tmp_path)},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def is_compiling(process):
        with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
            return any(
                f"{cache}/.building-" in os.path.realpath(f"/proc/{pid}/cwd")
                for pid in children.read().split()
            )

    processes = [start() for _ in range(8)]
    killed = []
    while len(killed) < 3 and (running := [each for each in processes if each.poll() is None]):
        if victim := next((each for each in running if is_compiling(each)), None):
            os.killpg(victim.pid, signal.SIGKILL)
            victim.communicate()
            killed.append(victim)
        time.sleep(0.005)
    assert killed
    assert {each.communicate()[0] for each in processes if each not in killed} == {"14\n21\n"}

    entries = [path for path in cache.glob("*.so") if path.name != runtime_path().name]
    sound = [path.read_bytes() for path in entries]
    entries[0].write_bytes(sound[0][: len(sound[0]) // 2])
    entries[1].write_bytes(bytes(100) + sound[1][100:])
    assert start().communicate()[0] == "14\n21\n"
    assert [path.read_bytes()[:100] for path in entries] == [data[:100] for data in sound]
    assert [path.stat().st_size for path in entries] == list(map(len, sound))
