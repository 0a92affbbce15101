// The part of PyTorch's stable C ABI that the adapter uses. The functions are looked up when the
// library loads, so that it also opens where there is no PyTorch, as under `ferrule inspect`.
#pragma once

#include <dlfcn.h>

#include "operators.h"
#include "plugins/native/definition.h"

namespace fr::torch {

constexpr int oldest_minor = 11;
// Tells PyTorch how we expect values to be encoded.
constexpr uint64_t abi_version = uint64_t(2) << 56 | uint64_t(oldest_minor) << 48;

struct TensorObject;
struct LibraryObject;
struct ListObject;
struct StringObject;
using Error = int32_t;

// Each entry: the result, the name and the parameters.
#define FR_TORCH_FUNCTIONS(X)                                                             \
  X(Error, aoti_torch_library_init_fragment,                                              \
    (const char*, const char*, uint32_t, LibraryObject**))                                \
  X(Error, aoti_torch_library_init_impl,                                                  \
    (const char*, const char*, const char*, uint32_t, LibraryObject**))                   \
  X(Error, aoti_torch_library_def, (LibraryObject*, const char*))                         \
  X(Error, torch_library_impl, (LibraryObject*, const char*, Kernel, uint64_t))           \
  X(Error, torch_call_dispatcher, (const char*, const char*, uint64_t*, uint64_t))        \
  X(void, aoti_torch_check, (bool, const char*, const char*, uint32_t, const char*))      \
  X(void, aoti_torch_warn, (const char*, const char*, uint32_t, const char*))             \
  X(Error, torch_list_size, (ListObject*, size_t*))                                       \
  X(Error, torch_list_get_item, (ListObject*, size_t, uint64_t*))                         \
  X(Error, torch_delete_list, (ListObject*))                                              \
  X(Error, torch_string_length, (StringObject*, size_t*))                                 \
  X(Error, torch_string_c_str, (StringObject*, const char**))                             \
  X(Error, torch_delete_string, (StringObject*))                                          \
  X(int32_t, aoti_torch_device_type_cpu, ())                                              \
  X(int32_t, aoti_torch_device_type_cuda, ())                                             \
  X(int32_t, aoti_torch_device_type_meta, ())                                             \
  X(int32_t, aoti_torch_layout_strided, ())                                               \
  X(Error, aoti_torch_is_defined, (TensorObject*, bool*))                                 \
  X(Error, aoti_torch_is_contiguous, (TensorObject*, bool*))                              \
  X(Error, aoti_torch_get_layout, (TensorObject*, int32_t*))                              \
  X(Error, aoti_torch_get_dtype, (TensorObject*, int32_t*))                               \
  X(Error, aoti_torch_get_device_type, (TensorObject*, int32_t*))                         \
  X(Error, aoti_torch_get_device_index, (TensorObject*, int32_t*))                        \
  X(Error, aoti_torch_get_dim, (TensorObject*, int64_t*))                                 \
  X(Error, aoti_torch_get_sizes, (TensorObject*, int64_t**))                              \
  X(Error, torch_get_const_data_ptr, (TensorObject*, const void**))                       \
  X(Error, torch_get_mutable_data_ptr, (TensorObject*, void**))                           \
  X(Error, aoti_torch_empty_strided,                                                      \
    (int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, TensorObject**)) \
  X(Error, aoti_torch__reinterpret_tensor,                                                \
    (TensorObject*, int64_t, const int64_t*, const int64_t*, int64_t, TensorObject**))    \
  X(Error, aoti_torch_new_tensor_handle, (TensorObject*, TensorObject**))                 \
  X(Error, aoti_torch_delete_tensor_object, (TensorObject*))                              \
  X(Error, aoti_torch_copy_, (TensorObject*, TensorObject*, int32_t))                     \
  X(Error, torch_get_num_threads, (uint32_t*))                                            \
  X(Error, torch_parallel_for,                                                            \
    (int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*))

// These came after the oldest release that we support, and may be null.
#define FR_LATER_TORCH_FUNCTIONS(X)                                                             \
  X(Error, torch_library_def_with_tags, (LibraryObject*, const char*, const int32_t*, int32_t)) \
  X(int32_t, torch_tag_pt2_compliant_tag, ())                                                   \
  X(int32_t, torch_tag_needs_contiguous_strides, ())                                            \
  X(Error, torch_delete_stable_ivalue, (uint64_t*))                                             \
  X(const char*, torch_exception_get_what_without_backtrace, ())

#define FR_DECLARE(result, name, parameters) inline result(*name) parameters;
FR_TORCH_FUNCTIONS(FR_DECLARE)
FR_LATER_TORCH_FUNCTIONS(FR_DECLARE)
#undef FR_DECLARE

// PyTorch's code for each FerruleType, or -1.
inline int32_t dtypes[type_count];

// A program that links PyTorch statically has no such library, and exports the symbol itself.
inline void* find_symbol(const char* library, const char* name) {
  void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(loaded ? loaded : RTLD_DEFAULT, name);
}

inline void* find_shim(const char* name) { return find_symbol("libtorch_cpu.so", name); }

// Every release since 2.2 has this function.
inline bool is_torch_loaded() { return find_shim("aoti_torch_delete_tensor_object"); }

inline void find_shims() {
  auto version = (uint64_t (*)())find_shim("aoti_torch_abi_version");
  if (const uint64_t found = version ? version() : 0; found < abi_version) {
    const std::string name = found ? "2." + std::to_string(found >> 48 & 0xff) : "an older one";
    check(fail(FERRULE_UNSUPPORTED, "this library needs PyTorch 2.%d or later, but has met %s",
               oldest_minor, name.c_str()));
  }
#define FR_FIND(result, name, parameters) name = (decltype(name))find_shim(#name);
#define FR_REQUIRE(result, name, parameters) \
  if (!name) check(fail(FERRULE_UNSUPPORTED, "this build of PyTorch has no %s", #name));
  FR_TORCH_FUNCTIONS(FR_FIND)
  FR_LATER_TORCH_FUNCTIONS(FR_FIND)
  FR_TORCH_FUNCTIONS(FR_REQUIRE)
#undef FR_FIND
#undef FR_REQUIRE
  for (int type = 0; type < type_count; ++type) {
    const std::string name = std::string("aoti_torch_dtype_") + type_name(type);
    auto code = (int32_t (*)())find_shim(name.c_str());
    dtypes[type] = code ? code() : -1;
  }
}

inline void require(Error error, const char* doing) {
  if (!error) return;
  auto why = torch_exception_get_what_without_backtrace;
  check(fail(FERRULE_DEVICE_FAILED, "PyTorch failed while %s: %s", doing,
             why ? why() : "its log says why"));
}

// What a function gives through its last parameter.
template <class Result, class Object>
Result get(Error (*function)(Object*, Result*), Object* object) {
  Result result;
  require(function(object, &result), "reading an argument");
  return result;
}

inline void* current_stream(int device) {
  static auto function = (Error (*)(int32_t, void**))find_symbol(
      "libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  if (!function) check(fail(FERRULE_UNSUPPORTED, "this build of PyTorch is not for CUDA"));
  void* stream;
  require(function(device, &stream), "finding the current stream");
  return stream;
}

inline void warn(const char* text) { aoti_torch_warn("", "Ferrule", 0, text); }

}  // namespace fr::torch
