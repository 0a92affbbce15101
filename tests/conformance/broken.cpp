// A library that implements the ABI by hand. Each plugin should add a field to the first half of x,
// and all but the first have the defect that their name gives.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ferrule/abi.h"

struct FerrulePlugin {
  const char* defect;
  float addend;
  const float* used;  // What `enqueue` reads.
  FerruleField field;

  bool is(const char* name) const { return !strcmp(defect, name); }
};

namespace {

const char* const names[] = {
    "Sound",       "SkipsLast",     "WritesPastOutput", "ChangesInput",   "WritesPastWorkspace",
    "TrustsZeros", "AsksTooLittle", "WrongOverRange",   "CountsTooMany",  "WritesWholeBound",
    "LosesField",  "CloneForgets",  "CloneBorrows",     "Crashes",        "Exits",
    "Hangs",       "Synchronises",  "IgnoresStream",    "CloneMiscounts", "RoundsOddlyOnce"};
constexpr int count = sizeof names / sizeof *names;

const float one = 1, zero = 0;
const FerruleFieldInfo addend{"addend",
                              FERRULE_FLOAT32,
                              FERRULE_FIELD_SCALAR,
                              0,
                              0,
                              nullptr,
                              {"addend", &one, 1, FERRULE_FLOAT32}};
const FerruleInputInfo input{"x", 1 << FERRULE_FLOAT32, -1, 1};
const FerruleOutputInfo outputs[] = {{"y", 0}, {"count", 1}};

FerrulePlugin* make(const char* defect, float value) {
  auto* plugin = (FerrulePlugin*)malloc(sizeof(FerrulePlugin));
  *plugin = {defect, value, &plugin->addend, {"addend", &plugin->addend, 1, FERRULE_FLOAT32}};
  if (plugin->is("LosesField")) plugin->field.data = &zero;
  return plugin;
}

// On a GPU the values are only copied.
int32_t enqueue_on_gpu(FerrulePlugin* plugin, FerruleCall* call, int64_t kept) {
  void* cuda = dlopen("libcuda.so.1", RTLD_NOW);
  auto copy = (int (*)(void*, void*, uint64_t, void*))dlsym(cuda, "cuMemcpyAsync");
  auto fill = (int (*)(void*, unsigned, uint64_t, void*))dlsym(cuda, "cuMemsetD32Async");
  auto wait = (int (*)(void*))dlsym(cuda, "cuStreamSynchronize");
  auto retain = (int (*)(void**, int))dlsym(cuda, "cuDevicePrimaryCtxRetain");
  void *context, *stream = plugin->is("IgnoresStream") ? nullptr : call->stream;
  retain(&context, call->device.index);
  ((int (*)(void*))dlsym(cuda, "cuCtxSetCurrent"))(context);
  int failed = fill(call->outputs[1].data, kept, 1, stream);
  if (kept) failed |= copy(call->outputs[0].data, call->inputs[0].data, 4 * kept, stream);
  if (plugin->is("Synchronises")) failed |= wait(stream);
  return failed ? FERRULE_DEVICE_FAILED : FERRULE_OK;
}

int32_t enqueue(FerrulePlugin* plugin, FerruleCall* call) {
  const int64_t n = call->inputs[0].shape[0], kept = n / 2;
  call->settled = call->device.kind == FERRULE_CPU ? 2 : 0;
  if (call->workspace_bytes < 4 * n) return FERRULE_BAD_ARGUMENT;
  if (call->device.kind == FERRULE_CUDA) return enqueue_on_gpu(plugin, call, kept);
  float *x = (float*)call->inputs[0].data, *y = (float*)call->outputs[0].data;
  float* scratch = (float*)call->workspace;
  if (!plugin->is("CountsNothing"))
    *(int*)call->outputs[1].data = plugin->is("CountsTooMany") && n == 31 ? 32 : kept;
  if (call->phase == FERRULE_PHASE_SIZES) return FERRULE_OK;
  if (plugin->is("Crashes") && n == 0) puts("last words"), fflush(stdout), abort();
  if (plugin->is("Exits")) _exit(0);
  while (plugin->is("Hangs")) pause();
  if (!plugin->is("TrustsZeros")) memset(scratch, 0, 4 * n);
  if (plugin->is("WritesPastWorkspace")) scratch[call->workspace_bytes / 4] = 0;
  const int64_t written = plugin->is("WritesWholeBound") ? n : kept - plugin->is("SkipsLast");
  for (int64_t i = 0; i < written; ++i) y[i] = scratch[i] + x[i] + *plugin->used;
  static int runs;
  if (plugin->is("RoundsOddlyOnce") && kept && ++runs == 2) ++*(int*)y;
  if (plugin->is("WritesPastOutput")) y[n] = 0;
  if (plugin->is("ChangesInput") && n) x[0] = 100;
  return FERRULE_OK;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const FerruleLibrary* ferrule_library() {
  static FerruleCreator creators[count];
  static const FerruleCreator* list[count];
  for (int i = 0; i < count; ++i)
    list[i] = &(creators[i] = {names[i], "1", "", "", "", 1, 1, 2, &addend, &input, outputs});
  static FerruleLibrary library{FERRULE_ABI_VERSION, count, list, "{}"};
  library.error_text = [] { return "it will not"; };
  library.create = [](const FerruleCreator* creator, const FerruleField* fields, int32_t given,
                      FerrulePlugin** made) {
    *made = make(creator->name, !given                              ? one
                                : fields[0].type == FERRULE_FLOAT32 ? *(float*)fields[0].data
                                                                    : *(double*)fields[0].data);
    return 0;
  };
  library.clone = [](const FerrulePlugin* source, const FerruleField*, int32_t,
                     FerrulePlugin** made) {
    *made = make(source->defect, source->is("CloneForgets") ? 0 : source->addend);
    if (source->is("CloneMiscounts")) (*made)->defect = "CountsNothing";
    if (source->is("CloneBorrows")) (*made)->used = source->used;
    return 0;
  };
  library.destroy = [](FerrulePlugin* plugin) { plugin->addend = -1; };
  library.serialize = [](const FerrulePlugin* plugin, const FerruleField** fields, int32_t* given) {
    *fields = &plugin->field;
    *given = 1;
  };
  library.infer = [](FerrulePlugin*, const FerruleTensor*, const FerruleTensor* high, int32_t,
                     const int64_t* sizes, FerruleInferred* inferred, FerruleTensor*) {
    const int64_t n = high->shape[0], size = sizes && sizes[1] != FERRULE_UNKNOWN ? sizes[1] : n;
    inferred[0] = {{nullptr, FERRULE_FLOAT32, 1, {size}}, 1};
    inferred[1] = {{nullptr, FERRULE_INT32, 0}, 0, n, n};
    return 0;
  };
  library.tactics = [](FerrulePlugin*, FerruleDevice, const FerruleTensor*, int32_t, int32_t* ids,
                       int32_t* found) { return *found = 1, ids[0] = 0; };
  library.workspace_size = [](FerrulePlugin* plugin, FerruleDevice, int32_t,
                              const FerruleTensor* low, const FerruleTensor* high, int32_t,
                              int64_t* bytes) {
    *bytes = (plugin->is("AsksTooLittle") ? 2 : 4) *
             (plugin->is("WrongOverRange") ? low : high)->shape[0];
    return 0;
  };
  library.prepare = [](FerrulePlugin*, const FerruleCall*) { return 0; };
  library.enqueue = enqueue;
  library.take_fault = [](FerrulePlugin*) { return 0; };
  return &library;
}
