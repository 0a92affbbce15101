// How TMA sees a tensor. The first axis is the innermost, as in CUDA.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

constexpr int max_map_rank = 5;

struct TensorTiling {
  const char* where;
  void* data;
  int element_bytes, rank, swizzle_bytes, l2_promotion_bytes;
  int64_t extents[max_map_rank], byte_strides[max_map_rank], box[max_map_rank];
  int cuda_type = -1;  // Only reductions and fills with NaN need more than the element's size.
  bool fills_with_nan = false;
};

// A GPU's is the driver's CUtensorMap, whose bits are opaque.
struct alignas(64) TensorMap {
  char* data;
  int64_t extents[max_map_rank], byte_strides[max_map_rank];
  int16_t box[max_map_rank], element_bytes, swizzle_bytes;
};
static_assert(sizeof(TensorMap) == 128);

// Where a byte of a tile lies in shared memory whose rows have `row_bytes`: 32, 64 or 128.
FR_INLINE uint32_t swizzled(uint32_t offset, uint32_t row_bytes) {
  return row_bytes ? offset ^ (offset >> 3 & (row_bytes - 16)) : offset;
}

}  // namespace fr
