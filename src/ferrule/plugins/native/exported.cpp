// The library behind an export, whose variants were all compiled beforehand.
#include "exported.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>

namespace fr {
namespace {

std::string cpu_features() {
  std::string features;
  FILE* lines = fopen("/proc/cpuinfo", "re");
  if (!lines) return features;
  char* line = nullptr;
  for (size_t room = 0; features.empty() && getline(&line, &room, lines) > 0;)
    if (!strncmp(line, "flags", 5)) features = line;
  free(line);
  fclose(lines);
  std::replace(features.begin(), features.end(), '\n', ' ');
  return features;
}

int best_cpu_target() {
  const std::string present = cpu_features();
  const char* chosen = getenv("FERRULE_CPU_ARCH");
  for (int index = 0; index < manifest.target_count; ++index) {
    const ExportedTarget& target = manifest.targets[index];
    bool runs = target.device_kind == FERRULE_CPU;
    runs &= !chosen || !*chosen || !strcmp(chosen, target.name);
    for (const char *name = target.cpu_features, *end; (end = strchr(name, ' ')); name = end + 1)
      runs &= present.find(' ' + std::string(name, end + 1)) != present.npos;
    if (runs) return index;
  }
  return -1;
}

bool runs_on_gpu(const ExportedTarget& target, int capability) {
  // Orin and Thor share no cubins with the desktop GPUs of their major version.
  if ((capability == 87 || capability == 101) && !strncmp(target.name, "sm_", 3))
    return target.lowest_capability == capability;
  return target.lowest_capability <= capability && capability <= target.highest_capability;
}

int find_target(FerruleDevice device, int* found) {
  std::string wanted = "this CPU", held;
  if (device.kind == FERRULE_CPU) {
    // Unlike a static's guard, this is not left taken in a forked child.
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static int best;
    pthread_once(&once, [] { best = best_cpu_target(); });
    if ((*found = best) >= 0) return FERRULE_OK;
  } else {
    const Gpu* gpu;
    FR_TRY(find_gpu(device.index, &gpu));
    for (*found = 0; *found < manifest.target_count; ++*found)
      if (runs_on_gpu(manifest.targets[*found], gpu->compute_capability)) return FERRULE_OK;
    wanted =
        device_text(device).text + (", which is sm_" + std::to_string(gpu->compute_capability));
  }
  for (int index = 0; index < manifest.target_count; ++index)
    held += std::string(index ? ", " : "") + manifest.targets[index].name;
  return fail(FERRULE_UNSUPPORTED,
              "its library holds code for %s, and none for %s. Export it again with another "
              "--device or --arch",
              held.c_str(), wanted.c_str());
}

class ExportedVariants : public Variants {
 public:
  explicit ExportedVariants(const ExportedCreator& creator) : creator_(creator) {}

  CompiledVariant find(const VariantKey& key, FerruleDevice device) const override {
    int target;
    check(find_target(device, &target));
    // A newer GPU than the target may qualify for a tactic that the target could not hold.
    for (int64_t tactic : {key[0], int64_t{0}})
      for (const ExportedVariant* variant : of_any_tactic(key, target))
        if (variant->key[0] == tactic) return variant->compiled;
    for (int other = 0; other < manifest.target_count; ++other)
      if (!of_any_tactic(key, other).empty())
        check(fail(FERRULE_UNSUPPORTED,
                   "it does not compile for %s, and so its library has it only for other archs. "
                   "Exporting it with --arch %s gives the reason",
                   manifest.targets[target].name, manifest.targets[target].name));
    throw Failure{
        fail(FERRULE_UNSUPPORTED,
             "its library holds no code for this combination of types and compile-time fields. "
             "It was exported for another model, or for a host that does not allow these types")};
  }

  ConfiguredTactics configured_tactics(const VariantKey& key, FerruleDevice device) const override {
    ConfiguredTactics found;
    if (int target; find_target(device, &target) == FERRULE_OK)
      for (const ExportedVariant* variant : of_any_tactic(key, target))
        found.ids.push_back(int(variant->key[0]));
    return found;
  }

 private:
  std::vector<const ExportedVariant*> of_any_tactic(const VariantKey& key, int target) const {
    std::vector<const ExportedVariant*> found;
    for (int index = 0; index < creator_.variant_count; ++index) {
      const ExportedVariant& variant = creator_.variants[index];
      if (variant.target == target && std::equal(key.begin() + 1, key.end(), variant.key + 1))
        found.push_back(&variant);
    }
    return found;
  }

  const ExportedCreator& creator_;
};

struct Contents {
  std::deque<Definition> definitions;
  std::vector<const FerruleCreator*> creators;
  FerruleLibrary library;

  Contents() {
    for (int index = 0; index < manifest.creator_count; ++index) {
      const ExportedCreator& exported = manifest.creators[index];
      Definition& definition =
          definitions.emplace_back(exported.words, std::make_unique<ExportedVariants>(exported));
      for (int input = 0; input < definition.input_count; ++input)
        const_cast<FerruleInputInfo&>(definition.inputs[input]).types = exported.input_types[input];
      creators.push_back(&definition);
    }
    library = make_library(creators.data(), manifest.creator_count, manifest.build_info);
  }
}* contents;

bool is_exiting;

__attribute__((destructor)) void release_contents() {
  if (is_unloading()) delete contents;
}

}  // namespace

int check_exported_for(FerruleDevice device) {
  int target;
  return find_target(device, &target);
}

bool is_unloading() { return !is_exiting; }

}  // namespace fr

extern "C" FR_API const FerruleLibrary* ferrule_library() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
#ifdef FERRULE_STAY_LOADED
    fr::is_exiting = true;
#else
    // This runs before destructor functions when the process exits, and after them in `dlclose`.
    atexit([] { fr::is_exiting = true; });
#endif
    fr::contents = new fr::Contents;
  });
  return &fr::contents->library;
}
