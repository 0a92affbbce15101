/* A host that knows only ABI 1. It calls every entry of the library that it is given, which must
 * hold NonZero and the matmul for float16, and prints what it finds. */
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"

#define REQUIRE(condition)                                                             \
  do {                                                                                 \
    if (!(condition)) {                                                                \
      fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, library->error_text()); \
      exit(1);                                                                         \
    }                                                                                  \
  } while (0)

enum { ONE = 0x3C00, TWO = 0x4000 }; /* As float16. */
static const FerruleLibrary* library;
static const FerruleDevice cpu = {FERRULE_CPU, 0};
static int live_blocks, all_blocks;

static void* aligned(int64_t bytes) { return aligned_alloc(256, (bytes / 256 + 1) * 256); }

static void* allocate(void* context, FerruleDevice device, int64_t bytes) {
  return ++live_blocks, ++all_blocks, aligned(bytes);
}

static void release(void* context, FerruleDevice device, void* data) { --live_blocks, free(data); }

static void backwards(void* pool, int64_t count, void (*task)(void*, int64_t), void* data) {
  while (count--) task(data, count);
}

static const FerruleHost host = {NULL, allocate, release, NULL, backwards, 2, NULL};

static const FerruleCreator* find(const char* name) {
  for (int i = 0; i < library->creator_count; ++i) {
    const FerruleCreator* creator = library->creators[i];
    if (!strcmp(creator->name, name) && !strcmp(creator->version, "1")) {
      printf("%s::%s(%s) -> %s\n", creator->name_space, name, creator->inputs[0].name,
             creator->outputs[creator->output_count - 1].is_size_tensor ? "sized" : "fixed");
      return creator;
    }
  }
  REQUIRE(!"the library has the plugin");
}

static FerruleCall prepared(FerrulePlugin* plugin, const FerruleTensor* x, FerruleTensor* outputs,
                            int32_t output_count) {
  int32_t ids[16], count = 16;
  REQUIRE(!library->tactics(plugin, cpu, x, 1, ids, &count) && count > 0);
  FerruleCall call = {.device = cpu, .tactic = ids[0], .input_count = 1, .inputs = x,
                      .output_count = output_count, .outputs = outputs, .host = &host};
  REQUIRE(!library->workspace_size(plugin, cpu, call.tactic, x, x, 1, &call.workspace_bytes));
  call.workspace = aligned(call.workspace_bytes);
  REQUIRE(!library->prepare(plugin, &call));
  return call;
}

static void nonzero(void) {
  const FerruleCreator* creator = find("NonZeroPlugin");
  const int32_t by_columns = 0;
  const FerruleField field = {"rowOrder", &by_columns, 1, FERRULE_INT32, 0};
  const FerruleField unknown = {"columnOrder", &by_columns, 1, FERRULE_INT32, 0};
  FerrulePlugin* plugin;
  REQUIRE(library->create(creator, &unknown, 1, &plugin) == FERRULE_BAD_FIELD);
  REQUIRE(strstr(library->error_text(), "columnOrder"));
  REQUIRE(!library->create(creator, &field, 1, &plugin));

  _Alignas(256) uint16_t data[] = {0, ONE, 0, TWO, 0, ONE};
  const FerruleTensor x = {data, FERRULE_FLOAT16, 2, {2, 3}, 0};
  const FerruleShapeRules* rules;
  REQUIRE(!library->shape_rules(plugin, &x, 1, &rules));
  const FerruleNode found = rules->nodes[rules->outputs[0].shape[1]];
  REQUIRE(found.operation == FERRULE_SIZE && found.a == 1 && rules->outputs[1].upper >= 0);
  FerruleInferred inferred[2];
  REQUIRE(!library->infer(plugin, &x, &x, 1, NULL, inferred, NULL));
  REQUIRE(inferred[0].dependent_axes == 2 && inferred[1].tensor.type == FERRULE_INT32);
  printf("at most %" PRId64 "\n", inferred[1].upper);

  _Alignas(256) int32_t indices[12], count = -1;
  FerruleTensor outputs[] = {inferred[0].tensor, inferred[1].tensor};
  outputs[1].data = &count;
  FerruleCall call = prepared(plugin, &x, outputs, 2);
  call.phase = FERRULE_PHASE_SIZES;
  REQUIRE(!library->enqueue(plugin, &call) && call.settled == 2);
  outputs[0].data = indices, outputs[0].shape[1] = count, call.phase = FERRULE_PHASE_DATA;
  REQUIRE(!library->enqueue(plugin, &call) && !library->take_fault(plugin));
  for (int i = 0; i < 2 * count; ++i) printf("%d%c", indices[i], (i + 1) % count ? ' ' : '\n');
  library->destroy(plugin), free(call.workspace);
}

static void matmul(void) {
  const int8_t codes[] = {1, 2, 3, 4, -8, 0, 0, 0};
  const float scales[] = {0.5f, 0.25f};
  const double two = 2;
  const FerruleField fields[] = {{"weight", codes, 8, FERRULE_INT8, 1},
                                 {"scales", scales, 2, FERRULE_FLOAT32, 0}};
  const FerruleField alpha = {"alpha", &two, 1, FERRULE_FLOAT64, 0};
  const FerruleCreator* creator = find("QuantizedMatmulPlugin");
  FerrulePlugin *first, *clone, *plugin;
  REQUIRE(!library->create(creator, fields, 2, &first));
  REQUIRE(!library->clone(first, &alpha, 1, &clone));
  library->destroy(first);
  const FerruleField* stored;
  int32_t count;
  library->serialize(clone, &stored, &count);
  REQUIRE(!library->create(creator, stored, count, &plugin));

  _Alignas(256) uint16_t data[] = {ONE, ONE, TWO, 0}, y[2];
  const FerruleTensor x = {data, FERRULE_FLOAT16, 2, {1, 4}, 0};
  FerruleInferred inferred;
  REQUIRE(!library->infer(plugin, &x, &x, 1, NULL, &inferred, NULL));
  REQUIRE(inferred.tensor.type == FERRULE_FLOAT16 && inferred.tensor.shape[1] == 2);
  inferred.tensor.data = y;
  FerruleCall call = prepared(plugin, &x, &inferred.tensor, 1);
  REQUIRE(!library->enqueue(plugin, &call));
  printf("%04x %04x\n", y[0], y[1]);
  library->destroy(plugin), library->destroy(clone), free(call.workspace);
  REQUIRE(all_blocks > 0 && live_blocks == 0);
}

int main(int argc, char** argv) {
  void* handle = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (!handle) return fprintf(stderr, "usage: host LIBRARY\n%s\n", argc == 2 ? dlerror() : ""), 1;
  library = ((const FerruleLibrary* (*)(void))dlsym(handle, "ferrule_library"))();
  REQUIRE(library->abi_version == FERRULE_ABI_VERSION);
  nonzero();
  matmul();
  return 0;
}
