// Timing one layer at a time.
#pragma once

#include <time.h>

#include "runtime/native/driver.h"

namespace fr::engine {

// Its device must be current for as long as it lives.
class Stopwatch {
 public:
  Stopwatch(FerruleDevice device, int samples, double* seconds)
      : device_(device), samples_(samples), seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  ~Stopwatch() {
    for (Handle event : events_)
      if (event) driver.destroy_event(event);
    release(nullptr, device_, filler_);
  }

  // `restore` comes before each sample, and is not timed.
  template <class Restore, class Enqueue>
  int measure(int layer, Handle stream, Restore restore, Enqueue enqueue) {
    for (int sample = 0; sample < samples_; ++sample) {
      FR_TRY(restore());
      double& seconds = seconds_[int64_t(layer) * samples_ + sample];
      if (device_.kind == FERRULE_CUDA) {
        FR_TRY(on_gpu(stream, enqueue, &seconds));
      } else {
        double start = now();
        FR_TRY(enqueue());
        seconds = now() - start;
      }
    }
    return FERRULE_OK;
  }

 private:
  static double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
  }

  int start_gpu() {
    constexpr int l2_cache_size = 38;
    const Gpu* gpu;
    int cache_bytes = 0;
    FR_TRY(find_gpu(device_.index, &gpu));
    driver.device_attribute(&cache_bytes, l2_cache_size, gpu->handle);
    filler_bytes_ = max<int64_t>(int64_t(2) * cache_bytes, 16 << 20);
    for (Handle& event : events_) FR_TRY(checked(driver.create_event(&event, 0), "timing"));
    return allocate(nullptr, device_, filler_bytes_, &filler_);
  }

  template <class Enqueue>
  int on_gpu(Handle stream, Enqueue enqueue, double* seconds) {
    if (!filler_) FR_TRY(start_gpu());
    // This pushes the weights out of L2, as a network's other layers would, and keeps the GPU busy
    // while the host launches.
    FR_TRY(checked(driver.fill_words(filler_, 0, filler_bytes_ / 4, stream), "timing"));
    FR_TRY(checked(driver.record_event(events_[0], stream), "timing"));
    FR_TRY(enqueue());
    FR_TRY(checked(driver.record_event(events_[1], stream), "timing"));
    FR_TRY(checked(driver.synchronize_event(events_[1]), "timing"));
    float milliseconds = 0;
    FR_TRY(checked(driver.elapsed_time(&milliseconds, events_[0], events_[1]), "timing"));
    *seconds = milliseconds * 1e-3;
    return FERRULE_OK;
  }

  FerruleDevice device_;
  int samples_;
  double* seconds_;
  Handle events_[2]{};
  void* filler_ = nullptr;
  int64_t filler_bytes_ = 0;
};

}  // namespace fr::engine
