// PyTorch's tensors, as the C ABI sees them.
#pragma once

#include <algorithm>

#include "shims.h"

namespace fr::torch {

// A device, by PyTorch's codes.
struct Place {
  int32_t type, index;

  static Place cpu() { return {aoti_torch_device_type_cpu(), -1}; }
  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }
  bool is_meta() const { return type == aoti_torch_device_type_meta(); }
  bool operator!=(Place other) const {
    return type != other.type || (is_cuda() && index != other.index);
  }
  FerruleDevice device() const {
    return is_cuda() ? FerruleDevice{FERRULE_CUDA, index} : FerruleDevice{FERRULE_CPU, 0};
  }
  std::string text() const { return is_meta() ? "meta" : device_text(device()).text; }
};

// Owns a reference.
class Tensor {
 public:
  explicit Tensor(TensorObject* object = nullptr) : object_(object) {}
  explicit operator bool() const { return bool(object_); }
  TensorObject* object() const { return object_.get(); }
  uint64_t release() { return uint64_t(object_.release()); }

  static Tensor empty(const FerruleTensor& form, Place place) {
    if (dtypes[form.type] < 0)
      check(fail(FERRULE_UNSUPPORTED, "PyTorch has no type for %s", type_name(form.type)));
    TensorObject* made;
    require(aoti_torch_empty_strided(form.rank, form.shape, Strides(form).of, dtypes[form.type],
                                     place.type, place.index, &made),
            "allocating a tensor");
    return Tensor(made);
  }

  // A dense one, of the same shape and of `form`'s type.
  Tensor copy(const FerruleTensor& form, Place place) const {
    Tensor made = empty(form, place);
    require(aoti_torch_copy_(made.object(), object(), 0), "copying a tensor");
    return made;
  }

  // Another tensor on the same dense memory, which stays there whatever is assigned to this one.
  Tensor alias(const FerruleTensor& form) const {
    TensorObject* made;
    require(
        aoti_torch__reinterpret_tensor(object(), form.rank, form.shape, Strides(form).of, 0, &made),
        "viewing a tensor");
    return Tensor(made);
  }

  Place place() const {
    return {get(aoti_torch_get_device_type, object()), get(aoti_torch_get_device_index, object())};
  }
  bool is_contiguous() const { return get(aoti_torch_is_contiguous, object()); }
  void* data() const { return const_cast<void*>(get(torch_get_const_data_ptr, object())); }
  void* data_to_write() const { return get(torch_get_mutable_data_ptr, object()); }

  // Its type and shape, with no memory.
  FerruleTensor form(const char* name) const {
    auto refuse = [&](const char* problem) {
      check(fail(FERRULE_BAD_ARGUMENT, "`%s` %s", name, problem));
    };
    if (get(aoti_torch_get_layout, object()) != aoti_torch_layout_strided())
      refuse("is not a dense tensor. Convert it first");
    const int32_t* found =
        std::find(dtypes, dtypes + type_count, get(aoti_torch_get_dtype, object()));
    if (found == dtypes + type_count) refuse("has a type that no plugin takes. Convert it first");
    const int64_t rank = get(aoti_torch_get_dim, object());
    if (rank > FERRULE_MAX_RANK) refuse("has more than 8 axes");
    int64_t* sizes;
    if (aoti_torch_get_sizes(object(), &sizes))
      refuse(
          "has sizes that are not plain numbers. To trace with dynamic shapes, call "
          "ferrule.torch.operator for the plugin first");
    FerruleTensor form{nullptr, int32_t(found - dtypes), int32_t(rank)};
    std::copy(sizes, sizes + rank, form.shape);
    return form;
  }

  // The count of writes to it, or -1 for a tensor from inference mode, which keeps none.
  int64_t version() const {
    return uint8_t(ask("aten::is_inference", *this)) ? -1 : ask("aten::_version", *this);
  }
  // The stable ABI has no call for this, but a copy onto itself counts, and moves nothing.
  void count_write() const {
    require(aoti_torch_copy_(object(), object(), 0), "changing an input in place");
  }
  // Whether both are the same view of one storage object, and not merely at one address.
  bool is_set_to(const Tensor& other) const {
    return uint8_t(ask("aten::is_set_to", *this, other));
  }

 private:
  struct Strides {
    int64_t of[FERRULE_MAX_RANK];
    explicit Strides(const FerruleTensor& form) {
      for (int64_t axis = form.rank, step = 1; axis--; step *= max<int64_t>(form.shape[axis], 1))
        of[axis] = step;
    }
  };
  struct Delete {
    void operator()(TensorObject* object) const { aoti_torch_delete_tensor_object(object); }
  };

  // The dispatcher takes over the references that it is given.
  template <class... Tensors>
  static int64_t ask(const char* name, const Tensors&... tensors) {
    uint64_t stack[] = {uint64_t(get(aoti_torch_new_tensor_handle, tensors.object()))...};
    require(torch_call_dispatcher(name, "", stack, abi_version), "examining a constant array");
    return int64_t(stack[0]);
  }

  std::unique_ptr<TensorObject, Delete> object_;
};

}  // namespace fr::torch
