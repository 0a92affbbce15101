// The library behind plugin classes in Python, whose variants compile when they are first needed.
#include "definition.h"

// It returns no status, because the result of a callback that Ctrl-C interrupts is undefined.
using FindInPython = void (*)(const int64_t* key, int length, FerruleDevice, fr::CompiledVariant*);

extern "C" {

FR_API const FerruleLibrary* ferrule_library() {
  static const FerruleLibrary library = fr::make_library(nullptr, 0, "{}");
  return &library;
}

// A definition is never freed: plugins and captured graphs may use its code until the process ends.
FR_API const FerruleCreator* fr_define(const int64_t* words, FindInPython find_in_python) {
  auto find = [](void* callback, const int64_t* key, int length, FerruleDevice device,
                 fr::CompiledVariant* found) -> int {
    reinterpret_cast<FindInPython>(callback)(key, length, device, found);
    return found->programs ? FERRULE_OK
                           : fr::fail(FERRULE_COMPILE_FAILED, "compiling was interrupted");
  };
  return new fr::Definition(words, find, (void*)find_in_python);
}
}
