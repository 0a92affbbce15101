"""`add_plugin` against NVIDIA's registry and bindings. The lean runtime has no networks."""

import sys
from types import SimpleNamespace

import pytest
import sample_plugins
import tensorrt_lean_bindings as trt
from hosts.tensorrt.more_plugins import Accumulate, Join

import ferrule
from ferrule.hosts import tensorrt

sys.modules["tensorrt"] = trt
network = SimpleNamespace(add_plugin_v3=lambda *given: SimpleNamespace(given=given))
archs = sys.argv[1:]

layer = tensorrt.add_plugin(
    network,
    sample_plugins.Fill(negate=True, mode="count"),
    ["x", "extents"],
    name="fill",
    archs=archs,
)
tensors, shapes, plugin = layer.given
assert (layer.name, tensors, shapes) == ("fill", ["x"], ["extents"])
assert plugin.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name == "Fill"

other = tensorrt.add_plugin(network, sample_plugins.Fill(), ["x", "extents"], archs=archs).given[2]
ids = {
    each.get_capability_interface(trt.PluginCapabilityType.BUILD).timing_cache_id
    for each in (plugin, other)
}
assert len(ids) == 2
with pytest.raises(ferrule.ArgumentError, match="takes a list of the inputs x, extents"):
    tensorrt.add_plugin(network, sample_plugins.Fill(), ["x"], archs=archs)

x, total = object(), object()
tensors = tensorrt.add_plugin(network, Accumulate(), ["n", x, total], archs=archs).given[0]
assert tensors == [x, total]
with pytest.raises(ferrule.ArgumentError, match="changes `total` in place"):
    tensorrt.add_plugin(network, Accumulate(), ["n", total, total], archs=archs)

layer = tensorrt.add_plugin(network, Join(), [None, "a", "b", "c"], archs=archs)
assert layer.given[:2] == (["a", "b", "c"], [])
