// Lets a direct call compile only the configuration that its shapes need.
#pragma once

#include "runtime/native/launch.h"

namespace fr {

// Among the extensions of the library that compiles on demand. No export has it, so it is no part
// of the released ABI, and its kind is far from those that are.
struct Narrowing {
  static constexpr uint32_t kind = UINT32_MAX;

  FerruleExtension extension;
  // Replaces a call's tactic 0 by one that launches the same kernels for its inputs, if there is
  // one that holds fewer others.
  int (*narrow_tactic)(FerrulePlugin*, FerruleCall*);

  static const Narrowing* of(const FerruleLibrary& library) {
    return reinterpret_cast<const Narrowing*>(ferrule_extension(library.extensions, kind));
  }
};

}  // namespace fr
