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
  std::atomic<int64_t> workspace;
  // The engine was built with other code, whose need of workspace may have been smaller.
  bool skewed;
  ConstantValues constant_values;
};

struct Layer {
  std::shared_ptr<Origin> origin;
  OwnedPlugin plugin;

  Layer(const FerruleCreator& creator, const char* name, const nv::PluginFieldCollection* fields,
        nv::TensorRTPhase phase) {
    DeliveredFields given(creator, fields);
    FerrulePlugin* created;
    check(library().create(&creator, given.fields.data(), given.fields.size(), &created));
    plugin.reset(created);
    const FerruleField* constants = field_of(created, FERRULE_CONSTANT_INPUTS);
    Signature signature(creator, given.input_types, constants ? text_of(*constants) : "");
    bool skewed = given.workspace >= 0 && given.fingerprint != creator.fingerprint;
    origin.reset(new Origin{creator, name, given.input_types, std::move(signature),
                            phase == nv::TensorRTPhase::kBUILD, given.on_cpu, given.workspace,
                            skewed, ConstantValues(given.shape_values)});
    // Without a current GPU there is nothing to judge, and fields can be checked on any machine.
    if (given.on_cpu || current_gpu() >= 0) check(check_exported_for(device()));
  }

  Layer(const Layer& source) : origin(source.origin), plugin(cloned(source.plugin.get())) {}

  const FerruleCreator& creator() const { return origin->creator; }

  FerruleDevice device() const {
    if (origin->on_cpu) return {FERRULE_CPU, 0};
    return {FERRULE_CUDA, std::max(current_gpu(), 0)};
  }

  template <class Work>
  int32_t status(Work work) const noexcept {
    return logged(creator().name, origin->name.c_str(), work);
  }

  void check_output_count(int32_t count) const {
    if (count != creator().output_count)
      refuse("expected ", creator().output_count, " outputs, but the layer has ", count);
  }
};

}  // namespace fr::tensorrt
