// The text of a finding.
#include "checker.h"

namespace fr::check {
namespace {

using std::string;
using std::to_string;

// Trailing axes of extent 1 are left out.
string position_text(int64_t flat, const int64_t (&extents)[3]) {
  if (extents[1] == 1 && extents[2] == 1) return to_string(flat);
  string text =
      "(" + to_string(flat % extents[0]) + ", " + to_string(flat / extents[0] % extents[1]);
  return text + (extents[2] == 1 ? "" : ", " + to_string(flat / extents[0] / extents[1])) + ")";
}

string block_text(const Checker& checker, uint32_t block) {
  return "block " + position_text(block, checker.shape->grid);
}

string listed(const Access& access, int rank, int which) {
  string text;
  for (int axis = 0; axis < rank; ++axis)
    text += (axis ? ", " : "") + to_string(access.axes[3 * axis + which]);
  return text;
}

const char* verb(uint32_t traits, bool is_past) {
  if (traits & asynchronous) return is_past ? "copied to" : "copies to";
  if (!(traits & atomic) && traits & writes) return is_past ? "wrote" : "writes";
  if (!(traits & atomic)) return is_past ? "read" : "reads";
  if (!(traits & writes)) return is_past ? "atomically read" : "atomically reads";
  if (!(traits & reads)) return is_past ? "atomically wrote" : "atomically writes";
  return is_past ? "atomically updated" : "atomically updates";
}

// Such as "thread 3 of block 0 writes tile[3, 0]".
string deed(const Checker& checker, const ThreadState& me, const Access& access) {
  const Site& site = checker.sites[access.site];
  if (!(site.traits & (reads | writes)))
    return thread_and_block_text(checker, me.index) + " has `" + site.name + "` touch " +
           (!access.region ? "memory"
                           : "byte " + to_string(access.address - access.region->start) +
                                 (access.region->space == Space::shared ? " of a shared buffer"
                                                                        : " of a tensor"));
  string text = thread_and_block_text(checker, me.index) + " " + verb(site.traits, false) + " ";
  if (site.bytes != site.element_bytes) text += to_string(access.bytes) + " bytes at ";
  if (site.rank) return text + site.name + "[" + listed(access, site.rank, 0) + "]";
  text = text + "`" + site.name + "`";
  if (site.element_bytes || !access.region) return text;
  return text + " (byte " + to_string(int64_t(access.address - access.region->start)) + ")";
}

string located(const Checker& checker, int number, const string& text) {
  const Site& site = checker.sites[number];
  return string(site.where) + ": " + text + "\n" + site.excerpt + (*site.excerpt ? "\n" : "");
}

string closing(const Checker& checker, const char* hint) {
  string text = string("hint: ") + hint;
  return checker.shape ? text + "\nin " + checker.shape->kernel : text;
}

const char* race_hint(const Checker& checker, const ThreadState& me, const Access& access,
                      const Record& earlier) {
  const uint32_t now = checker.sites[access.site].traits, then = checker.sites[earlier.site].traits;
  if (now & then & atomic) return "between blocks, an atomic needs the scope .gpu";
  if (earlier.block != checker.block && access.region->space == Space::shared)
    return "put T.cuda.cluster_sync() between them";
  if (earlier.block != checker.block)
    return "blocks run in any order: give each its own elements, use atomics, or pass the data "
           "through an atomic flag with T.cuda.thread_fence() on both sides";
  if (then & asynchronous)
    return "a wait covers only the thread's own copies: add a barrier after it";
  if (now & then & writes) return "let one thread write it, use atomics, or put a barrier between";
  return earlier.warp == me.warp() ? "put T.cuda.warp_sync() or T.cuda.cta_sync() between them"
                                   : "put T.cuda.cta_sync() between them";
}

}  // namespace

string thread_text(const Checker& checker, int index) {
  return "thread " + position_text(index, checker.shape->block);
}

string thread_and_block_text(const Checker& checker, int index) {
  if (!checker.shape) return "host code";
  return thread_text(checker, index) + " of " + block_text(checker, checker.block);
}

void report(const Checker& checker, int site, const char* kind, const string& problem,
            const char* hint, int other_site, const string& other) {
  string text = located(checker, site, kind + (": " + problem));
  if (other_site >= 0) text += located(checker, other_site, other);
  throw Finding{text + closing(checker, hint)};
}

void report_index(const Checker& checker, const ThreadState& me, const Access& access, int axis) {
  const int rank = checker.sites[access.site].rank;
  report(checker, access.site, "out of bounds",
         deed(checker, me, access) + ", but the shape is (" + listed(access, rank, 1) +
             (rank == 1 ? ",)" : ")"),
         ("guard the access, or correct the index along axis " + to_string(axis)).c_str());
}

void report_outside(const Checker& checker, const ThreadState& me, const Access& access) {
  const Region* region = access.region;
  report(
      checker, access.site, "out of bounds",
      deed(checker, me, access) +
          (region ? ", which starts at byte " + to_string(int64_t(access.address - region->start)) +
                        " of memory that has " + to_string(region->bytes) + " bytes"
                  : ", which is in none of the call's tensors or allocations"),
      "a view or a pointer must stay within the memory that it was made from");
}

void report_misaligned(const Checker& checker, const ThreadState& me, const Access& access,
                       int needed) {
  const int excess = access.address % needed;
  report(
      checker, access.site, "misaligned access",
      deed(checker, me, access) + ", which must be aligned to " + to_string(needed) +
          " bytes, but " +
          (excess ? "is " + to_string(excess) + " past a multiple"
                  : "its memory is aligned only to " + to_string(access.region->align)),
      excess ? "pad the rows, or use a narrower access here" : "allocate it with a larger align=");
}

void report_early(const Checker& checker, const ThreadState& me, const Access& access) {
  report(checker, access.site, "data race",
         deed(checker, me, access) + ", while the kernel before this one may still be running",
         "only constants can be read before T.ptx.griddepcontrol.wait()");
}

void report_unset(const Checker& checker, const ThreadState& me, const Access& access) {
  const Space space = access.region->space;
  report(checker, access.site, "uninitialised read",
         deed(checker, me, access) + ", which nothing has written",
         space == Space::local    ? "local memory starts with any contents: write it first"
         : space == Space::shared ? "shared memory starts with any contents; if another thread "
                                    "writes this, put a barrier between them"
                                  : "workspace and outputs arrive with any contents: write this "
                                    "first, in an earlier launch if other blocks use it");
}

void report_held(const Checker& checker, const ThreadState& me, const Access& access, int site) {
  report(checker, access.site, "unfinished wgmma", deed(checker, me, access),
         "commit the wgmma and wait for its group first", site,
         "while this may still be using that register");
}

void report_unfenced(const Checker& checker, const ThreadState& me, const Access& access,
                     Record store) {
  report(checker, access.site, "missing fence", deed(checker, me, access),
         "each thread that writes needs fence.proxy.async.shared::cta, before the barrier",
         store.site, "but TMA and the tensor cores may not see this store");
}

void report_race(const Checker& checker, const ThreadState& me, const Access& access,
                 Record earlier) {
  if (earlier.warp >= checker.warps)
    report_unfinished(checker, deed(checker, me, access), access.site, earlier);
  const string other = thread_text(checker, earlier.warp * warp_size + ctz(earlier.lanes)) +
                       " of " + block_text(checker, earlier.block);
  if (earlier.time == Record::unfinished)
    report(checker, access.site, "unfinished copy", deed(checker, me, access),
           "commit the copy's group, and wait for it with cp.async.wait_group first", earlier.site,
           "before " + other + " has waited for its copy to that place");
  report(checker, access.site, "data race", deed(checker, me, access),
         race_hint(checker, me, access, earlier), earlier.site,
         other + " " + verb(checker.sites[earlier.site].traits, true) +
             " it, and nothing orders the two");
}

string deadlock_text(const Checker& checker) {
  constexpr int most_places = 3;
  std::vector<int> counts(checker.threads.size());
  std::vector<const ThreadState*> firsts;
  for (const ThreadState& thread : checker.threads) {
    if (thread.stage >= ThreadState::returned) continue;
    size_t place = 0;
    while (place < firsts.size() && firsts[place]->site != thread.site) ++place;
    if (place == firsts.size()) firsts.push_back(&thread);
    ++counts[place];
  }
  string text;
  for (int place = 0; place < min<int>(firsts.size(), most_places); ++place) {
    const ThreadState& first = *firsts[place];
    string who = place ? "while " + thread_text(checker, first.index)
                       : "deadlock: " + thread_and_block_text(checker, first.index);
    who += counts[place] > 1 ? " and " + to_string(counts[place] - 1) + " more wait" : " waits";
    who = who + " for ever at `" + checker.sites[first.site].name + "`";
    if (first.stage == ThreadState::at_counted_barrier)
      who += ", which needs " + to_string(first.expected) + " threads";
    text += located(checker, first.site, who);
  }
  return text + closing(checker, "every thread that a barrier or a mask counts must reach it");
}

}  // namespace fr::check
