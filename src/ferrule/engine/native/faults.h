// Where a context's GPU kernels report failures, kept so that each is laid to the run that had it.
#pragma once

#include <string.h>

#include "schedule.h"

namespace fr::engine {

class FaultSlots {
 public:
  // A caller's own graph is replayed at times that the context cannot know, so its kernels have
  // slots apart from those of runs.
  enum Owner { run, callers_graph };

  explicit FaultSlots(const Schedule& schedule) : schedule_(schedule) {}

  int open() {
    constexpr int portable_and_mapped = 3;
    size_t bytes = (2 * size_t(schedule_.layer_count) + 1) * sizeof(FaultSlot);
    void* pinned;
    FR_TRY(
        checked(driver.allocate_host(&pinned, bytes, portable_and_mapped), "creating a context"));
    slots_ = (FaultSlot*)memset(pinned, 0, bytes);
    return FERRULE_OK;
  }

  void close() {
    if (slots_) driver.release_host((void*)slots_);
  }

  // Null on the CPU.
  FaultSlot* slot(Owner owner, int layer) const {
    return slots_ ? slots_ + owner * schedule_.layer_count + layer : nullptr;
  }

  // The first layer's failure is the one reported, since those after it may only follow from it.
  int take(Owner owner, const char* when = "") {
    int status = FERRULE_OK;
    for (int index = schedule_.layer_count - 1; slots_ && index >= 0; --index)
      if (*slot(owner, index))
        if (int found = take_fault(slot(owner, index)))
          status = fail(found, "layer %s%s: %s", schedule_.layers[index].name, when, error_text());
    return status;
  }

  // A failure that no run is left to answer for.
  int take_stray() {
    if (int status = take(run, ", in an earlier run")) return status;
    return take(callers_graph, ", in a captured run");
  }

 private:
  const Schedule& schedule_;
  FaultSlot* slots_ = nullptr;
};

}  // namespace fr::engine
