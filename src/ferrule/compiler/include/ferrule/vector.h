// Vectors of numbers: one wide access on the GPU, and SIMD registers on the CPU.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

#ifdef __CUDACC__

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) vec {
  using Element = T;
  // Narrow lanes stay packed in words, or the compiler would give each a register of its own.
  static constexpr int lanes_per_word = sizeof(T) < 4 && sizeof(T) * N >= 4 ? 4 / sizeof(T) : 1;
  If<lanes_per_word == 1, T, uint32_t> words[N / lanes_per_word];

  FR_INLINE T get(int lane) const {
    if constexpr (lanes_per_word == 1) return words[lane];
    else return bit_cast<T>(Bits<T>(words[lane / lanes_per_word] >> shift_of(lane)));
  }
  template <class Function> static FR_INLINE vec generate(Function lane_value) {
    vec result{};
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      T value = lane_value(lane);
      if constexpr (lanes_per_word == 1) result.words[lane] = value;
      else result.words[lane / lanes_per_word] |= uint32_t(bit_cast<Bits<T>>(value)) << shift_of(lane);
    }
    return result;
  }
  template <class... Lanes> static FR_INLINE vec of(Lanes... values) {
    const T lanes[N] = {values...};
    return generate([&](int lane) { return lanes[lane]; });
  }
  static FR_INLINE vec broadcast(T value) {
    return generate([&](int) { return value; });
  }
  static FR_INLINE int shift_of(int lane) { return lane % lanes_per_word * width<T>; }
};

#define FR_VECTOR_OPERATOR(symbol)                                                      \
  template <class T, int N> FR_INLINE vec<T, N> operator symbol(vec<T, N> a, vec<T, N> b) { \
    using Wide = If<is_float<T>, T, Wrapping<T>>;                                       \
    return a.generate([&](int i) { return T(Wide(a.get(i)) symbol Wide(b.get(i))); }); \
  }

#else

template <class T, int N> struct Simd { typedef T Type __attribute__((vector_size(sizeof(T) * N))); };

// Packed, so that no access needs more alignment than it has.
template <class T, int N> struct __attribute__((packed, may_alias)) vec {
  using Element = T;
  // Integers are held unsigned, which makes their arithmetic wrap.
  using Lane = If<is_float<T>, T, Bits<T>>;
  using Lanes = typename Simd<Lane, N>::Type;
  Lanes lanes;

  FR_INLINE T get(int lane) const { return bit_cast<T>(Lane(lanes[lane])); }
  template <class Function> static FR_INLINE vec generate(Function lane_value) {
    Lanes result;
#pragma GCC unroll 64
    for (int lane = 0; lane < N; ++lane) result[lane] = bit_cast<Lane>(T(lane_value(lane)));
    return {result};
  }
  template <class... Values> static FR_INLINE vec of(Values... values) {
    return {Lanes{bit_cast<Lane>(T(values))...}};
  }
  // Subtracting zero, unlike adding it, keeps the sign of -0.
  static FR_INLINE vec broadcast(T value) { return {bit_cast<Lane>(value) - Lanes{}}; }
};

#define FR_VECTOR_OPERATOR(symbol)                                                      \
  template <class T, int N> FR_INLINE vec<T, N> operator symbol(vec<T, N> a, vec<T, N> b) { \
    return {a.lanes symbol b.lanes};                                                    \
  }

#endif

// Two lanes share a byte, and the even one has its low half.
template <int N> struct vec<float4_e2m1fn, N> {
  using Element = float4_e2m1fn;
  using Word = If<N == 2, uint8_t, If<N == 4, uint16_t, uint32_t>>;
  Word words[(N + 7) / 8];

  FR_INLINE Element get(int lane) const { return {uint8_t(words[lane / 8] >> lane % 8 * 4 & 15)}; }
  template <class Function> static FR_INLINE vec generate(Function lane_value) {
    vec result{};
    for (int lane = 0; lane < N; ++lane)
      result.words[lane / 8] |= (lane_value(lane).bits & 15u) << lane % 8 * 4;
    return result;
  }
  template <class... Lanes> static FR_INLINE vec of(Lanes... values) {
    const Element lanes[N] = {values...};
    return generate([&](int lane) { return lanes[lane]; });
  }
  static FR_INLINE vec broadcast(Element value) {
    return generate([&](int) { return value; });
  }
};

FR_VECTOR_OPERATOR(+)
FR_VECTOR_OPERATOR(-)
FR_VECTOR_OPERATOR(*)
FR_VECTOR_OPERATOR(&)
FR_VECTOR_OPERATOR(|)
FR_VECTOR_OPERATOR(^)
#undef FR_VECTOR_OPERATOR

template <class T, int N, class Index> FR_INLINE T lane(vec<T, N> vector, Index index) {
  return vector.get(int(index) & (N - 1));
}

template <class To, class From, int N> FR_INLINE To cast(vec<From, N> from) {
  using T = typename To::Element;
#if defined(__AVX2__) && !defined(__clang__)
  // GCC widens bytes in several steps where one instruction would do.
  if constexpr (sizeof(From) == 1 && !is_narrow_float<From> && !is_same<From, bool> &&
                sizeof(T) == 4 && (N == 8 || N * 32 == __BIGGEST_ALIGNMENT__ * 8)) {
    typename Simd<int, N>::Type wide;
    if constexpr (N == 8) {
      auto bytes = bit_cast<double>(from);
      if constexpr (is_signed<From>) asm("vpmovsxbd %1, %0" : "=x"(wide) : "xm"(bytes));
      else asm("vpmovzxbd %1, %0" : "=x"(wide) : "xm"(bytes));
    } else {
      typename vec<From, N>::Lanes bytes = from.lanes;
      if constexpr (is_signed<From>) asm("vpmovsxbd %1, %0" : "=v"(wide) : "vm"(bytes));
      else asm("vpmovzxbd %1, %0" : "=v"(wide) : "vm"(bytes));
    }
    return {__builtin_convertvector(wide, typename To::Lanes)};
  }
#endif
  return To::generate([&](int i) { return cast<T>(from.get(i)); });
}

template <class T, int N> FR_INLINE vec<T, N> fma(vec<T, N> a, vec<T, N> b, vec<T, N> c) {
#if defined(__FMA__) && !defined(__clang__)
  // GCC does not always gather the lanes below back into one instruction.
  if constexpr (is_same<T, float> && (N == 8 || N * 32 == __BIGGEST_ALIGNMENT__ * 8)) {
    typename vec<T, N>::Lanes left = a.lanes, right = b.lanes, sum = c.lanes;
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return {sum};
  }
#endif
  return a.generate([&](int i) { return fma(a.get(i), b.get(i), c.get(i)); });
}

}  // namespace fr
