// What a context runs: one profile of an engine. bindings.py fills in the same structures.
#pragma once

#include "runtime/native/driver.h"

namespace fr::engine {

constexpr int absent = -1;

struct Slot {
  FerruleTensor initial;    // Type and rank. A constant has its shape and data too.
  const void* host_values;  // Of a constant that is read as a shape.
  int64_t offset;           // In the arena, or `absent`.
  int64_t capacity;         // In bytes.
  int32_t is_size;
  int32_t previous;  // The output of an earlier layer that this one overwrites, or `absent`.
};

struct Layer {
  const char* name;
  const FerruleLibrary* library;
  FerrulePlugin* plugin;
  int64_t workspace_offset, workspace_bytes;
  int32_t tactic;
  int32_t waits;  // Whether it needs a size that the host has yet to read.
  uint32_t shape_inputs;
  int32_t input_count, output_count;
  int32_t inputs[FERRULE_MAX_TENSORS], outputs[FERRULE_MAX_TENSORS];  // Slots.
  int32_t overwrites[FERRULE_MAX_TENSORS];  // For each output, an input's position or `absent`.
};

struct Input {
  const char* name;
  const char* allowed;  // The range below, in words.
  int32_t slot;
  int32_t shape_length;  // Not 0 when the range is of its values, which lie in host memory.
  int64_t low[FERRULE_MAX_RANK], high[FERRULE_MAX_RANK];
  // For a named axis: the name, and the first input and axis that bear it.
  const char* dimensions[FERRULE_MAX_RANK];
  int32_t first_input[FERRULE_MAX_RANK], first_axis[FERRULE_MAX_RANK];
};

struct Output {
  const char* name;
  int32_t slot;
  int32_t is_early;      // Its shape is known before any layer runs.
  int32_t is_direct;     // Its layer can write it straight into the caller's memory.
  int32_t is_dependent;  // Its shape depends on data.
  int32_t updates;       // The input whose new state it is, or `absent`.
  int32_t is_shared;     // Its layers can update that input where it lies.
};

struct Schedule {
  FerruleDevice device;
  int64_t arena_bytes;
  // A graph needs fixed addresses, so smaller tensors are copied through the arena. For larger
  // ones that would cost more than it does to launch the layers that use them one by one.
  int64_t copy_below_bytes;
  int32_t ends_with_wait;
  int32_t slot_count, layer_count, input_count, output_count;
  const Slot* slots;
  const Layer* layers;
  const Input* inputs;
  const Output* outputs;
};

}  // namespace fr::engine
