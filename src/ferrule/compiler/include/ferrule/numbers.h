// Scalar types, conversions and arithmetic, with one meaning on the CPU and the GPU.
#pragma once

#ifdef __CUDACC__
#define FR_INLINE __device__ __forceinline__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
#else
#include <stdint.h>
#define FR_INLINE inline __attribute__((always_inline))
// For what unrolled kernels use hundreds of times, where inlining would make compiling slow.
#define FR_OUTLINE inline __attribute__((noinline))
#endif

// Narrow floats are only stored and converted: their arithmetic is done in float.
struct float16 { uint16_t bits; };
struct bfloat16 { uint16_t bits; };
struct float8_e4m3fn { uint8_t bits; };
struct float8_e5m2 { uint8_t bits; };
struct float8_e8m0fnu { uint8_t bits; };  // 2 ** (bits - 127), or NaN for 255.
struct float4_e2m1fn { uint8_t bits; };   // In the low half.

namespace fr {

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <bool Condition, class A, class B> struct Choose { using Type = A; };
template <class A, class B> struct Choose<false, A, B> { using Type = B; };
template <bool Condition, class A, class B> using If = typename Choose<Condition, A, B>::Type;

template <class T>
using Bits = If<sizeof(T) == 1, uint8_t,
                If<sizeof(T) == 2, uint16_t, If<sizeof(T) == 4, uint32_t, uint64_t>>>;
// Unsigned, and wide enough that C++ does not promote it to a signed int.
template <class T> using Wrapping = If<sizeof(T) <= 4, uint32_t, uint64_t>;

template <class T> constexpr int mantissa_bits = 0;
template <> inline constexpr int mantissa_bits<float16> = 10;
template <> inline constexpr int mantissa_bits<bfloat16> = 7;
template <> inline constexpr int mantissa_bits<float8_e4m3fn> = 3;
template <> inline constexpr int mantissa_bits<float8_e5m2> = 2;
template <> inline constexpr int mantissa_bits<float4_e2m1fn> = 1;
template <class T>
constexpr bool is_narrow_float = mantissa_bits<T> > 0 || is_same<T, float8_e8m0fnu>;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T>
constexpr bool is_signed =
    is_same<T, int8_t> || is_same<T, int16_t> || is_same<T, int32_t> || is_same<T, int64_t>;
template <class T> constexpr int width = is_same<T, float4_e2m1fn> ? 4 : 8 * sizeof(T);
template <class T> constexpr T highest = T(Bits<T>(~Bits<T>(0)) >> is_signed<T>);
template <class T> constexpr T lowest = T(~highest<T>);

template <class To, class From> FR_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

FR_INLINE float infinity() { return bit_cast<float>(0x7f800000u); }
FR_INLINE float nan() { return bit_cast<float>(0x7fc00000u); }

template <class T> constexpr int exponent_bias = (1 << (width<T> - mantissa_bits<T> - 2)) - 1;
// The bits of the first magnitude that is not finite.
template <class T>
constexpr uint32_t first_special = is_same<T, float8_e4m3fn>   ? 0x7f
                                   : is_same<T, float4_e2m1fn> ? 8
                                   : (2 * exponent_bias<T> + 1) << mantissa_bits<T>;

template <class T> FR_INLINE float widen(T value) {
  if constexpr (is_same<T, bfloat16>) return bit_cast<float>(uint32_t(value.bits) << 16);
#ifdef __CUDACC__
  if constexpr (is_same<T, float16>) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
  }
#endif
  constexpr int shift = 23 - mantissa_bits<T>;
  constexpr uint32_t rebias = uint32_t(127 - exponent_bias<T>) << 23;
  uint32_t sign = uint32_t(value.bits) >> (width<T> - 1) << 31;
  uint32_t magnitude = value.bits & ((1u << (width<T> - 1)) - 1);
  uint32_t normal = (magnitude << shift) + rebias;
  // A subnormal is found by subtracting the leading 1 that a normal number would have.
  float leading_one = bit_cast<float>(rebias + (1u << 23));
  uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(normal + (1u << 23)) - leading_one);
  uint32_t bits = magnitude >= first_special<T>       ? normal | 0x7f800000u
                  : magnitude >> mantissa_bits<T> == 0 ? subnormal
                                                       : normal;
  return bit_cast<float>(sign | bits);
}

FR_INLINE float widen(float8_e8m0fnu value) {
  const uint32_t is_special = value.bits == 0 || value.bits == 255;  // A subnormal, or NaN.
  return bit_cast<float>(uint32_t(value.bits) << 23 | is_special << 22);
}

// Rounds to nearest, ties to even. The types of 8 and 4 bits saturate, as the hardware's conversion
// does. Like it, this makes a NaN the largest code, which in 4 bits is a number.
template <class T> FR_INLINE T narrow(float value) {
#ifdef __CUDACC__
  if constexpr (is_same<T, float16>) {
    T result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
  }
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, bfloat16>) {
    T result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
  }
#endif
#endif
  constexpr int shift = 23 - mantissa_bits<T>;
  constexpr uint32_t rebias = uint32_t(127 - exponent_bias<T>) << 23;
  constexpr uint32_t limit = first_special<T> - (sizeof(T) == 1);
  uint32_t sign = bit_cast<uint32_t>(value) >> 31 << (width<T> - 1);
  uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffffu;
  uint32_t bits = (magnitude - rebias + (1u << (shift - 1)) - 1 + (magnitude >> shift & 1)) >> shift;
  if constexpr (rebias != 0) {
    // Adding this power of two leaves a subnormal's bits, rounded, at the bottom of the sum.
    constexpr uint32_t aligner = rebias + (uint32_t(shift + 1) << 23);
    float sum = bit_cast<float>(magnitude) + bit_cast<float>(aligner);
    bits = magnitude < rebias + (1u << 23) ? bit_cast<uint32_t>(sum) - aligner : bits;
  }
  bits = sign | (bits < limit ? bits : limit);
  return T{Bits<T>(magnitude > 0x7f800000u ? (1u << (width<T> - 1)) - 1 : bits)};
}

// With no mantissa to be even, a tie goes up. What is negative becomes NaN.
template <> FR_INLINE float8_e8m0fnu narrow<float8_e8m0fnu>(float value) {
  if (!(value >= 0)) return {255};
  if (value < 0x1.8p-127f) return {0};
  const uint32_t exponent = (bit_cast<uint32_t>(value) + (1u << 22)) >> 23;
  return {uint8_t(exponent < 254 ? exponent : 254)};
}

// A float that rounds to any narrower type as `value` does: an inexact result is made odd.
template <class T> FR_INLINE float round_to_odd(T value) {
  if constexpr (is_same<T, float> || sizeof(T) <= 2) {
    return float(value);
  } else if constexpr (is_same<T, double>) {
    float rounded = float(value);
    if (double(rounded) == value || value != value) return rounded;
    bool went_outward = value > 0 ? rounded > value : rounded < value;
    return bit_cast<float>((bit_cast<uint32_t>(rounded) - went_outward) | 1);
  } else {
    if constexpr (sizeof(T) == 8) {
      bool is_exact_in_double = value >> 52 == 0 || value >> 52 == T(-1);
      if (!is_exact_in_double && value & 0xfff) value = (value & ~T(0xfff)) | 0x800;
    }
    return round_to_odd(double(value));
  }
}

// A float becomes an integer by truncation and saturation, and NaN becomes 0.
template <class To, class From> FR_INLINE To cast(From value) {
  if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (is_same<To, bool> && is_narrow_float<From>) {
    return is_same<From, float8_e8m0fnu> || (value.bits & ((1u << (width<From> - 1)) - 1)) != 0;
  } else if constexpr (is_narrow_float<From>) {
    return cast<To>(widen(value));
  } else if constexpr (is_narrow_float<To>) {
    return narrow<To>(round_to_odd(value));
  } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
#ifdef __CUDACC__
    if constexpr (is_same<From, float> && is_same<To, int>) return __float2int_rz(value);
#endif
    // Fractions leave here too, or GCC would turn a cast there and back into one that gives -0.
    if (!(value * value >= 1)) return 0;
    if (value >= From(highest<To>)) return highest<To>;
    return value <= From(lowest<To>) ? lowest<To> : To(value);
  } else {
    return To(value);
  }
}

template <class T> using Summand = If<is_float<T>, T, Wrapping<T>>;
template <class T> FR_INLINE T add(T a, T b) { return T(Summand<T>(a) + Summand<T>(b)); }
template <class T> FR_INLINE T sub(T a, T b) { return T(Summand<T>(a) - Summand<T>(b)); }
template <class T> FR_INLINE T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> FR_INLINE T negate(T a) { return sub(T(0), a); }

template <class T> FR_INLINE bool is_negative(T a) {
  if constexpr (is_signed<T>) return a < 0;
  else return false;
}
template <class T> FR_INLINE T truncdiv(T a, T b) {
  return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? negate(a) : T(a / b);
}
template <class T> FR_INLINE T truncmod(T a, T b) {
  return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}
#ifdef __CUDACC__
template <class T> FR_INLINE T floordiv(T a, T b) {
  return T(truncdiv(a, b) - (truncmod(a, b) != 0 && is_negative(a) != is_negative(b)));
}
template <class T> FR_INLINE T ceildiv(T a, T b) {
  return T(truncdiv(a, b) + (truncmod(a, b) != 0 && is_negative(a) == is_negative(b)));
}
template <class T> FR_INLINE T floormod(T a, T b) {
  T rest = truncmod(a, b);
  return rest != 0 && is_negative(rest) != is_negative(b) ? T(rest + b) : rest;
}
#else
// The same without branches. Host code that chooses among kernels has hundreds of divisions, and
// their branches would double the time that it takes to compile.
template <class T> struct Division {
  T quotient, rest;
  bool was_rounded_up;
  FR_INLINE Division(T a, T b) {
    const int flip = 2 * (is_signed<T> & (b == T(-1)));  // Dividing by 0 or -1 could trap.
    const T dividend = mul(a, T((b != 0) - flip)), divisor = T(b + (b == 0) + flip);
    quotient = T(dividend / divisor), rest = T(dividend % divisor);
    was_rounded_up = (rest != 0) & is_negative(T(rest ^ b));
  }
};
template <class T> FR_INLINE T floordiv(T a, T b) {
  const Division<T> division(a, b);
  return T(division.quotient - division.was_rounded_up);
}
template <class T> FR_INLINE T ceildiv(T a, T b) {
  const Division<T> division(a, b);
  return T(division.quotient + ((division.rest != 0) & !division.was_rounded_up));
}
template <class T> FR_INLINE T floormod(T a, T b) {
  const Division<T> division(a, b);
  return T(division.rest + b * division.was_rounded_up);
}
#endif
template <class T> FR_INLINE T shift_left(T a, T by) {
  return Bits<T>(by) < width<T> ? T(Wrapping<T>(a) << by) : T(0);
}
template <class T> FR_INLINE T shift_right(T a, T by) {
  return Bits<T>(by) < width<T> ? T(a >> by) : T(-is_negative(a));
}

// The length of Python's range(start, stop, step), and 0 for a step of 0.
template <class T> FR_INLINE Wrapping<T> trip_count(T start, T stop, T step) {
  using U = Wrapping<T>;
  if (is_negative(step)) return start > stop ? (U(start) - U(stop) - 1) / (0 - U(step)) + 1 : 0;
  return step != 0 && start < stop ? (U(stop) - U(start) - 1) / U(step) + 1 : 0;
}

// As on the GPU, a NaN loses to a number, and -0 is less than +0.
template <class T> FR_INLINE T min(T a, T b) {
  if constexpr (is_float<T>) {
#ifdef __CUDACC__
    return ::fmin(a, b);
#else
    T tie = bit_cast<T>(bit_cast<Bits<T>>(a) | bit_cast<Bits<T>>(b));
    return a == b ? tie : (a < b) | (b != b) ? a : b;
#endif
  } else {
    return a < b ? a : b;
  }
}
template <class T> FR_INLINE T max(T a, T b) {
  if constexpr (is_float<T>) {
#ifdef __CUDACC__
    return ::fmax(a, b);
#else
    T tie = bit_cast<T>(bit_cast<Bits<T>>(a) & bit_cast<Bits<T>>(b));
    return a == b ? tie : (a > b) | (b != b) ? a : b;
#endif
  } else {
    return a > b ? a : b;
  }
}
template <class T> FR_INLINE T abs(T a) { return is_negative(a) ? negate(a) : a; }

#ifdef __CUDACC__
FR_INLINE float abs(float a) { return ::fabsf(a); }
FR_INLINE double abs(double a) { return ::fabs(a); }
FR_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
FR_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
template <class T> FR_INLINE int popcount(T a) {
  return sizeof(T) == 8 ? __popcll(Bits<T>(a)) : __popc(Bits<T>(a));
}
template <class T> FR_INLINE int clz(T a) {
  return sizeof(T) == 8 ? __clzll(Bits<T>(a)) : __clz(Bits<T>(a)) - (32 - width<T>);
}
template <class T> FR_INLINE int ctz(T a) {
  return a == 0 ? width<T> : (sizeof(T) == 8 ? __ffsll(a) : __ffs(a)) - 1;
}
#else
FR_INLINE float abs(float a) { return __builtin_fabsf(a); }
FR_INLINE double abs(double a) { return __builtin_fabs(a); }
FR_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FR_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
template <class T> FR_INLINE int popcount(T a) { return __builtin_popcountll(Bits<T>(a)); }
template <class T> FR_INLINE int clz(T a) {
  return a == 0 ? width<T> : __builtin_clzll(Bits<T>(a)) - (64 - width<T>);
}
template <class T> FR_INLINE int ctz(T a) { return a == 0 ? width<T> : __builtin_ctzll(a); }
#endif

// Within 2 ulp, and 0 where the result would be subnormal.
FR_INLINE float fast_exp2(float x) {
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  // Free of branches and calls, so that loops are vectorised.
  const float bounded = x < -127.f ? -127.f : x > 129.f ? 129.f : x;
  const float shifted = bounded + 0x1.8p23f, fraction = bounded - (shifted - 0x1.8p23f);
  constexpr float series[] = {1.5252734e-5f, 1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f,
                              5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.f};
  float power = 0;
#pragma GCC unroll 8
  for (float term : series) power = power * fraction + term;
  const float result = bit_cast<float>(bit_cast<uint32_t>(power) + (bit_cast<uint32_t>(shifted) << 23));
  return x < -126.f ? 0.f : x < 128.f ? result : x * infinity();
#endif
}

FR_INLINE bool is_aligned(const void* pointer, int64_t bytes) {
  return uint64_t(pointer) % bytes == 0;
}
FR_INLINE bool is_within(const void* pointer, int64_t bytes, const void* start, int64_t capacity) {
  return bytes <= capacity && uint64_t(pointer) - uint64_t(start) <= uint64_t(capacity - bytes);
}

}  // namespace fr
