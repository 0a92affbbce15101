// Outputs that are in-place inputs, whether or not the host gave the two the same memory.
#pragma once

#include "definition.h"

namespace fr {

class InPlace {
 public:
  // `capacities` has the bytes of each output, which have been checked against the inputs.
  InPlace(const Definition& definition, const FerruleCall& call, const int64_t* capacities)
      : definition_(definition), call_(call), capacities_(capacities) {}

  // Points each in-place input's slot at its output, which then holds its values. All the checks
  // come before the first copy.
  void bind(FerruleTensor* slots) const {
    each([&](int output, int input) { refuse_overlaps(output, input); });
    each([&](int output, int input) {
      void* data = slots[input].data = call_.outputs[output].data;
      // The second half goes on with what the first has left.
      if (data != call_.inputs[input].data && call_.phase != FERRULE_PHASE_DATA)
        copy(data, call_.inputs[input].data, capacities_[output]);
    });
  }

 private:
  template <class Visit>
  void each(Visit visit) const {
    for (int output = 0; output < definition_.output_count; ++output)
      if (int input = definition_.in_place_inputs[output]; input >= 0 && capacities_[output])
        visit(output, input);
  }

  void refuse_overlaps(int output, int own_input) const {
    const uint64_t start = uint64_t(call_.outputs[output].data), bytes = capacities_[output];
    auto overlaps = [&](const void* data, int64_t length) {
      return length > 0 && (uint64_t(data) - start < bytes || start - uint64_t(data) < length);
    };
    auto refuse = [&](const std::string& other) {
      check(fail(FERRULE_BAD_ARGUMENT,
                 "`%s` is changed in place, but its memory overlaps %s. Give each its own",
                 definition_.inputs[own_input].name, other.c_str()));
    };
    for (int index = 0; index < call_.input_count; ++index) {
      const FerruleTensor& input = call_.inputs[index];
      if (input.type && overlaps(input.data, byte_count(input)) &&
          (index != own_input || uint64_t(input.data) != start))
        refuse(index == own_input ? "a part of its output's" : "input " + std::to_string(index));
    }
    for (int index = 0; index < call_.output_count; ++index)
      if (index != output && overlaps(call_.outputs[index].data, capacities_[index]))
        refuse(std::string("the output `") + definition_.outputs[index].name + "`");
    if (overlaps(call_.workspace, call_.workspace_bytes)) refuse("the workspace");
  }

  void copy(void* to, const void* from, int64_t bytes) const {
    if (call_.device.kind == FERRULE_CPU)
      memcpy(to, from, bytes);
    else
      check(checked(driver.copy(to, from, bytes, call_.stream), "copying an in-place input"));
  }

  const Definition& definition_;
  const FerruleCall& call_;
  const int64_t* capacities_;
};

}  // namespace fr
