// The entries of the C ABI.
#include <string.h>

#include <algorithm>
#include <functional>
#include <optional>

#include "constants.h"
#include "in_place.h"

namespace fr {
namespace {

// A variant whose constants are on its device.
struct Ready {
  const Variant* variant;
  GpuContext* context;  // Null on the CPU.
  Constants constants;

  bool is_alive() const { return !context || context->is_alive(); }
};

// Where a plugin's kernels report failures in one CUDA context, unless the call names a place.
struct OwnFault {
  GpuContext* context;
  FaultSlot* slot;
};

// A variant as it applies to inputs of one signature.
struct Choice {
  int tactic;
  const Variant* variant;
  Rules workspace;
};

// The tactics that tuned kernels offer on one device.
struct Configured {
  FerruleDevice device;
  std::vector<int> ids;
  std::optional<Rules> narrowest;
};

// All that follows from the inputs' types and ranks.
struct Signature {
  Rules rules;
  FerruleShapeRules shape_rules;
  std::deque<Choice> choices;
  std::deque<Configured> configured;
};

// What clones with the same fields share. Nothing in it moves or goes until it does.
struct State {
  State(const Definition& definition, const FerruleField* given, int count, const State* base)
      : definition(definition),
        fields(definition, given, count, base ? &base->fields : nullptr),
        family(base ? base->family : std::make_shared<Family>()) {
    Rules::validate(definition, fields);
  }

  Signature& signature(const FerruleTensor* inputs, int count) {
    std::lock_guard lock(mutex);
    for (Signature& known : signatures)
      if (known.rules.matches(inputs, count)) return known;
    Signature& added = signatures.emplace_back(Signature{Rules(definition, fields, inputs, count)});
    added.shape_rules = added.rules.shape_rules();
    return added;
  }

  const Choice* loaded_choice(Signature& signature, FerruleDevice device, int tactic) {
    std::lock_guard lock(mutex);
    for (const Choice& known : signature.choices)
      if (known.tactic == tactic && same_device(known.variant->device, device)) return &known;
    return nullptr;
  }

  const Choice& choice(Signature& signature, FerruleDevice device, int tactic) {
    if (const Choice* known = loaded_choice(signature, device, tactic)) return *known;
    const Variant& variant = definition.variant(signature.rules.variant_key(tactic), device);
    const Gpu* gpu = gpu_of(device);
    Rules workspace =
        signature.rules.with_workspace(variant.workspace, gpu ? gpu->multiprocessors : 0);
    std::lock_guard lock(mutex);
    return signature.choices.emplace_back(Choice{tactic, &variant, std::move(workspace)});
  }

  const Configured& configured_tactics(Signature& signature, FerruleDevice device) {
    {
      std::lock_guard lock(mutex);
      for (const Configured& known : signature.configured)
        if (same_device(known.device, device)) return known;
    }
    auto [ids, formula] = definition.configured_tactics(signature.rules.variant_key(0), device);
    Configured found{device, std::move(ids)};
    const Gpu* gpu = gpu_of(device);
    if (!formula.nodes.empty())
      found.narrowest.emplace(
          signature.rules.with_workspace(formula, gpu ? gpu->multiprocessors : 0));
    std::lock_guard lock(mutex);
    return signature.configured.emplace_back(std::move(found));
  }

  static const Gpu* gpu_of(FerruleDevice device) {
    const Gpu* gpu = nullptr;
    if (device.kind != FERRULE_CPU) check(find_gpu(device.index, &gpu));
    return gpu;
  }

  const Definition& definition;
  const Fields fields;
  const std::shared_ptr<Family> family;
  Mutex mutex;
  std::deque<Signature> signatures;
};

bool applies(const Tactic& tactic, FerruleDevice device) {
  if (tactic.device_kind && tactic.device_kind != device.kind) return false;
  const Gpu* gpu = State::gpu_of(device);
  return !gpu || (tactic.lowest_capability <= gpu->compute_capability &&
                  gpu->compute_capability <= tactic.highest_capability);
}

int usable_tactic(State& state, Signature& signature, FerruleDevice device, int wanted) {
  for (const Tactic* tactic : signature.rules.tactics())
    if (tactic->id == wanted && applies(*tactic, device)) return wanted;
  if (wanted < first_configured_tactic) return 0;
  const auto& [_, ids, narrowest] = state.configured_tactics(signature, device);
  if (wanted >= first_partial_tactic && narrowest) return wanted;
  return std::count(ids.begin(), ids.end(), wanted) ? wanted : 0;
}

std::vector<int> usable_tactics(State& state, Signature& signature, FerruleDevice device) {
  std::vector<int> ids;
  for (const Tactic* tactic : signature.rules.tactics())
    if (applies(*tactic, device)) ids.push_back(tactic->id);
  for (int id : state.configured_tactics(signature, device).ids) ids.push_back(id);
  return ids;
}

}  // namespace
}  // namespace fr

struct FerrulePlugin {
  std::shared_ptr<fr::State> state;
  mutable fr::Mutex mutex;
  std::vector<std::shared_ptr<const fr::Ready>> ready;
  // Of a clone with changed fields: the source's data, held until this has taken what it can use.
  std::vector<std::shared_ptr<const fr::Ready>> inherited;
  // What CUDA graphs point to, which must stay when the constant inputs change.
  std::vector<std::shared_ptr<const fr::Ready>> captured;
  std::vector<fr::OwnFault> faults;

  ~FerrulePlugin() {
    for (auto [context, slot] : faults)
      if (context->is_alive()) fr::release_fault_slot(slot);
  }
};

namespace fr {
namespace {

template <class Run>
int guarded(const FerruleCreator& creator, Run run) noexcept {
  int status;
  try {
    run();
    return FERRULE_OK;
  } catch (const Failure& failure) {
    status = failure.status;
  } catch (...) {
    status = fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  }
  return fail(status, "%s: %s", creator.name, error_text());
}

template <class Item, class Test>
void erase_where(std::vector<Item>& items, Test test) {
  items.erase(std::remove_if(items.begin(), items.end(), test), items.end());
}

// Null unless the variant has been prepared, with the constant inputs that this call has, in a
// context that `suits`.
template <class Suits>
std::shared_ptr<const Ready> find_ready(FerrulePlugin& plugin, const Rules& rules,
                                        const Variant* variant, const FerruleCall& call,
                                        Suits suits) {
  auto is_current = [&](const Ready& ready) {
    for (int field : plugin.state->fields.constant_inputs) {
      int slot = plugin.state->definition.first_field_slot() + field;
      const FerruleTensor &old = ready.constants.slots[slot],
                          now = flattened(call.inputs[rules.position_of(slot)]);
      if (old.data != now.data || old.version != now.version || old.shape[0] != now.shape[0])
        return false;
    }
    return true;
  };
  std::lock_guard lock(plugin.mutex);
  for (const auto& ready : plugin.ready)
    if (ready->variant == variant && is_current(*ready) && suits(*ready)) return ready;
  return nullptr;
}

// The slot of the scope's context, or else of any that lives, since kernels of all can write it.
FaultSlot* own_fault(FerrulePlugin& plugin, const DeviceScope& scope) {
  std::lock_guard lock(plugin.mutex);
  for (auto [context, slot] : plugin.faults)
    if (context->id == scope.context_id) return slot;
  for (auto [context, slot] : plugin.faults)
    if (context->is_alive()) return slot;
  return nullptr;
}

// The scope's context is `context`.
void add_own_fault(FerrulePlugin& plugin, const DeviceScope& scope, GpuContext* context) {
  std::lock_guard lock(plugin.mutex);
  for (const OwnFault& known : plugin.faults)
    if (known.context == context) return;
  erase_where(plugin.faults, [](OwnFault& old) { return !old.context->is_alive(); });
  OutsideCapture relaxed(scope);
  FaultSlot* slot;
  check(acquire_fault_slot(&slot));
  plugin.faults.push_back({context, slot});
}

void take_own_fault(FerrulePlugin& plugin) {
  std::lock_guard lock(plugin.mutex);
  for (auto [context, slot] : plugin.faults)
    if (context->is_alive()) check(take_fault(slot));
}

void require_memory(const FerruleTensor& tensor, const char* kind, int index) {
  if (tensor.type && !tensor.data && element_count(tensor))
    check(fail(FERRULE_BAD_ARGUMENT, "%s %d has the shape %s but no memory", kind, index,
               shape_text(tensor.shape, tensor.rank).text));
}

void keep_if_captured(FerrulePlugin& plugin, const std::shared_ptr<const Ready>& ready,
                      const FerruleCall& call) {
  if (call.device.kind != FERRULE_CUDA || plugin.state->fields.constant_inputs.empty()) return;
  int is_capturing = 0;
  if (driver.is_capturing(call.stream, &is_capturing) || !is_capturing) return;
  std::lock_guard lock(plugin.mutex);
  if (!std::count(plugin.captured.begin(), plugin.captured.end(), ready))
    plugin.captured.push_back(ready);
}

void prepare(FerrulePlugin& plugin, const FerruleCall& call) {
  State& state = *plugin.state;
  Signature& signature = state.signature(call.inputs, call.input_count);
  const Rules& rules = signature.rules;
  const int tactic = usable_tactic(state, signature, call.device, call.tactic);
  const Variant* variant = state.choice(signature, call.device, tactic).variant;
  DeviceScope scope(call.device);
  GpuContext* context;
  check(scope.context(&context));
  if (context && !call.fault) add_own_fault(plugin, scope, context);
  auto is_here = [&](const Ready& ready) { return ready.context == context; };
  if (auto known = find_ready(plugin, rules, variant, call, is_here))
    return keep_if_captured(plugin, known, call);
  for (int index = call.input_count - int(state.fields.constant_inputs.size());
       index < call.input_count; ++index)
    require_memory(call.inputs[index], "input", index);
  auto fresh = std::make_shared<const Ready>(
      Ready{variant, context,
            state.family->prepare(state.definition, state.fields, rules, variant->enqueue, call)});
  keep_if_captured(plugin, fresh, call);
  std::lock_guard lock(plugin.mutex);
  erase_where(plugin.ready, [&](auto& old) {
    return (old->variant == variant && is_here(*old)) || !old->is_alive();
  });
  erase_where(plugin.captured, [](auto& old) { return !old->is_alive(); });
  plugin.ready.push_back(fresh);
  plugin.inherited.clear();
}

// Checks an output that the host passed, and returns the bytes that it has.
int64_t output_capacity(const FerruleCall& call, int index, const FerruleInferred& wanted,
                        const char* name) {
  if (wanted.dependent_axes && call.phase == FERRULE_PHASE_SIZES) return 0;
  const FerruleTensor &given = call.outputs[index], &bound = wanted.tensor;
  bool fits = given.type == bound.type && given.rank == bound.rank;
  for (int axis = 0; fits && axis < bound.rank; ++axis)
    fits = wanted.dependent_axes >> axis & 1
               ? given.shape[axis] >= 0 && given.shape[axis] <= bound.shape[axis]
               : given.shape[axis] == bound.shape[axis];
  if (!fits)
    check(fail(FERRULE_BAD_ARGUMENT,
               "the output `%s` must be %s of shape %s%s, but is %s of shape %s", name,
               type_name(bound.type), wanted.dependent_axes ? "at most " : "",
               shape_text(bound.shape, bound.rank).text, type_name(given.type),
               shape_text(given.shape, given.rank).text));
  require_memory(given, "output", index);
  return byte_count(given);
}

void tell_fault_watch(const FerruleCall& call, bool may_fault) {
  if (FerruleExtension* watch = ferrule_extension(call.extensions, FERRULE_EXTENSION_FAULT_WATCH))
    reinterpret_cast<FerruleFaultWatch*>(watch)->may_fault = may_fault;
}

void enqueue(FerrulePlugin& plugin, FerruleCall& call) {
  State& state = *plugin.state;
  const Definition& definition = state.definition;
  Signature& signature = state.signature(call.inputs, call.input_count);
  const Rules& rules = signature.rules;
  FerruleInferred inferred[FERRULE_MAX_TENSORS];
  rules.infer({call.inputs, call.inputs, call.input_count}, nullptr, inferred, nullptr);
  if (call.output_count != definition.output_count || !call.outputs)
    check(fail(FERRULE_BAD_ARGUMENT, "it has %d outputs, but got %d", definition.output_count,
               call.output_count));
  if (!is_aligned(call.workspace, workspace_alignment) ||
      (call.workspace_bytes > 0 && !call.workspace))
    check(fail(FERRULE_BAD_ARGUMENT, "the workspace must exist, and be aligned to 256 bytes"));
  const int tactic = usable_tactic(state, signature, call.device, call.tactic);
  const Choice* choice = state.loaded_choice(signature, call.device, tactic);
  DeviceScope scope(call.device);
  check(scope.status);
  auto is_here = [&](const Ready& ready) {
    return !scope.gpu || ready.context->id == scope.context_id;
  };
  auto ready = choice ? find_ready(plugin, rules, choice->variant, call, is_here) : nullptr;
  // A green context, for one, can use what was prepared in another.
  if (choice && !ready)
    ready = find_ready(plugin, rules, choice->variant, call, std::mem_fn(&Ready::is_alive));
  FaultSlot* fault = call.fault || !scope.gpu ? call.fault : own_fault(plugin, scope);
  if (!ready || (!fault && scope.gpu))
    check(fail(FERRULE_NOT_PREPARED,
               "call `prepare` first, for this device, CUDA context, tactic, types and constants"));

  const std::vector<FerruleTensor>& constants = ready->constants.slots;
  auto* slots = (FerruleTensor*)__builtin_alloca(constants.size() * sizeof(FerruleTensor));
  std::copy(constants.begin(), constants.end(), slots);
  int64_t capacities[2 * FERRULE_MAX_TENSORS], bounds[2 * FERRULE_MAX_TENSORS];
  const int first_output = definition.first_output_slot();
  for (int slot = 0; slot < first_output; ++slot)
    if (rules.position_of(slot) >= 0)
      require_memory(slots[slot] = call.inputs[slot], "input", slot);
  uint32_t size_tensors = 0;
  for (int index = 0, slot = first_output; index < definition.output_count; ++index, ++slot) {
    capacities[slot] =
        output_capacity(call, index, inferred[index], definition.outputs[index].name);
    bounds[slot] = inferred[index].upper;
    slots[slot] = inferred[index].tensor;
    slots[slot].data = capacities[slot] ? call.outputs[index].data : nullptr;
    size_tensors |= uint32_t(definition.outputs[index].is_size_tensor) << index;
  }
  // Without a size tensor, everything belongs to the first half.
  if (!size_tensors && call.phase == FERRULE_PHASE_DATA) return tell_fault_watch(call, false);
  if (!definition.in_place_inputs.empty())
    InPlace(definition, call, capacities + first_output).bind(slots);

  Frame frame{};
  frame.device = call.device;
  frame.stream = call.stream;
  frame.host = call.host;
  frame.fault = fault;
  frame.slots = slots;
  frame.capacities = capacities;
  frame.bounds = bounds;
  frame.part_count = rules.part_count();
  frame.workspace = (char*)call.workspace;
  frame.workspace_bytes = call.workspace_bytes;
  frame.phase = call.phase;
  frame.mirrors = call.mirrors;
  frame.interrupt = interrupt_of(call);
  check(run_program(ready->variant->enqueue.loaded, scope, frame));
  call.settled = size_tensors & ~frame.written[1];
  call.mirrored = frame.mirrored;
  tell_fault_watch(call, scope.gpu && frame.may_fault);
}

int64_t workspace_size(State& state, FerruleDevice device, int wanted, InputRange inputs) {
  Signature& signature = state.signature(inputs.high, inputs.count);
  auto bytes = [&](int tactic) {
    return state.choice(signature, device, tactic).workspace.most_workspace(inputs);
  };
  if (wanted >= 0) return bytes(usable_tactic(state, signature, device, wanted));
  int64_t most = 0;
  for (int tactic : usable_tactics(state, signature, device)) most = max(most, bytes(tactic));
  return most;
}

int32_t create(const FerruleCreator* creator, uint64_t known, const FerruleField* fields,
               int32_t count, FerrulePlugin** made) {
  return guarded(*creator, [&] {
    for (const FerruleExtension* needed = creator->extensions; needed; needed = needed->next)
      if (!(known >> needed->kind & 1))
        check(fail(FERRULE_UNSUPPORTED,
                   "it has %s input, which this host does not know. Upgrade Ferrule, or in C say "
                   "what the host knows through `ferrule_create`",
                   needed->kind == FERRULE_EXTENSION_IN_PLACE ? "an in-place" : "a variadic"));
    const auto& definition = *static_cast<const Definition*>(creator);
    *made = new FerrulePlugin{std::make_shared<State>(definition, fields, count, nullptr)};
  });
}

FerruleCreate create_extension{{FERRULE_EXTENSION_CREATE}, create};

FerrulePlugin* clone(const FerrulePlugin& source, const FerruleField* changes, int count) {
  auto plugin = std::make_unique<FerrulePlugin>();
  State& base = *source.state;
  plugin->state =
      count ? std::make_shared<State>(base.definition, changes, count, &base) : source.state;
  std::unique_lock lock(source.mutex);
  plugin->inherited = source.inherited;
  auto& taken = count ? plugin->inherited : plugin->ready;
  taken.insert(taken.end(), source.ready.begin(), source.ready.end());
  const std::vector<OwnFault> faults = count ? std::vector<OwnFault>() : source.faults;
  lock.unlock();
  for (const OwnFault& fault : faults)
    if (DeviceScope scope(fault.context); !scope.status)
      add_own_fault(*plugin, scope, fault.context);
  return plugin.release();
}

}  // namespace

int narrow_tactic(FerrulePlugin* plugin, FerruleCall* call) {
  State& state = *plugin->state;
  return guarded(state.definition, [&] {
    Signature& signature = state.signature(call->inputs, call->input_count);
    if (const auto& rules = state.configured_tactics(signature, call->device).narrowest)
      call->tactic = int(rules->exact_value({call->inputs, call->inputs, call->input_count}, 0));
  });
}

FerruleLibrary make_library(const FerruleCreator* const* creators, int count,
                            const char* build_info) {
  FerruleLibrary library{FERRULE_ABI_VERSION, count, creators, build_info};
  library.error_text = []() -> const char* { return error_text(); };
  library.create = [](const FerruleCreator* creator, const FerruleField* fields, int32_t count,
                      FerrulePlugin** made) { return create(creator, 0, fields, count, made); };
  library.extensions = &create_extension.extension;
  library.clone = [](const FerrulePlugin* source, const FerruleField* changes, int32_t count,
                     FerrulePlugin** made) {
    return guarded(source->state->definition, [&] { *made = clone(*source, changes, count); });
  };
  library.destroy = [](FerrulePlugin* plugin) { delete plugin; };
  library.serialize = [](const FerrulePlugin* plugin, const FerruleField** fields, int32_t* count) {
    *fields = plugin->state->fields.serialized.data();
    *count = int32_t(plugin->state->fields.serialized.size());
  };
  library.shape_rules = [](FerrulePlugin* plugin, const FerruleTensor* inputs, int32_t count,
                           const FerruleShapeRules** rules) {
    return guarded(plugin->state->definition,
                   [&] { *rules = &plugin->state->signature(inputs, count).shape_rules; });
  };
  library.infer = [](FerrulePlugin* plugin, const FerruleTensor* low, const FerruleTensor* high,
                     int32_t count, const int64_t* sizes, FerruleInferred* outputs,
                     FerruleTensor* least) {
    return guarded(plugin->state->definition, [&] {
      plugin->state->signature(high, count).rules.infer({low, high, count}, sizes, outputs, least);
    });
  };
  library.tactics = [](FerrulePlugin* plugin, FerruleDevice device, const FerruleTensor* inputs,
                       int32_t input_count, int32_t* ids, int32_t* count) {
    return guarded(plugin->state->definition, [&] {
      State& state = *plugin->state;
      int found = 0;
      for (int tactic : usable_tactics(state, state.signature(inputs, input_count), device))
        if (found++ < *count) ids[found - 1] = tactic;
      *count = found;
    });
  };
  library.workspace_size = [](FerrulePlugin* plugin, FerruleDevice device, int32_t tactic,
                              const FerruleTensor* low, const FerruleTensor* high, int32_t count,
                              int64_t* bytes) {
    return guarded(plugin->state->definition, [&] {
      *bytes = workspace_size(*plugin->state, device, tactic, {low, high, count});
    });
  };
  library.prepare = [](FerrulePlugin* plugin, const FerruleCall* call) {
    return guarded(plugin->state->definition, [&] { prepare(*plugin, *call); });
  };
  library.enqueue = [](FerrulePlugin* plugin, FerruleCall* call) {
    return guarded(plugin->state->definition, [&] { enqueue(*plugin, *call); });
  };
  library.take_fault = [](FerrulePlugin* plugin) {
    return guarded(plugin->state->definition, [&] { take_own_fault(*plugin); });
  };
  return library;
}

}  // namespace fr
