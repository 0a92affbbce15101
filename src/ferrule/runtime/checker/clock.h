// A vector clock over all the threads of a launch.
#pragma once

#include <utility>

#include "ferrule/thread.h"

namespace fr::check {

// For each thread, the time before which its accesses are known to have happened. A launch can have
// millions of threads, so this is a trie of warps whose nodes are shared between copies: copying is
// free, and joining costs only as much as two clocks differ.
class Clock {
 public:
  Clock() = default;
  Clock(const Clock& other) : node_(other.node_) {
    if (node_) ++node_->owners;
  }
  Clock& operator=(Clock other) {
    std::swap(node_, other.node_);
    return *this;
  }
  ~Clock() {
    if (node_ && !--node_->owners) destroy();
  }

  explicit operator bool() const { return node_; }
  bool is(const Clock& other) const { return node_ == other.node_; }

  // All the clocks of a launch have the height that its number of warps needs.
  static int height_for(uint64_t warps) {
    int height = 0;
    for (uint64_t last = warps - 1; last; last >>= branch_bits) ++height;
    return height;
  }

  // Those of the lanes whose access at `time` is known.
  uint32_t known(uint64_t warp, uint32_t lanes, uint32_t time) const {
    const Clock* at = this;
    while (at->node_ && at->node_->height) at = &at->child(warp);
    uint32_t found = 0;
    for (; at->node_ && lanes; lanes &= lanes - 1)
      found |= uint32_t(time < at->leaf().times[ctz(lanes)]) << ctz(lanes);
    return found;
  }

  void raise(int height, uint64_t warp, uint32_t lanes, uint32_t time) {
    own(height);
    if (height) return child(warp).raise(height - 1, warp, lanes, time);
    for (; lanes; lanes &= lanes - 1)
      leaf().times[ctz(lanes)] = max(leaf().times[ctz(lanes)], time);
  }

  void join(const Clock& other) {
    if (other.node_ && !is(other)) *this = joined(*this, other);
  }

 private:
  static constexpr int branch_bits = 3, branches = 1 << branch_bits;
  struct Node {
    int64_t owners;
    int height;
  };
  struct Leaf : Node {
    uint32_t times[warp_size];
  };
  struct Branch;

  Leaf& leaf() const { return *static_cast<Leaf*>(node_); }
  inline Clock* children() const;
  Clock& child(uint64_t warp) const {
    return children()[warp >> (node_->height - 1) * branch_bits & (branches - 1)];
  }
  inline void own(int height);  // Makes the root a node that no other clock has.
  inline void destroy();
  static inline Clock joined(const Clock& a, const Clock& b);

  Node* node_ = nullptr;
};

struct Clock::Branch : Node {
  Clock children[branches];
};

Clock* Clock::children() const { return static_cast<Branch*>(node_)->children; }

void Clock::own(int height) {
  if (node_ && node_->owners == 1) return;
  Clock fresh;
  if (height)
    fresh.node_ = node_ ? new Branch(*static_cast<Branch*>(node_)) : new Branch{};
  else
    fresh.node_ = node_ ? new Leaf(leaf()) : new Leaf{};
  *fresh.node_ = {1, height};
  *this = fresh;
}

void Clock::destroy() {
  if (node_->height)
    delete static_cast<Branch*>(node_);
  else
    delete &leaf();
}

// Gives `a` or `b` itself whenever it can, so that later joins meet the same nodes.
Clock Clock::joined(const Clock& a, const Clock& b) {
  if (!a.node_ || !b.node_ || a.is(b)) return a.node_ ? a : b;
  const int height = a.node_->height;
  bool is_a = true, is_b = true;
  Clock parts[branches], result;
  for (int i = 0; height && i < branches; ++i) {
    parts[i] = joined(a.children()[i], b.children()[i]);
    is_a &= parts[i].is(a.children()[i]);
    is_b &= parts[i].is(b.children()[i]);
  }
  for (int lane = 0; !height && lane < warp_size; ++lane) {
    is_a &= a.leaf().times[lane] >= b.leaf().times[lane];
    is_b &= b.leaf().times[lane] >= a.leaf().times[lane];
  }
  if (is_a || is_b) return is_a ? a : b;
  result.own(height);
  for (int i = 0; height && i < branches; ++i) result.children()[i] = parts[i];
  for (int lane = 0; !height && lane < warp_size; ++lane)
    result.leaf().times[lane] = max(a.leaf().times[lane], b.leaf().times[lane]);
  return result;
}

}  // namespace fr::check
