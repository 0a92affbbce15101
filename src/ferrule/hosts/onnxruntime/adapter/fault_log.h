// Faults that no run waits for, which go to the session's log.
//
// ONNX Runtime replays a CUDA graph without calling its nodes, and a kernel's only way to fail a
// replay is a trap, which would end every other run too. A host function in the graph would stall
// each replay. So a thread looks for these faults, which costs the stream nothing.
#pragma once

#include <semaphore.h>
#include <stdlib.h>
#include <time.h>

#include <atomic>

#include "api.h"
#include "runtime/native/driver.h"

namespace fr::ort {

// Of one node on a GPU.
class FaultLog {
 public:
  FaultLog(const KernelInfo* info, const FerruleCreator& creator, FerruleDevice device)
      : logger_(get<const Logger*>(KernelInfo_GetLogger, info)),
        subject_("node '" + node_name(info) + "': " + creator.name) {
    DeviceScope scope(device);
    OutsideCapture relaxed(scope);
    check(scope.context(&context_));
    check(acquire_fault_slot(&slot));
  }

  ~FaultLog() {
    if (watcher_) {
      std::lock_guard lock(watcher_->mutex);
      watcher_->logs.erase(std::find(watcher_->logs.begin(), watcher_->logs.end(), this));
    }
    look();
    if (context_->is_alive()) release_fault_slot(slot);
  }

  // Says that a kernel has been given `slot`. True the first time.
  bool watch() {
    if (is_watched_.exchange(true)) return false;
    std::shared_ptr<Watcher> watcher = Watcher::shared();
    std::lock_guard lock(watcher->mutex);
    watcher->logs.push_back(this);
    watcher_ = watcher;
    return true;
  }

  void write(Severity severity, const std::string& text) const {
    succeeds(Logger_LogMessage(logger_, severity, (subject_ + ": " + text).c_str(), "ferrule", 0,
                               "plugin"));
  }

  FaultSlot* slot = nullptr;

 private:
  // One thread serves all nodes, and ends with the last of them.
  struct Watcher {
    static constexpr long period_nanoseconds = 100'000'000, second = 1'000'000'000;

    static std::shared_ptr<Watcher> shared() {
      static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
      static std::weak_ptr<Watcher> running;
      Lock lock(starting);
      // Handlers run in reverse order, so this one does before CUDA's takes the slots away.
      static const int registered = atexit([] {
        if (auto watcher = running.lock()) watcher->stop();
      });
      (void)registered;
      auto watcher = running.lock();
      if (!watcher) running = watcher = std::make_shared<Watcher>();
      return watcher;
    }

    Watcher() {
      sem_init(&must_stop, 0, 0);
      auto run = [](void* self) -> void* { return ((Watcher*)self)->poll(), nullptr; };
      if (pthread_create(&thread, nullptr, run, this))
        check(fail(FERRULE_OUT_OF_MEMORY, "the thread that logs faults could not be started"));
    }
    ~Watcher() { stop(); }

    void poll() {
      for (bool is_last = false; !is_last;) {
        timespec time;
        clock_gettime(CLOCK_REALTIME, &time);
        const long end = time.tv_nsec + period_nanoseconds;
        time = {time.tv_sec + end / second, end % second};
        is_last = !sem_timedwait(&must_stop, &time);
        std::lock_guard lock(mutex);
        for (const FaultLog* log : logs) log->look();
      }
    }

    void stop() {
      // A forked child has no such thread.
      if (has_stopped.exchange(true) || !driver_is_usable()) return;
      sem_post(&must_stop);
      pthread_join(thread, nullptr);
    }

    Mutex mutex;
    std::vector<const FaultLog*> logs;
    pthread_t thread;
    sem_t must_stop;
    std::atomic<bool> has_stopped{false};
  };

  void look() const {
    if (context_->is_alive() && take_fault(slot))
      write(error, error_text() + std::string(". No run failed for it, but one gave wrong results"));
  }

  const Logger* const logger_;
  const std::string subject_;
  GpuContext* context_;
  std::atomic<bool> is_watched_{false};
  std::shared_ptr<Watcher> watcher_;
};

}  // namespace fr::ort
