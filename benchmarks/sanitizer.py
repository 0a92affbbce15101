"""Which of the faulty kernels in tests/faulty_kernels compute-sanitizer finds, on a GPU.

Kernels that could hang a GPU are left out. Those that can kill the context run only under memcheck.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import print_table

import ferrule
from ferrule.runtime import devices

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from faulty_kernels import CASES, arguments

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
FATAL = ("out of bounds", "misaligned access")
BY_NAME = {case.name: case for case in CASES}


def compiled(name, is_faulty):
    return ferrule.compile(BY_NAME[name].template.specialize(FAULTY=is_faulty), "cuda")


def launch(is_faulty, names):
    for name in names:
        tensors = [ferrule.Tensor.from_numpy(x, "cuda") for x in arguments()]
        print(f"launching {name}", flush=True)
        compiled(name, is_faulty)(*tensors)
        ferrule.synchronize("cuda")


def sanitizer(*options):
    done = subprocess.run(["compute-sanitizer", *options], capture_output=True, text=True)
    return done.stdout + done.stderr


def flagged(tool, is_faulty, names):
    """The kernels that the tool's reports name. After one that kills the context, it restarts."""
    options = ["--tool", tool, "--print-limit", "0", "--show-backtrace", "no"]
    if tool == "initcheck" and "initcheck-address-space" in sanitizer("--help"):
        options += ["--initcheck-address-space", "all"]
    output = sanitizer(*options, sys.executable, __file__, str(is_faulty), *names)
    launched = re.findall(r"launching (\w+)", output)
    if not launched or "SUMMARY" not in output:
        raise RuntimeError(f"{tool} did not run:\n{output[-2000:]}")
    reports = "\n".join(line for line in output.splitlines() if line.startswith("====="))
    found = {name for name in launched if re.search(rf"\b{name}_kernel\b", reports)}
    rest = names[len(launched) :]
    return found | (flagged(tool, is_faulty, rest) if rest else set())


def main():
    print(f"{devices.describe(devices.resolve('cuda')).name}; {sanitizer('--version')}")
    safe = [case.name for case in CASES if not case.may_hang]
    fatal = [name for name in safe if BY_NAME[name].kind in FATAL]
    others = [name for name in safe if name not in fatal]
    jobs = [("memcheck", True, [name]) for name in fatal]
    jobs += [(tool, True, others) for tool in TOOLS] + [(tool, False, [*BY_NAME]) for tool in TOOLS]
    kernels = [(n, f) for n, case in BY_NAME.items() for f in (False, True) if not f or n in safe]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda pair: compiled(*pair), kernels))
        results = list(zip(jobs, pool.map(lambda job: flagged(*job), jobs), strict=True))

    def tools(name, is_faulty):
        found = (job[0] for job, names in results if job[1] == is_faulty and name in names)
        return ", ".join(found) or "nothing"

    rows = [
        (c.name, c.kind, "not run" if c.may_hang else tools(c.name, True), tools(c.name, False))
        for c in CASES
    ]
    print_table(("Kernel", "check=True", "compute-sanitizer", "On the corrected twin"), rows)


if __name__ == "__main__":
    launch(sys.argv[1] == "True", sys.argv[2:]) if sys.argv[1:] else main()
