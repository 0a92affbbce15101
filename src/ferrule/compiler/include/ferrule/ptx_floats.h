// PTX's packed 16-bit arithmetic and its conversions, emulated on the CPU.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

enum class HalfOp { add, sub, mul, fma, min, max, neg, abs };

// The product is exact in double. An inexact sum is made odd, so that it can be rounded again.
FR_INLINE double fused_to_odd(double a, double b, double c) {
  double product = a * b, sum = product + c, from_c = sum - product;
  double lost = (product - (sum - from_c)) + (c - from_c);
  if (!(lost < 0 || lost > 0)) return sum;
  return bit_cast<double>((bit_cast<uint64_t>(sum) - ((lost < 0) != (sum < 0))) | 1);
}

template <class T, HalfOp Op> FR_INLINE T on_half(T first, T second = {}, T third = {}) {
  float a = widen(first), b = widen(second);
  if constexpr (Op == HalfOp::add) return narrow<T>(a + b);
  if constexpr (Op == HalfOp::sub) return narrow<T>(a - b);
  if constexpr (Op == HalfOp::mul) return cast<T>(double(a) * b);
  if constexpr (Op == HalfOp::fma) return cast<T>(fused_to_odd(a, b, widen(third)));
  if constexpr (Op == HalfOp::min) return narrow<T>(min(a, b));
  if constexpr (Op == HalfOp::max) return narrow<T>(max(a, b));
  if constexpr (Op == HalfOp::neg) return narrow<T>(-a);
  if constexpr (Op == HalfOp::abs) return narrow<T>(abs(a));
}

// Applies the operation to each 16-bit float in the words.
template <class T, HalfOp Op, class Word, class... Words>
FR_OUTLINE Word on_halves(Word first, Words... rest) {
  Word result = 0;
  for (int at = 0; at < width<Word>; at += 16)
    result |= Word(on_half<T, Op>(T{uint16_t(first >> at)}, T{uint16_t(rest >> at)}...).bits) << at;
  return result;
}

template <class T> FR_INLINE uint32_t pack_pair(float high, float low) {
  return uint32_t(narrow<T>(high).bits) << width<T> | narrow<T>(low).bits;
}

template <class T> FR_INLINE uint32_t widen_pair(uint16_t pair) {
  return pack_pair<float16>(widen(T{uint8_t(pair >> 8)}), widen(T{uint8_t(pair)}));
}

constexpr uint32_t tf32_bits = 0xffffe000u;

// To nearest, with ties away from zero.
FR_INLINE uint32_t round_to_tf32(float value) {
  return (value != value ? 0x7fffffffu : bit_cast<uint32_t>(value) + 0x1000) & tf32_bits;
}

FR_INLINE float flush_subnormal(float value) {
  return abs(value) < 0x1p-126f ? __builtin_copysignf(0, value) : value;
}

}  // namespace fr
