// All that generated CPU code needs.
#pragma once

#include "ferrule/atomics.h"
#include "ferrule/frame.h"
#include "ferrule/integer_vectors.h"
#include "ferrule/ptx.h"
#include "ferrule/vector.h"
#include "ferrule/warp.h"

namespace fr {

// Runs a kernel in which no thread waits for another, as loops that the compiler can vectorise.
// X, Y and Z are the block's extents, or 0 for those that are known only at run time.
template <int X, int Y, int Z, class Kernel>
bool launch_loops(Frame& frame, const LaunchShape& shape, CpuKernel kernel, const Kernel& body) {
  kernel.closure = &body;
  kernel.run_blocks = [](const void* closure, const LaunchShape& shape, int64_t first, int64_t last,
                         char* shared, Watch& watch) {
    const Kernel body = *(const Kernel*)closure;
    const int width = X ? X : int(shape.block[0]), height = Y ? Y : int(shape.block[1]);
    const int depth = Z ? Z : int(shape.block[2]);
    Dim3 block = shape.block_at(first);
    int64_t until_look = statements_between_looks;
    for (; first < last; ++first, block = shape.block_after(block))
      for (int z = 0; z < depth; ++z)
        for (int y = 0; y < height; ++y)
#ifndef __clang__
#pragma GCC ivdep
#pragma GCC unroll 1  // Or the vectorised loop is peeled whole, and spills.
#endif
          for (int x = 0; x < width; ++x) {
            Thread thread{{x, y, z}, block, (z * height + y) * width + x, shared, nullptr};
            thread.watch = &watch;
            thread.until_look = until_look;
            body(thread);
            until_look = thread.until_look;
          }
  };
  return frame.services->launch_cpu(frame, shape, kernel);
}

// Runs each thread as a fiber, so that it can wait for others.
template <class Kernel>
bool launch_fibers(Frame& frame, const LaunchShape& shape, CpuKernel kernel, const Kernel& body) {
  kernel.closure = &body;
  kernel.run_thread = [](const void* closure, Thread& thread) { (*(const Kernel*)closure)(thread); };
  return frame.services->launch_cpu(frame, shape, kernel);
}

}  // namespace fr
