// Registers creators when the library is opened, as REGISTER_TENSORRT_PLUGIN does, but without
// being linked with any one TensorRT. Such a library is linked so that it is never unloaded.
#pragma once

#include "hosts/tensorrt/adapter/log.h"

namespace fr::tensorrt {

class SelfRegistration {
 public:
  using Creators = const std::vector<nv::IPluginCreatorInterface*>&;

  static void enter(Creators creators) {
    void* tensorrt = find_tensorrt();
    if (!tensorrt)
      refuse(
          "this library registers itself with TensorRT, but none is loaded or on the library path");
    Log::use_global_logger(tensorrt);
    registry_ = symbol<void*()>(tensorrt, "getPluginRegistry")();
    for (nv::IPluginCreatorInterface* entry : creators) {
      auto* creator = static_cast<nv::IPluginCreatorV3One*>(entry);
      if (!nv::callSlot<bool>(registry_, slots_of(tensorrt)->registerCreator, entry,
                              creator->getPluginNamespace()))
        Log::write(nv::Severity::kWARNING,
                   join(creator->getPluginName(),
                        " was registered already, and this library's copy is not used")
                       .c_str());
    }
  }

  // `loadLibrary` is about to register the same creators, and would refuse them as duplicates.
  static void hand_over(void* tensorrt, Creators creators) {
    auto registry = symbol<void*()>(tensorrt, "getPluginRegistry");
    if (!registry_ || !registry || registry() != registry_) return;
    for (nv::IPluginCreatorInterface* creator : creators)
      nv::callSlot<bool>(registry_, slots_of(tensorrt)->deregisterCreator, creator);
    registry_ = nullptr;
  }

 private:
  static inline void* registry_;

  // One that is loaded already wins. Under LD_PRELOAD there may be none yet.
  static void* find_tensorrt() {
    constexpr const char* kNames[] = {"libnvinfer.so.11",          "libnvinfer.so.10",
                                      "libnvinfer_lean.so.11",     "libnvinfer_lean.so.10",
                                      "libnvinfer_dispatch.so.11", "libnvinfer_dispatch.so.10"};
    for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW})
      for (const char* name : kNames) {
        void* library = dlopen(name, flags);
        if (slots_of(library) && dlsym(library, "getPluginRegistry")) return library;
      }
    return nullptr;
  }
};

}  // namespace fr::tensorrt
