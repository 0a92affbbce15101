#include "constants.h"

#include <algorithm>
#include <cstring>

namespace fr {

struct Family::Item {
  std::string identity;
  // Identity is by address for arrays, so they must not be freed and their addresses reused.
  std::vector<std::shared_ptr<Memory>> sources;
  std::vector<std::unique_ptr<Memory>> memory;
  std::vector<FerruleTensor> results;
  std::vector<uint64_t> numbers;  // For each result, where it lies if host code reads it.
};

FerruleTensor flattened(const FerruleTensor& tensor) {
  return {tensor.data, tensor.type, 1, {element_count(tensor)}, tensor.version};
}

class Family::Preparation {
 public:
  Preparation(Family& family, const Definition& definition, const Fields& fields,
              const Rules& rules, const FerruleCall& call)
      : family_(family),
        definition_(definition),
        fields_(fields),
        rules_(rules),
        call_(call),
        scope_(call.device),
        relaxed_(scope_) {
    check(scope_.context(&context_));
  }
  ~Preparation() {
    if (own_stream_) driver.destroy_stream(own_stream_);
    release_fault_slot(fault_);
  }

  Constants constants_of(const Routine& routine) {
    check(load_in_context(routine.loaded));
    Constants constants{std::vector<FerruleTensor>(definition_.first_field_slot())};
    for (int field = 0; field < definition_.field_count; ++field)
      constants.slots.push_back(tensor_of(field));
    for (int field : routine.arrays) {
      if (!scope_.gpu || fields_.constant_position(field) >= 0) continue;
      auto item = shared("upload", {field}, [&](Item& made) { upload(field, made); });
      constants.slots[definition_.first_field_slot() + field] = item->results[0];
      constants.holds.push_back(item);
    }
    for (const Routine& step : routine.steps) {
      auto item = shared(step.key, step.fields, [&](Item& made) { run(step, made); });
      constants.slots.insert(constants.slots.end(), item->results.begin(), item->results.end());
      constants.holds.push_back(item);
    }
    return constants;
  }

 private:
  FerruleTensor tensor_of(int field) const {
    if (int position = rules_.position_of(definition_.first_field_slot() + field); position >= 0)
      return flattened(call_.inputs[position]);
    const FieldValue& value = fields_.values[field];
    return {const_cast<void*>(value.data), value.type, 1, {value.length}};
  }

  // The item that `what` makes of these fields in this context, made now unless a clone has it.
  template <class Make>
  std::shared_ptr<const Item> shared(const std::string& what, const std::vector<int>& fields,
                                     Make make) {
    auto item = std::make_shared<Item>();
    item->identity = what;
    item->identity.append((const char*)&context_, sizeof context_);
    for (int field : fields) {
      FerruleTensor tensor = tensor_of(field);
      bool is_array = definition_.fields[field].kind == FERRULE_FIELD_ARRAY;
      const uint64_t header[] = {uint64_t(field), uint64_t(tensor.shape[0]), tensor.version,
                                 is_array * uint64_t(tensor.data)};
      item->identity.append((const char*)header, sizeof header);
      if (is_array)
        item->sources.push_back(fields_.values[field].owner);
      else
        item->identity.append((const char*)tensor.data, byte_count(tensor));
    }
    if (auto old = find(item->identity)) return old;
    make(*item);
    std::lock_guard lock(family_.mutex_);
    family_.items_.push_back(item);
    return item;
  }

  std::shared_ptr<const Item> find(const std::string& identity) {
    std::lock_guard lock(family_.mutex_);
    auto& items = family_.items_;
    items.erase(std::remove_if(items.begin(), items.end(), [](auto& old) { return old.expired(); }),
                items.end());
    for (const auto& weak : items)
      if (auto old = weak.lock(); old && old->identity == identity) return old;
    return nullptr;
  }

  // The caller's stream, which orders us after whatever made the constant inputs. A stream that is
  // being captured runs nothing, so then we use another.
  Handle stream() {
    if (!own_stream_ && may_be_capturing(call_.stream)) {
      constexpr unsigned non_blocking = 1;
      check(checked(driver.create_stream(&own_stream_, non_blocking), "creating a stream"));
    }
    return own_stream_ ? own_stream_ : call_.stream;
  }

  void upload(int field, Item& item) {
    FerruleTensor tensor = tensor_of(field);
    void* copy =
        item.memory
            .emplace_back(std::make_unique<Memory>(call_.host, call_.device, byte_count(tensor)))
            ->data;
    if (byte_count(tensor))
      check(checked(driver.copy(copy, tensor.data, byte_count(tensor), stream()),
                    "uploading a field"));
    check(checked(driver.synchronize_stream(stream()), "uploading a field"));
    tensor.data = copy;
    item.results = {tensor};
  }

  struct StepMemory final : Keeper {
    explicit StepMemory(Item& made) : item(made) {}
    void* allocate(Frame& frame, int64_t bytes) override {
      try {
        sizes.push_back(bytes);
        return item.memory.emplace_back(std::make_unique<Memory>(frame.host, frame.device, bytes))
            ->data;
      } catch (...) {  // Generated code cannot pass an exception on.
        frame.status = FERRULE_OUT_OF_MEMORY;
        return nullptr;
      }
    }
    void keep(int result, void* data, const int64_t* shape, int rank) override {
      item.results[result].data = data;
      item.results[result].rank = rank;
      std::copy(shape, shape + rank, item.results[result].shape);
    }
    void keep_number(int result, void* data) override {
      item.results[result].data = data;
      numbers.push_back(result);
    }
    void release_the_rest() {
      for (size_t index = 0; index < sizes.size(); ++index) {
        auto is_inside = [&](const FerruleTensor& result) {
          return is_within(result.data, 0, item.memory[index]->data, sizes[index]);
        };
        if (std::none_of(item.results.begin(), item.results.end(), is_inside))
          item.memory[index].reset();
      }
    }
    Item& item;
    std::vector<int64_t> sizes;
    std::vector<int> numbers;
  };

  void bring_to_host(FerruleTensor& result, uint64_t* place) {
    if (scope_.gpu) {
      check(checked(driver.copy(place, result.data, byte_count(result), stream()),
                    "reading a prepared number"));
      check(checked(driver.synchronize_stream(stream()), "reading a prepared number"));
    } else {
      std::memcpy(place, result.data, byte_count(result));
    }
    result.data = place;
  }

  void run(const Routine& step, Item& item) {
    Constants constants = constants_of(step);
    for (int type : step.result_types) item.results.push_back({nullptr, type});
    StepMemory memory(item);
    if (scope_.gpu && !fault_) check(acquire_fault_slot(&fault_));
    Frame frame{};
    frame.device = call_.device;
    frame.stream = scope_.gpu ? stream() : nullptr;
    frame.host = call_.host;
    frame.fault = fault_;
    frame.slots = constants.slots.data();
    frame.keeper = &memory;
    frame.interrupt = interrupt_of(call_);
    int status = run_program(step.loaded, scope_, frame);
    int waited = scope_.gpu ? driver.synchronize_stream(frame.stream) : 0;
    check(status);
    check(checked(waited, "preparing constants"));
    check(take_fault(fault_));
    item.numbers.resize(item.results.size());
    for (int result : memory.numbers) bring_to_host(item.results[result], &item.numbers[result]);
    memory.release_the_rest();
  }

  Family& family_;
  const Definition& definition_;
  const Fields& fields_;
  const Rules& rules_;
  const FerruleCall& call_;
  DeviceScope scope_;
  OutsideCapture relaxed_;
  GpuContext* context_;
  Handle own_stream_ = nullptr;
  FaultSlot* fault_ = nullptr;
};

Constants Family::prepare(const Definition& definition, const Fields& fields, const Rules& rules,
                          const Routine& routine, const FerruleCall& call) {
  check(preparing_.lock(interrupt_of(call)));
  std::lock_guard lock(preparing_, std::adopt_lock);
  return Preparation(*this, definition, fields, rules, call).constants_of(routine);
}

}  // namespace fr
