#include "tensor_maps.h"

#include "driver.h"

namespace fr {
namespace {

int check(const TensorTiling& tiling) {
  auto refuse = [&](const char* rule, int64_t found) {
    return fail(FERRULE_BAD_ARGUMENT, "%s: %s, not %lld", tiling.where, rule, (long long)found);
  };
  if (uint64_t excess = uint64_t(tiling.data) % 16)
    return refuse("the address modulo 16 must be 0", excess);
  if (tiling.byte_strides[0] != tiling.element_bytes)
    return refuse("the last axis must have stride 1",
                  tiling.byte_strides[0] / tiling.element_bytes);
  for (int axis = 0; axis < tiling.rank; ++axis) {
    const int64_t stride = tiling.byte_strides[axis], box = tiling.box[axis];
    if (axis && (stride % 16 || stride < 0 || stride >> 40))
      return refuse("a stride must be a multiple of 16 bytes below 2**40", stride);
    if (tiling.extents[axis] > highest<int>)
      return refuse("an extent must be below 2**31", tiling.extents[axis]);
    if (box < 1 || box > 256) return refuse("an extent of the box must be from 1 to 256", box);
  }
  const int64_t row_bytes = tiling.box[0] * tiling.element_bytes;
  if (row_bytes % 16) return refuse("a row of the box must be a multiple of 16 bytes", row_bytes);
  if (tiling.swizzle_bytes && row_bytes != tiling.swizzle_bytes)
    return refuse("a row of the box must have as many bytes as the swizzle", row_bytes);
  int64_t bytes = tiling.element_bytes;
  for (int axis = 0; axis < tiling.rank; ++axis) bytes *= tiling.box[axis];
  return bytes > shared_region_bytes ? refuse("a box's bytes must fit in shared memory", bytes) : 0;
}

void encode_for_cpu(const TensorTiling& tiling, TensorMap& map) {
  map.data = (char*)tiling.data;
  map.element_bytes = tiling.element_bytes;
  map.swizzle_bytes = tiling.swizzle_bytes;
  for (int axis = 0; axis < max_map_rank; ++axis) {
    map.extents[axis] = axis < tiling.rank ? tiling.extents[axis] : 1;
    map.byte_strides[axis] = tiling.byte_strides[axis];
    map.box[axis] = axis < tiling.rank ? tiling.box[axis] : 1;
  }
}

int encode_for_gpu(const TensorTiling& tiling, TensorMap* map) {
  constexpr int unsigned_types[] = {0, 1, 2, 4};  // Copies only move bits.
  constexpr unsigned steps[] = {1, 1, 1, 1, 1};
  unsigned box[max_map_rank];
  for (int axis = 0; axis < tiling.rank; ++axis) box[axis] = tiling.box[axis];
  auto code = [](int bytes, int least) { return bytes ? ctz(uint32_t(bytes / least)) + 1 : 0; };
  int type = tiling.cuda_type;
  if (type < 0) type = unsigned_types[ctz(uint32_t(tiling.element_bytes))];
  return checked(
      driver.encode_tensor_map(map, type, tiling.rank, tiling.data, tiling.extents,
                               tiling.byte_strides + 1, box, steps, 0,
                               code(tiling.swizzle_bytes, 32), code(tiling.l2_promotion_bytes, 64),
                               tiling.fills_with_nan),
      "making a tensor map");
}

}  // namespace

void encode_tensor_map(Frame& frame, const TensorTiling& tiling, TensorMap* map) {
  *map = {};
  for (int axis = 0; axis < tiling.rank; ++axis)
    if (tiling.extents[axis] <= 0) return;
  if (frame.status || (frame.status = check(tiling))) return;
  if (frame.device.kind == FERRULE_CPU) return encode_for_cpu(tiling, *map);
  frame.status = encode_for_gpu(tiling, map);
}

}  // namespace fr
