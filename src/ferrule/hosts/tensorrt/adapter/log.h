// Reports failures to the logger of whichever TensorRT loaded this library.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <new>

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

template <class Function>
Function* symbol(void* library, const char* name) {
  return library ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
}

// Null for a library that is not TensorRT, whose objects must then not be called.
inline const nv::Slots* slots_of(void* library) {
  auto major = symbol<int32_t()>(library, "getInferLibMajorVersion");
  if (!major) return nullptr;
  // TensorRT-RTX counts from 1, and has the later layout.
  return major() == 10 ? &nv::kSlots10 : &nv::kSlots11;
}

// Calls `use` with the library that holds an object's virtual table, or with null.
template <class Use>
void with_library_of(void* object, Use use) {
  Dl_info info;
  bool known = object && dladdr(*static_cast<void**>(object), &info) && info.dli_fname;
  void* library = known ? dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD) : nullptr;
  // The program itself cannot be opened by its name.
  if (known && !library) library = dlopen(nullptr, RTLD_NOW);
  use(library);
  if (library) dlclose(library);
}

class Log {
 public:
  static void use_finder(void* finder, const nv::Slots* slots) {
    // One place for each layout, so that no thread sees a finder beside the other's slots.
    finder10_ = slots == &nv::kSlots10 ? finder : nullptr;
    finder11_ = slots == &nv::kSlots11 ? finder : nullptr;
  }

  // For a library that registered itself, and so was given no finder.
  static void use_global_logger(void* library) {
    global_slots_ = slots_of(library);
    global_logger_ = symbol<void*()>(library, "getLogger");
  }

  static bool is_from_11_on() { return finder11_ || global_slots_ == &nv::kSlots11; }

  static void write(nv::Severity severity, const char* text) {
    auto send = [&](void* logger, const nv::Slots& slots) {
      if (logger) nv::callSlot<void>(logger, slots.log, severity, text);
      return logger != nullptr;
    };
    auto find = [&](void* finder, const nv::Slots& slots) {
      return finder && send(nv::callSlot<void*>(finder, slots.findLogger), slots);
    };
    if (find(finder10_, nv::kSlots10) || find(finder11_, nv::kSlots11)) return;
    if (global_logger_ && send(global_logger_(), *global_slots_)) return;
    std::fprintf(stderr, "%s\n", text);
  }

 private:
  static inline std::atomic<void*> finder10_, finder11_;
  static inline void* (*global_logger_)();
  static inline const nv::Slots* global_slots_;
};

inline void report(nv::Severity severity, const char* plugin, const char* layer,
                   const char* message) {
  char text[4096];  // Not on the heap, which may be what failed.
  if (*layer)
    std::snprintf(text, sizeof text, "%.1024s (layer \"%.200s\"): %.2800s", plugin, layer, message);
  else
    std::snprintf(text, sizeof text, "%.1024s: %.2800s", plugin, message);
  Log::write(severity, text);
}

// Runs `work`, and returns a FerruleStatus. No exception gets past.
template <class Work>
int32_t logged(const char* plugin, const char* layer, Work work) noexcept {
  auto complain = [&](const char* problem) {
    report(nv::Severity::kERROR, plugin, layer, problem);
  };
  try {
    work();
    return FERRULE_OK;
  } catch (const Failure& failure) {
    // The library's own messages start with the plugin's name too.
    std::string_view text = error_text();
    size_t start = std::string_view(plugin).size();
    bool is_named = text.substr(0, start) == plugin && text.substr(start, 2) == ": ";
    complain(error_text() + (is_named ? start + 2 : 0));
    return failure.status;
  } catch (const std::bad_alloc&) {
    complain("out of host memory");
  } catch (...) {
    complain("an unexpected exception");
  }
  return FERRULE_OUT_OF_MEMORY;
}

inline const FerruleLibrary& library() { return *ferrule_library(); }

}  // namespace fr::tensorrt
