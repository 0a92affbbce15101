// What the checker remembers about memory. Only pages that are touched have a shadow.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "ferrule/numbers.h"

namespace fr::check {

// An access by some lanes of one warp.
struct Record {
  // The time of an asynchronous write that has not been waited for, which no clock ever passes.
  static constexpr uint32_t unfinished = ~0u;

  uint32_t block, time;
  uint32_t lanes;                // 0 for no access at all.
  uint32_t site : 24, warp : 7;  // Past the block's own warps come its agents.
  uint32_t is_echo : 1;  // A store of the value that a concurrent store had already put there.
};

// Records, oldest first. Most cells have no more than one, which needs no allocation.
class Records {
 public:
  Records() = default;
  Records(const Records& other) { *this = other; }
  Records& operator=(const Records& other) {
    clear();
    for (const Record& record : other) push(record);
    return *this;
  }
  ~Records() {
    if (capacity_ > 1) delete[] many_;
  }

  Record* begin() const { return capacity_ > 1 ? many_ : const_cast<Record*>(&one_); }
  Record* end() const { return begin() + count_; }
  int size() const { return count_; }
  int capacity() const { return capacity_; }
  void clear() { count_ = 0; }
  void truncate(Record* last) { count_ = last - begin(); }
  void push(const Record& record) {
    if (count_ == capacity_) grow();
    begin()[count_++] = record;
  }
  void grow() {
    Record* larger = new Record[2 * capacity_];
    __builtin_memcpy(larger, begin(), count_ * sizeof(Record));
    if (capacity_ > 1) delete[] many_;
    many_ = larger;
    capacity_ *= 2;
  }

 private:
  union {
    Record one_;
    Record* many_;
  };
  int count_ = 0, capacity_ = 1;
};

// The history of some adjacent bytes that have always been accessed together.
struct Cell {
  Record store{};      // The last plain store.
  Records since;       // The reads, atomics and echoes after it.
  uint32_t kinds = 0;  // Of those, so that most accesses need not look at them.
};

struct Page {
  static constexpr int bytes = 256;

  uint64_t set[bytes / 64] = {};  // A bit for each byte that has been given a value.
  std::vector<Cell> cells;
  int cell_bits = 0;  // A cell starts as wide as the first access, and splits for narrower ones.

  // These take a run of bytes that lies within 64 aligned ones.
  static uint64_t mask(uint64_t address, int count) {
    return ~uint64_t(0) >> (64 - count) << address % 64;
  }
  uint64_t& word(uint64_t address) { return set[address % bytes / 64]; }

  Cell* cells_at(uint64_t address, int count) {
    int wanted = ctz(uint32_t(address | count | 16));
    if (cells.empty() || wanted < cell_bits) {
      std::vector<Cell> finer(bytes >> wanted);
      for (size_t i = 0; !cells.empty() && i < finer.size(); ++i)
        finer[i] = cells[i >> (cell_bits - wanted)];
      cells.swap(finer);
      cell_bits = wanted;
    }
    return &cells[address % bytes >> cell_bits];
  }
};

class Shadow {
 public:
  Page& page(uint64_t address) {
    const uint64_t number = address / Page::bytes;
    Recent& recent = recent_[number % recent_count];
    if (!recent.page || recent.number != number) recent = {number, &pages_[number]};
    return *recent.page;
  }

  void forget_accesses() {
    for (auto& [number, page] : pages_) page.cells = std::vector<Cell>();
  }

  // Keeps the memory, which the next block is likely to need again.
  void reset() {
    for (auto& [number, page] : pages_) {
      for (uint64_t& word : page.set) word = 0;
      for (Cell& cell : page.cells) cell.store = {}, cell.since.clear(), cell.kinds = 0;
    }
  }

  // Workspace is handed out in whole pages.
  void unset(uint64_t start, uint64_t bytes) {
    for (auto& [number, page] : pages_)
      if (number * Page::bytes - start < bytes)
        for (uint64_t& word : page.set) word = 0;
  }

 private:
  struct Recent {
    uint64_t number;
    Page* page;
  };
  static constexpr int recent_count = 2048;

  std::unordered_map<uint64_t, Page> pages_;
  Recent recent_[recent_count] = {};
};

}  // namespace fr::check
