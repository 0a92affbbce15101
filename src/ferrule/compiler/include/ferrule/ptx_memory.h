// PTX's loads, stores, atomics and copies, emulated on the CPU.
#pragma once

#include "ferrule/atomics.h"
#include "ferrule/ptx_floats.h"

namespace fr {

// `Element` is what memory holds for each register. Any ordering is served by the strongest.
template <class Element, bool Ordered, class... Registers>
FR_INLINE void load(const void* address, Registers&... registers) {
  const Element* next = (const Element*)address;
  auto take = [&](auto& target) {
    Element element = Ordered ? __atomic_load_n(next++, __ATOMIC_SEQ_CST) : *next++;
    if constexpr (sizeof element == sizeof target) __builtin_memcpy(&target, &element, sizeof element);
    else target = element;
  };
  (take(registers), ...);
}

template <class Element, bool Ordered, class... Registers>
FR_INLINE void store(void* address, Registers... registers) {
  Element* next = (Element*)address;
  auto put = [&](Element element) {
    if constexpr (Ordered) __atomic_store_n(next++, element, __ATOMIC_SEQ_CST);
    else *next++ = element;
  };
  (put(Element(bit_cast<Bits<Registers>>(registers))), ...);
}

// An instruction's type, not the pointer's, says what lies at an address.
template <class T> FR_INLINE T* as_pointer_to(T, void* address) { return (T*)address; }

FR_INLINE uint32_t atomic_inc(uint32_t* address, uint32_t limit) {
  return atomic_update(address, [&](uint32_t old) { return old >= limit ? 0 : old + 1; });
}

FR_INLINE uint32_t atomic_dec(uint32_t* address, uint32_t limit) {
  return atomic_update(address, [&](uint32_t old) { return !old || old > limit ? limit : old - 1; });
}

template <class T, class Word> FR_INLINE Word atomic_add_halves(Word* address, Word halves) {
  return atomic_update(address, [&](Word old) { return on_halves<T, HalfOp::add>(old, halves); });
}

// Copies the first `available` bytes, and fills the rest of `size` with zeros.
FR_OUTLINE void copy_or_zero(void* to, const void* from, uint32_t size, uint32_t available) {
  if (available >= size) return (void)__builtin_memcpy(to, from, size);
  __builtin_memset(to, 0, size);
  if (available) __builtin_memcpy(to, from, available);
}

}  // namespace fr
