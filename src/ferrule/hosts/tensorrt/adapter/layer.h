// The state behind one IPluginV3 object, which its build and runtime capabilities share.
#pragma once

#include <memory>

#include "hosts/tensorrt/adapter/fields.h"
#include "hosts/tensorrt/adapter/shapes.h"
#include "plugins/native/exported.h"

namespace fr::tensorrt {

struct Destroy {
  void operator()(FerrulePlugin* plugin) const { library().destroy(plugin); }
};
using OwnedPlugin = std::unique_ptr<FerrulePlugin, Destroy>;

inline OwnedPlugin cloned(const FerrulePlugin* source,
                          const std::vector<FerruleField>& changes = {}) {
  FerrulePlugin* plugin;
  check(library().clone(source, changes.data(), changes.size(), &plugin));
  return OwnedPlugin(plugin);
}

inline Span<const FerruleField> fields_of(const FerrulePlugin* plugin) {
  const FerruleField* fields;
  int32_t count;
  library().serialize(plugin, &fields, &count);
  return {fields, count};
}

inline const FerruleField* field_of(const FerrulePlugin* plugin, std::string_view name) {
  for (const FerruleField& field : fields_of(plugin))
    if (name == field.name) return &field;
  return nullptr;
}

// TensorRT names no device, but makes its own current before it calls. -1 if there is none.
inline int32_t current_gpu() {
  int count, handle;
  if (start_driver(&count) || driver.context_device(&handle)) return -1;
  for (int32_t index = 0; index < count; ++index)
    if (const Gpu* gpu; !find_gpu(index, &gpu) && gpu->handle == handle) return index;
  return -1;
}

// What a plugin shares with its clones.
struct Origin {
  const FerruleCreator& creator;
  std::string name, input_types;
  Signature signature;
  bool building, on_cpu;
  // The most workspace that this plugin or any clone has asked the builder for, or -1.
  std::atomic<int64_t> most_workspace;
  ConstantValues constant_values;
  std::atomic<bool> has_warned_of_types{false};
};

struct Layer {
  std::shared_ptr<Origin> origin;
  OwnedPlugin plugin;
  // The most workspace that this object or its sources have asked for, or -1. Each optimization
  // profile has its own object, and its own amount.
  int64_t asked_workspace = -1;
  // The type and then the rank of each input tensor, once the builder has chosen them.
  std::vector<int64_t> input_kinds;

  Layer(const FerruleCreator& creator, const char* name, const nv::PluginFieldCollection* fields,
        nv::TensorRTPhase phase) {
    DeliveredFields given(creator, fields);
    FerrulePlugin* created;
    check(ferrule_create(&library(), &creator, kKnownExtensions, given.fields.data(),
                         given.fields.size(), &created));
    plugin.reset(created);
    const FerruleField* constants = field_of(created, FERRULE_CONSTANT_INPUTS);
    Signature signature(creator, given.input_types, constants ? text_of(*constants) : "");
    if (phase == nv::TensorRTPhase::kRUNTIME) input_kinds = given.input_kinds;
    origin.reset(new Origin{creator, name, given.input_types, std::move(signature),
                            phase == nv::TensorRTPhase::kBUILD, given.on_cpu, given.workspace,
                            ConstantValues(given.shape_values)});
    // Without a current GPU there is nothing to judge, and fields can be checked on any machine.
    if (has_device()) check(check_exported_for(device()));
  }

  Layer(const Layer& source)
      : origin(source.origin),
        plugin(cloned(source.plugin.get())),
        asked_workspace(source.asked_workspace),
        input_kinds(source.input_kinds) {}

  const FerruleCreator& creator() const { return origin->creator; }

  // The builder runs what it has configured only in order to time it, on meaningless data.
  bool is_being_timed() const { return origin->building && !input_kinds.empty(); }

  // TensorRT does not say how much it gives a run. It is what was asked for when the engine was
  // built, which may have been with another GPU and other code. -1 if nothing has been asked.
  int64_t workspace() const {
    return asked_workspace >= 0 ? asked_workspace : origin->most_workspace.load();
  }

  void ask_for_workspace(int64_t bytes) {
    if (!origin->building) return;
    asked_workspace = std::max(asked_workspace, bytes);
    std::atomic<int64_t>& most = origin->most_workspace;
    for (int64_t seen = most; seen < bytes && !most.compare_exchange_weak(seen, bytes);) {
    }
  }

  bool has_device() const { return origin->on_cpu || current_gpu() >= 0; }

  FerruleDevice device() const {
    if (origin->on_cpu) return {FERRULE_CPU, 0};
    return {FERRULE_CUDA, std::max(current_gpu(), 0)};
  }

  template <class Work>
  int32_t status(Work work) const noexcept {
    return logged(creator().name, origin->name.c_str(), work);
  }

  template <class... Parts>
  void warn(const Parts&... parts) const {
    report(nv::Severity::kWARNING, creator().name, origin->name.c_str(), join(parts...).c_str());
  }

  void check_output_count(int32_t count) const {
    if (count != creator().output_count)
      refuse("expected ", creator().output_count, " outputs, but the layer has ", count);
  }
};

}  // namespace fr::tensorrt
