// The build lifecycle, in the order of NVIDIA's published traces of TensorRT 10.16's builder.
#pragma once

#include <random>

#include "hosts/tensorrt/harness/profile.h"
#include "hosts/tensorrt/harness/services.h"
#include "hosts/tensorrt/made_up.h"

namespace fr::tensorrt {

// For each output, the input tensor whose memory it shares, or -1.
inline std::vector<int32_t> aliases_of(nv::IPluginV3OneBuild& plugin, const Profile& profile) {
  std::vector<int32_t> aliases(profile.most.size(), -1);
  if (plugin.getInterfaceInfo().major < 2) return aliases;
  for (int32_t i = 0; i < length(aliases); ++i) {
    int32_t input = static_cast<nv::IPluginV3OneBuildV2&>(plugin).getAliasedInput(i);
    if (input == -1) continue;
    if (input < 0 || input >= profile.input_count() ||
        std::count(aliases.begin(), aliases.end(), input))
      refuse("output ", i, " aliases input ", input, ", which is missing or aliased already");
    const nv::DynamicPluginTensorDesc &in = profile.in()[input], &out = profile.out()[i];
    if (in.desc.type != out.desc.type || !same_dims(in.min, out.min) || !same_dims(in.max, out.max))
      refuse("output ", i, " aliases input ", input, ", but has another type or shape");
    aliases[i] = input;
  }
  return aliases;
}

class Builder {
 public:
  std::vector<int32_t> tactics;  // Just 0 if the plugin lists none.
  int64_t workspace = 0;         // Enough for any of them.

  Builder(const Object& source, const Profile& profile, FerruleDevice device)
      : profile_(profile), device_(device), resources_(device), layer_(source.clone()) {
    check_formats();
    layer_.build().getTimingCacheID();
    candidate_ = configured_copy();
    tactics = list_tactics(candidate_->build());
    for (int32_t tactic : tactics) workspace = std::max(workspace, choose(*candidate_, tactic));
  }

  // Runs each tactic on noise, as timing does. The choice of one is left to the host's caller.
  // Integers wider than a byte are 0 unless the plugin `checks_indices`.
  void rehearse(const Profile& exact, const std::vector<int32_t>& aliases, bool checks_indices) {
    MadeUpData data(device_);
    std::vector<nv::PluginTensorDesc> descriptors = exact.plain_descriptors();
    std::vector<void*> inputs, outputs;
    std::minstd_rand random;
    for (const FerruleTensor& input : exact.inputs) {
      float most = is_float_type(input.type)                       ? 1
                   : checks_indices || type_bytes(input.type) == 1 ? 127
                                                                   : 0;
      std::uniform_real_distribution<float> noise(-most, most);
      inputs.push_back(data.make(input, [&](int64_t) { return noise(random); }));
    }
    for (size_t i = 0; i < aliases.size(); ++i)
      outputs.push_back(aliases[i] < 0 ? data.allocate(byte_count(exact.most[i].tensor))
                                       : inputs[aliases[i]]);
    void* scratch = data.allocate(workspace);
    const nv::PluginTensorDesc *in = descriptors.data(), *out = in + inputs.size();
    nv::IPluginV3OneRuntime& plugin = candidate_->runtime();
    for (int32_t tactic : tactics) {
      choose(*candidate_, tactic);
      expect_success(plugin.onShapeChange(in, inputs.size(), out, outputs.size()), "onShapeChange");
      // The second run is the first that can know of a kernel's failure.
      for (int run = 0; run < 2; ++run) {
        int32_t status =
            plugin.enqueue(in, out, inputs.data(), outputs.data(), scratch, data.stream());
        data.wait();
        if (status)
          refuse("its `enqueue` failed with status ", status, " while tactic ", tactic,
                 " was timed on noise");
      }
    }
  }

  StoredFields serialize() {
    candidate_.reset();
    Object chosen = configured_copy();
    workspace = std::max(workspace, choose(chosen, tactics[0]));
    chosen.runtime().getFieldsToSerialize();
    return StoredFields(chosen.runtime().getFieldsToSerialize());
  }

 private:
  const Profile& profile_;
  FerruleDevice device_;
  Resources resources_;  // Declared before the plugins, so that it outlives them.
  Object layer_;
  std::optional<Object> candidate_;

  // Entries after the one in question hold no valid type or format.
  void check_formats() const {
    std::vector<nv::DynamicPluginTensorDesc> shown = profile_.descriptors;
    for (nv::DynamicPluginTensorDesc& each : shown)
      each.desc.type = nv::DataType{-1}, each.desc.format = nv::TensorFormat{-1};
    int32_t inputs = profile_.input_count();
    for (int32_t pos = 0; pos < length(shown); ++pos) {
      shown[pos] = profile_.descriptors[pos];
      if (!layer_.build().supportsFormatCombination(pos, shown.data(), inputs,
                                                    profile_.output_count()))
        refuse("it does not take linear ", type_name(from_tensorrt(shown[pos].desc.type)), " as ",
               pos < inputs ? "input " : "output ", pos < inputs ? pos : pos - inputs);
    }
  }

  Object configured_copy() {
    Object copy = layer_.attached_to(resources_);
    expect_success(copy.build().configurePlugin(profile_.in(), profile_.input_count(),
                                                profile_.out(), profile_.output_count()),
                   "configurePlugin");
    return copy;
  }

  // Sets a tactic, and returns the workspace that the plugin then asks for.
  int64_t choose(const Object& copy, int32_t tactic) const {
    expect_success(copy.runtime().setTactic(tactic), "setTactic");
    size_t bytes = copy.build().getWorkspaceSize(profile_.in(), profile_.input_count(),
                                                 profile_.out(), profile_.output_count());
    if (bytes > INT64_MAX) refuse("it asks for a negative amount of workspace");
    return bytes;
  }

  static std::vector<int32_t> list_tactics(nv::IPluginV3OneBuild& plugin) {
    int32_t count = plugin.getNbTactics();
    if (count < 0) refuse("its `getNbTactics` returned ", count);
    if (!count) return {0};
    std::vector<int32_t> tactics(count);
    expect_success(plugin.getValidTactics(tactics.data(), count), "getValidTactics");
    for (int32_t id : tactics)
      if (!id || std::count(tactics.begin(), tactics.end(), id) > 1)
        refuse("tactics must be distinct and not 0, but it lists ", id);
    return tactics;
  }
};

}  // namespace fr::tensorrt
