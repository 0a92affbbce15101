// Loading a program on a device, and running it.
#pragma once

#include "driver.h"

namespace fr {

struct LoadedProgram {
  const Program* program;
  Handle library;
  Handle* kernels;
  Handle* own_libraries;  // For each kernel. Null unless it has its own image.
};

FR_API int load_program(const Program*, const DeviceScope&, LoadedProgram* loaded);
// A loaded program outlives CUDA contexts, but each has its own copy of the code.
FR_API int load_in_context(const LoadedProgram&);
FR_API void unload_program(LoadedProgram*);

// The caller has set the frame's device, stream and slots, and whatever else the program needs.
FR_API int run_program(const LoadedProgram&, const DeviceScope&, Frame&);

}  // namespace fr
