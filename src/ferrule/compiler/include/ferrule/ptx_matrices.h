// PTX's matrix instructions, emulated on the CPU. Lane L holds parts of row L / 4 of a matrix.
#pragma once

#include "ferrule/ptx_floats.h"
#include "ferrule/warp.h"

namespace fr {

template <class Sum, class A, class B, int K> struct MmaFragments {
  static constexpr int per_word = 4 / sizeof(A);
  using Register = If<is_same<Sum, float16>, uint32_t, Sum>;
  using Wide = If<is_same<Sum, int>, int, float>;

  uint32_t a[K / per_word / 2], b[K / per_word / 4];
  Register sums[4 * sizeof(Sum) / sizeof(Register)];

  template <class T> static FR_INLINE Wide element(uint32_t word, int which) {
    if constexpr (is_same<T, float>) return bit_cast<float>(word & tf32_bits);
    else return cast<Wide>(bit_cast<T>(Bits<T>(word >> width<T> * which)));
  }

  static void multiply(void* const* lanes, uint32_t present) {
    Wide left[16][K] = {}, right[K][8] = {}, products[16][8] = {};
    for_each_lane<MmaFragments>(lanes, present, [&](MmaFragments& mine, int lane) {
      for (int which = 0; which < per_word; ++which) {
        int row = lane / 4, k = lane % 4 * per_word + which, step = 4 * per_word;
        for (int i = 0; i < K / step * 2; ++i)
          left[row + i % 2 * 8][k + i / 2 * step] = element<A>(mine.a[i], which);
        for (int i = 0; i < K / step; ++i) right[k + i * step][row] = element<B>(mine.b[i], which);
      }
    });
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < K; ++k)
        for (int column = 0; column < 8; ++column)
          products[row][column] += left[row][k] * right[k][column];
    for_each_lane<MmaFragments>(lanes, present, [&](MmaFragments& mine, int lane) {
      Sum* sums = (Sum*)mine.sums;
      for (int i = 0; i < 4; ++i) {
        Wide product = products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
        if constexpr (is_same<Sum, int>) sums[i] = add(sums[i], product);
        else sums[i] = cast<Sum>(cast<float>(sums[i]) + product);
      }
    });
  }
};

// D = A B + C, where A is 16 x K and B is K x 8.
template <class Sum, class A, class B, int K, class... Results>
FR_INLINE void mma(Thread& thread, MmaFragments<Sum, A, B, K> mine, Results&... results) {
  thread.converge(~0u, &mine, mine.multiply);
  int i = 0;
  ((results = mine.sums[i++]), ...);
}

// Lane 8 m + r gives the address of row r of matrix m.
template <int Count> struct MatrixRows {
  uint16_t* row;
  uint16_t halves[Count][2];

  template <bool Transposed, bool Store> static void move(void* const* lanes, uint32_t present) {
    for_each_lane<MatrixRows>(lanes, present, [&](MatrixRows& mine, int lane) {
      for (int matrix = 0; matrix < Count; ++matrix)
        for (int half = 0; half < 2; ++half) {
          int major = lane / 4, minor = lane % 4 * 2 + half;
          int owner = matrix * 8 + (Transposed ? minor : major);
          if (!(present >> owner & 1)) continue;
          uint16_t& stored = ((MatrixRows*)lanes[owner])->row[Transposed ? major : minor];
          if constexpr (Store) stored = mine.halves[matrix][half];
          else mine.halves[matrix][half] = stored;
        }
    });
  }
};

template <bool Transposed, class... Words>
FR_OUTLINE void load_matrices(Thread& thread, const void* row, Words&... words) {
  using Rows = MatrixRows<sizeof...(Words)>;
  Rows mine{(uint16_t*)row};
  thread.converge(~0u, &mine, Rows::template move<Transposed, false>);
  int i = 0;
  ((words = uint32_t(mine.halves[i][1]) << 16 | mine.halves[i][0], ++i), ...);
}

template <bool Transposed, class... Words>
FR_OUTLINE void store_matrices(Thread& thread, void* row, Words... words) {
  using Rows = MatrixRows<sizeof...(Words)>;
  Rows mine{(uint16_t*)row, {{uint16_t(words), uint16_t(words >> 16)}...}};
  thread.converge(~0u, &mine, Rows::template move<Transposed, true>);
}

FR_INLINE uint32_t transpose_matrix(Thread& thread, uint32_t word) {
  int row = thread.lane() / 4, first = thread.lane() % 4 * 8 + row / 2;
  uint16_t low = shuffle<Shuffle::index>(thread, ~0u, word, first, warp_size) >> row % 2 * 16;
  uint16_t high = shuffle<Shuffle::index>(thread, ~0u, word, first + 4, warp_size) >> row % 2 * 16;
  return uint32_t(high) << 16 | low;
}

}  // namespace fr
