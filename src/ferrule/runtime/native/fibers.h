// Runs one cluster of blocks with a fiber for each thread, so that threads can wait for each other.
#pragma once

#include "support.h"

namespace fr {

// The memory that `run_cluster_as_fibers` needs. Most of it is stack that is never touched.
int64_t fiber_memory_bytes(const LaunchShape&, const CpuKernel&);

// False, with an error text, when the threads wait for each other for ever or misuse an
// instruction.
bool run_cluster_as_fibers(const LaunchShape&, const CpuKernel&, Dim3 first_block, char* shared,
                           char* memory);

}  // namespace fr
