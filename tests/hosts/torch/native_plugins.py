"""The sample plugins under names of their own, since a library's operators cannot be withdrawn."""

import functools
import math
import runpy
from pathlib import Path

import numpy as np
import sample_plugins as samples

import ferrule
from ferrule import lang as T
from ferrule.hosts.torch import export
from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.calling.access import class_of
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import devices

EXAMPLES = Path(__file__).parents[3] / "examples"


def renamed(creator):
    return ferrule.plugin(name=f"Native{creator.name}", namespace="native")(class_of(creator))


Affine, Append, Fill, Lookup, RowSums, TwoSides = (
    renamed(getattr(samples, name))
    for name in ("Affine", "Append", "Fill", "Lookup", "RowSums", "TwoSides")
)
CacheAppend = renamed(runpy.run_path(str(EXAMPLES / "cache_append.py"))["CacheAppend"])


@ferrule.plugin(name="NativeTotal", namespace="native")
class Total:
    """Its schema has the parts and an array before an input that precedes them in the ABI."""

    weight: ferrule.Array[np.float32]
    most: float = math.inf

    def outputs(self, start=None, *parts):
        return ferrule.TensorSpec((1,))

    def enqueue(self, start, *parts, y):
        for _ in T.parallel(1):
            y[0] = 0.0 if start is None else start.view(-1)[0]
            for number, part in enumerate(parts, 1):
                y[0] += number * self.weight[0] * part.view(-1)[part.size - 1]
            y[0] = min(y[0], self.most)


PLUGINS = [Affine, Append, Fill, Lookup, RowSums, TwoSides, CacheAppend, Total]


@functools.cache
def library(folder):
    """With code for this machine's GPU, if it has one."""
    archs, kinds = [runnable_cpu_archs()[-1]], ["cpu"]
    if devices.cuda_device_count():
        archs.append(devices.target_of(devices.resolve("cuda")).arch)
        kinds.append("cuda")
    narrowed = {
        Affine: Use(Affine(b=[1]), ("float32",)),
        CacheAppend: Use(CacheAppend(), ("float32",)),
    }
    plugins = [narrowed.get(creator, creator) for creator in PLUGINS]
    return export(plugins, folder / "libnative.so", devices=kinds, archs=archs).path
