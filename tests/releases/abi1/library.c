/* A plugin library that knows only ABI 1, as one built by the first release does.
 *
 * Its plugin gives `scale * x` for the elements of x above 0, their count, and the tactic that ran.
 * So a host must get fields, a size tensor, both phases, the workspace and tactics right.
 */
#include <stdlib.h>
#include <string.h>

#include "abi.h"

enum { VALUES, COUNT, TACTIC, OUTPUTS, QUICK_TACTIC = 5 };

struct FerrulePlugin {
  float scale;
  FerruleField serialized;
};

static _Thread_local const char* last_error = "";
static const char* error_text(void) { return last_error; }
static int32_t fail(int32_t status, const char* text) { return last_error = text, status; }

static int32_t make(float scale, const FerruleField* fields, int32_t count, FerrulePlugin** made) {
  for (int32_t i = 0; i < count; ++i) {
    if (strcmp(fields[i].name, "scale") || fields[i].length != 1)
      return fail(FERRULE_BAD_FIELD, "the only field is `scale`, which is one number");
    if (fields[i].type == FERRULE_FLOAT32) scale = *(const float*)fields[i].data;
    else if (fields[i].type == FERRULE_FLOAT64) scale = *(const double*)fields[i].data;
    else return fail(FERRULE_BAD_FIELD, "`scale` is a float");
  }
  if (!(*made = malloc(sizeof **made))) return fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  **made = (FerrulePlugin){scale, {"scale", &(*made)->scale, 1, FERRULE_FLOAT32, 0}};
  return FERRULE_OK;
}

static int32_t create(const FerruleCreator* creator, const FerruleField* fields, int32_t count,
                      FerrulePlugin** made) {
  return make(1, fields, count, made);
}

static int32_t clone(const FerrulePlugin* plugin, const FerruleField* changes, int32_t count,
                     FerrulePlugin** made) {
  return make(plugin->scale, changes, count, made);
}

static void destroy(FerrulePlugin* plugin) { free(plugin); }

static void serialize(const FerrulePlugin* plugin, const FerruleField** fields, int32_t* count) {
  *fields = &plugin->serialized, *count = 1;
}

static int32_t check_inputs(const FerruleTensor* inputs, int32_t count) {
  if (count == 1 && inputs->type == FERRULE_FLOAT32 && inputs->rank == 1) return FERRULE_OK;
  return fail(FERRULE_BAD_ARGUMENT, "x is a vector of float32");
}

static int32_t shape_rules(FerrulePlugin* plugin, const FerruleTensor* inputs, int32_t count,
                           const FerruleShapeRules** rules) {
  static const FerruleNode nodes[] = {{FERRULE_INPUT_EXTENT, 0, 0}, {FERRULE_SIZE, COUNT, 0}};
  static const FerruleOutputRule outputs[OUTPUTS] = {
      {FERRULE_FLOAT32, 1, {1}, -1, -1}, {FERRULE_INT32, 0, {0}, 0, 0},
      {FERRULE_INT64, 0, {0}, -1, -1}};
  static const FerruleShapeRules all = {2, nodes, outputs};
  *rules = &all;
  return check_inputs(inputs, count);
}

static int32_t infer(FerrulePlugin* plugin, const FerruleTensor* low, const FerruleTensor* high,
                     int32_t count, const int64_t* sizes, FerruleInferred* outputs,
                     FerruleTensor* least) {
  if (check_inputs(high, count)) return FERRULE_BAD_ARGUMENT;
  const int64_t upper = high->shape[0];
  const int is_known = sizes && sizes[COUNT] != FERRULE_UNKNOWN;
  outputs[VALUES] =
      (FerruleInferred){{NULL, FERRULE_FLOAT32, 1, {is_known ? sizes[COUNT] : upper}, 0}, 1, 0, 0};
  outputs[COUNT] = (FerruleInferred){{NULL, FERRULE_INT32, 0, {0}, 0}, 0, upper, upper};
  outputs[TACTIC] = (FerruleInferred){{NULL, FERRULE_INT64, 0, {0}, 0}, 0, 0, 0};
  for (int i = 0; least && i < OUTPUTS; ++i) least[i] = outputs[i].tensor;
  if (least && !is_known) least[VALUES].shape[0] = 0;
  return FERRULE_OK;
}

static int32_t tactics(FerrulePlugin* plugin, FerruleDevice device, const FerruleTensor* inputs,
                       int32_t input_count, int32_t* ids, int32_t* count) {
  for (int32_t i = 0; i < 2 && i < *count; ++i) ids[i] = i ? QUICK_TACTIC : 0;
  *count = 2;
  return FERRULE_OK;
}

static int32_t workspace_size(FerrulePlugin* plugin, FerruleDevice device, int32_t tactic,
                              const FerruleTensor* low, const FerruleTensor* high, int32_t count,
                              int64_t* bytes) {
  *bytes = high->shape[0] * sizeof(float);
  return FERRULE_OK;
}

static int32_t prepare(FerrulePlugin* plugin, const FerruleCall* call) {
  return call->device.kind == FERRULE_CPU ? FERRULE_OK : fail(FERRULE_UNSUPPORTED, "only the CPU");
}

static int32_t enqueue(FerrulePlugin* plugin, FerruleCall* call) {
  const int64_t size = call->inputs->shape[0];
  if (call->output_count != OUTPUTS || call->workspace_bytes < size * (int64_t)sizeof(float) ||
      (uintptr_t)call->workspace % 256)
    return fail(FERRULE_BAD_ARGUMENT, "the call breaks ABI 1");
  const float* x = call->inputs->data;
  float* kept = call->workspace;
  int32_t* count = call->outputs[COUNT].data;
  if (call->phase != FERRULE_PHASE_DATA) {
    *count = 0;
    for (int64_t i = 0; i < size; ++i)
      if (x[i] > 0) kept[(*count)++] = plugin->scale * x[i];
    call->settled = 1u << COUNT;
  }
  call->mirrored = 0;
  if (call->phase == FERRULE_PHASE_SIZES) return FERRULE_OK;
  if (*count > call->outputs[VALUES].shape[0]) return fail(FERRULE_OVERFLOW, "too little room");
  if (*count) memcpy(call->outputs[VALUES].data, kept, *count * sizeof(float));
  *(int64_t*)call->outputs[TACTIC].data = call->tactic;
  /* So that a builder which times the tactics has a clear winner. */
  for (volatile int spin = call->tactic == QUICK_TACTIC ? 0 : 1000000; spin > 0; spin = spin - 1) {}
  return FERRULE_OK;
}

static int32_t take_fault(FerrulePlugin* plugin) { return FERRULE_OK; }

const FerruleLibrary* ferrule_library(void) {
  static const float one = 1;
  static const FerruleFieldInfo fields[] = {
      {"scale", FERRULE_FLOAT32, FERRULE_FIELD_SCALAR, 0, 0, NULL,
       {"scale", &one, 1, FERRULE_FLOAT32, 0}}};
  static const FerruleInputInfo inputs[] = {{"x", 1ull << FERRULE_FLOAT32, -1, 1, 0, 0}};
  static const FerruleOutputInfo outputs[OUTPUTS] = {{"values", 0}, {"count", 1}, {"tactic", 0}};
  static const FerruleCreator creator = {
      "Positives", "1", "abi1", "Scales the elements above 0.", "frozen",
      1, 1, OUTPUTS, fields, inputs, outputs, NULL};
  static const FerruleCreator* const creators[] = {&creator};
  static const FerruleLibrary library = {
      FERRULE_ABI_VERSION, 1, creators, "{\"devices\": [\"cpu\"]}", error_text, create, clone,
      destroy, serialize, shape_rules, infer, tactics, workspace_size, prepare, enqueue,
      take_fault, NULL};
  return &library;
}
