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

}  // namespace fr
