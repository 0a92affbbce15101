// TMA, emulated on the CPU. It copies at once, which a GPU also may.
#pragma once

#include "ferrule/ptx_barriers.h"
#include "ferrule/tensor_map.h"

namespace fr {

// Calls `copy(to, barrier)` for each block in `mask`. A mask of -1 takes the addresses as they are.
template <class Copy>
FR_INLINE void deliver(Thread& thread, void* to, void* barrier, int mask, Copy copy) {
  auto one = [&](char* target, void* signal) {
    thread.note({Event::uses_barrier, signal});
    const int64_t bytes = copy(target, signal);
    MemoryBarrier::at(thread, signal).advance(thread, 0, -bytes);
  };
  if (mask < 0) return one((char*)to, barrier);
  for (uint32_t rest = mask; rest; rest &= rest - 1)
    one(thread.in_block((char*)to, ctz(rest)), thread.in_block(barrier, ctz(rest)));
}

// `barrier` is null in a copy that belongs to a bulk group.
FR_OUTLINE void copy_run(Thread& thread, void* to, const void* from, uint32_t bytes,
                         const void* barrier) {
  thread.note({Event::copy_reads, from, bytes, barrier});
  thread.note({Event::copy_writes, to, bytes, barrier});
  __builtin_memcpy(to, from, bytes);
}

FR_INLINE void require_whole_chunks(Thread& thread, void* to, const void* from, uint32_t bytes) {
  thread.require((uint64_t(to) | uint64_t(from) | bytes) % 16 == 0,
                 "a bulk copy's addresses and size must be multiples of 16 bytes");
}

FR_OUTLINE void load_bulk(Thread& thread, void* to, const void* from, uint32_t bytes, void* barrier,
                          int mask) {
  require_whole_chunks(thread, to, from, bytes);
  deliver(thread, to, barrier, mask, [&](char* target, void* signal) {
    copy_run(thread, target, from, bytes, signal);
    return bytes;
  });
}

FR_OUTLINE void store_bulk(Thread& thread, void* to, const void* from, uint32_t bytes) {
  require_whole_chunks(thread, to, from, bytes);
  copy_run(thread, to, from, bytes, nullptr);
}

struct Corner {
  int at[max_map_rank];
};

// Calls `visit(in_tile, in_tensor, bytes)` for each 16 bytes of a box, of which the tensor has the
// first `bytes`. Gives the size of the box.
template <class Visit>
FR_INLINE int64_t for_each_chunk(Thread& thread, const TensorMap& map, const Corner& corner,
                                 char* tile, Visit visit) {
  thread.require(map.data, "a tensor map of an empty tensor cannot be used");
  thread.require(uint64_t(tile) % 128 == 0, "a tile in shared memory must be aligned to 128 bytes");
  const int64_t first = int64_t(corner.at[0]) * map.element_bytes;
  thread.require(first % 16 == 0, "a box must start at a multiple of 16 bytes in its row");
  const int row_bytes = map.box[0] * map.element_bytes;
  const int rows = map.box[1] * map.box[2] * map.box[3] * map.box[4];
  const uint32_t start = shared_offset(tile);
  thread.require(start + int64_t(rows) * row_bytes <= shared_region_bytes,
                 "a box reaches past the end of shared memory");
  for (int row = 0; row < rows; ++row) {
    int64_t offset = 0, length = map.extents[0] * map.element_bytes;
    for (int axis = 1, rest = row; axis < max_map_rank; rest /= map.box[axis++]) {
      const int64_t index = int64_t(corner.at[axis]) + rest % map.box[axis];
      if (index < 0 || index >= map.extents[axis])
        length = 0;
      else
        offset += index * map.byte_strides[axis];
    }
    for (int done = 0; done < row_bytes; done += 16) {
      const int64_t at = first + done;
      visit(tile - start + swizzled(start + row * row_bytes + done, map.swizzle_bytes),
            map.data + offset + at, at < 0 ? 0 : max<int64_t>(min<int64_t>(length - at, 16), 0));
    }
  }
  return rows * row_bytes;
}

FR_OUTLINE void load_box(Thread& thread, void* to, const TensorMap& map, Corner corner,
                         void* barrier, int mask) {
  deliver(thread, to, barrier, mask, [&](char* tile, void* signal) {
    return for_each_chunk(thread, map, corner, tile,
                          [&](char* chunk, char* source, uint32_t bytes) {
                            if (bytes) thread.note({Event::copy_reads, source, bytes, signal});
                            thread.note({Event::copy_writes, chunk, 16, signal});
                            __builtin_memset(chunk, 0, 16);
                            if (bytes) __builtin_memcpy(chunk, source, bytes);
                          });
  });
}

FR_OUTLINE void store_box(Thread& thread, const TensorMap& map, Corner corner, const void* from) {
  for (int index : corner.at)
    thread.require(index >= 0, "a box that is stored cannot start at a negative coordinate");
  for_each_chunk(thread, map, corner, (char*)from, [&](char* chunk, char* target, uint32_t bytes) {
    if (bytes) copy_run(thread, target, chunk, bytes, nullptr);
  });
}

}  // namespace fr
