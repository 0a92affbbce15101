// Constant inputs for a plugin whose prepare steps refuse those that the builder times it on.
//
// The builder's memory holds anything, so it may well fail an `assert`. Running on what a failed
// step left behind could write out of bounds, and not running would make that tactic the fastest.
#pragma once

#include "hosts/tensorrt/made_up.h"

namespace fr::tensorrt {

inline bool is_caused_by_data(int32_t status) {
  return status == FERRULE_ASSERT_FAILED || status == FERRULE_OVERFLOW ||
         status == FERRULE_KERNEL_FAULT;
}

class StandIns {
 public:
  // Changes the contents to the next that may pass: zeros, then ones, then 0, 1, 2 and so on.
  // False when all have been tried.
  bool advance(FerruleDevice device, Span<FerruleTensor> constants) {
    addresses_.clear();
    data_.reset();
    if (round_ == kRounds) return false;
    data_.emplace(device);
    for (const FerruleTensor& constant : constants)
      addresses_.push_back(
          data_->make(constant, [&](int64_t i) { return round_ < kRounds - 1 ? round_ : i; }));
    ++round_;
    return true;
  }

  void put_in(Span<FerruleTensor> constants) const {
    for (size_t i = 0; i < addresses_.size(); ++i) constants.first[i].data = addresses_[i];
  }

  bool have_all_failed() const { return round_ == kRounds && !data_; }

 private:
  static constexpr int64_t kRounds = 3;
  int64_t round_ = 0;
  std::optional<MadeUpData> data_;
  std::vector<void*> addresses_;
};

}  // namespace fr::tensorrt
