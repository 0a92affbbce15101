// The part of TensorRT's binary interface that V3 plugins use, for 64-bit Linux.
//
// The order of virtual functions is the ABI, and is the same in TensorRT 10 and 11 except where
// noted. Classes have NVIDIA's names and namespaces because `dynamic_cast` compares those.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nvinfer1 {

constexpr int32_t kMaxDims = 8;

enum class DataType : int32_t { kFLOAT, kHALF, kINT8, kINT32, kBOOL, kUINT8, kFP8, kBF16, kINT64 };
enum class PluginFieldType : int32_t {
  kFLOAT16,
  kFLOAT32,
  kFLOAT64,
  kINT8,
  kINT16,
  kINT32,
  kCHAR,
  kDIMS,
  kUNKNOWN,
  kBF16,
  kINT64,
  kFP8
};
enum class TensorFormat : int32_t { kLINEAR };
enum class TensorRTPhase : int32_t { kBUILD, kRUNTIME };
enum class PluginCapabilityType : int32_t { kCORE, kBUILD, kRUNTIME };
enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };

struct Dims {
  int32_t nbDims;
  int64_t d[kMaxDims];
};

struct PluginField {
  const char* name;
  const void* data;
  PluginFieldType type;
  int32_t length;  // In elements.
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min, max, opt;
};

struct InterfaceInfo {
  const char* kind;
  int32_t major, minor;
};

static_assert(sizeof(Dims) == 72 && sizeof(PluginField) == 24 && sizeof(PluginTensorDesc) == 88 &&
              sizeof(DynamicPluginTensorDesc) == 304 && sizeof(InterfaceInfo) == 16);

// Shape expressions are handles, each of which points at the object that does the work.

class IDimensionExpr;

namespace apiv {

class VDimensionExpr {
 public:
  virtual ~VDimensionExpr() = default;
  virtual bool isConstant() const = 0;
  virtual int64_t getConstantValue() const = 0;
  virtual bool isSizeTensor() const = 0;
};

class VExprBuilder {
 public:
  virtual ~VExprBuilder() = default;
  virtual const IDimensionExpr* constant(int64_t value) = 0;
  virtual const IDimensionExpr* operation(int32_t operation, const IDimensionExpr& a,
                                          const IDimensionExpr& b) = 0;
  virtual const IDimensionExpr* declareSizeTensor(int32_t output, const IDimensionExpr& opt,
                                                  const IDimensionExpr& upper) = 0;
};

}  // namespace apiv

class IDimensionExpr {
 public:
  virtual ~IDimensionExpr() = default;
  apiv::VDimensionExpr* impl = nullptr;
};

class IExprBuilder {
 public:
  virtual ~IExprBuilder() = default;
  apiv::VExprBuilder* impl = nullptr;
};

struct DimsExprs {
  int32_t nbDims;
  const IDimensionExpr* d[kMaxDims];
};

class IVersionedInterface {
 public:
  virtual int32_t getAPILanguage() const noexcept { return 0; }
  virtual InterfaceInfo getInterfaceInfo() const noexcept = 0;
  virtual ~IVersionedInterface() = default;
};

namespace v_1_0 {

class IGpuAllocator : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"IGpuAllocator", 1, 0}; }
  virtual void* allocate(uint64_t size, uint64_t alignment, uint32_t flags) noexcept = 0;
  virtual void* reallocate(void* memory, uint64_t alignment, uint64_t size) noexcept = 0;
  virtual bool deallocate(void* memory) noexcept = 0;
  virtual void* allocateAsync(uint64_t size, uint64_t alignment, uint32_t flags,
                              void* stream) noexcept = 0;
  virtual bool deallocateAsync(void* memory, void* stream) noexcept = 0;
};

}  // namespace v_1_0

class IPluginResourceContext {
 public:
  virtual v_1_0::IGpuAllocator* getGpuAllocator() const noexcept = 0;
  virtual void* getErrorRecorder() const noexcept = 0;
  virtual ~IPluginResourceContext() = default;
};

namespace v_1_0 {

class IPluginCapability : public IVersionedInterface {};

class IPluginV3 : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept = 0;
  virtual IPluginV3* clone() noexcept = 0;
};

class IPluginV3OneCore : public IPluginCapability {
 public:
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

class IPluginV3OneBuild : public IPluginCapability {
 public:
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(const DynamicPluginTensorDesc* in, int32_t nbInputs,
                                  const DynamicPluginTensorDesc* out,
                                  int32_t nbOutputs) noexcept = 0;
  virtual int32_t getOutputDataTypes(DataType* out, int32_t nbOutputs, const DataType* in,
                                     int32_t nbInputs) const noexcept = 0;
  virtual int32_t getOutputShapes(const DimsExprs* in, int32_t nbInputs, const DimsExprs* shapeIn,
                                  int32_t nbShapeInputs, DimsExprs* out, int32_t nbOutputs,
                                  IExprBuilder& builder) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t pos, const DynamicPluginTensorDesc* inOut,
                                         int32_t nbInputs, int32_t nbOutputs) noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, int32_t nbInputs,
                                  const DynamicPluginTensorDesc* out,
                                  int32_t nbOutputs) const noexcept = 0;
  virtual int32_t getValidTactics(int32_t* tactics, int32_t count) noexcept = 0;
  virtual int32_t getNbTactics() noexcept = 0;
  virtual const char* getTimingCacheID() noexcept = 0;
  virtual int32_t getFormatCombinationLimit() noexcept = 0;
  virtual const char* getMetadataString() noexcept = 0;
};

class IPluginV3OneRuntime : public IPluginCapability {
 public:
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN_V3ONE_RUNTIME", 1, 0};
  }
  virtual int32_t setTactic(int32_t tactic) noexcept = 0;
  virtual int32_t onShapeChange(const PluginTensorDesc* in, int32_t nbInputs,
                                const PluginTensorDesc* out, int32_t nbOutputs) noexcept = 0;
  virtual int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out,
                          const void* const* inputs, void* const* outputs, void* workspace,
                          void* stream) noexcept = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext* context) noexcept = 0;
  virtual const PluginFieldCollection* getFieldsToSerialize() noexcept = 0;
};

class IPluginCreatorInterface : public IVersionedInterface {};

class IPluginCreatorV3One : public IPluginCreatorInterface {
 public:
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN CREATOR_V3ONE", 1, 0};
  }
  virtual IPluginV3* createPlugin(const char* layer, const PluginFieldCollection* fields,
                                  TensorRTPhase phase) noexcept = 0;
  virtual const PluginFieldCollection* getFieldNames() noexcept = 0;
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

}  // namespace v_1_0

namespace v_2_0 {

class IPluginV3OneBuild : public v_1_0::IPluginV3OneBuild {
 public:
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 2, 0}; }
  virtual int32_t getAliasedInput(int32_t output) noexcept = 0;
};

}  // namespace v_2_0

using namespace v_1_0;
using IPluginV3OneBuildV2 = v_2_0::IPluginV3OneBuild;

// TensorRT 11 renumbered the logger, its finder and the registry, so these go by slot.
struct Slots {
  int findLogger, log, registerCreator, deregisterCreator;
};
constexpr Slots kSlots10{0, 0, 12, 15};
constexpr Slots kSlots11{4, 4, 8, 11};

template <class Result, class... Arguments>
Result callSlot(void* object, int slot, Arguments... arguments) {
  using Method = Result (*)(void*, Arguments...);
  return (*static_cast<Method**>(object))[slot](object, arguments...);
}

}  // namespace nvinfer1
