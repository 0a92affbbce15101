// What a host lends to a plugin library: a logger, and an allocator for each execution context.
#pragma once

#include <cstdio>

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

// Collects the errors that a library logs on this thread, to explain a call that fails.
class Transcript {
 public:
  Transcript() : outer_(current_) { current_ = this; }
  ~Transcript() { current_ = outer_; }

  static void log(void*, nv::Severity severity, const char* text) noexcept {
    if (!text || severity > nv::Severity::kWARNING) return;
    if (!current_ || severity == nv::Severity::kWARNING)
      std::fprintf(stderr, "%s\n", text);
    else if (current_->text_.size() < 4096)
      current_->text_ += join("\n", text);
  }

  const std::string& text() const { return text_; }

 private:
  static inline thread_local Transcript* current_;
  Transcript* outer_;
  std::string text_;
};

// Nothing says which TensorRT a library was compiled for, so these objects suit both layouts: they
// hold the one method that a plugin calls in slot 0 for 10, and in slot 4 for 11.
template <auto Method>
void* for_both_layouts(const char* kind) {
  static const char* name;
  name = kind;
  auto describe = +[](void*) { return nv::InterfaceInfo{name, 1, 0}; };
  auto ignore = +[](void*) {};
  static void* const slots[] = {(void*)Method, (void*)describe, (void*)ignore, (void*)ignore,
                                (void*)Method};
  static const void* object = slots;
  return &object;
}

inline void* const transcript_logger = for_both_layouts<Transcript::log>("ILogger");
inline void* find_logger(void*) { return transcript_logger; }

inline void* const transcript_finder = for_both_layouts<find_logger>("ILoggerFinder");
inline void* logger_finder() { return transcript_finder; }

class Resources final : public nv::IPluginResourceContext {
 public:
  explicit Resources(FerruleDevice device) : allocator_(device) {}
  nv::IGpuAllocator* getGpuAllocator() const noexcept override { return &allocator_; }
  void* getErrorRecorder() const noexcept override { return nullptr; }

 private:
  class Allocator final : public nv::IGpuAllocator {
   public:
    explicit Allocator(FerruleDevice device) : device_(device) {}

    void* allocate(uint64_t size, uint64_t alignment, uint32_t) noexcept override {
      if (!size || size > max_elements || alignment > kAlignment) return nullptr;
      void* memory;
      return fr::allocate(nullptr, device_, size, &memory) ? nullptr : memory;
    }
    bool deallocate(void* memory) noexcept override {
      release(nullptr, device_, memory);
      return true;
    }
    // Null tells the caller that the block cannot grow, and that it is still valid.
    void* reallocate(void*, uint64_t, uint64_t) noexcept override { return nullptr; }
    void* allocateAsync(uint64_t size, uint64_t alignment, uint32_t flags,
                        void*) noexcept override {
      return allocate(size, alignment, flags);
    }
    bool deallocateAsync(void* memory, void*) noexcept override { return deallocate(memory); }

   private:
    static constexpr uint64_t kAlignment = 256;
    FerruleDevice device_;
  };

  mutable Allocator allocator_;
};

}  // namespace fr::tensorrt
