// The part of ONNX Runtime's C API that the adapter uses. The table of functions only ever grows,
// so each keeps its slot in every release.
#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <string>

#include "plugins/native/exported.h"

namespace fr::ort {

constexpr uint32_t api_version = 19;

struct Status;
struct Api;
struct Domain;
struct SessionOptions;
struct KernelInfo;
struct KernelContext;
struct InferContext;
struct Attribute;
struct Value;
struct TypeInfo;
struct ShapeInfo;
struct MemoryInfo;
struct Logger;

struct ApiBase {
  const Api* (*get_api)(uint32_t version);
  const char* (*version_text)();
};

struct Allocator {
  uint32_t version;
  void* (*allocate)(Allocator*, size_t bytes);
  void (*release)(Allocator*, void* data);
  const MemoryInfo* (*info)(const Allocator*);
};

enum ErrorCode { failed = 1, invalid_argument = 2 };
enum Severity { warning = 2, error = 3 };
enum MemoryType { host_input = -2, provider_memory = 0 };
enum Characteristic { required, optional, variadic };
enum AttributeType { one_int = 1, ints, one_float, floats, one_string };

struct CustomOp {
  uint32_t version;
  void* create_kernel_without_status;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  int (*input_type)(const CustomOp*, size_t);
  size_t (*input_count)(const CustomOp*);
  int (*output_type)(const CustomOp*, size_t);
  size_t (*output_count)(const CustomOp*);
  void* compute_without_status;
  void (*destroy_kernel)(void* kernel);
  Characteristic (*input_characteristic)(const CustomOp*, size_t);
  Characteristic (*output_characteristic)(const CustomOp*, size_t);
  MemoryType (*input_memory)(const CustomOp*, size_t);
  void* variadic_inputs[2];
  int (*least_variadic_outputs)(const CustomOp*);
  int (*variadic_outputs_share_type)(const CustomOp*);
  Status* (*create_kernel)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, KernelContext*);
  Status* (*infer)(const CustomOp*, InferContext*);
  void* opset_range[2];
  size_t (*may_be_in_place)(int** inputs, int** outputs);
  void (*release_may_be_in_place)(int* inputs, int* outputs);
  void* alias_map[2];
};

inline const Api* api;

template <int slot, class Result, class... Parameters>
struct Entry {
  Result operator()(Parameters... arguments) const {
    return reinterpret_cast<Result (*const*)(Parameters...)>(api)[slot](arguments...);
  }
};
template <int slot, class... Parameters>
using Call = Entry<slot, Status*, Parameters...>;
using Name = const char*;

// Each has its name in onnxruntime_c_api.h.
constexpr Call<0, ErrorCode, Name> CreateStatus;
constexpr Entry<2, Name, const Status*> GetErrorMessage;
constexpr Call<26, Name, Domain**> CreateCustomOpDomain;
constexpr Call<27, Domain*, const CustomOp*> CustomOpDomain_Add;
constexpr Call<28, SessionOptions*, Domain*> AddCustomOpDomain;
constexpr Call<51, const Value*, void**> GetTensorMutableData;
constexpr Call<55, const TypeInfo*, const ShapeInfo**> CastTypeInfoToTensorInfo;
constexpr Call<57, ShapeInfo**> CreateTensorTypeAndShapeInfo;
constexpr Call<58, ShapeInfo*, int> SetTensorElementType;
constexpr Call<59, ShapeInfo*, const int64_t*, size_t> SetDimensions;
constexpr Call<60, const ShapeInfo*, int*> GetTensorElementType;
constexpr Call<61, const ShapeInfo*, size_t*> GetDimensionsCount;
constexpr Call<62, const ShapeInfo*, int64_t*, size_t> GetDimensions;
constexpr Call<63, const ShapeInfo*, Name*, size_t> GetSymbolicDimensions;
constexpr Call<64, const ShapeInfo*, size_t*> GetTensorShapeElementCount;
constexpr Call<65, const Value*, ShapeInfo**> GetTensorTypeAndShape;
constexpr Call<72, const MemoryInfo*, int*> MemoryInfoGetId;
constexpr Call<78, Allocator**> GetAllocatorWithDefaultOptions;
constexpr Call<85, const KernelInfo*, Name, float*> KernelInfoGetAttribute_float;
constexpr Call<86, const KernelInfo*, Name, int64_t*> KernelInfoGetAttribute_int64;
constexpr Call<87, const KernelInfo*, Name, char*, size_t*> KernelInfoGetAttribute_string;
constexpr Call<90, const KernelContext*, size_t, const Value**> KernelContext_GetInput;
constexpr Call<91, KernelContext*, size_t, const int64_t*, size_t, Value**> KernelContext_GetOutput;
constexpr Entry<93, void, Status*> ReleaseStatus;
constexpr Entry<96, void, Value*> ReleaseValue;
constexpr Entry<98, void, TypeInfo*> ReleaseTypeInfo;
constexpr Entry<99, void, ShapeInfo*> ReleaseTensorTypeAndShapeInfo;
constexpr Entry<101, void, Domain*> ReleaseCustomOpDomain;
constexpr Entry<132, void, Allocator*> ReleaseAllocator;
constexpr Call<162, const KernelInfo*, Name, float*, size_t*> KernelInfoGetAttributeArray_float;
constexpr Call<163, const KernelInfo*, Name, int64_t*, size_t*> KernelInfoGetAttributeArray_int64;
constexpr Call<193, const KernelContext*, void**> KernelContext_GetGPUComputeStream;
constexpr Call<230, const KernelInfo*, size_t*> KernelInfo_GetInputCount;
constexpr Call<231, const KernelInfo*, size_t*> KernelInfo_GetOutputCount;
constexpr Call<234, const KernelInfo*, size_t, TypeInfo**> KernelInfo_GetInputTypeInfo;
constexpr Call<235, const KernelInfo*, size_t, TypeInfo**> KernelInfo_GetOutputTypeInfo;
constexpr Call<236, const KernelInfo*, Name, Allocator*, Value**> KernelInfoGetAttribute_tensor;
constexpr Call<238, const SessionOptions*, Name, char*, size_t*> GetSessionConfigEntry;
constexpr Call<244, const KernelInfo*, char*, size_t*> KernelInfo_GetNodeName;
constexpr Call<245, const KernelInfo*, const Logger**> KernelInfo_GetLogger;
constexpr Call<247, const Logger*, Severity, Name, Name, int, Name> Logger_LogMessage;
constexpr Call<249, const KernelInfo*, size_t, int*, const Value**>
    KernelInfoGetConstantInput_tensor;
constexpr Call<267, const InferContext*, size_t*> ShapeInferContext_GetInputCount;
constexpr Call<268, const InferContext*, size_t, ShapeInfo**> ShapeInferContext_GetInputTypeShape;
constexpr Call<269, const InferContext*, Name, const Attribute**> ShapeInferContext_GetAttribute;
constexpr Call<270, const InferContext*, size_t, const ShapeInfo*>
    ShapeInferContext_SetOutputTypeShape;
constexpr Call<271, ShapeInfo*, Name*, size_t> SetSymbolicDimensions;
constexpr Call<272, const Attribute*, AttributeType, void*, size_t, size_t*> ReadOpAttr;
constexpr Call<274, const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*>
    KernelContext_ParallelFor;
constexpr Call<277, const KernelContext*, const MemoryInfo*, size_t, void**>
    KernelContext_GetScratchBuffer;
constexpr Call<278, const KernelInfo*, MemoryType, Allocator**> KernelInfoGetAllocator;

struct Release {
  void operator()(Status* status) const { ReleaseStatus(status); }
  void operator()(Value* value) const { ReleaseValue(value); }
  void operator()(TypeInfo* info) const { ReleaseTypeInfo(info); }
  void operator()(ShapeInfo* info) const { ReleaseTensorTypeAndShapeInfo(info); }
  void operator()(Domain* domain) const { ReleaseCustomOpDomain(domain); }
  void operator()(Allocator* allocator) const { ReleaseAllocator(allocator); }
  void operator()(FerrulePlugin* plugin) const { ferrule_library()->destroy(plugin); }
};
template <class T>
using Owned = std::unique_ptr<T, Release>;

inline bool succeeds(Status* status) { return !Owned<Status>(status); }

inline void require(Status* status) {
  if (Owned<Status> owned{status})
    check(fail(FERRULE_BAD_ARGUMENT, "ONNX Runtime reports: %s", GetErrorMessage(status)));
}

// The result of a function that returns it through its last parameter.
template <class T, class Function, class... Arguments>
T get(Function function, Arguments... arguments) {
  T result{};
  require(function(arguments..., &result));
  return result;
}

// Fills `items` from a function that is first asked for their number.
template <class Items, class Function, class... Arguments>
bool read_all(Items& items, Function function, Arguments... arguments) {
  size_t count = 0;
  if (!succeeds(function(arguments..., nullptr, &count))) return false;
  items.resize(count);
  return !count || succeeds(function(arguments..., items.data(), &count));
}

inline std::string node_name(const KernelInfo* info) {
  std::string name;
  read_all(name, KernelInfo_GetNodeName, info);
  return name.c_str();
}

// No exception may leave the library.
template <class Run>
Status* guarded(Run run) noexcept {
  try {
    run();
    return nullptr;
  } catch (const Failure& failure) {
    bool is_misuse = failure.status == FERRULE_BAD_ARGUMENT || failure.status == FERRULE_BAD_FIELD;
    return CreateStatus(is_misuse ? invalid_argument : failed, error_text());
  } catch (...) {
    return CreateStatus(failed, "out of memory");
  }
}

inline int type_of(const ShapeInfo* info) {
  int code = get<int>(GetTensorElementType, info);
  int type = 1;
  while (type < type_count && type_table[type].onnx_code != code) ++type;
  if (type == type_count)
    check(fail(FERRULE_BAD_ARGUMENT, "plugins take no tensor of ONNX's type %d. Cast it", code));
  return type;
}

// An extent that is not known yet is negative.
inline FerruleTensor describe(const ShapeInfo* info) {
  size_t rank = get<size_t>(GetDimensionsCount, info);
  if (rank > FERRULE_MAX_RANK)
    check(fail(FERRULE_BAD_ARGUMENT, "a plugin's tensor has at most 8 axes, not %zu", rank));
  FerruleTensor tensor{nullptr, type_of(info), int(rank)};
  require(GetDimensions(info, tensor.shape, rank));
  return tensor;
}

inline FerruleTensor view(const Value* value) {
  FerruleTensor tensor =
      describe(Owned<ShapeInfo>(get<ShapeInfo*>(GetTensorTypeAndShape, value)).get());
  tensor.data = get<void*>(GetTensorMutableData, value);
  return tensor;
}

}  // namespace fr::ort
