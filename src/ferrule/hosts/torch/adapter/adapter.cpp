// Presents the library's plugins to PyTorch as operators.
#include <stdio.h>
#include <stdlib.h>

#include "call.h"

namespace fr::torch {
namespace {

// Returns false, with the error text set, if `run` throws.
template <class Run>
bool succeeds(const char* subject, Run run) noexcept {
  try {
    run();
    return true;
  } catch (const PluginFailure&) {
    return false;
  } catch (const Failure&) {
  } catch (...) {
    fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  }
  // `run_in_halves` names the plugin itself.
  if (strncmp(error_text(), subject, strlen(subject)))
    fail(FERRULE_UNSUPPORTED, "%s: %s", subject, error_text());
  return false;
}

// False if PyTorch refuses the name.
bool define(const Operator& op) {
  LibraryObject *definitions, *kernels;
  const std::string schema = std::string(op.name) + op.schema;
  require(aoti_torch_library_init_fragment(op.name_space, "Ferrule", 0, &definitions),
          "opening a namespace");
  if (torch_library_def_with_tags) {
    const int32_t tags[] = {torch_tag_pt2_compliant_tag(), torch_tag_needs_contiguous_strides()};
    if (torch_library_def_with_tags(definitions, schema.c_str(), tags, 2)) return false;
  } else if (aoti_torch_library_def(definitions, schema.c_str())) {
    return false;
  }
  // This key serves every device, `meta` included, and leaves room for a fake kernel from Python.
  require(aoti_torch_library_init_impl(op.name_space, "CompositeExplicitAutograd", "Ferrule", 0,
                                       &kernels),
          "opening a namespace");
  require(torch_library_impl(kernels, op.name, op.kernel, abi_version), "registering a kernel");
  return true;
}

void register_operators() {
  find_shims();
  const char* waits = getenv("FERRULE_WAIT_FOR_FAULTS");
  waits_for_faults = !waits || strcmp(waits, "0");
  families = new Families;
  std::string taken;
  for (int index = 0; index < ferrule_library()->creator_count; ++index)
    if (const Operator& op = operators[index]; !define(op))
      taken += (taken.empty() ? "" : ", ") + (op.name_space + std::string("::") + op.name);
  if (!taken.empty())
    check(fail(FERRULE_UNSUPPORTED,
               "PyTorch already has these operators, from ferrule.torch or another library, and "
               "goes on using those: %s. Load this library first for its own code to run",
               taken.c_str()));
}

// Null, or why some operators are not this library's.
const char* register_once() {
  if (!is_torch_loaded()) return "Ferrule: PyTorch is not loaded. Load it before this library";
  static const char* problem =
      succeeds("Ferrule", register_operators) ? nullptr : strdup(error_text());
  return problem;
}

// An exception that left a constructor would end the process.
__attribute__((constructor)) void register_on_load() {
  if (!is_torch_loaded()) return;
  if (const char* problem = register_once()) fprintf(stderr, "%s\n", problem);
}

}  // namespace

// PyTorch itself throws, and only once nothing of ours needs unwinding. So its C++ runtime and
// ours need not be the same.
void call_operator(int index, uint64_t* stack) {
  const char* name = ferrule_library()->creators[index]->name;
  if (!succeeds(name, [&] { Call(index, stack).run(stack); }))
    aoti_torch_check(false, operators[index].name, "Ferrule", 0, error_text());
}

extern "C" FR_API const char* ferrule_torch_register() { return register_once(); }

extern "C" FR_API void ferrule_torch_release() {
  if (families) succeeds("Ferrule", [] { families->release(/*even_in_graphs=*/true); });
}

}  // namespace fr::torch
