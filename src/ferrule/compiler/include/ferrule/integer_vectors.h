// Shifts and dot products of integer vectors.
#pragma once

#include "ferrule/vector.h"

namespace fr {

#ifdef __CUDACC__

template <class T, int N> FR_INLINE vec<T, N> shift_left(vec<T, N> a, vec<T, N> by) {
  return a.generate([&](int i) { return shift_left(a.get(i), by.get(i)); });
}
template <class T, int N> FR_INLINE vec<T, N> shift_right(vec<T, N> a, vec<T, N> by) {
  return a.generate([&](int i) { return shift_right(a.get(i), by.get(i)); });
}

#else

template <class T, int N> FR_INLINE vec<T, N> shift_left(vec<T, N> a, vec<T, N> by) {
  using Lanes = typename vec<T, N>::Lanes;
  constexpr Bits<T> last = width<T> - 1;
  return {a.lanes << (by.lanes & last) & Lanes(by.lanes <= last)};
}
template <class T, int N> FR_INLINE vec<T, N> shift_right(vec<T, N> a, vec<T, N> by) {
  using Lanes = typename vec<T, N>::Lanes;
  using Own = typename Simd<T, N>::Type;
  constexpr Bits<T> last = width<T> - 1;
  const Lanes is_short = Lanes(by.lanes <= last);
  if constexpr (is_signed<T>) return {Lanes(Own(a.lanes) >> Own((by.lanes | ~is_short) & last))};
  else return {a.lanes >> (by.lanes & last) & is_short};
}

#endif

// The widest register of AVX's instructions on 8-bit and 16-bit lanes.
#ifdef __AVX512BW__
constexpr int avx_bytes = 64;
#else
constexpr int avx_bytes = 32;
#endif

template <class A, class B> FR_INLINE int dot4(vec<A, 4> a, vec<B, 4> b, int sum) {
#ifdef __CUDACC__
#define FR_DP4A(types) \
  asm("dp4a." types " %0, %1, %2, %0;" : "+r"(sum) : "r"(a.words[0]), "r"(b.words[0]))
  if constexpr (is_signed<A> && is_signed<B>) FR_DP4A("s32.s32");
  else if constexpr (is_signed<A>) FR_DP4A("s32.u32");
  else if constexpr (is_signed<B>) FR_DP4A("u32.s32");
  else FR_DP4A("u32.u32");
#undef FR_DP4A
#else
  for (int i = 0; i < 4; ++i) sum = add(sum, a.get(i) * b.get(i));
#endif
  return sum;
}

template <class A, class B, int N>
FR_INLINE vec<int, N> dot4(vec<A, 4 * N> a, vec<B, 4 * N> b, vec<int, N> sums) {
#ifdef __CUDACC__
  return sums.generate([&](int i) {
    return dot4(vec<A, 4>{{a.words[i]}}, vec<B, 4>{{b.words[i]}}, sums.get(i));
  });
#else
  using Words = typename vec<int, N>::Lanes;
  using Halves = typename Simd<uint16_t, 2 * N>::Type;
  using SignedHalves = typename Simd<int16_t, 2 * N>::Type;
  Words total = sums.lanes;
#ifdef __AVX512VNNI__
  if constexpr (N >= 4 && is_signed<A> != is_signed<B>) {
    const Words left = Words(a.lanes), right = Words(b.lanes);
    asm("vpdpbusd %2, %1, %0"
        : "+v"(total)
        : "v"(is_signed<A> ? right : left), "v"(is_signed<A> ? left : right));
    return {total};
  }
#endif
  // The instruction that multiplies bytes saturates, so they are widened to 16 bits first.
  auto widened = [](auto bytes, int position) {
    const Halves raised = position ? Halves(bytes.lanes) : Halves(bytes.lanes) << 8;
    return is_signed<typename decltype(bytes)::Element> ? Halves(SignedHalves(raised) >> 8)
                                                        : raised >> 8;
  };
  auto add_pairs = [](Halves left, Halves right) {
#if defined(__AVX512BW__) || defined(__AVX2__)
    if constexpr (N >= 4 && sizeof(Words) <= avx_bytes) {
      asm("vpmaddwd %2, %1, %0" : "=v"(left) : "v"(left), "v"(right));
      return Words(left);
    }
#elif defined(__SSE2__)
    if constexpr (N == 4) {
      asm("pmaddwd %1, %0" : "+x"(left) : "x"(right));
      return Words(left);
    }
#endif
    // A product of two bytes fits 16 bits.
    using SignedWords = typename Simd<int, N>::Type;
    const Words products = Words(left * right);
    if constexpr (!is_signed<A> && !is_signed<B>) return (products & 0xffff) + (products >> 16);
    else return Words((SignedWords(products << 16) >> 16) + (SignedWords(products) >> 16));
  };
  return {total + add_pairs(widened(a, 0), widened(b, 0)) + add_pairs(widened(a, 1), widened(b, 1))};
#endif
}

// Two products of bytes saturate together, as x86 has it.
template <class A, class B, class Sum, int N>
FR_INLINE vec<Sum, N> dot2(vec<A, 2 * N> a, vec<B, 2 * N> b, vec<Sum, N> sums) {
#if defined(__AVX2__) && !defined(__CUDACC__)
  if constexpr (sizeof sums == avx_bytes) {
    typename vec<Sum, N>::Lanes total = sums.lanes, pairs;
    if constexpr (sizeof(A) == 1) {
      // With the addition in sight, GCC regroups a loop's sums and runs out of registers.
      asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+v"(total), "=&v"(pairs)
          : "v"(a.lanes), "v"(b.lanes));
      return {total};
    } else {
      asm("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(a.lanes), "v"(b.lanes));
      return {total + pairs};
    }
  }
#endif
  return sums.generate([&](int i) {
    auto product = [&](int lane) { return int(a.get(lane)) * int(b.get(lane)); };
    int pair = add(product(2 * i), product(2 * i + 1));
    if constexpr (sizeof(A) == 1) pair = pair > 32767 ? 32767 : pair < -32768 ? -32768 : pair;
    return add(sums.get(i), Sum(pair));
  });
}

}  // namespace fr
