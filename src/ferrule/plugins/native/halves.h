// Runs a plugin whose outputs' shapes depend on data, for a host that allocates each output exactly:
// first the sizes, then the allocation, then the data.
#pragma once

#include "runtime/native/driver.h"

namespace fr {

// `inferred` is what `infer` said with no sizes. The outputs that do not depend on data have their
// memory already. `Host` has these methods, each of which returns a status or throws:
//
//   expect_sizes(which)       Before anything is queued. Bit i stands for output i.
//   enqueue(phase)
//   read_sizes(which, sizes)  Waits for these size tensors, and reports a kernel's failure.
//   infer(sizes)              Brings `inferred` up to date.
//   blocking(function)        Calls a function that may take long, and uses only the three above.
//   allocate(index, is_exact) Gives `call.outputs[index]` the inferred shape, and memory for it.
//   trim(index)               Cuts an output that was not exact to the shape that is now inferred.
template <class Host>
int run_in_halves(Host& host, const FerruleCreator& creator, const FerruleCall& call,
                  const FerruleInferred* inferred) {
  if (call.device.kind == FERRULE_CUDA && may_be_capturing(call.stream))
    return fail(FERRULE_BAD_ARGUMENT,
                "%s: a CUDA graph cannot hold a call whose output's shape depends on data. Use a "
                "fixed capacity",
                creator.name);
  int64_t sizes[FERRULE_MAX_TENSORS];
  uint32_t size_tensors = 0, dependent = 0;
  for (int index = 0; index < call.output_count; ++index) {
    sizes[index] = FERRULE_UNKNOWN;
    size_tensors |= uint32_t(creator.outputs[index].is_size_tensor != 0) << index;
    dependent |= uint32_t(inferred[index].dependent_axes != 0) << index;
  }
  auto learn = [&](uint32_t which) -> int {
    if (!which) return FERRULE_OK;
    FR_TRY(host.read_sizes(which, sizes));
    return host.infer(sizes);
  };

  FR_TRY(host.expect_sizes(size_tensors));
  FR_TRY(host.blocking([&]() -> int {
    FR_TRY(host.enqueue(FERRULE_PHASE_SIZES));
    return learn(call.settled);
  }));
  // A size that only the second half settles leaves the outputs at their upper bounds until then.
  const uint32_t unsettled = size_tensors & ~call.settled;
  for (uint32_t rest = dependent; rest; rest &= rest - 1)
    FR_TRY(host.allocate(ctz(rest), !unsettled));
  FR_TRY(host.blocking([&]() -> int {
    FR_TRY(host.enqueue(FERRULE_PHASE_DATA));
    return learn(unsettled);
  }));
  for (uint32_t rest = unsettled ? dependent : 0; rest; rest &= rest - 1)
    FR_TRY(host.trim(ctz(rest)));
  return FERRULE_OK;
}

}  // namespace fr
