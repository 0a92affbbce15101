// One plugin of a V3 library, taken through TensorRT's lifecycles on behalf of Ferrule's ABI.
#pragma once

#include <map>
#include <utility>

#include "hosts/tensorrt/harness/builder.h"
#include "hosts/tensorrt/harness/engine.h"
#include "hosts/tensorrt/harness/fields.h"

namespace fr::tensorrt {

// Made by hosting.py, which keeps it alive.
struct HostedCreator {
  FerruleCreator description;
  nv::IPluginCreatorV3One* creator;
  int32_t is_ours;  // Exported by Ferrule, and so knows the reserved fields.
  int32_t runs_on_cpu, runs_on_cuda;
};

// The outcome of the build lifecycle for one CUDA context, or the CPU, and one range of shapes.
struct Build {
  std::vector<int32_t> kinds;
  std::vector<int64_t> low, high;
  int64_t workspace;
  std::vector<int32_t> tactics, aliases;
  std::shared_ptr<Engine> engine;

  int32_t usable(int32_t tactic) const {
    return std::count(tactics.begin(), tactics.end(), tactic) ? tactic : tactics[0];
  }

  bool covers(const std::vector<int64_t>& least, const std::vector<int64_t>& most) const {
    return std::equal(low.begin(), low.end(), least.begin(), std::less_equal()) &&
           std::equal(high.begin(), high.end(), most.begin(), std::greater_equal());
  }
};

class HostedPlugin {
 public:
  const HostedCreator& hosted;
  const std::shared_ptr<const GivenFields> fields;

  HostedPlugin(const HostedCreator& hosted, std::shared_ptr<const GivenFields> fields)
      : hosted(hosted), fields(std::move(fields)) {
    output_count_ = prototype(hosted.runs_on_cpu, "").build().getNbOutputs();
    if (output_count_ < 1 || output_count_ > FERRULE_MAX_TENSORS)
      refuse("it has ", output_count_, " outputs, and from 1 to ", FERRULE_MAX_TENSORS,
             " are allowed");
  }

  HostedPlugin(const HostedPlugin& source)
      : hosted(source.hosted), fields(source.fields), output_count_(source.output_count_) {
    std::lock_guard lock(source.mutex_);
    for (const auto& [key, object] : source.prototypes_) prototypes_.emplace(key, object.clone());
    builds_ = source.builds_;
  }

  int32_t output_count() const { return output_count_; }

  const FerruleShapeRules& shape_rules(const FerruleTensor* inputs, int32_t count) {
    std::lock_guard lock(mutex_);
    Wiring wiring = wire(inputs, count);
    nv::IPluginV3OneBuild& plugin = prototype(hosted.runs_on_cpu, wiring.input_types).build();
    auto entry = rules_
                     .try_emplace(kinds_of(inputs, count), plugin, wiring, output_count_, inputs,
                                  inputs, true)
                     .first;
    mark_size_tensors(entry->second.get());
    return entry->second.get();
  }

  Profile infer(const FerruleTensor* low, const FerruleTensor* high, int32_t count,
                const int64_t* sizes) {
    std::lock_guard lock(mutex_);
    return infer_unlocked(wire(low, count), low, high, sizes);
  }

  // Any build for these types and ranks. The shapes are read only if there is none yet.
  const Build& any_build(FerruleDevice device, const FerruleTensor* inputs, int32_t count) {
    std::lock_guard lock(mutex_);
    const Build* found = find(device, kinds_of(inputs, count), [](const Build&) { return true; });
    return found ? *found : build(device, inputs, inputs, count);
  }

  const Build& covering_build(FerruleDevice device, const FerruleTensor* low,
                              const FerruleTensor* high, int32_t count,
                              int64_t workspace = INT64_MAX) {
    std::lock_guard lock(mutex_);
    Wiring wiring = wire(low, count);
    std::vector<int64_t> least = extents_of(wiring, low), most = extents_of(wiring, high);
    const Build* found = find(device, kinds_of(low, count), [&](const Build& build) {
      return build.covers(least, most) && build.workspace <= workspace;
    });
    return found ? *found : build(device, low, high, count);
  }

  void enqueue(const FerruleCall& call) {
    int64_t room = call.workspace ? call.workspace_bytes : 0;
    const Build& build =
        covering_build(call.device, call.inputs, call.inputs, call.input_count, room);
    if (build.workspace > room)
      refuse("the workspace has ", room, " bytes, but this call needs ", build.workspace);
    if (call.output_count != output_count_)
      refuse("expected ", output_count_, " outputs, but got ", call.output_count);
    Wiring wiring = wire(call.inputs, call.input_count);
    std::vector<const void*> inputs;
    std::vector<void*> outputs;
    for (int32_t i : wiring.tensors) inputs.push_back(call.inputs[i].data);
    for (const FerruleTensor& output : span(call.outputs, output_count_))
      outputs.push_back(output.data);
    DeviceScope scope(call.device);
    check(scope.status);
    build.engine->with_context(call.stream, build.usable(call.tactic), [&](Context& context) {
      announce_shapes(context, wiring, call, inputs);
      // A foreign plugin's description does not tell the caller that an input will change.
      for (int32_t i = 0; i < output_count_ && !hosted.is_ours; ++i)
        if (int32_t input = build.aliases[i]; input >= 0 && inputs[input] != outputs[i])
          copy(call.device, outputs[i], std::exchange(inputs[input], outputs[i]),
               byte_count(call.outputs[i]), call.stream);
      const nv::PluginTensorDesc* in = context.descriptors.data();
      int32_t status = context.plugin.runtime().enqueue(
          in, in + inputs.size(), inputs.data(), outputs.data(), call.workspace, call.stream);
      // Our own plugins return a FerruleStatus.
      expect_success(status, "enqueue", hosted.is_ours ? status : FERRULE_KERNEL_FAULT);
    });
  }

 private:
  int32_t output_count_;
  mutable std::mutex mutex_;
  std::map<std::pair<bool, std::string>, Object> prototypes_;
  std::map<std::vector<int32_t>, RecordedRules> rules_;
  // Never dropped: a captured CUDA graph may use the memory of any of them.
  std::vector<std::shared_ptr<const Build>> builds_;

  Wiring wire(const FerruleTensor* inputs, int32_t count) const {
    if (output_count_ != hosted.description.output_count)
      refuse("it has ", output_count_, " outputs, but its creator was described with ",
             hosted.description.output_count);
    if (ferrule_is_variadic(&hosted.description)) check_parts(inputs, count);
    Wiring wiring(hosted.description, inputs, count);
    if (!wiring.input_types.empty() && !hosted.is_ours)
      refuse("TensorRT can leave out only the last inputs of a plugin");
    return wiring;
  }

  // TensorRT would close the gap, and the plugin would take one input for another.
  void check_parts(const FerruleTensor* inputs, int32_t count) const {
    int32_t first = hosted.description.input_count - 1, end = count - fields->constant_count();
    auto is_absent = [](const FerruleTensor& part) { return part.type == FERRULE_ABSENT; };
    if (end <= first || std::any_of(inputs + first, inputs + end, is_absent))
      refuse("`", hosted.description.inputs[first].name,
             "` takes one or more tensors, and none can be left out");
  }

  // A foreign plugin has a description of its own, which could not tell these beforehand.
  void mark_size_tensors(const FerruleShapeRules& rules) const {
    auto* outputs = const_cast<FerruleOutputInfo*>(hosted.description.outputs);
    for (int32_t i = 0; i < output_count_; ++i)
      if (rules.outputs[i].upper >= 0 && !outputs[i].is_size_tensor) outputs[i].is_size_tensor = 1;
  }

  Profile profile(const Object& object, const Wiring& wiring, const FerruleTensor* low,
                  const FerruleTensor* high, const int64_t* sizes = nullptr) const {
    RecordedRules rules(object.build(), wiring, output_count_, low, high, false);
    mark_size_tensors(rules.get());
    // There is no calibration here. Our own plugins take their scales from fields instead.
    Profile found(rules, wiring, output_count_, low, high, sizes, hosted.is_ours ? -1.0f : 1.0f);
    // A count that no extent uses is a plain output to TensorRT, which is told of no bound.
    for (int32_t i = 0; i < output_count_; ++i)
      if (hosted.description.outputs[i].is_size_tensor && rules.get().outputs[i].upper < 0)
        found.most[i].upper = found.most[i].tensor.type == FERRULE_INT32 ? INT32_MAX : max_elements;
    return found;
  }

  Profile infer_unlocked(const Wiring& wiring, const FerruleTensor* low, const FerruleTensor* high,
                         const int64_t* sizes) {
    return profile(prototype(hosted.runs_on_cpu, wiring.input_types), wiring, low, high, sizes);
  }

  // What a network would hold: a clone, whose source has been deleted.
  const Object& prototype(bool on_cpu, const std::string& input_types) {
    std::pair key(on_cpu && hosted.is_ours, input_types);
    if (auto found = prototypes_.find(key); found != prototypes_.end()) return found->second;
    std::vector<nv::PluginField> given = fields->for_tensorrt();
    if (key.first) given.push_back({kOnCpu, "", nv::PluginFieldType::kCHAR, 1});
    if (!input_types.empty())
      given.push_back({kInputTypes, input_types.c_str(), nv::PluginFieldType::kCHAR,
                       static_cast<int32_t>(input_types.size())});
    nv::PluginFieldCollection collection = {static_cast<int32_t>(given.size()), given.data()};
    return prototypes_
        .emplace(key,
                 Object::create(*hosted.creator, collection, nv::TensorRTPhase::kBUILD).clone())
        .first->second;
  }

  template <class Suits>
  const Build* find(FerruleDevice device, const std::vector<int32_t>& kinds, Suits suits) const {
    const GpuContext* context = context_of(device);
    for (auto build = builds_.rbegin(); build != builds_.rend(); ++build)
      if ((*build)->engine->gpu_context == context && (*build)->kinds == kinds && suits(**build))
        return build->get();
    return nullptr;
  }

  const Build& build(FerruleDevice device, const FerruleTensor* low, const FerruleTensor* high,
                     int32_t count) {
    bool on_cpu = device.kind == FERRULE_CPU;
    if (!(on_cpu ? hosted.runs_on_cpu : hosted.runs_on_cuda))
      raise(FERRULE_UNSUPPORTED, "its library holds no code for the ", on_cpu ? "CPU" : "GPU");
    DeviceScope scope(device);
    check(scope.status);
    OutsideCapture relaxed(scope);
    Wiring wiring = wire(low, count);
    Object layer = prototype(on_cpu, wiring.input_types).clone();
    Profile range = profile(layer, wiring, low, high);
    std::vector<int32_t> aliases = aliases_of(layer.build(), range), kinds = kinds_of(low, count);
    Builder builder(layer, range, device);
    // A single tactic is not timed. Nor, as with a timing cache, is a layer that has been.
    if (builder.tactics.size() > 1 && !find(device, kinds, [](const Build&) { return true; }))
      builder.rehearse(infer_unlocked(wiring, low, low, nullptr), aliases, hosted.is_ours);
    std::shared_ptr<Engine> engine = engine_for(builder.serialize(), device);
    builds_.push_back(
        std::make_shared<Build>(Build{kinds, extents_of(wiring, low), extents_of(wiring, high),
                                      builder.workspace, builder.tactics, aliases, engine}));
    return *builds_.back();
  }

  // Builds that serialize alike share one plugin, and so one copy of its weights.
  std::shared_ptr<Engine> engine_for(const StoredFields& stored, FerruleDevice device) const {
    std::vector<size_t> digest = stored.digest();
    for (const auto& build : builds_)
      if (build->engine->gpu_context == context_of(device) && build->engine->digest == digest &&
          build->engine->workspace >= stored.workspace())
        return build->engine;
    return std::make_shared<Engine>(*hosted.creator, stored, device);
  }

  void announce_shapes(Context& context, const Wiring& wiring, const FerruleCall& call,
                       const std::vector<const void*>& addresses) {
    std::vector<int64_t> shapes = extents_of(wiring, call.inputs);
    for (int32_t kind : kinds_of(call.inputs, call.input_count)) shapes.push_back(kind);
    for (const FerruleTensor& output : span(call.outputs, output_count_)) {
      shapes.insert(shapes.end(), {output.type, output.rank});
      shapes.insert(shapes.end(), output.shape, output.shape + checked_rank(output.rank));
    }
    // TensorRT also calls when an input has moved. That tells a plugin nothing, so a foreign one,
    // which may allocate there, is spared.
    bool has_moved = hosted.is_ours && addresses != context.addresses;
    if (shapes == context.shapes && !has_moved) return;
    if (std::exchange(context.shapes, {}) != shapes) context.descriptors = describe(call);
    const nv::PluginTensorDesc* in = context.descriptors.data();
    expect_success(context.plugin.runtime().onShapeChange(in, addresses.size(),
                                                          in + addresses.size(), output_count_),
                   "onShapeChange");
    context.shapes = std::move(shapes);
    context.addresses = addresses;
  }

  std::vector<nv::PluginTensorDesc> describe(const FerruleCall& call) {
    Profile exact = infer(call.inputs, call.inputs, call.input_count, nullptr);
    for (int32_t i = 0; i < output_count_; ++i) {
      const FerruleTensor &expected = exact.most[i].tensor, &given = call.outputs[i];
      if (given.type != expected.type || !same_dims(dims_of(given), dims_of(expected)))
        refuse("output ", i, " does not have the type and the largest shape that it declares");
    }
    return exact.plain_descriptors();
  }
};

}  // namespace fr::tensorrt
