// Runs the library's only plugin, an int4 matmul, on arrays from standard input.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ferrule/abi.h"

constexpr int m = 13, n = 37, k = 300;
int8_t weight[n * k / 2];
float scales[n], x[m * k], y[m * n];
alignas(256) char workspace[1 << 20];

int main(int, char** arguments) {
  if (!fread(weight, sizeof weight, 1, stdin) || !fread(scales, sizeof scales, 1, stdin) ||
      !fread(x, sizeof x, 1, stdin))
    return 1;
  void* entry = dlsym(dlopen(arguments[1], RTLD_NOW), "ferrule_library");
  const FerruleLibrary& library = *((const FerruleLibrary* (*)())entry)();
  const int bits = 4, rounds = atoi(arguments[2]);
  const FerruleField fields[] = {{"weight", weight, sizeof weight, FERRULE_INT8},
                                 {"scales", scales, n, FERRULE_FLOAT32},
                                 {"bits", &bits, 1, FERRULE_INT32},
                                 {"int8_activations", &rounds, 1, FERRULE_INT32}};
  const FerruleTensor input{x, FERRULE_FLOAT32, 2, {m, k}}, output{y, FERRULE_FLOAT32, 2, {m, n}};
  FerruleCall call{{FERRULE_CPU}};
  call.inputs = &input, call.outputs = &output, call.input_count = call.output_count = 1;
  call.workspace = workspace, call.workspace_bytes = sizeof workspace;
  FerrulePlugin* plugin;
  if (library.create(library.creators[0], fields, 4, &plugin) || library.prepare(plugin, &call) ||
      library.enqueue(plugin, &call))
    return fputs(library.error_text(), stderr), 1;
  return !fwrite(y, sizeof y, 1, stdout);
}
