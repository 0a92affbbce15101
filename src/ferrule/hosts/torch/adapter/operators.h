// The operators of a library. `hosts/torch/exporting.py` writes the tables that this describes.
#pragma once

#include <stdint.h>

namespace fr::torch {

enum class Role { input, array, setting, tactic };
enum class Kind { tensor, integer, real, flag, text };

// An argument in an operator's schema.
struct Parameter {
  Role role;
  int index;  // Among the creator's inputs, or its fields.
  Kind kind;
  bool is_list, is_optional;
};

// PyTorch passes the arguments in `stack`, and takes the results from there.
using Kernel = void (*)(uint64_t* stack, uint64_t argument_count, uint64_t result_count);

struct Operator {
  const char* name_space;
  const char* name;
  const char* schema;
  const Parameter* parameters;
  int parameter_count;
  bool has_prepare_steps;
  Kernel kernel;
};

// One for each of the library's creators, in their order.
extern const Operator operators[];

void call_operator(int index, uint64_t* stack);

// PyTorch gives a kernel no context, so each operator needs a function of its own.
template <int index>
void kernel(uint64_t* stack, uint64_t, uint64_t) {
  call_operator(index, stack);
}

}  // namespace fr::torch
