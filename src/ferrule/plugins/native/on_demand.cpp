// The library behind plugin classes in Python, whose variants compile when they are first needed.
#include "definition.h"

extern "C" {

FR_API const FerruleLibrary* ferrule_library() {
  static const FerruleLibrary library = fr::make_library(nullptr, 0, "{}");
  return &library;
}

// A definition is never freed: plugins and captured graphs may use its code until the process ends.
FR_API const FerruleCreator* fr_define(const int64_t* words, fr::FindVariant find_variant) {
  return new fr::Definition(words, find_variant, nullptr);
}
}
