// Atomic updates. Each returns the value that was there before.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

template <class T> FR_INLINE T atomic_cas(T* address, T expected, T desired) {
#ifdef __CUDACC__
  using Word = If<sizeof(T) == 8, unsigned long long, Bits<T>>;
  return bit_cast<T>(atomicCAS((Word*)address, bit_cast<Word>(expected), bit_cast<Word>(desired)));
#else
  Bits<T> old = bit_cast<Bits<T>>(expected);
  __atomic_compare_exchange_n((Bits<T>*)address, &old, bit_cast<Bits<T>>(desired), false,
                              __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  return bit_cast<T>(old);
#endif
}

template <class T, class Function> FR_INLINE T atomic_update(T* address, Function change) {
  T old = bit_cast<T>(Bits<T>(*(volatile Bits<T>*)address));
  while (true) {
    T found = atomic_cas(address, old, change(old));
    if (bit_cast<Bits<T>>(found) == bit_cast<Bits<T>>(old)) return old;
    old = found;
  }
}

template <class T> FR_INLINE T atomic_add(T* address, T value) {
  if constexpr (is_narrow_float<T>) {
    return atomic_update(address, [&](T old) { return narrow<T>(widen(old) + widen(value)); });
  } else {
#ifdef __CUDACC__
    using Word = If<is_float<T> || sizeof(T) < 8, T, unsigned long long>;
    return T(atomicAdd((Word*)address, Word(value)));
#else
    if constexpr (is_float<T>) return atomic_update(address, [&](T old) { return old + value; });
    else return __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST);
#endif
  }
}

template <class T> FR_INLINE T atomic_exch(T* address, T value) {
#ifdef __CUDACC__
  using Word = If<sizeof(T) == 8, unsigned long long, unsigned>;
  if constexpr (sizeof(T) < 4) return atomic_update(address, [&](T) { return value; });
  else return bit_cast<T>(atomicExch((Word*)address, bit_cast<Word>(value)));
#else
  return bit_cast<T>(
      __atomic_exchange_n((Bits<T>*)address, bit_cast<Bits<T>>(value), __ATOMIC_SEQ_CST));
#endif
}

template <bool Larger, class T> FR_INLINE T atomic_extreme(T* address, T value) {
  auto extreme = [](auto a, auto b) { return Larger ? max(a, b) : min(a, b); };
  if constexpr (is_narrow_float<T>) {
    return atomic_update(address,
                         [&](T old) { return narrow<T>(extreme(widen(old), widen(value))); });
#ifdef __CUDACC__
  } else if constexpr (!is_float<T>) {
    using Word = If<sizeof(T) == 4, T, If<is_signed<T>, long long, unsigned long long>>;
    return Larger ? atomicMax((Word*)address, Word(value)) : atomicMin((Word*)address, Word(value));
#endif
  } else {
    return atomic_update(address, [&](T old) { return extreme(old, value); });
  }
}
template <class T> FR_INLINE T atomic_min(T* address, T value) {
  return atomic_extreme<false>(address, value);
}
template <class T> FR_INLINE T atomic_max(T* address, T value) {
  return atomic_extreme<true>(address, value);
}

#ifdef __CUDACC__
#define FR_ATOMIC_BITS(name, on_gpu, on_cpu)                         \
  template <class T> FR_INLINE T name(T* address, T value) {         \
    using Word = If<sizeof(T) == 8, unsigned long long, unsigned>;   \
    return T(on_gpu((Word*)address, Word(value)));                   \
  }
#else
#define FR_ATOMIC_BITS(name, on_gpu, on_cpu)                         \
  template <class T> FR_INLINE T name(T* address, T value) {         \
    return on_cpu(address, value, __ATOMIC_SEQ_CST);                 \
  }
#endif
FR_ATOMIC_BITS(atomic_and, atomicAnd, __atomic_fetch_and)
FR_ATOMIC_BITS(atomic_or, atomicOr, __atomic_fetch_or)
FR_ATOMIC_BITS(atomic_xor, atomicXor, __atomic_fetch_xor)
#undef FR_ATOMIC_BITS

}  // namespace fr
