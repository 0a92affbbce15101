// The run lifecycle: a plugin made from serialized fields, and its copies in execution contexts.
#pragma once

#include <list>
#include <mutex>

#include "hosts/tensorrt/harness/object.h"
#include "hosts/tensorrt/harness/services.h"

namespace fr::tensorrt {

struct Context {
  void* stream;
  int32_t tactic;
  std::unique_ptr<Resources> resources;  // Declared first, so that it outlives the plugin.
  Object plugin;
  std::vector<int64_t> shapes;  // Those that `onShapeChange` last announced, flattened.
  std::vector<nv::PluginTensorDesc> descriptors;  // Inputs, then outputs.
  std::vector<const void*> addresses;             // Of the inputs.
};

inline GpuContext* context_of(FerruleDevice device) {
  GpuContext* context;
  check(DeviceScope(device).context(&context));
  return context;
}

class Engine {
 public:
  const FerruleDevice device;
  GpuContext* const gpu_context;  // Null on the CPU.
  const std::vector<size_t> digest;
  const int64_t workspace;

  Engine(nv::IPluginCreatorV3One& creator, const StoredFields& fields, FerruleDevice device)
      : device(device),
        gpu_context(context_of(device)),
        digest(fields.digest()),
        workspace(fields.workspace()),
        plugin_(Object::create(creator, fields.collection(), nv::TensorRTPhase::kRUNTIME)) {}

  ~Engine() {
    DeviceScope scope(gpu_context);
    // Their destructors would free the dead context's memory, at addresses that are now another's.
    if (scope.status) {
      new (std::nothrow) std::pair(std::move(idle_), std::move(*plugin_));
      return;
    }
    idle_.clear();
    plugin_.reset();
  }

  // Lends a context that no other thread has. One stays with its stream, because its plugin may
  // keep device memory that queued work still uses.
  template <class Use>
  void with_context(void* stream, int32_t tactic, Use use) {
    struct Loan {
      Engine& engine;
      std::list<Context> context;
      ~Loan() {
        std::lock_guard lock(engine.mutex_);
        engine.idle_.splice(engine.idle_.begin(), context);
      }
    } loan{*this, take(stream, tactic)};
    use(loan.context.front());
  }

 private:
  std::optional<Object> plugin_;
  std::mutex mutex_;
  std::list<Context> idle_;

  std::list<Context> take(void* stream, int32_t tactic) {
    std::lock_guard lock(mutex_);
    std::list<Context> taken;
    auto found = std::find_if(idle_.begin(), idle_.end(),
                              [&](Context& c) { return c.stream == stream && c.tactic == tactic; });
    if (found != idle_.end()) {
      taken.splice(taken.begin(), idle_, found);
      return taken;
    }
    auto resources = std::make_unique<Resources>(device);
    // TensorRT does not repeat this on the attached copy.
    expect_success(plugin_->runtime().setTactic(tactic), "setTactic");
    Object attached = plugin_->attached_to(*resources);
    taken.push_back({stream, tactic, std::move(resources), std::move(attached), {}, {}, {}});
    return taken;
  }
};

}  // namespace fr::tensorrt
