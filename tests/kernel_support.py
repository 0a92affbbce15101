"""Defining and running kernels in tests."""

import hashlib
import linecache
import textwrap

import numpy as np
from arrays import to_device, to_numpy

import ferrule
from ferrule import lang as T
from ferrule.cli.views import kernels as views
from ferrule.compiler import programs
from ferrule.ir.target import Target
from ferrule.lang.parser import host


def define(source, **names):
    """Run source text as a notebook runs a cell, and give the names that it defines."""
    text = textwrap.dedent(source).lstrip("\n")
    file = f"<cell {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"T": T, "__name__": "cell", **names}
    exec(compile(text, file, "exec"), namespace)
    return namespace


def compile_for_gpu(kernel, arch="sm_90a"):
    """The kernel's cubin, which takes no GPU to make."""
    target = Target("cuda", arch)
    return programs.build_image(programs.generate(host.launcher(kernel.ir_for(target)), target))


def run(kernel, device, *arguments):
    """Run on copies of the arrays, and give them afterwards. The CUDA is compiled either way."""
    if device == "cpu":
        compile_for_gpu(kernel)
    moved = [to_device(x, device) if isinstance(x, np.ndarray) else x for x in arguments]
    ferrule.compile(kernel, target=device)(*moved)
    pairs = zip(moved, arguments, strict=True)
    return [to_numpy(tensor) for tensor, given in pairs if isinstance(given, np.ndarray)]


def kernel_problems(creator, arch, dtype="float16"):
    """The spills and the serialised wgmma in each tactic of a plugin, for one type."""
    options = {"dtype": dtype, "tactic": None, "with_source": False}
    variants = views.describe([creator], Target("cuda", arch), **options)["variants"]
    kernels = [(x["title"], kernel) for x in variants for kernel in x["kernels"]]
    assert kernels
    return [(title, x["kernel"], x["problems"]) for title, x in kernels if x["problems"]]
