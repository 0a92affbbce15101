/* The C ABI of a Ferrule plugin library. Every host enters here.
 *
 * A library exports `ferrule_library`. No call throws or aborts: each returns a status, and
 * `error_text` explains the calling thread's last failure. All calls on one plugin may run at the
 * same time, except `destroy`. Each works on the device that it is given and restores the caller's.
 *
 * A host and a library may come from different releases. Within one FERRULE_ABI_VERSION no layout
 * changes: what a release adds is a FerruleExtension. A status that is not listed is a failure.
 * A plugin that needs an extension is refused to a host that has not said that it knows that one.
 */
#ifndef FERRULE_ABI_H
#define FERRULE_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FERRULE_ABI_VERSION 1
#define FERRULE_MAX_RANK 8
#define FERRULE_MAX_TENSORS 32 /* Of each kind: a plugin's inputs, and its outputs. */
#define FERRULE_UNKNOWN INT64_MIN

typedef enum {
  FERRULE_OK = 0,
  FERRULE_BAD_ARGUMENT = 1, /* A tensor's type, shape or alignment, or the workspace. */
  FERRULE_BAD_FIELD = 2,
  FERRULE_UNSUPPORTED = 3, /* The library holds no code for this variant or this device. */
  FERRULE_DEVICE_FAILED = 4,
  FERRULE_OUT_OF_MEMORY = 5,
  FERRULE_NOT_PREPARED = 6,
  FERRULE_ASSERT_FAILED = 7,
  FERRULE_OVERFLOW = 8,      /* More results than an output's upper bound. */
  FERRULE_KERNEL_FAULT = 9,  /* A deadlock on the CPU, or a finding of the checker. */
  FERRULE_COMPILE_FAILED = 10, /* Only where variants compile on demand, which is in Python. */
  FERRULE_INTERRUPTED = 11     /* Only in a call that has a FerruleInterrupt. */
} FerruleStatus;

typedef enum {
  FERRULE_ABSENT = 0, /* An optional input that is left out. */
  FERRULE_BOOL = 1,
  FERRULE_INT8, FERRULE_INT16, FERRULE_INT32, FERRULE_INT64,
  FERRULE_UINT8, FERRULE_UINT16, FERRULE_UINT32, FERRULE_UINT64,
  FERRULE_FLOAT16, FERRULE_BFLOAT16, FERRULE_FLOAT32, FERRULE_FLOAT64,
  FERRULE_FLOAT8_E4M3FN, FERRULE_FLOAT8_E5M2,
  FERRULE_TEXT = 63 /* Fields only: UTF-8, with or without a final zero byte. */
} FerruleType;

/* The start of a structure that a later release defines, in a list that ends with null. A reader
 * skips each kind that it does not know. */
typedef struct FerruleExtension {
  uint32_t kind;
  struct FerruleExtension* next;
} FerruleExtension;

typedef enum {
  FERRULE_EXTENSION_INTERRUPT = 1,
  FERRULE_EXTENSION_CREATE = 2,
  FERRULE_EXTENSION_IN_PLACE = 3,
  FERRULE_EXTENSION_VARIADIC = 4,
  FERRULE_EXTENSION_FAULT_WATCH = 5
} FerruleExtensionKind;

/* What a host may tell `ferrule_create` that it knows. */
#define FERRULE_KNOWS_IN_PLACE (UINT64_C(1) << FERRULE_EXTENSION_IN_PLACE)
#define FERRULE_KNOWS_VARIADIC (UINT64_C(1) << FERRULE_EXTENSION_VARIADIC)

/* In a FerruleCall's extensions, it lets the host stop work on the CPU. `must_stop` is called often,
 * and only on the calling thread. Once it returns other than 0, the call ends with
 * FERRULE_INTERRUPTED, and its outputs hold anything. */
typedef struct {
  FerruleExtension extension;
  int32_t (*must_stop)(void* context);
  void* context;
} FerruleInterrupt;

/* In a FerruleCall's extensions, it tells the host whether there is a fault to wait for. The host
 * sets `may_fault` to 1, which an older library leaves. An `enqueue` that succeeds sets it to whether
 * it launched a GPU kernel that can report a failure. */
typedef struct {
  FerruleExtension extension;
  int32_t may_fault;
} FerruleFaultWatch;

typedef enum { FERRULE_CPU = 1, FERRULE_CUDA = 2 } FerruleDeviceKind;

typedef struct {
  int32_t kind;
  int32_t index;
} FerruleDevice;

/* Dense and row-major. `data` may be null when there are no elements. */
typedef struct {
  void* data;
  int32_t type;
  int32_t rank;
  int64_t shape[FERRULE_MAX_RANK];
  /* Of a constant input: the host changes it when it changes the contents at the same address. */
  uint64_t version;
} FerruleTensor;

/* A flat run of values in host memory. `create` takes any type that converts without loss, and
 * rounds a float64 to a float32 field. */
typedef struct {
  const char* name;
  const void* data;
  int64_t length; /* In elements. */
  int32_t type;
  /* The host promises that `data` outlives the plugin and its clones, which saves a copy. */
  int32_t borrowed;
} FerruleField;

/* A reserved text field: the names of constant arrays, between commas, that arrive as inputs
 * rather than as fields. They are the last inputs, in this order. */
#define FERRULE_CONSTANT_INPUTS "constant_inputs"

typedef enum {
  FERRULE_FIELD_SCALAR = 0, /* One number, or a text. */
  FERRULE_FIELD_LIST = 1,   /* A few numbers, which host code and shape rules can read. */
  FERRULE_FIELD_ARRAY = 2   /* A constant array, which kernels read. */
} FerruleFieldKind;

typedef struct {
  const char* name;
  int32_t type;
  int32_t kind;
  int32_t required;
  int32_t choice_count; /* Not 0 for a compile-time field, which selects a variant. */
  const FerruleField* choices;
  FerruleField default_value; /* When not required. */
} FerruleFieldInfo;

typedef struct {
  const char* name;
  uint64_t types; /* Bit t is set when FerruleType t is accepted. */
  int32_t like;   /* The earlier input whose type this one must share, or -1. */
  int32_t rank;   /* The only rank accepted, or -1 for any. */
  int32_t optional;
  /* Not 0 for a shape input: that many integers in host memory, which only shape rules read. */
  int32_t shape_length;
} FerruleInputInfo;

typedef struct {
  const char* name;
  int32_t is_size_tensor;
} FerruleOutputInfo;

typedef struct {
  const char* name;
  const char* version;
  const char* name_space;
  const char* summary;
  /* Changes whenever the plugin's source or the compiler does: a key for timing caches. */
  const char* fingerprint;
  int32_t field_count, input_count, output_count;
  const FerruleFieldInfo* fields;
  const FerruleInputInfo* inputs;
  const FerruleOutputInfo* outputs;
  FerruleExtension* extensions;
} FerruleCreator;

/* In a FerruleCreator's extensions, it says that some outputs are inputs which the plugin changes.
 * Such an output has its input's name, type and shape. Given the same `data` for the two, `enqueue`
 * copies nothing. Given separate memory, it first copies the input there, on the call's stream, and
 * leaves the input as it was. It fails, with nothing written, if the output's memory overlaps
 * another tensor, the workspace, or only a part of its input. */
typedef struct {
  FerruleExtension extension;
  const int32_t* inputs; /* For each output, the input that it is, or -1. */
} FerruleInPlace;

/* A bare FERRULE_EXTENSION_VARIADIC in a FerruleCreator's extensions says that its last input is
 * given once or more. These parts have one type and one rank, and constant inputs follow them. An
 * optional input that is left out before them is marked FERRULE_ABSENT. */

/* The first nine are TensorRT's DimensionOperation, with the same numbers. */
typedef enum {
  FERRULE_SUM = 0, FERRULE_PRODUCT, FERRULE_MAX, FERRULE_MIN, FERRULE_SUBTRACT,
  FERRULE_EQUAL, FERRULE_LESS, FERRULE_FLOOR_DIVIDE, FERRULE_CEIL_DIVIDE, /* Of nodes a and b. */
  FERRULE_CONSTANT,    /* The number a. */
  FERRULE_INPUT_EXTENT, /* Axis b of input a. */
  FERRULE_INPUT_VALUE,  /* Element b of shape input a. */
  FERRULE_SIZE          /* The value of output a, a size tensor. */
} FerruleOperation;

/* Operands come before the nodes that use them. */
typedef struct {
  int64_t operation, a, b;
} FerruleNode;

typedef struct {
  int32_t type;
  int32_t rank;
  int32_t shape[FERRULE_MAX_RANK]; /* Nodes. */
  int32_t upper, optimum;          /* Nodes for a size tensor, and -1 otherwise. */
} FerruleOutputRule;

typedef struct {
  int32_t node_count;
  const FerruleNode* nodes;
  const FerruleOutputRule* outputs;
} FerruleShapeRules;

/* What a host lends. The library has its own version of each function that is null. */
typedef struct {
  void* context;
  /* For prepared data, aligned to 256 bytes. These two and `context` outlive every plugin. */
  void* (*allocate)(void* context, FerruleDevice device, int64_t bytes);
  void (*release)(void* context, FerruleDevice device, void* data);
  /* Calls `task` once for each index below `count`, in any order and on any threads. */
  void* pool;
  void (*parallel_for)(void* pool, int64_t count, void (*task)(void* data, int64_t index),
                       void* data);
  int32_t threads;
  FerruleExtension* extensions;
} FerruleHost;

typedef struct {
  int32_t status;
  const char* text;
} FerruleFault;

/* A host that allocates outputs exactly runs SIZES, reads the size tensors, and then runs DATA
 * with the same workspace. SIZES needs no memory for outputs whose shape depends on data. */
typedef enum { FERRULE_PHASE_ALL = 0, FERRULE_PHASE_SIZES, FERRULE_PHASE_DATA } FerrulePhase;

typedef struct {
  FerruleDevice device;
  void* stream;
  int32_t tactic; /* 0 is the default, which also stands in for an id that does not apply. */
  int32_t phase;
  /* The last declared inputs may be left off if optional; others are marked FERRULE_ABSENT. */
  int32_t input_count, output_count;
  const FerruleTensor* inputs;
  /* The shapes that `infer` gave. A data-dependent extent may be anything from the real size up to
   * its bound: it says how much memory there is, and the results lie densely at the start. */
  const FerruleTensor* outputs;
  void* workspace; /* Aligned to 256 bytes. Its contents do not matter. */
  int64_t workspace_bytes;
  const FerruleHost* host; /* May be null. */
  /* Where a GPU kernel reports a failure: host memory that the device can write, read by the host
   * after it synchronises. When null, the plugin's own is used and `take_fault` reads it. */
  const FerruleFault* volatile* fault;
  /* Set by SIZES. Bit i says that output i, a size tensor, will not change in DATA. For the others
   * the host must allocate the upper bound. */
  uint32_t settled;
  /* Set by `enqueue`. Bit i says that kernels store output i in its mirror whenever they write it. */
  uint32_t mirrored;
  /* Null, or for each output a place in host memory that the device can write, or null. A host
   * that waits for a size tensor finds it there, without a copy, if it is `mirrored`. */
  volatile int64_t* const* mirrors;
  FerruleExtension* extensions;
} FerruleCall;

/* What `infer` knows of an output. */
typedef struct {
  FerruleTensor tensor;   /* Its type and its largest shape. `data` is null. */
  uint32_t dependent_axes; /* Bit i says that extent i depends on a size tensor. */
  int64_t upper, optimum;  /* Of a size tensor's value. */
} FerruleInferred;

typedef struct FerrulePlugin FerrulePlugin;

typedef struct {
  int32_t abi_version; /* Always first. Refuse a library whose version you do not know. */
  int32_t creator_count;
  const FerruleCreator* const* creators;
  const char* build_info; /* JSON: versions, devices, architectures. */

  const char* (*error_text)(void);

  /* For a host that knows no extension of a creator. See `ferrule_create`. */
  int32_t (*create)(const FerruleCreator*, const FerruleField* fields, int32_t count,
                    FerrulePlugin** plugin);
  /* A clone has the given fields changed, shares arrays and prepared data, and may outlive its
   * source. It is ready for every call that the source was, unless a field changed. */
  int32_t (*clone)(const FerrulePlugin*, const FerruleField* changes, int32_t count,
                   FerrulePlugin** plugin);
  void (*destroy)(FerrulePlugin*);
  /* Every field, defaults too, in its declared type. They last as long as the plugin. */
  void (*serialize)(const FerrulePlugin*, const FerruleField** fields, int32_t* count);

  /* The outputs' types and shape expressions. Of the inputs only types and ranks are read. The
   * rules last as long as the plugin. */
  int32_t (*shape_rules)(FerrulePlugin*, const FerruleTensor* inputs, int32_t count,
                         const FerruleShapeRules** rules);
  /* Checks the inputs, and evaluates the rules for inputs whose extents lie between `low` and
   * `high`, which are the same array for a single call. Shape inputs need their data. `sizes` is
   * null, or has an entry per output that holds a size tensor's value or FERRULE_UNKNOWN. Each
   * extent of `outputs` is an upper bound, and exact when the inputs and the sizes are. `least`,
   * unless null, gets the lower bounds. */
  int32_t (*infer)(FerrulePlugin*, const FerruleTensor* low, const FerruleTensor* high,
                   int32_t count, const int64_t* sizes, FerruleInferred* outputs,
                   FerruleTensor* least);
  /* The ids that apply to this device and these types and ranks, the default first. `count` goes
   * in as the room in `ids`, and comes out as the number that there are. */
  int32_t (*tactics)(FerrulePlugin*, FerruleDevice, const FerruleTensor* inputs,
                     int32_t input_count, int32_t* ids, int32_t* count);
  /* Enough bytes for any inputs between `low` and `high`. Tactic -1 asks for the most of all. */
  int32_t (*workspace_size)(FerrulePlugin*, FerruleDevice, int32_t tactic, const FerruleTensor* low,
                            const FerruleTensor* high, int32_t count, int64_t* bytes);

  /* Loads code and prepares constants for calls like this one, of which it reads the device,
   * stream, tactic, host, the inputs' types and ranks, and constant inputs. It may allocate and
   * synchronise, even while the stream is being captured, and is cheap when nothing is new.
   * What it makes belongs to the current CUDA context, so a new context needs it again. */
  int32_t (*prepare)(FerrulePlugin*, const FerruleCall*);
  /* Never allocates or synchronises. On the CPU the work is done, and failures reported, here. */
  int32_t (*enqueue)(FerrulePlugin*, FerruleCall*);
  /* The status of a GPU kernel that has failed since the last time, with its `error_text`. */
  int32_t (*take_fault)(FerrulePlugin*);
  FerruleExtension* extensions;
} FerruleLibrary;

/* In a FerruleLibrary's extensions. Bit k of `known` says that the host knows extensions of kind k.
 * A creator that needs another gives FERRULE_UNSUPPORTED. */
typedef struct {
  FerruleExtension extension;
  int32_t (*create)(const FerruleCreator*, uint64_t known, const FerruleField* fields,
                    int32_t count, FerrulePlugin** plugin);
} FerruleCreate;

const FerruleLibrary* ferrule_library(void);

/* What follows is for hosts, and works with a library of any release. */

static inline FerruleExtension* ferrule_extension(FerruleExtension* list, uint32_t kind) {
  while (list && list->kind != kind) list = list->next;
  return list;
}

static inline int32_t ferrule_create(const FerruleLibrary* library, const FerruleCreator* creator,
                                     uint64_t known, const FerruleField* fields, int32_t count,
                                     FerrulePlugin** plugin) {
  FerruleExtension* found = ferrule_extension(library->extensions, FERRULE_EXTENSION_CREATE);
  return found ? ((FerruleCreate*)found)->create(creator, known, fields, count, plugin)
               : library->create(creator, fields, count, plugin);
}

/* The input that an output is, or -1. */
static inline int32_t ferrule_in_place_input(const FerruleCreator* creator, int32_t output) {
  FerruleExtension* found = ferrule_extension(creator->extensions, FERRULE_EXTENSION_IN_PLACE);
  return found ? ((FerruleInPlace*)found)->inputs[output] : -1;
}

static inline int32_t ferrule_is_variadic(const FerruleCreator* creator) {
  return ferrule_extension(creator->extensions, FERRULE_EXTENSION_VARIADIC) != 0;
}

#ifdef __cplusplus
}
#endif
#endif
