// Runs one cluster of blocks with a fiber for each thread, so that threads can wait for each other.
#pragma once

#include "support.h"

namespace fr {

// The memory that `run_cluster_as_fibers` needs. Most of it is stack that is never touched.
int64_t fiber_memory_bytes(const LaunchShape&, const CpuKernel&);

// FERRULE_KERNEL_FAULT when the threads wait for each other for ever or misuse an instruction.
// `must_stop` is called now and then, on the caller's stack, and ends the run if it gives a status.
int run_cluster_as_fibers(const LaunchShape&, const CpuKernel&, Dim3 first_block, char* shared,
                          char* memory, int (*must_stop)(void*), void* launch);

}  // namespace fr
