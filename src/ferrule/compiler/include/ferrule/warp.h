// Shuffles and votes.
#pragma once

#include "ferrule/numbers.h"
#ifndef __CUDACC__
#include "ferrule/thread.h"
#endif

namespace fr {

enum class Shuffle { index, up, down, butterfly };

#ifdef __CUDACC__

template <Shuffle Mode, class T>
FR_INLINE T shuffle(uint32_t mask, T value, int operand, int group) {
  if constexpr (sizeof(T) == 8) {  // NVRTC would copy it to the words through local memory.
    uint64_t bits = bit_cast<uint64_t>(value);
    uint64_t high = shuffle<Mode>(mask, uint32_t(bits >> 32), operand, group);
    return bit_cast<T>(high << 32 | shuffle<Mode>(mask, uint32_t(bits), operand, group));
  }
  uint32_t words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (uint32_t& word : words) {
    if constexpr (Mode == Shuffle::index) word = __shfl_sync(mask, word, operand, group);
    if constexpr (Mode == Shuffle::up) word = __shfl_up_sync(mask, word, operand, group);
    if constexpr (Mode == Shuffle::down) word = __shfl_down_sync(mask, word, operand, group);
    if constexpr (Mode == Shuffle::butterfly) word = __shfl_xor_sync(mask, word, operand, group);
  }
  memcpy(&value, words, sizeof value);
  return value;
}

#else

template <class Payload, class Function>
FR_INLINE void for_each_lane(void* const* lanes, uint32_t present, Function visit) {
  for (; present; present &= present - 1) visit(*(Payload*)lanes[ctz(present)], ctz(present));
}

template <Shuffle Mode> FR_INLINE int source_lane(int lane, int operand, int group) {
  int first = lane & -group, last = first + group - 1;
  operand &= warp_size - 1;
  if (Mode == Shuffle::index) return first + (operand & (group - 1));
  if (Mode == Shuffle::up) return lane - operand >= first ? lane - operand : lane;
  int source = Mode == Shuffle::down ? lane + operand : lane ^ operand;
  return source <= last ? source : lane;
}

template <Shuffle Mode, class T>
FR_INLINE T shuffle(Thread& thread, uint32_t mask, T value, int operand, int group) {
  struct Exchange {
    T offered, received;
    int source;
  } mine{value, value, source_lane<Mode>(thread.lane(), operand, group) & (warp_size - 1)};
  thread.converge(mask, &mine, [](void* const* lanes, uint32_t present) {
    for_each_lane<Exchange>(lanes, present, [&](Exchange& lane, int) {
      if (present >> lane.source & 1) lane.received = ((Exchange*)lanes[lane.source])->offered;
    });
  });
  return mine.received;
}

inline uint32_t ballot(Thread& thread, uint32_t mask, bool vote) {
  uint32_t mine = vote;
  thread.converge(mask, &mine, [](void* const* lanes, uint32_t present) {
    uint32_t votes = 0;
    for_each_lane<uint32_t>(lanes, present, [&](uint32_t& vote, int lane) { votes |= vote << lane; });
    for_each_lane<uint32_t>(lanes, present, [&](uint32_t& vote, int) { vote = votes; });
  });
  return mine;
}

template <class T, class Function>
FR_INLINE T reduce_lanes(Thread& thread, uint32_t mask, T value, Function combine) {
  struct Share {
    T value;
    Function* combine;
  } mine{value, &combine};
  thread.converge(mask, &mine, [](void* const* lanes, uint32_t present) {
    T total = ((Share*)lanes[ctz(present)])->value;
    for_each_lane<Share>(lanes, present & (present - 1),
                         [&](Share& lane, int) { total = (*lane.combine)(total, lane.value); });
    for_each_lane<Share>(lanes, present, [&](Share& lane, int) { lane.value = total; });
  });
  return mine.value;
}

// The lanes that reach the same `place` before this one has its next turn.
inline uint32_t active_mask(Thread& thread, int place) {
  struct Arrival {
    int place;
    uint32_t mask;
  };
  static thread_local Arrival block[1024];
  Arrival &mine = block[thread.flat_index], *warp = &mine - thread.lane();
  mine.place = place;
  thread.yield();
  if (mine.place == 0) return mine.mask;
  uint32_t mask = 0;
  for (int lane = 0; lane < warp_size; ++lane) mask |= uint32_t(warp[lane].place == place) << lane;
  for (uint32_t rest = mask; rest; rest &= rest - 1) warp[ctz(rest)] = {0, mask};
  return mask;
}

#endif

}  // namespace fr
