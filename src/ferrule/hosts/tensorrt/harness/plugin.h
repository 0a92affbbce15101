// One plugin of a V3 library, taken through TensorRT's lifecycles on behalf of Ferrule's ABI.
#pragma once

#include <map>

#include "hosts/tensorrt/harness/engine.h"
#include "hosts/tensorrt/harness/fields.h"
#include "hosts/tensorrt/harness/profile.h"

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
  std::vector<int32_t> tactics;
  std::shared_ptr<Engine> engine;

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
    Wiring wiring = wire(low, count);
    return profile(prototype(hosted.runs_on_cpu, wiring.input_types), wiring, low, high, sizes);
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
    const std::vector<int32_t>& tactics = build.tactics;
    int32_t tactic =
        std::count(tactics.begin(), tactics.end(), call.tactic) ? call.tactic : tactics[0];
    DeviceScope scope(call.device);
    check(scope.status);
    build.engine->with_context(call.stream, [&](Context& context) {
      nv::IPluginV3OneRuntime& plugin = context.plugin.runtime();
      if (context.tactic != tactic) expect_success(plugin.setTactic(tactic), "setTactic");
      context.tactic = tactic;
      announce_shapes(context, wiring, call);
      int32_t status = plugin.enqueue(context.inputs.data(), context.outputs.data(), inputs.data(),
                                      outputs.data(), call.workspace, call.stream);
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
    Wiring wiring(hosted.description, inputs, count);
    if (!wiring.input_types.empty() && !hosted.is_ours)
      refuse("TensorRT can leave out only the last inputs of a plugin");
    return wiring;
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
    return {rules, wiring, output_count_, low, high, sizes, hosted.is_ours ? -1.0f : 1.0f};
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
    Object candidate = prototype(on_cpu, wiring.input_types).clone();
    nv::IPluginV3OneBuild& plugin = candidate.build();
    std::vector<nv::DynamicPluginTensorDesc> all =
        profile(candidate, wiring, low, high).descriptors;
    int32_t input_count = wiring.tensors.size();
    const nv::DynamicPluginTensorDesc *in = all.data(), *out = in + input_count;
    for (int32_t pos = 0; pos < length(all); ++pos)
      if (!plugin.supportsFormatCombination(pos, in, input_count, output_count_))
        refuse("it does not take linear ", type_name(from_tensorrt(all[pos].desc.type)), " as ",
               pos < input_count ? "input " : "output ",
               pos < input_count ? pos : pos - input_count);
    for (int32_t i = 0; i < output_count_ && plugin.getInterfaceInfo().major >= 2; ++i)
      if (static_cast<nv::IPluginV3OneBuildV2&>(plugin).getAliasedInput(i) >= 0)
        raise(FERRULE_UNSUPPORTED, "it writes output ", i,
              " over an input, which this host cannot do");
    expect_success(plugin.configurePlugin(in, input_count, out, output_count_), "configurePlugin");
    size_t workspace = plugin.getWorkspaceSize(in, input_count, out, output_count_);
    if (workspace > INT64_MAX) refuse("it asks for a negative amount of workspace");
    std::vector<int32_t> tactics = tactics_of(plugin);
    StoredFields stored(candidate.runtime().getFieldsToSerialize());
    builds_.push_back(std::make_shared<Build>(
        Build{kinds_of(low, count), extents_of(wiring, low), extents_of(wiring, high),
              static_cast<int64_t>(workspace), std::move(tactics), engine_for(stored, device)}));
    return *builds_.back();
  }

  static std::vector<int32_t> tactics_of(nv::IPluginV3OneBuild& plugin) {
    int32_t count = plugin.getNbTactics();
    if (count < 0) refuse("its `getNbTactics` returned ", count);
    if (!count) return {0};
    std::vector<int32_t> tactics(count);
    expect_success(plugin.getValidTactics(tactics.data(), count), "getValidTactics");
    for (int32_t id : tactics)
      if (!id || std::count(tactics.begin(), tactics.end(), id) > 1)
        refuse("tactics must be distinct and not 0, but it lists ", id);
    return tactics;
  }

  // Builds that serialize alike share one plugin, and so one copy of its weights.
  std::shared_ptr<Engine> engine_for(const StoredFields& stored, FerruleDevice device) const {
    std::vector<size_t> digest = stored.digest();
    for (const auto& build : builds_)
      if (build->engine->gpu_context == context_of(device) && build->engine->digest == digest)
        return build->engine;
    return std::make_shared<Engine>(*hosted.creator, stored, device);
  }

  void announce_shapes(Context& context, const Wiring& wiring, const FerruleCall& call) {
    std::vector<int64_t> shapes = extents_of(wiring, call.inputs);
    for (int32_t kind : kinds_of(call.inputs, call.input_count)) shapes.push_back(kind);
    for (const FerruleTensor& output : span(call.outputs, output_count_)) {
      shapes.insert(shapes.end(), {output.type, output.rank});
      shapes.insert(shapes.end(), output.shape, output.shape + checked_rank(output.rank));
    }
    if (shapes == context.shapes) return;
    Profile exact = infer(call.inputs, call.inputs, call.input_count, nullptr);
    for (int32_t i = 0; i < output_count_; ++i) {
      const FerruleTensor &expected = exact.most[i].tensor, &given = call.outputs[i];
      if (given.type != expected.type || !same_dims(dims_of(given), dims_of(expected)))
        refuse("output ", i, " does not have the type and the largest shape that it declares");
    }
    context.shapes.clear();
    context.inputs.clear();
    context.outputs.clear();
    for (size_t i = 0; i < exact.descriptors.size(); ++i)
      (i < wiring.tensors.size() ? context.inputs : context.outputs)
          .push_back(exact.descriptors[i].desc);
    expect_success(
        context.plugin.runtime().onShapeChange(context.inputs.data(), context.inputs.size(),
                                               context.outputs.data(), output_count_),
        "onShapeChange");
    context.shapes = std::move(shapes);
  }
};

}  // namespace fr::tensorrt
