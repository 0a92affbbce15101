// Takes an operator's arguments off PyTorch's stack.
#pragma once

#include "tensors.h"

namespace fr::torch {

// A value that is not a list has one item.
struct Argument {
  bool is_given = false;
  std::vector<Tensor> tensors;
  std::string bytes;  // A text, or numbers of eight bytes each.

  Argument(const Parameter& parameter, uint64_t value) {
    if (parameter.is_optional) {
      uint64_t* box = (uint64_t*)value;
      if (!box) return;
      value = *box;
      if (torch_delete_stable_ivalue)
        torch_delete_stable_ivalue(box);
      else
        delete box;
    }
    is_given = true;
    if (!parameter.is_list) {
      take(parameter.kind, value);
      return;
    }
    ListObject* list = (ListObject*)value;
    for (size_t index = 0, size = get(torch_list_size, list); index < size; ++index) {
      require(torch_list_get_item(list, index, &value), "reading a list");
      take(parameter.kind, value);
    }
    torch_delete_list(list);
  }

  int64_t number_count() const { return bytes.size() / sizeof(int64_t); }

  FerruleField as_field(const FerruleFieldInfo& info, Kind kind) const {
    if (!is_given) {
      FerruleField field = info.default_value;
      return field.name = info.name, field;
    }
    if (kind == Kind::text) return {info.name, bytes.data(), int64_t(bytes.size()), FERRULE_TEXT};
    return {info.name, bytes.data(), number_count(),
            kind == Kind::real ? FERRULE_FLOAT64 : FERRULE_INT64};
  }

 private:
  void take(Kind kind, uint64_t value) {
    if (kind == Kind::tensor) {
      Tensor tensor((TensorObject*)value);
      // C++ callers may pass an undefined tensor for none.
      if (get(aoti_torch_is_defined, tensor.object()))
        tensors.push_back(std::move(tensor));
      else
        is_given = false;
    } else if (kind == Kind::text) {
      StringObject* text = (StringObject*)value;
      bytes.assign(get(torch_string_c_str, text), get(torch_string_length, text));
      torch_delete_string(text);
    } else {
      if (kind == Kind::flag) value = uint8_t(value);
      bytes.append((const char*)&value, sizeof value);
    }
  }
};

}  // namespace fr::torch
