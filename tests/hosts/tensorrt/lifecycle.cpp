// Our host takes an exported library through its whole life, twice, with no Python in the process.
// Usage: lifecycle LIBRARY. It is built with sanitizers, and for aarch64.
#include <dlfcn.h>

#include <thread>

#include "hosts/tensorrt/harness/host.cpp"

namespace {

FerruleLibrary host;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s (%s)\n", what, fr::error_text());
  std::exit(1);
}
#define EXPECT(condition) expect(condition, #condition)

template <class Function>
Function* entry(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// Runs on exactly as much memory as the plugin declares, so that a sanitizer sees any overrun.
std::vector<float> run(FerrulePlugin* plugin, int output_count, std::vector<float> x,
                       int64_t rows) {
  FerruleTensor input = {x.data(), FERRULE_FLOAT32, 2, {rows, 3}, 0};
  FerruleInferred inferred[4];
  EXPECT(!host.infer(plugin, &input, &input, 1, nullptr, inferred, nullptr));
  std::vector<std::vector<float>> memory(output_count);
  FerruleTensor outputs[4];
  for (int i = 0; i < output_count; ++i) {
    memory[i].resize(fr::byte_count(outputs[i] = inferred[i].tensor) / sizeof(float));
    outputs[i].data = memory[i].data();
  }
  FerruleCall call = {{FERRULE_CPU, 0}, nullptr, 0,      FERRULE_PHASE_ALL, 1,
                      output_count,     &input,  outputs};
  EXPECT(!host.workspace_size(plugin, call.device, 0, &input, &input, 1, &call.workspace_bytes));
  EXPECT(!call.workspace_bytes || !posix_memalign(&call.workspace, 256, call.workspace_bytes));
  EXPECT(!host.prepare(plugin, &call) && !host.enqueue(plugin, &call));
  std::free(call.workspace);
  return memory[0];
}

void check(const HostedCreator& hosted, std::vector<FerruleField> fields,
           std::vector<float> expected) {
  const FerruleCreator& creator = hosted.description;
  FerruleField unknown = {"unknown", nullptr, 0, FERRULE_INT32, 0};
  FerrulePlugin *source, *clone;
  EXPECT(host.create(&creator, &unknown, 1, &source) == FERRULE_BAD_FIELD);
  EXPECT(!host.create(&creator, fields.data(), fields.size(), &source));
  EXPECT(run(source, creator.output_count, {}, 0).empty());
  EXPECT(!host.clone(source, nullptr, 0, &clone));
  host.destroy(source);
  auto work = [&] {
    for (int round = 0; round < 20; ++round) {
      std::vector<float> y = run(clone, creator.output_count, {1, -2, 3, -4, 5, -6}, 2);
      EXPECT(std::equal(expected.begin(), expected.end(), y.begin()));
    }
  };
  std::thread other(work);
  work();
  other.join();
  host.destroy(clone);
}

// The exception and its message must stay inside the library.
void check_refusal(nv::IPluginCreatorV3One& creator) {
  Transcript transcript;
  nv::PluginField garbled = {"b", "x", nv::PluginFieldType::kFLOAT16, 1000};
  nv::PluginFieldCollection fields = {1, &garbled};
  EXPECT(!creator.createPlugin("", &fields, nv::TensorRTPhase::kBUILD));
  EXPECT(transcript.text().find("got float16") != std::string::npos);
}

void check_casts([[maybe_unused]] nv::IPluginCreatorInterface* any) {
#ifndef _LIBCPP_VERSION  // A cross-compiled library has a C++ runtime of its own.
  auto* creator = dynamic_cast<nv::IPluginCreatorV3One*>(any);
  EXPECT(creator);
  std::unique_ptr<nv::IPluginV3> plugin(
      creator->createPlugin("", nullptr, nv::TensorRTPhase::kBUILD));
  auto capability = [&](int kind) {
    return plugin->getCapabilityInterface(nv::PluginCapabilityType(kind));
  };
  EXPECT(dynamic_cast<nv::IPluginV3OneCore*>(capability(0)));
  EXPECT(dynamic_cast<nv::IPluginV3OneBuildV2*>(capability(1)));
  EXPECT(dynamic_cast<nv::IPluginV3OneRuntime*>(capability(2)));
  EXPECT(!dynamic_cast<nv::IPluginV3OneRuntime*>(capability(1)));
#endif
}

}  // namespace

int main(int, char** arguments) {
  ferrule_v3_functions(&host);
  for (int round = 0; round < 2; ++round) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    expect(library, library ? "" : dlerror());
    entry<void(void*)>(library, "setLoggerFinder")(logger_finder());
    int32_t count;
    auto creators =
        entry<nv::IPluginCreatorInterface* const*(int32_t*)>(library, "getCreators")(&count);
    const FerruleLibrary& ours = *entry<const FerruleLibrary*()>(library, "ferrule_library")();
    auto hosted = [&](int i) {
      return HostedCreator{*ours.creators[i], static_cast<nv::IPluginCreatorV3One*>(creators[i]), 1,
                           1, 0};
    };
    const float a = 0.5f, b[] = {1, 2, 3};
    check(hosted(0), {{"a", &a, 1, FERRULE_FLOAT32, 0}, {"b", b, 3, FERRULE_FLOAT32, 0}},
          {1.5, 1, 4.5, -1, 4.5, 0});
    check(hosted(1), {}, {2, -5});
    check(hosted(2), {}, {-2, -4, -6});
    check_refusal(*hosted(0).creator);
    check_casts(creators[1]);
    EXPECT(!dlclose(library));
  }
  std::puts("passed");
}
