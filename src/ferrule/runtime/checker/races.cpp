// Happens-before: two accesses race if one writes, they are not both atomic, and no chain of
// barriers, fences and atomics leads from one to the other.
#include <algorithm>

#include "checker.h"

namespace fr::check {
namespace {

enum Kind : uint32_t {
  plain_read = 1,
  plain_write = 2,
  atomic_read = 4,
  atomic_write = 8,
  scoped = 16,
};

// Of the blocks that have ended, a cell keeps this many of the first records and of the last.
constexpr int foreign_records = 8;

uint32_t kind_of(uint32_t traits) {
  if (!(traits & atomic)) return traits & writes ? plain_write : plain_read;
  return (traits & writes ? atomic_write : atomic_read) | (traits & block_scoped ? scoped : 0);
}

// The kinds of access that must be ordered before one of this kind.
uint32_t rivals_of(uint32_t kind, bool is_in_reach) {
  const uint32_t all = kind & (plain_write | atomic_write)
                           ? plain_read | plain_write | atomic_read | atomic_write
                           : plain_write | atomic_write;
  const bool is_atomic = kind & (atomic_read | atomic_write);
  return is_atomic && is_in_reach ? all & (plain_read | plain_write) : all;
}

class History {
 public:
  History(Checker& checker, ThreadState& me, const Access& access, uint32_t traits, Record author)
      : checker_(checker),
        me_(me),
        access_(access),
        author_(author),
        traits_(traits),
        kind_(kind_of(traits)) {}

  void add_to(Cell& cell, bool keeps_value) {
    Record record = author_;
    const bool follows_store = !unordered(cell.store);
    if (kind_ == plain_write && keeps_value && (!follows_store || has_echo(cell, false))) {
      record.is_echo = true;
      return append(cell, record);
    }
    // After any one of several stores of the same value, that value is there to be read.
    if (!follows_store && (traits_ & writes || !has_echo(cell, true))) race(cell.store);
    if (cell.kinds & rivals_of(kind_, !((cell.kinds | kind_) & scoped))) check_since_store(cell);
    if (kind_ != plain_write) return append(cell, record);
    if (traits_ & asynchronous) record.time = Record::unfinished;
    cell.store = record;
    cell.since.clear();
    cell.kinds = 0;
  }

 private:
  // The lanes whose access does not happen before this one.
  uint32_t unordered(const Record& record) const {
    uint32_t lanes = record.lanes;
    if (record.block == checker_.block && record.time != Record::unfinished &&
        record.warp < checker_.warps) {
      if (record.time < checker_.floor) return 0;
      if (record.warp == me_.warp()) lanes &= ~me_.lane_bit();
    }
    if (!lanes) return 0;
    const uint64_t warp = uint64_t(record.block) * checker_.agents + record.warp;
    return lanes & ~me_.knowledge.seen.known(warp, lanes, record.time);
  }

  [[noreturn]] void race(Record earlier) const {
    earlier.lanes = unordered(earlier);
    report_race(checker_, me_, access_, earlier);
  }

  bool has_echo(const Cell& cell, bool is_ordered) const {
    if (!(cell.kinds & plain_write)) return false;
    return std::any_of(cell.since.begin(), cell.since.end(), [&](const Record& record) {
      return record.is_echo && unordered(record) != (is_ordered ? record.lanes : 0);
    });
  }

  void check_since_store(const Cell& cell) const {
    // An atomic read that precedes this access has observed the atomic writes before it.
    bool are_writes_observed = false;
    for (const Record* record = cell.since.end(); record-- != cell.since.begin();) {
      const uint32_t traits = checker_.sites[record->site].traits, kind = kind_of(traits);
      const bool is_in_reach = record->block == checker_.block || !((kind | kind_) & scoped);
      const uint32_t lanes = unordered(*record);
      if ((traits & (atomic | reads | unobserved)) == (atomic | reads) && lanes != record->lanes)
        are_writes_observed |= !(kind & scoped) || access_.region->space == Space::shared;
      if (!lanes || !(kind & rivals_of(kind_, is_in_reach))) continue;
      if (kind & atomic_write && are_writes_observed && is_in_reach) continue;
      if (record->is_echo && !(traits_ & writes)) continue;
      race(*record);
    }
  }

  void append(Cell& cell, const Record& record) const {
    Records& records = cell.since;
    cell.kinds |= kind_;
    if (records.size()) {
      Record& last = records.end()[-1];
      if (last.site == record.site && last.warp == record.warp && last.time == record.time &&
          last.block == record.block) {
        last.lanes |= record.lanes;
        return;
      }
    }
    if (records.size() == records.capacity()) {
      prune(records);
      if (2 * records.size() > records.capacity()) records.grow();
    }
    records.push(record);
  }

  // Drops what a later access by the same thread stands for, and most of what ended blocks did.
  void prune(Records& records) const {
    uint32_t covered[128][4];
    __builtin_memset(covered, 0, checker_.agents * sizeof *covered);
    int foreign = 0;
    for (Record* record = records.end(); record-- != records.begin();) {
      if (record->block == checker_.block) {
        uint32_t& later = covered[record->warp][ctz(kind_of(checker_.sites[record->site].traits))];
        later |= std::exchange(record->lanes, record->lanes & ~later);
      } else if (++foreign > foreign_records && record - records.begin() >= foreign_records) {
        record->lanes = 0;
      }
    }
    records.truncate(
        std::remove_if(records.begin(), records.end(), [](Record& r) { return !r.lanes; }));
  }

  Checker& checker_;
  ThreadState& me_;
  const Access& access_;
  const Record author_;
  const uint32_t traits_, kind_;
};

template <class Visit>
FR_INLINE void for_each_cell(Checker& checker, const Access& access, Visit visit) {
  Shadow& shadow = checker.shadow(*access.region);
  for (uint64_t at = access.address, end = at + access.bytes; at < end;) {
    const int count = min<uint64_t>(end - at, Page::bytes - at % Page::bytes);
    Page& page = shadow.page(at);
    Cell* cell = page.cells_at(at, count);
    const int first = at - access.address, bytes = 1 << page.cell_bits;
    for (int i = 0; i < count >> page.cell_bits; ++i) visit(cell[i], first + i * bytes, bytes);
    at += count;
  }
}

auto& publications(Checker& checker, const Access& access) {
  const bool is_shared = access.region->space == Space::shared;
  return is_shared ? checker.shared_publications : checker.global_publications;
}

void observe(Checker& checker, ThreadState& me, const Access& access, uint32_t traits) {
  auto& all = publications(checker, access);
  auto found = all.find(access.address);
  if (found == all.end()) return;
  ScopedClocks clocks = found->second.clocks;
  if (found->second.block != checker.block) clocks.block = {};
  if (traits & block_scoped) clocks.device = {};
  if (!(traits & acquires)) return me.knowledge.observed.join(clocks);
  me.knowledge.seen.join(clocks.device);
  me.knowledge.seen.join(clocks.block);
}

void publish(Checker& checker, ThreadState& me, const Access& access, uint32_t traits) {
  auto& all = publications(checker, access);
  // An update passes on what earlier ones published, and a store starts afresh.
  if (!(traits & reads) && !all.empty()) all.erase(access.address);
  if (!(traits & atomic)) return;
  ScopedClocks clocks = me.knowledge.fenced;
  if (traits & releases) clocks.device = clocks.block = checker.release(me);
  if (traits & block_scoped) clocks.device = {};
  if (!clocks.block) return;
  Publication& publication = all[access.address];
  if (std::exchange(publication.block, checker.block) != checker.block)
    publication.clocks.block = {};
  publication.clocks.join(clocks);
}

}  // namespace

void record_access(Checker& checker, ThreadState& me, const Access& access, const void* other) {
  const uint32_t traits = checker.sites[access.site].traits;
  if (traits & atomic && traits & reads) observe(checker, me, access, traits);
  History history(
      checker, me, access, traits,
      {checker.block, me.time, me.lane_bit(), uint32_t(access.site), uint32_t(me.warp())});
  // Part of a vector may repeat another thread's store, while the rest of it is new.
  for_each_cell(checker, access, [&](Cell& cell, int at, int bytes) {
    const char* held = (const char*)access.address + at;
    history.add_to(cell, !other || !__builtin_memcmp(held, (const char*)other + at, bytes));
  });
  if (traits & writes) publish(checker, me, access, traits);
}

void record_reported(Checker& checker, ThreadState& me, const Access& access, bool is_write,
                     Record author) {
  History history(checker, me, access, is_write ? writes : reads, author);
  for_each_cell(checker, access, [&](Cell& cell, int, int) {
    history.add_to(cell, false);
    const Record& store = cell.store;
    if (!is_write && store.warp < checker.warps &&
        !checker.knows(checker.cluster.proxy_fenced, store) &&
        access.region->space == Space::shared)
      report_unfenced(checker, me, access, store);
  });
}

void finish_copy(Checker& checker, ThreadState& me, const Access& access) {
  for_each_cell(checker, access, [&](Cell& cell, int, int) {
    Record& store = cell.store;
    if (store.time == Record::unfinished && store.warp == me.warp() && store.lanes == me.lane_bit())
      store.time = me.time;
  });
}

void fence(Thread& thread, bool is_block_scoped) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    Knowledge& knowledge = me.knowledge;
    knowledge.seen.join(knowledge.observed.block);
    if (!is_block_scoped) knowledge.seen.join(knowledge.observed.device);
    const Clock everything = checker.release(me);
    knowledge.fenced.block.join(everything);
    if (!is_block_scoped) knowledge.fenced.device.join(everything);
  });
}

}  // namespace fr::check
