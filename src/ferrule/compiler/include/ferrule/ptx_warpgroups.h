// wgmma, emulated on the CPU. Each warp computes its own 16 rows, at once.
#pragma once

#include "ferrule/ptx_floats.h"
#include "ferrule/tensor_map.h"
#include "ferrule/warp.h"

namespace fr {

constexpr int wgmma_depth_bytes = 32;

// A matrix in shared memory. A row is one of A, or a column of B.
struct SharedMatrix {
  uint64_t descriptor;
  bool is_transposed;

  // The 16 bytes that start at an element lie along K, or across the rows when transposed.
  uint32_t offset(int row, int k, int element_bytes) const {
    auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) << 4; };
    const uint32_t start = field(0), leading = field(16), stride = field(32);
    const uint32_t mode = descriptor >> 62, width = mode ? 256 >> mode : 16;
    const uint32_t along = (is_transposed ? row : k) * element_bytes,
                   line = is_transposed ? k : row;
    const bool is_swapped = is_transposed && !mode;
    const uint32_t at = start + along % width + along / width * (is_swapped ? stride : leading) +
                        line % 8 * width + line / 8 * (is_swapped ? leading : stride);
    return swizzled(at, mode ? width : 0) % shared_region_bytes;
  }

  // Calls `take(row, k, element)` for `rows` rows from `first`.
  template <class T, class Take>
  FR_INLINE void read(Thread& thread, int first, int rows, Take take) const {
    constexpr int run = 16 / sizeof(T), depth = wgmma_depth_bytes / sizeof(T);
    thread.require(!(descriptor >> 49 & 7), "a descriptor's base offset is not emulated");
    for (int row = 0; row < rows; row += is_transposed ? run : 1)
      for (int k = 0; k < depth; k += is_transposed ? 1 : run) {
        const T* chunk = (const T*)(thread.shared + offset(first + row, k, sizeof(T)));
        thread.note({Event::product_reads, chunk, 16});
        for (int i = 0; i < run; ++i)
          take(row + i * is_transposed, k + i * !is_transposed, chunk[i]);
      }
  }
};

template <class Sum, class A, class B>
struct WarpgroupProduct {
  using Wide = If<is_same<Sum, int>, int, float>;
  static constexpr int per_word = 4 / sizeof(A), depth = wgmma_depth_bytes / sizeof(A);

  int columns;
  bool has_a_in_registers;
  uint32_t a_words[4];
  SharedMatrix a, b;
  bool accumulates;
  int sign;
  Thread* thread;
  void* const* registers;

  template <class T>
  static FR_INLINE Wide widened(T element) {
    if constexpr (is_same<T, float>)
      return bit_cast<float>(bit_cast<uint32_t>(element) & tf32_bits);
    else
      return cast<Wide>(element);
  }

  static void multiply(void* const* lanes, uint32_t present) {
    const WarpgroupProduct& first = *(WarpgroupProduct*)lanes[ctz(present)];
    Thread& thread = *first.thread;
    Wide left[16][depth] = {}, right[depth][256], products[16][256];
    first.b.template read<B>(thread, 0, first.columns, [&](int column, int k, B value) {
      right[k][column] = widened(value);
    });
    if (!first.has_a_in_registers)
      first.a.template read<A>(thread, thread.flat_index / warp_size % 4 * 16, 16,
                               [&](int row, int k, A value) { left[row][k] = widened(value); });
    else
      for_each_lane<WarpgroupProduct>(lanes, present, [&](WarpgroupProduct& mine, int lane) {
        for (int i = 0; i < 4; ++i)
          for (int which = 0; which < per_word; ++which)
            left[lane / 4 + i % 2 * 8][(i / 2 * 4 + lane % 4) * per_word + which] =
                widened(bit_cast<A>(Bits<A>(mine.a_words[i] >> width<A> * which)));
      });
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < first.columns; ++column) products[row][column] = 0;
      for (int k = 0; k < depth; ++k)
        for (int column = 0; column < first.columns; ++column)
          products[row][column] += left[row][k] * right[k][column];
    }
    for_each_lane<WarpgroupProduct>(lanes, present, [&](WarpgroupProduct& mine, int lane) {
      constexpr int per_register = 4 / sizeof(Sum);
      for (int i = 0; i < first.columns / 2; ++i) {
        Sum& sum = ((Sum*)mine.registers[i / per_register])[i % per_register];
        const Wide before = mine.accumulates ? cast<Wide>(sum) : 0;
        const Wide product =
            mine.sign * products[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
        if constexpr (is_same<Sum, int>)
          sum = add(before, product);
        else
          sum = cast<Sum>(before + product);
      }
    });
  }
};

template <class Sum, class A, class B, class... Registers>
FR_OUTLINE void wgmma(Thread& thread, WarpgroupProduct<Sum, A, B> mine, Registers&... sums) {
  void* const registers[] = {&sums...};
  mine.thread = &thread;
  mine.registers = registers;
  thread.converge(~0u, &mine, mine.multiply);
}

FR_OUTLINE void wait_for_products(Thread& thread, uint32_t groups_left) {
  thread.note({Event::awaits_products, nullptr, groups_left});
  thread.converge(~0u, nullptr, [](void* const*, uint32_t) {});
}

}  // namespace fr
