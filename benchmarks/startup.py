"""How long a new process takes to import Ferrule and to print its help, against importing TVM."""

import importlib.util
import statistics
import subprocess
import sys
import time

from timing import print_table

COMMANDS = {
    "An empty program": ["-c", ""],
    # `import ferrule` alone defers all its work, so this is the first import that a kernel needs.
    "`from ferrule import lang`": ["-c", "from ferrule import lang"],
    "`ferrule --help`": ["-m", "ferrule", "--help"],
}
# TVM imports PyTorch if it finds it, which would flatter us.
TVM = {"`import tvm`": ["-c", "import sys; sys.modules['torch'] = None; import tvm"]}


def seconds(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    has_tvm = importlib.util.find_spec("tvm") is not None
    if not has_tvm:
        print("TVM is not installed, so there is nothing to compare with.")
    commands = COMMANDS | TVM if has_tvm else COMMANDS
    rounds = [[seconds(arguments) for arguments in commands.values()] for _ in range(8)]
    medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
    rows = [
        (name, t * 1000, f"{t / medians[-1]:.0%}" if has_tvm else None)
        for name, t in zip(commands, medians, strict=True)
    ]
    print_table(("Process", "ms", "Share of `import tvm`"), rows)
