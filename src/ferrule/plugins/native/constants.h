// Constant arrays on a device, and what prepare steps make of them.
#pragma once

#include "rules.h"

namespace fr {

// The slots of a routine, with its fields and prepared data filled in and kept alive.
struct Constants {
  std::vector<FerruleTensor> slots;
  std::vector<std::shared_ptr<const void>> holds;
};

// What a plugin and its clones have prepared. Each item lasts while any of them uses it.
class Family {
 public:
  Constants prepare(const Definition&, const Fields&, const Rules&, const Routine&,
                    const FerruleCall&);

 private:
  struct Item;
  class Preparation;
  LongMutex preparing_;  // So that clones which want the same item make it once.
  Mutex mutex_;
  std::vector<std::weak_ptr<const Item>> items_;
};

// A constant input as the flat array that its field stands for.
FerruleTensor flattened(const FerruleTensor&);

}  // namespace fr
