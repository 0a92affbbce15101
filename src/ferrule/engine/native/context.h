// The loop over a network's layers. It knows nothing of Python, and plugins only by the C ABI.
//
// A run is `start`, `settle` if it must, `bind_output` for the early outputs, `execute`,
// `bind_output` for the rest, and `finish`. After a failure in any of them the next run starts
// afresh.
#pragma once

#include "faults.h"
#include "graphs.h"
#include "schedule.h"
#include "stopwatch.h"

namespace fr::engine {

struct Run {
  const FerruleTensor* inputs;
  bool is_from_host;  // The inputs and outputs are in host memory, whatever the device.
  Handle stream;
  Handle inputs_stream;  // Whose earlier work the run must follow.
  Stopwatch* stopwatch;
};

struct Options {
  bool uses_graphs, waits_for_faults;
};

// One CUDA context must be current in every call. `extensions` go with each call of a plugin.
class Context {
 public:
  Context(const Schedule& schedule, Options options, FerruleExtension* extensions)
      : schedule(schedule),
        faults(schedule),
        on_gpu_(schedule.device.kind == FERRULE_CUDA),
        uses_graphs_(options.uses_graphs),
        waits_for_faults_(options.waits_for_faults),
        extensions_(extensions) {}
  ~Context();

  // Allocates all that runs will need, and prepares the layers.
  int open();
  // After `settle`.
  void close_device();

  int start(const Run&);
  // Whether this run would meet, when it waits, the failure of an earlier one that did not wait.
  bool must_settle() const { return is_unwatched_ && has_wait(); }
  // Waits for the last run.
  int settle();
  const FerruleTensor& output(int index) const { return live_[schedule.outputs[index].slot].exact; }
  // Before any `bind_output`, for an output whose buffer will be the input that it updates.
  void update_in_place(int index);
  void bind_output(int index, void* data);
  int execute();
  int finish();
  // Ends a run that failed with `status` after `execute`, or that has no more work to add.
  int mark_end(int status);
  // Waits for the last run, and reports a failure in a graph of the caller's.
  int synchronize();
  // After a run that was left at any point, as another thread's is by `fork`.
  void forget_shapes() { inferred_layers_ = 0; }

  const Schedule& schedule;
  FaultSlots faults;
  GraphCache graphs;
  int64_t waits = 0;

 private:
  struct Live {
    FerruleTensor exact;  // As later layers see it.
    FerruleTensor bound;  // As its own layer sees it, before its sizes are known.
    int64_t upper;        // Of a size tensor.
    int64_t host_values[FERRULE_MAX_RANK];
    bool is_borrowed;  // It lies in the caller's memory.
    bool is_updated;   // That memory is the input whose new state it is.
  };

  void* home(int slot) const;
  bool has_wait() const;
  void place(int slot, void* borrowed);
  bool can_borrow(const FerruleTensor&) const;
  int check_input(int index, const FerruleTensor* given);
  void note_shape(int64_t word);
  int order_streams();
  int copy(void* to, const FerruleTensor& from);

  int segment_end(int first) const;
  void gather_inputs(const Layer&, FerruleTensor* inputs) const;
  int infer(const Layer&, const int64_t* sizes);
  int infer_segment(int first);
  int read_sizes(int first, int end);
  int enqueue(int layer, Handle stream);
  int time_layer(int layer);
  bool touches_borrowed(const Layer&) const;
  int launch(int first, int end);
  int run_segments();
  int wait();

  const bool on_gpu_, uses_graphs_, waits_for_faults_;
  FerruleExtension* const extensions_;
  char* arena_ = nullptr;
  Live* live_ = nullptr;
  void** results_ = nullptr;
  Run run_{};
  bool is_captured_ = false;   // By the caller, into a graph of its own.
  bool* may_fault_ = nullptr;  // For each layer, whether it has launched a kernel that can fail.
  bool is_unwatched_ = false;  // Such a layer has run since the last wait.

  // The inputs' extents and the sizes read so far, which together fix every shape. While they
  // repeat those of the last run, the shapes of the first `inferred_layers_` layers still hold.
  int64_t* shapes_ = nullptr;
  int shape_words_ = 0, inferred_layers_ = 0, next_layer_ = 0;

  Handle own_stream_ = nullptr, last_stream_ = nullptr;
  Handle last_run_ = nullptr, inputs_ready_ = nullptr;  // Events.
  int64_t* pinned_sizes_ = nullptr;                     // One for each slot.
};

}  // namespace fr::engine
