// Presents the library's plugins to ONNX Runtime as custom operators.
#include <stdio.h>

#include <map>

#include "in_place.h"
#include "inference.h"
#include "run.h"
#include "signatures.h"

namespace fr::ort {
namespace {

constexpr const char* domain_without_namespace = "trt.plugins";
constexpr const char* extra_domains_key = "ferrule.extra_domains";
constexpr const char* wait_for_faults_key = "ferrule.wait_for_faults";

// What operators must know of the session that they are registered with.
struct Session {
  // Shape inference crashes before 1.24 if an input has an empty name, and before 1.28 if a node
  // lists fewer outputs than the plugin has. It cannot see either coming.
  bool can_infer_with_gaps, can_infer_with_fewer_outputs;
  bool waits_for_faults;
};

// One operator's name, with one signature, on one kind of device.
struct Operator : CustomOp {
  Creators creators;
  Signature signature;
  int device_kind;
  bool waits_for_faults;
  size_t input_places = 0, output_places = 0, required_inputs = 0;
  uint32_t host_inputs = 0;

  Operator(const Creators& creators, const Signature& signature, int device_kind, Session session)
      : CustomOp{api_version},
        creators(creators),
        signature(signature),
        device_kind(device_kind),
        waits_for_faults(session.waits_for_faults) {
    bool may_have_gaps = false;
    for (const FerruleCreator* creator : creators) {
      // Each part has an optional place, so that versions of any form can share the operator.
      const bool is_variadic = ferrule_is_variadic(creator);
      size_t places = is_variadic ? FERRULE_MAX_TENSORS : creator->input_count;
      may_have_gaps |= is_variadic;
      for (int index = 0; index < creator->field_count; ++index)
        places += creator->fields[index].kind == FERRULE_FIELD_ARRAY;
      input_places = max(input_places, min<size_t>(places, FERRULE_MAX_TENSORS));
      output_places = max<size_t>(output_places, creator->output_count);
      for (int index = 0; index < creator->input_count; ++index) {
        may_have_gaps |= creator->inputs[index].optional != 0;
        host_inputs |= uint32_t(creator->inputs[index].shape_length > 0) << index;
      }
    }
    describe();
    hint_in_place(*this, creators);
    create_kernel = [](const CustomOp* op, const Api*, const KernelInfo* info, void** kernel) {
      return guarded([&] { *kernel = of(op).make_kernel(info); });
    };
    compute = [](void* kernel, KernelContext* context) {
      return guarded([&] { Run(*static_cast<Kernel*>(kernel), context).compute(); });
    };
    destroy_kernel = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    if (may_have_gaps && !session.can_infer_with_gaps) return;
    if (!session.can_infer_with_fewer_outputs && !require_every_output()) return;
    if (!session.can_infer_with_gaps) require_declared_inputs();
    infer = [](const CustomOp* op, InferContext* context) -> Status* {
      // ONNX Runtime drops what fails here. Making the kernel meets the same fault, and reports it.
      succeeds(guarded([&] { ShapeInference(of(op).creators, context).run(); }));
      return nullptr;
    };
  }

  static const Operator& of(const CustomOp* op) { return *static_cast<const Operator*>(op); }

  void describe() {
    name = [](const CustomOp* op) { return of(op).creators[0]->name; };
    provider = [](const CustomOp* op) {
      return of(op).device_kind == FERRULE_CUDA ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    input_count = [](const CustomOp* op) { return of(op).input_places; };
    output_count = [](const CustomOp* op) { return of(op).output_places; };
    input_type = [](const CustomOp* op, size_t i) {
      return type_table[of(op).signature.inputs[i]].onnx_code;
    };
    output_type = [](const CustomOp* op, size_t i) {
      return type_table[of(op).signature.outputs[i]].onnx_code;
    };
    // Where it is safe to, the plugin itself says which inputs it misses.
    input_characteristic = [](const CustomOp* op, size_t i) {
      return i < of(op).required_inputs ? required : optional;
    };
    output_characteristic = [](const CustomOp*, size_t) { return optional; };
    input_memory = [](const CustomOp* op, size_t i) {
      return of(op).device_kind == FERRULE_CUDA && of(op).host_inputs >> i & 1 ? host_input
                                                                               : provider_memory;
    };
  }

  void require_declared_inputs() {
    required_inputs = input_places;
    for (const FerruleCreator* creator : creators)
      required_inputs = min<size_t>(required_inputs, creator->input_count);
  }

  // A variadic output is the one kind that must be listed, and yet may have an empty name.
  bool require_every_output() {
    for (const FerruleCreator* creator : creators)
      if (size_t(creator->output_count) != output_places) return false;
    if (output_places == 1) return true;
    output_characteristic = [](const CustomOp* op, size_t i) {
      return i + 1 == of(op).output_places ? variadic : optional;
    };
    least_variadic_outputs = variadic_outputs_share_type = [](const CustomOp*) { return 1; };
    return true;
  }

  Kernel* make_kernel(const KernelInfo* info) const {
    try {
      return new Kernel(creators, device_kind, host_inputs, waits_for_faults, info);
    } catch (const Failure& failure) {
      const std::string node = node_name(info);
      throw Failure{fail(failure.status, "node '%.200s': %s", node.c_str(), error_text())};
    }
  }
};

struct Registration {
  std::deque<Operator> operators;
  Owned<Domain> domain;
};

// Sessions keep pointers into these. The key is a domain's name, whether it has every plugin, and
// whether its operators wait for faults.
LongMutex mutex;
std::map<std::tuple<std::string, bool, bool>, Registration>* registrations;

__attribute__((destructor)) void release_registrations() {
  if (is_unloading()) delete registrations;
}

std::string domain_of(const FerruleCreator& creator) {
  return *creator.name_space ? creator.name_space : domain_without_namespace;
}

bool holds_code_for(int device_kind) {
  return std::any_of(
      manifest.targets, manifest.targets + manifest.target_count,
      [&](const ExportedTarget& target) { return target.device_kind == device_kind; });
}

void fill(Registration& registration, const std::string& domain, bool has_every_plugin,
          Session session) {
  const FerruleLibrary& library = *ferrule_library();
  std::map<std::string, Creators> by_name;
  for (int index = 0; index < library.creator_count; ++index)
    if (const FerruleCreator* creator = library.creators[index];
        has_every_plugin || domain_of(*creator) == domain)
      by_name[creator->name].push_back(creator);
  Owned<Domain> made(get<Domain*>(CreateCustomOpDomain, domain == "ai.onnx" ? "" : domain.c_str()));
  for (const auto& [name, creators] : by_name)
    for (const Signature& signature : signatures_of(creators))
      for (int device_kind : {FERRULE_CPU, FERRULE_CUDA})
        if (holds_code_for(device_kind))
          require(CustomOpDomain_Add(made.get(), &registration.operators.emplace_back(
                                                     creators, signature, device_kind, session)));
  registration.domain = std::move(made);
}

bool waits_for_faults(const SessionOptions* options) {
  std::string value;
  if (!read_all(value, GetSessionConfigEntry, options, wait_for_faults_key)) return true;
  value.pop_back();
  if (value != "0" && value != "1")
    check(fail(FERRULE_BAD_ARGUMENT, "%s must be 0 or 1, not '%.100s'", wait_for_faults_key,
               value.c_str()));
  return value == "1";
}

void register_domains(SessionOptions* options, const char* release) {
  int major = 0, minor = 0;
  sscanf(release, "%d.%d", &major, &minor);
  const Session session{major > 1 || minor >= 24, major > 1 || minor >= 28,
                        waits_for_faults(options)};

  std::map<std::string, bool> domains;
  for (int index = 0; index < manifest.creator_count; ++index)
    domains[domain_of(*ferrule_library()->creators[index])] = false;
  if (std::string names; read_all(names, GetSessionConfigEntry, options, extra_domains_key)) {
    names.back() = ',';
    for (size_t start = 0, end; (end = names.find(',', start)) != names.npos; start = end + 1)
      if (end > start) domains[names.substr(start, end - start)] = true;
  }
  check(mutex.lock(nullptr));
  std::lock_guard lock(mutex, std::adopt_lock);
  if (mutex.take_abandoned() || !registrations)
    registrations = new std::remove_pointer_t<decltype(registrations)>;
  for (const auto& [name, has_every_plugin] : domains) {
    Registration& registration =
        (*registrations)[{name, has_every_plugin, session.waits_for_faults}];
    if (!registration.domain) fill(registration, name, has_every_plugin, session);
    require(AddCustomOpDomain(options, registration.domain.get()));
  }
}

}  // namespace

extern "C" FR_API Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  const Api* offered = base->get_api(api_version);
  api = offered ? offered : base->get_api(1);
  return guarded([&] {
    if (!offered)
      check(fail(FERRULE_UNSUPPORTED, "this library needs ONNX Runtime 1.%u or later, not %s",
                 api_version, base->version_text()));
    register_domains(options, base->version_text());
  });
}

}  // namespace fr::ort
