"""Running a plugin on the CPU, on an emulated GPU and on a real one, from one test body."""

from dataclasses import dataclass

import pytest
from arrays import to_device, to_numpy

from ferrule.lang.core.targets import EMULATED_MULTIPROCESSORS
from ferrule.plugins.calling.emulation import emulated
from ferrule.runtime import devices


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def multiprocessors(self):
        if self.name == "emulated":
            return EMULATED_MULTIPROCESSORS
        return devices.describe(devices.resolve(self.device)).multiprocessors

    def creator(self, creator):
        return emulated(creator) if self.name == "emulated" else creator

    def run(self, plugin, *inputs, tactic=0):
        """From NumPy arrays to NumPy arrays."""
        moved = (None if array is None else to_device(array, self.device) for array in inputs)
        results = plugin(*moved, tactic=tactic)
        return tuple(map(to_numpy, results)) if isinstance(results, tuple) else to_numpy(results)

    def run_checked(self, creator, *inputs, **fields):
        """Like `run`, for a new plugin. The emulated GPU also looks for races and bad accesses."""
        twin = emulated(creator, check=True) if self.name == "emulated" else creator
        return self.run(twin(**fields), *inputs)

    def run_each_tactic(self, plugin, *inputs):
        return [
            self.run(plugin, *inputs, tactic=tactic)
            for tactic in plugin.tactics(*inputs, device=self.device)
        ]


every_backend = pytest.mark.parametrize(
    "backend",
    [Backend("cpu"), Backend("emulated"), pytest.param(Backend("cuda"), marks=pytest.mark.gpu)],
    ids=lambda backend: backend.name,
)
# For plugins with so many kernels that each emulated variant takes many seconds to compile.
every_backend_slowly = pytest.mark.parametrize(
    "backend",
    [
        Backend("cpu"),
        pytest.param(Backend("emulated"), marks=pytest.mark.slow),
        pytest.param(Backend("cuda"), marks=pytest.mark.gpu),
    ],
    ids=lambda backend: backend.name,
)
on_hopper = pytest.mark.parametrize(
    "backend",
    [Backend("emulated"), pytest.param(Backend("cuda"), marks=pytest.mark.gpu("sm_90a"))],
    ids=lambda backend: backend.name,
)
