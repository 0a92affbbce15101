"""Which tensors a layer may update where they lie."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.engine.networks.shapes import Analysis
from ferrule.plugins.calling.access import in_place_outputs


class Update(NamedTuple):
    """What a tensor is the new state of."""

    origin: str  # The first of the states that led to it.
    is_shared: bool  # Whether all of those can lie in one place, as no other reader needs them.


class InPlace:
    """An in-place layer overwrites its input if it is the last to read it. Otherwise its output
    has memory of its own, into which the plugin's library first copies the input."""

    def __init__(self, analysis: Analysis) -> None:
        graph = analysis.graph
        last_reader = {name: step for step, x in enumerate(graph.layers) for name in x.inputs}
        kept = {*graph.constants, *graph.outputs.values()}
        self.overwritten: dict[str, str] = {}  # For an output, the input whose memory it takes.
        self.updates: dict[str, Update] = {}
        self._first: dict[str, str] = {}
        for step, site in enumerate(analysis.sites):
            inputs = site.layer.inputs
            for output, position in in_place_outputs(site.plugin.creator).items():
                old, new = inputs[position], site.layer.outputs[output]
                assert old is not None
                is_last = last_reader[old] == step and inputs.count(old) == 1
                # The host may have yet to read a size tensor.
                is_free = is_last and old not in kept and not analysis.tensors[old].values
                if is_free:
                    self.overwritten[new], self._first[new] = old, self.first(old)
                origin, is_shared = self.updates.get(old, Update(old, True))
                self.updates[new] = Update(origin, is_shared and is_free)

    def first(self, name: str) -> str:
        """The tensor that first had this one's memory."""
        return self._first.get(name, name)
