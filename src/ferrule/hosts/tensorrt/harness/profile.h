// A range of input shapes, and what a plugin's outputs are over that range.
#pragma once

#include "hosts/tensorrt/harness/rules.h"

namespace fr::tensorrt {

inline nv::Dims dims_of(const FerruleTensor& tensor) {
  nv::Dims dims = {tensor.rank, {}};
  std::copy_n(tensor.shape, tensor.rank, dims.d);
  return dims;
}

// The types and ranks of inputs, which select shape rules and tactics.
inline std::vector<int32_t> kinds_of(const FerruleTensor* inputs, int32_t count) {
  std::vector<int32_t> kinds;
  while (count && inputs[count - 1].type == FERRULE_ABSENT) --count;
  for (const FerruleTensor& input : span(inputs, count))
    kinds.insert(kinds.end(), {input.type, input.type ? input.rank : 0});
  return kinds;
}

// Every extent of the tensors, and every value of the shape inputs.
inline std::vector<int64_t> extents_of(const Wiring& wiring, const FerruleTensor* inputs) {
  std::vector<int64_t> extents;
  for (int32_t i : wiring.tensors)
    extents.insert(extents.end(), inputs[i].shape, inputs[i].shape + inputs[i].rank);
  for (auto [i, count] : wiring.shapes)
    for (int32_t k = 0; k < count; ++k) extents.push_back(shape_value(inputs[i], k));
  return extents;
}

struct Profile {
  std::vector<FerruleInferred> most;
  Tensors least;
  Tensors inputs;  // The largest of each that TensorRT would pass as a tensor.
  std::vector<nv::DynamicPluginTensorDesc> descriptors;  // Inputs, then outputs.

  // INT8 tensors are given `scale`. The largest shapes stand in for the optimal ones.
  Profile(const RecordedRules& rules, const Wiring& wiring, int32_t output_count,
          const FerruleTensor* low, const FerruleTensor* high, const int64_t* sizes, float scale)
      : most(output_count), least(output_count) {
    rules.evaluate(low, high, sizes, most.data(), least.data());
    auto describe = [&](const FerruleTensor& smallest, const FerruleTensor& largest,
                        uint32_t dependent_axes) {
      nv::Dims min = dims_of(smallest), max = dims_of(largest), dims = max;
      for (int32_t axis = 0; axis < dims.nbDims; ++axis)
        if (min.d[axis] != max.d[axis] || (dependent_axes >> axis & 1)) dims.d[axis] = -1;
      descriptors.push_back(
          {{dims, to_tensorrt(largest.type), nv::TensorFormat::kLINEAR, scale}, min, max, max});
    };
    for (int32_t i : wiring.tensors) describe(low[i], inputs.emplace_back(high[i]), 0);
    for (int32_t i = 0; i < output_count; ++i)
      describe(least[i], most[i].tensor, most[i].dependent_axes);
  }

  int32_t input_count() const { return inputs.size(); }
  int32_t output_count() const { return most.size(); }
  const nv::DynamicPluginTensorDesc* in() const { return descriptors.data(); }
  const nv::DynamicPluginTensorDesc* out() const { return in() + input_count(); }

  std::vector<nv::PluginTensorDesc> plain_descriptors() const {
    std::vector<nv::PluginTensorDesc> plain;
    for (const nv::DynamicPluginTensorDesc& each : descriptors) plain.push_back(each.desc);
    return plain;
  }
};

}  // namespace fr::tensorrt
