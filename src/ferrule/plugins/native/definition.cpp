#include "definition.h"

#include <algorithm>

namespace fr {

Formula read_formula(Words& in) {
  auto part = [&] {
    return MessagePart{MessagePart::Kind(in.number()), int(in.number()), in.text()};
  };
  return {in.list([&] { return Node{in.number(), in.number(), in.number(), in.number()}; }),
          in.list([&] { return in.list(part); })};
}

namespace {

Decision read_decision(Words& in) {
  auto node = [&] { return int(in.number()); };
  auto axes = [&] { return OutputFormula::Axes{node(), node(), node()}; };
  return {read_formula(in), in.list([&] { return in.number(); }),
          in.list([&] { return read_decision(in); }),
          in.list([&] { return OutputFormula{node(), node(), node(), in.list(axes)}; })};
}

Routine read_routine(Words& in, const Program* const* programs) {
  return {in.text(),    {programs[in.number()]},
          in.numbers(), in.numbers(),
          in.numbers(), in.list([&] { return read_routine(in, programs); })};
}

void load(Routine& routine, const DeviceScope& scope) {
  check(load_program(routine.loaded.program, scope, &routine.loaded));
  for (Routine& step : routine.steps) load(step, scope);
}

void unload(Routine& routine) {
  unload_program(&routine.loaded);
  for (Routine& step : routine.steps) unload(step);
}

}  // namespace

Variant::~Variant() { unload(enqueue); }

Definition::Definition(const int64_t* words, std::unique_ptr<const Variants> source)
    : FerruleCreator{}, source_(std::move(source)) {
  Words in(words);
  auto number = [&] { return int32_t(in.number()); };
  for (const char** text : {&name, &version, &name_space, &summary, &fingerprint})
    *text = keep(in.text());
  fields_ = in.list([&] {
    FerruleFieldInfo info{keep(in.text()), number(), number(), number()};
    auto value = [&] {
      std::string bytes = in.text();
      int64_t length = bytes.size() / type_bytes(info.type);
      return FerruleField{info.name, keep(std::move(bytes)), length, info.type};
    };
    info.default_value = value();
    info.choices = choices_.emplace_back(in.list(value)).data();
    info.choice_count = int(choices_.back().size());
    return info;
  });
  inputs_ = in.list([&] {
    return FerruleInputInfo{keep(in.text()), uint64_t(in.number()), number(), number(), number(),
                            number()};
  });
  outputs_ = in.list([&] { return FerruleOutputInfo{keep(in.text()), number()}; });
  is_variadic = number();
  in_place_inputs = in.numbers();
  validation = read_decision(in);
  shapes = read_decision(in);
  tactics =
      in.list([&] { return Tactic{number(), number(), number(), number(), read_decision(in)}; });
  fields = fields_.data(), field_count = int(fields_.size());
  inputs = inputs_.data(), input_count = int(inputs_.size());
  outputs = outputs_.data(), output_count = int(outputs_.size());
  in_place_.inputs = in_place_inputs.data();
  if (!in_place_inputs.empty()) extensions = &in_place_.extension;
  if (is_variadic) variadic_.next = extensions, extensions = &variadic_;
}

Definition::~Definition() = default;

ConfiguredTactics Definition::configured_tactics(const VariantKey& key,
                                                 FerruleDevice device) const {
  ConfiguredTactics found = source_->configured_tactics(key, device);
  std::vector<int>& ids = found.ids;
  for (const Tactic& declared : tactics)
    ids.erase(std::remove(ids.begin(), ids.end(), declared.id), ids.end());
  return found;
}

const Variant& Definition::variant(const VariantKey& key, FerruleDevice device) const {
  auto loaded = [&]() -> const Variant* {
    for (const auto& variant : variants_)
      if (variant->key == key && same_device(variant->device, device)) return variant.get();
    return nullptr;
  };
  if (std::lock_guard lock(mutex_); const Variant* found = loaded()) return *found;
  // No lock is held here, because finding a variant may run Python.
  DeviceScope scope(device);
  check(scope.status);
  CompiledVariant compiled = source_->find(key, device);
  Words in(compiled.words);
  std::unique_ptr<Variant> fresh(
      new Variant{key, device, read_formula(in), read_routine(in, compiled.programs)});
  load(fresh->enqueue, scope);
  std::lock_guard lock(mutex_);
  const Variant* found = loaded();
  return found ? *found : *variants_.emplace_back(std::move(fresh));
}

}  // namespace fr
