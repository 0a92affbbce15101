// PTX's instructions on bits and bytes, emulated on the CPU.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

FR_INLINE uint32_t and_bits(uint32_t a, uint32_t b) { return a & b; }

FR_OUTLINE uint32_t lop3(uint32_t a, uint32_t b, uint32_t c, int table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign.
FR_OUTLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    int8_t byte = int8_t(bytes >> 8 * (selector & 7));
    result |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

template <class T> FR_INLINE Bits<T> low_bits(uint32_t count) {
  return shift_left(Bits<T>(1), Bits<T>(count)) - 1;
}

template <class T> FR_INLINE T extract_field(T word, uint32_t start, uint32_t length) {
  start &= 0xff, length &= 0xff;
  if (length == 0) return 0;
  T unused = length < width<T> ? width<T> - length : 0;
  return shift_left(shift_right(word, T(start)), unused) >> unused;
}

template <class T> FR_INLINE T insert_field(T field, T word, uint32_t start, uint32_t length) {
  T mask = shift_left(low_bits<T>(length & 0xff), T(start & 0xff));
  return (word & ~mask) | (shift_left(field, T(start & 0xff)) & mask);
}

template <bool Left, bool Clamp>
FR_INLINE uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t by) {
  uint64_t both = uint64_t(high) << 32 | low;
  by = Clamp ? min(by, 32u) : by & 31;
  return uint32_t(Left ? both << by >> 32 : both >> by);
}

template <class T> FR_INLINE T reverse_bits(T word) {
  T result = 0;
  for (int bit = 0; bit < width<T>; ++bit) result = result << 1 | (word >> bit & 1);
  return result;
}

template <class T> FR_INLINE T high_product(T a, T b) {
  using Wide = If<is_signed<T>, __int128, unsigned __int128>;
  return T(Wide(a) * Wide(b) >> width<T>);
}

template <class A, class B, class Sum> FR_INLINE Sum dot_bytes(A a, B b, Sum sum) {
  for (uint32_t at = 0; at < 32; at += 8)
    sum = add(sum, Sum(int(extract_field(a, at, 8)) * int(extract_field(b, at, 8))));
  return sum;
}

}  // namespace fr
