/* Runs the plugin of examples/keep_above.py on the CPU, through abi.h alone.
 *
 *     host ./libkeep_above.so
 */
#include <dlfcn.h>
#include <ferrule/abi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const FerruleLibrary* library;

static void stop(const char* problem) {
  fprintf(stderr, "%s\n", problem);
  exit(1);
}

static void check(int32_t status) {
  if (status != FERRULE_OK) stop(library->error_text());
}

static const FerruleCreator* load(const char* path, const char* name) {
  void* file = dlopen(path, RTLD_NOW);
  const FerruleLibrary* (*entry)(void) = NULL;
  if (file) *(void**)&entry = dlsym(file, "ferrule_library");
  if (!entry) stop(dlerror());
  library = entry();
  if (library->abi_version != FERRULE_ABI_VERSION) stop("the library is for another ABI");
  for (int32_t index = 0; index < library->creator_count; ++index)
    if (!strcmp(library->creators[index]->name, name)) return library->creators[index];
  stop("the library has no such plugin");
  return NULL;
}

int main(int count, char** arguments) {
  if (count != 2) stop("usage: host LIBRARY");
  const FerruleCreator* creator = load(arguments[1], "KeepAbove");

  const float threshold = 1.5f;
  const FerruleField field = {
      .name = "threshold", .data = &threshold, .length = 1, .type = FERRULE_FLOAT32};
  FerrulePlugin* plugin;
  check(library->create(creator, &field, 1, &plugin));

  /* An extent that depends on data is inferred as its upper bound. */
  _Alignas(16) float x[] = {3, -1, 0.5f, 2};
  const FerruleTensor input = {.data = x, .type = FERRULE_FLOAT32, .rank = 1, .shape = {4}};
  FerruleInferred inferred[2];
  check(library->infer(plugin, &input, &input, 1, NULL, inferred, NULL));
  FerruleTensor outputs[] = {inferred[0].tensor, inferred[1].tensor};
  float* values = outputs[0].data = malloc(outputs[0].shape[0] * sizeof(float));
  int32_t* kept = outputs[1].data = malloc(sizeof(int32_t));

  /* On a GPU: FERRULE_CUDA, a stream, and device memory for the tensors and the workspace. */
  FerruleCall call = {.device = {FERRULE_CPU, 0},
                      .inputs = &input,
                      .input_count = 1,
                      .outputs = outputs,
                      .output_count = 2};
  check(library->workspace_size(plugin, call.device, call.tactic, &input, &input, 1,
                                &call.workspace_bytes));
  call.workspace = aligned_alloc(256, (call.workspace_bytes / 256 + 1) * 256);
  if (!values || !kept || !call.workspace) stop("out of memory");

  check(library->prepare(plugin, &call)); /* Once. */
  check(library->enqueue(plugin, &call)); /* For each request. */
  check(library->take_fault(plugin));     /* On a GPU, after waiting for the stream. */
  for (int32_t index = 0; index < *kept; ++index) printf("%g\n", values[index]);

  library->destroy(plugin);
  free(call.workspace), free(kept), free(values);
  return 0;
}
