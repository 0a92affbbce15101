// What an exported library holds. `plugins/exporting/manifest.py` writes the tables that this describes.
#pragma once

#include "definition.h"

namespace fr {

struct ExportedTarget {
  const char* name;
  int device_kind;
  int lowest_capability, highest_capability;  // Of the GPUs that run it.
  const char* cpu_features;                   // As /proc/cpuinfo names them, each before a space.
};

struct ExportedVariant {
  int target;
  const int64_t* key;
  CompiledVariant compiled;
};

struct ExportedCreator {
  const int64_t* words;
  const uint64_t* input_types;  // For each input, those that some variant takes.
  const ExportedVariant* variants;
  int variant_count;
};

struct Manifest {
  const char* build_info;
  const ExportedTarget* targets;  // The best first.
  int target_count;
  const ExportedCreator* creators;
  int creator_count;
};

extern const Manifest manifest;

// FERRULE_UNSUPPORTED, with its error text, if the library holds no code for the device.
int check_exported_for(FerruleDevice);

// In a destructor function: true when the library is being closed, and false when the process is
// exiting, in which case other threads and other libraries' destructors may still call in.
bool is_unloading();

}  // namespace fr
