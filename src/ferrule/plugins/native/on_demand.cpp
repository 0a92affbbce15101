// The library behind plugin classes in Python, whose variants compile when they are first needed.
#include "definition.h"
#include "narrowing.h"

namespace {

// It returns no status, because the result of a callback that Ctrl-C interrupts is undefined.
template <class Answer>
using AskPython = void (*)(const int64_t* key, int length, FerruleDevice, Answer*);

struct VariantsInPython : fr::Variants {
  AskPython<fr::CompiledVariant> compile;
  AskPython<const int64_t*> list_tactics;

  fr::CompiledVariant find(const fr::VariantKey& key, FerruleDevice device) const override {
    fr::CompiledVariant found{};
    compile(key.data(), int(key.size()), device, &found);
    require_answer(found.programs);
    return found;
  }

  fr::ConfiguredTactics configured_tactics(const fr::VariantKey& key,
                                           FerruleDevice device) const override {
    const int64_t* words = nullptr;
    list_tactics(key.data(), int(key.size()), device, &words);
    require_answer(words);
    fr::Words in(words);
    fr::ConfiguredTactics found{in.numbers()};
    if (in.number()) found.narrowest = fr::read_formula(in);
    return found;
  }

  static void require_answer(const void* answer) {
    if (!answer) fr::check(fr::fail(FERRULE_COMPILE_FAILED, "compiling was interrupted"));
  }
};

}  // namespace

static fr::Narrowing narrowing{{fr::Narrowing::kind}, fr::narrow_tactic};

static const FerruleLibrary library = [] {
  FerruleLibrary made = fr::make_library(nullptr, 0, "{}");
  narrowing.extension.next = made.extensions;
  made.extensions = &narrowing.extension;
  return made;
}();

extern "C" {

FR_API const FerruleLibrary* ferrule_library() { return &library; }

// A definition is never freed: plugins and captured graphs may use its code until the process ends.
FR_API const FerruleCreator* fr_define(const int64_t* words, AskPython<fr::CompiledVariant> compile,
                                       AskPython<const int64_t*> list_tactics) {
  auto variants = std::make_unique<VariantsInPython>();
  variants->compile = compile;
  variants->list_tactics = list_tactics;
  return new fr::Definition(words, std::move(variants));
}
}
