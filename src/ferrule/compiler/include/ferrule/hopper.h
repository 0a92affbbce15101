// What Hopper's features need on the GPU besides their instructions.
#pragma once

#include "ferrule/tensor_map.h"

#if __CUDA_ARCH__ >= 900
#define FR_FROM_SM_90(text) asm volatile(text::: "memory")
#else
#define FR_FROM_SM_90(text)
#endif

namespace fr {

FR_INLINE uint32_t shared_offset(const void* address) {
  return uint32_t(__cvta_generic_to_shared(address));
}

template <class T>
FR_INLINE T* in_block(T* address, uint32_t rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
  return address;
}

}  // namespace fr
