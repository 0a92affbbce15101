// The plugins behind the operators. An operator has no state, but a plugin prepares its constant
// arrays once, so plugins are kept from one call to the next.
#pragma once

#include <atomic>
#include <unordered_map>

#include "tensors.h"

namespace fr::torch {

struct Instance {
  std::string settings;
  FerrulePlugin* plugin = nullptr;
  std::atomic<bool> is_in_graph{false};          // A CUDA graph points to what it has prepared.
  std::atomic<bool> has_unwatched_calls{false};  // Their faults go to the plugin's own slot.

  ~Instance() {
    if (plugin) ferrule_library()->destroy(plugin);
  }
};

// A constant array as one call has it.
struct Array {
  const char* name;
  const Tensor* tensor;
  FerruleTensor view;
  int32_t declared_type;
  bool is_field;  // The plugin gets it from host memory when it is made, and not with each call.

  // Whether it is a narrower float than its field, as after `model.half()`.
  bool is_widened() const {
    const bool is_half = view.type == FERRULE_FLOAT16 || view.type == FERRULE_BFLOAT16;
    if (declared_type == FERRULE_FLOAT64) return is_half || view.type == FERRULE_FLOAT32;
    return declared_type == FERRULE_FLOAT32 && is_half;
  }
};

// Plugins that have the same arrays. They are clones, and so share what is prepared.
struct Family {
  // The stable ABI has no weak references. These strong ones keep other arrays from taking the
  // same storage, which could not then be told from a repeated call.
  std::vector<Tensor> held;
  std::vector<int64_t> versions;
  int64_t bytes = 0;
  std::vector<std::shared_ptr<Instance>> instances;  // The most recently made is the last.
  int64_t last_use = 0;                              // As a count of the families made.
  bool was_reused = false;

  bool is_in_graph() const {
    return std::any_of(instances.begin(), instances.end(),
                       [](const auto& each) { return each->is_in_graph.load(); });
  }
};

// Weights come again, and arrays that a model computes do not. At first sight the two look alike,
// so only a limited amount is held on trial, and the limit grows with what does come again.
class Families {
 public:
  // `arrays` are those whose contents the plugin copies or prepares. With `must_keep`, the family
  // is kept whatever its size. The caller keeps the result until its kernels have been queued.
  std::shared_ptr<Family> find(const std::string& key, const std::vector<Array>& arrays,
                               const std::vector<int64_t>& versions, bool must_keep) {
    Dropped dropped;
    Guard guard(*this);
    if (auto known = kept_.find(key); known != kept_.end()) {
      Family& family = *known->second;
      if (family.versions == versions && holds(family, arrays)) {
        if (!family.was_reused) on_trial_ -= family.bytes, reused_ += family.bytes;
        family.was_reused = true, family.last_use = made_;
        return known->second;
      }
      if (family.is_in_graph()) replaced_in_graphs_.push_back(known->second);
      drop(known, dropped);
    }
    auto family = std::make_shared<Family>();
    family->versions = versions, family->last_use = ++made_;
    for (const Array& array : arrays) {
      family->held.push_back(array.tensor->alias(array.view));
      family->bytes += byte_count(array.view);
    }
    drop_where(dropped, [&](const Family& old) {
      return made_ - old.last_use > longest_idleness && !old.is_in_graph();
    });
    if (must_keep || arrays.empty() || on_trial_ < least_on_trial + reused_)
      kept_[key] = family, on_trial_ += family->bytes;
    return family;
  }

  // `make(relative, &plugin)` is given a plugin of the family to clone, or null.
  template <class Make>
  std::shared_ptr<Instance> instance(Family& family, const std::string& settings, Make make) {
    std::shared_ptr<Instance> dropped;
    Guard guard(*this);
    auto& all = family.instances;
    for (const auto& known : all)
      if (known->settings == settings) return known;
    auto made = std::make_shared<Instance>();
    made->settings = settings;
    make(all.empty() ? nullptr : all.back()->plugin, &made->plugin);
    auto oldest = std::find_if(all.begin(), all.end(), [](auto& old) { return !old->is_in_graph; });
    if (all.size() >= most_settings && oldest != all.end()) dropped = *oldest, all.erase(oldest);
    return all.emplace_back(made);
  }

  void release(bool even_in_graphs) {
    Dropped dropped;
    Guard guard(*this);
    if (even_in_graphs) dropped.swap(replaced_in_graphs_);
    drop_where(dropped, [&](const Family& old) { return even_in_graphs || !old.is_in_graph(); });
  }

 private:
  static constexpr int64_t least_on_trial = int64_t(1) << 30, longest_idleness = 4096;
  static constexpr size_t most_settings = 32;
  using Map = std::unordered_map<std::string, std::shared_ptr<Family>>;
  // Freeing waits for the GPU, and may need Python's lock, so it comes after ours is released.
  using Dropped = std::vector<std::shared_ptr<Family>>;

  struct Guard {
    Families& of;
    explicit Guard(Families& families) : of(families) {
      check(of.mutex_.lock(nullptr));
      if (!of.mutex_.take_abandoned()) return;
      new (&of.kept_) Map, new (&of.replaced_in_graphs_) Dropped;
      of.on_trial_ = of.reused_ = 0;
    }
    ~Guard() { of.mutex_.unlock(); }
  };

  static bool holds(const Family& family, const std::vector<Array>& arrays) {
    return std::equal(arrays.begin(), arrays.end(), family.held.begin(),
                      [](const Array& array, const Tensor& held) {
                        return held.is_set_to(array.tensor->alias(array.view));
                      });
  }

  Map::iterator drop(Map::iterator which, Dropped& dropped) {
    const Family& family = *dropped.emplace_back(std::move(which->second));
    (family.was_reused ? reused_ : on_trial_) -= family.bytes;
    return kept_.erase(which);
  }

  template <class Test>
  void drop_where(Dropped& dropped, Test test) {
    for (auto each = kept_.begin(); each != kept_.end();)
      each = test(*each->second) ? drop(each, dropped) : std::next(each);
  }

  LongMutex mutex_;
  Map kept_;
  Dropped replaced_in_graphs_;
  int64_t made_ = 0, on_trial_ = 0, reused_ = 0;
};

// Never destroyed: PyTorch and the driver may have gone by the time that it would be.
inline Families* families;

}  // namespace fr::torch
