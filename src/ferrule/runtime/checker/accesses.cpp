// Whether an access is in bounds, aligned, and reads only what has been set.
#include <string.h>

#include "checker.h"

namespace fr::check {
namespace {

constexpr int widest_access = 16;

// Each block of the cluster has a shared region at the same offset.
Region& in_block_of(const Checker& checker, Region& region, uint64_t address) {
  const ClusterState& cluster = checker.cluster;
  if (region.space == Space::shared && cluster.rank_at(address) < cluster.members.size())
    region.start +=
        (cluster.rank_at(address) - cluster.rank_at(region.start)) * shared_region_bytes;
  return region;
}

Region* find_region(Checker& checker, ThreadState& me, const Access& access) {
  const int origin = checker.sites[access.site].origin;
  if (origin != unknown_origin) {
    Region& region = checker.regions[origin];
    return region.space == Space::local ? &me.locals[region.start]
                                        : &in_block_of(checker, region, access.address);
  }
  // A variable that has gone may have lain where an array does now, so arrays come first.
  for (bool is_variable : {false, true})
    for (Region& region : me.locals)
      if (region.starts_set == is_variable && region.holds(access.address, access.bytes))
        return &region;
  for (Region& region : checker.regions)
    if (region.space != Space::local &&
        in_block_of(checker, region, access.address).holds(access.address, access.bytes))
      return &region;
  return nullptr;
}

FR_INLINE Access locate(Checker& checker, ThreadState& me, int number, const void* data,
                        const int64_t* axes, int bytes) {
  const Site& site = checker.sites[number];
  Access access{number, axes, uint64_t(data), bytes};
  for (int axis = 0; axis < site.rank; ++axis) {
    const int64_t index = axes[3 * axis], extent = axes[3 * axis + 1];
    if (index < 0 || index > extent - (axis == site.rank - 1 ? site.width : 1))
      report_index(checker, me, access, axis);
    access.address += uint64_t(index) * axes[3 * axis + 2] * site.element_bytes;
  }
  access.region = find_region(checker, me, access);
  if (!access.region || !access.region->holds(access.address, bytes))
    report_outside(checker, me, access);
  const int needed = min(site.bytes, widest_access);
  if (access.address & (needed - 1) || access.region->align < needed)
    report_misaligned(checker, me, access, needed);
  if (!me.knowledge.follows_grid && access.region->space == Space::global &&
      !access.region->is_constant)
    report_early(checker, me, access);
  if (access.region->space == Space::shared && checker.cluster.members.size() > 1)
    note_visit(checker, me, access.address, number);
  return access;
}

// Tells whether all the bytes had been set, and with `Sets` marks them.
template <bool Sets>
FR_INLINE bool were_set(Checker& checker, const Access& access) {
  Region& region = *access.region;
  if (region.starts_set) return true;
  bool all = true;
  if (region.space == Space::local) {
    uint8_t* set = &static_cast<LocalRegion&>(region).set[access.address - region.start];
    for (int i = 0; i < access.bytes; ++i) all &= set[i];
    if (Sets && !all) memset(set, 1, access.bytes);
    return all;
  }
  for (int done = 0; done < access.bytes; done += widest_access) {
    const uint64_t address = access.address + done;
    const uint64_t mask = Page::mask(address, min(access.bytes - done, widest_access));
    uint64_t& word = checker.shadow(region).page(address).word(address);
    all &= (word & mask) == mask;
    if (Sets) word |= mask;
  }
  return all;
}

FR_INLINE void check_is_set(Checker& checker, ThreadState& me, const Access& access) {
  if (!were_set<false>(checker, access)) report_unset(checker, me, access);
}

FR_INLINE void read(Checker& checker, ThreadState& me, const Access& access) {
  if (access.region->space == Space::local && (me.is_issuing || !me.held.empty()))
    check_register(checker, me, access, false);
  if (access.region->is_tracked) record_access(checker, me, access, nullptr);
  check_is_set(checker, me, access);
}

// `other` is the value that memory does not hold: the new one before, or the old one after.
FR_INLINE void write(Checker& checker, ThreadState& me, const Access& access, const void* other) {
  if (access.region->space == Space::local && !me.held.empty())
    check_register(checker, me, access, true);
  checker.changes += memcmp((void*)access.address, other, access.bytes) != 0;
  were_set<true>(checker, access);
  if (access.region->is_tracked) record_access(checker, me, access, other);
}

// Host code goes on to its next launch after a finding, and meanwhile uses this.
void* harmless_memory() {
  alignas(64) static thread_local char memory[512];
  return memory;
}

}  // namespace

Space check_reported(Checker& checker, ThreadState& me, const void* address, uint32_t bytes,
                     bool writes, Record author) {
  Access access{me.site, nullptr, uint64_t(address), int(bytes)};
  access.region = find_region(checker, me, access);
  if (!access.region) report_outside(checker, me, access);
  if (!me.knowledge.follows_grid && access.region->space == Space::global &&
      !access.region->is_constant)
    report_early(checker, me, access);
  if (access.region->is_tracked) record_reported(checker, me, access, writes, author);
  // A copy may carry padding that was never set, but every factor of a product counts.
  if (writes)
    were_set<true>(checker, access);
  else if (author.warp == checker.product_warp())
    check_is_set(checker, me, access);
  return access.region->space;
}

void declare_shared(Thread& thread, int origin, void* data, int64_t bytes, int align) {
  Checker& checker = Checker::of(thread);
  const uint64_t size = bytes < 0 ? checker.shape->dynamic_shared_bytes : bytes;
  checker.regions[origin] = {Space::shared, uint64_t(data), size, align, false, true};
}

void declare_local(Thread& thread, int origin, void* data, int64_t bytes, bool is_set) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    Region& place = checker.regions[origin];
    if (place.space != Space::local) place = {Space::local, checker.local_count++};
    if (me.locals.size() <= place.start) me.locals.resize(place.start + 1);
    LocalRegion& region = me.locals[place.start];
    static_cast<Region&>(region) = {Space::local, uint64_t(data), uint64_t(bytes), 16, is_set};
    if (!is_set) region.set.assign(bytes, 0);
    me.held.erase(me.held.lower_bound(region.start), me.held.lower_bound(region.start + bytes));
  });
}

void* check_load(Thread& thread, int site, const void* data, const int64_t* axes) {
  void* address = nullptr;
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    Access access = locate(checker, me, site, data, axes, checker.sites[site].bytes);
    read(checker, me, access);
    address = (void*)access.address;
  });
  return address ? address : harmless_memory();
}

void* check_store(Thread& thread, int site, const void* data, const int64_t* axes,
                  const void* value) {
  void* address = nullptr;
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    Access access = locate(checker, me, site, data, axes, checker.sites[site].bytes);
    write(checker, me, access, value);
    address = (void*)access.address;
  });
  return address ? address : harmless_memory();
}

void* open_access(Thread& thread, int number, const void* data, const int64_t* axes,
                  uint64_t most_bytes) {
  void* address = nullptr;
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    const Site& site = checker.sites[number];
    if (!most_bytes || thread.lane() >= site.lanes) return;
    Access access = locate(checker, me, number, data, axes, min<uint64_t>(site.bytes, most_bytes));
    address = (void*)access.address;
    if (!(site.traits & writes)) return read(checker, me, access);
    if (site.traits & reads) check_is_set(checker, me, access);
    if (me.open_count == int(me.open.size())) me.open.emplace_back();
    OpenAccess& open = me.open[me.open_count++];
    open.access = access;
    open.axes.assign(axes, axes + 3 * site.rank);
    open.before.assign((char*)address, (char*)address + access.bytes);
  });
  return address;
}

void close_accesses(Thread& thread) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    for (int i = 0, count = std::exchange(me.open_count, 0); i < count; ++i) {
      Access& access = me.open[i].access;
      access.axes = me.open[i].axes.data();
      write(checker, me, access, me.open[i].before.data());
      if (checker.sites[access.site].traits & asynchronous)
        me.copies.push_back({access, me.copy_group});
    }
  });
}

void wait_for_grid(Thread& thread) {
  Checker::of(thread).state(thread).knowledge.follows_grid = true;
}

void commit_copies(Thread& thread) { ++Checker::of(thread).state(thread).copy_group; }

void wait_copies(Thread& thread, int groups_left) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    auto next = me.copies.begin();
    for (; next != me.copies.end() && next->group < me.copy_group - groups_left; ++next)
      finish_copy(checker, me, next->access);
    me.copies.erase(me.copies.begin(), next);
  });
}

void unset_variable(Thread& thread, int site) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    report(checker, site, "uninitialised read",
           thread_and_block_text(checker, me.index) + " reads the variable `" +
               checker.sites[site].name + "`, which it has not assigned",
           "give it a value where it is declared");
  });
}

void zero_divisor(Thread& thread, int site) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    report(checker, site, "division by zero",
           thread_and_block_text(checker, me.index) + " divides an integer by zero",
           "test the divisor first");
  });
}

}  // namespace fr::check
