// A host for TensorRT's V3 plugins, which presents them through Ferrule's own ABI.
#include <atomic>

#include "hosts/tensorrt/harness/plugin.h"

namespace fr::tensorrt {
namespace {

// A thread in a plugin may hold locks, ours or its library's, which a forked child would never get.
struct Visit {
  Visit() { ++count; }
  ~Visit() { --count; }
  static inline std::atomic<int> count;
  static inline bool was_cut_by_fork;
};

__attribute__((constructor)) void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { Visit::was_cut_by_fork |= Visit::count > 0; });
}

template <class Work>
int32_t attempt(const FerruleCreator& creator, Work work) noexcept {
  if (Visit::was_cut_by_fork)
    return fail(FERRULE_UNSUPPORTED,
                "%s: this process was forked while another thread was in a TensorRT plugin, whose "
                "locks it may have inherited. Start workers with the 'spawn' method",
                creator.name);
  Visit visit;
  Transcript transcript;
  try {
    work();
    return FERRULE_OK;
  } catch (const Failure& failure) {
    return fail(failure.status, "%s: %s%s", creator.name, error_text(), transcript.text().c_str());
  } catch (const std::exception&) {
    return fail(FERRULE_OUT_OF_MEMORY, "%s: out of memory", creator.name);
  }
}

HostedPlugin& own(const FerrulePlugin* plugin) {
  return *reinterpret_cast<HostedPlugin*>(const_cast<FerrulePlugin*>(plugin));
}

template <class Work>
int32_t attempt(const FerrulePlugin* plugin, Work work) noexcept {
  return attempt(own(plugin).hosted.description, [&] { work(own(plugin)); });
}

int32_t create(const FerruleCreator* creator, uint64_t known, const FerruleField* fields,
               int32_t count, FerrulePlugin** made) {
  return attempt(*creator, [&] {
    for (const FerruleExtension* needed = creator->extensions; needed; needed = needed->next)
      if (needed->kind >= 64 || !((known & kKnownExtensions) >> needed->kind & 1))
        raise(FERRULE_UNSUPPORTED, "it needs extension ", needed->kind,
              " of the ABI, which this host does not know. Upgrade Ferrule");
    const auto& hosted = *reinterpret_cast<const HostedCreator*>(creator);
    auto given =
        std::make_shared<GivenFields>(hosted.description, hosted.is_ours, nullptr, fields, count);
    *made = reinterpret_cast<FerrulePlugin*>(new HostedPlugin(hosted, given));
  });
}

int32_t clone(const FerrulePlugin* plugin, const FerruleField* changes, int32_t count,
              FerrulePlugin** made) {
  return attempt(plugin, [&](HostedPlugin& source) {
    auto changed = [&] {
      return std::make_shared<GivenFields>(source.hosted.description, source.hosted.is_ours,
                                           source.fields.get(), changes, count);
    };
    *made = reinterpret_cast<FerrulePlugin*>(count ? new HostedPlugin(source.hosted, changed())
                                                   : new HostedPlugin(source));
  });
}

void destroy(FerrulePlugin* plugin) {
  Visit visit;
  if (plugin && !Visit::was_cut_by_fork) delete &own(plugin);
}

// What a V3 plugin itself serializes can make only a plugin for running. These can make any.
void serialize(const FerrulePlugin* plugin, const FerruleField** fields, int32_t* count) {
  *fields = own(plugin).fields->all().data();
  *count = own(plugin).fields->all().size();
}

int32_t shape_rules(FerrulePlugin* plugin, const FerruleTensor* inputs, int32_t count,
                    const FerruleShapeRules** rules) {
  return attempt(plugin,
                 [&](HostedPlugin& hosted) { *rules = &hosted.shape_rules(inputs, count); });
}

int32_t infer(FerrulePlugin* plugin, const FerruleTensor* low, const FerruleTensor* high,
              int32_t count, const int64_t* sizes, FerruleInferred* outputs, FerruleTensor* least) {
  return attempt(plugin, [&](HostedPlugin& hosted) {
    Profile profile = hosted.infer(low, high, count, sizes);
    std::copy(profile.most.begin(), profile.most.end(), outputs);
    if (least) std::copy(profile.least.begin(), profile.least.end(), least);
  });
}

int32_t tactics(FerrulePlugin* plugin, FerruleDevice device, const FerruleTensor* inputs,
                int32_t input_count, int32_t* ids, int32_t* count) {
  return attempt(plugin, [&](HostedPlugin& hosted) {
    const std::vector<int32_t>& all = hosted.any_build(device, inputs, input_count).tactics;
    std::copy_n(all.begin(), std::min<int64_t>(*count, length(all)), ids);
    *count = all.size();
  });
}

int32_t workspace_size(FerrulePlugin* plugin, FerruleDevice device, int32_t,
                       const FerruleTensor* low, const FerruleTensor* high, int32_t count,
                       int64_t* bytes) {
  return attempt(plugin, [&](HostedPlugin& hosted) {
    *bytes = hosted.covering_build(device, low, high, count).workspace;
  });
}

int32_t prepare(FerrulePlugin* plugin, const FerruleCall* call) {
  return attempt(plugin, [&](HostedPlugin& hosted) {
    const Build& build = hosted.any_build(call->device, call->inputs, call->input_count);
    DeviceScope scope(call->device);
    check(scope.status);
    OutsideCapture relaxed(scope);
    build.engine->with_context(call->stream, build.usable(call->tactic), [](Context&) {});
  });
}

int32_t enqueue(FerrulePlugin* plugin, FerruleCall* call) {
  // A V3 plugin writes sizes and data in one go, so no size is settled beforehand.
  call->settled = 0;
  if (call->phase == FERRULE_PHASE_SIZES) return FERRULE_OK;
  return attempt(plugin, [&](HostedPlugin& hosted) { hosted.enqueue(*call); });
}

}  // namespace
}  // namespace fr::tensorrt

using namespace fr::tensorrt;

// A library that Ferrule exported asks this of its logger's owner, to learn the logger's layout.
extern "C" FR_API int32_t getInferLibMajorVersion() { return 11; }

extern "C" FR_API void* ferrule_v3_logger_finder() { return logger_finder(); }

// The functions of a library. The caller adds the creators, each of which is a HostedCreator.
extern "C" FR_API void ferrule_v3_functions(FerruleLibrary* library) {
  auto error_text = []() -> const char* { return fr::error_text(); };
  auto take_fault = [](FerrulePlugin*) -> int32_t { return FERRULE_OK; };  // V3 has no such report.
  auto create_plain = [](auto creator, auto... rest) { return create(creator, 0, rest...); };
  static FerruleCreate create_extension = {{FERRULE_EXTENSION_CREATE, nullptr}, create};
  *library = {FERRULE_ABI_VERSION,
              0,
              nullptr,
              "{}",
              error_text,
              create_plain,
              fr::tensorrt::clone,
              destroy,
              serialize,
              shape_rules,
              infer,
              tactics,
              workspace_size,
              prepare,
              enqueue,
              take_fault,
              &create_extension.extension};
}

// Gives a creator's kind. For a V3 creator, also its name, version and namespace, and its fields.
extern "C" FR_API const nv::PluginFieldCollection* ferrule_v3_describe(
    nv::IPluginCreatorInterface* any, const char* texts[4]) {
  texts[0] = any->getInterfaceInfo().kind;
  if (!is_kind(*any, "PLUGIN CREATOR_V3ONE")) return nullptr;
  auto& creator = static_cast<nv::IPluginCreatorV3One&>(*any);
  texts[1] = creator.getPluginName();
  texts[2] = creator.getPluginVersion();
  texts[3] = creator.getPluginNamespace();
  return creator.getFieldNames();
}

// A V3 creator cannot say how many outputs there are. Only a plugin can.
extern "C" FR_API int32_t ferrule_v3_output_count(const FerrulePlugin* plugin) {
  return own(plugin).output_count();
}
