// PTX instructions, emulated on the CPU.
#pragma once

#include "ferrule/warp.h"

namespace fr {

template <class... Registers>
FR_INLINE void load_registers(const void* address, Registers&... registers) {
  const char* next = (const char*)address;
  ((__builtin_memcpy(&registers, next, sizeof registers), next += sizeof registers), ...);
}

FR_INLINE uint32_t lop3(uint32_t a, uint32_t b, uint32_t c, int table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

struct MmaFragments {
  uint32_t a[4], b[2];
  float sums[4];
};

template <class T> void multiply_m16n8k16(void* const* lanes, uint32_t present) {
  float a[16][16] = {}, b[16][8] = {}, products[16][8] = {};
  auto half = [](uint32_t word, int which) { return widen(T{uint16_t(word >> 16 * which)}); };
  for_each_lane<MmaFragments>(lanes, present, [&](MmaFragments& mine, int lane) {
    for (int which = 0; which < 2; ++which) {
      int row = lane / 4, k = lane % 4 * 2 + which;
      for (int i = 0; i < 4; ++i) a[row + i % 2 * 8][k + i / 2 * 8] = half(mine.a[i], which);
      for (int i = 0; i < 2; ++i) b[k + i * 8][row] = half(mine.b[i], which);
    }
  });
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < 16; ++k)
      for (int column = 0; column < 8; ++column) products[row][column] += a[row][k] * b[k][column];
  for_each_lane<MmaFragments>(lanes, present, [&](MmaFragments& mine, int lane) {
    for (int i = 0; i < 4; ++i) mine.sums[i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  });
}

template <class T>
FR_INLINE void mma_m16n8k16(Thread& thread, float& d0, float& d1, float& d2, float& d3, uint32_t a0,
                            uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1,
                            float c0, float c1, float c2, float c3) {
  MmaFragments mine{{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
  thread.converge(~0u, &mine, multiply_m16n8k16<T>);
  load_registers(mine.sums, d0, d1, d2, d3);
}

}  // namespace fr
