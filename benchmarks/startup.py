"""How long a new process takes to import Ferrule and to print its help, against importing TVM."""

import statistics
import subprocess
import sys
import time

from timing import print_table

COMMANDS = {
    "An empty program": ["-c", ""],
    "`import ferrule`": ["-c", "import ferrule"],
    "`ferrule --help`": ["-m", "ferrule", "--help"],
    # TVM imports PyTorch if it finds it, which would flatter us.
    "`import tvm`": ["-c", "import sys; sys.modules['torch'] = None; import tvm"],
}


def seconds(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    rounds = [[seconds(arguments) for arguments in COMMANDS.values()] for _ in range(8)]
    medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
    rows = [(name, t * 1000, t / medians[-1]) for name, t in zip(COMMANDS, medians, strict=True)]
    print_table(("Process", "ms", "Share of `import tvm`"), rows)
