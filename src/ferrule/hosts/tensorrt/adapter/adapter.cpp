// Presents every plugin of `ferrule_library()` to TensorRT as an IPluginV3.
#include "hosts/tensorrt/adapter/build.h"
#include "hosts/tensorrt/adapter/runtime.h"
#include "hosts/tensorrt/adapter/self_registration.h"

namespace fr::tensorrt {

template <class Interface>
class Named : public Interface {
 public:
  explicit Named(const FerruleCreator& creator) : creator_(creator) {}
  const char* getPluginName() const noexcept final { return creator_.name; }
  const char* getPluginVersion() const noexcept final { return creator_.version; }
  const char* getPluginNamespace() const noexcept final { return creator_.name_space; }

 protected:
  const FerruleCreator& creator_;
};

class Plugin final : public nv::IPluginV3 {
 public:
  Plugin(const FerruleCreator& creator, const char* layer, const nv::PluginFieldCollection* fields,
         nv::TensorRTPhase phase)
      : layer_(creator, layer, fields, phase),
        core_(creator),
        build_(layer_),
        runtime_(*this, layer_) {}

  Plugin(const Plugin& source)
      : layer_(source.layer_),
        core_(source.core_),
        build_(layer_, source.build_),
        runtime_(*this, layer_, source.runtime_) {}

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    switch (type) {
      case nv::PluginCapabilityType::kCORE:
        return &core_;
      case nv::PluginCapabilityType::kBUILD:
        return &build_;
      case nv::PluginCapabilityType::kRUNTIME:
        return &runtime_;
    }
    return nullptr;
  }

  nv::IPluginV3* clone() noexcept override {
    Plugin* copy = nullptr;
    layer_.status([&] { copy = new Plugin(*this); });
    return copy;
  }

 private:
  Layer layer_;
  Named<nv::IPluginV3OneCore> core_;
  BuildCapability build_;
  RuntimeCapability runtime_;
};

class Creator final : public Named<nv::IPluginCreatorV3One> {
 public:
  explicit Creator(const FerruleCreator& creator) : Named(creator) {
    bool has_arrays = false;
    for (const FerruleFieldInfo& field : span(creator.fields, creator.field_count)) {
      bool single = field.kind == FERRULE_FIELD_SCALAR && field.type != FERRULE_TEXT;
      nv::PluginFieldType type =
          field.type == FERRULE_BOOL ? nv::PluginFieldType::kINT32 : type_of(field.type).field;
      fields_.push_back({field.name, nullptr, type, single});
      has_arrays |= field.kind == FERRULE_FIELD_ARRAY;
    }
    if (has_arrays)
      fields_.push_back({FERRULE_CONSTANT_INPUTS, nullptr, nv::PluginFieldType::kCHAR, 0});
    fields_.push_back({kInputTypes, nullptr, nv::PluginFieldType::kCHAR, 0});
    names_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &names_; }

  nv::IPluginV3* createPlugin(const char* layer, const nv::PluginFieldCollection* fields,
                              nv::TensorRTPhase phase) noexcept override {
    Plugin* plugin = nullptr;
    if (!layer) layer = "";
    logged(creator_.name, layer, [&] { plugin = new Plugin(creator_, layer, fields, phase); });
    return plugin;
  }

 private:
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection names_;
};

struct Creators {
  std::deque<Creator> objects;
  std::vector<nv::IPluginCreatorInterface*> pointers;

  Creators() {
    for (const FerruleCreator* creator : span(library().creators, library().creator_count))
      pointers.push_back(&objects.emplace_back(*creator));
  }
}* made_creators;

const std::vector<nv::IPluginCreatorInterface*>& creators() {
  // Unlike a static's guard, this is not left taken in a forked child.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { made_creators = new Creators; });
  return made_creators->pointers;
}

// While the process exits, TensorRT's registry may still ask for them.
__attribute__((destructor)) void release_creators() {
  if (is_unloading()) delete made_creators;
}

#ifdef FERRULE_SELF_REGISTER
__attribute__((constructor)) void register_on_load() {
  logged("Ferrule", "", [] { SelfRegistration::enter(creators()); });
}
#endif

}  // namespace fr::tensorrt

extern "C" FR_API void setLoggerFinder(void* finder) {
  using namespace fr::tensorrt;
  with_library_of(finder, [&](void* host) {
    Log::use_finder(finder, slots_of(host));
#ifdef FERRULE_SELF_REGISTER
    SelfRegistration::hand_over(host, creators());
#endif
  });
}

extern "C" FR_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t* count) {
  using namespace fr::tensorrt;
  bool made = logged("Ferrule", "", creators) == FERRULE_OK;
  if (count) *count = made ? creators().size() : 0;
  return made ? creators().data() : nullptr;
}
